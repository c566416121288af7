"""Convert the rows of a user's table to clips: file names, segments, captions and source ids."""

import logging
import math
import os
import posixpath
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from aac_datasets.base.errors import DataError
from aac_datasets.base.tables import CAPTION_COLUMN, Sheet, Table
from aac_datasets.corpora.id_lists import parse_source_id
from aac_datasets.corpora.segments import (
    SEGMENT_COLUMNS,
    Bounds,
    format_fragment,
    split_fragment,
    with_segments,
)
from aac_datasets.corpora.source_ids import is_known_source, normalize_source, parse_youtube_id
from aac_datasets.corpora.table import STRING_LIST, USER_CORPUS, build_clip_columns

log = logging.getLogger(__name__)

# Each tuple lists the accepted names of one column, in order of preference.
NAME_COLUMNS = ("file_name", "filename")
_OTHER_NAME_COLUMNS = ("fname", "fpath", "audio_filepath", "audio_path", "file_path", "filepath")
# These words also occur in titles and data rows, so they alone do not identify a header.
_GENERIC_NAME_COLUMNS = ("path", "audio", "file", "image_id", "audio_id", "image")
VIDEO_COLUMNS = ("youtube_id", "ytid")
_TEXT_COLUMNS = ("text", "transcript", "transcription", "sentence")
_START_COLUMNS = ("start", "segment_start", "start_time")
END_COLUMNS = ("end", "segment_end", "end_time", "stop")
_KNOWN_COLUMNS = {*_TEXT_COLUMNS, "caption_predicted", "start", "end", "duration"}
_KNOWN_COLUMNS |= {"speaker", "split"}
# In a NeMo manifest, a segment starts at `offset` and lasts `duration` seconds.
_NEMO_COLUMNS = {"audio_filepath", "offset", "duration"}
# Names that suggest times in an unknown unit, such as `start_ms` or `clip_end`.
_TIME_PREFIX = r"((t|time|seg|clip|audio|event|utt|utterance)_)?"
# Clotho's `start_end_samples` is a range of the recording that the file was cut from.
_START_PATTERN = re.compile(
    rf"(?!start_end_samples){_TIME_PREFIX}(start|starttime|begin|onset|offset)([\W_].*)?"
)
_END_PATTERN = re.compile(rf"{_TIME_PREFIX}(end|endtime|stop)([\W_].*)?")
# A user's column with one of these names gets the prefix "csv_".
_RESERVED_COLUMNS = {
    *("key", "path", "fname", "subset", "duration", "audio", "sr", "index", "dataset"),
    *("caption_tasks", *SEGMENT_COLUMNS, "source", "source_id", "is_on_disk", "fpath"),
    *("embedding", "embedding_length", "log_mel", "audio_metadata", "num_frames", "num_channels"),
}


