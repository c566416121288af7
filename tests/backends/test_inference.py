import json
import logging

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from aac_datasets.backends.cpu import has_vnni
from aac_datasets.backends.inference import optimize_for_inference
from aac_datasets.backends.linear import PackedLinear
from aac_datasets.encoders import load_encoder
from tests.encoders.helpers import OperatorRecorder, generate_clips, requires_x86
from tests.support.golden import create_convnext_state

CPU = torch.device("cpu")
# On AVX2, torch's own matmul is the faster one.
EXPECTED_KERNEL = "onednn" if torch.backends.cpu.get_cpu_capability() == "AVX512" else "torch"


def test_optimize_for_inference_matches_module_and_leaves_it_unchanged():
    module = nn.Sequential(weight_norm(nn.Conv1d(4, 6, 3)), nn.Dropout(), nn.Linear(8, 5))
    inputs = torch.linspace(-1, 1, 80).view(2, 4, 10)
    optimized = optimize_for_inference(module, CPU)
    assert [type(optimized[0]), type(optimized[2])] == [nn.Conv1d, PackedLinear]
    assert (module.training, type(module[2])) == (True, nn.Linear)
    assert all(parameter.requires_grad for parameter in module.parameters())
    torch.testing.assert_close(optimized(inputs), module.eval()(inputs))


@requires_x86
def test_info_reports_fast_backend(cli):
    backend = json.loads(cli("info").stdout)["backend"]
    assert backend["onednn_available"]
    if backend["device"] == "cpu":
        assert backend["linear_kernel"] == EXPECTED_KERNEL
        assert ("int8" in backend["fast_arithmetics"]) == has_vnni()


@requires_x86
@pytest.mark.parametrize("arithmetic", ["float32", "int8"])
def test_encoder_runs_and_logs_fast_backend(arithmetic, caplog):
    """Runs on every x86-64 machine, CI included: a silent fallback would only be slower."""
    encoder = load_encoder(weights=create_convnext_state(), device="cpu").fast(arithmetic)
    with caplog.at_level(logging.DEBUG, "aac_datasets.backends"):
        encoder.embed(*generate_clips(8000)[0])
    assert f"PackedConvNeXt runs on cpu in {arithmetic}" in caplog.text
    with OperatorRecorder() as recorder:
        encoder.embed(*generate_clips(8000)[0])
    int8_count = sum(name.startswith("onednn::qlinear_pointwise") for name in recorder.names)
    assert int8_count == (36 if arithmetic == "int8" else 0)  # two in each of 18 blocks
    float32_count = 4 + 36 - int8_count  # with the downsampling layers
    assert recorder.onednn_call_count == (float32_count if EXPECTED_KERNEL == "onednn" else 0)
