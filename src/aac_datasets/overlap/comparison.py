"""Compare datasets with each other, by source id or by audio."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from aac_datasets.acquire.metadata import fetch_metadata
from aac_datasets.base.environment import PathLike, expand_path, get_cache_directory
from aac_datasets.base.errors import DataError, UsageError, validate_choice
from aac_datasets.base.tables import Table, write_csv
from aac_datasets.corpora import AudioLayout, ClipTable
from aac_datasets.selection import Selection, apply_criteria, parse_spec, read_selection
from aac_datasets.selection.availability import detect_layouts, select_audio_clips
from aac_datasets.selection.filters import iter_required_splits
from aac_datasets.selection.matching import (
    Overlap,
    count_without_id,
    find_overlap_by_id,
    match_same_clips,
)
from aac_datasets.selection.overlap_files import build_pairs_frame, write_kept_clips
from aac_datasets.selection.spec import Spec, format_spec, resolve_spec_root, separate_splits

SetPair = tuple[int, int]  # indices into `Comparison.sets`


@dataclass(frozen=True)
class ComparedSet:
    """One side of a comparison.

    Attributes:
        table: The clips that were compared.
        unchecked: Number of clips without a source id or, by audio, without a usable fingerprint.
        unreadable: The error message of each clip whose audio could not be read.
    """

    table: ClipTable
    unchecked: int
    unreadable: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.table.name


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`.

    Attributes:
        by: "id" or "audio".
        sets: The compared sets, in the order of their SPECs.
        overlaps: The matching clips of each pair of sets.
    """

    by: str
    sets: list[ComparedSet]
    overlaps: dict[SetPair, Overlap]

    @cached_property
    def pairs(self) -> pd.DataFrame:
        """A row per pair of matching clips, with the columns of a pairs file."""
        return build_pairs_frame(self.overlaps.values())

    @cached_property
    def shared(self) -> dict[SetPair, int]:
        """For the set indices (a, b), the number of clips of set a that are in set b."""
        counts = {}
        for (a, b), overlap in self.overlaps.items():
            counts[a, b], counts[b, a] = (
                int(overlap.get_matched_mask(side).sum()) for side in "ab"
            )
        return counts

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `overlap --json` prints."""
        sets = [
            {
                "name": item.name,
                "clips": len(item.table),
                "unchecked": item.unchecked,
                "unreadable": item.unreadable,
            }
            for item in self.sets
        ]
        shared = [
            {
                "of": self.sets[a].name,
                "in": self.sets[b].name,
                "clips": count,
                "share": count / max(len(self.sets[a].table), 1),
            }
            for (a, b), count in self.shared.items()
        ]
        pairs = self.pairs.to_dict("records")
        return {"by": self.by, "sets": sets, "shared": shared, "pairs": pairs}

    def write_pairs(self, path: PathLike) -> None:
        """Write `pairs` to the CSV file `path`, which `exclude=` accepts."""
        write_csv(expand_path(path), list(self.pairs.columns), self.pairs.itertuples(index=False))

    def write_kept(self, path: PathLike) -> int:
        """Write the first set's clips that are in no other set to `path`. Return their number."""
        if unreadable := [message for item in self.sets for message in item.unreadable]:
            raise DataError(
                f"{path} was not written, as {len(unreadable):,} clips could not be read and so "
                f"might overlap. The first: {unreadable[0]}"
            )
        first, *others = self.sets
        masks = [
            overlap.get_matched_mask("a") for (a, _), overlap in self.overlaps.items() if a == 0
        ]
        # A file that is in both sets is shared even without a source id or a fingerprint.
        masks += [match_same_clips(first.table, other.table) for other in others]
        kept = first.table.take(~np.any(masks, axis=0))
        description = f"{first.name} without {', '.join(other.name for other in others)}"
        write_kept_clips(expand_path(path), kept, description)
        return len(kept)


