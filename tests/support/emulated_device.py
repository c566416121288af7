"""A torch device, `emulated`, that computes on the CPU and has the restrictions of a CUDA device.

It refuses to mix its tensors with CPU tensors, has its own random generator, counts kernels,
copies and synchronizations, and captures and replays graphs. Tests get it from the fixtures
`emulated_device` and `accelerator`.

torch cannot unregister a backend, so outside `enable_emulated_device` it is only unavailable.
"""

import threading
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import product

import torch
from torch.utils import _foreach_utils, backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
NAME = "emulated"
CPU = torch.device("cpu")
KERNEL, COPY, SYNCHRONIZATION = "kernel", "copy", "synchronization"
_COPY_OPERATORS = {aten.copy_, aten._to_copy}
_INDEX_OPERATORS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_SYNCHRONIZING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# CUDA's autocast computes the first in the reduced precision, and the second in float32.
_AUTOCAST_REDUCED = "linear matmul mm bmm addmm baddbmm conv1d conv2d scaled_dot_product_attention"
_AUTOCAST_FLOAT32 = "layer_norm group_norm softmax.int log_softmax.int cross_entropy_loss"

_observers = []  # see `intercept_operators`
_generator, _generator_lock = torch.Generator(), threading.Lock()


@dataclass
class OperationCounts:
    """The work that was sent to the device. Views and allocations are free.

    Attributes:
        calls: (kind, operator, arguments) of each operation, with shapes in place of tensors.
            A graph can replay a step only if this list is the same every time.
    """

    calls: list = field(default_factory=list)
    kernels = property(lambda self: self._count(KERNEL))  # a replayed graph is one
    copies = property(lambda self: self._count(COPY))  # from the host to the device
    synchronizations = property(lambda self: self._count(SYNCHRONIZATION))

    def _count(self, kind):
        return sum(call[0] == kind for call in self.calls)


@contextmanager
def count_operations():
    """Yield the `OperationCounts` of the block, over all threads."""
    counts = OperationCounts()

    def describe(value):
        return (value.dtype, *value.shape) if isinstance(value, torch.Tensor) else value

    def record(kind, operator, arguments, result):
        counts.calls.append((kind, str(operator), list(map(describe, tree_leaves(arguments)))))

    with intercept_operators(record):
        yield counts


@contextmanager
def intercept_operators(observer):
    """Call `observer(kind, operator, (args, kwargs), result)` after each counted operation.

    It gets the underlying CPU tensors, so it may corrupt `result` in place, or raise.
    """
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)


def corrupt_operator(operator, factor=1.5):
    """Return a context in which the device scales the result of `operator`, such as `aten.mm`."""

    def scale(kind, called, arguments, result):
        if getattr(called, "overloadpacket", None) is operator:
            tree_leaves(result)[0].mul_(factor)

    return intercept_operators(scale)


@contextmanager
def enable_emulated_device():
    """Make the device torch's accelerator, which `auto` selects, inside the block, and yield it."""
    _register_backend()
    _DeviceModule.is_enabled = True
    try:
        # Autograd starts its device threads in the first backward pass, which may have been before.
        with torch.autograd.set_multithreading_enabled(False):
            yield torch.device(NAME, 0)
    finally:
        _DeviceModule.is_enabled = False


