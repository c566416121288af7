"""Corpus layouts, splits and segments. The RECOLA layouts follow their public descriptions."""

import shutil

import numpy as np
import pytest
import soundfile
import torch

from aac_datasets import Table
from aac_datasets.base.errors import DataError
from aac_datasets.speech.emotion.data import load_corpus, validate_splits
from aac_datasets.speech.emotion.feature_spec import DEFAULT_TARGETS, parse_feature
from aac_datasets.speech.emotion.features import FeatureExtractor
from tests.speech.emotion.dense import to_dense
from tests.support.archives import make_noise_clip

TIMES = np.arange(26) * 0.04
ARFF = (
    "@relation GOLDSTANDARD\n@attribute Instance_name string\n@attribute frameTime numeric\n"
    "@attribute GoldStandard numeric\n\n@data\n\n"
)


def load(path, transcripts=None, splits=None):
    return load_corpus(path, DEFAULT_TARGETS, transcripts, splits)


def get_splits(recordings):
    return {recording.name: recording.split for recording in recordings}


def write_audio(directory, names):
    directory.mkdir(parents=True)
    for seed, name in enumerate(names):
        samples = np.random.default_rng(seed).normal(0, 0.1, 44_100)
        soundfile.write(directory / f"{name}.wav", samples, 44_100)


def format_six_raters(sign):
    """Return a CSV of six raters whose mean is `sign` times the time, clipped at 0.8 s."""
    biases = (-0.3, -0.2, -0.1, 0.1, 0.2, 0.3)
    rows = (f"{t:.2f};" + ";".join(f"{sign * min(t, 0.8) + b:.2f}" for b in biases) for t in TIMES)
    return "time;FM1 ;FM2 ;FM3 ;FF1 ;FF2 ;FF3\r\n" + "\r\n".join(rows)


RISING = np.minimum(np.arange(11) / 10, 0.8)


def test_load_corpus_reads_original_recola_layout(tmp_path, write_file):
    names = ["P16", "P17", "P19", "P21"]
    write_audio(tmp_path / "RECOLA-Audio-recordings", names)
    for name in names:
        write_file(
            f"RECOLA-Annotation/emotional_behaviour/arousal/{name}.csv", format_six_raters(1)
        )
        write_file(
            f"RECOLA-Annotation/emotional_behaviour/valence/{name}.csv", format_six_raters(-1)
        )
        write_file(f"RECOLA-Audio_timings/{name}.csv", "start;stop\n0.2;0.5\n")
    recordings = load(tmp_path)
    assert get_splits(recordings) == {"P16": "train", "P17": "val", "P19": "test", "P21": "train"}
    first = recordings[0]
    np.testing.assert_allclose(list(first.ratings.values()), [RISING, -RISING], atol=1e-9)
    assert (first.transcript.ends.tolist(), first.transcript.has_only_turns) == ([0.5], True)

    write_file("custom/p16.txt", "0.1\t0.9\tBonjour !\n")
    assert load(tmp_path, tmp_path / "custom")[0].transcript.texts == ["bonjour"]


def test_load_corpus_reads_avec_layout_without_test_ratings(tmp_path, write_file, caplog):
    write_audio(tmp_path / "recordings_audio", ["train_1", "dev_1", "test_1"])
    for name in ("train_1", "dev_1"):
        rows = "".join(f"{name},{t:.2f},{t / 2:.3f}\n" for t in TIMES)
        write_file(f"ratings_gold_standard/arousal/{name}.arff", ARFF + rows)
        for target in DEFAULT_TARGETS:
            write_file(f"ratings_individual/{target}/{name}.csv", format_six_raters(-1))
    recordings = load(tmp_path)
    assert get_splits(recordings) == {"dev_1": "val", "test_1": "test", "train_1": "train"}
    gold, mean = recordings[0].ratings.values()
    np.testing.assert_allclose([gold, mean], [np.arange(11) / 20, -RISING], atol=1e-9)
    assert "no ratings: 'test_1'" in caplog.text


def test_load_corpus_keeps_each_speaker_in_one_split(corpus, write_file):
    names = [path.stem for path in sorted((corpus / "audio").iterdir())]
    rows = ""
    for index, name in enumerate(names):
        (corpus / f"audio/{name}.wav").rename(corpus / f"audio/r{index}.wav")
        rows += f"audio\\r{index}.wav;transcripts/{name}.csv;ratings/{name}.csv;s{index // 2}\n"
    recordings = load(
        write_file("my corpus/list.csv", "File name;Transcript;Ratings;Speaker\n" + rows)
    )
    assert [r.split for r in recordings] == "train train val val test test train train".split()
    assert all(len(r.transcript.texts) == 12 and len(r.ratings) == 2 for r in recordings)


