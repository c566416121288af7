"""Split clips so that no source id, file or identical audio is on both sides."""

import hashlib
from collections.abc import Hashable, Iterator
from numbers import Integral, Real

import numpy as np

from aac_datasets.base.errors import UsageError
from aac_datasets.corpora.table import Mask, RowIndices
from aac_datasets.overlap.leakage import Clip, ClipList


def choose_held_out(clip_list: ClipList, fraction: float, seed: int, min_count: int = 1) -> Mask:
    """Return a mask of whole groups that hold about `fraction` of the clips.

    Args:
        clip_list: The clips. The result does not depend on their order or their root.
        fraction: Between 0 and 1, exclusive.
        seed: Determines which groups are chosen.
        min_count: The minimum number of clips to hold out.
    """
    if not (isinstance(fraction, Real) and 0 < float(fraction) < 1):
        raise UsageError(f"fraction is {fraction!r}. Give a number between 0 and 1, such as 0.1.")
    groups, clip_count = _shuffle_groups(clip_list, seed), len(clip_list.clips)
    target_count = max(min_count, round(fraction * clip_count))
    mask, count = np.zeros(clip_count, dtype=bool), 0
    # Groups that overshoot the target are the last resort, the smallest first.
    for candidates, may_overshoot in ((groups, False), (sorted(groups, key=len), True)):
        for group in candidates:
            is_needed = (
                count < min_count if may_overshoot else count + len(group) / 2 < target_count
            )
            if is_needed and not mask[group[0]] and count + len(group) < clip_count:
                mask[group] = True
                count += len(group)
    if count < min_count:
        raise _make_group_count_error(clip_list, len(groups), f"hold out {min_count} or more")
    return mask


def assign_folds(clip_list: ClipList, fold_count: int, seed: int) -> RowIndices:
    """Return each clip's fold, below `fold_count`. Folds are whole groups, and of similar size."""
    if not (isinstance(fold_count, Integral) and fold_count > 1):
        raise UsageError(f"fold_count is {fold_count!r}. Give an integer, 2 or more.")
    groups = _shuffle_groups(clip_list, seed)
    if len(groups) < fold_count:
        raise _make_group_count_error(clip_list, len(groups), f"make {fold_count} folds")
    folds, sizes = np.zeros(len(clip_list.clips), np.intp), [0] * fold_count
    for group in sorted(groups, key=len, reverse=True):
        folds[group] = fold = sizes.index(min(sizes))
        sizes[fold] += len(group)
    return folds


def _shuffle_groups(clip_list: ClipList, seed: int) -> list[list[int]]:
    """Return the connected components of clips that share an identifier, in a seeded order.

    A group is ranked by a hash of its smallest key, so adding clips does not reorder the others.
    """
    if not isinstance(seed, Integral):
        raise UsageError(f"seed is {seed!r}. Give an integer.")
    clips = clip_list.clips if clip_list.is_published else clip_list.decoded_clips
    parents = list(range(len(clips)))

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    def rank_group(group: list[int]) -> bytes:
        return hashlib.sha256(f"{seed}/{min(clips[i].key or '' for i in group)}".encode()).digest()

    first_indices: dict[Hashable, int] = {}
    for index, clip in enumerate(clips):
        for identifier in _iter_identifiers(clip):
            parents[find_root(index)] = find_root(first_indices.setdefault(identifier, index))
    groups: dict[int, list[int]] = {}
    for index in range(len(clips)):
        groups.setdefault(find_root(index), []).append(index)
    return sorted(groups.values(), key=rank_group)


def _iter_identifiers(clip: Clip) -> Iterator[Hashable]:
    if clip.source_id:
        yield clip.source, clip.source_id
    yield from filter(None, (clip.path, clip.file_hash, clip.sample_hash, clip.recording_hash))


def _make_group_count_error(clip_list: ClipList, group_count: int, goal: str) -> UsageError:
    return UsageError(
        f"The {len(clip_list.clips):,} clips of {clip_list.name} come from {group_count:,} "
        f"distinct recordings, too few to {goal} without leakage. Add clips of other recordings, "
        "or give a separate validation set."
    )
