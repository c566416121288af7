"""`aac-datasets overlap`: find the clips that datasets share."""

import argparse
from typing import TYPE_CHECKING

from aac_datasets.base.errors import UsageError
from aac_datasets.base.files import check_output_path
from aac_datasets.base.tables import Table, align_columns
from aac_datasets.cli.arguments import add_boolean_flag, parse_positive_int, print_result
from aac_datasets.cli.signals import handle_sigterm

if TYPE_CHECKING:
    from aac_datasets.overlap.comparison import Comparison

_MAX_LINES = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "specs",
        nargs="+",
        metavar="SPEC",
        help="such as clotho:eval, a directory or a CSV; a single SPEC is compared with itself",
    )
    parser.add_argument("--by", choices=("id", "audio"), default="id", help="default: id")
    parser.add_argument("--out", metavar="FILE", help="write every pair to this CSV")
    parser.add_argument(
        "--kept", metavar="FILE", help="write the clips of the first SPEC that no other shares"
    )
    add_boolean_flag(parser, "--force", "replace --out and --kept, even if they exist")
    parser.add_argument(
        "--workers", type=parse_positive_int, metavar="N", help="default: all cores"
    )


@handle_sigterm()
def run(args: argparse.Namespace) -> int:
    from aac_datasets.overlap.comparison import compare
    from aac_datasets.selection.overlap_files import is_pairs_file

    if args.kept and len(args.specs) < 2:
        raise UsageError("--kept needs a second SPEC, whose clips are taken out of the first.")
    inputs = [Table.parse(spec).path for spec in args.specs]
    if args.out:
        inputs.append(
            check_output_path(args.out, args.force, inputs=inputs, is_earlier_output=is_pairs_file)
        )
    if args.kept:
        check_output_path(args.kept, args.force, inputs=inputs)

    comparison = compare(*args.specs, root=args.root, by=args.by, workers=args.workers)
    lines = [*_format_counts(comparison), *_format_unchecked(comparison)]
    if args.out:
        comparison.write_pairs(args.out)
        lines.append(f"Wrote {len(comparison.pairs):,} pairs to {args.out}")
    elif len(comparison.pairs):
        lines += ["", comparison.pairs.head(_MAX_LINES).to_string(index=False)]
        if (omitted_count := len(comparison.pairs) - _MAX_LINES) > 0:
            lines.append(f"... and {omitted_count:,} more pairs. --out FILE writes them all.")
    if args.kept:
        count = comparison.write_kept(args.kept)
        lines.append(f"Wrote the other {count:,} clips of {args.specs[0]} to {args.kept}")
    print_result(args, comparison.to_dict() if args.json else None, "\n".join(lines))
    return int(any(item.unreadable for item in comparison.sets))


def _format_percentage(count: int, total: int) -> str:
    return f"{count / max(total, 1):.1%}"


def _format_counts(comparison: "Comparison") -> list[str]:
    """Return a sentence per direction for up to two sets, and a matrix for more."""
    sets, shared = comparison.sets, comparison.shared
    if len(sets) <= 2:
        lines = [
            f"{count:,} of {len(sets[a].table):,} clips of {sets[a].name} "
            f"({_format_percentage(count, len(sets[a].table))}) are "
            + ("paired within it" if a == b else f"in {sets[b].name}")
            for (a, b), count in shared.items()
        ]
        return [*lines, f"{len(comparison.pairs):,} pairs, by {comparison.by}"]
    rows = [["clips of the row that are in the column", "clips", *(item.name for item in sets)]]
    for a, item in enumerate(sets):
        counts, total = (shared.get((a, b)) for b in range(len(sets))), len(item.table)
        cells = ["-" if n is None else f"{n:,} ({_format_percentage(n, total)})" for n in counts]
        rows.append([item.name, f"{total:,}", *cells])
    return align_columns(rows)


def _format_unchecked(comparison: "Comparison") -> list[str]:
    cause = "have no id" if comparison.by == "id" else "are absent, unreadable or featureless"
    lines = []
    for item in comparison.sets:
        if count := item.unchecked:
            lines.append(f"{count:,} clips of {item.name} {cause} and could not be checked")
        lines += [f"  {message}" for message in item.unreadable[:_MAX_LINES]]
        if (omitted_count := len(item.unreadable) - _MAX_LINES) > 0:
            lines.append(f"  ... and {omitted_count:,} more. --json lists them all.")
    return lines
