"""Read a user's table into a `Sheet`: find its header, and parse delimited text.

The text may have any common delimiter, a title, blank rows, a row of totals, or rows that sorting
moved above the header.
"""

import io
import logging
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

from aac_datasets.base.environment import disable_gc
from aac_datasets.base.errors import DataError, format_names
from aac_datasets.base.tables.json_records import is_json, parse_json
from aac_datasets.base.tables.sheet import (
    Sheet,
    build_sheet,
    get_row_limit,
    iter_csv_rows,
    make_sparse_table_error,
    normalize_column_name,
)
from aac_datasets.base.tables.spec import (
    SEPARATOR,
    Table,
    count_line_ends,
    get_named_columns,
    read_text,
    rename_columns,
)
from aac_datasets.base.tables.writing import remove_formula_guard

log = logging.getLogger(__name__)

HeaderPredicate = Callable[[set[str]], bool]
_Row = tuple[int, list[str]]  # the line number and the cells

_MAX_HEADER_LINE, _MAX_HEADER_LENGTH, _SAMPLE_ROWS = 100, 2**18, 100
_MAX_SEARCHED_LINES = 100_000  # for a header that sorting moved down
_TOTAL_LABEL = re.compile(r"(?:grand |sub)?(?:totals?|sum|summe|gesamt|totale|totaal):?", re.I)
_NUMERIC_CELL = re.compile(r"[\d\s.,:%+-]*")
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n|\Z)")
_QUOTED_CELL = re.compile(r' *"(?:[^"]|"")*+" *')
# A title may name a document or a site, so those suffixes do not mark a row.
_FILE_SUFFIX = re.compile(
    r"\S\.(?!(?:[ct]sv|txt|xlsx?|jsonl?|zip|py|org|com)\b)([a-z][a-z0-9]{1,3}|3gp)(?:#t=\S{0,80})?\s*\Z",
    re.IGNORECASE,
)


class NoHeaderError(DataError):
    """A file lacks the columns that its reader needs."""


def read_user_sheet(
    path: Path | Table,
    is_header: HeaderPredicate,
    expected: str,
    keep: Callable[[str], bool] | None = None,
) -> Sheet:
    """Read a CSV, TSV or JSON table. Cells stay text, with their surrounding spaces.

    Args:
        path: The file, or a `Table` that also gives its encoding and column roles.
        is_header: Called with the set of a line's cells, in lower case and with "_" for spaces and
            hyphens. Returns whether they include the required columns.
        expected: Describes the required columns in the error message.
        keep: Called with each line below the header. Lines that it rejects are not parsed, which
            makes it fast to select a few rows of a long file.

    Raises:
        DataError: The file is missing or malformed. `NoHeaderError` if it lacks the columns.
    """
    text = read_text(path)
    if keep and (header := find_header(text, _apply_roles(path, is_header))):
        lines = io.StringIO(text, newline=None)
        head = list(islice(lines, header[0] + 1))
        text = "".join([*head, *(line if keep(line) else "\n" for line in lines)])
    return parse_user_sheet(path, text, is_header, expected)


@disable_gc()
def parse_user_sheet(
    source: Path | Table, text: str, is_header: HeaderPredicate, expected: str
) -> Sheet:
    """As `read_user_sheet`, for `text` that has already been read from `source`."""
    path = source.path if isinstance(source, Table) else source
    is_header = _apply_roles(source, is_header)
    if is_json(path, text):
        sheet = parse_json(path, text)
        if not is_header(set(sheet.columns)):
            raise _make_header_error(source, expected, list(sheet.columns))
    elif header := find_header(text, is_header):
        sheet = _parse_delimited(path, text, *header)
    else:
        _validate_no_late_header(path, text, is_header)
        first_line = text.lstrip()[:1000].splitlines()[:1]
        raise _make_header_error(source, expected, re.split(r"[,;\t|]", "".join(first_line)))
    if isinstance(source, Table) and source.columns:
        return replace(sheet, columns=rename_columns(source, sheet.columns))
    return sheet


