"""Extract selected members of a zip archive by HTTP range requests.

The archive may be split and Zip64, and each part may be local or remote. `zipfile` cannot read
split archives, because it ignores a member's part number.
"""

import logging
import re
import stat
import struct
import zlib
from bisect import bisect_right
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path

from aac_datasets.base.manifests import RemoteFile
from aac_datasets.base.parallel import map_parallel
from aac_datasets.fetch.archives import (
    ArchiveError,
    ArchiveMember,
    ExtractionTarget,
    MemberWriter,
    ProgressCallback,
)
from aac_datasets.fetch.files import download_to_partial, get_partial_path
from aac_datasets.fetch.http import HttpClient, RangeNotSupportedError

log = logging.getLogger(__name__)

_END_RECORD = struct.Struct("<4sHH4xIIH")
_ZIP64_LOCATOR = struct.Struct("<4sIQI")
_ZIP64_END_RECORD = struct.Struct("<4s12xII16xQQ")
_DIRECTORY_ENTRY = struct.Struct("<4s4xHH4xIIIHHHH2xII")
_LOCAL_HEADER = struct.Struct("<4s22xHH")
# A field with one of these values is stored in the Zip64 extra field.
_ZIP64_MARKER, _ZIP64_PART_MARKER = 0xFFFFFFFF, 0xFFFF
_UTF8_FLAG = 0x800
_STORED, _DEFLATED = 0, 8
_MAX_DIRECTORY_BYTES = 2**30  # about six million members; WavCaps' largest archive has 262,300
_CHUNK_BYTES = 2**20
_MAX_GAP_BYTES = 2**20  # about the amount that arrives during the latency of another request
_MAX_GAP_RATIO = 0.05  # total gap bytes per selected byte
_MIN_SPLIT_BATCH_BYTES, _MAX_BATCH_BYTES = 8 * 2**20, 128 * 2**20


@dataclass(frozen=True, slots=True)
class ZipMember(ArchiveMember):
    method: int
    compressed_size: int
    start: int  # offset of the local header in the concatenated parts
    end: int  # offset of the next member


@dataclass(frozen=True)
class ZipPart:
    path: Path  # of the local copy, which exists only if `remote` is None
    size: int
    remote: RemoteFile | None = None


class SplitZip:
    """Random access to the concatenated parts of a zip archive.

    Attributes:
        offsets: The offset of each part, followed by the total size.
        use_ranges: If False, remote parts are downloaded entirely, and reads are not thread-safe.
    """

    def __init__(self, parts: Sequence[ZipPart], client: HttpClient) -> None:
        self.parts, self.client = parts, client
        self.name = parts[-1].path.name
        self.offsets = [0, *accumulate(part.size for part in parts)]
        self.size = self.offsets[-1]
        self.use_ranges = True
        self._downloaded_paths: dict[int, Path] = {}

    @property
    def is_remote(self) -> bool:
        return any(part.remote for part in self.parts)

    def iter_part_ranges(self, start: int, end: int) -> Iterator[tuple[int, int, int]]:
        """Split [start, end) into (part index, start in the part, end in the part)."""
        if not 0 <= start <= end <= self.size:
            raise ArchiveError(f"{self.name} has an offset beyond its {self.size:,} bytes")
        while start < end:
            index = bisect_right(self.offsets, start) - 1
            offset, stop = self.offsets[index], min(end, self.offsets[index + 1])
            yield index, start - offset, stop - offset
            start = stop

    def read(self, start: int, end: int) -> bytes:
        return b"".join(self.stream(start, end))

    def stream(
        self, start: int, end: int, delete_previous_parts: bool = False
    ) -> Generator[bytes, None, None]:
        """Yield the bytes [start, end), optionally deleting the downloaded parts before them."""
        for index, first, last in self.iter_part_ranges(start, end):
            part = self.parts[index]
            if delete_previous_parts:
                for previous in [i for i in self._downloaded_paths if i < index]:
                    self._downloaded_paths.pop(previous).unlink()
            if part.remote is None:
                yield from self._stream_file(part.path, first, last)
            elif self.use_ranges:
                yield from self.client.stream(part.remote.url, first, last)
            else:
                if index not in self._downloaded_paths:
                    path = download_to_partial(self.client, part.remote, part.path)
                    self._downloaded_paths[index] = path
                yield from self._stream_file(self._downloaded_paths[index], first, last)

    def delete_downloaded_parts(self) -> None:
        """Delete the parts that this run or an earlier one downloaded, but not a user's copies."""
        self._downloaded_paths.clear()
        for part in self.parts:
            get_partial_path(part.path).unlink(missing_ok=True)

    def _stream_file(self, path: Path, start: int, end: int) -> Iterator[bytes]:
        with path.open("rb") as file:
            file.seek(start)
            while start < end:
                self.client.retry_policy.raise_if_cancelled()
                chunk = file.read(min(_CHUNK_BYTES, end - start))
                if not chunk:
                    raise ArchiveError(f"{path} is truncated")
                start += len(chunk)
                yield chunk


