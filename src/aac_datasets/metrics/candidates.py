"""Candidate files, such as DCASE's `file_name,caption_predicted`, and matching them to clips.

A candidate is matched to its clip by name, never by position.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain

import pandas as pd

from aac_datasets.audio import CLIP_SUFFIXES
from aac_datasets.base.environment import PathLike, expand_path
from aac_datasets.base.errors import DataError, MissingDataError, format_names
from aac_datasets.base.file_names import FileNameIndex
from aac_datasets.base.tables import (
    Table,
    escape_formula_guard,
    escape_list_cell,
    parse_user_sheet,
    read_text,
    write_exact_csv,
)
from aac_datasets.corpora.segments import format_fragment, get_clip_names, split_fragment
from aac_datasets.corpora.source_ids import YouTubeNameIndex
from aac_datasets.corpora.table import ClipTable
from aac_datasets.corpora.user_frames import FRAME_NAME, serialize_frame
from aac_datasets.corpora.user_tables import (
    VIDEO_COLUMNS,
    find_column,
    find_name_column,
    read_bounds,
    read_video_names,
    strip_cell,
)

HEADER = ("file_name", "caption_predicted")
_CAPTION_COLUMNS = (
    HEADER[1],
    "candidate",
    "caption",
    "captions",
    "transcription",
    "text",
)  # in order of preference

clip_names = get_clip_names  # the public name in `aac_datasets.metrics`


def write_candidates(path: PathLike, names: Iterable[str], captions: Iterable[str]) -> None:
    """Write DCASE's submission CSV.

    Args:
        path: The output file.
        names: The file name of each clip.
        captions: The caption of each clip.
    """
    cells = (escape_formula_guard(escape_list_cell(caption)) for caption in captions)
    write_exact_csv(
        expand_path(path), HEADER, zip(map(escape_formula_guard, names), cells, strict=True)
    )


def read_candidates(path: PathLike | pd.DataFrame) -> dict[str, str]:
    """Read a table of one caption per clip: DCASE's CSV, JSON Lines or a COCO result list.

    Args:
        path: A path, a `Table`, the text form of one, or a DataFrame.

    Returns:
        The caption of each name. Names are as typed, plus `#t=START,END` where a row has times.
    """
    source = Table.parse(FRAME_NAME if isinstance(path, pd.DataFrame) else path)
    if not isinstance(path, pd.DataFrame) and (not source.path.exists() or source.path.is_dir()):
        raise MissingDataError(f"There is no file {source.path}. Give a CSV of {','.join(HEADER)}.")
    text = serialize_frame(path) if isinstance(path, pd.DataFrame) else read_text(source)
    sheet = parse_user_sheet(source, text, _is_header, "`file_name` and `caption_predicted`")
    if name_column := find_name_column(sheet.columns):
        names = [
            name + format_fragment(*bounds) if split_fragment(name)[0] == name else name
            for name, bounds in zip(
                sheet.columns[name_column], read_bounds(sheet, source), strict=True
            )
        ]
    else:
        names = read_video_names(sheet, find_column(sheet.columns, VIDEO_COLUMNS) or "")
    choices = ("caption",) if source.has_role("caption") else _CAPTION_COLUMNS
    if (caption_column := find_column(sheet.columns, choices)) is None:
        raise DataError(f"{source} does not select exactly one column of candidates. Name one.")
    captions = list(sheet.iter_lists(caption_column))
    rows: dict[str, int] = {}
    for row, name in enumerate(names):
        if not split_fragment(name)[0].strip():
            raise DataError(
                f"{sheet.format_location(row)}, has no file name. Fill it in or delete the row."
            )
        if len(captions[row]) > 1:
            raise sheet.make_error(row, f"{name!r} has {len(captions[row])} captions. Keep one.")
        if (first_row := rows.setdefault(name, row)) != row:
            raise DataError(
                f"{sheet.format_location(row)}, gives {name!r} a second caption, after "
                f"{sheet.unit} {sheet.lines[first_row]}. Keep one caption for each clip."
            )
    return {name: strip_cell("".join(texts)) for name, texts in zip(names, captions, strict=True)}


def _is_header(names: set[str]) -> bool:
    has_names = find_name_column(names) or find_column(names, VIDEO_COLUMNS)
    return bool(has_names and find_column(names, _CAPTION_COLUMNS))


def match_names(names: Iterable[str], table: ClipTable, origin: str) -> dict[str, int | None]:
    """Return the row in `table` of each of `names`, or None if no clip matches.

    An inexact name may differ in its slashes, surrounding spaces, Unicode form, audio suffix or
    leading directories. The times in `#t=START,END` match to the millisecond. COCO's `image_id`
    and the usual file names of AudioCaps' clips match too.

    Args:
        names: The names in a candidate file.
        table: The reference clips.
        origin: Names the source of `names` in error messages.

    Raises:
        DataError: A name matches several clips, or two names match the same clip.
    """
    table_names = get_clip_names(table)
    exact_rows = {name: row for row, name in enumerate(table_names)}
    rows = {name: exact_rows.get(name) for name in names}
    if inexact_names := [name for name, row in rows.items() if row is None]:
        index = _ClipIndex(table, table_names)
        for name in inexact_names:
            matches = index.find_rows(name)
            if len(matches) > 1:
                raise DataError(
                    f"{name!r} in {origin} could be "
                    f"{format_names(table_names[row] for row in matches)}. "
                    "Name each clip as the references do."
                )
            rows[name] = matches[0] if matches else None
    names_by_row: dict[int, str] = {}
    for name, row in rows.items():
        if row is not None and names_by_row.setdefault(row, name) != name:
            raise DataError(
                f"{origin} has two captions for {table_names[row]!r}: as {names_by_row[row]!r} "
                f"and as {name!r}. Keep one caption for each clip."
            )
    return rows


class _ClipIndex:
    """Finds the rows of `table`, whose clip names are `names`, that an inexact name matches."""

    def __init__(self, table: ClipTable, names: Sequence[str]) -> None:
        self._table = table
        self._rows: dict[str, dict[tuple[float, float], list[int]]] = defaultdict(dict)
        for row, name in enumerate(names):
            file_name, bounds = _split_bounds(name)
            self._rows[file_name].setdefault(bounds, []).append(row)
        self._file_names = list(self._rows)
        self._file_index = FileNameIndex(self._file_names, CLIP_SUFFIXES)

    def find_rows(self, name: str) -> list[int]:
        return (
            self._find_by_file_name(name)
            or self._find_by_image_id(name.strip())
            or self._youtube_index.find_rows(name)
        )

    def _find_by_file_name(self, name: str) -> list[int]:
        """Match the file, then the segment bounds. A name without bounds matches any segment."""
        file_name, bounds = _split_bounds(name)
        if file_name in self._rows:
            files = [self._rows[file_name]]
        else:
            indices = self._file_index.find_indices(file_name)
            files = [self._rows[self._file_names[index]] for index in indices]
        rows = [row for segments in files for row in segments.get(bounds, ())]
        if rows or any(bounds):
            return rows
        return [row for segments in files for row in chain.from_iterable(segments.values())]

    def _find_by_image_id(self, image_id: str) -> list[int] | None:
        rows = self._rows_by_image_id
        return rows.get(image_id) or rows.get(image_id.removesuffix(".0"))  # pandas writes 12.0

    @cached_property
    def _rows_by_image_id(self) -> dict[str, list[int]]:
        rows = defaultdict(list)
        if "image_id" in self._table.column_names:
            for row, image_id in enumerate(self._table.values("image_id")):
                rows[image_id].append(row)
        return rows

    @cached_property
    def _youtube_index(self) -> YouTubeNameIndex:
        return YouTubeNameIndex(self._table)


def _split_bounds(name: str) -> tuple[str, tuple[float, float]]:
    """Return the file name, and the (start, end) of its fragment in seconds, 0 where absent."""
    file_name, start, end = split_fragment(name)
    return file_name, (round(start or 0, 3), round(end or 0, 3))
