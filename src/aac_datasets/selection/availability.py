"""Find which clips of a selection are on disk, and apply the corpus's policy to the others."""

import logging
import os
import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from aac_datasets.audio import probe
from aac_datasets.audio.formats import AUDIO_FORMATS
from aac_datasets.base.errors import AudioError, MissingDataError, UsageError, format_names
from aac_datasets.corpora import CORPORA, AudioLayout, ClipTable, Corpus, Split
from aac_datasets.corpora.download_state import read_download_state
from aac_datasets.corpora.segments import compute_clip_durations
from aac_datasets.corpora.split import describe_misplaced_root, reject_misplaced_root
from aac_datasets.corpora.table import Mask
from aac_datasets.selection.filters import (
    Durations,
    Removal,
    apply_criteria,
    get_metadata_durations,
)
from aac_datasets.selection.spec import Criteria, Selection

log = logging.getLogger(__name__)

# Returns the durations that an embedding cache records. A clip that has one needs no audio.
CachedDurations = Callable[[ClipTable], Durations]


@dataclass(frozen=True)
class Coverage:
    """How many of the selected clips are present, as audio or in the embedding cache."""

    present: int
    expected: int

    def __str__(self) -> str:
        return f"{self.present:,} of {self.expected:,}"


@dataclass(frozen=True)
class Availability:
    """The filtered `table`, a mask of its clips that are `on_disk`, and the clips removed."""

    table: ClipTable
    on_disk: Mask
    coverage: Coverage
    removals: list[Removal]
    splits: tuple[Split, ...] = ()  # those of the selection


def check_availability(
    selection: Selection,
    table: ClipTable,
    *,
    keep_missing: bool = False,
    cached: CachedDurations | None = None,
    needs_durations: bool = True,
    keep_unknown_duration: bool = True,
) -> Availability:
    """Apply the criteria, then handle missing clips, with a warning.

    Missing clips are removed if the corpus allows them. Otherwise they stay in the table, and
    reading them raises.

    Args:
        selection: Provides the criteria and the corpus.
        table: The result of `read_selection`.
        keep_missing: Keep missing clips, whatever the corpus allows.
        cached: Clips for which it returns a duration count as present.
        needs_durations: Raise if duration limits apply to a missing clip of unknown duration.
        keep_unknown_duration: Passed to `apply_criteria`.
    """
    get_durations = partial(_measure_durations, selection, cached, needs_durations)
    table, removals = apply_criteria(
        selection, table, get_durations, keep_unknown_duration=keep_unknown_duration
    )
    is_on_disk = get_on_disk_mask(selection, table)
    is_present = is_on_disk | ~np.isnan(cached(table)) if cached else is_on_disk
    if not table.has_audio or is_present.all():
        return Availability(
            table, is_on_disk, Coverage(len(table), len(table)), removals, selection.splits
        )

    coverage, noun = Coverage(int(is_present.sum()), len(table)), table.noun
    content = "files" if table.has_images else "audio"
    advice = f" Neither their {content} nor their embeddings were found." if cached else ""
    if selection.splits:
        advice += f" Fetch them with: {selection.format_download_command()}"
    if root_advice := describe_misplaced_root(selection.splits, audio_only=True):
        advice = f" {root_advice}"
    outcome = "Reading the others is an error."
    if keep_missing:
        outcome = "The others stay, without audio."
    elif selection.allows_missing:
        split = selection.splits[0]
        if split.allows_only_unpublished_missing and _verify_unobtainable(
            selection, table, is_present
        ):
            advice = " The published archives lack them."
        if split.has_layout_options and not is_present.any():
            advice = _describe_other_layout(split) or advice
        removals.append(Removal("no audio", table.take(~is_present)))
        table, is_on_disk = table.take(is_present), is_on_disk[is_present]
        outcome = "The others are left out."
    log.warning(
        "%s: %s %ss are here (clip list %s). %s%s",
        *(table.name, coverage, noun, table.compute_clip_list_hash()[:12], outcome, advice),
    )
    return Availability(table, is_on_disk, coverage, removals, selection.splits)


def select_audio_clips(
    selection: Selection,
    table: ClipTable,
    *,
    cached: CachedDurations | None = None,
    keep_missing: bool = False,
) -> Availability:
    """Run `check_availability` for a job that reads every clip, and raise if none has audio.

    Missing clips that the corpus does not allow stay in the table, for the job to report.
    The parameters are those of `check_availability`.
    """
    if not table.has_audio:
        raise UsageError(f"{selection.name} lists no audio files. Name a set that has audio.")
    availability = check_availability(
        selection, table, cached=cached, keep_missing=keep_missing, needs_durations=False
    )
    if selection.splits and availability.coverage.expected and not availability.coverage.present:
        reject_misplaced_root(selection.splits, audio_only=True)
        media_name = selection.splits[0].manifest.get("media", "audio")
        raise MissingDataError(
            f"{selection.name} has no {media_name} under {selection.root}. "
            f"Fetch it with: {selection.format_download_command()}"
        )
    return availability


