"""Segments: clips that are a time range of a longer file."""

import math
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from aac_datasets.corpora.table import STRING_LIST, ClipTable, set_column

SEGMENT_COLUMNS = _START, _END = "segment_start", "segment_end"
SEGMENT_KEY = re.compile(r"#t=[\d.e+-]+,[\d.e+-]*$")
_SECONDS = r"[0-9]{1,20}(?:\.[0-9]{0,30})?(?:e[+-]?[0-9]{1,2})?"
_FRAGMENT = re.compile(rf"#t=({_SECONDS})(?:,({_SECONDS})?)?\s*\Z")

Bounds = tuple[float | None, float | None]  # seconds; None is the start or end of the file


class Segment(NamedTuple):
    """A time range in seconds, as the arguments of `read_audio`."""

    start: float
    duration: float | None  # None reads to the end of the file


class Intervals:
    """Segments of one file, for overlap queries in logarithmic time."""

    def __init__(self, bounds: Iterable[Bounds]) -> None:
        spans = sorted((start or 0.0, end or math.inf) for start, end in bounds)
        self._starts = [start for start, _ in spans]
        self._latest_ends = list(accumulate((end for _, end in spans), max))

    def overlaps(self, start: float | None, end: float | None) -> bool:
        """Return whether `start` to `end` overlaps a segment. Adjacent ranges do not overlap."""
        count = bisect_left(self._starts, end or math.inf)
        return count > 0 and self._latest_ends[count - 1] > (start or 0.0)


def index_intervals(files: Iterable[str], bounds: Iterable[Bounds]) -> dict[str, Intervals]:
    """Group `bounds` by file. Both arguments have one element per clip."""
    bounds_by_file: dict[str, list[Bounds]] = {}
    for file, clip_bounds in zip(files, bounds, strict=True):
        bounds_by_file.setdefault(file, []).append(clip_bounds)
    return {file: Intervals(file_bounds) for file, file_bounds in bounds_by_file.items()}


def compute_clip_durations(
    table: ClipTable, file_durations: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Return each clip's duration in seconds, given that of its file. NaN means unknown."""
    if not has_segments(table):
        return file_durations
    starts, ends = (table.column(name).to_numpy() for name in SEGMENT_COLUMNS)
    durations = np.fmin(ends, file_durations) - np.nan_to_num(starts)
    # Rounded, so that the segment from 0.1 to 0.3 meets a limit of 0.2.
    return np.asarray(np.maximum(durations, 0).round(9), dtype=np.float64)


def with_segments(
    columns: pa.Table, starts: Sequence[float | None], ends: Sequence[float | None]
) -> pa.Table:
    """Restrict each clip to a segment of its file.

    The times become part of the key, so each segment has a separate embedding.

    Args:
        columns: Clip columns, as from `build_clip_columns`.
        starts: Each clip's start in seconds. None is the start of the file.
        ends: Each clip's end in seconds. None is the end of the file.
    """
    keys = [
        key + format_fragment(start, end)
        for key, start, end in zip(columns["key"].to_pylist(), starts, ends, strict=True)
    ]
    columns = set_column(columns, "key", pa.array(keys))
    columns = columns.append_column(_START, pa.array(starts, pa.float64()))
    return columns.append_column(_END, pa.array(ends, pa.float64()))


def split_clips(table: ClipTable, bounds: Sequence[Sequence[Bounds]]) -> ClipTable:
    """Replace clips by segments of their files, which have no captions.

    Args:
        table: The clips, which may be segments themselves.
        bounds: For each clip, its new segments in seconds from the start of the file. A clip
            without any is kept as it is.
    """
    if not any(bounds):
        return table
    row_bounds = [new or [old] for new, old in zip(bounds, get_bounds(table), strict=True)]
    rows = np.repeat(np.arange(len(table)), list(map(len, row_bounds)))
    columns = table.base_table.take(table.row_indices[rows])
    if has_segments(table):
        keys = [SEGMENT_KEY.sub("", key) for key in columns["key"].to_pylist()]
        columns = set_column(columns.drop_columns(list(SEGMENT_COLUMNS)), "key", pa.array(keys))
    captions = table.values("captions")
    captions = [[] if bounds[row] else captions[row] for row in rows.tolist()]
    columns = set_column(columns, "captions", pa.array(captions, STRING_LIST))
    starts, ends = zip(*chain.from_iterable(row_bounds), strict=True)
    return replace(table, parts=(with_segments(columns, starts, ends),), rows=None)


def format_fragment(start: float | None, end: float | None) -> str:
    """Return the media fragment `#t=START,END`, in seconds; "" for an entire file."""
    if not start and end is None:
        return ""
    return f"#t={float(start or 0)},{'' if end is None else float(end)}"


def split_fragment(name: str) -> tuple[str, float | None, float | None]:
    """Split the clip `name` into file name, start and end. The inverse of `format_fragment`."""
    if "#t=" not in name or not (match := _FRAGMENT.search(name)):
        return name, None, None
    return name[: match.start()], float(match[1]), float(match[2]) if match[2] else None


def get_bounds(table: ClipTable) -> list[Bounds]:
    """Return each clip's start and end in seconds; (None, None) for an entire file."""
    if not has_segments(table):
        return [(None, None)] * len(table)
    return list(zip(table.values(_START), table.values(_END), strict=True))


def get_clip_names(table: ClipTable) -> list[str]:
    """Return a unique name for each row of `table`, the join key of output files.

    It is the file name, plus `#t=START,END` for a segment. If several splits have the same
    file name, it is the path.
    """
    names = table.values("fname")
    if has_segments(table):
        bounds = get_bounds(table)
        return [name + format_fragment(*each) for name, each in zip(names, bounds, strict=True)]
    counts = Counter(names)
    if len(counts) == len(names) or not table.has_audio:
        return names
    paths = table.values("path")
    return [name if counts[name] == 1 else path for name, path in zip(names, paths, strict=True)]


def has_segments(table: ClipTable) -> bool:
    """Return whether `table` has segment bounds. Text columns of the same names do not count."""
    columns = table.base_table
    return _START in columns.column_names and bool(columns[_START].type == pa.float64())


def get_segment(table: ClipTable, row: int) -> Segment | None:
    """Return the segment of the clip at index `row`; None for an entire file."""
    if not has_segments(table):
        return None
    return make_segment(table.value(_START, row), table.value(_END, row))


def get_segments(table: ClipTable) -> list[Segment | None]:
    """Return the segment of each clip; None for an entire file."""
    if not has_segments(table):
        return [None] * len(table)
    return list(map(make_segment, table.values(_START), table.values(_END)))


def make_segment(start: float | None, end: float | None) -> Segment | None:
    """Convert bounds in seconds to a Segment; None for an entire file."""
    if end is None:
        return Segment(start, None) if start else None
    return Segment(start or 0.0, end - (start or 0.0))
