"""The options of all Datasets, and the construction of their clip source and columns."""

import difflib
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import TYPE_CHECKING, TypedDict

from aac_datasets.base.environment import PathLike, expand_path
from aac_datasets.base.errors import MissingDataError
from aac_datasets.corpora import ClipTable
from aac_datasets.corpora.segments import has_segments
from aac_datasets.datasets.column_reader import ClipSource, ColumnReader
from aac_datasets.datasets.columns import Column, ConstantColumn, DerivedColumn, TableColumn
from aac_datasets.features import MelConfig, mel_config
from aac_datasets.selection import Criteria, Selection
from aac_datasets.selection.availability import Availability, check_availability
from aac_datasets.selection.spec import Specs

if TYPE_CHECKING:
    from aac_datasets.cache import EmbeddingCache

# For each parameter, its names in other libraries and in aac-datasets 0.7.
_PARAMETER_SYNONYMS = {
    "subset": ("split", "splits", "subsets", "partition", "fold", "set", "train"),
    "root": ("path", "data_dir", "data_home", "root_dir", "data_root", "directory", "cache_dir"),
    "target_sr": ("sr", "sample_rate", "sampling_rate", "samplerate", "resample", "rate", "fs"),
    "mono": ("channels", "num_channels", "n_channels", "downmix", "to_mono"),
    "transform": ("transforms", "audio_transform"),
    "embeddings": ("cache", "features"),
    "log_mel": ("mel", "mel_config", "spectrogram"),
    "force_download": ("force", "overwrite"),
    "verify_files": ("verify", "checksum"),
    "max_workers": ("num_workers", "workers", "n_jobs"),
    "audio_directory": ("audio_dir", "audio_root", "audio_folder", "data_dir"),
}


class DatasetOptions(TypedDict, total=False):
    """The keyword options of every dataset. `DatasetConfig` documents them."""

    flat_captions: bool
    target_sr: int | None
    mono: bool
    log_mel: str | MelConfig | None
    embeddings: PathLike | None
    exclude: Specs | None
    min_duration: float | None
    max_duration: float | None
    max_decoded_bytes: int | None


@dataclass(frozen=True)
class DatasetConfig:
    """`DatasetOptions` with their defaults."""

    flat_captions: bool = False  # one row per caption
    target_sr: int | None = None  # resample `audio` to this rate, in Hz
    mono: bool = False  # downmix `audio`
    log_mel: str | MelConfig | None = None  # add `log_mel`: "convnext", "cnn14" or a config
    embeddings: PathLike | None = None  # add `embedding` from this cache, instead of `audio`
    exclude: Specs | None = ()  # SPECs, lists of ids, pairs files
    min_duration: float | None = None  # seconds, inclusive
    max_duration: float | None = None  # seconds, inclusive
    max_decoded_bytes: int | None = None  # reading a larger clip is an error

    @classmethod
    def from_options(cls, options: DatasetOptions, dataset_class: type) -> "DatasetConfig":
        """Raise TypeError, naming `dataset_class`, for an unknown key of `options`."""
        if unknown := sorted(options.keys() - DatasetOptions.__annotations__.keys()):
            raise TypeError(_describe_unknown_option(unknown[0], dataset_class))
        return cls(**options)

    def to_criteria(self) -> Criteria:
        return Criteria(self.exclude, self.min_duration, self.max_duration)

    def resolve_mel_config(self) -> MelConfig | None:
        return None if self.log_mel is None else mel_config(self.log_mel)

    def open_cache(self) -> "EmbeddingCache | None":
        if self.embeddings is None:
            return None
        from aac_datasets.cache import EmbeddingCache  # h5py and the encoders are slow to import

        return EmbeddingCache(expand_path(self.embeddings))


def _describe_unknown_option(option: str, dataset_class: type) -> str:
    parameters = [*inspect.signature(dataset_class).parameters, *DatasetOptions.__annotations__]
    if "options" in parameters:
        parameters.remove("options")
    synonyms = [name for name in parameters if option in _PARAMETER_SYNONYMS.get(name, ())]
    similar = synonyms or difflib.get_close_matches(option, parameters, 1, cutoff=0.75)
    advice = (
        f"Did you mean {' or '.join(f'{name}=' for name in similar)}?"
        if similar
        else f"Its options are: {', '.join(parameters)}. docs/migration.md lists those of "
        "aac-datasets 0.7 that were renamed or dropped."
    )
    return f"{dataset_class.__name__} has no option {option!r}. {advice}"


