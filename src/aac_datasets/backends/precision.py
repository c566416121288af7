"""The arithmetics (compute data types), and which of them are fast on a device."""

import torch

from aac_datasets.backends import cpu

FLOAT32, BFLOAT16, INT8 = "float32", "bfloat16", "int8"
# A job with less audio would not recoup the check against float32 and the second set of kernels.
# The CPU's limit is about twice the measured break-even. The accelerator's is an estimate.
_MIN_CPU_SECONDS, _MIN_ACCELERATOR_SECONDS = 300, 1800


def get_supported_arithmetics(device: torch.device) -> list[str]:
    """Return the reduced arithmetics that `device` has instructions for, most accurate first."""
    if device.type == "cpu":
        return [BFLOAT16] * cpu.has_bfloat16() + [INT8] * cpu.has_int8()
    if device.type == "cuda":
        return [BFLOAT16] * (torch.cuda.get_device_capability(device) >= (8, 0))
    return [BFLOAT16] * (device.type == "xpu")


def get_fast_arithmetics(device: torch.device) -> list[str]:
    """Return those of `get_supported_arithmetics` that are faster than float32 on `device`.

    The instruction set decides, and not a timing, so that a machine always gives the same frames.
    """
    return [name for name in get_supported_arithmetics(device) if name != INT8 or cpu.has_vnni()]


def get_training_arithmetic(device: torch.device) -> str:
    """Return the default arithmetic of a captioner's updates: bfloat16 where CUDA has it."""
    has_bfloat16 = device.type == "cuda" and BFLOAT16 in get_supported_arithmetics(device)
    return BFLOAT16 if has_bfloat16 else FLOAT32


def get_min_fast_seconds(device: torch.device) -> float:
    """Return the seconds of audio from which a job on `device` gains from a fast arithmetic."""
    return _MIN_CPU_SECONDS if device.type == "cpu" else _MIN_ACCELERATOR_SECONDS


def get_activation_dtype(arithmetic: str) -> torch.dtype:
    """Return the dtype of the tensors between layers. int8 applies inside matmuls only."""
    return torch.bfloat16 if arithmetic == BFLOAT16 else torch.float32
