"""Training, synthesis and evaluation, on synthetic mouths whose opening sets the loudness."""

import csv
import json

import numpy as np
import pytest
import soundfile

from aac_datasets.base.errors import AudioError, DataError, UsageError
from aac_datasets.metrics.wer import word_error_rate
from aac_datasets.training import RunFolder
from aac_datasets.video import iter_frames, read_soundtrack
from aac_datasets.vision.lip_to_speech import Synthesizer, evaluate, synthesize, train
from aac_datasets.vision.lip_to_speech.recognizer import GridRecognizer
from tests.support.lip_videos import SAMPLE_RATE, make_talking_mouth, read_portrait, write_video

COMMAND = "vision", "lip-to-speech"
TINY = {"epochs": 1, "channels": 2}


@pytest.fixture(scope="module")
def synthesizer(training_result):
    return Synthesizer.load(training_result.folder, "cpu")


def correlate_loudness(first, second):
    return np.corrcoef(*(np.reshape(each, (-1, 640)).std(1) for each in (first, second)))[0, 1]


def test_train_reads_lips_better_than_shuffled_control(training_result, mouth_sets, cli, tmp_path):
    (scores,) = training_result.scores.values()
    assert list(scores["intervals"]) == ["stoi", "estoi", "pesq", "mcd", "wer", "recordings_wer"]
    assert "coefficients 1 to 13" in scores["methods"]["mcd"]
    arguments = mouth_sets["test"], "--model", training_result.folder, "--root", tmp_path, "--json"
    control = json.loads(cli(*COMMAND, "evaluate", *arguments, "--shuffle-videos").stdout)
    assert scores["stoi"] > control["stoi"] + 0.3
    assert control["caveats"] == [
        "A control: each recording is compared with another video's speech."
    ]


def test_evaluate_reports_leaked_and_unscored_clips(synthesizer, mouth_sets, tmp_path):
    seen = min(mouth_sets["train"].with_suffix("").iterdir())
    frames, audio = make_talking_mouth(50)
    write_video(tmp_path / "videos/silent.mkv", frames, audio=0 * audio)
    (tmp_path / "videos/copy.mkv").write_bytes(seen.read_bytes())
    result = evaluate(synthesizer, tmp_path / "videos", out=tmp_path / "out", root=tmp_path)
    assert "1 of these clips, or their sources, were trained on." in result.caveats
    assert "PESQ omits 1 of 2 clips, whose recording has too little speech." in result.caveats
    assert "WER omits 2 of 2 clips, whose text is no GRID sentence." in result.caveats
    with (tmp_path / "out/results.csv").open(encoding="utf-8-sig") as file:
        copy, silent = csv.DictReader(file)
    assert (float(copy["stoi"]), silent["stoi"]) == (result.scores["stoi"], "")
    assert soundfile.info(tmp_path / "out" / copy["audio_predicted"]).duration == 1.2
    with pytest.raises(UsageError, match="is not empty"):
        evaluate(synthesizer, tmp_path / "videos", out=tmp_path / "out")


def test_evaluate_leaves_output_directory_reusable_after_failure(synthesizer, tmp_path):
    frames, audio = make_talking_mouth(51)
    write_video(tmp_path / "videos/a.mkv", frames, audio=audio)
    write_video(tmp_path / "videos/b.mkv", 0 * frames, audio=audio)
    with pytest.raises(AudioError, match=r"b\.mkv shows no face"):
        evaluate(synthesizer, tmp_path / "videos", out=tmp_path / "out", root=tmp_path)
    assert list((tmp_path / "out").iterdir()) == []


