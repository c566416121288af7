"""`aac-datasets import`: import AudioCaps or MusicCaps clips from a directory."""

import argparse

from aac_datasets.cli.arguments import parse_positive_int, print_result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("corpus", choices=["audiocaps", "musiccaps"])
    parser.add_argument("folder", help="source directory; searched recursively and not modified")
    parser.add_argument(
        "--subsets", nargs="+", metavar="NAME", help="subsets to import (default: all splits)"
    )
    parser.add_argument("--version", help="version of AudioCaps: v1 (default) or v2")
    parser.add_argument(
        "--sr",
        type=parse_positive_int,
        default=32000,
        metavar="HZ",
        help="output sample rate (default: 32000)",
    )
    parser.add_argument(
        "--audio-format", default="flac", metavar="NAME", help="output format (default: flac)"
    )
    parser.add_argument(
        "--audio-n-channels",
        type=parse_positive_int,
        default=1,
        metavar="N",
        help="output channels (1)",
    )
    parser.add_argument(
        "--max-workers", type=parse_positive_int, metavar="N", help="threads (one per core)"
    )


def run(args: argparse.Namespace) -> int:
    from aac_datasets.acquire.importing import import_clips

    report = import_clips(
        args.corpus,
        args.folder,
        args.root,
        subsets=args.subsets,
        version=args.version,
        sr=args.sr,
        audio_format=args.audio_format,
        audio_n_channels=args.audio_n_channels,
        max_workers=args.max_workers,
    )
    print_result(args, report.to_dict(), str(report))
    return 0 if report.ok else 1
