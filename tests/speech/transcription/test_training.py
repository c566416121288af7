"""Fine-tuning a tiny Whisper model on the synthetic corpus."""

import json
import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import soundfile
import torch
from safetensors.torch import load_file
from transformers import pipeline
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from aac_datasets import AudioFolder
from aac_datasets.base.errors import UsageError
from aac_datasets.base.tables import write_csv
from aac_datasets.speech.transcription import Transcriber, evaluate
from aac_datasets.speech.transcription.config import AugmentationConfig
from aac_datasets.speech.transcription.data import (
    UtteranceSet,
)
from aac_datasets.speech.transcription.model import PretrainedWhisper
from aac_datasets.speech.transcription.module import ExampleSet, WhisperModule
from tests.support.corpora import snapshot_mtimes
from tests.support.speech_corpus import PITCHES, synthesize_word

FROZEN = {"encoder.frozen": True}


def read_weights(directory):
    return load_file(directory / "model.safetensors")


def get_losses(run):
    return [row[name] for row in run.log() for name in ("train_loss", "val_loss")]


@pytest.fixture
def count_encoded():
    """A function that returns how many clips Whisper's encoder has processed."""
    forward = WhisperEncoder.forward
    with mock.patch.object(WhisperEncoder, "forward", autospec=True, side_effect=forward) as spy:
        yield lambda: sum(len(call.args[1]) for call in spy.call_args_list)


def test_train_converges_and_averages_ten_checkpoints(trained_run, whisper_directory):
    run, sets = trained_run
    assert evaluate(whisper_directory, sets["test"], language="en").wer >= 100
    assert run.scores()[str(sets["test"])]["wer"] == 0
    by_loss = sorted(run.log(), key=lambda row: row["val_loss"])
    assert run.read("training.json")["best_epochs"] == [row["epoch"] for row in by_loss[:10]]
    rates = [row["rate"] for row in run.log()]  # 2 updates per epoch, 12 warm-up updates
    assert [rates[2], rates[5], rates[23]] == pytest.approx([0.005, 0.01, 0.005])


def test_train_saves_model_that_transformers_loads(trained_run):
    run, sets = trained_run
    recognize = pipeline("automatic-speech-recognition", str(run.path / "model"), device="cpu")
    clip = UtteranceSet.read(sets["test"], None).items[1].clip.read()
    options = {"max_new_tokens": 8, "num_beams": 1}
    assert recognize(clip, generate_kwargs=options)["text"].strip() == "re"


def test_train_saves_language_with_model(train_run):
    directory = train_run(language="fr", epochs=1).path / "model"
    assert Transcriber.load(directory).language == "fr"
    assert Transcriber.load(directory, language="en").language == "en"
    path = directory / "generation_config.json"
    for spelling in ("french", "<|fr|>"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"language": spelling}))
        assert Transcriber.load(directory).language == "fr"


def test_train_rejects_test_set_without_words(train_run, sets, tmp_path):
    write_csv(sets["test"], ("file_name", "text"), [("test0.wav", "...")])
    with pytest.raises(UsageError, match="no transcripts"):
        train_run()
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("component", ["encoder", "decoder"])
@pytest.mark.parametrize("start", ["pretrained", "random"])
@pytest.mark.parametrize("frozen", [False, True])
def test_train_initializes_and_freezes_components(
    train_run, whisper_directory, component, start, frozen
):
    run = train_run(rate=1e-5, random_rate=1e-3, **{component: {"start": start, "frozen": frozen}})
    before, after = read_weights(whisper_directory), read_weights(run.path / "model")
    name = f"model.{component}.layers.0.fc1.weight"
    other = name.replace(component, {"encoder": "decoder", "decoder": "encoder"}[component])
    max_change = float((after[name] - before[name]).abs().max())
    assert (
        max_change > 0.1 if start == "random" else (max_change == 0) == frozen and max_change < 1e-4
    )
    assert 0 < (after[other] - before[other]).abs().max() < 1e-4  # trained at the lower `rate`
    trained = read_weights(run.path)
    assert (name in trained) != frozen
    assert "model.encoder.embed_positions.weight" not in trained
    assert run.facts["trainable_parameters"] == sum(t.numel() for t in trained.values())


