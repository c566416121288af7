"""The train/test leakage check that every trainer uses, and the digest of a run's data.

Two clips match if they have the same source id, if they overlap in time within one recording (the
same path, bytes or decoded samples), or if their acoustic fingerprints show that one is a
transcoded copy or an excerpt of the other. Two images match if one is a rescaled, recompressed,
mirrored or rotated copy of the other. Clips that cannot be compared are reported in caveats.
"""

import hashlib
import json
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from aac_datasets.audio import (
    ARRAY_SUFFIX,
    AudioInfo,
    Samples,
    downmix,
    iter_mono_blocks,
    probe,
    read_audio,
)
from aac_datasets.audio.waveform import hash_samples
from aac_datasets.base.environment import get_cache_directory
from aac_datasets.base.errors import AudioError, UsageError
from aac_datasets.base.files import compute_content_hash, resolve_real_paths
from aac_datasets.base.parallel import map_parallel
from aac_datasets.corpora.media import IMAGES
from aac_datasets.corpora.segments import Segment, get_segments, with_segments
from aac_datasets.corpora.table import USER_CORPUS, ClipTable, Mask, RowIndices, build_clip_columns
from aac_datasets.overlap.image_copies import Thumbnails, iter_copies, read_thumbnails
from aac_datasets.overlap.matching import find_matches
from aac_datasets.overlap.pipeline import Fingerprints, fingerprint_clips
from aac_datasets.overlap.settings import Floats

T = TypeVar("T")
R = TypeVar("R")

NO_MATCH = -1
MAX_CORPUS_HOURS = 200  # a larger published corpus is not decoded
# Adjacent segments may overlap by this much, as subtitles do, if that is under half of the shorter
# one: two such overlaps must not cover a whole clip.
_MAX_BOUNDARY_SECONDS, _MAX_BOUNDARY_FRACTION = 0.5, 0.49
_MIN_ALIGNED_FRACTION = 0.9  # of two files' common duration, for them to be one recording
_MIN_SHARED_FRACTION = 0.1  # of the shorter clip, for a fingerprint match; a jingle is shorter
_MIN_RELIABLE_SECONDS = 2  # fingerprints may miss the transcoded copy of a shorter clip
_CODEC_PADDING_SECONDS = 0.15


class Clip(NamedTuple):
    """The identifiers of one clip. An empty string is an unknown value.

    Attributes:
        key: The clip table's key.
        path: Real path of the audio file, which may be absent from this machine.
        start: Offset in the file, in seconds.
        duration: In seconds; None if the clip extends to the end of the file.
        file_hash: `content_hash` of the file.
        sample_hash: `hash_samples` of the clip.
        recording_hash: `hash_samples` of the whole file.
    """

    key: str
    path: str = ""
    start: float = 0.0
    duration: float | None = None
    source: str = ""
    source_id: str = ""
    file_hash: str = ""
    sample_hash: str = ""
    recording_hash: str = ""

    @property
    def is_published(self) -> bool:
        return not self.key.startswith(f"{USER_CORPUS}/")

    @property
    def is_segment(self) -> bool:
        return bool(self.start) or self.duration is not None

    @property
    def content_id(self) -> tuple[str, float, float | None]:
        return self.file_hash, self.start, self.duration

    @property
    def end(self) -> float:
        return self.start + (self.duration or math.inf)


