"""Low and high tones with template-made captions: a task that a model learns in a second."""

import zlib

import numpy as np
import soundfile

from aac_datasets.base.tables import write_exact_csv

TINY_SETTINGS = {
    "epochs": 3,
    "width": 16,
    "heads": 2,
    "layers": 1,
    "feedforward": 16,
    "batch_size": 4,
}
TINY_SETTINGS |= {"max_tokens": 6}
CAPTION_TEMPLATES = {"plain": "a {} tone", "wordy": "there sounds something {} here"}


def to_set_arguments(settings):
    """Return the command-line arguments that apply `settings`."""
    return ["--set", *(f"{key}={value}" for key, value in settings.items())]


def write_clips(path, count, tasks=(), words=("low", "high")):
    """Write `count` alternately low and high tones, and their CSV file `path`, which is returned.

    `words` name the two pitches. With `tasks`, keys of `CAPTION_TEMPLATES`, each clip has a row per
    task.
    """
    random, rows = np.random.default_rng(zlib.crc32(path.name.encode())), []
    for index in range(count):
        name = f"{path.stem}-{index}.wav"
        time = np.arange(int(random.uniform(0.4, 1.5) * 32000)) / 32000
        tone = np.sin(2 * np.pi * (200, 4000)[index % 2] * random.uniform(0.97, 1.03) * time)
        soundfile.write(path.parent / name, 0.3 * tone + random.normal(0, 0.01, len(time)), 32000)
        for task in tasks or ["plain"]:
            rows.append([name, CAPTION_TEMPLATES[task].format(words[index % 2]), task])
    header = ["file_name", "caption", "task"] if tasks else ["file_name", "caption"]
    write_exact_csv(path, header, (row[: len(header)] for row in rows))
    return path


def write_feature_clips(path, count, dim=8):
    """Like `write_clips`, with a `.npy` array of (frames, `dim`) in place of each tone."""
    random, rows = np.random.default_rng(zlib.crc32(path.name.encode())), []
    for index in range(count):
        name = f"{path.stem}-{index}.npy"
        frames = random.normal((-1, 1)[index % 2], 0.3, (random.integers(3, 9), dim))
        np.save(path.parent / name, frames.astype(np.float32))
        rows.append([name, CAPTION_TEMPLATES["plain"].format(("low", "high")[index % 2])])
    write_exact_csv(path, ["file_name", "caption"], rows)
    return path
