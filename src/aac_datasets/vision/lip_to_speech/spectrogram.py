"""The networks' target: normalized Mel frames of a video's audio, and their inversion."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from scipy.signal import lfilter
from torch import Tensor

from aac_datasets.audio import Samples, iter_mono_blocks
from aac_datasets.base.errors import AudioError
from aac_datasets.base.files import get_file_signature
from aac_datasets.encoders import Encoder
from aac_datasets.features import MelConfig, invert_log_mel, log_mel
from aac_datasets.video import read_soundtrack

SAMPLE_RATE = 16_000
FRAME_RATE = 25  # of the video, per second
MEL = MelConfig(SAMPLE_RATE, n_fft=800, hop_length=200, n_mels=80, f_min=0, f_max=8000)
PERIOD = VIDEO_PERIOD, MEL_PERIOD = 5, 16  # the video frames and the Mel frames of 0.2 s
PRE_EMPHASIS = 0.97

_FLOOR_DB, _RANGE_DB, _CLIP_RANGE_DB = -60, 100, 80


class SpectrogramEncoder(Encoder):
    """Reads a video's (frames, 80) target, from 0 to 1, with the file's peak scaled to 1."""

    def __init__(self) -> None:
        settings = {"version": 1}
        super().__init__(
            "soundtrack-mel", MEL.n_mels, settings=settings, training_data="none", device="cpu"
        )

    def load(self, path: Path) -> Tensor:
        return self.load_segment(path, 0.0, None)

    def load_segment(self, path: Path, start: float, duration: float | None) -> Tensor:
        samples = read_soundtrack(path, SAMPLE_RATE, start, duration)
        samples /= _measure_peak(os.fspath(path), get_file_signature(path))
        return torch.from_numpy(lfilter([1, -PRE_EMPHASIS], 1, samples).astype(np.float32))

    def encode(self, batch: Sequence[Tensor], /) -> list[Tensor]:
        spectrograms = (log_mel(waveform, MEL) for waveform in batch)
        floored = (each.maximum(each.max() - _CLIP_RANGE_DB) for each in spectrograms)
        return [((each - _FLOOR_DB) / _RANGE_DB).clamp(0, 1) for each in floored]


def convert_to_decibels(frames: Tensor) -> Tensor:
    """Undo the normalization of `SpectrogramEncoder`."""
    return frames * _RANGE_DB + _FLOOR_DB


def invert_spectrogram(blocks: Iterable[Tensor]) -> Iterator[Samples]:
    """Yield the 16 kHz (samples,) of consecutive (frames, 80) blocks, in constant memory."""
    filter_state = np.zeros(1)
    for block in invert_log_mel((convert_to_decibels(each.clamp(0, 1)) for each in blocks), MEL):
        samples, filter_state = lfilter([1], [1, -PRE_EMPHASIS], block.numpy(), zi=filter_state)
        yield samples.astype(np.float32)


@lru_cache(maxsize=64)
def _measure_peak(path: str, _signature: object) -> float:
    """Of the entire file, so that a pause is not amplified. `_signature` is a cache key."""
    if peak := max(float(np.abs(block.samples).max()) for block in iter_mono_blocks(path)):
        return peak
    raise AudioError(f"{path} has a silent audio track. Give a video with its sound.", "no audio")
