"""`aac-datasets train` as a Python call."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from aac_datasets.base.environment import PathLike, expand_path
from aac_datasets.encoders import Encoder
from aac_datasets.recipes.files import find_system, load_recipe
from aac_datasets.recipes.runs import PreparedRuns, RunRequest, TrainResult
from aac_datasets.selection.in_memory import ClipSpec, is_in_memory
from aac_datasets.selection.spec import Specs, format_specs, resolve_spec_root
from aac_datasets.training import Ranks, joined_ranks
from aac_datasets.training.errors import translate_memory_errors


def train(
    out: PathLike,
    recipe: PathLike = "default",
    *,
    train: Specs | None = None,
    val: Specs | None = None,
    test: Specs | None = None,
    encoder: str | Encoder | None = None,
    weights: PathLike | None = None,
    cache: PathLike | None = None,
    init: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    root: PathLike | None = None,
    device: str | torch.device = "auto",
) -> TrainResult:
    """Embed the uncached clips, train a model, keep its best weights and score the test sets.

    Repeating the call resumes the run. An argument that is None keeps the recipe's value.

    Args:
        out: The run's directory.
        recipe: The name of a packaged recipe, or a TOML file.
        train: SPECs of the training sets. A SPEC may be a Dataset or a DataFrame.
        val: SPECs of the validation sets, which select the checkpoints. Without any, the
            setting `val_fraction` of the first training set is held out, by source.
        test: SPECs of the test sets. Without any, the validation sets are scored.
        encoder: An encoder's name, or a loaded `Encoder`.
        weights: A local checkpoint of the encoder.
        cache: The embedding cache's directory. The default is under `root` or, without
            `encoder` and `init`, the `embeddings` of the training Datasets.
        init: A run or a published model to fine-tune.
        settings: Overrides of the recipe, as for `--set`, such as `{"epochs": 10}`.
        root: The data root. The default is that of a corpus's Dataset, else `AAC_DATASETS_ROOT`,
            else the working directory.
        device: A torch device, or `auto`.
    """
    overrides = collect_overrides(train, val, test, encoder, weights, cache, init, settings)
    request = create_request(expand_path(out), recipe, overrides)
    with prepare_runs([request], encoder, root, device) as (runs, _):
        return runs.train(request.directory)


def create_request(directory: Path, recipe: PathLike, overrides: Mapping[str, Any]) -> RunRequest:
    """Load and validate the recipe of the run `directory`. See `collect_overrides`."""
    config, clip_specs = load_recipe(recipe, overrides), _find_clip_specs(overrides)
    caches = {spec.clips.cache for spec in clip_specs if spec in config.data.train} - {None}
    if len(caches) == 1 and not (config.cache or config.encoder or config.init):
        config = replace(config, cache=caches.pop())  # the `embeddings=` of the training Datasets
    return RunRequest(directory, config, str(recipe), overrides, clip_specs)


@contextmanager
def prepare_runs(
    requests: Sequence[RunRequest],
    encoder: str | Encoder | None,
    root: PathLike | None,
    device: str | torch.device,
) -> Iterator[tuple[PreparedRuns[Any, Any], Ranks]]:
    """Join the process group and validate `requests`. The other arguments are those of `train`."""
    loaded_encoder = encoder if isinstance(encoder, Encoder) else None
    data_root = resolve_spec_root(root, [spec for each in requests for spec in each.clip_specs])
    runs_class = find_system(requests[0].recipe_name).load_runs_class()
    with joined_ranks(device) as ranks, translate_memory_errors():
        yield runs_class(requests, loaded_encoder, data_root, ranks), ranks


def collect_overrides(
    train: Specs | None = None,
    val: Specs | None = None,
    test: Specs | None = None,
    encoder: str | Encoder | None = None,
    weights: PathLike | None = None,
    cache: PathLike | None = None,
    init: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Merge these arguments of `train` into overrides of a recipe."""
    encoder_name = encoder.identity.name if isinstance(encoder, Encoder) else encoder
    return _convert_datasets(settings or {}) | convert_arguments_to_settings(
        train, val, test, encoder=encoder_name, weights=weights, cache=cache, init=init
    )


def convert_arguments_to_settings(
    train: Specs | None, val: Specs | None, test: Specs | None, **others: PathLike | None
) -> dict[str, Any]:
    """Convert the arguments of `train` that are not None to overrides of a recipe."""
    settings: dict[str, Any] = {name: value for name, value in others.items() if value is not None}
    for role, specs in {"train": train, "val": val, "test": test}.items():
        if specs is not None:
            settings[f"data.{role}"] = format_specs(specs)
    return settings


def _convert_datasets(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` with SPECs in place of its Datasets and DataFrames."""
    converted = dict(settings)
    for key, value in settings.items():
        if isinstance(value, Mapping):
            converted[key] = _convert_datasets(value)
        elif any(map(is_in_memory, value if isinstance(value, list | tuple) else [value])):
            converted[key] = format_specs(value, "ids" if key.endswith("exclude") else "audio")
    return converted


def _find_clip_specs(value: object) -> list[ClipSpec]:
    """Return the in-memory SPECs in nested settings. A recipe keeps only their names."""
    if isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        return [spec for item in items for spec in _find_clip_specs(item)]
    return [value] if isinstance(value, ClipSpec) else []
