"""Demux, decode, index and seek one audio stream with PyAV. Importing this loads FFmpeg.

Timestamps do not count samples: Matroska rounds them, and concatenated or remuxed files have gaps.
So a stream is indexed by its packets. If they are uniform, only the first and last are decoded.
"""

import os
import struct
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any, NamedTuple

import av
import numpy as np
from av.packet import PacketSideData, packet_sidedata_type_from_literal
from av.stream import Discard
from numpy.typing import NDArray

from aac_datasets.audio.errors import (
    FLAC_REPAIR_ADVICE,
    make_inaccessible_error,
    make_non_finite_error,
    make_truncated_error,
    make_undecodable_error,
)
from aac_datasets.audio.framing import verify_framing
from aac_datasets.audio.structure import Structure
from aac_datasets.audio.waveform import Samples
from aac_datasets.base.errors import AudioError

# Self-contained formats only: a playlist named like a clip must not open other files.
DEMUXERS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dsf,dts,eac3,flac,flv,iff,ircam,loas,matroska,mov,mp3,"
    "mpc,mpc8,mpeg,mpegts,mxf,nistsphere,nut,ogg,rm,shn,sox,tak,tta,voc,w64,wav,wv"
)
_BLOCK_FRAMES = 2**15
# A lossy stream with more invalid packets than both of these is refused as corrupt.
_MAX_INVALID_PACKETS, _MAX_INVALID_FRACTION = 2, 0.02
_MPEG_CODECS = ("mp1", "mp2", "mp3")
_CHECKPOINT_FRAMES = 2**15
_HEAD_PACKETS = _TAIL_PACKETS = 8
_EXACT_DEMUXERS = ("flac", "ogg", "wav")  # whose packet durations are frame counts
_FIXED_SIZE_CODECS = ("aac", "ac3", "alac", "eac3", "flac", "mp2", "mp3", "opus")
# Seconds decoded and discarded before a window, for the decoder's state to converge.
_PREROLL_SECONDS = 2
# These decoders fill some bands from a random generator whose state depends on every earlier
# packet. A window that starts within this many seconds is decoded from the start.
_NOISE_CODECS, _NOISE_CODEC_SECONDS = ("aac", "ac3", "eac3", "wmav1", "wmav2"), 60


class Source(NamedTuple):
    """One stream: an entire file, or one link of a chained Ogg file."""

    path: str
    structure: Structure
    byte_range: tuple[int, int]


class Block(NamedTuple):
    """Consecutive decoded frames that have one sample rate."""

    samples: Samples  # (channels, frames)
    sample_rate: int


@contextmanager
def open_stream(source: Source) -> Iterator["Stream"]:
    """Open the first audio stream. FFmpeg's errors within the block become `AudioError`."""
    url = f"file:{os.path.abspath(source.path)}"  # noqa: PTH100
    if source.byte_range != (0, 0):
        url = "subfile,,start,{},end,{},,:".format(*source.byte_range) + url
    options = {"protocol_whitelist": "file,subfile", "format_whitelist": DEMUXERS}
    if source.structure.ignores_length:
        options["ignore_length"] = "1"
    try:
        with av.open(url, "r", source.structure.demuxer, container_options=options) as container:
            yield Stream(source, container)
    except av.FFmpegError as error:
        if isinstance(error, PermissionError | FileNotFoundError | MemoryError):
            raise make_inaccessible_error(source.path, error.strerror) from None
        raise make_undecodable_error(source.path, "it is corrupt or not audio") from None


