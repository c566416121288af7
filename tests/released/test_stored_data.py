"""Data that afe6d4c wrote opens, and gives the values that afe6d4c gave."""

import json
import logging
import re
import shutil
from pathlib import Path

import pytest

from tests.released.commands import run_command
from tests.released.observations import OBSERVATIONS

RELEASED = Path(__file__).parent
EXPECTED = json.loads((RELEASED / "expected.json").read_text(encoding="utf-8"))


@pytest.fixture
def stored_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED / "stored", tmp_path / "stored"))
    monkeypatch.setenv("AAC_DATASETS_MANIFESTS", "manifests")


def assert_matches(actual, expected, tolerance, location="result"):
    """Compare JSON values. `actual` may have additional keys; floats match within `tolerance`."""
    if isinstance(expected, dict):
        assert expected.keys() <= actual.keys(), location
        for key, value in expected.items():
            assert_matches(actual[key], value, tolerance, f"{location}[{key!r}]")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), location
        for index, value in enumerate(expected):
            assert_matches(actual[index], value, tolerance, f"{location}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=tolerance, abs=tolerance), location
    else:
        assert actual == expected, location


@pytest.mark.parametrize("name", EXPECTED)
def test_stored_data_gives_released_values(name, stored_copy, mirror):
    actual = json.loads(json.dumps(OBSERVATIONS[name]()))
    # Training amplifies the rounding differences between processors.
    tolerance = 2e-3 if name.startswith("train-interrupted") else 5e-5
    assert_matches(actual, EXPECTED[name], tolerance)
    if name.startswith("frames"):
        assert actual.keys() == EXPECTED[name].keys()
    assert not mirror.requests


def test_overlap_reuses_stored_fingerprints(stored_copy, caplog):
    with caplog.at_level(logging.INFO, "aac_datasets"):
        run_command("overlap --root root --by audio recordings excerpts")
    assert re.findall(r"(\d+) fingerprints? computed", caplog.text) == ["0", "0"]


@pytest.mark.parametrize("actual", [{}, {"a": []}, {"a": [1.01, "b"]}, {"a": [1.0, "c"]}])
def test_assert_matches_rejects_difference(actual):
    with pytest.raises(AssertionError):
        assert_matches(actual, {"a": [1.0, "b"]}, 1e-3)
