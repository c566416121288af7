"""`aac-datasets search`: find clips by text."""

import argparse
import logging

from aac_datasets.base.terminal import escape_field
from aac_datasets.cli.arguments import add_device_argument, parse_positive_int, print_result

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("spec", metavar="SPEC", help="a directory of audio, a CSV, or clotho:eval")
    parser.add_argument(
        "--model",
        required=True,
        metavar="RUN|hf:ID",
        help="a run of `train --recipe retrieval`, or a CLAP model",
    )
    parser.add_argument("--query", required=True, metavar="TEXT", help="describes the sound")
    parser.add_argument(
        "--top-k", type=parse_positive_int, default=10, metavar="N", help="hits (default: 10)"
    )
    parser.add_argument(
        "--index", metavar="DIR", help="store the index here (default: in the cache directory)"
    )
    parser.add_argument("--cache", metavar="DIR", help="read embeddings here (default: the root's)")
    parser.add_argument("--encoder", metavar="NAME", help="name or path of the run's encoder")
    add_device_argument(parser)


def run(args: argparse.Namespace) -> int:
    from aac_datasets.retrieval import Retriever

    retriever = Retriever.load(
        args.model,
        root=args.root,
        device=args.device,
        encoder=args.encoder,
        index_directory=args.index,
    )
    errors: list[str] = []

    def report_error(message: str) -> None:
        errors.append(message)
        log.error("Not searched: %s", message)

    hits = retriever.search(
        args.spec, args.query, args.top_k, embeddings=args.cache, on_error=report_error
    )
    lines = (f"{hit.score:.4f}\t{escape_field(hit.file_name)}" for hit in hits)
    print_result(args, [hit.to_dict() for hit in hits], "\n".join(lines))
    return int(bool(errors))
