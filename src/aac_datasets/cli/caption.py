"""`aac-datasets caption`: describe audio with a trained or a published model."""

import argparse
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aac_datasets.base.files import check_output_path, has_csv_header
from aac_datasets.base.terminal import escape_field
from aac_datasets.cli.arguments import (
    add_boolean_flag,
    add_device_argument,
    parse_positive_int,
    parse_seconds,
    print_result,
)

if TYPE_CHECKING:
    from aac_datasets.captioner import ClipCandidates

log = logging.getLogger(__name__)

_COLUMNS = ("file_name", "caption_predicted")
_WINDOW_COLUMNS = (*_COLUMNS, "start", "end")
_CANDIDATE_COLUMNS = ("rank", "score", "log_probability")
_SEARCH_OPTIONS = (
    "decoding beam min_tokens max_tokens ban temperature top_p sample_seed num_samples".split()
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "specs", nargs="+", metavar="SPEC", help="an audio file, a directory, a CSV, or clotho:eval"
    )
    parser.add_argument(
        "--model",
        required=True,
        action="append",
        metavar="RUN|NAME",
        help="a run, an export, a Hub id (user/name), conette or dcase2024; several, or a "
        "directory of seeds, are an ensemble",
    )
    parser.add_argument(
        "--task",
        metavar="NAME",
        help="the style, such as audiocaps (default: the clip's own task, else the model's)",
    )
    parser.add_argument("--window", type=parse_seconds, metavar="S", help="caption each S seconds")
    parser.add_argument(
        "--num-candidates",
        type=parse_positive_int,
        metavar="N",
        help="give N captions for each clip, with their scores",
    )
    parser.add_argument("--out", metavar="FILE", help="write the captions to this CSV")
    add_boolean_flag(parser, "--force", "replace that file even if it holds no earlier predictions")
    parser.add_argument("--cache", metavar="DIR", help="read embeddings here (default: the root's)")
    parser.add_argument("--encoder", metavar="NAME", help="name or path of the model's encoder")
    parser.add_argument("--weights", metavar="FILE", help="a local checkpoint of that encoder")
    add_device_argument(parser)
    search = parser.add_argument_group("search (default: the model's own settings)")
    search.add_argument(
        "--decoding",
        choices=["beam", "sample", "rerank"],
        help="beam search, nucleus sampling, or the best of the beam and of many samples",
    )
    search.add_argument("--beam", type=int, metavar="N", help="hypotheses for each clip")
    search.add_argument("--min-tokens", type=int, metavar="N", help="tokens before the end token")
    search.add_argument("--max-tokens", type=int, metavar="N", help="including the end token")
    search.add_argument(
        "--ban",
        choices=["content", "all", "none"],
        help="the words that must not repeat; content is all but the stop words",
    )
    search.add_argument("--temperature", type=float, metavar="T", help="divides a sample's logits")
    search.add_argument("--top-p", type=float, metavar="P", help="probability mass of the nucleus")
    search.add_argument("--seed", dest="sample_seed", type=int, metavar="N", help="of the samples")
    search.add_argument("--num-samples", type=int, metavar="N", help="samples that rerank draws")
    search.add_argument(
        "--similarity",
        metavar="RUN|hf:ID",
        help="rerank also by the audio-text similarity of this retrieval run or CLAP model",
    )
    search.add_argument(
        "--set",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY=VALUE",
        help="any of a recipe's search settings, such as similarity_weight=0.5",
    )


def run(args: argparse.Namespace) -> int:
    output_path = (
        check_output_path(args.out, args.force, is_earlier_output=_is_earlier_output)
        if args.out
        else None
    )
    from aac_datasets.base.config import parse_assignments
    from aac_datasets.captioner import Captioner

    assignments = parse_assignments(each.removeprefix("search.") for each in args.set)
    options = {
        name: value for name in _SEARCH_OPTIONS if (value := getattr(args, name)) is not None
    }
    similarity = None
    if args.similarity is not None:
        from aac_datasets.retrieval import Retriever

        similarity = Retriever.load(args.similarity, root=args.root, device=args.device)
    captioner = Captioner.load(
        args.model,
        root=args.root,
        device=args.device,
        encoder=args.encoder,
        weights=args.weights,
        search=assignments | options,
        similarity=similarity,
    )
    errors: list[str] = []
    results = captioner.generate_clip_candidates(
        *args.specs,
        num_candidates=args.num_candidates or 1,
        task=args.task,
        window=args.window,
        embeddings=args.cache,
        on_error=errors.append,
    )
    has_scores = args.num_candidates is not None
    records = [_build_record(result, has_scores) for result in results]
    if output_path and results:
        _write_captions(output_path, results, has_scores)
        count = sum(len(result.candidates) for result in results)
        print_result(args, records, f"Wrote {count:,} caption(s) to {output_path}")
    elif results or args.json:
        lines = (line for result in results for line in _format_lines(result, has_scores))
        print_result(args, records, "\n".join(lines))
    for error in dict.fromkeys(errors):
        log.error("No caption: %s", error)
    return int(bool(errors))


def _round_times(result: "ClipCandidates") -> tuple[float, ...]:
    return tuple(round(time, 3) for time in (result.start, result.end) if time is not None)


def _build_record(result: "ClipCandidates", has_scores: bool) -> dict[str, Any]:
    values = result.file_name, result.candidates[0].text, *_round_times(result)
    record: dict[str, Any] = dict(zip(_WINDOW_COLUMNS, values, strict=False))
    if has_scores:
        record["candidates"] = [
            {"caption": text, "score": score, "log_probability": log_probability, **terms}
            for text, score, log_probability, terms in result.candidates
        ]
    return record


def _format_lines(result: "ClipCandidates", has_scores: bool) -> Iterator[str]:
    times = "" if result.start is None else f"{result.start:.2f}\t{result.end:.2f}\t"
    for candidate in result.candidates:
        score = f"{candidate.score:.4f}\t" if has_scores else ""
        yield f"{escape_field(result.file_name)}\t{times}{score}{escape_field(candidate.text)}"


def _write_captions(path: Path, results: list["ClipCandidates"], has_scores: bool) -> None:
    """Write a row per candidate. Without times and scores, that is DCASE's format."""
    from aac_datasets.base.tables import write_csv
    from aac_datasets.metrics import write_candidates

    columns: tuple[str, ...] = _COLUMNS if results[0].start is None else _WINDOW_COLUMNS
    columns += _CANDIDATE_COLUMNS if has_scores else ()
    rows = [
        (result.file_name, text, *_round_times(result), rank, score, log_probability)
        for result in results
        for rank, (text, score, log_probability, _) in enumerate(result.candidates, 1)
    ]
    if columns == _COLUMNS:
        write_candidates(path, (r.file_name for r in results), (r.get_best().text for r in results))
    else:
        write_csv(path, columns, (row[: len(columns)] for row in rows))


def _is_earlier_output(path: Path) -> bool:
    """`captions.csv` is a common name for references too, so the header must match."""
    headers = _COLUMNS, _WINDOW_COLUMNS
    return has_csv_header(path, *headers, *(header + _CANDIDATE_COLUMNS for header in headers))
