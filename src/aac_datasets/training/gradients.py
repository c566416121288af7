"""The forward and backward passes of an update: merged, replayed as a graph, or one by one."""

from collections.abc import Iterator
from functools import cache
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from aac_datasets.backends.agreement import check_against_cpu
from aac_datasets.backends.graphs import GraphedFunction, should_use_graphs
from aac_datasets.training.distributed import Ranks
from aac_datasets.training.module import Course

_CHECKED_EXAMPLES = 2  # mixup and contrastive losses need a pair


class GradientComputer:
    """Computes the gradients of the `parameters` of `course`, which trains on `ranks.device`.

    `clip_norm` is the maximum global norm of the gradients, or 0 for no limit.

    Only a single rank uses graphs: ranks could not agree on releasing them without a collective.
    """

    def __init__(
        self, course: Course, parameters: list[nn.Parameter], ranks: Ranks, clip_norm: float
    ) -> None:
        self._course, self._parameters, self._device = course, parameters, ranks.device
        self._clip_norm, self._is_clipped = clip_norm, False
        self._graphed_pass: GraphedFunction[tuple[Tensor, list[Tensor | None]]] | None = None
        if course.is_capturable and ranks.size == 1 and should_use_graphs(ranks.device):
            self._graphed_pass = GraphedFunction(self._run_single_pass, ranks.device)
            course.enable_graphs()

    @property
    def uses_graphs(self) -> bool:
        return self._graphed_pass is not None

    def compute_gradients(
        self, batches: Iterator[Any], batch_count: int, batches_per_pass: int, divisor: float
    ) -> Tensor:
        """Set each parameter's `grad` to that of loss / `divisor`, and return the summed loss.

        Args:
            batches: Results of `Course.load_batch`. The next `batch_count` are consumed.
            batch_count: Number of batches of the update on this rank. It may be 0.
            batches_per_pass: Maximum number of batches that are merged.
            divisor: The update's number of loss terms, over all ranks.
        """
        course, remaining = self._course, islice(batches, batch_count)
        if self._graphed_pass and 0 < batch_count <= batches_per_pass:
            merged = course.merge_batches(list(remaining))
            loss, gradients = self._graphed_pass(merged, torch.tensor([1 / divisor]))
            for parameter, gradient in zip(self._parameters, gradients, strict=True):
                parameter.grad = gradient
            self._is_clipped = True
            return loss.clone()
        self._reset_gradients()
        loss_sum = torch.zeros((), device=self._device)
        while group := list(islice(remaining, batches_per_pass)):
            loss = course.loss(course.merge_batches(group))
            torch.autograd.backward(loss / divisor)
            loss_sum += loss.detach()
        return loss_sum

    def clip_gradients(self) -> None:
        """Limit the norm of the gradients to `clip_norm`, unless their graph has done so."""
        if self._clip_norm and not self._is_clipped:
            nn.utils.clip_grad_norm_(self._parameters, self._clip_norm)
        self._is_clipped = True

    def release_graphs(self) -> None:
        """Free the memory of the graphs, the course's too. Later updates run eagerly."""
        self._course.release_graphs()
        if self.uses_graphs:  # the gradients are in the graphs' memory pool
            self._reset_gradients()
        self._graphed_pass = None

    def _reset_gradients(self) -> None:
        self._course.optimizer.zero_grad()
        self._is_clipped = False

    def _run_single_pass(self, batch: Any, scale: Tensor) -> tuple[Tensor, list[Tensor | None]]:
        self._reset_gradients()
        loss = self._course.loss(batch)
        torch.autograd.backward(loss * scale)
        self.clip_gradients()
        return loss.detach(), [parameter.grad for parameter in self._parameters]


def check_training_device(course: Course, device: torch.device) -> None:
    """Compare the loss and the gradient of a few examples with the CPU's."""

    @cache  # the CPU's call must not load them, or it would copy all resident data
    def load_examples() -> Any:
        random = np.random.default_rng(0)
        return course.load_batch(course.batches(0, random)[0][:_CHECKED_EXAMPLES], random)

    def compute_loss() -> Tensor:
        return course.loss(course.merge_batches([load_examples()]))

    check_against_cpu(compute_loss, course.model, device, "training", gradients=True)