def find_header(text: str, is_header: HeaderPredicate) -> tuple[int, int, str] | None:
    """Return (line index, character offset, delimiter) of the header in `text`, or None."""
    for line_index, line in enumerate(islice(_LINE.finditer(text), _MAX_HEADER_LINE)):
        if delimiter := _find_header_delimiter(line[0], is_header):
            return line_index, line.start(), delimiter
    return None


def _find_header_delimiter(line: str, is_header: HeaderPredicate) -> str | None:
    for delimiter in ",;\t|":
        cells = line[:_MAX_HEADER_LENGTH].replace('"', "").split(delimiter)
        if is_header(set(map(normalize_column_name, set(cells)))):
            return delimiter
    return None


def _validate_no_late_header(path: Path, text: str, is_header: HeaderPredicate) -> None:
    """Name the line of a header below `_MAX_HEADER_LINE`, where it might also be a data row."""
    lines = islice(_LINE.finditer(text), _MAX_HEADER_LINE, _MAX_SEARCHED_LINES)
    for line_number, line in enumerate(lines, _MAX_HEADER_LINE + 1):
        if _find_header_delimiter(line[0], is_header):
            raise DataError(
                f"{path}, line {line_number}, looks like the header, perhaps after sorting. Move "
                f"it to the top: a header must be in the first {_MAX_HEADER_LINE} lines."
            )


def _apply_roles(source: Path | Table, is_header: HeaderPredicate) -> HeaderPredicate:
    """Return a predicate that applies `is_header` after renaming columns to their roles."""
    if not (isinstance(source, Table) and source.columns):
        return is_header
    named_columns = get_named_columns(source)
    return lambda names: (
        named_columns <= names and is_header(set(rename_columns(source, dict.fromkeys(names))))
    )


def _make_header_error(
    source: Path | Table, expected: str, first_cells: list[str]
) -> NoHeaderError:
    path, advice = source, "Use these column names"
    if isinstance(source, Table):
        path = source.path
        advice += f", or append their names to the path, as in {SEPARATOR}file_name=MY_COLUMN"
        if named_columns := get_named_columns(source):
            expected += (
                f", and with the columns that were named ({format_names(sorted(named_columns))})"
            )
    start = (
        f"It starts with {format_names([name[:40] for name in first_cells])}. "
        if any(first_cells)
        else ""
    )
    return NoHeaderError(f"{path} has no header row with {expected}. {start}{advice}.")


def _parse_delimited(path: Path, text: str, line_index: int, start: int, delimiter: str) -> Sheet:
    """Parse `text`, whose header is at `line_index` and character offset `start`."""
    body = "\n" * line_index + text[start:]
    has_quoting = not (delimiter == "\t" and _has_literal_quotes(body))
    if has_quoting:
        body = _strip_quote_padding(body, delimiter)
    rows = iter_csv_rows(path, body, delimiter, has_quoting=has_quoting)
    _, names = next(rows)
    header = [normalize_column_name(name) for name in names]
    if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
        raise DataError(f"{path} has two columns named {repeated[0]!r}. Rename one.")
    width = max(index + 1 for index, name in enumerate(header) if name)
    row_limit = get_row_limit(path, width, len(text))
    sample = list(islice(rows, _SAMPLE_ROWS))
    rows_above = _find_rows_above(
        path, text[:start], delimiter, has_quoting, header[:width], sample
    )
    name_set, has_markdown = set(names), delimiter == "|" or "```" in text

    def iter_padded_rows() -> Iterator[_Row]:
        for row_index, (line, row) in enumerate(chain(rows_above, sample, rows)):
            # Concatenated files repeat the header.
            if row == names or (has_markdown and _is_markdown(row, delimiter)):
                continue
            if row[0] in name_set and set(row) == name_set:
                raise DataError(
                    f"{path}, line {line}, is a header with the columns in another order. "
                    "Use the same column order in all concatenated files."
                )
            if len(row) == width:
                yield line, row
            elif row_index > row_limit:
                raise make_sparse_table_error(path, width)
            else:
                extra_cells = row[width:] if "".join(row[width:]).strip() else []
                yield line, row[:width] + [""] * (width - len(row)) + extra_cells

    sheet = build_sheet(path, header[:width], iter_padded_rows())
    if '"' in body:
        _validate_no_merged_rows(sheet, delimiter)
    columns = {
        name: [remove_formula_guard(cell) if "'" in cell else cell for cell in cells]
        if "'" in text
        else cells
        for name, cells in sheet.columns.items()
        if name
    }
    return _drop_total_row(Sheet(path, columns, sheet.lines))


