"""The recipes with a reranker: training, resuming, captioning, export and fine-tuning."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch

from aac_datasets import Captioner, train
from aac_datasets.base.errors import DataError, MissingDataError, UsageError
from aac_datasets.base.tables import write_exact_csv
from aac_datasets.captioner import export_model
from aac_datasets.captioner.network import Network
from aac_datasets.captioner.ngrams import NgramTable
from aac_datasets.captioner.reranker import RERANKER_FILE, Reranker
from aac_datasets.captioner.trainer import reranker as reranker_training
from aac_datasets.recipes.files import load_recipe
from aac_datasets.training.checkpoints import read_weights, write_weights
from aac_datasets.training.parameters import ENCODER_PARAMETER_COUNTS
from tests.support.text_models import save_text_model

SOUNDS = "a dog barks loudly", "heavy rain falls outside"
SIZES = {"width": 16, "heads": 2, "layers": 1, "feedforward": 16}
SETTINGS = {"epochs": 12, "batch_size": 4, "num_samples": 8, "max_tokens": 8, "reranker.epochs": 5}


def write_table(path, count, get_rows):
    """Write clips of two classes. `get_rows` maps a class to its (caption, task) rows."""
    random, rows = np.random.default_rng(list(path.name.encode())), []
    for index in range(count):
        name = f"{path.stem}-{index}.npy"
        np.save(path.parent / name, random.normal(index % 2, 0.2, (random.integers(1, 6), 8)))
        rows += [[name, *row] for row in get_rows(index % 2)]
    write_exact_csv(path, ["file_name", "caption", "task"], rows)
    return path


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    """The arguments of `train`. The captions of the task `long` have one more word."""
    root = tmp_path_factory.mktemp("reranker")

    def get_rows(label):
        return [(SOUNDS[label], "plain"), (f"{SOUNDS[label]} nearby", "long")]

    sentence_model = str(save_text_model(root / "text", " ".join(SOUNDS).split()))
    return {
        "recipe": "medium",
        "train": write_table(root / "train.csv", 16, get_rows),
        "val": write_table(root / "val.csv", 4, get_rows),
        "encoder": "precomputed",
        "settings": SETTINGS | SIZES | {"sentence_model": sentence_model},
        "root": root,
        "device": "cpu",
    }


@pytest.fixture(scope="module")
def run(options):
    return train(options["root"] / "run", **options).folder


def generate_candidates(model, options, task="plain", **arguments):
    captioner = Captioner.load(model, root=options["root"], **{"device": "cpu", **arguments})
    return captioner.generate_candidates(options["root"] / "val-1.npy", num_candidates=8, task=task)


def predict_word(reranker, word, label, task):
    frames = torch.full((4, 8), float(label))
    with torch.no_grad():
        (prediction,) = reranker.predict_references(frames, torch.tensor([4]), [task])
    return prediction.ngram_weights[reranker.table.indices[word,]]


def test_medium_ranks_candidates_by_weighted_terms(run, options):
    candidates = generate_candidates(run, options)
    for candidate in candidates:
        consensus, prediction, similarity = candidate.terms.values()
        assert candidate.score == pytest.approx(consensus + prediction + 0.3 * similarity)
    assert not (run / "reranker").exists()


def test_reranker_predicts_words_from_audio_and_task(run):
    reranker = Reranker.load(run / RERANKER_FILE, 8)
    predict = partial(predict_word, reranker)
    assert predict("rain", 1, "plain") > 2 * predict("rain", 0, "plain")
    assert predict("nearby", 1, "long") > predict("nearby", 1, "plain")


def test_reranker_similarity_is_highest_for_predicted_words(run):
    reranker = Reranker.load(run / RERANKER_FILE, 8)
    sentences = reranker.table.compute_weights([*map(str.split, SOUNDS), ["unseen"]])
    is_first = (sentences.sentence_indices == 0) & (sentences.table_indices >= 0)
    weights = np.zeros(len(reranker.table))
    weights[sentences.table_indices[is_first]] = sentences.weights[is_first]
    same, other, unseen = reranker.compute_similarities(sentences, weights)
    assert same == pytest.approx(1, abs=1e-5)
    assert other < same - 1e-4
    assert unseen == 0


def test_train_resumes_interrupted_reranker_exactly(run, options, tmp_path, monkeypatch):
    validate = reranker_training._RerankerModule.validate

    def interrupt_third_epoch(self, epoch):
        if epoch == 2:
            raise KeyboardInterrupt
        return validate(self, epoch)

    with monkeypatch.context() as patch:
        patch.setattr(reranker_training._RerankerModule, "validate", interrupt_third_epoch)
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path / "run", **options)
    assert (tmp_path / "run/reranker/checkpoints/resume.safetensors").exists()
    with pytest.raises(MissingDataError, match="Run its train command again"):
        Captioner.load(tmp_path / "run")
    train(tmp_path / "run", **options)
    assert (tmp_path / "run" / RERANKER_FILE).read_bytes() == (run / RERANKER_FILE).read_bytes()


def test_export_keeps_reranker(run, options, tmp_path):
    export = export_model(run, tmp_path / "export")
    assert RERANKER_FILE in json.loads((export / "export.json").read_text())["files"]
    assert "Reranker" in (export / "README.md").read_text(encoding="utf-8")
    exported, original = generate_candidates(export, options), generate_candidates(run, options)
    assert [each.text for each in exported] == [each.text for each in original]
    assert exported[0].terms == pytest.approx(original[0].terms)


def test_ensemble_averages_reranker_terms(run, options):
    alone, ensemble = generate_candidates(run, options), generate_candidates([run, run], options)
    assert ensemble[0].terms == pytest.approx(alone[0].terms)


def test_init_starts_reranker_from_parent(run, options, tmp_path, monkeypatch):
    monkeypatch.setattr(reranker_training, "_LEARNING_RATE", 1e-9)
    table = write_table(
        tmp_path / "new.csv", 8, lambda label: [(f"again {SOUNDS[label]}", "plain")]
    )
    settings = SETTINGS | {"epochs": 1, "reranker.epochs": 1, "sentence_model": None}
    tuned = train(tmp_path / "tuned", **options | {"train": table, "settings": settings}, init=run)
    parent, child = (Reranker.load(path / RERANKER_FILE, 8) for path in (run, tuned.folder))
    assert ("again",) in child.table.indices
    expected = predict_word(parent, "rain", 1, "long")
    assert predict_word(child, "rain", 1, "long") == pytest.approx(expected, rel=1e-4)
    assert list(generate_candidates(tuned.folder, options)[0].terms) == ["consensus", "prediction"]


def test_medium_trains_and_reranks_on_accelerator(options, tmp_path, accelerator):
    settings = options["settings"] | {"epochs": 1, "reranker.epochs": 1, "num_samples": 2}
    changes = {"settings": settings, "device": str(accelerator)}
    run = train(tmp_path / "run", **options | changes).folder
    on_device = generate_candidates(run, options, device=str(accelerator))[0]
    on_cpu = {each.text: each.terms for each in generate_candidates(run, options)}
    assert on_device.terms == pytest.approx(on_cpu[on_device.text], abs=1e-3)


def test_reranker_table_has_only_training_captions_of_unspaced_script(options, tmp_path):
    def get_rows(label):
        return [(text, "plain") for text in [("狗在叫", "一只狗叫"), ("下大雨", "雨很大")][label]]

    tables = {
        "train": write_table(tmp_path / "train.csv", 8, get_rows),
        "val": write_table(tmp_path / "val.csv", 5, lambda label: [("狗猫", "plain")]),
        "test": write_table(tmp_path / "test.csv", 5, lambda label: [("狗鸟", "plain")]),
    }
    changes = {"epochs": 1, "reranker.epochs": 1, "metrics": ["cider_d"]}
    settings = options["settings"] | changes
    run = train(tmp_path / "run", **options | tables | {"settings": settings}).folder
    table = Reranker.load(run / RERANKER_FILE, 8).table
    assert set(table.words) == set("狗在叫一只下大雨很")
    assert table.idf[table.indices["狗",]] == pytest.approx(np.log((8 + 1) / 4))  # once per clip
    assert any(each.terms["prediction"] > 0 for each in generate_candidates(run, options))


def test_train_rejects_reranker_without_frequent_words(options, tmp_path):
    def get_rows(label):
        return [(SOUNDS[label], "plain")]

    table = write_table(tmp_path / "few.csv", 3, get_rows)
    with pytest.raises(UsageError, match=r"reranker\.epochs=0"):
        train(
            tmp_path / "run",
            **options | {"train": table, "val": write_table(tmp_path / "v.csv", 2, get_rows)},
        )


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"format_version": 2}, "Upgrade"), ({"idf": []}, "not a reranker"), ({"tasks": []}, "fit")],
)
def test_load_rejects_edited_reranker(run, tmp_path, changes, message):
    path = shutil.copytree(run, tmp_path / "run") / RERANKER_FILE
    weights, metadata = read_weights(path)
    write_weights(path, weights, metadata | changes)
    with pytest.raises(DataError, match=message):
        Captioner.load(path.parent)


def test_conette_plus_has_under_100_million_parameters():
    count, token_count, sentence_model_count = 2**14, 25_000, 22_713_216
    table = NgramTable(((str(index),) for index in range(count)), [1] * count)
    with torch.device("meta"):
        network = Network(load_recipe("conette-plus").model, 768, token_count)
        reranker = Reranker(table, "abcdefg", 768, torch.empty(count, 384))
    total = sum(p.numel() for p in network.parameters()) + reranker.parameter_count
    assert total + ENCODER_PARAMETER_COUNTS["convnext-tiny"] + sentence_model_count < 100e6
