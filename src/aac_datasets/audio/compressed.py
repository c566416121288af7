"""Read compressed audio, and the audio of video files, with PyAV.

A file has the sample rate and channel count of its first frame. The parts of a concatenated file
are converted to those.
"""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import groupby

import av
import numpy as np
import soxr

from aac_datasets.audio.errors import make_empty_error, make_undecodable_error
from aac_datasets.audio.framing import verify_ogg_pages
from aac_datasets.audio.packets import (
    Block,
    PacketIndex,
    SeekError,
    Source,
    Stream,
    build_index,
    open_stream,
    seek_to_frame,
)
from aac_datasets.audio.structure import Structure
from aac_datasets.audio.waveform import Audio, AudioInfo, Samples, downmix
from aac_datasets.base.errors import AudioError
from aac_datasets.base.files import get_file_signature

_RESAMPLED_BLOCK_FRAMES = 2**20
_RESAMPLER_MARGIN_SECONDS = 2  # for its transient, and to align its phase
_PCM_ENCODINGS = {"s": "PCM_S", "u": "PCM_U", "f": "PCM_F"}


class CompressedReader:
    """The PyAV counterpart of `PcmReader`. It reopens the file for each read."""

    def __init__(self, path: str, structure: Structure) -> None:
        self.path, self._structure = path, structure
        self._sources = [
            Source(path, structure, byte_range) for byte_range in structure.byte_ranges
        ]

    def close(self) -> None:
        pass

    @cached_property
    def info(self) -> AudioInfo:
        """The file's properties, with the exact frame count from the packet index."""
        if not (indexed := self._indexed_sources):
            raise self._make_no_frames_error()
        source, first_index = indexed[0]
        rate = self._structure.sample_rate or first_index.runs[0][0]
        frame_count = sum(_count_frames(index, rate) for _, index in indexed)
        encoding = _load_index(source, self._signature)[1]
        return AudioInfo(rate, frame_count, first_index.channel_count, *encoding)

    def read_if_small(self, max_bytes: int, target_rate: int | None) -> Audio | None:
        """Decode the file in one pass, with no index. None if it may exceed `max_bytes`."""
        buffer: _SampleBuffer | None = None
        rate, channel_count, byte_count = self._structure.sample_rate or 0, 0, 0.0
        for source in self._sources:
            with open_stream(source) as stream:
                seconds, context = (stream.container.duration or 0) / av.time_base, stream.context
                largest_rate = max(context.sample_rate, target_rate or 0)
                if 4 * seconds * largest_rate * context.layout.nb_channels > max_bytes:
                    return None
                _verify_checksums(source)
                decoded = _iter_verified_blocks(stream)
                for block in _convert_blocks(decoded, rate, channel_count):
                    if buffer is None:
                        rate, channel_count = block.sample_rate, len(block.samples)
                        capacity = min(round(seconds * rate), max_bytes // (4 * channel_count))
                        buffer = _SampleBuffer(channel_count, max(0, capacity))
                        encoding = _get_encoding(stream)
                    byte_count += block.samples.nbytes * max(1, (target_rate or 0) / rate)
                    if byte_count > max_bytes:
                        return None
                    buffer.append(block.samples)
        if buffer is None or not byte_count:
            raise self._make_no_frames_error()
        samples = buffer.join()
        return Audio(samples, AudioInfo(rate, samples.shape[1], channel_count, *encoding))

    def iter_samples(self, first_frame: int, count: int, block_frames: int) -> Iterator[Samples]:
        """Yield `count` frames from `first_frame`, in blocks of `block_frames`."""
        chunks = self._iter_from_frame(first_frame)
        pending: Samples = np.empty((0, 0), np.float32)
        is_last_window = first_frame + count == self.info.num_frames
        while count:
            block = np.empty((self.info.num_channels, min(count, block_frames)), np.float32)
            filled_count = 0
            while filled_count < block.shape[1]:
                if not pending.size:
                    if (chunk := next(chunks, None)) is None:
                        raise make_undecodable_error(self.path, "some of its packets are corrupt")
                    pending = chunk
                size = min(pending.shape[1], block.shape[1] - filled_count)
                block[:, filled_count : filled_count + size], pending = (
                    pending[:, :size],
                    pending[:, size:],
                )
                filled_count += size
            count -= filled_count
            if not count and is_last_window:
                next(chunks, None)  # runs the checks that follow the last packet
            yield block

    def verify(self, thorough: bool) -> AudioInfo:
        """Raise `AudioError` if the file is truncated or, with `thorough`, corrupt."""
        info = self.info
        if thorough:
            for source in self._sources:
                with open_stream(source) as stream:
                    for _ in _iter_verified_blocks(stream):
                        pass
        return info

    def _make_no_frames_error(self) -> AudioError:
        if self._structure.demuxer in ("wav", "ogg"):
            return make_empty_error(self.path)
        return make_undecodable_error(self.path, "it is corrupt or not audio")

    @cached_property
    def _signature(self) -> object:
        return get_file_signature(self.path)

    @cached_property
    def _indexed_sources(self) -> list[tuple[Source, PacketIndex]]:
        indices = [_load_index(source, self._signature)[0] for source in self._sources]
        return [
            (source, index)
            for source, index in zip(self._sources, indices, strict=True)
            if index.runs
        ]

    def _iter_from_frame(self, first_frame: int) -> Iterator[Samples]:
        for source, index in self._indexed_sources:
            frame_count = _count_frames(index, self.info.sample_rate)
            if first_frame < frame_count:
                with suppress(SeekError):
                    yield from self._iter_source(source, index, first_frame, use_demuxer_seek=True)
                    first_frame = 0
                    continue
                yield from self._iter_source(source, index, first_frame, use_demuxer_seek=False)
            first_frame = max(0, first_frame - frame_count)

    def _iter_source(
        self, source: Source, index: PacketIndex, first_frame: int, use_demuxer_seek: bool
    ) -> Iterator[Samples]:
        source_rate, rate = index.runs[0][0], self.info.sample_rate
        margin = 0 if rate == source_rate else _RESAMPLER_MARGIN_SECONDS * source_rate
        with open_stream(source) as stream:
            target = first_frame * source_rate // rate - margin
            position, packets = seek_to_frame(
                stream, index, target, use_demuxer_seek=use_demuxer_seek
            )
            if position:
                decoded = stream.iter_blocks(stream.iter_frames(packets))
            else:
                decoded = _iter_verified_blocks(stream)
            # The resampler must start on a sample that both rates share.
            misalignment = -position % (source_rate // math.gcd(source_rate, rate))
            aligned = _drop_frames(decoded, misalignment)
            converted = _convert_blocks(aligned, rate, self.info.num_channels)
            skipped_count = first_frame - (position + misalignment) * rate // source_rate
            for block in _drop_frames(converted, skipped_count):
                yield block.samples


class _SampleBuffer:
    """Collects blocks in one array of the expected length, which saves a copy of the clip."""

    def __init__(self, channel_count: int, capacity: int) -> None:
        self._samples = np.empty((channel_count, capacity), np.float32)
        self._frame_count = 0
        self._overflow: list[Samples] = []

    def append(self, block: Samples) -> None:
        end = self._frame_count + block.shape[1]
        if self._overflow or end > self._samples.shape[1]:
            self._overflow.append(block)
        else:
            self._samples[:, self._frame_count : end] = block
            self._frame_count = end

    def join(self) -> Samples:
        """Return all blocks as one C-contiguous (channels, frames) array."""
        filled = self._samples[:, : self._frame_count]
        return np.ascontiguousarray(
            np.concatenate([filled, *self._overflow], axis=1) if self._overflow else filled
        )


@lru_cache(maxsize=1024)
def _load_index(source: Source, _signature: object) -> tuple[PacketIndex, tuple[int, str]]:
    """Return the index and encoding of `source`. `_signature` is only part of the cache key.

    The cache limits the pass over a long file's packets to its first window.
    """
    with open_stream(source) as stream:
        encoding = _get_encoding(stream)
    _verify_checksums(source)
    return build_index(source), encoding


def _verify_checksums(source: Source) -> None:
    if source.structure.demuxer == "ogg":
        verify_ogg_pages(source.path, *source.byte_range)


def _count_frames(index: PacketIndex, rate: int) -> int:
    """Return the length after resampling to `rate`, rounded as soxr rounds it."""
    return sum((2 * count * rate + run_rate) // (2 * run_rate) for run_rate, count in index.runs)


def _get_encoding(stream: Stream) -> tuple[int, str]:
    """Return `AudioInfo`'s bits_per_sample and encoding."""
    name = stream.codec_name
    if match := re.match(r"pcm_([suf])(\d+)", name):
        return int(match[2]), _PCM_ENCODINGS[match[1]]
    if name in ("pcm_alaw", "pcm_mulaw"):
        return 8, name[-4:].upper()
    return (stream.context.bits_per_raw_sample or 16) if stream.is_lossless else 0, name.upper()


def _iter_verified_blocks(stream: Stream) -> Iterator[Block]:
    """Decode a stream from its start, then compare it with its header."""
    frame_count = 0
    for block in stream.iter_blocks(stream.iter_frames(stream.iter_packets())):
        frame_count += block.samples.shape[1]
        yield block
    stream.verify_complete(frame_count)


def _drop_frames(blocks: Iterable[Block], count: int) -> Iterator[Block]:
    for samples, rate in blocks:
        if count < samples.shape[1]:
            yield Block(samples[:, count:], rate)
        count = max(0, count - samples.shape[1])


def _convert_blocks(blocks: Iterable[Block], rate: int, channel_count: int) -> Iterator[Block]:
    """Convert to `rate` and `channel_count`. For 0, the first block's value is used."""
    for source_rate, run in groupby(blocks, lambda block: block.sample_rate):
        rate, resampler = rate or source_rate, None
        for samples, _ in run:
            channel_count = channel_count or len(samples)
            if len(samples) != channel_count:
                samples = np.repeat(downmix(samples), channel_count, axis=0)
            if source_rate == rate:
                yield Block(samples, rate)
                continue
            resampler = resampler or soxr.ResampleStream(source_rate, rate, channel_count)
            step = max(1, _RESAMPLED_BLOCK_FRAMES * source_rate // rate)
            for first_frame in range(0, samples.shape[1], step):
                chunk = np.ascontiguousarray(samples[:, first_frame : first_frame + step].T)
                yield Block(resampler.resample_chunk(chunk).T, rate)
        if resampler:
            no_samples = np.zeros((0, channel_count), np.float32)
            yield Block(resampler.resample_chunk(no_samples, last=True).T, rate)
