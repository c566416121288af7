"""Load a recipe in layers: the recipe that it extends, its own file, then the user's overrides."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from aac_datasets.base.config import (
    read_toml,
    replace_fields,
    validate_overrides,
)
from aac_datasets.base.environment import PathLike, expand_path
from aac_datasets.base.errors import UsageError
from aac_datasets.encoders.fusion import PART_SEPARATOR, split_names
from aac_datasets.encoders.hub import HUB_PREFIX
from aac_datasets.recipes.settings import BaseRecipe
from aac_datasets.recipes.systems import SYSTEMS, System, list_recipe_names
from aac_datasets.selection.spec import split_spec

_SPEC_SETTINGS = tuple(
    f"data.{name}"
    for name in ("train", "val", "test", "balance", "keep_overlap", "never_overlap", "exclude")
)


def load_recipe(recipe: PathLike = "default", settings: Mapping[str, Any] | None = None) -> Any:
    """Load and validate a recipe. The result is an instance of its system's recipe class.

    Args:
        recipe: The name of a packaged recipe, or a TOML file.
        settings: Overrides by setting name, such as `{"epochs": 10, "search.beam": 2}`.
    """
    system, layers = _read_layers(_find_recipe_file(recipe, Path()), ())
    recipe_class = system.load_runs_class().recipe_class
    overrides = validate_overrides(recipe_class, settings or {}, "settings")
    result = recipe_class()
    for path, content in layers:
        layer = validate_overrides(recipe_class, content, str(path))
        rebased = {key: _rebase_paths(result, path.parent, key, layer[key]) for key in layer}
        result = _apply_layer(result, rebased)
    result = _apply_layer(result, overrides)
    result.validate(overrides)
    return result


def find_system(recipe: PathLike) -> System:
    """Return the system of the packaged recipe that `recipe` is, or extends."""
    return _read_layers(_find_recipe_file(recipe, Path()), ())[0]


def _find_recipe_file(recipe: PathLike, base_directory: Path) -> Path:
    for system in SYSTEMS.values():
        if recipe in system.recipe_names:
            return system.recipe_directory / f"{recipe}.toml"
    if not (path := base_directory / expand_path(recipe)).is_file():
        names = ", ".join(list_recipe_names())
        raise UsageError(f"{str(recipe)!r} is neither a file nor a recipe. Choose from: {names}.")
    return path


def _read_layers(
    path: Path, visited: tuple[Path, ...]
) -> tuple[System, list[tuple[Path, dict[str, Any]]]]:
    """Return the system, and the content of each file that `path` extends and of `path`.

    `visited` has the files that extend `path`.
    """
    if path.resolve() in visited:
        raise UsageError(f"{path} extends itself. Correct its `extends`.")
    content = {key.lower(): value for key, value in read_toml(path).items()}
    for system in SYSTEMS.values():
        if path.parent == system.recipe_directory and "extends" not in content:
            return system, [(path, content)]
    parent_path = _find_recipe_file(str(content.pop("extends", "default")), path.parent)
    system, layers = _read_layers(parent_path, (*visited, path.resolve()))
    return system, [*layers, (path, content)]


def _rebase_paths(recipe: BaseRecipe, directory: Path, key: str, value: Any) -> Any:
    """Return the `value` of the setting `key`, with its relative paths joined to `directory`."""

    def rebase(text: str) -> str:
        path = expand_path(text.replace("\\", "/"))
        return text if directory / path == Path(text) else str(directory / path)

    def rebase_spec(spec: str) -> str:
        path, separator, table_options = spec.partition("::")
        return spec if split_spec(spec) else rebase(path) + separator + table_options

    def rebase_encoder(name: str) -> str:
        if not name.startswith((f"{HUB_PREFIX}./", f"{HUB_PREFIX}../")):
            return name
        return HUB_PREFIX + str(directory.absolute() / name.removeprefix(HUB_PREFIX))

    if key in _SPEC_SETTINGS:
        return tuple(map(rebase_spec, value))
    if key == "encoder" and value:
        return PART_SEPARATOR.join(map(rebase_encoder, split_names(value)))
    if key == "init" and value:
        return recipe.resolve_model_name(value, directory) or rebase(value)
    if key in recipe.HUB_MODEL_SETTINGS and value and value.startswith(("./", "../")):
        return str(directory.absolute() / value)
    if key in ("weights", "cache") and value:
        paths = [value] if Path(rebase(value)).exists() else value.split(PART_SEPARATOR)
        return PART_SEPARATOR.join(map(rebase, paths))
    return value


def _apply_layer(parent: BaseRecipe, overrides: Mapping[str, Any]) -> BaseRecipe:
    """Apply `overrides`. An inherited `keep_overlap` holds only for the sets of `parent`."""
    overrides = parent.complete_overrides(overrides)
    result = replace_fields(parent, overrides)
    data = result.data
    if "data.never_overlap" not in overrides:
        still_held_out = (spec for spec in data.never_overlap if spec in (*data.val, *data.test))
        data = replace(data, never_overlap=tuple(still_held_out))
    if data.keep_overlap and "data.keep_overlap" not in overrides:
        if (data.train, data.val) != (parent.data.train, parent.data.val):
            data = replace(data, keep_overlap=())
        else:
            parent_held_out = (*parent.data.val, *parent.data.test)
            new_test_sets = (spec for spec in data.test if spec not in parent_held_out)
            data = replace(data, never_overlap=(*data.never_overlap, *new_test_sets))
    return replace(result, data=data)
