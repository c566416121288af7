"""Training and prediction with a grid, its leakage check and its run identity."""

import json
import shutil
import signal

import numpy as np
import pandas as pd
import pytest
import soundfile
from safetensors.numpy import load_file

from aac_datasets.base.errors import DataError, UsageError
from aac_datasets.base.tables import write_csv
from aac_datasets.speech import emotion
from aac_datasets.training import RunFolder
from tests.support.commands import start_command
from tests.support.emodb import write_emodb_corpus
from tests.support.emotion_corpus import write_emotion_corpus, write_lexicon
from tests.support.waiting import wait_until
from tests.test_cli import list_imported_modules

OPTIONS = {"heads": "linear", "targets": "arousal", "settings": {"epochs": 1, "plots": 0}}


@pytest.fixture
def train(corpus, tmp_path, root):
    def train_grid(out="grid", features="logmel+tfidf", corpus_path=corpus, settings=(), **options):
        options = {"heads": "gru8", "targets": "arousal", "workers": 1, "device": "cpu"} | options
        settings = {"epochs": 3, "plots": 0} | dict(settings)
        results = emotion.train(
            corpus_path, tmp_path / out, features=features, settings=settings, root=root, **options
        )
        return {result.feature: result for result in results}

    return train_grid


def read_weights(directory):
    paths = sorted(directory.glob("runs/*/model.safetensors"))
    assert paths
    return [{name: t.tobytes() for name, t in load_file(path).items()} for path in paths]


def test_cli_trains_and_predicts(cli, corpus, tmp_path, root):
    out, lexicon = tmp_path / "grid", write_lexicon(tmp_path / "words.csv")
    fused = f"outer:logmel+lexicon:{lexicon}"
    arguments = ["speech", "emotion", "train", corpus, "--out", out, "--root", root, "--workers", 1]
    arguments += [
        "--heads",
        "linear",
        "--features",
        "logmel",
        fused,
        "--set",
        "epochs=25",
        "plots=1",
    ]
    completed = cli(*arguments)
    assert (completed.returncode, "speaking (control)" in completed.stdout) == (0, True)
    table = pd.read_csv(out / "results.csv", index_col=["target", "feature"])
    assert len(table) == 6
    best = table.loc["valence", "outer:logmel+lexicon:words.csv"]
    assert best.test_ccc > 0.5 > 0.3 > table.test_ccc["valence", "logmel"]
    image_names = {path.name for path in (out / best.run).glob("*.png")}
    assert image_names == {"loss.png", "prediction-1-test_1.png"}
    saved = pd.read_csv(out / best.run / "predictions.csv")
    x, y = saved.prediction, saved.rating
    ccc = 2 * np.cov(x, y, bias=True)[0, 1] / (np.var(x) + np.var(y) + (x - y).mean() ** 2)
    assert (ccc, np.sqrt(np.mean((x - y) ** 2))) == pytest.approx(
        (best.test_ccc, best.test_rmse), abs=1e-4
    )

    arguments = ["speech", "emotion", "predict", "--model", out, corpus / "audio/test_2.wav"]
    files = ["--out", tmp_path / "p.csv", "--plot", tmp_path / "p.svg"]
    assert (
        cli(*arguments, "--transcript", corpus / "transcripts/test_2.csv", *files).returncode == 0
    )
    expected = x[saved.name == "test_2"]
    predicted = pd.read_csv(tmp_path / "p.csv").valence[: len(expected)]
    np.testing.assert_allclose(predicted, expected, atol=1e-4)
    assert "exists" in cli(*arguments, *files).stderr
    audio_only = cli(*arguments, "--json")
    assert list(json.loads(audio_only.stdout)) == ["time", "arousal", "valence"]
    assert "valence_logmel_linear" in audio_only.stderr
    assert "needs a transcript" in cli(*arguments, "--feature", fused).stderr