def list_part_names(zip_name: str, names: Iterable[str]) -> list[str]:
    """Return the parts of `zip_name` among `names`, in order: x.z01, ..., x.z100, ..., x.zip."""
    pattern = re.compile(re.escape(zip_name.removesuffix(".zip")) + r"\.z(\d+)")
    numbered = {int(match[1]): name for name in names if (match := pattern.fullmatch(name))}
    return [numbered[number] for number in sorted(numbered)] + [zip_name]


def read_central_directory(archive: SplitZip) -> list[ZipMember]:
    """Return the regular files of `archive`, sorted by offset."""
    try:
        start, size = _locate_directory(archive)
        if size > _MAX_DIRECTORY_BYTES:
            raise ArchiveError(f"{archive.name} has a central directory of over 1 GB")
        entries = sorted(_parse_entries(archive.read(start, start + size), archive))
    except (struct.error, IndexError) as error:
        raise ArchiveError(f"{archive.name} has a corrupt central directory") from error
    ends = [*(entry[0] for entry in entries[1:]), start]
    return [
        ZipMember(path, size, crc, method, compressed_size, offset, end)
        for (offset, is_file, path, size, crc, method, compressed_size), end in zip(
            entries, ends, strict=False
        )
        if is_file
    ]


def _locate_directory(archive: SplitZip) -> tuple[int, int]:
    """Return the offset and the size of the central directory."""
    for tail_size in (256, 2**16 + 256):  # the larger size allows for an archive comment
        tail_start = max(0, archive.size - tail_size)
        tail = archive.read(tail_start, archive.size)
        position = tail.rfind(b"PK\x05\x06", 0, len(tail) - _END_RECORD.size + 4)
        min_position = _ZIP64_LOCATOR.size + _ZIP64_END_RECORD.size if tail_start else 0
        if position >= min_position:
            break
    else:
        raise ArchiveError(f"{archive.name} is truncated or is not a zip")
    _, last_part, first_part, size, offset, _ = _END_RECORD.unpack_from(tail, position)
    locator = tail[max(0, position - _ZIP64_LOCATOR.size) : position]
    if locator.startswith(b"PK\x06\x07"):
        _, record_part, record_offset, part_count = _ZIP64_LOCATOR.unpack(locator)
        _validate_part_count(archive, max(part_count, 1))
        record_start = archive.offsets[record_part] + record_offset
        if record_start >= tail_start:
            record = tail[record_start - tail_start :]
        else:
            record = archive.read(record_start, archive.size)
        signature, _, first_part, size, offset = _ZIP64_END_RECORD.unpack_from(record)
        if signature != b"PK\x06\x06":
            raise ArchiveError(f"{archive.name} has a corrupt Zip64 record, or a truncated part")
    else:
        _validate_part_count(archive, last_part + 1)
    return archive.offsets[first_part] + offset, size


def _validate_part_count(archive: SplitZip, expected: int) -> None:
    if expected != (found := len(archive.parts)):
        raise ArchiveError(f"{archive.name} has {expected} parts, but {found} were found")


