"""Repeated calls of `train`, chains of tuned models, signals and unusual tables."""

import json
import math
import shutil
import signal
import sys
from pathlib import Path
from unittest import mock

import pytest

from aac_datasets.base.errors import DataError, UsageError
from aac_datasets.cache import embed
from aac_datasets.captioner import Captioner
from aac_datasets.captioner.trainer import load_recipe, train, train_seeds
from aac_datasets.captioner.trainer.evaluation import EvaluationSet
from aac_datasets.fetch.hub import resolve_model_directory
from aac_datasets.metrics.candidates import read_candidates
from aac_datasets.training import RunFolder
from aac_datasets.training.errors import DivergedError
from tests.support.caption_corpus import to_set_arguments
from tests.support.captioner import publish_captioners
from tests.support.commands import start_command
from tests.support.golden import publish_checkpoint, write_convnext_checkpoint
from tests.support.waiting import wait_until
from tests.support.workspace import make_audio_file

SMALL_SETTINGS = {
    "epochs": 2,
    "width": 16,
    "heads": 2,
    "layers": 1,
    "feedforward": 16,
    "max_tokens": 6,
}
DEFAULT_SETS = {"train": "train.csv", "val": "val.csv"}
SOUNDS = ("rain", "dog", "bird", "car")


def write_table(name, clip_numbers, header="file_name,caption", row="{0}.wav,a {1} sounds"):
    rows = (row.format(number, SOUNDS[number % 4]) for number in clip_numbers)
    Path(name).write_text("\n".join([header, *rows]))
    return name


