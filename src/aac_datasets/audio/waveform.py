"""Decoded audio as (channels, frames) arrays: its types, downmixing, resampling and hashing."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import soxr
from numpy.typing import NDArray

Samples = NDArray[np.float32]
INT16_SCALE = 2**-15  # maps 16-bit samples to `Samples`

# Only for finding files in a directory: a file's format is always taken from its content.
VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".3gp", ".3g2", ".ogv", ".wmv", ".asf"}
    | {".flv", ".mpg", ".mpeg", ".mts", ".m2ts"}
)
AUDIO_SUFFIXES = frozenset(
    {".wav", ".wave", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".aifc", ".au"}
    | {".caf", ".w64", ".rf64", ".m4a", ".m4b", ".aac", ".mka", ".wma", ".weba", ".mp2", ".mpga"}
    | {".ac3", ".eac3", ".amr", ".ape", ".wv", ".spx", ".sph", ".bwf", ".3ga"}
    | VIDEO_SUFFIXES
)
ARRAY_SUFFIX = ".npy"  # of a clip that is stored as precomputed features
CLIP_SUFFIXES = AUDIO_SUFFIXES | {ARRAY_SUFFIX}
# `downmix` tests each span of this many frames, so blocks of this size give the same result.
DOWNMIX_FRAMES = 2**20
# Energy of the channels' sum over the sum of their energies. Independent channels give 1.
_CANCELLATION_RATIO = 0.1


@dataclass(frozen=True)
class AudioInfo:
    """Properties of an audio file. A frame is one sample of each channel; the rate is in Hz."""

    sample_rate: int
    num_frames: int
    num_channels: int
    bits_per_sample: int  # 0 for lossy formats
    encoding: str

    @property
    def duration(self) -> float:
        return self.num_frames / self.sample_rate

    def count_bytes(self, frame_count: int, target_rate: int | None = None) -> float:
        """Return the float32 size of `frame_count` frames after upsampling to `target_rate`."""
        return 4 * frame_count * self.num_channels * max(1, (target_rate or 0) / self.sample_rate)


class Audio(NamedTuple):
    """Decoded samples and the properties of their file."""

    samples: Samples  # (channels, frames), full scale at 1
    info: AudioInfo  # of the entire file, also for a window


def downmix(samples: Samples) -> Samples:
    """Average `samples` of shape (channels, frames) into (1, frames).

    In each span of `DOWNMIX_FRAMES` where the channels cancel, one channel is copied instead.
    """
    if len(samples) == 1:
        return samples
    mono = _sum_channels(samples)
    for first in range(0, samples.shape[1], DOWNMIX_FRAMES):
        span = np.s_[:, first : first + DOWNMIX_FRAMES]
        index = _find_substitute_channel(samples[span], mono[span])
        if index is None:
            mono[span] /= len(samples)
        else:
            mono[span] = samples[span][index]
    return mono


def has_cancelling_channels(samples: Samples) -> bool:
    """Whether `downmix` copies one channel of `samples`, a span of up to `DOWNMIX_FRAMES`."""
    if len(samples) == 1:
        return False
    return _find_substitute_channel(samples, _sum_channels(samples)) is not None


def _sum_channels(samples: Samples) -> Samples:
    # Row by row: `sum(axis=0)` is several times slower on interleaved samples.
    total: Samples = samples[0:1] + samples[1:2]
    for channel in samples[2:]:
        total += channel
    return total


def _find_substitute_channel(samples: Samples, total: Samples) -> int | None:
    """Return the index of the first loud channel if `total`, their sum, has lost the signal."""
    # einsum, since a BLAS dot product would start threads in every DataLoader worker.
    energies = np.einsum("ij,ij->i", samples, samples)
    if not np.einsum("ij,ij->", total, total) < _CANCELLATION_RATIO * energies.sum():
        return None
    return int(np.argmax(energies >= energies.max() / 2))


def resample(samples: Samples, from_rate: int, to_rate: int) -> Samples:
    """Resample `samples` of shape (channels, frames) from `from_rate` to `to_rate` Hz with soxr."""
    if from_rate == to_rate:
        return samples
    return np.ascontiguousarray(soxr.resample(samples.T, from_rate, to_rate).T)


class SampleHasher:
    """The incremental form of `hash_samples`, for a consumer that also needs the blocks.

    Attributes:
        frame_count: Number of frames hashed so far.
    """

    def __init__(self, sample_rate: int) -> None:
        self._digest = hashlib.sha256(b"%d\n" % sample_rate)
        self.frame_count = 0

    def update(self, block: Samples | NDArray[np.int16]) -> None:
        """Add the next mono block, of shape (1, frames) or (frames,)."""
        self.frame_count += block.size
        # In one piece: each call releases the interpreter lock, and must contend for it again.
        samples = block * np.float32(INT16_SCALE) if block.dtype == np.int16 else block
        self._digest.update(np.ascontiguousarray(samples, "<f4").data)

    def hexdigest(self) -> str:
        return self._digest.hexdigest()[:32]


def hash_samples(blocks: Iterable[Samples], sample_rate: int) -> str:
    """Return 32 hex digits of the SHA-256 of a clip's sample rate and float32 samples.

    The result is independent of the block size, and equal for lossless copies of a clip.

    Args:
        blocks: Consecutive mono blocks, each of shape (1, frames) or (frames,).
        sample_rate: Rate of the blocks, in Hz. The cache hashes at the file's native rate.
    """
    hasher = SampleHasher(sample_rate)
    for block in blocks:
        hasher.update(block)
    return hasher.hexdigest()
