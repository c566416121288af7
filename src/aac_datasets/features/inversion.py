"""From log-Mel frames back to a waveform, by Griffin-Lim."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from aac_datasets.features.mel import MelConfig, mel_matrix
from aac_datasets.features.resampling import iter_windows

_WINDOW_FRAMES, _CONTEXT_FRAMES = 1024, 32
_MOMENTUM = 0.99  # of fast Griffin-Lim (Perraudin, Balazs and Søndergaard, 2013)


def invert_log_mel(
    blocks: Iterable[Tensor], config: MelConfig, iteration_count: int = 32
) -> Iterator[Tensor]:
    """Estimate the waveform of a `log_mel` spectrogram, deterministically and in constant memory.

    The magnitudes come from the filter bank's pseudo-inverse. A long spectrogram is inverted in
    windows, each of which keeps the phases at the end of the previous one, so there are no clicks.

    Args:
        blocks: Consecutive (frames, n_mels) blocks of decibels, on the CPU.
        config: The spectrogram's settings. Its `hop_length` must be below half of `n_fft`.
        iteration_count: Griffin-Lim iterations.

    Yields:
        Consecutive (samples,) blocks, with `hop_length` samples for each frame.
    """
    inverse_filters, hop = torch.linalg.pinv(mel_matrix(config)), config.hop_length
    stft_arguments = config.n_fft, hop, config.n_fft, torch.hann_window(config.n_fft)
    generator = torch.Generator().manual_seed(0)
    overlap_frames = math.ceil(config.n_fft / hop)
    context = max(_CONTEXT_FRAMES, 2 * overlap_frames)
    fixed = torch.zeros(config.n_fft // 2 + 1, 0, dtype=torch.complex64)
    for decibels, kept in iter_windows(
        blocks, period=(1, 1), window=_WINDOW_FRAMES, context=context
    ):
        magnitudes = (10 ** (decibels / 10) @ inverse_filters).clamp(min=0).sqrt().T
        phases = 2 * math.pi * torch.rand(magnitudes.shape, generator=generator)
        spectrum, length = torch.polar(magnitudes, phases), len(decibels) * hop
        previous = torch.zeros_like(spectrum)
        for iteration in range(iteration_count + 1):
            spectrum[:, : fixed.shape[1]] = fixed
            waveform = torch.istft(spectrum, *stft_arguments, length=length)
            if iteration < iteration_count:
                projected = torch.stft(
                    waveform, *stft_arguments, pad_mode="constant", return_complex=True
                )[:, :-1]
                spectrum = magnitudes * (projected - _MOMENTUM / (1 + _MOMENTUM) * previous).sgn()
                previous = projected
        yield waveform[kept.start * hop : kept.stop and kept.stop * hop]
        if kept.stop:
            fixed = spectrum[:, kept.stop - context : kept.stop + overlap_frames]
