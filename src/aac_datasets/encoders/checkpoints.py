"""Reads and validates state dictionaries: safetensors, or `torch.save` in zip or legacy format.

`torch.load(weights_only=True)` rejects a file for a single unknown class, and the published files
store NumPy arrays and optimizer state beside the weights. The unpickler here imports and calls
nothing that a file names: each such name becomes an inert placeholder, and each tensor becomes a
reference to its storage.
"""

import io
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from aac_datasets.base.errors import DataError, MissingDataError, format_names

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = {
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "ComplexFloatStorage": torch.complex64,
    "ComplexDoubleStorage": torch.complex128,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
    "UntypedStorage": torch.uint8,
}


class Checkpoint(NamedTuple):
    tensors: dict[str, Tensor]
    strings: dict[str, str]  # top-level entries, such as the name of the model


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Return the tensors under `model`, else under `state_dict`, else at the top level."""
    return read_checkpoint(path).tensors


def read_checkpoint(path: Path) -> Checkpoint:
    """Read the file at `path` onto the CPU. Its format is detected from its content."""
    if not path.is_file():
        raise MissingDataError(f"There is no weights file {path}. Check the path.")
    with path.open("rb") as file:
        header = file.read(9)
        file.seek(0)
        try:
            if header[8:] == b"{":
                # Cloned: the tensors are memory-mapped, so rewriting the file would change them.
                return Checkpoint({name: t.clone() for name, t in load_file(path).items()}, {})
            return _read_zip(file) if header.startswith(b"PK") else _read_legacy(file)
        except Exception as error:  # a damaged pickle can raise anything
            raise DataError(
                f"{path} is damaged, or is neither a torch checkpoint nor a safetensors file "
                f"({type(error).__name__}: {str(error)[:200]}). Fetch the file again."
            ) from error


def validate_state_dict(
    state: Mapping[str, Tensor],
    expected: Mapping[str, Tensor],
    problem: str,
    advice: str,
    *,
    check_finite: bool = True,
) -> None:
    """Raise `DataError("<problem> (<faults>). <advice>")` unless `state` matches `expected`.

    Args:
        state: The tensors that were read.
        expected: A module's state dictionary, possibly on the meta device. `state` must have
            exactly its names and shapes.
        problem: Start of the message, which names the file.
        advice: End of the message, which says what to do.
        check_finite: Whether each floating-point tensor of `expected` must be finite and
            floating-point in `state`.
    """
    common = [name for name in state if name in expected]
    faults = {
        "missing": [name for name in expected if name not in state],
        "unexpected": [name for name in state if name not in expected],
        "of the wrong shape": [n for n in common if state[n].shape != expected[n].shape],
        "not finite floats": [
            name
            for name in common
            if check_finite and expected[name].is_floating_point() and not _is_finite(state[name])
        ],
    }
    if details := [f"{fault}: {format_names(names)}" for fault, names in faults.items() if names]:
        raise DataError(f"{problem} ({'; '.join(details)}). {advice}")


def _is_finite(tensor: Tensor) -> bool:
    # A NaN or infinity propagates to the sum, which is much faster than an elementwise test.
    return tensor.is_floating_point() and bool(tensor.float().sum().isfinite())


class _StorageRef(NamedTuple):
    key: str
    dtype: torch.dtype


class _TensorRef(NamedTuple):
    storage: _StorageRef
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]


def _read_zip(file: IO[bytes]) -> Checkpoint:
    with zipfile.ZipFile(file) as archive:
        names = archive.namelist()
        prefix = names[0].partition("/")[0]
        byte_order_name = f"{prefix}/byteorder"
        if byte_order_name in names and archive.read(byte_order_name) != b"little":
            raise ValueError("it was saved on a big-endian machine")
        content = _SafeUnpickler(io.BytesIO(archive.read(f"{prefix}/data.pkl"))).load()
        return _load_weights(content, lambda storage: archive.read(f"{prefix}/data/{storage.key}"))


def _read_legacy(file: IO[bytes]) -> Checkpoint:
    """Read five pickles (magic, version, system, content, storage keys), then the storages."""
    if _SafeUnpickler(file).load() != _LEGACY_MAGIC:
        raise ValueError("it lacks torch's magic number")
    for _ in ("version", "system"):
        _SafeUnpickler(file).load()
    unpickler = _SafeUnpickler(file)
    content = unpickler.load()
    byte_ranges = {}
    for key in _SafeUnpickler(file).load():
        size = int.from_bytes(file.read(8), "little") * unpickler.storages[key].dtype.itemsize
        byte_ranges[key] = file.tell(), size
        file.seek(size, io.SEEK_CUR)
    if file.tell() > file.seek(0, io.SEEK_END):
        raise ValueError("it is truncated")

    def read_storage(storage: _StorageRef) -> bytes:
        start, size = byte_ranges[storage.key]
        file.seek(start)
        return file.read(size)

    return _load_weights(content, read_storage)


def _load_weights(content: Any, read_storage: Callable[[_StorageRef], bytes]) -> Checkpoint:
    """Read only the model's storages: an optimizer's are twice as large."""

    @cache
    def load_storage(storage: _StorageRef) -> Tensor:
        data = np.frombuffer(read_storage(storage), np.uint8)
        tensor = torch.empty(len(data) // storage.dtype.itemsize, dtype=storage.dtype)
        tensor.view(torch.uint8).numpy()[:] = data
        return tensor

    if isinstance(content, dict):
        for candidate in (content.get("model"), content.get("state_dict"), content):
            entries = candidate.items() if isinstance(candidate, dict) else ()
            tensors = {
                str(name): load_storage(ref.storage).as_strided(ref.shape, ref.stride, ref.offset)
                for name, ref in entries
                if isinstance(ref, _TensorRef)
            }
            if tensors:
                return Checkpoint(tensors, {k: v for k, v in content.items() if isinstance(v, str)})
    raise ValueError("it holds no dictionary of tensors; save the model's state_dict()")


class _SafeUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")  # for NumPy arrays that Python 2 wrote
        self.storages: dict[str, _StorageRef] = {}

    def find_class(self, module: str, name: str) -> Any:
        # Each call creates a new function or class, because a pickle can set their attributes.
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module.partition(".")[0] == "torch" and name in _STORAGE_DTYPES:
            return _STORAGE_DTYPES[name]
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda *arguments: _TensorRef(*arguments[:4])
        if module == "torch._utils" and name.startswith("_rebuild_parameter"):
            return lambda tensor, *_: tensor
        return type("Placeholder", (_Placeholder,), {})

    def persistent_load(self, pid: Any) -> Any:
        if pid[0] != "storage":  # the legacy format also lists the source code of module classes
            return pid[1]
        dtype = pid[1] if isinstance(pid[1], torch.dtype) else torch.uint8
        return self.storages.setdefault(pid[2], _StorageRef(pid[2], dtype))


class _Placeholder:
    """Accepts every operation that a pickle can apply to an object, and ignores it."""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __call__(self, *_: object, **__: object) -> "_Placeholder":
        return self

    __setstate__ = __setitem__ = append = extend = add = __init__
