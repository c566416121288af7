"""Clips of two of six sounds each, as precomputed frames: a retrieval task that takes a second."""

import itertools
import zlib

import numpy as np

from aac_datasets import train
from aac_datasets.base.tables import write_exact_csv
from tests.support.text_models import save_text_model

SOUNDS = ("dog", "rain", "bell", "car", "bird", "door")
SOUND_PAIRS = list(itertools.combinations(SOUNDS, 2))
RETRIEVAL_SETTINGS = {"epochs": 4, "members": 2, "dim": 8, "width": 32, "frame_width": 16}
RETRIEVAL_SETTINGS |= {"word_width": 32}
RETRIEVAL_SETTINGS |= {"learning_rate": 0.02, "dropout": 0, "noise": 0, "temperature": 0.2}


def create_frames(sounds, random):
    """Return (frames, 6) values with a raised channel for each of `sounds`."""
    return random.normal(np.isin(SOUNDS, sounds), 0.1, (random.integers(2, 7), len(SOUNDS)))


def write_sound_clips(path, repeats=1):
    """Write `repeats` clips for each pair of sounds, and their table `path`, which is returned."""
    random, rows = np.random.default_rng(zlib.crc32(path.name.encode())), []
    (path.parent / path.stem).mkdir(parents=True, exist_ok=True)
    for index, (first, second) in itertools.product(range(repeats), SOUND_PAIRS):
        name = f"{path.stem}/{first}-{second}-{index}.npy"
        np.save(path.parent / name, create_frames([first, second], random))
        rows.append([name, f"{first} and {second}", f"{second} with {first}"])
    write_exact_csv(path, ["file_name", "caption_1", "caption_2"], rows)
    return path


def get_training_options(directory, **settings):
    """Return the keyword arguments of `train` for the data in `directory`, written if absent."""
    if not (directory / "train.csv").exists():
        save_text_model(directory / "bert", [*SOUNDS, "and", "with"])
        for name, repeats in {"train": 8, "val": 1, "test": 1}.items():
            write_sound_clips(directory / f"{name}.csv", repeats)
    return {
        "recipe": "retrieval",
        **{role: directory / f"{role}.csv" for role in ("train", "val", "test")},
        "encoder": "precomputed",
        "root": directory,
        "device": settings.pop("device", "cpu"),
        "settings": RETRIEVAL_SETTINGS | {"text_model": str(directory / "bert")} | settings,
    }


def train_retriever(directory, out, **settings):
    """Train the run `directory / out`, and return its `TrainResult`."""
    return train(directory / out, **get_training_options(directory, **settings))
