"""The download state of a split: a hidden JSON file beside its audio directory."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from aac_datasets.base.errors import DataError
from aac_datasets.base.files import write_atomically

_FORMAT_VERSION = 1


@dataclass
class DownloadState:
    """What downloads have requested and what the archives contain, as lists of file names."""

    requested: list[str] = field(default_factory=list)  # by completed downloads
    pending: list[str] = field(default_factory=list)  # by the last download, if it is incomplete
    absent: list[str] = field(default_factory=list)  # in the metadata, but in no archive
    absent_by_local_copy: bool = False  # `absent` comes from local archives, not the host's
    damaged: list[str] = field(default_factory=list)  # published, but not decodable
    listed: list[str] | None = None  # the archive's members, for a subset without metadata

    @property
    def unobtainable(self) -> set[str]:
        """File names that no download can provide."""
        return {*self.absent, *self.damaged}

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": _FORMAT_VERSION,
            "wanted": self.requested,
            "pending": self.pending,
            "absent": self.absent,
            "absent_by_local_copy": self.absent_by_local_copy,
            "damaged": self.damaged,
            "listed": self.listed,
        }

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> Self:
        """Invert `to_dict`. A missing key takes its default; an unknown key raises ValueError."""
        defaults = cls().to_dict()
        if unknown_keys := content.keys() - defaults.keys():
            raise ValueError(f"unknown keys: {sorted(unknown_keys)}")
        values = {**defaults, **content}
        return cls(
            requested=values["wanted"],
            pending=values["pending"],
            absent=values["absent"],
            absent_by_local_copy=values["absent_by_local_copy"],
            damaged=values["damaged"],
            listed=values["listed"],
        )


def read_download_state(audio_directory: Path) -> DownloadState | None:
    """Read the state of `audio_directory`. None if it has none, as in a root filled by 0.7."""
    path = _get_state_path(audio_directory)
    if not path.is_file():
        return None
    try:
        content = json.loads(path.read_bytes())
        if content["format"] == _FORMAT_VERSION:
            return DownloadState.from_dict(content)
    except (ValueError, KeyError, TypeError):
        raise DataError(f"{path} is damaged. Delete it and run the download again.") from None
    raise DataError(f"{path} is from a later release of aac-datasets. Upgrade the package.")


def list_archive_clips(audio_directory: Path, suffix: str) -> list[str]:
    """Return the file names that a download recorded, else those on disk that end in `suffix`."""
    state = read_download_state(audio_directory)
    names_on_disk = (path.name for path in audio_directory.glob(f"[!.]*{suffix}"))
    return sorted(state.listed if state and state.listed else names_on_disk)


@contextmanager
def edit_download_state(audio_directory: Path) -> Iterator[DownloadState]:
    """Yield the state of `audio_directory` and save it on exit. Requires the corpus's lock."""
    state = read_download_state(audio_directory) or DownloadState()
    yield state
    with write_atomically(_get_state_path(audio_directory)) as temporary_path:
        temporary_path.write_text(json.dumps(state.to_dict()), encoding="utf-8")


def _get_state_path(audio_directory: Path) -> Path:
    return audio_directory.with_name(f".{audio_directory.name}.json")