def open_clip_source(
    selection: Selection,
    table: ClipTable,
    config: DatasetConfig,
    cache: "EmbeddingCache | None",
    *,
    native_sr: int | None = None,
    keep_missing: bool = False,
    missing_is_empty: bool = False,
) -> tuple[Availability, ClipSource]:
    """Filter `table`, and bind the remaining clips to their audio and embeddings.

    Args:
        selection: Provides the criteria and the corpus.
        table: The result of `read_selection`.
        config: The dataset's options.
        cache: The result of `config.open_cache()`.
        native_sr: Passed to `ClipSource`.
        keep_missing: Passed to `check_availability`.
        missing_is_empty: Passed to `ClipSource`.
    """
    bind = (
        lru_cache(maxsize=1)(partial(cache.bind, selection=selection))
        if cache and table.has_audio
        else None
    )
    cached = (lambda clips: bind(clips).durations) if bind else None
    availability = check_availability(selection, table, keep_missing=keep_missing, cached=cached)
    if cache and bind and availability.coverage.expected and not len(availability.table):
        raise MissingDataError(
            f"The cache {cache.folder} holds no clip of {selection.name}, and there is no audio. "
            "Is it the right cache? `aac-datasets embed` fills one."
        )
    embeddings = bind(availability.table) if bind else None
    if embeddings is not None:
        embeddings.validate_complete(availability.on_disk if keep_missing else True)
    command = selection.format_download_command() if selection.splits else ""
    source = ClipSource(
        availability.table,
        availability.on_disk,
        native_sr,
        config.target_sr,
        config.mono,
        config.resolve_mel_config(),
        embeddings,
        config.max_decoded_bytes,
        missing_is_empty,
        command,
    )
    return availability, source


def build_columns(
    source: ClipSource, subset: str, extra_columns: Mapping[str, Column]
) -> tuple[dict[str, Column], list[str]]:
    """Return all columns by name, and the default keys of an item.

    Args:
        source: Determines which built-in columns exist.
        subset: The value of the `subset` column.
        extra_columns: The corpus-specific columns. Items include them all by default.
    """
    table = source.table
    if has_segments(table):  # in seconds, with the column names of a user's table
        bounds = {"start": "segment_start", "end": "segment_end"}
        extra_columns = {
            name: column for name, column in extra_columns.items() if name not in bounds.values()
        }
        extra_columns |= {name: TableColumn(stored_name) for name, stored_name in bounds.items()}
    columns: dict[str, Column] = {
        "audio": DerivedColumn(ColumnReader.read_audio, decodes=True),
        "log_mel": DerivedColumn(ColumnReader.read_log_mel, decodes=True),
        "embedding": DerivedColumn(ColumnReader.read_embedding),
        "captions": TableColumn("captions", per_caption=True),
        "dataset": ConstantColumn(table.corpus),
        "subset": ConstantColumn(subset),
        "index": DerivedColumn(ColumnReader.read_index, is_online=False),
        "fname": TableColumn("fname"),
        "sr": DerivedColumn(ColumnReader.read_sr),
        "duration": DerivedColumn(ColumnReader.read_duration),
    }
    hidden_columns: dict[str, Column] = {
        "fpath": DerivedColumn(ColumnReader.read_fpath, is_online=False),
        "is_on_disk": DerivedColumn(ColumnReader.read_is_on_disk, is_online=False),
        "embedding_length": DerivedColumn(ColumnReader.read_embedding_length, is_online=False),
        "audio_metadata": DerivedColumn(ColumnReader.read_audio_metadata),
        "num_channels": DerivedColumn(ColumnReader.read_num_channels),
        "num_frames": DerivedColumn(ColumnReader.read_num_frames),
        **{name: TableColumn(name) for name in ("key", "source", "source_id")},
    }
    unavailable_names = {"log_mel"} if source.mel is None else set()
    unavailable_names |= {"embedding", "embedding_length"} if source.embeddings is None else set()
    unselected_names = {"audio"} if source.embeddings is not None else set()
    if not table.has_audio:
        unavailable_names |= {
            name for name, column in (columns | hidden_columns).items() if column.is_online
        }
        unavailable_names |= {"fpath", "is_on_disk"}
        unselected_names.add("fname")
    if not any(len(chunk.values) for chunk in table.base_table.column("captions").chunks):
        unselected_names.add("captions")
    selected_names = [
        name
        for name in columns | dict(extra_columns)
        if name not in unavailable_names | unselected_names
    ]
    all_columns = (
        columns
        | dict(extra_columns)
        | {n: c for n, c in hidden_columns.items() if n not in extra_columns}
    )
    return {
        name: column for name, column in all_columns.items() if name not in unavailable_names
    }, selected_names
