"""Subsets of a Dataset: selection, splits, look-up by name, and conversion to a SPEC's clips."""

import copy
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from aac_datasets.audio import CLIP_SUFFIXES
from aac_datasets.base.environment import PathLike
from aac_datasets.base.errors import UsageError, format_names
from aac_datasets.base.file_names import FileNameIndex
from aac_datasets.corpora.segments import get_clip_names
from aac_datasets.corpora.table import STRING_LIST, ClipTable, RowIndices, set_column
from aac_datasets.datasets.columns import (
    TableColumn,
    is_user_defined,
    select_column_rows,
)
from aac_datasets.datasets.raw_data import RawDataCache
from aac_datasets.datasets.row_access import RowDataset, resolve_rows
from aac_datasets.overlap.leakage import ClipList
from aac_datasets.overlap.splitting import assign_folds, choose_held_out
from aac_datasets.selection.availability import Coverage
from aac_datasets.selection.in_memory import InMemoryClips, Usage

log = logging.getLogger(__name__)

# Where a Dataset is a SPEC, these are read from the clip table and the files, not from its columns.
_IDENTITY_COLUMNS = ("key", "fpath", "source", "source_id", "start", "end")
_ALIAS_COLUMNS = ("source", "start", "end")  # built in, with other names in the clip table
_SIGNAL_COLUMNS = ("audio", "sr", "log_mel", "embedding")


