import json
import subprocess
import sys

import pyarrow as pa
import pytest

from aac_datasets.base.errors import UsageError
from aac_datasets.base.tables import write_csv
from aac_datasets.report import write_report
from aac_datasets.report.dataset_page import count_words
from tests.report.browser_helpers import (
    MARKUP,
    get_clip_names,
    get_text,
    get_texts,
    read_table,
    write_tone,
)
from tests.support.corpora import snapshot_mtimes


def test_dataset_page_shows_statistics(open_report, captions_csv):
    page = open_report(captions_csv)
    assert get_texts(page, ".tiles strong") == ["45", "3", "9.0 s", "45", "10"]
    assert read_table(page, "#coverage")[1] == ["all", "3", "45", "6.7%"]
    assert "2.0 s to 4.0 s; the median is 3.0 s. This covers 3 of the 45" in get_text(
        page, "#durations"
    )
    assert "From 3 to 6 words; the mean is 4.7" in get_text(page, "#lengths")
    assert get_texts(page, ".words button")[:3] == ["car 30", "rain 30", "passes 15"]
    assert page.locator(".plot svg").count() == 2


def test_write_report_logs_missing_audio_without_error(captions_csv, tmp_path, caplog):
    write_report(captions_csv, tmp_path / "page.html")
    assert "3 of 45 clips are here" in caplog.text
    assert "is an error" not in caplog.text


def test_count_words_normalizes_case_and_punctuation():
    actual = count_words(
        pa.array([" The dog's  — bark!", "", "ÉTÉ, the (été) high-pitched", "..."])
    )
    assert (actual.caption_lengths.tolist(), actual.vocabulary_size) == ([3, 0, 4, 0], 5)
    assert actual.most_frequent == [("été", 2), ("dog's", 1), ("bark", 1), ("high-pitched", 1)]


def test_count_words_splits_unspaced_scripts_into_characters():
    actual = count_words(pa.array(["狗在叫。", "a dog barks", "狗和GPS", "น้ำไหล", "un été"]))
    assert actual.caption_lengths.tolist() == [3, 3, 3, 5, 2]
    assert actual.most_frequent[0] == ("狗", 2)
    assert actual.character_scripts == ("Chinese/Japanese", "Thai")


def test_dataset_page_escapes_captions_and_names(open_report, tmp_path):
    path = tmp_path / "<img src=x onerror=alert(3)>.csv"
    rows = [
        [f"<i>{index}&lt;.wav", text, "a<script>b a\"onfocus='alert(4)'z"]
        for index, text in enumerate(MARKUP)
    ]
    write_csv(path, ["file_name", "caption_1", "caption_2"], rows)
    page = open_report(path)
    assert get_texts(page, ".clip li:first-child") == MARKUP
    assert get_clip_names(page) == [row[0] for row in rows]
    assert page.title() == page.text_content("h1") == str(path)
    assert get_texts(page, ".words bdi")[:2] == rows[0][2].split()
    page.fill("#search", "<img")
    assert (get_texts(page, "mark"), page.locator("img, .clip i").count()) == (["<img"], 0)


def test_max_clips_samples_list_but_not_statistics(open_report, captions_csv):
    page = open_report(captions_csv, max_clips=10, spectrograms=2)
    assert (
        len(get_clip_names(page)),
        page.locator("img").count(),
        page.locator("audio").count(),
    ) == (
        10,
        2,
        3,
    )
    assert "a random sample of 10 of the 45 clips" in get_text(page, "#sampling")
    assert "A random 2 have a spectrogram" in get_text(page, "#sampling")
    assert "car 30" in get_texts(page, ".words button")


@pytest.mark.parametrize("width", [320, 1280])
def test_dataset_page_fits_viewport_with_long_text(open_report, tmp_path, width):
    write_tone(tmp_path / f"{'n' * 200}.wav")
    write_csv(tmp_path / "a.csv", ["file_name", "caption"], [[f"{'n' * 200}.wav", "w" * 900]])
    page = open_report(tmp_path / "a.csv")
    page.set_viewport_size({"width": width, "height": 600})
    assert page.evaluate("document.documentElement.scrollWidth") == width


