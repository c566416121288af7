"""The column types of a Dataset. All are dataclasses, so that a Dataset can be pickled."""

import copy
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

from aac_datasets.corpora.table import RowIndices
from aac_datasets.datasets.column_reader import ColumnReader

# The ids of the `FunctionColumn`s whose functions are on the current call stack.
_running_column_ids: ContextVar[tuple[int, ...]] = ContextVar("running_column_ids", default=())


class ReadRequest(NamedTuple):
    """The arguments of one read of `rows` of `dataset`."""

    dataset: Any
    rows: Sequence[int]
    reader: ColumnReader  # for the clips of `rows`
    caption_indices: Sequence[int] | None  # with flat captions, each row's index in its clip


class Column(Protocol):
    @property
    def is_online(self) -> bool:
        """Whether a value is computed on access, as opposed to being held in memory."""

    def read(self, request: ReadRequest) -> list[Any]: ...


@dataclass(frozen=True)
class TableColumn:
    """A column of the clip table. With `per_caption`, its lists are parallel to `captions`."""

    name: str
    per_caption: bool = False
    is_online = False

    def read(self, request: ReadRequest) -> list[Any]:
        values = request.reader.read_table_column(self.name)
        if request.caption_indices is None or not self.per_caption:
            return values
        pairs = zip(values, request.caption_indices, strict=True)
        return [clip_values[index : index + 1] for clip_values, index in pairs]


@dataclass(frozen=True)
class ConstantColumn:
    """The same value in every row."""

    value: str
    is_online = False

    def read(self, request: ReadRequest) -> list[Any]:
        return [self.value] * len(request.rows)


@dataclass(frozen=True)
class DerivedColumn:
    """The result of a `ColumnReader` method. `decodes` is set if it needs the audio samples."""

    method: Callable[[ColumnReader], list[Any]]
    is_online: bool = True
    decodes: bool = False

    def read(self, request: ReadRequest) -> list[Any]:
        # Look the method up by name, so that an override in a subclass is called.
        values: list[Any] = getattr(request.reader, self.method.__name__)()
        return values


@dataclass(frozen=True)
class ListColumn:
    """A user's values, one per row."""

    values: list[Any]
    is_preloaded_builtin: bool = False
    is_online = False

    def read(self, request: ReadRequest) -> list[Any]:
        # Copy, so that an in-place transform cannot modify the dataset.
        return [copy.deepcopy(self.values[row]) for row in request.rows]


@dataclass(frozen=True)
class FunctionColumn:
    """A user's function of (dataset, row)."""

    function: Callable[[Any, int], Any]
    is_online = True

    def read(self, request: ReadRequest) -> list[Any]:
        return self.compute_values(request.dataset, request.rows)

    def compute_values(self, dataset: Any, rows: Sequence[int]) -> list[Any]:
        token = _running_column_ids.set((*_running_column_ids.get(), id(self)))
        try:
            return [self.function(dataset, row) for row in rows]
        finally:
            _running_column_ids.reset(token)


def select_column_rows(column: Column, dataset: Any, rows: RowIndices) -> Column:
    """Return the `column` of `dataset` for a Dataset that has only its `rows`."""
    if isinstance(column, ListColumn):
        return replace(column, values=[column.values[row] for row in rows.tolist()])
    if isinstance(column, FunctionColumn):
        # The function may index its own data by row, so it still gets the original row.
        return FunctionColumn(partial(_compute_original_row, column, dataset, rows))
    return column


def _compute_original_row(
    column: FunctionColumn, dataset: Any, rows: RowIndices, _selected_dataset: Any, row: int
) -> Any:
    return column.compute_values(dataset, [int(rows[row])])[0]


def is_user_defined(column: Column | None) -> bool:
    """Return whether `column` holds a user's values.

    False while the column's function runs, so that it can read the file's `duration` or `sr`.
    """
    if isinstance(column, FunctionColumn):
        return id(column) not in _running_column_ids.get()
    return isinstance(column, ListColumn) and not column.is_preloaded_builtin
