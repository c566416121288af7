"""Sample an epoch's clips, and load their cached frames, from device memory if they fit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aac_datasets.backends.device import copy_to_device, get_free_device_memory
from aac_datasets.base.environment import get_env_number
from aac_datasets.cache import ClipEmbeddings
from aac_datasets.corpora import ClipTable
from aac_datasets.nn.packing import concat_ranges
from aac_datasets.recipes.data import ClipSet

Indices = NDArray[np.int64]

_CLIPS_PER_COPY = 256
_MAX_STATISTICS_CLIPS = 2000
_DEFAULT_HOST_BUDGET_BYTES = 2**30


def sample_epoch_clips(
    set_sizes: Sequence[int], is_balanced: Sequence[bool], random: np.random.Generator
) -> Indices:
    """Return an epoch's shuffled clip indices, which count through the concatenated sets.

    A single balanced set contributes all of its clips, and the other sets together as many.
    Several balanced sets are each resampled to the total size of the other sets.

    Args:
        set_sizes: Number of clips of each training set.
        is_balanced: Whether `data.balance` names each set.
        random: The epoch's generator.
    """
    sets = np.split(np.arange(sum(set_sizes)), np.cumsum(set_sizes)[:-1])
    balanced = [clips for clips, flag in zip(sets, is_balanced, strict=True) if flag]
    others = np.concatenate([c for c, flag in zip(sets, is_balanced, strict=True) if not flag])
    count = len(balanced[0] if len(balanced) == 1 else others)
    samples = [_sample_evenly(population, count, random) for population in (*balanced, others)]
    return random.permutation(np.concatenate(samples))


def _sample_evenly(population: Indices, count: int, random: np.random.Generator) -> Indices:
    """Return `count` items, so that the frequencies of any two differ by at most 1."""
    repeats, remainder = divmod(count, len(population))
    sample = random.choice(population, remainder, replace=False)
    return np.concatenate([np.tile(population, repeats), sample])


class MemoryBudget:
    """The bytes left for embeddings on `device`: initially 1/3 of free GPU memory, or 1 GiB."""

    def __init__(self, device: torch.device) -> None:
        free_bytes = get_free_device_memory(device)
        default = _DEFAULT_HOST_BUDGET_BYTES if free_bytes is None else free_bytes / 3
        self.device = device
        self._remaining_bytes = get_env_number("AAC_DATASETS_RESIDENT_BYTES", default)

    def try_reserve(self, byte_count: int) -> bool:
        """Deduct `byte_count` and return True if it fits in the budget."""
        if byte_count > self._remaining_bytes:
            return False
        self._remaining_bytes -= byte_count
        return True


class FrameSource(Protocol):
    """An encoder that is being trained."""

    has_changed: bool  # False until training starts, while its frames are those of the cache

    def compute_frames(self, table: ClipTable, frame_counts: Sequence[int]) -> Tensor:
        """Return the concatenated (total frames, dim) frames of `table`, on the device."""


@dataclass(frozen=True, eq=False)
class ComputedEmbeddings(ClipEmbeddings):
    """The metadata of cached embeddings, with the frames that `source` computes now."""

    source: FrameSource

    @classmethod
    def from_cached(cls, cached: ClipEmbeddings, source: FrameSource) -> Self:
        return cls(**{f.name: getattr(cached, f.name) for f in fields(cached)}, source=source)

    def compute(self, rows: Indices) -> Tensor:
        """Return the concatenated frames of the clips `rows`, on the device."""
        return self.source.compute_frames(self.table.take(rows), self.lengths[rows].tolist())

    def read(self, row: int) -> Tensor:
        return self.compute(np.array([row])).cpu() if self.source.has_changed else super().read(row)

    def read_padded(self, rows: Sequence[int], out: Tensor) -> None:
        self._pad_separate_reads(rows, out)


class FrameLoader:
    """Loads the frames of `clip_sets`. Clip and caption indices count through all the sets.

    Attributes:
        set_sizes: Number of clips of each set.
        frame_counts: (clips,) number of frames.
        caption_counts: (clips,) number of captions.
        caption_offsets: (clips,) index of the clip's first caption.
    """

    def __init__(self, clip_sets: Sequence[ClipSet], budget: MemoryBudget) -> None:
        self.set_sizes = [len(clip_set) for clip_set in clip_sets]
        lengths = [clip_set.embeddings.lengths for clip_set in clip_sets]
        self.frame_counts = np.concatenate(lengths).astype(np.int64)
        self.caption_counts = np.array([len(texts) for s in clip_sets for texts in s.captions])
        self.caption_offsets = self.caption_counts.cumsum() - self.caption_counts
        self._frame_stores = [_FrameStore(clip_set.embeddings, budget) for clip_set in clip_sets]
        self._set_offsets = np.cumsum([0, *self.set_sizes[:-1]])

    @property
    def is_resident(self) -> bool:
        """Whether all frames are on the device, so that loading reads no file."""
        return all(store.is_resident for store in self._frame_stores)

    def sample_pairs(self, is_balanced: Sequence[bool], random: np.random.Generator) -> Indices:
        """Return an epoch's (pairs, 2) clip and caption indices. See `sample_epoch_clips`."""
        clips = sample_epoch_clips(self.set_sizes, is_balanced, random)
        captions = self.caption_offsets[clips] + random.integers(self.caption_counts[clips])
        return np.stack([clips, captions], 1)

    def load_frames(self, clips: Indices) -> tuple[Tensor, Tensor]:
        """Return the packed (total frames, dim) frames of the ascending `clips`, and lengths."""
        clips_by_set = np.split(clips, np.searchsorted(clips, self._set_offsets[1:]))
        parts = [
            store.load(indices - offset)
            for store, indices, offset in zip(
                self._frame_stores, clips_by_set, self._set_offsets, strict=True
            )
            if len(indices)
        ]
        frames = torch.cat(parts) if len(parts) > 1 else parts[0]
        return frames, torch.from_numpy(self.frame_counts[clips])


