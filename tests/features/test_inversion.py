import torch

from aac_datasets.features import MelConfig, invert_log_mel, log_mel

CONFIG = MelConfig(8000, n_fft=256, hop_length=64, n_mels=40, f_min=0, f_max=4000)


def test_invert_log_mel_matches_spectrogram_across_windows():
    times = torch.arange(8000 * 18) / 8000  # 2,251 frames: three windows
    waveform = sum(torch.sin(2 * torch.pi * k * (300 * times + 20 * times.sin())) for k in (1, 3))
    expected = log_mel(waveform, CONFIG)
    blocks = list(invert_log_mel(expected.split(100), CONFIG))
    assert len(blocks) == 3
    assert sum(map(len, blocks)) == len(expected) * CONFIG.hop_length
    actual = log_mel(torch.cat(blocks), CONFIG)[: len(expected)]
    is_tone = expected > expected.max() - 15
    assert (actual - expected)[is_tone].abs().mean() < 1.5
    # A click at a window's boundary would raise the bands above the tones.
    high_bands = actual[5:-5, -5:].mean(1)
    boundaries = torch.cat([high_bands[1017:1022], high_bands[2041:2046]])
    assert boundaries.max() < high_bands.quantile(0.9) + 10


def test_invert_log_mel_is_deterministic_for_one_frame():
    first, second = (next(invert_log_mel([torch.zeros(1, 40)], CONFIG)) for _ in range(2))
    assert first.shape == (CONFIG.hop_length,)
    assert torch.equal(first, second)
