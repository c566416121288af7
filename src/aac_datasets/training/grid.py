"""The combinations of a sweep's settings, and their directory names. Imports no torch."""

import hashlib
import itertools
import json
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, get_origin

from aac_datasets.base.config import find_setting, parse_assignments, validate_overrides
from aac_datasets.base.errors import UsageError

Grid = Mapping[str, Iterable[Any]]  # the values to try, by setting name

_MAX_VALUE_LENGTH = 48
_MAX_NAME_LENGTH = 160
_DIGEST_LENGTH = 8
_SEPARATOR_PATTERN = re.compile(r",(?![^\[\]]*\])")  # a comma outside brackets
_PORTABLE_PATTERN = re.compile(r"[a-z0-9_.:-]*[a-z0-9]")


def parse_grid(
    config_class: type, assignments: Iterable[str], other_keys: Collection[str] = ()
) -> dict[str, list[Any]]:
    """Parse `--sweep` arguments such as `dropout=0,0.1` or `train=[a.csv],[a.csv,b.csv]`.

    Commas separate the values. Brackets enclose one value that has commas, and are required for
    a list setting with a comma. The values of a repeated key are joined.

    Args:
        config_class: The dataclass whose settings are swept.
        assignments: The arguments.
        other_keys: Further keys to accept, which are not settings of `config_class`.
    """
    grid: dict[str, list[Any]] = {}
    for assignment in assignments:
        key, _, text = (part.strip() for part in assignment.partition("="))
        items = [item.strip() for item in _SEPARATOR_PATTERN.split(text)]
        if not all(items):
            raise UsageError(
                "--sweep takes KEY=VALUE,VALUE with no space after a comma, such as "
                f"learning_rate=1e-3,3e-3, not {assignment!r}."
            )
        is_bracketed = [item.startswith("[") and item.endswith("]") for item in items]
        if key not in other_keys:
            key, annotation = find_setting(config_class, key, "--sweep")
            if get_origin(annotation) is tuple and len(items) > 1 and not all(is_bracketed):
                separate = ",".join(f"[{item.strip('[]')}]" for item in items)
                raise UsageError(
                    f"--sweep {assignment} is ambiguous, because {key} is a list. Enclose each "
                    f"run's list in brackets: '{key}={separate}' gives {len(items)} lists, and "
                    f"'{key}=[{','.join(item.strip('[]') for item in items)}]' gives one."
                )
        for item, has_brackets in zip(items, is_bracketed, strict=True):
            value = parse_assignments([f"{key}={item[1:-1] if has_brackets else item}"])[key]
            grid.setdefault(key, []).append(value)
    return grid


def normalize_grid(
    config_class: type, grid: Grid, other_keys: Collection[str] = ()
) -> dict[str, list[Any]]:
    """Return `grid` with full dotted keys and non-empty lists. See `parse_grid` for the rest."""
    if not isinstance(grid, Mapping) or not grid:
        raise UsageError("A sweep needs values by setting, such as {'dropout': [0, 0.1]}.")
    result: dict[str, list[Any]] = {}
    for key, values in grid.items():
        name, annotation = (
            (key, str) if key in other_keys else find_setting(config_class, key, "sweep")
        )
        if name == "seed":
            raise UsageError("The seed is not a setting to sweep. Give --seeds, or `seeds`.")
        if name in result:
            raise UsageError(f"The sweep names {name} twice. Join its values in one list.")
        is_list = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
        result[name] = list(values) if is_list else []
        if not result[name]:
            raise UsageError(f"sweep: {name} is {values!r}. Give a list of one or more values.")
        # Exactly `str`: the text of `parse_grid` is a subclass, and was checked there.
        has_strings = any(type(value) is str for value in result[name])
        if get_origin(annotation) is tuple and has_strings and len(result[name]) > 1:
            raise UsageError(
                f"sweep: the values of {name} are ambiguous, because it is a list. Give a list for "
                "each run, such as [['a.csv'], ['a.csv', 'b.csv']]."
            )
    return result


def expand_grid(
    config_class: type, grid: Grid, other_keys: Collection[str] = ()
) -> dict[str, dict[str, Any]]:
    """Validate the values of a normalized `grid`, and return each combination by directory name.

    A name, such as `dropout=0.1,learning_rate=0.001`, depends on its own values only: not on
    their spelling, on the order of the keys, or on the other combinations.
    """
    keys = sorted(grid, key=lambda key: (key.rpartition(".")[2], key))
    short_keys = [key.rpartition(".")[2] for key in keys]
    axes = []
    for key, short_key in zip(keys, short_keys, strict=True):
        label, axis = short_key if short_keys.count(short_key) == 1 else key, {}
        for value in grid[key]:
            if key in other_keys:
                validated = str(value)
            else:
                validated = validate_overrides(config_class, {key: value}, "sweep")[key]
            if (name := f"{label}={_format_value(validated)}") in axis:
                raise UsageError(f"The sweep has {name} twice. Remove one of the two values.")
            axis[name] = value
        axes.append(axis)
    combinations = {}
    for items in itertools.product(*(axis.items() for axis in axes)):
        names, values = zip(*items, strict=True)
        name = ",".join(names)
        if len(name) > _MAX_NAME_LENGTH:
            name = f"{name[: _MAX_NAME_LENGTH - _DIGEST_LENGTH - 1]}-{_compute_digest(name)}"
        combinations[name] = dict(zip(keys, values, strict=True))
    return combinations


def _format_value(value: Any) -> str:
    """Return text that is valid on every file system. If it is abridged, it ends in a digest."""
    if value is None or value == ():
        return "none"
    if isinstance(value, bool | int | float):
        return json.dumps(value).removesuffix(".0")
    items = list(map(str, value if isinstance(value, tuple) else [value]))
    text = "+".join(items).replace(":", "-")
    if len(text) <= _MAX_VALUE_LENGTH and all(map(_PORTABLE_PATTERN.fullmatch, items)):
        return text
    base_names = (re.split(r"[/\\]", item.rstrip("/\\"))[-1].lower() for item in items)
    text = "+".join(re.sub(r"[^a-z0-9_.]+", "-", name).strip("-") for name in base_names)
    return f"{text[:_MAX_VALUE_LENGTH]}-{_compute_digest(json.dumps(items))}"


def _compute_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:_DIGEST_LENGTH]
