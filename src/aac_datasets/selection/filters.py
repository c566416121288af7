"""Read a selection, apply its exclusions and duration limits, and record the removed clips."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from shlex import join

import numpy as np
from numpy.typing import NDArray

from aac_datasets.base.errors import MissingDataError, UsageError, format_names
from aac_datasets.base.tables import Table
from aac_datasets.corpora import ClipTable, Split, read_splits
from aac_datasets.corpora.media import AUDIO, Media
from aac_datasets.corpora.segments import compute_clip_durations
from aac_datasets.corpora.source_ids import is_known_source
from aac_datasets.corpora.split import METADATA_ONLY_FLAG
from aac_datasets.corpora.table import Mask
from aac_datasets.corpora.user_data import read_path
from aac_datasets.selection.matching import (
    count_without_id,
    get_sources,
    match_same_clips,
    match_source_ids,
)
from aac_datasets.selection.overlap_files import is_pairs_file, match_pairs_file
from aac_datasets.selection.spec import Selection, parse_spec

log = logging.getLogger(__name__)

Durations = NDArray[np.float64]  # seconds; NaN if unknown


@dataclass(frozen=True)
class Removal:
    """The clips that one filter removed."""

    reason: str
    clips: ClipTable


def read_selection(
    selection: Selection, exact: bool = False, *, needs_audio: bool = False, media: Media = AUDIO
) -> ClipTable:
    """Read every clip of `selection`, without applying its criteria.

    Args:
        selection: Splits of a corpus, or a path.
        exact: Raise for an edited metadata file of a corpus, instead of warning.
        needs_audio: In errors, suggest the command that downloads the audio with the metadata.
        media: The kind of file to list, if `selection` is a path.
    """
    if selection.clips is not None:
        return selection.clips
    if selection.path is not None:
        return read_path(selection.table or Table(selection.path), media=media)
    splits = [replace(split, needs_audio=needs_audio) for split in selection.splits]
    return read_splits(splits, selection.name, exact)


def get_metadata_durations(table: ClipTable) -> Durations:
    """Return each clip's duration according to the `duration` column and its segment bounds."""
    file_durations = np.array(table.column("duration").to_numpy(), dtype=np.float64)
    return compute_clip_durations(table, file_durations)


def iter_required_splits(selection: Selection) -> Iterator[Split]:
    """Yield the splits of `selection`, then those whose metadata its exclusions need."""
    yield from selection.splits
    for spec in selection.criteria.exclude:
        yield from iter_required_splits(parse_spec(spec, selection.root))


def apply_criteria(
    selection: Selection,
    table: ClipTable,
    get_durations: Callable[[ClipTable], Durations] = get_metadata_durations,
    *,
    keep_unknown_duration: bool = True,
) -> tuple[ClipTable, list[Removal]]:
    """Apply the exclusions of `selection`, then its duration limits.

    Args:
        selection: Provides the criteria and the root.
        table: The clips to filter.
        get_durations: Called only if there are duration limits.
        keep_unknown_duration: If False, duration limits also remove the clips of unknown
            duration, as a separate `Removal`.

    Returns:
        The remaining clips, and one `Removal` per filter.
    """
    removals: list[Removal] = []

    def remove(mask: Mask, reason: str) -> ClipTable:
        removals.append(Removal(reason, table.take(mask)))
        counts = f"{mask.sum():,} of {len(mask):,}"
        log.info("%s: removed %s clips: %s", table.name, counts, reason)
        return table.take(~mask)

    excludes_by_id = False
    for spec in selection.criteria.exclude:
        excluded = parse_spec(spec, selection.root)
        if excluded.path and is_pairs_file(source := excluded.table or Table(excluded.path)):
            table = remove(match_pairs_file(table, source, selection.root), f"listed in {spec}")
        else:
            excludes_by_id = True
            mask = _match_excluded(table, selection, excluded)
            table = remove(mask, f"shares a source with {spec}")
    if excludes_by_id and (unchecked_count := count_without_id(table)):
        log.warning(
            "%s: %s clips have no source id and were not checked against the exclusions. "
            "`aac-datasets overlap --by audio` can check them.",
            *(table.name, f"{unchecked_count:,}"),
        )
    if selection.criteria.has_duration_limits:
        (min_duration, max_duration), durations = selection.criteria.limits, get_durations(table)
        is_outside = (durations < min_duration) | (durations > max_duration)
        table = remove(is_outside, f"duration outside {min_duration:g} to {max_duration:g} s")
        if not keep_unknown_duration and (is_unknown := np.isnan(durations[~is_outside])).any():
            table = remove(is_unknown, "duration unknown, so the limits cannot be checked")
    if removals and not len(table):
        log.warning("%s: the exclusions and duration limits leave no clip.", table.name)
    return table, removals


def _match_excluded(table: ClipTable, selection: Selection, excluded: Selection) -> Mask:
    """Mask the clips of `table` that share a file or a source id with `excluded`.

    An exclusion that could never match raises, because it would hide data leakage.
    """
    try:
        other, _ = apply_criteria(excluded, read_selection(excluded, exact=True))
    except MissingDataError as error:
        if not (excluded.splits and error.path):
            raise
        # `error` names only the first missing file; this command fetches all of them.
        command = (selection if selection.splits else excluded).format_download_command()
        raise MissingDataError(
            f"Cannot exclude {excluded.name}: {error.path} is missing. "
            f"Fetch the lists with: {command}{METADATA_ONLY_FLAG}",
            path=error.path,
        ) from None
    is_same_clip = match_same_clips(table, other)
    no_id_count = count_without_id(other)
    if no_id_count == len(other) and not match_same_clips(table, other, by_segment=False).any():
        arguments = join(
            ["--root", str(selection.root), table.name, excluded.name, "--by", "audio"]
        )
        raise UsageError(
            f"{excluded.name} gives no source ids, so excluding it would remove nothing. Compare "
            f"by sound, and exclude the result: aac-datasets overlap {arguments} --out pairs.csv"
        )
    sources = get_sources(other)
    if sources and not (any(map(is_known_source, sources)) or sources & get_sources(table)):
        raise UsageError(
            f"{excluded.name} has ids of {format_names(sorted(sources))} only, so excluding it "
            "would "
            "remove nothing. Name the site that the ids are from, such as freesound or youtube."
        )
    if no_id_count:
        log.info("%s: %s clips have no source id to exclude by.", excluded.name, f"{no_id_count:,}")
    return is_same_clip | match_source_ids(table, other)
