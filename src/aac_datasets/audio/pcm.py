"""Read well-formed FLAC files and uncompressed formats with libsndfile.

Samples are converted to float32 in blocks that fit the CPU cache. A temporary array of the clip's
size would cost more in page faults than the conversion does.
"""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import soundfile
from numpy.typing import NDArray

from aac_datasets.audio.errors import make_empty_error, make_non_finite_error, make_truncated_error
from aac_datasets.audio.waveform import INT16_SCALE, Audio, AudioInfo, Samples
from aac_datasets.base.errors import AudioError

_BLOCK_FRAMES = 2**20
_BITS_PER_SAMPLE = {"PCM_S8": 8, "PCM_U8": 8, "PCM_16": 16, "PCM_24": 24, "PCM_32": 32, "FLOAT": 32}
_BITS_PER_SAMPLE |= {"DOUBLE": 64, "ULAW": 8, "ALAW": 8}
_ENCODINGS = {"PCM_U8": "PCM_U", "FLOAT": "PCM_F", "DOUBLE": "PCM_F"}
BLOCK_SAMPLES = 2**17


def encode_path(path: str) -> str | bytes:
    """Return `path` in the form that soundfile can open even if it is not valid UTF-8."""
    return path if sys.platform == "win32" else os.fsencode(path)


class RandomAccessReader(ABC):
    """A reader whose header gives the exact length. Each instance serves one read."""

    path: str
    info: AudioInfo

    def close(self) -> None:  # noqa: B027
        """Close the file, if it is open."""

    def read_if_small(self, max_bytes: int, target_rate: int | None) -> Audio | None:
        """Decode the entire file. None if it would exceed `max_bytes` at `target_rate`."""
        info = self.info
        if info.count_bytes(info.num_frames, target_rate) > max_bytes:
            return None
        return Audio(self._read(0, info.num_frames), info)

    def iter_samples(self, first_frame: int, count: int, block_frames: int) -> Iterator[Samples]:
        """Yield `count` frames from `first_frame`, in blocks of `block_frames`."""
        for offset in range(0, count, block_frames):
            yield self._read(first_frame + offset, min(block_frames, count - offset))

    def verify(self, thorough: bool) -> AudioInfo:
        """Decode every frame or, without `thorough`, the last."""
        first_frame = 0 if thorough else self.info.num_frames - 1
        for _ in self.iter_samples(first_frame, self.info.num_frames - first_frame, _BLOCK_FRAMES):
            pass
        return self.info

    @abstractmethod
    def _read(self, first_frame: int, count: int) -> NDArray[Any]:
        """Return (channels, count) samples, or raise AudioError."""


class PcmReader(RandomAccessReader):
    """Reads with libsndfile, from `content` if given. The file is open until `close`."""

    def __init__(self, path: str, content: memoryview | None, keep_int16: bool) -> None:
        self.path, self._position = path, 0
        self._file = file = _open_sound_file(path, content)
        if not file.frames:
            file.close()
            raise make_empty_error(path)
        subtype = file.subtype
        default_encoding = "PCM_S" if subtype.startswith("PCM") else subtype
        encoding = "FLAC" if file.format == "FLAC" else _ENCODINGS.get(subtype, default_encoding)
        self.info = AudioInfo(
            file.samplerate, file.frames, file.channels, _BITS_PER_SAMPLE.get(subtype, 0), encoding
        )
        self._keeps_int16 = keep_int16 and (file.channels, subtype) == (1, "PCM_16")

    def close(self) -> None:
        self._file.close()

    def _read(self, first_frame: int, count: int) -> NDArray[Any]:
        try:
            if first_frame != self._position:
                self._seek(first_frame)
            samples = _read_samples(self._file, count, self._keeps_int16)
        except soundfile.LibsndfileError as error:
            if self._has_last_frame():
                raise AudioError(f"{self.path} is corrupt ({error}). Replace the file.") from None
            raise make_truncated_error(self.path) from None
        if samples.shape[1] < count:
            raise make_truncated_error(self.path)
        if self.info.encoding == "PCM_F" and not np.isfinite(samples).all():
            raise make_non_finite_error(self.path)
        self._position = first_frame + count
        return samples

    def _seek(self, index: int) -> None:
        if self._file.seekable():
            self._file.seek(index)
            return
        for offset in range(0, index, _BLOCK_FRAMES):  # GSM and G.72x
            _read_samples(self._file, min(_BLOCK_FRAMES, index - offset))

    def _has_last_frame(self) -> bool:
        try:
            with soundfile.SoundFile(encode_path(self.path)) as file:
                file.seek(file.frames - 1)
                return len(file.read(1)) == 1
        except soundfile.LibsndfileError:
            return False


def _open_sound_file(path: str, content: memoryview | None) -> soundfile.SoundFile:
    """Open `content` as an in-memory file where the system has them, or else open `path`.

    A Python file object would take the interpreter lock for every 8 kB that libsndfile reads.
    """
    if content is None or not hasattr(os, "memfd_create"):
        return soundfile.SoundFile(encode_path(path))
    with os.fdopen(os.memfd_create("audio"), "wb") as copy:
        copy.write(content)
        copy.seek(0)
        return soundfile.SoundFile(os.dup(copy.fileno()))


def _read_samples(
    file: soundfile.SoundFile, frame_count: int, as_int16: bool = False
) -> NDArray[Any]:
    """Read up to `frame_count` frames from the current position, as (channels, frames).

    They are float32 or, for a mono file with `as_int16`, int16.
    """
    is_16_bit = file.subtype == "PCM_16"  # NumPy scales several times faster than libsndfile does
    dtype = "int16" if is_16_bit else "float32"
    if as_int16 or (file.channels == 1 and not is_16_bit):
        samples = np.empty((1, frame_count), dtype)
        return samples[:, : file.buffer_read_into(samples, dtype)]
    blocks = _iter_blocks(file, frame_count, dtype)
    return scale_blocks(blocks, (file.channels, frame_count), INT16_SCALE if is_16_bit else 1)


def _iter_blocks(file: soundfile.SoundFile, frame_count: int, dtype: str) -> Iterator[NDArray[Any]]:
    block_frames = max(1, min(frame_count, BLOCK_SAMPLES // file.channels))
    block = np.empty((block_frames, file.channels), dtype)
    while frame_count and (count := file.buffer_read_into(block[:frame_count], dtype)):
        yield block[:count].T
        frame_count -= count


def scale_blocks(blocks: Iterable[NDArray[Any]], shape: tuple[int, int], scale: float) -> Samples:
    """Concatenate (channels, frames) `blocks` times `scale`, into float32 of at most `shape`."""
    samples, filled_count = np.empty(shape, np.float32), 0
    for block in blocks:
        target = samples[:, filled_count : filled_count + block.shape[1]]
        target[...] = block  # two passes within the cache beat one that converts through a buffer
        target *= np.float32(scale)
        filled_count += block.shape[1]
    return samples[:, :filled_count]
