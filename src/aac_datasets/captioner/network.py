"""The CNext-trans network (Labbé et al., arXiv 2309.00454), and its loss."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated

import torch
from annotated_types import Interval
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from aac_datasets.backends.device import copy_to_device
from aac_datasets.backends.graphs import copy_tensors_to_device
from aac_datasets.backends.linear import FastLinear
from aac_datasets.base.config import Config
from aac_datasets.base.errors import UsageError
from aac_datasets.captioner.batch import Batch, PackedBatch, pack_batches
from aac_datasets.captioner.vocabulary import PAD
from aac_datasets.nn.augmentation import apply_spec_augment
from aac_datasets.nn.packing import PackedSize, Packing
from aac_datasets.nn.transformer import DecoderLayer, Dropout, TransformerDecoder

DropoutRate = Annotated[float, Interval(ge=0, le=0.99)]


@dataclass(frozen=True)
class Architecture(Config):
    """Hyperparameters of a `Network`. The defaults are those of the published models.

    Attributes:
        width: Model dimension.
        heads: Number of attention heads.
        layers: Number of decoder layers.
        feedforward: Hidden dimension of the feed-forward blocks.
        dropout: Dropout rate in the decoder.
        projection_dropout: Dropout rate before and after the input projection.
    """

    width: Annotated[int, Interval(ge=2, le=8192)] = 256
    heads: Annotated[int, Interval(ge=1, le=256)] = 8
    layers: Annotated[int, Interval(ge=1, le=96)] = 6
    feedforward: Annotated[int, Interval(ge=1, le=65536)] = 2048
    dropout: DropoutRate = 0.2
    projection_dropout: DropoutRate = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % self.heads or self.width % 2:
            raise UsageError(
                f"width is {self.width}. Give an even number that heads ({self.heads}) divides."
            )


class Network(nn.Module):
    """A linear projection of the encoder's frames, and a Transformer decoder that attends to it.

    The parameter names are those of the published checkpoints.

    Args:
        architecture: Layer sizes and dropout rates.
        input_dim: Dimension of the encoder's frames.
        vocabulary_size: Number of tokens.
    """

    input_mean: Tensor | None
    input_std: Tensor | None

    def __init__(self, architecture: Architecture, input_dim: int, vocabulary_size: int) -> None:
        super().__init__()
        self.architecture, self.input_dim = architecture, input_dim
        self.projection = nn.Sequential(
            Dropout(architecture.projection_dropout),
            nn.Identity(),  # the published checkpoints have the linear layer at index 2
            FastLinear(nn.Linear(input_dim, architecture.width)),
            nn.ReLU(),
            Dropout(architecture.projection_dropout),
        )
        layer = DecoderLayer(
            architecture.width, architecture.heads, architecture.feedforward, architecture.dropout
        )
        self.decoder = TransformerDecoder(vocabulary_size, PAD, layer, architecture.layers)
        self.register_buffer("input_mean", None)
        self.register_buffer("input_std", None)

    @property
    def device(self) -> torch.device:
        return self.decoder.emb_layer.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.decoder.emb_layer.weight.dtype

    def forward(
        self, batch: Batch | PackedBatch, mixup_alpha: float = 0.0, spec_augment: bool = False
    ) -> Tensor:
        """Compute teacher-forced (targets, vocabulary) logits, aligned with `batch.targets`.

        Args:
            batch: Frames and captions. A `PackedBatch` already has its augmentation.
            mixup_alpha: Beta parameter for mixing frames and input tokens. 0 disables mixup.
            spec_augment: Whether to mask intervals of frames and of channels.
        """
        device = self.device
        batch = _pack(batch, mixup_alpha, spec_augment)
        batch = copy_tensors_to_device(
            batch._replace(frames=self.prepare_frames(batch.frames)), device
        )
        token_packing = query_packing = Packing(batch.target_counts, device, batch.token_size)
        if batch.query_lengths is not None:
            query_packing = Packing(batch.query_lengths, device, batch.query_size)
        frames, frame_packing = _augment_frames(batch)
        captions, positions = token_packing.sequence_indices, token_packing.positions
        embeddings = self.decoder.emb_layer(batch.tokens[captions, positions])
        if mixup := batch.mixup:
            # Beyond its last word, the shorter caption of a pair contributes EOS and then PAD.
            others = self.decoder.emb_layer(batch.tokens[mixup.permutation[captions], positions])
            embeddings = others.lerp(embeddings, mixup.weights[captions, None].to(others.dtype))
        memory = self.decoder.project_memory(self.projection(frames), frame_packing)
        logits: Tensor = self.decoder(embeddings, token_packing, memory, query_packing)
        return logits

    def encode(
        self, frames: Tensor, lengths: Tensor, size: PackedSize | None = None
    ) -> tuple[Tensor, Packing]:
        """Compute the (rows, width) memory that the decoder attends to, and its packing.

        Args:
            frames: (total frames, dim), the clips concatenated.
            lengths: (clips,) frame count of each clip, on the CPU unless `size` is given.
            size: See `Packing`.
        """
        return self.projection(self.prepare_frames(frames)), Packing(lengths, self.device, size)

    def prepare_frames(self, frames: Tensor) -> Tensor:
        """Move (rows, dim) `frames` to the network's device and dtype, and standardize them."""
        if frames.dtype == torch.float64:  # cast before the copy, because MPS has no float64
            frames = frames.to(self.dtype)
        frames = copy_to_device(frames, self.device).to(self.dtype)
        if self.input_mean is None or self.input_std is None:
            return frames
        return (frames - self.input_mean) / self.input_std

    def standardize_input(self, mean: Tensor, std: Tensor) -> None:
        """Store the (dim,) `mean` and `std` with which all later input is standardized."""
        self.input_mean = mean.float().to(self.device, copy=True)
        self.input_std = clamp_channel_deviations(std).to(self.device)

    @torch.no_grad()
    def extend_vocabulary(
        self, vocabulary_size: int, copy_from: Mapping[int, int] | None = None
    ) -> None:
        """Append tokens in place. Their initial logit is the mean logit of the existing tokens.

        Args:
            vocabulary_size: The new number of tokens.
            copy_from: Maps token ids to the ids whose embeddings initialize them. The other new
                embeddings are sampled with the mean and standard deviation of the existing ones.
        """
        embedding, classifier = self.decoder.emb_layer, self.decoder.classifier
        added_count = vocabulary_size - embedding.num_embeddings
        std, mean = torch.std_mean(embedding.weight, 0)
        sampled = mean + std * torch.randn(added_count, len(mean)).to(self.device)
        weight = torch.cat([embedding.weight, sampled])
        for target_id, source_id in (copy_from or {}).items():
            weight[target_id] = weight[source_id]
        embedding.weight = nn.Parameter(weight)
        for name, parameter in list(classifier.named_parameters()):
            added = parameter.mean(0).expand(added_count, *parameter.shape[1:])
            setattr(classifier, name, nn.Parameter(torch.cat([parameter, added])))
        embedding.num_embeddings = classifier.out_features = vocabulary_size


