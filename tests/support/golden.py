"""Generates the inputs of `tests/golden`: seeded noise, a test waveform and synthetic weights."""

import csv
import math
import zlib
from functools import cache
from pathlib import Path

import numpy as np
import torch

from aac_datasets.base.files import compute_checksum
from aac_datasets.base.manifests import get_manifest_directory, load_manifest
from aac_datasets.features import mel_config, mel_matrix

GOLDEN_DIRECTORY = Path(__file__).parents[1] / "golden"


def load_golden(name):
    with np.load(GOLDEN_DIRECTORY / f"{name}.npz") as arrays:
        return {key: torch.from_numpy(arrays[key]) for key in arrays}


def generate_noise(name, count):
    return 2 * np.random.Generator(np.random.PCG64(zlib.crc32(name.encode()))).random(count) - 1


def generate_waveform(count, rate=32_000, salt="golden"):
    """Return `count` samples of a modulated tone, a sweep and noise, with a silent interval."""
    t = np.arange(count) / rate
    tone = 0.3 * np.sin(2 * np.pi * 440 * t) * (0.5 + 0.5 * np.sin(2 * np.pi * 1.5 * t))
    sweep = 0.2 * np.sin(2 * np.pi * (100 * t + 6000 * t**2 / (count / rate)))
    samples = tone + sweep + 0.05 * generate_noise(f"{salt}:wave", count)
    samples[5 * count // 10 : 6 * count // 10] = 0
    return torch.from_numpy(samples).float()


def create_convnext_state(salt="golden"):
    """Return a ConvNeXt checkpoint. The dictionary is a copy, but its tensors are cached."""
    return dict(_create_state("convnext_tiny", "convnext", salt))


def create_cnn14_state(salt="golden"):
    return _create_state.__wrapped__("cnn14", "cnn14", salt)  # too large to cache


def write_convnext_checkpoint(directory):
    """Write those tensors into `directory` in the published format, once, and return the path."""
    path = directory / "golden_convnext.pth"
    if not path.exists():
        torch.save({"model": create_convnext_state()}, path)
    return path


def publish_checkpoint(publisher, name, path):
    """Serve the file `path` as the weights of encoder `name`, with a matching manifest."""
    entry = load_manifest("encoders")[name]
    text = (get_manifest_directory() / "encoders.toml").read_text()
    edited = text.replace(entry["checksum"], compute_checksum(path, "md5"))
    (publisher.manifests / "encoders.toml").write_text(edited)
    publisher.mirror.add(entry["url"], path)


@cache
def _create_state(architecture, front_end, salt):
    cycles = np.outer(np.arange(513), np.arange(1024)) / 1024
    dft = torch.from_numpy(np.exp(-2j * np.pi * cycles)[:, None]) * torch.hann_window(1024)
    state = {
        "spectrogram_extractor.stft.conv_real.weight": dft.real.float(),
        "spectrogram_extractor.stft.conv_imag.weight": dft.imag.float(),
        "logmel_extractor.melW": mel_matrix(mel_config(front_end)),
    }
    with (GOLDEN_DIRECTORY / f"{architecture}_state.tsv").open() as file:
        for row in csv.DictReader(file, delimiter="\t"):
            if row["shape"] == "scalar":
                state[row["key"]] = torch.tensor(0)
            elif row["key"] not in state:
                shape = [int(size) for size in row["shape"].split(",")]
                state[row["key"]] = generate_tensor(row["key"], shape, salt)
    return state


def generate_tensor(key, shape, salt):
    noise = generate_noise(f"{salt}:{key}", math.prod(shape)).reshape(shape)
    if key == "bn0.running_mean":
        values = -15 + 5 * noise
    elif key == "bn0.running_var":
        values = 150 + 50 * noise
    elif key.endswith("running_var"):
        values = 1 + 0.5 * noise
    elif key.endswith("gamma"):
        values = 0.5 + 0.25 * noise
    elif len(shape) == 1:
        values = 1 + 0.25 * noise if key.endswith("weight") else 0.1 * noise
    else:
        values = noise * math.sqrt(
            (6 if key.startswith("conv_block") else 3) / math.prod(shape[1:])
        )
    if ".dwconv." in key or key.startswith("downsample_layers.0.0."):
        values = values * 0.01  # makes the next norm's epsilon visible
    return torch.from_numpy(values).float()
