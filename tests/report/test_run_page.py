import csv
import json

import pytest

from aac_datasets.base.errors import DataError, UsageError
from aac_datasets.base.tables import write_csv
from aac_datasets.metrics import Scorer
from aac_datasets.report import write_report
from aac_datasets.report.score_tables import build_score_tables
from aac_datasets.selection import parse_spec, read_selection
from aac_datasets.training.sweep import write_summary
from tests.report.browser_helpers import (
    MARKUP,
    get_clip_names,
    get_played_durations,
    get_text,
    get_texts,
    play_clips,
    read_table,
    write_tone,
)
from tests.report.run_directories import (
    LOG,
    NAMES,
    REFERENCES,
    write_scored_run,
    write_started_run,
    write_trained_run,
)


def test_run_page_shows_scores_curves_and_predictions(open_report, tmp_path, root):
    scores = write_scored_run(tmp_path / "run", root, MARKUP[1], caveats=[MARKUP[0]])
    page = open_report(tmp_path / "run")
    header, own = read_table(page, "#scores")
    low, high = scores.intervals["cider_d"]
    assert header[0] == "CIDEr-D"
    assert own[:2] == ["run", f"{scores.corpus['cider_d']:.3f} {low:.3f} to {high:.3f}"]
    assert (header[-1], own[-1]) == ("Distinct words", str(scores.corpus["vocabulary"]))
    assert get_texts(page, "#scores :is(h2, .banner)") == [f"Scores on {MARKUP[1]}", MARKUP[0]]
    assert get_texts(page, "#curves h3") == ["Loss", "Validation CIDEr-D", "Learning rate"]
    assert {"training", "validation", "best epoch"} <= set(get_texts(page, "#curves text"))
    assert MARKUP[1] in page.text_content("#settings")

    assert get_clip_names(page) == ["100% rain.wav", " dog #1.wav", "<b>.wav"]
    assert get_texts(page, ".prediction") == ["rain falls on a roof", "a dog barks", MARKUP[1]]
    assert get_texts(page, ".clip:nth-child(2) li") == REFERENCES[0]
    assert get_texts(page, ".scores")[1] == f"CIDEr-D {scores.per_clip['cider_d'][0]:.3f}"
    assert get_played_durations(page) == dict(zip(NAMES, (0.5, 1.5, 2.5), strict=True))
    page.select_option("#sort", "CIDEr-D, lowest first")
    assert get_clip_names(page) == ["<b>.wav", " dog #1.wav", "100% rain.wav"]
    page.fill("#search", "onerror")
    assert get_clip_names(page) == ["<b>.wav"]
    page.set_viewport_size({"width": 320, "height": 600})
    assert page.evaluate("document.documentElement.scrollWidth") == 320


def test_run_page_finds_audio_under_new_root(open_report, tmp_path, root):
    write_scored_run(tmp_path / "run", root)
    moved = root.rename(tmp_path / "elsewhere")
    assert "The audio of 3 clips was not found" in get_text(
        open_report(tmp_path / "run"), "#sampling"
    )
    page = open_report(tmp_path / "run", root=moved, spectrograms=2)
    assert all(get_played_durations(page).values())
    assert get_texts(page, ".clip:has(img) h3") == ["100% rain.wav", "<b>.wav"]


def test_report_command_warns_of_missing_predictions(cli, tmp_path, root):
    write_scored_run(tmp_path / "run", root)
    (tmp_path / "run/results/test.csv").unlink()
    result = cli("report", tmp_path / "run", "--out", tmp_path / "run/page.html")
    assert (result.returncode, "test.csv is missing" in result.stderr) == (0, True)


@pytest.mark.parametrize(("log", "plots", "message"), [("", 0, "0 epochs"), (LOG, 3, "2 epochs")])
def test_run_page_marks_unfinished_run(open_report, tmp_path, log, plots, message):
    page = open_report(write_started_run(tmp_path / "run", log=log).path)
    assert f"This run is unfinished, after {message}" in get_text(page, ".banner")
    assert (page.locator("svg").count(), page.locator("#scores, #clips").count()) == (plots, 0)


def test_run_page_shows_mean_and_range_of_two_seeds(open_report, tmp_path, root):
    out = tmp_path / "seeds"
    first = write_scored_run(out / "seed-1", root).corpus
    write_started_run(out / "seed-2")
    assert "Unfinished: seed-2" in get_text(open_report(out), ".banner")
    second = write_scored_run(out / "seed-2", root, first="a cat").corpus
    summary = write_summary(out, [1, 2], [{"mine.csv": first}, {"mine.csv": second}])
    page, spread = open_report(out), summary["scores"]["mine.csv"]["cider_d"]
    low, high = sorted(spread["values"])
    _, mean, *seeds = read_table(page, "#scores")
    assert mean[:2] == ["Mean of 2 seeds", f"{spread['mean']:.3f} range {low:.3f} to {high:.3f}"]
    assert [row[0] for row in seeds] == ["seed-1", "seed-2"]
    assert get_texts(page, "#curves text").count("seed-2") == page.locator("svg").count() == 4
    assert page.text_content("#clips h2") == "Predictions of seed-1"


