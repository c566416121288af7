import shutil

from aac_datasets.report import evaluate_runs
from aac_datasets.vision.lip_to_speech import train
from tests.report.browser_helpers import PLAY_SCRIPT, get_texts
from tests.support.lip_videos import make_talking_mouth, write_mouth_set, write_video


def test_run_page_plays_speech_beside_recording(open_report, tmp_path, root):
    frames, audio = make_talking_mouth(9, seconds=0.8)
    write_mouth_set(tmp_path / "val", [5])
    write_video(tmp_path / "val/<b>muted #1.mkv", frames, audio=1e-3 * (audio > 0.99 * audio.max()))
    sets = {"train": write_mouth_set(tmp_path / "train", [0, 1]), "val": tmp_path / "val"}
    train(tmp_path / "run", cropped=True, settings={"epochs": 1, "channels": 2}, root=root, **sets)
    shutil.rmtree(tmp_path / "val")
    (tmp_path / "runs").mkdir()
    shutil.move(tmp_path / "run", tmp_path / "runs/moved")

    page = open_report(tmp_path / "runs")  # whose audio files do not make it a dataset
    assert get_texts(page, ".audio-pair .audio > .note") == ["Synthesized", "Recording"] * 2
    durations = [each.evaluate(PLAY_SCRIPT)[1] for each in page.locator(".audio-pair .audio").all()]
    assert durations == [1.2, 1.2, 0.8, 0.8]
    sources = page.eval_on_selector_all("audio", "all => all.map(audio => audio.src)")
    assert [source.split(".")[-2] for source in sources] == ["predicted", "reference"] * 2
    assert ["STOI" in text for text in get_texts(page, ".clip .scores")] == [True, False]

    shutil.copytree(tmp_path / "runs/moved", tmp_path / "copy")
    assert "Extended STOI" in str(evaluate_runs([tmp_path / "runs/moved", tmp_path / "copy"]))
