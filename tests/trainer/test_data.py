import csv
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from aac_datasets import Captioner, train
from aac_datasets.captioner.trainer import load_recipe
from aac_datasets.recipes.data import DataPlan
from aac_datasets.recipes.frames import sample_epoch_clips
from tests.support.caption_corpus import TINY_SETTINGS


def read_training_rows(run):
    with Path(run, "clips/train.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def add_source_ids(path, ids):
    header, *rows = Path(path).read_text().splitlines()
    lines = [f"{row},freesound,{source_id}" for row, source_id in zip(rows, ids, strict=True)]
    Path(path).write_text("\n".join([f"{header},source,source_id", *lines]))


def test_train_drops_held_out_clips_unless_keep_overlap(train_options, caplog):
    add_source_ids("train.csv", range(1, 11))
    add_source_ids("val.csv", [1, 21, 22, 23])
    shutil.copy("test-0.wav", "train-1.wav")
    with Path("test.csv").open("a") as file:
        file.write("./train-2.wav,a low tone\n")
    result = train("run", **train_options, settings=TINY_SETTINGS)
    assert [row["key"] for row in read_training_rows("run")] == [
        f"folder/train-{n}.wav" for n in range(3, 10)
    ]
    assert result.dropped == 3
    assert "2 of 10 clips share a source" in caplog.text
    kept = train("kept", **train_options, settings=TINY_SETTINGS | {"keep_overlap": "train.csv"})
    assert len(read_training_rows("kept")) == 10
    assert "share a source" in kept.scores["test.csv"]["caveats"][0]


def test_train_omits_captions_over_max_words(train_options):
    with Path("train.csv").open("a") as file:
        file.write(f"train-0.wav,{'forty ' * 40}\ntrain-0.wav,{'more ' * 41}\n")
    train("run", **train_options, settings=TINY_SETTINGS)
    tokens = Captioner.load("run").model.vocabulary.tokens
    assert "forty" in tokens
    assert "more" not in tokens


@pytest.mark.parametrize(
    ("recipe", "settings", "clips"),
    [
        ("cnext-clotho", {}, 3836),
        ("dcase2024", {}, 3839),
        ("dcase2024", {"test": ["clotho:eval", "audiocaps:test"]}, 3839),
        ("dcase2024", {"val": ["clotho:val", "audiocaps:val"]}, 3836),
    ],
)
def test_data_plan_keeps_clotho_overlap_only_for_dcase_protocol(real_root, recipe, settings, clips):
    plan = DataPlan(load_recipe(recipe, settings).data, real_root)
    assert len(plan.selected_tables[0][1]) == clips


def test_sample_epoch_clips_balances_sets():
    random = np.random.default_rng(0)
    assert sorted(sample_epoch_clips([3, 4], [False, False], random)) == list(range(7))
    first, second = (
        sample_epoch_clips([20, 3, 30], [False, True, False], random) for _ in range(2)
    )
    assert len(first) == len({*first}) == 6
    assert {*first} & {*second} >= {20, 21, 22}
    assert {*first} != {*second}
    counts = Counter(sample_epoch_clips([2, 3, 7], [True, True, False], random).tolist())
    assert sorted(counts[n] for n in range(2)) == [3, 4]
    assert sorted(counts[n] for n in range(2, 5)) == [2, 2, 3]
    assert [counts[n] for n in range(5, 12)] == [1] * 7
