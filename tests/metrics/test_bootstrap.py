import numpy as np
import pytest
from scipy import stats

from aac_datasets.base.errors import UsageError
from aac_datasets.metrics.bootstrap import (
    PooledScore,
    compute_intervals,
    compute_paired_differences,
)


def test_compute_intervals_of_ratio_equals_scipy():
    generator = np.random.default_rng(0)
    errors, words = generator.poisson(2, 300), generator.poisson(12, 300)
    expected = stats.bootstrap(
        (errors, words),
        lambda errors, words, axis: errors.sum(axis) / words.sum(axis),
        paired=True,
        method="percentile",
        rng=generator,
    ).confidence_interval
    result = compute_intervals({"wer": PooledScore.ratio(errors, words)}, resamples=10_000)["wer"]
    assert result == pytest.approx(expected, abs=(expected.high - expected.low) / 25)


def test_compute_intervals_depends_on_seed_not_on_other_scores():
    first, second = map(PooledScore.mean, np.random.default_rng(0).random((2, 50)))
    single = compute_intervals({"a": first})["a"]
    assert compute_intervals({"b": second, "a": first})["a"] == pytest.approx(single, abs=1e-12)
    assert compute_intervals({"a": first}, seed=1)["a"] != single


def test_paired_differences_detects_small_consistent_gain():
    generator = np.random.default_rng(0)
    worse = generator.random(200)
    better = worse + generator.normal(0.005, 0.02, 200)
    result = compute_paired_differences(
        {"a": PooledScore.mean(better)}, {"a": PooledScore.mean(worse)}, 20_000
    )["a"]
    expected = stats.ttest_rel(better, worse)
    assert result.difference == pytest.approx(np.mean(better - worse))
    assert result.interval == pytest.approx(expected.confidence_interval(), abs=2e-4)
    assert result.p_value == pytest.approx(expected.pvalue, abs=0.005)
    assert result.p_value < 0.05


@pytest.mark.parametrize("item_count", [3, 100])
def test_paired_differences_keeps_false_positive_rate(item_count):
    generator = np.random.default_rng(0)
    first, second = (
        {
            str(trial): PooledScore.mean(generator.exponential(size=item_count))
            for trial in range(400)
        }
        for _ in range(2)
    )
    p_values = [result.p_value for result in compute_paired_differences(first, second).values()]
    assert np.mean(np.array(p_values) < 0.05) < 0.08


def test_paired_differences_of_identical_systems_is_zero():
    system = {"a": PooledScore.mean(np.arange(10))}
    result = compute_paired_differences(system, system)["a"]
    assert (result.difference, result.interval, result.p_value) == (0, (0, 0), 1)


@pytest.mark.parametrize(
    "options", [{"resamples": 0}, {"resamples": 10**9}, {"resamples": 10.5}, {"seed": -1}]
)
def test_compute_intervals_rejects_invalid_options(options):
    with pytest.raises(UsageError):
        compute_intervals({"a": PooledScore.mean([1, 2])}, **options)
