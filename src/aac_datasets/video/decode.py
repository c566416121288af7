"""Read video frames with PyAV, as a player shows them. Time 0 is the first frame."""

import math
import os
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from aac_datasets.audio.errors import (
    make_inaccessible_error,
    make_missing_error,
    make_truncated_error,
    make_undecodable_error,
)
from aac_datasets.audio.headers import read_structure
from aac_datasets.audio.packets import DEMUXERS
from aac_datasets.base.environment import PathLike
from aac_datasets.base.errors import AudioError
from aac_datasets.base.files import get_file_signature

Frame = NDArray[np.uint8]  # (height, width) luminance, from 0 to 255

MAX_PIXELS = 8192 * 8192
_MAX_SHORT_SIDE = 720  # in pixels; a larger frame is scaled down
_SEEK_MARGIN_SECONDS = 1.0  # MPEG program streams seek to a timestamp, not to a key frame
_TRUNCATION_TOLERANCE_SECONDS = 0.5
# For other formats, FFmpeg infers the duration from the content, or reads a placeholder.
_DEMUXERS_WITH_DURATION = ("flv", "matroska", "mov", "mxf")
# The timestamps of these may restart. Outside this range of seconds, a step is such a restart.
_MPEG_DEMUXERS, _MIN_TIMESTAMP_STEP, _MAX_TIMESTAMP_STEP = ("mpeg", "mpegts"), -0.5, 10
_OPEN_OPTIONS = {  # so, no playlists
    "protocol_whitelist": "file",
    "format_whitelist": f"{DEMUXERS},h264,hevc,ivf,mpegvideo,yuv4mpegpipe",
}
_DEFAULT_FRAME_RATE = 25  # of a stream that declares none


@dataclass(frozen=True)
class VideoInfo:
    """The properties of a video file. Times are in seconds.

    Attributes:
        first_timestamp: The container's timestamp of the first frame.
        duration: From the start of the first frame to the end of the last.
        audio_offset: Time of the first audio sample after the first frame, which may be negative.
            None if there is no audio track.
        size: The (width, height) in square pixels at which frames are read, before any rotation.
    """

    first_timestamp: float
    duration: float
    audio_offset: float | None
    size: tuple[int, int]


def probe_video(path: PathLike) -> VideoInfo:
    """Return the properties of the video at `path`, from its packets and its first frames.

    Raises:
        AudioError: The file is missing, truncated or corrupt, or has no video stream.
    """
    return _probe_version(os.fspath(path), get_file_signature(path))


def compute_window_seconds(path: PathLike, start: float, duration: float | None) -> float:
    """Return the seconds of video from `start`, at most `duration`.

    Raises:
        AudioError: The video is unreadable, or has no frame at `start` seconds.
    """
    video_seconds = probe_video(path).duration
    if not 0 <= start < video_seconds:
        message = f"{path} has no frame at {start} s. It lasts {video_seconds:.3f} s."
        raise AudioError(message, "no frame")
    return min(duration or math.inf, video_seconds - start)


