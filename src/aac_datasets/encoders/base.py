"""The `Encoder` interface, and the mono input of audio encoders."""

import copy
import inspect
import itertools
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from aac_datasets.audio import AudioInfo, downmix, iter_mono_blocks
from aac_datasets.backends.device import resolve_device
from aac_datasets.backends.precision import FLOAT32, get_fast_arithmetics, get_supported_arithmetics
from aac_datasets.backends.runner import BatchRunner, SourceSamples, WaveformRunner
from aac_datasets.base.environment import PathLike, expand_path
from aac_datasets.base.errors import UsageError, validate_choice
from aac_datasets.encoders.batching import Batcher, copy_blocks
from aac_datasets.encoders.identity import EXACT, FAST, UNKNOWN, EncoderIdentity, hash_tensors
from aac_datasets.features.resampling import (
    DeviceResampler,
    resample_blocks,
    resample_blocks_with_soxr,
    to_float32,
)

MAX_CHANNELS = 8  # 7.1 surround. A tensor with more rows is a batch, or is transposed.
_MAX_POOL = 10**9


class Encoder(ABC):
    """Turns a file into (frames, dim) in two steps: `load(path)`, then `encode(batch)`.

    An audio encoder sets `sample_rate` and `frame_samples` and defines `encode`. An encoder of
    text, images, video or arrays sets neither, and defines both `load` and `encode`. Both kinds
    call `__init__`. Several threads may use one encoder at once.

    Args:
        name: The name in messages and of the default cache directory.
        dim: Number of values per frame.
        weights: State dictionary to hash. A cache is refused once it or `settings` differs.
        settings: JSON-serializable values of everything else that decides the frames.
        training_data: Label of the pretraining data, such as `AS`, `none` or `unknown`.
        architecture: Compared between caches, unlike `name`. Defaults to `name`.
        device: The device that `encode` runs on, as `--device` names it.
    """

    # Audio encoders only.
    sample_rate: int  # in Hz
    frame_samples: int  # hop between two frames that `encode` returns
    min_samples = 1  # a shorter clip is padded with silence
    padded_samples = 0  # length to which `encode` pads each clip, if any; it limits the batch size
    window_frames = 384  # of a long clip, computed at a time
    context_frames = 0  # added on each side of a window; must cover the receptive field
    uses_sinc_resampler = False  # torchaudio's filter, which can run on the device, instead of soxr

    batch_size = 16  # inputs per batch, for other encoders. Audio is batched by duration.
    pool = 1  # number of frames that are averaged into one
    arithmetic = FLOAT32
    # What `fast` may select: only those measured to agree with float32 by a wide margin.
    arithmetics: tuple[str, ...] = ()
    uses_autocast = True  # for bfloat16. If False, `encode` must read `arithmetic` itself.

    def __init__(
        self,
        name: str,
        dim: int,
        *,
        weights: Mapping[str, Tensor] | None = None,
        settings: Mapping[str, Any] | None = None,
        training_data: str = UNKNOWN,
        architecture: str | None = None,
        device: str | torch.device = "auto",
    ) -> None:
        if not (self.is_audio or self.has_custom_loader):
            raise UsageError(
                f"{type(self).__name__} must set sample_rate and frame_samples to encode audio, "
                "or define load(path) to encode other files."
            )
        self.device = resolve_device(device)
        self.batch_runner = (
            WaveformRunner(
                self.device, self.sample_rate, max(self.min_samples, self.padded_samples)
            )
            if self.is_audio
            else BatchRunner(self.device, self.batch_size)
        )
        # The number of values in `weights`. None if there are none to count.
        self.parameter_count = sum(t.numel() for t in weights.values()) if weights else None
        self._identity = EncoderIdentity(
            architecture=architecture or name,
            weights_hash=hash_tensors(weights) if weights else "none",
            front_end=json.loads(json.dumps({**self._describe_front_end(), **(settings or {})})),
            precision=EXACT,
            dim=dim,
            name=name,
            training_data=training_data,
            frame_seconds=self.frame_samples / self.sample_rate if self.is_audio else 0.0,
        )

    def load(self, path: Path) -> Any:
        """Read one file into one input of `encode`. Runs on the CPU, in a worker thread.

        By default, return the audio as a mono (samples,) tensor at `sample_rate`. Unless this
        method is overridden, `embed_file` and the cache stream those samples instead of calling it.
        """
        blocks, info = read_mono_blocks(path, target_rate=self.sample_rate)
        return torch.cat([torch.zeros(0), *self.resample(blocks, info.sample_rate)])

    def load_segment(self, path: Path, start: float, duration: float | None) -> Any:
        """As an override of `load`, for a table's row with `start` or `end`. Optional.

        Args:
            path: The file.
            start: Start of the segment, in seconds.
            duration: Its length in seconds. None extends to the end of the file.
        """
        raise UsageError(
            f"{self.identity.name} loads whole files, so it cannot cut a segment. Store "
            "each segment in a separate file, or ignore the table's times: TABLE::start=::end="
        )

    @abstractmethod
    def encode(self, batch: Sequence[Any], /) -> Sequence[Tensor]:
        """Return (frames, dim) for each input. No input's frames may depend on another input.

        Args:
            batch: Results of `load`; those that are tensors are on `device`. For audio, they are
                mono (samples,) waveforms of any lengths, and a long clip arrives as windows.
        """

    def adapt_to_files(self, paths: Sequence[str]) -> Self:
        """Return the encoder for the files `paths`. Only `precomputed` depends on them."""
        return self

    def resample(self, blocks: Iterable[Tensor], from_rate: int) -> Iterator[Tensor]:
        """Resample consecutive mono (samples,) `blocks` from `from_rate` Hz to `sample_rate`."""
        resample = resample_blocks if self.uses_sinc_resampler else resample_blocks_with_soxr
        return resample(blocks, from_rate, self.sample_rate)

    def get_device_resampler(self, from_rate: int) -> DeviceResampler | None:
        """Return the equivalent of `resample` on `device`, or None if it must run on the CPU."""
        is_overridden = getattr(self.resample, "__func__", None) is not Encoder.resample
        is_supported = self.uses_sinc_resampler or from_rate == self.sample_rate
        if is_overridden or not (is_supported and self.batch_runner.takes_sources):
            return None
        resampler = DeviceResampler(
            from_rate, self.sample_rate, self.frame_samples, self.min_samples
        )
        return resampler if resampler.is_applicable else None

    def tags(self, frames: Tensor) -> Tensor:
        """Return the (527,) AudioSet class probabilities of a clip's (frames, dim) embedding."""
        raise UsageError(
            f"The encoder {self.identity.name} gives no AudioSet tags. Use a convnext or cnn14."
        )

    @property
    def identity(self) -> EncoderIdentity:
        return self._identity

    @identity.setter
    def identity(self, identity: EncoderIdentity) -> None:
        self._identity = identity

    @property
    def frame_seconds(self) -> float:
        """The hop between two frames, after pooling. It is 0 unless the input is audio."""
        return self._identity.frame_seconds

    @property
    def is_audio(self) -> bool:
        return hasattr(self, "sample_rate")

    @property
    def has_custom_loader(self) -> bool:
        """Whether `load(path)` is overridden, so that files are not streamed through the decoder.

        A class method or a method without parameters that is named `load` is no override.
        """
        if type(self).load is Encoder.load:
            return False
        method = inspect.getattr_static(type(self), "load")
        return inspect.isfunction(method) and len(inspect.signature(method).parameters) > 1

    def embed(self, waveform: Tensor, sample_rate: int) -> Tensor:
        """Return the (frames, dim) embedding of one clip, on the CPU.

        Args:
            waveform: Floats in [-1, 1], of shape (samples,) or (channels, samples).
            sample_rate: Rate of `waveform`, in Hz.
        """
        return self.embed_batch([(waveform, sample_rate)])[0]

    def embed_batch(self, clips: Iterable[tuple[Tensor, int]]) -> list[Tensor]:
        """Apply `embed` to each (waveform, sample rate). Batching changes only the rounding."""
        return self._embed_streams(map(_convert_to_stream, clips))

    def embed_blocks(self, blocks: Iterable[Tensor], sample_rate: int) -> Tensor:
        """Like `embed`, for consecutive mono float32 (samples,) `blocks`, in bounded memory."""
        return self._embed_streams([(blocks, sample_rate)])[0]

    def embed_file(self, path: PathLike) -> Tensor:
        """Return the (frames, dim) embedding of the file at `path`, on the CPU."""
        if not self.has_custom_loader:
            blocks, info = read_mono_blocks(expand_path(path), target_rate=self.sample_rate)
            return self.embed_blocks(blocks, info.sample_rate)
        batcher = Batcher(self)
        embedding = batcher.add_input(self.load(expand_path(path)))
        batcher.flush()
        return embedding.get_frames()

    def pooled(self, frames: int) -> Self:
        """Return a copy that averages each `frames` frames. The last group may be shorter."""
        if frames == 1:
            return self
        if not 1 < frames <= _MAX_POOL or self.pool > 1:
            raise UsageError(f"Pool once, over 1 to {_MAX_POOL:,} frames, not over {frames}.")
        encoder = self._copy_with(
            name=f"{self._identity.name},pool={frames}",
            front_end={**self._identity.front_end, "pool": frames},
            frame_seconds=self.frame_samples * frames / self.sample_rate if self.is_audio else 0.0,
        )
        encoder.pool = frames
        return encoder

    def fast(self, arithmetic: str | None = None) -> Self:
        """Return a copy in reduced precision. Compare it with `exact()` on real clips first.

        Args:
            arithmetic: Defaults to the most accurate of `arithmetics` that is fast on `device`,
                else to float32.
        """
        usable = [
            name for name in get_supported_arithmetics(self.device) if name in self.arithmetics
        ]
        faster = [name for name in get_fast_arithmetics(self.device) if name in usable]
        arithmetic = arithmetic or next(iter(faster), FLOAT32)
        validate_choice(f"arithmetic for {self.device}", arithmetic, [*usable, FLOAT32])
        encoder = self._copy_with(precision=FAST)
        encoder.arithmetic = arithmetic
        return encoder

    def exact(self) -> Self:
        """Return a copy that computes in float32."""
        encoder = self._copy_with(precision=EXACT)
        encoder.arithmetic = FLOAT32
        return encoder

    def _copy_with(self, **identity_fields: Any) -> Self:
        """Return a shallow copy, which shares the weights and the batch runner."""
        encoder = copy.copy(self)
        encoder._identity = replace(self._identity, **identity_fields)
        return encoder

    def _describe_front_end(self) -> dict[str, Any]:
        """Return the entries that the base class adds to `identity.front_end`."""
        if not self.is_audio:
            return {}
        return {
            "sample_rate": self.sample_rate,
            "frame_samples": self.frame_samples,
            "min_samples": self.min_samples,
            "window_frames": self.window_frames,
            "context_frames": self.context_frames,
        }

    def _embed_streams(self, clips: Iterable[tuple[Iterable[Tensor], int]]) -> list[Tensor]:
        batcher = Batcher(self)
        embeddings = [batcher.add(copy_blocks(blocks), rate) for blocks, rate in clips]
        batcher.flush()
        return [embedding.get_frames() for embedding in embeddings]


