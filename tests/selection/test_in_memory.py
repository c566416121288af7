import json
import logging
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset, random_split

from aac_datasets import (
    AudioCaps,
    AudioFolder,
    Captioner,
    Clotho,
    WavCaps,
    compare,
    evaluate,
    train,
    write_report,
)
from aac_datasets.base.errors import DataError, UsageError
from aac_datasets.cache import embed, ensure_embedded
from aac_datasets.selection.spec import format_spec, format_specs
from aac_datasets.speech.transcription.corpora import read_speech
from tests.support.caption_corpus import TINY_SETTINGS, to_set_arguments, write_clips
from tests.support.commands import run_command

OPTIONS = {"encoder": "logmel", "device": "cpu", "settings": TINY_SETTINGS | {"epochs": 1}}


@pytest.fixture
def dataset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tones").mkdir()
    return AudioFolder(write_clips(Path("tones/all.csv"), 12))


@pytest.fixture
def clotho(publish, root):
    publish.clotho()
    return Clotho(root, download=True)


def get_table(value):
    return format_spec(value).clips.table


def read_run_keys(run, role):
    return pd.read_csv(f"{run}/clips/{role}.csv")["key"].tolist()


def test_train_learning_curve_records_clips_and_resumes_only_on_them(dataset):
    pool, val = dataset.split_by_source(0.25)
    for size in (4, 8):
        result = train(f"runs/{size}", train=pool.select(range(size)), val=val, **OPTIONS)
        assert read_run_keys(result.folder, "train") == pool[:size, "key"]
    (scores,) = result.scores.values()
    assert scores["clip_list_hash"] == val.clip_list_hash
    assert train("runs/8", train=pool.select(slice(8)), val=val, **OPTIONS).scores == result.scores
    with pytest.raises(UsageError, match=r"data\.train was"):
        train("runs/8", train=pool.select(range(1, 9)), val=val, **OPTIONS)
    assert run_command("report", "runs/8", "--out", "run.html").returncode == 0
    assert val[0, "fname"] in Path("run.html").read_text()
    captioner = Captioner.load("runs/8")
    expected = captioner.caption(val[:, "fpath"])
    assert captioner.caption(val) == captioner.caption(val.to_pandas()) == expected
    for unaligned in (pool + val, pd.concat([val.to_pandas()] * 2)):
        with pytest.raises(UsageError, match="Use caption_clips"):
            captioner.caption(unaligned)
    assert [caption.file_name for caption in captioner.caption_clips(val)] == val[:, "fname"]


def test_train_k_fold_validates_each_clip_once(dataset):
    for k, (training, val) in enumerate(dataset.split_into_folds(2)):
        train(f"fold-{k}", train=training, val=val, **OPTIONS)
    keys = read_run_keys("fold-0", "val") + read_run_keys("fold-1", "val")
    assert sorted(keys) == sorted(dataset[:, "key"])


def test_train_checks_leakage_and_uses_replaced_captions_and_cache(dataset):
    cache = embed(dataset, encoder="logmel", out="cache").folder
    dataset = AudioFolder("tones/all.csv", embeddings=cache)
    dataset.add_raw_column("captions", ["a zebra brays"] * 12, allow_replace=True)
    settings = OPTIONS["settings"] | {"exclude": dataset.select([0])}
    val = dataset.to_pandas().tail(3)
    result = train("run", train=dataset, val=val, settings=settings, device="cpu")
    assert (result.dropped, read_run_keys("run", "train")) == (3, dataset[1:9, "key"])
    vocabulary = Captioner.load("run").model.vocabulary.to_json()
    assert ("zebra" in json.dumps(vocabulary), "tone" in json.dumps(vocabulary)) == (True, False)
    assert not Path("embeddings").exists()


