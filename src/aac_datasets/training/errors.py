"""Divergence and memory exhaustion, as errors that say which setting to change."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import torch

from aac_datasets.backends.device import get_total_memory, is_out_of_memory
from aac_datasets.base.errors import AacDatasetsError
from aac_datasets.base.progress import format_bytes

_BYTES_PER_PARAMETER = 16  # float32: the weight, its gradient and Adam's two moments


class DivergedError(AacDatasetsError, RuntimeError):
    """A loss or a validation score is NaN or infinite.

    Attributes:
        log_values: The non-finite loss under its column name, for the last row of the epoch log.
    """

    def __init__(self, message: str, log_values: dict[str, float] | None = None) -> None:
        super().__init__(message)
        self.log_values = log_values or {}

    @classmethod
    def from_loss(cls, loss: float, epoch: int, is_validation: bool = False) -> Self:
        """Create the error for a non-finite `loss` in `epoch`, which counts from 0."""
        name, column = ("validation loss", "val_loss") if is_validation else ("loss", "train_loss")
        return cls(
            f"The {name} became {loss} in epoch {epoch + 1}. Lower the learning rate, and train "
            "into another --out.",
            {column: loss},
        )


class OutOfMemoryError(AacDatasetsError, RuntimeError):
    """The model or a batch does not fit in the device's memory."""


def check_model_fits_in_memory(parameter_count: int, device: torch.device, advice: str) -> None:
    """Raise `OutOfMemoryError`, ending in `advice`, if the training state exceeds total memory."""
    total_bytes, required_bytes = get_total_memory(device), parameter_count * _BYTES_PER_PARAMETER
    if total_bytes is not None and required_bytes > total_bytes:
        raise OutOfMemoryError(
            f"Training {parameter_count:,} parameters takes {format_bytes(required_bytes)} or "
            f"more, and {device} has {format_bytes(total_bytes)} of memory. {advice}"
        )


@contextmanager
def translate_memory_errors() -> Iterator[None]:
    """Re-raise an allocation failure of Python or torch as `OutOfMemoryError`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, AacDatasetsError) or not is_out_of_memory(error):
            raise
        raise OutOfMemoryError(
            "Training ran out of memory. Free some and run the same command, or train into another "
            "--out with a smaller model, or a smaller batch_size and a larger accumulation."
        ) from error
