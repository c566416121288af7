"""Device selection, host-to-device copies, seeding, memory queries and exact float32 math."""

import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from aac_datasets.base.errors import UsageError

_DEVICE_TYPES = ("cpu", "cuda", "mps", "xpu")
# MPS, cuBLAS, cuDNN, cuFFT and the CPU allocator raise a plain RuntimeError with these messages.
_OUT_OF_MEMORY_PATTERN = re.compile("out of memory|ALLOC_FAILED|DefaultCPUAllocator|bad_alloc")

_precision_lock = threading.Lock()
_saved_precision_flags: list[tuple[Any, str, Any]] = []
_exact_float32_depth = 0


def resolve_device(name: str | torch.device) -> torch.device:
    """Validate a device name and return the device.

    Args:
        name: `auto` (torch's accelerator, else the CPU), a device type, or `type:index`. Without
            an index, a process started by torchrun gets the device of its local rank.
    """
    accelerator_type = _get_accelerator_type()
    device_type, colon, index = (accelerator_type if name == "auto" else str(name)).partition(":")
    if device_type not in {*_DEVICE_TYPES, accelerator_type} or (colon and not index.isdecimal()):
        raise UsageError(
            f"Unknown device {name!r}. Choose from: auto, {', '.join(_DEVICE_TYPES)}, cuda:N."
        )
    if device_type == "cpu":
        return torch.device("cpu")
    count = torch.accelerator.device_count() if device_type == accelerator_type else 0
    if int(index or 0) >= count:
        raise UsageError(
            f"There is no device {name!r}: torch {torch.__version__} finds {count} of that type. "
            "Use --device cpu, or install a build of torch for this machine's GPU."
        )
    if colon:
        return torch.device(device_type, int(index))
    if (local_rank := os.environ.get("LOCAL_RANK", "")).isdecimal():
        return torch.device(device_type, int(local_rank) % count)
    return torch.device(device_type, torch.accelerator.current_device_index())


def _get_accelerator_type() -> str:
    device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return device.type if device else "cpu"


def set_current_device(device: torch.device) -> None:
    """Make `device` this thread's CUDA device. NCCL and pinned memory otherwise use GPU 0."""
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)


def get_distributed_backend(device: torch.device) -> str:
    """Return the `torch.distributed` backend for tensors on the CPU and on `device`."""
    return "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"


def get_free_device_memory(device: torch.device) -> int | None:
    """Return the free bytes of a CUDA device, or None for a device that uses host memory."""
    if device.type != "cuda":
        return None
    # The driver counts as used what torch has cached, such as an earlier job's activations.
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(torch.cuda.mem_get_info(device)[0] + cached_bytes)


def copy_to_device(values: Tensor | NDArray[Any], device: torch.device) -> Tensor:
    """Copy `values` to `device`. A host-to-CUDA copy is pinned and does not block the host."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda" and tensor.is_cpu:
        # Pinning is free for a pinned tensor, and fails for an expanded one.
        dense = tensor.contiguous() if 0 in tensor.stride() else tensor
        return dense.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def allocate_host_buffer(
    shape: tuple[int, ...], device: torch.device, dtype: torch.dtype = torch.float32
) -> Tensor:
    """Return an uninitialized CPU tensor, pinned if `device` is a CUDA device."""
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")


def seed_device(device: torch.device, seed: int) -> None:
    """Seed the generators of the CPU and of `device`, and no other device's."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):  # `manual_seed` applies to the current GPU
            torch.cuda.manual_seed(seed)
    elif device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def fork_rng(device: torch.device) -> AbstractContextManager[None]:
    """Return a context that restores the generator states of the CPU and `device` on exit."""
    if device.type == "cpu":
        return torch.random.fork_rng([])
    return torch.random.fork_rng([device], device_type=device.type)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is an allocation failure of Python or of torch, on any device."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY_PATTERN.search(str(error)))


def get_total_memory(device: torch.device) -> int | None:
    """Return the bytes of a CUDA device's memory, else of host memory (None on Windows)."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    if sys.platform == "win32":  # has no sysconf
        return None
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@contextmanager
def exact_float32(device: torch.device) -> Iterator[None]:
    """Disable TF32, bfloat16 matmuls and autocast on `device`, then restore the caller's flags.

    The flags are process-wide, so the last thread to exit restores them.
    """
    global _exact_float32_depth
    with _precision_lock:
        if not _exact_float32_depth:
            for owner, attribute, exact_value in _get_precision_flags():
                _saved_precision_flags.append((owner, attribute, getattr(owner, attribute)))
                setattr(owner, attribute, exact_value)
        _exact_float32_depth += 1
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        with _precision_lock:
            _exact_float32_depth -= 1
            while _saved_precision_flags and not _exact_float32_depth:
                setattr(*_saved_precision_flags.pop())


@contextmanager
def allow_tf32() -> Iterator[None]:
    """Let CUDA's float32 matmuls use TF32, which has 10 mantissa bits. The flag is process-wide."""
    matmul: Any = torch.backends.cuda.matmul
    name, value = ("fp32_precision", "tf32") if _has_precision_api() else ("allow_tf32", True)
    previous = getattr(matmul, name)
    setattr(matmul, name, value)
    try:
        yield
    finally:
        setattr(matmul, name, previous)


def _has_precision_api() -> bool:
    """Return whether torch has `fp32_precision` (2.9), whose use makes the older flags raise."""
    return hasattr(torch.backends.cudnn, "conv")


class _MatmulPrecision:
    """Exposes the setting as an attribute. Before torch 2.9, `allow_tf32` would lose "medium"."""

    level = property(
        lambda _: torch.get_float32_matmul_precision(),
        lambda _, level: torch.set_float32_matmul_precision(level),
    )


def _get_precision_flags() -> list[tuple[Any, str, Any]]:
    """Return (owner, attribute, value for exact float32) for each of torch's flags."""
    backends: Any = torch.backends
    if not _has_precision_api():
        return [(_MatmulPrecision(), "level", "highest"), (backends.cudnn, "allow_tf32", False)]
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    owners = backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv
    return [(owner, "fp32_precision", "ieee") for owner in owners]
