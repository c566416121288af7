"""The clip table: one row per clip, the common representation of every corpus.

Every table has these columns, followed by corpus-specific ones:

    key        "<corpus>/<path>", the clip's identifier in caches and exclusions
    path       POSIX path of the audio, relative to the table's root; null if there is no audio
    fname      the clip's file name in the corpus
    subset     the published split
    captions   a list of strings
    source     the site of the recording: youtube, freesound, bbc, soundbible or tau
    source_id  the recording's id on that site; null if unknown
    duration   seconds; null if the metadata has none

The columns are Arrow arrays, so a large table can be memory-mapped and has no Python objects for
DataLoader workers to copy. A selection is an array of row indices into the same columns.
"""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from aac_datasets.base.errors import DataError
from aac_datasets.corpora.media import IMAGES

COMMON_COLUMNS = ("key", "path", "fname", "subset", "captions", "source", "source_id", "duration")
USER_CORPUS = "folder"  # the corpus name of user data, as stored in keys and pairs files
STRING_LIST = pa.list_(pa.string())
_CURRENT_DIRECTORY = Path()

RowIndices = NDArray[np.intp]
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class MappedColumns:
    """Columns in an Arrow file. Only the path is pickled, so processes share one memory map."""

    path: Path

    def load(self) -> pa.Table:
        try:
            return pa.ipc.open_file(pa.memory_map(str(self.path))).read_all()
        except (OSError, pa.ArrowException) as error:
            raise DataError(
                f"The table cache {self.path} is missing or damaged. Open the dataset again."
            ) from error


@dataclass(frozen=True, eq=False)
class ClipTable:
    """An immutable view of selected rows of one corpus.

    Attributes:
        corpus: A key of `CORPORA`, or `USER_CORPUS`.
        name: The SPEC of this table, for messages.
        root: The directory that the `path` column is relative to.
        parts: The columns of each split.
        rows: Indices of the selected rows of `base_table`. None selects all.
        listing_hash: Content hash of the user's CSV, which identifies a directory after a move.
    """

    corpus: str
    name: str
    root: Path
    parts: tuple[pa.Table | MappedColumns, ...] = field(repr=False)
    rows: RowIndices | None = field(default=None, repr=False)
    listing_hash: str | None = None

    @cached_property
    def base_table(self) -> pa.Table:
        """All rows of `parts`, selected or not."""
        tables = [part.load() if isinstance(part, MappedColumns) else part for part in self.parts]
        return pa.concat_tables(tables, promote_options="default")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "base_table"}

    def __len__(self) -> int:
        return int(self.base_table.num_rows) if self.rows is None else len(self.rows)

    @property
    def column_names(self) -> list[str]:
        return list(self.base_table.column_names)

    @property
    def extra_column_names(self) -> list[str]:
        """The corpus-specific columns: those not in `COMMON_COLUMNS`."""
        return [name for name in self.column_names if name not in COMMON_COLUMNS]

    @property
    def row_indices(self) -> RowIndices:
        """The index of each clip in `base_table`."""
        return np.arange(len(self)) if self.rows is None else self.rows

    @property
    def is_user_data(self) -> bool:
        """Whether the clips come from a user's directory or table, not a published corpus."""
        return self.corpus == USER_CORPUS

    @property
    def has_audio(self) -> bool:
        """False for lists of captions or ids, which have no audio paths."""
        return bool(self.base_table.column("path").null_count == 0)

    @property
    def has_images(self) -> bool:
        """Whether the files are images, according to the suffixes of the first and the last."""
        rows = (0, len(self) - 1) if len(self) else ()
        return bool(rows) and all(IMAGES.matches(self.value("path", row) or "") for row in rows)

    @property
    def noun(self) -> str:
        """The word for one row in messages: "image" or "clip"."""
        return "image" if self.has_images else "clip"

    def column(self, name: str) -> pa.ChunkedArray:
        """Return the selected rows of the column `name`."""
        values = self.base_table.column(name)
        if self.rows is None:
            return values
        # Prefer `filter`: Arrow's `take` first concatenates all the chunks.
        can_filter = values.num_chunks > 1 and bool((self.rows[1:] > self.rows[:-1]).all())
        if not can_filter:
            return values.take(self.rows)
        mask = np.zeros(len(values), dtype=bool)
        mask[self.rows] = True
        return values.filter(mask)

    def values(self, name: str) -> list[Any]:
        """Return the column `name` as Python objects."""
        return list(self.column(name).to_pylist())

    def value(self, name: str, row: int) -> Any:
        """Return the cell of the column `name` at index `row` of the selection."""
        return self.base_table.column(name)[row if self.rows is None else self.rows[row]].as_py()

    def to_frame(self, *names: str) -> pd.DataFrame:
        """Return the columns `names`, by default all, as a DataFrame."""
        columns = {name: self.column(name) for name in names or self.column_names}
        frame: pd.DataFrame = pa.table(columns).to_pandas()
        return frame

    def take(self, rows: RowIndices | Mask) -> Self:
        """Select `rows`, given as indices or as a boolean mask, without copying any column."""
        if rows.dtype == bool and len(rows) == len(self) and rows.all():
            return self
        indices = np.flatnonzero(rows) if rows.dtype == bool else rows.astype(np.intp)
        view = replace(self, rows=indices if self.rows is None else self.rows[indices])
        vars(view)["base_table"] = self.base_table  # avoids mapping the files again
        return view

    def isin(self, name: str, values: Collection[str | bytes] | pa.Array | pa.ChunkedArray) -> Mask:
        """Return a mask of the clips whose column `name` has one of `values`."""
        if not isinstance(values, pa.Array | pa.ChunkedArray):
            values = pa.array(list(values), pa.binary())
        is_in = pc.is_in(self.column(name), values, skip_nulls=True)
        return np.array(is_in.to_numpy(), dtype=bool)

    def get_audio_path(self, row: int) -> str:
        """Return `root / path` of the clip at index `row`."""
        return self._prepend_root([self.value("path", row)])[0]

    def get_audio_paths(self) -> list[str]:
        """Return `root / path` of every clip."""
        return self._prepend_root(self.values("path"))

    def compute_clip_list_hash(self) -> str:
        """Return the SHA-256 of the sorted file stems, one per line, so formats hash equal."""
        stems = remove_suffixes(self.column("fname"))
        return hashlib.sha256(join_lines(stems.take(pc.sort_indices(stems)))).hexdigest()

    def _prepend_root(self, paths: list[str]) -> list[str]:
        """Join as strings: `root / path` is too slow for every clip of every batch."""
        prefix = "" if self.root == _CURRENT_DIRECTORY else f"{self.root}/"
        return [path if path[0] == "/" or path[1:3] == ":/" else prefix + path for path in paths]


