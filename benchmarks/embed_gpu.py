"""ConvNeXt embeddings of 50 hours of WAV files with Clotho's format and lengths, on a GPU.

The baseline is the plain module under bfloat16 autocast, on padded batches of similar length,
behind a DataLoader whose workers decode and resample with soxr. It saves an array per clip. Each
side is a fresh process, timed from when its weights are loaded and its CUDA context exists.
"""

import os
import shutil
import time
from pathlib import Path

import numpy as np
import soundfile
import soxr
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

from aac_datasets.base.environment import get_cpu_count
from aac_datasets.cache import EmbeddingCache, embed_clips
from aac_datasets.corpora.user_data import read_path
from aac_datasets.encoders import load_encoder
from benchmarks.gpu_session import Row, Session, initialize_device, profile_call, run_part
from benchmarks.harness import Result
from tests.support.golden import write_convnext_checkpoint

_FILE_RATE, _MODEL_RATE = 44_100, 32_000
_DISTINCT_FILES, _CLIP_COUNT, _PROFILED_CLIPS = 256, 8000, 400
_BASELINE_BATCH_SIZE = 32
_COMPARED_CLIPS = 4
_MIN_COSINES = {"fast": 0.999, "float32": 0.999999}
_TIMEOUT_SECONDS = 60


def run(scratch: Path) -> Result:
    return run_part("embed_gpu", "real_time", "s of audio per s", higher_is_better=True)


