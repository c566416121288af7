"""aac-datasets report"""

import argparse

from aac_datasets.base.errors import UsageError
from aac_datasets.base.tables import Table
from aac_datasets.cli.arguments import add_boolean_flag, add_selection_arguments, print_result
from aac_datasets.cli.evaluate import add_comparison_arguments

_LIMIT_OPTIONS = ("max_clips", "spectrograms", "audio_minutes")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "subject",
        nargs="+",
        metavar="SPEC|RUN",
        help="clotho:dev, a directory or table of audio, or runs and directories of runs",
    )
    parser.add_argument("--out", default="report.html", metavar="FILE", help="default: report.html")
    parser.add_argument(
        "--max-clips",
        type=int,
        metavar="N",
        help="maximum number of listed clips (default: 100000)",
    )
    parser.add_argument(
        "--spectrograms",
        type=int,
        metavar="N",
        help="maximum number of spectrograms (default: 500)",
    )
    add_boolean_flag(
        parser, "--embed-audio", "embed audio in the page, to play it on another machine"
    )
    parser.add_argument(
        "--audio-minutes", type=float, metavar="M", help="maximum embedded duration (default: 30)"
    )
    add_selection_arguments(parser)
    add_comparison_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from aac_datasets.base.progress import format_bytes
    from aac_datasets.report import evaluate_runs, write_report
    from aac_datasets.report.results_table import check_table_path

    if (args.test or args.names) and not args.table:
        raise UsageError("--test and --names apply to --table. Add it, or remove them.")
    inputs = [Table.parse(args.against).path] if args.against else []
    table_paths = [check_table_path(path, args.force, inputs) for path in args.table]
    table = None
    if table_paths:
        table = evaluate_runs(
            args.subject, against=args.against, best=args.best, test=args.test, names=args.names
        )
    report = write_report(
        args.subject,
        args.out,
        root=args.root,
        exclude=args.exclude,
        min_duration=args.min_duration,
        max_duration=args.max_duration,
        embed_audio=args.embed_audio,
        against=args.against,
        best=args.best,
        **{name: value for name in _LIMIT_OPTIONS if (value := getattr(args, name)) is not None},
    )
    lines = [f"Wrote {report.path} ({format_bytes(report.path.stat().st_size)})."]
    if report.clips:
        lines[0] += f" It lists {report.listed:,} of {report.clips:,} " + (
            f"images: {report.thumbnails:,} with a thumbnail."
            if report.thumbnails
            else f"clips: {report.with_audio:,} with audio, {report.spectrograms:,} with a "
            "spectrogram."
        )
    if report.copied:
        lines.append(f"The audio of {report.copied:,} clips is embedded in the page.")
    if report.unplayable:
        lines.append(
            f"{report.unplayable:,} clips have no player, as browsers do not support their format. "
            "Raise --audio-minutes to embed them in the page."
        )
    if report.unreadable:
        lines.append(f"{report.unreadable:,} of {report.opened:,} opened clips are unreadable.")
    if table:
        lines += [f"Wrote {table.write(path, args.force)}." for path in table_paths]
    lines.append(f"Open {report.path.resolve().as_uri()}")
    print_result(args, report.to_dict(), "\n".join(lines))
    return 0
