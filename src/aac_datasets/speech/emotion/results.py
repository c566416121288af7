"""Write a run's predictions, plots and scores, and the table that summarizes a grid."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from aac_datasets.base.tables import write_csv
from aac_datasets.speech.emotion.alignment import Float32Array, Float64Array, get_step_times
from aac_datasets.speech.emotion.feature_spec import CONTROL, parse_feature, parse_hidden_size
from aac_datasets.speech.emotion.model import compute_metrics
from aac_datasets.training.results import EvaluationResult, record_test_results, to_file_stem
from aac_datasets.training.run_directory import (
    OUTCOME_FILE,
    RunFolder,
    is_run_directory,
)

RUN_KIND, GRID_KIND = "emotion", "emotion-grid"
RUNS_DIRECTORY, RESULTS_FILE, IDF_FILE = "runs", "results.csv", "idf.json"
TIME_PLOT_SIZE = (9, 2.7)  # inches
_RESULT_KEYS = "target feature head test_ccc test_rmse val_ccc val_rmse best_epoch run caveats"


@dataclass(frozen=True)
class Result:
    """One run of a grid: a row of `results.csv`.

    Attributes:
        test_ccc: None if the corpus has no rated test recording, like `test_rmse`.
        best_epoch: The epoch whose weights were kept, counted from 1.
        run: The run directory, relative to the grid's.
        caveats: On the test scores, or on the validation scores if there are none.
    """

    target: str
    feature: str
    head: str
    test_ccc: float | None
    test_rmse: float | None
    val_ccc: float
    val_rmse: float
    best_epoch: int
    run: str
    caveats: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """Return the columns of `results.csv`, which are also the keys of `--json`."""
        return {key: getattr(self, key) for key in _RESULT_KEYS.split()}


class Prediction(NamedTuple):
    """The predicted `values` and the `ratings` of one recording, both (steps,)."""

    name: str
    split: str
    ratings: Float64Array
    values: Float32Array


def write_run_outputs(
    run: RunFolder,
    predictions: Sequence[Prediction],
    plot_count: int,
    caveats: Mapping[str, list[str]],
) -> None:
    """Write `predictions.csv`, the plots and, last, the scores that mark `run` as finished.

    Args:
        run: A trained run.
        predictions: Of the validation and test recordings.
        plot_count: Number of recordings to plot.
        caveats: For each held-out split.
    """
    by_split = {
        split: members
        for split in ("val", "test")
        if (members := [each for each in predictions if each.split == split])
    }
    reported = by_split.get("test", by_split["val"])
    header = ("name", "time", "rating", "prediction")
    write_csv(run.path / "predictions.csv", header, _iter_prediction_rows(reported))
    _write_plots(run, reported[:plot_count])
    write_scores(run, {split: _compute_scores(each) for split, each in by_split.items()}, caveats)


def write_scores(
    run: RunFolder, scores: Mapping[str, Mapping[str, object]], caveats: Mapping[str, list[str]]
) -> None:
    """Store each split's `scores` in `run`, with its `caveats`."""
    results = {split: EvaluationResult(values, caveats[split]) for split, values in scores.items()}
    record_test_results(run, results)


def list_finished_runs(grid_directory: Path) -> list[RunFolder]:
    """Return the runs in `grid_directory` that have scores, sorted by name."""
    paths = filter(is_run_directory, sorted((grid_directory / RUNS_DIRECTORY).glob("*")))
    return [run for path in paths if (run := RunFolder.open(path, RUN_KIND)).scores()]


def write_results_table(grid_directory: Path) -> list[Result]:
    """Write and return the results of all finished runs, including those of earlier commands."""
    results = sorted(
        map(_read_result, list_finished_runs(grid_directory)),
        key=lambda r: (r.target, r.feature != CONTROL, r.feature, parse_hidden_size(r.head)),
    )
    rows = (result.to_dict() | {"caveats": " ".join(result.caveats)} for result in results)
    cells = ([round(v, 4) if isinstance(v, float) else v for v in row.values()] for row in rows)
    write_csv(grid_directory / RESULTS_FILE, _RESULT_KEYS.split(), cells)
    return results


