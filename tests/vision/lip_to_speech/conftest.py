import pytest

from aac_datasets.vision.lip_to_speech import train
from tests.support.lip_videos import write_mouth_set


@pytest.fixture(scope="package")
def mouth_sets(tmp_path_factory):
    """The arguments of `train`: cropped clips of two synthetic speakers."""
    directory = tmp_path_factory.mktemp("mouths")
    seeds = {"train": range(12), "val": (20, 21), "test": (30, 31, 32)}
    sets = {n: write_mouth_set(directory / n, each, ("ann", "bob")) for n, each in seeds.items()}
    return sets | {"root": directory / "root", "cropped": True, "device": "cpu"}


@pytest.fixture(scope="package")
def training_result(mouth_sets, tmp_path_factory):
    settings = {"epochs": 16, "channels": 4, "batch_size": 3, "learning_rate": 0.02}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AAC_DATASETS_CACHE_DIR", str(tmp_path_factory.mktemp("user-cache")))
        return train(tmp_path_factory.mktemp("run"), settings=settings, **mouth_sets)