@pytest.fixture(autouse=True)
def _write_clips(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in range(12):
        Path(f"{number}.wav").write_bytes(make_audio_file(f"{number}.wav", 16000, 0.4))
    write_table("train.csv", range(4))
    write_table("val.csv", [4, 5])


def train_small(out="run", settings=None, **options):
    return train(
        out,
        settings=SMALL_SETTINGS | (settings or {}),
        **DEFAULT_SETS | {"encoder": "logmel"} | options,
    )


def tune(out, init, **options):
    return train(out, init=init, settings={"epochs": 1, "max_tokens": 4}, **DEFAULT_SETS | options)


def join_caveats(result):
    return {name: " ".join(entry["caveats"]) for name, entry in result.scores.items()}


def test_train_command_prints_only_current_test_sets(cli):
    train_small(test=write_table("first.csv", [6, 7]))
    settings = [f"{key}={value}" for key, value in SMALL_SETTINGS.items()]
    uncaptioned = write_table("uncaptioned.csv", [8, 9], "file_name", "{0}.wav")
    arguments = "train --out run --encoder logmel --train train.csv --val val.csv --test".split()
    stdout = cli(*arguments, uncaptioned, "--set", *settings).stdout
    assert "first.csv" not in stdout
    assert str(Path("run/predictions/uncaptioned.csv")) in stdout
    assert [*read_candidates("run/predictions/uncaptioned.csv")] == ["8.wav", "9.wav"]
    assert [*json.loads(Path("run/scores.json").read_text())] == ["first.csv"]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to catch")
def test_train_command_saves_checkpoint_on_sigterm():
    settings = [f"{key}={value}" for key, value in (SMALL_SETTINGS | {"epochs": 10**6}).items()]
    arguments = "train --out run --encoder logmel --train train.csv --val val.csv --verbose 0 --set"
    with start_command(*arguments.split(), *settings) as process:
        try:
            wait_until(Path("run/log.csv").exists)
        finally:
            process.terminate()
        process.communicate()
    assert process.returncode == 130
    assert Path("run/checkpoints/resume.safetensors").exists()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to catch")
def test_train_command_saves_checkpoint_on_sigterm_in_validation(cli):
    command = "train --encoder logmel --train train.csv --val val.csv --device cpu".split()
    command += [*to_set_arguments(SMALL_SETTINGS), "--out"]
    with mock.patch.object(
        EvaluationSet, "generate_captions", side_effect=lambda: signal.raise_signal(signal.SIGTERM)
    ):
        assert cli(*command, "run").returncode == 130
    assert "after 1 updates" in cli(*command, "run").stderr
    cli(*command, "uninterrupted")
    expected = Path("uninterrupted/model.safetensors").read_bytes()
    assert Path("run/model.safetensors").read_bytes() == expected


def test_train_command_accepts_table_options_with_tasks(cli):
    Path("tables/wav").mkdir(parents=True)
    for path in Path().glob("*.wav"):
        path.rename(Path("tables/wav", path.name))
    header, row = r"Clip,Text\en,task", "{0}.wav,{1},short\n{0}.wav,a {1} is heard,long"
    write_table("tables/train.csv", range(4), header, row)
    write_table("tables/val.csv", [4, 5], header, row)
    options = r"::file_name=Clip::caption=Text\en::audio_directory=wav::encoding=cp1251"
    Path("tables/recipe.toml").write_text(
        f"[data]\ntrain = ['train.csv{options}']\nval = ['val.csv{options}']"
    )
    command = "train --out run --encoder logmel --recipe tables/recipe.toml --json".split()
    first, repeated = (cli(*command, *to_set_arguments(SMALL_SETTINGS)) for _ in range(2))
    scores = json.loads(first.stdout)["scores"]
    assert [entry["task"] for entry in scores.values()] == ["short", "long"]
    assert [entry["stem"] for entry in scores.values()] == ["val", "val-2"]
    assert repeated.stdout == first.stdout
    assert cli("report", "run", "--out", "run.html").returncode == 0
    assert "a rain is heard" in Path("run.html").read_text(encoding="utf-8")


def test_train_seeds_accepts_more_seeds_and_new_test_set():
    options = DEFAULT_SETS | {"encoder": "logmel", "settings": SMALL_SETTINGS}
    train_seeds("runs", [1, 2], test=write_table("first.csv", [6, 7]), **options)
    summary = train_seeds("runs", [1, 2, 3], test=write_table("second.csv", [8, 9]), **options)
    assert [*summary["scores"]] == ["second.csv"]
    assert len(summary["scores"]["second.csv"]["cider_d"]["values"]) == 3


def test_train_detects_validation_clips_under_other_names():
    shutil.copy("4.wav", "11.wav")
    tests = ["./val.csv", write_table("part.csv", [6, 7, 11]), write_table("clean.csv", [6, 7])]
    assert join_caveats(train_small(test=tests)) == {
        "./val.csv": "These are the validation clips, which chose the checkpoint.",
        "part.csv": "1 of these clips, or their sources, chose the checkpoint.",
        "clean.csv": "",
    }


def test_train_detects_training_clips_of_deleted_ancestor():
    train_small("first")
    other_clips = write_table("others.csv", [6, 7])
    tune("second", "first", train=other_clips)
    shutil.rmtree("first")
    result = tune("third", "second", train=other_clips, test=write_table("old.csv", [0, 1, 8]))
    assert "trained on 2 of these clips" in join_caveats(result)["old.csv"]


def test_train_detects_training_subsets_of_published_model(publish, cli, tmp_path):
    publish_captioners(publish, tmp_path)
    for subset in ("dev", "eval"):
        publish.clotho(
            subset, {f"{subset}{n}.wav": make_audio_file(f"{subset}{n}.wav") for n in range(2)}
        )
    assert cli("download", "clotho", "--subsets", "dev", "eval").returncode == 0
    caveats = join_caveats(tune("run", "conette", test=["clotho:dev", "clotho:eval"]))
    assert "trained on 2 of" in caveats["clotho:dev"]
    assert "--init" not in caveats["clotho:eval"]
    assert "4 of 4 clips of train.csv have no source id" in caveats["clotho:eval"]


def test_train_init_dcase2024_uses_its_encoder(publish, tmp_path):
    publish_captioners(publish, tmp_path)
    publish_checkpoint(publish, "convnext-dcase2024", write_convnext_checkpoint(tmp_path))
    tune("run", "dcase2024")
    captioner = Captioner.load("run")
    assert captioner.model.encoder.name == "convnext-dcase2024"
    assert captioner.caption("4.wav") == read_candidates("run/predictions/val.csv")["4.wav"]


def test_train_init_with_encoder_snapshot_reuses_cache_and_identity(publish, tmp_path, caplog):
    checkpoint = write_convnext_checkpoint(tmp_path)
    publish_checkpoint(publish, "convnext", checkpoint)
    train_small("first", encoder="convnext", weights=checkpoint)
    caplog.set_level("INFO")
    tune("second", "first")
    assert [cache.name for cache in Path("embeddings").iterdir()] == ["convnext"]
    captioner = Captioner.load("second")
    captioner.caption("0.wav")
    assert captioner.model.encoder.training_data == "AS-AC"
    assert "unknown" not in caplog.text


def test_train_uses_precision_of_given_cache(publish, tmp_path):
    publish_checkpoint(publish, "convnext", write_convnext_checkpoint(tmp_path))
    embed(*DEFAULT_SETS.values(), out="fast-cache", precision="fast")
    train_small(encoder="convnext", cache="fast-cache")
    assert Captioner.load("run").model.encoder.precision == "fast"


def test_train_init_of_moved_run_keeps_encoder_snapshot(hub_model):
    shutil.copytree(resolve_model_directory(hub_model("openai/whisper-tiny")), "whisper")
    write_table("train.csv", [0])
    train_small("first", encoder="hf:./whisper", cache="cache")
    shutil.rmtree("whisper")
    tune("second", Path("first").rename("moved"), cache="cache")
    shutil.rmtree("moved")
    predicted = read_candidates("second/predictions/val.csv")
    assert Captioner.load("second").caption("4.wav") == predicted["4.wav"]


def test_train_rejects_held_out_clip_without_caption():
    Path("gaps.csv").write_text("file_name,caption\n6.wav,a dog\n7.wav,\n")
    with pytest.raises(DataError, match=r"gaps.csv has no caption for '7.wav'"):
        train_small(test="gaps.csv")


def test_keep_overlap_does_not_cover_added_test_set():
    Path("protocol.toml").write_text(
        "[data]\ntrain='train.csv'\nval='val.csv'\nkeep_overlap='train.csv'"
    )
    write_table("val.csv", [3, 4])
    options = {"encoder": "logmel", "settings": SMALL_SETTINGS}
    assert train("run", "protocol.toml", **options).dropped == 0
    assert train("run", "protocol.toml", test=write_table("new.csv", [6, 7]), **options).scores
    assert (
        train("other", "protocol.toml", test=write_table("leaky.csv", [0, 6]), **options).dropped
        == 1
    )
    assert not load_recipe("protocol.toml", {"data.val": "new.csv"}).data.keep_overlap
    with pytest.raises(UsageError, match="not a validation or test set"):
        load_recipe("protocol.toml", {"never_overlap": "typo.csv"})


def test_train_scores_clip_with_and_without_task_once():
    header, row = "file_name,caption,task", "{0}.wav,{1},short\n{0}.wav,a {1} is heard,long"
    write_table("train.csv", range(4), header, row)
    write_table("val.csv", [4, 5], header, row)
    mixed = write_table("mixed.csv", [6, 7], header, row + "\n{0}.wav,some {1},")
    result = train_small(test=mixed)
    assert [entry["clips"] for entry in result.scores.values()] == [2, 2]
    assert "dog" not in (short := Path("run/results/mixed-csv-short.csv").read_text())
    assert "bird,some bird" in short


def test_caption_clips_matches_run_predictions_with_tasks():
    header, row = "file_name,caption,task", "{0}.wav,{1},short\n{0}.wav,a {1} is heard,long"
    write_table("train.csv", range(4), header, row)
    write_table("val.csv", [4, 5], header, row)
    test = write_table("test.csv", [6, 7], header, "{0}.wav,a {1} is heard,long")
    predicted = read_candidates(train_small(test=test, settings={"epochs": 60}).predictions[test])
    captioner = Captioner.load("run")
    assert {clip.file_name: clip.text for clip in captioner.caption_clips(test)} == predicted
    assert captioner.caption("6.wav") != predicted["6.wav"]


def test_train_accepts_metric_names_of_evaluate():
    (scores,) = train_small(settings={"metrics": ["CIDEr-D", "default"]}).scores.values()
    assert {"cider_d", "bleu_4"} <= set(scores)


def test_train_rejects_cache_inside_run():
    with pytest.raises(UsageError, match="inside the run"):
        train_small(cache="run/cache")
    assert not Path("run").exists()


def test_train_logs_non_finite_validation_loss():
    with pytest.raises(DivergedError, match="Lower the learning rate"):
        train_small(settings={"learning_rate": 1e9, "clip_norm": 0})
    (row,) = RunFolder.open("run").log()
    assert math.isfinite(row["train_loss"])
    assert not math.isfinite(row["val_loss"])


def test_recipe_file_accepts_model_names_of_flags(tmp_path):
    (path := tmp_path / "recipes" / "own.toml").parent.mkdir()
    path.write_text("extends='cnext-clotho'\ninit='published:conette'\nencoder='hf:./bert,pool=2'")
    recipe = load_recipe(path)
    assert (recipe.init, recipe.encoder) == (
        "published:conette",
        f"hf:{path.parent / 'bert'},pool=2",
    )
