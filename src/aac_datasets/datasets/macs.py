"""MACS: 10 s of airports, parks and squares in 48 kHz stereo, with two to five captions each."""

from collections.abc import Mapping
from functools import cached_property

from aac_datasets.corpora.macs import read_competences
from aac_datasets.corpora.table import ClipTable
from aac_datasets.datasets.cards import MACSCard
from aac_datasets.datasets.columns import Column, TableColumn
from aac_datasets.datasets.corpus import CorpusDataset

__all__ = ["MACS", "MACSCard"]


class MACS(CorpusDataset):
    """One subset, full. `annotators_ids`, `competences` and `tags` are parallel to `captions`."""

    CARD = MACSCard()

    def get_competence(self, annotator_id: int) -> float:
        """Return the published competence score of `annotator_id`."""
        return self._competences[annotator_id]

    def get_annotator_id_to_competence_dict(self) -> dict[int, float]:
        return dict(self._competences)

    @cached_property
    def _competences(self) -> dict[int, float]:
        return read_competences(self._split)

    def _build_extra_columns(self, table: ClipTable) -> Mapping[str, Column]:
        per_caption = ("annotators_ids", "competences", "tags")
        names = (*per_caption, "identifier", "scene_label")
        return {name: TableColumn(name, name in per_caption) for name in names}
