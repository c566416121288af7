"""Confidence intervals and paired tests for any score that is computed from per-item statistics."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from aac_datasets.base.errors import UsageError

CONFIDENCE = 0.95
DEFAULT_RESAMPLES = 1000
MAX_RESAMPLES = 1_000_000
_MIN_P_VALUE = 1e-12
_TOLERANCE = 1e-12  # scores that differ by less are equal
_WEIGHTS_PER_BLOCK = 2**16  # fits in the CPU cache

FloatArray = NDArray[np.float64]
Interval = tuple[float, float]
# Maps (generator, resample count, item count) to (resamples, items) weights.
_WeightSampler = Callable[[np.random.Generator, int, int], FloatArray]


@dataclass(frozen=True, eq=False)
class PooledScore:
    """A score that is a function of sufficient statistics summed over the items.

    Attributes:
        statistics: (items, k).
        score: Maps (..., k) sums of `statistics` to (...) scores.
    """

    statistics: FloatArray
    score: Callable[[FloatArray], FloatArray]

    @classmethod
    def ratio(cls, numerators: ArrayLike, denominators: ArrayLike) -> Self:
        """Create the score `sum(numerators) / sum(denominators)` from (items,) arrays."""
        return cls(np.stack([numerators, denominators], axis=1, dtype=np.float64), _compute_ratio)

    @classmethod
    def mean(cls, values: ArrayLike) -> Self:
        """Create the score that is the mean of (items,) `values`."""
        return cls.ratio(values, np.ones_like(values))

    @property
    def total(self) -> float:
        """The corpus-level score."""
        return float(self.score(self.statistics.sum(axis=0)))

    @property
    def per_item(self) -> FloatArray:
        """(items,) score of each item."""
        return self.score(self.statistics)


@dataclass(frozen=True)
class Difference:
    """The first system's score minus the second's, with its interval and two-sided p-value."""

    difference: float
    interval: Interval
    p_value: float

    def to_dict(self) -> dict[str, Any]:
        return {"difference": self.difference, "interval": self.interval, "p_value": self.p_value}


def compute_intervals(
    scores: Mapping[str, PooledScore], resamples: int = DEFAULT_RESAMPLES, seed: int = 0
) -> dict[str, Interval]:
    """Compute percentile bootstrap intervals at the level `CONFIDENCE`.

    Args:
        scores: Scores over the same items, by name. All use the same resamples.
        resamples: Number of bootstrap resamples.
        seed: Seed of the resampling.
    """
    sums = _iter_weighted_sums(list(scores.values()), _sample_bootstrap_counts, resamples, seed)
    return {
        name: compute_percentile_interval(pooled.score(resampled))
        for (name, pooled), resampled in zip(scores.items(), sums, strict=True)
    }


def compute_paired_differences(
    first: Mapping[str, PooledScore],
    second: Mapping[str, PooledScore],
    resamples: int = DEFAULT_RESAMPLES,
    seed: int = 0,
) -> dict[str, Difference]:
    """Compare two systems: intervals by paired bootstrap, p-values by a permutation test.

    The permutation test keeps its nominal error rate on few items; a bootstrap p-value does not.

    Args:
        first: The first system's scores, by name.
        second: The second system's scores, with the same names and items.
        resamples: Number of bootstrap resamples, and of permutations.
        seed: Seed of both.
    """
    interleaved = [system[name] for name in first for system in (first, second)]
    resampled = _iter_weighted_sums(interleaved, _sample_bootstrap_counts, resamples, seed)
    swapped = _iter_weighted_sums(interleaved, _sample_swap_masks, resamples, seed)
    differences = {}
    for name, a in first.items():
        b = second[name]
        observed = a.total - b.total
        interval = compute_percentile_interval(a.score(next(resampled)) - b.score(next(resampled)))
        delta = next(swapped) - next(swapped)
        permuted = a.score(a.statistics.sum(0) - delta) - b.score(b.statistics.sum(0) + delta)
        extreme_count = int((np.abs(permuted) >= abs(observed) - _TOLERANCE).sum())
        differences[name] = Difference(observed, interval, (extreme_count + 1) / (resamples + 1))
    return differences


def compute_seed_differences(
    first: Sequence[Mapping[str, PooledScore]],
    second: Sequence[Mapping[str, PooledScore]],
    resamples: int = DEFAULT_RESAMPLES,
    seed: int = 0,
) -> dict[str, Difference]:
    """Compare two systems' means over training seeds, with both items and seeds as random effects.

    The variance of the difference is its paired bootstrap variance over the items, plus each
    system's variance between seeds over its seed count. The seed-by-item interaction is part of
    both terms, so it is subtracted from the second. Seeds are not resampled, because a bootstrap of
    three values underestimates their variance: the critical value is instead the
    variance-weighted mean of the two terms' Student quantiles (Cochran and Cox), with Welch's
    degrees of freedom for the seeds. A system with one seed is treated as fixed. If both have one,
    this is `compute_paired_differences`.

    Args:
        first: For each seed of the first system, its scores by name.
        second: The same for the second system, with the same names and items. Seeds are unpaired.
        resamples: Number of bootstrap resamples.
        seed: Seed of the resampling.
    """
    if len(first) == len(second) == 1:
        return compute_paired_differences(first[0], second[0], resamples, seed)
    if resamples < 2:
        raise UsageError(f"resamples is {resamples}. A variance needs two or more.")
    runs = [*first, *second]
    ordered = [run[name] for name in first[0] for run in runs]
    sums = _iter_weighted_sums(ordered, _sample_bootstrap_counts, resamples, seed)
    differences = {}
    for name, pooled in first[0].items():
        totals = np.array([run[name].total for run in runs])
        resampled = np.stack([run[name].score(next(sums)) for run in runs])
        differences[name] = _test_seed_means(totals, resampled, len(first), len(pooled.statistics))
    return differences


def _test_seed_means(
    totals: FloatArray, resampled: FloatArray, first_count: int, item_count: int
) -> Difference:
    """`totals` is (runs,) and `resampled` is (runs, resamples), with the first system's first."""
    from scipy.optimize import brentq
    from scipy.special import stdtr, stdtrit

    first, second = slice(first_count), slice(first_count, None)
    observed = float(totals[first].mean() - totals[second].mean())
    item_variance = (resampled[first].mean(axis=0) - resampled[second].mean(axis=0)).var(ddof=1)
    seed_variance, welch_terms = 0.0, []
    for system in (first, second):
        if (seed_count := len(totals[system])) > 1:
            residuals = resampled[system] - resampled[system].mean(axis=1, keepdims=True)
            interaction = residuals.var(axis=0, ddof=1).mean()
            between_seeds = totals[system].var(ddof=1)
            seed_variance += max(between_seeds - interaction, 0) / seed_count
            welch_terms.append((between_seeds / seed_count + _TOLERANCE**2, seed_count - 1))
    error = float(np.sqrt(item_variance + seed_variance))
    if error < _TOLERANCE:
        return Difference(observed, (observed, observed), float(abs(observed) < _TOLERANCE))
    terms, term_degrees = np.array(welch_terms).T
    degrees = np.array([max(item_count - 1, 1), terms.sum() ** 2 / (terms**2 / term_degrees).sum()])
    weights = np.array([item_variance, seed_variance]) / error

    def compute_margin(level: float) -> float:
        return -float(weights @ stdtrit(degrees, level / 2))

    # The p-value is the level whose margin is |observed|. Each component's own p-value bounds it.
    bounds = np.clip(2 * stdtr(degrees, -abs(observed) / error), _MIN_P_VALUE, 1)
    low, high = float(bounds.min()), float(bounds.max())
    if compute_margin(low) <= abs(observed):
        p_value = low
    elif compute_margin(high) >= abs(observed):
        p_value = high
    else:
        p_value = brentq(lambda p: compute_margin(p) - abs(observed), low, high, xtol=_MIN_P_VALUE)
    margin = compute_margin(1 - CONFIDENCE)
    return Difference(observed, (observed - margin, observed + margin), float(p_value))


