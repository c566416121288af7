"""The `precomputed` encoder: each clip's file is a `.npy` array from any feature extractor."""

import io
import logging
import math
import os
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.lib import format as npy_format
from torch import Tensor

from aac_datasets.audio import ARRAY_SUFFIX
from aac_datasets.base.environment import PathLike, expand_path
from aac_datasets.base.errors import AudioError, DataError, MissingDataError
from aac_datasets.encoders.base import Encoder
from aac_datasets.encoders.identity import PRECOMPUTED

log = logging.getLogger(__name__)

MAX_ARRAY_VALUES = 2**28  # 1 GiB in float32; an hour of 1,024 values every 20 ms is below it
_MAX_SAMPLED_FILES = 256  # whose headers determine `dim`
_DIRECTORY_OPTION = re.compile(rf"{PRECOMPUTED}\b.*,\s*directory\s*=([^,]+)")
_SAVE_ADVICE = "Save one array of shape (frames, dim) per clip, with numpy.save."
_TRANSPOSE_ADVICE = "If it is (dim, frames), save its transpose: numpy.save(path, array.T)."


class _ArrayHeader(NamedTuple):
    frame_count: int
    dim: int
    is_fortran_order: bool
    dtype: np.dtype[Any]


class PrecomputedEncoder(Encoder):
    """Returns the array in each file, as float32.

    Args:
        dim: Number of values per frame. 0 leaves it to `adapt_to_files`.
        directory_option: `OLD:NEW` if a clip's array is not its own file; see `locate_array`.
    """

    batch_size = 64

    def __init__(self, dim: int = 0, directory_option: str | None = None) -> None:
        name = f"{PRECOMPUTED},directory={directory_option}" if directory_option else PRECOMPUTED
        super().__init__(name, dim, architecture=PRECOMPUTED, device="cpu")
        self.parameter_count = None  # of the extractor, which is unknown

    def adapt_to_files(self, paths: Sequence[str]) -> Self:
        if self._identity.dim:
            return self
        return self.with_dim(_infer_dim(paths))

    def with_dim(self, dim: int) -> Self:
        """Return a copy that accepts only arrays with `dim` values per frame."""
        return self._copy_with(dim=dim)

    def embed_file(self, path: PathLike) -> Tensor:
        path = locate_file(str(expand_path(path)), self._identity.name)
        return Encoder.embed_file(self.adapt_to_files([path]), path)

    def load(self, path: Path) -> Tensor:
        with _open_array(path) as file:
            header, expected_dim = _read_header(file, path), self._identity.dim
            if expected_dim and header.dim != expected_dim:
                advice = "All clips need features of one extractor, as (frames, dim)."
                raise AudioError(
                    f"{path} has {header.frame_count:,} frames of {header.dim:,} values, but "
                    f"frames of {expected_dim:,} values are expected. "
                    + (_TRANSPOSE_ADVICE if header.frame_count == expected_dim else advice),
                    "wrong shape",
                )
            values = np.empty(header.frame_count * header.dim, header.dtype)
            if file.readinto(values.view(np.uint8).data) < values.nbytes:
                raise _make_truncated_error(path)
        shape = header.frame_count, header.dim
        array = values.reshape(shape, order="F" if header.is_fortran_order else "C")
        return torch.from_numpy(_convert_to_float32(array, path))

    def encode(self, arrays: Sequence[Tensor]) -> Sequence[Tensor]:
        return arrays


def get_directory_option(encoder_name: str) -> str | None:
    """Return the `OLD:NEW` of the name `precomputed,directory=OLD:NEW`, or None."""
    match = _DIRECTORY_OPTION.match(encoder_name)
    return match[1].strip() if match else None


def locate_array(clip_path: str, directory_option: str) -> tuple[Path, Path]:
    """Return the directory `NEW` of a clip's array, and the array's path relative to it.

    That path is the clip's own, relative to its nearest ancestor named `OLD`, with `.npy` as its
    suffix. `NEW` is a sibling of `OLD`.
    """
    (old_name, _, new_name), path = directory_option.partition(":"), Path(clip_path).absolute()
    for ancestor in path.parents:
        if ancestor.name == old_name:
            return ancestor.parent / new_name, path.relative_to(ancestor).with_suffix(ARRAY_SUFFIX)
    raise AudioError(
        f"{path} is not under a directory named {old_name!r}, so directory={directory_option} "
        "cannot locate its features. Move it there, or correct that option of the encoder.",
        "missing",
    )


def locate_file(clip_path: str, encoder_name: str) -> str:
    """Return the file that the encoder `encoder_name` reads for a clip; usually `clip_path`."""
    option = get_directory_option(encoder_name)
    return str(Path(*locate_array(clip_path, option))) if option else clip_path


