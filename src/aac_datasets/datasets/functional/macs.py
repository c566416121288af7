"""Download MACS or read its metadata, without a Dataset. See `common` for the parameters."""

from collections.abc import Iterable
from typing import Any

from aac_datasets.acquire.plan import DownloadOptions
from aac_datasets.base.environment import PathLike
from aac_datasets.datasets.functional.common import Columns, download_subsets, read_metadata_columns
from aac_datasets.datasets.macs import MACS, MACSCard

__all__ = ["MACSCard", "download_macs_dataset", "download_macs_datasets", "load_macs_dataset"]


def download_macs_datasets(
    root: PathLike | None = None,
    subsets: str | Iterable[str] = MACSCard.DEFAULT_SUBSET,
    force: bool = False,
    verbose: int = 0,
    *,
    clean_archives: bool = True,
    verify_files: bool = False,
) -> None:
    """Download `subsets`. The only one is "full"."""
    options = DownloadOptions(True, force, verify_files, clean_archives)
    download_subsets(MACSCard.NAME, root, subsets, verbose, options)


def download_macs_dataset(
    root: PathLike | None = None,
    subset: str = MACSCard.DEFAULT_SUBSET,
    force: bool = False,
    verbose: int = 0,
    verify_files: bool = False,
    **options: Any,
) -> None:
    """Download one `subset`. `options` are those of `download_macs_datasets`."""
    download_macs_datasets(root, [subset], force, verbose, verify_files=verify_files, **options)


def load_macs_dataset(
    root: PathLike | None = None,
    subset: str = MACSCard.DEFAULT_SUBSET,
    verbose: int = 0,
) -> tuple[Columns, dict[int, float]]:
    """Return the metadata as a dict of lists, and the competence of each annotator id."""
    dataset = MACS(root, subset, verbose=verbose, download_audio=False)
    dataset.remove_column("competences")  # it is the second result
    return read_metadata_columns(dataset), dataset.get_annotator_id_to_competence_dict()
