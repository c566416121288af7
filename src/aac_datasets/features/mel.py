"""Log-Mel spectrograms, their configuration and their filter bank."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated

import numpy as np
import torch
from annotated_types import Interval
from torch import Tensor

from aac_datasets.backends.workload import get_tile_scale
from aac_datasets.base.config import Config, NonNegativeFloat, PositiveInt
from aac_datasets.base.errors import UsageError, validate_choice
from aac_datasets.features.resampling import concat_tensors, to_float32

# Slaney's scale is linear up to 1 kHz, then logarithmic.
_BREAK_HZ, _BREAK_MEL, _MELS_PER_NEPER = 1000.0, 15.0, 27 / math.log(6.4)
_BANDS_PER_GROUP = 16
_POWER_FLOOR = 1e-10  # -100 dB
_TILE_SAMPLES = 2**19  # windowed samples per FFT call, so that they fit the CPU cache


@dataclass(frozen=True)
class MelConfig(Config):
    """Centred STFT frames with a periodic Hann window, on Slaney's Mel scale.

    Attributes:
        sample_rate: Rate of the input, in Hz.
        n_fft: Window and FFT length, in samples.
        hop_length: Frame step, in samples.
        n_mels: Number of Mel bands.
        f_min: Lower edge of the first band, in Hz.
        f_max: Upper edge of the last band, in Hz.
    """

    sample_rate: PositiveInt = 32_000
    n_fft: Annotated[int, Interval(ge=2)] = 1024
    hop_length: PositiveInt = 320
    n_mels: PositiveInt = 224
    f_min: NonNegativeFloat = 50.0
    f_max: NonNegativeFloat = 14_000.0

    def __post_init__(self) -> None:
        super().__post_init__()
        nyquist = self.sample_rate / 2
        if not self.f_min < self.f_max <= nyquist:
            raise UsageError(
                f"MelConfig needs 0 <= f_min < f_max <= {nyquist:g} Hz (half the sample rate), "
                f"not f_min={self.f_min!r} and f_max={self.f_max!r}."
            )


_PRESETS = {"convnext": MelConfig(n_mels=224), "cnn14": MelConfig(n_mels=64)}


def mel_config(name_or_config: str | MelConfig) -> MelConfig:
    """Return the preset "convnext" or "cnn14", or `name_or_config` itself if it is a config."""
    if isinstance(name_or_config, MelConfig):
        return name_or_config
    validate_choice("log-Mel setting", name_or_config, _PRESETS)
    return _PRESETS[name_or_config]


def log_mel(
    waveform: Tensor, config: str | MelConfig, filters: "MelFilters | None" = None
) -> Tensor:
    """Compute a log-Mel spectrogram. The signal is reflected at its ends.

    Args:
        waveform: Float samples of shape (..., samples), at `config.sample_rate`.
        config: A `MelConfig`, or the name of a preset.
        filters: Replaces the filter bank of `config`.

    Returns:
        float32 decibels, floored at -100, of shape (..., samples // hop_length + 1, n_mels).
    """
    config, waveform = mel_config(config), to_float32(waveform)
    window, default_filters = _get_window_and_filters(config, waveform.device)
    with torch.autocast(waveform.device.type, enabled=False):
        power = [
            (filters or default_filters).compute_power(torch.fft.rfft(frames * window))
            for channel in waveform.reshape(-1, waveform.shape[-1])
            for frames in _iter_frame_tiles(channel, config.n_fft, config.hop_length)
        ]
    decibels = concat_tensors(power).clamp_(min=_POWER_FLOOR).log10_().mul_(10)
    return decibels.view(*waveform.shape[:-1], -1, config.n_mels)


def mel_matrix(config: MelConfig) -> Tensor:
    """Return the (bins, mels) filter bank of `config`: `librosa.filters.mel`, transposed."""
    mels = np.linspace(_hertz_to_mel(config.f_min), _hertz_to_mel(config.f_max), config.n_mels + 2)
    log_region = np.exp((mels - _BREAK_MEL) / _MELS_PER_NEPER)
    edges = _BREAK_HZ * np.where(mels < _BREAK_MEL, mels / _BREAK_MEL, log_region)
    lower, centre, upper = edges[:-2], edges[1:-1], edges[2:]
    hertz = np.fft.rfftfreq(config.n_fft, 1 / config.sample_rate)[:, None]
    triangles = np.minimum((hertz - lower) / (centre - lower), (upper - hertz) / (upper - centre))
    return torch.from_numpy(triangles.clip(min=0) * 2 / (upper - lower)).float()


def _hertz_to_mel(hertz: float) -> float:
    if hertz < _BREAK_HZ:
        return _BREAK_MEL * hertz / _BREAK_HZ
    return _BREAK_MEL + _MELS_PER_NEPER * math.log(hertz / _BREAK_HZ)


class MelFilters:
    """A (bins, mels) `matrix` on `device`, split into band groups that skip their zero rows."""

    def __init__(self, matrix: Tensor, device: torch.device) -> None:
        self._groups: list[tuple[slice, Tensor]] = []
        group_size = _BANDS_PER_GROUP * get_tile_scale(device)
        # Each row is repeated, so that the matmul also sums the real and imaginary squares.
        for bands in torch.split(matrix.repeat_interleave(2, dim=0), group_size, dim=1):
            nonzero_rows = bands.any(dim=1).nonzero().flatten().tolist() or [0]
            rows = slice(nonzero_rows[0], nonzero_rows[-1] + 1)
            self._groups.append((rows, bands[rows].contiguous().to(device)))

    def compute_power(self, spectrum: Tensor) -> Tensor:
        """Map the complex (frames, bins) `spectrum` to (frames, mels) power, overwriting it."""
        squares = torch.view_as_real(spectrum).flatten(1).square_()
        return concat_tensors([squares[:, rows] @ bands for rows, bands in self._groups], dim=1)


@lru_cache(maxsize=8)
def _get_window_and_filters(config: MelConfig, device: torch.device) -> tuple[Tensor, MelFilters]:
    with torch.inference_mode(False):  # cached tensors must support autograd
        window = torch.hann_window(config.n_fft, dtype=torch.float64).float()
        return window.to(device), MelFilters(mel_matrix(config), device)


def _iter_frame_tiles(channel: Tensor, n_fft: int, hop_length: int) -> Iterator[Tensor]:
    """Yield (frames, n_fft) views. Only the end tiles are padded, which avoids a full copy."""
    frame_count = len(channel) // hop_length + 1
    tile_frames = max(1, _TILE_SAMPLES // n_fft) * get_tile_scale(channel.device)
    for first_frame in range(0, frame_count, tile_frames):
        start = first_frame * hop_length - n_fft // 2
        end = start + (min(tile_frames, frame_count - first_frame) - 1) * hop_length + n_fft
        yield _slice_with_reflection(channel, start, end).unfold(0, n_fft, hop_length)


def _slice_with_reflection(channel: Tensor, start: int, end: int) -> Tensor:
    length = len(channel)
    left_padding, right_padding = max(0, -start), max(0, end - length)
    if max(left_padding, right_padding) >= length:  # reflect repeatedly
        indices = np.pad(np.arange(length), (left_padding, right_padding), "reflect")
        return channel[indices[start + left_padding :]]
    interior = channel[start + left_padding : end]
    if not (left_padding or right_padding):
        return interior
    return torch.cat(
        [channel[1 : left_padding + 1].flip(0), interior, channel[-right_padding - 1 : -1].flip(0)]
    )
