"""The copy of its encoder that a run stores, if that is local or tuned, so that it is portable."""

import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from aac_datasets.base.environment import expand_path
from aac_datasets.base.errors import MissingDataError
from aac_datasets.base.files import write_atomically
from aac_datasets.encoders import ENCODERS, EncoderIdentity, load_encoder
from aac_datasets.encoders.audioset import AudioSetEncoder
from aac_datasets.encoders.checkpoints import read_tensors
from aac_datasets.encoders.fusion import assign_weights
from aac_datasets.encoders.hub import HUB_PREFIX
from aac_datasets.encoders.loading import Weights
from aac_datasets.encoders.trainable import TrainableEncoder
from aac_datasets.training.checkpoints import StateDict, read_weights, write_weights
from aac_datasets.training.run_directory import RUN_FILE, WEIGHTS_FILE, RunFolder

# A snapshot is a file for a built-in encoder, and a directory for a Hugging Face encoder.
SNAPSHOT_FILE, SNAPSHOT_DIRECTORY = "encoder.safetensors", "encoder"
PARTS_DIRECTORY = "encoders"  # its subdirectories 0, 1, ... have the snapshots of fused encoders
PREPROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
# A run that trains its encoder has this fact from the start, and `encoder` once it is finished.
PRETRAINED_FACT = "pretrained_encoder"
TUNED_PREFIX = "tuned_encoder"  # of the encoder's tensors in such a run's checkpoints and weights
_HUB_CONFIG_FILE = "config.json"
_ENCODER_OPTIONS = re.compile(r"(?:,\w+=\w+)*\Z")


def save_encoder_snapshot(
    run: RunFolder, weights: Weights | tuple[Weights | None, ...] | None
) -> None:
    """Copy the encoder into `run` if it is local.

    `weights` is what `load_encoder` received, or a tuple of that for each fused encoder.
    """
    identity = EncoderIdentity.from_dict(run.facts["encoder"])
    names = [part.name for part in identity.parts or [identity]]
    part_weights: Sequence[Weights | None]
    if isinstance(weights, tuple):
        part_weights = weights
    else:
        part_weights = assign_weights(names, weights) if identity.parts else [weights]
    directories = list_snapshot_directories(run.path, identity)
    for directory, name, each in zip(directories, names, part_weights, strict=True):
        _save_snapshot(directory, split_encoder_name(name)[0], each)


def list_snapshot_directories(run_directory: Path, identity: EncoderIdentity) -> list[Path]:
    """Return the directory that holds any snapshot of `identity`, or of each of its parts."""
    indices = range(len(identity.parts))
    return [run_directory / PARTS_DIRECTORY / str(index) for index in indices] or [run_directory]


def _save_snapshot(directory: Path, base_name: str, weights: Weights | None) -> None:
    source_directory = Path(base_name.removeprefix(HUB_PREFIX))
    if weights is not None and base_name.partition("-")[0] in ENCODERS:
        if not (directory / SNAPSHOT_FILE).exists():
            state = weights if isinstance(weights, Mapping) else read_tensors(expand_path(weights))
            write_weights(directory / SNAPSHOT_FILE, {key: t.clone() for key, t in state.items()})
    elif base_name.startswith(HUB_PREFIX) and source_directory.is_absolute():
        _copy_hub_directory(source_directory, directory / SNAPSHOT_DIRECTORY)


def save_tuned_encoder(
    run: RunFolder, trainable: TrainableEncoder, pretrained: EncoderIdentity
) -> dict[str, Any]:
    """Store the whole tuned network as the snapshot of `run`, and record and return its identity.

    The identity has the hash of the new weights, and the training data label of `pretrained`.
    """
    if stored := run.facts.get("encoder"):
        return dict(stored)
    encoder, state = trainable.encoder, trainable.network.state_dict()
    options = split_encoder_name(pretrained.name)[1]
    if isinstance(encoder, AudioSetEncoder):
        write_weights(run.path / SNAPSHOT_FILE, state)
        tuned = load_encoder(encoder.family + options, weights=state, device="cpu")
    else:
        directory, network = run.path / SNAPSHOT_DIRECTORY, trainable.network
        write_weights(directory / WEIGHTS_FILE, state)
        assert encoder.model_directory is not None
        for path in (encoder.model_directory / name for name in PREPROCESSOR_FILES):
            if path.is_file():
                _copy_file(path, directory / path.name)
        with write_atomically(directory / _HUB_CONFIG_FILE) as temporary_path:
            network.config.to_json_file(temporary_path, use_diff=False)
        tuned = load_encoder(f"{HUB_PREFIX}{directory.absolute()}{options}", device="cpu")
    identity = replace(tuned.identity, training_data=pretrained.training_data).to_dict()
    run.write(RUN_FILE, replace(run, facts=run.facts | {"encoder": identity}).to_dict())
    return identity


def read_model_weights(run: RunFolder) -> StateDict:
    """Return the final weights of `run`, without those that its encoder's snapshot repeats."""
    weights = read_weights(run.weights_path)[0]
    if PRETRAINED_FACT in run.facts and "encoder" not in run.facts:
        raise MissingDataError(f"{run.path} has not stored its encoder. Run its command again.")
    return {name: weights[name] for name in weights if not name.startswith(f"{TUNED_PREFIX}.")}


def list_hub_weight_files(directory: Path) -> list[Path]:
    """Return the weight files of the transformers model in `directory`, in one format."""
    return [*directory.glob("model*.safetensors")] or [*directory.glob("pytorch_model*.bin")]


def _copy_hub_directory(source: Path, destination: Path) -> None:
    if (destination / _HUB_CONFIG_FILE).exists():
        return
    # The config is copied last, so its presence marks a complete copy.
    paths = [*list_hub_weight_files(source), *source.glob("*.json")]
    for path in sorted(paths, key=lambda path: path.name == _HUB_CONFIG_FILE):
        _copy_file(path, destination / path.name)


def _copy_file(source: Path, destination: Path) -> None:
    with write_atomically(destination) as temporary_path:
        shutil.copyfile(source, temporary_path)


def find_encoder_snapshot(run: RunFolder) -> tuple[str | None, Weights | None]:
    """Return the `encoder` and `weights` of the `EncoderReference` to the run's snapshot."""
    if run.facts["encoder"].get("parts"):
        return None, run.path
    return find_snapshot(run.path, run.facts["encoder"]["name"])


def find_snapshot(directory: Path, name: str) -> tuple[str | None, Weights | None]:
    """Return the `encoder` and `weights` of `reload_encoder` for any snapshot in `directory`."""
    path, model_directory = directory / SNAPSHOT_FILE, directory / SNAPSHOT_DIRECTORY
    if path.exists():
        return None, path
    if (model_directory / _HUB_CONFIG_FILE).exists():
        return f"{HUB_PREFIX}{model_directory.absolute()}{split_encoder_name(name)[1]}", None
    return None, None


def split_encoder_name(name: str) -> tuple[str, str]:
    """Split an encoder's `name` into its base name and its options, such as ",pool=4"."""
    base_name = _ENCODER_OPTIONS.sub("", name)
    return base_name, name.removeprefix(base_name)
