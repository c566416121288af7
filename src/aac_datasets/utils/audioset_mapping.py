"""AudioSet's 527 classes, as mappings between their index, id and name."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from aac_datasets.acquire.metadata import download_metadata_files
from aac_datasets.base.environment import PathLike, expand_path
from aac_datasets.base.errors import UsageError, validate_choice
from aac_datasets.base.progress import set_verbosity
from aac_datasets.corpora import AudioLayout, CorpusFile, Split
from aac_datasets.fetch.http import HttpClient

_COLUMNS = ("index", "mid", "display_name")


def get_audioset_mapping_cache_path(cache_path: PathLike | None = None) -> Path:
    """Return the directory of the class file: `cache_path`, else `~/.cache/audioset_mapping`."""
    return expand_path("~/.cache/audioset_mapping" if cache_path is None else cache_path)


def download_audioset_mapping(cache_path: PathLike | None = None, verbose: int = 0) -> None:
    """Download the class file into the directory `cache_path`, unless it is there."""
    file = _get_class_file(cache_path)
    if not file.path.is_file():
        with set_verbosity(verbose), HttpClient() as client:
            download_metadata_files(client, [file], file.path.parent)


def load_audioset_mapping(
    key_name: str = "index",
    val_name: str = "display_name",
    offline: bool = False,
    cache_path: PathLike | None = None,
    verbose: int = 0,
) -> dict[Any, Any]:
    """Return a dict from one column of the class file to another.

    Args:
        key_name: "index" (int), "mid" (such as "/m/09x0r") or "display_name".
        val_name: Another of those columns.
        offline: Raise MissingDataError if the file is missing, instead of downloading it.
        cache_path: The file's directory. Default: `~/.cache/audioset_mapping`.
        verbose: 0 logs warnings, 1 progress, 2 debug messages.
    """
    validate_choice("key_name", key_name, _COLUMNS)
    validate_choice("val_name", val_name, _COLUMNS)
    if key_name == val_name:
        raise UsageError(
            f"key_name and val_name are both {key_name!r}. Give two different columns."
        )
    if not offline:
        download_audioset_mapping(cache_path, verbose)
    file = _get_class_file(cache_path)
    file.validate()
    columns: dict[str, Any] = file.read_csv(*_COLUMNS).columns
    columns["index"] = list(map(int, columns["index"]))
    return dict(zip(columns[key_name], columns[val_name], strict=True))


def load_audioset_name_to_idx(
    offline: bool = False, cache_path: PathLike | None = None, verbose: int = 0
) -> dict[str, int]:
    """Return the index of each class name. See `load_audioset_mapping` for the parameters."""
    return load_audioset_mapping("display_name", "index", offline, cache_path, verbose)


def _get_class_file(cache_path: PathLike | None) -> CorpusFile:
    directory = get_audioset_mapping_cache_path(cache_path)
    split = Split("audioset", "unbalanced_train", "", directory, AudioLayout(with_tags=True))
    file = split.get_file("classes")
    command = f"download_audioset_mapping({str(directory)!r}), once no file is at that path"
    return replace(file, path=directory / file.path.name, repair_command=command)
