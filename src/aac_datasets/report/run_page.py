"""The page of a run or of a sweep: scores, training curves, settings and predictions."""

import logging
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import yaml
from matplotlib.figure import Figure

from aac_datasets.base.errors import AacDatasetsError, DataError
from aac_datasets.corpora.segments import Segment, split_fragment
from aac_datasets.corpora.user_data import find_audio_files
from aac_datasets.report.audio_preview import Clip, PageOptions, create_previews, is_audio_path
from aac_datasets.report.clip_list import ClipList, Page, Query, Tag, encode_data_url
from aac_datasets.report.evaluation import compare_runs
from aac_datasets.report.queries import read_queries, renumber_clips
from aac_datasets.report.results_table import ResultsTable
from aac_datasets.report.score_tables import (
    build_score_tables,
    extract_scores,
    get_metric_label,
    sort_metrics,
)
from aac_datasets.report.systems import StoredResult, System
from aac_datasets.training.parameters import find_parameter_counts
from aac_datasets.training.plots import Line, plot_curves
from aac_datasets.training.run_directory import OUTCOME_FILE, RunFolder, is_run_directory
from aac_datasets.training.run_groups import (
    compare_settings,
    find_run_directories,
    group_runs,
    name_runs,
)

logger = logging.getLogger(__name__)

T = TypeVar("T")
Log = Sequence[Mapping[str, float]]  # the rows of log.csv, one per epoch

_MAX_PLOTS = 60
_MAX_LINES_PER_PLOT = 8  # the number of colors
_COUNTER_COLUMNS = ("epoch", "updates", "seconds")
_AUDIO_PAIR_COLUMNS = ("audio_reference", "audio_predicted")  # relative to the results file
_LOSS_LABELS = {"train_loss": "training", "val_loss": "validation"}


@dataclass(frozen=True)
class _Prediction:
    test_name: str
    clip_name: str
    clip: Clip  # with its path at the time of scoring
    text: str
    references: list[str]
    scores: Mapping[str, float]
    predicted_clip: Clip | None  # of a system that generates audio


def find_runs(directory: Path) -> list[RunFolder]:
    """Return the run in `directory`, or the runs below it. A directory of audio has none."""

    def is_in_run(name: str) -> bool:
        return any(is_run_directory(directory / parent) for parent in Path(name).parents)

    if not is_run_directory(directory) and (
        not directory.is_dir() or not all(map(is_in_run, find_audio_files(directory)))
    ):
        return []
    return [RunFolder.open(path) for path in find_run_directories(directory)]


def build_run_page(
    directory: Path,
    run_list: Sequence[RunFolder],
    root: Path,
    options: PageOptions,
    systems: Sequence[System],
    has_baseline: bool,
) -> Page:
    """Read the runs' files. Predictions and full settings are those of the first scored run.

    Args:
        directory: The reported directory.
        run_list: The result of `find_runs`.
        root: The data root, under which audio is looked up if it has moved.
        options: Limits on the clip list.
        systems: The rows of the comparison, from `find_systems`.
        has_baseline: Whether the first of `systems` is the baseline.
    """
    runs = name_runs(run_list)
    with _translate_format_errors(directory):
        scores = {name: run.scores() for name, run in runs.items()}
        logs = {name: run.log() for name, run in runs.items()}
        states = {name: _read_training_state(run, logs[name]) for name, run in runs.items()}
        primary_name = next((name for name in runs if scores[name]), next(iter(runs)))
        primary_run, groups = runs[primary_name], group_runs(runs)
        predictions = list(_read_run_predictions(primary_run))
        queries = _read_run_queries(primary_run, predictions)
        tables = build_score_tables(scores, groups)
        parameter_counts = {
            group: counts
            for group, names in groups.items()
            if (counts := find_parameter_counts(runs[name] for name in names))
        }
        comparisons, comparison_errors = _compare_by_test_set(systems, has_baseline)
    if len(runs) == 1:
        plots = _plot_run(logs[primary_name], states[primary_name]["best_epochs"])
    else:
        plots = _plot_sweep(logs)
    description = {"settings": primary_run.settings, "facts": primary_run.facts}
    context: dict[str, Any] = {
        "states": states,
        "primary_name": primary_name,
        "run_kind": primary_run.kind,
        "tables": tables,
        "parameter_counts": parameter_counts,
        "comparisons": comparisons,
        "comparison_errors": comparison_errors,
        "plots": plots,
        "plots_truncated": len(runs) > _MAX_PLOTS,
        "non_finite_notes": _describe_non_finite_values(logs),
        "prediction_images": _read_prediction_images(primary_run) if len(runs) == 1 else [],
        "group_settings": compare_settings(runs, groups),
        "settings_yaml": yaml.safe_dump(description, allow_unicode=True, sort_keys=False),
        "get_metric_label": get_metric_label,
    }
    old_root, context["query_count"] = primary_run.facts.get("root"), len(queries)
    if queries:
        clip_list = _build_query_list(queries, predictions, old_root, root, options)
    else:
        clip_list = _build_clip_list(predictions, old_root, root, options)
    return Page("run", directory.resolve().name, context, clip_list, len(predictions))


