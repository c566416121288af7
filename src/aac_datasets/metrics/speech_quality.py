"""Intelligibility and quality of synthesized speech, against a time-aligned recording."""

import math
import warnings

import numpy as np
import torch
from scipy.fft import dct

from aac_datasets.audio import Samples, resample
from aac_datasets.base.environment import check_extra_installed
from aac_datasets.features import MelConfig, log_mel

SAMPLE_RATE = 16_000
SPEECH_QUALITY_METRICS = ("stoi", "estoi", "pesq", "mcd")
PESQ_VARIANT = "narrow-band at 8 kHz, as MOS-LQO"
MCD_FORMULA = (
    "10 sqrt(2) / ln(10) times the mean Euclidean distance of mel-cepstral coefficients 1 to 13, "
    "from the natural logarithm of 40 Mel amplitudes, without time warping"
)

_PESQ_SAMPLE_RATE = 8000
_MIN_PESQ = 1.0  # the lower end of the scale
_MIN_SAMPLES = SAMPLE_RATE // 4
_CEPSTRUM_MEL = MelConfig(SAMPLE_RATE, 400, 160, 40, 0, SAMPLE_RATE / 2)
_CEPSTRUM_RANGE_DB = 80


def score_speech(reference: Samples, synthesized: Samples) -> dict[str, float]:
    """Return STOI, extended STOI, PESQ and MCD in dB, by the names in `SPEECH_QUALITY_METRICS`.

    Both signals are peak-normalized and cut to the shorter. A score is NaN only if `reference` has
    too little speech to define it. Silence in `synthesized` gets the scores of a failure.

    Args:
        reference: The recording, mono (samples,) at 16 kHz. PESQ is designed for up to about 10 s.
        synthesized: The same for the system's output.
    """
    check_extra_installed("vision", "Scoring synthesized speech", "pystoi", "pesq")
    length = min(len(reference), len(synthesized))
    if length < _MIN_SAMPLES or not reference[:length].any():
        return dict.fromkeys(SPEECH_QUALITY_METRICS, math.nan)
    reference, synthesized = (normalize_peak(each[:length]) for each in (reference, synthesized))
    return {
        "stoi": _compute_stoi(reference, synthesized, is_extended=False),
        "estoi": _compute_stoi(reference, synthesized, is_extended=True),
        "pesq": _compute_pesq(reference, synthesized),
        "mcd": _compute_mcd(reference, synthesized),
    }


def normalize_peak(samples: Samples) -> Samples:
    """Scale `samples` to a peak of 1. Silence is returned unchanged."""
    return samples / (np.abs(samples).max(initial=0) or 1)


def _compute_stoi(reference: Samples, synthesized: Samples, is_extended: bool) -> float:
    from pystoi import stoi

    with warnings.catch_warnings():
        # For less than 384 ms of speech, pystoi warns and returns a score of 1e-5.
        warnings.filterwarnings("error", "Not enough STFT frames")
        try:
            return float(stoi(reference, synthesized, SAMPLE_RATE, is_extended))
        except RuntimeWarning:
            return math.nan


def _compute_pesq(reference: Samples, synthesized: Samples) -> float:
    from pesq import NoUtterancesError, pesq

    if not synthesized.any():  # its level alignment would divide by zero
        return _MIN_PESQ
    signals = resample(np.stack([reference, synthesized]), SAMPLE_RATE, _PESQ_SAMPLE_RATE)
    try:
        return float(pesq(_PESQ_SAMPLE_RATE, *signals, "nb"))
    except NoUtterancesError:  # in the reference
        return math.nan


def _compute_mcd(reference: Samples, synthesized: Samples) -> float:
    decibels = log_mel(torch.from_numpy(np.stack([reference, synthesized])), _CEPSTRUM_MEL).numpy()
    floors = decibels.max((1, 2), keepdims=True) - _CEPSTRUM_RANGE_DB
    log_amplitudes = np.maximum(decibels, floors) * math.log(10) / 20
    # Scaled so that the log amplitude is c0 + sum(c_k cos(k w)), as the formula assumes.
    cepstra = dct(log_amplitudes)[..., 1:14] / _CEPSTRUM_MEL.n_mels
    distances = np.linalg.norm(cepstra[0] - cepstra[1], axis=1)
    return float(10 * math.sqrt(2) / math.log(10) * distances.mean())
