"""Write verified archive members, and extract tar archives. See `seven_zip` and `remote_zip`."""

import logging
import shutil
import tarfile
import zlib
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from aac_datasets.base.errors import DataError, format_names

log = logging.getLogger(__name__)

# Receives a number of bytes. It may raise to cancel the extraction.
ProgressCallback = Callable[[int], object]


class ArchiveError(DataError):
    """An archive, or one of its members, is corrupt."""


@dataclass(frozen=True, slots=True)
class ArchiveMember:
    path: str  # inside the archive; never used as a path on disk
    size: int  # uncompressed bytes
    crc: int | None

    @property
    def name(self) -> str:
        return self.path.replace("\\", "/").rpartition("/")[2]


MemberT = TypeVar("MemberT", bound=ArchiveMember)


@dataclass(frozen=True)
class ExtractionTarget:
    output_directory: Path
    staging_directory: Path  # on the same file system; contains members until they are verified


def select_members(
    archive_name: str, members: Iterable[MemberT], names: Collection[str] | None
) -> list[MemberT]:
    """Return the members whose base name is in `names` (all if None), without unsafe paths.

    Raises:
        ArchiveError: Two selected members have the same base name and different content.
    """
    selected: dict[str, MemberT] = {}
    unsafe_paths = []
    for member in members:
        name = member.name
        if is_unsafe_path(member.path):
            unsafe_paths.append(member.path)
        elif name and (names is None or name in names):
            first = selected.setdefault(name, member)
            if (first.size, first.crc) != (member.size, member.crc):
                raise ArchiveError(
                    f"{archive_name} contains two different files named {name!r}, so it is not "
                    "the published archive. Remove it and run the same command."
                )
    if unsafe_paths:
        log.warning(
            "Ignored paths pointing outside %s: %s", archive_name, format_names(unsafe_paths)
        )
    return list(selected.values())


def is_unsafe_path(path: str) -> bool:
    """Return whether a member's `path` is absolute or has a ".." component."""
    path = path.replace("\\", "/")
    return path.startswith("/") or path[1:3] == ":/" or ".." in path.split("/")


class MemberWriter:
    """Writes one member to the staging directory; `commit` verifies and renames it."""

    def __init__(self, member: ArchiveMember, target: ExtractionTarget) -> None:
        self.member = member
        self.bytes_written = 0
        self._staged_path = target.staging_directory / member.name
        self._output_path = target.output_directory / member.name
        self._file = self._staged_path.open("wb")
        self._crc = 0

    def write(self, data: bytes | bytearray | memoryview) -> None:
        self.bytes_written += len(data)
        if self.bytes_written > self.member.size:
            raise ArchiveError(f"{self.member.name} exceeds its listed size")
        self._crc = zlib.crc32(data, self._crc)
        self._file.write(data)

    def commit(self) -> None:
        self._file.close()
        if self.bytes_written != self.member.size or self.member.crc not in (None, self._crc):
            raise ArchiveError(f"{self.member.name} fails its CRC check")
        self._staged_path.replace(self._output_path)

    def close(self) -> None:
        """Delete the staged file, unless it was committed."""
        try:
            self._file.close()
        finally:
            self._staged_path.unlink(missing_ok=True)


def extract_tar(path: Path, output_directory: Path, on_progress: ProgressCallback) -> None:
    """Extract the regular files of a .tar.gz, with their directory tree.

    Links, devices and paths that lead outside `output_directory` are skipped.

    Args:
        path: The archive, already verified by its checksum.
        output_directory: An empty staging directory.
        on_progress: Called after each member with the number of compressed bytes read for it.
    """
    with path.open("rb") as file:
        position = 0
        try:
            with tarfile.open(fileobj=file, mode="r:gz") as archive:
                for member in archive:
                    is_safe = member.isfile() and not is_unsafe_path(member.name)
                    if is_safe and (source := archive.extractfile(member)):
                        output_path = output_directory / member.name
                        output_path.parent.mkdir(parents=True, exist_ok=True)
                        with output_path.open("wb") as output:
                            shutil.copyfileobj(source, output)
                    on_progress(file.tell() - position)
                    position = file.tell()
        except (tarfile.TarError, zlib.error, EOFError) as error:
            raise ArchiveError(f"{path} cannot be extracted ({error}). Remove it.") from None