def test_train_caches_frozen_encoder_without_changing_loss(train_run, sets, count_encoded, root):
    del sets["test"]
    cached = train_run("a", epochs=3, **FROZEN)
    assert count_encoded() == 15
    train_run("b", **FROZEN, **{"decoder.start": "random"})
    assert count_encoded() == 15
    assert get_losses(train_run("c", epochs=3, cache=False, **FROZEN)) == pytest.approx(
        get_losses(cached), 1e-4
    )
    assert count_encoded() == 15 + 3 * 15
    train_run("d", augment=True, **FROZEN)
    assert count_encoded() == 60 + 2 * 12
    train_run("e", window=1, **FROZEN)
    train_run("f", **FROZEN, **{"encoder.start": "random"})
    assert len(list((root / "embeddings").iterdir())) == 3


def test_train_caches_segments_separately(train_run, sets, tmp_path):
    rng, labels = np.random.default_rng(0), [*PITCHES] * 2
    clips = [np.resize(synthesize_word(word, rng), 16_000) for word in labels]
    soundfile.write(tmp_path / "all.flac", np.concatenate(clips), 8000)
    rows = [("all.flac", word, 2 * index, 2 * index + 2) for index, word in enumerate(labels)]
    write_csv(tmp_path / "all.csv", ("file_name", "text", "start", "end"), rows)
    sets["train"] = [tmp_path / "all.csv", sets["train"]]
    cached, direct = train_run("a", **FROZEN), train_run("b", cache=False, **FROZEN)
    assert get_losses(cached) == pytest.approx(get_losses(direct), 1e-4)


def test_example_set_applies_speed_and_masks(whisper_directory, sets):
    whisper, clips = (
        PretrainedWhisper(str(whisper_directory)),
        [UtteranceSet.read(sets["train"], None)],
    )

    def compute_features(augmentation=None):
        examples = ExampleSet(whisper, clips, augmentation)
        return examples.compute_features(examples.load_audio([2], np.random.default_rng(0)))[0]

    def count_frames(clip):
        return int((clip.amax(0) > clip.min()).sum())

    torch.manual_seed(0)
    plain, slow = compute_features(), compute_features(AugmentationConfig((0.5,), 0, 0, 0, 0))
    assert count_frames(slow) == pytest.approx(2 * count_frames(plain), abs=3)
    assert slow[:, 9].argmax() < plain[:, 9].argmax()
    masked = compute_features(AugmentationConfig((1,), 3, 0.3, 3, 0.3))
    zeros = masked[:, : count_frames(plain) - 3] == 0
    assert zeros.all(0).any()
    assert zeros.all(1).any()
    assert torch.equal(masked[masked != 0], plain[masked != 0])
    assert torch.equal(masked[:, count_frames(plain) :], plain[:, count_frames(plain) :])


def test_train_resumed_run_matches_uninterrupted_run(train_run):
    options = {"epochs": 3, "augment": True, "select_by": "wer", "decoder.start": "random"}
    uninterrupted, loss, calls = (
        train_run("uninterrupted", **options),
        WhisperModule.loss,
        iter(range(99)),
    )

    def interrupt_fifth_call(*arguments):
        if next(calls) == 4:
            raise KeyboardInterrupt
        return loss(*arguments)

    with mock.patch.object(WhisperModule, "loss", interrupt_fifth_call):
        with pytest.raises(KeyboardInterrupt):
            train_run(**options)
        resumed = train_run(**options)
    assert next(calls) == 10
    assert "val_wer" in resumed.log()[0]
    torch.testing.assert_close(
        read_weights(resumed.path), read_weights(uninterrupted.path), atol=0, rtol=0
    )


