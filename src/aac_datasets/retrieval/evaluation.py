"""Rank a set's clips for its queries, and write the scores, the hits and DCASE's submission."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aac_datasets.base.environment import PathLike
from aac_datasets.base.files import check_output_path
from aac_datasets.base.tables import escape_formula_guard, write_csv, write_exact_csv
from aac_datasets.corpora.segments import get_clip_names
from aac_datasets.corpora.table import ClipTable
from aac_datasets.metrics.bootstrap import DEFAULT_RESAMPLES, FloatArray, compute_intervals
from aac_datasets.metrics.ranking import (
    RANKING_METRICS,
    Ranks,
    compute_query_scores,
    compute_relevant_ranks,
    pool_by_group,
)
from aac_datasets.retrieval.queries import Queries
from aac_datasets.retrieval.vectors import ClipVectors, select_top
from aac_datasets.training.results import get_audio_columns, get_reference_columns

_STORED_HIT_COUNT = 10


@dataclass(frozen=True, eq=False)
class Ranking:
    """The clips of one set, ranked for each of its queries.

    Attributes:
        table: The clips.
        clips: Their vectors.
        queries: The texts and their relevant clips.
        query_vectors: (queries, dim) unit vectors.
        caveats: Sentences that qualify the scores.
        resamples: Number of bootstrap resamples of the intervals.
        seed: Seed of the resampling.
    """

    table: ClipTable
    clips: ClipVectors
    queries: Queries
    query_vectors: Tensor
    caveats: Sequence[str] = ()
    resamples: int = DEFAULT_RESAMPLES
    seed: int = 0

    @cached_property
    def ranks(self) -> list[Ranks]:
        """For each query, the ascending ranks of its relevant clips, counted from 1."""
        # Without relevant clips, `relevant` is empty.
        rows = zip(self.queries.relevant, self._iter_similarities(), strict=False)
        return [compute_relevant_ranks(scores, relevant) for relevant, scores in rows]

    @cached_property
    def per_query(self) -> dict[str, FloatArray]:
        """The (queries,) values of each metric. Empty if the relevant clips are unknown."""
        return compute_query_scores(self.ranks) if self.ranks else {}

    @property
    def scores(self) -> dict[str, float]:
        """The mean of each metric over the queries."""
        return {name: float(values.mean()) for name, values in self.per_query.items()}

    @cached_property
    def intervals(self) -> dict[str, tuple[float, float]]:
        """95% bootstrap intervals. Queries with the same relevant clips are resampled together."""
        indices = {clips: index for index, clips in enumerate(dict.fromkeys(self.queries.relevant))}
        groups = np.array([indices[clips] for clips in self.queries.relevant])
        pooled = {name: pool_by_group(values, groups) for name, values in self.per_query.items()}
        return compute_intervals(pooled, self.resamples, self.seed)

    def compute_loss(self, temperature: float) -> float:
        """Return the mean cross-entropy of a query's relevant clips among all clips, in nats."""
        rows = zip(self.queries.relevant, self._iter_similarities(), strict=True)
        log_probs = (
            torch.from_numpy(scores / temperature).log_softmax(0)[list(relevant)].mean()
            for relevant, scores in rows
        )
        return -statistics.fmean(map(float, log_probs))

    def to_dict(self) -> dict[str, Any]:
        """Return what `evaluate --json` prints, which is also the entry of scores.json."""
        return {
            "clips": len(self.table),
            "queries": len(self.queries.texts),
            "clip_list_hash": self.table.compute_clip_list_hash(),
            **self.scores,
            "intervals": {name: list(interval) for name, interval in self.intervals.items()},
            "caveats": list(self.caveats),
        }

    def __str__(self) -> str:
        return format_scores(self.table.name, self.to_dict())

    def write_submission(self, path: PathLike, force: bool = False) -> Path:
        """Write DCASE's similarity matrix: the query in the column `index`, then one per clip."""
        path = check_output_path(path, force)
        rows = (
            [escape_formula_guard(text), *map("{:.9g}".format, scores.tolist())]
            for text, scores in zip(self.queries.texts, self._iter_similarities(), strict=True)
        )
        names = map(escape_formula_guard, get_clip_names(self.table))
        write_exact_csv(path, ["index", *names], rows)
        return path

    def write_hits(self, path: Path) -> None:
        """Write a row per query: its best relevant clip, that clip's rank, and the first hits."""
        names, hit_count = get_clip_names(self.table), min(_STORED_HIT_COUNT, len(self.table))

        def iter_rows() -> Iterator[list[object]]:
            for row, scores in enumerate(self._iter_similarities()):
                cells: list[object] = [self.queries.texts[row]]
                relevant = self.queries.relevant[row] if self.ranks else ()
                if relevant:
                    cells += [names[max(relevant, key=scores.__getitem__)], self.ranks[row][0]]
                    cells += [float(values[row]) for values in self.per_query.values()]
                for clip in select_top(scores, hit_count, last=relevant):
                    cells += [names[clip], round(float(scores[clip]), 4)]
                yield cells

        header = ["query", *(["file_name", "rank", *self.per_query] if self.ranks else [])]
        header += [f"{name}_{n + 1}" for n in range(hit_count) for name in ("hit", "score")]
        write_csv(path, header, iter_rows())

    def write_per_clip(self, path: Path) -> None:
        """Write a row per clip, with the means over its captions. The queries must be those."""
        clips = np.array([clip for (clip,) in self.queries.relevant])
        counts = np.bincount(clips, minlength=len(self.table))
        columns = get_audio_columns(self.table, get_clip_names(self.table))
        columns["queries"] = counts.tolist()
        for name, values in self.per_query.items():
            sums = np.bincount(clips, values, len(counts)).tolist()
            columns[name] = [s / n if n else "" for s, n in zip(sums, counts.tolist(), strict=True)]
        columns |= get_reference_columns(self.table.values("captions"))
        write_csv(path, list(columns), zip(*columns.values(), strict=True))

    def _iter_similarities(self) -> Iterator[NDArray[np.float32]]:
        return self.clips.iter_scores(self.query_vectors)


def format_scores(set_name: str, entry: dict[str, Any]) -> str:
    """Format the result of `Ranking.to_dict` for a terminal."""
    lines = [f"{set_name}: {entry['queries']:,} queries, {entry['clips']:,} clips"]
    lines += [f"  {caveat}" for caveat in entry["caveats"]]
    for name in filter(entry.__contains__, RANKING_METRICS):
        low, high = entry["intervals"][name]
        lines.append(f"  {name:12} {entry[name]:.4f}  ({low:.4f} to {high:.4f})")
    return "\n".join(lines)
