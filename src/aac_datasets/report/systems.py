"""The systems that a command line names, and the predictions that their runs store.

A system is a run, the runs of one configuration with several seeds, or a file of predictions.
"""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from aac_datasets.base.environment import PathLike, expand_path
from aac_datasets.base.errors import MissingDataError, UsageError, format_names
from aac_datasets.base.tables import Sheet, Table, read_user_sheet
from aac_datasets.report.score_tables import get_metric_label
from aac_datasets.training.results import QUERIES_DIRECTORY, read_file_stems
from aac_datasets.training.run_directory import LOG_FILE, RunFolder
from aac_datasets.training.run_groups import RunGroup, find_run_groups

_PREDICTION_COLUMNS = ("caption_predicted", "transcription", "prediction")
_NUMBER_PATTERN = re.compile(r"(\d+(?:\.\d+)?(?:e[-+]?\d+)?)")
_REFERENCE_COLUMN_PATTERN = re.compile(r"reference(_\d+)?")


@dataclass(frozen=True)
class System:
    """One row of a results table.

    Attributes:
        name: The row's label.
        runs: One run per seed. Empty if `file` is set.
        file: A table of predictions, as `evaluate` takes it.
        notes: Sentences about how the system was selected.
    """

    name: str
    runs: tuple[RunFolder, ...] = ()
    file: PathLike | None = None
    notes: tuple[str, ...] = ()

    @property
    def paths(self) -> set[str]:
        """The resolved run directories, or the file."""
        return {os.path.realpath(run.path) for run in self.runs} or {str(self.file)}


@dataclass(frozen=True)
class StoredResult:
    """What a run stores about the test set `test_name`."""

    run: RunFolder
    test_name: str

    @cached_property
    def entry(self) -> Mapping[str, Any]:
        """The entry of scores.json. Empty if the test set has no references."""
        return dict(self.run.scores().get(self.test_name, {}))

    @property
    def predictions_path(self) -> Path:
        """The file of the predictions, with or without per-clip scores."""
        path = self._get_path("predictions")
        return path if path.is_file() else self.sheet.path

    @cached_property
    def sheet(self) -> Sheet:
        """The per-clip results."""
        if not (path := self.results_path).is_file():
            raise MissingDataError(
                f"{self.run.path} has no per-clip results on {self.test_name}: {path} is missing. "
                "Copy the entire run directory or, if the set had no captions, give --references."
            )
        return read_user_sheet(path, lambda names: "file_name" in names, "`file_name`")

    @property
    def results_path(self) -> Path:
        """The file of `sheet`."""
        return self._get_path("results")

    @property
    def queries_path(self) -> Path:
        """The file with the hits of each query, which only a system that ranks clips writes."""
        return self._get_path(QUERIES_DIRECTORY)

    @property
    def is_captioning(self) -> bool:
        """Whether the predictions are captions."""
        if self.results_path.is_file():
            return "caption_predicted" in self.sheet.columns
        return self._get_path("predictions").is_file() or "caption_predicted" in self.sheet.columns

    @property
    def predictions(self) -> list[str]:
        """The predicted text of each row. Empty strings if the system predicts no text."""
        columns = self.sheet.columns
        texts = (columns[name] for name in _PREDICTION_COLUMNS if name in columns)
        return list(next(texts, [""] * len(self.sheet.lines)))

    @cached_property
    def references(self) -> list[list[str]]:
        """The references of each row."""
        columns = self.sheet.columns
        cells = [columns[name] for name in columns if _REFERENCE_COLUMN_PATTERN.fullmatch(name)]
        return [[c[row] for c in cells if c[row]] for row in range(len(self.sheet.lines))]

    @cached_property
    def rows_by_clip(self) -> dict[str, int]:
        """The row of each clip. Segments of one file that share a name get their bounds added."""
        names = list(self.sheet.columns["file_name"])
        if len(set(names)) < len(names) and {"start", "end"} <= self.sheet.columns.keys():
            rows = zip(names, self.sheet.columns["start"], self.sheet.columns["end"], strict=True)
            names = [f"{name}#t={start},{end}" for name, start, end in rows]
        rows_by_clip: dict[str, int] = {}
        for row, name in enumerate(names):
            if rows_by_clip.setdefault(name, row) != row:
                raise self.sheet.make_error(row, f"{name!r} is listed twice. Restore the file.")
        return rows_by_clip

    def _get_path(self, directory_name: str) -> Path:
        stem = self.entry.get("stem") or read_file_stems(self.run).get(self.test_name)
        return self.run.path / directory_name / f"{stem or self.test_name}.csv"


def is_directory(source: object) -> bool:
    """Return whether `source` is the path of a directory, as opposed to a table or a dict."""
    is_path = isinstance(source, str | os.PathLike) and not isinstance(source, Table)
    return is_path and os.path.isdir(expand_path(str(source)))  # noqa: PTH112