def iter_frames(
    path: PathLike, frame_rate: float, start: float = 0.0, duration: float | None = None
) -> Iterator[Frame]:
    """Yield upright greyscale frames with square pixels, in constant memory.

    A frame that falls between two of the file's is interpolated linearly, so any constant or
    variable rate is accepted. All frames have the size of the first, at most 720 pixels on the
    short side.

    Args:
        path: The video file.
        frame_rate: Frames per second. Frame `i` shows the time `start + i / frame_rate`.
        start: Start of the window, in seconds.
        duration: Maximum length of the window, in seconds.
    """
    info, seconds = probe_video(path), compute_window_seconds(path, start, duration)
    reformatter = VideoReformatter()

    def convert(frame: av.VideoFrame) -> Frame:
        grey = reformatter.reformat(frame, *info.size, "gray", interpolation="AREA", threads=1)
        return np.array(np.rot90(grey.to_ndarray(), round(frame.rotation / 90)), np.uint8)

    with closing(_iter_timed_frames(path, info, start)) as frames:
        previous, following = next(frames), next(frames, None)
        for index in range(max(1, round(seconds * frame_rate))):
            time = start + index / frame_rate
            while following and following[0] <= time:
                previous, following = following, next(frames, None)
            weight = 0
            if following:
                weight = round(16 * max(0, time - previous[0]) / (following[0] - previous[0]))
            if not following or weight == 0:
                yield convert(previous[1])
            elif weight == 16:
                yield convert(following[1])
            else:
                first, second = (convert(f).astype(np.uint16) for _, f in (previous, following))
                yield ((first * (16 - weight) + second * weight + 8) // 16).astype(np.uint8)


@contextmanager
def open_video(path: PathLike) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    """Yield the container and its first video stream. FFmpeg's errors become `AudioError`."""
    name = os.fspath(path)
    try:
        # The prefix keeps a name with a colon from being taken as a protocol.
        with av.open(f"file:{name}", "r", container_options=_OPEN_OPTIONS) as container:
            cover_art = av.stream.Disposition.attached_pic
            streams = [s for s in container.streams.video if not s.disposition & cover_art]
            if not streams:
                raise AudioError(f"{name} has no video stream. Give a video file.", "no video")
            if container.format.flags & av.format.Flags.no_timestamps.value:
                raise AudioError(
                    f"{name} is a raw stream, which has no timestamps. Put it in a container, with "
                    "its frame rate as FPS: ffmpeg -r FPS -i IN OUT.mp4",
                    "no timestamps",
                )
            stream = streams[0]
            if stream.cctx is None:
                raise make_undecodable_error(name, "its video codec is not supported")
            if stream.cctx.width * stream.cctx.height > MAX_PIXELS:
                raise AudioError(
                    f"{name} has frames of {stream.cctx.width}x{stream.cctx.height} pixels, and "
                    f"the limit is {MAX_PIXELS:,} pixels. Scale it down.",
                    "too large",
                )
            stream.cctx.thread_count = 1  # callers decode a file per thread
            yield container, stream
    except av.error.FileNotFoundError:
        raise make_missing_error(name) from None
    except (av.error.PermissionError, av.error.IsADirectoryError) as error:
        raise make_inaccessible_error(name, error.strerror) from None
    except av.FFmpegError:
        raise make_undecodable_error(name, "it is corrupt or not a video") from None


@lru_cache(maxsize=4096)
def _probe_version(path: str, _signature: object) -> VideoInfo:
    """`_signature` is only part of the cache key."""
    read_structure(path)  # compares the file's size with its headers
    with open_video(path) as (container, stream):
        undecoded = {each.index for each in (stream, *container.streams.audio[:1])}
        first_times: dict[str, float] = {}  # by stream type
        ends: dict[int, float] = {}  # by stream index
        frame_seconds = get_frame_seconds(stream)
        demuxer, previous_time = container.format.name.split(",")[0], None
        for packet in container.demux():
            index = packet.stream_index
            if demuxer in _MPEG_DEMUXERS and index == stream.index and packet.dts is not None:
                time = float(packet.dts * packet.time_base)
                _validate_timestamp_step(path, previous_time, time)
                previous_time = time
            if index in undecoded and (frames := _decode_packet(packet)):
                first_times["video" if index == stream.index else "audio"] = (
                    getattr(frames[0], "time", None) or 0.0
                )
                undecoded.remove(index)
            timestamp = packet.dts if packet.pts is None else packet.pts
            if timestamp is not None and not packet.is_discard:
                time_base = float(packet.time_base)
                seconds = (packet.duration or 0) * time_base or frame_seconds
                ends[index] = max(ends.get(index, -math.inf), timestamp * time_base + seconds)
        end, declared_end = ends.get(stream.index), (container.duration or 0) / av.time_base
        width = stream.cctx.width * float(stream.sample_aspect_ratio or 1)
        height = stream.cctx.height
    if (first := first_times.get("video")) is None or end is None or end <= first:
        raise make_undecodable_error(path, "it has no decodable frame")
    is_short = max(ends.values()) < declared_end - _TRUNCATION_TOLERANCE_SECONDS
    if is_short and demuxer in _DEMUXERS_WITH_DURATION:
        raise make_truncated_error(path)
    audio_offset = first_times["audio"] - first if "audio" in first_times else None
    scale = min(1, _MAX_SHORT_SIDE / min(width, height))
    size = max(1, round(width * scale)), max(1, round(height * scale))
    return VideoInfo(first, round(end - first, 6), audio_offset, size)


def _validate_timestamp_step(path: str, previous_time: float | None, time: float) -> None:
    """Refuse concatenated MPEG streams, whose audio would not be aligned with their frames."""
    step = 0 if previous_time is None else time - previous_time
    if not _MIN_TIMESTAMP_STEP <= step <= _MAX_TIMESTAMP_STEP:
        raise AudioError(
            f"The timestamps of {path} jump by {step:+.1f} s, as in a concatenation of recordings. "
            "Encode it again: ffmpeg -i IN -af aresample=async=1 OUT.mp4",
            "discontinuous",
        )


def _decode_packet(packet: "av.Packet[Any]") -> list[Any]:
    """An empty packet repeats a frame, as in Theora. Without a timestamp, it drains the decoder."""
    return packet.decode() if packet.size or packet.pts is None else []


def lacks_presentation_times(container: InputContainer, stream: av.VideoStream) -> bool:
    """Return whether the timestamps are in decoding order, as for H.264 with B-frames in AVI."""
    is_reordered = stream.cctx.name in ("h264", "hevc") and stream.cctx.has_b_frames
    return container.format.name == "avi" and bool(is_reordered)


def get_frame_seconds(stream: av.VideoStream) -> float:
    """Return the duration of a frame whose packet declares none."""
    return float(1 / (stream.guessed_rate or _DEFAULT_FRAME_RATE))


def _iter_timed_frames(
    path: PathLike, info: VideoInfo, start: float
) -> Generator[tuple[float, av.VideoFrame], None, None]:
    """Yield (time, frame) from a key frame that is not after `start`, with increasing times."""
    margin = _SEEK_MARGIN_SECONDS
    while True:
        with open_video(path) as (container, stream):
            frames = _decode_frames(container, stream, info)
            if start <= margin:
                yield from frames
                return
            container.seek(round((info.first_timestamp + start - margin) * av.time_base))
            key_frame = next((timed for timed in frames if timed[1].key_frame), None)
            if key_frame and key_frame[0] <= start:
                yield key_frame
                yield from frames
                return
        margin *= 4


def _decode_frames(
    container: InputContainer, stream: av.VideoStream, info: VideoInfo
) -> Iterator[tuple[float, av.VideoFrame]]:
    """A frame without a later timestamp than the previous one follows it at the stream's rate."""
    time, frame_seconds = -math.inf, get_frame_seconds(stream)
    uses_key_frames_only = lacks_presentation_times(container, stream)
    for frame in chain.from_iterable(map(_decode_packet, container.demux(stream))):
        frame_time = frame.time if frame.key_frame or not uses_key_frames_only else None
        timestamp = -math.inf if frame_time is None else frame_time - info.first_timestamp
        time = timestamp if timestamp > time else max(0, time + frame_seconds)
        yield time, frame
