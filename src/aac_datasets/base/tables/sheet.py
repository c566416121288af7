"""`Sheet`: columns of text cells with their line numbers, and the parsers of rows and cells."""

import ast
import csv
import io
import json
import math
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from aac_datasets.base.errors import DataError

MAX_COLUMNS = 10_000
_BASE_CELL_LIMIT, _CELLS_PER_CHARACTER = 1_000_000, 2

_NUMBER = re.compile(r"[+-]?(?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:[eE][+-]?[0-9]+)?")
_CLOCK = re.compile(r"(?:([0-9]{1,4}):)?([0-9]{1,4}):([0-5][0-9](?:[.,][0-9]+)?)")
_AMBIGUOUS_THOUSANDS = re.compile(r"[+-]?(?:[1-9][0-9]{0,2},[0-9]{3}|[0-9]{1,3})")
_STRING = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
_ITEM = rf"(?:np\.str_\({_STRING}\)|u?{_STRING}|None|null|nan|NaN|\.\.\.)"
_ITEMS = rf"\s*+(?:{_ITEM}(?:\s*+,\s*+|\s++|(?=[\])])))*+"
_LIST = re.compile(rf"\[{_ITEMS}\]|\((?=\s*+{_STRING}\s*+,){_ITEMS}\)", re.DOTALL)
_TOKEN = re.compile(rf"{_STRING}|\.\.\.", re.DOTALL)


@dataclass(frozen=True)
class Sheet:
    """A parsed table.

    Attributes:
        path: The source file, for error messages.
        columns: The cells of each column, by normalized column name.
        lines: The 1-based position of each row in the file.
        unit: What `lines` counts: "line", or "record" in a JSON document.
    """

    path: Path
    columns: dict[str, list[str]]
    lines: list[int]
    unit: str = "line"

    def format_location(self, row: int) -> str:
        """Return "<path>, line <number>" for the row index `row`."""
        return f"{self.path}, {self.unit} {self.lines[row]}"

    def make_error(self, row: int, cause: str) -> DataError:
        """Return a `DataError` that gives the location of `row`, then `cause`."""
        return DataError(f"{self.format_location(row)}: {cause}", path=self.path)

    def parse_numbers(self, column: str) -> list[float]:
        """Parse `column` as floats with a decimal point or comma. An empty cell gives NaN."""
        cells = [cell.strip().replace("\N{MINUS SIGN}", "-") for cell in self.columns[column]]
        for row, cell in enumerate(cells):
            if cell and not _NUMBER.fullmatch(cell):
                raise self.make_error(row, f"{cell!r} in {column!r} is not a number.")
        comma_row = next((row for row, cell in enumerate(cells) if "," in cell), None)
        if comma_row is not None and (
            any("." in cell for cell in cells)
            or all(_AMBIGUOUS_THOUSANDS.fullmatch(cell) for cell in cells if cell)
        ):
            raise self.make_error(
                comma_row,
                f"the comma in {cells[comma_row]!r} could mark decimals "
                f"or thousands. Write {column!r} with decimal points and no thousands separator.",
            )
        return [float(cell.replace(",", ".")) if cell else math.nan for cell in cells]

    def iter_lists(self, column: str) -> Iterator[list[str]]:
        """Yield each cell of `column` as a list: its items if it is a list literal, else itself."""
        for row, cell in enumerate(self.columns[column]):
            try:
                items = parse_list_cell(cell) if "[" in cell or "(" in cell else None
            except ValueError as error:
                raise self.make_error(row, f"in {column!r}, {error}") from None
            yield [cell] if items is None else items

    def parse_seconds(self, column: str) -> list[float]:
        """Parse `column` as seconds, written as numbers or as `[h:]mm:ss.s`. Empty gives NaN."""
        clocks = [_CLOCK.fullmatch(cell.strip()) for cell in self.columns[column]]
        if not any(clocks):
            return self.parse_numbers(column)
        number_cells = [
            "" if clock else cell for clock, cell in zip(clocks, self.columns[column], strict=True)
        ]
        numbers = replace(self, columns={column: number_cells}).parse_numbers(column)
        return [
            int(clock[1] or 0) * 3600 + int(clock[2]) * 60 + float(clock[3].replace(",", "."))
            if clock
            else number
            for clock, number in zip(clocks, numbers, strict=True)
        ]


