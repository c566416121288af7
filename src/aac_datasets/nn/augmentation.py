"""SpecAugment and mixup for packed frames.

Sampling uses torch's global CPU generator. Applying is a separate step, which needs no work on the
host if the samples and the packing are on the device.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from aac_datasets.backends.device import copy_to_device
from aac_datasets.nn.packing import PackedSize, Packing


def sample_masks(lengths: Tensor, mask_count: int = 2, max_ratio: float = 0.1) -> Tensor:
    """Sample SpecAugment masks along one axis.

    Args:
        lengths: (sequences,) length of each sequence along that axis.
        mask_count: Number of masked intervals per sequence. They may overlap.
        max_ratio: Exclusive upper bound on an interval's width, relative to its sequence's length.

    Returns:
        (sequences, max length) booleans, false inside the masked intervals.
    """
    return _expand_intervals(_sample_intervals(lengths, mask_count, max_ratio), int(lengths.max()))


def _sample_intervals(lengths: Tensor, mask_count: int = 2, max_ratio: float = 0.1) -> Tensor:
    """Return the (sequences, mask_count, 2) start and exclusive end of each masked interval."""
    lengths = lengths[:, None]
    max_widths = (lengths.double() * max_ratio).round()
    shape = (len(lengths), mask_count)
    widths = (torch.rand(shape, dtype=torch.float64) * max_widths).long()
    starts = (torch.rand(shape, dtype=torch.float64) * (lengths - widths)).long()
    return torch.stack([starts, starts + widths], 2)


def _expand_intervals(intervals: Tensor, length: int) -> Tensor:
    positions = torch.arange(length, device=intervals.device)
    return ((positions < intervals[..., :1]) | (positions >= intervals[..., 1:])).all(1)


def sample_spec_augment(lengths: Tensor, dim: int) -> Tensor:
    """Return (clips, 4, 2) intervals: two of the `lengths` frames, two of the `dim` channels."""
    return torch.cat([_sample_intervals(n) for n in (lengths, torch.full_like(lengths, dim))], 1)


def apply_spec_augment(frames: Tensor, packing: Packing, intervals: Tensor | None = None) -> Tensor:
    """Zero two time intervals and two channel intervals of each clip in (rows, dim) `frames`.

    `intervals` is from `sample_spec_augment`, on the device of `packing.lengths`. None samples it.
    """
    if intervals is None:
        intervals = sample_spec_augment(packing.lengths, frames.shape[1])
    time_masks = _expand_intervals(intervals[:, :2], packing.max_length)
    channel_masks = _expand_intervals(intervals[:, 2:], frames.shape[1])
    # Frames inside a masked time interval select an additional all-zero row.
    masks = torch.cat([channel_masks, torch.zeros_like(channel_masks[:1])])
    is_kept = time_masks[packing.sequence_indices, packing.positions]
    mask_indices = torch.where(is_kept, packing.sequence_indices, packing.sequence_count)
    masks = copy_to_device(masks, frames.device).to(frames.dtype)
    return frames * masks.index_select(0, copy_to_device(mask_indices, frames.device))


@cache
def _get_beta_distribution(alpha: float) -> torch.distributions.Beta:
    return torch.distributions.Beta(alpha, alpha, validate_args=False)


class Mixup(NamedTuple):
    """The mixup parameters of one or more batches.

    Attributes:
        weights: (clips,) weight of the original clip, from 0.5 to 1. It is constant in a batch.
        permutation: (clips,) index of the other clip of its batch that each one is mixed with.
    """

    weights: Tensor
    permutation: Tensor

    @classmethod
    def sample(cls, clip_count: int, alpha: float) -> Self:
        """Sample one batch, with a weight from Beta(`alpha`, `alpha`). One clip is not mixed."""
        if clip_count == 1:
            return cls(torch.ones(1), torch.arange(1))
        weight, indices = float(_get_beta_distribution(alpha).sample()), np.arange(clip_count)
        # Rejection sampling: at least a third of all permutations have no fixed point.
        while ((permutation := torch.randperm(clip_count)).numpy() == indices).any():
            pass
        return cls(torch.full((clip_count,), max(weight, 1 - weight)), permutation)

    @classmethod
    def concat(cls, mixups: Sequence[Self]) -> Self:
        """Return the mixup of the concatenated batches, in which every clip keeps its partner."""
        permutations, offset = [], 0
        for mixup in mixups:
            permutations.append(mixup.permutation + offset)
            offset += len(mixup.permutation)
        return cls(torch.cat([mixup.weights for mixup in mixups]), torch.cat(permutations))

    def mix_lengths(self, lengths: Tensor) -> Tensor:
        """Return the (clips,) lengths after mixing: the longer of each pair."""
        return torch.maximum(lengths, lengths[self.permutation])

    def mix_frames(
        self, frames: Tensor, lengths: Tensor, size: PackedSize | None = None
    ) -> tuple[Tensor, Packing]:
        """Mix packed (rows, dim) `frames`, zero-padding the shorter clip of each pair.

        Args:
            frames: The clips concatenated.
            lengths: (clips,) frame count of each clip, on the device of `permutation`.
            size: Of the result's packing. See `Packing`.

        Returns:
            The mixed frames and their packing.
        """
        device, starts = frames.device, lengths.cumsum(0) - lengths
        mixed = Packing(self.mix_lengths(lengths), device, size)

        def gather_frames(clip_indices: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
            is_valid = mixed.positions < lengths[clip_indices]
            rows = copy_to_device((starts[clip_indices] + mixed.positions) * is_valid, device)
            return frames.index_select(0, rows), copy_to_device(is_valid * weights, device)[:, None]

        clips, weights = mixed.sequence_indices, self.weights[mixed.sequence_indices]
        first, first_weights = gather_frames(clips, weights)
        second, second_weights = gather_frames(self.permutation[clips], 1 - weights)
        return first.mul_(first_weights).addcmul_(second, second_weights), mixed
