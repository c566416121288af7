"""The job of the embedding benchmarks: real clips of mixed lengths, from files to embeddings.

The peer is CoNeTTE's own encoder, fed as its authors feed it: torchaudio's resampler, one clip at
a time. Each side runs in a fresh process and is timed from when its weights are loaded, with no
warm-up. So packing weights, compiling kernels and the check of fast precision all count. The
weights are synthetic, which does not change the work.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from aac_datasets.cache import EmbeddingCache
from aac_datasets.corpora.user_data import read_path
from benchmarks.harness import get_peer_python, get_real_data_directory, run_script
from tests.support.golden import write_convnext_checkpoint

# Every nth clip of each: 15 to 30 s at 44.1 kHz, Ogg of 5 s, speech, and digits of under a second.
_SOURCES = {"clotho/audio": 2, "esc10": 32, "librispeech": 12, "emodb": 17, "fsdd": 60}

_OURS = """
import json, pathlib, sys, time, torch
from aac_datasets.cache import embed_clips
from aac_datasets.corpora.user_data import read_path
from aac_datasets.encoders import load_encoder

weights, out, audio, device, precision = sys.argv[1:]
encoder = load_encoder(weights=weights, device=device, precision=precision)
start = time.perf_counter()
report = embed_clips(read_path(pathlib.Path(audio)), out, encoder)
assert report.embedded and not report.skipped and not report.already_cached
is_reduced = report.agreement and report.agreement.is_used
print(json.dumps([time.perf_counter() - start, encoder.arithmetic if is_reduced else "float32"]))
"""

_PEER = """
import functools, importlib.util, json, sys, time, types
import numpy, soundfile, torch, torchaudio

# The package's own __init__ imports its whole training stack.
package = types.ModuleType("conette")
package.__path__ = list(importlib.util.find_spec("conette").submodule_search_locations)
sys.modules["conette"] = package
from conette.nn.encoders.convnext import convnext_tiny

weights, out, listing, device = sys.argv[1:]
model = convnext_tiny(
    after_stem_dim=[252, 56], return_frame_outputs=True, return_clip_outputs=False
).eval()
state = torch.load(weights)["model"]
model.load_state_dict({key.replace("gamma", "scale_layer"): state[key] for key in state})
model.to(device)

@functools.cache
def get_resampler(rate):
    return torchaudio.transforms.Resample(rate, 32000).to(device)

@torch.inference_mode()
def embed(samples, rate):
    samples = get_resampler(rate)(samples[None].to(device))
    # The peer fails on a shorter clip.
    samples = torch.nn.functional.pad(samples, (0, max(0, 7360 - samples.shape[1])))
    lengths = torch.tensor([[samples.shape[1]]], device=device)
    return model(samples, lengths)["frame_embs"][0].T.cpu()

start = time.perf_counter()
for row, path in enumerate(json.load(open(listing))):
    samples, rate = soundfile.read(path, dtype="float32")
    numpy.save(f"{out}/{row}.npy", embed(torch.from_numpy(samples), rate).numpy())
print(time.perf_counter() - start)
"""


def list_mixed_clips() -> list[str]:
    tables = {name: read_path(get_real_data_directory() / name) for name in _SOURCES}
    return [path for name, n in _SOURCES.items() for path in tables[name].get_audio_paths()[::n]]


class EmbeddingJobs:
    """The `measure_` methods return the seconds of one run, and keep its output for `compare`."""

    def __init__(self, scratch: Path, clips: list[str], device: str = "cpu") -> None:
        self._scratch, self._device, self._weights = (
            scratch,
            device,
            write_convnext_checkpoint(scratch),
        )
        directory = Path(tempfile.mkdtemp(dir=scratch))
        for position, index in enumerate(np.random.default_rng(0).permutation(len(clips))):
            (directory / f"{position:05}{Path(clips[index]).suffix}").symlink_to(clips[index])
        self._table, self._listing = read_path(directory), directory.with_suffix(".json")
        self._listing.write_text(json.dumps(self._table.get_audio_paths()))
        self._outputs: dict[str, str] = {}
        self.arithmetic = ""  # of our last run

    def measure_ours(self, precision: str) -> float:
        arguments = (
            self._weights,
            self._create_output_directory(precision),
            self._table.root,
            self._device,
        )
        seconds, self.arithmetic = run_script(sys.executable, _OURS, *arguments, precision)
        return seconds

    def measure_peer(self) -> float:
        arguments = (
            self._weights,
            self._create_output_directory("peer"),
            self._listing,
            self._device,
        )
        return run_script(get_peer_python(), _PEER, *arguments)

    def compare(self, precision: str) -> tuple[float, dict[str, float]]:
        """Return the seconds of audio, and the difference between both sides' last embeddings."""
        cached = EmbeddingCache(self._outputs[precision]).bind(self._table)
        differences, cosines = [], []
        for row in range(len(cached)):
            ours = cached.read(row)
            theirs = torch.from_numpy(np.load(f"{self._outputs['peer']}/{row}.npy"))
            differences.append(float((ours - theirs).abs().max()))
            cosines.append(float(torch.cosine_similarity(ours, theirs).mean()))
        return float(cached.durations.sum()), {
            "clips": len(cached),
            "largest_difference": float(f"{max(differences):.2g}"),
            "lowest_cosine": round(min(cosines), 6),
        }

    def _create_output_directory(self, side: str) -> str:
        self._outputs[side] = tempfile.mkdtemp(dir=self._scratch)
        return self._outputs[side]
