"""The Dataset of a user's audio files."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Unpack

import pandas as pd

from aac_datasets.base.environment import PathLike, resolve_root
from aac_datasets.base.errors import MissingDataError, UsageError
from aac_datasets.base.tables import Table
from aac_datasets.corpora.table import ClipTable
from aac_datasets.corpora.user_data import build_file_table, read_path
from aac_datasets.corpora.user_frames import FRAME_NAME, read_frame
from aac_datasets.datasets.base import AACDataset, Transform
from aac_datasets.datasets.builder import (
    DatasetConfig,
    DatasetOptions,
    build_columns,
    open_clip_source,
)
from aac_datasets.datasets.columns import TableColumn
from aac_datasets.selection import Selection, parse_spec
from aac_datasets.selection.in_memory import ClipSpec, InMemoryClips

if TYPE_CHECKING:
    from aac_datasets.cache import EmbeddingCache


class AudioFolder(AACDataset):
    """A directory of audio at any depth, or a table of file names and captions.

    Args:
        path: The directory or the table, a `Table`, or a DataFrame with a table's columns.
        transform: Applied to each item.
        root: Where `exclude` finds the corpora's metadata.
        columns: The table's column for each role, such as `{"file_name": "clip"}`.
        audio_directory: The base of the table's file names. Default: the table's directory or,
            for a DataFrame, the working directory.
        encoding: The table's encoding, as a Python codec name. Default: UTF-8.
        **options: See `DatasetConfig`.
    """

    def __init__(
        self,
        path: PathLike | pd.DataFrame,
        transform: Transform | None = None,
        *,
        root: PathLike | None = None,
        columns: Mapping[str, str | Sequence[str] | None] | None = None,
        audio_directory: PathLike | None = None,
        encoding: str | None = None,
        **options: Unpack[DatasetOptions],
    ) -> None:
        config = DatasetConfig.from_options(options, type(self))
        table_source = Table.parse(FRAME_NAME if isinstance(path, pd.DataFrame) else path)
        if (columns, audio_directory, encoding) != (None, None, None):
            if table_source != Table(table_source.path):
                raise UsageError(
                    f"{table_source} already has table options. Give columns, audio_directory "
                    "and encoding either there or to AudioFolder."
                )
            table_source = Table(
                table_source.path,
                columns=columns,
                audio_directory=audio_directory,
                encoding=encoding,
            )
            path = path if isinstance(path, pd.DataFrame) else table_source
        criteria, cache = config.to_criteria(), config.open_cache()
        if isinstance(path, pd.DataFrame):
            spec = ClipSpec.from_clips(InMemoryClips(*read_frame(path, table_source)))
            selection, table = parse_spec(spec, resolve_root(root), criteria), spec.clips.table
            self.path, subset = table.root, selection.subset or FRAME_NAME
        else:
            self.path, subset = table_source.path, table_source.path.resolve().stem
            selection = Selection(
                str(path), resolve_root(root), path=self.path, criteria=criteria, table=table_source
            )
            table = _read_clips(table_source, cache)
        if not table.has_audio:
            raise UsageError(f"{table.name} names no audio files. It needs a column `file_name`.")
        availability, source = open_clip_source(selection, table, config, cache)
        extra_columns = {
            name: TableColumn(name, per_caption=name == "caption_tasks")
            for name in table.extra_column_names
        }
        all_columns, selected_names = build_columns(source, subset, extra_columns)
        flat = config.flat_captions
        super().__init__(
            availability,
            source,
            all_columns,
            selected_names,
            flat_captions=flat,
            transform=transform,
        )

    def __repr__(self) -> str:
        return f"AudioFolder(path={self.path}, size={len(self)}, num_columns={self.num_columns})"


def _read_clips(table_source: Table, cache: "EmbeddingCache | None") -> ClipTable:
    path = table_source.path
    try:
        return read_path(table_source)
    except MissingDataError:
        # If the audio was deleted after embedding, the cache lists its file names.
        if cache and (names := cache.list_audio_paths(path.resolve())):
            return build_file_table(path, names)
        raise
