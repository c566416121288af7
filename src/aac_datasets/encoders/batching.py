"""Groups an encoder's inputs into batches: short clips together, long clips window by window."""

import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Executor
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from aac_datasets.backends.agreement import check_against_cpu
from aac_datasets.backends.device import exact_float32
from aac_datasets.backends.precision import BFLOAT16
from aac_datasets.backends.runner import DeviceMemoryError, Frames, SourceSamples, SourceWaveform
from aac_datasets.base.errors import AudioError, ComputeError, UsageError, format_names
from aac_datasets.features.resampling import (
    iter_windows,
    pad_to_length,
    scale_to_float32,
)

if TYPE_CHECKING:
    from aac_datasets.encoders.base import Encoder

_CHECK_SAMPLE_RATE = 44_100  # most encoders resample it
_MAX_PADDING_FRAMES = 2  # extra frames that an encoder's padding may add to a window
_MAX_PROBE_SAMPLES = 2**25  # a longer window means that the encoder never splits a clip
_MAX_COPIED_SAMPLES = 2**20


class PendingEmbedding:
    """Collects the frames of one clip as its windows are computed, and averages them.

    Args:
        pool: Number of consecutive frames that are averaged into one. 1 disables pooling.
    """

    def __init__(self, pool: int) -> None:
        self.pending_window_count = 0
        self._pool = pool
        self._parts: list[Frames] = []
        self._remainder: list[Frames] = []  # fewer than `pool` frames

    @property
    def is_complete(self) -> bool:
        return not self.pending_window_count

    def add_window(self, frames: Frames) -> None:
        """Append the (frames, dim) of the next window."""
        self.pending_window_count -= 1
        if self._pool > 1:  # now, so that a long clip's unpooled frames are never all in memory
            frames = np.concatenate([*self._remainder, frames])
            end = len(frames) // self._pool * self._pool
            self._remainder = [frames[end:]] if end < len(frames) else []
            frames = _average_frames(frames[:end], self._pool)
        self._parts.append(frames)

    def get_frames(self) -> Tensor:
        """Return `get_array` as a tensor that shares no memory with other clips."""
        frames = self.get_array()
        return torch.from_numpy(frames if frames.base is None else frames.copy())

    def get_array(self) -> Frames:
        """Return the clip's (frames, dim). Raises AudioError if a value is not finite."""
        parts = self._parts + [_average_frames(part, len(part)) for part in self._remainder]
        frames = parts[0] if len(parts) == 1 else np.concatenate(parts)
        with np.errstate(all="ignore"):
            total = frames.sum()
        if not math.isfinite(total):
            raise AudioError(
                "The embedding holds NaN or infinite values. Check that the samples are in "
                "[-1, 1] and that the weights are finite.",
                "not finite",
            )
        return frames


def _average_frames(frames: Frames, group_size: int) -> Frames:
    return torch.from_numpy(frames).view(-1, group_size, frames.shape[1]).mean(1).numpy()


class _BatchItem(NamedTuple):
    input: Any  # a window of a waveform, or a result of `Encoder.load`
    output_slice: slice  # its frames without the context
    embedding: PendingEmbedding