class Stream:
    """An open audio stream and the state of its decoder."""

    def __init__(self, source: Source, container: "av.container.InputContainer") -> None:
        if not container.streams.audio:
            raise AudioError(f"{source.path} has no audio stream. Exclude it.", "empty")
        self.source, self.container = source, container
        self.stream = container.streams.audio[0]
        for other_stream in container.streams:
            if other_stream.index != self.stream.index:
                other_stream.discard = Discard.all
        self.context = self.stream.cctx
        if self.context is None:
            raise make_undecodable_error(source.path, "its codec is not supported")
        self.codec_name: str = self.context.codec.canonical_name
        self.is_lossless = self.context.codec.lossless and self.codec_name != "dts"
        self.context.thread_count = 1  # threads would not survive a DataLoader's fork
        if self.is_lossless:
            self.context.options = {"err_detect": "crccheck+explode"}
        self.packet_count = 0  # demuxed so far
        self._invalid_count = self._pending_count = 0
        self._last_frame: av.AudioFrame | None = None

    def iter_packets(self) -> Iterator["av.Packet[Any]"]:
        """Yield the non-empty packets from the demuxer's current position."""
        is_ogg_vorbis = (self.source.structure.demuxer, self.codec_name) == ("ogg", "vorbis")
        first_position = None
        for packet in self.container.demux(self.stream):
            if not packet.size:
                continue
            self.packet_count += 1
            if is_ogg_vorbis:
                first_position = first_position or packet.pos
                if packet.pos == first_position:
                    self._correct_end_padding(packet)
            yield packet

    def _correct_end_padding(self, packet: "av.Packet[Any]") -> None:
        """FFmpeg trims the wrong number of frames from a Vorbis stream that fits one Ogg page."""
        if packet.pts is None or not packet.duration or not self.stream.duration:
            return
        end = (self.stream.start_time or 0) + self.stream.duration
        if (padding := packet.pts + packet.duration - end) >= 0:
            side_data_type = packet_sidedata_type_from_literal("skip_samples")
            side_data = PacketSideData(side_data_type, 10)  # type: ignore[call-arg]  # absent from the stub
            side_data.update(struct.pack("<IIxx", 0, padding))
            packet.set_sidedata(side_data)

    def decode_packet(self, packet: "av.Packet[Any] | None") -> list[av.AudioFrame]:
        """Decode a packet, or drain the decoder for None.

        An invalid packet of a lossy codec becomes silence if a valid one follows, as in a player.
        """
        try:
            frames = self.context.decode(packet)
        except av.FFmpegError as error:
            if isinstance(error, MemoryError):
                raise
            self._count_invalid_packet(packet)
            return []
        if frames:
            if self._pending_count:
                frames = self._make_silence() + frames
            self._last_frame = frames[-1]
        return frames

    def iter_frames(self, packets: Iterable["av.Packet[Any]"]) -> Iterator[av.AudioFrame]:
        """Decode `packets`, then drain the decoder."""
        for packet in packets:
            yield from self.decode_packet(packet)
        yield from self.decode_packet(None)

    def verify_complete(self, frame_count: int) -> None:
        """After the last packet, compare `frame_count` and the packet count with the header."""
        path, structure = self.source.path, self.source.structure
        if frame_count < structure.declared_frames:
            raise make_truncated_error(path, FLAC_REPAIR_ADVICE)
        if not structure.declared_packets or self.packet_count != structure.declared_packets:
            verify_framing(path, self.container.format.name)
        # Some encoders count the frame that holds the Xing header.
        if self.packet_count < structure.declared_packets - 1:
            raise make_truncated_error(path)
        max_invalid_count = max(_MAX_INVALID_PACKETS, _MAX_INVALID_FRACTION * self.packet_count)
        if self._invalid_count > (max_invalid_count if frame_count else 0):
            reason = f"{self._invalid_count:,} of its {self.packet_count:,} packets are corrupt"
            raise make_undecodable_error(path, reason)

    def iter_blocks(self, frames: Iterable[av.AudioFrame]) -> Iterator[Block]:
        """Batch `frames` in a FIFO. One NumPy array per frame would be a fifth of the run time."""
        fifo, count = av.AudioFifo(), 0
        for frame in frames:
            frame.pts = None  # or the FIFO would refuse gaps
            try:
                fifo.write(frame)
            except ValueError:  # the rate, the channels or the sample format changed
                yield from self._drain_fifo(fifo)
                fifo = av.AudioFifo()
                fifo.write(frame)
            count += frame.samples
            if count >= _BLOCK_FRAMES:
                yield from self._drain_fifo(fifo)
                count = 0
        yield from self._drain_fifo(fifo)

    def _drain_fifo(self, fifo: av.AudioFifo) -> Iterator[Block]:
        if (frame := fifo.read()) is None:
            return
        values: NDArray[Any] = frame.to_ndarray()
        if not frame.format.is_planar:
            values = values.reshape(frame.samples, -1).T
        samples = values.astype(np.float32, copy=False)
        if values.dtype.kind != "f":
            samples *= np.float32(2.0 ** (1 - 8 * values.itemsize))
            if values.dtype.kind == "u":
                samples -= 1
        elif self.is_lossless and not np.isfinite(samples).all():
            raise make_non_finite_error(self.source.path)
        yield Block(samples, frame.sample_rate)

    def _count_invalid_packet(self, packet: "av.Packet[Any] | None") -> None:
        if packet is None:
            return
        if self.codec_name.startswith("pcm_"):  # an incomplete last sample
            return
        if self.is_lossless:
            size = os.path.getsize(self.source.path)  # noqa: PTH202
            if packet.pos is not None and packet.pos + packet.size >= size:
                raise make_truncated_error(self.source.path)
            raise make_undecodable_error(self.source.path, "a packet is corrupt")
        if self.codec_name in _MPEG_CODECS and memoryview(packet)[0] != 0xFF:
            return  # a tag or padding between concatenated files
        self._invalid_count += 1
        self._pending_count += 1

    def _make_silence(self) -> list[av.AudioFrame]:
        count, self._pending_count = self._pending_count, 0
        if (last_frame := self._last_frame) is None:
            return []
        silence = av.AudioFrame(last_frame.format, last_frame.layout, last_frame.samples)
        silence.sample_rate = last_frame.sample_rate
        for plane in silence.planes:
            plane.update(bytes(plane.buffer_size))
        return [silence] * count


