import io
import os
import resource
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from matplotlib.image import imread

from aac_datasets.base.tables import write_csv
from aac_datasets.report import write_report
from aac_datasets.report.audio_preview import render_spectrogram
from tests.report.browser_helpers import get_played_durations, get_text, get_texts, write_tone
from tests.report.run_directories import write_trained_run

SPECIAL_NAMES = [
    *(" leading space.wav", "a#b.wav", "100%.wav", "%41.wav", "A.wav", "what?.wav", "a&b;c+d.wav"),
    *("c: é 犬.wav", "q\"u'o.wav", "<b>.wav", "back\\slash.wav", "tab\tand\nline.wav"),
    *(" sub #%20/A.wav", "javascript:alert(1)/x.wav"),
]


def test_player_plays_files_with_special_characters(open_report, tmp_path):
    durations = {name: round(0.3 + 0.1 * index, 1) for index, name in enumerate(SPECIAL_NAMES)}
    for name, seconds in durations.items():
        write_tone(tmp_path / " my #1 50% audio?" / name, seconds)
    assert get_played_durations(open_report(tmp_path / " my #1 50% audio?")) == durations


def test_player_embeds_only_unsupported_formats(open_report, tmp_path, ffmpeg):
    directory = tmp_path / "audio"
    supported = {
        f"{depth}.WAV": {"subtype": depth} for depth in ("PCM_U8", "PCM_24", "PCM_32", "FLOAT")
    }
    supported |= {"a.flac": {}, "a.mp3": {}, "a.ogg": {}, "six.wav": {"channels": 6, "rate": 96000}}
    unsupported = {"a.aiff": {}, "a.caf": {}, "double.wav": {"subtype": "DOUBLE"}}
    unsupported |= {"aiff.wav": {"format": "AIFF"}, "low.wav": {"rate": 2000}}
    unsupported |= {"adpcm.wav": {"subtype": "IMA_ADPCM"}}
    for name, options in (supported | unsupported).items():
        write_tone(directory / name, 1, **options)
    codecs = {"aac.m4a": "aac", "a.webm": "libopus", "alac.m4a": "alac", "a.wma": "wmav2"}
    codecs |= {"a.mkv": "flac", "a.mov": "aac", "a.avi": "libmp3lame", "a.m4b": "aac"}
    codecs |= {"ac3.mp4": "ac3", "mp2.mp4": "mp2", "pcm.mov": "pcm_s16be", "adts.aac": "aac"}
    for name, codec in codecs.items():
        command = [
            ffmpeg,
            "-v",
            "error",
            "-i",
            directory / "a.flac",
            "-c:a",
            codec,
            directory / name,
        ]
        subprocess.run(command, check=True)
    names = [*supported, *unsupported, *codecs]
    write_csv(directory / "clips.csv", ["file_name"], [[name] for name in names])
    page = open_report(directory / "clips.csv")
    durations, embedded = {}, []
    for _ in range(2):  # pages
        durations |= get_played_durations(page)
        embedded += get_texts(page, ".clip:has(audio[src^='data:']) h3")
        assert set(page.evaluate("[...document.images].map((i) => i.naturalWidth)")) == {320}
        assert page.locator("img").count() == page.locator(".clip").count()
        page.get_by_text("Next").first.click(force=True)
    assert durations == pytest.approx(dict.fromkeys(names, 1), abs=0.15)
    assert set(embedded) == {
        *unsupported,
        "alac.m4a",
        "a.wma",
        "a.mkv",
        "a.avi",
        "ac3.mp4",
        "pcm.mov",
    }


def test_player_plays_all_of_chained_ogg_and_understated_wav(open_report, tmp_path):
    links = [write_tone(tmp_path / f"{seconds}.ogg", seconds).read_bytes() for seconds in (1, 2)]
    wav_path = write_tone(tmp_path / "audio/understated.wav", 3)
    content = bytearray(wav_path.read_bytes())
    content[4:8], content[40:44] = (36 + 3200).to_bytes(4, "little"), (3200).to_bytes(4, "little")
    wav_path.write_bytes(content)
    (tmp_path / "audio/chained.ogg").write_bytes(b"".join(links))
    durations = get_played_durations(open_report(tmp_path / "audio"))
    assert durations == pytest.approx({"chained.ogg": 3, "understated.wav": 3}, abs=0.15)