def validate_resampling(resamples: int, seed: int) -> None:
    """Raise UsageError unless `resamples` and `seed` are integers in their valid ranges."""
    if not (isinstance(resamples, int | np.integer) and 1 <= resamples <= MAX_RESAMPLES):
        raise UsageError(
            f"resamples is {resamples!r}. Give an integer from 1 to {MAX_RESAMPLES:,}."
        )
    if not (isinstance(seed, int | np.integer) and seed >= 0):
        raise UsageError(f"seed is {seed!r}. Give a non-negative integer.")


def iter_bootstrap_counts(item_count: int, resamples: int, seed: int) -> Iterator[FloatArray]:
    """Yield (resamples, items) counts in blocks, for a score that is not a `PooledScore`."""
    validate_resampling(resamples, seed)
    return _iter_weights(_sample_bootstrap_counts, item_count, resamples, seed)


def _iter_weights(
    sample_weights: _WeightSampler, item_count: int, resamples: int, seed: int
) -> Iterator[FloatArray]:
    generator, block_size = np.random.default_rng(seed), max(8, _WEIGHTS_PER_BLOCK // item_count)
    for start in range(0, resamples, block_size):
        yield sample_weights(generator, min(block_size, resamples - start), item_count)


def _iter_weighted_sums(
    scores: list[PooledScore], sample_weights: _WeightSampler, resamples: int, seed: int
) -> Iterator[FloatArray]:
    """Yield (resamples, k) sums of each score's statistics, under shared random item weights."""
    validate_resampling(resamples, seed)
    if not scores:
        return
    # The BLEU orders share one statistics array.
    unique_arrays = {id(pooled.statistics): pooled.statistics for pooled in scores}
    columns = np.concatenate(list(unique_arrays.values()), axis=1)
    blocks = _iter_weights(sample_weights, len(columns), resamples, seed)
    sums = np.concatenate([weights @ columns for weights in blocks])
    ends = np.cumsum([statistics.shape[1] for statistics in unique_arrays.values()])
    sums_by_id = dict(zip(unique_arrays, np.split(sums, ends[:-1], axis=1), strict=True))
    yield from (sums_by_id[id(pooled.statistics)] for pooled in scores)


def _sample_bootstrap_counts(
    generator: np.random.Generator, resample_count: int, item_count: int
) -> FloatArray:
    """Return how many times each resample contains each item."""
    indices = generator.integers(item_count, size=(resample_count, item_count))
    indices += np.arange(resample_count)[:, None] * item_count
    counts = np.bincount(indices.ravel(), minlength=indices.size)
    return counts.reshape(resample_count, item_count).astype(np.float64)


def _sample_swap_masks(
    generator: np.random.Generator, resample_count: int, item_count: int
) -> FloatArray:
    """Return 1 for the items on which a permutation swaps the two systems, else 0."""
    return generator.integers(2, size=(resample_count, item_count), dtype=bool).astype(np.float64)


def compute_percentile_interval(scores: FloatArray) -> Interval:
    """Return the central `CONFIDENCE` range of the (resamples,) `scores`."""
    low, high = np.quantile(scores, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return float(low), float(high)


def _compute_ratio(sums: FloatArray) -> FloatArray:
    return sums[..., 0] / sums[..., 1]