def _pack(batch: Batch | PackedBatch, mixup_alpha: float, spec_augment: bool) -> PackedBatch:
    return pack_batches([batch], mixup_alpha, spec_augment) if isinstance(batch, Batch) else batch


def _augment_frames(batch: PackedBatch) -> tuple[Tensor, Packing]:
    """Return the frames after SpecAugment and mixup, and their packing."""
    frames, lengths = batch.frames, batch.frame_lengths
    pack_clips = partial(Packing, lengths, frames.device, batch.frame_size)
    if batch.masked_intervals is not None:
        frames = apply_spec_augment(frames, pack_clips(), batch.masked_intervals)
    if batch.mixup:
        return batch.mixup.mix_frames(frames, lengths, batch.mixed_size)
    return frames, pack_clips()


def clamp_channel_deviations(std: Tensor) -> Tensor:
    """Clamp the (dim,) `std` from below, so that a nearly constant channel is not amplified."""
    return std.float().clamp(min=1e-3 * float(std.mean()) or 1.0)


def loss_sum(
    network: Network,
    batch: Batch | PackedBatch,
    *,
    smoothing: float = 0.0,
    mixup_alpha: float = 0.0,
    spec_augment: bool = False,
) -> Tensor:
    """Compute the teacher-forced cross-entropy, summed over `batch.target_counts.sum()` targets.

    Args:
        network: The network to run.
        batch: Frames and captions. A `PackedBatch` already has its augmentation.
        smoothing: Label smoothing, from 0 to 1.
        mixup_alpha: Beta parameter of mixup. 0 disables it.
        spec_augment: Whether to apply SpecAugment to the frames.
    """
    batch = _pack(batch, mixup_alpha, spec_augment)
    logits, targets = network(batch), copy_to_device(batch.targets, network.device)
    return cross_entropy(
        logits, targets, ignore_index=PAD, reduction="sum", label_smoothing=smoothing
    )


@torch.no_grad()
def caption_losses(network: Network, batch: Batch) -> Tensor:
    """Compute the (captions,) mean cross-entropy per target of each caption in `batch`.

    There is no label smoothing. Call `network.eval()` first to disable dropout.
    """
    packed, device = pack_batches([batch]), network.device
    logits = network(packed)
    losses = cross_entropy(logits, copy_to_device(packed.targets, device), reduction="none")
    packing = Packing(copy_to_device(packed.target_counts, device), device, packed.token_size)
    return packing.pad(losses[:, None]).view(packing.sequence_count, -1).sum(1) / packing.lengths
