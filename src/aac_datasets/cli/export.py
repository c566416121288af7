"""`aac-datasets export`: write a run's model alone, with a model card."""

import argparse

from aac_datasets.cli.arguments import print_result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the directory of a finished captioner run")
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty directory")


def run(args: argparse.Namespace) -> int:
    from aac_datasets.captioner import export_model

    directory = export_model(args.run, args.out)
    print_result(
        args,
        {"path": str(directory)},
        f"Wrote {directory}. Before you publish it, read the licence terms in README.md, and "
        "check the words in vocabulary.json.",
    )
    return 0
