"""Read users' text, CSV and JSON files in their common variants, and write tables."""

from aac_datasets.base.tables.reading import (
    NoHeaderError,
    find_header,
    parse_user_sheet,
    read_user_sheet,
)
from aac_datasets.base.tables.sheet import Sheet, build_sheet, escape_list_cell, iter_csv_rows
from aac_datasets.base.tables.spec import CAPTION_COLUMN, Table, read_text
from aac_datasets.base.tables.writing import (
    align_columns,
    escape_formula_guard,
    write_csv,
    write_exact_csv,
)

__all__ = [
    "CAPTION_COLUMN",
    "NoHeaderError",
    "Sheet",
    "Table",
    "align_columns",
    "build_sheet",
    "escape_formula_guard",
    "escape_list_cell",
    "find_header",
    "iter_csv_rows",
    "parse_user_sheet",
    "read_text",
    "read_user_sheet",
    "write_csv",
    "write_exact_csv",
]
