"""Resample waveforms, entire or as streams of blocks.

The pretrained encoders were trained with torchaudio's default windowed-sinc resampler. Its roll-off
differs from soxr's, so they need this equivalent. Everything else uses soxr.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from numbers import Integral
from typing import NamedTuple, TypeVar

import numpy as np
import soxr
import torch
from torch import Tensor
from torch.nn.functional import pad

from aac_datasets.audio.waveform import INT16_SCALE
from aac_datasets.backends.device import copy_to_device
from aac_datasets.backends.runner import SourceSamples, SourceWaveform
from aac_datasets.base.errors import UsageError

SamplesT = TypeVar("SamplesT", Tensor, SourceSamples)

_MAX_RATE = 1_000_000
_ZERO_CROSSINGS, _ROLL_OFF = 6, 0.99
_GROUP_SIZE = 32  # adjacent output samples that one matmul computes from a shared input span
_WINDOW_SAMPLES = 2**20
_MAX_DEVICE_RATE_RATIO = 12  # bounds the memory of a window at its source rate


class _Kernel(NamedTuple):
    """A polyphase filter that maps each `input_period` samples to `output_period` samples."""

    input_period: int
    output_period: int
    half_width: int  # filter taps on each side of an output sample
    starts: Tensor  # (groups,) offset of each group's input span in the padded period
    weights: Tensor  # (groups, span_length, _GROUP_SIZE)

    @property
    def context(self) -> int:
        """The number of periods on each side that a period's output depends on."""
        return -(-self.half_width // self.input_period)


def resample(waveform: Tensor, from_rate: int, to_rate: int) -> Tensor:
    """Resample `waveform` of shape (..., n) from `from_rate` to `to_rate` Hz.

    Returns:
        float32 samples of shape (..., ceil(n * to_rate / from_rate)).
    """
    waveform = to_float32(waveform)
    channels = [
        torch.cat(list(resample_blocks([channel], from_rate, to_rate)))
        for channel in waveform.reshape(-1, waveform.shape[-1])
    ]
    resampled = channels[0] if len(channels) == 1 else torch.stack(channels)
    return resampled.view(*waveform.shape[:-1], -1)


def resample_blocks(blocks: Iterable[Tensor], from_rate: int, to_rate: int) -> Iterator[Tensor]:
    """As `resample`, in constant memory, for consecutive 1-D float32 `blocks` of one channel."""
    _validate_rates(from_rate, to_rate)
    if from_rate == to_rate:
        return iter(blocks)
    kernel = _build_kernel(int(from_rate), int(to_rate))
    spans = iter_windows(
        blocks,
        period=(kernel.input_period, kernel.output_period),
        window=max(4, _WINDOW_SAMPLES // max(kernel.input_period, kernel.output_period)),
        context=kernel.context,
    )
    return (_apply_kernel(signal, kernel)[output_slice] for signal, output_slice in spans)


def resample_blocks_with_soxr(
    blocks: Iterable[Tensor], from_rate: int, to_rate: int
) -> Iterator[Tensor]:
    """As `resample_blocks`, for CPU tensors, with the values of `audio.resample`."""
    _validate_rates(from_rate, to_rate)
    if from_rate == to_rate:
        yield from blocks
        return
    stream = soxr.ResampleStream(from_rate, to_rate, 1)
    for block in blocks:
        for chunk in torch.split(block, max(1, _WINDOW_SAMPLES * from_rate // to_rate)):
            yield torch.from_numpy(stream.resample_chunk(chunk.contiguous().numpy()))
    tail = stream.resample_chunk(np.zeros(0, np.float32), last=True)
    yield torch.from_numpy(tail)


@dataclass(frozen=True)
class DeviceResampler:
    """Gives the windows of `resample_blocks`' output, but resamples a batch at once on its device.

    Attributes:
        from_rate: Rate of the source, in Hz.
        to_rate: Rate of the waveforms, in Hz.
        frame_samples: The period of the windows, in samples at `to_rate`.
        min_samples: A shorter waveform is padded with zeros.
    """

    from_rate: int
    to_rate: int
    frame_samples: int
    min_samples: int

    @property
    def is_applicable(self) -> bool:
        """Whether each window starts on a period of the filter, as it does at the usual rates."""
        _validate_rates(self.from_rate, self.to_rate)
        is_bounded = self.from_rate <= _MAX_DEVICE_RATE_RATIO * self.to_rate
        return is_bounded and not self.frame_samples % self._get_periods()[1]

    def iter_windows(
        self, blocks: Iterable[SourceSamples], window: int, context: int
    ) -> Iterator[tuple[SourceWaveform, slice]]:
        """As `iter_windows` of the resampled `blocks`, which are float32 or int16 (samples,)."""
        input_period, output_period, margin = self._get_periods()
        sample_count = 0

        def iter_padded_blocks() -> Iterator[SourceSamples]:
            """Add the filter's margins, and fill the last period."""
            nonlocal sample_count
            for block in blocks:
                if len(block):
                    if not sample_count:
                        zeros = np.zeros(margin + input_period, block.dtype)
                        yield zeros[:margin]
                    sample_count += len(block)
                    yield block
            if sample_count:
                yield zeros[: margin + -sample_count % input_period]

        period = self.frame_samples // output_period * input_period, 1
        windows = _iter_window_parts(iter_padded_blocks(), period, window, context, 2 * margin)
        for parts, output_slice in windows:
            padded_count = sum(map(len, parts))
            filled_count = 0 if output_slice.stop else -sample_count % input_period
            length = -(-(padded_count - 2 * margin - filled_count) * output_period // input_period)
            yield SourceWaveform(parts, padded_count, length, self), output_slice

    def __call__(self, signal: Tensor, sources: Sequence[SourceWaveform]) -> list[Tensor]:
        """Return the waveform of each of `sources`, whose samples are concatenated in `signal`."""
        signal = scale_to_float32(signal)
        if self.from_rate != self.to_rate:
            signal = _apply_kernel(signal, _build_kernel(int(self.from_rate), int(self.to_rate)))
        input_period, output_period, offset = self._get_periods()
        waveforms = []
        for source in sources:
            start = offset // input_period * output_period
            waveforms.append(pad_to_length(signal[start : start + source.length], self.min_samples))
            offset += source.sample_count
        return waveforms

    def _get_periods(self) -> tuple[int, int, int]:
        """Return the input period, the output period, and the input margin on each side."""
        if self.from_rate == self.to_rate:
            return 1, 1, 0
        kernel = _build_kernel(int(self.from_rate), int(self.to_rate))
        return kernel.input_period, kernel.output_period, kernel.context * kernel.input_period


def scale_to_float32(samples: Tensor) -> Tensor:
    """Convert `samples` to float32. Those of int16 are scaled to [-1, 1)."""
    return samples.float().mul_(INT16_SCALE) if samples.dtype == torch.int16 else samples.float()


def pad_to_length(samples: Tensor, min_length: int) -> Tensor:
    """Append zeros to (samples,) `samples` if there are fewer than `min_length`."""
    return pad(samples, (0, min_length - len(samples))) if len(samples) < min_length else samples


def _validate_rates(*rates: int) -> None:
    for rate in rates:
        if not isinstance(rate, Integral) or not 1 <= rate <= _MAX_RATE:
            raise UsageError(
                f"A sample rate must be an integer from 1 to {_MAX_RATE:,} Hz, not {rate!r}."
            )


def _apply_kernel(signal: Tensor, kernel: _Kernel) -> Tensor:
    group_count, span_length, _ = kernel.weights.shape
    period_count = -(-len(signal) // kernel.input_period)
    padded = pad(
        signal, (kernel.half_width, period_count * kernel.input_period + span_length - len(signal))
    )
    starts, weights = (copy_to_device(t, signal.device) for t in (kernel.starts, kernel.weights))
    starts = (
        starts[:, None] + torch.arange(period_count, device=signal.device) * kernel.input_period
    )
    spans = padded.unfold(0, span_length, 1).index_select(0, starts.flatten())
    with torch.autocast(signal.device.type, enabled=False):
        samples = spans.view(group_count, period_count, span_length) @ weights
    interleaved = samples.transpose(0, 1).flatten(1)[:, : kernel.output_period].flatten()
    return interleaved[: -(-len(signal) * kernel.output_period // kernel.input_period)]


@lru_cache(maxsize=8)
def _build_kernel(from_rate: int, to_rate: int) -> _Kernel:
    """Build only the nonzero band: the dense kernel for 44,101 to 32,000 Hz would be 5.6 GB."""
    divisor = math.gcd(from_rate, to_rate)
    input_period, output_period = from_rate // divisor, to_rate // divisor
    if output_period < 8 * _GROUP_SIZE:  # repeat a short period until it fills its groups
        repeats = _GROUP_SIZE // math.gcd(_GROUP_SIZE, output_period)
        input_period, output_period = input_period * repeats, output_period * repeats
    cutoff = _ROLL_OFF * min(1, output_period / input_period)  # in zero crossings per input sample
    half_width = math.ceil(_ZERO_CROSSINGS / cutoff)
    span_length = math.ceil(_GROUP_SIZE * input_period / output_period) + 2 * half_width + 1
    with torch.inference_mode(False):  # cached tensors must support autograd
        phases = torch.arange(-(-output_period // _GROUP_SIZE) * _GROUP_SIZE, dtype=torch.float64)
        times = (phases * input_period / output_period).view(-1, 1, _GROUP_SIZE)
        starts = times[:, :, :1].floor()
        taps = torch.arange(-half_width, span_length - half_width)[:, None]
        weights = [
            _compute_weights(taps - lags, cutoff) for lags in torch.split(times - starts, 64)
        ]
        return _Kernel(
            input_period, output_period, half_width, starts.flatten().long(), torch.cat(weights)
        )


def _compute_weights(distances: Tensor, cutoff: float) -> Tensor:
    crossings = distances * cutoff
    window = torch.cos(crossings * (math.pi / 2 / _ZERO_CROSSINGS)).square()
    return (cutoff * crossings.sinc() * window * (crossings.abs() < _ZERO_CROSSINGS)).float()


def to_float32(waveform: Tensor) -> Tensor:
    """Validate `waveform` and convert it. In half precision, the -100 dB floor would underflow."""
    if not isinstance(waveform, Tensor):
        raise UsageError(f"A waveform must be a torch.Tensor, not {type(waveform).__name__}.")
    if not waveform.is_floating_point() or not waveform.ndim or not waveform.numel():
        raise UsageError(
            "A waveform must hold floats in [-1, 1], of shape (..., samples), and not be empty. "
            f"This one is {waveform.dtype}, of shape {tuple(waveform.shape)}."
        )
    return waveform.float()


def iter_windows(
    blocks: Iterable[Tensor], *, period: tuple[int, int], window: int, context: int
) -> Iterator[tuple[Tensor, slice]]:
    """Split a streamed signal into overlapping windows, to apply a transform in constant memory.

    Args:
        blocks: Consecutive 1-D blocks of the signal.
        period: (samples, rows), such that shifting the input by that many samples shifts the
            transform's output by that many rows.
        window: Periods per window, without the context.
        context: Periods added on each side. It must cover the transform's receptive field.

    Yields:
        The samples of a window with its context, and the slice of its output rows to keep.
    """
    for parts, output_slice in _iter_window_parts(blocks, period, window, context):
        yield concat_tensors(parts), output_slice


def _iter_window_parts(
    blocks: Iterable[SamplesT], period: tuple[int, int], window: int, context: int, overlap: int = 0
) -> Iterator[tuple[list[SamplesT], slice]]:
    """As `iter_windows`, with views of `blocks`. Each window ends with `overlap` more samples."""
    input_step, output_step = period
    buffered: list[SamplesT] = []
    buffered_count = left_context = 0  # in samples; in periods
    for block in blocks:
        buffered.append(block)
        buffered_count += len(block)
        while buffered_count > (left_context + window + context) * input_step + overlap:
            end = left_context + window
            yield (
                _slice_parts(buffered, 0, (end + context) * input_step + overlap),
                slice(left_context * output_step, end * output_step),
            )
            left_context = min(end, context)
            start = (end - left_context) * input_step
            buffered = _slice_parts(buffered, start, buffered_count)
            buffered_count -= start
    if buffered_count:
        yield buffered, slice(left_context * output_step, None)


def _slice_parts(parts: Sequence[SamplesT], start: int, end: int) -> list[SamplesT]:
    """Return the views that make up the samples from `start` to `end` of consecutive `parts`."""
    views = []
    for part in parts:
        if start < len(part) and end > 0:
            views.append(part[max(0, start) : end])
        start, end = start - len(part), end - len(part)
    return views


def concat_tensors(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """As `torch.cat`, but return a single tensor without copying it."""
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), dim)
