"""Train several runs: one recipe with several seeds, or a grid of settings."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from aac_datasets.base.config import validate_overrides
from aac_datasets.base.environment import PathLike, expand_path
from aac_datasets.base.errors import UsageError
from aac_datasets.recipes.api import collect_overrides, create_request, prepare_runs
from aac_datasets.recipes.files import find_system
from aac_datasets.recipes.runs import RunRequest, check_cache_location
from aac_datasets.recipes.settings import BaseRecipe
from aac_datasets.training.grid import Grid, expand_grid, normalize_grid
from aac_datasets.training.sweep import (
    get_seed_directories,
    get_sweep_directories,
    run_seed_sweep,
    run_sweep,
)

RECIPE_KEY = "recipe"  # a sweep may vary it, although it is not a setting


def train_seeds(
    out: PathLike, seeds: Sequence[int], recipe: PathLike = "default", **options: Any
) -> dict[str, Any]:
    """Train a run per seed, and return the content of `out/summary.json`.

    Args:
        out: Receives a `seed-N` run for each seed.
        seeds: Two or more distinct, non-negative seeds.
        recipe: As for `train`.
        **options: The keyword arguments of `train`.
    """
    root, device = options.pop("root", None), options.pop("device", "auto")
    output_directory, overrides = expand_path(out), collect_overrides(**options)
    requests = [
        create_request(path, recipe, overrides | {"seed": seed})
        for path, seed in zip(get_seed_directories(output_directory, seeds), seeds, strict=True)
    ]
    with prepare_runs(requests, options.get("encoder"), root, device) as (runs, ranks):
        return run_seed_sweep(
            output_directory, seeds, lambda path, _: runs.train(path).scores, ranks
        )


def train_sweep(
    out: PathLike,
    sweep: Grid,
    recipe: PathLike = "default",
    *,
    seeds: Sequence[int] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Train every combination of settings with every seed, and rank them by validation score.

    Every run is validated before the first one trains. Repeating the call resumes the sweep, also
    with further values or seeds. A run that diverges is recorded, and the others continue.

    Args:
        out: Receives a run `<setting=value,...>/seed-N` for each combination and seed.
        sweep: The values to try, by setting, such as `{"learning_rate": [1e-3, 3e-3]}`. Each
            value of a list setting is a list: `{"train": [["a.csv"], ["a.csv", "b.csv"]]}`.
            The key `recipe` varies the recipe.
        recipe: As for `train`.
        seeds: Distinct, non-negative seeds. The default is the recipe's seed.
        **options: The keyword arguments of `train`, which apply to every run.

    Returns:
        The content of `out/summary.json`, which covers all runs under `out`. `best` is the name
        of the best entry of `groups`.
    """
    root, device = options.pop("root", None), options.pop("device", "auto")
    requests = plan_sweep(out, sweep, recipe, seeds, collect_overrides(**options))
    with prepare_runs(requests, options.get("encoder"), root, device) as (runs, ranks):
        directories = [request.directory for request in requests]
        return run_sweep(expand_path(out), directories, runs.train, ranks)


def plan_sweep(
    out: PathLike,
    sweep: Grid,
    recipe: PathLike,
    seeds: Sequence[int] | None,
    overrides: Mapping[str, Any],
) -> list[RunRequest]:
    """Validate the settings of `train_sweep`, and return its runs. Reads no data."""
    recipe_class = find_recipe_class(recipe, sweep)
    output_directory, grid = expand_path(out), normalize_grid(recipe_class, sweep, [RECIPE_KEY])
    fixed_settings = validate_overrides(recipe_class, overrides, "settings")
    if repeated := [key for key in grid if key in fixed_settings]:
        raise UsageError(f"{repeated[0]} is both swept and given one value. Remove one of the two.")
    for key, values in grid.items():  # Datasets and DataFrames become SPECs
        grid[key] = [collect_overrides(settings={key: value})[key] for value in values]
    requests = []
    for name, combination in expand_grid(recipe_class, grid, [RECIPE_KEY]).items():
        recipe_name = combination.pop(RECIPE_KEY, recipe)
        try:
            request = create_request(output_directory, recipe_name, {**overrides, **combination})
        except UsageError as error:
            raise UsageError(f"{name}: {error}") from None
        check_cache_location(request.recipe, output_directory)
        run_seeds = [request.recipe.seed] if seeds is None else list(seeds)
        directories = get_sweep_directories(output_directory, name, run_seeds)
        requests += [
            replace(request, directory=directory, recipe=replace(request.recipe, seed=int(seed)))
            for directory, seed in zip(directories, run_seeds, strict=True)
        ]
    # By seed, so that an interrupted sweep has tried as many combinations as possible.
    return sorted(requests, key=lambda request: request.recipe.seed)


def find_recipe_class(recipe: PathLike, sweep: Grid) -> type[BaseRecipe]:
    """Return the settings class of `recipe`, or of the recipes among which `sweep` varies."""
    swept = sweep.get(RECIPE_KEY) if isinstance(sweep, Mapping) else None
    systems = set(
        map(find_system, swept if swept and isinstance(swept, list | tuple) else [recipe])
    )
    if len(systems) > 1:
        raise UsageError(f"The recipes {swept} train different systems, which cannot be ranked.")
    return systems.pop().load_runs_class().recipe_class
