"""The reference expansion of `AlignedFeatures` to one vector per step."""

import numpy as np


def to_dense(features):
    """Return (steps, dim), with zeros in silence."""
    return np.where(features.indices[:, None] < 0, 0, features.vectors[features.indices])
