"""`aac-datasets check`: validate the files under a root, and optionally repair them."""

import argparse
from typing import TYPE_CHECKING

from aac_datasets.base.errors import MissingDataError
from aac_datasets.cli.arguments import add_boolean_flag, parse_positive_int, print_result

if TYPE_CHECKING:
    from aac_datasets.acquire.check import CheckResult, Problem


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "specs",
        nargs="*",
        metavar="SPEC",
        help="selections that must be complete (default: everything downloaded under the root)",
    )
    parser.add_argument("--datasets", nargs="+", metavar="CORPUS", help="check only these corpora")
    add_boolean_flag(parser, "--repair", "download the missing and damaged files again")
    parser.add_argument(
        "--workers", type=parse_positive_int, metavar="N", help="default: all cores"
    )


def run(args: argparse.Namespace) -> int:
    from aac_datasets.acquire.check import Checker, find_selections
    from aac_datasets.base.environment import resolve_root
    from aac_datasets.corpora import CORPORA
    from aac_datasets.corpora.registry import list_splits
    from aac_datasets.corpora.split import reject_misplaced_root
    from aac_datasets.selection.availability import detect_layouts
    from aac_datasets.selection.spec import parse_spec, separate_splits

    root = resolve_root(args.root)
    if args.specs:
        layout = detect_layouts(root)
        parsed = [parse_spec(spec, root, layout=layout) for spec in args.specs]
        selections = [part for selection in parsed for part in separate_splits(selection)]
    else:
        corpora = [name.lower() for name in args.datasets or CORPORA]
        selections = [selection for name in corpora for selection in find_selections(root, name)]
    if not selections:
        reject_misplaced_root(list_splits(root))
        raise MissingDataError(f"No dataset was found under {root}. Check --root.")
    checker = Checker(args.workers, requested_only=not args.specs)
    results = [checker.check(selection) for selection in selections]
    if args.repair:
        results = [checker.repair(result) for result in results]

    problems = {problem.path: problem for result in results for problem in result.problems}
    lines = list(map(_format_problem, problems.values()))
    lines += [
        f"ignored: {path} (it looks like audio, but its suffix is not a supported one)"
        for result in results
        for path in result.ignored_paths
    ]
    lines += map(_format_summary, results)
    if problems:
        can_repair = not args.repair and any(r.problems and r.selection.splits for r in results)
        advice = " Add --repair to fetch them." if can_repair else ""
        lines.append(f"Missing or damaged files: {len(problems):,}.{advice}")
    output = {"ok": not problems, "subsets": [result.to_dict() for result in results]}
    print_result(args, output, "\n".join(lines))
    return int(bool(problems))


def _format_problem(problem: "Problem") -> str:
    from aac_datasets.audio.errors import suggest_file_name

    suggestion = suggest_file_name(problem.path) if problem.kind == "missing" else None
    return f"{problem.kind}: {problem.path}" + (f" (is it {suggestion!r}?)" if suggestion else "")


def _format_summary(result: "CheckResult") -> str:
    name, coverage = result.selection.name, result.coverage
    if result.clip_list_hash is None:
        return f"{name}: " + (
            f"{coverage.expected:,} listed, no audio" if not result.problems else "unreadable"
        )
    unobtainable = (
        f", {result.unobtainable_count:,} gone at their source" if result.unobtainable_count else ""
    )
    return f"{name}: {coverage} clips{unobtainable} (clip list {result.clip_list_hash[:12]})"
