"""Load recordings with their transcripts and step-aligned ratings, and validate the splits."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from pathlib import Path

import numpy as np

from aac_datasets.audio import probe
from aac_datasets.base.errors import DataError, MissingDataError, format_names
from aac_datasets.base.files import compute_content_hash
from aac_datasets.base.tables import Table
from aac_datasets.corpora.segments import Bounds, format_fragment
from aac_datasets.corpora.table import USER_CORPUS
from aac_datasets.overlap.leakage import Clip, ClipList, find_leakage
from aac_datasets.speech.emotion.alignment import (
    MAX_SECONDS,
    Float64Array,
    count_steps,
    interpolate_ratings,
)
from aac_datasets.speech.emotion.annotations import Transcript, read_ratings, read_transcript
from aac_datasets.speech.emotion.corpus import SPLITS, CorpusEntry, assign_splits, list_corpus

log = logging.getLogger(__name__)

_TOLERANCE_SECONDS = 2  # by which an annotation may end after its audio
_UNIDENTIFIED_CLIP = Clip(key="")


@dataclass(frozen=True)
class Recording:
    """An audio file or a segment of one, with annotations whose times count from its start.

    Attributes:
        ratings: For each rated target, (step_count,), with NaN at unrated steps.
        bounds: Start and end of the recording in `audio`, in seconds.
        clip: The identity of the audio, for the leakage check. Set only by `load_corpus`.
    """

    name: str
    step_count: int
    audio: Path | None = None
    transcript: Transcript | None = None
    split: str = ""
    speaker: str = ""
    ratings: Mapping[str, Float64Array] = field(default_factory=dict)
    bounds: Bounds = (None, None)
    clip: Clip = _UNIDENTIFIED_CLIP


def load_corpus(
    corpus: Path,
    targets: Sequence[str],
    transcript_directory: Path | None = None,
    split_path: Path | None = None,
) -> list[Recording]:
    """Return the recordings sorted by name, including those without ratings.

    Args:
        corpus: A directory or a CSV of paths. An encoding option applies to all its text files.
        targets: The targets whose ratings are read.
        transcript_directory: Replaces the corpus's transcripts.
        split_path: A CSV of splits or speakers. The default is `splits.csv` in `corpus`.
    """
    table = Table.parse(corpus)
    entries = list_corpus(table, targets, transcript_directory)
    split_table = None if split_path is None else Table.parse(split_path)
    if split_table is None and (table.path / "splits.csv").is_file():
        split_table = Table(table.path / "splits.csv", encoding=table.encoding)
    if not any(entry.ratings or entry.ratings_by_target for entry in entries):
        raise MissingDataError(
            f"{corpus} has no ratings of {' or '.join(targets)}. Give each ratings file the name "
            "of its recording or, in a CSV, list it in the column `ratings`."
        )
    # Unrated entries get a split too, so that the assignment does not depend on `targets`.
    entries = sorted(assign_splits(entries, split_table), key=lambda entry: entry.name)
    recordings = [_load_entry(entry, targets, table.encoding) for entry in entries]
    if unrated := [recording.name for recording in recordings if not recording.ratings]:
        log.warning("Skipping recordings with no ratings: %s", format_names(unrated))
    return recordings


def load_recording(audio: Path | None, transcript_source: Path | Table | None) -> Recording:
    """Load an unrated recording. Without `audio`, it ends with the transcript's last utterance."""
    transcript = read_transcript(transcript_source) if transcript_source else None
    transcript_end = transcript.ends.max(initial=0) if transcript else 0
    duration = _get_duration(audio) if audio else transcript_end
    if audio and transcript:
        _validate_end_time(transcript.path, transcript_end, audio, duration)
    name = (audio or (transcript.path if transcript else Path())).stem
    return Recording(name, count_steps(duration), audio, transcript)


