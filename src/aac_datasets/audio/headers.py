"""Parse container headers, to choose a file's decoder and to detect truncation.

Neither libsndfile nor FFmpeg reports a file that ends early, and libsndfile also stops at a length
that the header understates. Only headers are parsed here, never samples.
"""

import os
import re
import stat
import struct

from aac_datasets.audio.errors import (
    make_inaccessible_error,
    make_missing_error,
    make_truncated_error,
)
from aac_datasets.audio.pcm_headers import (
    find_caf_end,
    find_pcm_end,
    parse_aiff,
    parse_wav,
    validate_no_trailing_audio,
)
from aac_datasets.audio.structure import HEAD_BYTES, HeaderReader, Structure, is_placeholder_size
from aac_datasets.audio.waveform import ARRAY_SUFFIX
from aac_datasets.audio.xiph_headers import parse_flac, parse_ogg
from aac_datasets.base.errors import AudioError

_ASF_MAGIC = b"0&\xb2u"
ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")


def read_structure(path: str, content: memoryview | None = None) -> Structure:
    """Parse the headers of the file at `path`, or of `content` if it was already read.

    Raises:
        AudioError: The file is missing, not regular, empty or shorter than its header declares.
    """
    try:
        if content:
            return _parse_headers(HeaderReader(path, content, len(content)))
        status = os.stat(path)  # noqa: PTH116
        if not stat.S_ISREG(status.st_mode):  # opening a FIFO would block
            raise make_inaccessible_error(path, "it is not a regular file")
        if not status.st_size:
            raise AudioError(f"{path} is empty (0 bytes).", "empty")
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            return _parse_headers(HeaderReader(path, file, status.st_size))
    except FileNotFoundError:
        raise make_missing_error(path) from None
    except OSError as error:
        raise make_inaccessible_error(path, error.strerror) from None
    except (struct.error, IndexError):  # the file ends within a header
        raise make_truncated_error(path) from None


def get_id3_size(header: bytes) -> int:
    """Return the size in bytes of the ID3v2 tag that starts with the 10-byte `header`."""
    payload_size = header[6] << 21 | header[7] << 14 | header[8] << 7 | header[9]
    return 10 + payload_size + (10 if header[5] & 0x10 else 0)


def _parse_headers(file: HeaderReader) -> Structure:
    if file.path.lower().endswith(ARRAY_SUFFIX):  # FFmpeg might take its values for audio
        raise AudioError(f"{file.path} is an array, not audio. Use --encoder precomputed.")
    start, head = 0, file.head
    while head.startswith(b"ID3") and len(head) >= 10:
        start += get_id3_size(head)
        file.validate_size(start)
        head = file.read(start, HEAD_BYTES)
    magic, form = head[:4], head[8:12]
    if magic in (b"RIFF", b"RIFX", b"RF64", b"BW64") and form == b"WAVE":
        return parse_wav(file, start, head)
    if magic == b"fLaC":
        return parse_flac(file, start)
    if magic == b"OggS":
        return parse_ogg(file, start)
    has_sync = len(head) > 4 and head[0] == 0xFF and head[1] & 0xE0 == 0xE0
    if has_sync and head[1] & 0x06 and head[2] != 0xFF:  # not the stuffing bytes of a cut MPEG-TS
        return Structure("pyav", "mp3", declared_packets=_get_mp3_packet_count(head))
    if magic == b"FORM" and form in (b"AIFF", b"AIFC"):
        return parse_aiff(file, start)
    if (declared_end := find_pcm_end(file, start, head)) is not None:
        file.validate_size(declared_end)
        if declared_end and magic in (b".snd", b"dns.", b"caff"):
            validate_no_trailing_audio(file, declared_end, is_size_zero=False)
        return Structure("soundfile")
    file.validate_size(declared_end := _find_container_end(file, head))
    if declared_end and magic == _ASF_MAGIC:
        file.validate_not_concatenated(declared_end)
    return Structure("pyav")


def _find_container_end(file: HeaderReader, head: bytes) -> int:
    """Return the size that an MP4, Matroska, AVI, ASF or CAF file declares, or else 0."""
    if head[4:8] in (b"ftyp", b"moov", b"mdat", b"wide", b"free"):
        return _find_mp4_end(file)
    if head.startswith(b"caff"):
        return find_caf_end(file)
    if head.startswith(b"RIFF"):
        size = int.from_bytes(head[4:8], "little")
        return 0 if is_placeholder_size(size) else size + 7
    if head.startswith(b"\x1aE\xdf\xa3") and (index := head.find(b"\x18S\x80g")) > 0:
        width = 9 - head[index + 4].bit_length()
        unknown, end = 2 ** (7 * width) - 1, index + 4 + width
        size = int.from_bytes(head[index + 4 : end]) & unknown
        return 0 if size == unknown else end + size
    if head.startswith(_ASF_MAGIC):
        _, found, fields = file.read(0, 2**16).partition(ASF_FILE_PROPERTIES)
        if found and not fields[72] & 1:  # the broadcast flag makes the size invalid
            return int.from_bytes(fields[24:32], "little")
    return 0


def _find_mp4_end(file: HeaderReader) -> int:
    offset = end = 0
    is_fragmented = False  # FFmpeg reads on through concatenated fragments
    while offset + 16 <= file.size:
        if end and not is_fragmented:
            file.validate_not_concatenated(offset)
        size, name, long_size = struct.unpack(">I4sQ", file.read(offset, 16))
        size = long_size if size == 1 else size
        if size < 8:
            break
        offset += size
        is_fragmented |= name == b"moof"
        end = offset if name in (b"moov", b"moof", b"mdat") else end
    return end


def _get_mp3_packet_count(first_frame: bytes) -> int:
    """Return the number of MPEG frames that a Xing, Info or VBRI header declares, or 0."""
    if match := re.search(rb"(?:Xing|Info)\0\0\0(.)(....)", first_frame[:52], re.S):
        return int.from_bytes(match[2]) if match[1][0] & 1 else 0
    return int.from_bytes(first_frame[50:54]) if first_frame[36:40] == b"VBRI" else 0