def format_results(results: Sequence[Result]) -> str:
    """Format `results` as one table per target, with a row per feature and a column per head."""
    import pandas as pd

    blocks = []
    for target in dict.fromkeys(result.target for result in results):
        group = [result for result in results if result.target == target]
        split = "val" if group[0].test_ccc is None else "test"
        rows: dict[str, dict[str, str]] = {}
        for result in group:
            ccc, rmse = (getattr(result, f"{split}_{metric}") for metric in ("ccc", "rmse"))
            label = f"{CONTROL} (control)" if result.feature == CONTROL else result.feature
            rows.setdefault(label, {})[result.head] = f"{ccc:6.3f} ({rmse:.3f})"
        heads = sorted({result.head for result in group}, key=parse_hidden_size)
        table = pd.DataFrame(list(rows.values()), list(rows), heads).to_string(na_rep="")
        best = max(group, key=lambda result: result.val_ccc)
        blocks.append(
            f"{target}: CCC (RMSE) on {split}\n{table}\n"
            f"Best on val: {best.feature} with {best.head}."
            + "".join(dict.fromkeys(f"\n  {text}" for result in group for text in result.caveats))
        )
    return "\n\n".join(blocks)


def _compute_scores(predictions: Sequence[Prediction]) -> dict[str, float]:
    """Score the concatenation of all rated steps."""
    ratings = torch.from_numpy(np.concatenate([each.ratings for each in predictions]))
    values = torch.from_numpy(np.concatenate([each.values for each in predictions]))
    is_rated = ~ratings.isnan()
    return compute_metrics(values[is_rated], ratings[is_rated])


def _iter_prediction_rows(predictions: Sequence[Prediction]) -> Iterator[tuple[object, ...]]:
    for name, _, ratings, values in predictions:
        rows = np.column_stack([get_step_times(len(ratings)), ratings, values]).round(5)
        yield from ((name, *row) for row in rows[~np.isnan(ratings)].tolist())


def _write_plots(run: RunFolder, predictions: Sequence[Prediction]) -> None:
    from aac_datasets.training.plots import Line, plot_curves, save_figure

    settings, history = run.settings, run.log()
    title = f"{parse_feature(settings['feature']).label}, {settings['head']}"
    epochs = [row["epoch"] for row in history]
    losses = [Line(s, epochs, [row[f"{s}_loss"] for row in history]) for s in ("train", "val")]
    marks = {"best epoch": _get_best_epoch(run)}
    figure = plot_curves(losses, x_label="epoch", y_label="1 - CCC", title=title, marks=marks)
    save_figure(figure, run.path / "loss.png")
    for number, prediction in enumerate(predictions, 1):
        name, split, ratings, values = prediction
        times = get_step_times(len(ratings))
        figure = plot_curves(
            [Line("rating", times, ratings), Line("prediction", times, values)],
            x_label="seconds",
            y_label=settings["target"],
            title=f"{name} ({split}): {title}, CCC {_compute_scores([prediction])['ccc']:.3f}",
            size=TIME_PLOT_SIZE,
        )
        save_figure(figure, run.path / f"prediction-{number}-{to_file_stem(name)}.png")


def _get_best_epoch(run: RunFolder) -> int:
    return int(run.read(OUTCOME_FILE)["best_epochs"][0])


def _read_result(run: RunFolder) -> Result:
    settings, scores = run.settings, run.scores()
    test_scores = scores.get("test", {})
    return Result(
        target=settings["target"],
        feature=parse_feature(settings["feature"]).label,
        head=settings["head"],
        test_ccc=test_scores.get("ccc"),
        test_rmse=test_scores.get("rmse"),
        val_ccc=scores["val"]["ccc"],
        val_rmse=scores["val"]["rmse"],
        best_epoch=_get_best_epoch(run),
        run=f"{RUNS_DIRECTORY}/{run.path.name}",
        caveats=tuple((test_scores or scores["val"]).get("caveats", ())),
    )
