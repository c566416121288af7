"""Compares a small computation on an accelerator with the CPU, before a job relies on the device.

The caller's function runs unchanged on both. For the CPU, every torch call gets float32 CPU copies
of its arguments, so the function takes its CPU branches, and no model has to be loaded twice.

The device runs it twice: in exact float32, where any fault stands out, and in the job's precision.
That has a wider tolerance, and compares the median parameter's gradient: in bfloat16, a new
decoder's saturated first attention layer alone changes the entire gradient by 20%.
"""

import logging
import math
import statistics
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from aac_datasets.backends.device import exact_float32, fork_rng, seed_device
from aac_datasets.base.environment import get_env_number
from aac_datasets.base.errors import ComputeError

log = logging.getLogger(__name__)

Computation = Callable[[], Tensor | Sequence[Tensor]]
_Results = list[list[Tensor]]  # a group for each output, and one for the gradients

_CPU = torch.device("cpu")
_HALF_DTYPES = (torch.bfloat16, torch.float16)
_SENSITIVITY_FACTOR = 4  # activations are rounded too, not only the weights
_PERTURBATION_COUNT = 3
_NORM_FLOOR = 1e-5  # for a result that is zero
_MAX_GRADIENT_PARAMETERS = 200_000_000  # a larger backward pass may not fit in host memory

_lock = threading.RLock()
_passed_checks: WeakKeyDictionary[object, set[tuple[str, torch.device]]] = WeakKeyDictionary()
_is_checking = False


class _Precision(NamedTuple):
    tolerance: float  # the relative error that always passes
    roundoff: float  # of one value


_EXACT, _TF32, _HALF = _Precision(0.01, 2**-20), _Precision(0.02, 2**-11), _Precision(0.15, 2**-8)


class DeviceMismatchError(ComputeError):
    """An accelerator's result differs from the CPU's by more than rounding explains."""


def check_against_cpu(
    compute: Computation, model: object, device: torch.device, task: str, gradients: bool = False
) -> None:
    """Raise `DeviceMismatchError` unless `compute` gives the same result on `device` and the CPU.

    It runs once per `model`, `device` and `task`, and never for the CPU or with
    `AAC_DATASETS_CHECK_DEVICE=0`. It changes no generator, weight, gradient or persistent buffer.

    Args:
        compute: Returns one or more tensors for a short input, and is called several times. They
            should depend continuously on the weights: logits rather than token ids.
        model: What `compute` runs. An `nn.Module` is in evaluation mode during the calls.
        device: The device of `model`.
        task: Names the job in messages, such as "training".
        gradients: Also compare the gradient of the first result, a scalar, for the module `model`.
    """
    global _is_checking
    if device.type == "cpu" or (task, device) in _passed_checks.get(model, ()):
        return
    with _lock:  # other threads wait, because the check replaces the module's parameters
        if _is_checking or (task, device) in _passed_checks.setdefault(model, set()):
            return
        _is_checking = True
        try:
            if get_env_number("AAC_DATASETS_CHECK_DEVICE", 1):
                module = model if isinstance(model, nn.Module) else nn.Module()
                _Comparison(compute, module, device, gradients).check(task)
        finally:
            _is_checking = False
        _passed_checks[model].add((task, device))


