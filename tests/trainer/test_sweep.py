"""Sweeps over settings and seeds, through the command and in Python."""

import json
from pathlib import Path
from unittest import mock

import pytest

from aac_datasets import AudioFolder, train, train_sweep
from aac_datasets.base.errors import AacDatasetsError, UsageError
from aac_datasets.captioner.trainer import train_seeds
from aac_datasets.captioner.trainer.module import CaptionerModule
from aac_datasets.recipes import data, encoder
from aac_datasets.training.errors import DivergedError
from tests.support.caption_corpus import TINY_SETTINGS, to_set_arguments, write_clips

SETTINGS = TINY_SETTINGS | {"epochs": 2}
COMMAND = ["train", "--out", "out", "--val", "val.csv", "--test", "test.csv", "--encoder", "logmel"]
COMMAND += to_set_arguments(SETTINGS)


def read_weights(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("model.safetensors")}


def test_train_sweep_prepares_data_once_and_survives_divergence(train_options, cli):
    write_clips(Path("other.csv"), 6)
    arguments = [*COMMAND, "--train", "train.csv", "other.csv", "--seeds", 1, 2]
    with (
        mock.patch.object(encoder, "fill_cache", wraps=encoder.fill_cache) as embed,
        mock.patch.object(data, "find_leakage", wraps=data.find_leakage) as find_leakage,
    ):
        result = cli(*arguments, "--sweep", "learning_rate=1e15,1e-6,1e-2")
    assert result.returncode == 0, result.stderr
    assert (embed.call_count, find_leakage.call_count) == (1, 4)  # 2 training by 2 held-out sets
    assert "Best by validation: out/learning_rate=0.01" in result.stdout
    summary = json.loads(Path("out/summary.json").read_text())
    best, second, diverged = summary["groups"]
    assert (summary["best"], summary["ranked_by"]) == ("learning_rate=0.01", "val_loss")
    assert best["runs"] == ["learning_rate=0.01/seed-1", "learning_rate=0.01/seed-2"]
    outcomes = [json.loads(Path("out", run, "training.json").read_text()) for run in best["runs"]]
    assert best["validation"]["values"] == [outcome["best_score"] for outcome in outcomes]
    assert second["settings"] == {"optimizer.learning_rate": 1e-6}
    assert (len(diverged["diverged"]), diverged["validation"]) == (2, None)

    options = train_options | {"train": ["train.csv", "other.csv"]}
    single = train("single", settings=SETTINGS | {"learning_rate": 0.01, "seed": 2}, **options)
    assert [*read_weights("single").values()] == [*read_weights(f"out/{best['runs'][1]}").values()]
    assert best["parameters"] == single.parameters.to_dict()


def test_train_sweep_resumes_and_extends(train_options, caplog):
    caplog.set_level("INFO", "aac_datasets")
    options = train_options | {"settings": SETTINGS}
    with (
        mock.patch.object(
            CaptionerModule, "validate", side_effect=[{"loss": 9.0}] * 3 + [KeyboardInterrupt]
        ),
        pytest.raises(KeyboardInterrupt),
    ):
        train_sweep("out", {"dropout": [0, 0.5]}, seeds=[1], **options)
    assert len(finished := read_weights("out")) == 1
    with mock.patch.object(CaptionerModule, "validate", return_value={"loss": 1.0}) as validate:
        summary = train_sweep("out", {"model.dropout": [0.5, 0.0]}, seeds=[1], **options)
        assert (validate.call_count, summary["best"]) == (1, "dropout=0.5")
        (message,) = (message for message in caplog.messages if "already trained" in message)
        assert "dropout=0/seed-1 " in message
        summary = train_sweep("out", {"dropout": [0.2]}, seeds=[1, 2], **options)
    seeds = {group["name"]: group["seeds"] for group in summary["groups"]}
    assert seeds == {"dropout=0": [1], "dropout=0.5": [1], "dropout=0.2": [1, 2]}
    assert finished.items() <= read_weights("out").items()
    write_clips(Path("train.csv"), 8)
    with pytest.raises(UsageError, match="holds another run: training_clips"):
        train_sweep("out", {"dropout": [0.3, 0]}, seeds=[1], **options)
    assert not Path("out/dropout=0.3").exists()


def test_train_sweep_varies_training_sets(train_options, cli):
    write_clips(Path("other.csv"), 6, tasks=["wordy"])
    result = cli(*COMMAND, "--json", "--sweep", "train=[train.csv],[train.csv,other.csv]")
    summary = json.loads(result.stdout)
    assert {group["name"]: group["settings"]["data.train"] for group in summary["groups"]} == {
        "train=train.csv": ["train.csv"],
        "train=train.csv+other.csv": ["train.csv", "other.csv"],
    }
    assert summary["ranked_by"] == "val_cider_d"  # the losses are over different vocabularies


def test_train_sweep_accepts_datasets(train_options):
    dataset = AudioFolder(train_options.pop("train"))
    subsets = [dataset.select(range(count)) for count in (4, 8)]
    summary = train_sweep("out", {"train": subsets}, settings=SETTINGS, **train_options)
    descriptions = (Path("out", group["runs"][0], "run.json") for group in summary["groups"])
    counts = {json.loads(path.read_text())["facts"]["training_clips"] for path in descriptions}
    assert counts == {4, 8}


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ({"learning_rate": [0.1, 0]}, "learning_rate=0: optimizer.learning_rate is 0"),
        ({"epochs": [1, 2]}, "both swept and given"),
        ({"recipe": ["default", "missing"]}, "neither a file nor a recipe"),
        ({"exclude": [[], ["missing.csv"]]}, "missing.csv"),
        ({"default_task": [None, "plain"]}, "needs task tokens"),
        ({"optional_metrics": [["fence"]]}, "fence"),
    ],
)
def test_train_sweep_validates_every_combination_first(train_options, sweep, message):
    with pytest.raises(AacDatasetsError, match=message):
        train_sweep("out", sweep, settings=SETTINGS, **train_options)
    assert not Path("out").exists()


def test_train_seeds_trains_others_before_raising_divergence(train_options):
    scores = [DivergedError.from_loss(float("nan"), 0), {"loss": 1.0}, {"loss": 1.0}]
    with (
        mock.patch.object(CaptionerModule, "validate", side_effect=scores),
        pytest.raises(DivergedError, match="seed-1"),
    ):
        train_seeds("out", [1, 2], settings=SETTINGS, **train_options)
    assert list(read_weights("out")) == [Path("out/seed-2/model.safetensors")]
    with pytest.raises(UsageError, match="Choose another --out"):
        train_sweep("out", {"dropout": [0]}, settings=SETTINGS, **train_options)
