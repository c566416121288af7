"""Read audio files. A truncated or corrupt file raises `AudioError` instead of loading short."""

import math
import os
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import TYPE_CHECKING

import soundfile

from aac_datasets.audio.errors import make_truncated_error
from aac_datasets.audio.headers import read_structure
from aac_datasets.audio.pcm import PcmReader, RandomAccessReader
from aac_datasets.audio.structure import Structure
from aac_datasets.audio.wav import WavReader
from aac_datasets.audio.waveform import DOWNMIX_FRAMES, Audio, AudioInfo, downmix
from aac_datasets.base.environment import PathLike, get_env_number
from aac_datasets.base.errors import AudioError, UsageError
from aac_datasets.base.progress import format_bytes

if TYPE_CHECKING:
    from aac_datasets.audio.compressed import CompressedReader

DEFAULT_MAX_DECODED_BYTES = 2**30
_BLOCK_FRAMES = 2**20
# A clip that is read in blocks may be upsampled to this many times the limit on memory.
_STREAMING_FACTOR = 8


def probe(path: PathLike) -> AudioInfo:
    """Return the `AudioInfo` that `read_audio` gives for `path`, without decoding all of it."""
    with closing(_open_reader(path)) as reader:
        return reader.info


def read_audio(
    path: PathLike,
    *,
    start: float = 0.0,
    duration: float | None = None,
    max_decoded_bytes: int | None = None,
    target_rate: int | None = None,
) -> Audio:
    """Decode a file, or a window of it, to float32 samples of shape (channels, frames).

    Args:
        path: An audio or video file. The format is taken from its content.
        start: Start of the window, in seconds.
        duration: Maximum length of the window, in seconds.
        max_decoded_bytes: Limit on the samples' size. Default: `AAC_DATASETS_MAX_DECODED_BYTES`.
        target_rate: The rate in Hz to which the caller will resample. Nothing is resampled
            here, but the limit applies to the resampled size too.
    """
    _validate_window(start, duration)
    limit = max_decoded_bytes or _get_default_limit()
    is_entire_file = _is_entire_file(start, duration)
    with closing(_open_reader(path, is_entire_file=is_entire_file)) as reader:
        if is_entire_file and (audio := reader.read_if_small(limit, target_rate)):
            return audio
        info = reader.info
        first_frame, frame_count = locate_window(reader.path, info, start, duration)
        if info.count_bytes(frame_count, target_rate) > limit:
            raise _make_too_large_error(reader.path, limit, info, target_rate)
        (samples,) = reader.iter_samples(first_frame, frame_count, frame_count)
        return Audio(samples, info)


def iter_blocks(
    path: PathLike,
    block_frames: int = _BLOCK_FRAMES,
    start: float = 0.0,
    duration: float | None = None,
    target_rate: int | None = None,
    *,
    content: memoryview | None = None,
    keep_int16: bool = False,
) -> Iterator[Audio]:
    """Decode a file, or a window of it, in constant memory.

    Yields `Audio` with samples of shape (channels, block_frames); the last block may be shorter.
    The other parameters are those of `read_audio`. The length is unlimited, unless upsampling to
    `target_rate` gives one channel more than 8 times `AAC_DATASETS_MAX_DECODED_BYTES`.

    Args:
        content: The file's bytes, if they were already read. WAV and FLAC are decoded from them.
        keep_int16: Whether the samples of a mono 16-bit WAV or FLAC file stay unscaled int16.
    """
    _validate_window(start, duration)
    reader = _open_reader(path, None, content, keep_int16, _is_entire_file(start, duration))
    with closing(reader):
        info = reader.info
        first_frame, frame_count = locate_window(reader.path, info, start, duration)
        if target_rate and target_rate > info.sample_rate:
            limit = _STREAMING_FACTOR * _get_default_limit()
            if info.count_bytes(frame_count, target_rate) > limit * info.num_channels:
                raise _make_too_large_error(reader.path, limit, info, target_rate)
        for samples in reader.iter_samples(first_frame, frame_count, block_frames):
            yield Audio(samples, info)


