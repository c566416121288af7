"""The two networks from mouth crops to Mel frames, each with its augmentation and its loss."""

import math
from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from aac_datasets.backends.device import copy_to_device
from aac_datasets.features import mel_matrix
from aac_datasets.vision.lip_to_speech.mouth import Size, Window
from aac_datasets.vision.lip_to_speech.spectrogram import (
    MEL,
    MEL_PERIOD,
    PRE_EMPHASIS,
    VIDEO_PERIOD,
    convert_to_decibels,
)

_SPEAKER_DIM = 32
_MEL_SCALE = 0.125  # about the standard deviation of a band of speech
_ENVELOPE_FRAMES, _ENVELOPE_HOP = 30, 4  # STOI's 384 ms
_SPEECH_ENERGY_RATIO = 1e-3  # to the loudest envelope segment of the clip


class LipNetwork(nn.Module, ABC):
    """Maps `crops` and `speakers` to Mel frames.

    `crops` is (batch, frames, height, width) from 0 to 255, with a multiple of 5 frames.
    `speakers` is (batch,) indices, and is ignored without speaker identity. Mel frames are
    (batch, frames * 16 / 5, 80).

    Attributes:
        crop_size: The (width, height) of a crop.
        window: The part of the face that a crop shows.
        mean_crop: (height, width), the mean of the training crops.
        mean_frame: (80,), the mean of the training targets.
    """

    crop_size: ClassVar[Size]
    window: ClassVar[Window]
    mean_crop: Tensor
    mean_frame: Tensor

    def __init__(self, speaker_count: int) -> None:
        super().__init__()
        self.speaker_dim = _SPEAKER_DIM if speaker_count else 0
        self.speaker_embedding = (
            nn.Embedding(speaker_count, _SPEAKER_DIM) if speaker_count else None
        )
        self.register_buffer("mean_crop", torch.zeros(self.crop_size[::-1]))
        self.register_buffer("mean_frame", torch.zeros(MEL.n_mels))

    @abstractmethod
    def forward(self, crops: Tensor, speakers: Tensor) -> Tensor:
        """Return the network's own Mel frames, without any teacher."""

    @abstractmethod
    def compute_loss(
        self, crops: Tensor, speakers: Tensor, targets: Tensor, mask: Tensor
    ) -> Tensor:
        """Return the (batch,) losses. `mask` is (batch, Mel frames), and 0 where padded."""

    @abstractmethod
    def augment(self, crops: Tensor, random: np.random.Generator) -> Tensor:
        """Return a random variation of `crops`, which are on the CPU."""

    def _append_speaker(self, features: Tensor, speakers: Tensor) -> Tensor:
        if self.speaker_embedding is None:
            return features
        embeddings = self.speaker_embedding(speakers)[:, None].to(features.dtype)
        return torch.cat([features, embeddings.expand(-1, features.shape[1], -1)], dim=2)


def average_frames(values: Tensor, mask: Tensor) -> Tensor:
    """Return the (batch,) means of (batch, frames, bands) `values` over the frames in `mask`."""
    return (values.mean(2) * mask).sum(1) / mask.sum(1)


def _create_convolution(
    input_channels: int, channels: int, kernel_size: int, stride: int = 1
) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(input_channels, channels, kernel_size, stride, kernel_size // 2, bias=False),
        nn.BatchNorm2d(channels),
    )


def _draw_flip_signs(count: int, random: np.random.Generator) -> Tensor:
    return torch.from_numpy(random.choice([-1, 1], count))


