"""Audio clips, utterance tables, leakage checks and run identity."""

import json
import shutil
import subprocess

import numpy as np
import pytest
import soundfile

from aac_datasets.base.errors import AacDatasetsError, AudioError, UsageError
from aac_datasets.speech.transcription import Transcriber, evaluate, read_speech
from aac_datasets.speech.transcription.data import (
    AudioClip,
    DataSplits,
    UtteranceSet,
    get_audio_clips,
)


@pytest.fixture
def write_table(tmp_path):
    soundfile.write(tmp_path / "talk.wav", np.linspace(0, 0.9, 160_000), 16_000, "FLOAT")

    def write_text(text, name="list.csv"):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return tmp_path / name

    return write_text


@pytest.mark.parametrize(
    "text",
    [
        "file_name,text,start,end\ntalk.wav,Hi there,,1.5\ntalk.wav,NA,1.5,4\ntalk.wav,7,8,\n",
        "\ufeffTalks\nFilename;Start time;End time;Transcript\r\n./talk.wav ;;1,5; Hi  there\r\n"
        "\r\ntalk.wav;0:01,5;0:00:04;NA\r\ntalk.wav;8;;7",
    ],
)
def test_audio_clips_read_separate_segments_of_one_file(write_table, text):
    table = read_speech(write_table(text))
    assert table.values("captions") == [["Hi there"], ["NA"], ["7"]]
    assert len(set(table.values("key"))) == 3
    clips = [clip.read() for clip in get_audio_clips(table)]
    assert [len(clip) / 16_000 for clip in clips] == [1.5, 2.5, 2]
    assert [clip[0] for clip in clips] == pytest.approx([0, 0.135, 0.72], abs=1e-4)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file_name,text,start,end\ntalk.wav,a,3,2", "line 2, runs from 3"),
        ("file_name,text,start,end\ntalk.wav,a,0,2500", "line 2, runs past the end.*in seconds"),
        ("file_name,text,start\ntalk.wav,a,soon", "line 2.*'soon'"),
        ("file_name,text,start_ms\ntalk.wav,a,5", "`start_ms`"),
        ("file_name,text,start,duration\ntalk.wav,a,1,2", "`duration`"),
        ("file_name,text\ntalk.wav,a\ntalk.wav,b", "line 3, lists the same audio as line 2"),
        ("file_name,text,end\ntalk.wav,a,1\ntalk.wav,,2", "line 3, has no text"),
        ("file_name,text,caption\ntalk.wav,a,b", "both `text` and `caption`"),
        ("file_name\ntalk.wav", "no transcripts"),
        ("file_name,text\ngone.wav,a", r"gone\.wav is missing"),
        ("file_name,text\n", "lists no clips"),
    ],
)
def test_utterance_set_rejects_invalid_table(write_table, text, message):
    with pytest.raises(AacDatasetsError, match=message):
        UtteranceSet.read(write_table(text), None)


def test_data_splits_reject_overlapping_segments(write_table, tmp_path):
    header = "file_name,text,start,end\n"
    train, val = (
        write_table(f"{header}talk.wav,a,0,3.1", "a.csv"),
        write_table(f"{header}talk.wav,b,3,6", "b.csv"),
    )
    assert DataSplits.read(train, val, (), None).get_names()["val"] == [str(val)]
    shutil.copy(tmp_path / "talk.wav", tmp_path / "copy.wav")
    for row in ("talk.wav,c,1,2", "talk.wav,c,5,9", "copy.wav,A.,0,3"):
        with pytest.raises(UsageError, match=r"list\.csv, line 2, contain the same audio"):
            DataSplits.read(train, val, write_table(header + row), None)


@pytest.mark.parametrize("suffix", [".wav", ".mka"])
def test_iter_chunks_splits_at_pauses_without_loss(stereo_path, suffix, ffmpeg):
    path = stereo_path.with_name(f"copy{suffix}")
    subprocess.run([ffmpeg, "-v", "error", "-i", stereo_path, "-c", "copy", path], check=True)
    for clip, seconds in ((AudioClip(str(path)), 6), (AudioClip(str(path), 1, 4.5), 4.5)):
        chunks = list(clip.iter_chunks(2))
        assert max(map(len, chunks)) <= 32_000
        assert sum(map(len, chunks)) == pytest.approx(seconds * 16_000, abs=80)
        assert all(np.abs(chunk[-400:]).max() < 1e-3 for chunk in chunks[:-1])


def replace_with_flac_copy(list_path, name, source_name):
    soundfile.write(
        list_path.with_name("copy.flac"), *soundfile.read(list_path.with_name(source_name))
    )
    list_path.write_text(list_path.read_text().replace(name, "copy.flac"))


