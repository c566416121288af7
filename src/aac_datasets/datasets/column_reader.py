"""Compute a Dataset's column values from the clip table, the audio and the embedding cache."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from aac_datasets import audio, features
from aac_datasets.acquire.validation import make_sample_rate_error
from aac_datasets.audio import Audio, AudioInfo
from aac_datasets.audio.decode import locate_window
from aac_datasets.backends.batch_memory import allocate_batch
from aac_datasets.base.errors import AudioError, UsageError
from aac_datasets.corpora.segments import Segment, get_segment, has_segments
from aac_datasets.corpora.table import ClipTable, Mask, RowIndices
from aac_datasets.datasets.collate import SAMPLE_RATE_ATTRIBUTE, split_padded_batch
from aac_datasets.encoders.base import downmix_waveform

if TYPE_CHECKING:
    from aac_datasets.cache import ClipEmbeddings

OVERRIDABLE_COLUMNS = ("audio", "audio_metadata", "sr")
_MAX_BATCH_VALUES = 2**26  # elements of a padded embedding batch: enough for 512 clips of 30 s
# The metadata of a missing clip under `exclude_removed_audio=False`, as in aac-datasets 0.7.
_NO_AUDIO = AudioInfo(-1, -1, -1, -1, "UNKNOWN")


@dataclass(frozen=True)
class ClipSource:
    """Reads the audio of the clips of `table`, by clip index. See `DatasetConfig` for the options.

    Attributes:
        native_sr: The corpus's sample rate in Hz. Without `target_sr`, any other rate is an error.
        missing_is_empty: Return an empty waveform for a clip that is not `on_disk`.
        repair_command: The download command to suggest for a missing or damaged file.
    """

    table: ClipTable
    on_disk: Mask
    native_sr: int | None = None
    target_sr: int | None = None
    mono: bool = False
    mel: features.MelConfig | None = None
    embeddings: "ClipEmbeddings | None" = None
    max_decoded_bytes: int | None = None
    missing_is_empty: bool = False
    repair_command: str = ""

    def __post_init__(self) -> None:
        for name in ("target_sr", "max_decoded_bytes"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | np.integer) and value > 1):
                raise UsageError(f"{name} is {value!r}. Give a positive integer.")

    def take(self, clips: RowIndices) -> "ClipSource":
        """Return the source of the clips at the indices `clips`."""
        embeddings = None if self.embeddings is None else self.embeddings.take(clips)
        return replace(
            self, table=self.table.take(clips), on_disk=self.on_disk[clips], embeddings=embeddings
        )

    def probe(self, clip: int) -> AudioInfo:
        """Return the header of the clip's file. For a segment, `num_frames` is the segment's."""
        if self._is_empty(clip):
            return _NO_AUDIO
        path = self.table.get_audio_path(clip)
        with self._add_repair_advice():
            info = audio.probe(path)
        if (segment := self._get_segment(clip)) is None:
            return info
        _, frame_count = locate_window(path, info, *segment)
        return replace(info, num_frames=frame_count)

    def decode(self, clip: int, start: float = 0.0, duration: float | None = None) -> Audio:
        """Decode up to `duration` seconds, from `start` seconds after the start of the clip."""
        if self._is_empty(clip):
            return Audio(np.empty(0, dtype=np.float32), _NO_AUDIO)
        if segment := self._get_segment(clip):
            start, duration = _narrow_segment(segment, start, duration)
        target_rate = max(self.target_sr or 0, self.mel.sample_rate if self.mel else 0)
        with self._add_repair_advice():
            decoded = audio.read_audio(
                self.table.get_audio_path(clip),
                start=start,
                duration=duration,
                max_decoded_bytes=self.max_decoded_bytes,
                target_rate=target_rate or None,
            )
        if segment is None:
            return decoded
        return decoded._replace(info=replace(decoded.info, num_frames=decoded.samples.shape[1]))

    def to_waveform(self, clip: int, decoded: Audio) -> Tensor:
        """Apply `mono` and `target_sr` to `decoded`, and return (channels, frames)."""
        samples, rate = decoded.samples, decoded.info.sample_rate
        if decoded.info is _NO_AUDIO:
            return torch.from_numpy(samples)
        if self.target_sr is None and self.native_sr and self.native_sr != rate:
            raise make_sample_rate_error(self.table.get_audio_path(clip), rate, self.native_sr)
        if self.mono:
            samples = audio.downmix(samples)
        output_rate = self.target_sr or rate
        waveform = torch.from_numpy(audio.resample(samples, rate, output_rate))
        setattr(waveform, SAMPLE_RATE_ATTRIBUTE, int(output_rate))
        return waveform

    @cached_property
    def _has_segments(self) -> bool:
        return has_segments(self.table)

    def _get_segment(self, clip: int) -> Segment | None:
        return get_segment(self.table, clip) if self._has_segments else None

    def _is_empty(self, clip: int) -> bool:
        return self.missing_is_empty and not self.on_disk[clip]

    @contextmanager
    def _add_repair_advice(self) -> Iterator[None]:
        try:
            yield
        except AudioError as error:
            if not self.repair_command or not (error.is_file_corrupt or error.problem == "missing"):
                raise
            command = self.repair_command + " --verify-files" * error.is_file_corrupt
            raise AudioError(f"{error} Fetch it with: {command}", error.problem) from None


class ColumnReader:
    """Computes the built-in columns of `clips` for one read, opening each file at most once.

    `read_<column>` returns that column's value for each clip.

    Args:
        source: Reads the audio and the embeddings.
        clips: Indices into `source.table`.
        decodes: Whether the read decodes the audio, which then also provides the metadata.
        is_batch: Whether the read is a DataLoader batch, whose embeddings may share one tensor.
    """

    def __init__(
        self, source: ClipSource, clips: Sequence[int], decodes: bool, is_batch: bool
    ) -> None:
        self._is_batch = is_batch
        self._source, self.clips, self._decodes = source, clips, decodes
        self._clip_indices = np.array(clips, dtype=np.intp)

    def read_table_column(self, name: str) -> list[Any]:
        column = self._source.table.base_table.column(name)
        # Arrow's `take` has a fixed overhead, and first concatenates the chunks of a column.
        if len(self.clips) > (4 if column.num_chunks == 1 else len(column) // 8):
            return list(column.take(self._table_rows).to_pylist())
        return [column[row].as_py() for row in self._table_rows.tolist()]

    def read_index(self) -> list[int]:
        return list(self.clips)

    def read_fpath(self) -> list[str]:
        return self._source.table.take(self._clip_indices).get_audio_paths()

    def read_is_on_disk(self) -> list[bool]:
        return list(self._source.on_disk[self._clip_indices].tolist())

    def read_audio(self) -> list[Tensor]:
        return list(map(self._source.to_waveform, self.clips, self._decoded_audio))

    def read_log_mel(self) -> list[Tensor]:
        config = self._source.mel
        assert config is not None  # otherwise the column does not exist
        return [_compute_file_log_mel(decoded, config) for decoded in self._decoded_audio]

    def read_embedding(self) -> list[Tensor]:
        embeddings = self._source.embeddings
        assert embeddings is not None  # otherwise the column does not exist
        lengths = embeddings.lengths[self.clips].tolist()
        shape = len(lengths), max(lengths, default=0), embeddings.encoder.dim
        # Views are for a DataLoader only: a stored or pickled view retains the entire batch.
        if not self._is_batch or math.prod(shape) > _MAX_BATCH_VALUES:
            return list(map(embeddings.read, self.clips))
        batch = allocate_batch(torch.empty(0, dtype=torch.float32), shape)
        embeddings.read_padded(self.clips, batch)
        return split_padded_batch(batch, lengths)

    def read_embedding_length(self) -> list[int]:
        embeddings = self._source.embeddings
        assert embeddings is not None  # otherwise the column does not exist
        return list(embeddings.lengths[self._clip_indices].tolist())

    def read_audio_metadata(self) -> list[AudioInfo]:
        return self._infos

    def read_sr(self) -> list[int]:
        source = self._source
        if source.target_sr:
            return [source.target_sr] * len(self.clips)
        if self._metadata_cache:
            return list(self._metadata_cache.sample_rates[self._clip_indices].tolist())
        return [info.sample_rate for info in self._infos]

    def read_duration(self) -> list[float]:
        if self._metadata_cache:
            return list(self._metadata_cache.durations[self._clip_indices].tolist())
        return [-1.0 if info is _NO_AUDIO else info.duration for info in self._infos]

    def read_num_channels(self) -> list[int]:
        return [
            min(i.num_channels, 1) if self._source.mono else i.num_channels for i in self._infos
        ]

    def read_num_frames(self) -> list[int]:
        rate = self._source.target_sr
        return [
            int(info.duration * rate + 0.5) if rate and info is not _NO_AUDIO else info.num_frames
            for info in self._infos
        ]

    @cached_property
    def _table_rows(self) -> RowIndices:
        rows = self._source.table.rows
        return self._clip_indices if rows is None else rows[self._clip_indices]

    @cached_property
    def _metadata_cache(self) -> "ClipEmbeddings | None":
        """The cache, if it has the metadata of all the clips and no audio is decoded anyway."""
        embeddings = self._source.embeddings
        if embeddings is None or self._decodes:
            return None
        return embeddings if embeddings.is_cached[self._clip_indices].all() else None

    @cached_property
    def _decoded_audio(self) -> list[Audio]:
        return list(map(self._source.decode, self.clips))

    @cached_property
    def _infos(self) -> list[AudioInfo]:
        if self._decodes:
            return [decoded.info for decoded in self._decoded_audio]
        return list(map(self._source.probe, self.clips))


class OverridingColumnReader(ColumnReader):
    """Derives the audio's metadata and `log_mel` from a user's `OVERRIDABLE_COLUMNS`.

    Args:
        loaders: For each replaced column, a function that returns its values for these clips.
            Each is called at most once, so that all columns of an item describe one random crop.
    """

    def __init__(
        self,
        source: ClipSource,
        clips: Sequence[int],
        decodes: bool,
        is_batch: bool,
        loaders: Mapping[str, Callable[[], list[Any]]],
    ) -> None:
        super().__init__(source, clips, decodes and "audio" not in loaders, is_batch)
        self.loaders = {name: cache(loader) for name, loader in loaders.items()}

    def read_sr(self) -> list[int]:
        if self._source.target_sr and "audio" not in self.loaders:
            return super().read_sr()
        if "sr" in self.loaders:
            return self.loaders["sr"]()
        if "audio_metadata" in self.loaders:
            return self._get_metadata_field("sample_rate")
        return super().read_sr()

    def read_duration(self) -> list[float]:
        if "audio_metadata" in self.loaders:
            frame_counts, rates = map(self._get_metadata_field, ("num_frames", "sample_rate"))
        elif "audio" in self.loaders:
            frame_counts, rates = self.read_num_frames(), self.read_sr()
        else:
            return super().read_duration()
        return [
            frame_count / rate if frame_count >= 0 and rate > 0 else -1.0
            for frame_count, rate in zip(frame_counts, rates, strict=True)
        ]

    def read_num_frames(self) -> list[int]:
        if "audio" in self.loaders and "audio_metadata" not in self.loaders:
            return [waveform.shape[-1] for waveform in self.load_waveforms()]
        if "audio_metadata" not in self.loaders:
            return super().read_num_frames()
        if "audio" not in self.loaders and (rate := self._source.target_sr):
            return [
                int(seconds * rate + 0.5) if seconds >= 0 else -1
                for seconds in self.read_duration()
            ]
        return self._get_metadata_field("num_frames")

    def read_num_channels(self) -> list[int]:
        if "audio" in self.loaders:
            return [len(each) if each.ndim == 2 else 1 for each in self.load_waveforms()]
        if "audio_metadata" in self.loaders and not self._source.mono:
            return self._get_metadata_field("num_channels")
        return super().read_num_channels()

    def read_log_mel(self) -> list[Tensor]:
        if self._source.target_sr and "audio" not in self.loaders:
            return super().read_log_mel()
        config = self._source.mel
        assert config is not None  # otherwise the column does not exist
        return [
            _compute_log_mel(downmix_waveform(waveform), int(rate), config)
            if waveform.numel()
            else torch.empty(0)
            for waveform, rate in zip(self.load_waveforms(), self.read_sr(), strict=True)
        ]

    def slice_window(self, start: float, duration: float) -> Tensor:
        """Return up to `duration` seconds of the single clip's `audio`, from `start` seconds."""
        (waveform,), (rate,) = self.load_waveforms(), self.read_sr()
        window = _narrow_segment(Segment(0.0, waveform.shape[-1] / rate), start, duration)
        assert window.duration is not None
        return waveform[..., round(start * rate) :][..., : max(1, round(window.duration * rate))]

    def load_waveforms(self) -> list[Tensor]:
        """Return the values of `audio`, each of shape (channels, frames) or (frames,)."""
        values = self.loaders["audio"]() if "audio" in self.loaders else self.read_audio()
        for value in values:
            if getattr(value, "ndim", 0) not in (1, 2):
                actual = tuple(value.shape) if hasattr(value, "shape") else type(value).__name__
                raise UsageError(
                    f"The replaced column 'audio' gave {actual}, not a waveform of shape "
                    "(channels, frames), so duration and log_mel cannot be computed from it. Add "
                    "it under another name, or leave those columns out of column_names."
                )
        return [torch.as_tensor(value) for value in values]

    def _get_metadata_field(self, name: str) -> list[Any]:
        values = self.loaders["audio_metadata"]()
        try:
            return [
                value[name] if isinstance(value, Mapping) else getattr(value, name)
                for value in values
            ]
        except (AttributeError, KeyError):
            raise UsageError(
                f"A value of the replaced column 'audio_metadata' has no {name!r}. Give it "
                "sample_rate, num_frames and num_channels, as aac_datasets.audio.AudioInfo has."
            ) from None