class _Comparison:
    def __init__(
        self, compute: Computation, module: nn.Module, device: torch.device, gradients: bool
    ) -> None:
        self._compute, self._module, self._device = compute, module, device
        parameter_count = sum(parameter.numel() for parameter in module.parameters())
        self._has_gradients = gradients and parameter_count <= _MAX_GRADIENT_PARAMETERS

    def check(self, task: str) -> None:
        device, cpu_mode = self._device, _Float32Mode(self._device, _CPU)
        try:
            # The job's own path is first, so that it fills any cache without a mode.
            reduced = self._run_on_device(is_exact=False)
            exact, expected = self._run_on_device(is_exact=True), self._run_in_mode(cpu_mode)
        except Exception as error:  # a custom CUDA kernel, or an error that the job will raise too
            log.warning("The comparison of %s on %s with the CPU failed: %r", task, device, error)
            return
        job_precision = _HALF if cpu_mode.has_seen_half else _TF32  # cuDNN's default
        for actual, precision in (exact, _EXACT), (reduced, job_precision):
            difference = _measure_error(actual, expected, precision)
            log.debug("%s on %s differs from the CPU by %.2g.", task, device, difference)
            if difference <= precision.tolerance:
                continue
            if self._draws_device_random_numbers(exact):
                log.warning(
                    "Not compared with the CPU: %s draws random numbers on %s.", task, device
                )
                return
            if difference >= (limit := self._estimate_error_limit(expected, precision)):
                raise DeviceMismatchError(
                    f"{device} and the CPU disagree on a short test of {task}: the relative error "
                    f"is {difference:.2g}, and rounding explains {limit:.2g}. Use --device cpu, or "
                    f"update the driver and torch ({torch.__version__}). "
                    "AAC_DATASETS_CHECK_DEVICE=0 skips the test."
                )

    def _draws_device_random_numbers(self, exact: _Results) -> bool:
        """Return whether the seed changes the result. A race would change it with the same seed."""
        same, other = (_measure_error(self._run_on_device(True, s), exact, _EXACT) for s in (0, 1))
        return same <= _EXACT.tolerance / 10 < other

    def _estimate_error_limit(self, expected: _Results, precision: _Precision) -> float:
        """Add the effect of rounded weights, which is large for the gradient at a minimum."""
        generator, errors = torch.Generator().manual_seed(0), []

        def perturb(values: Tensor) -> Tensor:
            noise = torch.randn(values.shape, generator=generator)
            return values * (1 + precision.roundoff * noise)

        for _ in range(_PERTURBATION_COUNT):
            perturbed = self._run_in_mode(_Float32Mode(self._device, _CPU), perturb)
            errors.append(_measure_error(perturbed, expected, precision))
        return precision.tolerance + _SENSITIVITY_FACTOR * max(errors)

    def _run_on_device(self, is_exact: bool, seed: int = 0) -> _Results:
        with _isolate_module(self._module, self._device):
            host_state = torch.get_rng_state()
            seed_device(self._device, seed)
            torch.set_rng_state(host_state)
            if not is_exact:
                return self._run()
            with exact_float32(self._device):
                return self._run_in_mode(_Float32Mode(self._device, self._device))

    def _run_in_mode(
        self, mode: "_Float32Mode", transform: Callable[[Tensor], Tensor] = lambda values: values
    ) -> _Results:
        """Run with the mode's copies of the parameters, after `transform`."""
        with _isolate_module(self._module, self._device), ExitStack() as stack:
            for parameter in self._module.parameters():
                values = mode.convert(parameter.detach())
                values = transform(values) if values.is_floating_point() else values
                mode.copies[id(parameter)] = (
                    parameter,
                    nn.Parameter(values, parameter.requires_grad),
                )
            # Autograd functions get their arguments without the mode.
            for layer in self._module.modules():
                stack.callback(layer._parameters.update, dict(layer._parameters))
                stack.callback(layer._buffers.update, dict(layer._buffers))
                layer._parameters.update(tree_map(mode.convert, dict(layer._parameters)))
            with mode:
                return self._run()

    def _run(self) -> _Results:
        with torch.set_grad_enabled(self._has_gradients):
            output = self._compute()
        results = [[tensor] for tensor in ([output] if isinstance(output, Tensor) else output)]
        if self._has_gradients and results[0][0].requires_grad:
            parameters = [p for p in self._module.parameters() if p.requires_grad]
            results.append([*torch.autograd.grad(results[0], parameters, materialize_grads=True)])
        return [[tensor.detach().cpu().float() for tensor in group] for group in results]


@contextmanager
def _isolate_module(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Disable dropout. On exit, restore the modes, the persistent buffers and the generators."""
    with fork_rng(device), ExitStack() as stack:
        for layer in module.modules():
            stack.callback(setattr, layer, "training", layer.training)
            layer.training = isinstance(layer, nn.RNNBase)  # cuDNN's backward pass requires it
            if isinstance(layer, nn.RNNBase):
                stack.callback(setattr, layer, "dropout", layer.dropout)
                layer.dropout = 0.0
            for name, buffer in layer._buffers.items():
                if buffer is not None and name not in layer._non_persistent_buffers_set:
                    stack.callback(layer._buffers.update, {name: buffer})
                    layer._buffers[name] = buffer.clone()
        yield


class _Float32Mode(TorchFunctionMode):
    """Runs this thread's torch calls for `device` on `target`, in float32 instead of half."""

    def __init__(self, device: torch.device, target: torch.device) -> None:
        super().__init__()
        self._device_type, self._target = device.type, target
        self.has_seen_half = False
        # By `id`. The original is kept, so that no other tensor gets its id.
        self.copies: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map(self.convert, (args, kwargs or {}))
        self.has_seen_half |= torch.is_autocast_enabled(self._device_type)
        if function in (Tensor.half, Tensor.bfloat16):
            self.has_seen_half, function = True, Tensor.float
        if function is Tensor.cuda:
            return args[0].to(self._target)
        with torch.autocast(self._target.type, enabled=False):
            return function(*args, **kwargs)

    def convert(self, value: Any) -> Any:
        if isinstance(value, torch.dtype) and value in _HALF_DTYPES:
            self.has_seen_half = True
            return torch.float32
        if isinstance(value, torch.device | str):
            return self._target if str(value).partition(":")[0] == self._device_type else value
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self.copies:
            dtype = self.convert(value.dtype)
            is_converted = (value.device, value.dtype) == (self._target, dtype)
            if is_converted or value.device.type != self._device_type:
                return value
            self.copies[id(value)] = value, value.detach().to(self._target, dtype)
        return self.copies[id(value)][1]


def _measure_error(actual: _Results, expected: _Results, precision: _Precision) -> float:
    """Return the largest relative L2 error of a group, or infinity for other non-finite values.

    A group's error is that of its concatenation if `precision` is exact, else its tensors' median.
    """
    shapes = [[[t.shape for t in group] for group in results] for results in (actual, expected)]
    if shapes[0] != shapes[1]:
        return math.inf
    errors = [0.0]
    for actual_group, expected_group in zip(actual, expected, strict=True):
        pairs = []
        for left, right in zip(actual_group, expected_group, strict=True):
            is_finite = right.isfinite()
            if not torch.equal(left.isfinite(), is_finite):
                return math.inf
            pairs.append([float(t[is_finite].double().norm()) for t in (left - right, right)])
        if precision is _EXACT:
            pairs = [[math.hypot(*column) for column in zip(*pairs, strict=True)]]
        errors.append(statistics.median(error / max(norm, _NORM_FLOOR) for error, norm in pairs))
    return max(errors)