def _compare_by_test_set(
    systems: Sequence[System], has_baseline: bool
) -> tuple[list[ResultsTable], list[str]]:
    """Return a table for each test set that has per-clip results, and why others are refused."""
    results = [StoredResult(r, name) for s in systems for r in s.runs for name in r.scores()]
    test_names: list[str | None] = [r.test_name for r in results if r.results_path.is_file()]
    if len(systems) < 2 or not (test_names or has_baseline):
        return [], []
    if not test_names or len(results) == len({result.run.path for result in results}):
        test_names = [None]  # each run's only test set, however its path was typed
    tables, errors = [], []
    for test_name in dict.fromkeys(test_names):
        try:
            tables.append(compare_runs(systems, has_baseline, test=test_name))
        except AacDatasetsError as error:
            errors.append(error)
    if has_baseline and not tables:
        raise errors[0]
    return tables, list(map(str, errors))


@contextmanager
def _translate_format_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except AacDatasetsError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise DataError(
            f"The log or a JSON file in {directory} has an invalid format ({error!r}). "
            "Restore it from a copy."
        ) from error


def _read_training_state(run: RunFolder, log: Log) -> dict[str, Any]:
    state = {
        "is_trained": run.is_trained,
        "has_diverged": run.has_diverged,
        "epochs": int(log[-1]["epoch"]) if log else 0,
        "seconds": log[-1].get("seconds") if log else None,
    }
    if not run.is_trained:
        return state | {"best_epochs": []}
    result = run.read(OUTCOME_FILE)
    if result["select_by"] is None:  # saved from a user's own loop, or exported
        return state | {"best_epochs": []}
    return state | {
        "best_epochs": list(map(int, result["best_epochs"])),
        "select_by": str(result["select_by"]),
        "best_score": float(result["best_score"]),
    }


def _read_prediction_images(run: RunFolder) -> list[str]:
    """Return, as data URLs, the plots of predictions over time that an emotion run saves."""
    paths = sorted(run.path.glob("prediction-*.png"))[:_MAX_PLOTS]
    return [encode_data_url("image/png", path.read_bytes()) for path in paths if path.is_file()]


# Training curves


def _plot_run(log: Log, best_epochs: Sequence[int]) -> dict[str, Figure]:
    marks = {"best epoch": best_epochs[0]} if best_epochs else {}
    plots = {"Loss": _plot_losses(log, marks)} if log else {}
    for column in _get_plotted_columns([log]):
        if column not in _LOSS_LABELS:
            heading, y_label = _get_plot_labels(column)
            lines = _extract_lines(y_label, log, column)
            plots[heading] = plot_curves(lines, x_label="epoch", y_label=y_label, marks=marks)
    return plots


def _plot_sweep(logs: Mapping[str, Log]) -> dict[str, Figure]:
    """One plot per column with a line per run, or for many runs one loss plot per run."""
    if len(logs) > _MAX_LINES_PER_PLOT:
        return {name: _plot_losses(log, {}) for name, log in list(logs.items())[:_MAX_PLOTS] if log}
    plots = {}
    for column in _get_plotted_columns(list(logs.values())):
        heading, y_label = _get_plot_labels(column)
        lines = [line for name, log in logs.items() for line in _extract_lines(name, log, column)]
        plots[heading] = plot_curves(lines, x_label="epoch", y_label=y_label)
    return plots