def compare(
    *specs: Spec, root: PathLike | None = None, by: str = "id", workers: int | None = None
) -> Comparison:
    """Find the clips that each pair of SPECs shares. Missing metadata is downloaded.

    Args:
        specs: The sets to compare. With a single SPEC, its splits are compared with each other or,
            if it is one split, its clips.
        root: The data root.
        by: "id" compares source ids and needs no audio. "audio" compares fingerprints.
        workers: Number of fingerprinting processes. The default is up to one per core.
    """
    validate_choice("way to compare", by, ("id", "audio"))
    if not specs:
        raise UsageError("Name at least one SPEC to compare.")
    texts = [format_spec(spec, "captions" if by == "id" else "audio") for spec in specs]
    root = resolve_spec_root(root, texts)
    layout = detect_layouts(root) if by == "audio" else AudioLayout()
    selections = [parse_spec(text, root, layout=layout) for text in texts]
    _validate_distinct(selections)
    if len(specs) == 1:
        selections = separate_splits(selections[0])
    fetch_metadata([split for selection in selections for split in iter_required_splits(selection)])
    set_pairs = list(combinations(range(len(selections)), 2)) or [(0, 0)]
    if by == "id":
        return _compare_by_id(selections, set_pairs)
    store = root / "fingerprints"
    if root.exists() and not store.exists() and not os.access(root, os.W_OK):
        store = get_cache_directory() / "fingerprints"
    return _compare_by_audio(selections, set_pairs, store, workers)


def _validate_distinct(selections: Sequence[Selection]) -> None:
    for first, second in combinations(selections, 2):
        if first.clips is not None or second.clips is not None:
            roots = {each.clips.root for each in (first, second) if each.clips is not None}
            is_repeated = first.name == second.name and len(roots) == 1
        elif first.table and second.table:
            is_repeated = first.table.path.samefile(second.table.path) and (
                _get_reading_options(first.table) == _get_reading_options(second.table)
            )
        else:
            is_repeated = (set(first.splits), first.criteria) == (
                set(second.splits),
                second.criteria,
            )
        if is_repeated:
            raise UsageError(
                f"{first.name} and {second.name} are the same SPEC. Give it once to compare its "
                "clips with each other, or give two different SPECs."
            )


def _get_reading_options(table: Table) -> tuple[object, ...]:
    """Return the options that determine which clips `table` lists."""
    columns = {(role, name) for role, name in table.columns if role not in ("caption", name)}
    directory = table.path if table.path.is_dir() else table.path.resolve().parent
    return columns, table.find_audio_directory() or directory.resolve()


def _compare_by_id(selections: Sequence[Selection], set_pairs: list[SetPair]) -> Comparison:
    tables = [
        apply_criteria(selection, read_selection(selection, exact=True))[0]
        for selection in selections
    ]
    sets = [ComparedSet(table, count_without_id(table)) for table in tables]
    return Comparison(
        "id", sets, {(a, b): find_overlap_by_id(tables[a], tables[b]) for a, b in set_pairs}
    )


def _compare_by_audio(
    selections: Sequence[Selection], set_pairs: list[SetPair], store: Path, workers: int | None
) -> Comparison:
    from aac_datasets.overlap.matching import find_matches
    from aac_datasets.overlap.pipeline import fingerprint_clips

    inventories = [
        select_audio_clips(selection, read_selection(selection), keep_missing=True)
        for selection in selections
    ]
    # If a corpus allows missing audio, those clips count as unchecked but not as unreadable.
    tables = [
        inventory.table.take(inventory.on_disk) if selection.allows_missing else inventory.table
        for selection, inventory in zip(selections, inventories, strict=True)
    ]
    fingerprints = [fingerprint_clips(table, store, workers) for table in tables]
    sets = []
    for inventory, table, result in zip(inventories, tables, fingerprints, strict=True):
        absent_count = inventory.coverage.expected - len(table)
        unchecked = absent_count + len(result.featureless) + len(result.unreadable)
        sets.append(ComparedSet(table, unchecked, list(result.unreadable.values())))
    overlaps = {
        (a, b): Overlap(
            tables[a], tables[b], find_matches(fingerprints[a], fingerprints[b]).round(3)
        )
        for a, b in set_pairs
    }
    return Comparison("audio", sets, overlaps)
