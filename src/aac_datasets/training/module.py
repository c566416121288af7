"""The interface between a system and the trainer: `Course`, its settings, and schedules."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from aac_datasets.base.config import Config, Fraction, NonNegativeFloat, NonNegativeInt, PositiveInt

Examples = NDArray[Any]  # one index, or one row of indices, per example of a batch


@dataclass(frozen=True)
class LoopSettings(Config):
    """The settings of `fit`.

    Attributes:
        epochs: Maximum number of epochs.
        seed: Seed of every random number that training draws.
        select_by: The key of `Course.validate`'s result that ranks the checkpoints.
        higher_is_better: Whether that score is maximized.
        accumulation: Batches per optimizer update.
        clip_norm: Maximum global gradient norm. 0 disables clipping.
        average: Number of best checkpoints whose mean gives the final weights.
        patience: Epochs without a new best score before training stops. 0 disables early stopping.
        plateau_patience: The learning rate is multiplied by `plateau_factor` after more than this
            many validations without a new best score, as by `ReduceLROnPlateau`. 0 disables it.
        plateau_factor: See `plateau_patience`.
        validate_every: Epochs between validations. The last epoch is always validated.
        tensorboard: Also write the epoch log as TensorBoard events.
        show_progress: Show a progress bar on rank 0.
    """

    epochs: PositiveInt
    seed: NonNegativeInt
    select_by: str = "loss"
    higher_is_better: bool = False
    accumulation: PositiveInt = 1
    clip_norm: NonNegativeFloat = 0
    average: PositiveInt = 1
    patience: NonNegativeInt = 0
    validate_every: PositiveInt = 1
    tensorboard: bool = False
    show_progress: bool = True
    plateau_patience: NonNegativeInt = 0
    plateau_factor: Fraction = 0.2


class Course(ABC):
    """A training module: a model with its optimizer, data, loss and validation.

    A batch passes through `batches` (indices), `load_batch` (data) and `loss` (a scalar).

    For exact resuming, keep no state between calls. `batches` and `load_batch` draw random numbers
    only from the generator that they receive; `loss` and `validate` only from torch's global
    generators, which the trainer seeds.

    Attributes:
        model: Already on the training device.
        optimizer: Its parameter groups keep the ratios of their initial learning rates.
        prefetch_batches: Number of batches that a background thread loads ahead. 0 calls
            `load_batch` in the training thread, which is faster if the data is in memory.
        is_capturable: Whether a CUDA graph may replay `loss`: its input is tensors and constants in
            (named) tuples, with few distinct shapes, and it only launches kernels.
        allows_tf32: Whether float32 matmuls on CUDA may use TF32, in training and validation.
    """

    model: nn.Module
    optimizer: Optimizer
    prefetch_batches: int = 2
    is_capturable: bool = False
    allows_tf32: bool = False

    @abstractmethod
    def batches(self, epoch: int, random: np.random.Generator) -> Sequence[Examples]:
        """Return the example indices of every batch of `epoch`, which counts from 0.

        Every rank gets the same result, and trains on its slice of each batch.
        """

    def load_batch(self, examples: Examples, random: np.random.Generator) -> Any:
        """Return the input of `loss` for this rank's `examples`. The default returns `examples`.

        An override runs concurrently with `loss`, the optimizer and `validate`, so it must use
        neither the model's weights nor torch's global generators.

        Args:
            examples: A non-empty slice of one batch of `batches`.
            random: Seeded by the batch's position in the run, and by the rank.
        """
        return examples

    def merge_batches(self, batches: Sequence[Any]) -> Any:
        """Return one input of `loss` for results of `load_batch`. The default gets only one.

        With an override, an accelerator computes all batches of an update in one pass, or in as
        few as fit in its memory. It may draw from torch's global CPU generator.
        """
        (batch,) = batches
        return batch

    @abstractmethod
    def loss(self, batch: Any, /) -> Tensor:
        """Return the summed loss of a result of `merge_batches`.

        The trainer divides it by the total `weight` of the update's batches.
        """

    def weight(self, examples: Examples) -> float:
        """Return the number of terms that `loss` sums for `examples`, such as their tokens."""
        return len(examples)

    @abstractmethod
    def rate(self, epoch: int, update: int) -> float:
        """Return the learning rate of the parameter group with the highest initial rate.

        `update` counts from 0 over the entire run.
        """

    @abstractmethod
    def validate(self, epoch: int) -> Mapping[str, float]:
        """Return validation scores by name.

        Called on every rank, in evaluation mode and without gradients. Rank 0's result is used.
        """

    def enable_graphs(self) -> None:  # noqa: B027
        """Called before training if `loss` is replayed as a graph. `validate` may then use some."""

    def release_graphs(self) -> None:  # noqa: B027
        """Free the graphs of `validate`. Called after training, and when memory has run out."""


def is_overridden(course: Course, method_name: str) -> bool:
    """Return whether `course` has its own version of that method of `Course`."""
    return getattr(getattr(course, method_name), "__func__", None) is not vars(Course)[method_name]


def split_into_batches(examples: Examples, batch_size: int) -> list[Examples]:
    """Return consecutive slices of `batch_size` examples. The last may be shorter."""
    return [examples[start : start + batch_size] for start in range(0, len(examples), batch_size)]


def create_adamw(model: nn.Module, weight_decay: float) -> Optimizer:
    """Return a fused AdamW for `model`, without `weight_decay` on its biases and norms."""
    parameters = list(model.parameters())
    groups: list[dict[str, Any]] = [
        {"params": [p for p in parameters if p.ndim > 1]},
        {"params": [p for p in parameters if p.ndim == 1], "weight_decay": 0.0},
    ]
    return AdamW(groups, weight_decay=weight_decay, fused=True)


def compute_cosine_decay(step: int, step_count: int) -> float:
    """Return a learning rate factor that falls from 1 at step 0 to 0 at `step_count`."""
    return (1 + math.cos(math.pi * step / step_count)) / 2


def compute_inverse_sqrt_decay(update: int, warmup_updates: int) -> float:
    """Return a learning rate factor: linear up to 1 during the warm-up, then 1/sqrt(update)."""
    progress = (update + 1) / max(warmup_updates, 1)
    return min(progress, 1 / math.sqrt(progress))