def measure(session: Session) -> None:
    """Record the baseline, each variant and a profile. Float32 gets a quarter of the clips."""
    directory, device = session.scratch / "embed", session.device
    if "failed" in session.measure("embed_gpu data", 60, _write_data, directory, session.is_small):
        return
    counts = (2, 1, 1) if session.is_small else (_CLIP_COUNT, _CLIP_COUNT // 4, _PROFILED_CLIPS)
    job = _TIMEOUT_SECONDS, _measure_baseline, directory, device, counts[0]
    baseline = session.measure("embed_gpu baseline", *job).get("real_time", np.nan)
    variants = [("embed_gpu", "fast", counts[0], True)]
    variants.append(("embed_gpu float32", "float32", counts[1], True))
    if not session.is_small:
        # The first row compiles the Triton kernel, and the later ones find it cached.
        variants.insert(0, ("embed_gpu first use", "fast", counts[0], True))
        variants.append(("embed_gpu without Triton", "fast", counts[0], False))
    for name, precision, count, uses_triton in variants:
        arguments = directory, device, count, precision, baseline, uses_triton
        session.measure(name, _TIMEOUT_SECONDS, _measure_ours, *arguments)
    session.measure("embed_gpu profile", 30, _profile_ours, directory, device, counts[2])
    shutil.rmtree(directory)


def _write_data(directory: Path, is_small: bool) -> Row:
    """Write the weights, and tones in noise."""
    (directory / "audio").mkdir(parents=True)
    write_convnext_checkpoint(directory)
    random = np.random.default_rng(0)
    durations = random.uniform(0.3, 0.5, 2) if is_small else random.uniform(15, 30, _DISTINCT_FILES)
    for index, seconds in enumerate(durations):
        times = np.arange(int(seconds * _FILE_RATE), dtype=np.float32) / _FILE_RATE
        samples = 0.2 * np.sin(random.uniform(500, 20_000) * times)
        samples += 0.05 * random.standard_normal(len(times), np.float32)
        soundfile.write(directory / "audio" / f"{index:03}.wav", samples, _FILE_RATE, "PCM_16")
    return {"files": len(durations), "mean_seconds": round(float(durations.mean()), 1)}


def _link_clips(directory: Path, name: str, count: int) -> Path:
    """Return a new directory of `count` links to the files. Each link is read and computed."""
    files, links = sorted((directory / "audio").iterdir()), directory / name
    links.mkdir()
    for index in range(count):
        (links / f"{index:05}.wav").hardlink_to(files[index % len(files)])
    return links


def _load_encoder(directory: Path, device: str, precision: str = "float32"):
    initialize_device(device)
    weights = write_convnext_checkpoint(directory)
    return load_encoder(weights=weights, device=device, precision=precision)


def _measure_ours(
    directory: Path, device: str, count: int, precision: str, baseline: float, uses_triton: bool
) -> Row:
    # This process runs no other measurement.
    os.environ["AAC_DATASETS_TRITON"] = str(int(uses_triton))
    os.environ["TRITON_CACHE_DIR"] = str(directory / "triton")
    links, cache = _link_clips(directory, str(os.getpid()), count), directory / "cache"
    shutil.rmtree(cache, ignore_errors=True)
    encoder = _load_encoder(directory, device, precision)
    start = time.perf_counter()
    report = embed_clips(table := read_path(links), cache, encoder)
    real_time = report.audio_seconds / (time.perf_counter() - start)
    assert report.embedded == count, report
    reference, cached = _load_encoder(directory, "cpu"), EmbeddingCache(cache).bind(table)
    cosines = [
        torch.cosine_similarity(
            cached.read(row).double(), reference.embed_file(table.get_audio_paths()[row]).double()
        ).mean()
        for row in range(0, count, max(2, count // _COMPARED_CLIPS + 1))
    ]
    cosine, is_fast = float(min(cosines)), report.agreement and report.agreement.is_used
    return {
        "real_time": round(real_time, 1),
        "ratio": round(real_time / baseline, 2),
        "clips": count,
        "arithmetic": encoder.arithmetic if is_fast else "float32",
        "cosine_to_cpu": f"{cosine:.8f}",
    } | ({} if cosine >= _MIN_COSINES[precision] else {"failed": "it disagrees with the CPU"})


def _profile_ours(directory: Path, device: str, count: int) -> Row:
    table, encoder = (
        read_path(_link_clips(directory, "profile", count)),
        _load_encoder(directory, device, "fast"),
    )
    return profile_call(lambda: embed_clips(table, directory / "profile-cache", encoder), device)


class _ResampledClips(Dataset):
    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> torch.Tensor:
        samples, rate = soundfile.read(self.paths[index], dtype="float32")
        return torch.from_numpy(soxr.resample(samples, rate, _MODEL_RATE))


def _pad_clips(clips: list[torch.Tensor]) -> tuple[torch.Tensor, list[int]]:
    """Pad to whole seconds, so that cuDNN and cuFFT plan few shapes."""
    padded = pad_sequence(clips, batch_first=True)
    padded = torch.nn.functional.pad(padded, (0, -padded.shape[1] % _MODEL_RATE))
    return padded, [len(clip) for clip in clips]


@torch.inference_mode()
def _measure_baseline(directory: Path, device: str, count: int) -> Row:
    links = _link_clips(directory, "baseline", count)
    network = _load_encoder(directory, device).network.to(memory_format=torch.channels_last)
    start, sample_count = time.perf_counter(), 0
    paths = sorted(links.iterdir(), key=lambda path: path.stat().st_size)
    loader = DataLoader(
        _ResampledClips(paths),
        _BASELINE_BATCH_SIZE,
        num_workers=max(1, get_cpu_count() - 2),
        collate_fn=_pad_clips,
        pin_memory=device == "cuda",
        multiprocessing_context="fork",
    )
    outputs = (path.with_suffix(".npy") for path in paths)
    for waveforms, lengths in loader:
        with torch.autocast(device, torch.bfloat16):
            frames = network(waveforms.to(device, non_blocking=True))
        for clip, length in zip(frames.float().contiguous().cpu(), lengths, strict=True):
            np.save(next(outputs), clip[: (length // 320 + 9) // 32].numpy())
        sample_count += sum(lengths)
    real_time = sample_count / _MODEL_RATE / (time.perf_counter() - start)
    return {"real_time": round(real_time, 1), "clips": count}