def build_clip_columns(
    corpus: str,
    subset: str,
    audio_directory: str | None,
    file_names: Sequence[str] | pa.Array,
    *,
    captions: Sequence[Sequence[str]] | pa.Array | None = None,
    source: str | Sequence[str | None] | None = None,
    source_id: Sequence[str | None] | pa.Array | None = None,
    duration: Sequence[float | None] | pa.Array | None = None,
    extra_columns: Mapping[str, Any] | None = None,
) -> pa.Table:
    """Build the columns of one split, which form one of `ClipTable.parts`.

    Args:
        corpus: The prefix of each key.
        subset: The name of the split.
        audio_directory: POSIX path relative to the root: "" for the root itself, None if the rows
            have no audio.
        file_names: One per clip, relative to `audio_directory`.
        captions: The captions of each clip. Default: none.
        source: The site of all clips, or of each.
        source_id: Each clip's id on that site.
        duration: Each clip's duration in seconds.
        extra_columns: Corpus-specific columns, by name.
    """
    row_count, names = len(file_names), pa.array(file_names, pa.string())

    def broadcast(values: Any, data_type: pa.DataType) -> pa.Array:
        if values is None or isinstance(values, str):
            return pa.repeat(pa.scalar(values, data_type), row_count)
        return pa.array(values, data_type)

    path = pc.binary_join_element_wise(audio_directory, names, "/") if audio_directory else names
    zero_offsets = np.zeros(row_count + 1, np.int32)
    no_captions = pa.ListArray.from_arrays(zero_offsets, pa.array([], pa.string()))
    common_columns = {
        "key": pc.binary_join_element_wise(corpus, path, "/"),
        "path": broadcast(None, pa.string()) if audio_directory is None else path,
        "fname": names,
        "subset": broadcast(subset, pa.string()),
        "captions": no_captions if captions is None else broadcast(captions, STRING_LIST),
        "source": broadcast(source, pa.string()),
        "source_id": broadcast(source_id, pa.string()),
        "duration": broadcast(duration, pa.float64()),
    }
    return pa.table(common_columns | dict(extra_columns or {}))


def set_column(columns: pa.Table, name: str, values: pa.Array) -> pa.Table:
    """Return `columns` with the column `name` replaced by `values`, or appended."""
    if name not in columns.column_names:
        return columns.append_column(name, values)
    return columns.set_column(columns.column_names.index(name), name, values)


def remove_suffixes(names: pa.Array | pa.ChunkedArray) -> pa.ChunkedArray:
    """Return each of `names` without its last suffix."""
    return pc.list_element(pc.split_pattern(names, ".", max_splits=1, reverse=True), 0)


def join_lines(texts: pa.ChunkedArray) -> memoryview:
    """Return `texts` as UTF-8, each followed by a line feed."""
    terminated = pa.concat_arrays([*texts.chunks, pa.array([""])])
    single_list = pa.LargeListArray.from_arrays([0, len(terminated)], terminated)
    return memoryview(pc.binary_join(single_list, "\n")[0].as_buffer())
