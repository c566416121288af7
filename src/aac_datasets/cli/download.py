"""`aac-datasets download`: download the metadata and audio of a corpus."""

import argparse
import re
import shlex
import sys
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from aac_datasets.base.errors import UsageError
from aac_datasets.cli.arguments import (
    add_boolean_flag,
    add_selection_arguments,
    parse_positive_int,
    parse_seconds,
    print_result,
)

if TYPE_CHECKING:
    from aac_datasets.corpora import Corpus
    from aac_datasets.selection import Selection

_VIDEO_FLAGS = (
    *("sr", "audio_format", "max_workers", "num_dl_attempts", "clip_timeout", "pause"),
    *("retry_unavailable", "ffmpeg_path", "ytdlp_path", "ytdlp_opts", "audio_n_channels"),
)
_LAYOUT_FLAGS = ("sr", "audio_format", "with_tags")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "corpus",
        help="audiocaps, clotho, macs, wavcaps, musiccaps, librispeech, flickr8k, flickr8k_images, "
        "grid, or a SPEC such as audiocaps@v2:val",
    )
    parser.add_argument(
        "--subsets",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="default: the captioned splits; of WavCaps, clean",
    )
    parser.add_argument("--version", help="of the corpus (default: Clotho v2.1, AudioCaps v1)")
    add_selection_arguments(parser)
    add_boolean_flag(parser, "--download-audio", "false downloads only the metadata", default=True)
    add_boolean_flag(parser, "--dry-run", "print the plan and change nothing")
    add_boolean_flag(parser, "--force", "download existing files again")
    add_boolean_flag(parser, "--verify-files", "decode existing clips to find corrupt ones")
    add_boolean_flag(parser, "--clean-archives", "delete downloaded archives after extraction")

    group = parser.add_argument_group("AudioCaps and MusicCaps")
    add_boolean_flag(
        group, "--with-tags", "false omits AudioSet's tags, about 100 MB", default=None
    )
    group.add_argument("--sr", type=parse_positive_int, help="sample rate (default: 32000)")
    group.add_argument("--audio-format", help="flac (the default), wav, ogg, opus, mp3 or m4a")
    group.add_argument(
        "--audio-n-channels", type=parse_positive_int, metavar="N", help="default: 1"
    )
    group.add_argument(
        "--max-workers", type=_parse_max_workers, metavar="N", help="parallel downloads (1)"
    )
    group.add_argument(
        "--num-dl-attempts", type=parse_positive_int, metavar="N", help="per clip (2)"
    )
    group.add_argument(
        "--clip-timeout", type=parse_seconds, metavar="S", help="timeout per attempt"
    )
    group.add_argument("--pause", type=parse_seconds, metavar="S", help="between two videos")
    add_boolean_flag(group, "--retry-unavailable", "retry unavailable videos", default=None)
    group.add_argument("--ffmpeg-path", metavar="FILE")
    group.add_argument("--ytdlp-path", metavar="FILE")
    group.add_argument(
        "--ytdlp-opts",
        action="append",
        metavar="ARG",
        help="arguments for yt-dlp, up to the next flag of this command",
    )


def preprocess_argv(argv: list[str], flags: Collection[str]) -> list[str]:
    """Rewrite each yt-dlp argument as `--ytdlp-opts=ARG`, or argparse would parse it as a flag.

    Args:
        argv: The command's arguments.
        flags: The command's own flags. One of them ends the yt-dlp arguments, unless it is first.
    """
    prepared, ytdlp_count = [], None
    for arg in argv:
        if arg == "--ytdlp-opts":
            ytdlp_count = 0
        elif ytdlp_count is None or (ytdlp_count and arg.partition("=")[0] in flags):
            prepared.append(arg)
            ytdlp_count = None
        else:
            is_command_line = arg.startswith("-") and " " in arg.partition("=")[0]
            arguments = _split_command_line(arg) if is_command_line else [arg]
            prepared += [f"--ytdlp-opts={argument}" for argument in arguments]
            ytdlp_count += 1
    return prepared


