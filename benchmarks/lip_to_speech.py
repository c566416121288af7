"""Speech from the lips of GRID's speaker s1, against the same model on shuffled videos."""

import csv
import time
from pathlib import Path
from typing import Any

from aac_datasets.vision.lip_to_speech import evaluate, train
from benchmarks.harness import Result, get_real_data_directory

TARGETS = {"stoi": 0.47, "estoi": 0.25, "wer": 50}


def run(scratch: Path) -> Result:
    sets = write_tables(get_real_data_directory() / "vision/grid", scratch)
    start, cpu_start = time.perf_counter(), time.process_time()
    trained = train(scratch / "run", cropped=True, root=scratch, device="cpu", **sets)
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    (scores,) = trained.scores.values()
    control = evaluate(
        trained.folder, sets["test"], cropped=True, shuffle_videos=True, root=scratch, device="cpu"
    )
    details = {
        "clips": scores["clips"],
        "scores": _summarize(scores),
        "shuffled_videos": _summarize(control.scores),
        "targets": TARGETS,
        "caveats": scores["caveats"],
        "dropped_training_clips": trained.dropped,
        "parameters": trained.parameters.trainable,
        "training_minutes": round(trained.outcome.seconds / 60, 1),
        "minutes_with_decoding_and_scoring": round(seconds / 60, 1),
        "cpu_minutes_with_decoding_and_scoring": round(cpu_seconds / 60, 1),
    }
    return Result(scores["stoi"], control.scores["stoi"], "STOI", True, details, has_peer=False)


def write_tables(grid: Path, output_directory: Path) -> dict[str, Path]:
    """Write a table of the cropped clips of each split, and return them by role."""
    with (grid / "clips.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    paths = {}
    for role, split in {"train": "train", "val": "valid", "test": "test"}.items():
        clips = [
            (grid / "mouth" / row["speaker"] / f"{row['id']}.mp4", row["text"])
            for row in rows
            if row["split"] == split
        ]
        paths[role] = output_directory / f"{role}.csv"
        with paths[role].open("w", newline="") as file:
            csv.writer(file).writerows([("file_name", "caption"), *clips])
    return paths


def _summarize(scores: dict[str, Any]) -> dict[str, str]:
    return {
        name: f"{scores[name]:.3f} ({low:.3f} to {high:.3f})"
        for name, (low, high) in scores["intervals"].items()
    }
