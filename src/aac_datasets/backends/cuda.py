"""Launching work on an accelerator from one thread at a time, and waiting for its results."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

_launch_lock = threading.RLock()


@contextmanager
def acquire_device(device: torch.device) -> Iterator[None]:
    """Make `device` current, for this thread alone. On a CPU, any number of threads may enter.

    Threads that launched FFTs and matmuls on two CUDA streams at once have made illegal memory
    accesses. One stream is enough, because launching a batch does not wait for the previous one.
    """
    with (
        nullcontext() if device.type == "cpu" else _launch_lock,
        torch.cuda.device(device) if device.type == "cuda" else nullcontext(),
    ):
        yield


@contextmanager
def start_launch_thread(device: torch.device) -> Iterator[Executor | None]:
    """Provide one thread to launch all of a job's batches on an accelerator, or None for a CPU.

    Each thread that launches kernels creates its own cuBLAS and cuDNN handles and cuDNN plans.
    """
    executor = None if device.type == "cpu" else ThreadPoolExecutor(1, "launch")
    try:
        yield executor
    finally:
        if executor:
            executor.shutdown(wait=False, cancel_futures=True)


def start_copy_to_host(tensor: Tensor) -> Callable[[], Tensor]:
    """Start copying `tensor` to the CPU, and return a function that waits for the copy."""
    if not tensor.is_cuda:
        on_host = tensor.cpu()
        return lambda: on_host
    on_host = tensor.to("cpu", non_blocking=True)
    # Unless the event is blocking, each waiting thread spins on a core that decoding needs.
    event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
    event.record(torch.cuda.current_stream(tensor.device))

    def wait_for_copy() -> Tensor:
        event.synchronize()
        return on_host

    return wait_for_copy


def synchronize(device: torch.device) -> None:
    """Wait for all streams of a CUDA `device`. Other devices have one stream, and need no wait."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