@pytest.mark.parametrize("command", ["train", "predict"])
def test_cli_help_imports_neither_torch_nor_numpy(command):
    assert not list_imported_modules("speech", "emotion", command, "--help") & {"torch", "numpy"}


def test_train_control_learns_speech_activity(train, corpus):
    for path in (corpus / "transcripts").iterdir():
        utterances, times = pd.read_csv(path), np.arange(150) / 10
        is_speaking = [((utterances.start <= t) & (t < utterances.end)).any() for t in times]
        ratings = pd.DataFrame({"time": times, "arousal": np.array(is_speaking) * 0.2 - 0.1})
        ratings.to_csv(corpus / "ratings" / path.name)
    results = train(features="speaking", heads="linear", settings={"epochs": 60})
    assert results["speaking"].test_ccc > 0.95


def test_train_fits_nothing_on_test_data(train, corpus, tmp_path):
    before = train("a", "coattention:logmel+tfidf")
    other = write_emotion_corpus(tmp_path / "other", unseen_words=True, seed=1)
    for path in other.glob("*/test_*"):
        shutil.copy(path, corpus / path.relative_to(other))
    (corpus / "ratings/test_1.csv").write_text("time,arousal\n0,-5\n9,7\n")
    after = train("b", "coattention:logmel+tfidf")
    assert read_weights(tmp_path / "a") == read_weights(tmp_path / "b")
    assert all(before[name].test_ccc != after[name].test_ccc for name in before)
    (a, b) = (next((tmp_path / out).rglob("idf.json")).read_text() for out in "ab")
    assert a == b


def test_train_stops_early_and_keeps_best_epoch(train, tmp_path):
    settings = {"epochs": 500, "learning_rate": 0.1}
    result = train(features="logmel", targets="valence", settings=settings)["logmel"]
    log = pd.read_csv(tmp_path / "grid" / result.run / "log.csv")
    assert len(log) - 15 == result.best_epoch == log.val_ccc.idxmax() + 1
    assert result.val_ccc == pytest.approx(log.val_ccc.max(), abs=1e-5)


def test_train_extends_grid_and_rejects_changed_data(train, corpus, tmp_path):
    first = train(features="tfidf")
    model = tmp_path / "grid" / first["tfidf"].run / "model.safetensors"
    mtime = model.stat().st_mtime_ns
    assert list(train(features=["tfidf", "tfidf:own"])) == ["speaking", "tfidf", "tfidf:own"]
    train(features="tfidf", settings={"plots": 5})
    assert len(list(model.parent.glob("prediction-*.png"))) == 2
    assert model.stat().st_mtime_ns == mtime
    with pytest.raises(UsageError, match="seed was 0"):
        train(settings={"seed": 1})
    (corpus / "ratings/dev_1.csv").write_text("time,arousal\n0,0\n9,1\n")
    with pytest.raises(UsageError, match=r"ratings\.arousal was"):
        train(features="tfidf")
    (corpus / "transcripts/dev_1.csv").write_text("start,end,text\n0,1,non\n")
    with pytest.raises(UsageError, match=r"dev_1\.transcript was"):
        train()


def test_train_resumed_grid_matches_uninterrupted_parallel_grid(train, tmp_path, root):
    long_corpus = write_emotion_corpus(tmp_path / "long", (2, 1, 1), segment_count=80)
    arguments = [
        "speech",
        "emotion",
        "train",
        long_corpus,
        "--out",
        tmp_path / "resumed",
        "--root",
        root,
    ]
    arguments += "--heads gru8 --targets arousal --features tfidf --workers 1 --device cpu".split()
    process = start_command(*arguments, "--set", "epochs=15", "patience=0", "plots=0")
    wait_until(lambda: len(list(tmp_path.glob("resumed/runs/*/log.csv"))) == 2)
    process.send_signal(signal.SIGTERM)
    assert "Run the same command" in process.communicate()[1]
    assert len(pd.read_csv(tmp_path / "resumed/results.csv")) == 1
    options = {
        "features": "tfidf",
        "corpus_path": long_corpus,
        "settings": {"epochs": 15, "patience": 0},
    }
    resumed, uninterrupted = (
        train("resumed", **options),
        train("uninterrupted", workers=2, **options),
    )
    for name, result in uninterrupted.items():
        assert resumed[name].test_ccc == pytest.approx(result.test_ccc, abs=1e-5)