class Checkpoint(NamedTuple):
    """A packet to which `seek_to_frame` can seek."""

    frame_index: int  # of the first sample that the packet decodes to
    packet_index: int
    pts: int
    position: int  # byte offset in the file, which no earlier packet shares


class PacketIndex(NamedTuple):
    """The length and the seek points of one stream."""

    # (sample rate, frame count) of each run. Only a concatenated file has several.
    runs: list[tuple[int, int]]
    channel_count: int  # of the first frame
    checkpoints: NDArray[np.int64]  # (count, 4), a `Checkpoint` in each row


class _IrregularStreamError(Exception):
    """The packets' frame counts cannot be predicted."""


def build_index(source: Source) -> PacketIndex:
    """Index every packet of `source`. Raise `AudioError` if the stream is truncated."""
    try:
        with open_stream(source) as stream:
            return _IndexBuilder(stream).build(predict_sizes=True)
    except _IrregularStreamError:
        with open_stream(source) as stream:
            return _IndexBuilder(stream).build(predict_sizes=False)


class _IndexBuilder:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._runs: list[tuple[int, int]] = []
        self._checkpoints: list[Checkpoint] = []
        self._frame_count = self._channel_count = self._next_checkpoint = 0
        self._last_position = -1

    def build(self, predict_sizes: bool) -> PacketIndex:
        packets = self._stream.iter_packets()
        if predict_sizes:
            self._predict_packets(packets)
        for packet in packets:
            self._add_checkpoint(packet, self._stream.packet_count - 1)
            self._decode_packet(packet)
        self._decode_packet(None)
        self._stream.verify_complete(self._frame_count)
        checkpoints = self._checkpoints if len(self._runs) == 1 else []
        table = np.array(checkpoints, np.int64).reshape(-1, len(Checkpoint._fields))
        return PacketIndex(self._runs, self._channel_count, table)

    def _predict_packets(self, packets: Iterator["av.Packet[Any]"]) -> None:
        """Consume `packets`, taking the frame counts of the middle ones from their durations."""
        stream = self._stream
        head = [(packet, self._decode_packet(packet)) for packet in islice(packets, _HEAD_PACKETS)]
        if len(head) < _HEAD_PACKETS:
            return
        reference, size = head[-1]
        if not size or not reference.duration or len(self._runs) != 1:
            raise _IrregularStreamError
        rate, duration = self._runs[0][0], reference.duration
        demuxer, time_base = stream.container.format.name, reference.time_base
        counts_frames = time_base.numerator == 1 and time_base.denominator == rate
        has_exact_durations = counts_frames and size == duration and demuxer in _EXACT_DEMUXERS
        if not has_exact_durations and stream.codec_name not in _FIXED_SIZE_CODECS:
            raise _IrregularStreamError
        tolerance = int(demuxer.startswith("matroska") and duration > 10)
        # In a raw stream, each frame's header gives its rate. The other bits vary.
        header_mask = {"mp3": 0xFFFE0C, "aac": 0xFFFFFC}.get(demuxer, 0)
        header = int.from_bytes(memoryview(reference)[:3]) & header_mask
        self._last_position = reference.pos or -1
        tail = deque(islice(packets, _TAIL_PACKETS))
        first_count, previous_packet = self._frame_count, reference
        for packet_index, next_packet in enumerate(packets, _HEAD_PACKETS):
            tail.append(next_packet)
            previous_packet = packet = tail.popleft()
            if (
                packet.is_discard
                or packet.has_sidedata("skip_samples")
                or packet.has_sidedata("new_extradata")
                or not packet.duration
                or (not has_exact_durations and abs(packet.duration - duration) > tolerance)
                or (header_mask and int.from_bytes(memoryview(packet)[:3]) & header_mask != header)
            ):
                raise _IrregularStreamError
            self._add_checkpoint(packet, packet_index)
            self._frame_count += packet.duration if has_exact_durations else size
        self._runs[0] = (rate, self._frame_count)
        if self._frame_count > first_count:
            stream.decode_packet(
                previous_packet
            )  # a Vorbis packet's length depends on the one before
        for packet in tail:
            self._decode_packet(packet)
        if len(self._runs) != 1:
            raise _IrregularStreamError

    def _decode_packet(self, packet: "av.Packet[Any] | None") -> int:
        first_count = self._frame_count
        for frame in self._stream.decode_packet(packet):
            self._channel_count = self._channel_count or frame.layout.nb_channels
            if not self._runs or self._runs[-1][0] != frame.sample_rate:
                self._runs.append((frame.sample_rate, 0))
            self._runs[-1] = (frame.sample_rate, self._runs[-1][1] + frame.samples)
            self._frame_count += frame.samples
        return self._frame_count - first_count

    def _add_checkpoint(self, packet: "av.Packet[Any]", packet_index: int) -> None:
        position = packet.pos
        if position is None or position <= self._last_position:
            return
        self._last_position = position
        if self._frame_count >= self._next_checkpoint and packet.pts is not None:
            checkpoint = Checkpoint(self._frame_count, packet_index, packet.pts, position)
            self._checkpoints.append(checkpoint)
            self._next_checkpoint = self._frame_count + _CHECKPOINT_FRAMES