def test_train_skips_finished_run_and_rejects_changes(train_run, sets, count_encoded):
    run = train_run()
    before, count = snapshot_mtimes(run.path / "model"), count_encoded()
    train_run()
    assert (snapshot_mtimes(run.path / "model"), count_encoded()) == (before, count)
    assert train_run(beam=1).scores()[str(sets["test"])]["beam"] == 1
    with pytest.raises(UsageError, match="epochs was 2"):
        train_run(epochs=3)
    sets["train"].write_text(sets["train"].read_text().replace("mi", "fa"))
    with pytest.raises(UsageError, match="train_clips was"):
        train_run()


def test_train_drops_clips_longer_than_window(train_run, sets, caplog):
    for count in (1, 2):
        soundfile.write(sets["train"].with_name(f"train{count}.wav"), np.ones(17_000) / 2, 8000)
        if count == 1:
            assert train_run().facts["left_out"] == 1
            assert "are skipped: 'train1.wav'" in caplog.text
    with pytest.raises(UsageError, match="2 of the 12 clips"):
        train_run("other")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"window": 3}, "at most 2 s"),
        ({"language": "english"}, "en, fr"),
        ({"decoder.frozen": True, **FROZEN}, "nothing to train"),
        ({"speeds": [0]}, "from 0.5 to 2"),
    ],
)
def test_train_rejects_invalid_settings_without_writing(train_run, tmp_path, overrides, message):
    with pytest.raises(UsageError, match=message):
        train_run(**overrides)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("frozen", [False, True])
def test_train_bfloat16_matches_float32(train_run, each_device, frozen):
    options = {"encoder.frozen": frozen, "augment": not frozen}
    reduced, exact = (
        train_run("a", precision="bfloat16", device=each_device, **options),
        train_run("b", **options),
    )
    assert get_losses(reduced) != get_losses(exact)
    assert get_losses(reduced) == pytest.approx(get_losses(exact), 0.05)
    assert Transcriber.load(reduced.path, device=each_device).whisper.device == each_device


def test_train_on_two_ranks_matches_one_rank(train_run, whisper_directory, sets, tmp_path):
    single_rank = train_run(**FROZEN)
    arguments = [word for role, path in sets.items() for word in (f"--{role}", path)]
    arguments += [
        "--out",
        tmp_path / "two",
        "--root",
        tmp_path,
        "--model",
        whisper_directory,
        "--json",
    ]
    arguments += (
        "--device cpu --set epochs=2 batch_size=5 rate=3e-3 beam=2 encoder.frozen=true".split()
    )
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    command = f"{launch} -m aac_datasets speech transcription train".split()
    result = subprocess.run(
        [sys.executable, *command, *arguments],
        capture_output=True,
        text=True,
        timeout=300,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["scores"] == single_rank.scores()
    torch.testing.assert_close(
        read_weights(tmp_path / "two"), read_weights(single_rank.path), atol=1e-4, rtol=0
    )


def test_train_stores_documented_setting_names(trained_run):
    settings = trained_run[0].settings
    names = (
        "model language window encoder decoder augment augmentation cache epochs batch_size "
        "accumulation rate random_rate warm_up clip_norm precision select_by average patience "
        "beam seed tensorboard data"
    )
    assert list(settings) == names.split()
    assert list(settings["encoder"]) == list(settings["decoder"]) == ["start", "frozen"]
    names = "speeds time_masks time_share frequency_masks frequency_share"
    assert list(settings["augmentation"]) == names.split()


def test_train_accepts_dataset_and_dataframe(train_run, sets):
    utterances = AudioFolder(sets["train"]).select(range(4))
    sets |= {"train": utterances, "val": AudioFolder(sets["val"]).to_pandas(), "test": ()}
    run = train_run(epochs=1)
    assert "[4 clips " in run.settings["data"]["train"][0]
    sets["val"] = utterances.to_pandas().tail(1)
    with pytest.raises(UsageError, match="Data leakage"):
        train_run("leaking")
