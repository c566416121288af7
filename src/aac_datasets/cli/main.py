"""The `aac-datasets` entry point: command dispatch, and conversion of errors to exit statuses."""

import argparse
import errno
import gc
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from aac_datasets.base.errors import AacDatasetsError, UsageError
from aac_datasets.base.terminal import escape_output
from aac_datasets.base.version import __version__
from aac_datasets.cli.arguments import CommandParser
from aac_datasets.cli.signals import resend_dropped_interrupts

_COMMANDS = {
    "download": "download a corpus, or repair an existing copy",
    "check": "read every file, and list those that are missing or corrupt",
    "info": "print versions and settings",
    "import": "import AudioCaps or MusicCaps audio from a local directory",
    "overlap": "find the clips that datasets share, by source id or by sound",
    "embed": "precompute encoder embeddings into an HDF5 cache",
    "train": "train a captioner or a retrieval model, and score it on the test sets",
    "caption": "caption audio with a trained or a published model",
    "search": "find clips by text, with a retrieval run or a CLAP model",
    "export": "write a run's model alone, with a model card, for sharing",
    "evaluate": "score captions or runs, and compare systems",
    "report": "write an HTML report of a dataset or a run",
    "speech": "predict emotion over time, or fine-tune a transcriber (extra `speech`)",
    "vision": "score keywords in images, or turn lip video into speech (extra `vision`)",
    "demo": "download, embed, train, caption and score a small synthetic corpus, offline",
}

# Collections of the middle generation per full collection. At Python's default of 10, importing
# torch and transformers runs seven full collections, which take a second.
_FULL_COLLECTION_THRESHOLD = 200


def run_program(*command: str) -> int:
    """The console script `aac-datasets`: run `main` in a process that exits afterwards.

    `command` is prepended to `sys.argv[1:]`.
    """
    gc.set_threshold(*gc.get_threshold()[:2], _FULL_COLLECTION_THRESHOLD)
    try:
        return main([*command, *sys.argv[1:]])
    finally:
        gc.collect()  # runs finalizers, such as the cleanup of a generator that an error suspended
        gc.freeze()  # or else the interpreter's shutdown traverses all objects several times


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv` (default: `sys.argv[1:]`), and return its exit status."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    if not arguments or arguments[0] not in _COMMANDS:
        return _list_commands("aac-datasets", "Audio captioning datasets", _COMMANDS, arguments)
    name, *arguments = arguments
    command: Any = import_module(f"aac_datasets.cli.{name.replace('import', 'import_audio')}")
    summary = _COMMANDS[name]
    while hasattr(command, "COMMANDS"):  # a group: the next argument is its subcommand
        if not arguments or arguments[0] not in command.COMMANDS:
            summaries = {subcommand: entry[0] for subcommand, entry in command.COMMANDS.items()}
            return _list_commands(f"aac-datasets {name}", summary, summaries, arguments)
        subcommand, *arguments = arguments
        name, (summary, command) = f"{name} {subcommand}", command.COMMANDS[subcommand]
        command = import_module(command) if isinstance(command, str) else command
    args = _parse_arguments(command, name, arguments, summary)
    if isinstance(sys.stdout, io.TextIOWrapper):  # so that any file name prints in any locale
        sys.stdout.reconfigure(errors="backslashreplace")
    with escape_output():
        return _run_command(command, args)


def download() -> int:
    """The console script `aac-datasets-download`."""
    return run_program("download")


def check() -> int:
    """The console script `aac-datasets-check`."""
    return run_program("check")


def info() -> int:
    """The console script `aac-datasets-info`."""
    return run_program("info")


def _list_commands(
    program: str, summary: str, commands: dict[str, str], arguments: list[str]
) -> int:
    """Handle `--help`, `--version`, or `arguments` that do not start with one of `commands`."""
    parser = CommandParser(prog=program, description=_format_sentence(summary))
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, text in commands.items():
        subparsers.add_parser(name, help=text)
    if arguments and arguments[0].startswith("--root"):
        parser.error(f"give the command first, as in: {program} {next(iter(commands))} --root data")
    parser.parse_args(arguments)
    parser.print_help()
    return 0


def _format_sentence(summary: str) -> str:
    return f"{summary[:1].upper()}{summary[1:]}."


def _parse_arguments(
    command: Any, name: str, argv: list[str], summary: str = ""
) -> argparse.Namespace:
    parser = CommandParser(
        prog=f"aac-datasets {name}", description=_format_sentence(summary), allow_abbrev=False
    )
    parser.add_argument("--root", help="the data directory (default: $AAC_DATASETS_ROOT, else .)")
    parser.add_argument(
        "--verbose", type=int, default=1, metavar="N", help="0 warnings, 1 progress, 2 debug"
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    command.add_arguments(parser)
    argv = [parser.normalize_flag(argument) for argument in argv]
    if hasattr(command, "preprocess_argv"):
        try:
            argv = command.preprocess_argv(argv, parser.actions_by_flag)
        except UsageError as error:
            parser.error(str(error))
    return parser.parse_intermixed_args(parser.bind_boolean_flags(argv))


def _run_command(command: Any, args: argparse.Namespace) -> int:
    from aac_datasets.base.progress import set_verbosity

    try:
        with set_verbosity(args.verbose), resend_dropped_interrupts():
            status = int(command.run(args))
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        print("Interrupted. Run the same command to resume.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as in `aac-datasets overlap ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (AacDatasetsError, OSError) as error:
        if args.verbose >= 2:
            raise
        is_disk_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
        advice = (
            ". The disk is full: free some space and run the same command." if is_disk_full else ""
        )
        print(f"error: {error}{advice}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