class SelectableDataset(RowDataset):
    """Adds the methods that return Datasets of some of the rows. It is a `ClipProvider`."""

    def select(self, indices: Any) -> Self:
        """Return a Dataset of the same class with the rows `indices`, in that order.

        It keeps the transform, the options and the added columns, and reads no audio. The function
        of an online column is still called with the original Dataset and row.

        Args:
            indices: A slice, several ints or a boolean mask, as a list, array, tensor or Series.
        """
        resolved = resolve_rows(indices, len(self))
        if isinstance(resolved, int):
            raise TypeError(f"select takes several rows. For one, write select([{resolved}]).")
        rows, subset, original = np.array(resolved, np.intp), copy.copy(self), copy.copy(self)
        clips = rows
        if self._caption_rows is not None:
            row_clips, clips = pd.factorize(self._caption_rows[0, rows])
            subset._caption_rows = np.stack([row_clips, self._caption_rows[1, rows]])
        source = subset._source = self._source.take(clips)
        is_present = source.on_disk | (not source.table.has_audio)
        is_present |= False if source.embeddings is None else source.embeddings.is_cached
        subset._availability = replace(
            self._availability,
            table=source.table,
            on_disk=source.on_disk,
            coverage=Coverage(int(is_present.sum()), len(clips)),
        )
        subset._columns = {
            name: select_column_rows(each, original, rows) for name, each in self._columns.items()
        }
        subset._is_subset, subset._raw_data_cache = True, RawDataCache()
        vars(subset).pop("_name_index", None)
        return subset

    def filter(self, predicate: Callable[[Mapping[str, Any]], object]) -> Self:
        """Return a Dataset of the rows for which `predicate(item)` is true.

        Args:
            predicate: Gets an item with `all_columns`, before `transform`. A column is read only
                if it is accessed, so a condition on metadata decodes no audio.
        """
        names = list(self._columns)
        read_column = cache(partial(self.get_item, None))

        def read_cell(name: str, row: int) -> Any:
            is_online = self._get_column(name).is_online
            return self.get_item(row, name) if is_online else read_column(name)[row]

        rows = range(len(self))
        return self.select([row for row in rows if predicate(_LazyItem(names, read_cell, row))])

    def split_by_source(self, fraction: float = 0.1, seed: int = 0) -> tuple[Self, Self]:
        """Return (training, validation) Datasets that share no source id, file or identical audio.

        A user's files are decoded once, to find identical audio.

        Args:
            fraction: The approximate part of the clips for validation, between 0 and 1.
            seed: Determines the split, regardless of the order of the rows.
        """
        is_held_out = choose_held_out(self._build_clip_list(), fraction, seed)[self._row_clips]
        return self.select(~is_held_out), self.select(is_held_out)

    def split_into_folds(self, fold_count: int = 5, seed: int = 0) -> list[tuple[Self, Self]]:
        """Return `fold_count` pairs like `split_by_source`'s. Each row is held out in one."""
        folds = assign_folds(self._build_clip_list(), fold_count, seed)[self._row_clips]
        return [(self.select(folds != k), self.select(folds == k)) for k in range(fold_count)]

    def find_rows(self, file_names: PathLike | Iterable[PathLike]) -> list[int]:
        """Return the rows of one or several `file_names`. An unknown name raises `UsageError`.

        A name is a row's `fname`, `fpath` or `key`, or a segment's `NAME#t=START,END`. Its suffix
        and directories may be omitted if that is unambiguous. A file has a row per segment and,
        with `flat_captions`, per caption.
        """
        names = [file_names] if isinstance(file_names, str | os.PathLike) else file_names
        return [row for name in names for row in self._name_index.find_rows(str(name))]

    def get_by_name(self, file_name: PathLike, column: str | Iterable[str] | None = None) -> Any:
        """Return `dataset[row, column]` for the only row of `file_name`. See `find_rows`."""
        rows = self.find_rows(file_name)
        if len(rows) > 1:
            raise UsageError(f"{str(file_name)!r} has {len(rows)} rows. find_rows lists them.")
        return self[rows[0]] if column is None else self[rows[0], column]

    @cached_property
    def _name_index(self) -> "_RowNameIndex":
        return _RowNameIndex(self.table, self._row_clips)

    def _build_clip_list(self) -> ClipList:
        self._validate_as_spec("ids")
        clip_list, embeddings = (
            ClipList.from_table(self.table, self.table.root),
            self._source.embeddings,
        )
        if embeddings is None or clip_list.is_published:
            return clip_list
        file_hashes = [digest.decode() for digest in embeddings.rows["hash"].tolist()]
        return clip_list.attach_hashes(file_hashes, embeddings.sample_hashes)

    def _export_clips(self, rows: RowIndices, usage: Usage) -> InMemoryClips:
        """Return the clips and captions of `rows`, for use as a SPEC. See `ClipProvider`."""
        self._validate_as_spec(usage)
        table, clips = self.table, self._row_clips[rows]
        if usage == "ids":
            table, is_edited = table.take(np.unique(clips)), False
        else:
            caption_indices = (
                0 * rows if self._caption_rows is None else self._caption_rows[1, rows]
            )
            _validate_distinct_rows(table, clips, caption_indices)
            is_edited = any(map(self._is_replaced, ("captions", "caption_tasks")))
            needs_merging = is_edited or self._caption_rows is not None
            table = self._merge_captions(rows) if needs_merging else table.take(clips)
        is_filtered = any(
            len(each.clips) and each.reason != "no audio" for each in self._availability.removals
        )
        is_complete = not self._is_subset and np.array_equal(rows, np.arange(len(self)))
        cache_directory = (
            None if self._source.embeddings is None else self._source.embeddings.folder
        )
        equals_spec = is_complete and not (is_edited or is_filtered)
        return InMemoryClips(table, self._availability.splits, equals_spec, cache_directory)

    def _is_replaced(self, name: str) -> bool:
        """Whether the user added the column `name`, or renamed a table column to `name`."""
        column = self._columns.get(name)
        is_renamed = isinstance(column, TableColumn) and column.name != name
        return is_user_defined(column) or (is_renamed and name not in _ALIAS_COLUMNS)

    def _merge_captions(self, rows: RowIndices) -> ClipTable:
        request = self._create_request(rows.tolist(), {})

        def read_column(name: str) -> list[Any]:
            column = self._columns.get(name) or TableColumn(name, per_caption=True)
            return column.read(request)

        tasks = read_column("caption_tasks") if "caption_tasks" in self.table.column_names else None
        return _merge_rows(self.table, self._row_clips[rows], read_column("captions"), tasks)

    def _validate_as_spec(self, usage: Usage) -> None:
        """Raise if a function that has this `usage` would ignore a change to the items."""
        names = list(_IDENTITY_COLUMNS)
        if usage == "audio":
            names += [*_SIGNAL_COLUMNS, "task"]
            names += [] if "caption_tasks" in self.table.column_names else ["caption_tasks"]
        for name in names:
            if self._is_replaced(name):
                advice = (
                    "Save the changed audio as files and list those, or use your own loop"
                    if name in _SIGNAL_COLUMNS
                    else "Use AudioFolder(dataset.to_pandas()), which reads every column"
                )
                raise UsageError(
                    f"The added column {name!r} of {self!r} would be ignored. {advice}."
                )
        is_overridden = type(self).__getitem__ is not RowDataset.__getitem__
        if usage != "ids" and (self.transform is not None or is_overridden):
            raise UsageError(
                f"The {'__getitem__' if is_overridden else 'transform'} of {self!r} would be "
                "ignored: this function reads the files and the column 'captions'. Give a Dataset "
                'without it. To change the captions, call add_raw_column("captions", values, True).'
            )
        if usage == "audio" and self._source.target_sr:
            log.warning("%r: target_sr does not apply here. The files are read as they are.", self)


