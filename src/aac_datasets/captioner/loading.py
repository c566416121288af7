"""Load the model that `--model` names."""

import logging
import os
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path

from aac_datasets.base.environment import PathLike, expand_path, resolve_root
from aac_datasets.base.errors import DataError, DownloadError, UsageError
from aac_datasets.captioner.export_format import (
    download_export,
    is_export,
    is_local_encoder_name,
    validate_export,
)
from aac_datasets.captioner.model import RUN_KIND, LoadedModel, Model
from aac_datasets.captioner.pretrained import load_conette, load_dcase2024
from aac_datasets.encoders.hub import HUB_PREFIX
from aac_datasets.fetch.hub import HubRevision, parse_hub_revision
from aac_datasets.recipes.caveats import UNLISTED_SUFFIX
from aac_datasets.recipes.encoder import resolve_weights_root
from aac_datasets.recipes.snapshots import find_encoder_snapshot, split_encoder_name
from aac_datasets.training.run_directory import RunFolder, is_run_directory
from aac_datasets.training.run_groups import find_run_directories, group_runs, name_runs

log = logging.getLogger(__name__)

PRETRAINED_MODELS = ("conette", "dcase2024")
_PRETRAINED_PREFIX = "published:"


def load_model(
    name: PathLike, root: PathLike | None = None, encoder_weights: PathLike | None = None
) -> LoadedModel:
    """Load a model onto the CPU.

    Args:
        name: A run directory, an export, its Hub id, or one of `PRETRAINED_MODELS`.
        root: The data directory. Pretrained models are downloaded once into `<root>/weights`.
        encoder_weights: A local copy of the encoder's checkpoint, which avoids its download.
    """
    if pretrained_name := parse_pretrained_name(name):
        if is_run_directory(expand_path(name)):
            raise UsageError(
                f"{name} is both a local run directory and a published model. "
                f"Write ./{name} or {_PRETRAINED_PREFIX}{pretrained_name}."
            )
        if pretrained_name == "conette":
            return load_conette(resolve_root(root))
        return load_dcase2024(resolve_root(root), encoder_weights)
    directory = _resolve_model_directory(name, resolve_root(root))
    manifest = validate_export(directory) if is_export(directory) else None
    run = RunFolder.open(directory, RUN_KIND)
    model, snapshot = Model.from_run(run), find_encoder_snapshot(run)
    if manifest is None:
        return LoadedModel(model, resolve_weights_root(run, root), *snapshot, run)
    parts = model.encoder.parts or [model.encoder]
    if any(is_local_encoder_name(split_encoder_name(part.name)[0]) for part in parts):
        raise DataError(
            f"The export {directory} names a local path as its encoder, so it is refused. "
            "Export it again."
        )
    trained_on = tuple(source + UNLISTED_SUFFIX for source in manifest.trained_on)
    return LoadedModel(model, resolve_root(root), *snapshot, run, trained_on)


def load_ensemble(
    names: PathLike | Sequence[PathLike],
    root: PathLike | None = None,
    encoder_weights: PathLike | None = None,
) -> list[LoadedModel]:
    """Load the models `names` onto the CPU. A directory of seeds stands for all of its runs.

    Raises:
        UsageError: The models do not read the same frames, or do not split words alike.
    """
    if isinstance(names, str) or not isinstance(names, Sequence):
        names = [names]
    if not (names := [member for name in names for member in _expand_seeds(name)]):
        raise UsageError("The list of models is empty. Give at least one.")
    first, *others = members = [load_model(name, root, encoder_weights) for name in names]
    for name, (model, *_) in zip(names[1:], others, strict=True):
        if not first.model.encoder.has_same_features(model.encoder):
            raise UsageError(
                f"The models of an ensemble need one encoder, but {names[0]} has "
                f"{first.model.encoder.name}, and {name} has {model.encoder.name} "
                f"({model.encoder.format_differences(first.model.encoder)}). Leave one out."
            )
        if set(model.vocabulary.character_scripts) != set(first.model.vocabulary.character_scripts):
            raise UsageError(
                f"{names[0]} and {name} split different scripts into characters, so their tokens "
                "cannot be averaged. Leave one out."
            )
    return members


def _expand_seeds(name: PathLike) -> list[PathLike]:
    """Return the runs in `name` if it is a directory of one configuration's seeds, else `name`."""
    if not (isinstance(name, str | os.PathLike) and name) or parse_pretrained_name(name):
        return [name]
    directory = expand_path(name)
    if is_run_directory(directory) or not (run_paths := find_run_directories(directory)):
        return [name]
    runs = name_runs([RunFolder.open(path, RUN_KIND) for path in run_paths])
    groups = list(group_runs(runs).values())
    paths: list[PathLike] = [runs[run_name].path for run_name in groups[0]]
    if len(groups) > 1:
        raise UsageError(
            f"{directory} has runs of {len(groups)} configurations. Give a run or a directory of "
            f"seeds inside it, such as {os.path.commonpath(paths)}, or repeat --model."
        )
    log.info("%s is an ensemble of %d run(s).", directory, len(paths))
    return paths


def parse_hub_model(name: PathLike, base_directory: Path = Path()) -> HubRevision | None:
    """Return the Hub model that the string `name` denotes, or None if it is a path.

    It is a path if it exists in `base_directory`. Without `hf:`, it is also a path if its first
    component is a directory there, so that a mistyped path is not sent to the Hub.
    """
    source = parse_hub_revision(name.removeprefix(HUB_PREFIX)) if isinstance(name, str) else None
    if source is None or os.path.lexists(base_directory / name):
        return None
    return None if (base_directory / Path(name).parts[0]).is_dir() else source


def _resolve_model_directory(name: PathLike, root: Path) -> Path:
    """Return the local directory `name`, or download the Hub model of that id under `root`."""
    if source := parse_hub_model(name):
        try:
            return download_export(source, root)
        except DownloadError as error:
            raise DownloadError(
                f"{name!r} is not a local directory, and no export of that id could be fetched "
                f"from the Hugging Face Hub. Check the path or the id; a private model needs "
                f"HF_TOKEN.\n{error}"
            ) from error
    advice = ""
    if isinstance(name, str | os.PathLike) and name:
        if (path := expand_path(name)).is_dir():
            return path
        siblings = [entry.name for entry in path.parent.glob("*/") if is_run_directory(entry)]
        if matches := get_close_matches(path.name, siblings, 1):
            advice = f" Did you mean {path.parent / matches[0]}?"
        elif parse_hub_revision(str(name)):
            advice = f" For a model on the Hugging Face Hub, write {HUB_PREFIX}{name}."
    raise UsageError(
        f"{str(name)!r} is neither a run directory nor a published model "
        f"({', '.join(PRETRAINED_MODELS)}, or a Hub id such as user/name).{advice}"
    )


def parse_pretrained_name(name: PathLike) -> str | None:
    """Return the entry of `PRETRAINED_MODELS` that the string `name` denotes, or None."""
    key = name.lower().removeprefix(_PRETRAINED_PREFIX) if isinstance(name, str) else None
    return key if key in PRETRAINED_MODELS else None