def _convert_to_stream(clip: tuple[Tensor, int]) -> tuple[list[Tensor], int]:
    if isinstance(clip, Tensor):
        raise UsageError("embed_batch takes (waveform, sample_rate) pairs. Add each clip's rate.")
    waveform, sample_rate = clip
    return [downmix_waveform(waveform)], sample_rate


def downmix_waveform(waveform: Tensor) -> Tensor:
    """Return one clip as a float32 (samples,) tensor on the CPU, downmixed as a file would be.

    Args:
        waveform: Floats of shape (samples,) or (channels, samples), with at most 8 channels.

    Raises:
        UsageError: For any other shape, such as a (32, samples) batch or (samples, channels).
    """
    waveform = to_float32(waveform).detach().cpu()
    if waveform.ndim == 1:
        return waveform
    if waveform.ndim > 2 or len(waveform) > MAX_CHANNELS:
        raise UsageError(
            "A waveform is one clip, of shape (samples,) or (channels, samples) with at most "
            f"{MAX_CHANNELS} channels, not {tuple(waveform.shape)}. Pass a batch as a list of "
            "clips, each cut to its own length (to embed_batch, for an encoder). Transpose "
            "(samples, channels), and average a recording of more channels with waveform.mean(0)."
        )
    return torch.from_numpy(downmix(waveform.numpy())[0])


def read_mono_blocks(
    path: PathLike,
    start: float = 0.0,
    duration: float | None = None,
    target_rate: int | None = None,
) -> tuple[Iterator[Tensor], AudioInfo]:
    """Return `read_mono_arrays` with tensors."""
    arrays, info = read_mono_arrays(path, start, duration, target_rate)
    return map(torch.from_numpy, arrays), info


def read_mono_arrays(
    path: PathLike, start: float, duration: float | None, target_rate: int | None, **options: Any
) -> tuple[Iterator[SourceSamples], AudioInfo]:
    """Open a file, and return its lazily decoded (samples,) blocks and its info.

    Args:
        path: The audio file.
        start: Offset of the first block, in seconds.
        duration: Seconds to decode. None decodes to the end.
        target_rate: Rate in Hz at which the size limit counts frames. Nothing is resampled.
        options: `content` and `keep_int16`, as for `iter_mono_blocks`.
    """
    blocks = iter_mono_blocks(
        path, start=start, duration=duration, target_rate=target_rate, **options
    )
    first = next(blocks)
    return (block.samples[0] for block in itertools.chain([first], blocks)), first.info