@dataclass(frozen=True, eq=False)
class ClipList:
    """A training, validation or test set. Decoding results are memoized on the instance.

    Attributes:
        name: The set's name in caveats.
        root: The data root. Its fingerprint store is used if it has one, else the user cache's.
        total_seconds: Duration of all clips; only that of a published corpus is used.
    """

    name: str
    clips: Sequence[Clip]
    root: Path
    total_seconds: float = 0

    @classmethod
    def from_table(cls, table: ClipTable, root: Path, total_seconds: float = 0) -> Self:
        """Build the list from the metadata of `table`, without reading its audio."""
        paths = (
            resolve_real_paths(table.get_audio_paths()) if table.has_audio else [""] * len(table)
        )
        columns = map(table.values, ("key", "source", "source_id"))
        segments = (segment or Segment(0.0, None) for segment in get_segments(table))
        clips = [
            Clip(key, path, start, duration, source or "", source_id or "")
            for path, (start, duration), key, source, source_id in zip(
                paths, segments, *columns, strict=True
            )
        ]
        return cls(table.name, clips, root, total_seconds)

    def attach_hashes(
        self,
        file_hashes: Sequence[str] | None = None,
        sample_hashes: Sequence[str | None] | None = None,
    ) -> Self:
        """Attach one hash per clip. Without `file_hashes`, the files that exist are hashed."""
        if file_hashes is None:
            paths = list(filter(os.path.isfile, dict.fromkeys(clip.path for clip in self.clips)))
            by_path = dict(
                zip(paths, _map_in_threads(compute_content_hash, paths, "Hashing"), strict=True)
            )
            file_hashes = [by_path.get(clip.path, "") for clip in self.clips]
        rows = zip(self.clips, file_hashes, sample_hashes or [""] * len(self.clips), strict=True)
        clips = [
            clip._replace(
                file_hash=file_hash,
                sample_hash=sample_hash or "",
                recording_hash="" if clip.is_segment else sample_hash or "",
            )
            for clip, file_hash, sample_hash in rows
        ]
        return replace(self, clips=clips)

    def take(self, indices: RowIndices) -> Self:
        """Return the clips at `indices`, with any sample hashes that were already computed."""
        clips = vars(self).get("decoded_clips", self.clips)
        return replace(self, clips=[clips[index] for index in indices])

    @cached_property
    def is_published(self) -> bool:
        return all(clip.is_published for clip in self.clips)

    @cached_property
    def has_images(self) -> bool:
        return any(IMAGES.matches(clip.key) for clip in self.clips)

    @cached_property
    def has_only_arrays(self) -> bool:
        return all(clip.key.lower().endswith(ARRAY_SUFFIX) for clip in self.clips)

    @cached_property
    def thumbnails(self) -> Thumbnails:
        return read_thumbnails([clip.path for clip in self.clips])

    @property
    def is_too_large_to_decode(self) -> bool:
        return self.is_published and self.total_seconds > MAX_CORPUS_HOURS * 3600

    @cached_property
    def audio_infos(self) -> dict[int, AudioInfo]:
        """The file header of each clip whose audio can be decoded, by clip index."""
        if self.is_too_large_to_decode or self.has_images:
            return {}
        by_path = {}
        for path in dict.fromkeys(clip.path for clip in self.clips if clip.path):
            with suppress(AudioError):
                by_path[path] = probe(path)
        return {i: by_path[clip.path] for i, clip in enumerate(self.clips) if clip.path in by_path}

    @cached_property
    def decoded_clips(self) -> list[Clip]:
        """`clips`, with the missing sample hashes computed wherever the audio is readable."""
        clips = list(self.clips)
        indices = [i for i in self.audio_infos if not clips[i].recording_hash]
        full_clips = {i: Clip("", clips[i].path) for i in indices}
        segments = {i: Clip("", *clips[i][1:4]) for i in indices if not clips[i].sample_hash}
        jobs = list(dict.fromkeys([*full_clips.values(), *segments.values()]))
        hashes = dict(zip(jobs, _map_in_threads(_hash_clip, jobs, "Decoding"), strict=True))
        for i in indices:
            clips[i] = clips[i]._replace(
                sample_hash=clips[i].sample_hash or hashes[segments[i]],
                recording_hash=hashes[full_clips[i]],
            )
        return clips

    @cached_property
    def recordings(self) -> tuple["ClipList", list[list[int]]]:
        """One unsegmented clip per readable file, and for each file the indices of its clips."""
        groups = defaultdict(list)
        for index in self.audio_infos:
            groups[self.clips[index].path].append(index)
        files = [
            Clip("", path, recording_hash=self.decoded_clips[indices[0]].recording_hash)
            for path, indices in groups.items()
        ]
        return ClipList(self.name, files, self.root), list(groups.values())

    @cached_property
    def fingerprints(self) -> Fingerprints:
        """The fingerprints of the readable clips, by clip index."""
        indices = list(self.audio_infos)
        clips = [self.clips[i] for i in indices]
        columns = with_segments(
            build_clip_columns(
                USER_CORPUS, USER_CORPUS, "", [Path(clip.path).as_posix() for clip in clips]
            ),
            [clip.start for clip in clips],
            [None if clip.duration is None else clip.end for clip in clips],
        )
        store = self.root / "fingerprints"
        if not os.access(store, os.W_OK):  # absent or read-only
            store = get_cache_directory() / "fingerprints"
        result = fingerprint_clips(ClipTable(USER_CORPUS, self.name, Path(), (columns,)), store)
        return Fingerprints({indices[row]: entry for row, entry in result.entries.items()})


