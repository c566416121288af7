import math

import numpy as np
import pytest
import torch

from aac_datasets.base.errors import UsageError
from aac_datasets.features import resample, resample_blocks
from tests.support.golden import generate_waveform, load_golden


def compute_reference(samples, from_rate, to_rate, positions):
    """Evaluate the resampler's defining sum in float64, at the output indices `positions`."""
    band, values = 0.99 * min(from_rate, to_rate), []
    half_width = math.ceil(7 * from_rate / band)
    for position in positions:
        centre = position * from_rate // to_rate
        indices = np.arange(max(0, centre - half_width), min(len(samples), centre + half_width))
        zero_crossings = band * (indices / from_rate - position / to_rate)
        weights = (
            np.sinc(zero_crossings)
            * np.cos(np.pi * zero_crossings / 12) ** 2
            * (np.abs(zero_crossings) < 6)
        )
        values.append(band / from_rate * (samples.numpy()[indices] @ weights))
    return torch.tensor(values, dtype=torch.float32)


@pytest.mark.parametrize("rate", [16_000, 44_100, 48_000])
def test_resample_matches_torchaudio(rate):
    expected = load_golden("resample")[f"from_{rate}"]
    actual = resample(generate_waveform(4001, rate), rate, 32_000)
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("sample_count", [1, 7, 50_000, 1_200_001])
@pytest.mark.parametrize(
    "rates",
    [(44_101, 32_000), (11_025, 32_000), (192_000, 32_000), (31_999, 32_000), (32_000, 22_050)],
)
def test_resample_matches_definition(rates, sample_count):
    samples = generate_waveform(sample_count)
    actual = resample(samples, *rates)
    assert len(actual) == -(-sample_count * rates[1] // rates[0])
    positions = np.unique(np.linspace(0, len(actual) - 1, 200).astype(int)).tolist()
    expected = compute_reference(samples, *rates, positions)
    torch.testing.assert_close(actual[positions], expected, atol=2e-6, rtol=0)


@pytest.mark.parametrize("rate", [8000, 44_100, 44_101])
def test_resample_blocks_matches_single_window(rate, monkeypatch):
    samples = generate_waveform(500_000)
    monkeypatch.setattr("aac_datasets.features.resampling._WINDOW_SAMPLES", 10**9)
    expected = resample(samples, rate, 32_000)
    monkeypatch.setattr("aac_datasets.features.resampling._WINDOW_SAMPLES", 20_000)
    blocks = list(resample_blocks(samples.split(7001), rate, 32_000))
    assert len(blocks) > 2
    torch.testing.assert_close(torch.cat(blocks), expected, atol=1e-6, rtol=0)


def test_resample_treats_channels_independently():
    stereo = generate_waveform(8000).view(1, 2, 4000)
    actual = resample(stereo, 48_000, 32_000)
    assert actual.shape == (1, 2, 2667)
    assert torch.equal(actual[0, 1], resample(stereo[0, 1], 48_000, 32_000))


def test_resample_is_identity_for_equal_rates():
    assert torch.equal(resample(generate_waveform(100), 32_000, 32_000), generate_waveform(100))


@pytest.mark.parametrize("rate", [0, -8000, 44_100.5, 2**31 - 1])
def test_resample_refuses_invalid_rate(rate):
    with pytest.raises(UsageError, match="sample rate"):
        resample(generate_waveform(100), rate, 32_000)
