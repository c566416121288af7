"""Find the runs under a directory, group them by configuration, and rank the groups.

The ranking reads validation scores only. Imports no torch.
"""

import json
import os
import re
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Any

from aac_datasets.base.environment import PathLike, expand_path
from aac_datasets.base.errors import DataError, MissingDataError
from aac_datasets.training.run_directory import (
    LOG_FILE,
    OUTCOME_FILE,
    RUN_FILE,
    RunFolder,
    is_run_directory,
    iter_flat_items,
)

_MAX_DEPTH = 3
_SEED_DIRECTORY_PATTERN = re.compile(r"seed[-_=]?\d+")
_LOSS = "loss"
MINIMIZED_METRICS = (_LOSS, "wer", "cer", "rmse", "fer", "mcd")
_VALIDATION_PREFIX = "val_"
# By kind and section: the settings that older runs lack, with the values that those runs behave by.
_IMPLIED_SETTINGS: dict[str, dict[str, dict[str, Any]]] = {
    "captioner": {
        "data": {"val_fraction": 0.1, "split_seed": 0},
        "search": {
            "decoding": "beam",
            "num_samples": 32,
            "temperature": 0.7,
            "top_p": 0.95,
            "sample_seed": 0,
            "consensus_weight": 1.0,
            "prediction_weight": 1.0,
            "similarity_weight": 1.0,
            "likelihood_weight": 0.0,
        },
    },
}
# These do not distinguish configurations. The optional metrics depend on what is installed.
_UNCOMPARED_SETTINGS = ("seed", "scoring.optional_metrics")


@dataclass(frozen=True)
class RunGroup:
    """Runs of one configuration, which differ in their seeds.

    Attributes:
        name: The directory of its `seed-N` runs, else the names of its runs.
        settings: Its values of the settings that differ among the groups, by dotted key.
        runs: Its runs by name, including those that are unfinished or have diverged.
        validation_scores: `Ranking.metric` in the best epoch of each trained run.
    """

    name: str
    settings: dict[str, Any]
    runs: dict[str, RunFolder]
    validation_scores: tuple[float, ...] = ()

    @property
    def validation_mean(self) -> float | None:
        return statistics.fmean(self.validation_scores) if self.validation_scores else None


@dataclass(frozen=True)
class Ranking:
    """Groups of runs, ordered by their mean validation score.

    Attributes:
        groups: Best first. A group with an untrained run follows every fully trained group, since
            a mean without its diverged seeds is optimistic. In the given order if `metric` is None.
        metric: The validation score that ranks them, or None if they have no comparable one.
        note: Why `metric` is None, or is not the score that selected the checkpoints.
    """

    groups: list[RunGroup]
    metric: str | None
    note: str = ""

    @property
    def best(self) -> RunGroup | None:
        """The best group by validation, or None if the groups cannot be ranked."""
        return self.groups[0] if self.metric else None


def find_run_groups(*directories: PathLike) -> Ranking:
    """Return the groups of the runs in or below `directories`, ranked by validation score.

    Args:
        directories: Runs, or directories with runs up to three levels deep, such as a sweep's.

    Raises:
        MissingDataError: A directory has no run.
    """
    run_list: list[RunFolder] = []
    for directory in map(expand_path, directories):
        if not (paths := find_run_directories(directory)):
            raise MissingDataError(
                f"There is no {RUN_FILE} in or below {directory}. Give the --out of a training."
            )
        run_list += map(RunFolder.open, paths)
    runs = name_runs(run_list)
    groups = group_runs(runs)
    settings = {name: _flatten_settings(runs[names[0]]) for name, names in groups.items()}
    keys = _find_differing_keys(list(settings.values()))
    return rank_groups(
        [
            RunGroup(
                name or runs[names[0]].path.resolve().parent.name,
                {key: settings[name].get(key) for key in keys},
                {run_name: runs[run_name] for run_name in names},
            )
            for name, names in groups.items()
        ]
    )


def find_run_directories(directory: Path, max_depth: int = _MAX_DEPTH) -> list[Path]:
    """Return `directory` if it is a run, else the runs up to `max_depth` levels below it."""
    if is_run_directory(directory) and (directory / LOG_FILE).is_file():
        return [directory]
    children = sorted(directory.glob("*/")) if max_depth else []
    nested = [path for child in children for path in find_run_directories(child, max_depth - 1)]
    # A grid has a run.json but no log, and is represented by its runs.
    return nested or ([directory] if is_run_directory(directory) else [])


def name_runs(runs: Sequence[RunFolder]) -> dict[str, RunFolder]:
    """Return `runs` by their paths relative to their common parent directory."""
    paths = [Path(os.path.abspath(run.path)) for run in runs]  # noqa: PTH100
    parent = os.path.commonpath([path.parent for path in paths])
    return {str(path.relative_to(parent)): run for path, run in zip(paths, runs, strict=True)}


def group_runs(runs: Mapping[str, RunFolder]) -> dict[str, list[str]]:
    """Return the names of the runs of each configuration, by the group's name.

    A group is the `seed-N` runs of one directory, or other runs whose settings differ only in
    `seed`. The name is empty for `seed-N` runs whose names have no directory part.
    """
    directory_groups: dict[str, list[str]] = {}
    settings_groups: dict[tuple[str, str], list[str]] = {}
    for name, run in runs.items():
        path = PurePath(name)
        if _SEED_DIRECTORY_PATTERN.fullmatch(path.name):
            directory_groups.setdefault("/".join(path.parent.parts), []).append(name)
        else:
            key = run.kind, json.dumps(_flatten_settings(run), sort_keys=True)
            settings_groups.setdefault(key, []).append(name)
    groups = directory_groups
    for names in settings_groups.values():
        seed_count = len({str(runs[name].settings.get("seed")) for name in names})
        is_group = seed_count == len(names)  # a repeated seed is not an independent sample
        groups |= {", ".join(names): names} if is_group else {name: [name] for name in names}
    indices = {name: index for index, name in enumerate(runs)}
    return dict(sorted(groups.items(), key=lambda item: indices[item[1][0]]))