def iter_mono_blocks(
    path: PathLike,
    *,
    start: float = 0.0,
    duration: float | None = None,
    target_rate: int | None = None,
    content: memoryview | None = None,
    keep_int16: bool = False,
) -> Iterator[Audio]:
    """Yield `Audio` blocks of shape (1, frames) that concatenate to `downmix` of the window.

    The parameters are those of `iter_blocks`.
    """
    blocks = iter_blocks(
        path, DOWNMIX_FRAMES, start, duration, target_rate, content=content, keep_int16=keep_int16
    )
    for samples, info in blocks:
        yield Audio(downmix(samples), info)


def verify_audio(
    path: PathLike, *, thorough: bool = True, must_be_finalized: bool = False
) -> AudioInfo:
    """Raise `AudioError` unless the file is complete.

    Args:
        path: An audio or video file.
        thorough: Whether to decode every sample, and not just the end.
        must_be_finalized: For downloaded clips, whose writer is known to have finished. An Ogg
            file without its end flag, or a WAV file a few bytes short, is then truncated.
    """
    structure = read_structure(os.fspath(path))
    if must_be_finalized and not structure.is_finalized:
        raise make_truncated_error(os.fspath(path))
    with closing(_open_reader(path, structure)) as reader:
        return reader.verify(thorough)


def _open_reader(
    path: PathLike,
    structure: Structure | None = None,
    content: memoryview | None = None,
    keep_int16: bool = False,
    is_entire_file: bool = False,
) -> "RandomAccessReader | CompressedReader":
    path = os.fspath(path)
    structure = structure or read_structure(path, content)
    if structure.pcm_layout:
        return WavReader(path, structure.pcm_layout, content, keep_int16)
    if structure.flac_layout and is_entire_file:
        from aac_datasets.audio.flac import decode_intact_flac

        if reader := decode_intact_flac(path, structure.flac_layout, content, keep_int16):
            return reader
    if structure.decoder == "soundfile":
        # FFmpeg supports more codecs. soundfile raises TypeError for a name that ends in .raw.
        with suppress(soundfile.LibsndfileError, TypeError):
            return PcmReader(path, content, keep_int16)
    from aac_datasets.audio.compressed import CompressedReader

    return CompressedReader(path, structure)


def _is_entire_file(start: float, duration: float | None) -> bool:
    return not start and duration in (None, math.inf)


def _validate_window(start: float, duration: float | None) -> None:
    if not 0 <= start < math.inf or not (duration is None or duration > 0):
        raise UsageError(f"A window needs start >= 0 and duration > 0, not {start} and {duration}.")


def locate_window(
    path: str, info: AudioInfo, start: float, duration: float | None
) -> tuple[int, int]:
    """Convert `start` and `duration`, in seconds, to (first frame index, frame count)."""
    first_frame = round(min(start * info.sample_rate, info.num_frames))
    frame_count = info.num_frames - first_frame
    if not frame_count:
        raise UsageError(f"{path} has no window at {start} s. It lasts {info.duration:.3f} s.")
    if duration is not None:
        frame_count = max(1, round(min(duration * info.sample_rate, frame_count)))
    return first_frame, frame_count


def _get_default_limit() -> int:
    return int(get_env_number("AAC_DATASETS_MAX_DECODED_BYTES", DEFAULT_MAX_DECODED_BYTES))


def _make_too_large_error(
    path: str, limit: int, info: AudioInfo, target_rate: int | None
) -> AudioError:
    is_upsampled = target_rate and target_rate > info.sample_rate
    cause = f" when resampled from {info.sample_rate} to {target_rate} Hz" if is_upsampled else ""
    return AudioError(
        f"{path} would decode to more than the limit of {format_bytes(limit)}{cause}. Read a "
        "window of it, exclude it with a maximum duration, or raise "
        "AAC_DATASETS_MAX_DECODED_BYTES.",
        "too large",
    )