def _parse_entries(
    data: bytes, archive: SplitZip
) -> Iterator[tuple[int, bool, str, int, int, int, int]]:
    """Yield (offset, is_file, path, size, crc, method, compressed_size) for each entry."""
    position = 0
    while position < len(data):
        fields = _DIRECTORY_ENTRY.unpack_from(data, position)
        signature, flags, method, crc, compressed_size, size = fields[:6]
        name_length, extra_length, comment_length, part, attributes, offset = fields[6:]
        if signature != b"PK\x01\x02":
            raise ArchiveError(f"{archive.name} has a corrupt central directory")
        extra_start = position + _DIRECTORY_ENTRY.size + name_length
        name = data[position + _DIRECTORY_ENTRY.size : extra_start]
        position = extra_start + extra_length + comment_length
        if _ZIP64_MARKER in (size, compressed_size, offset) or part == _ZIP64_PART_MARKER:
            zip64 = _find_zip64_field(data[extra_start : extra_start + extra_length])
            size, zip64 = _read_zip64_value(size, zip64)
            compressed_size, zip64 = _read_zip64_value(compressed_size, zip64)
            offset, zip64 = _read_zip64_value(offset, zip64)
            if part == _ZIP64_PART_MARKER:
                (part,) = struct.unpack_from("<I", zip64)
        path = name.decode("utf-8" if flags & _UTF8_FLAG else "cp437", errors="replace")
        is_file = not path.endswith("/") and not stat.S_ISLNK(attributes >> 16)
        yield archive.offsets[part] + offset, is_file, path, size, crc, method, compressed_size


def _find_zip64_field(extra: bytes) -> bytes:
    while True:
        header_id, length = struct.unpack_from("<HH", extra)
        if header_id == 1:
            return extra[4 : 4 + length]
        extra = extra[4 + length :]


def _read_zip64_value(value: int, zip64: bytes) -> tuple[int, bytes]:
    """Return `value`, or its 64-bit replacement from `zip64`, and the unread bytes of `zip64`."""
    if value != _ZIP64_MARKER:
        return value, zip64
    return struct.unpack_from("<Q", zip64)[0], zip64[8:]


def count_remote_bytes(archive: SplitZip, members: Sequence[ZipMember]) -> int:
    """Return the number of bytes that extracting `members` downloads, including gaps."""
    return sum(
        last - first
        for batch in _batch_members(members, 1)
        for index, first, last in archive.iter_part_ranges(batch[0].start, batch[-1].end)
        if archive.parts[index].remote
    )


def extract_members(
    archive: SplitZip,
    members: Sequence[ZipMember],
    target: ExtractionTarget,
    num_workers: int,
    on_progress: ProgressCallback,
) -> dict[str, str]:
    """Extract `members`, reading adjacent ones with one request.

    Args:
        archive: Its `use_ranges` is cleared if the host stops serving ranges.
        members: From `read_central_directory`.
        target: Receives each member under its base name.
        num_workers: Number of threads, and so of concurrent requests.
        on_progress: Called with the size of each extracted member.

    Returns:
        The error message for each corrupt member, by name. All other members are extracted.
    """
    retry_policy = archive.client.retry_policy
    extracted: set[str] = set()
    errors: dict[str, str] = {}
    range_errors: list[RangeNotSupportedError] = []

    def extract_batch(batch: list[ZipMember]) -> None:
        chunks = archive.stream(batch[0].start, batch[-1].end, delete_previous_parts=True)
        with closing(chunks):
            reader = _SequentialReader(chunks, batch[0].start)
            for member in batch:
                try:
                    _extract_member(reader, member, target)
                except ArchiveError as error:
                    errors[member.name] = str(error)
                else:
                    errors.pop(member.name, None)
                    extracted.add(member.name)
                    on_progress(member.size)
            next(chunks, None)  # a drained connection can be reused

    def try_extract_batch(batch: list[ZipMember]) -> None:
        try:
            if not range_errors:
                extract_batch(batch)
        except RangeNotSupportedError as error:  # raising it would cancel the fallback too
            range_errors.append(error)

    def batch_remaining() -> list[list[ZipMember]]:
        return _batch_members([m for m in members if m.name not in extracted], num_workers)

    def extract_remaining() -> None:
        if archive.use_ranges:
            cancel = retry_policy.cancel_event
            map_parallel(try_extract_batch, batch_remaining(), num_workers, cancel=cancel)
            retry_policy.raise_if_cancelled()
            if not range_errors:
                return
            log.warning("The host stopped serving ranges of %s. Using entire parts.", archive.name)
            archive.use_ranges = False
        for batch in batch_remaining():
            extract_batch(batch)

    extract_remaining()
    if errors and archive.is_remote and archive.use_ranges:  # possibly corrupted in transit
        extract_remaining()
    return errors


