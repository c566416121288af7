import pytest
import torch
from torch import nn
from torch.nn import functional

from aac_datasets.backends import cpu
from aac_datasets.backends.linear import (
    FastLinear,
    PackedLinear,
    compute_linear_cross_entropy,
    linear,
    replace_linear_layers,
)
from tests.encoders.helpers import OperatorRecorder, requires_x86


def create_tensors(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, requires_grad=True) for shape in shapes]


@pytest.fixture
def set_avx512(monkeypatch):
    cpu.has_onednn()  # runs the probe before any operators are recorded
    return lambda value: monkeypatch.setattr(cpu, "has_avx512", lambda: value)


@requires_x86
@pytest.mark.parametrize("batch_shape", [(5,), (2, 3)])
@pytest.mark.parametrize(("has_avx512", "outputs"), [(True, 8), (True, 40), (False, 4100)])
def test_linear_in_onednn_matches_torch_with_gradients(
    set_avx512, has_avx512, outputs, batch_shape
):
    set_avx512(has_avx512)
    *inputs, grad = create_tensors(
        (*batch_shape, 16), (outputs, 16), (outputs,), (*batch_shape, outputs)
    )

    def run(function):
        output = function(*inputs)
        return output, *torch.autograd.grad(output, inputs, grad)

    with OperatorRecorder() as recorder:
        actual = run(linear)
    assert recorder.onednn_call_count == 3  # the output, and the gradients of input and weight
    torch.testing.assert_close(actual, run(functional.linear), rtol=1e-4, atol=1e-3)


def test_linear_avoids_onednn_for_narrow_layer_without_avx512(set_avx512):
    set_avx512(False)
    rows, weight, bias = create_tensors((5, 16), (40, 16), (40,))
    with OperatorRecorder() as recorder:
        actual = linear(rows, weight, bias)
    assert recorder.onednn_call_count == 0
    torch.testing.assert_close(actual, rows @ weight.T + bias)


@pytest.mark.parametrize("has_avx512", [False, pytest.param(True, marks=requires_x86)])
def test_packed_linear_matches_linear_and_gelu(set_avx512, has_avx512):
    set_avx512(has_avx512)
    inputs, weight, bias = create_tensors((2, 5, 16), (40, 16), (40,))
    layer = PackedLinear(weight, bias, gelu=True)
    with torch.no_grad(), OperatorRecorder() as recorder:
        actual = layer(inputs)
    assert recorder.onednn_call_count == has_avx512
    expected = functional.gelu(inputs @ weight.T + bias)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=2e-5)


def test_replace_linear_layers_keeps_parameters_and_random_state():
    module = nn.Sequential(nn.Linear(4, 8), nn.Sequential(nn.Linear(8, 2, bias=False))).eval()
    inputs, parameters = torch.ones(3, 4), dict(module.named_parameters())
    expected, random_state = module(inputs), torch.get_rng_state()
    replace_linear_layers(module)
    assert [type(module[0]), type(module[1][0])] == [FastLinear, FastLinear]
    assert not module[0].training
    assert list(module.state_dict()) == list(parameters)
    assert all(tensor is parameters[name] for name, tensor in module.named_parameters())
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(module(inputs), expected)


def test_compute_linear_cross_entropy_matches_torch_with_tied_embedding():
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(50, 16, generator=generator, requires_grad=True)
    tokens, labels = torch.randint(50, (2, 9), generator=generator)
    losses = (
        compute_linear_cross_entropy(weight[tokens], weight, labels),
        torch.nn.functional.cross_entropy(weight[tokens] @ weight.T, labels, reduction="sum"),
    )
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss / 3, weight) for loss in losses))
