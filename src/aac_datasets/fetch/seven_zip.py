"""Extract 7z archives: LZMA2 on all cores if it has independent segments, the rest with py7zr."""

import bisect
import itertools
import lzma
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import py7zr
from py7zr.io import Py7zIO, WriterFactory

from aac_datasets.fetch import lzma2
from aac_datasets.fetch.archives import (
    ArchiveError,
    ArchiveMember,
    ExtractionTarget,
    MemberWriter,
    ProgressCallback,
    is_unsafe_path,
)

_LZMA2_METHOD, _DELTA_METHOD = b"\x21", b"\x03"
_SIGNATURE_HEADER_BYTES = 32
_CORRUPTION_ERRORS = py7zr.exceptions.ArchiveError, lzma.LZMAError, struct.error, EOFError, KeyError


class _SolidBlock(NamedTuple):
    """The start of an LZMA2 stream of concatenated files, up to the last requested one."""

    files: list[tuple[int, ArchiveMember | None]]  # sizes; None for a file that is skipped
    segments: list[lzma2.Segment]
    properties: bytes
    delta_distance: int  # in bytes; 0 without the filter, which 7-Zip applies to WAV files


def list_7z_members(path: Path) -> list[ArchiveMember]:
    """Return the regular files of the 7z archive at `path`."""
    with _open_7z(path) as archive:
        entries = archive.list()
    return [ArchiveMember(e.filename, e.uncompressed, e.crc32) for e in entries if e.is_file]


def extract_7z(
    path: Path,
    members: Sequence[ArchiveMember],
    target: ExtractionTarget,
    on_progress: ProgressCallback,
) -> None:
    """Extract `members`. Each is committed once complete, so an interrupted run keeps it.

    Args:
        path: The 7z archive.
        members: From `list_7z_members`.
        target: Receives each member under its base name.
        on_progress: Called with each number of bytes written; with 0 while members are skipped.
    """
    members_by_path = {PurePosixPath(member.path): member for member in members}
    with _open_7z(path) as archive, ExitStack() as cleanup:

        def create_sink(member: ArchiveMember | None) -> _MemberSink:
            if member is None:
                return _MemberSink(None, on_progress)
            writer = cleanup.enter_context(closing(MemberWriter(member, target)))
            return _MemberSink(writer, on_progress)

        class SinkFactory(WriterFactory):
            def create(self, filename: str) -> Py7zIO:
                return create_sink(members_by_path.get(PurePosixPath(filename)))

        blocks = _list_solid_blocks(path, archive, members_by_path)
        if blocks is None:
            paths = _add_block_predecessors(archive.list(), {member.path for member in members})
            archive.extract(targets=paths, factory=SinkFactory())
            return
        for member in members:
            if not member.size:  # it is in no block
                create_sink(member)
        segments = [(segment, block.properties) for block in blocks for segment in block.segments]
        decoded = cleanup.enter_context(closing(lzma2.iter_decoded_segments(path, segments)))
        for block in blocks:
            _write_block(block, itertools.islice(decoded, len(block.segments)), create_sink)


def _list_solid_blocks(
    path: Path, archive: py7zr.SevenZipFile, members: dict[PurePosixPath, ArchiveMember]
) -> list[_SolidBlock] | None:
    """Return the blocks that hold `members`, or None unless all can be decoded by segments."""
    blocks: list[_SolidBlock] = []
    entries = [entry for entry in archive.files if entry.uncompressed]
    streams: Any = archive.header.main_streams
    for folder, group in itertools.groupby(entries, lambda entry: entry.folder):
        coders = {coder["method"]: coder["properties"] for coder in folder.coders}
        if coders.keys() - {_DELTA_METHOD} != {_LZMA2_METHOD}:
            return None
        files = [
            (entry.uncompressed, members.get(PurePosixPath(entry.filename))) for entry in group
        ]
        while files and files[-1][1] is None:
            files.pop()
        if not files:
            continue
        index = streams.unpackinfo.folders.index(folder)
        offset = streams.packinfo.packpos + streams.packinfo.packpositions[index]
        segments = lzma2.list_segments(path, _SIGNATURE_HEADER_BYTES + offset)
        if any(segment.size > lzma2.MAX_SEGMENT_BYTES for segment in segments):
            return None
        ends = list(itertools.accumulate(segment.size for segment in segments))
        count = bisect.bisect_left(ends, sum(size for size, _ in files)) + 1
        distance = coders[_DELTA_METHOD][0] + 1 if _DELTA_METHOD in coders else 0
        blocks.append(_SolidBlock(files, segments[:count], coders[_LZMA2_METHOD], distance))
    return blocks


def _write_block(
    block: _SolidBlock,
    parts: Iterator[lzma2.Bytes],
    create_sink: Callable[[ArchiveMember | None], "_MemberSink"],
) -> None:
    """Write the files of `block`, given the decoded `parts` of its segments."""
    if block.delta_distance:
        parts = lzma2.undo_delta(parts, block.delta_distance)
    views, data = (part.data for part in parts), memoryview(b"")
    for remaining_size, member in block.files:
        sink = create_sink(member)
        while remaining_size:
            data = data or next(views, data)
            if not data:
                raise EOFError("a solid block is shorter than its files")
            count = sink.write(data[:remaining_size])
            data, remaining_size = data[count:], remaining_size - count


def _add_block_predecessors(entries: list[py7zr.FileInfo], paths: set[str]) -> list[str]:
    """Return `paths` and the members that precede them in their solid blocks.

    py7zr decodes those anyway, for minutes. Passing them to a sink makes that interruptible.
    """
    decoded_paths, is_decoded = [], False
    for entry in reversed(entries):
        is_decoded |= entry.filename in paths
        if is_decoded and entry.is_file and not is_unsafe_path(entry.filename):
            decoded_paths.append(entry.filename)
        is_decoded &= not entry.compressed  # set on the first member of each block
    return decoded_paths


@contextmanager
def _open_7z(path: Path) -> Iterator[py7zr.SevenZipFile]:
    try:
        with py7zr.SevenZipFile(path) as archive:
            yield archive
    except _CORRUPTION_ERRORS as error:
        raise ArchiveError(f"{path} cannot be extracted ({error!r}).") from error


class _MemberSink(Py7zIO):
    """Commits `writer` once it is complete. If `writer` is None, the data is discarded."""

    def __init__(self, writer: MemberWriter | None, on_progress: ProgressCallback) -> None:
        self._writer, self._on_progress = writer, on_progress
        if writer and writer.member.size == 0:
            writer.commit()

    def write(self, s: bytes | bytearray | memoryview) -> int:
        self._on_progress(len(s) if self._writer else 0)
        if self._writer and s:
            self._writer.write(s)
            if self._writer.bytes_written == self._writer.member.size:
                self._writer.commit()
        return len(s)

    def size(self) -> int:
        return self._writer.bytes_written if self._writer else 0

    # py7zr's interface requires these methods, which a write-only sink does not need.
    def read(self, size: int | None = None) -> bytes:
        return b""

    def seek(self, offset: int, whence: int = 0) -> int:
        return 0

    def flush(self) -> None:
        pass
