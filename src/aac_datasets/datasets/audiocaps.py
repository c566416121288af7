"""AudioCaps: 10 s segments of YouTube videos, with one caption (train) or five (val, test)."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path

import pandas as pd

from aac_datasets.acquire.metadata import fetch_metadata
from aac_datasets.corpora import ClipTable, Split, audiocaps, audioset
from aac_datasets.datasets.cards import AudioCapsCard
from aac_datasets.datasets.columns import Column, TableColumn
from aac_datasets.datasets.video_corpus import VideoCorpusDataset

__all__ = ["AudioCaps", "AudioCapsCard"]


class AudioCaps(VideoCorpusDataset):
    """Subsets: train, val, test, and train_fixed (v1's corrected captions).

    Versions: v1 (the default), v2. See `VideoCorpusDataset` for the parameters.
    """

    CARD = AudioCapsCard()

    @property
    def with_tags(self) -> bool:
        return self._split.layout.with_tags

    @cached_property
    def index_to_name(self) -> dict[int, str]:
        """The name of each AudioSet class index in `tags`. Empty without `with_tags`."""
        return audioset.read_class_names(self._split.get_tag_split()) if self.with_tags else {}

    def corrections(self) -> pd.DataFrame:
        """Return each caption that `train_fixed` edits or removes, with its corrected text."""
        root = self._selection.root
        train, fixed = (Split("audiocaps", name, "v1", root) for name in ("train", "train_fixed"))
        if self.download:
            fetch_metadata([train, fixed])
        return audiocaps.read_corrections(train, fixed)

    def _build_extra_columns(self, table: ClipTable) -> Mapping[str, Column]:
        names = ("audiocaps_ids", "youtube_id", "start_time", "tags")
        return {name: TableColumn(name, per_caption=name == "audiocaps_ids") for name in names}


class _CaptionLinks(Mapping[str, dict[str, dict[str, str]]]):
    """The URL and file name of each v1 subset's captions, read from the manifest on access."""

    def __getitem__(self, subset: str) -> dict[str, dict[str, str]]:
        file = Split("audiocaps", subset, "v1", Path()).get_file("captions")
        return {"captions": {"url": file.remote.url, "fname": file.path.name}}

    def __iter__(self) -> Iterator[str]:
        return iter(AudioCapsCard.SUBSETS)

    def __len__(self) -> int:
        return len(AudioCapsCard.SUBSETS)


_AUDIOCAPS_LINKS = _CaptionLinks()  # a name of aac-datasets 0.4 that CoNeTTE imports
