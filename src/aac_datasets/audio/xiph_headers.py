"""Parse the headers of FLAC and Ogg files."""

import mmap
import struct
from contextlib import suppress

from aac_datasets.audio.errors import make_empty_error, make_truncated_error
from aac_datasets.audio.structure import (
    ID3V1_BYTES,
    MAX_CHUNK_COUNT,
    FlacLayout,
    HeaderReader,
    Structure,
    make_byte_ranges,
)
from aac_datasets.audio.waveform import AudioInfo

_FLAC_STREAM_START = b"fLaC\0\0\0\x22"
_FLAC_TAIL_BYTES = 2**13
_FLAC_MAX_FRAME_BYTES = 2**21
_FLAC_MAX_BUFFERED_BYTES = 2**26  # of the file, and of its samples as int32
_OGG_FIRST_PAGE, OGG_MAX_PAGE_BYTES = b"OggS\x00\x02", 65307
_OPUS_RATES = (8000, 12000, 16000, 24000, 48000)


def parse_flac(file: HeaderReader, start: int) -> Structure:
    stream_info = file.read(start + 8, 18)
    block_size, frame_sizes, fields = struct.unpack_from(">2xH6sQ", stream_info)
    declared_frames, offset = fields & (2**36 - 1), start + 4
    for _ in range(MAX_CHUNK_COUNT):
        (block_header,) = struct.unpack(">I", file.read(offset, 4))
        offset += 4 + (block_header & 0xFFFFFF)
        if block_header >> 31:
            break
    file.validate_size(offset + bool(declared_frames))
    if offset == file.size:
        raise make_empty_error(file.path)
    first_span = _parse_flac_frame(file.read(offset, 16), block_size)
    is_consistent = first_span is not None and first_span[0] == 0
    if max_frame_bytes := int.from_bytes(frame_sizes[3:]):  # concatenated files exceed the bound
        max_bytes = max_frame_bytes * (declared_frames // max(1, block_size) + 1)
        is_consistent &= file.size - offset <= max_bytes + ID3V1_BYTES
    if is_consistent and _find_flac_end(file, offset, block_size) == declared_frames:
        layout = _parse_flac_layout(file, fields, offset)
        return Structure("soundfile", declared_frames=declared_frames, flac_layout=layout)
    starts = [start]
    with file.map_content() as content:
        while (found := content.find(_FLAC_STREAM_START, max(offset, starts[-1] + 1))) >= 0:
            starts.append(found)
    declared_frames = declared_frames if len(starts) == 1 else 0
    return Structure("pyav", "flac", make_byte_ranges(starts), declared_frames=declared_frames)


def _parse_flac_layout(file: HeaderReader, fields: int, first_offset: int) -> FlacLayout | None:
    """`fields` holds STREAMINFO's sample rate, channel count, bits per sample and frame count."""
    channel_count, bits = (fields >> 41 & 7) + 1, (fields >> 36 & 31) + 1
    info = AudioInfo(fields >> 44, fields & (2**36 - 1), channel_count, bits, "FLAC")
    if (
        file.head.startswith(_FLAC_STREAM_START)
        and bits in (16, 24)
        and info.sample_rate
        and max(file.size, info.count_bytes(info.num_frames)) <= _FLAC_MAX_BUFFERED_BYTES
    ):
        return FlacLayout(first_offset, file.size, info)
    return None


def _find_flac_end(file: HeaderReader, first_offset: int, block_size: int) -> int | None:
    """Return the index after the last sample, according to the last frame's header."""
    sync, end = file.read(first_offset, 2), file.size
    while end > max(first_offset, file.size - _FLAC_MAX_FRAME_BYTES):
        start = max(first_offset, end - _FLAC_TAIL_BYTES)
        tail, index = file.read(start, end - start + 16), end - start
        while (index := tail.rfind(sync, 0, index + 1)) >= 0:
            if span := _parse_flac_frame(tail[index : index + 16], block_size):
                return span[1]
        end = start
    return None


def parse_ogg(file: HeaderReader, start: int) -> Structure:
    with file.map_content() as content:
        starts, offset = [start], start
        # A chained file has several links. Each begins with the first pages of its streams.
        while (found := content.find(_OGG_FIRST_PAGE, offset + 1)) >= 0:
            if found != _find_ogg_page_end(content, offset):
                starts.append(found)
            offset = found
        tail_start = max(start, file.size - 2 * OGG_MAX_PAGE_BYTES)
        last_page = content.rfind(b"OggS\x00", tail_start)
        page_end = _find_ogg_page_end(content, last_page) if last_page >= 0 else file.size
        file.validate_size(page_end)
        is_finalized = last_page < 0 or bool(content[last_page + 5] & 4)
        if page_end < file.size and b"OggS".startswith(content[page_end : page_end + 5]):
            raise make_truncated_error(file.path)
        first_packet = content[start + 28 : start + 44]
    rate = None
    if first_packet.startswith(b"OpusHead"):
        input_rate = int.from_bytes(first_packet[12:], "little") or _OPUS_RATES[-1]
        rate = next((rate for rate in _OPUS_RATES if rate >= input_rate), None)
    byte_ranges = make_byte_ranges(starts)
    return Structure("pyav", "ogg", byte_ranges, sample_rate=rate, is_finalized=is_finalized)


def _find_ogg_page_end(content: mmap.mmap | bytes, offset: int) -> int:
    table_end = offset + 27 + content[offset + 26]
    return table_end + sum(content[offset + 27 : table_end])


def _parse_flac_frame(header: bytes, block_size: int) -> tuple[int, int] | None:
    """Return the (first, end) sample indices of a FLAC frame, or None if `header` is not one."""
    with suppress(IndexError):
        size_code, rate_code = divmod(header[2], 16)
        if header[0] != 0xFF or header[1] & 0xFE != 0xF8 or not size_code or header[3] & 1:
            return None
        leading_ones = 8 - (header[4] ^ 0xFF).bit_length()  # the number is coded as in UTF-8
        number, offset = header[4] & 0x7F >> leading_ones, 4 + max(1, leading_ones)
        for byte in header[5:offset]:
            number = number << 6 | byte & 0x3F
        if size_code in (6, 7):
            count = int.from_bytes(header[offset : offset + size_code - 5]) + 1
            offset += size_code - 5
        else:
            count = 192 if size_code == 1 else 144 << size_code if size_code < 6 else 1 << size_code
        offset += {12: 1, 13: 2, 14: 2}.get(rate_code, 0)
        checksum = 0
        for byte in header[:offset]:
            checksum = _CRC8_TABLE[checksum ^ byte]
        if checksum == header[offset]:
            first = number if header[1] & 1 else number * block_size
            return first, first + count
    return None


def _compute_crc8(byte: int) -> int:
    for _ in range(8):
        byte = (byte << 1 ^ 0x107) if byte & 0x80 else byte << 1
    return byte


_CRC8_TABLE = bytes(map(_compute_crc8, range(256)))