def test_dataset_page_shows_overlaps_with_local_corpora(open_report, publish, mirror, cli, root):
    publish.clotho("dev", ids=[1, 2, 3, "Not found"])
    publish.clotho("val", ids=[3, 4, 5, 6])
    publish.clotho("eval", ids=[7, 8, 9, 10])
    publish.wavcaps("freesound", {"2": 1, "3": 40, "7": 1, "99": 1})
    publish.audiocaps("val")
    for spec in ("clotho", "wavcaps:freesound", "audiocaps:val"):
        cli("download", "--root", root, spec, "--download-audio", "false")
    with (root / "AUDIOCAPS/csv_files_v1/val.csv").open("a") as file:
        file.write("cut sh")
    before, request_count = snapshot_mtimes(root), len(mirror.requests)

    page = open_report("clotho:dev")
    assert read_table(page, "#overlaps")[1:] == [
        ["wavcaps:freesound", "2", "50%", "2", "50%"],
        ["clotho:val", "1", "25%", "1", "25%"],
    ]
    message = get_text(page, "#overlaps")
    assert "No source id in common with clotho:eval." in message
    assert "corrupt or edited: audiocaps:val." in message
    assert "librispeech" not in message
    assert "so not compared: audiocaps:train," in message
    assert "Without a source id, so not compared: 1 clip." in message
    page.select_option("#show", "also in clotho:val (1)")
    assert get_texts(page, ".tag") == ["also in wavcaps:freesound", "also in clotho:val"]

    page = open_report("clotho")
    assert [row[:2] for row in read_table(page, "#overlaps")[1:]] == [
        *(["wavcaps:freesound", "4"], ["clotho:dev", "1"], ["clotho:val", "1"])
    ]
    page = open_report("wavcaps:freesound", exclude="clotho:eval", max_duration=30)
    assert get_clip_names(page) == ["2.flac", "99.flac"]
    assert "Left out: 1 clip (shares a source with clotho:eval)" in get_text(page, "#coverage")
    assert get_texts(open_report("wavcaps:freesound", min_duration=99), ".tiles strong")[0] == "0"
    assert (snapshot_mtimes(root), len(mirror.requests)) == (before, request_count)


def test_dataset_page_matches_published_clotho_statistics(open_report, real_root):
    page = open_report("clotho:dev")
    assert get_texts(page, ".tiles strong")[-2:] == ["19,195", "4,369"]
    assert "From 8 to 20 words; the mean is 11.3" in get_text(page, "#lengths")
    assert "This list names no audio" in get_text(
        open_report("audioset:eval", max_clips=5), "#coverage"
    )


def test_report_command_writes_reproducible_page(cli, captions_csv, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "It lists 45 of 45 clips: 3 with audio" in cli("report", captions_csv).stdout
    first = (tmp_path / "report.html").read_bytes()
    result = json.loads(cli("report", captions_csv, "--json").stdout)
    assert (result["path"], result["clips"], result["spectrograms"]) == ("report.html", 45, 3)
    assert (tmp_path / "report.html").read_bytes() == first
    absent = cli("report", "clotho:dev")
    assert (absent.returncode, "Fetch it with" in absent.stderr) == (1, True)
    assert "max_clips is -1" in cli("report", captions_csv, "--max-clips", "-1").stderr


def test_write_report_refuses_to_overwrite_other_files(captions_csv):
    captions_csv.with_name("mine.html").write_text("<!doctype html>My own page")
    before = snapshot_mtimes(captions_csv.parent)
    for out, message in {
        captions_csv: r"\.html file",
        captions_csv.parent: r"\.html file",
        captions_csv.with_name("new.pdf"): r"\.html file",
        captions_csv.with_name("mine.html"): "was not written by this command",
    }.items():
        with pytest.raises(UsageError, match=message):
            write_report(captions_csv, out)
    assert snapshot_mtimes(captions_csv.parent) == before


def test_write_report_runs_without_torch(captions_csv, tmp_path):
    script = "import sys; sys.modules['torch'] = None; import aac_datasets.report as r\n"
    script += "r.write_report(*sys.argv[1:])"
    subprocess.run([sys.executable, "-c", script, captions_csv, tmp_path / "a.html"], check=True)


def test_duration_limit_counts_unknown_durations_apart(open_report, real_root):
    page = open_report("clotho:dev", min_duration=100)
    assert get_texts(page, ".tiles strong")[0] == "0"
    coverage = get_text(page, "#coverage")
    assert "2,653 clips (duration outside 100 to inf s)" in coverage
    assert "1,186 clips (duration unknown" in coverage
