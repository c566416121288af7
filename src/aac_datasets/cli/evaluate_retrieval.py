"""The part of `aac-datasets evaluate` that applies to one retrieval run or CLAP model."""

import argparse

from aac_datasets.base.environment import expand_path, resolve_root
from aac_datasets.base.errors import UsageError
from aac_datasets.base.files import check_output_path
from aac_datasets.base.tables import Table
from aac_datasets.cli.arguments import print_result

_OWN_OPTIONS = ("queries", "submission", "cache")
_COMPARISON_OPTIONS = ("against", "best", "table", "names")
_CAPTION_OPTIONS = ("metrics", "tokenization", "tokenized", "partial", "sentence_model")


def add_retrieval_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options that only a retrieval model takes."""
    group = parser.add_argument_group("one retrieval run, or a CLAP model as hf:ID")
    group.add_argument(
        "--queries",
        metavar="CSV",
        help="the column `query`, and each query's relevant clips in `audio_filenames` "
        "(default: the captions of --references)",
    )
    group.add_argument("--submission", metavar="FILE", help="write DCASE's similarity matrix")
    group.add_argument("--cache", metavar="DIR", help="read embeddings here (default: the root's)")


def is_retrieval_request(args: argparse.Namespace) -> bool:
    """Return whether `args` name one retrieval model, and no comparison."""
    from aac_datasets.training.run_directory import RunFolder, is_run_directory

    source, *others = args.candidates
    is_single = not (others or any(getattr(args, name) for name in _COMPARISON_OPTIONS))
    if is_run_directory(expand_path(source)):
        is_retrieval = RunFolder.open(source).kind == "retrieval"
    else:
        is_retrieval = source.startswith("hf:")
    if not (is_single and is_retrieval):
        _reject_options(args, _OWN_OPTIONS, "takes one retrieval model, without a comparison")
    return is_single and is_retrieval


def evaluate_retrieval(args: argparse.Namespace) -> int:
    """Print a run's stored scores or, if an option asks for more, rank the clips again."""
    from aac_datasets.retrieval import Retriever
    from aac_datasets.retrieval.evaluation import format_scores
    from aac_datasets.selection import parse_spec

    _reject_options(args, _CAPTION_OPTIONS, "does not apply to a retrieval model")
    inputs = [Table.parse(name).path for name in (args.references, args.queries) if name]
    for path in filter(None, (args.submission, args.per_clip)):
        inputs.append(check_output_path(path, args.force, inputs=inputs))
    spec = args.references
    if spec is None:
        spec, entry = _read_stored_entry(args.candidates[0], args.test)
        is_default = (args.resamples, args.seed) == (1000, 0)
        if is_default and not (args.queries or args.submission or args.per_clip):
            print_result(args, entry, format_scores(spec, entry))
            return 0
        try:
            parse_spec(spec, resolve_root(args.root))
        except UsageError:
            raise UsageError(
                f"The run's test set {spec!r} is neither a corpus nor a path from the working "
                "directory. Name the clips with --references."
            ) from None
    else:
        _reject_options(args, ("test",), "selects stored scores, which --references replaces")
    retriever = Retriever.load(args.candidates[0], root=args.root, device=args.device)
    ranking = retriever.evaluate(
        spec, args.queries, embeddings=args.cache, resamples=args.resamples, seed=args.seed
    )
    if args.submission:
        ranking.write_submission(args.submission, args.force)
    if args.per_clip:
        ranking.write_hits(expand_path(args.per_clip))
    print_result(args, ranking.to_dict(), str(ranking))
    return 0


def _read_stored_entry(source: str, test_name: str | None) -> tuple[str, dict[str, object]]:
    from aac_datasets.report.systems import find_systems, select_results

    results = (
        [] if source.startswith("hf:") else select_results(find_systems([source]), test_name)[0]
    )
    if not results:
        raise UsageError(f"{source} has no stored scores. Name the clips with --references.")
    return results[0].test_name, dict(results[0].entry)


def _reject_options(args: argparse.Namespace, names: tuple[str, ...], reason: str) -> None:
    for name in names:
        if getattr(args, name):
            raise UsageError(f"--{name.replace('_', '-')} {reason}. Remove it.")
