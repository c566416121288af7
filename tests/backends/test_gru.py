"""The fast GRU against `nn.GRU`."""

import pytest
import torch

from aac_datasets.backends.gru import run_gru


@pytest.mark.parametrize("step_count", [1, 50])
def test_run_gru_matches_outputs_and_gradients(each_device, step_count, monkeypatch):
    monkeypatch.setattr("aac_datasets.backends.gru._MAX_CUDNN_STEPS", 16)
    torch.manual_seed(0)
    gru = torch.nn.GRU(5, 7).double().to(each_device)
    inputs = torch.randn(step_count, 5, dtype=torch.float64, device=each_device, requires_grad=True)
    actual = run_gru(gru, lambda weight: inputs if weight is None else inputs @ weight.T)
    expected, _ = gru(inputs)
    torch.testing.assert_close(actual, expected)
    output_grad, leaves = torch.randn_like(expected), [inputs, *gru.parameters()]
    gradients = [torch.autograd.grad(each, leaves, output_grad) for each in (actual, expected)]
    torch.testing.assert_close(*gradients)