def test_train_command_holds_out_validation_without_val(dataset, cli):
    arguments = "train --train tones/all.csv --encoder logmel --device cpu".split()
    settings = OPTIONS["settings"] | {"val_fraction": 0.25}
    result = cli(*arguments, "--out", "run", *to_set_arguments(settings | {"seed": 5}))
    assert "No --val: 3 of the 12 captioned clips" in result.stderr
    training, val = dataset.split_by_source(0.25)
    assert read_run_keys("run", "val") == val[:, "key"]
    assert read_run_keys("run", "train") == training[:, "key"]
    changed = to_set_arguments(settings | {"seed": 5, "split_seed": 1})
    assert "training_data_hash" in cli(*arguments, "--out", "run", *changed).stderr


def test_evaluate_scores_by_keyword(dataset):
    candidates = dict.fromkeys(dataset[:, "fname"], "a low tone")
    frame, scores = dataset.to_pandas(), {}
    for keyword in ("low", "high"):
        clips = dataset.filter(lambda item, keyword=keyword: keyword in item["captions"][0])
        scores[keyword] = evaluate(candidates, clips, resamples=10).to_dict()
        rows = frame[frame["captions"].str[0].str.contains(keyword)]
        assert evaluate(candidates, rows, resamples=10).to_dict() == scores[keyword]
        assert scores[keyword]["clip_list_hash"] == clips.clip_list_hash
    predictions = frame.assign(caption_predicted="a low tone")
    assert evaluate(predictions, clips, resamples=10).to_dict() == scores["high"]
    assert scores["low"]["rouge_l"] == 1 > scores["high"]["rouge_l"]
    with pytest.raises(DataError, match="have no caption"):
        evaluate({"all-0.wav": "a tone", "all-5.wav": "a tone"}, dataset.select([0, 1]))


def test_dataframe_keeps_corpus_keys_and_hits_cache(clotho, root):
    cache = embed("clotho:dev", root=root, encoder="logmel").folder
    shards = sorted(Path(cache).iterdir())
    frame, subset = clotho.to_pandas().iloc[[2, 1]].assign(fold=[7, 8]), clotho.select([2, 1])
    assert format_spec(frame) == format_spec(subset) != format_spec(clotho) == "clotho:dev"
    assert embed(frame, subset, encoder="logmel").folder == cache
    assert ensure_embedded(frame, encoder="logmel")[0].table.values("key") == subset[:, "key"]
    assert sorted(Path(cache).iterdir()) == shards
    restored = AudioFolder(frame, embeddings=cache)
    assert (
        restored[:, ["key", "source_id", "captions"]] == subset[:, ["key", "source_id", "captions"]]
    )
    assert (restored[:, "fold"], restored.clip_list_hash) == (["7", "8"], subset.clip_list_hash)
    assert Clotho(root, exclude=frame)[:, "index"] == list(range(len(clotho) - 2))
    assert len(compare(frame, clotho).pairs) == len(compare(subset, "clotho:dev").pairs) == 2
    assert write_report(frame, root / "frame.html", spectrograms=0).clips == 2


def test_dataframe_of_mixed_corpora_gives_one_spec_each(clotho, publish, root):
    publish.wavcaps()
    publish.audiocaps()
    wavcaps = WavCaps(root, "soundbible", download=True).select([4, 2])
    audiocaps = AudioCaps(root, "val", download=True, download_audio=False, sr=16000).select([1])
    parts = [clotho.select([0]), wavcaps, audiocaps]
    expected = list(map(format_spec, parts))
    assert format_specs(pd.concat(part.to_pandas() for part in parts)) == expected
    assert format_specs(ConcatDataset(parts)) == expected
    with pytest.raises(UsageError, match="cannot form one set"):
        format_spec(ConcatDataset(parts))


def test_dataframe_with_other_paths_is_user_data_with_source_ids(clotho):
    table = get_table(clotho.to_pandas().assign(fpath=lambda frame: frame["fpath"] + ".flac"))
    assert table.is_user_data
    assert table.values("source_id") == clotho[:, "source_id"]