def test_synthesize_stays_in_step_with_long_silent_video(synthesizer, tmp_path):
    frames, audio = make_talking_mouth(60, seconds=15.08)
    indices = np.r_[0:200, 200:377:2]  # the rate halves midway
    path = write_video(tmp_path / "long.mkv", frames[indices], indices / 25)
    speech = synthesizer.synthesize(path)
    assert abs(len(speech) - len(audio)) <= 640
    for window in (np.s_[:64_000], np.s_[-64_000 - 1280 : -1280]):
        assert correlate_loudness(np.resize(speech, len(audio))[window], audio[window]) > 0.7
    segment = synthesizer.synthesize(path, start=4, duration=2)
    assert correlate_loudness(segment, audio[64_000:96_000]) > 0.7


def test_synthesize_command_writes_wav_and_video(training_result, cli, tmp_path):
    path = write_video(tmp_path / "in.mp4", make_talking_mouth(61)[0])
    arguments = *COMMAND, "synthesize", path, "--model", training_result.folder, "--out"
    for name in ("out.wav", "out.mkv"):
        assert cli(*arguments, tmp_path / name).stdout == f"{tmp_path / name}\n"
    expected, _ = soundfile.read(tmp_path / "out.wav")
    np.testing.assert_allclose(
        read_soundtrack(tmp_path / "out.mkv", SAMPLE_RATE), expected, atol=1e-4
    )
    np.testing.assert_array_equal(*(list(iter_frames(p, 25)) for p in (path, tmp_path / "out.mkv")))
    assert "add --force" in cli(*arguments, tmp_path / "out.wav").stderr
    assert "is an input" in cli(*arguments, path, "--force").stderr
    assert "Choose from: .wav, .mp4" in cli(*arguments, tmp_path / "out.gif").stderr
    assert "no speaker identity" in cli(*arguments, tmp_path / "a.wav", "--speaker", "ann").stderr


def test_synthesize_directory_continues_after_video_without_face(synthesizer, tmp_path):
    write_video(tmp_path / "in/0 wall.mkv", np.full((5, 96, 96), 90))
    for name in ("in/a/take.mkv", "in/b/Take.mkv"):
        write_video(tmp_path / name, make_talking_mouth(62, seconds=0.12)[0])
    with pytest.raises(DataError, match=r"1 of 3 videos cannot be used, such as .*0 wall\.mkv"):
        synthesize(synthesizer, tmp_path / "in", tmp_path / "out")
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"take.wav", "Take-2.wav"}
    with pytest.raises(AudioError, match="shows no face"):
        synthesizer.synthesize(tmp_path / "in/0 wall.mkv")


def test_commands_read_transport_stream(training_result, cli, tmp_path):
    frames, audio = make_talking_mouth(63)
    path = write_video(tmp_path / "in/take.ts", frames, audio=audio)
    arguments = "--model", training_result.folder, "--cropped"
    for index, spec in enumerate((path, path.parent)):
        cli(*COMMAND, "synthesize", spec, *arguments, "--out", tmp_path / f"{index}.wav")
        assert soundfile.info(tmp_path / f"{index}.wav").frames == len(audio)
    assert "1 clips" in cli(*COMMAND, "evaluate", path, *arguments).stdout


def test_segment_past_end_of_video_is_reported(synthesizer, tmp_path, caplog):
    frames, audio = make_talking_mouth(64)
    write_video(tmp_path / "a.mkv", frames, audio=audio)
    table_path = tmp_path / "clips.csv"
    table_path.write_text("file_name,start,end\na.mkv,5,6\na.mkv,1.19,6\nabsent.mkv,,\na.mkv,0,1\n")
    with pytest.raises(DataError, match=r"2 of 4 videos cannot be used, such as .*a\.mkv from 5 s"):
        synthesize(synthesizer, table_path, tmp_path / "out", cropped=True)
    assert "a.mkv has no frame at 5.0 s. It lasts 1.200 s" in caplog.text
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"a-2.wav", "a-3.wav"}
    table_path.write_text("file_name,start,end\na.mkv,5,6\n")
    sets = {"train": tmp_path / "a.mkv", "test": table_path, "root": tmp_path}
    with pytest.raises(AudioError, match="no frame at 5"):
        train(tmp_path / "run", cropped=True, settings=TINY, **sets)
    assert not (tmp_path / "run").exists()


