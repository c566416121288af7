import logging

import pytest
import torch
from torch import nn

from aac_datasets.backends.agreement import DeviceMismatchError, check_against_cpu
from aac_datasets.backends.device import allow_tf32, exact_float32
from aac_datasets.backends.linear import FastLinear
from tests.support.emulated_device import corrupt_operator, count_operations, intercept_operators

aten = torch.ops.aten


def create_check(device, dtype=None):
    """Return a model with dropout and batch norm, and a function that checks its training."""
    torch.manual_seed(0)
    layers = nn.Conv1d(8, 16, 3), nn.BatchNorm1d(16), nn.Dropout(), nn.GELU(), nn.Linear(6, 4)
    model, inputs = nn.Sequential(*layers).to(device), torch.randn(2, 8, 8).to(device)

    def compute_loss():
        model[1].num_batches_tracked += 1
        noisy = inputs + torch.rand(8).to(device)
        with torch.autocast(device.type, dtype, enabled=dtype is not None):
            return model(noisy).float().square().sum()

    return model, lambda: check_against_cpu(compute_loss, model, device, "training", True)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_check_against_cpu_passes_and_changes_no_state(accelerator, dtype, caplog):
    model, check = create_check(accelerator, dtype)

    def get_state():
        generators = torch.get_rng_state(), torch.get_device_module(accelerator).get_rng_state()
        values = [tensor.tolist() for tensor in (*generators, *model.state_dict().values())]
        return values, [(id(p), p.grad) for p in model.parameters()], model[2].training

    before = get_state()
    with allow_tf32(), caplog.at_level(logging.DEBUG, "aac_datasets"):
        check()
    assert get_state() == before
    assert [record.levelname for record in caplog.records] == ["DEBUG"] * 2


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("operator", [aten.convolution, aten.gelu_backward])
def test_check_against_cpu_detects_wrong_operator(emulated_device, operator, dtype):
    _, check = create_check(emulated_device, dtype)
    for _ in range(2):
        with corrupt_operator(operator), pytest.raises(DeviceMismatchError, match="--device cpu"):
            check()


def test_check_against_cpu_detects_fault_of_bfloat16_kernel(emulated_device):
    def corrupt(kind, operator, arguments, result):
        if operator is aten.mm.default and result.dtype == torch.bfloat16:  # a backward kernel
            result.mul_(2)

    with intercept_operators(corrupt):
        create_check(emulated_device)[1]()
        with pytest.raises(DeviceMismatchError):
            create_check(emulated_device, torch.bfloat16)[1]()


def test_check_against_cpu_runs_once_and_can_be_disabled(emulated_device, monkeypatch):
    _, check = create_check(emulated_device)
    check()
    _, disabled_check = create_check(emulated_device)
    with count_operations() as counts:
        check()
        monkeypatch.setenv("AAC_DATASETS_CHECK_DEVICE", "0")
        disabled_check()
    assert not counts.calls


def test_check_against_cpu_detects_nan_on_device(emulated_device):
    _, check = create_check(emulated_device)
    with corrupt_operator(aten.gelu, torch.nan), pytest.raises(DeviceMismatchError, match="inf"):
        check()


def test_check_against_cpu_accepts_amplified_rounding(emulated_device):
    model = nn.Linear(64, 64).to(emulated_device)
    inputs = torch.randn(4, 64).to(emulated_device)
    targets = model(inputs).detach() + 1e-4  # nearly at the minimum

    def compute_loss():
        with torch.autocast(emulated_device.type, torch.bfloat16):
            return (model(inputs) - targets).square().sum()

    check_against_cpu(compute_loss, model, emulated_device, "training", gradients=True)


def test_check_against_cpu_follows_parameter_outside_its_module(accelerator):
    layer, inputs = FastLinear(nn.Linear(8, 8)).to(accelerator), torch.randn(4, 8).to(accelerator)
    model = nn.ParameterList(layer.parameters())
    check_against_cpu(lambda: layer(inputs).square().sum(), model, accelerator, "training", True)


def test_check_against_cpu_accepts_random_numbers_of_device(accelerator, caplog):
    check_against_cpu(lambda: torch.rand(99, device=accelerator), nn.Module(), accelerator, "a job")
    assert "a job draws random numbers" in caplog.text


def test_allow_tf32_is_restored_and_yields_to_exact_float32():
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    with allow_tf32():
        with exact_float32(torch.device("cpu")):
            assert matmul.fp32_precision == "ieee"
        assert matmul.fp32_precision == "tf32"
    assert matmul.fp32_precision == before
