"""Read a video's audio in step with its frames, and write the video with another audio track."""

import heapq
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np

from aac_datasets.audio import Samples, downmix, probe, read_audio, resample
from aac_datasets.base.environment import PathLike
from aac_datasets.base.errors import AudioError, UsageError
from aac_datasets.base.files import write_atomically
from aac_datasets.video.decode import (
    compute_window_seconds,
    get_frame_seconds,
    lacks_presentation_times,
    open_video,
    probe_video,
)

# Suffix -> (muxer, audio encoder)
_OUTPUT_FORMATS = {
    ".mp4": ("mp4", "aac"),
    ".mov": ("mov", "aac"),
    ".mkv": ("matroska", "flac"),
    ".webm": ("webm", "libopus"),
}
VIDEO_OUTPUT_SUFFIXES = tuple(_OUTPUT_FORMATS)


def read_soundtrack(
    path: PathLike, sample_rate: int, start: float = 0.0, duration: float | None = None
) -> Samples:
    """Return the mono (samples,) that play during a window of the video's frames.

    The tracks are aligned by their timestamps. Where the audio starts late or ends early, the
    result is silent.

    Args:
        path: The video file.
        sample_rate: Rate of the result, in Hz.
        start: Start of the window, in seconds from the first frame.
        duration: Maximum length of the window, in seconds.
    """
    info = probe_video(path)
    if info.audio_offset is None:
        raise AudioError(f"{path} has no audio track. Give a video with its sound.", "no audio")
    seconds = compute_window_seconds(path, start, duration)
    result = np.zeros(round(seconds * sample_rate), np.float32)
    audio_start = start - info.audio_offset
    delay = max(0, -audio_start)
    if delay < seconds and audio_start < probe(path).duration - 1 / sample_rate:
        audio = read_audio(
            path, start=audio_start + delay, duration=seconds - delay, target_rate=sample_rate
        )
        mono = resample(downmix(audio.samples), audio.info.sample_rate, sample_rate)[0]
        target = result[round(delay * sample_rate) :]
        target[: len(mono)] = mono[: len(target)]
    return result


def replace_soundtrack(
    path: PathLike, output_path: Path, blocks: Iterable[Samples], sample_rate: int
) -> None:
    """Write the video with one new audio track, in constant memory. No frame is encoded again.

    Args:
        path: The video file.
        output_path: Written atomically. Its suffix, one of `VIDEO_OUTPUT_SUFFIXES`, is the format.
        blocks: Consecutive mono (samples,) blocks, from the time of the first frame.
        sample_rate: Rate of `blocks`, in Hz.
    """
    muxer, encoder = _OUTPUT_FORMATS[output_path.suffix.lower()]
    first_timestamp = probe_video(path).first_timestamp
    with (
        write_atomically(output_path) as temporary_path,
        temporary_path.open("wb") as file,
        open_video(path) as (container, stream),
        av.open(file, "w", format=muxer) as output,
    ):
        if lacks_presentation_times(container, stream):
            raise UsageError(
                f"{path} does not store when to show its B-frames, so a copy would play them out "
                "of order. Name a .wav file, or encode the video as MP4 first."
            )
        try:
            video = output.add_stream_from_template(stream, opaque=True)
            # Above about 2 bits a sample, the default, the AAC encoder can loop forever on a click.
            bit_rate = 2 * sample_rate
            audio = output.add_stream(encoder, sample_rate, layout="mono", bit_rate=bit_rate)
            assert isinstance(audio, av.AudioStream)
            output.start_encoding()  # sets the time bases, which encoding needs
        except (ValueError, av.FFmpegError):
            alternative = ".wav" if muxer == "matroska" else ".mkv"
            raise UsageError(
                f"A {output_path.suffix} file cannot hold the {stream.cctx.name} video of "
                f"{path}. Name a {alternative} file."
            ) from None

        def iter_video_packets() -> Iterator["av.Packet[Any]"]:
            time_base = float(stream.time_base or 1)
            shift = round(first_timestamp / time_base)
            default_duration = round(get_frame_seconds(stream) / time_base)
            for packet in container.demux(stream):
                if packet.size:
                    packet.pts = None if packet.pts is None else packet.pts - shift
                    packet.dts = None if packet.dts is None else packet.dts - shift
                    packet.duration = packet.duration or default_duration
                    packet.stream = video
                    yield packet

        audio_packets = _encode_blocks(audio, blocks, sample_rate)
        for packet in heapq.merge(iter_video_packets(), audio_packets, key=_get_decoding_time):
            try:
                output.mux(packet)
            except av.error.ArgumentError:
                raise UsageError(
                    f"The timestamps of {path} are missing or out of order, so its frames cannot "
                    "be copied. Name a .wav file, or encode the video as MP4 first."
                ) from None


def _encode_blocks(
    stream: av.AudioStream, blocks: Iterable[Samples], sample_rate: int
) -> Iterator["av.Packet[Any]"]:
    sample_count = 0
    for block in blocks:
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(block)[None], "flt", "mono")
        frame.sample_rate, frame.time_base = sample_rate, Fraction(1, sample_rate)
        frame.pts = sample_count
        sample_count += len(block)
        yield from stream.encode(frame)
    yield from stream.encode(None)


def _get_decoding_time(packet: "av.Packet[Any]") -> float:
    return float((packet.dts or 0) * (packet.time_base or 0))
