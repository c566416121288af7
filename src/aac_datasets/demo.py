"""A small synthetic corpus in Clotho's format, served on loopback so that the demo is offline."""

import os
import tempfile
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import product
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import py7zr
import soundfile
from numpy.typing import NDArray

from aac_datasets.base.files import compute_checksum
from aac_datasets.base.tables import write_csv

_SAMPLE_RATE = 44100
_PITCHES = {"low": 150, "middle": 600, "high": 2400}
_SOUNDS = ("tone", "buzz", "hiss")
_CAPTIONS = (
    "A {pitch} {sound} swells and fades.",
    "A {pitch} {sound} comes and goes.",
    "A {pitch} {sound} swells and fades away.",
    "There is a {pitch} {sound}.",
    "Something makes a {pitch} {sound}.",
)
# Each subset's directory name, and its number of clips per (pitch, sound) pair.
_SUBSETS = {"dev": ("development", 5), "val": ("validation", 1), "eval": ("evaluation", 2)}
_MANIFEST = f"""
name = "The synthetic corpus"
homepage = ""
licence = "Made by this program; free to use."
citation = ""
versions = ["v2.1"]
default_version = "v2.1"
default_subsets = {list(_SUBSETS)}
audio_from = "whole archives"
sample_rate = {_SAMPLE_RATE}
"""
_PATH_TEMPLATES = {
    "captions": "clotho_csv_files/clotho_captions_{}.csv",
    "metadata": "clotho_csv_files/clotho_metadata_{}.csv",
    "audio": "archives/clotho_audio_{}.7z",
}


@contextmanager
def serve_synthetic_clotho() -> Iterator[None]:
    """In the block, redirect Clotho downloads to synthetic clips with templated captions."""
    with tempfile.TemporaryDirectory(prefix="aac_datasets-") as temporary_directory:
        host_directory, rng = Path(temporary_directory, "demo.invalid"), np.random.default_rng(0)
        host_directory.mkdir()
        entries = [_write_subset(host_directory, subset, rng) for subset in _SUBSETS]
        Path(temporary_directory, "clotho.toml").write_text(
            _MANIFEST + "".join(entries), encoding="utf-8"
        )
        with ThreadingHTTPServer(
            ("127.0.0.1", 0), partial(_QuietHandler, directory=temporary_directory)
        ) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            variables = {
                "AAC_DATASETS_MIRROR": f"http://127.0.0.1:{server.server_port}",
                "AAC_DATASETS_MANIFESTS": temporary_directory,
                "no_proxy": "127.0.0.1",
            }
            try:
                with patch.dict(os.environ, variables):
                    yield
            finally:
                server.shutdown()


def _write_subset(host_directory: Path, subset: str, rng: np.random.Generator) -> str:
    """Write the files of `subset` to `host_directory`, and return its manifest entries."""
    (directory_name, clip_count), clip_path = _SUBSETS[subset], host_directory / "clip.wav"
    relative_paths = {
        role: relative_path.format(directory_name)
        for role, relative_path in _PATH_TEMPLATES.items()
    }
    paths = {
        role: host_directory / Path(relative_path).name
        for role, relative_path in relative_paths.items()
    }
    captions = {}
    with py7zr.SevenZipFile(paths["audio"], "w", filters=[{"id": py7zr.FILTER_DEFLATE}]) as archive:
        for pitch, sound, index in product(_PITCHES, _SOUNDS, range(clip_count)):
            name = f"{pitch} {sound} {subset} {index}.wav"
            soundfile.write(clip_path, _synthesize_clip(sound, _PITCHES[pitch], rng), _SAMPLE_RATE)
            archive.write(clip_path, f"{directory_name}/{name}")
            captions[name] = [text.format(pitch=pitch, sound=sound) for text in _CAPTIONS]
    header = ["file_name", *(f"caption_{number}" for number in range(1, 6))]
    write_csv(paths["captions"], header, ([name, *texts] for name, texts in captions.items()))
    ids = ([name, "synthetic", zlib.crc32(name.encode())] for name in captions)
    write_csv(paths["metadata"], ["file_name", "keywords", "sound_id"], ids)
    file_entries = (
        f'[[files]]\nrole = "{role}"\nsubsets = ["{subset}"]\n'
        f'path = "CLOTHO_v2.1/{relative_paths[role]}"\nurl = "https://{host_directory.name}/{path.name}"\n'
        f'size = {path.stat().st_size}\nchecksum = "{compute_checksum(path, "md5")}"\n'
        for role, path in paths.items()
    )
    subset_entry = (
        f'[subsets.{subset}]\naudio_folder = "CLOTHO_v2.1/clotho_audio_files/{directory_name}"\n'
    )
    return subset_entry + "".join(file_entries)


def _synthesize_clip(sound: str, pitch: float, rng: np.random.Generator) -> NDArray[np.float64]:
    time = np.arange(int(rng.uniform(1, 3) * _SAMPLE_RATE)) / _SAMPLE_RATE
    cycles = pitch * rng.uniform(0.9, 1.1) * time
    noise = rng.normal(0, 1, len(time))
    if sound == "hiss":  # an octave of noise around the pitch
        is_in_band = abs(np.fft.rfftfreq(len(time), 1 / _SAMPLE_RATE) / pitch - 1) < 1 / 3
        waveform = np.fft.irfft(np.fft.rfft(noise) * is_in_band, len(time))
    else:
        waveform = np.sin(2 * np.pi * cycles) if sound == "tone" else cycles % 1 - 0.5
    envelope = np.sin(np.pi * rng.uniform(1, 4) * time) ** 2
    samples: NDArray[np.float64] = rng.uniform(0.3, 0.6) * envelope * waveform / abs(waveform).max()
    return samples + 0.002 * noise


class _QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, format: str, *args: Any) -> None:
        """Suppress the request log, since the download shows its progress."""
