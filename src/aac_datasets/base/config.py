"""Configuration as frozen dataclasses, validated by pydantic and overridden by TOML or `--set`."""

import difflib
import json
import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from functools import cache
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar, get_type_hints

from annotated_types import Interval

from aac_datasets.base.errors import UsageError
from aac_datasets.base.tables import read_text

if TYPE_CHECKING:
    from pydantic import TypeAdapter

ConfigT = TypeVar("ConfigT")
Schema = Mapping[str, Any]  # a pydantic core schema

_MAX_BYTES = 2**20
_MAX_KEY_DEPTH = 4
_INTEGER_LIMIT = 2**53  # a float holds every integer below it
_TYPE_DESCRIPTIONS = {
    "int": "an integer",
    "float": "a number",
    "bool": "true or false",
    "str": "a string",
}

PositiveInt = Annotated[int, Interval(ge=1, lt=_INTEGER_LIMIT)]
NonNegativeInt = Annotated[int, Interval(ge=0, lt=_INTEGER_LIMIT)]
NonNegativeFloat = Annotated[float, Interval(ge=0, lt=_INTEGER_LIMIT)]
Fraction = Annotated[float, Interval(ge=0, le=1)]


class Config:
    """Base of a frozen dataclass that validates its fields, by their annotations, on construction.

    A subclass with a constraint between fields extends `__post_init__`, and calls this one first.

    Raises:
        UsageError: A value has the wrong type or is out of range.
    """

    def __post_init__(self) -> None:
        config_class: type = type(self)
        for name, annotation in _get_annotations(config_class).items():
            value = getattr(self, name)
            validated = _validate_value(value, annotation, f"{config_class.__name__}.{name}")
            # Keep an int in a float field: cache identities hash the JSON of these values.
            if type(value) is not int:
                object.__setattr__(self, name, validated)


def read_toml(path: Path) -> dict[str, Any]:
    """Parse the user's TOML file at `path`. A syntax error quotes the line and suggests a fix."""
    if path.stat().st_size > _MAX_BYTES:
        raise UsageError(f"{path} is larger than 1 MiB, the limit for a configuration file.")
    text = re.sub(r"\r+\n?", "\n", read_text(path))
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        lines, line_match = text.split("\n"), re.search(r"at line (\d+)", str(error))
        line = lines[int(line_match[1]) - 1] if line_match else text.strip().split("\n")[-1]
        fix = _suggest_toml_fix(line)
        raise UsageError(
            f"{path} is not valid TOML: {error}, in {line.strip()[:80]!r}. {fix}"
        ) from None
    except RecursionError:
        raise UsageError(
            f"{path} nests its brackets too deeply. A value is a scalar or one list of scalars."
        ) from None


