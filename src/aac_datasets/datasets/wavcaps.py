"""WavCaps: 403,050 clips of 1 s to 18 h at 32 kHz, with one machine-written caption each."""

import logging
from collections.abc import Mapping
from typing import Unpack

from aac_datasets.base.environment import PathLike
from aac_datasets.base.errors import UsageError
from aac_datasets.corpora import ClipTable
from aac_datasets.datasets.base import Transform
from aac_datasets.datasets.builder import DatasetOptions
from aac_datasets.datasets.cards import WavCapsCard
from aac_datasets.datasets.columns import Column, TableColumn
from aac_datasets.datasets.corpus import CorpusDataset

__all__ = ["WavCaps", "WavCapsCard"]

log = logging.getLogger(__name__)

_COLUMNS = ("duration", "id", "author", "description", "download_link", "href", "tags")


class WavCaps(CorpusDataset):
    """Subsets: audioset, bbc, freesound, soundbible; clean (WC**, all four without AudioCaps and
    Clotho); audioset_no_audiocaps_v1 and freesound_no_clotho_v2.

    Only the selected clips are downloaded. Clips that the published archives lack are removed.
    Any other missing clip is an error, unless `download_audio=False` requests only the metadata.

    See `CorpusDataset` for the common parameters, and `validate_hub_options` for `hf_cache_dir`,
    `repo_id` and `revision`. `zip_path` and `clean_archives` have no effect: no archive is stored.
    """

    CARD = WavCapsCard()

    def __init__(
        self,
        root: PathLike | None = None,
        subset: str | None = None,
        download: bool = False,
        transform: Transform | None = None,
        verbose: int | None = None,
        force_download: bool = False,
        verify_files: bool = False,
        *,
        download_audio: bool = True,
        clean_archives: bool = False,
        hf_cache_dir: PathLike | None = None,
        repo_id: str | None = None,
        revision: str | None = None,
        zip_path: PathLike | None = None,
        **options: Unpack[DatasetOptions],
    ) -> None:
        validate_hub_options(hf_cache_dir if download else None, repo_id, revision)
        super().__init__(
            root,
            subset,
            download,
            transform,
            verbose,
            force_download,
            verify_files,
            download_audio=download_audio,
            clean_archives=clean_archives,
            **options,
        )

    def _build_extra_columns(self, table: ClipTable) -> Mapping[str, Column]:
        return {"source": TableColumn("collection")} | {
            name: TableColumn(name) for name in _COLUMNS
        }


def validate_hub_options(
    hf_cache_dir: PathLike | None, repo_id: str | None, revision: str | None
) -> None:
    """Check the Hub options of aac-datasets 0.7, which the manifest replaces.

    Args:
        hf_cache_dir: Ignored, with a warning: a download goes under the root.
        repo_id: None or the manifest's repository. Any other value raises UsageError.
        revision: None or the manifest's commit. Any other value raises UsageError.
    """
    for name, value, pinned in (
        ("repo_id", repo_id, WavCapsCard.REPO_ID),
        ("revision", revision, WavCapsCard.DEFAULT_REVISION),
    ):
        if value not in (None, pinned):
            raise UsageError(
                f"{name} is {value!r}, but WavCaps is pinned to {pinned!r}. Omit it, or edit a "
                "copy of wavcaps.toml in the directory AAC_DATASETS_MANIFESTS and use a new root."
            )
    if hf_cache_dir is not None:
        log.warning("WavCaps is stored under the root, not in hf_cache_dir (%s).", hf_cache_dir)
