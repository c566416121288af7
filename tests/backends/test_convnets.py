"""The paths of the packed networks that only an accelerator takes."""

import logging
import sys

import pytest
import torch
from torch.nn.functional import conv2d, layer_norm

from aac_datasets import backends
from aac_datasets.backends import inference
from aac_datasets.backends.device import exact_float32
from aac_datasets.encoders import load_encoder
from tests.encoders.helpers import assert_close, compute_mean_cosine, generate_clips
from tests.support.golden import create_convnext_state

CLIP_LENGTHS = 41_600, 10_239, 7360, 29_999


@pytest.fixture
def uncached_kernels():
    inference._load_triton_kernels.cache_clear()
    yield
    inference._load_triton_kernels.cache_clear()


def test_convnext_on_accelerator_matches_cpu_beside_nan_clip(accelerator, monkeypatch):
    monkeypatch.setenv("AAC_DATASETS_CHECK_DEVICE", "0")
    state, clips = create_convnext_state(), generate_clips(*CLIP_LENGTHS)
    expected = load_encoder(weights=state, device="cpu").embed_batch(clips)
    waveforms = [waveform.to(accelerator) for waveform, _ in clips]
    waveforms[1].fill_(torch.nan)
    with torch.no_grad(), exact_float32(accelerator):
        outputs = load_encoder(weights=state, device=accelerator).encode(waveforms)
    actual = [frames.cpu() for frames in outputs]
    assert actual.pop(1).isnan().all()
    assert_close(actual, expected[:1] + expected[2:], 2e-4)


@pytest.mark.parametrize("has_triton", [True, False])
def test_convnext_in_bfloat16_on_cuda_agrees_with_cpu(
    cuda_device, has_triton, uncached_kernels, monkeypatch, caplog
):
    if has_triton:
        pytest.importorskip("triton")
    else:
        monkeypatch.setitem(sys.modules, "aac_datasets.backends.depthwise", None)
        monkeypatch.delattr(backends, "depthwise", raising=False)
    state, clips = create_convnext_state(), generate_clips(*CLIP_LENGTHS)
    with caplog.at_level(logging.INFO, "aac_datasets.backends"):
        actual = load_encoder(weights=state, device=cuda_device).fast().embed_batch(clips)
    assert ("Triton cannot run" in caplog.text) != has_triton
    assert "failed" not in caplog.text  # the comparison with the CPU
    expected = load_encoder(weights=state, device="cpu").embed_batch(clips)
    assert min(map(compute_mean_cosine, actual, expected)) > 0.9998


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-4), (torch.bfloat16, 0.08)])
@pytest.mark.parametrize("shape", [(7, 1, 32), (25, 7, 768), (4099, 56, 96)])
def test_convolve_and_normalize_matches_torch(cuda_device, shape, dtype, tolerance):
    pytest.importorskip("triton")
    from aac_datasets.backends.depthwise import convolve_and_normalize, stack_parameters

    generator, channels = torch.Generator().manual_seed(0), shape[-1]
    x, kernel, (bias, scale, shift) = (
        torch.randn(size, generator=generator).to(dtype).float()
        for size in (shape, (channels, 1, 7, 7), (3, channels))
    )
    if dtype == torch.float32:
        bias += 256  # a variance from the sum of squares would lose its precision
    image = conv2d(x.permute(2, 0, 1)[None], kernel, bias, padding=(0, 3), groups=channels)
    expected = layer_norm(image[0].flatten(1).T, (channels,), scale, shift, eps=0.1)
    parameters = stack_parameters(kernel, bias, scale, shift).to(cuda_device, dtype)
    actual = convolve_and_normalize(x.to(cuda_device, dtype), parameters, size=7, eps=0.1)
    torch.testing.assert_close(actual.cpu().float(), expected, atol=tolerance, rtol=tolerance / 8)
