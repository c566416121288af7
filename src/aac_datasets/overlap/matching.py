"""Find the pairs of clips that share an interval of one recording.

`KeyIndex` proposes candidates from the hash keys that clips have in common, and `verify_candidate`
tests each one on the clips' peaks.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby, islice, pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from aac_datasets.base.errors import UsageError
from aac_datasets.base.progress import create_progress_bar
from aac_datasets.overlap.pipeline import Fingerprints
from aac_datasets.overlap.settings import (
    FRAME_SECONDS,
    KEY_BITS,
    MIN_VOTES,
    SUBDIVISIONS,
    Integers,
    Mask,
)
from aac_datasets.overlap.store import StoreEntry
from aac_datasets.overlap.verification import Evidence, compare_peaks, expand_ranges

# A more frequent key carries no information, and would make the search quadratic.
MAX_KEY_USES = 1000

_MAX_CANDIDATES_PER_PAIR = 4
_VERIFY_MARGIN_FRAMES = 600  # how far the shared interval may extend beyond the votes
_SNAP_SECONDS = 0.5  # an interval that ends this close to a clip's boundary is extended to it
_MATCH_RECORD = np.dtype(
    [("x", "i8"), ("y", "i8"), ("offset", "f8"), ("seconds", "f8"), ("score", "f8")]
)
_Match = tuple[int, int, float, float, float]

_POSITION_BITS = 64 - KEY_BITS
_KEY_SHIFT, _POSITION_MASK = np.uint64(_POSITION_BITS), np.uint64(2**_POSITION_BITS - 1)
_MIN_BATCH_KEYS = 2**15
_BATCH_HITS = 2**21
_INSTANT_FRAMES = 2
_VOTE_TOLERANCE_FRAMES = 2  # offsets this close are one offset


class Candidate(NamedTuple):
    """Two clips that have keys in common at one offset."""

    x: int  # clip indices, with x <= y
    y: int
    votes: int  # number of common keys
    offset: int  # the frame of x at which y starts
    first_frame: int  # in x, of the first and the last vote
    last_frame: int


def find_matches(a: Fingerprints, b: Fingerprints) -> pd.DataFrame:
    """Return a row for each clip of `a` and clip of `b` that share audio.

    The columns are `row_a`, `row_b`, `offset` (the second in a's clip at which b's starts),
    `seconds` (the length of the shared interval) and `score`. If `a is b`, each pair of different
    rows occurs once, with row_a < row_b.
    """
    by_identity = {e.identity: e for side in (a, b) for e in side.entries.values() if e.key_count}
    # Sorted, so that the result is independent of the order of the arguments and of their rows.
    indices = {identity: index for index, identity in enumerate(sorted(by_identity))}
    entries = [by_identity[identity] for identity in indices]
    rows_a = pd.DataFrame(_get_row_indices(a, indices), columns=["row_a", "x"])
    rows_b = pd.DataFrame(_get_row_indices(b, indices), columns=["row_b", "y"])
    counts_a = np.bincount(rows_a["x"], minlength=len(entries))
    counts_b = np.bincount(rows_b["y"], minlength=len(entries))

    matches = _iter_matches(entries, counts_a > 0, counts_b > 0)
    forward = pd.DataFrame(np.fromiter(matches, _MATCH_RECORD))
    backward = forward.assign(x=forward["y"], y=forward["x"], offset=-forward["offset"])
    duplicated = np.flatnonzero(counts_a * counts_b > (1 if a is b else 0)).tolist()
    identical = pd.DataFrame(np.fromiter(_iter_self_matches(entries, duplicated), _MATCH_RECORD))
    pairs = pd.concat([forward, backward, identical]).merge(rows_a).merge(rows_b)
    if a is b:
        pairs = pairs[pairs["row_a"] < pairs["row_b"]]
    pairs = pairs[["row_a", "row_b", "offset", "seconds", "score"]]
    pairs = pairs.round({"offset": 4, "seconds": 2, "score": 1})
    pairs["offset"] += 0.0  # turns -0.0 into 0.0
    return pairs.sort_values(["row_a", "row_b"], ignore_index=True)


def verify_candidate(x: StoreEntry, y: StoreEntry, candidate: Candidate) -> Evidence | None:
    """Compare the peaks of `x` and `y` around the votes of `candidate`."""
    start = (candidate.first_frame - _VERIFY_MARGIN_FRAMES) * SUBDIVISIONS
    stop = (candidate.last_frame + _VERIFY_MARGIN_FRAMES) * SUBDIVISIONS
    offset = candidate.offset * SUBDIVISIONS
    x_peaks, y_peaks = x.read_peaks(start, stop), y.read_peaks(start - offset, stop - offset)
    return compare_peaks(x_peaks, y_peaks, offset)


def _get_row_indices(fingerprints: Fingerprints, indices: dict[str, int]) -> Integers:
    """Return (table row, clip index) of each clip that has keys, with shape (clips, 2)."""
    pairs = [(row, indices[e.identity]) for row, e in fingerprints.entries.items() if e.key_count]
    return np.array(pairs, np.int64).reshape(-1, 2)


def _iter_matches(entries: Sequence[StoreEntry], in_a: Mask, in_b: Mask) -> Iterator[_Match]:
    key_counts = np.array([entry.key_count for entry in entries])
    if key_counts[in_a].sum() > key_counts[in_b].sum():
        in_a, in_b = in_b, in_a  # querying with the smaller set finds the same pairs faster
    with create_progress_bar("Matching", int(in_a.sum())) as bar:
        for clip_count, candidates in KeyIndex(entries).search(in_a, in_b):
            candidates.sort(key=lambda c: (c.x, c.y, -c.votes, c.offset))
            for _, group in groupby(candidates, lambda c: (c.x, c.y)):
                if match := _find_first_match(entries, islice(group, _MAX_CANDIDATES_PER_PAIR)):
                    yield match
            bar.update(clip_count)


def _iter_self_matches(entries: Sequence[StoreEntry], clips: list[int]) -> Iterator[_Match]:
    for clip in clips:
        candidate = Candidate(clip, clip, 0, 0, 0, int(entries[clip].seconds / FRAME_SECONDS))
        if match := _find_first_match(entries, iter([candidate])):
            yield match


def _find_first_match(
    entries: Sequence[StoreEntry], candidates: Iterator[Candidate]
) -> _Match | None:
    """Return the first of one pair's `candidates` that passes verification."""
    for candidate in candidates:
        x, y = entries[candidate.x], entries[candidate.y]
        evidence = verify_candidate(x, y, candidate)
        if evidence and evidence.is_match:
            first, last = max(0.0, evidence.offset), min(x.seconds, evidence.offset + y.seconds)
            start = evidence.start if evidence.start > first + _SNAP_SECONDS else first
            stop = evidence.stop if evidence.stop < last - _SNAP_SECONDS else last
            return candidate.x, candidate.y, evidence.offset, stop - start, evidence.score
    return None