def _drop_total_row(sheet: Sheet) -> Sheet:
    """Drop a spreadsheet's last row of sums, which has a label such as "Total" but no file name."""
    if len(sheet.lines) < 2:
        return sheet
    labels = [
        cells[-1].strip()
        for cells in sheet.columns.values()
        if not _NUMERIC_CELL.fullmatch(cells[-1])
    ]
    previous_row = [cells[-2] for cells in sheet.columns.values()]
    if len(labels) != 1 or not _TOTAL_LABEL.fullmatch(labels[0]):
        return sheet
    if not (_get_suffixes(previous_row) or _ends_with_column_sum(sheet)):
        return sheet
    log.warning("%s, is skipped as a row of totals.", sheet.format_location(-1))
    columns = {name: cells[:-1] for name, cells in sheet.columns.items()}
    return Sheet(sheet.path, columns, sheet.lines[:-1])


def _ends_with_column_sum(sheet: Sheet) -> bool:
    """Whether the last row has its label in the first column, and the sum of another column."""
    (_, first_cells), *others = sheet.columns.items()
    for name, _ in others if _TOTAL_LABEL.fullmatch(first_cells[-1].strip()) else ():
        with suppress(DataError):  # the column is not numeric
            *values, last = sheet.parse_numbers(name)
            if math.isclose(sum(v for v in values if not math.isnan(v)), last, rel_tol=1e-3):
                return True
    return False


def _has_literal_quotes(text: str) -> bool:
    """Whether the TSV `text` has no quoting, as in Common Voice, so its quotes are literal."""
    if '"' not in text:
        return False
    header, *lines = (line for line in re.split(r"[\r\n]+", text) if line.strip())
    if '"' in header or not all(_is_complete_row(line, header.count("\t")) for line in lines):
        return False  # a quoted cell may hold a tab or a line end
    is_common_voice = {"client_id", "sentence"} <= set(header.split("\t"))
    cells = [cell for line in lines if '"' in line for cell in line.split("\t") if '"' in cell]
    if not all(map(_QUOTED_CELL.fullmatch, cells)):
        return True
    # A CSV writer quotes such a cell only if it contains a quote, which it then doubles.
    return is_common_voice and not any('""' in cell for cell in cells)


def _is_complete_row(line: str, tab_count: int) -> bool:
    """Editors trim trailing tabs, so a `line` with fewer is complete if it has a file name."""
    count = line.count("\t")
    return count == tab_count or (count < tab_count and bool(_get_suffixes(line.split("\t"))))


def _find_rows_above(
    path: Path,
    text: str,
    delimiter: str,
    has_quoting: bool,
    header: list[str],
    rows_below: list[_Row],
) -> list[_Row]:
    """Return the data rows in `text`, which precedes the `header`, without the title lines."""
    width = len(header)
    try:
        rows = list(iter_csv_rows(path, text, delimiter, has_quoting=has_quoting))
    except DataError:  # a title need not balance its quotes
        rows = list(iter_csv_rows(path, text, delimiter, has_quoting=False))
    samples = [row for _, row in rows_below if not _is_markdown(row, delimiter)]
    file_counts = Counter(
        index
        for row in (samples if rows else ())
        for index, cell in enumerate(row)
        if _FILE_SUFFIX.search(cell)
    )
    is_data = [_is_data_row(row, width, samples, file_counts) for _, row in rows]
    title_count = [*is_data, True].index(True)
    if width == 1 and not file_counts:  # a title looks like a row of free text
        above, below = [row[0] for _, row in rows[title_count:]], [row[0] for row in samples]
        if any(" " in cell.strip() for cell in above + below):
            title_count += _count_unsorted_cells(above, header[0], below)
    for line, row in rows[:title_count]:
        if _count_nonblank_cells(row) >= min(width, 2) and not _is_markdown(row, delimiter):
            title = delimiter.join(row)[:80]
            log.warning("%s, line %d, is read as a title, not as a row: %r", path, line, title)
    return rows[title_count:]


