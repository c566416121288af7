"""The base class of the Datasets of published corpora."""

import logging
from collections.abc import Mapping
from typing import ClassVar, Unpack

from aac_datasets.acquire.download import download_selections
from aac_datasets.acquire.plan import DownloadOptions
from aac_datasets.base.environment import PathLike, resolve_root
from aac_datasets.base.progress import set_verbosity
from aac_datasets.corpora import AudioLayout, ClipTable, Split
from aac_datasets.datasets.base import AACDataset, Transform
from aac_datasets.datasets.builder import (
    DatasetConfig,
    DatasetOptions,
    build_columns,
    open_clip_source,
)
from aac_datasets.datasets.cards import DatasetCard
from aac_datasets.datasets.columns import Column
from aac_datasets.selection import Selection, build_corpus_selection, read_selection

log = logging.getLogger(__name__)


class CorpusDataset(AACDataset):
    """One subset of a published corpus. A subclass with more parameters calls `_open` itself.

    Args:
        root: The directory that holds the corpora. Default: `$AAC_DATASETS_ROOT`, else ".".
        subset: A split or a named selection.
        download: First download whatever is missing.
        transform: Applied to each complete item.
        verbose: 0 logs warnings, 1 progress, 2 debug messages. None shows progress only during a
            download.
        force_download: With `download`, also download the files that exist.
        verify_files: With `download`, also decode the existing clips and replace damaged ones.
        download_audio: If False, download only the metadata.
        clean_archives: Delete each archive that this call downloads, after extracting it.
        **options: See `DatasetConfig`.
    """

    CARD: ClassVar[DatasetCard]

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
        clean_archives: bool = True,
        **options: Unpack[DatasetOptions],
    ) -> None:
        download_options = DownloadOptions(
            download_audio, force_download, verify_files, clean_archives
        )
        subset = self.CARD.DEFAULT_SUBSET if subset is None else subset
        self._open(root, subset, download, transform, verbose, download_options, options)

    def _open(
        self,
        root: PathLike | None,
        subset: str,
        download: bool,
        transform: Transform | None,
        verbose: int | None,
        download_options: DownloadOptions,
        options: DatasetOptions,
        version: str | None = None,
        layout: AudioLayout | None = None,
    ) -> None:
        config = DatasetConfig.from_options(options, type(self))
        config.resolve_mel_config()  # validates `log_mel` before a long download
        selection = build_corpus_selection(
            self.CARD.NAME, subset or "", version, resolve_root(root), config.to_criteria(), layout
        )
        self._selection, self._download, self.verbose = selection, download, verbose or 0
        self._log_corpus_warnings()
        if download:
            with set_verbosity(1 if verbose is None else verbose):
                download_selections([selection], download_options)
        with set_verbosity(self.verbose):
            table = read_selection(selection)
            availability, source = open_clip_source(
                selection,
                table,
                config,
                config.open_cache(),
                native_sr=self._split.sample_rate,
                **self._get_missing_policy(
                    selection, table, download_options.download_audio, config
                ),
            )
        columns, selected_names = build_columns(
            source, self.subset, self._build_extra_columns(table)
        )
        super().__init__(
            availability,
            source,
            columns,
            selected_names,
            flat_captions=config.flat_captions,
            transform=transform,
        )

    def _build_extra_columns(self, table: ClipTable) -> Mapping[str, Column]:
        raise NotImplementedError

    def _get_missing_policy(
        self, selection: Selection, table: ClipTable, download_audio: bool, config: DatasetConfig
    ) -> dict[str, bool]:
        """Return the arguments of `open_clip_source` that apply to missing clips."""
        return {"keep_missing": not download_audio and config.embeddings is None}

    def _log_corpus_warnings(self) -> None:
        split = self._split
        if warning := split.manifest.get("version_warnings", {}).get(split.version):
            log.warning("%s", warning)
        if (
            leaked_specs := split.subset_manifest.get("leaks_into")
        ) and not self._selection.criteria.exclude:
            log.warning(
                "%s shares recordings with the test clips of %s. For training, use the subset "
                "'clean' or pass exclude=%r.",
                *(self._selection.name, leaked_specs[0], leaked_specs),
            )

    @property
    def _split(self) -> Split:
        return self._selection.splits[0]

    @property
    def root(self) -> str:
        return str(self._selection.root)

    @property
    def subset(self) -> str:
        return self._selection.subset or ""

    @property
    def version(self) -> str:
        return self._split.version

    @property
    def download(self) -> bool:
        return self._download

    @property
    def licence(self) -> str:
        return str(self._split.manifest["licence"])

    @property
    def citation(self) -> str:
        return str(self._split.manifest["citation"])

    def __repr__(self) -> str:
        version = f", version={self.version}" if self.version else ""
        fields = f"subset={self.subset}, size={len(self)}, num_columns={self.num_columns}{version}"
        return f"{type(self).__name__}({fields})"
