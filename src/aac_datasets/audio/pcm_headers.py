"""Parse the headers of WAV, AIFF, AU, W64, SPHERE and CAF files."""

import re
import struct
from collections.abc import Iterator

from aac_datasets.audio.errors import make_truncated_error, make_undecodable_error
from aac_datasets.audio.structure import (
    MAX_CHUNK_COUNT,
    HeaderReader,
    PcmLayout,
    Structure,
    is_placeholder_size,
    make_byte_ranges,
)

_UNKNOWN_64_BIT_SIZE = 2**62
_WAV_HEADER = re.compile(rb"RIFF(....)WAVE", re.S)
_CHUNK_ID = re.compile(rb"[\w ]{4}")
_TRAILING_TAG = re.compile(rb"\0?(TAG|ID3|APETAGEX|LIST|id3 )")
_MIN_TRAILING_AUDIO_BYTES, _PADDING_TEST_BYTES = 16, 2**16
_MPEG_FORMAT_TAGS = (0x50, 0x55)
_PCM_FORMAT_TAG, _EXTENSIBLE_FORMAT_TAG, _EXTENSIBLE_FORMAT_BYTES = 1, 0xFFFE, 40
_PCM_SUBFORMAT = bytes.fromhex("0100000000001000800000aa00389b71")
_MAX_CHANNELS = 1024  # libsndfile's limit


def parse_wav(file: HeaderReader, start: int, head: bytes) -> Structure:
    order = ">" if head.startswith(b"RIFX") else "<"
    riff_size, long_size, format_tag = struct.unpack_from(order + "I", head, 4)[0], None, 0
    format_chunks = []
    try:
        for name, offset, size in _iter_chunks(file, start + 12, order + "4sI"):
            if name == b"ds64":
                riff_size, long_size = struct.unpack("<QQ", file.read(offset, 16))
            elif name == b"fmt ":
                (format_tag,) = struct.unpack(order + "H", file.read(offset, 2))
                format_chunks.append(file.read(offset, min(size, _EXTENSIBLE_FORMAT_BYTES)))
            elif name == b"data":
                break
        else:
            raise make_undecodable_error(file.path, "it has no data chunk")
    except struct.error:
        file.validate_size(start + 8 + riff_size)
        return Structure("soundfile")  # which resynchronizes after a misaligned chunk
    size = size if long_size is None else long_size
    data_end, riff_end = offset + size, start + 8 + riff_size
    is_placeholder = size >= _UNKNOWN_64_BIT_SIZE if long_size else is_placeholder_size(size)
    is_finalized = True
    if data_end > file.size + 1 and not is_placeholder:
        # Some recorders write the size of the file where that of the samples belongs.
        excess = data_end - file.size
        has_wrong_header = riff_end < data_end and (excess <= offset or riff_end == file.size)
        if not (has_wrong_header or excess in (offset, offset - 8)):
            raise make_truncated_error(file.path)
        is_finalized = has_wrong_header
    elif riff_end < file.size and len(starts := _find_joined_wavs(file, start)) > 1:
        return Structure("pyav", "wav", make_byte_ranges(starts))
    elif _has_trailing_audio(file, data_end, order, is_size_zero=not size):
        byte_ranges = ((0, _find_trailing_chunk(file, data_end)),)
        return Structure("pyav", "wav", byte_ranges, ignores_length=True)
    if format_tag in _MPEG_FORMAT_TAGS or head.startswith(b"BW64"):
        return Structure("pyav", "wav", is_finalized=is_finalized)
    is_regular = not start and order == "<" and data_end <= min(riff_end, file.size)
    layout = None
    if is_regular and not is_placeholder and len(format_chunks) == 1:
        layout = _parse_pcm_layout(format_chunks[0], offset, size)
    return Structure("soundfile", is_finalized=is_finalized, pcm_layout=layout)


def _find_joined_wavs(file: HeaderReader, offset: int) -> list[int]:
    """Return the offset of each RIFF header, in a concatenation of WAV files."""
    starts: list[int] = []
    while offset < file.size and (match := _WAV_HEADER.match(file.read(offset, 12))):
        starts.append(offset)
        offset += 8 + int.from_bytes(match[1], "little")
    if len(starts) > 1:
        file.validate_size(offset)
    return starts


