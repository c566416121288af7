import math

import librosa
import numpy as np
import pytest
from scipy.signal import lfilter

from aac_datasets.metrics.speech_quality import score_speech
from tests.support.lip_videos import make_talking_mouth


@pytest.fixture(scope="module")
def speech():
    return np.float32(make_talking_mouth(0, seconds=2)[1])


def test_score_speech_ignores_gain(speech):
    scores = score_speech(speech, speech / 8)
    assert scores == pytest.approx({"stoi": 1, "estoi": 1, "pesq": 4.55, "mcd": 0}, abs=0.01)


def test_score_speech_gives_silent_output_the_worst_scores(speech):
    scores = score_speech(speech, np.zeros_like(speech))
    assert scores["pesq"] == 1
    assert max(scores["stoi"], scores["estoi"]) < 0.1
    assert scores["mcd"] > 3


def test_score_speech_is_undefined_without_speech_in_reference(speech):
    assert all(map(math.isnan, score_speech(np.zeros_like(speech), speech).values()))
    click = np.zeros_like(speech)
    click[8000:8400] = speech[8000:8400]
    scores = score_speech(click, speech)
    assert all(math.isnan(scores[name]) for name in ("stoi", "estoi", "pesq"))


def test_score_speech_mcd_is_spectral_distance_in_decibels():
    """By Parseval, the MCD of a smooth filter is the standard deviation of its gain in dB."""
    noise = np.random.default_rng(0).normal(0, 0.1, 32_000).astype(np.float32)
    mel_centers = librosa.mel_frequencies(42, fmax=8000)[1:-1]
    gains = 20 * np.log10(np.abs(1 - 0.5 * np.exp(2j * np.pi * mel_centers / 16_000)))
    filtered = np.float32(lfilter([1, -0.5], 1, noise))
    assert score_speech(noise, filtered)["mcd"] == pytest.approx(gains.std(), rel=0.03)
