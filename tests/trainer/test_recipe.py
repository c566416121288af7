from pathlib import Path

import pytest
import torch

from aac_datasets import Captioner, train
from aac_datasets.base.config import format_toml
from aac_datasets.captioner.trainer import RECIPES, load_recipe
from aac_datasets.training.results import read_training_clips
from tests.support.caption_corpus import TINY_SETTINGS
from tests.support.captioner import TASKS
from tests.support.golden import create_convnext_state
from tests.support.workspace import fill_workspace


def test_packaged_recipes_train(tmp_path, monkeypatch, publish):
    monkeypatch.chdir(tmp_path)
    fill_workspace(tmp_path, publish)
    settings = TINY_SETTINGS | {"epochs": 1, "select_by": "cider_d"}
    for recipe in sorted({*RECIPES} - {"default", "medium"}):  # these two name no data
        changes = {"reranker.epochs": 1, "sentence_model": None} if "plus" in recipe else {}
        result = train(recipe, recipe, root="data", encoder="convnext", settings=settings | changes)
        data, model = load_recipe(recipe).data, Captioner.load(result.folder).model
        assert tuple(result.scores) == data.test
        assert (model.search.decoding == "rerank") == bool(model.reranker) == bool(changes)
        assert {clips.name for clips in read_training_clips(Path(recipe), Path("data"))} == {
            *data.train
        }
        if recipe.startswith("conette"):
            assert list(model.vocabulary.tasks) == TASKS
            assert model.default_task == data.val[0].partition(":")[0]
            assert result.scores["audiocaps:test"]["task"] == "audiocaps"
            assert result.scores["audiocaps:test"]["encoder_has_heard_it"] is False
        else:
            assert not model.vocabulary.tasks
    torch.save(create_convnext_state("other"), other := "other.pth")
    unknown = train("own", "cnext-audiocaps", root="data", weights=other, settings=settings)
    assert "may have been trained on" in unknown.scores["audiocaps:test"]["caveats"][0]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("cnext-clotho", (400, 512, 1, 1, 0.2, 3, 20, True, "fense", "convnext")),
        ("conette", (400, 512, 1, 1, 0.2, 3, 20, True, "fense", "convnext")),
        ("conette-both", (400, 512, 1, 1, 0.2, 3, 20, True, "fense", "convnext")),
        ("cnext-audiocaps", (100, 512, 1, 10, 0.1, 2, 30, True, "fense", "convnext")),
        ("conette-audiocaps", (100, 512, 1, 10, 0.1, 2, 30, True, "fense", "convnext")),
        ("dcase2024", (400, 64, 8, 1, 0.2, 3, 20, False, "loss", "convnext-dcase2024")),
    ],
)
def test_packaged_recipes_have_published_settings(tmp_path, name, expected):
    recipe = load_recipe(name)
    optimizer = recipe.optimizer
    actual = (
        recipe.epochs,
        optimizer.batch_size,
        optimizer.accumulation,
        optimizer.clip_norm,
        optimizer.label_smoothing,
        recipe.search.beam,
    )
    actual += (
        recipe.search.max_tokens,
        recipe.augment.spec_augment,
        recipe.scoring.select_by,
        recipe.encoder,
    )
    assert actual == expected
    assert (optimizer.learning_rate, optimizer.weight_decay, recipe.augment.mixup_alpha) == (
        5e-4,
        2,
        0.4,
    )
    assert "audiocaps:train" not in recipe.data.train
    (tmp_path / "copy.toml").write_text(format_toml(recipe))
    assert load_recipe(tmp_path / "copy.toml") == recipe


def test_recipe_to_dict_has_stored_keys():
    settings = load_recipe("conette").to_dict()
    sections = {key: " ".join(value) for key, value in settings.items() if isinstance(value, dict)}
    top_level = "epochs seed encoder weights cache init standardize tensorboard".split()
    assert [key for key in settings if key not in sections] == top_level
    assert sections == {
        "data": "train val test val_fraction split_seed "
        "balance keep_overlap never_overlap exclude min_duration "
        "max_duration max_words tasks default_task",
        "model": "width heads layers feedforward dropout projection_dropout",
        "optimizer": "batch_size accumulation learning_rate tuning_rate weight_decay clip_norm "
        "label_smoothing precision",
        "augment": "mixup_alpha spec_augment",
        "search": "beam min_tokens max_tokens ban decoding num_samples temperature top_p "
        "sample_seed consensus_weight prediction_weight similarity_weight likelihood_weight",
        "scoring": "select_by average validate_every patience metrics optional_metrics "
        "tokenization",
    }


def test_load_recipe_resolves_paths_relative_to_file(tmp_path):
    (tmp_path / "mine.toml").write_text('[data]\ntrain = ["a.csv", "clotho:dev"]\nval = "b.csv"\n')
    recipe = load_recipe(tmp_path / "mine.toml")
    assert recipe.data.train == (str(tmp_path / "a.csv"), "clotho:dev")
    assert recipe.optimizer.batch_size < 512
