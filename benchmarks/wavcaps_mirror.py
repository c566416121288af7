"""A scale model of WavCaps' FreeSound part on a loopback mirror, and our download from it."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.harness import BenchmarkUnavailableError
from tests.support.archives import make_noise_clip
from tests.support.corpora import Publisher
from tests.support.mirror import Mirror

CLIPS = 3000
_SHRINK = 30  # a file holds a thirtieth of the duration that the JSON gives


@dataclass(frozen=True)
class ScaleModel:
    mirror: Mirror
    parts: dict[str, bytes]
    scratch: Path

    def start_download(self, root: Path, *options: str) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-m", "aac_datasets", "download", "wavcaps:freesound"]
        environment = {
            "AAC_DATASETS_MIRROR": self.mirror.url,
            "AAC_DATASETS_CACHE_DIR": f"{root}/c",
        }
        return subprocess.Popen(
            [*command, "--root", root, "--verbose", "0", *options],
            env=os.environ | environment,
            stdout=subprocess.DEVNULL,
        )


@contextmanager
def serve_scale_model(scratch: Path) -> Iterator[ScaleModel]:
    """Short and long clips in random order, which is the worst case for joining requests."""
    if not shutil.which("zip"):
        raise BenchmarkUnavailableError("it needs the zip program")
    seconds = np.random.default_rng(0).lognormal(np.log(14), 1.2, CLIPS).clip(1, 3000)
    durations = {str(number): float(each) for number, each in enumerate(seconds)}
    audio = {
        f"{id}.flac": make_noise_clip(id, each / _SHRINK, 32000, format="FLAC")
        for id, each in durations.items()
    }
    with Mirror() as mirror:
        publisher = Publisher(mirror, scratch / "manifests")
        publisher.wavcaps("freesound", durations, audio=audio, zip_options=["-fz", "-s", "1m"])
        yield ScaleModel(mirror, publisher.parts, scratch)
