"""`aac-datasets speech emotion train` and `predict`."""

import argparse
from types import SimpleNamespace

from aac_datasets.base.environment import expand_path
from aac_datasets.base.files import check_output_path
from aac_datasets.cli.arguments import (
    add_boolean_flag,
    add_device_argument,
    add_set_argument,
    parse_positive_int,
    print_result,
)
from aac_datasets.cli.signals import handle_sigterm


def _add_train_arguments(parser: argparse.ArgumentParser) -> None:
    from aac_datasets.speech.emotion.feature_spec import DEFAULT_HEADS, FEATURE_SYNTAX

    parser.add_argument("corpus", help="a corpus directory or a CSV of paths")
    parser.add_argument("--out", required=True, metavar="DIR", help="an existing grid is resumed")
    list_options = {
        "--features": f"{FEATURE_SYNTAX} (default: logmel tfidf; `speaking` is always added)",
        "--heads": f"linear, or gru and a hidden size (default: {' '.join(DEFAULT_HEADS)})",
        "--targets": "default: arousal and valence, where they are rated",
    }
    for flag, help_text in list_options.items():
        parser.add_argument(flag, nargs="+", action="extend", metavar="NAME", help=help_text)
    parser.add_argument(
        "--transcripts", metavar="DIR", help="one CSV or Audacity label file per recording"
    )
    parser.add_argument("--splits", metavar="CSV", help="with name, and split or speaker")
    parser.add_argument("--language", metavar="CODE", help="for a text model that needs it, as XLM")
    add_set_argument(parser, "epochs, patience, learning_rate, batch_size, seed, plots")
    add_device_argument(parser)
    parser.add_argument(
        "--workers",
        type=parse_positive_int,
        metavar="N",
        help="parallel runs (default: one per core)",
    )


@handle_sigterm()
def _run_train(args: argparse.Namespace) -> int:
    from aac_datasets.base.config import parse_assignments
    from aac_datasets.speech.emotion import train
    from aac_datasets.speech.emotion.results import RESULTS_FILE, format_results

    results = train(
        args.corpus,
        args.out,
        features=args.features,
        heads=args.heads,
        targets=args.targets,
        transcripts=args.transcripts,
        splits=args.splits,
        language=args.language,
        settings=parse_assignments(args.set),
        root=args.root,
        device=args.device,
        workers=args.workers,
    )
    text = f"{format_results(results)}\n\nFull table: {expand_path(args.out) / RESULTS_FILE}"
    print_result(args, [result.to_dict() for result in results], text)
    return 0


def _add_predict_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("audio", nargs="?", help="a recording")
    parser.add_argument(
        "--model", required=True, metavar="DIR", help="one run, or a grid for its best runs"
    )
    parser.add_argument("--transcript", metavar="FILE", help="a CSV or Audacity labels")
    parser.add_argument(
        "--feature", metavar="NAME", help="the feature to use, with its current paths"
    )
    parser.add_argument("--out", metavar="CSV", help="default: standard output")
    parser.add_argument(
        "--plot", metavar="FILE", help="also plot the predictions, as .png, .svg or .pdf"
    )
    add_boolean_flag(parser, "--force", "replace --out and --plot if they exist")
    add_device_argument(parser)


def _run_predict(args: argparse.Namespace) -> int:
    from aac_datasets.base.tables import write_csv
    from aac_datasets.speech.emotion import predict
    from aac_datasets.speech.emotion.results import TIME_PLOT_SIZE

    out, plot = (path and check_output_path(path, args.force) for path in (args.out, args.plot))
    table = predict(
        args.model, args.audio, transcript=args.transcript, feature=args.feature, device=args.device
    ).round(5)
    if plot:
        from aac_datasets.training import plots

        targets = list(table.columns[1:])
        lines = [plots.Line(target, table["time"], table[target]) for target in targets]
        figure = plots.plot_curves(
            lines, x_label="seconds", y_label=", ".join(targets), size=TIME_PLOT_SIZE
        )
        plots.save_figure(figure, plot)
    if out:
        write_csv(out, list(table.columns), table.to_numpy().tolist())
    text = f"{len(table):,} steps in {out}" if out else table.to_csv(index=False).strip()
    print_result(args, table.to_dict("list"), text)
    return 0


COMMANDS = {
    "train": (
        "run the grid of features, heads and targets, or resume it",
        SimpleNamespace(add_arguments=_add_train_arguments, run=_run_train),
    ),
    "predict": (
        "predict every 100 ms of a new recording",
        SimpleNamespace(add_arguments=_add_predict_arguments, run=_run_predict),
    ),
}