def _suggest_toml_fix(line: str) -> str:
    fixes = {
        "[\u2018\u2019\u201c\u201d]": "Replace the curly quotes by straight ones.",
        "\u00a0": "Replace the non-breaking spaces by plain ones.",
        r"\\": "Write a path with / or between single quotes.",
        r"=\s*\d+,\d": "Write decimals with a point.",
        r"=\s*(True|False|TRUE|FALSE)\b": "Write true and false in lower case.",
    }
    default_fix = 'Each line is [section] or key = value, with strings in quotes: key = "text".'
    return next((fix for pattern, fix in fixes.items() if re.search(pattern, line)), default_fix)


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse `assignments` such as `search.beam=2`. `apply_overrides` converts the values."""
    values = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise UsageError(f"--set takes key=value, such as epochs=10, not {assignment!r}.")
        values[key.strip()] = _CommandLineText(text.strip())
    return values


class _CommandLineText(str):
    """A `--set` value, which may be converted to a number, a boolean or a list."""


def apply_overrides(config: ConfigT, values: Mapping[str, Any], source: str) -> ConfigT:
    """Return a copy of the dataclass `config` with `values` applied.

    Args:
        config: A frozen dataclass, which may have dataclass fields (sections).
        values: Flat or nested. A key is `section.key`, or `key` alone if that is unique.
        source: The origin of `values`, such as a file name, for error messages.

    Raises:
        UsageError: A key is unknown or ambiguous, or a value is invalid.
    """
    return replace_fields(config, validate_overrides(type(config), values, source))


def validate_overrides(
    config_class: type, values: Mapping[str, Any], source: str
) -> dict[str, Any]:
    """Return `values` by full dotted name, converted to the field types of `config_class`."""
    annotations, changes = dict(_iter_fields(config_class)), {}
    for key, value in _flatten_values(values, annotations):
        name = _resolve_key(key, annotations, source)
        changes[name] = _validate_value(value, annotations[name], f"{source}: {name}", coerce=True)
    return changes


def find_setting(config_class: type, key: str, source: str) -> tuple[str, Any]:
    """Return the full dotted name and the annotation of the setting that `key` denotes."""
    annotations = dict(_iter_fields(config_class))
    name = _resolve_key(str(key).lower().replace("-", "_"), annotations, source)
    return name, annotations[name]


def replace_fields(config: ConfigT, changes: Mapping[str, Any]) -> ConfigT:
    """As `dataclasses.replace`, where a key of `changes` may be a dotted `section.key`."""
    field_values = {name: value for name, value in changes.items() if "." not in name}
    for section in {name.partition(".")[0] for name in changes if "." in name}:
        section_changes = {
            name.partition(".")[2]: value
            for name, value in changes.items()
            if name.startswith(f"{section}.")
        }
        field_values[section] = replace_fields(getattr(config, section), section_changes)
    return replace(config, **field_values)  # type: ignore[type-var]


def format_toml(config: Any) -> str:
    """Serialize the dataclass `config` as TOML that `read_toml` and `apply_overrides` restore."""
    lines, sections = [], []
    for name, value in vars(config).items():
        if is_dataclass(value):
            sections += ["", f"[{name}]", format_toml(value)]
        else:
            text = json.dumps("none" if value is None else value, ensure_ascii=False)
            lines.append(f"{name} = {text}")
    return "\n".join(lines + sections)


@cache
def _get_annotations(config_class: Any) -> dict[str, Any]:
    annotations = get_type_hints(config_class, include_extras=True)
    return {field.name: annotations[field.name] for field in fields(config_class)}


def _iter_fields(config_class: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield (dotted name, annotation) for each leaf field of `config_class`."""
    for name, annotation in _get_annotations(config_class).items():
        if is_dataclass(annotation):
            yield from _iter_fields(annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, annotation


def _flatten_values(
    values: Mapping[str, Any], annotations: Mapping[str, Any], prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        name = prefix + str(key).lower().replace("-", "_")
        if (
            isinstance(value, Mapping)
            and name not in annotations
            and name.count(".") < _MAX_KEY_DEPTH
        ):
            yield from _flatten_values(value, annotations, f"{name}.")
        else:
            yield name, value


def _resolve_key(key: str, annotations: Mapping[str, Any], source: str) -> str:
    """Return the one dotted name in `annotations` that `key` equals or abbreviates."""
    matches = (
        [key] if key in annotations else [name for name in annotations if name.endswith(f".{key}")]
    )
    if len(matches) == 1:
        return matches[0]
    field_name = key.rpartition(".")[2]
    similar = difflib.get_close_matches(
        field_name, {name.rpartition(".")[2] for name in annotations}
    )
    suggestions = matches or [name for name in annotations if name.rpartition(".")[2] in similar]
    advice = (
        f"Did you mean {' or '.join(suggestions)}?"
        if suggestions
        else f"The settings are: {', '.join(annotations)}."
    )
    raise UsageError(f"{source}: {key!r} is not a setting. {advice}")


@cache
def _get_adapter(annotation: Any) -> "TypeAdapter[Any]":
    from pydantic import ConfigDict, TypeAdapter  # lazy: it takes about 0.1 s to import

    return TypeAdapter(annotation, config=ConfigDict(strict=True, allow_inf_nan=False))


def _validate_value(value: Any, annotation: Any, label: str, coerce: bool = False) -> Any:
    """Return `value` as the annotated type. `coerce` accepts the spellings of `_coerce_value`."""
    if isinstance(annotation, type) and is_dataclass(annotation):
        if isinstance(value, annotation):
            return value
        raise UsageError(f"{label} is {value!r}. Give an instance of {annotation.__name__}.")
    adapter = _get_adapter(annotation)
    schema = adapter.core_schema
    try:
        return adapter.validate_python(
            _convert_to_builtin(_coerce_value(value, schema) if coerce else value)
        )
    except ValueError:
        raise UsageError(f"{label} is {value!r}. Give {_describe_schema(schema)}.") from None


def _convert_to_builtin(value: Any) -> Any:
    """Convert NumPy scalars, integral floats, lists and paths, which strict validation refuses."""
    if isinstance(value, list | tuple):
        return tuple(map(_convert_to_builtin, value))
    if isinstance(value, os.PathLike | str):
        return str(value)
    if getattr(value, "shape", None) == ():
        value = value.item()
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    return int(value) if is_number and abs(value) < _INTEGER_LIMIT and value % 1 == 0 else value


def _coerce_value(value: Any, schema: Schema) -> Any:
    """Accept "none" for None, a choice in any case, one item for a list, and `--set` text."""
    match schema["type"]:
        case "nullable":
            is_none = value is None or (isinstance(value, str) and value.lower() in ("", "none"))
            return None if is_none else _coerce_value(value, schema["schema"])
        case "literal":
            choices = {str(choice).lower(): choice for choice in schema["expected"]}
            return choices.get(str(value).lower(), value)
        case "tuple":
            if isinstance(value, _CommandLineText):
                texts = [item.strip(" '\"") for item in value.strip("[]").split(",")]
                value = [_CommandLineText(text) for text in texts if text]
            items = value if isinstance(value, list | tuple) else [value]
            return [_coerce_value(item, schema["items_schema"][0]) for item in items]
        case "int" | "float" if isinstance(value, _CommandLineText):
            return float(value)  # so that 1e3 is accepted as an integer
        case "bool" if isinstance(value, _CommandLineText):
            return _get_adapter(bool).validate_python(str(value), strict=False)
    return value


def _describe_schema(schema: Schema) -> str:
    """Describe the values that `schema` accepts, such as "an integer from 1 to 64"."""
    match schema["type"]:
        case "nullable":
            return f"{_describe_schema(schema['schema'])}, or none"
        case "literal":
            return f"one of: {', '.join(map(str, schema['expected']))}"
        case "tuple":
            return f"a list in which each item is {_describe_schema(schema['items_schema'][0])}"
    description = _TYPE_DESCRIPTIONS.get(schema["type"], f"a {schema['type']}")
    if "le" in schema:
        return f"{description} from {schema['ge']:g} to {schema['le']:g}"
    return f"{description} of {schema['ge']:g} or more" if "ge" in schema else description
