"""`AudioFolder` items of compressed Clotho clips, beside the faster bare decoding library."""

import shutil
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path

import av
import numpy as np
import soundfile

from aac_datasets import AudioFolder
from benchmarks.harness import (
    BenchmarkUnavailableError,
    Result,
    get_real_data_directory,
    measure_interleaved,
    measure_seconds,
)

# The suffix and the encoder of each format.
_FORMATS = {
    "M4A": (".m4a", "aac"),
    "MP3": (".mp3", "libmp3lame"),
    "Opus": (".opus", "libopus"),
    "Vorbis": (".ogg", "libvorbis"),
}
_CLIP_COUNT = 12


def read_with_pyav(path: Path) -> int:
    with av.open(str(path)) as container:
        frames = [frame.to_ndarray() for frame in container.decode(audio=0)]
    return np.concatenate(frames, axis=1).shape[1]


def read_with_soundfile(path: Path) -> int:
    return len(soundfile.read(path, dtype="float32")[0])


def measure_format(directory: Path) -> dict[str, float]:
    """Return the milliseconds per item of `AudioFolder` and of each library that reads these."""
    dataset, paths = AudioFolder(directory), sorted(directory.iterdir())
    readers: dict[str, Callable[[int], int]] = {
        "ours": lambda index: dataset[index]["audio"].shape[1],
        "PyAV": lambda index: read_with_pyav(paths[index]),
    }
    if paths[0].suffix != ".m4a":
        readers["soundfile"] = lambda index: read_with_soundfile(paths[index])

    def count_frames(read: Callable[[int], int]) -> int:
        return sum(map(read, range(len(paths))))

    frame_counts = [count_frames(read) for read in readers.values()]
    assert max(frame_counts) < 1.001 * min(frame_counts), frame_counts
    sides = [partial(measure_seconds, partial(count_frames, read)) for read in readers.values()]
    medians = measure_interleaved(*sides, rounds=9)
    return {name: 1000 * each / len(paths) for name, each in zip(readers, medians, strict=True)}


def run(scratch: Path) -> Result:
    if not (ffmpeg := shutil.which("ffmpeg")):
        raise BenchmarkUnavailableError("it needs the ffmpeg program, to encode the clips")
    sources = sorted((get_real_data_directory() / "clotho/audio").rglob("*.wav"))[:_CLIP_COUNT]
    results, details = {}, {}
    for name, (suffix, encoder) in _FORMATS.items():
        (directory := scratch / name).mkdir()
        for index, source in enumerate(sources):
            output = directory / f"{index:02}{suffix}"
            subprocess.run(
                [ffmpeg, "-v", "error", "-i", source, "-c:a", encoder, output], check=True
            )
        milliseconds = measure_format(directory)
        ours, library = milliseconds.pop("ours"), min(milliseconds, key=milliseconds.__getitem__)
        results[name] = Result(ours, milliseconds[library], "ms per item")
        details[name] = f"{results[name]} ({library})"
    worst = min(results.values(), key=lambda result: result.ratio)
    return Result(worst.ours, worst.baseline, worst.unit, details=details)
