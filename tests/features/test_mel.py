import librosa
import numpy as np
import pytest
import torch

from aac_datasets.base.errors import UsageError
from aac_datasets.features import MelConfig, MelFilters, log_mel, mel_config, mel_matrix
from tests.support.golden import generate_waveform, load_golden

CONFIGS = [
    mel_config("convnext"),
    mel_config("cnn14"),
    MelConfig(sample_rate=16_000, n_fft=400, hop_length=160, n_mels=80, f_min=0, f_max=8000),
    MelConfig(sample_rate=8000, n_fft=255, hop_length=77, n_mels=5, f_min=20, f_max=900),
]


def get_librosa_filters(config):
    return librosa.filters.mel(
        sr=config.sample_rate,
        n_fft=config.n_fft,
        n_mels=config.n_mels,
        fmin=config.f_min,
        fmax=config.f_max,
    )


def compute_librosa_log_mel(samples, config, filters=None):
    spectrum = librosa.stft(
        samples.numpy(), n_fft=config.n_fft, hop_length=config.hop_length, pad_mode="reflect"
    )
    power = (get_librosa_filters(config) if filters is None else filters) @ np.abs(spectrum) ** 2
    return torch.from_numpy(10 * np.log10(np.maximum(power, 1e-10)).T)


@pytest.mark.parametrize(("name", "sample_count"), [("1p3s", 41_600), ("10s", 320_000)])
def test_log_mel_matches_published_front_end(name, sample_count):
    expected, samples = load_golden(f"convnext_tiny_{name}"), generate_waveform(sample_count)
    torch.testing.assert_close(samples[:16], expected["wave_head"])
    actual = log_mel(samples, "convnext")[:: int(expected["logmel_step"])]
    torch.testing.assert_close(actual, expected["logmel"], atol=0.01, rtol=0)


@pytest.mark.parametrize("sample_count", [100_003, 512 * 320, 512 * 320 + 511, 400_001])
@pytest.mark.parametrize("config", CONFIGS)
def test_log_mel_matches_librosa(config, sample_count):
    np.testing.assert_allclose(mel_matrix(config).T, get_librosa_filters(config), atol=1e-8)
    samples = generate_waveform(sample_count, config.sample_rate)
    expected = compute_librosa_log_mel(samples, config)
    torch.testing.assert_close(log_mel(samples, config), expected, atol=0.01, rtol=0)


@pytest.mark.filterwarnings("ignore:n_fft=")
@pytest.mark.parametrize("sample_count", [2, 319, 320, 512, 513])
def test_log_mel_reflects_short_input_repeatedly(sample_count):
    samples, config = generate_waveform(sample_count), mel_config("cnn14")
    actual = log_mel(samples, config)
    assert actual.shape == (sample_count // 320 + 1, 64)
    audible = actual > -60  # other bands hold only rounding noise, as the signal is periodic
    expected = compute_librosa_log_mel(samples, config)
    torch.testing.assert_close(actual[audible], expected[audible], atol=0.01, rtol=0)


def test_log_mel_floors_silence():
    torch.testing.assert_close(log_mel(torch.zeros(1), "cnn14"), torch.full((1, 64), -100.0))


def test_log_mel_batches_leading_axes_without_modifying_input():
    batch = generate_waveform(6 * 4000).view(2, 3, 4000)
    original = batch.clone()
    actual = log_mel(batch, "convnext")
    assert actual.shape == (2, 3, 13, 224)
    assert torch.equal(actual[1, 2], log_mel(batch[1, 2], "convnext"))
    assert torch.equal(batch, original)


def test_log_mel_computes_in_float32_under_autocast():
    samples = generate_waveform(4000)
    with torch.autocast("cpu", torch.bfloat16):
        actual = log_mel(samples.double(), "convnext")
    assert torch.equal(actual, log_mel(samples, "convnext"))


def test_log_mel_supports_autograd_after_inference_mode():
    config, samples = MelConfig(n_mels=17), generate_waveform(4000)
    with torch.inference_mode():
        log_mel(samples, config)
    log_mel(samples.requires_grad_(), config).sum().backward()
    assert samples.grad.isfinite().all()
    assert samples.grad.any()


def test_log_mel_accepts_custom_filters():
    matrix = torch.rand(513, 224, generator=torch.Generator().manual_seed(0))
    matrix[:, 32:64] = 0
    samples, config = generate_waveform(9000), mel_config("convnext")
    expected = compute_librosa_log_mel(samples, config, matrix.numpy().T)
    actual = log_mel(samples, config, MelFilters(matrix, samples.device))
    torch.testing.assert_close(actual, expected, atol=0.01, rtol=0)


@pytest.mark.parametrize(
    "samples", [torch.zeros(0), torch.tensor(1.0), torch.zeros(999, dtype=torch.int16), [0.0]]
)
def test_log_mel_refuses_invalid_waveform(samples):
    with pytest.raises(UsageError, match="waveform must"):
        log_mel(samples, "convnext")


@pytest.mark.parametrize(
    "fields",
    [{"n_mels": 0}, {"hop_length": 1.5}, {"n_fft": True}, {"f_min": -1}, {"f_max": "high"}],
)
def test_mel_config_refuses_invalid_field(fields):
    with pytest.raises(UsageError, match=next(iter(fields))):
        MelConfig(**fields)


def test_mel_config_refuses_f_max_above_nyquist():
    with pytest.raises(UsageError, match="8000 Hz"):
        MelConfig(sample_rate=16_000)


@pytest.mark.parametrize("name", ["whisper", True, None, {"n_mels": 64}])
def test_mel_config_refuses_unknown_preset(name):
    with pytest.raises(UsageError, match="convnext, cnn14"):
        mel_config(name)
