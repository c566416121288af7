import pytest
import torch

from aac_datasets.encoders import load_encoder
from aac_datasets.features import log_mel
from tests.support.golden import generate_waveform


@pytest.mark.parametrize(("count", "frames"), [(1, 1), (10_239, 1), (10_240, 2), (320_000, 32)])
def test_logmel_averages_each_32_frames(count, frames):
    actual = load_encoder("logmel", device="cpu").embed(generate_waveform(count), 32_000)
    groups = log_mel(generate_waveform(count), "convnext").split(32)
    assert actual.shape == (frames, 224)
    torch.testing.assert_close(actual, torch.stack([group.mean(0) for group in groups]))


@pytest.mark.parametrize("count", [102_399, 102_400, 102_401, 150_000])
def test_logmel_windows_match_single_pass(count):
    encoder = load_encoder("logmel", device="cpu")
    single_pass = encoder.embed(generate_waveform(count), 32_000)
    encoder.window_frames = 3
    torch.testing.assert_close(
        encoder.embed_blocks(generate_waveform(count).split(999), 32_000), single_pass
    )


def test_logmel_buffers_bounded_part_of_long_clip():
    encoder, block = load_encoder("logmel", device="cpu"), generate_waveform(44_100)
    seconds_read, forward = [0], encoder.encode

    def iter_blocks():
        for _ in range(600):
            seconds_read[-1] += 1
            yield block

    encoder.encode = lambda samples: seconds_read.append(0) or forward(samples)
    assert len(encoder.embed_blocks(iter_blocks(), 44_100)) == 600 * 100 // 32 + 1
    assert max(seconds_read) < 180
