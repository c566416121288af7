"""Clips that resemble each other and share no recording: decoys, and the null distribution."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from aac_datasets.overlap.settings import MIN_SCORE, SUBDIVISIONS, Records
from aac_datasets.overlap.verification import compare_peaks, find_close_pairs, find_densest_range
from tests.support.sounds import (
    SAMPLE_RATE,
    make_common_sounds,
    make_dither,
    make_rain,
    randomize_phase,
)

_BACKGROUNDS_DB = (None, -70, -60, -50, -40, -30, -20)
_TAILS = (10, 30, 100)  # an exponential is fitted to this many top scores; the worst fit counts


def iter_decoys(real: list[np.ndarray]) -> Iterator[np.ndarray]:
    """No two of these may be paired, nor any with a real clip."""
    random = np.random.default_rng(1)
    silence = np.zeros(3 * SAMPLE_RATE)
    for index, samples in enumerate(real):
        yield np.concatenate([silence, randomize_phase(samples, random), silence])
        yield np.concatenate([make_dither(0, 3), make_rain(index, 5), make_dither(0, 3)])
    for seconds in range(1, 11):
        yield from (
            np.zeros(seconds * SAMPLE_RATE),
            make_dither(0, seconds),
            make_dither(seconds, seconds),
        )
    for sound, level, is_rain in itertools.product(
        make_common_sounds(12).values(), _BACKGROUNDS_DB, (False, True)
    ):
        count = SAMPLE_RATE * random.choice([5, 10])
        background = make_rain(random.integers(2**31, 2**32), count / SAMPLE_RATE)
        if not is_rain:
            background = randomize_phase(np.resize(real[random.integers(len(real))], count), random)
        gain = 0 if level is None else 10 ** (level / 20) / background.std()
        start = random.integers(2 * SAMPLE_RATE) * random.integers(2)  # half start at sample 0
        yield 0.4 * sound[start : start + count] + gain * background


def compute_best_aligned_score(x: Records, y: Records) -> float:
    """The score at the offset where most peaks coincide, whether the index proposes it or not."""
    y_by_pitch = y[np.argsort(y["pitch"])]
    i, j = find_close_pairs(
        x["pitch"].astype(int), y_by_pitch["pitch"].astype(int), SUBDIVISIONS // 2
    )
    _, lag = find_densest_range(
        x["tick"][i].astype(int) - y_by_pitch["tick"][j], 2 * SUBDIVISIONS - 1
    )
    evidence = compare_peaks(x, y, lag + SUBDIVISIONS)
    return evidence.score if evidence else -math.inf


def describe_null_distribution(scores: list[float]) -> dict[str, float]:
    top = np.sort(scores)[::-1]
    chance = max(
        count / len(scores) * math.exp((top[count] - MIN_SCORE) / np.mean(top[:count] - top[count]))
        for count in _TAILS
    )
    return {
        "pairs": len(scores),
        "highest score": round(float(top[0]), 1),
        "threshold": MIN_SCORE,
        "extrapolated chance of reaching it": float(f"{chance:.1e}"),
    }
