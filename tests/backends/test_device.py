import numpy as np
import pytest
import torch

from aac_datasets.backends.device import (
    copy_to_device,
    fork_rng,
    is_out_of_memory,
    resolve_device,
    seed_device,
)

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("device_type", "requested", "rank", "expected"),
    [
        ("mps", "auto", "", "mps:0"),
        ("xpu", "auto", "3", "xpu:1"),
        ("cuda", "cuda", "1", "cuda:1"),
        ("cuda", "cuda:0", "1", "cuda:0"),
        ("cuda", "cpu", "1", "cpu"),
    ],
)
def test_resolve_device_selects_accelerator_and_local_rank(
    device_type, requested, rank, expected, monkeypatch
):
    replies = {"is_available": True, "current_accelerator": torch.device(device_type)}
    for name, value in (replies | {"device_count": 2, "current_device_index": 0}).items():
        monkeypatch.setattr(torch.accelerator, name, lambda value=value: value)
    monkeypatch.setenv("LOCAL_RANK", rank)
    assert resolve_device(requested) == torch.device(expected)


def test_copy_to_device_accepts_array_and_keeps_dtype():
    assert torch.equal(copy_to_device(np.array([True, False]), CPU), torch.tensor([True, False]))
    assert copy_to_device(np.arange(3), torch.device("meta")).is_meta


def test_copy_to_device_accepts_expanded_tensor(accelerator):
    assert copy_to_device(torch.ones(1).expand(3), accelerator).tolist() == [1, 1, 1]


def test_seed_device_inside_fork_rng_is_repeatable_and_restores_state():
    state, draws = torch.get_rng_state(), []
    for seed in (1, 1, 2):
        with fork_rng(CPU):
            seed_device(CPU, seed)
            draws.append(torch.rand(4).tolist())
    assert draws[0] == draws[1] != draws[2]
    assert torch.equal(torch.get_rng_state(), state)


def test_is_out_of_memory_recognizes_only_allocation_failures():
    with pytest.raises(RuntimeError) as allocation:
        torch.empty(2**60, dtype=torch.uint8)
    with pytest.raises(RuntimeError) as mismatch:
        torch.ones(2) @ torch.ones(3)
    errors = allocation.value, MemoryError(), mismatch.value, ValueError("out of memory")
    assert list(map(is_out_of_memory, errors)) == [True, True, False, False]
