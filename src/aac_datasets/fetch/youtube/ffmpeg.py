"""Decode a segment of a stream with ffmpeg, and distinguish a short video from a truncated one."""

import os
import re
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np

from aac_datasets.audio import Samples
from aac_datasets.base.environment import get_env_number
from aac_datasets.fetch.youtube.errors import (
    TLS_FAILURE,
    Failure,
    VideoError,
    classify_http_error,
    sanitize_message,
)
from aac_datasets.fetch.youtube.subprocesses import Deadline, ProcessResult, run_program
from aac_datasets.fetch.youtube.ytdlp import Stream

_PREROLL_SECONDS = 1.0  # decoded and discarded: Opus and AAC are inexact just after a seek
_PROTOCOLS = "http,https,tcp,tls,httpproxy,crypto"  # a stream must not open local files
_CONTAINERS = "matroska,mov,ogg,mp3,aac,flac,wav,hls,mpegts,data"
_LOGGING_ARGS = ("-nostdin", "-hide_banner", "-nostats", "-loglevel", "level+info")
_RAW_COPY_ARGS = ("-map", "0", "-c", "copy", "-fs", str(2**28), "-f", "data", "-")
# Seconds by which complete audio may end before the declared duration of the audio or the video.
_AUDIO_TOLERANCE, _VIDEO_TOLERANCE = 0.2, 1.5
_TRANSPORTS = ("http", "https", "tcp", "tls")
_IGNORED_ERROR = "Error parsing Opus packet header"  # ffmpeg 8 logs it at the end of valid streams
_ERROR_LINE = re.compile(
    r"^(?:\[(\S+) @ \S+\] )?(?:\[.*?\] )*?\[(?:error|fatal|panic)\] (.*)\n", re.M
)
_DURATION_LINE = re.compile(r"^\[info\] +Duration: (\d+):(\d\d):(\d\d\.\d+)", re.M)
_HTTP_ERROR_LINE = re.compile(r"\[warning\] (HTTP error \d+.*)")


@dataclass(frozen=True)
class Segment:
    start: float  # seconds
    duration: float  # seconds
    sample_rate: int
    num_channels: int

    @property
    def num_frames(self) -> int:
        return round(self.duration * self.sample_rate)


class _IncompleteStreamError(VideoError):
    """The host responded, but its data does not cover the segment."""

    def __init__(self, message: str) -> None:
        super().__init__(Failure.OTHER, message)


def extract_segment(
    ffmpeg_path: str, stream: Stream, segment: Segment, deadline: Deadline
) -> Samples:
    """Return `segment` of `stream` as float32 samples of shape (channels, frames).

    The result is shorter than the segment only if the video ends first.

    Raises:
        VideoError: The stream is rejected or incomplete, or `deadline` has passed.
    """
    deadline.sleep(stream.available_at - time.time(), "the stream to open")
    input_args = _build_input_args(stream)
    seek_time = segment.start - _PREROLL_SECONDS

    def run_ffmpeg(*args: str) -> ProcessResult:
        # Killed at the first error: after a seek that the server ignores, ffmpeg would wait for
        # bytes that it has already received.
        command, env = [ffmpeg_path, *_LOGGING_ARGS, *args], _build_environment(stream)
        return run_program("ffmpeg", command, deadline, env, lambda log: any(_parse_errors(log)))

    def decode(args: Sequence[str], source: str, seek_time: float = 0.0) -> Samples:
        seek_args = ["-ss", f"{seek_time:.6f}"] if seek_time > 0 else []
        output_args = _build_output_args(segment, segment.start - max(0.0, seek_time))
        result = run_ffmpeg(*args, *seek_args, "-i", source, *output_args)
        return _parse_output(result, stream, segment)

    with suppress(_IncompleteStreamError):  # also raised if the server ignores ranges
        return decode(input_args, stream.url, seek_time)
    try:
        return decode([*input_args, "-seekable", "0"], stream.url)
    except _IncompleteStreamError as error:
        if "partial file" not in str(error):
            raise
    # An MP4 whose index is at the end cannot be decoded in one pass.
    with tempfile.TemporaryDirectory(prefix="aac_datasets-") as directory:
        copy = run_ffmpeg(*input_args, "-f", "data", "-i", stream.url, *_RAW_COPY_ARGS)
        path = Path(directory, "video")
        path.write_bytes(copy.stdout)
        return decode(["-f", "mov"], f"file:{path}", seek_time)


