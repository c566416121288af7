import json
import math
import shutil
from unittest import mock

import pytest
import torch

from aac_datasets import AacDatasetsError, Retriever, train, train_sweep
from aac_datasets.backends.agreement import DeviceMismatchError
from aac_datasets.metrics.ranking import RANKING_METRICS
from aac_datasets.recipes.files import load_recipe
from aac_datasets.retrieval.module import RetrievalModule
from aac_datasets.training import RunFolder
from aac_datasets.training.checkpoints import read_weights
from tests.support.caption_corpus import to_set_arguments
from tests.support.emulated_device import corrupt_operator
from tests.support.retrieval import get_training_options, train_retriever
from tests.support.text_models import save_text_model
from tests.support.torchrun import run_with_torchrun

DETERMINISTIC = {"text_dropout": 0, "frame_masking": 0, "epochs": 1}


def read_final_weights(directory):
    return read_weights(RunFolder.open(directory).weights_path)[0]


def to_arguments(options):
    flags = [(f"--{name}", value) for name, value in options.items() if name != "settings"]
    return [*(item for pair in flags for item in pair), *to_set_arguments(options["settings"])]


def test_train_learns_to_rank(workspace, cli):
    result = cli(
        "train", "--out", workspace / "run", *to_arguments(get_training_options(workspace))
    )
    (scores,) = json.loads((workspace / "run/scores.json").read_text()).values()
    assert (scores["clips"], scores["queries"]) == (15, 30)
    assert scores["map_at_10"] > 0.8  # 0.2 by chance
    assert tuple(scores["intervals"]) == RANKING_METRICS
    assert "aac-datasets search --model" in result.stdout


def test_train_resumes_exactly(workspace, tmp_path):
    with (
        mock.patch.object(RetrievalModule, "validate", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        train_retriever(workspace, tmp_path / "run")
    train_retriever(workspace, tmp_path / "run")
    expected = read_final_weights(workspace / "run")
    torch.testing.assert_close(read_final_weights(tmp_path / "run"), expected, rtol=0, atol=0)


def test_train_drops_test_clips_from_training(workspace, tmp_path):
    options = get_training_options(workspace, epochs=1)
    copy = shutil.copy(workspace / "test/dog-rain-0.npy", tmp_path / "copy.npy")
    (tmp_path / "more.csv").write_text(
        f"file_name,caption\n{copy},dog\n{workspace}/train/dog-car-0.npy,car\n"
    )
    options["train"] = [options["train"], tmp_path / "more.csv"]
    assert train(tmp_path / "run", **options).dropped == 1


def test_torchrun_shares_negatives_between_ranks(workspace, tmp_path):
    options = get_training_options(workspace, epochs=1, temperature=1, learning_rate=1e-9)
    process = run_with_torchrun("train", "--out", tmp_path / "two", *to_arguments(options))
    assert process.returncode == 0, process.stderr
    (row,) = RunFolder.open(tmp_path / "two").log()
    # An untrained model's loss is about the logarithm of the number of candidates.
    assert row["train_loss"] == pytest.approx(math.log(15), abs=0.15)


def test_accelerator_trains_and_searches_like_cpu(workspace, tmp_path, accelerator):
    scores = {}
    for name, device in {"cpu": "cpu", "accelerator": str(accelerator)}.items():
        train_retriever(workspace, tmp_path / name, device=device, **DETERMINISTIC)
        retriever = Retriever.load(tmp_path / name, device=device)
        scores[name] = {
            h.file_name: h.score for h in retriever.search(workspace / "test", "dog", 15)
        }
    assert scores["accelerator"] == pytest.approx(scores["cpu"], abs=0.02)


def test_load_refuses_device_that_computes_wrongly(workspace, emulated_device):
    with corrupt_operator(torch.ops.aten.native_layer_norm), pytest.raises(DeviceMismatchError):
        Retriever.load(workspace / "run", device=emulated_device)


def test_tuned_text_layers_are_stored_and_inherited(workspace, tmp_path):
    result = train_retriever(workspace, tmp_path / "run", tuned_layers=1, text_rate=0.01, epochs=1)
    tuned = Retriever.load(result.folder, device="cpu")
    layers, frozen_layers = (
        each.model.network.text_encoder.model.encoder.layer
        for each in (tuned, Retriever.load(workspace / "run", device="cpu"))
    )
    pairs = zip(layers, frozen_layers, strict=True)
    assert [a.output.dense.weight.equal(b.output.dense.weight) for a, b in pairs] == [True, False]
    (expected,) = result.scores.values()
    assert tuned.evaluate(workspace / "test.csv").scores["map_at_10"] == expected["map_at_10"]
    options = get_training_options(workspace) | {"init": result.folder, "settings": {"epochs": 1}}
    with pytest.raises(AacDatasetsError, match="--set tuned_layers=1"):
        train(tmp_path / "child", **options)


def test_init_continues_from_parent_and_reports_its_clips(workspace, tmp_path):
    options = get_training_options(workspace) | {"init": workspace / "run"}
    options |= {"train": options["test"], "test": options["train"]}
    options["settings"] = {"epochs": 1, "learning_rate": 1e-9}
    (scores,) = train(tmp_path / "child", **options).scores.values()
    expected = read_final_weights(workspace / "run")
    for name, weight in read_final_weights(tmp_path / "child").items():
        assert ".layers.0." in name or weight.allclose(expected[name], atol=1e-6)  # not BatchNorm
    assert (
        "The --init model was trained on 120 of these clips, or their sources." in scores["caveats"]
    )


def test_sweep_ranks_by_validation_map(workspace, tmp_path, cli):
    options = get_training_options(workspace, epochs=1)
    del options["settings"]["learning_rate"]
    summary = train_sweep(tmp_path / "sweep", {"learning_rate": [1e-9, 0.02]}, **options)
    assert (summary["ranked_by"], summary["best"]) == ("val_map_at_10", "learning_rate=0.02")
    baseline = tmp_path / "sweep" / summary["groups"][1]["name"]
    table = json.loads(cli("evaluate", workspace / "run", "--against", baseline, "--json").stdout)
    assert table["systems"][1]["paired"]["map_at_10"]["p_value"] < 0.05
    with pytest.raises(AacDatasetsError, match="different systems"):
        train_sweep(tmp_path / "mixed", {"recipe": ["default", "retrieval"]}, train="a.csv")


def test_run_keeps_local_text_model_and_refuses_another(workspace, tmp_path):
    run = shutil.copytree(workspace / "run", tmp_path / "run")
    assert Retriever.load(run).model.network.text_encoder.name == str(run / "text_model")
    save_text_model(run / "text_model", ["dog"], seed=1)
    with pytest.raises(AacDatasetsError, match="has changed since"):
        Retriever.load(run)


def test_recipe_file_extends_retrieval(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text('extends = "retrieval"\ntrain = "clotho:dev"\ntext_model = "./bert"\n')
    assert load_recipe(path).model.text_model == str(tmp_path / "bert")
    with pytest.raises(AacDatasetsError, match="'beam' is not a setting"):
        load_recipe(path, {"beam": 2})
