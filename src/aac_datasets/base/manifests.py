"""Load the TOML manifests that hold every URL, checksum, encoding, licence and citation."""

import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from aac_datasets.base.environment import expand_path
from aac_datasets.base.errors import UsageError
from aac_datasets.base.tables import read_text

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_CHECKSUM = re.compile(r"md5:[0-9a-f]{32}|sha256:[0-9a-f]{64}")


@dataclass(frozen=True)
class RemoteFile:
    """A downloadable file. `checksum` validates a copy; `size`, in bytes, is for planning.

    A download is aborted once it exceeds `max_size` bytes.
    """

    url: str
    checksum: str | None = None
    size: int | None = None
    max_size: int | None = None

    @classmethod
    def from_entry(cls, entry: Mapping[str, Any]) -> "RemoteFile":
        """Validate a manifest `entry` with the keys `url` and, optionally, `checksum`, `size`."""
        checksum = entry.get("checksum", "").lower() or None
        if checksum and not _CHECKSUM.fullmatch(checksum):
            raise UsageError(
                f"The manifest gives the checksum {checksum!r} for {entry['url']}. "
                'Write it as "md5:<32 hex digits>" or "sha256:<64 hex digits>".'
            )
        if not isinstance(size := entry.get("size"), int | None):
            raise UsageError(
                f"The manifest gives the size {size!r} for {entry['url']}. Write an integer "
                "number of bytes, without quotes."
            )
        return cls(entry["url"], checksum, size)


def get_manifest_directory() -> Path:
    """Return the directory of the packaged manifests, in a wheel or in a source checkout."""
    wheel_directory = _PACKAGE_DIRECTORY / "manifests"
    return (
        wheel_directory if wheel_directory.is_dir() else _PACKAGE_DIRECTORY.parents[1] / "manifests"
    )


def load_manifest(name: str) -> Mapping[str, Any]:
    """Read `<name>.toml` from the directory `AAC_DATASETS_MANIFESTS`, else from the package."""
    path, is_override = get_manifest_directory() / f"{name}.toml", False
    if override := os.environ.get("AAC_DATASETS_MANIFESTS"):
        directory = expand_path(override)
        if not directory.is_dir():
            raise UsageError(f"AAC_DATASETS_MANIFESTS is {override!r}, which is not a directory.")
        if (directory / path.name).exists():
            path, is_override = directory / path.name, True
    try:
        manifest = _parse_toml(read_text(path) if is_override else path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from error
    if is_override and "subsets" in manifest and "default_subsets" not in manifest:
        # An override that has only its subsets' URLs inherits the packaged manifest's other keys.
        return {
            **_parse_toml((get_manifest_directory() / path.name).read_text("utf-8")),
            **manifest,
        }
    return manifest


@lru_cache(maxsize=32)
def _parse_toml(text: str) -> Mapping[str, Any]:
    return tomllib.loads(text)