def _build_input_args(stream: Stream) -> list[str]:
    args = ["-protocol_whitelist", _PROTOCOLS, "-format_whitelist", _CONTAINERS]
    args += ["-rw_timeout", str(round(get_env_number("AAC_DATASETS_TIMEOUT", 30) * 1e6))]
    if stream.headers:
        args += ["-headers", "".join(f"{name}: {v}\r\n" for name, v in stream.headers.items())]
    if stream.cookies:  # not as a header, which ffmpeg would forward to any redirect target
        scope = f"path=/; domain={urlsplit(stream.url).netloc.rpartition('@')[2]}"
        args += ["-cookies", "".join(f"{name}={v}; {scope};\n" for name, v in stream.cookies)]
    return args


def _build_output_args(segment: Segment, skip_seconds: float) -> list[str]:
    # 0.1 s extra, because timestamps are rounded. The samples are trimmed afterwards.
    args = ["-map", "0:a:0", "-ss", f"{skip_seconds:.6f}", "-t", f"{segment.duration + 0.1:.6f}"]
    args += ["-ar", str(segment.sample_rate), "-ac", str(segment.num_channels)]
    # Integers, because a downmix to floats is 3 dB louder than the mean of the channels.
    return [*args, "-f", "s32le", "-"]


def _build_environment(stream: Stream) -> dict[str, str]:
    """Set the proxy in `http_proxy`, which ffmpeg uses for https too and `ps` does not show."""
    env = {name: text for name, text in os.environ.items() if not name.lower().endswith("_proxy")}
    env["AV_LOG_FORCE_NOCOLOR"] = "1"
    return env | {"http_proxy": stream.proxy} if stream.proxy else env


def _parse_errors(log: str, include_transport: bool = False) -> list[str]:
    return [
        text
        for component, text in _ERROR_LINE.findall(log)
        if include_transport or component not in _TRANSPORTS
        if not text.startswith(_IGNORED_ERROR)
    ]


def _parse_output(result: ProcessResult, stream: Stream, segment: Segment) -> Samples:
    """Validate by the log and the frame count, as ffmpeg exits with 0 on most broken streams."""
    num_frames = min(segment.num_frames, len(result.stdout) // (4 * segment.num_channels))
    is_complete = num_frames == segment.num_frames
    # A transport error is harmless once the segment is complete.
    errors = _parse_errors(result.stderr, include_transport=not is_complete)
    if result.returncode or errors or not is_complete:

        def format_error(message: str) -> str:
            return f"ffmpeg: {sanitize_message(message, [value for _, value in stream.cookies])}"

        if http_error := _HTTP_ERROR_LINE.search(result.stderr):
            raise VideoError(classify_http_error(http_error[1]), format_error(http_error[1]))
        for error in _parse_errors(result.stderr, include_transport=True):
            if re.search(TLS_FAILURE, error, re.I):
                raise VideoError(Failure.TLS, format_error(error))
        if result.returncode or errors:
            reason = errors[0] if errors else f"exit status {result.returncode}"
            raise _IncompleteStreamError(format_error(reason))
        _validate_end_of_video(result.stderr, stream, segment, num_frames)
    pcm = np.frombuffer(result.stdout, "<i4", num_frames * segment.num_channels)
    return np.ascontiguousarray(pcm.reshape(num_frames, -1).T, np.float32) * np.float32(2**-31)


def _validate_end_of_video(log: str, stream: Stream, segment: Segment, num_frames: int) -> None:
    """Raise unless the `num_frames` decoded frames end at the video's declared duration."""
    durations = [(stream.duration, _VIDEO_TOLERANCE)] if stream.duration else []
    if match := _DURATION_LINE.search(log):
        seconds = int(match[1]) * 3600 + int(match[2]) * 60 + float(match[3])
        durations.append((seconds, _VIDEO_TOLERANCE if ": Video: " in log else _AUDIO_TOLERANCE))
    if not durations:
        raise _IncompleteStreamError("the stream ended early, and its duration is unknown")
    end_time = segment.start + num_frames / segment.sample_rate
    for duration, tolerance in durations:
        if end_time < duration - tolerance:
            raise _IncompleteStreamError(
                f"the stream ended by {end_time:.1f} s of {duration:.1f} s"
            )
    if not num_frames:
        raise VideoError(
            Failure.TOO_SHORT,
            f"the video lasts {durations[-1][0]:.1f} s, and the clip starts at {segment.start:g} s",
        )