def validate_splits(recordings: Sequence[Recording], root: Path) -> dict[str, list[str]]:
    """Raise `DataError` if two splits share audio or a source id.

    Args:
        recordings: From `load_corpus`.
        root: The data root, for its fingerprint store.

    Returns:
        The caveats on the scores of "val" and of "test".
    """
    by_split = {split: [r for r in recordings if r.split == split] for split in SPLITS}
    clip_lists = {
        split: ClipList(f"the {split} split", [r.clip for r in members], root)
        for split, members in by_split.items()
        if members
    }

    def describe_recording(split: str, index: int) -> str:
        recording = by_split[split][index]
        return f"{recording.audio}{format_fragment(*recording.bounds)} ({split})"

    caveats: dict[str, list[str]] = {split: [] for split in SPLITS[1:]}
    for seen, held_out in combinations(clip_lists, 2):
        leakage = find_leakage(clip_lists[seen], clip_lists[held_out])
        if pair := leakage.first_pair:
            raise DataError(
                f"Data leakage: {describe_recording(seen, pair[0])} and "
                f"{describe_recording(held_out, pair[1])} contain the same audio, or have the "
                "same source id. Remove one, or put both in one split."
            )
        caveats[held_out] += [text for text in leakage.caveats if text not in caveats[held_out]]
        speakers = [{r.speaker for r in by_split[split] if r.speaker} for split in (seen, held_out)]
        if shared := sorted(speakers[0] & speakers[1]):
            caveats[held_out].append(
                f"These speakers are in the {seen} split too: {format_names(shared)}."
            )
    return caveats


def _load_entry(entry: CorpusEntry, targets: Sequence[str], encoding: str | None) -> Recording:
    """Annotation files count time from the start of the audio file, and are cropped with it."""
    transcript_path = entry.transcript or entry.turns
    recording = load_recording(
        entry.audio, transcript_path and Table(transcript_path, encoding=encoding)
    )
    file_duration = _get_duration(entry.audio)
    start, end = entry.bounds[0] or 0.0, entry.bounds[1] or file_duration
    if start >= file_duration or end > file_duration + _TOLERANCE_SECONDS:
        raise DataError(
            f"The segment {entry.name} runs past the end of {entry.audio}, which lasts "
            f"{file_duration:.1f} s. Give `start` and `end` in seconds."
        )
    end = min(end, file_duration)
    if any(entry.bounds):
        transcript = recording.transcript and recording.transcript.crop(start, end)
        recording = replace(recording, step_count=count_steps(end - start), transcript=transcript)

    aligned_ratings = {}
    for target in targets:
        path = entry.ratings_by_target.get(target) or entry.ratings
        is_single_target = target in entry.ratings_by_target
        ratings = path and read_ratings(
            Table(path, encoding=encoding), target, is_single_target=is_single_target
        )
        if not (path and ratings):
            continue
        _validate_end_time(path, ratings.times[-1], entry.audio, file_duration)
        _validate_time_origin(path, ratings.times[-1], start, end)
        values = interpolate_ratings(ratings.times - start, ratings.values, recording.step_count)
        if np.isnan(values).all():
            raise DataError(
                f"{path} rates no step of {entry.name}. Check that its times are in seconds from "
                "the start of the audio file."
            )
        aligned_ratings[target] = values

    clip = Clip(
        f"{USER_CORPUS}/{entry.name}",
        str(entry.audio.resolve()),
        start,
        None if entry.bounds[1] is None else entry.bounds[1] - start,
        entry.source,
        entry.source_id,
        compute_content_hash(entry.audio),
    )
    return replace(
        recording,
        name=entry.name,
        split=entry.split,
        speaker=entry.speaker,
        ratings=aligned_ratings,
        bounds=entry.bounds,
        clip=clip,
    )


def _get_duration(audio: Path) -> float:
    duration = probe(audio).duration
    if duration > MAX_SECONDS:
        raise DataError(f"{audio} is longer than {MAX_SECONDS // 3600} hours. Split the file.")
    return duration


def _validate_end_time(path: Path, end_time: float, audio: Path, duration: float) -> None:
    if end_time > duration + _TOLERANCE_SECONDS:
        raise DataError(
            f"{path} runs to {end_time:g} s, but {audio} lasts {duration:.1f} s. "
            "Check that they belong together, and that the times are in seconds."
        )


def _validate_time_origin(path: Path, last_time: float, start: float, end: float) -> None:
    """Reject ratings whose `last_time` shows that they count from the segment's `start`."""
    offset = abs(last_time - (end - start))
    if offset <= _TOLERANCE_SECONDS and 2 * offset < start:
        raise DataError(
            f"{path} ends at {last_time:g} s, so its times seem to count from the start of the "
            f"segment at {start:g} s. Give times from the start of the audio file."
        )