def test_audio_minutes_limits_embedded_audio(open_report, tmp_path):
    for number in range(3):
        write_tone(tmp_path / f"audio/{number}.aiff", 2.5)
    page = open_report(tmp_path / "audio", audio_minutes=0.1)
    assert page.locator("audio").count() == 2
    assert get_text(page, ".audio .note") == "Browsers cannot play this format."
    assert "Browsers do not support the format of 1 clip;" in get_text(page, "#sampling")


def test_player_finds_audio_after_page_is_moved(open_page, tmp_path):
    clip = write_tone(tmp_path / "first/audio/a#.wav")
    linked = write_report(clip.parent, tmp_path / "first/linked.html").path
    write_report(clip.parent, tmp_path / "first/whole.html", embed_audio=True)
    assert get_played_durations(open_page(tmp_path / shutil.copy(linked, tmp_path))) == {
        "a#.wav": 0.5
    }
    moved = (tmp_path / "first").rename(tmp_path / "second")
    assert get_played_durations(open_page(moved / "linked.html")) == {"a#.wav": 0.5}
    shutil.rmtree(moved / "audio")
    assert get_played_durations(open_page(moved / "whole.html"))["a#.wav"] == pytest.approx(
        0.5, abs=0.15
    )
    page = open_page(moved / "linked.html")
    assert get_played_durations(page) == {"a#.wav": None}
    assert "Cannot be played here" in get_text(page, ".audio")
    assert "--embed-audio embeds" in get_text(page, ".audio")


def test_embedding_page_advises_audio_minutes(open_page, tmp_path):
    for name in "ab":
        write_tone(tmp_path / f"audio/{name}.wav", 4)
    out = tmp_path / "page.html"
    write_report(tmp_path / "audio", out, embed_audio=True, audio_minutes=0.1)
    shutil.rmtree(tmp_path / "audio")
    page = open_page(out)
    page.locator(".audio .note").wait_for()
    assert "Raise --audio-minutes" in get_text(page, ".audio .note")
    assert "--audio-minutes to embed the other 1 clip." in get_text(page, "#sampling")
    assert "--embed-audio" not in page.inner_text("body")


def test_embed_audio_opens_clips_beyond_first_batch(tmp_path, monkeypatch):
    monkeypatch.setattr("aac_datasets.report.audio_preview._MAX_OPENED_CLIPS", 2)
    for index in range(5):
        write_tone(tmp_path / f"audio/{index}.wav")
    paths = tmp_path / "audio", tmp_path / "page.html"
    assert write_report(*paths, spectrograms=0).opened == 2
    assert write_report(*paths, spectrograms=0, embed_audio=True).copied == 5


def test_rows_that_share_file_share_spectrogram(open_report, tmp_path):
    run = write_trained_run(tmp_path / "run")
    run.write("scores.json", {test: {"stem": "test", "cider_d": 0.1} for test in "abc"})
    row = ["a.wav", write_tone(tmp_path / "a.wav"), "text"]
    write_csv(run.path / "results/test.csv", ["file_name", "audio", "caption_predicted"], [row])
    page = open_report(run.path, spectrograms=1)
    assert page.locator(".clip img").count() == 3


def test_report_command_handles_fifo_and_long_low_rate_files(tmp_path):
    for name in ("long.wav", "long.flac"):
        write_tone(tmp_path / name, 200 * 3600, rate=1)
    os.mkfifo(tmp_path / "fifo.wav")
    (tmp_path / "clips.csv").write_text("file_name\nlong.wav\nlong.flac\nfifo.wav\n")
    result = subprocess.run(
        [sys.executable, "-m", "aac_datasets", "report", "clips.csv", "--embed-audio"],
        cwd=tmp_path,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2**32, 2**32)),
        capture_output=True,
        text=True,
        timeout=120,
        check=True,
    )
    assert "3 of 3 clips: 2 with audio, 2 with a spectrogram" in result.stdout
    assert (tmp_path / "report.html").stat().st_size < 2**20