def _plot_losses(log: Log, marks: Mapping[str, float]) -> Figure:
    lines = [
        line
        for column, label in _LOSS_LABELS.items()
        for line in _extract_lines(label, log, column)
    ]
    return plot_curves(lines, x_label="epoch", y_label="loss", marks=marks)


def _describe_non_finite_values(logs: Mapping[str, Log]) -> list[str]:
    """Return a sentence for each run and column with NaN or infinite values, which plots omit."""
    notes = []
    for name, log in logs.items():
        for column in _get_plotted_columns([log]):
            epochs = [row["epoch"] for row in log if not math.isfinite(row.get(column, 0))]
            if not epochs:
                continue
            location = f"epoch {epochs[0]:g}"
            if len(epochs) > 1:
                location = f"{len(epochs)} epochs, from {location} to epoch {epochs[-1]:g}"
            prefix = f"{name}: " if len(logs) > 1 else ""
            notes.append(f"{prefix}{_get_plot_labels(column)[0]} is NaN or infinite in {location}.")
    return notes


def _extract_lines(label: str, log: Log, column: str) -> list[Line]:
    """Return zero or one line. Epochs without validation lack the `val_` columns."""
    rows = [row for row in log if column in row]
    epochs, values = ([row[name] for row in rows] for name in ("epoch", column))
    return [Line(label, epochs, values)] if rows else []


def _get_plotted_columns(logs: Sequence[Log]) -> list[str]:
    """Return the losses and metrics, then the learning rate unless it is constant."""
    names = dict.fromkeys(name for log in logs for row in log for name in row)
    rate_varies = len({row.get("rate") for log in logs for row in log}) > 1
    columns = [name for name in names if name not in (*_COUNTER_COLUMNS, "rate")]
    return [*columns, "rate"] if rate_varies else columns


def _get_plot_labels(column: str) -> tuple[str, str]:
    """Return the heading and the y label of a column's plot."""
    prefix, _, metric = column.partition("_")
    if stage := {"train": "Training", "val": "Validation"}.get(prefix):
        return f"{stage} {get_metric_label(metric)}", get_metric_label(metric)
    return ("Learning rate", "rate") if column == "rate" else (column, column)


# Predictions


def _read_run_predictions(run: RunFolder) -> Iterator[_Prediction]:
    for result in (StoredResult(run, test_name) for test_name in run.scores()):
        if result.results_path.is_file():
            yield from _read_predictions(result)
        elif "stem" in result.entry:
            logger.warning(
                "%s is missing, so the predictions on %s are not listed.",
                *(result.results_path, result.test_name),
            )


def _read_predictions(result: StoredResult) -> Iterator[_Prediction]:
    table, texts = result.sheet, result.predictions
    columns, metrics = table.columns, extract_scores(result.entry)
    scores = {name: table.parse_numbers(name) for name in metrics if name in columns}
    bounds = [table.parse_seconds(name) for name in ("start", "end") if name in columns]
    for row, name in enumerate(columns["file_name"]):
        audio_path = columns["audio"][row] if "audio" in columns else ""
        if len(bounds) == 2:
            segment = _create_segment(bounds[0][row], bounds[1][row])
        else:
            segment = _parse_segment(name, audio_path)
        clip, predicted_clip = Clip(audio_path, segment), None
        if columns.keys() >= set(_AUDIO_PAIR_COLUMNS):
            directory = table.path.parent
            clip, predicted_clip = (
                Clip(str(directory / columns[c][row]), None) for c in _AUDIO_PAIR_COLUMNS
            )
        yield _Prediction(
            result.test_name,
            name,
            clip,
            texts[row],
            result.references[row],
            {metric: values[row] for metric, values in scores.items()},
            predicted_clip,
        )


def _create_segment(start: float, end: float) -> Segment | None:
    """NaN stands for the start or the end of the file. Return None for the whole file."""
    start = 0.0 if math.isnan(start) else start
    if math.isnan(end):
        return Segment(start, None) if start else None
    return Segment(start, end - start) if start < end else None


