"""Row and column indexing over a clip table: the part of a Dataset that reads values."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import pyarrow.compute as pc
from torch import Tensor
from torch.utils.data import Dataset

from aac_datasets.base.errors import validate_choice
from aac_datasets.corpora.table import ClipTable, RowIndices
from aac_datasets.datasets.column_reader import (
    OVERRIDABLE_COLUMNS,
    ClipSource,
    ColumnReader,
    OverridingColumnReader,
)
from aac_datasets.datasets.columns import (
    Column,
    DerivedColumn,
    ReadRequest,
    is_user_defined,
)
from aac_datasets.datasets.raw_data import RawDataCache
from aac_datasets.selection.availability import Availability

Item = dict[str, Any]
Transform = Callable[[Item], Any]


class RowDataset(Dataset[Any]):
    """A Dataset of dict items. `dataset[rows, columns]` computes only the named columns.

    Args:
        availability: The coverage and the removed clips of the selection.
        source: Reads the selected clips.
        columns: All columns, by name.
        column_names: The keys of an item.
        flat_captions: Have one row per caption instead of one per clip.
        transform: Applied to each complete item.
    """

    def __init__(
        self,
        availability: Availability,
        source: ClipSource,
        columns: Mapping[str, Column],
        column_names: Iterable[str],
        *,
        flat_captions: bool,
        transform: Transform | None,
    ) -> None:
        self.transform = transform
        self._is_subset = False
        self._raw_data_cache = RawDataCache()
        self._availability, self._source = availability, source
        self._columns, self._selected_names = dict(columns), list(column_names)
        self._caption_rows = _build_caption_rows(source.table) if flat_captions else None

    def __len__(self) -> int:
        return len(self.table) if self._caption_rows is None else self._caption_rows.shape[1]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        index, column = _split_key(key)
        rows = resolve_rows(index, len(self))
        result = self._get_values(rows, column)
        if self.transform is None or not isinstance(rows, int):
            return result
        is_item = column is None or (
            isinstance(column, list) and {*column} == {*self._selected_names}
        )
        return self.transform(result) if is_item else result

    def __getitems__(self, indices: Sequence[Any]) -> list[Any]:
        """Return the items of a DataLoader batch, reading each column once for all `indices`."""
        is_overridden = type(self).__getitem__ is not RowDataset.__getitem__
        if is_overridden or not all(type(index) is int for index in indices):
            return [self[index] for index in indices]
        rows = cast(list[int], resolve_rows(indices, len(self)))
        items = to_items(self._read_columns(rows, self._selected_names, is_batch=True), len(rows))
        return items if self.transform is None else list(map(self.transform, items))

    def get_item(self, index: Any = None, column: str | Iterable[str] | None = None) -> Any:
        """Return `dataset[index, column]` without applying `transform`.

        Args:
            index: An int, a slice, several ints or a boolean mask. None selects all rows.
            column: One name or several. None selects `column_names`.
        """
        return self._get_values(resolve_rows(index, len(self)), column)

    def at(self, index: Any = None, column: str | Iterable[str] | None = None) -> Any:
        """The name of `get_item` in aac-datasets 0.5."""
        return self.get_item(index, column)

    def _get_values(self, rows: int | list[int], column: str | Iterable[str] | None) -> Any:
        names = (
            [column]
            if isinstance(column, str)
            else self._selected_names
            if column is None
            else column
        )
        values = self._read_columns([rows] if isinstance(rows, int) else rows, names)
        if isinstance(rows, int):
            values = {name: each[0] for name, each in values.items()}
        return values[column] if isinstance(column, str) else values

    def read_window(self, index: int, start: float, duration: float) -> Tensor:
        """Decode only a window of a row's `audio`, as float32 of shape (channels, frames).

        Args:
            index: The row.
            start: Seconds from the start of the clip.
            duration: In seconds. The window is shorter if the clip ends first.
        """
        row = resolve_rows(index, len(self))
        if not isinstance(row, int):
            raise TypeError(f"A window is read from one row, not from {index!r}.")
        if "audio" in (overrides := self._get_overrides()):
            reader = self._create_request([row], overrides).reader
            return cast(OverridingColumnReader, reader).slice_window(start, duration)
        clip = row if self._caption_rows is None else int(self._caption_rows[0, row])
        return self._source.to_waveform(clip, self._source.decode(clip, start, duration))

    def _read_columns(
        self, rows: list[int], names: Iterable[str], is_batch: bool = False
    ) -> dict[str, list[Any]]:
        columns = {name: self._get_column(name) for name in names}
        decodes = any(isinstance(each, DerivedColumn) and each.decodes for each in columns.values())
        values: dict[str, list[Any]] = {name: [] for name in columns}
        overrides = self._get_overrides()
        # Decode one clip at a time, so that only the results stay in memory.
        for chunk in ([row] for row in rows) if decodes or "audio" in overrides else [rows]:
            request = self._create_request(chunk, overrides, decodes, is_batch)
            loaders = cast(OverridingColumnReader, request.reader).loaders if overrides else {}
            for name, column in columns.items():
                values[name] += loaders[name]() if name in loaders else column.read(request)
        return values

    def _get_overrides(self) -> dict[str, Column]:
        names = (name for name in OVERRIDABLE_COLUMNS if is_user_defined(self._columns.get(name)))
        return {name: self._columns[name] for name in names}

    def _create_request(
        self,
        rows: list[int],
        overrides: Mapping[str, Column],
        decodes: bool = False,
        is_batch: bool = False,
    ) -> ReadRequest:
        clips, captions = (
            (rows, None) if self._caption_rows is None else self._caption_rows[:, rows].tolist()
        )
        request = ReadRequest(
            self, rows, ColumnReader(self._source, clips, decodes, is_batch), captions
        )
        if not overrides:
            return request
        loaders = {name: partial(column.read, request) for name, column in overrides.items()}
        reader = OverridingColumnReader(self._source, clips, decodes, is_batch, loaders)
        return request._replace(reader=reader)

    def _get_column(self, name: str) -> Column:
        if name not in self._columns:
            validate_choice("column", name, self._columns)
        return self._columns[name]

    @property
    def table(self) -> ClipTable:
        return self._source.table

    @property
    def _row_clips(self) -> RowIndices:
        """Each row's index in `table`."""
        return np.arange(len(self)) if self._caption_rows is None else self._caption_rows[0]


