"""The test over clips and seeds, on simulated per-clip scores."""

import numpy as np
import pytest
from scipy import stats

from aac_datasets.metrics.bootstrap import (
    PooledScore,
    compute_paired_differences,
    compute_seed_differences,
)

CLIP_COUNT, TRIAL_COUNT, RESAMPLES = 100, 400, 100


def simulate_system(generator, seed_count, seed_deviation, mean=0.0):
    """Return (seeds, clips) scores: a clip effect, a seed effect and their interaction."""
    return (
        mean
        + generator.normal(0, 0.2, CLIP_COUNT)
        + generator.normal(0, seed_deviation, (seed_count, 1))
        + generator.normal(0, 0.2, (seed_count, CLIP_COUNT))
    )


def pool_runs(scores):
    return [{"score": PooledScore.mean(row)} for row in scores]


def measure_rejection_rates(seed_deviation, effect=0.0, baseline_seed_count=3):
    """Return the rates of the test over clips and seeds, and of the clips-only test."""
    generator, p_values = np.random.default_rng(0), []
    for trial in range(TRIAL_COUNT):
        first = simulate_system(generator, 3, seed_deviation, effect)
        baseline_deviation = seed_deviation * (baseline_seed_count > 1)
        second = simulate_system(generator, baseline_seed_count, baseline_deviation)
        both = compute_seed_differences(pool_runs(first), pool_runs(second), RESAMPLES, trial)
        means = pool_runs([first.mean(axis=0), second.mean(axis=0)])
        clips_only = compute_paired_differences(*means, RESAMPLES, trial)
        p_values.append([both["score"].p_value, clips_only["score"].p_value])
    return (np.array(p_values) < 0.05).mean(axis=0)


def test_seed_test_keeps_nominal_rate_where_clip_test_does_not():
    rate, clips_only_rate = measure_rejection_rates(seed_deviation=0.08)
    assert 0.025 < rate < 0.085
    assert clips_only_rate > 0.3


def test_seed_test_keeps_nominal_rate_without_seed_effect():
    assert 0.02 < measure_rejection_rates(seed_deviation=0)[0] < 0.075


def test_seed_test_keeps_nominal_rate_against_fixed_system():
    rate, clips_only_rate = measure_rejection_rates(seed_deviation=0.08, baseline_seed_count=1)
    assert 0.025 < rate < 0.085 < clips_only_rate / 2


def test_seed_test_detects_real_difference():
    assert measure_rejection_rates(seed_deviation=0.08, effect=0.35)[0] > 0.8


def test_seed_test_equals_welch_test_without_clip_variance():
    first, second = [0.31, 0.35, 0.30], [0.22, 0.29, 0.27, 0.2]
    runs = (pool_runs(np.outer(scores, np.ones(20))) for scores in (first, second))
    actual = compute_seed_differences(*runs)["score"]
    expected = stats.ttest_ind(first, second, equal_var=False)
    assert actual.p_value == pytest.approx(expected.pvalue)
    assert actual.interval == pytest.approx(tuple(expected.confidence_interval()))


def test_seed_test_finds_no_difference_between_identical_runs():
    runs = pool_runs([[0.1, 0.5, 0.9]] * 3)
    assert compute_seed_differences(runs, runs[:1])["score"].p_value == 1
