"""Runs batches on a device, and shrinks them after an out-of-memory error.

On the host, clips are NumPy arrays. Each torch call, and each tensor's deallocation, releases the
interpreter lock, and many threads then spend their time in taking it back.
"""

import logging
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aac_datasets.backends.batch_memory import allocate_batch
from aac_datasets.backends.cuda import acquire_device, start_copy_to_host
from aac_datasets.backends.device import (
    allocate_host_buffer,
    copy_to_device,
    exact_float32,
    is_out_of_memory,
)
from aac_datasets.base.errors import ComputeError

log = logging.getLogger(__name__)

Frames = NDArray[np.float32]
SourceSamples = NDArray[Any]  # (samples,) float32, or int16 that is not yet scaled
EncodeFunction = Callable[[Sequence[Any]], Sequence[Tensor]]
# Audio per batch. A CPU only needs enough rows to amortize reading the weights.
_CPU_BATCH_SECONDS, ACCELERATOR_BATCH_SECONDS = 10, 480

# Batches between staging and their results on an accelerator. Each holds 64 MB of pinned memory.
_MAX_PENDING_BATCHES = 4


class DeviceMemoryError(ComputeError):
    """The device has too little memory for a batch of one input."""


class BatchRunner:
    """Copies inputs to `device`, encodes them and copies the frames back. Thread-safe.

    On CUDA, one batch is launched while another is computed, and other threads keep decoding.

    Args:
        device: The device that computes.
        max_batch_cost: The total `get_cost` that fills a batch. It shrinks after an
            out-of-memory error.
    """

    # Whether to pass `SourceWaveform`s. A CPU converts faster block by block, within its cache.
    takes_sources = False

    def __init__(self, device: torch.device, max_batch_cost: int) -> None:
        self.device, self.max_batch_cost = device, max_batch_cost
        self._resize_lock = threading.Lock()
        self._batch_semaphore = (
            nullcontext() if device.type == "cpu" else threading.Semaphore(_MAX_PENDING_BATCHES)
        )

    def get_cost(self, item: Any) -> int:
        """Return how much of `max_batch_cost` one input takes."""
        return 1

    def run(
        self, encode: EncodeFunction, inputs: Sequence[Any], launcher: Executor | None = None
    ) -> list[Frames]:
        """Return each input's (frames, dim) array. A batch that does not fit is halved.

        Args:
            encode: Maps the inputs, on the device, to their frames.
            inputs: One batch.
            launcher: Calls `encode` instead of this thread. See `start_launch_thread`.
        """
        cost = sum(map(self.get_cost, inputs))
        if len(inputs) == 1 or cost - self.get_cost(inputs[-1]) < self.max_batch_cost:
            try:
                with self._batch_semaphore:
                    return self._run_batch(encode, inputs, launcher)
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                traceback.clear_frames(error.__traceback__)  # frees the batch's tensors
            if len(inputs) == 1:
                is_cpu = self.device.type == "cpu"
                raise DeviceMemoryError(
                    f"{self.device} is out of memory, even for one clip at a time. "
                    + ("Use fewer --threads." if is_cpu else "Free some, or use --device cpu.")
                )
            with self._resize_lock:
                if cost // 2 < self.max_batch_cost:
                    self.max_batch_cost = cost // 2
                    log.info("%s ran out of memory. Continuing with smaller batches.", self.device)
        half = len(inputs) // 2
        return self.run(encode, inputs[:half], launcher) + self.run(encode, inputs[half:], launcher)

    def _run_batch(
        self, encode: EncodeFunction, inputs: Sequence[Any], launcher: Executor | None
    ) -> list[Frames]:
        """Return the frames with one device-to-host copy, which is the only synchronization."""
        copy_inputs = self._stage_inputs(inputs)

        def launch_batch() -> tuple[Callable[[], Tensor], list[int]]:
            with acquire_device(self.device), torch.no_grad(), exact_float32(self.device):
                frames = list(encode(copy_inputs()))
                lengths = [clip.shape[0] for clip in frames]
                return start_copy_to_host(torch.cat(frames).float()), lengths

        wait_for_copy, lengths = (
            launcher.submit(launch_batch).result() if launcher else launch_batch()
        )
        frames = wait_for_copy().numpy()
        if self.device.type == "cuda":  # frames that wait to be written must not hold pinned memory
            frames = frames.copy()
        return [frames[start:end] for start, end in pairwise([0, *accumulate(lengths)])]

    def _stage_inputs(self, inputs: Sequence[Any]) -> Callable[[], Sequence[Any]]:
        """Prepare `inputs` on the host, and return a function that copies them to the device."""
        return lambda: [
            copy_to_device(item, self.device) if isinstance(item, Tensor) else item
            for item in inputs
        ]


