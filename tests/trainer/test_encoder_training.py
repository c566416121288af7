import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from aac_datasets import Captioner, train
from aac_datasets.base.errors import DataError, UsageError
from aac_datasets.cache import EmbeddingCache
from aac_datasets.captioner import export_model
from aac_datasets.encoders import load_encoder
from aac_datasets.recipes.encoder_training import EncoderTrainingModule
from tests.support.caption_corpus import TINY_SETTINGS
from tests.support.speech_corpus import write_whisper

pytest.importorskip("transformers")
SETTINGS = TINY_SETTINGS | {"unfrozen_stages": 1, "encoder_rate": 0.01, "epochs": 2}


@pytest.fixture
def options(train_options, tmp_path):
    """The arguments of `train`, with a small Whisper encoder."""
    write_whisper(tmp_path / "whisper")
    return train_options | {"encoder": f"hf:{tmp_path}/whisper,pool=4", "settings": SETTINGS}


def test_train_stores_the_tuned_encoder_for_caption_export_and_init(options, cli):
    pretrained = load_encoder(options["encoder"])
    result = train("run", **options)
    (frozen_cache,) = Path("embeddings").iterdir()
    assert train("run", **options).scores == result.scores
    shutil.rmtree("whisper")
    captioner = Captioner.load(export_model("run", "export"))
    assert "tuned on the training data" in Path("export/README.md").read_text()
    before, after = (each.network.state_dict() for each in (pretrained, captioner.encoder))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert {name.partition(".")[0] for name in changed} == {"layers", "layer_norm"}
    decoder_count = sum(p.numel() for p in captioner.model.network.parameters())
    assert result.parameters.trainable == decoder_count + sum(after[n].numel() for n in changed)
    assert result.parameters.total == decoder_count + pretrained.parameter_count
    with result.predictions["test.csv"].open() as file:
        expected = [row[1] for row in csv.reader(file)][1:]
    assert [each.text for each in captioner.caption_clips("test.csv")] == expected
    with pytest.raises(DataError, match="weights hash"):
        captioner.caption_clips("test.csv", embeddings=frozen_cache)
    assert cli("report", "run", "--out", "run.html").returncode == 0
    train("child", train="train.csv", val="val.csv", init="run", settings={"epochs": 1})
    (tuned_cache,) = set(Path("embeddings").iterdir()) - {frozen_cache}
    assert EmbeddingCache(tuned_cache).encoder == captioner.encoder.identity != pretrained.identity


def test_train_resumes_encoder_training_exactly(options, monkeypatch):
    train("uninterrupted", **options, device="cpu")
    compute_loss, batches = EncoderTrainingModule.loss, []

    def fail_in_second_epoch(module, batch):
        batches.append(batch)
        if len(batches) == 5:
            raise KeyboardInterrupt
        return compute_loss(module, batch)

    monkeypatch.setattr(EncoderTrainingModule, "loss", fail_in_second_epoch)
    with pytest.raises(KeyboardInterrupt):
        train("resumed", **options, device="cpu")
    train("resumed", **options, device="cpu")
    assert len(batches) == 7
    for name in ("model.safetensors", "encoder/model.safetensors"):
        actual, expected = (load_file(f"{run}/{name}") for run in ("resumed", "uninterrupted"))
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_train_applies_the_encoder_rate_on_the_accelerator(options, accelerator):
    """AdamW's first update moves a parameter by its learning rate."""
    before = load_encoder(options["encoder"], device="cpu").network.state_dict()
    options["settings"] = SETTINGS | {"epochs": 1, "batch_size": 16, "encoder_rate": 1e-4}
    train("run", **options, device=str(accelerator))
    after = load_file("run/encoder/model.safetensors")
    change = max(float((after[name] - before[name]).abs().max()) for name in before)
    assert change == pytest.approx(1e-4, rel=0.01)


def test_train_refuses_an_encoder_or_clips_that_cannot_be_trained(options):
    for encoder in ("logmel", "precomputed", f"logmel + {options['encoder']}"):
        with pytest.raises(UsageError, match="cannot be trained"):
            train("run", **options | {"encoder": encoder})
    train("frozen", **options | {"settings": TINY_SETTINGS | {"epochs": 1}})
    assert "encoder_training" not in json.loads(Path("frozen/run.json").read_text())["settings"]
    Path("train-0.wav").unlink()
    with pytest.raises(DataError, match=r"needs the audio.*train-0\.wav"):
        train("run", **options)