class Batcher:
    """Queues inputs for `encoder`, and computes each batch once it is full. Not thread-safe.

    After `flush`, every embedding that was returned is complete. Once `stop` is set, adding raises
    CancelledError at the next window. `launcher` is passed to `BatchRunner.run`.
    """

    def __init__(
        self,
        encoder: "Encoder",
        stop: threading.Event | None = None,
        launcher: Executor | None = None,
    ) -> None:
        self.encoder, self._stop, self._launcher = encoder, stop, launcher
        self._queue: list[_BatchItem] = []
        self._queued_cost = 0

    def add(self, blocks: Iterable[Tensor | SourceSamples], sample_rate: int) -> PendingEmbedding:
        """Queue a clip: mono (samples,) `blocks` of float32 or int16, at `sample_rate` Hz."""
        encoder = self.encoder
        if not encoder.is_audio:
            raise UsageError(
                f"The encoder {encoder.identity.name} does not take audio. Use embed_file."
            )
        check_encoder_device(encoder)
        if resampler := encoder.get_device_resampler(sample_rate):
            arrays = map(_convert_to_array, blocks)
            windows = resampler.iter_windows(arrays, encoder.window_frames, encoder.context_frames)
            return self._add_windows(windows)
        tensors = (scale_to_float32(_convert_to_tensor(block)) for block in blocks)
        with exact_float32(torch.device("cpu")):  # the lazy resampler runs matmuls
            return self._add_waveform(encoder.resample(tensors, sample_rate))

    def add_input(self, loaded: Any) -> PendingEmbedding:
        """Queue a result of `Encoder.load`."""
        check_encoder_device(self.encoder, loaded)
        if self.encoder.is_audio:
            return self._add_waveform([_validate_mono(loaded)])
        embedding = PendingEmbedding(self.encoder.pool)
        self._enqueue(_BatchItem(loaded, slice(None), embedding))
        return embedding

    def flush(self) -> None:
        """Compute the queued inputs."""
        batch, self._queue, self._queued_cost = self._queue, [], 0
        if not batch:
            return
        encoder = self.encoder
        try:
            outputs = encoder.batch_runner.run(
                self._encode, [item.input for item in batch], self._launcher
            )
        except (AudioError, UsageError, OSError) as error:
            # A job error: the caller would attribute these types to the last clip that it added.
            raise ComputeError(f"The encoder {encoder.identity.name} failed: {error}") from error
        for item, frames in zip(batch, outputs, strict=True):
            if item.output_slice.stop:
                _validate_window_frames(encoder, item, len(frames))
            item.embedding.add_window(frames[item.output_slice])

    def _add_waveform(self, blocks: Iterable[Tensor]) -> PendingEmbedding:
        """Queue a clip whose `blocks` are at the encoder's rate."""
        encoder = self.encoder
        windows = iter_windows(
            blocks,
            period=(encoder.frame_samples, 1),
            window=encoder.window_frames,
            context=encoder.context_frames,
        )
        return self._add_windows(windows)

    def _add_windows(
        self, windows: Iterator[tuple[Tensor | SourceWaveform, slice]]
    ) -> PendingEmbedding:
        embedding = PendingEmbedding(self.encoder.pool)
        # One or two samples at a high rate may resample to none.
        self._enqueue_window(*(next(windows, None) or (torch.zeros(0), slice(None))), embedding)
        for samples, output_slice in windows:
            self._enqueue_window(samples, output_slice, embedding)
        return embedding

    def _enqueue_window(
        self, samples: Tensor | SourceWaveform, output_slice: slice, embedding: PendingEmbedding
    ) -> None:
        if isinstance(samples, Tensor):  # the resampler pads a source
            samples = pad_to_length(samples, self.encoder.min_samples)
        self._enqueue(_BatchItem(samples, output_slice, embedding))

    def _enqueue(self, item: _BatchItem) -> None:
        if self._stop and self._stop.is_set():
            raise CancelledError
        item.embedding.pending_window_count += 1
        self._queue.append(item)
        self._queued_cost += self.encoder.batch_runner.get_cost(item.input)
        if self._queued_cost >= self.encoder.batch_runner.max_batch_cost:
            self.flush()

    def _encode(self, batch: Sequence[Any]) -> Sequence[Tensor]:
        encoder = self.encoder
        autocasts = encoder.arithmetic == BFLOAT16 and encoder.uses_autocast
        with torch.autocast(encoder.device.type, torch.bfloat16) if autocasts else nullcontext():
            outputs = encoder.encode(batch)
        shapes, dim = [tuple(frames.shape) for frames in outputs], encoder._identity.dim
        min_frames = int(encoder.is_audio)  # an empty transcript has no frames
        is_valid = all(shape[1:] == (dim,) and shape[0] >= min_frames for shape in shapes)
        if len(shapes) != len(batch) or not is_valid:
            raise ComputeError(
                f"{encoder.identity.name} returned the shapes {format_names(shapes)} for "
                f"{len(batch)} clip(s). Each needs (frames, {dim}), and audio at least one frame: "
                "check its dim and min_samples."
            )
        return outputs


