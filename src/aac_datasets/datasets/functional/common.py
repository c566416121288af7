"""The implementation of the `download_*` and `load_*` functions of every corpus.

Their common parameters:

    root            The directory that holds the corpora. Default: `$AAC_DATASETS_ROOT`, else ".".
    subset(s)       One subset name; for `subsets`, one or several.
    force           Also download the files that exist.
    verbose         0 logs warnings, 1 progress, 2 debug messages.
    verify_files    Also decode the existing clips. New files are always verified.
    clean_archives  Delete each downloaded archive after extracting it.
"""

from collections.abc import Iterable
from typing import Any

from aac_datasets.acquire.download import download_selections
from aac_datasets.acquire.plan import DownloadOptions
from aac_datasets.base.environment import PathLike, resolve_root
from aac_datasets.base.progress import set_verbosity
from aac_datasets.corpora import AudioLayout
from aac_datasets.datasets.base import AACDataset
from aac_datasets.datasets.cards import DatasetCard
from aac_datasets.selection import build_corpus_selection

__all__ = ["Columns", "DatasetCard", "download_subsets", "read_metadata_columns"]

Columns = dict[str, list[Any]]

_DERIVED_COLUMNS = ("dataset", "subset", "index")


def download_subsets(
    corpus: str,
    root: PathLike | None,
    subsets: str | Iterable[str],
    verbose: int,
    options: DownloadOptions,
    version: str | None = None,
    layout: AudioLayout | None = None,
) -> None:
    """Download `subsets` of `corpus` as one job, after validating all their names."""
    selections = [
        build_corpus_selection(corpus, name, version, resolve_root(root), layout=layout)
        for name in ([subsets] if isinstance(subsets, str) else subsets)
    ]
    if selections:
        with set_verbosity(verbose):
            download_selections(selections, options)


def read_metadata_columns(dataset: AACDataset, *hidden_names: str) -> Columns:
    """Return the columns of an item that come from the metadata, and `hidden_names`."""
    names = [name for name in dataset.column_names if name not in _DERIVED_COLUMNS]
    columns: Columns = dataset.get_item(
        None, [*filter(dataset.has_raw_column, names), *hidden_names]
    )
    return columns
