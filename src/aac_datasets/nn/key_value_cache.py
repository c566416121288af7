"""The keys and values of a `TransformerDecoder` during generation.

A cache is not reordered when the hypotheses are. The hypotheses of a sequence share one list of
all tokens that any of them has generated, and each hypothesis masks that list to its ancestors.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from aac_datasets.backends.cpu import optimize_key_value_layout
from aac_datasets.backends.workload import should_drop_finished_rows
from aac_datasets.nn.decoding import StepInput
from aac_datasets.nn.packing import Packing, make_additive_mask

# Finished sequences are removed from the cache once the active fraction falls to this value.
_COMPACTION_THRESHOLD = 0.7


class KeyValues(NamedTuple):
    """The padded keys and values of one attention layer."""

    keys: Tensor  # (sequences, heads, length, channels)
    values: Tensor  # (sequences, heads, length, channels)
    mask: Tensor  # additive; broadcasts to (sequences, heads, queries, length)


class KeyValueCache(ABC):
    """The cache of one search. `create_key_value_cache` chooses its storage.

    Attributes:
        memory: The cross-attention keys and values of the sequences that are still cached.
        position: (1,) position of the tokens of the current step.
    """

    position: Tensor

    def __init__(self, memory: list[KeyValues]) -> None:
        self.memory = memory
        self._self_attention: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    @abstractmethod
    def advance(self, step: StepInput) -> Packing:
        """Start `step`, and return the packing that groups its rows by cached sequence."""

    @abstractmethod
    def append(self, layer: nn.Module, keys: Tensor, values: Tensor) -> KeyValues:
        """Add this step's padded `keys` and `values` for `layer`, and return all of its entries."""


def create_key_value_cache(
    memory: Iterable[KeyValues], width: int, max_steps: int
) -> KeyValueCache:
    """Return an empty cache for the device of `memory`.

    Args:
        memory: The result of `TransformerDecoder.project_memory`. It is not modified.
        width: Maximum number of hypotheses per sequence.
        max_steps: Maximum number of steps.
    """
    layers = [
        KeyValues(*optimize_key_value_layout(keys, values), mask) for keys, values, mask in memory
    ]
    if should_drop_finished_rows(layers[0].keys.device):
        return _GrowingCache(layers)
    return _StaticCache(layers, width, max_steps)


class _GrowingCache(KeyValueCache):
    """Grows by the rows of each step, and drops finished sequences."""

    def __init__(self, memory: list[KeyValues]) -> None:
        super().__init__(memory)
        sequence_count = len(memory[0].keys)
        self._cached_sequences = torch.arange(sequence_count)
        self._row_masks = self._mask = torch.empty(sequence_count, 0)

    def advance(self, step: StepInput) -> Packing:
        cached = self._cached_sequences
        counts = torch.bincount(step.sequence_indices, minlength=int(cached[-1]) + 1)[cached]
        active = counts.nonzero()[:, 0]
        if len(active) <= _COMPACTION_THRESHOLD * len(counts):
            self._select_sequences(active)
            counts = counts[active]
        packing = Packing(counts, counts.device)
        is_self = packing.positions[:, None] == torch.arange(packing.max_length)
        parent_masks = self._row_masks[step.parent_indices]
        self._row_masks = torch.cat([parent_masks, make_additive_mask(is_self)], 1)
        self._mask, self.position = packing.pad(self._row_masks)[0], step.position
        return packing

    def append(self, layer: nn.Module, keys: Tensor, values: Tensor) -> KeyValues:
        past_keys, past_values = self._self_attention.get(layer, (keys[:, :, :0], values[:, :, :0]))
        keys, values = torch.cat([past_keys, keys], 2), torch.cat([past_values, values], 2)
        self._self_attention[layer] = keys, values
        return KeyValues(keys, values, self._mask)

    def _select_sequences(self, indices: Tensor) -> None:
        """Keep only `indices`. One layer is copied at a time, so that freed memory is reused."""
        self._cached_sequences = self._cached_sequences[indices]
        for index, (layer, (keys, values)) in enumerate(self._self_attention.items()):
            self._self_attention[layer] = keys[indices], values[indices]
            self.memory[index] = KeyValues(*(tensor[indices] for tensor in self.memory[index]))


class _StaticCache(KeyValueCache):
    """Is allocated once and updated in place, with `width` rows per sequence in every step."""

    def __init__(self, memory: list[KeyValues], width: int, max_steps: int) -> None:
        super().__init__(memory)
        sequence_count, device = len(memory[0].keys), memory[0].keys.device
        self._packing = _DensePacking(torch.full((sequence_count,), width), device)
        self._slots = self._columns = torch.arange(width, device=device)
        shape = sequence_count, 1, width, width * max_steps
        self._mask = torch.full(shape, -torch.inf, device=device)

    def advance(self, step: StepInput) -> Packing:
        self.position, self._columns = step.position, step.position * len(self._slots) + self._slots
        row_masks = self._mask.flatten(0, 2)
        row_masks.copy_(row_masks[step.parent_indices])
        self._mask.scatter_(3, self._columns[:, None].expand(*self._mask.shape[:3], 1), 0)
        return self._packing

    def append(self, layer: nn.Module, keys: Tensor, values: Tensor) -> KeyValues:
        if layer not in self._self_attention:  # zeros, because a mask does not hide NaN
            shape = *keys.shape[:2], self._mask.shape[3], keys.shape[3]
            self._self_attention[layer] = keys.new_zeros(shape), values.new_zeros(shape)
        all_keys, all_values = self._self_attention[layer]
        all_keys.index_copy_(2, self._columns, keys)
        all_values.index_copy_(2, self._columns, values)
        return KeyValues(all_keys, all_values, self._mask)


class _DensePacking(Packing):
    """A packing of sequences of equal length, which needs no indices."""

    def pad(self, packed: Tensor, chunks: int = 1, heads: int = 1) -> Tensor:
        padded = packed.view(self.sequence_count, self.max_length, chunks, heads, -1)
        return padded.permute(2, 0, 3, 1, 4)

    def unpad(self, padded: Tensor) -> Tensor:
        return padded.transpose(1, 2).reshape(self.sequence_count * self.max_length, -1)
