"""Read a DataFrame by the rules of a user's table, and recognize a corpus's exported clips."""

import json
import posixpath
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from aac_datasets.base.errors import UsageError
from aac_datasets.base.tables import Table
from aac_datasets.corpora.registry import CORPORA, read_splits
from aac_datasets.corpora.segments import has_segments
from aac_datasets.corpora.split import AudioLayout, Split
from aac_datasets.corpora.table import STRING_LIST, ClipTable, set_column
from aac_datasets.corpora.user_data import parse_table
from aac_datasets.corpora.user_tables import NAME_COLUMNS, strip_cell

FRAME_NAME = "DataFrame"
_EXPORT_MARKERS = {"key", "fpath", "fname"}  # the columns that identify `Dataset.to_pandas()`
_DERIVED_COLUMNS = ["key", "dataset", "subset", "index", "is_on_disk", "embedding_length"]
_SIGNAL_COLUMNS = ("audio", "embedding", "log_mel")
_LAYOUT_PATTERN = re.compile(r"/audio_(\d+)Hz/.*\.(\w+)$")


def read_frame(
    frame: pd.DataFrame, options: Table | None = None
) -> tuple[ClipTable, tuple[Split, ...]]:
    """Return the clips of `frame`, and their splits if they are clips of one corpus.

    Rows from the `to_pandas()` of a corpus's Dataset keep the corpus's keys, with the captions
    of `frame`. Any other row is user data.

    Args:
        frame: Has the columns of a user's table. A named index counts as a column.
        options: Column roles and the audio directory, which by default is the working directory.
    """
    frame = _normalize_frame(frame)
    options, cells, corpus, root = options or Table(FRAME_NAME), frame, "", ""
    if set(frame.columns) >= _EXPORT_MARKERS:
        cells = frame.drop(columns=_DERIVED_COLUMNS, errors="ignore")
        origins = set(map(_get_origin, frame["key"], frame["fpath"]))
        is_renamed = options != Table(FRAME_NAME) or frame.columns.isin(NAME_COLUMNS).any()
        if len(origins) == 1 and not is_renamed:
            corpus, root = origins.pop()
    if corpus:  # the names and the root that gave the keys, so that a cache has them
        paths = [str(path).removeprefix(root) for path in frame["fpath"]]
        cells = cells.drop(columns=["fname", "fpath"]).assign(file_name=paths)
        options = Table(FRAME_NAME, audio_directory=Path(root).absolute())
    table = replace(parse_table(options, serialize_frame(cells)), name=FRAME_NAME)
    if corpus not in CORPORA or has_segments(table):
        return table, ()
    subsets = set(frame["subset"]) if "subset" in frame.columns else set()
    return _restore_corpus(table, corpus, Path(root), subsets) or (table, ())


def serialize_frame(frame: pd.DataFrame) -> str:
    """Return `frame` as JSON records for the table reader. Unlike `to_json`, floats stay exact."""
    records = _normalize_frame(frame).rename(columns=str).to_dict("records")
    return json.dumps(records, default=_to_json_value)


def split_frame_by_origin(frame: pd.DataFrame) -> list[pd.DataFrame]:
    """Split concatenated results of `to_pandas()` into one frame per corpus and root."""
    if not set(frame.columns) >= _EXPORT_MARKERS or not frame.columns.is_unique:
        return [frame]
    origins = pd.Series(list(map(_get_origin, frame["key"], frame["fpath"])), dtype=object)
    codes, distinct_origins = pd.factorize(origins)
    if len(distinct_origins) < 2:
        return [frame]
    return [frame[codes == code].dropna(axis=1, how="all") for code in range(len(distinct_origins))]


def _normalize_frame(frame: pd.DataFrame) -> pd.DataFrame:
    """Validate `frame`, and return it with its named index levels as columns."""
    if not len(frame):
        raise UsageError("The DataFrame has no rows. Check the condition that selected them.")
    if repeated := list(frame.columns[frame.columns.duplicated()]):
        raise UsageError(f"The DataFrame has two columns named {repeated[0]!r}. Rename one.")
    for name in _SIGNAL_COLUMNS:
        if name in frame.columns and any(getattr(cell, "ndim", 0) for cell in frame[name]):
            raise UsageError(
                f"The DataFrame's column {name!r} holds arrays, which would be ignored: audio is "
                "read from the files. Drop that column, or save its values as files and list those."
            )
    index_names = [name for name in frame.index.names if name and name not in frame.columns]
    return frame.reset_index(index_names) if index_names else frame


def _to_json_value(value: Any) -> Any:
    if value is pd.NA or value is pd.NaT:
        return None
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _get_origin(key: object, audio_path: object) -> tuple[str, str]:
    """Return (corpus, root) of an exported row. Both are "" if the path is not that of `key`."""
    corpus, _, path = str(key).partition("#t=")[0].partition("/")
    if not path or not f"/{audio_path}".endswith(f"/{path}"):
        return "", ""
    return corpus, str(audio_path).removesuffix(path)


def _restore_corpus(
    table: ClipTable, corpus: str, root: Path, subsets: set[str]
) -> tuple[ClipTable, tuple[Split, ...]] | None:
    """Look up the clips of `table` in the metadata of `corpus`, preferably in its `subsets`."""
    keys = [f"{corpus}/{path}" for path in table.values("path")]
    for splits in _iter_candidate_splits(corpus, root, keys, subsets):
        version = splits[0].version
        prefix = (
            corpus if version == CORPORA[corpus].resolve_version(None) else f"{corpus}@{version}"
        )
        published = read_splits(splits, f"{prefix}:{'+'.join(split.subset for split in splits)}")
        rows = pc.index_in(pa.array(keys), published.column("key"))
        if rows.null_count:
            continue
        columns = published.base_table.take(published.row_indices[rows.to_numpy()])
        for name in ("source", "source_id"):
            columns = set_column(columns, name, pc.coalesce(table.column(name), columns[name]))
        added_names = [
            name
            for name in table.extra_column_names
            if name not in columns.column_names and not name.startswith("csv_")
        ]
        for name in added_names:
            columns = set_column(columns, name, table.column(name))
        # The reader strips cells, so unedited captions are taken as they were published.
        pairs = zip(columns["captions"].to_pylist(), table.values("captions"), strict=True)
        captions = [old if list(map(strip_cell, old)) == new else new for old, new in pairs]
        columns = set_column(columns, "captions", pa.array(captions, STRING_LIST))
        return replace(published, parts=(columns,), rows=None), tuple(splits)
    return None


def _iter_candidate_splits(
    corpus: str, root: Path, keys: list[str], preferred_subsets: set[str]
) -> Iterator[list[Split]]:
    """For each version with metadata under `root`, yield splits that cover `keys`' directories."""
    directories = {root / posixpath.dirname(key.partition("/")[2]) for key in keys}
    match = _LAYOUT_PATTERN.search(keys[0])
    layout = AudioLayout(int(match[1]), match[2]) if match else AudioLayout()
    default_version = CORPORA[corpus].resolve_version(None)
    for version in dict.fromkeys([default_version, *CORPORA[corpus].versions]):
        splits: list[Split] = []
        subsets = CORPORA[corpus].list_subsets(version)
        for subset in sorted(subsets, key=lambda name: name not in preferred_subsets):
            split = Split(corpus, subset, version, root, layout)
            has_metadata = all(file.path.is_file() for file in split.list_metadata_files())
            is_new = all(split.audio_path != other.audio_path for other in splits)
            is_needed = split.audio_path in directories and (is_new or subset in preferred_subsets)
            if has_metadata and is_needed:
                splits.append(split)
        if splits:
            yield splits
