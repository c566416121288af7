import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from aac_datasets import Captioner, evaluate, train
from aac_datasets.base.errors import AacDatasetsError, DataError, UsageError
from aac_datasets.metrics import Scorer, read_candidates
from aac_datasets.training import RunFolder
from tests.support.caption_corpus import (
    CAPTION_TEMPLATES,
    TINY_SETTINGS,
    to_set_arguments,
    write_clips,
)
from tests.support.commands import run_command, start_command
from tests.support.fense import install_fake_fense_models
from tests.support.golden import write_convnext_checkpoint
from tests.support.torchrun import run_with_torchrun
from tests.support.waiting import wait_until

CONVERGING_SETTINGS = TINY_SETTINGS | {
    "epochs": 40,
    "width": 32,
    "learning_rate": 0.005,
    "validate_every": 10,
    "average": 1,
}
TEST_FILES = [f"test-{index}.wav" for index in range(4)]
FLAGS = "--train train.csv --val val.csv --test test.csv --encoder logmel --device cpu".split()


def load_weights(run):
    return load_file(Path(run) / "model.safetensors")


def test_train_command_embeds_trains_and_scores(train_options, cli):
    result = cli("train", "--out", "run", *FLAGS, *to_set_arguments(CONVERGING_SETTINGS), "--json")
    scores = json.loads(result.stdout)["scores"]["test.csv"]
    captions = read_candidates("run/predictions/test.csv")
    assert list(captions.values()) == ["a low tone", "a high tone"] * 2
    assert Captioner.load("run").caption(TEST_FILES) == list(captions.values())
    assert evaluate("run/predictions/test.csv", "test.csv").to_dict().items() <= scores.items()
    assert (scores["rouge_l"], scores["caveats"]) == (1, [])
    assert "Epoch 40 of 40" in result.stderr
    assert "val-1.wav: a high tone" in result.stderr
    log = RunFolder.open("run").log()
    assert [log[n]["rate"] for n in (0, 20)] == pytest.approx([0.005, 0.0025])
    assert log[-1]["val_loss"] < log[9]["val_loss"]


def test_task_token_selects_caption_style(train_options):
    for name in ("train", "val", "test"):
        write_clips(Path(f"{name}.csv"), 10 if name == "train" else 4, CAPTION_TEMPLATES)
    result = train("run", **train_options, settings=CONVERGING_SETTINGS)
    assert list(result.scores) == ["test.csv (plain)", "test.csv (wordy)"]
    captioner = Captioner.load("run")
    for task, template in CAPTION_TEMPLATES.items():
        assert captioner.caption(TEST_FILES[:2], task=task) == [
            *map(template.format, ("low", "high"))
        ]


def test_train_init_extends_vocabulary_of_moved_run(train_options):
    encoder_options = {"weights": write_convnext_checkpoint(Path()), "encoder": "convnext"}
    train("first", **train_options | encoder_options, settings=TINY_SETTINGS)
    encoder_options["weights"].unlink()
    shutil.rmtree("embeddings")
    parent_model = Captioner.load(shutil.move("first", "moved")).model
    sets = {
        n: write_clips(Path(f"new-{n}.csv"), 4, words=("deep", "shrill")) for n in ("train", "val")
    }
    low_rate = {"epochs": 1, "learning_rate": 1e-5}
    result = train("tuned", **sets, test="train.csv", init="moved", settings=low_rate)
    shutil.rmtree("moved")
    tuned = Captioner.load("tuned")
    assert tuned.model.vocabulary.tokens == (*parent_model.vocabulary.tokens, "deep", "shrill")
    for name, tensor in parent_model.network.state_dict().items():
        torch.testing.assert_close(
            load_weights("tuned")[name][: len(tensor)], tensor, atol=1e-4, rtol=0
        )
    assert (
        tuned.caption("train-0.wav")
        == read_candidates("tuned/predictions/train.csv")["train-0.wav"]
    )
    assert "trained on 10 of these clips" in result.scores["train.csv"]["caveats"][0]
    with pytest.raises(DataError, match="not the encoder that is needed"):
        train("other", **sets, init="tuned", encoder="logmel")


