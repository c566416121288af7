"""The packed layout, in which convolutions process clips of different lengths in one tensor.

Clips are concatenated along time, with rows of zeros between them. The zeros are each clip's own
padding at that layer, so a clip's result is the same as without the others. All index arithmetic
runs on the host, so nothing here synchronizes with the device.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aac_datasets.backends.cpu import TILE_ROWS
from aac_datasets.backends.device import copy_to_device
from aac_datasets.backends.workload import round_up_size

Indices = NDArray[np.int64]
# Spectrogram frames between two clips: enough for both reflections, and for ConvNeXt's padding.
_SPECTROGRAM_MARGIN = 4
_ROW_ALIGNMENT = 8  # of the row count, on an accelerator


def should_tile(device: torch.device) -> bool:
    """A CPU is fastest on tiles that fit its cache, and a GPU on one kernel for the batch."""
    return device.type == "cpu"


class RowIndexer:
    """Reads and writes the rows at `indices`. Consecutive rows use a view instead of a gather."""

    def __init__(self, indices: Indices, device: torch.device) -> None:
        self._slice = slice(int(indices[0]), int(indices[-1]) + 1)
        self._index = None if (np.diff(indices) == 1).all() else copy_to_device(indices, device)

    def gather(self, tensor: Tensor) -> Tensor:
        return tensor[self._slice] if self._index is None else tensor.index_select(0, self._index)

    def scatter(self, tensor: Tensor, values: Tensor) -> None:
        values = values.view(-1, *tensor.shape[1:]).to(tensor.dtype)
        if self._index is None:
            tensor[self._slice] = values
        else:
            tensor.index_copy_(0, self._index, values)

    def scatter_add(self, tensor: Tensor, values: Tensor) -> None:
        values = values.view(-1, *tensor.shape[1:])
        if self._index is None:
            tensor[self._slice].add_(values)
        else:
            tensor.index_add_(0, self._index, values.to(tensor.dtype))


class Tile(NamedTuple):
    """Rows of clips that are computed together."""

    positions: slice  # among the rows of clips, not counting gaps
    rows: RowIndexer  # in the packed tensor
    input_span: slice  # of the packed tensor: `rows` and a margin on both sides
    output_rows: RowIndexer  # in the output of a convolution of `input_span` without time padding


class PackedLayout:
    """The row indices of a batch of clips in a packed (time, mels, channels) tensor.

    Args:
        lengths: Number of rows of each clip.
        margin: Number of zero rows before, between and after the clips.
        device: The device of the packed tensor.
    """

    def __init__(self, lengths: Indices, margin: int, device: torch.device) -> None:
        self.lengths, self.margin, self.device = lengths, margin, device
        ends = np.cumsum(lengths + margin)
        self.starts, self.row_count = ends - lengths, int(ends[-1]) + margin
        if not should_tile(device):
            self.row_count = round_up_size(self.row_count, _ROW_ALIGNMENT)
        is_gap = np.ones(self.row_count, bool)
        for start, end in zip(self.starts.tolist(), ends.tolist(), strict=True):
            is_gap[start:end] = False
        self._clip_rows = np.flatnonzero(~is_gap)
        self._gap_rows = copy_to_device(np.flatnonzero(is_gap), device)

    def zero_gaps(self, packed: Tensor) -> Tensor:
        """Set the rows between clips to zero, in place."""
        return packed.index_fill_(0, self._gap_rows, 0)

    def allocate(self, mels: int, channels: int, dtype: torch.dtype) -> Tensor:
        """Return a packed tensor whose gaps are zero and whose clips are uninitialized."""
        shape = self.row_count, mels, channels
        return self.zero_gaps(torch.empty(shape, dtype=dtype, device=self.device))

    def downsample(
        self, stride: int, margin: int, padding: int = 0
    ) -> tuple["PackedLayout", Indices]:
        """Describe the output of a layer whose kernel size equals its `stride`.

        Returns:
            The output's layout, with `margin`, and the (output rows, stride) indices of the input
            rows that each output row reads. The layer pads each clip by `padding` rows.
        """
        output = PackedLayout((self.lengths + 2 * padding) // stride, margin, self.device)
        offsets = np.repeat(self.starts - padding - stride * output.starts, output.lengths)
        return output, (stride * output._clip_rows + offsets)[:, None] + np.arange(stride)

    def iter_tiles(self, mels: int) -> Iterator[Tile]:
        """Yield tiles of one size, except the last, so that oneDNN compiles each matmul once."""
        is_tiled, count = should_tile(self.device), len(self._clip_rows)
        step = TILE_ROWS * torch.get_num_threads() // mels if is_tiled else count
        for first in range(0, count, step):
            positions = slice(first, first + step)
            rows = self._clip_rows[positions]
            end = int(rows[-1]) + 1 + self.margin if is_tiled else self.row_count
            input_span = slice(int(rows[0]) - self.margin, end)
            output_rows = RowIndexer(rows - rows[0], self.device)
            yield Tile(positions, RowIndexer(rows, self.device), input_span, output_rows)

    def unpack(self, packed: Tensor) -> tuple[Tensor, ...]:
        """Return the rows of each clip."""
        rows = RowIndexer(self._clip_rows, self.device).gather(packed)
        return torch.split(rows, self.lengths.tolist())


def pack_waveforms(
    waveforms: Sequence[Tensor], hop_length: int, n_fft: int
) -> tuple[Tensor, PackedLayout]:
    """Concatenate (samples,) waveforms so that one centered STFT gives a packed spectrogram.

    Each waveform starts on a frame boundary, and is reflected by `n_fft // 2` samples into the
    gaps beside it.

    Returns:
        The (samples,) signal, and the layout of its spectrogram frames.
    """
    lengths = np.array([len(waveform) for waveform in waveforms])
    layout = PackedLayout(lengths // hop_length + 1, _SPECTROGRAM_MARGIN, waveforms[0].device)
    starts = layout.starts * hop_length
    ends = starts + lengths
    gaps = (np.append(starts, layout.row_count * hop_length - 1) - np.append(0, ends)).tolist()
    silence = waveforms[0].new_zeros(max(gaps))
    parts = [silence[: gaps[0]]]
    for waveform, gap in zip(waveforms, gaps[1:], strict=True):
        parts += waveform, silence[:gap]
    signal = torch.cat(parts)
    outward = np.arange(1, n_fft // 2 + 1) * np.array([[-1], [1]])
    edges = np.stack([starts, ends - 1], axis=1)[:, :, None]
    targets, sources = copy_to_device(np.stack([edges + outward, edges - outward]), signal.device)
    signal.index_copy_(0, targets.flatten(), signal.index_select(0, sources.flatten()))
    return signal, layout
