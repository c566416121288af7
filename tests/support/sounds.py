"""Synthetic mono signals, to test that shared recordings are distinguished from similar ones."""

import numpy as np
import scipy.fft
from numpy.lib.stride_tricks import sliding_window_view

SAMPLE_RATE = 8000
_WINDOW, _OVERLAP = 256, 4


def make_rain(seed, seconds, rate=SAMPLE_RATE):
    """Return noise with drops. Two seeds give similar spectra and uncorrelated samples."""
    rng, sample_count = np.random.default_rng(seed), round(seconds * rate)
    drops = rng.standard_normal(sample_count) * (rng.random(sample_count) < 40 / rate)
    time = np.arange(rate // 100) / rate
    impulse_response = np.sin(2 * np.pi * 1500 * time) * np.exp(-time * 600)
    return (
        0.03 * rng.standard_normal(sample_count)
        + 0.2 * np.convolve(drops, impulse_response)[:sample_count]
    )


def randomize_phase(samples, rng):
    """Return a different waveform with the short-time magnitudes (32 ms) of `samples`."""
    hop, window = _WINDOW // _OVERLAP, np.hanning(_WINDOW + 1)[:-1].astype(np.float32)
    padded = np.pad(samples.astype(np.float32), _WINDOW)
    magnitude = np.abs(scipy.fft.rfft(sliding_window_view(padded, _WINDOW)[::hop] * window))
    phase = rng.random(magnitude.shape, np.float32) * np.float32(2 * np.pi)
    frames = scipy.fft.irfft(magnitude * np.cos(phase) + 1j * (magnitude * np.sin(phase))) * window
    result = np.zeros((len(frames) + _OVERLAP, hop), np.float32)
    for index in range(_OVERLAP):
        result[index : index + len(frames)] += frames[:, index * hop : (index + 1) * hop]
    return result.ravel()[_WINDOW : _WINDOW + len(samples)]


def _make_tones(frequencies, seconds):
    time = np.arange(round(seconds * SAMPLE_RATE)) / SAMPLE_RATE
    total = sum(
        np.sin(2 * np.pi * frequency * time) / harmonic
        for harmonic, frequency in enumerate(frequencies, 1)
    )
    return total / np.abs(total).max()


def _repeat_sound(period, sound, seconds):
    track = np.zeros(round(seconds * SAMPLE_RATE) + len(sound))
    for start in np.arange(0.1, seconds, period):
        track[round(start * SAMPLE_RATE) :][: len(sound)] += sound
    return track[: -len(sound)]


def make_common_sounds(seconds):
    """Return, by name, signals that unrelated recordings may share. Peaks are near full scale."""
    time = np.arange(SAMPLE_RATE // 10) / SAMPLE_RATE
    transients = {
        "impulse": np.ones(1),
        "ping": np.sin(2 * np.pi * 2000 * time) * np.exp(-time * 300),
        "click": np.random.default_rng(1).uniform(-1, 1, len(time)) * np.exp(-time * 200),
        "clack": np.random.default_rng(2).uniform(-1, 1, len(time)) * np.exp(-time * 40),
        "beep": _make_tones([880, 1760, 2640], 0.2),
    }
    stationary = {
        "hum": _make_tones([50, 100, 150, 200, 250], seconds),
        "buzz": _make_tones(range(60, 3600, 60), seconds),
        "tone": _make_tones([1000], seconds),
        "chord": _make_tones([261.63, 329.63, 392.0], seconds),
    }
    return stationary | {
        f"{name} every {period} s": _repeat_sound(period, sound, seconds)
        for name, sound in transients.items()
        for period in (0.25, 0.5, 1.0, 1.37, 2.0)
    }


def make_dither(seed, seconds, rate=SAMPLE_RATE):
    """Return triangular dither of up to one 16-bit step in each direction."""
    rng = np.random.default_rng(seed)
    return np.rint(rng.triangular(-1, 0, 1, round(seconds * rate))) / 2**15
