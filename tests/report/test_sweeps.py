"""Pages of several runs: means over seeds, differing settings, caveats and NaN losses."""

import pytest
from scipy import stats

from tests.report.browser_helpers import get_text, get_texts, read_table
from tests.report.run_directories import LOG, write_started_run, write_trained_run


def write_run(directory, result, **settings):
    run = write_trained_run(directory, settings=settings)
    run.write("scores.json", {"test.csv": result})


def test_sweep_page_shows_group_means_and_differing_settings(open_report, tmp_path):
    sweep = tmp_path / "sweep"
    for rate, values in {0.1: [(0.2, 5), (0.4, 96)], 0.01: [(0.5, 1), (0.6, 2), (0.7, 90)]}.items():
        for seed, (cider, vocabulary) in enumerate(values):
            result = {"cider_d": cider, "vocabulary": vocabulary}
            settings = {"seed": seed, "epochs": 2, "optimizer": {"learning_rate": rate}}
            write_run(sweep / f"lr{rate}/seed-{seed}", result, **settings)
    write_run(sweep / "single", {"cider_d": 0.1}, seed=0, epochs=2, note="<b>")
    page = open_report(sweep)
    rows = {name: cells for name, *cells in read_table(page, "#scores")[1:]}
    low, high = stats.t.interval(0.95, 2, 0.6, stats.sem([0.5, 0.6, 0.7]))
    assert rows["lr0.01: mean of 3 seeds"] == [f"0.600 {low:.3f} to {high:.3f}", "31 0 to 158"]
    assert rows["lr0.1: mean of 2 seeds"] == ["0.300 range 0.200 to 0.400", "50 range 5 to 96"]
    assert list(rows)[4:] == ["lr0.1: mean of 2 seeds", "lr0.1/seed-0", "lr0.1/seed-1", "single"]
    assert get_texts(page, ".tiles strong")[:3] == ["0.600", "0.300", "6"]
    assert read_table(page, "#differences") == [
        ["optimizer.learning_rate", "note"],
        ["lr0.01", "0.01", "not set"],
        ["lr0.1", "0.1", "not set"],
        ["single", "not set", "<b>"],
    ]
    page.set_viewport_size({"width": 320, "height": 600})
    assert page.evaluate("document.documentElement.scrollWidth") == 320


def test_sweep_page_groups_other_names_by_settings(open_report, tmp_path):
    runs = {"a": (1, 0), "b": (2, 0), "c": (1, 1), "copy of b": (2, 0)}
    for name, (epochs, seed) in runs.items():
        write_run(tmp_path / "sweep" / name, {"wer": 10.0 * seed}, epochs=epochs, seed=seed)
    rows = read_table(open_report(tmp_path / "sweep"), "#scores")[1:]
    assert [row[0] for row in rows] == ["a, c: mean of 2 seeds", "a", "c", "b", "copy of b"]


def test_sweep_page_shows_parameter_counts_and_diverged_runs(open_report, tmp_path):
    for name, frozen in {"known": 2000, "other": None}.items():
        counts = {"trainable": 1234, "frozen_encoder": frozen}
        write_trained_run(tmp_path / "sweep" / name / "seed-1", parameters=counts)
    write_started_run(tmp_path / "sweep/known/seed-2", log=f"{LOG}3,15,0.02,nan,,,6\n")
    page = open_report(tmp_path / "sweep")
    assert read_table(page, "#parameters")[1:] == [
        ["known", "1,234", "2,000", "3,234"],
        ["other", "1,234", "unknown", "unknown"],
    ]
    banners = " ".join(get_texts(page, ".banner"))
    assert "Diverged: known/seed-2" in banners
    assert "Unfinished" not in banners


def test_caveat_names_its_runs_unless_shared(open_report, tmp_path):
    write_run(tmp_path / "sweep/seed-1", {"wer": 1.0, "caveats": ["Shared."]})
    write_run(tmp_path / "sweep/seed-2", {"wer": 2.0, "caveats": ["Shared.", "Own."]})
    page = open_report(tmp_path / "sweep")
    assert get_text(page, "#scores .banner") == "Shared. seed-2: Own."
    assert "See the caveats below" in get_text(page, ".tiles")


@pytest.mark.parametrize("value", ["nan", "inf"])
def test_curves_note_non_finite_loss(open_report, tmp_path, value):
    log = f"{LOG}3,15,0.02,{value},{value},0.2,6\n4,20,0.01,1,{value},0.2,8\n"
    write_trained_run(tmp_path / "sweep/diverged", log=log)
    write_trained_run(tmp_path / "sweep/converged")
    assert get_text(open_report(tmp_path / "sweep/diverged"), "#curves .banner") == (
        "Training loss is NaN or infinite in epoch 3. Validation loss is NaN or infinite in "
        "2 epochs, from epoch 3 to epoch 4. The curves omit those values."
    )
    banner = get_text(open_report(tmp_path / "sweep"), "#curves .banner")
    assert (banner.count("diverged: "), banner.count("converged")) == (2, 0)