class EmulatedTensor(torch.Tensor):
    """A tensor on the device, whose values are in the CPU tensor `inner`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        layout = inner.shape, inner.stride(), inner.storage_offset()
        with torch.inference_mode(inner.is_inference()):
            self = cls._make_wrapper_subclass(cls, *layout, dtype=inner.dtype, device=f"{NAME}:0")
        self.inner = inner
        return self

    def __repr__(self):
        return f"EmulatedTensor({self.inner})"

    def tolist(self):
        return self.cpu().tolist()

    def untyped_storage(self):
        return self.inner.untyped_storage()

    # With these two, `Module.to` keeps the identity of parameters, and so their ties, as on CUDA.
    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(tensors, *metadata):
        return EmulatedTensor(tensors["inner"])

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _dispatch(operator, *args, **(kwargs or {}))


def _map_leaves(function, value):
    """A fast `tree_map` for the arguments of operators."""
    if type(value) in (tuple, list):
        return type(value)([_map_leaves(function, item) for item in value])
    if type(value) is dict:
        return {key: _map_leaves(function, item) for key, item in value.items()}
    return function(value)


def _wrap(value):
    return EmulatedTensor(value) if isinstance(value, torch.Tensor) else value


def _unwrap(value):
    if isinstance(value, EmulatedTensor):
        return value.inner
    if type(value) is torch.Generator and value.device == CPU:
        raise RuntimeError(f"Expected a generator on {NAME}, but found one on cpu")
    return CPU if isinstance(value, torch.device) else value


def _classify(operator, args, kwargs, has_cpu_tensor):
    """Return the kind of a call. Raise if CUDA would refuse its mix of devices."""
    packet = operator.overloadpacket
    if packet in _COPY_OPERATORS:
        if kwargs.get("device") == CPU or (packet is aten.copy_ and args[0].is_cpu):
            return SYNCHRONIZATION
        return COPY if packet is aten.copy_ and args[1].is_cpu else KERNEL
    if has_cpu_tensor and (packet not in _INDEX_OPERATORS or args[0].is_cpu):
        raise RuntimeError(f"{operator} got tensors on both {NAME} and cpu")
    if packet in _INDEX_OPERATORS:
        has_mask = any(index is not None and index.dtype == torch.bool for index in args[1])
        is_masked_fill = packet is not aten.index and args[2].numel() == 1
        if has_cpu_tensor:
            return COPY
        return SYNCHRONIZATION if has_mask and not is_masked_fill else KERNEL
    is_data_dependent = _SYNCHRONIZING_TAGS.intersection(operator.tags)
    return SYNCHRONIZATION if is_data_dependent and not kwargs.get("output_size") else KERNEL


def _compute(operator, args, kwargs):
    """Run `operator` on CPU tensors, with the device's generator in place of the CPU's."""
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return operator(*args, **kwargs)
    with _generator_lock, torch.random.fork_rng([]):
        torch.set_rng_state(_generator.get_state())
        result = operator(*args, **kwargs)
        _generator.set_state(torch.get_rng_state())
    return result


def _dispatch(operator, *args, **kwargs):
    if operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        return operator.decompose(*args, **kwargs)  # reached in inference mode
    tensors = []
    _map_leaves(
        lambda leaf: isinstance(leaf, torch.Tensor) and tensors.append(leaf), (args, kwargs)
    )
    has_cpu_tensor = any(tensor.is_cpu and tensor.ndim for tensor in tensors)
    kind = _classify(operator, args, kwargs, has_cpu_tensor)
    is_free = operator.is_view or "empty" in operator.__name__ or "_unsafe_view" in str(operator)
    arguments = _map_leaves(_unwrap, (args, kwargs))
    if is_free:
        result = operator(*arguments[0], **arguments[1])
    elif _Graph.capturing:
        result = _Graph.capturing.record(kind, operator, arguments)
    else:
        result = _compute(operator, *arguments)
        for observer in _observers:
            observer(kind, operator, arguments, result)
    if kind == SYNCHRONIZATION and operator.overloadpacket in _COPY_OPERATORS:
        return result
    result = _map_leaves(_wrap, result)
    if not tensors or result is None or not (operator.is_view or operator._schema.is_mutable):
        return result
    return return_and_correct_aliasing(operator, args, kwargs, result)


class _Graph:
    """Behaves as `torch.cuda.CUDAGraph`: a replay runs no Python code, uses the captured tensors
    and scalars, and overwrites the captured outputs. The capture itself has no effect."""

    capturing = None

    def __init__(self):
        self._calls, self._backups = [], []

    @contextmanager
    def capture(self, **options):
        _Graph.capturing, generator_state = self, _generator.get_state()
        try:
            yield
        finally:
            _Graph.capturing = None
            _generator.set_state(generator_state)
            with torch.inference_mode():
                while self._backups:
                    torch.Tensor.copy_(*self._backups.pop())

    def record(self, kind, operator, arguments):
        if kind != KERNEL:
            raise RuntimeError(f"{operator} is a {kind}, which a graph cannot capture")
        args, kwargs = arguments
        for index, parameter in enumerate(operator._schema.arguments):
            if parameter.is_write:
                value = args[index] if index < len(args) else kwargs.get(parameter.name, ())
                self._backups += [(tensor, tensor.clone()) for tensor in tree_leaves(value)]
        result = _compute(operator, args, kwargs)
        self._calls.append((operator, arguments, result))
        return result

    @torch.inference_mode()
    def replay(self):
        with torch.autocast("cpu", enabled=False):
            for operator, arguments, captured in self._calls:
                result = _compute(operator, *arguments)
                for target, source in zip(*map(tree_leaves, (captured, result)), strict=True):
                    if isinstance(target, torch.Tensor):
                        target.copy_(source)
        for observer in _observers:
            observer(KERNEL, "replay", (), None)


class _Stream:
    def __init__(self, device=None):
        pass

    def wait_stream(self, stream):
        pass


class _DeviceModule(backend_registration._DummyBackendModule):
    """`torch.emulated`, the counterpart of `torch.cuda`."""

    is_enabled = False
    CUDAGraph, Stream, current_stream = _Graph, _Stream, _Stream
    device = stream = staticmethod(nullcontext)
    graph = staticmethod(_Graph.capture)
    graph_pool_handle = staticmethod(object)
    get_amp_supported_dtype = staticmethod(lambda: [torch.bfloat16, torch.float16])
    manual_seed = manual_seed_all = staticmethod(_generator.manual_seed)
    get_rng_state = staticmethod(lambda device=None: _generator.get_state())
    set_rng_state = staticmethod(lambda state, device=None: _generator.set_state(state))

    def is_available(self):
        return self.is_enabled

    def device_count(self):
        return int(self.is_enabled)


def _get_operator(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def _autocast(operator, dtype, *args, **kwargs):
    dtype = dtype or torch.get_autocast_dtype(NAME)

    def cast(tensor):
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    with torch.autocast(NAME, enabled=False):
        args, kwargs = tree_map_only(torch.Tensor, cast, (args, kwargs))
        return operator(*args, **kwargs)


def _run_recurrent_layer(operator, *args):
    """Compute on the CPU: torch would call fused cells, which only accelerators have."""
    with torch.autocast(NAME, enabled=False):
        outputs = operator(*tree_map_only(torch.Tensor, torch.Tensor.cpu, args))
    return tuple(output.to(NAME) for output in outputs)


@cache
def _register_backend():
    """Register the backend. The result keeps the kernels alive."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, _DeviceModule())
    _foreach_utils._foreach_supported_types.append(EmulatedTensor)
    kernels, fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    factories = "empty.memory_format empty_strided arange arange.start arange.start_step"
    for name in factories.split():
        kernels.impl(name, partial(_dispatch, _get_operator(name)), "PrivateUse1")

    def copy_from(source, target, non_blocking=False):
        return _dispatch(aten.copy_.default, target, source)

    kernels.impl("_copy_from", copy_from, "PrivateUse1")
    for name, key in product(("gru.input", "lstm.input"), ("PrivateUse1", "AutogradPrivateUse1")):
        kernels.impl(name, partial(_run_recurrent_layer, _get_operator(name)), key)
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for names, dtype in (_AUTOCAST_REDUCED, None), (_AUTOCAST_FLOAT32, torch.float32):
        for name in names.split():
            kernel = partial(_autocast, _get_operator(name), dtype)
            kernels.impl(name, kernel, "AutocastPrivateUse1")
    return kernels, fallbacks