def test_synthesize_rejects_face_unlike_cropped_training_clips(synthesizer, tmp_path):
    path = write_video(tmp_path / "face.mkv", [read_portrait()[40:200, 140:300]] * 2)
    with pytest.raises(AudioError, match="trained on cropped clips, and no part of the face"):
        synthesizer.synthesize(path)


def test_train_splits_long_video_and_drops_held_out_segments(tmp_path):
    frames, audio = make_talking_mouth(70, seconds=10)
    write_video(tmp_path / "talk.mkv", frames, audio=audio)
    (tmp_path / "val.csv").write_text("file_name,start,end\ntalk.mkv,8,10\n")
    sets = {"train": tmp_path / "talk.mkv", "val": tmp_path / "val.csv", "root": tmp_path}
    result = train(tmp_path / "run", cropped=True, settings=TINY, **sets)
    assert (RunFolder.open(result.folder).facts["training_clips"], result.dropped) == (3, 1)


def test_train_command_rejects_unusable_input(cli, mouth_sets, tmp_path):
    silent = write_video(tmp_path / "silent.mkv", make_talking_mouth(0)[0])
    arguments = *COMMAND, "train", "--out", tmp_path / "run", "--root", tmp_path
    arguments += "--val", mouth_sets["val"], "--train"
    assert "has no audio track" in cli(*arguments, silent, "--cropped").stderr
    assert "only the mouth, add --cropped" in cli(*arguments, mouth_sets["test"]).stderr
    directory, identity = mouth_sets["test"].with_suffix(""), "speaker_identity=true"
    assert "needs a column `speaker`" in cli(*arguments, directory, "--set", identity).stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("recipe", ["lip-to-speech", "lip-to-speech-published"])
def test_train_with_speaker_identity_on_accelerator(mouth_sets, accelerator, tmp_path, recipe):
    for name in "pesq", "pocketsphinx", "pystoi":  # scripts/verify-gpu does not require the extra
        pytest.importorskip(name)
    options = mouth_sets | {"train": mouth_sets["test"], "test": None, "device": str(accelerator)}
    train(tmp_path, recipe, settings=TINY | {"speaker_identity": True}, **options)
    model = Synthesizer.load(tmp_path, accelerator)
    video = min(mouth_sets["val"].with_suffix("").iterdir())
    ann, bob = (model.synthesize(video, duration=0.4, speaker=name) for name in ("ann", "bob"))
    on_cpu = Synthesizer.load(tmp_path, "cpu").synthesize(video, duration=0.4, speaker="ann")
    assert correlate_loudness(ann, on_cpu) > 0.9
    assert not np.array_equal(ann, bob)
    with pytest.raises(UsageError, match="not given, and the model's speakers are ann, bob"):
        model.synthesize(video)
    (tmp_path / "new.csv").write_text(f"file_name,end,speaker\n{video},0.4,ann\n{video},0.8,eve\n")
    with pytest.raises(UsageError, match="is 'eve'"):
        synthesize(model, tmp_path / "new.csv", tmp_path / "speech")
    assert not (tmp_path / "speech").exists()


def test_recognizer_transcribes_recordings_independently(shared):
    texts = {"lbby3s": "lay blue by y three soon", "swiozn": "set white in o zero now"}
    paths = [shared / f"data/vision/grid/original/s1/{name}.mpg" for name in texts]
    recordings, recognizer = (
        [read_soundtrack(path, SAMPLE_RATE) for path in paths],
        GridRecognizer(),
    )
    transcriptions = list(map(recognizer.transcribe, recordings))
    assert word_error_rate(list(texts.values()), transcriptions) <= 25
    assert recognizer.transcribe(np.zeros(1600, np.float32)) == ""
    assert recognizer.transcribe(recordings[0]) == transcriptions[0]
