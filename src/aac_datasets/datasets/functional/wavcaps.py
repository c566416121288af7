"""Download WavCaps or read its metadata, without a Dataset. See `common` for the parameters."""

from collections.abc import Iterable
from typing import Any

from aac_datasets.acquire.plan import DownloadOptions
from aac_datasets.base.environment import PathLike
from aac_datasets.base.errors import MissingDataError
from aac_datasets.datasets.functional.common import Columns, download_subsets, read_metadata_columns
from aac_datasets.datasets.wavcaps import WavCaps, WavCapsCard, validate_hub_options

__all__ = [
    "WavCapsCard",
    "download_wavcaps_dataset",
    "download_wavcaps_datasets",
    "load_wavcaps_dataset",
]


def download_wavcaps_datasets(
    root: PathLike | None = None,
    subsets: str | Iterable[str] = WavCapsCard.DEFAULT_SUBSET,
    force: bool = False,
    verbose: int = 0,
    *,
    clean_archives: bool = False,
    hf_cache_dir: PathLike | None = None,
    repo_id: str | None = None,
    revision: str | None = None,
    verify_files: bool = False,
    zip_path: PathLike | None = None,
) -> None:
    """Download the clips of `subsets`. See `WavCaps` for the Hub options and `zip_path`."""
    validate_hub_options(hf_cache_dir, repo_id, revision)
    options = DownloadOptions(True, force, verify_files, clean_archives)
    download_subsets(WavCapsCard.NAME, root, subsets, verbose, options)


def download_wavcaps_dataset(
    root: PathLike | None = None,
    subset: str = WavCapsCard.DEFAULT_SUBSET,
    force: bool = False,
    verbose: int = 0,
    verify_files: bool = False,
    **options: Any,
) -> None:
    """Download one `subset`. `options` are those of `download_wavcaps_datasets`."""
    download_wavcaps_datasets(root, [subset], force, verbose, verify_files=verify_files, **options)


def load_wavcaps_dataset(
    root: PathLike | None = None,
    subset: str = WavCapsCard.DEFAULT_SUBSET,
    verbose: int = 0,
    *,
    hf_cache_dir: PathLike | None = None,
    revision: str | None = None,
) -> Columns:
    """Return the metadata of `subset` as a dict of lists. `duration` is in seconds."""
    dataset = WavCaps(root, subset, verbose=verbose, hf_cache_dir=hf_cache_dir, revision=revision)
    return read_metadata_columns(dataset)


def _is_prepared_wavcaps(root: PathLike | None = None, subset: str | None = None) -> bool:
    """Return whether `subset` is complete under `root`.

    The DCASE 2025 retrieval baseline reads and replaces this attribute around its download, to
    avoid an error of aac-datasets 0.5. Downloads do not call it, so the replacement has no effect.
    """
    try:
        WavCaps(root, subset)
    except MissingDataError:
        return False
    return True
