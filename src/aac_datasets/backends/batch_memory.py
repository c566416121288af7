"""Host memory for batches, allocated so that filling it causes few page faults."""

import ctypes
import math
import weakref

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import get_worker_info

_SLAB_BYTES, _BUFFER_ALIGNMENT = 2**24, 64


class BufferPool:
    """Allocates buffers from slabs, and reuses a slab once nothing refers to it. Not thread-safe.

    When the buffers of a batch are freed together, malloc returns their pages to the system while
    the interpreter lock is held, and the next batch faults them in again.
    """

    def __init__(self) -> None:
        self._free_slabs: list[NDArray[np.uint8]] = []
        self._remainder = memoryview(b"")

    def allocate(self, byte_count: int) -> memoryview:
        """Return `byte_count` uninitialized, writable bytes."""
        if byte_count > _SLAB_BYTES:
            return np.empty(byte_count, np.uint8).data
        if byte_count > len(self._remainder):
            slab = self._free_slabs.pop() if self._free_slabs else np.empty(_SLAB_BYTES, np.uint8)
            # Every view of a buffer keeps `exporter` alive. It must not be a NumPy array, whose
            # views may refer directly to the array that owns the memory.
            exporter = (ctypes.c_uint8 * _SLAB_BYTES).from_buffer(slab.data)
            weakref.finalize(exporter, self._free_slabs.append, slab)
            self._remainder = memoryview(exporter).cast("B")
        buffer = self._remainder[:byte_count]
        self._remainder = self._remainder[byte_count + -byte_count % _BUFFER_ALIGNMENT :]
        return buffer


def allocate_batch(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return an uninitialized tensor of `shape`, with the dtype and device of `like`.

    In a DataLoader worker, it is in shared memory, so it reaches the main process without a copy.
    """
    byte_count = math.prod(shape) * like.element_size()
    if like.device.type != "cpu" or not byte_count:
        return like.new_empty(shape)
    if get_worker_info() is None:
        # NumPy requests huge pages. Without them, page faults cost more than filling the batch.
        storage = torch.from_numpy(np.empty(byte_count, np.uint8)).untyped_storage()
    else:
        storage = torch.UntypedStorage._new_shared(byte_count)  # type: ignore[no-untyped-call]
    return like.new_empty(0).set_(storage, 0, shape, torch.empty(shape, device="meta").stride())


def get_view_base(value: object) -> Tensor | None:
    """Return the tensor that `value` is a view of, or None if it is not a view."""
    return getattr(value, "_base", None)
