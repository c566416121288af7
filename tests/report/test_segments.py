"""Clips that are segments of a file, in dataset pages and in run pages."""

import numpy as np
import pytest
import soundfile

from aac_datasets.base.tables import write_csv
from aac_datasets.report import write_report
from tests.report.browser_helpers import get_clip_names, get_text, get_texts
from tests.report.run_directories import write_trained_run

NAMES = ["talk.wav#t=1.0,1.5", "talk.wav#t=3.0,3.4", "talk.wav#t=5.4,"]
# Plays twice, and returns the intervals that were played.
_PLAY_TWICE_SCRIPT = """async (audio) => {
    audio.muted = true;
    for (const _ of [1, 2]) {
        const paused = new Promise((resolve) => audio.onpause = resolve);
        await audio.play();
        await paused;
    }
    const { played } = audio;
    return Array.from(played, (_, index) => [played.start(index), played.end(index)]);
}"""
# The frequency of an embedded MP3, from its zero crossings.
_MEASURE_FREQUENCY_SCRIPT = """async (audio) => {
    const bytes = Uint8Array.from(atob(audio.src.split(",")[1]), (text) => text.charCodeAt(0));
    const buffer = await new OfflineAudioContext(1, 1, 32000).decodeAudioData(bytes.buffer);
    const samples = buffer.getChannelData(0).slice(3200, 9600);
    const crossings = samples.filter((value, index) => value >= 0 && samples[index - 1] < 0);
    return [crossings.length * 5, buffer.duration];
}"""


@pytest.fixture
def segments_csv(tmp_path):
    """Three segments of a 6 s file, whose frequency is 500 Hz times the number of the second."""
    times = np.arange(6 * 16000) / 16000
    samples = 0.3 * np.sin(2 * np.pi * 500 * (np.floor(times) + 1) * times)
    soundfile.write(tmp_path / "talk.wav", samples, 16000)
    rows = [["talk.wav", 1, 1.5, "one"], ["talk.wav", 3, 3.4, "two"], ["talk.wav", 5.4, "", "end"]]
    write_csv(tmp_path / "clips.csv", ["file_name", "start", "end", "caption"], rows)
    return tmp_path / "clips.csv"


@pytest.fixture(params=["dataset", "run"])
def subject(request, segments_csv, tmp_path):
    if request.param == "dataset":
        return segments_csv
    run = write_trained_run(tmp_path / "run")
    run.write("scores.json", {"test.csv": {"stem": "test", "cider_d": 0.1}})
    rows = [[name, tmp_path / "talk.wav", "text"] for name in NAMES]
    write_csv(run.path / "results/test.csv", ["file_name", "audio", "caption_predicted"], rows)
    return run.path


def test_linked_player_plays_only_its_segment(open_report, subject):
    page = open_report(subject)
    assert get_clip_names(page) == NAMES
    assert [text.removesuffix(", 16 kHz, mono") for text in get_texts(page, ".heading .note")] == [
        *("0.50 s, from 1.0 s", "0.40 s, from 3.0 s", "0.60 s, from 5.4 s")
    ]
    assert len({image.get_attribute("src") for image in page.locator("img").all()}) == 3
    players = page.locator("audio").all()
    for player, (start, end) in zip(players, [(1, 1.5), (3, 3.4), (5.4, 6)], strict=True):
        ((played_start, played_end),) = player.evaluate(_PLAY_TWICE_SCRIPT)
        assert played_start == pytest.approx(start, abs=0.01)
        assert end - 0.02 < played_end < end + 0.9  # the margin is for a loaded machine
    seek_script = """(audio) => new Promise((resolve) => {
        audio.currentTime = 0.2;
        audio.onseeked = () => audio.seeking || resolve(audio.currentTime);
    })"""
    assert players[1].evaluate(seek_script) == 3


def test_embedded_player_holds_only_its_segment(open_report, subject):
    players = open_report(subject, embed_audio=True).locator("audio").all()
    measured = [player.evaluate(_MEASURE_FREQUENCY_SCRIPT) for player in players]
    frequencies, durations = zip(*measured, strict=True)
    assert frequencies == pytest.approx((1000, 2000, 3000), abs=10)
    assert durations == pytest.approx((0.5, 0.4, 0.6), abs=0.09)


@pytest.mark.parametrize("spectrograms", [0, 500])
def test_dataset_page_sums_segment_durations(open_report, segments_csv, spectrograms):
    with segments_csv.open("a") as file:
        file.write("talk.wav,7,,beyond the end\n")
    page = open_report(segments_csv, spectrograms=spectrograms)
    assert "Duration1.5 s in 3 clips" in get_text(page, ".tiles")
    assert "ends at 6.000 s, before the segment's start of 7 s" in get_text(page, ".audio .error")


def test_duration_limits_apply_to_segments(segments_csv, tmp_path):
    assert write_report(segments_csv, tmp_path / "page.html", max_duration=0.55).clips == 2
    assert write_report(segments_csv, tmp_path / "page.html", min_duration=0.55).clips == 1
