"""Linear layers on the fastest kernel that a device has, for training and for inference.

torch sends float32 matmuls to MKL, which does not use AMD's AVX-512. oneDNN does, and it can
prepack the weights and fuse a GELU. With only AVX2, MKL is 10% faster, and a fused GELU takes
over twice as long as a separate pass.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import has_torch_function

from aac_datasets.backends import cpu
from aac_datasets.backends.batch_memory import allocate_batch
from aac_datasets.backends.precision import BFLOAT16, FLOAT32, INT8, get_activation_dtype

_MKL_MAX_OUTPUTS = 4096  # MKL is a third slower on wider layers


def should_use_onednn(device: torch.device, output_count: int = 0) -> bool:
    """Return whether oneDNN is the faster kernel for a layer with `output_count` outputs."""
    is_faster = cpu.has_avx512() or output_count > _MKL_MAX_OUTPUTS
    return device.type == "cpu" and is_faster and cpu.is_onednn_enabled()


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `functional.linear`, with gradients, in oneDNN where that is faster.

    Args:
        inputs: Shape (..., in_features).
        weight: Shape (out_features, in_features).
        bias: Shape (out_features,).
    """
    if not (cpu.is_cpu_float32(inputs, weight) and should_use_onednn(weight.device, len(weight))):
        return functional.linear(inputs, weight, bias)
    if inputs.ndim != 2:
        rows = inputs.reshape(-1, inputs.shape[-1])
        return linear(rows, weight, bias).view(*inputs.shape[:-1], len(weight))
    if not torch.is_grad_enabled():
        return cpu.onednn_linear(inputs, weight, bias)
    if has_torch_function((inputs, weight)):  # an autograd function would bypass the override
        return functional.linear(inputs, weight, bias)
    output: Tensor = _OneDnnLinear.apply(inputs, weight, bias)  # type: ignore[no-untyped-call]
    return output


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return cpu.onednn_linear(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), grad = ctx.saved_tensors, grad.contiguous()
        needs_rows, needs_weight, needs_bias = ctx.needs_input_grad
        return (
            cpu.onednn_linear(grad, weight.T) if needs_rows else None,
            _compute_weight_gradient(rows.contiguous(), grad) if needs_weight else None,
            grad.sum(0) if needs_bias else None,
        )


def _compute_weight_gradient(rows: Tensor, grad: Tensor) -> Tensor:
    # oneDNN copies a transposed left operand, so the narrower tensor goes on the left.
    if grad.shape[1] > rows.shape[1]:
        return cpu.onednn_linear(rows.T, grad.T).T
    return cpu.onednn_linear(grad.T, rows.T)


def compute_linear_cross_entropy(rows: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """Return the summed cross-entropy of the logits `linear(rows, weight)`, for a large vocabulary.

    On a CPU, each tensor of the logits' size costs more in page faults than its arithmetic does. So
    the log-probabilities and their gradient overwrite the logits.

    Args:
        rows: Shape (count, in_features).
        weight: Shape (vocabulary size, in_features).
        labels: The (count,) indices of the correct tokens.
    """
    if not cpu.is_cpu_float32(rows, weight):
        return functional.cross_entropy(linear(rows, weight).float(), labels, reduction="sum")
    loss: Tensor = _LinearCrossEntropy.apply(rows, weight, labels)  # type: ignore[no-untyped-call]
    return loss


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        logits = linear(rows, weight)
        log_probabilities = torch.log_softmax(logits, 1, out=logits)
        ctx.save_for_backward(rows, weight, labels, log_probabilities)
        return functional.nll_loss(log_probabilities, labels, reduction="sum")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, labels, log_probabilities = ctx.saved_tensors
        logit_grad, weight_grad = log_probabilities.exp_(), None
        logit_grad[torch.arange(len(labels)), labels] -= 1
        if ctx.needs_input_grad[1]:  # torch's matmul needs no transposed copy
            weight_grad = allocate_batch(weight, weight.shape)
            torch.mm(logit_grad.T, rows * grad, out=weight_grad)
        return linear(logit_grad, weight.T) * grad, weight_grad, None


class FastLinear(nn.Linear):
    """A trainable replacement for `layer` that shares its parameters and calls `linear`."""

    def __init__(self, layer: nn.Linear) -> None:
        # On the meta device, initialization allocates nothing and draws no random numbers.
        super().__init__(layer.in_features, layer.out_features, bias=False, device="meta")
        self.weight, self.bias, self.training = layer.weight, layer.bias, layer.training

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class PackedLinear(nn.Module):
    """An inference-only linear layer whose weights are converted and packed once.

    Args:
        weight: Shape (out_features, in_features), on the device that will run the layer.
        bias: Shape (out_features,), or None.
        arithmetic: `float32`, `bfloat16` or `int8`.
        gelu: Whether to apply a GELU to the output.
        rectified: Whether the input comes from a GELU or ReLU, which makes int8 more accurate.
    """

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        arithmetic: str = FLOAT32,
        *,
        gelu: bool = False,
        rectified: bool = False,
    ) -> None:
        super().__init__()
        self._dtype, self._applies_gelu = get_activation_dtype(arithmetic), gelu
        bias = weight.new_zeros(len(weight)) if bias is None else bias
        weight, bias = weight.detach().to(self._dtype), bias.detach().to(self._dtype).contiguous()
        self._kernel: Callable[[Tensor], Tensor]
        if arithmetic == INT8:
            self._kernel = cpu.QuantizedLinear(weight, bias, rectified=rectified)
        elif should_use_onednn(weight.device):
            packed = cpu.pack_onednn_weight(weight)
            self._kernel = partial(cpu.onednn_linear, weight=packed, bias=bias, gelu=gelu)
            self._applies_gelu = False
        elif gelu and weight.is_cuda and arithmetic == BFLOAT16:
            # cuBLAS fuses the tanh approximation of GELU, whose error is below bfloat16's rounding.
            self._kernel = partial(torch._addmm_activation, bias, mat2=weight.T, use_gelu=True)
            self._applies_gelu = False
        else:
            self._kernel = partial(functional.linear, weight=weight.contiguous(), bias=bias)

    def forward(self, inputs: Tensor) -> Tensor:
        """Map (..., in_features) to (..., out_features)."""
        if inputs.ndim != 2:
            rows = inputs.reshape(-1, inputs.shape[-1]).contiguous()
            return self.forward(rows).view(*inputs.shape[:-1], -1)
        output = self._kernel(inputs.to(self._dtype))
        return torch.ops.aten.gelu_(output) if self._applies_gelu else output


def replace_linear_layers(
    module: nn.Module, create_layer: Callable[[nn.Linear], nn.Module] = FastLinear
) -> None:
    """Replace each `nn.Linear` inside `module`, in place, with `create_layer(layer)`.

    The default keeps the module trainable, with the same parameters and state dictionary.
    """
    for parent in list(module.modules()):
        for name, child in list(parent.named_children()):
            if type(child) in (nn.Linear, FastLinear):
                setattr(parent, name, create_layer(child))  # type: ignore[arg-type]
