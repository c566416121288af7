"""`evaluate` and `report` on runs: selection, the test against a baseline, and the table files."""

import csv
import json
import shutil
from itertools import zip_longest

import numpy as np
import pytest

import aac_datasets
from aac_datasets.base.errors import DataError, UsageError
from aac_datasets.base.tables import write_csv
from aac_datasets.metrics import Scorer, write_candidates
from aac_datasets.metrics.bootstrap import compute_seed_differences
from aac_datasets.report import evaluate_runs
from tests.report.browser_helpers import get_text, get_texts, read_table
from tests.report.run_directories import write_started_run, write_trained_run

WORDS = "a dog cat barks meows rain falls on the roof loudly bell rings wind".split()
NAMES = [f"{index}.wav" for index in range(40)]
REFERENCES = [
    [" ".join(words) for words in clip]
    for clip in np.random.default_rng(0).choice(WORDS, (len(NAMES), 2, 8))
]
PARAMETERS = {"trainable": 12_000_000, "frozen_encoder": 28_200_000}
SPECIAL_NAME = r"=a_b & 5% |x| <b>*\input{y}"


def write_run(directory, error_rate, seed, validation=0.25, clips=range(40), test="test.csv"):
    """Write a run whose captions are references with `error_rate` of their words replaced."""
    generator = np.random.default_rng([seed, int(100 * error_rate)])
    names, references = [NAMES[i] for i in clips], [REFERENCES[i] for i in clips]
    candidates = [
        " ".join("x" if generator.random() < error_rate else word for word in texts[0].split())
        for texts in references
    ]
    scores = Scorer(references, names=names).score(candidates, resamples=2)
    run = write_trained_run(
        directory, settings={"seed": seed, "error_rate": error_rate}, parameters=PARAMETERS
    )
    run.write("training.json", run.read("training.json") | {"best_score": validation})
    header = ["file_name", "caption_predicted", *scores.per_clip, "reference_1", "reference_2"]
    per_clip = [values.tolist() for values in scores.per_clip.values()]
    rows = zip(names, candidates, *per_clip, *zip_longest(*references), strict=True)
    stem = test.removesuffix(".csv")
    write_csv(directory / f"results/{stem}.csv", header, rows)
    write_candidates(directory / f"predictions/{stem}.csv", names, candidates)
    entry = {"stem": stem, "caveats": ["Shared."]} | scores.to_dict()
    run.write("scores.json", run.scores() | {test: entry})
    return scores


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A baseline and a sweep, in which lr=0.1 is best on validation and lr=0.01 on test."""
    directory = tmp_path_factory.mktemp("runs")
    systems = {"base": (0.5, 0.1), "sweep/lr=0.01": (0.1, 0.2), "sweep/lr=0.1": (0.2, 0.3)}
    scores = {
        name: [write_run(directory / name / f"seed-{n}", rate, n, validation) for n in range(3)]
        for name, (rate, validation) in systems.items()
    }
    return directory, scores


def test_evaluate_compares_best_by_validation_with_baseline(runs, cli):
    directory, scores = runs
    result = cli(
        "evaluate", directory / "sweep", "--best", "--against", directory / "base", "--json"
    )
    baseline, best = json.loads(result.stdout)["systems"]
    assert [baseline["name"], best["name"], best["seeds"]] == ["base", "lr=0.1", 3]
    values = [each.corpus["cider_d"] for each in scores["sweep/lr=0.1"]]
    assert best["scores"]["cider_d"]["mean"] == pytest.approx(np.mean(values))
    assert best["scores"]["cider_d"]["sd"] == pytest.approx(np.std(values, ddof=1))
    pooled = ([each.pooled for each in scores[name]] for name in ("sweep/lr=0.1", "base"))
    for metric, expected in compute_seed_differences(*pooled).items():
        assert best["paired"][metric]["p_value"] == pytest.approx(expected.p_value)
    assert "Best of 2 configurations by validation CIDEr-D: lr=0.1." in best["caveats"]


@pytest.mark.parametrize(
    "expected", [["50", "100", "1000"], ["lr=3e-05", "lr=0.0005", "lr=0.001", "lr=auto"]]
)
def test_evaluate_runs_orders_rows_by_numeric_value(runs, tmp_path, expected):
    for name in expected:
        shutil.copytree(runs[0] / "base/seed-0", tmp_path / name / "seed-0")
    table = evaluate_runs(tmp_path, metrics="cider_d")
    assert [system.name for system in table.systems] == expected


def test_export_names_run_inside_sweep(runs, tmp_path, cli):
    result = cli("export", runs[0] / "sweep", "--out", tmp_path / "model")
    assert f"such as {runs[0] / 'sweep/lr=0.01/seed-0'}." in result.stderr


def test_evaluate_runs_applies_holm_correction(runs):
    table = evaluate_runs(runs[0] / "sweep", against=runs[0] / "base", metrics="cider_d")
    low, high = sorted(system.differences["cider_d"].p_value for system in table.systems[1:])
    adjusted = sorted(system.adjusted_p_values["cider_d"] for system in table.systems[1:])
    assert adjusted == [2 * low, max(high, 2 * low)]


def test_evaluate_scores_one_run_against_stored_or_given_references(runs):
    run, stored = runs[0] / "base/seed-1", runs[1]["base"][1]
    scores = aac_datasets.evaluate(run)
    assert (scores.corpus, scores.clip_list_hash) == (stored.corpus, stored.clip_list_hash)
    references = {name: texts[1:] for name, texts in zip(NAMES, REFERENCES, strict=True)}
    expected = Scorer(list(references.values()), "rouge_l").corpus_scores(stored.candidates)
    assert aac_datasets.evaluate(run, references, metrics="rouge_l").corpus == expected


def test_evaluate_tests_seeds_against_csv(runs):
    directory, scores = runs
    table = aac_datasets.evaluate(
        directory / "sweep/lr=0.1", against=directory / "base/seed-0/predictions/test.csv"
    )
    assert [system.seed_count for system in table.systems] == [1, 3]
    assert table.systems[0].means == pytest.approx(scores["base"][0].corpus)
    assert "between seeds is not counted for test." in table.caption


def test_evaluate_runs_groups_listed_seeds_and_lists_baseline_once(runs):
    table = evaluate_runs(sorted(runs[0].glob("base/seed-*")))
    assert [(system.name, system.seed_count) for system in table.systems] == [("base", 3)]
    table = evaluate_runs(runs[0] / "sweep", against=runs[0] / "sweep/lr=0.1")
    assert [system.name for system in table.systems] == ["lr=0.1", "lr=0.01"]
    with pytest.raises(UsageError, match="share a run"):
        evaluate_runs(runs[0] / "base", against=runs[0] / "base/seed-0")
    with pytest.raises(UsageError, match="add --best"):
        evaluate_runs(runs[0] / "base", against=runs[0] / "sweep")


def test_evaluate_runs_refuses_different_clips(runs, tmp_path):
    write_run(tmp_path / "other", 0.3, 0, clips=range(39))
    with pytest.raises(DataError, match=r"different clips.*39\.wav"):
        evaluate_runs(tmp_path / "other", against=runs[0] / "base")
    references = dict(zip(NAMES, REFERENCES, strict=True))
    with pytest.raises(DataError, match=r"Only one of.*39\.wav"):
        evaluate_runs([tmp_path / "other", runs[0] / "sweep"], references, partial=True)


def test_evaluate_runs_joins_clips_by_name(runs, tmp_path):
    run = shutil.copytree(runs[0] / "base/seed-0", tmp_path / "reversed")
    header, *rows = (run / "results/test.csv").read_text().splitlines()
    (run / "results/test.csv").write_text("\n".join([header, *rows[::-1]]))
    table = evaluate_runs(run, against=runs[0] / "base/seed-0")
    for difference in table.systems[1].differences.values():
        assert difference.interval == pytest.approx((0, 0))


@pytest.mark.parametrize(
    ("column", "message"),
    [("reference_2", "different references"), ("caption_predicted", "Restore the edited file")],
)
def test_evaluate_runs_refuses_edited_results(runs, tmp_path, column, message):
    path = shutil.copytree(runs[0] / "base/seed-0", tmp_path / "edited") / "results/test.csv"
    rows = list(csv.DictReader(path.read_text().splitlines()))
    rows[3][column] = "something else"
    write_csv(path, list(rows[0]), (row.values() for row in rows))
    with pytest.raises(DataError, match=message):
        evaluate_runs(tmp_path / "edited", against=runs[0] / "base")


def test_evaluate_runs_notes_unfinished_seed_and_requires_test_name(tmp_path):
    write_run(tmp_path / "seed-0", 0.3, 0)
    expected = write_run(tmp_path / "seed-0", 0.3, 0, clips=range(9), test="small.csv")
    write_started_run(tmp_path / "seed-1")
    with pytest.raises(UsageError, match=r"test\.csv, small\.csv\. Choose one with --test"):
        evaluate_runs(tmp_path)
    table = evaluate_runs(tmp_path, test="small.csv")
    assert (table.clips, table.systems[0].means) == (9, expected.corpus)
    assert "Without the unfinished or diverged runs seed-1." in table.caption


def test_evaluate_runs_reuses_stored_scores_of_external_metrics(runs, tmp_path):
    for name in ("base", "sweep/lr=0.1"):
        for run in shutil.copytree(runs[0] / name, tmp_path / name).iterdir():
            for path in (run / "scores.json", run / "results/test.csv"):
                text = path.read_text().replace("cider_d", "spider").replace("rouge_l", "meteor")
                path.write_text(text)
    actual, expected = (
        evaluate_runs(d / "sweep/lr=0.1", against=d / "base") for d in (tmp_path, runs[0])
    )
    assert actual.systems[1].differences["spider"].interval == pytest.approx(
        expected.systems[1].differences["cider_d"].interval
    )
    assert "Not tested: METEOR." in actual.caption


def test_evaluate_runs_pools_word_errors_of_transcription_runs(tmp_path):
    header = "file_name start end reference transcription errors words wer".split()
    for name, errors in {"a/seed-0": 1, "a/seed-1": 2, "b/seed-0": 4, "b/seed-1": 5}.items():
        run = write_trained_run(tmp_path / name, kind="transcription")
        rows = [["talk.wav", n, n + 1, "x", "y", errors, n, 100 * errors / n] for n in (5, 15)]
        write_csv(run.path / "results/test.csv", header, rows)
        run.write("scores.json", {"test.csv": {"stem": "test", "wer": 10.0 * errors}})
    table = evaluate_runs(tmp_path / "a", against=tmp_path / "b")
    assert table.systems[1].differences["wer"].difference == pytest.approx(-30)
    assert "| b | 2 | 45.0 ± 7.1 |\n| a | 2 | **15.0 ± 7.1** |" in table.to_markdown()
    with pytest.raises(UsageError, match="transcription run"):
        evaluate_runs(tmp_path / "a", metrics="cider_d")


def test_table_files_show_percentages_and_escape_names(runs, cli, tmp_path):
    directory, scores = runs
    command = ["evaluate", directory / "sweep", "--best", "--against", directory / "base"]
    command += ["--metrics", "rouge_l", "--names", "[base]", SPECIAL_NAME]
    command += [f"--table={tmp_path}/table.{suffix}" for suffix in ("tex", "md", "csv")]
    assert cli(*command).returncode == 0
    values = [100 * each.corpus["rouge_l"] for each in scores["sweep/lr=0.1"]]
    mean, deviation = np.mean(values), np.std(values, ddof=1)
    latex = (tmp_path / "table.tex").read_text("ascii")
    assert (
        r"=a\_b \& 5\% \textbar{}x\textbar{} \textless{}b\textgreater{}{*}\textbackslash{}"
        r"input\{y\}"
        rf"\textsuperscript{{1}} & 3 & 40.2M & \textbf{{{mean:.1f} $\pm$ {deviation:.1f}}}"
        r"\textsuperscript{$\dagger$} \\"
    ) in latex
    assert ("\n{[}base{]} & 3" in latex, latex.count("Shared.")) == (True, 1)
    assert (
        r"| =a\_b \& 5% \|x\| \<b\>\*\\input{y}<sup>1</sup> | 3 | 40.2M | "
        f"**{mean:.1f} ± {deviation:.1f}**<sup>†</sup> |"
    ) in (tmp_path / "table.md").read_text("utf-8")
    _, row = csv.DictReader((tmp_path / "table.csv").read_text("utf-8").splitlines())
    assert row["system"] == f"'{SPECIAL_NAME}"
    assert float(row["rouge_l"]) == pytest.approx(mean, abs=1e-4)
    assert float(row["rouge_l_p"]) < 0.05
    assert "add --force" in cli(*command).stderr
    assert cli(*command, "--force").returncode == 0
    assert ".csv, .md, .tex" in cli(*command[:2], "--table", tmp_path / "table.txt").stderr


def test_report_page_shows_comparison(runs, cli, open_page, tmp_path):
    page_path, table_path = tmp_path / "page.html", tmp_path / "table.md"
    options = "--against", runs[0] / "base", "--best", "--out", page_path, "--table", table_path
    assert cli("report", runs[0] / "sweep", *options).returncode == 0
    page = open_page(page_path)
    header, baseline, best = read_table(page, "#comparison > div")
    assert (header[:2], baseline[:2]) == (["Seeds", "Parameters"], ["base", "3"])
    assert best[3].endswith("†")
    assert f"**{get_texts(page, '#comparison strong')[0]}**" in table_path.read_text("utf-8")
    assert "Differs from base" in get_text(page, "#comparison .note")


def test_report_page_explains_why_runs_are_not_compared(runs, open_report, tmp_path):
    write_run(tmp_path / "other", 0.3, 0, clips=range(39))
    page = open_report([tmp_path / "other", runs[0] / "base/seed-0"])
    assert "on different clips" in get_texts(page, ".banner")[0]
    with pytest.raises(DataError, match="on different clips"):
        open_report(tmp_path / "other", against=runs[0] / "base")
