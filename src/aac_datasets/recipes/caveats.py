"""The caveats on a held-out set's scores: how it has, or may have, influenced the model."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from aac_datasets.corpora.table import Mask
from aac_datasets.overlap.leakage import Clip, ClipList, find_seen_clips
from aac_datasets.recipes.data import ClipSet, RunData
from aac_datasets.training import RunFolder
from aac_datasets.training.results import read_clip_lists, read_training_clips

log = logging.getLogger(__name__)

UNLISTED_SUFFIX = " (clips not listed)"  # marks the training data of an export


class RunOverlap(NamedTuple):
    """The result of comparing a set with the clips that a finished run has used."""

    is_trained_on: Mask
    is_validated_on: Mask
    comparison_caveats: list[str]  # what could not be compared

    def list_caveats(self, noun: str = "clip", mask: Mask | bool = True) -> list[str]:
        """Return the caveats on scores of the clips in `mask`. `noun` is the word for one clip."""
        counts = {
            "were trained on": (self.is_trained_on & mask).sum(),
            "chose the checkpoint": (self.is_validated_on & mask).sum(),
        }
        return [
            f"{count:,} of these {noun}s, or their sources, {effect}."
            for effect, count in counts.items()
            if count
        ] + self.comparison_caveats


def find_run_overlap(run: RunFolder, clip_list: ClipList) -> RunOverlap:
    """Compare `clip_list`, with file hashes, with the training and validation clips of `run`."""
    (is_trained_on, training_caveats), (is_validated_on, validation_caveats) = (
        find_seen_clips(clip_list, read_training_clips(run.path, clip_list.root)),
        find_seen_clips(clip_list, read_clip_lists(run.path, ["val"], clip_list.root)),
    )
    caveats = list(dict.fromkeys(training_caveats + validation_caveats))
    return RunOverlap(is_trained_on, is_validated_on, caveats)


def read_inherited_clips(
    run: RunFolder | None, trained_on: Sequence[str], root: Path
) -> list[ClipList]:
    """Return the training clips of the `init` model's `run`, and of that run's ancestors.

    Each of `trained_on`, a published model's training subsets, is a placeholder: a list of one
    clip with an empty key.
    """
    subsets = [ClipList(spec, [Clip("")], root) for spec in trained_on]
    return subsets + (read_training_clips(run.path, root) if run else [])


def _is_subset_placeholder(clip_list: ClipList) -> bool:
    return not clip_list.clips[0].key


def collect_leakage_caveats(
    data: RunData, inherited_clips: Sequence[ClipList]
) -> dict[str, list[str]]:
    """Return the leakage caveats of each validation and test set, by name."""
    return {
        clip_set.name: _collect_set_caveats(clip_set, data, inherited_clips)
        for clip_set in (*data.val, *data.test)
    }


def _collect_set_caveats(
    clip_set: ClipSet, data: RunData, inherited_clips: Sequence[ClipList]
) -> list[str]:
    """Return a caveat for each way in which `clip_set` has, or may have, influenced the model."""
    # The suffix distinguishes an ancestor's set from this run's set of the same name.
    inherited = [
        clips if _is_subset_placeholder(clips) else replace(clips, name=f"{clips.name} (--init)")
        for clips in inherited_clips
    ]
    init_count, init_caveats = _count_seen_clips(clip_set, inherited)
    validation_lists = [validation_set.clip_list for validation_set in data.val]
    validation_ids = {clip.content_id for clips in validation_lists for clip in clips.clips}
    caveats: list[str] = []
    validation_caveats: list[str] = []
    if all(clip.content_id in validation_ids for clip in clip_set.clip_list.clips):
        caveats.append("These are the validation clips, which chose the checkpoint.")
    else:
        count, validation_caveats = _count_seen_clips(clip_set, validation_lists)
        if count:
            caveats.append(f"{count} of these clips, or their sources, chose the checkpoint.")
    if init_count:
        log.warning(
            "--init was trained on %d clips of %s, or their sources.", init_count, clip_set.name
        )
        caveats.append(
            f"The --init model was trained on {init_count} of these clips, or their sources."
        )
    if data.has_kept_overlap:
        caveats.append("Some training clips share a source with held-out ones.")
    return list(dict.fromkeys([*caveats, *clip_set.caveats, *validation_caveats, *init_caveats]))


def _count_seen_clips(clip_set: ClipSet, seen: Sequence[ClipList]) -> tuple[int, list[str]]:
    """Return how many clips of `clip_set` match one in `seen`, and the comparison's caveats."""
    subsets = [clips.name for clips in seen if _is_subset_placeholder(clips)]
    listed = (clips for clips in seen if not _is_subset_placeholder(clips))
    is_seen, caveats = find_seen_clips(clip_set.clip_list, listed)
    table = clip_set.table
    clip_subsets = [f"{table.corpus}:{subset}" for subset in table.values("subset")]
    is_seen |= np.isin(clip_subsets, subsets)
    # An export names its subsets, but not which of their clips or sources it was trained on.
    unlisted = [s.removesuffix(UNLISTED_SUFFIX) for s in subsets if s.endswith(UNLISTED_SUFFIX)]
    if unlisted_count := int(np.isin(clip_subsets, unlisted).sum()):
        caveats.append(
            f"The --init model was trained on all or part of a subset that has {unlisted_count} "
            "of these clips."
        )
    if unlisted or (subsets and not clip_set.clip_list.is_published):
        caveats.append(
            "These clips were not compared with the training data of the --init model "
            f"({', '.join(subsets)})."
        )
    return int(is_seen.sum()), caveats
