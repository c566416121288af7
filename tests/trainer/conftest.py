import pytest

from tests.support.caption_corpus import write_clips


@pytest.fixture
def train_options(tmp_path, monkeypatch):
    """Write train.csv, val.csv and test.csv of tones in a new working directory.

    Returns the keyword arguments of `train` for them.
    """
    monkeypatch.chdir(tmp_path)
    for name, count in {"train": 10, "val": 4, "test": 4}.items():
        write_clips(tmp_path / f"{name}.csv", count)
    return {name: f"{name}.csv" for name in ("train", "val", "test")} | {"encoder": "logmel"}
