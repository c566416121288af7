"""What a file's headers declare, and the reader that all header parsers share."""

import mmap
import re
from contextlib import AbstractContextManager, nullcontext
from typing import BinaryIO, Literal, NamedTuple

from aac_datasets.audio.errors import make_truncated_error
from aac_datasets.audio.waveform import AudioInfo
from aac_datasets.base.errors import AudioError

HEAD_BYTES = 128
MAX_CHUNK_COUNT = 100_000
ID3V1_BYTES = 128
# A writer that cannot seek back leaves a size near 2**31 or 2**32 in the header.
_PLACEHOLDER_SIZES = (range(2**31 - 2**25, 2**31 + 1), range(2**32 - 2**25, 2**32))
_FILE_START = re.compile(rb"\0?(FORM|\.snd|dns\.|caff|0&\xb2u|....ftyp)", re.S)


class PcmLayout(NamedTuple):
    """The interleaved little-endian integer samples of a WAV file."""

    offset: int  # of the first sample, in bytes
    frame_count: int
    channel_count: int
    sample_rate: int
    bits: int  # 16 or 24


class FlacLayout(NamedTuple):
    """A FLAC file of 16 or 24 bits that is small enough to decode at once."""

    offset: int  # of the first FLAC frame, in bytes
    file_size: int
    info: AudioInfo


class Structure(NamedTuple):
    """How to decode a file, according to its headers."""

    decoder: Literal["soundfile", "pyav"]
    demuxer: str | None = None  # FFmpeg's name, if the first bytes identify the format
    # (start, end) offsets of streams that are decoded one after the other. (0, 0) is the file.
    byte_ranges: tuple[tuple[int, int], ...] = ((0, 0),)
    ignores_length: bool = False  # the samples of a WAV continue past the size in its header
    declared_frames: int = 0  # FLAC
    declared_packets: int = 0  # MP3 with a Xing or VBRI header
    sample_rate: int | None = None  # Ogg Opus: the encoder's input rate
    is_finalized: bool = True  # False if decodable, but its writer did not finalize it
    pcm_layout: PcmLayout | None = None  # if the samples can be read without the decoder
    flac_layout: FlacLayout | None = None


class HeaderReader:
    """Random access to an open file, or to its bytes. `head` is the first `HEAD_BYTES`."""

    def __init__(self, path: str, file: BinaryIO | memoryview, size: int) -> None:
        self.path, self._file, self.size = path, file, size
        self.head = (
            bytes(file[:HEAD_BYTES]) if isinstance(file, memoryview) else file.read(HEAD_BYTES)
        )

    def read(self, offset: int, count: int) -> bytes:
        if offset + count <= len(self.head):
            return self.head[offset : offset + count]
        if isinstance(self._file, memoryview):
            return bytes(self._file[offset : offset + count])
        self._file.seek(min(offset, self.size))
        return self._file.read(count)

    def map_content(self) -> AbstractContextManager[mmap.mmap | bytes]:
        if isinstance(self._file, memoryview):
            return nullcontext(bytes(self._file))
        return mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)

    def validate_size(self, declared_end: int) -> None:
        if declared_end > self.size:
            raise make_truncated_error(self.path)

    def validate_not_concatenated(self, declared_end: int) -> None:
        """Refuse a second file at `declared_end`, in a format whose decoder would ignore it."""
        if _FILE_START.match(self.read(declared_end, 9)):
            raise AudioError(
                f"{self.path} is a concatenation of several files, which its format does not "
                "allow. List the original files, or join them with ffmpeg's concat filter."
            )


def make_byte_ranges(starts: list[int]) -> tuple[tuple[int, int], ...]:
    return tuple(zip(starts, [*starts[1:], 0], strict=True))


def is_placeholder_size(size: int) -> bool:
    return any(size in sizes for sizes in _PLACEHOLDER_SIZES)
