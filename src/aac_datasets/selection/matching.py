"""Match clips across tables without comparing audio: by source id, by path or by file content."""

import logging
import zlib
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from aac_datasets.audio import probe
from aac_datasets.base.errors import AudioError, DataError
from aac_datasets.base.files import compute_content_hash, resolve_real_paths
from aac_datasets.corpora.segments import (
    Intervals,
    get_bounds,
    has_segments,
    index_intervals,
    split_fragment,
)
from aac_datasets.corpora.table import ClipTable, Mask

log = logging.getLogger(__name__)

_ID_COLUMNS = ["source", "source_id"]
_MAX_PAIRS = 20_000_000
_MAX_CODEC_PADDING = 0.25  # seconds by which a format conversion may change the duration
_PARTIAL_HASH_BYTES = 4096
_RowIndex = dict[Hashable, list[int]]  # row indices by (stem, secondary key)


@dataclass(frozen=True)
class Overlap:
    """Matching pairs of clips of `a` and `b`. `a is b` for overlap within one table."""

    a: ClipTable
    b: ClipTable
    pairs: pd.DataFrame  # the columns row_a and row_b, then those of the matching method

    def get_matched_mask(self, side: str) -> Mask:
        """Return a mask of the clips of `side`, "a" or "b", that are in a pair."""
        mask = np.zeros(len(self.a if side == "a" else self.b), dtype=bool)
        for each in "ab" if self.a is self.b else side:
            mask[self.pairs[f"row_{each}"].to_numpy(dtype=np.intp)] = True
        return mask


def count_without_id(table: ClipTable) -> int:
    """Return the number of clips of `table` that have no source id."""
    return int(table.column("source_id").null_count)


def get_sources(table: ClipTable) -> set[str]:
    """Return the distinct sources of `table`."""
    return set(table.column("source").unique().drop_null().to_pylist())


def match_source_ids(table: ClipTable, other: ClipTable) -> Mask:
    """Return a mask of the clips of `table` whose (source, source id) is in `other`."""
    mask = np.zeros(len(table), dtype=bool)
    for source in get_sources(other):
        has_source = table.isin("source", [source])
        if has_source.any():
            other_ids = other.take(other.isin("source", [source])).column("source_id")
            mask |= has_source & table.isin("source_id", other_ids)
    return mask


def match_same_clips(table: ClipTable, other: ClipTable, *, by_segment: bool = True) -> Mask:
    """Return a mask of the clips of `table` whose file is also in `other`.

    With `by_segment`, two segments of a file match only if they overlap in time.
    """
    if table.corpus != other.corpus or not (table.has_audio and other.has_audio):
        return np.zeros(len(table), dtype=bool)
    if not table.is_user_data:
        return table.isin("key", other.column("key"))
    paths, other_paths = (
        resolve_real_paths(table.get_audio_paths()),
        resolve_real_paths(other.get_audio_paths()),
    )
    if not (by_segment and has_segments(other)):
        files = set(other_paths)
        return np.array([path in files for path in paths], dtype=bool)
    listed = index_intervals(other_paths, get_bounds(other))
    clips = zip(paths, get_bounds(table), strict=True)
    return np.array([path in listed and listed[path].overlaps(*b) for path, b in clips], dtype=bool)


def find_overlap_by_id(a: ClipTable, b: ClipTable) -> Overlap:
    """Return the pairs of clips of `a` and `b` that have the same source and source id."""
    # Filter the larger table first, so that only the ids of the smaller one are hashed.
    small, large = (a, b) if len(a) <= len(b) else (b, a)
    in_large = match_source_ids(large, small)
    in_small = match_source_ids(small, large.take(in_large))
    masks = (in_small, in_large) if small is a else (in_large, in_small)
    left, right = (
        table.take(mask).to_frame(*_ID_COLUMNS).assign(**{f"row_{side}": np.flatnonzero(mask)})
        for table, mask, side in zip((a, b), masks, "ab", strict=True)
    )
    if len(left) * len(right) > _MAX_PAIRS:
        _validate_pair_count(left, right)
    pairs = left.merge(right, on=_ID_COLUMNS)[["row_a", "row_b", *_ID_COLUMNS]]
    if a is b:
        pairs = pairs[pairs["row_a"] < pairs["row_b"]]
    return Overlap(a, b, pairs.reset_index(drop=True))


def _validate_pair_count(left: pd.DataFrame, right: pd.DataFrame) -> None:
    if left["source_id"].is_unique or right["source_id"].is_unique:
        return
    counts = left.value_counts(_ID_COLUMNS).mul(right.value_counts(_ID_COLUMNS))
    if counts.sum() > _MAX_PAIRS:
        raise DataError(
            f"The overlap would have over {_MAX_PAIRS:,} pairs, most of them for the id "
            f"{counts.idxmax()}. If that is a placeholder, leave those cells empty."
        )


