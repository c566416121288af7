import re

import pytest

from aac_datasets.base.errors import UsageError
from aac_datasets.captioner.trainer import Recipe
from aac_datasets.training.grid import expand_grid, normalize_grid, parse_grid


def get_names(*assignments):
    return list(expand_grid(Recipe, normalize_grid(Recipe, parse_grid(Recipe, assignments))))


def test_expand_grid_names_do_not_depend_on_spelling_or_order():
    expected = ["dropout=0,learning_rate=0.001", "dropout=0,learning_rate=1e-05"]
    assert get_names("learning-rate=1e-3,.00001", "dropout=0.0") == expected
    assert get_names("model.dropout=0", "learning_rate=0.001", "learning_rate=1e-5") == expected
    assert get_names("train=[clotho:dev,macs:full]") == ["train=clotho-dev+macs-full"]


def test_expand_grid_names_are_portable_and_distinct():
    paths = ["a/x.csv", "b/x.csv", "X.csv", "x.csv", "../..", "é *?.csv", "x" * 300, "x" * 301]
    names = get_names(f"init={','.join(paths)}", "encoder=[logmel,pool=2]")
    assert len({name.casefold() for name in names}) == len(paths)
    assert all(re.fullmatch(r"[a-z0-9_.,=+-]{1,160}(?<!\.)", name) for name in names)


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("train=a.csv,b.csv", r"ambiguous.*\[a.csv\],\[b.csv\]"),
        ("dropout=0.1,", "no space after a comma"),
        ("dropout=0.1,0.10", "twice"),
        ("dropout=0.1,2", "Give a number"),
        ("seed=1,2", "--seeds"),
        ("dropuot=0", "Did you mean"),
    ],
)
def test_parse_grid_rejects_invalid_assignment(assignment, message):
    with pytest.raises(UsageError, match=message):
        get_names(assignment)


@pytest.mark.parametrize(
    "grid", [{}, {"dropout": 0.1}, {"dropout": []}, {"train": ["a.csv", "b.csv"]}]
)
def test_normalize_grid_rejects_values_that_are_not_lists(grid):
    with pytest.raises(UsageError, match=r"needs values|Give a list"):
        normalize_grid(Recipe, grid)
