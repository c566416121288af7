"""The encoder of a Whisper model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from aac_datasets.base.errors import UsageError
from aac_datasets.encoders.identity import UNKNOWN
from aac_datasets.encoders.network import NetworkEncoder, group_layers_into_stages
from aac_datasets.encoders.transformers_io import load_pretrained
from aac_datasets.features import MelConfig, log_mel

_SAMPLE_RATE, _HOP_LENGTH, _N_FFT = 16_000, 160, 400
_DEFAULT_MEL_FRAMES = 3000  # 30 s


class WhisperEncoder(NetworkEncoder):
    """Returns a frame every 20 ms. Each window is padded with silence, as in Whisper's training.

    Args:
        network: A transformers `WhisperEncoder`.
        name: The encoder's name.
        device: The device that computes.
        all_frames: Whether to keep the frames of the padding, to which the decoder also attends.
        training_data: Label of the pretraining data.
    """

    sample_rate, frame_samples = _SAMPLE_RATE, 2 * _HOP_LENGTH
    # No `arithmetics`: even in bfloat16, some clips fall below a cosine of 0.999.

    def __init__(
        self,
        network: Any,
        name: str,
        device: torch.device,
        *,
        all_frames: bool = False,
        training_data: str = UNKNOWN,
    ) -> None:
        config = network.config
        self._n_mels, self._keeps_all_frames = config.num_mel_bins, all_frames
        self.window_frames = config.max_source_positions  # fine-tuning may have shortened it
        self.padded_samples = self.window_frames * self.frame_samples
        super().__init__(
            network,
            name,
            config.d_model,
            settings={
                "heads": config.encoder_attention_heads,
                "activation": config.activation_function,
                "frames": "all" if all_frames else "audio",
            },
            training_data=training_data,
            architecture="whisper",
            device=device,
        )

    @classmethod
    def from_directory(
        cls,
        directory: Path,
        name: str,
        device: torch.device,
        window_seconds: int = 0,
        **options: Any,
    ) -> Self:
        """Load the encoder of the model in `directory`. `options` go to the constructor.

        A positive `window_seconds` keeps only that many seconds of the position embeddings.
        """
        from transformers.models.whisper import modeling_whisper

        key_mapping = {r"^(model\.)?encoder\.": ""}  # so that the decoder is never read
        model_class = modeling_whisper.WhisperEncoder
        network = load_pretrained(model_class, str(directory), key_mapping=key_mapping)
        if frame_count := window_seconds * cls.sample_rate // cls.frame_samples:
            if frame_count > len(positions := network.embed_positions.weight):
                raise UsageError(
                    f"{name} asks for a longer window than the model's "
                    f"{len(positions) * cls.frame_samples / cls.sample_rate:g} s. Lower it."
                )
            kept = positions[:frame_count].detach().clone()
            network.embed_positions = nn.Embedding.from_pretrained(kept)  # type: ignore[no-untyped-call]
            network.config.max_source_positions = network.max_source_positions = frame_count
        return cls(network.eval(), name, device, **options)

    @classmethod
    def for_decoder(cls, network: Any, device: torch.device) -> Self:
        """Wrap the frozen encoder `network` of a transcription model, to cache its output.

        Each clip of at most one window gives all frames of that window. The identity is that
        of the stored `whisper-<seconds>s` caches.
        """
        seconds = network.config.max_source_positions * cls.frame_samples // cls.sample_rate
        name = f"whisper-{seconds}s"
        encoder = cls(network, name, device, all_frames=True)
        # A clip that resampling lengthens by one sample must not start a second window.
        encoder.window_frames += 1
        front_end = {**encoder._identity.front_end, "window_frames": encoder.window_frames}
        del front_end["frames"]
        return encoder._copy_with(architecture=name, front_end=front_end)

    def encode_with(self, network: Any, waveforms: Sequence[Tensor]) -> Sequence[Tensor]:
        waveforms = [waveform[: self.padded_samples] for waveform in waveforms]
        mel_frames = self.padded_samples // _HOP_LENGTH
        features = compute_whisper_features(waveforms, self._n_mels, mel_frames)
        outputs = network(features).last_hidden_state
        if self._keeps_all_frames:
            return list(outputs)
        return self._remove_padding_frames(outputs, waveforms)

    def list_stages(self, network: Any) -> list[list[nn.Module]]:
        stem = [network.conv1, network.conv2]  # the position embeddings are fixed sinusoids
        return group_layers_into_stages(stem, network.layers, [network.layer_norm])


def compute_whisper_features(
    waveforms: Sequence[Tensor], n_mels: int, frame_count: int = _DEFAULT_MEL_FRAMES
) -> Tensor:
    """Return Whisper's normalized log-Mel input, of shape (batch, n_mels, frame_count).

    Args:
        waveforms: Mono (samples,) clips at 16 kHz, none longer than the window.
        n_mels: Number of Mel bands.
        frame_count: Length of the window, in 10 ms frames.
    """
    # The remainder of the window is silence, whose spectrum is constant and is not computed.
    sample_count = min(max(map(len, waveforms)) + _N_FFT, frame_count * _HOP_LENGTH)
    padded = waveforms[0].new_zeros(len(waveforms), sample_count)
    for row, waveform in zip(padded, waveforms, strict=True):
        row[: len(waveform)] = waveform
    config = MelConfig(_SAMPLE_RATE, _N_FFT, _HOP_LENGTH, n_mels, 0, _SAMPLE_RATE / 2)
    decibels = log_mel(padded, config)[:, :frame_count]
    features = padded.new_full((len(waveforms), n_mels, frame_count), -100.0)
    features[:, :, : decibels.shape[1]] = decibels.mT
    return features.clamp_(min=features.amax((1, 2), keepdim=True) - 80).div_(40).add_(1)
