"""ConvNeXt-Tiny (Liu et al., 2022) on log-Mel spectrograms, as CoNeTTE and DCASE 2024 use it."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from aac_datasets.encoders.audioset import CLASS_COUNT, AudioSetEncoder, AudioSetNetwork
from aac_datasets.features import mel_config

_MEL = mel_config("convnext")
_WIDTHS, _DEPTHS = (96, 192, 384, 768), (3, 3, 9, 3)
_NORM_EPS = 1e-6


class ConvNeXt(AudioSetNetwork):
    """The network, with the tensor names of the published checkpoints."""

    def __init__(self) -> None:
        super().__init__(_MEL)
        stem = nn.Sequential(
            nn.Conv2d(1, _WIDTHS[0], kernel_size=4, stride=4, padding=(4, 0)),
            LayerNorm2d(_WIDTHS[0], eps=_NORM_EPS),
        )
        self.downsample_layers = nn.ModuleList([stem])
        for in_channels, out_channels in pairwise(_WIDTHS):
            self.downsample_layers.append(
                nn.Sequential(
                    LayerNorm2d(in_channels, eps=_NORM_EPS),
                    nn.Conv2d(in_channels, out_channels, kernel_size=2, stride=2),
                )
            )
        self.stages = nn.ModuleList(
            nn.Sequential(*(ConvNeXtBlock(width) for _ in range(depth)))
            for width, depth in zip(_WIDTHS, _DEPTHS, strict=True)
        )
        self.norm = nn.LayerNorm(_WIDTHS[-1], eps=_NORM_EPS)
        self.head_audioset = nn.Linear(_WIDTHS[-1], CLASS_COUNT)

    def forward_features(self, x: Tensor) -> Tensor:
        """Map (batch, 1, time, 224) to (batch, 768, (time + 8) // 32, 7)."""
        for downsample, stage in zip(self.downsample_layers, self.stages, strict=True):
            x = stage(downsample(x))
        return x

    def list_stages(self) -> list[list[nn.Module]]:
        return [list(pair) for pair in zip(self.downsample_layers, self.stages, strict=True)]

    def forward_head(self, x: Tensor) -> Tensor:
        logits: Tensor = self.head_audioset(self.norm(x))
        return logits


class ConvNeXtBlock(nn.Module):
    """A depthwise 7x7 convolution and an inverted bottleneck, scaled and added to the input."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.dwconv = nn.Conv2d(channels, channels, kernel_size=7, padding=3, groups=channels)
        self.norm = nn.LayerNorm(channels, eps=_NORM_EPS)
        self.pwconv1 = nn.Linear(channels, 4 * channels)
        self.act = nn.GELU()
        self.pwconv2 = nn.Linear(4 * channels, channels)
        self.gamma = nn.Parameter(torch.full((channels,), 1e-6))

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.norm(self.dwconv(x).permute(0, 2, 3, 1))  # channels last
        residual: Tensor = self.gamma * self.pwconv2(self.act(self.pwconv1(hidden)))
        return x + residual.permute(0, 3, 1, 2)


class LayerNorm2d(nn.LayerNorm):
    """Normalizes the channels of (batch, channels, time, mels)."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class ConvNeXtEncoder(AudioSetEncoder):
    """Returns (frames, 768), a frame every 0.32 s."""

    family, architecture, title = "convnext", "convnext-tiny", "the AudioSet ConvNeXt-Tiny"
    network_class, marker_key = ConvNeXt, "downsample_layers.0.0.weight"
    mel, dim = _MEL, _WIDTHS[-1]
    # Each block extends the receptive field by 3 positions: 9/8 + 9/4 + 27/2 + 9 frames in total,
    # plus a fraction of a frame for the STFT.
    context_frames = 27
    min_samples = 23 * mel.hop_length  # the shortest input that gives a frame
