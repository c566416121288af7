"""A copy of an encoder whose last stages receive gradients."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool1d

from aac_datasets.backends.device import copy_to_device
from aac_datasets.backends.linear import replace_linear_layers
from aac_datasets.base.errors import UsageError
from aac_datasets.encoders.base import Encoder
from aac_datasets.encoders.network import NetworkEncoder
from aac_datasets.features.resampling import iter_windows, pad_to_length


class TrainableEncoder(nn.Module):
    """Computes the frames of `encoder` with a copy of its plain module, which starts out equal.

    The copy always runs in evaluation mode. A batch norm therefore keeps its pretrained statistics
    and learns only its scale and offset, and a clip's frames depend neither on its batch nor on the
    number of ranks. Autograd records nothing before the first unfrozen stage.

    Args:
        encoder: It is not modified.
        stage_count: Number of last stages to unfreeze. A larger number than there are means all.

    Attributes:
        network: The copy, on the encoder's device.
    """

    def __init__(self, encoder: Encoder, stage_count: int) -> None:
        super().__init__()
        self.encoder = validate_trainable(encoder)
        self.network = self.encoder.copy_network().requires_grad_(False)
        replace_linear_layers(self.network)
        for stage in self.encoder.list_stages(self.network)[-stage_count:]:
            for module in stage:
                module.requires_grad_(True)

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode, whatever `mode` the enclosing model gets."""
        return super().train(False)

    def list_unfrozen_parameters(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def forward(self, waveforms: Sequence[Tensor]) -> list[Tensor]:
        """Return each clip's float32 (frames, dim), on the device, in the windows of inference.

        Args:
            waveforms: Mono (samples,) clips at the encoder's rate, on the CPU.
        """
        encoder = self.encoder
        windows = [
            (index, pad_to_length(samples, encoder.min_samples), output_slice)
            for index, waveform in enumerate(waveforms)
            for samples, output_slice in iter_windows(
                [waveform],
                period=(encoder.frame_samples, 1),
                window=encoder.window_frames,
                context=encoder.context_frames,
            )
        ]
        inputs = [samples for _, samples, _ in windows]
        packed = copy_to_device(torch.cat(inputs), encoder.device)
        on_device = torch.split(packed, list(map(len, inputs)))
        parts: list[list[Tensor]] = [[] for _ in waveforms]
        for (index, _, output_slice), frames in zip(
            windows, encoder.encode_with(self.network, on_device), strict=True
        ):
            parts[index].append(frames[output_slice].float())
        clips = [torch.cat(each) for each in parts]
        if encoder.pool == 1:
            return clips
        return [
            avg_pool1d(clip.T, min(encoder.pool, len(clip)), ceil_mode=True).T for clip in clips
        ]


def validate_trainable(encoder: Encoder) -> NetworkEncoder:
    """Return `encoder`, or raise UsageError if it has no stages to unfreeze."""
    if not isinstance(encoder, NetworkEncoder) or not encoder.has_stages:
        raise UsageError(
            f"The encoder {encoder.identity.name} cannot be trained. Choose a single convnext, "
            "cnn14 or hf: encoder, or set unfrozen_stages=0."
        )
    return encoder
