"""Augmentation of a waveform that keeps its length, and so its number of frames."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from annotated_types import Interval
from numpy.typing import NDArray

from aac_datasets.base.config import Config, Fraction, NonNegativeFloat

_NOISE_RANGE_DB = 30


@dataclass(frozen=True)
class WaveformAugmentation(Config):
    """The limits of the random changes, which are drawn uniformly for each clip of each batch.

    Attributes:
        max_gain_db: The level changes by up to this, in either direction.
        max_shift: The clip is rotated by up to this fraction of its length, in either direction.
        max_speed_change: It plays faster or slower by up to this fraction, which changes the pitch.
        min_snr_db: White noise is added at this signal-to-noise ratio, or at up to 30 dB more.
            None adds no noise.
    """

    max_gain_db: Annotated[NonNegativeFloat, Interval(le=60)] = 6.0
    max_shift: Fraction = 0.1
    max_speed_change: Annotated[float, Interval(ge=0, le=0.5)] = 0.1
    min_snr_db: NonNegativeFloat | None = 20.0

    def augment(
        self, samples: NDArray[np.float32], random: np.random.Generator
    ) -> NDArray[np.float32]:
        """Return a changed copy of the mono `samples`. Its end wraps around to its start."""
        count = len(samples)
        gain_db, shift, speed_change = random.uniform(-1, 1, 3) * (
            self.max_gain_db,
            self.max_shift,
            self.max_speed_change,
        )
        positions = round(shift * count) + (1 + speed_change) * np.arange(count)
        indices = np.floor(positions).astype(np.int64)
        left, right = (samples.take(indices + step, mode="wrap") for step in (0, 1))
        result = left + (right - left) * (positions - indices).astype(np.float32)
        if self.min_snr_db is not None:
            snr_db = self.min_snr_db + random.uniform(0, _NOISE_RANGE_DB)
            noise_level = float(np.sqrt(np.square(result).mean())) * 10 ** (-snr_db / 20)
            result += noise_level * random.standard_normal(count, np.float32)
        return np.asarray(result * 10 ** (float(gain_db) / 20), np.float32)