def test_load_corpus_applies_split_table(corpus, write_file, caplog):
    split_path = write_file("s.csv", "name,split,speaker\nTEST_1.wav,Train,a\ntrain_1,dev,a\n")
    assert get_splits(load(corpus, splits=split_path)) == {"test_1": "train", "train_1": "val"}
    assert "does not list: " in caplog.text
    assert "not be speaker-independent" in caplog.text


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("splits.csv", "name,split\nnobody,train", "line 2: 'nobody' is not a recording"),
        ("splits.csv", "name,split\ndev_1,train\ndev_1,test", "line 3: 'dev_1' is listed twice"),
        ("splits.csv", "name,split\ndev_1,tset", "no split: 'dev_1'"),
        ("transcripts/dev_1.txt", "", "belong to the same recording"),
        ("transcripts/dev_1.csv", "start,end,text\n500,1500,oui", "times are in seconds"),
        ("ratings/dev_1.csv", "time,arousal\n0,0\n4000,1", "times are in seconds"),
        ("ratings/dev_1.csv", "time,arousal\n0.01,0\n0.02,1", "rates no step"),
    ],
)
def test_load_corpus_rejects_inconsistent_files(corpus, write_file, name, text, message):
    write_file(f"my corpus/{name}", text)
    with pytest.raises(DataError, match=message):
        load(corpus)


def test_validate_splits_rejects_shared_audio(corpus, root):
    for path in list(corpus.glob("*/train_1.*")):
        shutil.copy(path, path.with_stem("test_9"))
    with pytest.raises(DataError, match="same audio"):
        validate_splits(load(corpus), root)


@pytest.fixture
def corpus_path(tmp_path):
    (tmp_path / "wav").mkdir()
    (tmp_path / "wav/a.wav").write_bytes(make_noise_clip("a", 1, 8000))
    (tmp_path / "words.csv").write_text("start,end,text\n0,1,été", "cp1252")
    (tmp_path / "ratings.csv").write_text("Évaluation\ntime,arousal\n0,0.5\n1,0.5", "cp1252")
    path = tmp_path / "corpus.csv"
    path.write_text("clip,transcript,ratings,split\na.wav,words.csv,ratings.csv,train")
    return path


def test_load_corpus_applies_table_options(corpus_path):
    options = {"columns": {"file_name": "clip"}, "audio_directory": "wav"}
    with pytest.raises(DataError, match=r"words\.csv, line 2, is not UTF-8"):
        load_corpus(Table(corpus_path, **options), ["arousal"], None, None)
    table = Table(corpus_path, **options, encoding="cp1252")
    [recording] = load_corpus(table, ["arousal"], None, None)
    assert (recording.transcript.texts, recording.ratings["arousal"][0]) == (["été"], 0.5)


def write_segments(corpus, *segments):
    """List (start, end, split) segments of the recording train_1."""
    rows = [
        f"audio/train_1.wav,transcripts/train_1.csv,ratings/train_1.csv,{start},{end},{split}"
        for start, end, split in segments
    ]
    path = corpus / "segments.csv"
    path.write_text("\n".join(["file_name,transcript,ratings,start,end,split", *rows]))
    return path


@pytest.mark.parametrize("feature", ["speaking", "logmel"])
def test_load_corpus_crops_audio_and_annotations_to_segments(corpus, root, feature):
    recordings = load(
        write_segments(corpus, ("", "", "train"), (5, 12, "train"), (12, "", "train"))
    )
    names = [recording.name for recording in recordings]
    assert names == ["train_1", "train_1#t=12.0,", "train_1#t=5.0,12.0"]
    full, tail, middle = (recording.ratings["arousal"] for recording in recordings)
    np.testing.assert_allclose(middle, full[50:121], atol=1e-9)
    np.testing.assert_allclose(tail, full[120:], atol=1e-9)
    extractor = FeatureExtractor(recordings, torch.device("cpu"), None, None, root)
    result = extractor.extract(parse_feature(feature).sources[0], "arousal")
    full, tail, middle = map(to_dense, result.features)
    np.testing.assert_allclose(middle[1:-1, :20], full[51:120, :20], atol=0.01)
    np.testing.assert_allclose(tail[1:, :20], full[121:, :20], atol=0.01)


def test_load_corpus_rejects_segment_past_end_of_file(corpus):
    with pytest.raises(DataError, match="runs past the end"):
        load(write_segments(corpus, (5, 500, "train")))


def test_load_corpus_rejects_ratings_relative_to_segment(corpus):
    (corpus / "ratings/train_1.csv").write_text("time,arousal\n0,0\n10,1\n")
    with pytest.raises(DataError, match="count from the start of the segment"):
        load(write_segments(corpus, (3, 13, "train")))


def test_validate_splits_rejects_only_overlapping_segments(corpus, root):
    adjacent = load(write_segments(corpus, (0, 8, "train"), (8, 16, "val")))
    assert validate_splits(adjacent, root)["val"] == []
    with pytest.raises(DataError, match=r"#t=0\.0,8\.0 \(train\) and .*#t=6\.0,16\.0 \(val\)"):
        validate_splits(load(write_segments(corpus, (0, 8, "train"), (6, 16, "val"))), root)
