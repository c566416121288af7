import pytest
import torch

from aac_datasets import Captioner, train
from aac_datasets.encoders.cnn14 import Cnn14, Cnn14Encoder
from aac_datasets.encoders.convnext import ConvNeXt, ConvNeXtEncoder
from aac_datasets.training import RunFolder
from aac_datasets.training.parameters import ENCODER_PARAMETER_COUNTS, read_parameter_counts
from tests.support.caption_corpus import TINY_SETTINGS

SETTINGS = TINY_SETTINGS | {"epochs": 1}
ENCODER_SOURCE = """
import torch
from aac_datasets.encoders import Encoder

class Scaled(Encoder):
    sample_rate, frame_samples = 100, 4

    def __init__(self, device):
        super().__init__("scaled", 4, weights={"scale": torch.ones(3, 4)}, device=device)

    def encode(self, batch):
        return [samples[: len(samples) // 4 * 4].reshape(-1, 4) for samples in batch]
"""


@pytest.mark.parametrize(
    ("encoder", "network_class"), [(ConvNeXtEncoder, ConvNeXt), (Cnn14Encoder, Cnn14)]
)
def test_encoder_parameter_counts_match_networks(encoder, network_class):
    with torch.device("meta"):
        count = sum(parameter.numel() for parameter in network_class().parameters())
    assert ENCODER_PARAMETER_COUNTS[encoder.architecture] == count


def test_read_parameter_counts_recovers_counts_of_older_run(train_options):
    result = train("run", settings=SETTINGS, **train_options)
    count = sum(p.numel() for p in Captioner.load("run").model.network.parameters())
    run = RunFolder.open("run")
    assert run.facts.pop("parameters") == {"trainable": count, "frozen_encoder": 0, "total": count}
    assert read_parameter_counts(run) == result.parameters
    del run.facts["validation_clips_hash"], run.settings["scoring"]["optional_metrics"]
    run.write("run.json", run.to_dict())
    assert train("run", settings=SETTINGS, **train_options) == result


def test_train_counts_parameters_of_custom_encoder(train_options, tmp_path):
    (tmp_path / "scaled.py").write_text(ENCODER_SOURCE)
    options = train_options | {"encoder": "scaled.py:Scaled"}
    counts = train("run", settings=SETTINGS, **options).parameters
    assert (counts.frozen_encoder, counts.total) == (12, counts.trainable + 12)
