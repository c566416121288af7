"""Data-parallel training: the process group and its collectives, also for a single process."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, distributed, nn

from aac_datasets.backends.device import get_distributed_backend, resolve_device, set_current_device
from aac_datasets.base.environment import is_distributed
from aac_datasets.base.errors import AacDatasetsError

T = TypeVar("T")
# Ranks wait in a collective while one of them embeds or scores. A dead rank raises immediately.
_COLLECTIVE_TIMEOUT = timedelta(days=7)


@dataclass(frozen=True)
class Ranks:
    """This process's position in the process group. The default is a single process on the CPU.

    Every method except `get_rank_slice` is a collective, which all ranks must call.

    Attributes:
        device: This rank's device.
        rank: This rank's index.
        size: The number of ranks (the world size).
    """

    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    rank: int = 0
    size: int = 1

    @property
    def is_rank_zero(self) -> bool:
        """Whether this is the rank that writes files and prints."""
        return self.rank == 0

    def get_rank_slice(self, item_count: int) -> slice:
        """Return this rank's contiguous part of `item_count` items. Parts are in rank order."""
        start, stop = (item_count * rank // self.size for rank in (self.rank, self.rank + 1))
        return slice(start, stop)

    def gather(self, value: T) -> list[T]:
        """Return every rank's picklable `value`, in rank order."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        distributed.all_gather_object(values, value)
        return values

    def gather_rows(self, rows: Tensor) -> Tensor:
        """Concatenate every rank's `rows`, in rank order. Only this rank's receive gradients."""
        if self.size == 1:
            return rows
        parts = [part.to(rows.device) for part in self.gather(rows.detach().cpu())]
        parts[self.rank] = rows
        return torch.cat(parts)

    def run_on_rank_zero(self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0, and return its result or raise its error on every rank."""
        return cast(T, self.gather(self.run_only_on_rank_zero(function))[0])

    def run_only_on_rank_zero(self, function: Callable[[], T]) -> T | None:
        """Like `run_on_rank_zero`, for an unpicklable or large result. Other ranks return None."""
        if self.size == 1:
            return function()
        result, local_error = None, None
        try:
            result = function() if self.is_rank_zero else None
        except (AacDatasetsError, OSError) as error:
            local_error = error
        if (rank_zero_error := self.gather(local_error)[0]) is not None:
            raise local_error or rank_zero_error
        return result

    def sum_gradients(self, parameters: Sequence[nn.Parameter], loss: Tensor) -> Tensor:
        """Sum the gradients over ranks and return the summed scalar `loss`, in one all-reduce."""
        if self.size == 1:
            return loss
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
        flat = torch.cat([*(gradient.flatten() for gradient in gradients), loss[None]])
        distributed.all_reduce(flat)
        sums = torch.split(flat[:-1], [p.numel() for p in parameters])
        for parameter, gradient in zip(parameters, sums, strict=True):
            parameter.grad = gradient.view_as(parameter)
        return flat[-1]

    def synchronize_buffers(self, buffers: Iterable[Tensor]) -> None:
        """Overwrite `buffers` with the last rank's, in one broadcast per dtype.

        The last rank is the only one whose slice of a batch is never empty.
        """
        if self.size == 1:
            return
        buffers_by_dtype = defaultdict(list)
        for buffer in buffers:
            buffers_by_dtype[buffer.dtype].append(buffer)
        for group in buffers_by_dtype.values():
            flat = torch.cat([buffer.flatten() for buffer in group])
            distributed.broadcast(flat, self.size - 1)
            values = torch.split(flat, [buffer.numel() for buffer in group])
            for buffer, value in zip(group, values, strict=True):
                buffer.copy_(value.view_as(buffer))


@contextmanager
def joined_ranks(device: str | torch.device = "auto") -> Iterator[Ranks]:
    """Initialize the process group if torchrun started this process, and yield its `Ranks`.

    Args:
        device: A device name, or `auto`. Without an index, each rank uses its local rank's GPU.
    """
    rank_device = resolve_device(device)
    if not is_distributed():
        yield Ranks(rank_device)
        return
    set_current_device(rank_device)
    owns_group = not distributed.is_initialized()
    if owns_group:
        with _redirect_stdout_descriptor():
            backend = get_distributed_backend(rank_device)
            distributed.init_process_group(backend, timeout=_COLLECTIVE_TIMEOUT)
    ranks = Ranks(rank_device, distributed.get_rank(), distributed.get_world_size())
    package_logger = logging.getLogger("aac_datasets")
    level = package_logger.level
    package_logger.setLevel(level if ranks.is_rank_zero else logging.ERROR)  # no duplicate lines
    try:
        yield ranks
    finally:
        package_logger.setLevel(level)
        if owns_group:
            distributed.destroy_process_group()


@contextmanager
def _redirect_stdout_descriptor() -> Iterator[None]:
    """Point file descriptor 1 at stderr: in some torch releases Gloo's log would corrupt --json."""
    saved_descriptor = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(saved_descriptor, 1)
        os.close(saved_descriptor)