def to_items(columns: Mapping[str, list[Any]], count: int) -> list[Item]:
    rows = zip(*columns.values(), strict=True) if columns else [()] * count
    return [dict(zip(columns, row, strict=True)) for row in rows]


def _build_caption_rows(table: ClipTable) -> RowIndices:
    """Return (clip index, caption index) per row, of shape (2, rows). A clip has at least 1 row."""
    counts = np.maximum(pc.list_value_length(table.column("captions")).to_numpy(), 1)
    clips = np.repeat(np.arange(len(table)), counts)
    return np.stack([clips, np.arange(len(clips)) - (np.cumsum(counts) - counts)[clips]])


def _split_key(key: Any) -> tuple[Any, Any]:
    """Split `key` into (rows, columns). A pair whose second part is no column name is two rows."""
    if isinstance(key, tuple) and len(key) == 2:
        rows, columns = key
        if isinstance(columns, Iterable) and not isinstance(columns, str | Tensor):
            columns = list(columns)
            if all(isinstance(name, str) for name in columns):
                return rows, columns
        elif columns is None or isinstance(columns, str):
            return rows, columns
    return key, None


def resolve_rows(index: Any, length: int) -> int | list[int]:
    """Convert `index` to one or several non-negative row indices below `length`."""
    if index is None or isinstance(index, slice):
        return list(range(length)[index or slice(None)])
    index = _to_python(index)
    if isinstance(index, str | bytes) or not isinstance(index, Iterable):
        return _resolve_row(index, length)
    values = [value if type(value) is int else _to_python(value) for value in index]
    if values and set(map(type, values)) == {int} and 0 <= min(values) <= max(values) < length:
        return values
    if not values or not all(type(value) is bool for value in values):
        return [_resolve_row(value, length) for value in values]
    if len(values) != length:
        raise IndexError(f"A mask needs one value for each of {length} rows, not {len(values)}.")
    return [row for row, is_kept in enumerate(values) if is_kept]


def _to_python(value: Any) -> Any:
    return value.tolist() if isinstance(value, Tensor | np.ndarray | np.generic) else value


def _resolve_row(value: Any, length: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        hint = f" For a column, write dataset[:, {value!r}]." if isinstance(value, str) else ""
        raise TypeError(
            f"Rows are given as an int, a slice, several ints or a mask, not as {value!r}.{hint}"
        )
    if not -length <= value < length:
        raise IndexError(f"Row {value} is out of range for a dataset of {length} rows.")
    return value % length
