"""Leakage, segments and limits in the captioner's trainer."""

import csv
import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import soundfile
import torch

from aac_datasets import train
from aac_datasets.base.errors import AacDatasetsError, DataError, UsageError
from aac_datasets.captioner.trainer.module import CaptionerModule
from aac_datasets.metrics import Scorer
from aac_datasets.training.errors import DivergedError
from tests.support.caption_corpus import TINY_SETTINGS, to_set_arguments
from tests.support.sounds import make_rain

SETTINGS = TINY_SETTINGS | {"epochs": 1}


def append_copy(source, name, list_path="test.csv"):
    soundfile.write(name, *soundfile.read(source))
    with Path(list_path).open("a") as file:
        file.write(f"{name},a low tone\n")


def read_column(path, name):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return [row[name] for row in csv.DictReader(file)]


def delete_audio():
    for pattern in ("*.wav", "*.flac", "*.mp3"):
        for path in Path().glob(pattern):
            path.unlink()


def test_train_drops_converted_copies_with_and_without_audio(train_options):
    soundfile.write("train-1.wav", make_rain(0, 3, 32000), 32000)
    append_copy("train-0.wav", "copy.flac")
    append_copy("train-1.wav", "copy.mp3")
    assert train("run", **train_options, settings=SETTINGS).dropped == 2
    assert read_column("run/clips/copies.csv", "key") == [f"folder/train-{i}.wav" for i in (0, 1)]
    delete_audio()
    assert train("run", **train_options, settings=SETTINGS).dropped == 2  # still the same run
    result = train("cache-only", **train_options, settings=SETTINGS)
    assert result.dropped == 1
    assert "lossy or resampled copy" in result.scores["test.csv"]["caveats"][0]


def test_train_prints_caveat_for_source_ids_on_one_side(train_options, cli):
    header, *rows = Path("train.csv").read_text().splitlines()
    rows = [f"{row},freesound,{index + 1}" for index, row in enumerate(rows)]
    Path("train.csv").write_text("\n".join([f"{header},source,source_id", *rows]))
    flags = [f"--{name}={value}" for name, value in train_options.items()]
    stdout = cli("train", "--out", "run", *flags, *to_set_arguments(SETTINGS)).stdout
    (caveat,) = json.loads(Path("run/scores.json").read_text())["test.csv"]["caveats"]
    assert caveat.startswith("4 of 4 clips of test.csv have no source id")
    assert caveat in stdout


@pytest.mark.parametrize("is_old_list", [False, True])
def test_train_finds_converted_copy_of_init_training_clip(train_options, is_old_list):
    assert train("first", **train_options, settings=SETTINGS).scores["test.csv"]["caveats"] == []
    append_copy("train-0.wav", "copy.flac")
    if is_old_list:  # has no sample hashes and no paths
        lines = Path("first/clips/train.csv").read_text(encoding="utf-8").splitlines()
        old_lines = (",".join(line.split(",")[:6]) for line in lines)
        Path("first/clips/train.csv").write_text("\n".join(old_lines), encoding="utf-8")
    else:
        Path("train-0.wav").unlink()
    header, _, *rows = Path("train.csv").read_text().splitlines()
    Path("train.csv").write_text("\n".join([header, *rows]))
    result = train("second", **train_options, init="first", settings={"epochs": 1, "max_tokens": 6})
    assert "--init model was trained on 1 of" in result.scores["test.csv"]["caveats"][0]


def test_train_uses_segments(train_options):
    soundfile.write("long.wav", make_rain(0, 12, 32000), 32000)

    def write_segments(name, *bounds):
        rows = (f"long.wav,{start},{end},rain falls" for start, end in bounds)
        Path(name).write_text("\n".join(["file_name,start,end,caption", *rows]))

    write_segments("train.csv", (0, 2), (2, 4), (7, 9))
    write_segments("test.csv", (8, 10), (10, 12))
    result = train("run", **train_options, settings=SETTINGS)
    assert (result.dropped, result.scores["test.csv"]["caveats"]) == (1, [])
    assert read_column("run/clips/train.csv", "start") == ["0.0", "2.0"]
    expected_names = ["long.wav#t=8.0,10.0", "long.wav#t=10.0,12.0"]
    assert read_column(result.predictions["test.csv"], "file_name") == expected_names
    assert read_column("run/results/test.csv", "end") == ["10.0", "12.0"]
    write_segments("train.csv", (0, 2), (2, 5), (7, 9))
    with pytest.raises(UsageError, match="holds another run"):
        train("run", **train_options, settings=SETTINGS)


@pytest.mark.parametrize("name", ["train-0.wav", "test-0.wav"])
def test_train_refuses_long_clip_before_embedding(train_options, name):
    soundfile.write(name, np.zeros(36_000 * 10, np.int16), 10)
    with pytest.raises(DataError, match=rf"'{name}' lasts over an hour.*max_duration"):
        train("run", **train_options, settings=SETTINGS)
    assert not Path("embeddings").exists()


def test_train_leaves_out_long_clip_with_max_duration(train_options):
    soundfile.write("train-0.wav", np.zeros(36_000 * 10, np.int16), 10)
    train("run", **train_options, settings=SETTINGS | {"max_duration": 3600})
    assert len(read_column("run/clips/train.csv", "key")) == 9


def test_train_refuses_model_larger_than_memory(train_options):
    sizes = {"width": 8192, "layers": 96, "feedforward": 65536}
    with pytest.raises(RuntimeError, match=r"Lower model\.width") as caught:
        train("run", **train_options, settings=SETTINGS | sizes)
    assert isinstance(caught.value, AacDatasetsError)
    assert not Path("embeddings").exists()


def test_train_translates_allocation_failure(train_options):
    with (
        mock.patch.object(CaptionerModule, "loss", side_effect=lambda _: torch.empty(2**58)),
        pytest.raises(RuntimeError, match="smaller batch_size") as caught,
    ):
        train("run", **train_options, settings=SETTINGS)
    assert isinstance(caught.value, AacDatasetsError)
    assert issubclass(DivergedError, RuntimeError)


def test_train_calls_metrics_before_embedding(train_options):
    with (
        mock.patch.object(Scorer, "corpus_scores", side_effect=DataError("broken metric")),
        pytest.raises(DataError, match="broken metric"),
    ):
        train("run", **train_options, settings=SETTINGS)
    assert not Path("embeddings").exists()


def test_train_rejects_deeply_nested_recipe(train_options):
    Path("deep.toml").write_text("epochs = " + "[" * 100_000)
    with pytest.raises(UsageError, match=r"deep\.toml"):
        train("run", "deep.toml", **train_options)


def test_train_reports_converted_validation_clip_in_test_set(train_options):
    shutil.copy("test.csv", "other.csv")
    append_copy("val-0.wav", "copy.flac", "other.csv")
    result = train("run", **train_options | {"test": "other.csv"}, settings=SETTINGS)
    expected = ["1 of these clips, or their sources, chose the checkpoint."]
    assert result.scores["other.csv"]["caveats"] == expected