def test_run_page_plots_each_run_of_large_grid(open_report, tmp_path):
    write_started_run(tmp_path / "grid", "emotion grid", log="")
    for number in range(9):
        run = write_trained_run(tmp_path / f"grid/runs/_{number}$", "loss", kind="emotion")
        run.write("scores.json", {"test": {"ccc": -number / 10, "rmse": 0.5, "steps": 7501}})
    page = open_report(tmp_path / "grid")
    header, *rows = read_table(page, "#scores")
    assert (header, rows[8]) == (["CCC", "RMSE"], ["_8$", "-0.800", "0.500"])
    assert get_texts(page, "#curves h3") == [row[0] for row in rows]


def test_run_page_plays_transcription_segments(open_report, tmp_path):
    run = write_trained_run(
        tmp_path / "run", "wer", kind="transcription", log=LOG.replace("cider_d", "wer")
    )
    result = {"stem": "t", "wer": 50.0, "intervals": {"wer": [0, 100]}, "errors": 1, "beam": 5}
    run.write("scores.json", {"t.csv": result})
    talk = write_tone(tmp_path / "talk.wav", 9)
    header = "file_name audio start end reference transcription wer".split()
    rows = [["talk.wav", talk, 4, 6, "one", "won", 100], ["late.wav", talk, 20, 21, "two", "", 0]]
    write_csv(run.path / "results/t.csv", header, rows)
    page = open_report(run.path)
    assert read_table(page, "#scores") == [["WER (%)"], ["run", "50.0 0.0 to 100.0"]]
    assert "Validation WER (%)" in get_texts(page, "#curves h3")
    assert get_texts(page, ".heading .note")[0] == "2.0 s, from 4.0 s, 16 kHz, mono"
    assert play_clips(page) == {"talk.wav": [4, 9], "late.wav": None}


def build_score_table(test, **result):
    (actual,) = build_score_tables({"run": {test: {"cider_d": 0.5} | result}}, {"run": ["run"]})
    return actual


def test_score_table_lists_published_scores_only_if_comparable(real_root):
    clotho = read_selection(parse_spec("clotho:eval", real_root)).compute_clip_list_hash()
    assert build_score_table("clotho:eval", clip_list_hash=clotho).published_rows
    assert build_score_table("audiocaps:test", clips=880).published_rows
    for test, result in {
        "clotho:eval": {"clip_list_hash": "fewer clips"},
        "clotho:val": {"clip_list_hash": clotho},
        "my copy.csv": {"clip_list_hash": clotho},
        "audiocaps:test": {"clips": 200},
        "audiocaps@v2:test": {"clips": 975},
    }.items():
        assert not build_score_table(test, **result).published_rows


def test_published_scores_match_checkpoint_captions(shared):
    with (shared / "golden/clotho_eval_scores.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    references = [[row[f"reference_{number}"] for number in range(1, 6)] for row in rows]
    scorer = Scorer(references, names=[row["file_name"] for row in rows])
    scores = scorer.score([row["candidate"] for row in rows])
    listed = build_score_table("clotho:eval", **scores.to_dict()).published_rows[0].scores
    means = "spice spider spider_fl sbert_sim fer fense".split()
    expected = scores.corpus | {m: sum(float(row[m]) for row in rows) / len(rows) for m in means}
    assert {name: listed[name] for name in expected} == pytest.approx(expected, abs=5e-5)


@pytest.mark.parametrize(
    ("trained_on_test_set", "label"),
    [(True, " The encoder was trained"), (None, " The encoder may"), (False, "")],
)
def test_score_table_labels_encoder_trained_on_test_set(
    open_report, tmp_path, root, trained_on_test_set, label
):
    write_scored_run(
        tmp_path / "run",
        root,
        "audiocaps:test",
        clips=900,
        encoder_has_heard_it=trained_on_test_set,
    )
    page = open_report(tmp_path / "run")
    header, own, _, *others = read_table(page, "#scores")
    assert own[0][: 3 + len(label)] == f"run{label}"
    assert page.locator(".highlighted .warning, .tiles .warning").count() == 2 * bool(label)
    assert (header[-2], [row[-2] for row in others if "encoder was" in row[0]]) == (
        "SPIDEr",
        ["0.495", "0.443"],
    )
    assert "912 of the 975" in get_text(page, "#scores")
    assert "arXiv 2309.00454" in get_text(page, "#scores")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("scores.json", '{"test": '),
        ("scores.json", json.dumps({"test": {"cider_d": "high"}})),
        ("scores.json", "[1]"),
        ("training.json", "{}"),
        ("log.csv", "epoch,train_loss\n1,low\n"),
        ("results/test.csv", "file_name,caption_predicted,cider_d\na.wav,a,high\n"),
    ],
)
def test_write_report_rejects_corrupt_run(tmp_path, root, name, content):
    write_scored_run(tmp_path / "run", root)
    (tmp_path / "run" / name).write_text(content)
    with pytest.raises(DataError, match="run"):
        write_report(tmp_path / "run", tmp_path / "page.html")
    assert not (tmp_path / "page.html").exists()


def test_write_report_distinguishes_run_from_dataset(tmp_path):
    write_started_run(tmp_path / "project/run")
    with pytest.raises(UsageError, match="is a run"):
        write_report(tmp_path / "project", tmp_path / "page.html", max_duration=3)
    write_tone(tmp_path / "project/a.wav")
    assert write_report(tmp_path / "project", tmp_path / "page.html").kind == "dataset"
