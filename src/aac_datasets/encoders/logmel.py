"""The log-Mel front end that the AudioSet encoders share, and the `logmel` encoder."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from aac_datasets.encoders.base import Encoder
from aac_datasets.features import MelConfig, log_mel, mel_config

_MEL_FRAMES_PER_FRAME = 32


class MelEncoder(Encoder):
    """An encoder of 32 kHz audio with the published models' resampler and a frame every 0.32 s."""

    mel: MelConfig
    sample_rate = 32_000
    frame_samples = _MEL_FRAMES_PER_FRAME * 320
    uses_sinc_resampler = True

    def _describe_front_end(self) -> dict[str, Any]:
        """Omits the window sizes, which do not affect the frames of these encoders."""
        return {
            "sample_rate": self.mel.sample_rate,
            "n_fft": self.mel.n_fft,
            "hop_length": self.mel.hop_length,
            "n_mels": self.mel.n_mels,
            "f_min": self.mel.f_min,
            "f_max": self.mel.f_max,
            "resampler": "windowed-sinc",
        }


class LogMelEncoder(MelEncoder):
    """The mean, in decibels, of each 32 log-Mel frames. The last group may be shorter.

    It has no weights, and serves demos, tests and baselines.
    """

    mel = mel_config("convnext")
    context_frames = 1

    def __init__(self, device: torch.device) -> None:
        super().__init__("logmel", self.mel.n_mels, training_data="none", device=device)
        self.parameter_count = 0

    def encode(self, waveforms: Sequence[Tensor]) -> Sequence[Tensor]:
        return [_pool_frames(log_mel(waveform, self.mel)) for waveform in waveforms]


def _pool_frames(decibels: Tensor) -> Tensor:
    end = len(decibels) // _MEL_FRAMES_PER_FRAME * _MEL_FRAMES_PER_FRAME
    means = decibels[:end].view(-1, _MEL_FRAMES_PER_FRAME, decibels.shape[1]).mean(1)
    if end == len(decibels):
        return means
    return torch.cat([means, decibels[end:].mean(0, keepdim=True)])
