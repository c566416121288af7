"""CUDA graphs, which replay all kernels of a function with one launch and without Python code."""

import threading
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, Generic, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from aac_datasets.backends.device import copy_to_device
from aac_datasets.base.environment import get_env_number

T = TypeVar("T")
_MAX_GRAPHS = 64  # of one function; calls with further signatures run eagerly
_capture_lock = threading.RLock()  # guards the capture stream


def should_use_graphs(device: torch.device) -> bool:
    """Return whether to replay graphs on `device`. `AAC_DATASETS_CUDA_GRAPHS` is 1 on CUDA."""
    is_enabled = get_env_number("AAC_DATASETS_CUDA_GRAPHS", int(device.type == "cuda"))
    return bool(is_enabled) and hasattr(torch.get_device_module(device), "CUDAGraph")


def copy_tensors_to_device(values: T, device: torch.device) -> T:
    """Copy each tensor in the nested tuples, lists and dictionaries `values` to `device`."""
    return cast(T, tree_map_only(Tensor, lambda tensor: copy_to_device(tensor, device), values))


@cache
def _get_capture_stream(device: torch.device) -> Any:
    """Return the one stream of all captures: every stream keeps its own cache of freed memory."""
    return torch.get_device_module(device).Stream(device)


class _Capture(NamedTuple):
    graph: Any
    inputs: list[Tensor]
    result: Any


class GraphedFunction(Generic[T]):
    """Calls `function`, or replays a graph of it if `should_use_graphs(device)`. Not thread-safe.

    The arguments and the result are tensors and hashable constants, possibly in (named) tuples,
    lists and dictionaries. Argument tensors may be on the CPU: `function` gets them on `device`.
    The first call with a signature (the shapes, dtypes and constants) runs eagerly, the second is
    captured, and it and all later ones are replayed. The next call may overwrite the result.

    `function` must not synchronize, copy from the host, or modify its arguments. A replay runs none
    of its Python code, so a number that changes between calls must be a tensor. It may read and
    write other device tensors, such as weights and caches, provided that they are never replaced.
    """

    def __init__(self, function: Callable[..., T], device: torch.device) -> None:
        self._function, self._device = function, device
        self._module: Any = torch.get_device_module(device)
        self._is_enabled = should_use_graphs(device)
        self._captures: dict[Hashable, _Capture] = {}
        self._warm_signatures: set[Hashable] = set()
        self._input_buffers: dict[Hashable, Tensor] = {}  # shared by the graphs
        if self._is_enabled:
            self._stream, self._pool = _get_capture_stream(device), self._module.graph_pool_handle()

    def __call__(self, *arguments: Any) -> T:
        arguments = copy_tensors_to_device(arguments, self._device)
        if not self._is_enabled:
            return self._function(*arguments)
        leaves, structure = tree_flatten(arguments)
        signature = repr(structure), torch.is_grad_enabled(), *map(_describe_leaf, leaves)
        with self._module.device(self._device):
            if signature not in self._captures:
                if len(self._captures) >= _MAX_GRAPHS:
                    return self._function(*arguments)
                with _capture_lock:
                    if signature not in self._warm_signatures:
                        self._warm_signatures.add(signature)
                        return self._warm_up(arguments)
                    self._captures[signature] = self._capture(leaves, structure)
            graph, inputs, result = self._captures[signature]
            for buffer, tensor in zip(inputs, _filter_tensors(leaves), strict=True):
                buffer.copy_(tensor)
            graph.replay()
            return cast(T, result)

    def _warm_up(self, arguments: tuple[Any, ...]) -> T:
        """Run eagerly on the capture's stream, for which cuBLAS and cuDNN allocate workspaces."""
        caller_stream = self._module.current_stream()
        self._stream.wait_stream(caller_stream)
        try:
            with self._module.stream(self._stream):
                return self._function(*arguments)
        finally:
            caller_stream.wait_stream(self._stream)

    def _capture(self, leaves: list[Any], structure: Any) -> _Capture:
        is_inference, has_gradients = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        is_multithreaded = torch.autograd.is_multithreading_enabled()  # `inference_mode` resets it
        # The first capture allocates the generator's state, which later ones update in place, so
        # that must not become an inference tensor.
        with torch.inference_mode(False):
            buffers = [self._get_input_buffer(index, leaf) for index, leaf in enumerate(leaves)]
            graph = self._module.CUDAGraph()
            # With `thread_local`, a prefetching thread may allocate and copy during the capture.
            options = {"stream": self._stream, "capture_error_mode": "thread_local"}
            with (
                self._module.graph(graph, pool=self._pool, **options),
                torch.inference_mode(is_inference),
                torch.set_grad_enabled(has_gradients),
                torch.autograd.set_multithreading_enabled(is_multithreaded),
            ):
                result = self._function(*tree_unflatten(buffers, structure))
        return _Capture(graph, _filter_tensors(buffers), result)

    def _get_input_buffer(self, index: int, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        if (key := (index, _describe_leaf(leaf))) not in self._input_buffers:
            self._input_buffers[key] = leaf.new_empty(leaf.shape)
        return self._input_buffers[key].copy_(leaf.detach())


def _describe_leaf(leaf: Any) -> Hashable:
    return (leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else cast(Hashable, leaf)


def _filter_tensors(leaves: list[Any]) -> list[Tensor]:
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]
