"""`aac-datasets vision keywords predict`, `evaluate` and `train`."""

import argparse
import logging
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING

from aac_datasets.base.environment import expand_path
from aac_datasets.base.files import check_output_path, has_csv_header
from aac_datasets.base.terminal import escape_field
from aac_datasets.cli import train
from aac_datasets.cli.arguments import (
    add_boolean_flag,
    add_device_argument,
    parse_positive_int,
    print_result,
)

if TYPE_CHECKING:
    from aac_datasets.report.results_table import ResultsTable
    from aac_datasets.vision.keywords import KeywordScores

log = logging.getLogger(__name__)

_MODEL_HELP = "hf:ID or the directory of a CLIP model, or a run of `train`"
_PROMPT_HELP = "for CLIP: word, 'photo of', or a template such as 'a drawing of {keyword}'"
_KEYWORD_COLUMNS = ("aupr", "low", "high", "prevalence", "positives")


def _add_keywords_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--keywords",
        metavar="FILE",
        help="one word or phrase on each line (default: the tagger's, else Flickr8k's 67)",
    )


def _add_predict_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "images", nargs="+", metavar="IMAGES", help="an image, a directory, a CSV or flickr8k:test"
    )
    parser.add_argument("--model", required=True, metavar="hf:ID|RUN", help=_MODEL_HELP)
    _add_keywords_argument(parser)
    parser.add_argument("--prompt", help=f"{_PROMPT_HELP} (default: word)")
    parser.add_argument(
        "--top-k", type=parse_positive_int, metavar="N", help="only each image's N best keywords"
    )
    parser.add_argument("--out", metavar="CSV", help="default: standard output")
    add_boolean_flag(parser, "--force", "replace that file even if it holds no earlier scores")
    add_device_argument(parser)


def _run_predict(args: argparse.Namespace) -> int:
    from aac_datasets.base.tables import write_csv
    from aac_datasets.vision.keywords.api import PREDICTION_COLUMNS, predict

    output_path = args.out and check_output_path(
        args.out,
        args.force,
        inputs=map(expand_path, filter(None, [args.keywords, *args.images])),
        is_earlier_output=lambda path: has_csv_header(path, PREDICTION_COLUMNS),
    )
    errors: list[str] = []
    table = predict(
        args.images,
        args.model,
        keywords=args.keywords,
        prompt=args.prompt,
        top_k=args.top_k,
        root=args.root,
        device=args.device,
        on_error=errors.append,
    ).round(7)
    rows = table.itertuples(index=False)
    if output_path and len(table):
        write_csv(output_path, PREDICTION_COLUMNS, rows)
        text = f"Wrote the scores of {table['file_name'].nunique():,} image(s) to {output_path}"
    else:
        text = "\n".join(f"{escape_field(n)}\t{escape_field(k)}\t{s:.4f}" for n, k, s in rows)
    if len(table) or args.json:
        print_result(args, table.to_dict("records") if args.json else None, text)
    for error in sorted(errors):
        log.error("No scores: %s", error)
    return int(bool(errors))


def _add_evaluate_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "images", metavar="IMAGES", help="flickr8k:test, or a CSV of file_name and caption"
    )
    parser.add_argument(
        "--model",
        required=True,
        action="append",
        metavar="hf:ID|RUN",
        help=f"{_MODEL_HELP}; repeatable",
    )
    _add_keywords_argument(parser)
    parser.add_argument(
        "--prompt", action="append", help=f"{_PROMPT_HELP}; repeatable (default: the first two)"
    )
    parser.add_argument(
        "--per",
        choices=["caption", "image"],
        default="caption",
        help="what one example is: a caption (the default), or an image with all its captions",
    )
    parser.add_argument("--table", metavar="FILE", help="write the table as .csv, .md or .tex")
    parser.add_argument("--per-keyword", metavar="CSV", help="write each keyword's AUPR")
    add_boolean_flag(parser, "--force", "replace those files if they exist")
    add_device_argument(parser)


def _run_evaluate(args: argparse.Namespace) -> int:
    from aac_datasets.report.results_table import check_table_path
    from aac_datasets.vision.keywords.api import evaluate
    from aac_datasets.vision.keywords.scorers import PROMPTS

    inputs = [expand_path(path) for path in (args.keywords, args.images) if path]
    table_path = args.table and check_table_path(args.table, args.force, inputs)
    keywords_path = args.per_keyword and check_output_path(
        args.per_keyword, args.force, inputs=[*inputs, *filter(None, [table_path])]
    )
    results = evaluate(
        args.images,
        args.model,
        keywords=args.keywords,
        prompts=args.prompt or tuple(PROMPTS),
        per=args.per,
        root=args.root,
        device=args.device,
    )
    table = _build_table(args.images, results)
    if table_path:
        table.write(table_path, args.force)
    if keywords_path:
        _write_keyword_scores(keywords_path, results)
    print_result(args, [{"name": each.name, **each.to_dict()} for each in results], str(table))
    return 0


def _build_table(test_name: str, results: "list[KeywordScores]") -> "ResultsTable":
    from aac_datasets.report.results_table import ResultsTable, SystemScores

    rows = [
        SystemScores(
            result.name,
            [result.name],
            {"aupr": [result.aupr]},
            result.parameter_count,
            result.caveats,
            intervals={"aupr": result.interval},
        )
        for result in results
    ]
    first = results[0]
    note = (
        f"AUPR is per {first.per}, and the mean over {len(first.by_keyword):,} keywords. "
        f"A constant score gets {100 * first.prevalence:.1f}."
    )
    return ResultsTable(
        test_name, rows, False, first.image_count, first.clip_list_hash, None, [note], "image"
    )


def _write_keyword_scores(path: Path, results: "list[KeywordScores]") -> None:
    from aac_datasets.base.tables import write_csv

    rows = (
        [result.name, keyword, *(round(values[column], 6) for column in _KEYWORD_COLUMNS)]
        for result in results
        for keyword, values in result.by_keyword.items()
    )
    write_csv(path, ("system", "keyword", *_KEYWORD_COLUMNS), rows)


def _add_train_arguments(parser: argparse.ArgumentParser) -> None:
    help_texts = {
        "--recipe": "keywords (an MLP, the default), keywords-gmlp, or a TOML file",
        "--train": "flickr8k:train, or a CSV of file_name and caption",
        "--encoder": "the frozen trunk, a ResNet or CLIP (default: hf:microsoft/resnet-50)",
        "--set": "change the recipe, as in: --set epochs=10 width=512",
        "--weights": argparse.SUPPRESS,
        "--init": argparse.SUPPRESS,
    }
    train.add_system_arguments(parser, "keywords", help_texts)
    _add_keywords_argument(parser)


def _run_train(args: argparse.Namespace) -> int:
    from aac_datasets.vision.keywords.labels import read_keywords

    return train.run(args, {"keywords": read_keywords(args.keywords)} if args.keywords else {})


COMMANDS = {
    "predict": (
        "score each keyword in each image",
        SimpleNamespace(add_arguments=_add_predict_arguments, run=_run_predict),
    ),
    "evaluate": (
        "write the table of models and prompts, by mean AUPR against captions",
        SimpleNamespace(add_arguments=_add_evaluate_arguments, run=_run_evaluate),
    ),
    "train": (
        "train a tagger on a frozen trunk, and score it on the test sets",
        SimpleNamespace(add_arguments=_add_train_arguments, run=_run_train),
    ),
}
