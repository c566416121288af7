"""Batches of variable-length sequences: packed layout, length bucketing and ragged ranges.

A packed tensor has the shape (rows, channels) and holds the sequences concatenated, without
padding. Only attention needs the padded layout.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aac_datasets.backends.device import copy_to_device
from aac_datasets.backends.workload import (
    round_up_size,
    should_interleave_heads,
    should_round_sizes,
)

_ROW_ALIGNMENT = 128  # the tile of a GPU's matmul
_ATTENTION_ALIGNMENT = 8  # fused attention copies a mask whose rows have another length


class PackedSize(NamedTuple):
    """The number of rows of a packed tensor, and the sequence length of its padded layout."""

    row_count: int
    max_length: int

    @classmethod
    def measure(cls, lengths: Tensor, round_for: torch.device | None = None) -> Self:
        """Return the size for (sequences,) `lengths`, rounded up for the device `round_for`."""
        row_count, max_length = int(lengths.sum()), int(lengths.max())
        if round_for is None or not should_round_sizes(round_for):
            return cls(row_count, max_length)
        max_length = round_up_size(max_length, _ATTENTION_ALIGNMENT)
        row_count = min(round_up_size(row_count, _ROW_ALIGNMENT), len(lengths) * max_length)
        return cls(row_count, max_length)


class Packing:
    """Maps the rows of a packed tensor to and from a padded batch.

    Args:
        lengths: (sequences,) row count of each sequence. On the CPU, unless `size` is given.
        device: Device of the tensors that are padded and unpadded.
        size: Fixes every shape, so that nothing synchronizes. Rows beyond `lengths.sum()` are
            surplus: they fill positions of the padding, which both attention masks exclude.

    Attributes:
        valid_mask: (sequences, max_length), false at padding. On the device of `lengths`, like
            the next two.
        sequence_indices: (rows,) index of the sequence that each row belongs to.
        positions: (rows,) position of each row within its sequence.
    """

    def __init__(
        self, lengths: Tensor, device: torch.device, size: PackedSize | None = None
    ) -> None:
        self.lengths, self.device, self.sequence_count = lengths, device, len(lengths)
        self.max_length = size.max_length if size else int(lengths.max())
        self.valid_mask = torch.arange(self.max_length, device=lengths.device) < lengths[:, None]
        if size is None:
            self.sequence_indices, self.positions = self.valid_mask.nonzero(as_tuple=True)
        else:
            order = self.valid_mask.flatten().byte().argsort(stable=True, descending=True)
            slots = order[: size.row_count]
            self.sequence_indices, self.positions = (
                slots // size.max_length,
                slots % size.max_length,
            )
        self._index_cache: dict[tuple[int, int], Tensor] = {}

    @cached_property
    def key_padding_mask(self) -> Tensor:
        """(sequences, 1, 1, max_length) additive attention mask that excludes padding."""
        return copy_to_device(make_additive_mask(self.valid_mask[:, None, None]), self.device)

    @cached_property
    def causal_mask(self) -> Tensor:
        """(max_length, max_length) additive attention mask that excludes later positions."""
        positions = torch.arange(self.max_length, device=self.device)
        return make_additive_mask(positions <= positions[:, None])

    def pad(self, packed: Tensor, chunks: int = 1, heads: int = 1) -> Tensor:
        """Pad with zeros, and split the channels into `chunks` (query, key, value) and `heads`.

        Args:
            packed: (rows, chunks * heads * channels).

        Returns:
            (chunks, sequences, heads, max_length, channels).
        """
        channels = packed.shape[1] // (chunks * heads)
        padded = packed.new_zeros(chunks * self.sequence_count * heads * self.max_length, channels)
        padded.index_copy_(0, self._get_padded_indices(chunks, heads), packed.reshape(-1, channels))
        return padded.view(chunks, self.sequence_count, heads, self.max_length, channels)

    def pad_heads(self, packed: Tensor, chunks: int, heads: int) -> Sequence[Tensor]:
        """Return the chunks of `pad`, in the memory layout that is fastest for attention."""
        if should_interleave_heads(self.device):
            padded = self.pad(packed).view(self.sequence_count, self.max_length, -1)
            return split_heads(padded, chunks, heads)
        padded = self.pad(packed, chunks, heads)
        return padded.unbind() if chunks > 1 else [padded.squeeze(0)]

    def unpad(self, padded: Tensor) -> Tensor:
        """Convert (sequences, heads, max_length, channels) to (rows, heads * channels)."""
        if should_interleave_heads(self.device):
            padded = padded.transpose(1, 2).flatten(2)[:, None]
        indices = self._get_padded_indices(1, padded.shape[1])
        return padded.flatten(0, 2).index_select(0, indices).view(len(self.positions), -1)

    def _get_padded_indices(self, chunks: int, heads: int) -> Tensor:
        """Return the flat index in the padded tensor of each (row, chunk, head)."""
        if (chunks, heads) not in self._index_cache:
            starts = self.sequence_indices * heads * self.max_length + self.positions
            blocks = torch.arange(chunks, device=self.device)[:, None] * self.sequence_count * heads
            offsets = (blocks + torch.arange(heads, device=self.device)).flatten() * self.max_length
            starts = copy_to_device(starts, self.device)
            self._index_cache[chunks, heads] = (starts[:, None] + offsets).flatten()
        return self._index_cache[chunks, heads]


def split_heads(padded: Tensor, chunks: int, heads: int) -> list[Tensor]:
    """View (sequences, length, width) as `chunks` of (sequences, heads, length, channels)."""
    parts = padded.chunk(chunks, 2) if chunks > 1 else [padded]
    return [torch.unflatten(part, 2, (heads, -1)).transpose(1, 2) for part in parts]


def make_additive_mask(is_visible: Tensor) -> Tensor:
    """Return a mask to add to attention scores: 0 where `is_visible` is true, else -inf."""
    return torch.where(is_visible, 0.0, -torch.inf)


def bucket_by_length(
    lengths: Sequence[int], max_padded_size: float = math.inf, max_padding_ratio: float = 1.0
) -> list[list[int]]:
    """Group sequence indices into batches of similar length, shortest first.

    Args:
        lengths: Length of each sequence.
        max_padded_size: Upper bound on the batch size times the longest length in the batch.
            A longer sequence forms its own batch.
        max_padding_ratio: Upper bound on the fraction of a padded batch that is padding.
    """
    buckets: list[list[int]] = []
    total_length = 0
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        total_length += lengths[index]
        padded_size = lengths[index] * (len(buckets[-1]) + 1) if buckets else math.inf
        is_dense = total_length >= (1 - max_padding_ratio) * padded_size
        if buckets and padded_size <= max_padded_size and is_dense:
            buckets[-1].append(index)
        else:
            buckets.append([index])
            total_length = lengths[index]
    return buckets


def concat_ranges(starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """Concatenate `arange(starts[i], starts[i] + lengths[i])` over all i, without a loop."""
    offsets: NDArray[np.int64] = np.repeat(starts - (lengths.cumsum() - lengths), lengths)
    return offsets + np.arange(len(offsets))
