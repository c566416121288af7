"""Step-wise average precision for each of several labels, with bootstrap intervals."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from aac_datasets.metrics.bootstrap import (
    DEFAULT_RESAMPLES,
    FloatArray,
    Interval,
    compute_percentile_interval,
    iter_bootstrap_counts,
)


@dataclass(frozen=True)
class _Ranking:
    """The items in order of descending score, for one label."""

    order: np.ndarray
    positive_items: np.ndarray  # the items with a positive, in that order
    positive_counts: FloatArray  # of those items
    # For each of those, the last item with the same score, as an index into each sequence.
    last_tied_ranks: np.ndarray
    last_tied_positives: np.ndarray


class AveragePrecision:
    """The sum, over the distinct scores, of the precision times the increase in recall.

    It equals scikit-learn's `average_precision_score`: tied scores share one threshold, and nothing
    is interpolated, so a constant score gets the prevalence. An item may stand for several
    examples that share its score, such as the captions of an image.

    Args:
        scores: (items, labels), finite.
        positive_counts: (items, labels): how many of the item's examples have the label.
        example_counts: (items,), or one number for all items.
    """

    def __init__(
        self, scores: ArrayLike, positive_counts: ArrayLike, example_counts: ArrayLike = 1
    ) -> None:
        score_matrix, positives = np.asarray(scores), np.asarray(positive_counts, np.float64)
        self._example_counts = np.broadcast_to(example_counts, len(positives)).astype(np.float64)
        self._rankings = [
            _rank_items(*columns) for columns in zip(score_matrix.T, positives.T, strict=True)
        ]

    def compute(self, item_weights: FloatArray | None = None) -> FloatArray:
        """Return (..., labels) values from 0 to 1; NaN for a label without a positive.

        Args:
            item_weights: (..., items): how many times each item counts. Default: once.
        """
        weights = np.ones_like(self._example_counts) if item_weights is None else item_weights
        examples, values = weights * self._example_counts, []
        for ranking in self._rankings:
            positives = weights[..., ranking.positive_items] * ranking.positive_counts
            true_counts = positives.cumsum(-1)[..., ranking.last_tied_positives]
            retrieved = examples[..., ranking.order].cumsum(-1)[..., ranking.last_tied_ranks]
            precisions = true_counts / np.maximum(retrieved, 1e-12)
            with np.errstate(invalid="ignore"):
                values.append((positives * precisions).sum(-1) / positives.sum(-1))
        return np.stack(values, axis=-1)

    def compute_intervals(
        self, resamples: int = DEFAULT_RESAMPLES, seed: int = 0
    ) -> tuple[Interval, list[Interval | None]]:
        """Return percentile bootstrap intervals over the items: of the mean, and of each label.

        In each resample, the mean is over the labels that have a positive in it. A label that has
        none in any resample has no interval.
        """
        counts = iter_bootstrap_counts(len(self._example_counts), resamples, seed)
        values = np.ma.masked_invalid(np.concatenate(list(map(self.compute, counts))))
        mean_interval, *label_intervals = (
            compute_percentile_interval(column.compressed()) if column.count() else None
            for column in (values.mean(axis=1), *values.T)
        )
        return mean_interval or (0.0, 1.0), label_intervals


def _rank_items(scores: FloatArray, positive_counts: FloatArray) -> _Ranking:
    order = np.argsort(-scores, kind="stable")
    keys, positive_ranks = -scores[order], np.flatnonzero(positive_counts[order])
    last_tied_ranks = np.searchsorted(keys, keys[positive_ranks], "right") - 1
    last_tied_positives = np.searchsorted(positive_ranks, last_tied_ranks, "right") - 1
    items = order[positive_ranks]
    return _Ranking(order, items, positive_counts[items], last_tied_ranks, last_tied_positives)