def _parse_segment(name: str, audio_path: str) -> Segment | None:
    """Parse the `#t=START,END` suffix of a clip name, unless it is part of the file's name."""
    file_name, start, end = split_fragment(name)
    if start is None or audio_path.endswith(name.removeprefix(file_name)):
        return None
    return _create_segment(start, math.nan if end is None else end)


def _build_clip_list(
    predictions: Sequence[_Prediction], old_root: str | None, root: Path, options: PageOptions
) -> ClipList:
    sample = _sample_rows(predictions, options.max_clips)
    clips = [_locate_clip(prediction.clip, old_root, root) for prediction in sample]
    metrics = sort_metrics(name for prediction in sample for name in prediction.scores)
    scores = {name: [p.scores.get(name, math.nan) for p in sample] for name in metrics}

    # Spectrograms go to the highest and the lowest scores first, alternately.
    ranking = np.argsort(scores[metrics[0]], kind="stable") if metrics else np.arange(len(sample))
    preview_order = np.column_stack([ranking[::-1], ranking]).ravel()[: len(sample)]
    test_names = np.array([prediction.test_name for prediction in sample])
    names = [prediction.clip_name for prediction in sample]
    predicted_clips = [
        p.predicted_clip and _locate_clip(p.predicted_clip, None, root) for p in sample
    ]
    ordered_clips = [
        clip for row in preview_order for clip in (clips[row], predicted_clips[row]) if clip
    ]
    previews, predicted_audio = create_previews(ordered_clips, options), None
    if any(prediction.predicted_clip for prediction in sample):
        predicted_previews = {c: previews.pop(c) for c in predicted_clips if c and c in previews}
        predicted_names = [f"Prediction for {name}" for name in names]
        predicted_audio = ClipList(
            predicted_names, [], predicted_clips, predicted_previews, options.embed_audio
        )
    return ClipList(
        names,
        [prediction.references for prediction in sample],
        clips,
        previews,
        options.embed_audio,
        predicted_audio=predicted_audio,
        tags=[Tag(name, test_names == name) for name in dict.fromkeys(test_names.tolist())],
        predictions=[prediction.text for prediction in sample],
        scores={get_metric_label(name): values for name, values in scores.items()},
    )


def _sample_rows(rows: Sequence[T], max_count: int) -> list[T]:
    indices = np.random.default_rng(0).permutation(len(rows))[:max_count]
    return [rows[index] for index in np.sort(indices)]


def _read_run_queries(run: RunFolder, predictions: Sequence[_Prediction]) -> list[Query]:
    """Return the queries of all test sets. Their clips are indices into `predictions`."""
    queries = []
    for test_name in dict.fromkeys(prediction.test_name for prediction in predictions):
        if (path := StoredResult(run, test_name).queries_path).is_file():
            rows = {p.clip_name: i for i, p in enumerate(predictions) if p.test_name == test_name}
            queries += read_queries(path, rows)
    return queries


def _build_query_list(
    queries: Sequence[Query],
    predictions: Sequence[_Prediction],
    old_root: str | None,
    root: Path,
    options: PageOptions,
) -> ClipList:
    """List a sample of `queries`, and keep only the clips that it shows."""
    sample, indices = renumber_clips(_sample_rows(queries, options.max_clips))
    shown = [predictions[index] for index in indices]
    clips = [_locate_clip(prediction.clip, old_root, root) for prediction in shown]
    test_names = np.array([prediction.test_name for prediction in shown])
    return ClipList(
        [prediction.clip_name for prediction in shown],
        [prediction.references for prediction in shown],
        clips,
        create_previews(filter(None, clips), options),
        options.embed_audio,
        tags=[Tag(name, test_names == name) for name in dict.fromkeys(test_names.tolist())],
        queries=sample,
    )


def _locate_clip(clip: Clip, old_root: str | None, root: Path) -> Clip | None:
    """Return `clip` at its stored path, or else moved from `old_root` to `root`, or else None."""
    candidates = [path := Path(clip.path)]
    if old_root and path.is_relative_to(old_root):
        candidates.append(root / path.relative_to(old_root))
    existing = filter(os.path.isfile, filter(is_audio_path, candidates))
    return next((clip._replace(path=str(candidate)) for candidate in existing), None)
