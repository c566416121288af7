"""Write tables as CSV files, or as aligned lines for a terminal."""

import csv
import re
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from pathlib import Path

from aac_datasets.base.files import write_atomically

# Text that a spreadsheet evaluates as a formula. It includes "-ab_30.flac", but not a number.
_FORMULA = re.compile(r"( *)('*(?:[=+@\t\r]|-(?!(?:0|[1-9][0-9]*)(?:\.[0-9]+)?\Z)))")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Write `header` and `rows` to `path` atomically, as UTF-8 that is safe in a spreadsheet.

    A cell that would be evaluated as a formula gets a leading apostrophe (the formula guard), which
    `read_user_sheet` removes.
    """
    write_exact_csv(
        path, map(_add_formula_guard, header), (map(_add_formula_guard, row) for row in rows)
    )


def write_exact_csv(path: Path, header: Iterable[object], rows: Iterable[Iterable[object]]) -> None:
    """As `write_csv`, without formula guards: for a format that another tool defines."""
    with (
        write_atomically(path) as temporary,
        temporary.open("w", encoding="utf-8", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(header)
        writer.writerows(rows)


def _add_formula_guard(cell: object) -> object:
    match = _FORMULA.match(cell) if isinstance(cell, str) else None
    return f"{match[1]}'{match.string[match.end(1) :]}" if match else cell


def escape_formula_guard(cell: str) -> str:
    """Double a leading apostrophe of `cell` that would be read as a guard. For exact CSVs."""
    return cell if remove_formula_guard(cell) == cell else str(_add_formula_guard(cell))


def remove_formula_guard(cell: str) -> str:
    """Remove the apostrophe that `write_csv` added to `cell`, if any."""
    match = _FORMULA.match(cell)
    return cell.replace("'", "", 1) if match and match[2][0] == "'" else cell


def align_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Format `rows` as lines: column 0 left-aligned, the others right. Rows may be shorter."""
    first_width, *widths = (max(map(len, column)) for column in zip_longest(*rows, fillvalue=""))
    return [
        "  ".join([name.ljust(first_width), *map(str.rjust, cells, widths)]).rstrip()
        for name, *cells in rows
    ]