def test_predict_accepts_moved_lexicon_and_rejects_changed_one(train, corpus, tmp_path):
    lexicon = write_lexicon(tmp_path / "words.csv")
    run = tmp_path / "grid" / train(features=f"lexicon:{lexicon}")["lexicon:words.csv"].run
    transcript = corpus / "transcripts/test_1.csv"
    expected = emotion.predict(run, transcript=transcript)
    moved = shutil.copy(lexicon, corpus / "renamed.csv")
    lexicon.write_text("word,arousal\ncalme,1\n")
    with pytest.raises(DataError, match="has changed"):
        emotion.predict(run, transcript=transcript)
    assert emotion.predict(run, transcript=transcript, feature=f"lexicon:{moved}").equals(expected)


def test_train_runs_without_test_ratings_or_transcripts(train, corpus, caplog):
    shutil.rmtree(corpus / "transcripts")
    for path in corpus.glob("ratings/test_*"):
        path.unlink()
    (result,) = train(features=None).values()
    assert (result.feature, result.test_ccc) == ("logmel", None)
    assert "control `speaking` is skipped" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--features bert", "Unknown feature 'bert'"),
        ("--features outer:logmel", "must fuse two"),
        ("--features lexicon:nowhere.tsv", "is not a file"),
        ("--heads lstm", "Unknown head"),
        ("--targets dominance", "has ratings of dominance"),
        ("--transcripts nowhere", "contains no transcript"),
        ("--set epoch=3", "Did you mean epochs"),
    ],
)
def test_cli_rejects_invalid_arguments_without_writing(cli, corpus, tmp_path, arguments, message):
    result = cli(
        "speech", "emotion", "train", corpus, "--out", tmp_path / "grid", *arguments.split()
    )
    assert (bool(result.returncode), message in result.stderr) == (True, True)
    assert not (tmp_path / "grid").exists()


def test_train_logmel_generalizes_to_unseen_emodb_speakers(train, shared, tmp_path):
    emodb_corpus = write_emodb_corpus(shared / "data/emodb", tmp_path / "emodb", orders=1)
    results = train(
        features="logmel", corpus_path=emodb_corpus, heads="gru32", settings={"epochs": 30}
    )
    assert results["logmel"].test_ccc > 0.6 > 0.3 > results["speaking"].test_ccc


def test_train_bert_learns_constructed_transcripts(train, hub_model):
    feature = "text:" + hub_model("google-bert/bert-base-multilingual-cased")
    results = train(features=feature, targets="valence", settings={"epochs": 25})
    assert results[feature].test_ccc > 0.6 > 0.3 > results["speaking"].test_ccc


def test_train_on_accelerator_matches_cpu(train, accelerator):
    on_gpu, on_cpu = train("gpu", device=str(accelerator)), train("cpu")
    for name, result in on_cpu.items():
        assert on_gpu[name].test_ccc == pytest.approx(result.test_ccc, abs=0.02)


def write_corpus_table(corpus, ids):
    """List train_1, dev_1 and test_1 with these Freesound ids."""
    rows = [
        f"audio/{name}.wav,ratings/{name}.csv,{'freesound' if source_id else ''},{source_id}"
        for name, source_id in zip(("train_1", "dev_1", "test_1"), ids, strict=True)
    ]
    (corpus / "list.csv").write_text("\n".join(["file_name,ratings,source,source_id", *rows]))
    return corpus / "list.csv"