def list_test_names(run: RunFolder) -> list[str]:
    """Return the test sets for which `run` has scores or predictions."""
    stems = read_file_stems(run)
    predicted = (n for n in stems if (run.path / "predictions" / f"{stems[n]}.csv").is_file())
    return list(dict.fromkeys([*run.scores(), *predicted]))


def find_systems(
    sources: Sequence[PathLike], against: PathLike | None = None, best: bool = False
) -> list[System]:
    """Return the systems of `sources`, preceded by the baseline `against` if there is one.

    Args:
        sources: Runs, directories of runs, or files of predictions. Runs that are listed one by
            one and differ only in their seed form one system.
        against: The baseline. It is not repeated if it is also among `sources`.
        best: Keep only the best configuration of each directory, by validation score.
    """
    systems: list[System] = []
    if against is not None:
        systems = _expand_source(against, best)
        if len(systems) > 1:
            raise UsageError(
                f"The baseline {against} has {len(systems)} configurations "
                f"({format_names(system.name for system in systems)}). Name one, or add --best."
            )
    run_sources = [s for s in sources if is_directory(s) and (expand_path(s) / LOG_FILE).is_file()]
    groups = find_run_groups(*run_sources).groups if len(run_sources) > 1 else []
    for source in sources:
        found = _expand_source(source, best)
        for group in groups if source in run_sources else ():
            if len(group.runs) > 1 and found[0].paths <= (pooled := _create_system(group)).paths:
                found = [pooled]
        for system in found:
            overlapping = next((other for other in systems if other.paths & system.paths), None)
            if overlapping is None:
                systems.append(system)
            elif overlapping.paths != system.paths:
                raise UsageError(
                    f"{system.name} and {overlapping.name} share a run. Give each run once."
                )
    names = [system.name for system in systems]
    return [
        replace(system, name=_get_full_name(system)) if names.count(system.name) > 1 else system
        for system in systems
    ]


def _expand_source(source: PathLike, best: bool) -> list[System]:
    if not is_directory(source):
        if not (path := Table.parse(source).path).exists():
            raise MissingDataError(
                f"There is no file {path}. Give a CSV of predictions, a run or a directory of runs."
            )
        return [System(path.stem, file=source)]
    directory, ranking = expand_path(source).resolve(), find_run_groups(source)
    if len(ranking.groups) == 1:
        is_seed = directory.name.startswith("seed")
        name = f"{directory.parent.name}/{directory.name}" if is_seed else directory.name
        return [replace(_create_system(ranking.groups[0]), name=name)]
    if best and ranking.best is None:
        raise UsageError(f"--best cannot rank the runs in {source}. {ranking.note} Name one.")
    systems = []
    for group in ranking.groups[:1] if best else sorted(ranking.groups, key=_get_sort_key):
        notes: tuple[str, ...] = ()
        if ranking.metric and group is ranking.best:
            metric = get_metric_label(ranking.metric)
            note = f"Best of {len(ranking.groups)} configurations by validation {metric}"
            notes = (f"{note}: {group.name}. {ranking.note}".strip(),)
        systems.append(replace(_create_system(group), notes=notes))
    return systems


def _get_sort_key(group: RunGroup) -> list[str | float]:
    """Split the name so that numbers compare by value: 50 before 100, 3e-05 before 0.001."""
    parts = _NUMBER_PATTERN.split(group.name)
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]


def _create_system(group: RunGroup) -> System:
    return System(group.name, tuple(group.runs.values()))


def _get_full_name(system: System) -> str:
    if not system.runs:
        return str(system.file)
    paths = [os.path.relpath(run.path) for run in system.runs]
    return os.path.commonpath(paths) or ", ".join(paths)


def select_results(
    systems: Sequence[System], test_name: str | None, references_name: str | None = None
) -> list[list[StoredResult]]:
    """Return each system's results on one test set, without the runs that lack them.

    Args:
        systems: From `find_systems`.
        test_name: The test set. Default: the only one that the runs have in common or, since one
            table can be typed as different paths, each run's only one.
        references_name: Preferred if `test_name` is None and the runs have a test set of this name.
    """
    names = {run.path: list_test_names(run) for system in systems for run in system.runs}
    scored = [run_names for run_names in names.values() if run_names]
    choices = list(dict.fromkeys(name for run_names in scored for name in run_names))
    if test_name is None and any(len(run_names) > 1 for run_names in scored):
        common = [name for name in choices if all(name in run_names for run_names in scored)]
        if references_name not in common and len(common) != 1:
            raise UsageError(
                f"The runs have the test sets {', '.join(choices)}. Choose one with --test."
            )
        test_name = references_name if references_name in common else common[0]
    elif test_name is not None and test_name not in choices:
        raise UsageError(
            f"No run has the test set {test_name!r}. They have: {', '.join(choices) or 'none'}."
        )
    return [
        [
            StoredResult(run, name)
            for run in system.runs
            for name in names[run.path]
            if test_name in (None, name)
        ]
        for system in systems
    ]
