"""CPU kernels: oneDNN and int8 matmuls, dropout and attention.

The oneDNN operators are private to torch's compiler, so each is probed once before it is used.
The attention and dropout operators accept any device and use torch's own kernel on an
accelerator.
"""

import logging
import os
import platform
import re
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

log = logging.getLogger(__name__)

TILE_ROWS = 1536  # rows per matmul for which the activations of two layers fit in the CPU cache

# uint8 zero points. The output of a GELU or ReLU needs almost no negative range.
_ZERO_POINT, _RECTIFIED_ZERO_POINT = 128, 16
_ISA_WITHOUT_BFLOAT16 = re.compile("SSE41|AVX|AVX2(_VNNI)?|AVX512_CORE(_VNNI)?", re.I)
_DROPOUT_LEVELS = 2**16
_MAX_EMBEDDING_BAG_ROWS = 4
# cuDNN's attention is excluded: it plans each new shape, and batch shapes rarely repeat.
_ACCELERATOR_ATTENTION_KERNELS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@cache
def has_avx512() -> bool:
    """Return whether torch dispatches to its AVX-512 kernels."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


def has_bfloat16() -> bool:
    """Return whether bfloat16 is native. oneDNN emulates it on any AVX-512, slower than float32."""
    has_instructions = getattr(torch.cpu, "_is_avx512_bf16_supported", bool)
    is_disabled = _ISA_WITHOUT_BFLOAT16.fullmatch(os.environ.get("ONEDNN_MAX_CPU_ISA", ""))
    return bool(
        has_instructions() and not is_disabled and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def has_vnni() -> bool:
    """Return whether int8 products take one instruction. With three, they may be slower."""
    return has_int8() and _get_int8_weight_limit() == 127


def is_onednn_enabled() -> bool:
    """Return whether the oneDNN matmul works and `torch.backends.mkldnn` is enabled."""
    return bool(torch.backends.mkldnn.enabled) and has_onednn()


@cache
def has_onednn() -> bool:
    """Return whether this is an x86-64 CPU on which `onednn_linear` gives correct results."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return False
    weight = torch.linspace(-1, 1, 32 * 16).view(32, 16)
    rows, bias = weight[::4].contiguous(), weight[:, 0].contiguous()
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            output = onednn_linear(rows, pack_onednn_weight(weight), bias, gelu=True)
    except (AttributeError, RuntimeError, TypeError) as error:
        log.info("torch %s has no usable oneDNN matmul: %s", torch.__version__, error)
        return False
    # float64, so that the caller's autocast and matmul precision cannot affect the reference.
    expected = functional.gelu(functional.linear(rows.double(), weight.double(), bias.double()))
    return torch.allclose(output.double(), expected, atol=2e-5)


@cache
def has_int8() -> bool:
    """Return whether this is an AVX CPU on which `QuantizedLinear` gives correct results."""
    try:
        return torch.backends.cpu.get_cpu_capability().startswith("AVX") and _is_int8_exact(63)
    except (AttributeError, RuntimeError, TypeError) as error:
        log.info("torch %s has no usable int8 matmul: %s", torch.__version__, error)
        return False


def pack_onednn_weight(weight: Tensor) -> Tensor:
    """Reorder an (outputs, inputs) weight into oneDNN's blocked layout."""
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), TILE_ROWS)
    return packed


def onednn_linear(
    rows: Tensor, weight: Tensor, bias: Tensor | None = None, *, gelu: bool = False
) -> Tensor:
    """Compute `functional.linear` in oneDNN, without autograd.

    Args:
        rows: Shape (..., inputs).
        weight: Shape (outputs, inputs), dense or from `pack_onednn_weight`.
        bias: Shape (outputs,).
        gelu: Whether to fuse the exact GELU into the output.
    """
    activation, algorithm = ("gelu", "none") if gelu else ("none", "")
    output: Tensor = torch.ops.mkldnn._linear_pointwise(
        rows, weight, bias, activation, [], algorithm
    )
    return output


class QuantizedLinear:
    """An int8 linear layer from float32 (rows, inputs) to float32 (rows, outputs).

    Each input row and each output channel has its own scale. So there is no calibration or
    clipping, and a row's result is independent of other rows, which may belong to another clip.

    Args:
        weight: Shape (outputs, inputs).
        bias: Shape (outputs,).
        rectified: Whether the input comes from a GELU or ReLU, which allows a finer step.
    """

    def __init__(self, weight: Tensor, bias: Tensor, *, rectified: bool) -> None:
        self._scales = weight.abs().amax(1).clamp_(min=1e-30) / _get_int8_weight_limit()
        self._weight = _pack_int8_weight((weight / self._scales[:, None]).round_().to(torch.int8))
        self._bias = bias
        self._zero_point = _RECTIFIED_ZERO_POINT if rectified else _ZERO_POINT
        # A vector, because `addcmul` is slower with a scalar. The 0.5 turns truncation to rounding.
        self._offset = torch.full(weight.shape[1:], self._zero_point + 0.5)

    def __call__(self, rows: Tensor) -> Tensor:
        positive_step = rows.amax(1, keepdim=True) / (255 - self._zero_point)
        negative_step = rows.amin(1, keepdim=True) / -self._zero_point
        step = positive_step.maximum(negative_step).clamp_(min=1e-30)
        # Via int16, because torch's float-to-uint8 conversion is not vectorized.
        quantized = torch.addcmul(self._offset, rows, step.reciprocal()).short().byte()
        output = _run_int8_matmul(quantized, self._zero_point, self._weight, self._scales)
        return torch.addcmul(self._bias, output, step, out=output)


