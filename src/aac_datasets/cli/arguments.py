"""The argument parser, and the argument types and options that several commands share."""

import argparse
import json
import math
import re
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NoReturn, Protocol

from aac_datasets.base.environment import is_rank_zero_process
from aac_datasets.base.terminal import escape_text

_TRUE, _FALSE = ("true", "t", "yes", "y", "1"), ("false", "f", "no", "n", "0")


class ArgumentContainer(Protocol):
    """A parser or one of its argument groups."""

    def add_argument(self, *flags: str, **options: Any) -> argparse.Action: ...


class CommandParser(argparse.ArgumentParser):
    """A parser for a single command line. It never drops a value of a repeated option.

    Attributes:
        actions_by_flag: The action of each option string, including those of argument groups.
    """

    def __init__(self, **options: Any) -> None:
        self.actions_by_flag: dict[str, argparse.Action] = {}
        self._record_options(self)
        super().__init__(**options)
        for action_name in (None, "store"):
            self.register("action", action_name, _StoreOnceAction)

    def add_argument_group(self, *args: Any, **options: Any) -> Any:
        return self._record_options(super().add_argument_group(*args, **options))

    def add_mutually_exclusive_group(self, **options: Any) -> Any:
        return self._record_options(super().add_mutually_exclusive_group(**options))

    def error(self, message: str) -> NoReturn:
        super().error(escape_text(message))

    def normalize_flag(self, argument: str) -> str:
        """Convert `--max_workers` to `--max-workers`, if the parser has that option."""
        normalized = re.sub(r"^--\w[\w-]*", lambda flag: flag[0].replace("_", "-"), argument)
        return normalized if normalized.partition("=")[0] in self.actions_by_flag else argument

    def bind_boolean_flags(self, argv: list[str]) -> list[str]:
        """Append `=true` to each boolean flag that would consume a non-boolean next argument."""
        bound = argv.copy()
        for index, (argument, next_argument) in enumerate(pairwise(argv)):
            action = self.actions_by_flag.get(argument)
            if action and action.type is parse_boolean and not is_boolean(next_argument):
                bound[index] = f"{argument}=true"
        return bound

    def _record_options(self, container: Any) -> Any:
        """Wrap `container.add_argument`, since argparse has no public list of its options."""
        add_argument: Callable[..., argparse.Action] = container.add_argument

        def add_and_record(*flags: str, **options: Any) -> argparse.Action:
            action = add_argument(*flags, **options)
            self.actions_by_flag |= dict.fromkeys(action.option_strings, action)
            return action

        container.add_argument = add_and_record
        return container


class _StoreOnceAction(argparse.Action):
    """A repeated list option accumulates. Any other repeated option must have the same value."""

    _is_stored = False

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        if self._is_stored and option_string:
            previous = getattr(namespace, self.dest)
            if self.nargs in ("+", "*"):
                values = [*previous, *values]
            elif values != previous:
                raise argparse.ArgumentError(
                    self, f"takes one value, but was given {previous!r} and {values!r}. Remove one."
                )
        self._is_stored = True
        setattr(namespace, self.dest, values)


def is_boolean(text: str) -> bool:
    """Whether `parse_boolean` accepts `text`."""
    return text.lower() in _TRUE + _FALSE


def parse_boolean(text: str) -> bool:
    """An argparse type: true, t, yes, y or 1, or their opposites, in any letter case."""
    if not is_boolean(text):
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return text.lower() in _TRUE


def parse_positive_int(text: str) -> int:
    """An argparse type: an integer of 1 or more."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer of 1 or more")
    return int(text)


def parse_seconds(text: str) -> float:
    """An argparse type: a non-negative duration in seconds, which may be `inf`."""
    if not 0 <= float(text) <= math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")
    return float(text)


def add_boolean_flag(
    parser: ArgumentContainer, flag: str, help: str, default: bool | None = False
) -> None:
    """Add a `flag` whose value is optional: `--force`, `--force false`."""
    parser.add_argument(
        flag, type=parse_boolean, nargs="?", const=True, default=default, metavar="BOOL", help=help
    )


def add_device_argument(parser: ArgumentContainer) -> None:
    """Add `--device`, for `backends.device.resolve_device`."""
    parser.add_argument(
        "--device", default="auto", help="auto (the default), cpu, cuda, cuda:N or mps"
    )


def add_set_argument(parser: ArgumentContainer, help: str) -> None:
    """Add `--set KEY=VALUE ...`, for `base.config.parse_assignments`."""
    parser.add_argument(
        "--set", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help=help
    )


def add_selection_arguments(parser: ArgumentContainer) -> None:
    """Add `--exclude`, `--min-duration` and `--max-duration`."""
    parser.add_argument(
        "--exclude",
        nargs="+",
        action="extend",
        default=[],
        metavar="SPEC",
        help="exclude clips that share a source with these SPECs, or that a pairs file lists",
    )
    parser.add_argument(
        "--min-duration", type=parse_seconds, metavar="S", help="exclude shorter clips"
    )
    parser.add_argument(
        "--max-duration", type=parse_seconds, metavar="S", help="exclude longer clips"
    )


def print_result(args: argparse.Namespace, result: Any, text: str) -> None:
    """Print `result` as JSON if `args.json` is set, and otherwise `text`."""
    print(json.dumps(result, indent=2) if args.json else text)


def print_on_rank_zero(args: argparse.Namespace, result: Any, text: str) -> None:
    """As `print_result`, for a command whose ranks all have the same result."""
    if is_rank_zero_process():
        print_result(args, result, text)
