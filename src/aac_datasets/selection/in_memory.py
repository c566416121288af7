"""Convert a Dataset, a DataFrame, or torch's Subset and ConcatDataset, to a SPEC.

The result is a `ClipSpec`: a string that names the clips and also holds them. Every function that
takes a SPEC passes it on like any other, and `parse_spec` returns its clips.
"""

import hashlib
import json
import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol, Self, TypeGuard, runtime_checkable

import numpy as np
import pandas as pd
import pyarrow as pa

from aac_datasets.base.errors import UsageError
from aac_datasets.corpora import ClipTable, Split
from aac_datasets.corpora.table import RowIndices
from aac_datasets.corpora.user_frames import read_frame, split_frame_by_origin

log = logging.getLogger(__name__)

# What a function reads of the clips: their identities, also their captions, or also their audio.
Usage = Literal["ids", "captions", "audio"]

GENERATED_NAME_PATTERN = re.compile(r"\[\d+ clips [0-9a-f]{8}\]\Z")
_DIGEST_COLUMNS = ("key", "captions", "caption_tasks", "source_id")


@dataclass(frozen=True, eq=False)
class InMemoryClips:
    """Distinct clips that were selected in Python.

    Attributes:
        table: The clips, with the captions to use. Its name is the SPEC that they came from.
        splits: The splits of the corpus that hold them. Empty for user data.
        equals_spec: Whether `table.name` selects exactly these clips and captions.
        cache: The directory of the Dataset's embeddings, if it has any.
    """

    table: ClipTable
    splits: tuple[Split, ...] = ()
    equals_spec: bool = False
    cache: str | None = None


class ClipSpec(str):
    """The name of in-memory `clips`, such as `clotho:dev[120 clips 3fa2b1c9]`.

    The digest covers the keys, captions, tasks and source ids, in order. So the name is equal in
    every process, and a run resumes only on the same clips.
    """

    clips: InMemoryClips

    @classmethod
    def from_clips(cls, clips: InMemoryClips) -> Self:
        table, name = clips.table, clips.table.name
        if not len(table):
            raise UsageError(f"The selection of {name} has no clips. Check its condition.")
        if not clips.equals_spec:
            columns = [table.values(each) for each in _DIGEST_COLUMNS if each in table.column_names]
            digest = hashlib.sha256(json.dumps(columns).encode()).hexdigest()[:8]
            name = f"{GENERATED_NAME_PATTERN.sub('', name)}[{len(table)} clips {digest}]"
        spec = cls(name)
        spec.clips = replace(clips, table=replace(table, name=name))
        return spec


@runtime_checkable
class ClipProvider(Protocol):
    """This package's Datasets, which are in a higher layer."""

    def __len__(self) -> int: ...

    def _export_clips(self, rows: RowIndices, usage: Usage) -> InMemoryClips: ...


class Indexable(Protocol):
    """The static type of a DataFrame or a torch Dataset. This layer must not import torch."""

    def __getitem__(self, index: Any, /) -> Any: ...


def is_in_memory(value: object) -> TypeGuard[Indexable]:
    """Return whether `value` is a DataFrame or a torch Dataset."""
    torch_data = sys.modules.get("torch.utils.data")
    return isinstance(value, (pd.DataFrame, torch_data.Dataset) if torch_data else pd.DataFrame)


def preserves_row_order(value: Any) -> bool:
    """Return whether the SPEC of `value` has its clips in row order. A ConcatDataset's may not."""
    while not isinstance(value, pd.DataFrame | ClipProvider):
        if not isinstance(value, sys.modules["torch.utils.data"].Subset):
            return False
        value = value.dataset
    return True


