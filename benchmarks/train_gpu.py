"""The 400 epochs of `dcase2024` on a GPU, with validation by loss and CIDEr-D after each.

The data is synthetic, with Clotho's numbers of clips, frames, words and captions. The time is that
of the entire `train` call on cached embeddings. The default runs in full. The baseline and the
variants run some epochs, and their times are scaled to the schedule.
"""

import os
import shutil
import time
from pathlib import Path
from typing import Any

import numpy as np

from aac_datasets import train
from aac_datasets.base.tables import write_csv
from aac_datasets.cache import embed
from aac_datasets.training import RunFolder
from benchmarks.gpu_session import Row, Session, initialize_device, profile_call, run_part
from benchmarks.harness import Result
from benchmarks.padded_training import measure_padded_training
from tests.support.caption_corpus import TINY_SETTINGS

SCHEDULE_EPOCHS = 400
_CLIP_COUNTS = {"train": 3839, "val": 1045, "test": 1045}
_WORD_COUNT, _TOPIC_COUNT, _DIM = 4370, 100, 768
_TIMED_EPOCHS, _WARMUP_EPOCHS, _PROFILED_EPOCHS = 12, 6, 3
_MAX_LOSS_DIFFERENCE = 0.02  # relative, of a variant's final validation loss to the first's
# `optimizer.precision`, and `AAC_DATASETS_CUDA_GRAPHS` unless it has its default.
_DEFAULT_VARIANT, _OTHER_VARIANTS = "auto", ("float32", "auto graphs=0")


def run(scratch: Path) -> Result:
    return run_part("train_gpu", "seconds", "s for the schedule", higher_is_better=False)


def measure(session: Session) -> None:
    """Record the baseline, the default's full run, each other variant, and a profile."""
    directory, device, is_small = session.scratch / "train", session.device, session.is_small
    if "failed" in session.measure("train_gpu data", 60, _write_data, directory, device, is_small):
        return

    def get_arguments(variant: str, epoch_count: int) -> tuple:
        return directory, device, variant, TINY_SETTINGS if is_small else {"epochs": epoch_count}

    row = session.measure("train_gpu baseline", 45, _measure_baseline, directory, device, is_small)
    baseline, first_loss = row.get("seconds", np.nan), None
    arguments = *get_arguments(_DEFAULT_VARIANT, SCHEDULE_EPOCHS), baseline, None
    session.measure("train_gpu", np.inf, _measure_ours, *arguments)
    for variant in _OTHER_VARIANTS[: 1 if is_small else None]:
        arguments = *get_arguments(variant, _TIMED_EPOCHS), baseline, first_loss
        row = session.measure(f"train_gpu {variant}", 45, _measure_ours, *arguments)
        first_loss = first_loss or row.get("val_loss")
    arguments = get_arguments(_DEFAULT_VARIANT, _PROFILED_EPOCHS)
    session.measure("train_gpu profile", 40, _profile_ours, *arguments)
    shutil.rmtree(directory)


def _write_data(directory: Path, device: str, is_small: bool) -> Row:
    """Write and cache the frames, and write five captions of 8 to 20 words for each clip.

    A clip's topic shifts its frames, and chooses half of its words. All follow Zipf's law.
    """
    directory.mkdir()
    random = np.random.default_rng(0)
    letters = np.array(list("bdfgklmnprstvz"))
    words = np.array(["a".join(row) for row in random.choice(letters, (_WORD_COUNT, 6))])
    cumulative = np.cumsum(1 / np.arange(1, _WORD_COUNT + 1))
    centers = random.standard_normal((_TOPIC_COUNT, _DIM), np.float32)

    def sample_caption(topic: int) -> str:
        length = min(20, 7 + random.geometric(0.23))
        ranks = np.searchsorted(cumulative, random.random(length) * cumulative[-1])
        shifts = (random.random(length) < 0.5) * topic * (_WORD_COUNT // _TOPIC_COUNT)
        return " ".join(words[(ranks + shifts) % _WORD_COUNT])

    for role, count in _CLIP_COUNTS.items():
        rows = []
        for index, topic in enumerate(random.integers(_TOPIC_COUNT, size=3 if is_small else count)):
            noise = random.standard_normal((random.integers(47, 95), _DIM), np.float32)
            np.save(directory / f"{role}-{index}.npy", centers[topic] + noise)
            rows.append([f"{role}-{index}.npy", *(sample_caption(topic) for _ in range(5))])
        header = ["file_name", *(f"caption_{number}" for number in range(1, 6))]
        write_csv(directory / f"{role}.csv", header, rows)
    options = {"encoder": "precomputed", "out": directory / "cache", "device": device}
    return {"clips": embed(*_get_tables(directory).values(), **options).embedded}


def _get_tables(directory: Path) -> dict[str, Path]:
    return {role: directory / f"{role}.csv" for role in _CLIP_COUNTS}


def _train_variant(directory: Path, device: str, variant: str, settings: dict[str, Any]) -> Path:
    precision, _, graph_setting = variant.partition(" graphs=")
    if graph_setting:
        os.environ["AAC_DATASETS_CUDA_GRAPHS"] = graph_setting
    overrides = {"precision": precision, "keep_overlap": [], "optional_metrics": [], **settings}
    options = {"encoder": "precomputed", "cache": directory / "cache", "root": directory}
    run_directory = directory / f"run-{os.getpid()}"
    options |= _get_tables(directory)
    train(run_directory, "dcase2024", settings=overrides, device=device, **options)
    return run_directory


def _measure_ours(
    directory: Path,
    device: str,
    variant: str,
    settings: dict[str, Any],
    baseline: float,
    expected_loss: float | None,
) -> Row:
    initialize_device(device)
    start = time.perf_counter()
    run_directory = _train_variant(directory, device, variant, settings)
    elapsed, log = time.perf_counter() - start, RunFolder.open(run_directory).log()
    steady = log[min(_WARMUP_EPOCHS, len(log) - 1) - 1 :]
    epoch_seconds = (steady[-1]["seconds"] - steady[0]["seconds"]) / (len(steady) - 1)
    seconds, loss = elapsed + (SCHEDULE_EPOCHS - len(log)) * epoch_seconds, log[-1]["val_loss"]
    row = {"seconds": round(seconds, 1), "ratio": round(baseline / seconds, 2)}
    if len(log) < SCHEDULE_EPOCHS:
        row["scaled_from_epochs"] = len(log)
    row |= {"epoch_ms": round(1000 * epoch_seconds)}
    row |= {"outside_epochs_s": round(elapsed - log[-1]["seconds"], 1), "val_loss": loss}
    if expected_loss and not abs(loss / expected_loss - 1) <= _MAX_LOSS_DIFFERENCE:
        row["failed"] = f"val_loss disagrees with that of {_OTHER_VARIANTS[0]}"
    return row


def _profile_ours(directory: Path, device: str, variant: str, settings: dict[str, Any]) -> Row:
    initialize_device(device)
    return profile_call(lambda: _train_variant(directory, device, variant, settings), device)


def _measure_baseline(directory: Path, device: str, is_small: bool) -> Row:
    initialize_device(device)
    tables, epoch_count = _get_tables(directory), 2 if is_small else 8
    start = time.perf_counter()
    times = measure_padded_training(tables["train"], tables["val"], device, epoch_count, is_small)
    epoch_seconds = float(np.median(times[1:]))
    seconds = time.perf_counter() - start + (SCHEDULE_EPOCHS - epoch_count) * epoch_seconds
    scaling = {"scaled_from_epochs": epoch_count, "epoch_ms": round(1000 * epoch_seconds)}
    return {"seconds": round(seconds, 1), **scaling}
