"""Download Clotho or read its metadata, without a Dataset. See `common` for the parameters."""

from collections.abc import Iterable
from typing import Any

from aac_datasets.acquire.plan import DownloadOptions
from aac_datasets.base.environment import PathLike
from aac_datasets.datasets.clotho import Clotho, ClothoCard
from aac_datasets.datasets.functional.common import Columns, download_subsets, read_metadata_columns

__all__ = [
    "ClothoCard",
    "download_clotho_dataset",
    "download_clotho_datasets",
    "load_clotho_dataset",
]


def download_clotho_datasets(
    root: PathLike | None = None,
    subsets: str | Iterable[str] = ClothoCard.DEFAULT_SUBSET,
    force: bool = False,
    verbose: int = 0,
    *,
    clean_archives: bool = True,
    verify_files: bool = False,
    version: str = "v2.1",
) -> None:
    """Download `subsets` of the `version` "v1", "v2" or "v2.1"."""
    options = DownloadOptions(True, force, verify_files, clean_archives)
    download_subsets(ClothoCard.NAME, root, subsets, verbose, options, version)


def download_clotho_dataset(
    root: PathLike | None = None,
    subset: str = ClothoCard.DEFAULT_SUBSET,
    force: bool = False,
    verbose: int = 0,
    verify_files: bool = False,
    **options: Any,
) -> None:
    """Download one `subset`. `options` are those of `download_clotho_datasets`."""
    download_clotho_datasets(root, [subset], force, verbose, verify_files=verify_files, **options)


def load_clotho_dataset(
    root: PathLike | None = None,
    subset: str = ClothoCard.DEFAULT_SUBSET,
    verbose: int = 0,
    *,
    version: str = "v2.1",
) -> Columns:
    """Return the metadata of `subset` as a dict of lists."""
    dataset = Clotho(root, subset, verbose=verbose, version=version, download_audio=False)
    return read_metadata_columns(dataset, "fname")