class _FrameStore:
    """One set's frames: resident on the device if `budget` allows, else read from the cache."""

    def __init__(self, embeddings: ClipEmbeddings, budget: MemoryBudget) -> None:
        self._embeddings, self._device = embeddings, budget.device
        self._lengths = embeddings.lengths.astype(np.int64)
        self._offsets = self._lengths.cumsum() - self._lengths
        frame_count, dim = int(self._lengths.sum()), embeddings.encoder.dim
        self.is_resident = not isinstance(embeddings, ComputedEmbeddings) and budget.try_reserve(
            frame_count * dim * torch.float32.itemsize
        )
        if self.is_resident:
            self._frames = torch.empty((frame_count, dim), device=self._device)
            for start in range(0, len(embeddings), _CLIPS_PER_COPY):
                chunk = self._read(np.arange(start, min(start + _CLIPS_PER_COPY, len(embeddings))))
                self._frames[self._offsets[start] :][: len(chunk)] = chunk

    def load(self, rows: Indices) -> Tensor:
        """Return the concatenated frames of the clips `rows`, on the device."""
        if not self.is_resident:
            return self._read(rows)
        indices = concat_ranges(self._offsets[rows], self._lengths[rows])
        return self._frames.index_select(0, copy_to_device(indices, self._device))

    def _read(self, rows: Indices) -> Tensor:
        if isinstance(self._embeddings, ComputedEmbeddings):
            return self._embeddings.compute(rows)
        return copy_to_device(torch.cat([self._embeddings.read(row) for row in rows]), self._device)


def compute_channel_statistics(clip_sets: Sequence[ClipSet]) -> tuple[Tensor, Tensor]:
    """Return the (dim,) mean and standard deviation of the frames of evenly spaced clips."""
    stride = math.ceil(sum(map(len, clip_sets)) / _MAX_STATISTICS_CLIPS)
    frame_count, sums = 0, np.zeros((2, clip_sets[0].embeddings.encoder.dim))
    for clip_set in clip_sets:
        for row in range(0, len(clip_set), stride):
            # In NumPy, whose sums do not depend on the number of threads.
            frames = clip_set.embeddings.read(row).numpy().astype(np.float64)
            frame_count += len(frames)
            sums += frames.sum(0), np.square(frames).sum(0)
    mean, mean_square = torch.from_numpy(sums / frame_count)
    return mean, (mean_square - mean.square()).clamp(min=0).sqrt()
