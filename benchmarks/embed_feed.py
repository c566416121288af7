"""Real Clotho clips, from WAV and FLAC files to batches that are ready to send to an accelerator.

Ours is the whole embedding job up to the copy to the device, so it also hashes each file and its
samples; the device would resample. The baseline is a DataLoader with a worker per core, which
decodes, resamples and pads batches of the same duration. It is timed once its workers have started,
with torchaudio's resampler, which the published encoders need, and with soxr. The faster counts.
"""

import io
import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import soundfile
import torch

from aac_datasets.backends.runner import ACCELERATOR_BATCH_SECONDS, WaveformRunner
from aac_datasets.base.environment import get_cpu_count
from aac_datasets.cache import embed_clips
from aac_datasets.corpora.user_data import read_path
from aac_datasets.encoders import load_encoder
from benchmarks.harness import (
    CHECKOUT,
    Result,
    get_peer_python,
    get_real_data_directory,
    measure_seconds,
    run_script,
)
from tests.support.real_data import read_clotho_clips

# With 25 clips, five batches per core. The copies are separate files, so the CPU cache holds none.
_COPIES_PER_CORE, _ROUNDS = 4, 3
_RESAMPLERS = ("torchaudio", "soxr")

_OURS = """
import json, pathlib, sys
sys.path.insert(0, sys.argv[1])
from benchmarks.embed_feed import measure_job

rounds, *directories = json.loads(sys.argv[2])
print(json.dumps([min(measure_job(pathlib.Path(d)) for _ in range(rounds)) for d in directories]))
"""

_PEER = """
import json, pathlib, sys, time
import soundfile, soxr, torch, torchaudio

rounds, workers, batch_size, resamplers, *directories = json.loads(sys.argv[1])
sinc = torchaudio.transforms.Resample(44100, 32000)

class Clips(torch.utils.data.Dataset):
    def __init__(self, directory, resampler):
        self.paths, self.resampler = sorted(pathlib.Path(directory).iterdir()), resampler

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        samples, rate = soundfile.read(self.paths[index], dtype="float32")
        if self.resampler == "soxr":
            return torch.from_numpy(soxr.resample(samples, rate, 32000))
        return sinc(torch.from_numpy(samples))

def collate(clips):
    return torch.nn.utils.rnn.pad_sequence(clips, batch_first=True), [len(c) for c in clips]

def measure(clips):
    loader = torch.utils.data.DataLoader(
        clips, batch_size, num_workers=workers, collate_fn=collate, persistent_workers=True,
        multiprocessing_context="fork",
    )
    times = []
    for _ in range(rounds):  # the first also starts the workers
        start = time.perf_counter()
        assert sum(len(lengths) for _, lengths in loader) == len(clips)
        times.append(time.perf_counter() - start)
    return min(times)

print(json.dumps([{r: measure(Clips(d, r)) for r in resamplers} for d in directories]))
"""


class StagingRunner(WaveformRunner):
    """Prepares each batch as for an accelerator, but returns placeholder frames."""

    def __init__(self, sample_rate: int, dim: int) -> None:
        super().__init__(torch.device("cpu"), sample_rate)
        self.max_batch_cost, self.takes_sources = ACCELERATOR_BATCH_SECONDS * sample_rate, True
        self._frames = torch.zeros(1, dim).numpy()

    def _run_batch(self, encode, inputs, launcher):
        self._stage_inputs(inputs)
        return [self._frames] * len(inputs)


def measure_job(directory: Path) -> float:
    """Return the seconds that an embedding job of `directory` takes without its encoder."""
    encoder, table = load_encoder("logmel", device="cpu"), read_path(directory)
    encoder.batch_runner = StagingRunner(encoder.sample_rate, encoder.identity.dim)
    with tempfile.TemporaryDirectory(dir=directory.parent) as output_directory:
        reports = []
        seconds = measure_seconds(
            lambda: reports.append(embed_clips(table, output_directory, encoder))
        )
    assert reports[0].embedded == len(table)
    return seconds


def run(scratch: Path) -> Result:
    core_count, data = get_cpu_count(), get_real_data_directory()
    clips = [
        *(read_clotho_clips(data, "validation") | read_clotho_clips(data, "evaluation")).values()
    ]
    copy_count = _COPIES_PER_CORE * core_count
    directories = {name: scratch / name for name in ("wav", "flac")}
    for name, directory in directories.items():
        _write_copies(clips, directory, name, copy_count)
    mean_seconds = sum(soundfile.info(io.BytesIO(clip)).duration for clip in clips) / len(clips)
    audio_seconds = mean_seconds * len(clips) * copy_count
    paths = list(map(str, directories.values()))
    batch_size = round(ACCELERATOR_BATCH_SECONDS / mean_seconds)
    ours = run_script(sys.executable, _OURS, CHECKOUT, json.dumps([_ROUNDS, *paths]))
    peer_arguments = json.dumps([_ROUNDS, core_count, batch_size, _RESAMPLERS, *paths])
    peers = run_script(get_peer_python(), _PEER, peer_arguments)
    make_result = partial(Result, unit="s of audio per s", higher_is_better=True)
    results, details = [], {"cores": core_count, "clips": len(clips) * copy_count}
    for name, our_seconds, peer_seconds in zip(directories, ours, peers, strict=True):
        speeds = {key: round(audio_seconds / seconds) for key, seconds in peer_seconds.items()}
        results.append(make_result(audio_seconds / our_seconds, max(speeds.values())))
        details[name] = f"{results[-1]}; by resampler: {speeds}"
    worst = min(results, key=lambda result: result.ratio)
    return make_result(worst.ours, worst.baseline, details=details)


def _write_copies(wav_files: list[bytes], directory: Path, suffix: str, copy_count: int) -> None:
    directory.mkdir()
    for index, wav_file in enumerate(wav_files):
        output = io.BytesIO()
        soundfile.write(output, *soundfile.read(io.BytesIO(wav_file), dtype="int16"), format=suffix)
        for copy_index in range(copy_count):
            (directory / f"{copy_index:03}-{index:02}.{suffix}").write_bytes(output.getvalue())