def reverse_audio(path):
    samples, rate = soundfile.read(path)
    soundfile.write(path, samples[::-1], rate)


def add_source_ids(path, first_id):
    header, *rows = path.read_text().splitlines()
    rows = [f"{row},freesound,{first_id + index}" for index, row in enumerate(rows)]
    path.write_text("\n".join([f"{header},source,source_id", *rows]))


@pytest.mark.parametrize(
    ("seen", "held_out"), [("train", "test"), ("train", "val"), ("val", "test")]
)
def test_data_splits_reject_flac_copy(sets, root, seen, held_out):
    replace_with_flac_copy(sets[held_out], f"{held_out}1.wav", f"{seen}0.wav")
    with pytest.raises(
        UsageError, match=rf"{seen}\.csv, line 2, and .*line 3, contain the same audio"
    ):
        DataSplits.read(**sets, root=root)


def test_data_splits_reject_shared_source_id(sets, root):
    add_source_ids(sets["train"], 1)
    add_source_ids(sets["test"], 12)
    with pytest.raises(UsageError, match="same source id"):
        DataSplits.read(**sets, root=root)


def test_train_identifies_run_by_audio_content(train_run, sets):
    name = str(sets["test"])
    before = train_run(epochs=1).scores()[name]
    assert before["caveats"] == []
    reverse_audio(sets["test"].with_name("test0.wav"))
    assert train_run(epochs=1).scores()[name]["test_clips"] != before["test_clips"]
    reverse_audio(sets["train"].with_name("train0.wav"))
    with pytest.raises(UsageError, match="holds another run: train_clips"):
        train_run(epochs=1)


def test_train_prints_caveat_for_source_ids_on_one_side(cli, sets, whisper_directory, tmp_path):
    add_source_ids(sets["train"], 1)
    flags = [f"--{role}={path}" for role, path in sets.items()]
    flags += [
        "--out",
        tmp_path / "run",
        "--model",
        whisper_directory,
        "--set",
        "epochs=1",
        "beam=1",
    ]
    stdout = cli("speech", "transcription", "train", *flags).stdout
    (caveat,) = json.loads((tmp_path / "run/scores.json").read_text())[str(sets["test"])]["caveats"]
    assert "have no source id" in caveat
    assert caveat in stdout


def test_train_reports_clips_that_model_was_tuned_on(train_run, sets):
    model = train_run("first", epochs=1).path / "model"
    sets["train"], sets["test"] = sets["test"], sets["train"]
    (scores,) = train_run("second", epochs=1, model=model).scores().values()
    assert scores["caveats"] == ["--model was trained on 12 of these clips, or their sources."]


def test_train_result_files_differ_by_more_than_case(train_run, sets, tmp_path):
    other = shutil.copytree(sets["test"].parent, tmp_path / "other")
    sets["test"] = [sets["test"], (other / "test.csv").rename(other / "Test.csv")]
    assert [entry["stem"] for entry in train_run(epochs=1).scores().values()] == ["test", "Test-2"]


def test_transcribe_uses_one_channel_where_channels_cancel(trained_run, tmp_path):
    run, sets = trained_run
    samples, rate = soundfile.read(sets["test"].with_name("test1.wav"))
    soundfile.write(tmp_path / "opposite.wav", np.column_stack([samples, -samples]), rate)
    assert Transcriber.load(run.path).transcribe(tmp_path / "opposite.wav") == "re"


def test_iter_chunks_rejects_long_low_rate_file(tmp_path):
    soundfile.write(path := tmp_path / "slow.flac", np.zeros(200 * 3600, np.int16), 1)
    with pytest.raises(AudioError, match=r"slow\.flac"):
        next(AudioClip(str(path)).iter_chunks(30))


def test_evaluate_reports_clips_that_model_was_trained_on(trained_run, cli, tmp_path):
    run, sets = trained_run
    assert "caveats" not in evaluate(run.path, sets["test"]).to_dict()
    assert "validation set" in evaluate(run.path, sets["val"]).caveats[0]
    directory = shutil.copytree(sets["test"].parent, tmp_path / "copy")
    replace_with_flac_copy(directory / "test.csv", "test0.wav", "train0.wav")
    caveat = "--model was trained on 1 of these clips, or their sources."
    assert evaluate(Transcriber.load(run.path / "model"), directory / "test.csv").caveats == [
        caveat
    ]
    result = cli("speech", "transcription", "evaluate", directory / "test.csv", "--model", run.path)
    assert caveat in result.stdout


def test_evaluate_recognizes_training_set_without_clip_lists(trained_run, tmp_path):
    run, sets = trained_run
    directory = shutil.copytree(run.path, tmp_path / "run", ignore=lambda *_: ["clips"])
    assert "trained on 12 of these clips" in evaluate(directory, sets["train"]).caveats[0]