def _has_trailing_audio(file: HeaderReader, data_end: int, order: str, is_size_zero: bool) -> bool:
    """Whether the bytes after the declared samples are neither a chunk, a tag nor padding."""
    count = file.size - data_end
    if count < _MIN_TRAILING_AUDIO_BYTES:
        return False
    following = file.read(data_end, _PADDING_TEST_BYTES)
    for padding in (0, 1):
        name, size = struct.unpack_from(order + "4sI", following, padding)
        if _CHUNK_ID.fullmatch(name) and size <= count:
            return False
    if _TRAILING_TAG.match(following):
        return False
    return is_size_zero or count > len(following) or any(following)


def _find_trailing_chunk(file: HeaderReader, data_end: int) -> int:
    """Return the offset of a metadata chunk that ends the file, or else the file's size."""
    start = max(data_end, file.size - _PADDING_TEST_BYTES)
    tail = file.read(start, _PADDING_TEST_BYTES)
    for match in re.finditer(rb"(?:LIST|id3 |ID3 )(....)", tail, re.S):
        if len(tail) - match.end() - int.from_bytes(match[1], "little") in (0, 1):
            return start + match.start()
    return file.size


def parse_aiff(file: HeaderReader, start: int) -> Structure:
    for name, offset, size in _iter_chunks(file, start + 12, ">4sI"):
        if name != b"SSND":
            continue
        if size and not is_placeholder_size(size):  # 0 if written to a pipe
            file.validate_size(offset + size - 1)
            validate_no_trailing_audio(file, offset + size, is_size_zero=size == 8)
        break
    return Structure("soundfile")


def find_pcm_end(file: HeaderReader, start: int, head: bytes) -> int | None:
    """Return the declared end of an AU, W64, SPHERE or PCM CAF file (0: unknown), or None."""
    if head.startswith((b".snd", b"dns.")):
        offset, size = struct.unpack_from(">II" if head[0] == ord(".") else "<II", head, 4)
        return 0 if is_placeholder_size(size) else int(start + offset + size)
    if head.startswith(b"riff"):
        (size,) = struct.unpack_from("<Q", head, 16)
        return int(size - 7) if size < _UNKNOWN_64_BIT_SIZE else 0  # less the final padding
    if head.startswith(b"NIST_1A") and b"shorten" not in (text := file.read(start, 1024)):
        size = 1
        for name in (b"sample_count", b"channel_count", b"sample_n_bytes"):
            size *= int(match[1]) if (match := re.search(name + rb" -i (\d+)", text)) else 0
        return 1024 + size
    if head.startswith(b"caff") and head[28:32] == b"lpcm":
        return find_caf_end(file)
    return None


def find_caf_end(file: HeaderReader) -> int:
    offset = 8
    for _ in range(MAX_CHUNK_COUNT):
        name, size = struct.unpack(">4sq", file.read(offset, 12))
        offset += 12 + max(0, size)
        if name == b"data":
            return offset if size >= 0 else 0  # -1 if written to a pipe
    return offset


def validate_no_trailing_audio(file: HeaderReader, data_end: int, is_size_zero: bool) -> None:
    file.validate_not_concatenated(data_end)
    if _has_trailing_audio(file, data_end, ">", is_size_zero):
        raise make_undecodable_error(file.path, "its header understates its length")


def _iter_chunks(file: HeaderReader, offset: int, header: str) -> Iterator[tuple[bytes, int, int]]:
    """Yield (id, payload offset, payload size) for the chunks of a RIFF or IFF file."""
    for _ in range(MAX_CHUNK_COUNT):
        name, size = struct.unpack(header, file.read(offset, 8))
        yield name, offset + 8, size
        offset += 8 + size + size % 2


def _parse_pcm_layout(format_chunk: bytes, data_offset: int, data_size: int) -> PcmLayout | None:
    """Return None unless a WAV file has 16-bit or 24-bit PCM, and its fields are consistent."""
    tag, channel_count, sample_rate, frame_bytes, bits = struct.unpack_from(
        "<HHI4xHH", format_chunk.ljust(16, b"\0")
    )
    if (
        (
            tag == _PCM_FORMAT_TAG
            or (tag, format_chunk[24:]) == (_EXTENSIBLE_FORMAT_TAG, _PCM_SUBFORMAT)
        )
        and bits in (16, 24)
        and 0 < channel_count <= _MAX_CHANNELS
        and 0 < sample_rate < 2**31
        and frame_bytes == channel_count * bits // 8 <= data_size
    ):
        return PcmLayout(data_offset, data_size // frame_bytes, channel_count, sample_rate, bits)
    return None
