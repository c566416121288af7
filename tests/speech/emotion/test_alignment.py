"""The alignment of tokens, frames and ratings to steps of 100 ms."""

from fractions import Fraction

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from aac_datasets.speech.emotion.alignment import (
    AlignedFeatures,
    align_tokens,
    count_steps,
    interpolate_ratings,
    pool_frames,
)
from tests.speech.emotion.dense import to_dense


def test_align_tokens_matches_worked_example():
    # Three tokens share 0.25 to 1.0 s: they change at 0.5 and 0.75. Two share 1.2 to 1.5 s.
    indices = align_tokens([0.25, 1.0, 1.2], [1.0, 1.2, 1.5], [3, 0, 2], step_count=17)
    assert indices.tolist() == [-1, -1, -1, 0, 0, 1, 1, 1, 2, 2, -1, -1, 3, 3, 4, -1, -1]
    dense = to_dense(AlignedFeatures(np.arange(1, 6, dtype=np.float32)[:, None], indices))
    assert dense[:, 0].tolist() == [0, 0, 0, 1, 1, 2, 2, 2, 3, 3, 0, 0, 4, 4, 5, 0, 0]


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 300), st.integers(0, 150), st.integers(0, 9)), max_size=5))
def test_align_tokens_matches_exact_arithmetic(intervals):
    utterances = [(Fraction(a, 100), Fraction(b, 100), count) for a, b, count in sorted(intervals)]
    spans = [
        (start + length * i / count, start + length * (i + 1) / count)
        for start, length, count in utterances
        for i in range(count)
    ]
    expected = [
        max(
            (index for index, (a, b) in enumerate(spans) if a <= Fraction(step, 10) < b), default=-1
        )
        for step in range(35)
    ]
    starts, ends = [float(s[0]) for s in utterances], [float(s[0] + s[1]) for s in utterances]
    assert align_tokens(starts, ends, [s[2] for s in utterances], 35).tolist() == expected


def test_count_steps_includes_both_endpoints():
    assert [count_steps(seconds) for seconds in (300, 0.3, 0.39, 0)] == [3001, 4, 4, 1]


def test_interpolate_ratings_does_not_extrapolate():
    values = interpolate_ratings(np.array([0.08, 0.12, 0.32]), np.array([0.0, 1.0, 0.0]), 5)
    np.testing.assert_allclose(values, [np.nan, 0.5, 0.6, 0.1, np.nan])


def test_pool_frames_averages_around_each_step():
    frames = np.arange(14, dtype=np.float32)[:, None]
    # At 20 ms, step 1 has the frames from 60 to 140 ms.
    assert to_dense(pool_frames(frames, 50, 5))[:, 0].tolist() == [1, 5, 10, 13, 13]
    assert to_dense(pool_frames(frames, 1 / 0.32, 8))[:, 0].tolist() == [0, 0, 0, 1, 1, 1, 2, 2]


def test_align_tokens_omits_tokens_before_time_zero():
    assert align_tokens([-0.2], [0.2], [4], step_count=3).tolist() == [2, 3, -1]
