"""Test whether two clips x and y, aligned at a given offset, contain the same waveform.

In two copies of one waveform, the phases of coinciding peaks differ only by a delay and a constant.
In different recordings they are independent, however similar the sounds are. The index does not use
phases, so they are independent evidence.
"""

from typing import NamedTuple

import numpy as np
import scipy  # imports each subpackage on first use

from aac_datasets.overlap.settings import (
    MAX_RECURRENCE,
    MIN_AGREEMENT,
    MIN_INSTANTS,
    MIN_SCORE,
    MIN_VOTES,
    PHASE_RADIANS,
    PITCH_HZ,
    SAMPLE_RATE,
    SUBDIVISIONS,
    TICK_SECONDS,
    WINDOW,
    Fingerprint,
    Floats,
    Integers,
    Mask,
    Records,
)

_OFFSET_TOLERANCE_TICKS = 3 * SUBDIVISIONS  # the error of the offset that the index proposes
_TIME_TOLERANCE_TICKS = SUBDIVISIONS
_PITCH_TOLERANCE = SUBDIVISIONS // 2
_BLOCK_TICKS = 8 * SUBDIVISIONS
_CONTEXT_BLOCKS = 8
_MIN_BLOCK_AGREEMENT = 0.3  # a block extends the shared interval if more of its peaks coincide
_SELF_TEST_PEAKS = 1024  # per comparison
_HALF_WINDOW_SECONDS = WINDOW / SAMPLE_RATE / 2

# The phase errors of true copies: a von Mises distribution, mixed with uniform outliers.
_CONCENTRATION, _OUTLIER_FRACTION = 10.0, 0.1
_NORMALIZER = float(np.i0(_CONCENTRATION))
_DELAY_FFT_SIZE = 8192
_MAX_DELAY_STEPS = 32  # on either side of zero: 4 ms
_HYPOTHESIS_COUNT = 10_000  # the approximate multiple-testing cost of fitting delay and constant

_INSTANT_TICKS = 2 * SUBDIVISIONS
_SAME_PITCH_TOLERANCE = 2
_MAX_RECURRENCE_PEAKS = 256


class Evidence(NamedTuple):
    """The result of comparing the clips x and y.

    Attributes:
        offset: The second in x at which y starts.
        start: The second in x at which the shared interval starts.
        stop: The second in x at which it ends.
        score: Log-likelihood ratio of the phases, for one recording against two.
        agreement: The fraction of peaks that coincide, in and around the shared interval.
        instant_count: Number of instants that add evidence. A repeated click has one or two.
        recurrence: The fraction of the shared peaks that recur in either clip. It is computed
            only below MIN_INSTANTS, and is otherwise 0.
    """

    offset: float
    start: float
    stop: float
    score: float
    agreement: float
    instant_count: int
    recurrence: float

    @property
    def is_match(self) -> bool:
        return (
            self.score >= MIN_SCORE
            and self.agreement >= MIN_AGREEMENT
            and self.recurrence <= MAX_RECURRENCE
        )


