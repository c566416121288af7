import numpy as np
import pytest

from aac_datasets.metrics.bootstrap import compute_intervals
from aac_datasets.metrics.ranking import compute_query_scores, compute_relevant_ranks, pool_by_group


@pytest.mark.parametrize(
    ("scores", "relevant", "expected"),
    [
        ([0.1, 0.9, 0.5], [2], [2]),
        ([0.1, 0.9, 0.5, 0.7], [0, 1], [1, 4]),
        ([0.5, 0.5, 0.5], [0], [3]),
        ([0.5, 0.5, 0.5, 0.1], [0, 1], [2, 3]),
        ([np.nan, 0.5, 0.1], [0], [3]),
        ([np.nan, 0.5, 0.1], [1], [2]),
    ],
)
def test_relevant_ranks_put_ties_and_nan_first(scores, relevant, expected):
    assert compute_relevant_ranks(np.array(scores), relevant).tolist() == expected


def test_query_scores_divide_by_all_relevant_clips():
    scores = compute_query_scores([np.array([4]), np.array([1, 3, 12, 40]), np.array([17])])
    assert {name: values.tolist() for name, values in scores.items()} == {
        "recall_at_1": [0, 1 / 4, 0],
        "recall_at_5": [1, 2 / 4, 0],
        "recall_at_10": [1, 2 / 4, 0],
        "map_at_10": pytest.approx([1 / 4, (1 + 2 / 3) / 4, 0]),
        "map_at_16": pytest.approx([1 / 4, (1 + 2 / 3 + 3 / 12) / 4, 0]),
    }


def test_pool_by_group_gains_no_precision_from_repeated_queries():
    values, groups = np.random.default_rng(0).random(40), np.arange(40)
    once = compute_intervals({"map": pool_by_group(values, groups)})
    repeated = compute_intervals({"map": pool_by_group(values.repeat(5), groups.repeat(5))})
    assert repeated["map"] == pytest.approx(once["map"])
