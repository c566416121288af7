"""Builds the fast inference path of a plain `nn.Module`, and detects changes that outdate it."""

import copy
import logging
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from aac_datasets.backends import cpu, cuda
from aac_datasets.backends.convnets import PackedCnn14, PackedConvNeXt
from aac_datasets.backends.linear import PackedLinear, replace_linear_layers, should_use_onednn
from aac_datasets.backends.precision import FLOAT32, get_fast_arithmetics
from aac_datasets.base.environment import get_env_number

log = logging.getLogger(__name__)


def optimize_for_inference(
    module: nn.Module, device: torch.device, precision: str = FLOAT32
) -> nn.Module:
    """Return an inference-only copy of `module` on `device`. `module` is not modified.

    ConvNeXt and CNN14 become the classes of `backends.convnets`, which take a packed spectrogram.
    Any other module keeps its interface, and its linear layers are packed.
    The copy must be rebuilt after the weights of `module` change.

    Args:
        module: The plain module, on any device and in any floating-point dtype.
        device: The device that will run the copy.
        precision: The arithmetic: `float32`, `bfloat16` or `int8`.
    """
    optimized: nn.Module
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        frozen = _copy_frozen(module, device)
        if hasattr(frozen, "bn0") and hasattr(frozen, "downsample_layers"):
            optimized = PackedConvNeXt(frozen, precision, _load_triton_kernels(device))
        elif hasattr(frozen, "bn0") and hasattr(frozen, "conv_blocks"):
            optimized = PackedCnn14(frozen, precision)
        else:
            optimized = _pack_layers(frozen, precision)
    cuda.synchronize(device)  # before another stream reads the weights
    log.debug(
        "%s runs on %s in %s, with the %s linear kernel.",
        *(type(optimized).__name__, device, precision, _get_linear_kernel_name(device)),
    )
    return optimized


@cache
def _load_triton_kernels(device: torch.device) -> ModuleType | None:
    """Return the module `backends.depthwise`, or None if it is disabled or cannot run."""
    if device.type != "cuda" or not get_env_number("AAC_DATASETS_TRITON", 1):
        return None
    try:
        from aac_datasets.backends import depthwise

        with torch.cuda.device(device):
            depthwise.compile_kernel(device)
    except Exception as error:  # torch has no Triton on Windows, and Triton needs a C compiler
        log.info("Triton cannot run on %s, so ConvNeXt uses slower kernels: %r", device, error)
        return None
    return depthwise


def describe_backend(device: torch.device) -> dict[str, Any]:
    """Return the kernels that inference uses on `device`, as `aac-datasets info` prints them."""
    return {
        "device": str(device),
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "linear_kernel": _get_linear_kernel_name(device),
        "onednn_available": cpu.is_onednn_enabled(),
        "fast_arithmetics": get_fast_arithmetics(device),
    }


def _get_linear_kernel_name(device: torch.device) -> str:
    return "onednn" if should_use_onednn(device) else "torch"


def _copy_frozen(module: nn.Module, device: torch.device) -> nn.Module:
    """Copy the module tree. Float32 parameters that are already on `device` share their memory."""
    memo: dict[int, object] = {  # `deepcopy` uses these instead of copying the originals
        id(parameter): nn.Parameter(parameter.detach().to(device, torch.float32), False)
        for parameter in module.parameters()
    }
    return copy.deepcopy(module, memo).to(device, torch.float32).eval()


def _pack_layers(module: nn.Module, arithmetic: str) -> nn.Module:
    replace_linear_layers(module, lambda layer: PackedLinear(layer.weight, layer.bias, arithmetic))
    for name, layer in list(module.named_modules()):
        if isinstance(layer, nn.Conv1d) and parametrize.is_parametrized(layer):
            module.set_submodule(name, _fold_weight_norm(layer))
    return module


def _fold_weight_norm(conv: Any) -> nn.Conv1d:
    """Return a plain convolution whose weight is computed once, instead of at every call.

    `remove_parametrizations` would break the original module, whose class a deep copy shares.
    """
    geometry = conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups
    plain = nn.Conv1d(conv.in_channels, conv.out_channels, *geometry, device="meta")
    plain.weight, plain.bias = nn.Parameter(conv.weight, False), conv.bias
    return plain


def get_module_structure(module: nn.Module) -> list[tuple[Any, ...]]:
    """Return a comparable record of what decides the output of `module`, except tensor values.

    For each submodule, it has the name, the class, the scalar attributes (such as `eps` and
    `stride`), the forward hooks and any `forward` that was assigned to the instance.
    """
    return [
        (
            name,
            type(layer),
            {
                key: value
                for key, value in vars(layer).items()
                if isinstance(value, int | float | str | tuple)
                and not key.startswith(("_", "training"))
            },
            [*layer._forward_pre_hooks, *layer._forward_hooks],
            vars(layer).get("forward"),
        )
        for name, layer in module.named_modules()
    ]