def match_listed_files(
    table: ClipTable, listed: Mapping[Path, set[str]], match_converted: bool
) -> Mask:
    """Return a mask of the clips of `table` that are listed files, even if moved or copied.

    Args:
        table: The clips to test.
        listed: Relative file names by directory. A name with `#t=` matches overlapping segments.
        match_converted: Also match a clip with the same stem, subdirectories and duration, which
            is probably a conversion to another format.
    """
    is_same, is_converted = np.zeros((2, len(table)), dtype=bool)
    files = {directory: _index_names(names) for directory, names in listed.items()}
    file_index = _FileNameIndex(
        table, {_get_stem(name) for names in files.values() for name in names}
    )
    bounds = get_bounds(table)
    matched_directories = {table.root} & listed.keys()
    candidates: list[tuple[Path, Path, int]] = []
    for directory, names in files.items():
        for name, original in zip(
            names, resolve_real_paths(directory / name for name in names), strict=True
        ):
            overlaps = names[name].overlaps
            if copy_rows := file_index.find_copies(_get_stem(name), original):
                is_same[[row for row in copy_rows if overlaps(*bounds[row])]] = True
                matched_directories.add(directory)
            elif match_converted:
                rows = file_index.find_by_relative_path(name)
                candidates += [
                    (directory, directory / name, row) for row in rows if overlaps(*bounds[row])
                ]
    # A table that matches one listed directory is not a converted copy of the others.
    for directory, path, row in candidates:
        if (directory in matched_directories or not matched_directories) and not is_converted[row]:
            is_converted[row] = _may_be_converted(file_index.paths[row], path)
    if count := int((is_converted & ~is_same).sum()):
        log.warning("%s: %d clips were matched to listed files by their names.", table.name, count)
    mask: Mask = is_same | is_converted
    return mask


def _index_names(names: set[str]) -> dict[str, Intervals]:
    clips = list(map(split_fragment, names))
    return index_intervals((clip[0] for clip in clips), (clip[1:] for clip in clips))


class _FileNameIndex:
    """An index of the clips that have one of `stems`. Thousands may be named `audio.wav`."""

    def __init__(self, table: ClipTable, stems: set[str]) -> None:
        self.paths: dict[int, Path] = {}
        if stems:
            clip_stems = pc.replace_substring_regex(table.column("fname"), r"^.*/|\.[^./]*$", "")
            has_stem = pc.is_in(pc.utf8_trim_whitespace(clip_stems), pa.array(stems))
            rows = np.flatnonzero(has_stem.to_numpy())
            clips = table.take(rows)
            if table.has_audio:
                paths = list(map(Path, clips.get_audio_paths()))
            else:
                paths = [table.root / name for name in clips.values("fname")]
            self.paths = dict(zip(rows.tolist(), paths, strict=True))
        self._real_paths = dict(
            zip(self.paths, resolve_real_paths(self.paths.values()), strict=True)
        )
        self._by_real_path = self._build_index(self._real_paths.__getitem__)
        self._by_partial_hash = self._build_index(
            lambda row: _compute_partial_hash(self._real_paths[row])
        )
        self._by_depth: dict[int, _RowIndex] = {}
        self._by_hash: dict[Hashable, _RowIndex] = {}

    def _build_index(
        self, key: Callable[[int], Hashable], rows: list[int] | None = None
    ) -> _RowIndex:
        index: _RowIndex = {}
        for row in rows or self.paths:
            index.setdefault((self.paths[row].stem.strip(), key(row)), []).append(row)
        return index

    def find_copies(self, stem: str, real_path: str) -> list[int]:
        """Return the rows with this `stem` whose file is `real_path` or a byte copy of it."""
        rows, partial_hash = (
            self._by_real_path.get((stem, real_path), []),
            _compute_partial_hash(real_path),
        )
        candidate_rows = self._by_partial_hash.get((stem, partial_hash), []) if partial_hash else []
        if not candidate_rows or candidate_rows == rows:
            return rows
        if (stem, partial_hash) not in self._by_hash:
            rows_by_hash = self._build_index(
                lambda row: compute_content_hash(self._real_paths[row]), candidate_rows
            )
            self._by_hash[stem, partial_hash] = rows_by_hash
        return rows + self._by_hash[stem, partial_hash].get(
            (stem, compute_content_hash(real_path)), []
        )

    def find_by_relative_path(self, name: str) -> list[int]:
        """Return the rows whose stem and trailing directories are those of `name`."""
        directories = tuple(part for part in Path(name).parent.parts if part not in ("..", "/"))
        if (depth := len(directories)) not in self._by_depth:
            self._by_depth[depth] = self._build_index(
                lambda row: self.paths[row].parts[-depth - 1 : -1]
            )
        return self._by_depth[depth].get((_get_stem(name), directories), [])


def _get_stem(name: str) -> str:
    return Path(name).stem.strip()


def _compute_partial_hash(path: str) -> tuple[int, int] | None:
    """Return the size and a CRC of the middle of `path`, or None if it is not a file."""
    if not Path(path).is_file():
        return None
    with Path(path).open("rb") as file:
        size = file.seek(0, 2)
        file.seek(size // 2)
        return size, zlib.crc32(file.read(_PARTIAL_HASH_BYTES))


def _may_be_converted(path: Path, original: Path) -> bool:
    try:
        return abs(probe(path).duration - probe(original).duration) <= _MAX_CODEC_PADDING
    except AudioError:  # a file is missing or unreadable, so the names decide
        return True
