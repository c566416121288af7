"""The base class of all Datasets: properties, column editing and exports."""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import pandas as pd

from aac_datasets.base.environment import disable_gc
from aac_datasets.base.errors import UsageError
from aac_datasets.datasets.column_reader import (
    ColumnReader,
)
from aac_datasets.datasets.columns import (
    Column,
    DerivedColumn,
    FunctionColumn,
    ListColumn,
    TableColumn,
    is_user_defined,
)
from aac_datasets.datasets.export import (
    build_hf_dataset,
    build_removals_frame,
    get_preview_rows,
    render_html_table,
)
from aac_datasets.datasets.row_access import Item, to_items
from aac_datasets.datasets.row_access import Transform as Transform
from aac_datasets.datasets.subsets import SelectableDataset
from aac_datasets.selection.availability import Coverage

if TYPE_CHECKING:
    import datasets

LoadFunction = Callable[[Any, int], Any]


class AACDataset(SelectableDataset):
    """A Dataset of dict items. `dataset[rows, columns]` computes only the named columns.

    `RowDataset` has the constructor and the indexing, and `SelectableDataset` the subsets.
    """

    # Properties

    @property
    def coverage(self) -> Coverage:
        """How many of the selected clips are present, as audio or in the embedding cache."""
        return self._availability.coverage

    @property
    def clip_list_hash(self) -> str:
        """A SHA-256 that is equal for datasets with the same clips. Report it with a score."""
        return self.table.compute_clip_list_hash()

    @property
    def removed(self) -> pd.DataFrame:
        """The clips that filters removed, each with the reason."""
        return build_removals_frame(self._availability.removals)

    @property
    def sr(self) -> int | None:
        """The sample rate of `audio` in Hz; None if it may differ between clips."""
        overrides, source = self._get_overrides().keys(), self._source
        if source.target_sr and "audio" not in overrides:
            return source.target_sr
        return None if overrides - {"audio"} else source.target_sr or source.native_sr

    @property
    def flat_captions(self) -> bool:
        return self._caption_rows is not None

    @property
    def num_rows(self) -> int:
        return len(self)

    @property
    def num_columns(self) -> int:
        return len(self._selected_names)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.num_columns

    # Columns

    @property
    def column_names(self) -> list[str]:
        """The keys of an item. Set it to any of `all_columns`."""
        return list(self._selected_names)

    @column_names.setter
    def column_names(self, names: Iterable[str]) -> None:
        names = [names] if isinstance(names, str) else list(dict.fromkeys(names))
        for name in names:
            self._get_column(name)
        self._selected_names = names

    @property
    def all_columns(self) -> list[str]:
        return list(self._columns)

    def has_column(self, column: str) -> bool:
        return column in self._columns

    def has_raw_column(self, column: str) -> bool:
        """Return whether `column` exists and is held in memory."""
        return self.has_column(column) and not self._columns[column].is_online

    def has_post_column(self, column: str) -> bool:
        """Return whether `column` exists and is computed on access."""
        return self.has_column(column) and self._columns[column].is_online

    @property
    def raw_data(self) -> dict[str, list[Any]]:
        """A read-only `to_dict()`. It is cached, so it can be indexed once per item."""
        return self._raw_data_cache.get_data(self, self._columns, self._source, self._caption_rows)

    def add_raw_column(
        self, column_name: str, column_data: Iterable[Any], allow_replace: bool = False
    ) -> None:
        """Add an in-memory column. Items include it only once it is in `column_names`.

        Args:
            column_name: The name of the column.
            column_data: One value per row.
            allow_replace: Replace an existing column of that name, instead of raising.
        """
        values = list(column_data)
        if len(values) != len(self):
            raise UsageError(f"{column_name!r} has {len(values)} values for {len(self)} rows.")
        self._add_column(column_name, ListColumn(values), allow_replace)

    def add_online_column(
        self, column: str, load_fn: LoadFunction, allow_replace: bool = False
    ) -> None:
        """Add a column that `load_fn(dataset, row)` computes on access.

        If it replaces `audio` or `audio_metadata`, then `sr`, `duration`, `num_frames`,
        `num_channels` and `log_mel` are derived from it. Inside `load_fn` they still describe
        the file.

        Args:
            column: The name of the column.
            load_fn: Returns the value of one row.
            allow_replace: Replace an existing column of that name, instead of raising.
        """
        self._add_column(column, FunctionColumn(load_fn), allow_replace)

    def add_online_columns(
        self, post_columns_fns: Mapping[str, LoadFunction], allow_replace: bool = False
    ) -> None:
        """Call `add_online_column` for each (name, function) of `post_columns_fns`."""
        for column, load_fn in post_columns_fns.items():
            self.add_online_column(column, load_fn, allow_replace)

    def preload_online_column(self, column: str, allow_replace: bool = False) -> None:
        """Compute `column` for every row, and store the values in memory under the same name.

        `allow_replace` is accepted for aac-datasets 0.7, and has no effect.
        """
        is_builtin = not is_user_defined(self._get_column(column))
        self._add_column(
            column, ListColumn(self.get_item(None, column), is_builtin), allow_replace=True
        )

    def remove_column(self, column: str) -> None:
        """Remove `column` from `all_columns` and `column_names`."""
        self._get_column(column)
        self._columns = {name: each for name, each in self._columns.items() if name != column}
        self._selected_names = [name for name in self._selected_names if name != column]

    def rename_column(self, old_column: str, new_column: str, allow_replace: bool = False) -> None:
        """Rename `old_column`. An existing `new_column` is an error unless `allow_replace`."""
        renamed = [new_column if name == old_column else name for name in self._selected_names]
        self._add_column(
            new_column, self._get_column(old_column), allow_replace or old_column == new_column
        )
        if old_column != new_column:
            self.remove_column(old_column)
        self.column_names = renamed

    def _add_column(self, name: str, column: Column, allow_replace: bool) -> None:
        if name in self._columns and not allow_replace:
            raise UsageError(f"The column {name!r} exists. Pass allow_replace=True to replace it.")
        self._columns = self._columns | {name: column}
        # WavCaps' duration is a column of its metadata, which describes the file.
        if name in ("audio", "audio_metadata") and is_user_defined(column):
            stale = [key for key, each in self._columns.items() if each == TableColumn("duration")]
            self._columns |= dict.fromkeys(stale, DerivedColumn(ColumnReader.read_duration))

    # Exports

    @disable_gc()
    def to_dict(self, load_online_values: bool = False) -> dict[str, list[Any]]:
        """Return the in-memory columns as lists, including those not in `column_names`.

        Args:
            load_online_values: Also compute the columns that are read on access, such as `audio`.
        """
        names = [n for n, c in self._columns.items() if load_online_values or not c.is_online]
        return self._read_columns(list(range(len(self))), names)

    @disable_gc()
    def to_list(self, load_online_values: bool = False) -> list[Item]:
        """Return `to_dict(load_online_values)` as one dict per row."""
        return to_items(self.to_dict(load_online_values), len(self))

    @disable_gc()
    def to_pandas(self, load_online_values: bool = False) -> pd.DataFrame:
        """Return `to_dict(load_online_values)` as a DataFrame."""
        columns = self.to_dict(load_online_values)
        return pd.DataFrame({name: pd.Series(values) for name, values in columns.items()})

    def to_hf_dataset(self, load_online_values: bool = False) -> "datasets.Dataset":
        """Return `to_dict(load_online_values)` as a Hugging Face Dataset. Needs the extra `hf`."""
        return build_hf_dataset(lambda: self.to_dict(load_online_values), self.table)

    def _repr_html_(self) -> str:
        """Show the in-memory columns of the first and last rows in a notebook."""
        online = [name for name in self._selected_names if self._columns[name].is_online]
        in_memory = [name for name in self._selected_names if name not in online]
        in_memory.sort(key=lambda name: name != "fname")
        notes = [f"{self.coverage} clips are here."] if self.table.has_audio else []
        notes += [f"Read on access, and not shown: {', '.join(online)}."] if online else []
        columns = self._read_columns(get_preview_rows(len(self)), in_memory)
        return render_html_table(repr(self), len(self), columns, " ".join(notes))
