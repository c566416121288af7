import pytest
import torch
from torch.utils.data import DataLoader

from aac_datasets.backends.device import fork_rng, resolve_device, seed_device
from tests.support.emulated_device import corrupt_operator, count_operations, enable_emulated_device


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_emulated_device_has_no_effect_after_block():
    weight = torch.ones(2, requires_grad=True)
    weight.sum().backward()
    with enable_emulated_device() as device:
        assert resolve_device("auto") == device
        weight.to(device).sum().backward()
    assert not torch.accelerator.is_available()
    assert resolve_device("auto") == torch.device("cpu")
    weight.sum().backward()
    assert weight.grad.tolist() == [3, 3]
    torch.optim.AdamW([weight], fused=True).step()
    with pytest.warns(UserWarning, match="no accelerator"):
        assert next(iter(DataLoader([1, 2], 2, pin_memory=True))).tolist() == [1, 2]


def test_emulated_device_refuses_mixed_devices(emulated_device):
    on_device, on_host = torch.arange(2, device=emulated_device), torch.arange(2)
    for call in lambda: on_device + on_host, lambda: on_host[on_device]:
        with pytest.raises(RuntimeError, match="cpu"):
            call()
    assert (on_device[on_host] * torch.tensor(2)).tolist() == [0, 2]


def test_count_operations_separates_kernels_copies_and_synchronizations(emulated_device):
    with count_operations() as counts:
        values = torch.ones(4).to(emulated_device)
        positive = values[values > 0].view(2, 2)
        assert positive.sum().item() == 4
    assert (counts.copies, counts.kernels, counts.synchronizations) == (1, 2, 2)


def test_emulated_device_has_own_generator(emulated_device):
    host_state = torch.get_rng_state()
    torch.rand(3, device=emulated_device)
    assert torch.equal(torch.get_rng_state(), host_state)
    draws = []
    for seed in (1, 1, 2):
        with fork_rng(emulated_device):
            seed_device(emulated_device, seed)
            draws.append(torch.rand(3, device=emulated_device).tolist())
    assert draws[0] == draws[1] != draws[2]


def test_emulated_device_supports_autocast(emulated_device):
    layer = torch.nn.Linear(4, 4).to(emulated_device)
    with torch.autocast(emulated_device.type, torch.bfloat16):
        output = layer(torch.ones(2, 4, device=emulated_device) + 1)
    output.sum().backward()
    assert (output.dtype, layer.weight.grad.dtype) == (torch.bfloat16, torch.float32)


def test_corrupt_operator_scales_result(emulated_device):
    values = torch.ones(2, device=emulated_device)
    with corrupt_operator(torch.ops.aten.sum, 3):
        assert values.sum().item() == 6
    assert values.sum().item() == 2