@dataclass(eq=False, slots=True)
class SourceWaveform:
    """Samples in their source's type and rate, which become a waveform on the device.

    Attributes:
        parts: Consecutive (samples,) arrays of one dtype. They are copied once, into their batch.
        sample_count: Total length of `parts`.
        length: Number of samples of the waveform, before any padding. `len` returns it.
        convert: Maps the concatenated `parts` of some sources, on the device, and those
            sources to their waveforms. Sources with an equal `convert` and dtype share a call.
    """

    parts: Sequence[SourceSamples]
    sample_count: int
    length: int
    convert: Callable[[Tensor, Sequence["SourceWaveform"]], Sequence[Tensor]]

    def __len__(self) -> int:
        return self.length


class WaveformRunner(BatchRunner):
    """A runner of (samples,) waveforms at `sample_rate` Hz, or of their `SourceWaveform`s.

    A waveform's cost is its length, or `padded_samples` if it is padded to that.
    """

    def __init__(self, device: torch.device, sample_rate: int, padded_samples: int = 0) -> None:
        seconds = _CPU_BATCH_SECONDS if device.type == "cpu" else ACCELERATOR_BATCH_SECONDS
        super().__init__(device, seconds * sample_rate)
        self._min_cost = padded_samples
        self.takes_sources = device.type != "cpu"

    def get_cost(self, item: Tensor | SourceWaveform) -> int:
        if isinstance(item, Tensor):
            return max(len(item), self._min_cost)
        # A source at a high rate takes more memory than its float32 waveform.
        return max(item.length, self._min_cost, item.sample_count * item.parts[0].itemsize // 4)

    def _stage_inputs(
        self, inputs: Sequence[Tensor | SourceWaveform]
    ) -> Callable[[], Sequence[Tensor]]:
        """Concatenate each group of inputs into one buffer, which takes one copy."""
        sources = [
            item
            if isinstance(item, SourceWaveform)
            else SourceWaveform([item.float().numpy(force=True)], len(item), len(item), _split)
            for item in inputs
        ]
        groups = defaultdict(list)
        for source in sources:
            groups[source.convert, source.parts[0].dtype].append(source)
        buffers = [self._concatenate(group) for group in groups.values()]

        def copy_inputs() -> list[Tensor]:
            waveforms: dict[SourceWaveform, Tensor] = {}
            for buffer, group in zip(buffers, groups.values(), strict=True):
                converted = group[0].convert(copy_to_device(buffer, self.device), group)
                waveforms.update(zip(group, converted, strict=True))
            return [waveforms[source] for source in sources]

        return copy_inputs

    def _concatenate(self, sources: Sequence[SourceWaveform]) -> Tensor:
        parts = [part for source in sources for part in source.parts]
        shape, like = (sum(map(len, parts)),), torch.from_numpy(np.empty(0, parts[0].dtype))
        if self.device.type == "cuda":  # torch reuses pinned memory, so it has no page faults
            buffer = allocate_host_buffer(shape, self.device, like.dtype)
        else:
            buffer = allocate_batch(like, shape)
        np.concatenate(parts, out=buffer.numpy())
        return buffer


def _split(signal: Tensor, sources: Sequence[SourceWaveform]) -> Sequence[Tensor]:
    return torch.split(signal, list(map(len, sources)))