def compare_settings(
    runs: Mapping[str, RunFolder], groups: Mapping[str, Sequence[str]]
) -> dict[str, dict[str, list[str]]]:
    """Return the distinct values, as text, of each setting that differs, by group and key."""
    settings = {name: _flatten_settings(run) for name, run in runs.items()}

    def get_values(key: str, names: Sequence[str]) -> list[str]:
        values = (settings[name].get(key, "not set") for name in names)
        texts = (v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for v in values)
        return list(dict.fromkeys(texts))

    if not (keys := _find_differing_keys(list(settings.values()))):
        return {}
    return {group: {key: get_values(key, names) for key in keys} for group, names in groups.items()}


def _flatten_settings(run: RunFolder) -> dict[str, Any]:
    """Return the settings that define the configuration of `run`, by dotted key."""
    sections = _IMPLIED_SETTINGS.get(run.kind, {})
    implied = {name: values for name, values in sections.items() if name in run.settings}
    settings = dict(iter_flat_items(run.settings, _UNCOMPARED_SETTINGS))
    return settings | dict(iter_flat_items(implied, settings))


def _find_differing_keys(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for values in settings for key in values)
    return [key for key in keys if _values_differ(values.get(key, ...) for values in settings)]


def _values_differ(values: Iterable[Any]) -> bool:
    first, *others = values
    return any(value != first for value in others)


def rank_groups(groups: Sequence[RunGroup]) -> Ranking:
    """Rank `groups` by the validation score that selected their checkpoints.

    Another logged validation score is used if that one is not the same in all runs, is a loss on
    different training data (whose vocabularies differ), or is equal in all groups.
    """
    runs = [run for group in groups for run in group.runs.values() if run.is_trained]
    if not runs:
        return Ranking(list(groups), None, "No run has finished training.")
    if not _have_same_validation_data(runs):
        return Ranking(list(groups), None, "The runs were validated on different data.")
    scores = {run.path: _read_validation_scores(run) for run in runs}
    tied_ranking, note = None, ""
    for metric in dict.fromkeys(name for values in scores.values() for name in values):
        if problem := next(_iter_comparison_problems(metric, runs, scores), ""):
            note = note or f"Validation {metric} is not comparable: {problem}."
            continue
        ranking = Ranking(_sort_groups(groups, metric, scores), metric, note)
        means = [group.validation_mean for group in ranking.groups if group.validation_scores]
        if len(means) == 1 or _values_differ(means):
            return ranking
        note = note or f"Validation {metric} is equal in all groups."
        tied_ranking = tied_ranking or replace(ranking, note=note)
    return tied_ranking or Ranking(list(groups), None, note)


def _have_same_validation_data(runs: Sequence[RunFolder]) -> bool:
    # The first digest omits the task tokens, which differ with the training sets.
    has_clips_hash = all("validation_clips_hash" in run.facts for run in runs)
    key = "validation_clips_hash" if has_clips_hash else "validation_data_hash"
    return not _values_differ((run.kind, run.facts.get(key)) for run in runs)


def _read_validation_scores(run: RunFolder) -> dict[str, float]:
    """Return the scores of the best epoch: the one that selected it first, another loss last."""
    outcome = run.read(OUTCOME_FILE)
    try:
        if outcome["select_by"] is None:  # saved from a user's own loop, or exported
            return {}
        epoch, selected = outcome["best_epochs"][0], outcome["select_by"]
        selected_score = {selected: float(outcome["best_score"])}
    except (LookupError, TypeError, ValueError) as error:
        raise DataError(f"{run.path / OUTCOME_FILE} is damaged ({error!r}). Restore it.") from None
    logged = {
        column.removeprefix(_VALIDATION_PREFIX): value
        for row in run.log()
        if row["epoch"] == epoch
        for column, value in sorted(row.items(), key=lambda item: item[0].endswith(_LOSS))
        if column.startswith(_VALIDATION_PREFIX)
    }
    return selected_score | logged | selected_score


def _iter_comparison_problems(
    metric: str, runs: Sequence[RunFolder], scores: Mapping[Path, Mapping[str, float]]
) -> Iterator[str]:
    if any(metric not in values for values in scores.values()):
        yield "some runs did not record it"
    if metric == _LOSS:
        if _values_differ(
            (run.facts.get("training_data_hash"), run.facts.get("init_hash")) for run in runs
        ):
            yield "the training data, and so the vocabulary, differs"
    elif _values_differ(_flatten_settings(run).get("scoring.tokenization") for run in runs):
        yield "the tokenization differs"


def _sort_groups(
    groups: Sequence[RunGroup], metric: str, scores: Mapping[Path, Mapping[str, float]]
) -> list[RunGroup]:
    sign = 1 if metric in MINIMIZED_METRICS else -1

    def add_scores(group: RunGroup) -> RunGroup:
        paths = (run.path for run in group.runs.values() if run.path in scores)
        return replace(group, validation_scores=tuple(scores[path][metric] for path in paths))

    def get_sort_key(group: RunGroup) -> tuple[bool, bool, float]:
        is_incomplete = len(group.validation_scores) < len(group.runs)
        return not group.validation_scores, is_incomplete, sign * (group.validation_mean or 0)

    return sorted(map(add_scores, groups), key=get_sort_key)
