"""Align tokens, audio frames and ratings to time steps of 100 ms. Step k is at k / 10 seconds."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

STEPS_PER_SECOND = 10
SILENCE_INDEX = -1
MAX_SECONDS = 24 * 3600

Float64Array = NDArray[np.float64]
Float32Array = NDArray[np.float32]
IndexArray = NDArray[np.int64]

_EPSILON = 1e-6  # so that both 0.3 and 0.1 + 0.2 map to step 3


class AlignedFeatures(NamedTuple):
    """One source's features of one recording. A vector that spans several steps is stored once.

    Attributes:
        vectors: (tokens, dim).
        indices: (steps,). Each step's row of `vectors`, or `SILENCE_INDEX`.
    """

    vectors: Float32Array
    indices: IndexArray


def count_steps(duration: float) -> int:
    """Count the steps in `duration` seconds, both endpoints included: 300 s have 3,001."""
    return math.floor(duration * STEPS_PER_SECOND + _EPSILON) + 1


def get_step_times(step_count: int) -> Float64Array:
    """Return the times of `step_count` steps, in seconds."""
    return np.arange(step_count) / STEPS_PER_SECOND


def align_tokens(
    starts: Float64Array, ends: Float64Array, token_counts: Sequence[int], step_count: int
) -> IndexArray:
    """Divide each utterance evenly among its tokens, and return each step's token index.

    A token covers a half-open interval. Where utterances overlap, the later one takes precedence.

    Args:
        starts: (utterances,), in seconds. Negative for one that starts before the recording.
        ends: (utterances,), in seconds.
        token_counts: Number of tokens of each utterance.
        step_count: Length of the result, which has `SILENCE_INDEX` outside the utterances.
    """
    indices, token_offset = np.full(step_count, SILENCE_INDEX), 0
    for start, end, token_count in zip(starts, ends, token_counts, strict=True):
        if token_count:
            edges = np.linspace(start, end, token_count + 1) * STEPS_PER_SECOND
            first_steps = np.maximum(np.ceil(edges - _EPSILON).astype(np.int64), 0)
            first_steps = np.minimum(first_steps, step_count)
            tokens = token_offset + np.arange(token_count)
            indices[first_steps[0] : first_steps[-1]] = tokens.repeat(np.diff(first_steps))
        token_offset += token_count
    return indices


def pool_frames(frames: Float32Array, frame_rate: float, step_count: int) -> AlignedFeatures:
    """Average the frames within 50 ms of each step. A step without any repeats the previous one.

    Args:
        frames: (frames, dim).
        frame_rate: Frames per second.
        step_count: Number of steps of the result.
    """
    edges = (np.arange(step_count + 1) - 0.5) * frame_rate / STEPS_PER_SECOND
    first_frames = np.ceil(edges - _EPSILON).astype(np.int64).clip(0, len(frames))
    frame_counts = np.diff(first_frames)
    has_frames = frame_counts > 0
    sums = np.add.reduceat(frames[: first_frames[-1]], first_frames[:-1][has_frames])
    means = (sums / frame_counts[has_frames, None]).astype(np.float32)
    return AlignedFeatures(means, np.cumsum(has_frames) - 1)


def interpolate_ratings(times: Float64Array, values: Float64Array, step_count: int) -> Float64Array:
    """Interpolate `values` at `times` (seconds) linearly to (step_count,).

    Nothing is extrapolated: steps before the first rating and after the last are NaN.
    """
    step_times = get_step_times(step_count)
    is_rated = (step_times >= times[0] - _EPSILON) & (step_times <= times[-1] + _EPSILON)
    return np.where(is_rated, np.interp(step_times, times, values), np.nan)