class Leakage(NamedTuple):
    """The result of comparing a model's training or validation clips with a held-out set.

    Attributes:
        seen_matches: For each seen clip, the index of a held-out clip that it matches, or NO_MATCH.
        held_out_matches: For each held-out clip, the index of a seen clip, or NO_MATCH.
        caveats: What could not be checked, as sentences for the held-out set's scores.
    """

    seen_matches: RowIndices
    held_out_matches: RowIndices
    caveats: list[str]

    @property
    def leak_mask(self) -> Mask:
        """Which seen clips match a held-out clip."""
        return np.asarray(self.seen_matches != NO_MATCH)

    @property
    def first_pair(self) -> tuple[int, int] | None:
        """The indices of the first seen clip that leaks and of its held-out match."""
        return next(
            ((int(i), int(self.seen_matches[i])) for i in np.flatnonzero(self.leak_mask)), None
        )


def find_leakage(seen: ClipList, held_out: ClipList) -> Leakage:
    """Compare two sets by source id, by decoded samples and by fingerprints.

    Two published corpora are compared without decoding: their keys and source ids identify their
    clips in any audio format.

    Args:
        seen: Clips that the model is trained on, or that select its checkpoint; with file hashes.
        held_out: Clips that the model is scored on; with file hashes.
    """
    needs_audio = not (seen.is_published and held_out.is_published)
    first, second = (
        clip_list.decoded_clips if needs_audio else clip_list.clips
        for clip_list in (seen, held_out)
    )
    leakage = Leakage(
        match_clips(first, second), match_clips(second, first), _get_id_caveats(seen, held_out)
    )
    if not needs_audio:
        return leakage
    if seen.has_images and held_out.has_images:
        _add_image_matches(seen, held_out, leakage)
        return leakage
    is_comparable = seen.audio_infos and held_out.audio_infos
    if is_comparable and any(clip.is_segment for clip in (*first, *second)):
        _add_aligned_matches(seen, held_out, leakage)
    ambiguous = _add_fingerprint_matches(seen, held_out, leakage) if is_comparable else set()
    unreadable_counts = [
        len(clip_list.clips)
        - len(clip_list.fingerprints.entries if is_comparable else clip_list.audio_infos)
        for clip_list in (seen, held_out)
    ]
    leakage.caveats.extend(_get_audio_caveats(seen, held_out, unreadable_counts))
    if ambiguous_count := sum(leakage.held_out_matches[i] == NO_MATCH for i in ambiguous):
        leakage.caveats.append(
            f"{ambiguous_count:,} clips of {held_out.name} may share audio with {seen.name}: the "
            "common sound is too short or too uniform to tell a copy from a similar recording."
        )
    return leakage


def find_seen_clips(held_out: ClipList, seen: Iterable[ClipList]) -> tuple[Mask, list[str]]:
    """Return which held-out clips match a clip of any `seen` list, and the comparisons' caveats."""
    is_seen, caveats = np.zeros(len(held_out.clips), bool), []
    for clip_list in seen:
        leakage = find_leakage(clip_list, held_out)
        is_seen |= leakage.held_out_matches != NO_MATCH
        caveats += leakage.caveats
    return is_seen, list(dict.fromkeys(caveats))