def convert_to_specs(value: Any, usage: Usage, *, prefers_one: bool = False) -> list[ClipSpec]:
    """Return the SPECs of a DataFrame or a torch Dataset: one, unless it mixes corpora or roots.

    With `prefers_one`, a DataFrame that mixes them is read as one table of user data.
    """
    if isinstance(value, pd.DataFrame):
        frames = [value] if prefers_one else split_frame_by_origin(value)
        parts = [InMemoryClips(*read_frame(frame)) for frame in frames]
        if usage == "audio" and "fpath" not in value.columns:
            _warn_if_misplaced(parts[0].table)
    else:
        rows_by_dataset: dict[ClipProvider, list[RowIndices]] = {}
        for dataset, rows in _iter_dataset_rows(value, None):
            rows_by_dataset.setdefault(dataset, []).append(rows)
        parts = [
            dataset._export_clips(np.concatenate(rows), usage)
            for dataset, rows in rows_by_dataset.items()
        ]
        parts = _merge_parts([part for part in parts if len(part.table)] or parts)
    return [ClipSpec.from_clips(part) for part in parts]


def _warn_if_misplaced(table: ClipTable) -> None:
    if table.has_audio and not any(map(os.path.isfile, table.get_audio_paths())):
        log.warning(
            "No file of the DataFrame exists, such as %s. If its names are relative to another "
            "directory, give AudioFolder(frame, audio_directory=DIRECTORY).",
            table.get_audio_path(0),
        )


def _iter_dataset_rows(
    dataset: Any, rows: RowIndices | None
) -> Iterator[tuple[ClipProvider, RowIndices]]:
    """Resolve `rows` (None for all) of nested Subsets and ConcatDatasets to our Datasets' rows."""
    torch_data = sys.modules["torch.utils.data"]
    # Exact types: a subclass may change the items.
    is_wrapper = type(dataset) in (torch_data.Subset, torch_data.ConcatDataset)
    if not (is_wrapper or isinstance(dataset, ClipProvider)):
        raise UsageError(
            f"A {type(dataset).__name__} is not a SPEC, because the files of its items are "
            "unknown. Give a Dataset of this package, a Subset or ConcatDataset of those, or a "
            "DataFrame of file_name and caption."
        )
    all_rows = np.arange(len(dataset))
    rows = all_rows if rows is None else all_rows[rows]
    if not is_wrapper:
        yield dataset, rows
    elif isinstance(dataset, torch_data.Subset):
        yield from _iter_dataset_rows(dataset.dataset, np.asarray(dataset.indices, np.intp)[rows])
    else:
        for part, end in zip(dataset.datasets, dataset.cumulative_sizes, strict=True):
            start = end - len(part)
            yield from _iter_dataset_rows(part, rows[(start <= rows) & (rows < end)] - start)


def _merge_parts(parts: Sequence[InMemoryClips]) -> list[InMemoryClips]:
    """Concatenate the parts that have one corpus, root and schema, and no clip in common."""
    merged: list[InMemoryClips] = []
    for part in parts:
        for index, other in enumerate(merged):
            if _can_concatenate(other, part):
                merged[index] = _concatenate(other, part)
                break
        else:
            merged.append(part)
    return merged


def _can_concatenate(first: InMemoryClips, second: InMemoryClips) -> bool:
    a, b = first.table, second.table
    layouts = {(split.version, split.layout) for split in (*first.splits, *second.splits)}
    return (
        (a.corpus, a.root, a.base_table.schema) == (b.corpus, b.root, b.base_table.schema)
        and len(layouts) < 2
        and not a.isin("key", b.column("key")).any()
    )


def _concatenate(first: InMemoryClips, second: InMemoryClips) -> InMemoryClips:
    a, b = first.table, second.table
    name = a.name if b.name in (a.name, *a.name.split("+")) else f"{a.name}+{b.name}"
    columns = pa.concat_tables(table.base_table.take(table.row_indices) for table in (a, b))
    listing_hash = a.listing_hash if a.listing_hash == b.listing_hash else None
    return InMemoryClips(
        ClipTable(a.corpus, name, a.root, (columns,), None, listing_hash),
        tuple(dict.fromkeys([*first.splits, *second.splits])),
        cache=first.cache if first.cache == second.cache else None,
    )
