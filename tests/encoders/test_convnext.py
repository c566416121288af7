from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.functional import pad

from aac_datasets.backends import cpu
from aac_datasets.base.errors import AudioError, UsageError
from aac_datasets.encoders import load_encoder
from aac_datasets.encoders.audioset import MEL_MATRIX_KEY
from aac_datasets.features import resample
from tests.encoders.helpers import assert_close, requires_x86
from tests.support.golden import create_convnext_state, generate_waveform, load_golden


def load_modified_convnext(changes):
    return load_encoder(weights=create_convnext_state() | changes, device="cpu")


@pytest.mark.parametrize("onednn", [False, pytest.param(True, marks=requires_x86)])
def test_convnext_matches_golden_with_either_linear_kernel(monkeypatch, onednn):
    monkeypatch.setattr(cpu, "has_avx512", lambda: onednn)
    actual = load_modified_convnext({}).embed(generate_waveform(41_600), 32_000)
    assert_close(actual, load_golden("convnext_tiny_1p3s")["frame_embs"], 1e-4)


def test_convnext_ignores_and_restores_callers_precision(convnext):
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu", torch.bfloat16):
            actual = convnext.embed(generate_waveform(41_600), 32_000)
            tags = convnext.tags(actual)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_close(actual, load_golden("convnext_tiny_1p3s")["frame_embs"], 1e-4)
    assert torch.equal(tags, convnext.tags(actual))


def test_convnext_is_independent_of_threads(convnext):
    clips = [generate_waveform(count) for count in (9000, 41_600, 20_000, 41_600)]
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(2)
        unbatched = [convnext.embed(clip, 32_000) for clip in clips]
        torch.set_num_threads(1)
        with ThreadPoolExecutor(4) as pool:
            concurrent = list(pool.map(lambda clip: convnext.embed(clip, 32_000), clips))
    finally:
        torch.set_num_threads(before)
    assert_close(concurrent, unbatched)


@pytest.mark.parametrize(("count", "frames"), [(7360, 1), (17_599, 1), (17_600, 2), (32_000, 3)])
def test_convnext_frame_counts(convnext, count, frames):
    assert convnext.embed(generate_waveform(count), 32_000).shape == (frames, 768)


@pytest.mark.parametrize("count", [1, 7359])
def test_convnext_pads_short_clip_with_silence(convnext, count):
    padded = pad(generate_waveform(count), (0, 7360 - count))
    assert torch.equal(
        convnext.embed(generate_waveform(count), 32_000), convnext.embed(padded, 32_000)
    )


def test_convnext_embeds_silence(convnext):
    actual = convnext.embed(torch.zeros(32_000), 32_000)
    assert actual.shape == (3, 768)
    assert actual.isfinite().all()


def test_convnext_downmixes_and_resamples(convnext):
    stereo = generate_waveform(60_000, 44_100).view(2, -1)
    expected = convnext.embed(resample(stereo, 44_100, 32_000).mean(0), 32_000)
    assert_close(convnext.embed(stereo, 44_100), expected, 1e-3)


@pytest.mark.parametrize("value", [1e30, torch.nan])
def test_convnext_rejects_non_finite_embedding(convnext, value):
    with pytest.raises(AudioError, match="NaN or infinite") as caught:
        convnext.embed(torch.full((8000,), value), 32_000)
    assert caught.value.problem == "not finite"


@pytest.mark.parametrize("shape", [(2, 1, 8000), (8000, 2)])
def test_convnext_rejects_batch_and_channels_last(convnext, shape):
    with pytest.raises(UsageError, match="one clip"):
        convnext.embed(torch.zeros(shape), 32_000)


def test_convnext_uses_stored_mel_matrix(convnext):
    amplified = load_modified_convnext(
        {MEL_MATRIX_KEY: 4 * create_convnext_state()[MEL_MATRIX_KEY]}
    )
    samples = generate_waveform(20_000) + 0.01 * generate_waveform(20_000, salt="other").flip(0)
    assert_close(amplified.embed(samples, 32_000), convnext.embed(2 * samples, 32_000), 1e-4)
    assert amplified.identity != convnext.identity


def test_convnext_identity_changes_with_one_weight(convnext):
    gamma = create_convnext_state()["stages.3.2.gamma"].clone()
    gamma[-1] += 1e-6
    assert load_modified_convnext({"stages.3.2.gamma": gamma}).identity != convnext.identity
