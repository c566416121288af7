"""MusicCaps: 10 s of music from YouTube, with one caption of several sentences each."""

from collections.abc import Mapping

from aac_datasets.corpora import ClipTable
from aac_datasets.datasets.cards import MusicCapsCard
from aac_datasets.datasets.columns import Column, TableColumn
from aac_datasets.datasets.video_corpus import VideoCorpusDataset

__all__ = ["MusicCaps", "MusicCapsCard"]


class MusicCaps(VideoCorpusDataset):
    """Subsets: train and eval, as in AudioSet. See `VideoCorpusDataset` for the parameters.

    Items also have `youtube_id`, `start_time` (seconds), `aspects` (short phrases),
    `audioset_labels` (class ids such as "/m/04rlf"), `author_id` and `is_balanced_subset`.
    """

    CARD = MusicCapsCard()

    def _build_extra_columns(self, table: ClipTable) -> Mapping[str, Column]:
        return {name: TableColumn(name) for name in table.extra_column_names}
