"""Published lists of source ids without audio: FSD50K and the blacklists."""

from pathlib import Path

import pyarrow as pa

from aac_datasets.base.tables import Sheet, write_exact_csv
from aac_datasets.corpora.source_ids import normalize_source_id
from aac_datasets.corpora.split import Split
from aac_datasets.corpora.table import ClipTable, build_clip_columns


def read_fsd50k(split: Split) -> pa.Table:
    """Read the clip columns of an FSD50K `split`."""
    table = build_fsd50k_columns(split.get_file("clips").read_csv("fname"), split.subset)
    if "split" in table.column_names:  # dev.csv holds both train and val
        return table.filter(pa.compute.field("split") == split.subset)
    return table


def write_fsd50k(path: Path, table: ClipTable, description: str) -> None:
    """Write `table` to `path` in FSD50K's format, which has no field for `description`."""
    names = ["fname", *table.extra_column_names]
    write_exact_csv(path, names, zip(*map(table.values, names), strict=True))


def is_fsd50k_header(names: set[str]) -> bool:
    """Return whether the column `names` are those of an FSD50K ground truth file."""
    return {"fname", "labels", "mids"} <= names


def build_fsd50k_columns(csv_table: Sheet, subset: str) -> pa.Table:
    """Convert `csv_table`, in FSD50K's format, to the clip columns of `subset`."""
    extra_columns = {name: cells for name, cells in csv_table.columns.items() if name != "fname"}
    return _build_id_columns("fsd50k", subset, csv_table, "fname", "freesound", extra_columns)


def read_blacklist(split: Split) -> pa.Table:
    """Read the clip columns of a blacklist `split`, without its placeholder ids."""
    csv_table = split.get_file("ids").read_csv("id")
    table = _build_id_columns(
        "blacklist", split.subset, csv_table, "id", split.subset_manifest["source"], {}
    )
    return table.filter(table["source_id"].is_valid())


def parse_source_id(csv_table: Sheet, column: str, row: int, source: str) -> str | None:
    """Return the normalized `source` id at `row` and `column`. A DataError names its line."""
    try:
        return normalize_source_id(source, csv_table.columns[column][row])
    except ValueError as error:
        raise csv_table.make_error(
            row,
            f"{error}. If a spreadsheet changed it, format the column as "
            "text and export again. Leave the cell empty for a clip without an id.",
        ) from None


def _build_id_columns(
    corpus: str,
    subset: str,
    csv_table: Sheet,
    column: str,
    source: str,
    extra_columns: dict[str, list[str]],
) -> pa.Table:
    names = csv_table.columns[column]
    ids = [parse_source_id(csv_table, column, row, source) for row in range(len(names))]
    return build_clip_columns(
        corpus, subset, None, names, source=source, source_id=ids, extra_columns=extra_columns
    )
