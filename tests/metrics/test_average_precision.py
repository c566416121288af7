import numpy as np
import pytest
from sklearn.metrics import average_precision_score

from aac_datasets.metrics.average_precision import AveragePrecision


@pytest.mark.parametrize("distinct_score_count", [1, 3, 10**6])
def test_average_precision_equals_scikit_learn_on_expanded_examples(distinct_score_count):
    random = np.random.default_rng(0)
    scores = random.integers(distinct_score_count, size=(60, 4)).astype(np.float32)
    example_counts, weights = random.integers(1, 6, 60), random.integers(3, size=(2, 60))
    positive_counts = random.binomial(example_counts[:, None], [0.05, 0.2, 0.5, 1])
    labels = np.concatenate(
        [
            np.arange(n)[:, None] < row
            for n, row in zip(example_counts, positive_counts, strict=True)
        ]
    )

    def compute_expected(item_weights):
        rows = np.arange(len(labels)).repeat(item_weights.repeat(example_counts))
        expanded = scores.repeat(example_counts, axis=0)
        return average_precision_score(labels[rows], expanded[rows], average=None)

    metric = AveragePrecision(scores, positive_counts, example_counts)
    assert metric.compute() == pytest.approx(compute_expected(np.ones(60, int)))
    assert metric.compute(weights) == pytest.approx(np.array(list(map(compute_expected, weights))))


def test_average_precision_is_undefined_without_positive():
    metric = AveragePrecision([[0.2, 0.2], [0.1, 0.1]], [[1, 0], [0, 0]])
    assert metric.compute() == pytest.approx([1, np.nan], nan_ok=True)
    assert metric.compute_intervals() == ((1, 1), [(1, 1), None])


def test_compute_intervals_resamples_items_not_examples():
    random = np.random.default_rng(0)
    labels = random.random((200, 3)) < 0.3
    scores = labels + random.normal(size=labels.shape)
    metric = AveragePrecision(scores, labels)
    low, high = metric.compute_intervals()[0]
    assert low < metric.compute().mean() < high
    five_copies = AveragePrecision(scores, 5 * labels, 5)
    assert five_copies.compute_intervals()[0] == pytest.approx((low, high))
    assert (
        AveragePrecision(*(x.repeat(5, 0) for x in (scores, labels))).compute_intervals()[0][0]
        > low
    )