def match_clips(clips: Sequence[Clip], others: Sequence[Clip]) -> RowIndices:
    """For each of `clips`, return the index of a matching clip in `others`, or NO_MATCH.

    Only the known identifiers are compared, so this also works on metadata alone.
    """
    by_source = {(c.source, c.source_id): i for i, c in enumerate(others) if c.source_id}
    by_samples = {c.sample_hash: i for i, c in enumerate(others) if c.sample_hash}
    by_recording = defaultdict(list)
    for index, clip in enumerate(others):
        for identifier in _get_recording_ids(clip):
            by_recording[identifier].append(index)
    starts, ends = np.array([c.start for c in others]), np.array([c.end for c in others])

    def find_match(clip: Clip) -> int:
        if (clip.source, clip.source_id) in by_source:
            return by_source[clip.source, clip.source_id]
        for identifier in _get_recording_ids(clip):
            if not (group := by_recording.get(identifier)):
                continue
            overlapping = _find_overlapping(clip.start, clip.end, starts[group], ends[group])
            if len(overlapping) and not (identifier == clip.recording_hash and _is_silent(clip)):
                return group[int(overlapping[0])]
        if clip.sample_hash in by_samples and not _is_silent(clip):
            return by_samples[clip.sample_hash]
        return NO_MATCH

    return np.array([find_match(clip) for clip in clips], np.intp)


def compute_data_digest(sets: Iterable[tuple[Sequence[Clip], Sequence[Any]]]) -> str:
    """Return 16 hex digits that change with the audio, the segments, the labels and their order.

    Args:
        sets: For each set, its clips and its columns of JSON-serializable labels. Paths and names
            are not part of the digest.
    """
    digest = hashlib.sha256()
    for clips, labels in sets:
        audio = [clip.content_id if clip.is_segment else clip.file_hash for clip in clips]
        digest.update(json.dumps([audio, *labels]).encode())
    return digest.hexdigest()[:16]


def _find_overlapping(start: float, end: float, starts: Floats, ends: Floats) -> RowIndices:
    """Return the indices of the intervals that overlap [start, end] beyond a common boundary."""
    shared = np.minimum(ends, end) - np.maximum(starts, start)
    return np.flatnonzero(_exceeds_boundary(shared, np.minimum(ends - starts, end - start)))


def _exceeds_boundary(shared_seconds: Floats | float, shorter_seconds: Floats | float) -> Mask:
    limit = np.minimum(_MAX_BOUNDARY_SECONDS, _MAX_BOUNDARY_FRACTION * shorter_seconds)
    return np.asarray(shared_seconds > limit)


def _get_recording_ids(clip: Clip) -> Iterator[str]:
    """Yield the ids of the clip's file. The path is one only if the hash is unknown."""
    key = clip.key if clip.is_published else ""
    return filter(None, (key, clip.file_hash or clip.path, clip.recording_hash))


def _get_id_caveats(seen: ClipList, held_out: ClipList) -> list[str]:
    """Report clips without a source id, if the other set has ids and is another corpus."""
    corpora = {
        clip.key.partition("/")[0] for clip_list in (seen, held_out) for clip in clip_list.clips
    }
    if seen.is_published and len(corpora) == 1:
        return []
    caveats = []
    for clip_list, other in ((held_out, seen), (seen, held_out)):
        sources = {clip.source for clip in other.clips if clip.source_id}
        missing_count = sum(not c.source_id and c.source in ("", *sources) for c in clip_list.clips)
        if sources and missing_count:
            caveats.append(
                f"{missing_count:,} of {len(clip_list.clips):,} clips of {clip_list.name} have no "
                "source id, so they may come from the same recordings as clips of another set."
            )
    return caveats


