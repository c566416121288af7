"""The parameters, units and record types of a fingerprint.

Changing a parameter in `to_dict` starts a new store. A *frame* is one STFT hop, and a *bin* is one
STFT frequency. A peak's time is stored in *ticks* and its frequency in *pitch units*.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

FORMAT_VERSION = 1

SAMPLE_RATE = 8000  # Hz; the lowest rate that a copy of a recording is expected to have
WINDOW = 1024  # samples
HOP = 128  # samples
MIN_FREQUENCY_HZ = 30
MAX_FREQUENCY_HZ = 3600  # resamplers roll off above this
SUBDIVISIONS = 8  # ticks per frame, and pitch units per bin

NOISE_MARGIN_DB = 18.0  # above the dither of the file's sample format
DYNAMIC_RANGE_DB = 70.0  # further below the frame's maximum, bins hold only rounding errors
PEAK_RADIUS = 6  # frames on either side that belong to the peak itself
SUPPRESSION_RADIUS = 68  # frames; over a second, so that the ticks of a clock are suppressed
SUPPRESSION_MARGIN_DB = 0.35  # the level lost by a transient between two frames
PROMINENCE_DB = 0.5  # above the surrounding bins, so that an impulse's flat spectrum has no peaks
BACKGROUND_RADIUS = 4  # frames on either side in which a background peak is the most prominent
BACKGROUND_MARGIN_DB = 10.0  # above the noise floor

KEY_BITS = 31
KEY_FRAMES = 56  # maximum time delta between an anchor peak and a neighbor
KEY_BINS = 128  # maximum frequency of a neighbor above the anchor
KEY_FRAME_STEP = 2.0  # quantization of time deltas
KEY_BIN_STEP = 1.5  # quantization of frequencies
KEY_SIMULTANEOUS_FRAMES = 3.0  # peaks with a smaller time delta are simultaneous
MAX_KEY_REPEATS = 4  # occurrences of one key in one clip

# Thresholds of a match. A clip that would not match its own copy is stored as featureless.
MIN_VOTES = 2  # keys that must agree on an offset before it is verified
MIN_SCORE = 40.0
MIN_AGREEMENT = 0.35
MIN_INSTANTS = 10  # a match with evidence at fewer instants must also meet MAX_RECURRENCE
MAX_RECURRENCE = 0.25

FRAME_SECONDS = HOP / SAMPLE_RATE
TICK_SECONDS = FRAME_SECONDS / SUBDIVISIONS  # 2 ms
PITCH_HZ = SAMPLE_RATE / WINDOW / SUBDIVISIONS  # about 1 Hz
PHASE_RADIANS = 2 * np.pi / 256

PEAK_RECORD = np.dtype([("tick", "<u4"), ("pitch", "<u2"), ("phase", "u1")])
KEY_RECORD = np.dtype([("key", "<u4"), ("frame", "<u4")])

Records = NDArray[Any]
Integers = NDArray[np.int64]
Mask = NDArray[np.bool_]
Floats = NDArray[np.floating[Any]]


class Fingerprint(NamedTuple):
    """Both arrays are sorted by time. Both are empty for a featureless clip."""

    peaks: Records  # PEAK_RECORDs, for verification
    keys: Records  # KEY_RECORDs, for the index
    seconds: float


def to_dict() -> dict[str, float]:
    """Return the parameters. The digest of these keys, in this order, names a store's directory."""
    return {
        "format_version": FORMAT_VERSION,
        "sample_rate": SAMPLE_RATE,
        "window": WINDOW,
        "hop": HOP,
        "lowest_hz": MIN_FREQUENCY_HZ,
        "highest_hz": MAX_FREQUENCY_HZ,
        "fine": SUBDIVISIONS,
        "noise_margin_db": NOISE_MARGIN_DB,
        "dynamic_range_db": DYNAMIC_RANGE_DB,
        "own_frames": PEAK_RADIUS,
        "rival_frames": SUPPRESSION_RADIUS,
        "rival_margin_db": SUPPRESSION_MARGIN_DB,
        "prominence_db": PROMINENCE_DB,
        "background_frames": BACKGROUND_RADIUS,
        "background_margin_db": BACKGROUND_MARGIN_DB,
        "key_bits": KEY_BITS,
        "key_frames": KEY_FRAMES,
        "key_bins": KEY_BINS,
        "key_frame_step": KEY_FRAME_STEP,
        "key_bin_step": KEY_BIN_STEP,
        "key_simultaneous_frames": KEY_SIMULTANEOUS_FRAMES,
        "key_repeats": MAX_KEY_REPEATS,
        "min_votes": MIN_VOTES,
        "min_score": MIN_SCORE,
        "min_agreement": MIN_AGREEMENT,
        "few_moments": MIN_INSTANTS,
        "max_recurrence": MAX_RECURRENCE,
    }
