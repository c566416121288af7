"""Tests that apply to both ConvNeXt and CNN14."""

from contextlib import nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from aac_datasets.backends.cpu import has_bfloat16
from aac_datasets.backends.packed import PackedLayout
from aac_datasets.encoders import load_encoder
from tests.encoders.helpers import (
    assert_close,
    compute_mean_cosine,
    generate_clips,
    requires_x86,
)
from tests.support.golden import generate_waveform, load_golden

GOLDEN = {"convnext": ("convnext_tiny", 1e-4), "cnn14": ("cnn14", 5e-4)}
# One sample, both sides of a frame boundary, and lengths that are odd at every stage.
MIXED_LENGTHS = (1, 41_600, 10_239, 10_240, 7360, 29_999, 20_160)


def assert_golden(encoder):
    """Uses one batch, in which zero padding would change the short clip by 14 to 56%."""
    name, tolerance = GOLDEN[encoder.family]
    batch = encoder.embed_batch((generate_waveform(count), 32_000) for count in (41_600, 320_000))
    for length, frames in zip(("1p3s", "10s"), batch, strict=True):
        expected = load_golden(f"{name}_{length}")
        assert_close(frames, expected["frame_embs"], tolerance)
        assert_close(encoder.tags(frames), expected["clip_probs"], 1e-4)


def test_audioset_encoder_matches_golden(audioset_encoder):
    assert_golden(audioset_encoder)


def test_plain_network_matches_golden(audioset_encoder):
    name, tolerance = GOLDEN[audioset_encoder.family]
    network = audioset_encoder._state.module  # `.network` would snapshot the shared fixture
    for length, count in (("1p3s", 41_600), ("10s", 320_000)):
        expected = load_golden(f"{name}_{length}")
        with torch.no_grad():
            frames = network(generate_waveform(count)[None])[0]
            assert_close(network.classify(frames).sigmoid(), expected["clip_probs"], 1e-4)
        assert_close(frames, expected["frame_embs"], tolerance)


def test_packed_network_matches_plain_network(audioset_encoder):
    waveforms = [waveform for waveform, _ in generate_clips(*MIXED_LENGTHS[1:4], 29_999)]
    with torch.no_grad():
        expected = [audioset_encoder._state.module(waveform[None])[0] for waveform in waveforms]
    assert_close(list(audioset_encoder.encode(waveforms)), expected, 2e-4)


def test_audioset_encoder_batch_matches_single_clips(audioset_encoder, request):
    clips = generate_clips(*MIXED_LENGTHS)
    unbatched = [audioset_encoder.embed(*clip) for clip in clips]
    assert_close(audioset_encoder.embed_batch(clips), unbatched, 5e-5)
    request.getfixturevalue("untiled_layout")
    assert_close(audioset_encoder.embed_batch(clips), unbatched, 5e-5)


def test_audioset_encoder_isolates_clips_in_batch(audioset_encoder):
    """A NaN propagates to every frame that depends on it, whatever the weight."""
    nan_clip, finite_clip = torch.full((10_559,), torch.nan), generate_waveform(10_559)
    frames = audioset_encoder.encode([nan_clip, finite_clip, nan_clip])
    assert [bool(clip.isfinite().all()) for clip in frames] == [False, True, False]


def test_audioset_encoder_windows_match_single_pass(audioset_encoder, monkeypatch):
    context = audioset_encoder.context_frames
    samples, sizes, encode = (
        generate_waveform((3 * context + 9) * 10_240 + 123),
        [],
        audioset_encoder.encode,
    )
    single_pass = audioset_encoder.embed(samples, 32_000)
    monkeypatch.setattr(audioset_encoder, "window_frames", context + 4)
    monkeypatch.setattr(
        audioset_encoder, "encode", lambda x: sizes.extend(map(len, x)) or encode(x)
    )
    assert_close(audioset_encoder.embed_blocks(samples.split(50_000), 32_000), single_pass, 5e-5)
    assert len(sizes) == 3
    assert max(sizes) == (3 * context + 4) * 10_240


def test_context_frames_equals_receptive_field(audioset_encoder):
    middle = audioset_encoder.context_frames + 2
    samples = generate_waveform((2 * middle + 1) * 10_240)
    samples[middle * 10_240 : (middle + 1) * 10_240] = torch.nan
    reached = audioset_encoder.encode([samples])[0].isnan().any(1).nonzero().flatten()
    assert (reached - middle).abs().max() == audioset_encoder.context_frames


@pytest.mark.parametrize("arithmetic", ["bfloat16", pytest.param("int8", marks=requires_x86)])
def test_fast_arithmetic_is_accurate_and_independent_of_batch(audioset_encoder, arithmetic):
    if arithmetic == "bfloat16" and not has_bfloat16():
        pytest.skip("needs a processor with bfloat16 instructions")
    fast, (quiet, rate) = audioset_encoder.fast(arithmetic), generate_clips(20_000)[0]
    exact, unbatched = audioset_encoder.embed(quiet / 100, rate), fast.embed(quiet / 100, rate)
    assert 0.999 < compute_mean_cosine(unbatched, exact) < 1 - 1e-6
    _, among_loud = fast.embed_batch([(quiet, rate), (quiet / 100, rate)])
    assert compute_mean_cosine(among_loud, unbatched) > compute_mean_cosine(unbatched, exact)


class KernelCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += not function.is_view
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("arithmetic", ["float32", "bfloat16"])
def test_packed_network_never_synchronizes_and_launches_few_kernels(
    audioset_encoder, arithmetic, monkeypatch
):
    """Reading a value, which would synchronize a GPU, fails on the meta device."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # which meta lacks
    encoder, meta = audioset_encoder.exact(), torch.device("meta")
    encoder.device, encoder.arithmetic = meta, arithmetic
    network = encoder._optimize(encoder._state.module)
    counts = []
    for clips in (2, 2, 200):
        waveforms = [torch.empty(15_000_000 // clips + n, device=meta) for n in range(clips)]
        with KernelCounter() as kernels:
            assert len(network(waveforms)) == clips
        counts.append(kernels.count)
    assert counts[2] <= counts[1] + 20 < 400


@pytest.mark.usefixtures("untiled_layout")
def test_packed_layout_rounds_row_count_on_gpu():
    lengths = torch.arange(40_000, 60_000, 97).view(-1, 1).numpy()
    assert len({PackedLayout(length, 3, torch.device("cpu")).row_count for length in lengths}) <= 6


def test_audioset_encoder_on_gpu_ignores_callers_tf32(audioset_encoder, monkeypatch, cuda_device):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    encoder = load_encoder(
        audioset_encoder.family, weights=audioset_encoder._state.module.state_dict()
    )
    assert (encoder.device.type, encoder.identity) == ("cuda", audioset_encoder.identity)
    assert_golden(encoder)
    assert torch.backends.cuda.matmul.allow_tf32
    clips = generate_clips(*MIXED_LENGTHS, rate=44_100)
    expected = audioset_encoder.embed_batch(clips)
    assert_close(encoder.embed_batch(clips), expected, 5e-4)
    assert min(map(compute_mean_cosine, encoder.fast().embed_batch(clips), expected)) > 0.999
