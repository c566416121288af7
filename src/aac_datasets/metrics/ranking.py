"""Retrieval metrics: recall and mean average precision at a rank, as DCASE defines them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from aac_datasets.metrics.bootstrap import FloatArray, PooledScore

_RECALL_CUTOFFS, _PRECISION_CUTOFFS = (1, 5, 10), (10, 16)
RANKING_METRICS = (
    *(f"recall_at_{cutoff}" for cutoff in _RECALL_CUTOFFS),
    *(f"map_at_{cutoff}" for cutoff in _PRECISION_CUTOFFS),
)

Ranks = NDArray[np.int64]


def compute_relevant_ranks(scores: NDArray[np.floating], relevant: Sequence[int]) -> Ranks:
    """Return the ascending ranks, from 1, of one query's relevant clips.

    Ties never raise a score: a relevant clip ranks after every other clip with an equal score or
    with NaN, and a relevant clip with NaN ranks after all of them.

    Args:
        scores: (clips,) similarity of each clip to the query.
        relevant: The distinct indices of the relevant clips.
    """
    relevant_scores = -np.sort(-scores[list(relevant)])  # descending, with NaN last
    is_lower = np.delete(scores, list(relevant)) < relevant_scores[:, None]
    ranks: Ranks = (~is_lower).sum(1) + np.arange(1, len(relevant) + 1)
    return ranks


def compute_query_scores(query_ranks: Sequence[Ranks]) -> dict[str, FloatArray]:
    """Return the (queries,) values of each of `RANKING_METRICS`.

    Recall is the fraction of a query's relevant clips within the cutoff. Average precision is
    divided by the number of all its relevant clips, also if that exceeds the cutoff.

    Args:
        query_ranks: The non-empty result of `compute_relevant_ranks` for each query.
    """
    counts = np.array([len(ranks) for ranks in query_ranks])
    ranks, offsets = np.concatenate(query_ranks), counts.cumsum() - counts
    precisions = (np.arange(1, len(ranks) + 1) - offsets.repeat(counts)) / ranks
    terms = [1.0 * (ranks <= cutoff) for cutoff in _RECALL_CUTOFFS]
    terms += [precisions * (ranks <= cutoff) for cutoff in _PRECISION_CUTOFFS]
    means = (np.add.reduceat(values, offsets) / counts for values in terms)
    return dict(zip(RANKING_METRICS, means, strict=True))


def pool_by_group(values: FloatArray, groups: NDArray[np.int64]) -> PooledScore:
    """Return the mean of the (queries,) `values`, with each of `groups` as one resampled item.

    The captions of one clip succeed or fail together, so resampling them separately would give
    intervals that are too narrow.
    """
    indices = np.unique(groups, return_inverse=True)[1]
    return PooledScore.ratio(np.bincount(indices, values), np.bincount(indices))
