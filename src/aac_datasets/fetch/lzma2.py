"""Decode a raw LZMA2 stream in parallel.

A multithreaded encoder, such as 7-Zip's, resets its dictionary at regular intervals: every 64 MiB
by default. The *segment* between two resets depends on no other.
"""

import io
import os
import struct
import zlib
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from lzma import LZMAError
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from aac_datasets.base.environment import get_cpu_count

Bytes = NDArray[np.uint8]

MAX_SEGMENT_BYTES = 2**28  # decoded; 7-Zip's interval at its highest level
_MAX_BUFFERED_BYTES = 2**29  # of the segments ahead of the next one, for each consumer
# A chunk starts with a control byte. From `_COMPRESSED` up, it also has the size's high bits.
_END, _STORED_WITH_RESET, _STORED = 0, 1, 2
_COMPRESSED, _COMPRESSED_WITH_PROPERTIES, _COMPRESSED_WITH_RESET = 0x80, 0xC0, 0xE0


class Segment(NamedTuple):
    offset: int  # in the file
    packed_size: int
    size: int  # decoded bytes


def list_segments(path: Path, offset: int) -> list[Segment]:
    """Return the segments of the stream at `offset`, from its chunk headers alone.

    Raises:
        LZMAError: The headers are corrupt.
    """
    segments: list[Segment] = []
    with io.FileIO(path) as file:
        while True:
            file.seek(offset)
            header = file.read(5)
            if header.startswith(bytes([_END])):
                return segments
            if len(header) < 5 or _STORED < header[0] < _COMPRESSED:
                raise LZMAError(f"invalid chunk header at byte {offset}")
            control, low_size, payload_size = struct.unpack(">BHH", header)
            if control < _COMPRESSED:
                size, packed_size = low_size + 1, 3 + low_size + 1
            else:
                size = ((control & 0x1F) << 16) + low_size + 1
                packed_size = 5 + (control >= _COMPRESSED_WITH_PROPERTIES) + payload_size + 1
            if control == _STORED_WITH_RESET or control >= _COMPRESSED_WITH_RESET or not segments:
                segments.append(Segment(offset, 0, 0))
            last = segments[-1]
            segments[-1] = Segment(last.offset, last.packed_size + packed_size, last.size + size)
            offset += packed_size


def iter_decoded_segments(
    path: Path, segments: Sequence[tuple[Segment, bytes]]
) -> Generator[Bytes, None, None]:
    """Yield the data of each (segment, its stream's property byte), in order.

    Raises:
        LZMAError: A segment is corrupt.
    """
    largest_size = max((segment.size for segment, _ in segments), default=1)
    lookahead = max(1, min(get_cpu_count(), _MAX_BUFFERED_BYTES // largest_size))
    pool, pending = _get_pool(os.getpid()), deque[Future[Bytes]]()
    try:
        for segment, properties in segments:
            pending.append(pool.submit(_decode_segment, path, segment, properties))
            if len(pending) > lookahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


def undo_delta(parts: Iterable[Bytes], distance: int) -> Generator[Bytes, None, None]:
    """Yield consecutive `parts` after adding to each byte, in place, the one `distance` before."""
    history = np.zeros(distance, np.uint8)
    for part in parts:
        part[:distance] += history[: len(part)]
        for first in range(distance):
            np.cumsum(part[first::distance], dtype=np.uint8, out=part[first::distance])
        history = np.concatenate([history, part[-distance:]])[-distance:]
        yield part


@cache
def _get_pool(_process_id: int) -> ThreadPoolExecutor:
    """All archives share a thread per core: more would only compete for the CPU cache."""
    return ThreadPoolExecutor(get_cpu_count(), "lzma2")


def _decode_segment(path: Path, segment: Segment, properties: bytes) -> Bytes:
    # imagecodecs has liblzma 5.8, which decodes audio 1.5 times as fast as the 5.4 of many systems.
    import imagecodecs

    # NumPy requests huge pages. With `bytes`, each 4 kB would cost a page fault.
    header, trailer = _build_xz_container(segment, properties)
    stream = np.empty(len(header) + segment.packed_size + len(trailer), np.uint8).data
    stream[: len(header)], stream[-len(trailer) :] = header, trailer
    with path.open("rb") as file:
        file.seek(segment.offset)
        file.readinto(stream[len(header) : -len(trailer)])
    data = np.empty(segment.size, np.uint8)
    try:
        imagecodecs.lzma_decode(stream, out=data.data)  # type: ignore[arg-type]
    except imagecodecs.LzmaError as error:
        raise LZMAError(f"corrupt data after byte {segment.offset}") from error
    return data


def _build_xz_container(segment: Segment, properties: bytes) -> tuple[bytes, bytes]:
    """Return the bytes before and after `segment` in an .xz file of one block without a check."""
    flags, block_header = bytes(2), b"\x02\x00\x21\x01" + properties + bytes(3)
    block_size = len(block_header) + 4 + segment.packed_size + 1  # with its CRC and end marker
    index = b"\x00\x01" + _encode_varint(block_size) + _encode_varint(segment.size)
    index += bytes(-len(index) % 4)
    footer = struct.pack("<I", len(index) // 4) + flags
    header = b"\xfd7zXZ\0" + flags + _compute_crc(flags) + block_header + _compute_crc(block_header)
    padding = bytes(1 + -block_size % 4)
    return header, padding + index + _compute_crc(index) + _compute_crc(footer) + footer + b"YZ"


def _compute_crc(data: bytes) -> bytes:
    return struct.pack("<I", zlib.crc32(data))


def _encode_varint(value: int) -> bytes:
    return (
        bytes([value & 0x7F | 0x80]) + _encode_varint(value >> 7) if value >> 7 else bytes([value])
    )