def test_train_init_learns_new_words_at_tuning_rate(train_options):
    train("first", **train_options, settings=CONVERGING_SETTINGS)
    csv_paths = {
        name: write_clips(Path(f"{name}.csv"), 10, words=("deep", "shrill")) for name in "ab"
    }
    sets = {"train": csv_paths["a"], "val": csv_paths["b"], "init": "first"}
    train("tuned", **sets, settings={"batch_size": 1, "validate_every": 20, "average": 1})
    assert Captioner.load("tuned").caption(TEST_FILES[:2]) == ["a deep tone", "a shrill tone"]
    train("explicit", **sets, settings={"epochs": 1, "learning_rate": 0.01})
    assert [RunFolder.open(run).log()[0]["rate"] for run in ("tuned", "explicit")] == [3e-4, 0.01]


def test_train_command_resumes_exactly_after_kill(train_options, monkeypatch):
    monkeypatch.setenv("AAC_DATASETS_CHECKPOINT_SECONDS", "0.2")
    arguments = [
        "train",
        *FLAGS,
        *to_set_arguments(TINY_SETTINGS | {"epochs": 80, "validate_every": 5}),
        "--out",
    ]
    with start_command(*arguments, "killed") as process:
        wait_until(Path("killed/checkpoints/resume.safetensors").exists)
        process.kill()
    assert not RunFolder.open("killed").is_trained
    assert "Resuming" in run_command(*arguments, "killed").stderr
    assert run_command(*arguments, "uninterrupted").returncode == 0
    torch.testing.assert_close(
        load_weights("killed"), load_weights("uninterrupted"), rtol=0, atol=0
    )


def test_train_command_on_two_ranks_matches_one_rank(train_options, cli):
    deterministic = {"dropout": 0, "projection_dropout": 0, "mixup_alpha": 0, "spec_augment": False}
    # Batches of 3, 3, 3 and 1: uneven slices, and an empty slice on one rank.
    arguments = [
        "train",
        *FLAGS,
        *to_set_arguments(TINY_SETTINGS | deterministic | {"batch_size": 3}),
        "--json",
        "--out",
    ]
    distributed, single = run_with_torchrun(*arguments, "two"), cli(*arguments, "one")
    assert json.loads(distributed.stdout)["scores"] == json.loads(single.stdout)["scores"], (
        distributed.stderr
    )
    for distributed_row, single_row in zip(
        *(RunFolder.open(run).log() for run in ("two", "one")), strict=True
    ):
        assert distributed_row | {"seconds": 0} == pytest.approx(
            single_row | {"seconds": 0}, rel=1e-5
        )
    width = TINY_SETTINGS["width"]
    distributed_weights, single_weights = load_weights("two"), load_weights("one")
    for name in distributed_weights:
        # The key bias's gradient is only rounding error, which Adam amplifies.
        if name.endswith("in_proj_bias"):
            distributed_weights[name][width : 2 * width] = single_weights[name][width : 2 * width]
    torch.testing.assert_close(distributed_weights, single_weights, rtol=0, atol=2e-5)


def test_train_with_prefetched_frames_matches_resident_frames(train_options, monkeypatch):
    train_options["train"] = ["train.csv", write_clips(Path("more.csv"), 5)]
    train("resident", **train_options, settings=TINY_SETTINGS, device="cpu")
    monkeypatch.setenv("AAC_DATASETS_RESIDENT_BYTES", "0")
    train("prefetched", **train_options, settings=TINY_SETTINGS, device="cpu")
    torch.testing.assert_close(load_weights("prefetched"), load_weights("resident"), rtol=0, atol=0)


def test_train_command_summarizes_seeds(train_options, cli):
    result = cli(
        "train",
        "--out",
        "runs",
        *FLAGS,
        *to_set_arguments(TINY_SETTINGS),
        "--seeds",
        1,
        2,
        "--json",
    )
    summary = json.loads(result.stdout)
    values = [RunFolder.open(f"runs/seed-{n}").scores()["test.csv"]["rouge_l"] for n in (1, 2)]
    assert summary["scores"]["test.csv"]["rouge_l"]["values"] == values
    assert summary == json.loads(Path("runs/summary.json").read_text())
    text = cli("train", "--out", "runs", *FLAGS, *to_set_arguments(TINY_SETTINGS), "--seeds", 1, 2)
    assert "Means of 2 seeds, with their ranges." in text.stdout
    assert f"({min(values):.4f} to {max(values):.4f})" in text.stdout
    name = "decoder.classifier.weight"
    assert not torch.equal(load_weights("runs/seed-1")[name], load_weights("runs/seed-2")[name])


