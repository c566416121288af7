"""Metrics that are reported only where their models and programs are usable."""

from pathlib import Path
from unittest import mock

import pytest

from aac_datasets import train
from aac_datasets.captioner.trainer import load_recipe, train_seeds
from aac_datasets.metrics import registry
from aac_datasets.metrics.bootstrap import PooledScore
from aac_datasets.training import RunFolder
from tests.support.caption_corpus import TINY_SETTINGS

SETTINGS = TINY_SETTINGS | {"epochs": 1, "optional_metrics": ["SPIDEr"]}


class FakeSpice:
    """Replaces the Java program, which needs CoreNLP's models and an old Java."""

    description, max_clips = "fake", 100

    def __init__(self, command):
        pass

    def __call__(self, candidates, references):
        if len(candidates) > self.max_clips:
            raise OSError("out of heap")
        return PooledScore.mean([0.5] * len(candidates))


@pytest.fixture
def install_spice(monkeypatch):
    monkeypatch.setenv("AAC_DATASETS_JAVA_PATH", "missing-java")
    return lambda: mock.patch.multiple(
        registry, Spice=FakeSpice, find_java=str, build_spice_command=str
    )


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("dcase2024", {}, ("fense", "spider")),
        ("conette-audiocaps", {}, ("spider",)),  # FENSE selects its checkpoints, so is required
        ("dcase2024", {"metrics": ["cider_d"]}, ()),
        ("default", {"train": "a.csv"}, ()),
    ],
)
def test_published_recipes_have_optional_metrics(name, settings, expected):
    assert load_recipe(name, settings).optional_test_metrics == expected


def test_train_resumes_whether_or_not_optional_metric_is_usable(
    train_options, install_spice, caplog
):
    train_seeds("out", [1, 2], settings=SETTINGS, **train_options)
    (warning,) = [message for message in caplog.messages if "spider" in message]
    assert "Install Java" in warning
    assert "\n" not in warning
    options = train_options | {"settings": SETTINGS | {"seed": 1}}
    with install_spice():
        scores = train("out/seed-1", **options).scores["test.csv"]
    assert scores["spider"] == pytest.approx((scores["cider_d"] + 0.5) / 2)
    assert "spider" in scores["intervals"]

    summary = train_seeds("out", [1, 2], settings=SETTINGS, **train_options)
    assert RunFolder.open("out/seed-1").scores()["test.csv"] == scores
    assert "spider" in Path("out/seed-1/results/test.csv").read_text()
    assert "spider" not in summary["scores"]["test.csv"]  # seed 2 lacks it


def test_train_survives_optional_metric_that_fails_on_test_set(
    train_options, install_spice, caplog
):
    with install_spice(), mock.patch.object(FakeSpice, "max_clips", 2):
        scores = train("run", settings=SETTINGS, **train_options).scores["test.csv"]
    assert {"cider_d", "spider"} & scores.keys() == {"cider_d"}
    assert "spider failed on test.csv" in caplog.text