class _LazyItem(Mapping[str, Any]):
    """The item at `row`, whose columns are read by `read_cell(name, row)` on first access."""

    def __init__(
        self, names: Sequence[str], read_cell: Callable[[str, int], Any], row: int
    ) -> None:
        self._names, self._read_cell, self._row = names, read_cell, row
        self._values: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._values:
            self._values[name] = self._read_cell(name, self._row)
        return self._values[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self._names else default

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class _RowNameIndex:
    """Finds a Dataset's rows by file name. `row_clips` has each row's index in `table`."""

    def __init__(self, table: ClipTable, row_clips: RowIndices) -> None:
        self._table = table
        self._rows_by_name: dict[str, list[int]] = defaultdict(list)
        clips = table.take(row_clips)
        paths = clips.get_audio_paths() if clips.has_audio else [None] * len(clips)
        self._file_names = clips.values("fname")
        clip_names = np.array(get_clip_names(table), dtype=object)[row_clips]
        columns = self._file_names, clip_names, clips.values("key"), paths
        for row, names in enumerate(zip(*columns, strict=True)):
            for name in filter(None, set(names)):
                self._rows_by_name[name].append(row)

    def find_rows(self, name: str) -> list[int]:
        """Return the rows of `name`. An inexact name must match exactly one file."""
        if name in self._rows_by_name:
            return self._rows_by_name[name]
        rows = self._inexact_index.find_indices(name)
        if not rows:
            example = f" Its names look like {self._file_names[0]!r}." if self._file_names else ""
            raise UsageError(f"{name!r} is not among these clips of {self._table.name}.{example}")
        if len(matches := dict.fromkeys(self._file_names[row] for row in rows)) > 1:
            raise UsageError(f"{name!r} could be {format_names(matches)}. Give the full name.")
        return rows

    @cached_property
    def _inexact_index(self) -> FileNameIndex:
        return FileNameIndex(self._file_names, CLIP_SUFFIXES)


def _validate_distinct_rows(
    table: ClipTable, row_clips: RowIndices, caption_indices: RowIndices
) -> None:
    """Raise if two rows are the same caption of the same clip of `table`, as in oversampling."""
    rows = pd.DataFrame({"clip": table.row_indices[row_clips], "caption": caption_indices})
    if (is_repeated := rows.duplicated().to_numpy()).any():
        names = format_names(get_clip_names(table.take(np.unique(row_clips[is_repeated]))))
        raise UsageError(
            f"The selection of {table.name} repeats rows ({names}), and a SPEC has each clip once. "
            "Remove the repetitions. To weight a training set, use the setting `balance`."
        )


def _merge_rows(
    table: ClipTable,
    row_clips: RowIndices,
    row_captions: Sequence[Any],
    row_tasks: Sequence[Sequence[str]] | None,
) -> ClipTable:
    """Return the distinct clips of a Dataset's rows, each with the captions of its rows.

    Args:
        table: The Dataset's clips.
        row_clips: Each row's index in `table`.
        row_captions: Each row's caption, or its list of captions.
        row_tasks: Each row's `caption_tasks`, if `table` has them.
    """
    captions: dict[int, list[str]] = defaultdict(list)
    tasks: dict[int, list[str]] = defaultdict(list)
    for row, (clip, value) in enumerate(zip(row_clips.tolist(), row_captions, strict=True)):
        texts = [value] if isinstance(value, str) or not np.iterable(value) else list(value)
        if not all(isinstance(text, str) for text in texts):
            raise UsageError(
                f"The captions of {table.value('fname', clip)!r} are {value!r}. Give a string or "
                "a list of strings."
            )
        captions[clip] += texts
        if row_tasks is not None:
            tasks[clip] += _align_tasks(row_tasks[row], len(texts), table.value("fname", clip))
    columns = table.base_table.take(table.row_indices[list(captions)])
    columns = set_column(columns, "captions", pa.array(captions.values(), STRING_LIST))
    if row_tasks is not None:
        columns = set_column(columns, "caption_tasks", pa.array(tasks.values(), STRING_LIST))
    return replace(table, parts=(columns,), rows=None)


def _align_tasks(tasks: Sequence[str], caption_count: int, file_name: str) -> list[str]:
    if len(tasks) == caption_count:
        return list(tasks)
    if len(set(tasks)) > 1:
        raise UsageError(
            f"{file_name!r} has {caption_count} captions for the tasks {list(tasks)}. Replace the "
            "column 'caption_tasks' too, with one task per caption."
        )
    return [next(iter(tasks), "")] * caption_count
