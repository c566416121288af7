"""The exception hierarchy. The command line prints these errors without a traceback."""

from collections.abc import Collection, Iterable
from pathlib import Path


class AacDatasetsError(Exception):
    """Base class of every error that this package raises deliberately."""


class UsageError(AacDatasetsError, ValueError):
    """An argument or a setting is invalid."""


class DataError(AacDatasetsError, RuntimeError):
    """A file is malformed or inconsistent. `path` is that file, for callers that can repair it."""

    def __init__(self, message: str, *, path: Path | None = None) -> None:
        super().__init__(message)
        self.path = path


class MissingDataError(DataError):
    """A required file does not exist."""


class AudioError(DataError):
    """A clip cannot be read.

    `problem` is "missing", "empty", "truncated" or "undecodable"; or, for a file that may be
    intact, "too large", "inaccessible" or "wrong rate".
    """

    def __init__(self, message: str, problem: str = "undecodable") -> None:
        super().__init__(message)
        self.problem = problem

    @property
    def is_file_corrupt(self) -> bool:
        """Whether the file exists and must be replaced."""
        return self.problem in ("empty", "truncated", "undecodable")


class ComputeError(AacDatasetsError, RuntimeError):
    """An encoder, a device or another rank failed, and no input file is the cause."""


class DownloadError(AacDatasetsError, RuntimeError):
    """A download failed."""


def validate_choice(label: str, value: object, choices: Collection[str]) -> None:
    """Raise `UsageError` unless `value` is in `choices`. `label` names it in the message."""
    if not isinstance(value, str) or value not in choices:
        raise UsageError(f"Unknown {label} {value!r}. Choose from: {', '.join(choices)}.")


def format_names(names: Iterable[object], max_count: int = 3) -> str:
    """Quote the first `max_count` of `names` and count the others, for an error message."""
    name_list = list(names)
    text = ", ".join(repr(str(name)) for name in name_list[:max_count])
    return f"{text} and {len(name_list) - max_count:,} more" if len(name_list) > max_count else text
