"""A released run and a new run of the same command are seeds of one configuration."""

import shutil
from pathlib import Path

from aac_datasets.training.run_groups import find_run_groups
from tests.released.commands import TRAIN_COMMANDS, run_command


def test_find_run_groups_groups_released_run_with_new_seed(tmp_path, monkeypatch):
    stored = Path(__file__).parents[1] / "released/stored"
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "stored"))
    for seed, decoding in enumerate(["beam", "sample"]):
        run_command(
            f"{TRAIN_COMMANDS['captioner']} seed={seed} decoding={decoding} --out {decoding}"
        )
    groups = find_run_groups("finished/captioner", "beam", "sample").groups
    assert {group.name: group.settings for group in groups} == {
        "finished/captioner, beam": {"search.decoding": "beam"},
        "sample": {"search.decoding": "sample"},
    }
