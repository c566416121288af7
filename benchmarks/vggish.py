"""Unpack the VGGish frames of the real data into `.npy` files, with caption tables."""

import csv
from pathlib import Path

import numpy as np

from aac_datasets.base.tables import write_exact_csv
from benchmarks.harness import get_real_data_directory

SPLITS = ("train", "val", "test")


def unpack_vggish(corpus: str, output_directory: Path) -> dict[str, Path]:
    """Write `<corpus>/<id>.npy` for each clip, and return the table of each of `SPLITS`.

    The arrays are the published uint8 values, of shape (seconds, 128). The tables have the columns
    `file_name`, `caption`, `source` and `source_id`. Existing tables are returned as they are.

    Args:
        corpus: `wavcaps` or `musiccaps`.
        output_directory: Receives the arrays' directory and `<corpus>_<split>.csv`.
    """
    tables = {split: output_directory / f"{corpus}_{split}.csv" for split in SPLITS}
    if all(path.exists() for path in tables.values()):
        return tables
    source_directory = get_real_data_directory() / "vggish"
    with (source_directory / f"{corpus}_captions.csv").open(newline="", encoding="utf-8") as file:
        clips = list(csv.DictReader(file))
    with np.load(source_directory / f"{corpus}_frames.npz") as archive:
        arrays = np.split(archive["frames"], archive["lengths"].cumsum()[:-1])
    (output_directory / corpus).mkdir(parents=True, exist_ok=True)
    rows: dict[str, list[list[str]]] = {split: [] for split in SPLITS}
    for clip, frames in zip(clips, arrays, strict=True):
        file_name = f"{corpus}/{clip['youtube_id']}.npy"
        np.save(output_directory / file_name, frames)
        rows[clip["split"]].append([file_name, clip["caption"], "youtube", clip["youtube_id"]])
    for split, path in tables.items():
        write_exact_csv(path, ["file_name", "caption", "source", "source_id"], rows[split])
    return tables