def normalize_column_name(cell: str) -> str:
    """Return `cell` in lower case, with "_" for spaces and hyphens."""
    return re.sub(r"[\s-]+", "_", cell.strip()).lower()


def get_row_limit(path: Path, column_count: int, text_length: int) -> int:
    """Return the maximum row count for `column_count` columns in `text_length` characters.

    Omitted cells are stored as empty ones, so a small sparse file could otherwise exhaust memory.
    """
    if column_count > MAX_COLUMNS:
        raise DataError(
            f"{path} has {column_count:,} columns, and the limit is {MAX_COLUMNS:,}. "
            "Delete the columns that are not needed."
        )
    return (_BASE_CELL_LIMIT + _CELLS_PER_CHARACTER * text_length) // max(column_count, 1)


def make_sparse_table_error(path: Path, column_count: int) -> DataError:
    """Return the error for a table at `path` that exceeds `get_row_limit`."""
    return DataError(
        f"{path} has {column_count:,} columns that most rows omit, which is over the limit of "
        f"{_CELLS_PER_CHARACTER} cells per character. Delete the columns that are not needed."
    )


def iter_csv_rows(
    path: Path, text: str, delimiter: str, *, has_quoting: bool = True
) -> Iterator[tuple[int, list[str]]]:
    """Yield (first line number, cells) for each non-blank row of `text`, read from `path`.

    If `has_quoting` is False, quote characters are part of the cells.
    """
    reader = csv.reader(
        io.StringIO(text, newline=""),
        delimiter=delimiter,
        strict=True,
        quoting=csv.QUOTE_MINIMAL if has_quoting else csv.QUOTE_NONE,
    )
    line = 1
    try:
        for row in reader:
            if "".join(row).strip():
                yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        cause = str(error).replace("'\t'", "a tab")
        raise DataError(
            f"{path}, line {line}: {cause}. Check the quotes there.", path=path
        ) from None


def build_sheet(path: Path, header: Sequence[str], rows: Iterable[tuple[int, list[str]]]) -> Sheet:
    """Transpose `rows` of (line number, cells), which must each have the length of `header`."""
    lines, cells = [], []
    for line, row in rows:
        if len(row) != len(header):
            raise DataError(
                f"{path}, line {line}, has {len(row)} fields where the header has {len(header)}. "
                "Is the file truncated, or does a cell that contains the delimiter lack quotes?",
                path=path,
            )
        lines.append(line)
        cells.append(row)
    columns = {name: [row[index] for row in cells] for index, name in enumerate(header)}
    return Sheet(path, columns, lines)


def parse_list_cell(cell: str) -> list[str] | None:
    """Parse a `cell` such as `['a', 'b']`, `["a", "b"]`, `('a', 'b')` or `['a' 'b']`.

    Returns:
        None for any other text, such as `[music] A band plays`.

    Raises:
        ValueError: The list is abbreviated with `...`, or holds an invalid escape sequence.
    """
    cell = cell.strip()
    if not cell.startswith(("[", "(")) or not _LIST.fullmatch(cell):
        return None
    tokens = _TOKEN.findall(cell)
    if tokens == ["..."]:  # an omission in a transcript
        return None
    if "..." in tokens:
        raise ValueError("the list is abbreviated with `...`. Export it as JSON.")
    return [_decode_string_literal(token) if "\\" in token else token[1:-1] for token in tokens]


def escape_list_cell(text: str) -> str:
    """Return the cell that parses back to `text`. Text that resembles a list is wrapped in one."""
    return json.dumps([text], ensure_ascii=False) if _LIST.fullmatch(text.strip()) else text


def _decode_string_literal(token: str) -> str:
    try:
        text: str = json.loads(token)
    except ValueError:
        try:
            with warnings.catch_warnings(action="ignore"):  # an unknown escape is kept as it is
                text = ast.literal_eval(token)
        except SyntaxError:
            raise ValueError(f"{token[:80]} is not a valid string literal.") from None
    text.encode()  # an unpaired surrogate raises UnicodeEncodeError, which is a ValueError
    return text
