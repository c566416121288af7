"""`aac-datasets embed`: fill an embedding cache."""

import argparse
import re
from contextlib import nullcontext

from aac_datasets.base.environment import is_distributed
from aac_datasets.cli.arguments import (
    add_boolean_flag,
    add_device_argument,
    add_selection_arguments,
    parse_positive_int,
    print_result,
)
from aac_datasets.cli.signals import handle_sigterm


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "specs", nargs="+", metavar="SPEC", help="such as clotho:dev, a directory of audio or a CSV"
    )
    parser.add_argument("--out", metavar="DIR", help="the cache (default: ROOT/embeddings/NAME)")
    parser.add_argument(
        "--encoder",
        default="convnext",
        metavar="NAME",
        help="convnext (the default), convnext-dcase2024, convnext-audioset, cnn14, logmel "
        "(no weights), precomputed (.npy files), hf:MODEL (Whisper, wav2vec 2.0, HuBERT, WavLM, "
        "AST or CLAP), or your own as FILE.py:CLASS; add ,pool=N to average each N frames",
    )
    parser.add_argument(
        "--weights", metavar="FILE", help="a local checkpoint, instead of a download"
    )
    parser.add_argument(
        "--precision",
        default="float32",
        choices=["float32", "fast"],
        help="fast is bfloat16 or int8, checked against float32 on some of your clips",
    )
    parser.add_argument(
        "--storage",
        choices=["float32", "float16"],
        help="float16 halves the disk space (default: that of the cache, else float32)",
    )
    add_device_argument(parser)
    parser.add_argument("--tags", metavar="FILE.csv", help="also list each clip's AudioSet tags")
    parser.add_argument(
        "--threads", type=parse_positive_int, metavar="N", help="default: every core"
    )
    parser.add_argument(
        "--shard",
        type=_parse_shard,
        default=(0, 1),
        metavar="I/N",
        help="embed one of N parts of equal duration, numbered from 0 to N-1, or from 1 to N",
    )
    add_boolean_flag(
        parser, "--verify", "check every cached frame and audio file, regardless of timestamps"
    )
    parser.add_argument(
        "--sr",
        type=parse_positive_int,
        help="sample rate of the AudioCaps copy, if there are several",
    )
    parser.add_argument("--audio-format", help="file format of that copy")
    add_selection_arguments(parser)


def _parse_shard(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)/(\d+)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form I/N, such as 0/4")
    return int(match[1]), int(match[2])


def run(args: argparse.Namespace) -> int:
    from aac_datasets.cache import embed
    from aac_datasets.training.distributed import joined_ranks

    process_group = joined_ranks(args.device) if is_distributed() else nullcontext()
    with process_group as ranks, handle_sigterm():
        report = embed(
            *args.specs,
            root=args.root,
            out=args.out,
            encoder=args.encoder,
            weights=args.weights,
            precision=args.precision,
            storage=args.storage,
            device=args.device,
            shard=args.shard,
            ranks=ranks,
            threads=args.threads,
            verify=args.verify,
            tags=args.tags,
            sr=args.sr,
            audio_format=args.audio_format,
            exclude=args.exclude,
            min_duration=args.min_duration,
            max_duration=args.max_duration,
        )
    if ranks and not ranks.is_rank_zero:
        return 0
    lines = [
        f"{report.folder}: {report.embedded:,} embedded, {report.already_cached:,} already cached, "
        f"{len(report.skipped):,} skipped.",
        f"Encoder: {report.encoder.name} (training data: {report.encoder.training_data}).",
        *([str(report.agreement)] if report.agreement else []),
        *(f"  {clip.problem}: {clip.location}" for clip in report.skipped),
    ]
    if args.shard[1] > 1:
        lines.insert(1, "That was part {} of {}. The others must run too.".format(*args.shard))
    if report.skipped:
        lines.append("Download or replace the skipped clips, then run the same command.")
    print_result(args, report.to_dict(), "\n".join(lines))
    return int(bool(report.skipped))
