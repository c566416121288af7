"""The options of a download, the clips that it requests, and its plan of transfers."""

import shutil
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from aac_datasets.acquire.youtube import VideoOptions
from aac_datasets.base.errors import DownloadError
from aac_datasets.base.progress import format_bytes
from aac_datasets.corpora import ClipTable, Split


@dataclass(frozen=True)
class DownloadOptions:
    download_audio: bool = True  # False downloads only the metadata
    force: bool = False  # download existing files again
    verify_files: bool = False  # decode existing clips entirely to find corrupt ones
    clean_archives: bool = False  # delete each archive that this run downloads, once extracted
    dry_run: bool = False
    videos: VideoOptions = field(default_factory=VideoOptions)


@dataclass(frozen=True)
class DownloadRequest:
    """Clips to download into the audio directory of `split`."""

    split: Split
    clips: ClipTable | None  # None for all clips, if only the archive lists them
    selected_clips: ClipTable | None = None  # `clips`, and the selected ones already on disk

    @cached_property
    def file_names(self) -> frozenset[str]:
        """The file names of `clips`; empty if `clips` is None."""
        return frozenset(() if self.clips is None else self.clips.values("fname"))


@dataclass(frozen=True)
class Transfer:
    name: str
    size: int | None  # remaining bytes; None if unknown
    remark: str = ""


@dataclass
class DownloadPlan:
    root: Path
    transfers: list[Transfer] = field(default_factory=list)
    licences: dict[str, str] = field(default_factory=dict)  # by corpus name

    def add(self, transfers: Iterable[Transfer], splits: Iterable[Split]) -> None:
        """Add `transfers`, and the licences of `splits`."""
        self.transfers += transfers
        self.licences |= {split.manifest["name"]: split.manifest["licence"] for split in splits}

    @property
    def size(self) -> int:
        """The total bytes of the transfers whose size is known."""
        return sum(transfer.size or 0 for transfer in self.transfers)

    def to_dict(self) -> dict[str, Any]:
        return {
            "files": [{"name": t.name, "size": t.size, "remark": t.remark} for t in self.transfers],
            "bytes": self.size,
            "free_bytes": get_free_bytes(self.root),
            "licences": self.licences,
        }

    def __str__(self) -> str:
        if not self.transfers:
            return f"Nothing to fetch: {self.root} is complete."
        lines = [f"To fetch into {self.root}:"]
        for transfer in self.transfers:
            size = "?" if transfer.size is None else format_bytes(transfer.size)
            lines.append(f"  {size:>9}  {transfer.name}  {transfer.remark}".rstrip())
        is_size_known = all(transfer.size is not None for transfer in self.transfers)
        lines.append(
            f"Total: {'' if is_size_known else 'at least '}{format_bytes(self.size)}. "
            f"Free disk: {format_bytes(get_free_bytes(self.root))}."
        )
        lines += [f"Licence of {name}: {terms}" for name, terms in self.licences.items()]
        return "\n".join(lines)


def get_free_bytes(path: Path) -> int:
    """Return the free space on the file system of `path`, which need not exist."""
    path = path.absolute()
    return shutil.disk_usage(next(p for p in (path, *path.parents) if p.exists())).free


def check_disk_space(directory: Path, required_bytes: int, purpose: str) -> None:
    """Raise DownloadError, naming `purpose`, unless `directory` has `required_bytes` free."""
    if required_bytes > (free_bytes := get_free_bytes(directory)):
        raise DownloadError(
            f"Not enough disk space in {directory}: {purpose} needs "
            f"{format_bytes(required_bytes)} and {format_bytes(free_bytes)} is free. "
            "Free some space and run the same command; it resumes."
        )
