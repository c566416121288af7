import pytest

from aac_datasets.vision.keywords import train
from tests.support.images import COLORS, write_clip, write_image_corpus, write_resnet


@pytest.fixture(scope="session")
def clip_model(tmp_path_factory):
    return f"hf:{write_clip(tmp_path_factory.mktemp('clip'))}"


@pytest.fixture(scope="session")
def image_tables(tmp_path_factory):
    return write_image_corpus(tmp_path_factory.mktemp("images"))


@pytest.fixture(scope="session")
def train_options(tmp_path_factory, image_tables):
    return {
        "train": image_tables["train"],
        "val": image_tables["dev"],
        "test": image_tables["test"],
        "encoder": f"hf:{write_resnet(tmp_path_factory.mktemp('resnet'))}",
        "keywords": list(COLORS),
        "settings": {
            "epochs": 6,
            "batch_size": 8,
            "width": 16,
            "learning_rate": 0.01,
            "average": 2,
        },
        "root": tmp_path_factory.mktemp("root"),
        "device": "cpu",
    }


@pytest.fixture(scope="session")
def tagger(tmp_path_factory, train_options):
    return train(tmp_path_factory.mktemp("tagger"), **train_options)