def _get_audio_caveats(
    seen: ClipList, held_out: ClipList, unreadable_counts: Sequence[int]
) -> Iterator[str]:
    for clip_list, count in zip((seen, held_out), unreadable_counts, strict=True):
        if not count:
            continue
        has_sample_hashes = all(clip.sample_hash for clip in clip_list.decoded_clips)
        if clip_list.has_only_arrays:
            compared = "values" if has_sample_hashes else "files' bytes"
            yield (
                f"Arrays are compared by source id and by their {compared}, so the features of an "
                "excerpt or of a converted copy in another set would not be found."
            )
            continue
        cause = f"The audio of {count:,} clips of {clip_list.name} is not readable here"
        if clip_list.is_too_large_to_decode:
            cause = f"{clip_list.name} exceeds {MAX_CORPUS_HOURS} hours and was not decoded"
        missed = "a lossy or resampled copy" if has_sample_hashes else "a converted copy"
        yield f"{cause}, so {missed} or an excerpt in another set would not be found."


def _add_image_matches(seen: ClipList, held_out: ClipList, leakage: Leakage) -> None:
    for index, other_index in iter_copies(seen.thumbnails, held_out.thumbnails):
        leakage.seen_matches[index], leakage.held_out_matches[other_index] = other_index, index
    for clip_list in (seen, held_out):
        if count := int(np.isnan(clip_list.thumbnails[:, 0, 0, 0]).sum()):
            leakage.caveats.append(
                f"{count:,} images of {clip_list.name} are not readable here, so a rescaled or "
                "recompressed copy in another set would not be found."
            )


def _add_aligned_matches(seen: ClipList, held_out: ClipList, leakage: Leakage) -> None:
    """Record the segments that overlap in time within two encodings of one recording.

    The whole files are aligned by fingerprint, because the overlap of two segments may be too
    short to match by itself.
    """
    seen_files, seen_groups = seen.recordings
    held_out_files, held_out_groups = held_out.recordings
    matches = find_matches(seen_files.fingerprints, held_out_files.fingerprints)
    for a, b, offset, seconds, _ in matches.itertuples(index=False):
        if seen_files.clips[a].recording_hash == held_out_files.clips[b].recording_hash:
            continue  # `match_clips` has compared these times
        seen_end = seen_files.fingerprints.entries[a].seconds
        held_out_end = held_out_files.fingerprints.entries[b].seconds
        common_seconds = min(seen_end, offset + held_out_end) - max(0, offset)
        if seconds < _MIN_ALIGNED_FRACTION * common_seconds:
            continue
        if not _is_copy(seen_files, a, held_out_files, b, offset):
            continue
        group = np.array(held_out_groups[b])
        starts = offset + np.array([held_out.clips[j].start for j in group])
        ends = offset + np.minimum([held_out.clips[j].end for j in group], held_out_end)
        for i in seen_groups[a]:
            start, end = seen.clips[i].start, min(seen.clips[i].end, seen_end)
            if len(overlapping := group[_find_overlapping(start, end, starts, ends)]):
                leakage.seen_matches[i] = overlapping[0]
                leakage.held_out_matches[overlapping] = i


def _add_fingerprint_matches(seen: ClipList, held_out: ClipList, leakage: Leakage) -> set[int]:
    """Record copies and excerpts in `leakage`. Return the ambiguous held-out indices."""
    ambiguous = _find_unreliable_clips(seen, held_out)
    matches = find_matches(seen.fingerprints, held_out.fingerprints)
    for i, j, offset, seconds, _ in matches.itertuples(index=False):
        shorter = min(
            seen.fingerprints.entries[i].seconds, held_out.fingerprints.entries[j].seconds
        )
        is_recorded = NO_MATCH not in (leakage.seen_matches[i], leakage.held_out_matches[j])
        clip, other = seen.decoded_clips[i], held_out.decoded_clips[j]
        # Segments of one recording were already compared by their times.
        is_adjacent = clip.recording_hash == other.recording_hash and (
            abs(other.start - clip.start - offset) < _CODEC_PADDING_SECONDS
        )
        if is_recorded or is_adjacent or not _exceeds_boundary(seconds, shorter):
            continue
        if seconds >= _MIN_SHARED_FRACTION * shorter and _is_copy(seen, i, held_out, j, offset):
            leakage.seen_matches[i], leakage.held_out_matches[j] = j, i
        else:
            ambiguous.add(j)
    return ambiguous