def check_encoder_device(encoder: "Encoder", loaded: Any = None) -> None:
    """Compare the float32 `encoder` with the CPU, once. An audio encoder gets a second of noise.

    Any other encoder needs `loaded`, a result of its `load`. See `check_against_cpu`.
    """

    def compute_frames() -> list[Tensor]:
        batcher = Batcher(encoder.exact())
        if encoder.is_audio:
            rate = max(_CHECK_SAMPLE_RATE, encoder.sample_rate)
            noise = 0.1 * torch.randn(rate, generator=torch.Generator().manual_seed(0))
            embedding = batcher.add([noise], rate)
        else:
            embedding = batcher.add_input(loaded)
        batcher.flush()
        return list(map(torch.from_numpy, [*embedding._parts, *embedding._remainder]))

    if encoder.is_audio or loaded is not None:
        check_against_cpu(compute_frames, encoder.batch_runner, encoder.device, "embedding")


def validate_frame_count(encoder: "Encoder") -> None:
    """Raise now the ComputeError that a custom `encoder` would raise on its first long clip."""
    if not encoder.is_audio or type(encoder).__module__.startswith("aac_datasets."):
        return
    output_slice = slice(encoder.context_frames, encoder.context_frames + encoder.window_frames)
    sample_count = (output_slice.stop + encoder.context_frames) * encoder.frame_samples
    if sample_count > _MAX_PROBE_SAMPLES:
        return
    noise = 0.1 * torch.randn(sample_count, generator=torch.Generator().manual_seed(0))
    batcher = Batcher(encoder)
    with suppress(DeviceMemoryError):  # the job's own clips may be shorter than a window
        batcher._enqueue_window(noise, output_slice, PendingEmbedding(pool=1))
        batcher.flush()


def copy_blocks(blocks: Iterable[Tensor]) -> Iterator[Tensor]:
    """Yield CPU copies of mono `blocks`, of bounded size. Their producer may reuse its buffer.

    `Batcher` keeps views of its blocks until their batch is computed.
    """
    for block in map(_validate_mono, blocks):
        for part in torch.split(block.detach(), _MAX_COPIED_SAMPLES):
            yield part.to("cpu", copy=True)


def _convert_to_array(block: Tensor | SourceSamples) -> SourceSamples:
    if isinstance(block, np.ndarray) and block.ndim == 1:
        return block
    return scale_to_float32(_validate_mono(block)).numpy(force=True)


def _convert_to_tensor(block: Tensor | SourceSamples) -> Tensor:
    return _validate_mono(torch.from_numpy(block) if isinstance(block, np.ndarray) else block)


def _validate_mono(block: object) -> Tensor:
    """Return `block` if its shape is (samples,): windowing would treat channels as samples."""
    if not isinstance(block, Tensor) or block.ndim != 1:
        actual = tuple(block.shape) if isinstance(block, Tensor) else type(block).__name__
        raise UsageError(
            f"Mono audio must be a tensor of shape (samples,), not {actual}. Average its channels, "
            "or pass a (channels, samples) clip to embed."
        )
    return block


def _validate_window_frames(encoder: "Encoder", item: _BatchItem, frame_count: int) -> None:
    """Raise on a wrong `frame_count`, which would drop frames at each window boundary."""
    expected_count = len(item.input) // encoder.frame_samples
    if not item.output_slice.stop <= frame_count <= expected_count + _MAX_PADDING_FRAMES:
        raise ComputeError(
            f"{encoder.identity.name} returned {frame_count:,} frames for a window of a long clip "
            f"that is {expected_count:,} frames long. Check its frame_samples, or raise its "
            "context_frames."
        )