def _batch_members(members: Sequence[ZipMember], num_workers: int) -> list[list[ZipMember]]:
    """Group `members` into one batch per request. The smallest gaps between them are read too."""
    members = sorted(members, key=lambda member: member.start)
    selected_bytes = sum(member.end - member.start for member in members)
    gaps = sorted((b.start - a.end, b.start) for a, b in pairwise(members))
    gap_budget, joined_starts = selected_bytes * _MAX_GAP_RATIO, set()
    for gap, start in gaps:
        if gap > min(gap_budget, _MAX_GAP_BYTES):
            break
        gap_budget -= gap
        joined_starts.add(start)
    max_bytes = min(max(selected_bytes // num_workers, _MIN_SPLIT_BATCH_BYTES), _MAX_BATCH_BYTES)
    batches: list[list[ZipMember]] = []
    for member in members:
        if member.start in joined_starts and member.end - batches[-1][0].start <= max_bytes:
            batches[-1].append(member)
        else:
            batches.append([member])
    return batches


class _SequentialReader:
    """Forward-only reads by offset from `chunks`, whose first byte is at `position`."""

    def __init__(self, chunks: Iterator[bytes], position: int) -> None:
        self._chunks, self._position, self._buffer = chunks, position, memoryview(b"")

    def iter_range(self, start: int, size: int) -> Iterator[memoryview]:
        if start < self._position:
            raise ArchiveError("members overlap")
        while self._position < start + size:
            self._buffer = self._buffer or memoryview(next(self._chunks, b""))
            if not self._buffer:
                raise ArchiveError("a member extends beyond its byte range")
            is_in_range = self._position >= start
            length = (start + size if is_in_range else start) - self._position
            chunk, self._buffer = self._buffer[:length], self._buffer[length:]
            self._position += len(chunk)
            if is_in_range:
                yield chunk


def _extract_member(reader: _SequentialReader, member: ZipMember, target: ExtractionTarget) -> None:
    if member.method not in (_STORED, _DEFLATED):
        raise ArchiveError(f"{member.name} uses the unsupported zip method {member.method}")
    header = b"".join(reader.iter_range(member.start, _LOCAL_HEADER.size))
    signature, name_length, extra_length = _LOCAL_HEADER.unpack(header)
    data_start = member.start + _LOCAL_HEADER.size + name_length + extra_length
    if signature != b"PK\x03\x04" or data_start + member.compressed_size > member.end:
        raise ArchiveError(f"{member.name} has a corrupt header")
    chunks = reader.iter_range(data_start, member.compressed_size)
    with closing(MemberWriter(member, target)) as writer:
        try:
            for chunk in chunks if member.method == _STORED else _inflate_chunks(chunks):
                writer.write(chunk)
        except zlib.error as error:
            raise ArchiveError(f"{member.name} cannot be inflated") from error
        writer.commit()


def _inflate_chunks(chunks: Iterator[memoryview]) -> Iterator[bytes]:
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    for chunk in chunks:
        yield inflater.decompress(chunk, 4 * _CHUNK_BYTES)
        while inflater.unconsumed_tail and not inflater.eof:
            yield inflater.decompress(inflater.unconsumed_tail, 4 * _CHUNK_BYTES)
    yield inflater.flush()