def compare_peaks(x: Records, y: Records, offset_ticks: int) -> Evidence | None:
    """Measure the evidence that two clips share a waveform. Return None if no peaks coincide.

    Args:
        x: The PEAK_RECORDs of one clip, sorted by time.
        y: Those of the other clip.
        offset_ticks: The approximate tick in x at which y starts.
    """
    x_ticks, y_ticks = x["tick"].astype(np.int64), y["tick"].astype(np.int64)
    i, j = find_close_pairs(x_ticks, y_ticks + offset_ticks, _OFFSET_TOLERANCE_TICKS)
    has_same_pitch = np.abs(x["pitch"][i].astype(np.int64) - y["pitch"][j]) <= _PITCH_TOLERANCE
    i, j = i[has_same_pitch], j[has_same_pitch]
    if not len(i):
        return None
    lags = x_ticks[i] - y_ticks[j]
    lag = int(np.sort(lags)[len(lags) // 2])
    has_same_lag = np.abs(lags - lag) <= _TIME_TOLERANCE_TICKS
    i, j = i[has_same_lag], j[has_same_lag]

    interval, agreement = _find_shared_interval(x_ticks, y_ticks + lag, x_ticks[i])
    i, j = i[interval], j[interval]
    start, stop = x_ticks[i[[0, -1]]] * TICK_SECONDS + [-_HALF_WINDOW_SECONDS, _HALF_WINDOW_SECONDS]
    # Each frequency counts once, or a tone or click in both clips would add evidence repeatedly.
    is_first = _is_first_at_pitch(x["pitch"], i) & _is_first_at_pitch(y["pitch"], j)
    score, offset, is_in_phase = _score_phases(x[i[is_first]], y[j[is_first]], lag)
    instant_count = len(np.unique(x_ticks[i[is_first][is_in_phase]] // _INSTANT_TICKS))
    recurrence = 0.0
    if instant_count < MIN_INSTANTS:
        recurrence = max(_compute_recurrence(x, i), _compute_recurrence(y, j))
    return Evidence(offset, float(start), float(stop), score, agreement, instant_count, recurrence)


def matches_itself(fingerprint: Fingerprint) -> bool:
    """Return whether an exact copy of the clip would be found."""
    if len(fingerprint.keys) <= MIN_VOTES:
        return False
    parts = np.array_split(fingerprint.peaks, 1 + len(fingerprint.peaks) // _SELF_TEST_PEAKS)
    results = (compare_peaks(part, part, 0) for part in parts)
    return any(evidence and evidence.is_match for evidence in results)


def _find_shared_interval(x: Integers, y: Integers, shared: Integers) -> tuple[slice, float]:
    """Return the slice of `shared` that is the best interval, and the agreement in and around it.

    The arguments are aligned ticks: of x's peaks, of y's, and of the peaks that coincide. Silence
    in either clip is neutral, because a quiet copy has lost its weak peaks.
    """
    origin = min(x[0], y[0])
    block_count = (max(x[-1], y[-1]) - origin) // _BLOCK_TICKS + 1
    x_counts, y_counts, shared_counts = (
        np.bincount((ticks - origin) // _BLOCK_TICKS, minlength=block_count)
        for ticks in (x, y, shared)
    )
    possible_counts = np.maximum(np.minimum(x_counts, y_counts), shared_counts)
    # The maximum-sum subarray of the blocks' gains.
    gain = np.concatenate([[0], np.cumsum(shared_counts - _MIN_BLOCK_AGREEMENT * possible_counts)])
    stop = int(np.argmax(gain - np.minimum.accumulate(gain)))
    if stop == 0:
        stop = int(np.argmax(shared_counts)) + 1
        start = stop - 1
    else:
        start = stop - 1 - int(np.argmin(gain[stop - 1 :: -1]))
    # A short interval is scored with its context. Otherwise one common click would be a match.
    padding = max(0, _CONTEXT_BLOCKS - (stop - start) // 2)
    context = slice(max(0, start - padding), stop + padding)
    agreement = np.sum(shared_counts[context] / np.maximum(possible_counts[context], 1))
    agreement /= np.count_nonzero(possible_counts[context])
    return slice(shared_counts[:start].sum(), shared_counts[:stop].sum()), float(agreement)


def _score_phases(x: Records, y: Records, lag: int) -> tuple[float, float, Mask]:
    """Return `Evidence.score`, `Evidence.offset`, and which peaks are in phase.

    Peak `y[n]` coincides with peak `x[n]` when it is delayed by `lag` ticks.
    """
    pitch = (x["pitch"].astype(np.int64) + y["pitch"]) // 2
    time_errors = (x["tick"].astype(np.int64) - y["tick"] - lag) * TICK_SECONDS
    differences = (x["phase"].astype(np.int64) - y["phase"]) * PHASE_RADIANS
    delay, residuals = _fit_delay(pitch, differences - 2 * np.pi * pitch * PITCH_HZ * time_errors)
    likelihood = np.exp(_CONCENTRATION * np.cos(residuals)) / _NORMALIZER
    mixture = _OUTLIER_FRACTION + (1 - _OUTLIER_FRACTION) * likelihood
    score = np.log(mixture).sum() - np.log(_HYPOTHESIS_COUNT)
    return float(score), lag * TICK_SECONDS + delay, likelihood > 1


def _fit_delay(pitch: Integers, differences: Floats) -> tuple[float, Floats]:
    """Fit a delay and a constant to phase `differences`. Return the seconds and the residuals."""
    phasors = np.zeros(_DELAY_FFT_SIZE, np.complex64)
    np.add.at(phasors, pitch, np.exp(1j * differences))
    steps = np.arange(-_MAX_DELAY_STEPS, _MAX_DELAY_STEPS + 1)
    correlation = np.abs(scipy.fft.ifft(phasors)[steps])
    best = 1 + int(np.argmax(correlation[1:-1]))
    before, peak, after = correlation[best - 1 : best + 2]
    shift = np.clip((after - before) / (2 * (2 * peak - before - after) + 1e-12), -1, 1)
    delay = float(steps[best] + shift) / (_DELAY_FFT_SIZE * PITCH_HZ)
    residuals = differences + 2 * np.pi * pitch * PITCH_HZ * delay
    return delay, residuals - np.angle(np.exp(1j * residuals).sum())


def _is_first_at_pitch(pitch: Records, indices: Integers) -> Mask:
    """Return which peaks of `indices` are the first of their pitch in the range that they span."""
    span = np.arange(indices.min(), indices.max() + 1)
    first_index = np.full(WINDOW * SUBDIVISIONS // 2, len(pitch))  # by pitch
    np.minimum.at(first_index, pitch[span], span)
    deviations = np.arange(-_SAME_PITCH_TOLERANCE, _SAME_PITCH_TOLERANCE + 1)[:, None]
    return np.asarray(first_index[pitch[indices] + deviations].min(axis=0) == indices)


def _compute_recurrence(peaks: Records, indices: Integers) -> float:
    """Return the largest fraction of `peaks[indices]` that recur in `peaks` at one nonzero lag."""
    sample = peaks[indices[:_MAX_RECURRENCE_PEAKS]]
    by_pitch = peaks[np.argsort(peaks["pitch"], kind="stable")]
    pitches = sample["pitch"].astype(np.int64), by_pitch["pitch"].astype(np.int64)
    i, j = find_close_pairs(*pitches, _SAME_PITCH_TOLERANCE)
    lags = by_pitch["tick"][j].astype(np.int64) - sample["tick"][i]
    return find_densest_range(lags[np.abs(lags) > _INSTANT_TICKS], SUBDIVISIONS)[0] / len(sample)


def expand_ranges(starts: Integers, stops: Integers) -> tuple[Integers, Integers]:
    """Return the arrays (i, j) of all pairs with `starts[i] <= j < stops[i]`."""
    counts = stops - starts
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) + (stops - np.cumsum(counts))[owners]


def find_close_pairs(
    values: Integers, sorted_values: Integers, tolerance: int
) -> tuple[Integers, Integers]:
    """Return the arrays (i, j) of all pairs with `|values[i] - sorted_values[j]| <= tolerance`."""
    starts = np.searchsorted(sorted_values, values - tolerance)
    return expand_ranges(starts, np.searchsorted(sorted_values, values + tolerance, side="right"))


def find_densest_range(values: Integers, width: int) -> tuple[int, int]:
    """Return the largest number of `values` in a range of `width`, and the start of that range."""
    if not len(values):
        return 0, 0
    values = np.sort(values)
    counts = np.searchsorted(values, values + width, side="right") - np.arange(len(values))
    return int(counts.max()), int(values[np.argmax(counts)])