@dataclass(frozen=True)
class ClipRows:
    """The rows of a user's table, grouped by clip: one segment of one file.

    Attributes:
        csv_table: The parsed file.
        options: The user's options for reading it.
        name_column: The column of file names, if there is one.
        names: The clip name of each row. `bounds`, `sources` and `source_ids` are per row too.
        groups: The row indices of each clip.
    """

    csv_table: Sheet
    options: Table
    name_column: str | None
    names: list[str]
    bounds: list[Bounds]
    sources: list[str | None]
    source_ids: list[str | None]
    groups: list[list[int]]

    @classmethod
    def group(cls, csv_table: Sheet, options: Table, audio_directory: Path) -> "ClipRows":
        """Group the rows of `csv_table`, whose file names are relative to `audio_directory`."""
        name_column = find_name_column(csv_table.columns)
        video_column = find_column(csv_table.columns, VIDEO_COLUMNS)
        rows, (sources, source_ids) = range(len(csv_table.lines)), read_source_ids(csv_table)
        bounds: list[Bounds] = [(None, None)] * len(rows)
        if name_column:
            names, bounds = _read_file_segments(csv_table, options, name_column, audio_directory)
        elif video_column:
            names = read_video_names(csv_table, video_column)
        else:  # a list of source ids, in which each row is a clip
            names = [source_ids[row] or f"{csv_table.unit} {csv_table.lines[row]}" for row in rows]
            singletons = [[row] for row in rows]
            return cls(csv_table, options, None, names, bounds, sources, source_ids, singletons)
        rows_by_clip: dict[object, list[int]] = {}
        for row, (name, (start, end)) in enumerate(zip(names, bounds, strict=True)):
            clip = (name, start or 0, end) if start or end else name
            rows_by_clip.setdefault(clip, []).append(row)
        groups = list(rows_by_clip.values())
        return cls(csv_table, options, name_column, names, bounds, sources, source_ids, groups)

    def to_columns(self) -> pa.Table:
        """Return the columns of a clip table, with one row per group."""
        csv_table, first_rows = self.csv_table, [rows[0] for rows in self.groups]
        self._validate_source_ids()
        self._validate_time_columns()
        caption_columns = self._find_caption_columns()
        row_captions = _read_captions(csv_table, caption_columns)
        consumed = {*filter(CAPTION_COLUMN.fullmatch, caption_columns), "caption_tasks"}
        if self.name_column:
            consumed |= {*SEGMENT_COLUMNS}
        if "source_id" in csv_table.columns and any(self.sources):
            consumed |= {"source", "source_id"}
        extra_columns: dict[str, Any] = {
            f"csv_{name}" if name in _RESERVED_COLUMNS else name: [
                cells[row].strip() for row in first_rows
            ]
            for name, cells in csv_table.columns.items()
            if name not in consumed and (name != self.name_column or name == "image_id")
        }
        if (row_tasks := _read_tasks(csv_table, row_captions)) is not None:
            extra_columns["caption_tasks"] = pa.array(self._concatenate(row_tasks), STRING_LIST)
        columns = build_clip_columns(
            USER_CORPUS,
            USER_CORPUS,
            "" if self.name_column else None,
            [self.names[row] for row in first_rows],
            captions=self._concatenate(row_captions),
            source=[self.sources[row] for row in first_rows],
            source_id=[self.source_ids[row] for row in first_rows],
            extra_columns=extra_columns,
        )
        if not any(map(any, self.bounds)):
            return columns
        starts, ends = zip(*(self.bounds[row] for row in first_rows), strict=True)
        return with_segments(columns, starts, ends)

    def validate_utterances(self) -> None:
        """Raise unless there is one row per clip, one text column and no unused time column."""
        csv_table = self.csv_table
        text_columns = [name for name in (*_TEXT_COLUMNS, "caption") if name in csv_table.columns]
        if len(text_columns) > 1 and not self.options.has_role("caption"):
            raise DataError(
                f"{csv_table.path} has both `{text_columns[0]}` and `{text_columns[1]}`. Rename "
                f"one, or append ::text={text_columns[0]} to the path."
            )
        for name in self._find_unused_time_columns():
            raise DataError(self._describe_unused_time_column(name))
        for first, second, *_ in (rows for rows in self.groups if len(rows) > 1):
            raise DataError(
                f"{csv_table.format_location(second)}, lists the same audio as {csv_table.unit} "
                f"{csv_table.lines[first]}. Delete one, or give each its `start` and `end`."
            )

    def _find_caption_columns(self) -> list[str]:
        columns = self.csv_table.columns
        numbers = {name: match[1] for name in columns if (match := CAPTION_COLUMN.fullmatch(name))}
        if numbers or self.options.has_role("caption"):
            return sorted(numbers, key=lambda name: int(numbers[name] or 0))
        return [name for name in _TEXT_COLUMNS if name in columns][:1]

    def _concatenate(self, row_values: list[list[str]]) -> list[list[str]]:
        """Concatenate the lists of the rows of each clip."""
        if len(self.groups) == len(row_values):
            return row_values
        return [[value for row in rows for value in row_values[row]] for rows in self.groups]

    def _validate_source_ids(self) -> None:
        csv_table, sources, source_ids = self.csv_table, self.sources, self.source_ids
        for first, *others in (rows for rows in self.groups if len(rows) > 1):
            for row in others:
                if (sources[row], source_ids[row]) != (sources[first], source_ids[first]):
                    name = self.names[row] + format_fragment(*self.bounds[row])
                    raise DataError(
                        f"{csv_table.format_location(row)}, gives {name!r} another source id than "
                        f"{csv_table.unit} {csv_table.lines[first]} does. Give each file one."
                    )

    def _validate_time_columns(self) -> None:
        """Raise if ignoring a column such as `start_ms` would merge or extend segments.

        With one value per file, it may give times in the recording that the file was cut from,
        so that case only warns. Beside YouTube ids it does give those times.
        """
        columns, unused_names = self.csv_table.columns, self._find_unused_time_columns()
        has_start = bool(unused_names and _find_time_columns(self.csv_table, self.options)[0])
        for name in unused_names:
            cells = columns[name]
            if has_start or any(
                cells[row] != cells[rows[0]] for rows in self.groups for row in rows
            ):
                raise DataError(self._describe_unused_time_column(name))
        if unused_names and not find_column(columns, VIDEO_COLUMNS):
            log.warning(
                "Reading whole files: %s", self._describe_unused_time_column(unused_names[0])
            )

    def _find_unused_time_columns(self) -> list[str]:
        columns, options = self.csv_table.columns, self.options
        if not self.name_column or options.has_role("end") or columns.keys() >= _NEMO_COLUMNS:
            return []
        start, end = _find_time_columns(self.csv_table, options)
        if options.has_role("start") and not start:
            return []
        return [
            name
            for name in columns
            if (
                not start
                and (_START_PATTERN.fullmatch(name) or (name == "from" and "to" in columns))
            )
            or (not end and (_END_PATTERN.fullmatch(name) or (start and name == "duration")))
        ]

    def _describe_unused_time_column(self, name: str) -> str:
        return (
            f"{self.csv_table.path} has a column `{name}`. Give times as `start` and `end`, in "
            "seconds, or append ::start=COLUMN::end=COLUMN to the path. To use whole files, "
            "append ::start=::end="
        )