@pytest.mark.parametrize("metric", ["fense", "cider_d", "loss"])
def test_train_selects_best_epoch_by_metric(train_options, publish, metric):
    if metric == "fense":
        install_fake_fense_models(publish, Path("bert").absolute())
    settings = CONVERGING_SETTINGS | {"epochs": 12, "validate_every": 1, "select_by": metric}
    result = train("run", **train_options | {"test": None}, settings=settings)
    curve = [row[f"val_{metric}"] for row in RunFolder.open("run").log()]
    best = (min if metric == "loss" else max)(curve)
    assert len(set(curve)) > 1
    assert result.outcome.best_epochs == [curve.index(best) + 1]
    assert "chose the checkpoint" in result.scores["val.csv"]["caveats"][0]
    if metric != "loss":
        assert result.scores["val.csv"][metric] == pytest.approx(best)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "epoch=3"], "Did you mean epochs"),
        (["--set", "metrics=bleu_9"], "bleu_9"),
        (["--set", "select_by=fense"], "select_by=cider_d"),
        (["--recipe", "conete"], "Choose from"),
        (["--test", "absent.csv"], "absent.csv"),
        (["--test", "clotho"], "Name one: clotho:dev"),
        (["--test", "clotho:eval"], "aac-datasets-download"),
        (["--val", "train.csv"], "none is left to train on"),
    ],
)
def test_train_command_rejects_invalid_input_before_embedding(
    train_options, cli, monkeypatch, arguments, message
):
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: None)
    result = cli("train", "--out", "run", *FLAGS, *arguments)
    assert result.returncode in (1, 2)
    assert message in result.stderr
    assert not Path("run").exists()
    assert not Path("embeddings").exists()


@pytest.mark.parametrize("method", ["corpus_scores", "score"])
def test_train_resumes_after_metric_failure(train_options, monkeypatch, method):
    original = getattr(Scorer, method)

    def fail_after_start(*arguments):
        if not Path("run").exists():  # the check of the metrics before training
            return original(*arguments)
        raise AacDatasetsError("The metric failed.")

    expected = train("uninterrupted", **train_options, settings=TINY_SETTINGS, device="cpu")
    with monkeypatch.context() as patch:
        patch.setattr(Scorer, method, fail_after_start)
        with pytest.raises(AacDatasetsError, match="metric failed"):
            train("run", **train_options, settings=TINY_SETTINGS, device="cpu")
    expected_file = (
        "predictions/test.csv" if method == "score" else "checkpoints/resume.safetensors"
    )
    assert Path("run", expected_file).exists()
    assert (
        train("run", **train_options, settings=TINY_SETTINGS, device="cpu").scores
        == expected.scores
    )
    torch.testing.assert_close(load_weights("run"), load_weights("uninterrupted"), rtol=0, atol=0)


def test_finished_run_accepts_new_test_set_but_not_new_training_data(train_options):
    train("run", **train_options, settings=TINY_SETTINGS)
    mtime = Path("run/model.safetensors").stat().st_mtime_ns
    Path("more").mkdir()
    other = train_options | {"test": write_clips(Path("more/test.csv"), 2)}
    assert [*train("run", **other, settings=TINY_SETTINGS).scores] == ["more/test.csv"]
    scores = json.loads(Path("run/scores.json").read_text())
    assert {name: entry["stem"] for name, entry in scores.items()} == {
        "test.csv": "test",
        "more/test.csv": "test-2",
    }
    assert Path("run/model.safetensors").stat().st_mtime_ns == mtime
    write_clips(Path("train.csv"), 10, words=("deep", "shrill"))
    with pytest.raises(UsageError, match="training_data_hash"):
        train("run", **train_options, settings=TINY_SETTINGS)


def test_train_keeps_predictions_of_same_named_uncaptioned_sets(train_options):
    prediction_paths = []
    for directory, clip in zip("ab", TEST_FILES, strict=False):
        Path(directory, "clips").mkdir(parents=True)
        shutil.copy(clip, Path(directory, "clips"))
        prediction_paths += train(
            "run", **train_options | {"test": f"{directory}/clips"}, settings=TINY_SETTINGS
        ).predictions.values()
    assert [[*read_candidates(path)] for path in prediction_paths] == [
        TEST_FILES[:1],
        TEST_FILES[1:2],
    ]


def test_train_learns_in_bfloat16(train_options, each_real_device):
    result = train(
        "run",
        **train_options,
        settings=CONVERGING_SETTINGS | {"precision": "bfloat16"},
        device=each_real_device,
    )
    assert result.scores["test.csv"]["rouge_l"] == 1
