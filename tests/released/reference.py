"""The names and signatures that the frozen docs/reference.md shows."""

import inspect
import re
from functools import reduce
from importlib import import_module
from pathlib import Path


def _parse_entries(text):
    _, *parts = re.split(r"^## `(.*)`$", text, flags=re.M)
    for module, section in zip(parts[::2], parts[1::2], strict=True):
        first_column = " ".join(re.findall(r"^\| (`.*?) \|", section, re.M))
        for name, signature in re.findall(r"`([\w.]+)(?:\((.*?)\))?`", first_column):
            words = (word for word in signature.split(", ") if word not in ("", "..."))
            yield f"{module}:{name}", dict(word.lstrip("*").partition("=")[::2] for word in words)


# "module:name" -> {parameter name: the source of its default, or "" where none is shown}
ENTRIES = dict(_parse_entries((Path(__file__).parent / "docs/reference.md").read_text("utf-8")))


def import_name(name):
    module, _, attributes = name.partition(":")
    return reduce(getattr, attributes.split("."), import_module(module))


def get_parameters(function):
    parameters = inspect.signature(function).parameters
    return {name: parameter for name, parameter in parameters.items() if name != "self"}


def get_positions(function, names):
    """Return the index of each of `names` that can be passed by position."""
    return {
        name: index
        for index, (name, parameter) in enumerate(get_parameters(function).items())
        if name in names and parameter.kind < parameter.VAR_POSITIONAL
    }
