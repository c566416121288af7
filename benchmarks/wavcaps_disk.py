"""Peak disk use for the clips of up to 30 s, against downloading, merging and extracting."""

import os
import subprocess
import zipfile
from contextlib import suppress
from pathlib import Path

from benchmarks.harness import Result
from benchmarks.wavcaps_mirror import CLIPS, ScaleModel, serve_scale_model


def _get_directory_size(directory: Path) -> int:
    sizes = {}  # by inode, so that a file that is renamed during the walk counts once
    for parent, _, names in os.walk(directory):
        for name in names:
            with suppress(FileNotFoundError):
                status = os.stat(f"{parent}/{name}")  # noqa: PTH116
                sizes[status.st_ino] = status.st_size
    return sum(sizes.values())


def _measure_ours(model: ScaleModel, name: str, *options: str) -> tuple[int, float]:
    """Return the peak bytes, sampled continuously, and their ratio to the final data."""
    root, peak = model.scratch / name, 0
    process = model.start_download(root, *options)
    while process.poll() is None:
        peak = max(peak, _get_directory_size(root))
    if process.returncode:
        raise RuntimeError("the download failed")
    peak = max(peak, _get_directory_size(root))
    data = [*root.rglob("*.flac"), *root.rglob("*_final.json")]
    return peak, round(peak / sum(path.stat().st_size for path in data), 3)


def _measure_baseline(model: ScaleModel) -> int:
    directory = model.scratch / "baseline"
    directory.mkdir()
    for name, content in model.parts.items():
        (directory / name).write_bytes(content)
    merge = ["zip", "-q", "-s", "0", "FreeSound.zip", "--out", "merged.zip"]
    subprocess.run(merge, cwd=directory, check=True, capture_output=True, stdin=subprocess.DEVNULL)
    with zipfile.ZipFile(directory / "merged.zip") as merged:
        merged.extractall(directory)
    if len(list(directory.rglob("*.flac"))) < CLIPS:
        raise RuntimeError("merging lost members")
    return _get_directory_size(directory)


def run(scratch: Path) -> Result:
    with serve_scale_model(scratch) as model:
        peak, over_final = _measure_ours(model, "short", "--max-duration", "30")
        details = {
            "over_final_data": over_final,
            "over_final_data_all_clips": _measure_ours(model, "all")[1],
        }
        model.mirror.ranges = False
        details["over_final_data_no_ranges"] = _measure_ours(
            model, "whole", "--max-duration", "30"
        )[1]
        return Result(peak / 1e6, _measure_baseline(model) / 1e6, "MB", details=details)