class KeyIndex:
    """An inverted index of the keys of `entries`: one sorted array of 64-bit postings.

    A posting is a key in the high bits and a *position* in the low bits. The position is the key's
    frame in the concatenation of all clips. A *hit* is a pair of equal keys in different clips.

    Attributes:
        hit_count: Hits so far. This part of the work is quadratic in the total duration.
    """

    def __init__(self, entries: Sequence[StoreEntry]) -> None:
        self._entries = entries
        frame_counts = [int(entry.seconds / FRAME_SECONDS) + 2 for entry in entries]
        self._starts = np.cumsum([0, *frame_counts])  # each clip's first position
        if self._starts[-1] > _POSITION_MASK:
            raise UsageError(
                f"One search by sound holds {2**_POSITION_BITS * FRAME_SECONDS / 3600:,.0f} hours "
                "of audio at most. Compare the clips in parts."
            )
        self._key_counts = np.array([entry.key_count for entry in entries], np.int64)
        postings = np.empty(self._key_counts.sum(), np.uint64)
        for clip, stop in enumerate(np.cumsum(self._key_counts)):
            postings[stop - self._key_counts[clip] : stop] = self._read_postings(clip)
        postings.sort()
        self._postings = _drop_unique_keys(postings)
        self.hit_count = 0

    def search(self, in_a: Mask, in_b: Mask) -> Iterator[tuple[int, list[Candidate]]]:
        """Query with the clips of `in_a`, in batches, for other clips of `in_b`.

        Yields:
            The batch's number of clips, and its candidates. A pair whose clips are both in both
            masks is proposed once.
        """
        clips = np.flatnonzero(in_a)
        # Batches grow with the index, so that consecutive sorted queries stay local in memory.
        batch_keys = max(_MIN_BATCH_KEYS, len(self._postings) // 128)
        for batch in _split_batches(self._key_counts[clips], batch_keys):
            candidates = []
            for x, x_positions, y_positions in self._iter_hits(clips[batch]):
                # Most hits are the only one at their offset. Drop them before any costlier step.
                keep = _has_nearby_offset(x * 2 ** (_POSITION_BITS + 1) + y_positions - x_positions)
                x, x_positions, y_positions = x[keep], x_positions[keep], y_positions[keep]
                y = np.searchsorted(self._starts, y_positions, side="right") - 1
                keep = in_b[y] & ((x < y) | ~(in_a[y] & in_b[x]))
                candidates += self._count_votes(
                    x[keep], x_positions[keep], y[keep], y_positions[keep]
                )
            yield batch.stop - batch.start, candidates

    def _iter_hits(self, clips: Integers) -> Iterator[tuple[Integers, Integers, Integers]]:
        """Yield batches of the hits of `clips`, as (clip, its position, the other position)."""
        queries = np.sort(np.concatenate([self._read_postings(clip) for clip in clips]))
        bounds = np.column_stack([queries & ~_POSITION_MASK, queries | _POSITION_MASK])
        starts, stops = np.searchsorted(self._postings, bounds).T
        keep = (stops > starts) & (stops - starts <= MAX_KEY_USES)
        starts, stops, positions = starts[keep], stops[keep], _get_positions(queries[keep])
        owners = np.searchsorted(self._starts[clips], positions, side="right") - 1
        for batch in _split_batches(np.bincount(owners, stops - starts), _BATCH_HITS):
            selected = np.flatnonzero((owners >= batch.start) & (owners < batch.stop))
            query, posting = expand_ranges(starts[selected], stops[selected])
            query, others = selected[query], _get_positions(self._postings[posting])
            clip = clips[owners[query]]
            is_hit = (others < self._starts[clip]) | (others >= self._starts[clip + 1])
            self.hit_count += int(np.count_nonzero(is_hit))
            yield clip[is_hit], positions[query[is_hit]], others[is_hit]

    def _count_votes(
        self, a: Integers, a_positions: Integers, b: Integers, b_positions: Integers
    ) -> list[Candidate]:
        """Group the hits by clip pair and offset, and return the groups with enough votes."""
        x, y = np.minimum(a, b), np.maximum(a, b)
        frames = np.minimum(a_positions, b_positions) - self._starts[x]
        offsets = frames - (np.maximum(a_positions, b_positions) - self._starts[y])
        pairs = x * len(self._entries) + y
        order = np.lexsort((offsets, pairs))
        pairs, offsets, frames = pairs[order], offsets[order], frames[order]
        is_group_start = np.diff(pairs, prepend=-1) != 0
        is_group_start[1:] |= np.diff(offsets) > _VOTE_TOLERANCE_FRAMES
        starts = np.flatnonzero(is_group_start)
        votes = np.diff(starts, append=len(pairs))
        first, last = np.minimum.reduceat(frames, starts), np.maximum.reduceat(frames, starts)
        # The keys of one instant share peaks, so their chance hits are correlated.
        has_enough_votes = votes >= MIN_VOTES + (last - first <= _INSTANT_FRAMES)
        x, y = np.divmod(pairs[starts], len(self._entries))
        rows = np.column_stack([x, y, votes, offsets[starts + votes // 2], first, last])
        return [Candidate(*row) for row in rows[has_enough_votes].tolist()]

    def _read_postings(self, clip: int) -> NDArray[np.uint64]:
        keys = self._entries[clip].read_keys()
        positions = keys["frame"].astype(np.uint64) + np.uint64(self._starts[clip])
        return keys["key"].astype(np.uint64) << _KEY_SHIFT | positions


def _drop_unique_keys(postings: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Remove the keys that occur once, in place and in 256 parts: a copy may not fit in memory."""
    boundaries = np.searchsorted(postings, np.arange(256, dtype=np.uint64) << np.uint64(56))
    kept_count = 0
    for part in np.split(postings, boundaries[1:]):
        equals_next = part[1:] >> _KEY_SHIFT == part[:-1] >> _KEY_SHIFT
        is_repeated = np.zeros(len(part), bool)
        is_repeated[1:] = equals_next
        is_repeated[:-1] |= equals_next
        repeated = part[is_repeated]
        postings[kept_count : kept_count + len(repeated)] = repeated
        kept_count += len(repeated)
    return postings[:kept_count]


def _has_nearby_offset(offsets: Integers) -> Mask:
    """Return which of `offsets` have another within `_VOTE_TOLERANCE_FRAMES`."""
    ordered = np.sort(offsets)
    close = np.flatnonzero(np.diff(ordered) <= _VOTE_TOLERANCE_FRAMES)
    paired = np.append(np.union1d(ordered[close], ordered[close + 1]), np.iinfo(np.int64).max)
    return np.asarray(paired[np.searchsorted(paired, offsets)] == offsets)


def _get_positions(postings: NDArray[np.uint64]) -> Integers:
    return (postings & _POSITION_MASK).astype(np.int64)


def _split_batches(sizes: NDArray[np.number], limit: int) -> list[slice]:
    """Return consecutive slices of `sizes` whose sums, without the last item, are below `limit`."""
    batch_indices = (np.cumsum(sizes) - sizes) // limit
    boundaries = [*np.flatnonzero(np.diff(batch_indices, prepend=-1)).tolist(), len(sizes)]
    return [slice(start, stop) for start, stop in pairwise(boundaries)]