def _compute_file_log_mel(decoded: Audio, config: features.MelConfig) -> Tensor:
    """Use the file's samples and the encoders' resampler, regardless of `target_sr`."""
    if decoded.info is _NO_AUDIO:
        return torch.empty(0)
    waveform = torch.from_numpy(audio.downmix(decoded.samples)[0])
    return _compute_log_mel(waveform, decoded.info.sample_rate, config)


def _compute_log_mel(waveform: Tensor, sample_rate: int, config: features.MelConfig) -> Tensor:
    """Return (frames, mels) in dB for a (samples,) `waveform` at `sample_rate` Hz."""
    return features.log_mel(features.resample(waveform, sample_rate, config.sample_rate), config)


def _narrow_segment(segment: Segment, start: float, duration: float | None) -> Segment:
    """Return up to `duration` seconds of `segment`, from `start` seconds after its start."""
    length = math.inf if segment.duration is None else segment.duration
    if not 0 <= start < length or not (duration is None or duration > 0):
        raise UsageError(
            f"A window needs 0 <= start < {length:g} s (the clip's end) and duration > 0, not "
            f"start={start} and duration={duration}."
        )
    remaining = min(length - start, math.inf if duration is None else duration)
    return Segment(segment.start + start, None if remaining == math.inf else remaining)