def _count_unsorted_cells(above: list[str], header: str, below: list[str]) -> int:
    """Return how many leading cells of `above` no sorting could have moved above `header`."""

    def precedes_header(cell: str) -> bool:
        return unicodedata.normalize("NFKD", cell.strip()).casefold() < header

    sides = set(map(precedes_header, below))
    unsorted = (n for n, cell in enumerate(above, 1) if precedes_header(cell) in sides)
    return max(unsorted, default=0)


def _is_data_row(
    row: list[str], width: int, samples: list[list[str]], file_counts: Counter[int]
) -> bool:
    """Whether a line above the header resembles `samples`, the first rows below it.

    `file_counts` gives, by column index, how many of the samples have a file name there.
    """
    if any(
        _FILE_SUFFIX.search(cell) and (file_counts[index] or not samples)
        for index, cell in enumerate(row)
    ):
        return True
    if len(samples) in file_counts.values():
        return False  # every row names a file, and this line does not
    first_cell = row[0].strip()
    if (
        _count_nonblank_cells(row) < min(width, 2)
        or _count_nonblank_cells(row) > width
        or first_cell[:1] == "#"
        or first_cell == "sep="
        or _has_text_in_numeric_column(row, samples)
    ):
        return False
    if any(" " in sample[0].strip() for sample in samples):
        return not first_cell.endswith(":")
    is_numeric = bool(samples) and not any(sample[0].strip()[:1].isalpha() for sample in samples)
    is_label = is_numeric and first_cell.isalpha() and _count_nonblank_cells(row) < width
    return not (" " in first_cell or first_cell.endswith(":") or is_label)


def _has_text_in_numeric_column(row: list[str], samples: list[list[str]]) -> bool:
    """Whether `row` has no digit, and has text in a numeric column of `samples` but the first."""
    columns = list(zip(row, *samples, strict=False))[1:]
    return not re.search(r"\d", "".join(row)) and any(
        cell.strip() and "".join(cells).strip() and all(map(_NUMERIC_CELL.fullmatch, cells))
        for cell, *cells in columns
    )


def _count_nonblank_cells(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _validate_no_merged_rows(sheet: Sheet, delimiter: str) -> None:
    """Detect an unclosed quote, which merges all rows up to the next quote into one cell."""
    for cells in sheet.columns.values():
        for row, cell in enumerate(cells) if count_line_ends("".join(cells)) else ():
            if ("\n" not in cell and "\r" not in cell) or delimiter not in cell:
                continue
            fields = (line.split(delimiter) for line in cell.splitlines())
            inner_suffixes = _get_suffixes(
                [field for row_fields in fields if len(row_fields) > 1 for field in row_fields]
            )
            if inner_suffixes & _get_suffixes([column[row] for column in sheet.columns.values()]):
                raise sheet.make_error(
                    row,
                    "a quoted cell runs on over lines that look like rows. Close the quote, and "
                    'double each quote inside the cell: """Come in,"" he said."',
                )


def _get_suffixes(cells: list[str]) -> set[str]:
    return {match[1].lower() for cell in cells if (match := _FILE_SUFFIX.search(cell))}


def _is_markdown(row: list[str], delimiter: str) -> bool:
    """Whether `row` is a Markdown code fence, or the rule under a Markdown table's header."""
    if row[0].startswith("```"):
        return re.fullmatch(r"`+\w*\s*", "".join(row)) is not None and not any(row[1:])
    return delimiter == "|" and not "".join(row).strip("-: ")


def _strip_quote_padding(text: str, delimiter: str) -> str:
    # Not csv's `skipinitialspace`, which would also trim file names that start with a space.
    if ' "' not in text and '" ' not in text:
        return text
    separator = re.escape(delimiter)
    quoted_field = rf'(^|{separator}) *("(?:[^"]|"")*+") *(?={separator}|\r?$)'
    return re.sub(quoted_field, r"\1\2", text, flags=re.M)