def _is_copy(seen: ClipList, i: int, held_out: ClipList, j: int, offset: float) -> bool:
    """Return whether a fingerprint match of the clips `i` and `j` at `offset` seconds is a copy."""
    info = seen.audio_infos[i]
    return _may_be_transcoded(info, held_out.audio_infos[j]) or _have_equal_spectrograms(
        seen.clips[i], held_out.clips[j], offset, info.sample_rate
    )


def _may_be_transcoded(a: AudioInfo, b: AudioInfo) -> bool:
    is_lossy = not a.bits_per_sample
    return is_lossy or (a.sample_rate, a.bits_per_sample) != (b.sample_rate, b.bits_per_sample)


def _find_unreliable_clips(seen: ClipList, held_out: ClipList) -> set[int]:
    """Return held-out clips with a weak fingerprint and an equally long, transcoded seen clip."""
    durations = defaultdict(list)
    for i, entry in seen.fingerprints.entries.items():
        durations[replace(seen.audio_infos[i], num_frames=0)].append(entry.seconds)
    arrays = {info: np.array(seconds) for info, seconds in durations.items()}
    return {
        j
        for j, entry in held_out.fingerprints.entries.items()
        if (not entry.key_count or entry.seconds < _MIN_RELIABLE_SECONDS)
        and any(
            _may_be_transcoded(info, held_out.audio_infos[j])
            and np.abs(seconds - entry.seconds).min() < _CODEC_PADDING_SECONDS
            for info, seconds in arrays.items()
        )
        and not _is_silent(held_out.clips[j])
    }


def _have_equal_spectrograms(clip: Clip, other: Clip, offset: float, sample_rate: int) -> bool:
    """Return whether the noise floors match too, and not only a synthetic signal above them.

    In a frame of independent noise, the median level difference of the bins is 4.8 dB.

    Args:
        offset: The second in `clip` at which `other` starts.
        sample_rate: Of both clips, in Hz.
    """
    first, second = _read_excerpt(clip, max(offset, 0)), _read_excerpt(other, max(-offset, 0))
    length, window = min(len(first), len(second)), max(16, sample_rate // 16)
    if length < window:
        return False
    frames = sliding_window_view([first[:length], second[:length]], window, 1)[:, ::window]
    magnitudes = np.abs(np.fft.rfft(frames * np.hanning(window)))[..., 2:200]  # 32 to 3,200 Hz
    audible = magnitudes[:, magnitudes.all((0, 2))]
    differences = 20 * np.log10(audible[0] / audible[1])
    if not len(differences):
        return False
    deviations = np.median(np.abs(differences - np.median(differences)), axis=1)
    return bool(np.mean(deviations < 2.5) >= _MIN_SHARED_FRACTION)


def _read_excerpt(clip: Clip, offset: float) -> Samples:
    """Return up to 60 s of mono samples, from `offset` seconds into the clip."""
    start = clip.start + offset
    audio = read_audio(clip.path, start=start, duration=min(60, clip.end - start))
    samples: Samples = downmix(audio.samples)[0]
    return samples


def _iter_samples(clip: Clip) -> Iterator[Samples]:
    blocks = iter_mono_blocks(clip.path, start=clip.start, duration=clip.duration)
    return (block.samples for block in blocks)


def _hash_clip(clip: Clip) -> str:
    try:
        return hash_samples(_iter_samples(clip), probe(clip.path).sample_rate)
    except (AudioError, UsageError):  # the latter for a segment that starts after its file ends
        return ""


def _is_silent(clip: Clip) -> bool:
    """Return whether all samples are zero. Equal hashes of silence are no evidence of a copy."""
    try:
        return bool(clip.path) and not any(block.any() for block in _iter_samples(clip))
    except AudioError:
        return False


def _map_in_threads(function: Callable[[T], R], items: Sequence[T], description: str) -> list[R]:
    label = description if len(items) > 100 else None
    return map_parallel(function, items, description=label, wait_on_interrupt=False)
