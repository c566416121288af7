"""Clotho: 15 to 30 s clips from Freesound at 44.1 kHz, with five captions each."""

from collections.abc import Mapping
from typing import Unpack

from aac_datasets.acquire.plan import DownloadOptions
from aac_datasets.base.environment import PathLike
from aac_datasets.corpora.table import ClipTable
from aac_datasets.datasets.base import Transform
from aac_datasets.datasets.builder import DatasetOptions
from aac_datasets.datasets.cards import ClothoCard
from aac_datasets.datasets.columns import Column, TableColumn
from aac_datasets.datasets.corpus import CorpusDataset

__all__ = ["Clotho", "ClothoCard"]


class Clotho(CorpusDataset):
    """Subsets: dev, val, eval, dcase_aac_test, dcase_aac_analysis, dcase_t2a_audio and
    dcase_t2a_captions. Versions: v1, v2, v2.1.

    Missing clips stay in the dataset: their captions load, and reading their audio is an error.
    See `CorpusDataset` for the common parameters.

    Args:
        version: "v1", "v2" or "v2.1".
        clean_archives: Delete each archive after extracting it.
    """

    CARD = ClothoCard()
    INVALID_SOUND_ID = "Not found"
    INVALID_SOUND_LINK = "NA"
    INVALID_START_END_SAMPLES = ""

    def __init__(
        self,
        root: PathLike | None = None,
        subset: str = "dev",
        download: bool = False,
        transform: Transform | None = None,
        verbose: int | None = None,
        force_download: bool = False,
        verify_files: bool = False,
        *,
        version: str = "v2.1",
        clean_archives: bool = True,
        download_audio: bool = True,
        **options: Unpack[DatasetOptions],
    ) -> None:
        download_options = DownloadOptions(
            download_audio, force_download, verify_files, clean_archives
        )
        self._open(root, subset, download, transform, verbose, download_options, options, version)

    def _build_extra_columns(self, table: ClipTable) -> Mapping[str, Column]:
        return {name: TableColumn(name) for name in table.extra_column_names}