def _infer_dim(paths: Sequence[str]) -> int:
    """Return the most frequent `dim` among evenly spaced files of `paths`.

    Raises:
        MissingDataError: If none of those files exists.
        DataError: If none is a valid array, or if the arrays are transposed.
    """
    headers: dict[str, _ArrayHeader] = {}
    errors: list[AudioError] = []
    for path in paths[:: max(1, math.ceil(len(paths) / _MAX_SAMPLED_FILES))]:
        with suppress(OSError):  # the job reports each missing or inaccessible file
            try:
                with _open_array(Path(path)) as file:
                    headers[path] = _read_header(file, path)
            except AudioError as error:
                errors.append(error)
    if errors and not headers:
        raise DataError(str(errors[0]))
    if not headers:
        example = f", such as {paths[0]}," if paths else ""
        raise MissingDataError(
            f"The clips' files{example} cannot be opened. A table must give the path of each "
            "array, with its suffix .npy."
        )
    dim_counts = Counter(header.dim for header in headers.values())
    frame_counts = {header.frame_count for header in headers.values()}
    dim = dim_counts.most_common(1)[0][0]
    # A second `dim` may be one file of another extractor, which the job reports by itself.
    if len(dim_counts) > 2 and len(frame_counts) == 1 and frame_counts != {1}:
        path, header = next(item for item in headers.items() if item[1].dim != dim)
        raise DataError(
            f"The arrays all have {header.frame_count:,} rows, and differ in their number of "
            f"columns: {path} has {header.dim:,}, and others {dim:,}. {_TRANSPOSE_ADVICE}"
        )
    if dim == 1 and len(frame_counts) == 1 and frame_counts != {1}:
        path, header = next(iter(headers.items()))
        raise DataError(
            f"The arrays are columns of {header.frame_count:,} values, such as {path}. Save one "
            "vector per clip with the shape (dim,). For frames of one value, give "
            f"--encoder {PRECOMPUTED},dim=1."
        )
    log.info("The arrays are read as (frames, %d).", dim)
    return dim


def _open_array(path: Path) -> io.BufferedReader:
    if path.exists() and not path.is_file():  # opening a FIFO would block
        raise AudioError(f"{path} is not a regular file. {_SAVE_ADVICE}")
    return path.open("rb")


def _read_header(file: io.BufferedReader, path: PathLike) -> _ArrayHeader:
    """Parse and validate the header, and leave `file` at the first value. Nothing is unpickled."""
    file_size = os.fstat(file.fileno()).st_size
    if not file_size:
        raise AudioError(f"{path} is empty (0 bytes). {_SAVE_ADVICE}", "empty")
    try:
        if npy_format.read_magic(file) == (1, 0):
            shape, is_fortran_order, dtype = npy_format.read_array_header_1_0(file)
        else:
            shape, is_fortran_order, dtype = npy_format.read_array_header_2_0(file)
    except Exception:  # the header is parsed as Python source, which raises many types
        raise AudioError(
            f"{path} is not a .npy file, which the encoder {PRECOMPUTED} reads. {_SAVE_ADVICE} "
            "If their directory also has audio, list the .npy files in a CSV."
        ) from None
    if dtype.hasobject:
        raise AudioError(
            f"{path} holds pickled Python objects, such as a dict or a ragged list, which are "
            f"never loaded. {_SAVE_ADVICE}"
        )
    if dtype.kind not in "biuf":
        raise AudioError(f"{path} has the dtype {dtype}, not real numbers. {_SAVE_ADVICE}")
    if not shape or min(shape) < 0 or math.prod(shape[:-2]) > 1:
        raise AudioError(f"{path} has the shape {shape}. {_SAVE_ADVICE}", "wrong shape")
    if not (value_count := math.prod(shape)):
        raise AudioError(f"{path} is empty: its shape is {shape}. Extract it again.", "empty")
    if file.tell() + value_count * dtype.itemsize > file_size:
        raise _make_truncated_error(path)
    if value_count > MAX_ARRAY_VALUES:
        raise AudioError(
            f"{path} has the shape {shape}, over the limit of {MAX_ARRAY_VALUES:,} values. Save "
            "each clip in a separate file.",
            "too large",
        )
    return _ArrayHeader(value_count // shape[-1], shape[-1], is_fortran_order, dtype)


def _make_truncated_error(path: PathLike) -> AudioError:
    return AudioError(f"{path} is truncated: it ends before its header says.", "truncated")


def _convert_to_float32(array: np.ndarray[Any, Any], path: Path) -> np.ndarray[Any, Any]:
    """Return `array` in C order. Raises AudioError unless float32 can represent its values."""
    if not (is_finite := np.isfinite(array)).all():
        frame_index = int(np.flatnonzero(~is_finite.all(1))[0])
        raise AudioError(
            f"{path} holds NaN or infinite values, first in frame {frame_index}. Extract it again; "
            "a logarithm needs a positive floor.",
            "not finite",
        )
    if array.dtype.kind == "f" and array.itemsize > 4:
        peak, limits = np.abs(array).max(), np.finfo(np.float32)
        if peak and not limits.tiny <= peak <= limits.max:
            raise AudioError(
                f"The largest magnitude in {path} is {peak:.3g}, outside the range of float32. "
                "Rescale the features.",
                "overflow",
            )
    return np.ascontiguousarray(array, np.float32)