def test_dataframe_follows_table_rules(dataset):
    frame = pd.DataFrame(
        {
            "File Name": [Path("tones/all-0.wav")] * 3,
            "caption": [" a ", "b", pd.NA],
            "end": 0.1 + 0.2,
        }
    )
    table = get_table(frame.set_index("File Name"))
    assert table.values("captions") == [["a", "b"]]
    assert table.values("key") == [f"folder/tones/all-0.wav#t=0.0,{0.1 + 0.2}"]
    with pytest.raises(DataError, match="an utterance has one"):
        read_speech(frame)
    assert read_speech(dataset.select([1])).values("captions") == [["a high tone"]]
    for invalid, message in (
        (frame.assign(start=1), "DataFrame, record 1, runs from"),
        (frame[["caption"]], "no header row"),
        (frame[:0], "no rows"),
        (dataset.to_pandas(load_online_values=True), "holds arrays"),
    ):
        with pytest.raises((DataError, UsageError), match=message):
            format_spec(invalid)


def test_torch_wrappers_resolve_to_clips(dataset):
    first, second = random_split(dataset, [8, 4], torch.Generator().manual_seed(0))
    assert format_spec(first) == format_spec(dataset.select(first.indices))
    nested = Subset(ConcatDataset([first, second]), [0, -1])
    assert get_table(nested).values("fname") == [item["fname"] for item in nested]
    merged = ConcatDataset([dataset.select([3]), dataset.select([1])])
    assert format_spec(merged) == format_spec(dataset.select([3, 1]))
    for invalid, message in (
        (dataset + dataset, "repeats rows"),
        (dataset.select([1, 1]), "repeats rows"),
        (dataset.select([]), "no clips"),
        (TensorDataset(torch.zeros(2)), "TensorDataset is not a SPEC"),
    ):
        with pytest.raises(UsageError, match=message):
            format_spec(invalid)


def test_flat_captions_keep_only_selected_captions(tmp_path):
    flat = AudioFolder(write_clips(tmp_path / "t.csv", 2, ("plain", "wordy")), flat_captions=True)
    table = get_table(flat.select([3, 0, 1]))
    assert table.values("fname") == ["t-1.wav", "t-0.wav"]
    assert table.values("caption_tasks") == [["wordy"], ["plain", "wordy"]]
    assert table.values("captions")[0] == ["there sounds something high here"]
    assert get_table(flat.to_pandas().iloc[[3, 0, 1]]).values("captions") == table.values(
        "captions"
    )


def test_format_spec_uses_column_renamed_to_captions(dataset):
    renamed = AudioFolder(dataset.to_pandas().assign(french="un son"))
    renamed.rename_column("french", "captions", allow_replace=True)
    assert get_table(renamed).values("captions") == [["un son"]] * 12


def test_format_spec_rejects_changes_that_would_be_ignored(dataset, caplog):
    cropped = dataset.select([0, 1])
    cropped.add_online_column("audio", lambda _dataset, _row: torch.zeros(1, 8), True)
    with pytest.raises(UsageError, match=r"column 'audio' .* would be ignored"):
        embed(Subset(cropped, [0]), encoder="logmel")
    assert evaluate({"all-0.wav": "a", "all-1.wav": "a"}, cropped, resamples=10).names
    cropped.transform = dict
    with pytest.raises(UsageError, match=r"transform of .* would be ignored"):
        evaluate({"all-0.wav": "a"}, cropped)
    assert len(AudioFolder("tones", exclude=cropped)) == 10
    with caplog.at_level(logging.WARNING):
        format_spec(AudioFolder("tones", target_sr=8000))
        format_spec(pd.read_csv("tones/all.csv"))
    assert "target_sr does not apply" in caplog.text
    assert "audio_directory=DIRECTORY" in caplog.text
    with pytest.raises(UsageError, match="selected in Python"):
        embed(str(format_spec(dataset.select([0]))), encoder="logmel")