class SeekError(Exception):
    """The demuxer's seek did not reach a packet at or before the checkpoint."""


def seek_to_frame(
    stream: Stream, index: PacketIndex, frame_index: int, *, use_demuxer_seek: bool = True
) -> tuple[int, Iterator["av.Packet[Any]"]]:
    """Position a new stream at or before `frame_index`, with its decoder warmed up.

    Args:
        stream: A stream from which no packet has been read.
        index: The result of `build_index` for the stream's source.
        frame_index: The first frame that the caller needs.
        use_demuxer_seek: Whether to seek, which may raise `SeekError`. If False, the earlier
            packets are demuxed and dropped.

    Returns:
        The index of the next frame, and the packets from there on.
    """
    rate, frame_indices = index.runs[0][0], index.checkpoints[:, 0]
    anchor_row = int(np.searchsorted(frame_indices, frame_index, "right")) - 1
    needs_history = stream.codec_name in _NOISE_CODECS and frame_index < _NOISE_CODEC_SECONDS * rate
    if anchor_row < 0 or needs_history:
        return 0, stream.iter_packets()
    anchor = Checkpoint(*index.checkpoints[anchor_row].tolist())
    preroll_frame = anchor.frame_index - _PREROLL_SECONDS * rate
    preroll_row = int(np.searchsorted(frame_indices, preroll_frame, "right")) - 1
    if preroll_row < 1:
        return 0, stream.iter_packets()
    preroll = Checkpoint(*index.checkpoints[preroll_row].tolist())
    if use_demuxer_seek:
        packets = _seek_to_checkpoint(stream, int(index.checkpoints[preroll_row - 1, 2]), preroll)
    else:
        packets = islice(stream.iter_packets(), preroll.packet_index, None)
    for packet in islice(packets, anchor.packet_index - preroll.packet_index):
        stream.decode_packet(packet)
    first_packet = next(packets, None)
    if use_demuxer_seek and (first_packet is None or first_packet.pos != anchor.position):
        raise SeekError
    return anchor.frame_index, chain([first_packet] if first_packet else [], packets)


def _seek_to_checkpoint(
    stream: Stream, earlier_pts: int, checkpoint: Checkpoint
) -> Iterator["av.Packet[Any]"]:
    try:
        stream.container.seek(earlier_pts, stream=stream.stream)
    except av.FFmpegError:
        raise SeekError from None
    packets, has_seen_earlier = stream.iter_packets(), False
    for packet in packets:
        if packet.pos is None:
            continue
        if packet.pos == checkpoint.position and has_seen_earlier:
            return chain([packet], packets)
        if packet.pos >= checkpoint.position:
            break
        has_seen_earlier = True
    raise SeekError
