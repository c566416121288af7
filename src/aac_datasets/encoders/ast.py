"""The Audio Spectrogram Transformer (Gong et al., 2021)."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from aac_datasets.base.errors import UsageError
from aac_datasets.encoders.network import NetworkEncoder, group_layers_into_stages
from aac_datasets.encoders.transformers_io import load_pretrained, read_preprocessor_config

# Kaldi's filter bank, as the model's feature extractor computes it.
_SAMPLE_RATE, _WINDOW_LENGTH, _HOP_LENGTH, _N_FFT = 16_000, 400, 160, 512
_PREEMPHASIS, _MIN_FREQUENCY = 0.97, 20
_DEFAULT_MEAN, _DEFAULT_STD = -4.2677393, 4.5689974  # AudioSet's
_SPECIAL_TOKEN_COUNT = 2
# The configuration values that change the frames without changing a tensor's name or shape.
_IDENTITY_SETTINGS = """frequency_stride hidden_act layer_norm_eps max_length num_attention_heads
num_mel_bins time_stride""".split()


class AstEncoder(NetworkEncoder):
    """Returns the last layer's mean over frequency for each column of patches that covers audio.

    With the published sizes, that is a frame every 0.1 s, and a long clip has windows of 10.1 s.

    Args:
        directory: The model, as `save_pretrained` writes it.
        name: The encoder's name.
        device: The device that computes.
        training_data: Label of the pretraining data.
    """

    sample_rate, min_samples = _SAMPLE_RATE, _WINDOW_LENGTH

    def __init__(
        self, directory: Path, name: str, device: torch.device, training_data: str
    ) -> None:
        from transformers import ASTModel

        preprocessor = read_preprocessor_config(directory)
        network = load_pretrained(ASTModel, str(directory))
        config = network.config
        if preprocessor.get("sampling_rate", _SAMPLE_RATE) != _SAMPLE_RATE:
            raise UsageError(f"{name} is not a model of {_SAMPLE_RATE} Hz. Choose another.")
        self._mel_frame_count = config.max_length
        self._mean, self._scale = 0.0, 1.0
        if preprocessor.get("do_normalize", True):
            self._mean = preprocessor.get("mean", _DEFAULT_MEAN)
            self._scale = 2 * preprocessor.get("std", _DEFAULT_STD)
        self.frame_samples = config.time_stride * _HOP_LENGTH
        self.window_frames = (config.max_length - config.patch_size) // config.time_stride + 1
        self.padded_samples = self.window_frames * self.frame_samples
        settings = {key: getattr(config, key) for key in _IDENTITY_SETTINGS}
        super().__init__(
            network,
            name,
            config.hidden_size,
            settings=settings | {"mean": self._mean, "scale": self._scale},
            training_data=training_data,
            architecture="ast",
            device=device,
        )
        self._window = torch.hann_window(_WINDOW_LENGTH, periodic=False).to(self.device)
        self._filters = _create_kaldi_filters(config.num_mel_bins).to(self.device)

    def encode_with(self, network: Any, waveforms: Sequence[Tensor]) -> Sequence[Tensor]:
        with torch.autocast(self.device.type, enabled=False):
            features = torch.stack([self._compute_features(clip) for clip in waveforms])
        patches = network(features).last_hidden_state[:, _SPECIAL_TOKEN_COUNT:]
        outputs = patches.unflatten(1, (-1, self.window_frames)).mean(1)
        return self._remove_padding_frames(outputs, waveforms)

    def list_stages(self, network: Any) -> list[list[nn.Module]]:
        # transformers has moved the list of layers between its versions.
        layers = next(each for each in network.modules() if isinstance(each, nn.ModuleList))
        return group_layers_into_stages([network.embeddings], layers, [network.layernorm])

    def _compute_features(self, waveform: Tensor) -> Tensor:
        """Return the normalized (max_length, mels) filter bank of a (samples,) waveform."""
        frames = waveform.unfold(0, _WINDOW_LENGTH, _HOP_LENGTH)[: self._mel_frame_count]
        frames = frames - frames.mean(1, keepdim=True)
        previous = torch.cat([frames[:, :1], frames[:, :-1]], dim=1)
        spectrum = torch.fft.rfft((frames - _PREEMPHASIS * previous) * self._window, _N_FFT)
        power = torch.view_as_real(spectrum).square().sum(2) @ self._filters
        logarithms = power.clamp(min=torch.finfo(torch.float32).eps).log()
        padded = pad(logarithms, (0, 0, 0, self._mel_frame_count - len(frames)))
        return (padded - self._mean) / self._scale


def _create_kaldi_filters(band_count: int) -> Tensor:
    """Return the (bins, mels) filter bank."""
    from transformers.audio_utils import mel_filter_bank

    with warnings.catch_warnings(action="ignore"):  # one of the 128 bands is empty, as in Kaldi
        filters = mel_filter_bank(
            *(_N_FFT // 2 + 1, band_count, _MIN_FREQUENCY, _SAMPLE_RATE // 2, _SAMPLE_RATE),
            mel_scale="kaldi",
            triangularize_in_mel_space=True,
        )
    return torch.from_numpy(filters).float()
