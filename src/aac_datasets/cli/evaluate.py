"""`aac-datasets evaluate`: score predictions or runs, and compare systems."""

import argparse
from typing import Any

from aac_datasets.base.errors import UsageError
from aac_datasets.base.files import check_output_path
from aac_datasets.base.tables import Table
from aac_datasets.cli.arguments import (
    add_boolean_flag,
    add_device_argument,
    parse_positive_int,
    print_result,
)
from aac_datasets.cli.evaluate_retrieval import (
    add_retrieval_arguments,
    evaluate_retrieval,
    is_retrieval_request,
)

_SCORING_OPTIONS = "root metrics tokenization partial resamples seed device sentence_model".split()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "candidates",
        nargs="+",
        metavar="CSV|RUN",
        help="predictions with the columns file_name,caption_predicted, a run, a directory of "
        "seeds (one system), or a sweep (several)",
    )
    parser.add_argument(
        "--references",
        metavar="SPEC",
        help="clotho:eval, audiocaps:test, or a CSV with file_name and caption or caption_1 ... "
        "(default: the references that the runs store)",
    )
    parser.add_argument(
        "--metrics",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="`default` (bleu_1 ... bleu_4, rouge_l, cider_d, vocabulary); meteor, spice, spider "
        "(extra `java`); sbert_sim, fer, fense (extra `fense`); spider_fl (both)",
    )
    parser.add_argument(
        "--tokenization",
        choices=("ptb", "conette", "none"),
        help="default: that of the runs, else ptb, the standard",
    )
    add_boolean_flag(
        parser, "--tokenized", "the text is already tokenized: only split it at spaces"
    )
    add_boolean_flag(parser, "--partial", "score only the clips that the CSV lists")
    parser.add_argument(
        "--per-clip", metavar="FILE", help="write each clip's or query's scores to this CSV"
    )
    add_comparison_arguments(parser)
    parser.add_argument(
        "--resamples",
        type=parse_positive_int,
        default=1000,
        metavar="N",
        help="bootstrap resamples (default: 1000)",
    )
    parser.add_argument("--seed", type=int, default=0, help="seed of the resampling (default: 0)")
    add_device_argument(parser)
    parser.add_argument(
        "--sentence-model",
        metavar="ID",
        help="a Hugging Face id or a directory, for the metrics custom_sbert_sim and custom_fense",
    )
    add_retrieval_arguments(parser)


def add_comparison_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options that `evaluate` and `report` share."""
    parser.add_argument(
        "--against",
        metavar="RUN|CSV",
        help="test the difference from this baseline: a run, a directory of seeds or a CSV",
    )
    add_boolean_flag(parser, "--best", "keep only each sweep's best configuration, by validation")
    parser.add_argument(
        "--table",
        action="append",
        default=[],
        metavar="FILE",
        help="write the results table as .csv, .md or .tex; may be repeated",
    )
    parser.add_argument("--test", metavar="NAME", help="the table's test set, if runs have several")
    parser.add_argument(
        "--names",
        nargs="+",
        metavar="NAME",
        help="a label for each table row, the baseline's first",
    )
    add_boolean_flag(parser, "--force", "replace existing table and CSV files")


def run(args: argparse.Namespace) -> int:
    if is_retrieval_request(args):
        return evaluate_retrieval(args)
    from aac_datasets.metrics import PairedTest, Scores, compare_systems
    from aac_datasets.report import ResultsTable, evaluate, evaluate_runs
    from aac_datasets.report.results_table import check_table_path
    from aac_datasets.report.systems import is_directory

    if args.tokenized and args.tokenization not in (None, "none"):
        raise UsageError(f"Give --tokenized or --tokenization {args.tokenization}, not both.")
    sources = [*args.candidates, *filter(None, [args.against])]
    inputs = [Table.parse(name).path for name in (*sources, args.references) if name]
    if args.per_clip:
        inputs.append(check_output_path(args.per_clip, args.force, inputs=inputs))
    for path in args.table:
        inputs.append(check_table_path(path, args.force, inputs))
    options: dict[str, Any] = {
        name: value for name in _SCORING_OPTIONS if (value := getattr(args, name)) is not None
    }
    if args.tokenized:
        options["tokenization"] = "none"
    table_options = {name: getattr(args, name) for name in ("against", "best", "test", "names")}
    result: Scores | PairedTest | ResultsTable
    if len(args.candidates) > 1 or args.table or args.names:
        result = evaluate_runs(args.candidates, args.references, **table_options, **options)
    elif args.against and args.references and not any(map(is_directory, sources)):
        result = compare_systems(args.candidates[0], args.against, args.references, **options)
    else:
        result = evaluate(args.candidates[0], args.references, **table_options, **options)
    if isinstance(result, ResultsTable) and args.per_clip:
        raise UsageError("--per-clip takes one CSV or one captioning run, without --table.")
    print_result(args, result.to_dict(), str(result))
    if isinstance(result, ResultsTable):
        for path in args.table:
            result.write(path, args.force)
    elif args.per_clip:
        (result.first if isinstance(result, PairedTest) else result).write_per_clip(args.per_clip)
    return 0
