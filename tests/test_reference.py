"""docs/reference.md lists exactly the public names, with arguments and defaults that they have."""

import ast
import inspect
import re
from functools import reduce
from importlib import import_module

import pytest

from tests.support.pages import PROJECT

_, *_PARTS = re.split(r"^## `(.*)`$", (PROJECT / "docs/reference.md").read_text(), flags=re.M)
SECTIONS = dict(zip(_PARTS[::2], _PARTS[1::2], strict=True))


def parse_entries(section):
    """Return (name, arguments or None) for each name in the first column."""
    cells = " ".join(re.findall(r"^\| (`.*?) \|", section, re.M))
    return [(m[1], m[2]) for m in re.finditer(r"`([\w.]+)(?:\((.*?)\))?`", cells)]


def check_arguments(function, text):
    actual = dict(inspect.signature(function).parameters)
    actual.pop("self", None)
    listed = dict(word.lstrip("*").partition("=")[::2] for word in text.split(", ") if word)
    if listed.pop("...", None) is None:
        assert list(listed) == list(actual)
    for name, default in listed.items():
        assert name in actual
        assert not default or actual[name].default == ast.literal_eval(default)


@pytest.mark.parametrize("name", SECTIONS)
def test_reference_section_matches_module(name):
    module, entries = import_module(name), parse_entries(SECTIONS[name])
    assert {entry.partition(".")[0] for entry, _ in entries} == set(module.__all__)
    for entry, arguments in entries:
        attribute = reduce(getattr, entry.split("."), module)
        if arguments is not None:
            check_arguments(attribute, arguments)


@pytest.mark.parametrize("text", ["a", "a, b=2", "c, ..."])
def test_check_arguments_rejects_wrong_signature(text):
    with pytest.raises(AssertionError):
        check_arguments(lambda a, b=1: None, text)