@pytest.mark.parametrize("suffix", ["flac", "mp3"])
def test_train_refuses_converted_copy(corpus, tmp_path, root, suffix):
    samples, rate = soundfile.read(corpus / "audio/train_1.wav")
    soundfile.write(corpus / f"audio/test_9.{suffix}", samples, rate)
    with pytest.raises(DataError, match=rf"train_1\.wav \(train\) and .*test_9\.{suffix} \(test\)"):
        emotion.train(corpus, tmp_path / "grid", root=root, **OPTIONS)
    assert not (tmp_path / "grid").exists()


def test_train_refuses_shared_source_id(corpus, tmp_path, root):
    with pytest.raises(DataError, match="same source id"):
        emotion.train(
            write_corpus_table(corpus, [1, 2, 1]), tmp_path / "grid", root=root, **OPTIONS
        )


def test_train_stores_and_prints_caveats(cli, corpus, tmp_path, root):
    grid = tmp_path / "grid"
    (result,) = emotion.train(write_corpus_table(corpus, [1, 2, 3]), grid, root=root, **OPTIONS)
    assert result.caveats == ()
    flags = "--heads linear --targets arousal --set epochs=1 plots=0".split()
    corpus_table = write_corpus_table(corpus, [1, 2, ""])
    stdout = cli(
        "speech", "emotion", "train", corpus_table, "--out", grid, "--root", root, *flags
    ).stdout
    (caveat,) = json.loads((grid / result.run / "scores.json").read_text())["test"]["caveats"]
    assert caveat.startswith("1 of 1 clips of the test split have no source id")
    assert caveat in stdout
    assert pd.read_csv(grid / "results.csv").caveats.tolist() == [caveat]


def test_train_identifies_grid_by_ratings_and_audio(corpus, tmp_path, root):
    corpus_table, grid = write_corpus_table(corpus, [1, 2, 3]), tmp_path / "grid"
    emotion.train(corpus_table, grid, root=root, **OPTIONS)
    (corpus / "ratings/dev_1.csv").write_text("time,arousal\n0,0\n9,1\n")
    with pytest.raises(UsageError, match=r"another run: ratings\.arousal"):
        emotion.train(corpus_table, grid, root=root, **OPTIONS | {"heads": "gru8"})
    samples, rate = soundfile.read(corpus / "audio/train_1.wav")
    soundfile.write(corpus / "audio/train_1.wav", samples[::-1], rate)
    with pytest.raises(UsageError, match=r"another run: recordings\.train_1\.audio"):
        emotion.train(corpus_table, grid, root=root, **OPTIONS)


def test_train_scores_segments_and_stores_their_bounds(corpus, tmp_path, root):
    def train_segments(boundary):
        rows = [(0, boundary, "train"), (boundary, 14, "val"), (14, 20, "test")]
        rows = [("audio/train_1.wav", "ratings/train_1.csv", *row) for row in rows]
        write_csv(corpus / "list.csv", ("file_name", "ratings", "start", "end", "split"), rows)
        return emotion.train(corpus / "list.csv", tmp_path / "grid", root=root, **OPTIONS)

    (result,) = train_segments(8)
    predictions = pd.read_csv(tmp_path / "grid" / result.run / "predictions.csv")
    assert (set(predictions.name), len(predictions)) == ({"train_1#t=14.0,20.0"}, 61)
    with pytest.raises(UsageError, match="another run"):
        train_segments(9)


def test_train_stores_documented_keys(train, tmp_path):
    result = train(features="tfidf")["tfidf"]
    run = RunFolder.open(tmp_path / "grid" / result.run)
    settings = "feature head target language epochs patience learning_rate batch_size seed plots"
    assert list(run.settings) == settings.split()
    assert list(run.read("idf.json")) == ["weights", "unseen"]
    columns = "target feature head test_ccc test_rmse val_ccc val_rmse best_epoch run caveats"
    assert list(pd.read_csv(tmp_path / "grid/results.csv")) == columns.split()
