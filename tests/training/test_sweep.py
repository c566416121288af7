import math

import pytest

from aac_datasets.base.errors import UsageError
from aac_datasets.training import Ranks
from aac_datasets.training.sweep import get_seed_directories, run_seed_sweep


def summarize(directory, metric, values):
    def train_run(_, seed):
        return {"test": {metric: values[seed], "clips": 4, "caveats": [f"Caveat {seed % 2}."]}}

    return run_seed_sweep(directory, range(len(values)), train_run, Ranks())


def test_run_seed_sweep_uses_t_interval(tmp_path):
    summary = summarize(tmp_path, "cider_d", [1.0, 2.0, 3.0])
    (statistics,) = summary["scores"]["test"].values()
    assert (statistics["mean"], statistics["sd"]) == (2, 1)
    margin = 4.3027 / math.sqrt(3)  # the quantile of t(2), from a table
    assert statistics["high"] - 2 == pytest.approx(margin, rel=1e-4)
    assert statistics["low"] == 0  # clipped to the metric's range
    assert summary["caveats"] == {"test": ["Caveat 0.", "Caveat 1."]}


def test_run_seed_sweep_uses_range_for_two_seeds(tmp_path):
    statistics = summarize(tmp_path, "rouge_l", [0.6, 0.4])["scores"]["test"]["rouge_l"]
    assert (statistics["low"], statistics["mean"], statistics["high"]) == (0.4, 0.5, 0.6)


def test_get_seed_directories_rejects_invalid_arguments(tmp_path):
    with pytest.raises(UsageError, match="different seeds"):
        get_seed_directories(tmp_path, [1, 1])
    (tmp_path / "notes.txt").touch()
    for path in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(UsageError, match="not a directory of runs by seed, and is not empty"):
            get_seed_directories(path, [1, 2])