def find_column(names: Iterable[str], candidates: Sequence[str]) -> str | None:
    """Return the first of `candidates` that is among the column `names`."""
    present = set(names)
    return next((name for name in candidates if name in present), None)


def find_name_column(names: Iterable[str]) -> str | None:
    """Return the one of the column `names` that holds file names."""
    return find_column(names, (*NAME_COLUMNS, *_OTHER_NAME_COLUMNS, *_GENERIC_NAME_COLUMNS))


def is_clip_header(names: set[str]) -> bool:
    """Return whether the column `names` identify clips, by file name or by source id."""
    if names & {*NAME_COLUMNS, *_OTHER_NAME_COLUMNS, *VIDEO_COLUMNS}:
        return True
    if names & {*_GENERIC_NAME_COLUMNS} and (
        names & _KNOWN_COLUMNS or any(map(CAPTION_COLUMN.fullmatch, names))
    ):
        return True
    return {"source", "source_id"} <= names


def resolve_file_name(csv_table: Sheet, column: str, row: int, directory: Path) -> str:
    """Return the POSIX file name at `row` and `column`, as it is spelled under `directory`.

    The literal cell has priority, because some published file names start with a space. The
    alternatives are the stripped cell and its NFC and NFD forms.
    """
    cell = csv_table.columns[column][row]
    stripped = strip_cell(cell).replace("\\", "/")
    if not stripped or "\0" in stripped:
        raise DataError(
            f"{csv_table.format_location(row)}, has no file name. Fill it in or delete the row."
        )
    if stripped == cell and cell.isascii():
        return posixpath.normpath(cell) if "/" in cell else cell
    spellings = (cell, stripped, *(unicodedata.normalize(f, stripped) for f in ("NFC", "NFD")))
    existing = next((name for name in spellings if _is_existing_file(directory, name)), None)
    return posixpath.normpath(existing or cell.rstrip().replace("\\", "/"))


def read_video_names(csv_table: Sheet, column: str) -> list[str]:
    """Return `<id>_<start_time>`, or `<id>`, for the YouTube id in each cell of `column`."""
    rows = range(len(csv_table.lines))
    video_ids = [parse_source_id(csv_table, column, row, "youtube") for row in rows]
    start_column = find_column(csv_table.columns, ("start_time", "start_s", "start_seconds"))
    starts = csv_table.parse_seconds(start_column) if start_column else [math.nan] * len(rows)
    if None in video_ids:
        row = video_ids.index(None)
        raise csv_table.make_error(row, f"{column!r} is empty. Fill it in or delete the row.")
    return [
        str(video_id) if math.isnan(start) else f"{video_id}_{start:.10g}"
        for video_id, start in zip(video_ids, starts, strict=True)
    ]


def read_bounds(csv_table: Sheet, options: Table) -> list[Bounds]:
    """Return each row's start and end, in seconds from the start of its file."""

    def read_times(column: str | None) -> list[float | None]:
        if column is None:
            return [None] * len(csv_table.lines)
        return [None if math.isnan(time) else time for time in csv_table.parse_seconds(column)]

    start_column, end_column = _find_time_columns(csv_table, options)
    if start_column or end_column:
        bounds = list(zip(read_times(start_column), read_times(end_column), strict=True))
    elif csv_table.columns.keys() >= _NEMO_COLUMNS and not any(
        map(options.has_role, ("start", "end"))
    ):
        # A row without an offset is a whole file. Rounding makes 0.1 + 0.2 end at 0.3.
        bounds = [
            (offset, None if offset is None or duration is None else round(offset + duration, 9))
            for offset, duration in zip(read_times("offset"), read_times("duration"), strict=True)
        ]
    else:
        return [(None, None)] * len(csv_table.lines)
    for row, (start, end) in enumerate(bounds):
        _validate_bounds(csv_table, row, start, end)
    return bounds