def get_on_disk_mask(selection: Selection, table: ClipTable) -> Mask:
    """Return a mask of the clips of `table`, a part of `selection`, whose audio file exists."""
    if not table.has_audio:
        return np.zeros(len(table), dtype=bool)
    if not selection.splits or selection.splits[0].archive_directory:  # names may be nested
        return np.array(list(map(os.path.isfile, table.get_audio_paths())), dtype=bool)
    mask = np.zeros(len(table), dtype=bool)
    for split in selection.splits:
        is_in_split = table.isin("subset", [split.subset])
        # As bytes: Arrow rejects the name of an unrelated file that is not UTF-8.
        names = list(map(os.fsencode, list_file_names(split.audio_path)))
        mask[is_in_split] = table.take(is_in_split).isin("fname", names)
    return mask


def list_file_names(directory: Path) -> list[str]:
    """Return the names in `directory`; [] if it does not exist."""
    try:
        return os.listdir(directory)  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError):
        return []


def find_layouts(root: Path, corpus: Corpus) -> list[AudioLayout]:
    """Return the sample rates and formats of `corpus` under `root`, by descending clip count."""
    clip_counts: Counter[AudioLayout] = Counter()
    for directory in root.glob(f"{corpus.directory}/audio_*Hz/*"):
        if match := re.fullmatch(r"audio_([1-9]\d{3,5})Hz", directory.parent.name):
            suffixes = Counter(name.rpartition(".")[2] for name in list_file_names(directory))
            for suffix in suffixes.keys() & AUDIO_FORMATS:
                clip_counts[AudioLayout(int(match[1]), suffix)] += suffixes[suffix]
    return [layout for layout, _ in clip_counts.most_common()]


def detect_layouts(root: Path) -> dict[str, AudioLayout]:
    """Return the layout that a SPEC implies, for each corpus that has layout options.

    It is the default layout, unless `root` has only other layouts of that corpus.
    """
    default = AudioLayout()
    found = {n: find_layouts(root, each) for n, each in CORPORA.items() if each.has_layout_options}
    return {
        name: layouts[0] if layouts and default not in layouts else default
        for name, layouts in found.items()
    }


def _describe_other_layout(split: Split) -> str:
    requested, detected = split.layout, detect_layouts(split.root).get(split.corpus, split.layout)
    if (detected.sr, detected.audio_format) == (requested.sr, requested.audio_format):
        return ""
    resampling = f", with target_sr={requested.sr} to resample them" * (detected.sr != requested.sr)
    return (
        f" The root holds clips for sr={detected.sr}, audio_format={detected.audio_format!r}. "
        f"Pass those values{resampling}: sr and audio_format only select the files on disk."
    )


def _verify_unobtainable(selection: Selection, table: ClipTable, is_present: Mask) -> bool:
    """Raise if a download would provide missing clips. Return False if that is unknown."""
    is_obtainable = np.zeros(len(table), dtype=bool)
    is_certain = True
    for split in selection.splits:
        is_in_split = table.isin("subset", [split.subset])
        is_missing = is_in_split & ~is_present
        if not is_missing.any():
            continue
        if state := read_download_state(split.audio_path):
            is_obtainable[is_missing] = ~table.take(is_missing).isin("fname", state.unobtainable)
        elif (is_in_split & is_present).any():  # another tool extracted the entire archive
            is_certain = False
        else:
            is_obtainable |= is_missing
    if is_obtainable.any():
        reject_misplaced_root(selection.splits, audio_only=True)
        names, command = (
            table.take(is_obtainable).values("fname"),
            selection.format_download_command(),
        )
        raise MissingDataError(
            f"{selection.name} is incomplete: {len(names):,} of its {len(table):,} clips are "
            f"missing under {selection.root} ({format_names(names)}). Open it with the options "
            f"that it was downloaded with, or fetch the difference with: {command}"
        )
    return is_certain


def _measure_durations(
    selection: Selection, cached: CachedDurations | None, needs_durations: bool, table: ClipTable
) -> Durations:
    """Return each clip's duration from its file header, else the cache, else the metadata."""
    durations = get_metadata_durations(table)
    split = selection.splits[0] if selection.splits else None
    if split and split.manifest.get("exact_durations"):
        return durations
    if cached:
        cached_durations = cached(table)
        durations = np.where(cached_durations > 0, cached_durations, durations)  # 0: not audio
    is_on_disk = get_on_disk_mask(selection, table)
    paths = table.take(is_on_disk).get_audio_paths()
    duration_by_path = {}
    for path in set(paths):
        with suppress(AudioError):  # the clip stays, so that reading it reports the error
            duration_by_path[path] = probe(path).duration
    file_durations = np.array([duration_by_path.get(path, np.nan) for path in paths])
    measured = compute_clip_durations(table.take(is_on_disk), file_durations)
    durations[is_on_disk] = np.where(np.isnan(file_durations), durations[is_on_disk], measured)
    is_unknown = np.isnan(durations) & ~is_on_disk
    if needs_durations and is_unknown.any() and not _can_skip_duration(split, selection.criteria):
        names = table.take(is_unknown).values("fname")
        raise MissingDataError(
            f"The duration limits cannot be applied to {selection.name}: {len(names):,} clips "
            f"have no audio on disk and no duration in the metadata ({format_names(names)}). "
            "Fetch the audio or drop the limits."
        )
    return durations


def _can_skip_duration(split: Split | None, criteria: Criteria) -> bool:
    """Return whether a missing clip is removed anyway, or is certain to be within the limits."""
    if split is None:
        return False
    min_duration, max_duration = split.manifest.get("duration_range", (0, np.inf))
    is_within = criteria.limits[0] <= min_duration and max_duration <= criteria.limits[1]
    return bool(is_within or split.allows_missing)
