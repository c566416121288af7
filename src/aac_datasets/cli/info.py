"""`aac-datasets info`: print versions, paths and backends as JSON."""

import argparse
import json
import platform
from importlib import metadata
from pathlib import Path

from aac_datasets.base import environment
from aac_datasets.base.version import __version__

_LIBRARIES = (
    "torch",
    "numpy",
    "pandas",
    "pyarrow",
    "soundfile",
    "miniaudio",
    "av",
    "h5py",
    "yt-dlp",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command has no specific options, and always prints JSON."""


def run(args: argparse.Namespace) -> int:
    # Imported late, so that `--help` does not import torch.
    from aac_datasets.backends.device import resolve_device
    from aac_datasets.backends.inference import describe_backend

    info = {
        "aac_datasets": __version__,
        "python": platform.python_version(),
        "os": platform.platform(),
        "architecture": platform.machine(),
        **{name.replace("-", "_"): _get_version(name) for name in _LIBRARIES},
        "package_path": str(Path(__file__).parents[1]),
        "root": str(environment.resolve_root(args.root)),
        "cache_dir": str(environment.get_cache_directory()),
        "ffmpeg_path": environment.resolve_ffmpeg(),
        "ytdlp_path": environment.resolve_ytdlp(),
        "backend": describe_backend(resolve_device("auto")),
    }
    print(json.dumps(info, indent=2))
    return 0


def _get_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