class SmallNetwork(LipNetwork):
    """A strided 2D front end, dilated temporal convolutions and a bidirectional LSTM.

    It predicts all frames at once. Its loss is L1 plus the envelope correlation that STOI measures.
    """

    crop_size = 48, 32
    window = Window(0.51, 0.82, 0.69, 0.46)
    band_filters: Tensor

    def __init__(self, channels: int, speaker_count: int) -> None:
        super().__init__(speaker_count)
        width = 6 * channels
        self.front_end = nn.Sequential(
            _create_convolution(3 * 4 * 4, channels, 1),
            nn.ReLU(inplace=True),
            _create_convolution(channels, 2 * channels, 3, stride=2),
            nn.ReLU(inplace=True),
            _create_convolution(2 * channels, 3 * channels, 3, stride=2),
            nn.ReLU(inplace=True),
        )
        self.projection = nn.Linear(2 * 3 * 3 * channels + self.speaker_dim, width)
        self.blocks = nn.Sequential(*(_TemporalBlock(width, dilation) for dilation in (1, 2, 4)))
        self.lstm = nn.LSTM(width, width // 2, batch_first=True, bidirectional=True)
        self.head = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 2 * width),
            nn.GELU(),
            nn.Linear(2 * width, 2 * MEL.n_mels),  # two Mel frames for each video frame
        )
        self.register_buffer("band_filters", _create_band_filters(), persistent=False)

    def forward(self, crops: Tensor, speakers: Tensor) -> Tensor:
        return (self._predict(crops, speakers) + self._predict(crops.flip(3), speakers)) / 2

    def compute_loss(
        self, crops: Tensor, speakers: Tensor, targets: Tensor, mask: Tensor
    ) -> Tensor:
        frames = self._predict(crops, speakers)
        with torch.autocast(frames.device.type, enabled=False):
            distance = average_frames((frames - targets).abs(), mask) / _MEL_SCALE
            return distance + 1 - self._correlate_envelopes(frames, targets, mask)

    def augment(self, crops: Tensor, random: np.random.Generator) -> Tensor:
        """Apply one affine map to each clip, and replace two spans of frames by their mean."""
        limits = np.array([[0.06, 0.03, 0.08], [0.06, 0.06, 0.12]])
        matrices = torch.from_numpy(
            np.eye(2, 3) + limits * random.uniform(-1, 1, (len(crops), 2, 3))
        )
        matrices[:, 0] *= _draw_flip_signs(len(crops), random)[:, None]
        grid = functional.affine_grid(matrices.float(), list(crops.shape), align_corners=False)
        crops = functional.grid_sample(crops, grid, padding_mode="border", align_corners=False)
        for clip in (*crops, *crops):
            span = clip[int(random.integers(len(clip))) :][: int(random.integers(1, 7))]
            span[:] = span.mean(0)
        return crops

    def _predict(self, crops: Tensor, speakers: Tensor) -> Tensor:
        batch_size, frame_count = crops.shape[:2]
        crops = functional.layer_norm(crops, crops.shape[1:])
        # Patches of 4x4 pixels, channels last, beside their changes from and to the next frames.
        patches = (
            crops.view(batch_size, frame_count, -1, 4, crops.shape[3] // 4, 4)
            .transpose(3, 4)
            .flatten(4)
        )
        changes = functional.pad(4 * patches.diff(dim=1), (0, 0, 0, 0, 0, 0, 1, 1))
        images = torch.cat([patches, changes[:, 1:], changes[:, :-1]], dim=4).flatten(0, 1)
        maps = self.front_end(images.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        features = functional.dropout(maps.reshape(batch_size, frame_count, -1), 0.1, self.training)
        features = self.blocks(self.projection(self._append_speaker(features, speakers)))
        frames = self.head(features + self.lstm(features)[0]).float()
        frames = functional.interpolate(
            frames.reshape(batch_size, -1, MEL.n_mels).mT,
            frame_count * MEL_PERIOD // VIDEO_PERIOD,
            mode="linear",
        )
        return self.mean_frame + _MEL_SCALE * frames.mT

    def _correlate_envelopes(self, frames: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
        """Return the (batch,) mean of differentiable approximations of STOI and extended STOI."""

        def split_envelopes(values: Tensor) -> Tensor:
            power = torch.exp(convert_to_decibels(values) * (math.log(10) / 10)) * mask[..., None]
            envelopes = (power @ self.band_filters + 1e-8).sqrt()
            return envelopes.unfold(1, min(_ENVELOPE_FRAMES, values.shape[1]), _ENVELOPE_HOP)

        def standardize(values: Tensor, dim: int) -> Tensor:
            values = values - values.mean(dim, keepdim=True)
            return values * (values.square().sum(dim, keepdim=True) + 1e-8).rsqrt()

        predicted, expected = split_envelopes(frames), split_envelopes(targets)
        energies = expected.square().sum((2, 3))  # (batch, segments, bands, frames) before the sum
        is_speech = energies > _SPEECH_ENERGY_RATIO * energies.amax(1, keepdim=True)
        predicted, expected = standardize(predicted, 3), standardize(expected, 3)
        temporal = (predicted * expected).sum(3).mean(2, keepdim=True)
        spectral = (standardize(predicted, 2) * standardize(expected, 2)).sum(2).mean(2, True)
        return average_frames((temporal + spectral) / 2, is_speech)


class _TemporalBlock(nn.Module):
    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        # Unlike Conv1d, a 2D convolution reads (batch, frames, width) in place, as channels last.
        self.convolution = nn.Conv2d(width, width, (1, 3), padding=(0, dilation), dilation=dilation)

    def forward(self, features: Tensor) -> Tensor:
        update = self.convolution(self.norm(features).mT[:, :, None])[:, :, 0].mT
        return features + functional.dropout(functional.gelu(update), 0.1, self.training)


def _create_band_filters() -> Tensor:
    """Return the (80, 15) map from pre-emphasized Mel power to STOI's third-octave bands."""
    filters = mel_matrix(MEL)
    hertz = torch.linspace(0, MEL.sample_rate / 2, len(filters))[:, None]
    edges = 150 * 2 ** ((torch.arange(16) - 0.5) / 3)
    cosines = torch.cos(2 * math.pi * hertz / MEL.sample_rate)
    bands = ((edges[:-1] <= hertz) & (hertz < edges[1:])) / (
        1 + PRE_EMPHASIS**2 - 2 * PRE_EMPHASIS * cosines
    )
    return (filters / filters.sum(1, keepdim=True).clamp(min=1e-9) / filters.sum(0)).T @ bands


class PublishedNetwork(LipNetwork):
    """The network of Oneață, Stan and Cucu (EUSIPCO 2021), at its size with 64 `channels`.

    A 3D convolution, ResNet-18 and an LSTM encode the video. The decoder is Tacotron 2's, without
    attention or stop token. Its inference is stochastic, and draws from the CPU's generator, so
    that a seed gives the same speech on every device.
    """

    crop_size = 64, 64
    window = Window(0.51, 0.83, 0.41, 0.32)

    def __init__(self, channels: int, speaker_count: int) -> None:
        super().__init__(speaker_count)
        width, prenet_width = 8 * channels, 4 * channels
        self.convolution = nn.Sequential(
            nn.Conv3d(1, 2 * channels, 5, padding=2, bias=False),
            nn.BatchNorm3d(2 * channels),
            nn.ReLU(inplace=True),
        )
        widths = [channels * factor for factor in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
        self.resnet = nn.Sequential(
            _create_convolution(2 * channels, channels, 7, stride=2),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(3, stride=2, padding=1),
            *map(_ResidualBlock, widths, widths[1:]),
        )
        self.encoder_lstm = nn.LSTM(width, width, 2, batch_first=True, dropout=0.1)
        self.prenet = nn.ModuleList(
            nn.Linear(size, prenet_width, bias=False) for size in (MEL.n_mels, prenet_width)
        )
        video_width = width + self.speaker_dim
        self.decoder_lstm = nn.LSTM(prenet_width + video_width, 2 * width, batch_first=True)
        self.projection = nn.Linear(2 * width + video_width, MEL.n_mels)
        self.postnet = nn.Sequential()
        for index, size in enumerate([MEL.n_mels] + 4 * [width]):
            output_size = width if index < 4 else MEL.n_mels
            self.postnet.append(nn.Conv1d(size, output_size, 5, padding=2))
            self.postnet.append(nn.BatchNorm1d(output_size))
            self.postnet.extend([nn.Tanh()] * (index < 4) + [nn.Dropout(0.5)])

    def forward(self, crops: Tensor, speakers: Tensor) -> Tensor:
        video = self._encode(crops, speakers)
        frames, state = [video.new_zeros(len(video), 1, MEL.n_mels)], None
        for step in torch.split(video, 1, dim=1):
            frame, state = self._decode(frames[-1], step, state)
            frames.append(frame)
        return self._refine(torch.cat(frames[1:], dim=1))

    def compute_loss(
        self, crops: Tensor, speakers: Tensor, targets: Tensor, mask: Tensor
    ) -> Tensor:
        """Return the teacher-forced squared error before the post-net, plus that after it."""
        previous_frames = functional.pad(targets[:, :-1], (0, 0, 1, 0))
        frames, _ = self._decode(previous_frames, self._encode(crops, speakers), None)
        errors = (frames - targets).square() + (self._refine(frames) - targets).square()
        return average_frames(errors, mask)

    def augment(self, crops: Tensor, random: np.random.Generator) -> Tensor:
        """Mirror half of the clips."""
        is_flipped = _draw_flip_signs(len(crops), random)[:, None, None, None] < 0
        return torch.where(is_flipped, crops.flip(3), crops)

    def _encode(self, crops: Tensor, speakers: Tensor) -> Tensor:
        """Return a feature vector for each Mel frame."""
        batch_size, frame_count = crops.shape[:2]
        maps = self.convolution((crops[:, None] / 255 - 0.4) / 0.15).transpose(1, 2).flatten(0, 1)
        features = self.resnet(maps).mean((2, 3)).view(batch_size, frame_count, -1)
        features = self._append_speaker(self.encoder_lstm(features)[0], speakers)
        # Each frame is repeated 3 times, and random ones a fourth time.
        extra_count = frame_count * MEL_PERIOD // VIDEO_PERIOD - 3 * frame_count
        indices = torch.cat(
            [torch.arange(frame_count).repeat(3), torch.randperm(frame_count)[:extra_count]]
        )
        return features[:, copy_to_device(indices.sort().values, features.device)]

    def _decode(
        self, previous_frames: Tensor, video: Tensor, state: tuple[Tensor, Tensor] | None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        for layer in self.prenet:  # its dropout stays on at inference
            activations = layer(previous_frames).relu()
            mask = functional.dropout(torch.ones(activations.shape), 0.5)
            previous_frames = activations * copy_to_device(mask, activations.device)
        hidden, next_state = self.decoder_lstm(torch.cat([previous_frames, video], dim=2), state)
        hidden = functional.dropout(hidden, 0.1, self.training)
        return self.projection(torch.cat([hidden, video], dim=2)).float(), next_state

    def _refine(self, frames: Tensor) -> Tensor:
        refined: Tensor = frames + self.postnet(frames.mT).mT
        return refined


class _ResidualBlock(nn.Module):
    """ResNet's basic block. It halves the resolution where it adds channels."""

    def __init__(self, input_channels: int, channels: int) -> None:
        super().__init__()
        stride = channels // input_channels
        self.layers = nn.Sequential(
            _create_convolution(input_channels, channels, 3, stride),
            nn.ReLU(inplace=True),
            _create_convolution(channels, channels, 3),
        )
        self.shortcut = (
            _create_convolution(input_channels, channels, 1, stride)
            if stride > 1
            else nn.Identity()
        )

    def forward(self, maps: Tensor) -> Tensor:
        return functional.relu(self.layers(maps) + self.shortcut(maps))


# Each takes the number of channels, and the number of speakers: 0 omits speaker identity.
NETWORKS: dict[str, type[SmallNetwork | PublishedNetwork]] = {
    "small": SmallNetwork,
    "published": PublishedNetwork,
}
