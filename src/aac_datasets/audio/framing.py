"""Detect corruption inside a file by walking its pages, frames or chunks.

FFmpeg resynchronizes after a corrupt span without an error, so the clip would load short and all
later samples would be early. MP4 needs no walk, because its index locates every packet.
"""

import mmap
import re
import zlib
from collections.abc import Callable
from contextlib import suppress

from aac_datasets.audio.errors import make_undecodable_error
from aac_datasets.audio.headers import ASF_FILE_PROPERTIES, get_id3_size
from aac_datasets.audio.structure import ID3V1_BYTES
from aac_datasets.audio.xiph_headers import OGG_MAX_PAGE_BYTES

_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_FRAME_SYNC = re.compile(rb"\xff[\xe2-\xff]|ID3[\2-\4]\0")
# Padding is accepted between concatenated files, which a tag or a Xing header delimits.
_FILE_BOUNDARY, _XING_HEADER_END = re.compile(rb"TAG|ID3|LYRICS|Xing|Info|VBRI"), 42
# A recording of a network stream has partial frames at each reconnection. Those are tolerated.
_MAX_GAP_FRAMES = 3
_MPEG_SAMPLE_RATES = (44100, 48000, 32000)
# In kbit/s, by (is MPEG-1, layer) and then by the header's bit rate index, which starts at 1.
_LOW_BIT_RATES = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
_MPEG_BIT_RATES = {
    (True, 2): (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    (True, 3): (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
    (False, 2): _LOW_BIT_RATES,
    (False, 3): _LOW_BIT_RATES,
}
_FOURCC = re.compile(rb"[\w ]{4}")
_AVI_CHUNK_ID = re.compile(rb"\d\d[a-z_]{2}|ix\d\d|idx1|RIFF|LIST|JUN[KQ]")
_NONZERO_BYTE = re.compile(rb"[^\0]")
_SEGMENT_ID, _CLUSTER_ID = b"\x18S\x80g", b"\x1fC\xb6u"
# The EBML header, the children of a segment, and the children of a cluster.
_MATROSKA_ID = re.compile(
    rb"[\xa3\xa0\xe7\xa7\xab\xaf\xbf\xec]|XT|\x1aE\xdf\xa3|\x18S\x80g|\x1fC\xb6u|\x11M\x9bt"
    rb"|\x15I\xa9f|\x16T\xaek|\x1cS\xbbk|\x19A\xa4i|\x10C\xa7p|\x12T\xc3g"
)


def verify_ogg_pages(path: str, start: int, end: int) -> None:
    """Verify the CRC of each page from offset `start` to `end` (0 for the end of the file)."""
    with open(path, "rb") as file:  # noqa: PTH123
        file.seek(start)
        while not end or file.tell() < end:
            offset, header = file.tell(), file.read(27)
            if len(header) == 27 and header.startswith(b"OggS"):
                table = file.read(header[26])
                page = header[:22] + bytes(4) + header[26:] + table + file.read(sum(table))
                # Ogg's CRC is zlib's with the bits of each byte reversed, and no inversions.
                checksum = zlib.crc32(page.translate(_REVERSED_BITS), 2**32 - 1) ^ (2**32 - 1)
                if checksum.to_bytes(4).translate(_REVERSED_BITS) == header[22:26]:
                    continue
            else:
                following = header + file.read(OGG_MAX_PAGE_BYTES)
                if b"OggS" not in following[: end - offset if end else None]:
                    return  # a tag or padding after the last page
            raise make_undecodable_error(path, f"its page at byte {offset:,} is corrupt")


def verify_framing(path: str, demuxer: str) -> None:
    """Raise `AudioError` if `path` has a corrupt span that FFmpeg's `demuxer` would skip."""
    if (find_corruption := _CORRUPTION_FINDERS.get(demuxer)) is None:
        return
    with (
        open(path, "rb") as file,  # noqa: PTH123
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
        suppress(IndexError),  # the file ends within a header; `read_structure` checks lengths
    ):
        if (offset := find_corruption(content)) is not None:
            raise make_undecodable_error(path, f"it is corrupt near byte {offset:,}")


def _find_frame_corruption(content: mmap.mmap) -> int | None:
    """Return the offset of a long gap between MP3 or ADTS frames within one file."""
    offset = frame_size = 0
    while offset < len(content):
        if size := _get_frame_size(content[offset : offset + 6]):
            offset, frame_size = offset + size, size
            continue
        if (next_offset := _find_next_frame(content, offset)) is None:
            return None
        next_size = _get_frame_size(content[next_offset : next_offset + 6])
        is_long = frame_size and next_offset - offset > _MAX_GAP_FRAMES * max(frame_size, next_size)
        if is_long and not _FILE_BOUNDARY.search(content, offset, next_offset + _XING_HEADER_END):
            return offset
        offset = next_offset
    return None


def _find_next_frame(content: mmap.mmap, offset: int) -> int | None:
    """Return the first offset from `offset` on, outside ID3 tags, of three consecutive frames."""
    while match := _FRAME_SYNC.search(content, offset):
        start = end = match.start()
        if match[0].startswith(b"ID3"):
            offset = start + get_id3_size(content[start : start + 10])
            continue
        for _ in range(3):
            if not (size := _get_frame_size(content[end : end + 6])):
                break
            end += size
        else:
            return start
        offset = start + 1
    return None


def _get_frame_size(header: bytes) -> int:
    """Return the size in bytes of an ADTS or MPEG layer 2 or 3 frame. 0 if `header` is neither."""
    if len(header) < 6 or header[0] != 0xFF or header[1] < 0xE0:
        return 0
    if header[1] & 0xF6 == 0xF0:
        return int.from_bytes(header[3:6]) >> 5 & 0x1FFF
    version, layer = header[1] >> 3 & 3, 4 - (header[1] >> 1 & 3)
    bit_rate_index, rate_index, is_mpeg1 = header[2] >> 4, header[2] >> 2 & 3, version == 3
    if version == 1 or layer not in (2, 3) or bit_rate_index in (0, 15) or rate_index == 3:
        return 0
    sample_rate = _MPEG_SAMPLE_RATES[rate_index] >> min(2, 3 - version)
    sample_count = 1152 if is_mpeg1 or layer == 2 else 576
    bytes_per_second = 125 * _MPEG_BIT_RATES[is_mpeg1, layer][bit_rate_index - 1]
    return sample_count * bytes_per_second // sample_rate + (header[2] >> 1 & 1)


def _find_avi_corruption(content: mmap.mmap) -> int | None:
    """Return the offset of the first invalid chunk header within a `movi` list."""
    offset = movi_end = 0
    while offset + 12 <= len(content):
        name = content[offset : offset + 4]
        size = int.from_bytes(content[offset + 4 : offset + 8], "little")
        if not _FOURCC.fullmatch(name):
            return offset if offset < movi_end <= len(content) else None
        is_movi = name == b"LIST" and content[offset + 8 : offset + 12] == b"movi"
        movi_end = offset + 8 + size if is_movi else movi_end
        offset += 12 if is_movi or name == b"RIFF" else 8 + size
        if size % 2 and not _AVI_CHUNK_ID.match(content, offset):  # some writers omit the padding
            offset += 1
    return None


def _find_matroska_corruption(content: mmap.mmap) -> int | None:
    """Return the offset of the first invalid element header within or between clusters."""
    offset = cluster_end = 0
    while offset < len(content):
        if not (match := _MATROSKA_ID.match(content, offset)):
            is_inside = offset < cluster_end <= len(content)
            return offset if is_inside or content.find(_CLUSTER_ID, offset) >= 0 else None
        width = 9 - content[match.end()].bit_length()
        offset = match.end() + width
        size = int.from_bytes(content[match.end() : offset]) & (2 ** (7 * width) - 1)
        if match[0] == _CLUSTER_ID:  # a live recording has every bit set, for an unknown size
            cluster_end = 0 if size == 2 ** (7 * width) - 1 else offset + size
        elif match[0] != _SEGMENT_ID:
            if offset < cluster_end < offset + size:
                return match.start()
            offset += size
    return None


def _find_asf_corruption(content: mmap.mmap) -> int | None:
    """Return the offset of the first fixed-size packet that lacks its error correction header."""
    data_offset = int.from_bytes(content[16:24], "little")
    _, _, fields = content[:data_offset].partition(ASF_FILE_PROPERTIES)
    if not (packet_size := int.from_bytes(fields[76:80], "little")):
        return None
    start, packet_count = data_offset + 50, int.from_bytes(fields[40:48], "little")
    first_bytes = content[start::packet_size][:packet_count]
    valid_count = len(first_bytes) - len(first_bytes.lstrip(b"\x82"))
    return start + valid_count * packet_size if 0 < valid_count < len(first_bytes) else None


def _find_flv_corruption(content: mmap.mmap) -> int | None:
    """Return the offset of the first invalid tag header, unless it starts an ID3 tag or padding."""
    offset = int.from_bytes(content[5:9]) + 4
    while offset < len(content):
        stream_id = content[offset + 8 : offset + 11]  # always 0
        if content[offset] & 0x1F not in (8, 9, 18) or any(stream_id):  # audio, video, script data
            return offset if _NONZERO_BYTE.search(content, offset + ID3V1_BYTES) else None
        offset += 15 + int.from_bytes(content[offset + 1 : offset + 4])
    return None


# By the name of FFmpeg's demuxer.
_CORRUPTION_FINDERS: dict[str, Callable[[mmap.mmap], int | None]] = {
    "mp3": _find_frame_corruption,
    "aac": _find_frame_corruption,
    "avi": _find_avi_corruption,
    "matroska,webm": _find_matroska_corruption,
    "asf": _find_asf_corruption,
    "flv": _find_flv_corruption,
}