def test_report_command_exits_on_sigterm(tmp_path):
    write_tone(tmp_path / "long.flac", 60, 48000)
    rows = [["long.flac", index / 1000] for index in range(20_000)]  # many minutes of work
    write_csv(tmp_path / "clips.csv", ["file_name", "start"], rows)
    command = [sys.executable, "-m", "aac_datasets", "report", "clips.csv", "--spectrograms=20000"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE) as process:
        try:
            output = b""
            while b"Reading audio" not in output and (chunk := process.stderr.read1()):
                output += chunk
            assert process.poll() is None, output
            process.send_signal(signal.SIGTERM)
            assert process.wait(20) != 0
        finally:
            process.kill()
    assert sorted(path.name for path in tmp_path.glob("*.*")) == ["clips.csv", "long.flac"]


@pytest.mark.parametrize("spectrograms", [0, 500])
def test_clip_list_marks_missing_and_corrupt_audio(open_report, tmp_path, spectrograms):
    wav_bytes = write_tone(tmp_path / "whole.wav").read_bytes()
    corrupt = {"cut.wav": wav_bytes[:5000], "empty.wav": b"", "text.wav": b"<html>Not found</html>"}
    for name, content in corrupt.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "a.csv").write_text("\n".join(["file_name", "gone.wav", *corrupt, "whole.wav"]))
    page = open_report(tmp_path / "a.csv", spectrograms=spectrograms)
    assert get_played_durations(page) == dict.fromkeys([*corrupt, "gone.wav"]) | {"whole.wav": 0.5}
    assert "3 of the 4 clips that were opened cannot be read" in get_text(page, "#sampling")
    page.select_option("#show", "unreadable (3)")
    cut, empty, _ = get_texts(page, ".audio")
    assert cut.startswith("The file is truncated")
    assert empty.startswith("The file is empty")
    page.select_option("#show", "without audio (1)")
    assert get_texts(page, ".audio") == ["No audio here."]


def test_spectrogram_click_seeks_and_plays(open_report, tmp_path):
    write_tone(tmp_path / "audio/long.wav", 90, 8000)
    write_tone(tmp_path / "audio/other.wav", 20, 8000)
    page = open_report(tmp_path / "audio")
    assert get_texts(page, ".spectrogram span") == ["0–4 kHz, first 30 s", "0–4 kHz"]  # noqa: RUF001
    assert get_texts(page, ".heading .note")[0] == "90.0 s, 8 kHz, mono"
    page.locator("img").first.click()
    page.locator(".spectrogram i[style]").wait_for()
    assert page.locator("audio").first.evaluate("(a) => a.played.start(0)") == pytest.approx(
        15, 0.05
    )
    page.locator("img").last.click()
    page.locator(".clip:last-child .spectrogram i[style]").wait_for()
    assert page.locator("audio").evaluate_all("(all) => all.map((a) => a.paused)") == [True, False]


def compute_brightness(samples, rate):
    return imread(io.BytesIO(render_spectrogram(samples.astype(np.float32), rate)), "webp")[
        ..., :3
    ].sum(2)


def test_spectrogram_locates_tone_in_time_and_frequency():
    rate = 32000
    tone = np.sin(2 * np.pi * 1000 * np.arange(rate) / rate)
    brightness = compute_brightness(np.concatenate([np.zeros(3 * rate), tone]), rate)
    mel_fraction = np.log(1 + 1000 / 700) / np.log(1 + 16000 / 700)
    assert brightness[::-1, 280].argmax() == pytest.approx(64 * mel_fraction, abs=1.5)
    assert brightness[:, :230].max() < 0.1 * brightness.max()


def test_spectrogram_shows_every_impulse():
    samples = np.zeros(30 * 44100)
    samples[np.arange(5, 100, 10) * len(samples) // 100 + 137 * np.arange(10)] = 1
    is_bright = compute_brightness(samples, 44100).mean(0) > 250
    assert (np.diff(is_bright.astype(int)) == 1).sum() == 10


@pytest.mark.parametrize(("frames", "rate"), [(1, 44100), (50, 100), (1000, 384_000)])
def test_spectrogram_of_silence_is_dark(frames, rate):
    assert compute_brightness(np.zeros(frames), rate).max() < 20