def read_source_ids(csv_table: Sheet) -> tuple[list[str | None], list[str | None]]:
    """Return the normalized source and source id of each row. None stands for unknown."""
    columns, rows = csv_table.columns, range(len(csv_table.lines))
    if not {"source", "source_id"} <= columns.keys():
        if video_column := find_column(columns, VIDEO_COLUMNS):
            video_ids = [parse_youtube_id(cell.strip()) for cell in columns[video_column]]
            return [video_id and "youtube" for video_id in video_ids], video_ids
        return [None] * len(rows), [None] * len(rows)
    source_by_cell: dict[str, str] = {}
    for row, cell in enumerate(columns["source"]):
        try:
            source_by_cell[cell] = source_by_cell.get(cell) or normalize_source(cell)
        except ValueError as error:
            raise csv_table.make_error(row, str(error)) from None
    sources = [source_by_cell[cell] for cell in columns["source"]]
    source_ids = [parse_source_id(csv_table, "source_id", row, sources[row]) for row in rows]
    for row in rows:
        if source_ids[row] and not sources[row]:
            raise DataError(
                f"{csv_table.format_location(row)}, has an id but no source, such as freesound."
            )
    for source in sorted(set(source_by_cell.values())):
        if source and not is_known_source(source):
            log.warning("%s: no corpus has clips from the source %r.", csv_table.path, source)
    return [source or None for source in sources], source_ids


def strip_cell(cell: str) -> str:
    """Return `cell` without surrounding whitespace, and with plain spaces for no-break spaces."""
    return cell.replace("\N{NO-BREAK SPACE}", " ").strip()


def _read_file_segments(
    csv_table: Sheet, options: Table, column: str, directory: Path
) -> tuple[list[str], list[Bounds]]:
    """Return each row's file name and bounds. Time columns override a `#t=` fragment."""
    rows = range(len(csv_table.lines))
    names = [resolve_file_name(csv_table, column, row, directory) for row in rows]
    bounds = read_bounds(csv_table, options)
    for row in [row for row in rows if "#t=" in names[row]]:
        name, start, end = split_fragment(names[row])
        if name != names[row] and not (directory / names[row]).is_file():
            _validate_bounds(csv_table, row, start, end)
            names[row] = name
            bounds[row] = bounds[row] if any(bounds[row]) else (start, end)
    return names, bounds


def _find_time_columns(csv_table: Sheet, options: Table) -> tuple[str | None, str | None]:
    """Return the names of the columns of segment starts and ends."""
    start, end = (
        find_column(csv_table.columns, names[:1] if options.has_role(names[0]) else names)
        for names in (_START_COLUMNS, END_COLUMNS)
    )
    # Beside a YouTube id, as in AudioCaps, these are times in the video, not in the file.
    has_video_ids = find_column(csv_table.columns, VIDEO_COLUMNS) is not None
    if start == "start_time" and (has_video_ids or not end):
        start = None
    if end in ("end_time", "stop") and (has_video_ids or not start):
        end = None
    assigned_columns = [name for role, name in options.columns if role in ("start", "end")]
    if assigned_columns and not any(assigned_columns):  # `::start=` or `::end=` disables both
        return None, None
    return start, end


def _validate_bounds(csv_table: Sheet, row: int, start: float | None, end: float | None) -> None:
    if not 0 <= (start or 0) < (math.inf if end is None else end) or end == math.inf:
        raise DataError(
            f"{csv_table.format_location(row)}, runs from {start or 0} to {end} s. Correct it."
        )


def _read_captions(csv_table: Sheet, columns: list[str]) -> list[list[str]]:
    row_captions: list[list[str]] = [[] for _ in csv_table.lines]
    for column in columns:
        for captions, items in zip(row_captions, csv_table.iter_lists(column), strict=True):
            for item in items:
                if caption := strip_cell(item):
                    captions.append(caption)
    return row_captions


def _read_tasks(csv_table: Sheet, row_captions: list[list[str]]) -> list[list[str]] | None:
    """Return the task of each caption of each row. A clip may have one row per task."""
    if (column := find_column(csv_table.columns, ("caption_tasks", "task"))) is None:
        return None
    row_tasks = []
    for row, (tasks, captions) in enumerate(
        zip(csv_table.iter_lists(column), row_captions, strict=True)
    ):
        if len(tasks) not in (1, len(captions)):
            raise csv_table.make_error(row, f"{len(captions)} captions have {len(tasks)} tasks.")
        repeat_count = len(captions) if len(tasks) == 1 else 1
        row_tasks.append([task.strip() for task in tasks] * repeat_count)
    return row_tasks


def _is_existing_file(directory: Path, name: str) -> bool:
    """Return whether `name`, with or without its `#t=` fragment, is a file in `directory`."""
    file_names = {name, split_fragment(name)[0]}
    return any(os.path.isfile(directory / each) for each in file_names)  # noqa: PTH113
