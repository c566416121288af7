"""Video files written with PyAV: any frames at any times, and a synthetic talking mouth."""

import csv
import hashlib
from fractions import Fraction

import av
import numpy as np
from skimage import color, data

from aac_datasets.base.manifests import get_manifest_directory
from aac_datasets.corpora.grid import GRAMMAR
from tests.support.archives import make_zip

SAMPLE_RATE = 16_000
_CODECS = {".mp4": ("libx264", "aac"), ".mkv": ("ffv1", "flac"), ".mpg": ("mpeg1video", "mp2")}
_CODECS |= {".avi": ("libx264", "mp2"), ".ts": ("libx264", "aac")}


def write_video(path, frames, times=None, audio=None, audio_start=0.0, rotation=0, pixel_aspect=1):
    """Write greyscale `frames` at `times` in seconds (default: 25 a second), and 16 kHz `audio`."""
    times = np.arange(len(frames)) / 25 if times is None else times
    video_codec, audio_codec = _CODECS[path.suffix]
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file, av.open(file, "w") as container:
        rate = round((len(times) - 1) / (times[-1] - times[0]))
        options = {"g": "20"} | (
            {"crf": "12", "preset": "veryfast"} if path.suffix == ".mp4" else {}
        )
        stream = container.add_stream(video_codec, rate, options)
        stream.cctx.height, stream.cctx.width = frames[0].shape
        stream.cctx.thread_count = 1
        stream.cctx.sample_aspect_ratio = Fraction(pixel_aspect)
        if path.suffix not in (".mpg", ".avi"):
            stream.cctx.time_base = Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(rotation)

        track = audio is not None and container.add_stream(
            audio_codec, SAMPLE_RATE, layout="mono", bit_rate=32_000
        )
        container.start_encoding()
        packets = []
        if track:
            block = av.AudioFrame.from_ndarray(np.float32(audio)[None], "flt", "mono")
            block.sample_rate, block.time_base = SAMPLE_RATE, Fraction(1, SAMPLE_RATE)
            block.pts = round(audio_start * SAMPLE_RATE)
            packets += [*track.encode(block), *track.encode(None)]
        for time, pixels in zip(times, frames, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels, np.uint8), "gray")
            frame.pts, frame.time_base = round(1000 * time), Fraction(1, 1000)
            packets += stream.encode(frame)
        packets += stream.encode(None)
        container.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return path


def make_talking_mouth(seed, seconds=1.2, pitch=140):
    """Return (frames, 32, 48) of a mouth that opens at random, and a vowel that is as loud."""
    rng, frame_count = np.random.default_rng(seed), round(25 * seconds)
    knots = rng.uniform(0.05, 1, frame_count // 3 + 2) ** 2
    opening = np.interp(np.arange(frame_count) / 3, np.arange(len(knots)), knots)
    y, x = np.mgrid[-1:1:32j, -1:1:48j]
    distance = np.hypot(x / 0.6, y / (0.1 + 0.6 * opening[:, None, None]))
    frames = 40 + 150 * np.clip(4 * (distance - 0.8), 0, 1) + 30 * y
    times = np.arange(frame_count * SAMPLE_RATE // 25) / SAMPLE_RATE
    phases = 2 * np.pi * pitch * (times + 0.01 * np.sin(rng.uniform(4, 12) * times))
    vowel = sum(np.sin(k * phases + rng.uniform(0, 6)) / k for k in range(1, 24))
    vowel += rng.normal(0, 0.1, len(times))
    return frames, 0.2 * vowel * np.interp(25 * times, np.arange(frame_count), opening)


def write_mouth_set(directory, seeds, speakers=("ann",)):
    """Write a cropped clip for each seed under a GRID name, and return their CSV file."""
    rows = []
    for index, seed in enumerate(seeds):
        rng, speaker_index = np.random.default_rng(seed), index % len(speakers)
        name = "".join(rng.choice(list(choices)) for choices in GRAMMAR) + ".mkv"
        frames, audio = make_talking_mouth(seed, pitch=140 * (1 + speaker_index))
        write_video(directory / name, frames, audio=audio)
        rows.append((name, speakers[speaker_index]))
    path = directory.with_suffix(".csv")
    with path.open("w", newline="") as file:
        names = ((f"{directory.name}/{name}", speaker) for name, speaker in rows)
        csv.writer(file).writerows([("file_name", "speaker"), *names])
    return path


def read_portrait():
    """Return scikit-image's public-domain photograph of an astronaut, as (512, 512) grey levels."""
    return np.uint8(255 * color.rgb2gray(data.astronaut()))


def publish_grid(publisher, speaker, clips):
    """Serve the archive of `speaker`, with `clips` as {file name: bytes}."""
    members = {f"{speaker}/{name}": content for name, content in clips.items()}
    members |= {f"{speaker}/Thumbs.db": b"", f"__MACOSX/{speaker}/._{min(clips)}": b"resource fork"}
    archive, text = make_zip(members), (get_manifest_directory() / "grid.toml").read_text()
    text = text.replace(
        "cbd6556668f061b5c3681bc722659b39", hashlib.md5(archive).hexdigest()
    )  # s1's
    (publisher.manifests / "grid.toml").write_text(text)
    publisher.mirror.add(f"https://zenodo.org/records/3625687/files/{speaker}.zip", archive)
