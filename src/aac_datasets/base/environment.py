"""The process environment: variables, torchrun, CPU count, optional packages, and `gc`.

Environment variables are read on each call.
"""

import gc
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from aac_datasets.base.errors import UsageError

PathLike = str | os.PathLike[str]
# WORLD_SIZE alone is not sufficient: a cluster scheduler may set it for independent commands.
_RENDEZVOUS_VARIABLES = ("WORLD_SIZE", "RANK", "MASTER_ADDR", "MASTER_PORT")
_BUILTIN_PATHS = {"root": ".", "ffmpeg_path": "ffmpeg", "ytdlp_path": "yt-dlp", "zip_path": "zip"}
_path_overrides: dict[str, str | None] = {}


def expand_path(path: PathLike) -> Path:
    """Expand `~` and environment variables in `path`."""
    return Path(_expand_variables(path))


def get_default_path(setting: str) -> str:
    """Return the value from `set_default_path`, else `AAC_DATASETS_<SETTING>`, else the built-in.

    Args:
        setting: "root", "ffmpeg_path", "ytdlp_path" or "zip_path".
    """
    path = _path_overrides.get(setting) or os.environ.get(f"AAC_DATASETS_{setting.upper()}")
    return _expand_variables(path or _BUILTIN_PATHS[setting])


def set_default_path(setting: str, path: PathLike | None) -> None:
    """Override the default of `setting` in this process. A `path` of None removes the override."""
    _path_overrides[setting] = None if path is None else os.fspath(path)


def resolve_root(root: PathLike | None) -> Path:
    """Return the data directory: `root`, else the default."""
    return Path(get_default_path("root")) if root is None else expand_path(root)


def resolve_ffmpeg(path: PathLike | None = None) -> str:
    """Return the ffmpeg command: `path`, else the default."""
    return _expand_variables(path) if path else get_default_path("ffmpeg_path")


def resolve_ytdlp(path: PathLike | None = None) -> str:
    """Return the yt-dlp command: `path`, else the default."""
    return _expand_variables(path) if path else get_default_path("ytdlp_path")


def _expand_variables(path: PathLike) -> str:
    # Not through Path, which fails on "~name" and turns "./ffmpeg" into a name to look up on PATH.
    return os.path.expanduser(os.path.expandvars(path))  # noqa: PTH111


def get_cache_directory() -> Path:
    """Return the directory for rebuildable files, which lets the root be read-only."""
    cache_home = expand_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return expand_path(os.environ.get("AAC_DATASETS_CACHE_DIR") or cache_home / "aac_datasets")


def get_env_number(variable: str, default: float) -> float:
    """Return the environment `variable` as a finite non-negative number, or `default` if unset."""
    text = os.environ.get(variable)
    if not text:
        return default
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise UsageError(f"{variable} is {text!r}. Set it to a number such as {default:g}.")
    return value


def get_cpu_count() -> int:
    """Return the number of cores in this process's affinity mask, which a scheduler may limit."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def check_extra_installed(extra: str, purpose: str, *modules: str) -> None:
    """Raise `UsageError` unless all `modules` are installed. Call it before importing them.

    Args:
        extra: The extra of this package that installs them.
        purpose: The feature that needs them, as the subject of the message.
        modules: Top-level import names.
    """
    for module in modules:
        if find_spec(module) is None:
            raise UsageError(
                f"{purpose} needs the package {module}, from the extra `{extra}`. "
                f'In a clone of aac_datasets, run: pip install ".[{extra}]"'
            )


@contextmanager
def disable_gc() -> Iterator[None]:
    """Disable cyclic garbage collection in the block.

    Allocating many acyclic objects, such as table rows, triggers collections of the entire heap.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def is_distributed() -> bool:
    """Return whether the environment describes a process group of more than one rank."""
    return all(map(os.environ.get, _RENDEZVOUS_VARIABLES)) and os.environ["WORLD_SIZE"] != "1"


def is_rank_zero_process() -> bool:
    """Return whether this process is rank 0, or is not distributed."""
    return not is_distributed() or os.environ["RANK"] == "0"
