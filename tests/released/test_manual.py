"""Programs that follow afe6d4c's documentation keep working."""

import ast
import json
from pathlib import Path

import pytest

from tests.released.reference import ENTRIES, get_parameters, get_positions, import_name
from tests.support.examples import has_same_examples, run_examples

RELEASED = Path(__file__).parent
PROJECT = RELEASED.parents[1]
POSITIONS = json.loads((RELEASED / "positions.json").read_text(encoding="utf-8"))


def is_run_by_current_docs(page):
    directory = PROJECT if page.name == "README.md" else PROJECT / "docs"
    return has_same_examples(page, directory / page.name)


CHANGED_PAGES = [
    page for page in sorted(RELEASED.glob("docs/*.md")) if not is_run_by_current_docs(page)
]


@pytest.mark.parametrize("page", CHANGED_PAGES, ids=lambda page: page.stem)
def test_released_examples_run(page, request):
    # The released README starts workers without a main guard, which never worked under spawn.
    run_examples(page, request, spawn_workers=False)


@pytest.mark.parametrize("name", ENTRIES)
def test_released_name_keeps_its_signature(name):
    function = import_name(name)
    if not (shown := ENTRIES[name]):
        return
    parameters = get_parameters(function)
    assert shown.keys() <= parameters.keys()
    assert POSITIONS[name].items() <= get_positions(function, shown).items()
    defaults = {key: ast.literal_eval(source) for key, source in shown.items() if source}
    assert {key: parameters[key].default for key in defaults} == defaults
