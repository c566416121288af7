"""Constructors of the `AudioError` messages that all readers share."""

import os
from functools import lru_cache
from pathlib import Path

from aac_datasets.audio.waveform import CLIP_SUFFIXES
from aac_datasets.base.errors import AudioError
from aac_datasets.base.file_names import fold_file_name, remove_suffix

FLAC_REPAIR_ADVICE = (
    " If it was trimmed on purpose, repair its header by encoding it again: "
    "ffmpeg -i IN.flac OUT.flac"
)


def make_truncated_error(path: str, advice: str = "") -> AudioError:
    """Return the error for a `path` shorter than its header declares. `advice` is appended."""
    message = f"{path} is truncated: it ends before its header says.{advice}"
    return AudioError(message, "truncated")


def make_empty_error(path: str) -> AudioError:
    """Return the error for an audio file `path` without samples."""
    return AudioError(f"{path} is empty: it has a header but no samples.", "empty")


def make_undecodable_error(path: str, reason: str) -> AudioError:
    """Return the error for a corrupt or non-audio `path`. `reason` is a clause."""
    return AudioError(f"{path} cannot be decoded ({reason}). Replace the file.")


def make_non_finite_error(path: str) -> AudioError:
    """Return the error for an audio file `path` with NaN or infinite samples."""
    return AudioError(f"{path} holds NaN or infinite samples. Replace the file.")


def make_inaccessible_error(path: str, reason: str | None) -> AudioError:
    """Return the error for a `path` that cannot be opened. `reason` is a clause."""
    return AudioError(f"{path} cannot be opened: {reason}.", "inaccessible")


def make_missing_error(path: str) -> AudioError:
    """Return the error for a missing `path`, with a similar existing name if there is one."""
    suggestion = suggest_file_name(path)
    hint = f" Is it {suggestion!r}? Names must match in letter case, leading zeros and suffix."
    return AudioError(f"{path} is missing.{hint if suggestion else ''}", "missing")


def suggest_file_name(path: str) -> str | None:
    """Return the name of a sibling of `path` that differs only in case, leading zeros or suffix.

    Windows ignores letter case, and a spreadsheet converts 007 to 7.
    """
    directory, name = os.path.split(path)
    try:
        index = _index_directory(directory, Path(directory).stat().st_mtime_ns)
    except OSError:
        return None
    suggestion = index.get(_normalize_name(name))
    return None if suggestion == name else suggestion


@lru_cache(maxsize=4)
def _index_directory(directory: str, _mtime_ns: int) -> dict[str, str]:
    """Map normalized names to file names. `_mtime_ns` is only part of the cache key."""
    return {_normalize_name(name): name for name in os.listdir(directory or ".")}  # noqa: PTH208


def _normalize_name(name: str) -> str:
    return remove_suffix(fold_file_name(name), CLIP_SUFFIXES).strip().lstrip("0")