def _split_command_line(text: str) -> list[str]:
    """Split as a shell does, but keep the backslashes of Windows paths."""
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    if sys.platform == "win32" or not re.search(r"""\\[ '"]""", text):
        lexer.escape = ""
    try:
        return list(lexer)
    except ValueError as error:  # the message omits `text`, which may contain a password
        raise UsageError(f"--ytdlp-opts cannot be split into arguments: {error}.") from None


def run(args: argparse.Namespace) -> int:
    from aac_datasets.acquire.download import download_selections
    from aac_datasets.acquire.plan import DownloadOptions
    from aac_datasets.acquire.youtube import VideoOptions

    selections = _build_selections(args)
    videos = _get_given_flags(args, _VIDEO_FLAGS)
    if videos.get("max_workers") == 0:
        videos["max_workers"] = None
    options = DownloadOptions(
        download_audio=args.download_audio,
        force=args.force,
        verify_files=args.verify_files,
        clean_archives=args.clean_archives,
        dry_run=args.dry_run,
        videos=VideoOptions(**videos),
    )
    report = download_selections(selections, options)
    lines = [str(report.plan)] if args.dry_run else []
    for name, coverage in report.coverage.items():
        count = (
            f"{coverage} clips" if args.download_audio else f"{coverage.expected:,} clips listed"
        )
        lines.append(f"{name}: {count}")
    if report.failure_count:
        lines.append(f"{report.failure_count:,} clips failed. Run the same command to retry them.")
    result = {
        "plan": report.plan.to_dict(),
        "subsets": {
            name: {"present": coverage.present, "expected": coverage.expected}
            for name, coverage in report.coverage.items()
        },
        "failed": report.failure_count,
    }
    print_result(args, result, "\n".join(lines))
    return int(report.failure_count > 0)


def _build_selections(args: argparse.Namespace) -> "list[Selection]":
    from aac_datasets.base.environment import resolve_root
    from aac_datasets.corpora import CORPORA, AudioLayout, get_corpus
    from aac_datasets.selection import Criteria, build_corpus_selection
    from aac_datasets.selection.spec import resolve_default_download, split_spec

    spec = args.corpus if args.subsets else resolve_default_download(args.corpus)
    name, version, subset = split_spec(spec) or (spec, None, None)
    corpus = get_corpus(name)
    for flag in _get_given_flags(args, (*_VIDEO_FLAGS, "with_tags")):
        if not _supports_flag(corpus, flag):
            names = " and ".join(n for n, each in CORPORA.items() if _supports_flag(each, flag))
            raise UsageError(f"--{flag.replace('_', '-')} is for {names}, not for {name}.")
    if version and args.version and version != args.version:
        raise UsageError(f"{args.corpus} and --version {args.version} disagree. Give one version.")
    version = corpus.resolve_version(version or args.version)
    subsets = [subset] if subset is not None else []
    subsets += [part for text in args.subsets or () for part in text.split(",") if part]
    subsets = subsets or corpus.list_default_subsets(version)
    criteria = Criteria(args.exclude, args.min_duration, args.max_duration)
    # As in 0.7, the command downloads AudioCaps' tags with its audio by default.
    tags: dict[str, Any] = {"with_tags": corpus.uses_audioset_tags and args.download_audio}
    layout = AudioLayout(**tags | _get_given_flags(args, _LAYOUT_FLAGS))
    root = resolve_root(args.root)
    return [
        build_corpus_selection(name, each, version, root, criteria, layout)
        for each in dict.fromkeys(subsets)
    ]


def _supports_flag(corpus: "Corpus", flag: str) -> bool:
    """Return whether `flag`, a video option or "with_tags", applies to `corpus`."""
    has_tag_files = any(file.get("only_for_tags") for file in corpus.manifest.get("files", ()))
    if flag == "with_tags":
        return corpus.uses_audioset_tags or has_tag_files
    return corpus.has_layout_options


def _get_given_flags(args: argparse.Namespace, flags: Collection[str]) -> dict[str, Any]:
    return {flag: getattr(args, flag) for flag in flags if getattr(args, flag) is not None}


def _parse_max_workers(text: str) -> int:
    """Return 0 for "none", which derives the number of workers from the number of cores."""
    return 0 if text.lower() in ("none", "null") else parse_positive_int(text)
