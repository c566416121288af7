"""Partition a job's clips among workers that do not communicate.

Each worker computes the full partitioning and keeps its own partition. The result therefore depends
only on the clips and the number of partitions, never on which clips are already cached.
"""

import hashlib
import heapq
import os
from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from aac_datasets.audio import probe
from aac_datasets.base.environment import get_cpu_count
from aac_datasets.base.errors import AudioError
from aac_datasets.base.files import try_get_file_signature
from aac_datasets.cache.index import NOT_FOUND, CacheIndex, TableLookup
from aac_datasets.corpora.segments import get_segments
from aac_datasets.corpora.table import ClipTable, RowIndices
from aac_datasets.selection.filters import Durations, get_metadata_durations

T = TypeVar("T")

_LONG_CLIP_FRACTION = 0.01  # of a partition's duration; longer clips are assigned individually
_FALLBACK_BYTES_PER_SECOND = 16_000  # for a file whose header cannot be read
_OVERHEAD_SECONDS = 0.1  # the fixed cost of opening and hashing a clip, as audio duration


class ProcessGroup(Protocol):
    """The processes of a torchrun job. The training package's `Ranks` implements this."""

    @property
    def device(self) -> torch.device: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    def gather(self, value: T) -> list[T]: ...


class Partition(NamedTuple):
    """One of `total` partitions."""

    number: int  # from 0
    total: int


def get_threads_per_rank() -> int:
    """Return this rank's share of the machine's cores, limited by OMP_NUM_THREADS.

    A limit of 1 is ignored, because torchrun sets that value if the user has set none.
    """
    core_count = max(1, get_cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    return min(core_count, torch.get_num_threads()) if torch.get_num_threads() > 1 else core_count


def select_worker_clips(
    tables: Sequence[ClipTable], index: CacheIndex, partitions: Sequence[Partition]
) -> list[ClipTable]:
    """Return one worker's rows of each table.

    Args:
        tables: All clips of the job. A clip that is in several tables goes to one worker.
        index: Supplies the durations of cached clips whose audio is absent.
        partitions: Nested: each one subdivides the clips that the previous one selected.
    """
    partitions = [partition for partition in partitions if partition.total > 1]
    if not partitions:
        return list(tables)
    clip_ids: dict[tuple[object, str], int] = {}
    ids_by_table = [
        [clip_ids.setdefault((table.root, key), len(clip_ids)) for key in table.values("key")]
        for table in tables
    ]
    keys, durations = [key for _, key in clip_ids], np.zeros(len(clip_ids))
    for table, ids in zip(tables, ids_by_table, strict=True):
        durations[ids] = _estimate_durations(table, index) + _OVERHEAD_SECONDS
    selected = np.arange(len(keys))
    for level, (number, total) in enumerate(partitions):
        owners = partition_clips([keys[i] for i in selected], durations[selected], total, level)
        selected = selected[owners == number]
    pairs = zip(tables, ids_by_table, strict=True)
    return [table.take(np.isin(ids, selected)) for table, ids in pairs]


def partition_clips(
    keys: Sequence[str], durations: Durations, count: int, level: int = 0
) -> RowIndices:
    """Return each clip's partition number, such that the total durations are about equal.

    Long clips are assigned greedily. The others are ordered by a hash of their key and `count`, and
    split into consecutive ranges. Adding a clip therefore moves few others, and the clips of a
    failed worker are spread over all workers when the job is rerun with another `count`.

    Args:
        keys: The key of each clip.
        durations: The duration of each clip, in seconds.
        count: Number of partitions.
        level: Nesting depth, which salts the hash.
    """
    order = np.argsort(_hash_keys(keys, f"{count} {level} "), kind="stable")
    is_long = durations[order] > _LONG_CLIP_FRACTION * durations.sum() / count
    long, short = order[is_long], order[~is_long]
    owners, heap = np.empty(len(keys), np.intp), [(0.0, number) for number in range(count)]
    for clip in long[np.argsort(-durations[long], kind="stable")]:
        load, owners[clip] = heap[0]
        heapq.heapreplace(heap, (load + durations[clip], heap[0][1]))
    loads = np.array([load for load, _ in sorted(heap, key=lambda item: item[1])])
    # Water-filling: the short clips raise the least loaded partitions to one target duration.
    targets = (np.cumsum(np.sort(loads)) + durations[short].sum()) / np.arange(1, count + 1)
    boundaries = np.cumsum(np.maximum(targets.min() - loads, 0))
    midpoints = np.cumsum(durations[short]) - durations[short] / 2
    owners[short] = np.searchsorted(boundaries[:-1], midpoints)
    return owners


def _hash_keys(keys: Sequence[str], salt: str) -> NDArray[np.uint64]:
    digests = (hashlib.blake2b((salt + key).encode(), digest_size=8).digest() for key in keys)
    return np.frombuffer(b"".join(digests), "<u8")


def _estimate_durations(table: ClipTable, index: CacheIndex) -> Durations:
    """Return each clip's seconds: from the metadata, else the file header, else the cache."""
    durations, segments = get_metadata_durations(table), get_segments(table)
    lookup, paths = TableLookup(index, table), table.get_audio_paths()
    for row, segment in enumerate(segments):
        if segment and segment.duration:
            durations[row] = segment.duration
    for row in np.flatnonzero(np.isnan(durations)).tolist():
        if signature := try_get_file_signature(paths[row]):
            start = (segments[row] or (0,))[0]
            durations[row] = _estimate_file_duration(paths[row], signature.size) - start
        else:
            entry = lookup.find_without_audio(row)
            durations[row] = 0 if entry == NOT_FOUND else index.records["duration"][entry]
    return np.maximum(durations, 0)


def _estimate_file_duration(path: str, size: int) -> float:
    try:
        return probe(path).duration
    except AudioError:
        return size / _FALLBACK_BYTES_PER_SECOND