def _pack_int8_weight(weight: Tensor) -> Tensor:
    packed: Tensor = torch.ops.onednn.qlinear_prepack(weight.contiguous(), None)
    return packed


def _run_int8_matmul(rows: Tensor, zero_point: int, weight: Tensor, scales: Tensor) -> Tensor:
    zeros = torch.zeros(len(scales), dtype=torch.long)
    output: Tensor = torch.ops.onednn.qlinear_pointwise(
        rows, 1.0, zero_point, weight, scales, zeros, None, 1.0, 0, torch.float32, "none", [], ""
    )
    return output


def _is_int8_exact(weight_limit: int) -> bool:
    """Return whether the accumulator holds the largest inputs times `weight_limit`."""
    rows = torch.full((16, 64), 255, dtype=torch.uint8)
    weight = _pack_int8_weight(torch.full((32, 64), weight_limit, dtype=torch.int8))
    output = _run_int8_matmul(rows, 0, weight, torch.ones(32))
    return bool((output == 64 * 255 * weight_limit).all())


@cache
def _get_int8_weight_limit() -> int:
    """Without VNNI, pairs of products are summed in int16, which limits a weight to 7 bits."""
    return 127 if _is_int8_exact(127) else 63


def is_cpu_float32(left: Tensor, right: Tensor) -> bool:
    """Return whether a matmul of the two tensors would run in float32 on the CPU."""
    is_float32 = left.dtype == right.dtype == torch.float32
    return left.is_cpu and is_float32 and not torch.is_autocast_enabled("cpu")


def compute_attention(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, dropout_rate: float = 0.0
) -> Tensor:
    """Compute scaled dot-product attention, with the shape of `queries`.

    Args:
        queries: Shape (batch, heads, query_length, channels).
        keys: Shape (batch, heads, key_length, channels).
        values: Same shape as `keys`.
        mask: Added to the scores; broadcasts to (batch, heads, query_length, key_length).
        dropout_rate: Probability of dropping an attention weight.
    """
    if not queries.is_cpu:
        with sdpa_kernel(_ACCELERATOR_ATTENTION_KERNELS):
            return functional.scaled_dot_product_attention(
                queries, keys, values, mask, dropout_rate
            )
    # torch's fused CPU kernel is slow for few queries, and uses torch's slower dropout.
    scores = torch.add(mask, batched_matmul(queries, keys.mT), alpha=queries.shape[-1] ** -0.5)
    return batched_matmul(dropout(scores.softmax(-1), dropout_rate), values)


def optimize_key_value_layout(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Return `keys` and `values` in the memory layout that is fastest for few queries."""
    return (keys.mT.contiguous().mT, values.clone()) if keys.is_cpu else (keys, values)


def batched_matmul(left: Tensor, right: Tensor) -> Tensor:
    """Compute `left @ right` for (batch, heads, rows, inner) and (batch, heads, inner, columns).

    With the few rows of a beam, `embedding_bag` is twice as fast on a CPU.
    """
    is_inference = is_cpu_float32(left, right) and not torch.is_grad_enabled()
    if not (is_inference and left.shape[2] <= _MAX_EMBEDDING_BAG_ROWS and right.is_contiguous()):
        return left @ right
    table, inner = right.flatten(0, 2), left.shape[3]
    indices = torch.arange(len(table), dtype=torch.int32).view(*right.shape[:2], 1, inner)
    bags, weights = indices.expand(left.shape).reshape(-1, inner), left.reshape(-1, inner)
    sums = functional.embedding_bag(bags, table, mode="sum", per_sample_weights=weights)
    return sums.view(*left.shape[:3], -1)


def dropout(values: Tensor, rate: float) -> Tensor:
    """Zero each of `values` with probability `rate`, and rescale the others.

    On a CPU, torch draws 64 random bits per element, serially. This draws 16, in bulk, from a
    generator that is seeded from torch's.
    """
    if not rate:
        return values
    if not values.is_cpu:
        return functional.dropout(values, rate)
    count = values.numel()
    threshold = min(round(rate * _DROPOUT_LEVELS), _DROPOUT_LEVELS - 1)
    generator = np.random.SFC64(int(torch.randint(2**62, ())))  # twice as fast as torch's
    bits = generator.random_raw((count + 3) // 4)
    draws = torch.from_numpy(bits.view(np.int16))[:count].view(values.shape)
    mask = torch.ge(draws, threshold - _DROPOUT_LEVELS // 2, out=values.new_empty(values.shape))
    return values * mask.mul_(_DROPOUT_LEVELS / (_DROPOUT_LEVELS - threshold))
