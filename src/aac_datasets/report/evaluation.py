"""Evaluate runs and directories of runs, and test them against a baseline."""

import logging
import os
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, Unpack, overload

import numpy as np
import pandas as pd

from aac_datasets.base.environment import PathLike, expand_path
from aac_datasets.base.errors import MissingDataError, UsageError, format_names
from aac_datasets.base.tables import Table
from aac_datasets.corpora import ClipTable
from aac_datasets.metrics import Scores
from aac_datasets.metrics.bootstrap import (
    DEFAULT_RESAMPLES,
    compute_seed_differences,
    validate_resampling,
)
from aac_datasets.metrics.evaluation import (
    CandidateSource,
    EvaluationOptions,
    ReferenceSource,
    score_systems,
)
from aac_datasets.report.results_table import ResultsTable, SystemScores
from aac_datasets.report.run_scoring import Source, rescore_sources, score_sources
from aac_datasets.report.score_tables import sort_metrics
from aac_datasets.report.systems import (
    StoredResult,
    System,
    find_systems,
    is_directory,
    select_results,
)
from aac_datasets.selection.spec import format_spec
from aac_datasets.training.parameters import read_parameter_counts

logger = logging.getLogger(__name__)


class ComparisonOptions(EvaluationOptions, total=False):
    """The keyword arguments of `evaluate` and `evaluate_runs`."""

    against: PathLike | None
    best: bool
    test: str | None
    names: Sequence[str] | None


@overload
def evaluate(
    candidates: Mapping[str, str] | pd.DataFrame,
    references: ReferenceSource,
    **options: Unpack[EvaluationOptions],
) -> Scores: ...
@overload
def evaluate(
    candidates: PathLike | Sequence[PathLike],
    references: ReferenceSource | None = None,
    **options: Unpack[ComparisonOptions],
) -> Scores | Any: ...
def evaluate(
    candidates: CandidateSource | Sequence[PathLike],
    references: ReferenceSource | None = None,
    **options: Any,
) -> Scores | ResultsTable:
    """Score predictions, a run or directories of runs.

    Args:
        candidates: A CSV, a DataFrame, a dict from file name to caption, a run, a directory of
            runs, or a list of paths.
        references: A SPEC, or a dict from file name to captions. Default: those that a run stores.
        **options: Those of `evaluate_runs`.

    Returns:
        `Scores` for one table, dict or captioning run without `against`. Otherwise the
        `ResultsTable` of `evaluate_runs`.
    """
    table_options = {key: options.pop(key, None) for key in ("against", "best", "names", "test")}
    is_table = any(table_options[key] for key in ("against", "best", "names"))
    if not is_table and isinstance(candidates, str | os.PathLike):
        if not is_directory(candidates) and not table_options["test"]:
            return rescore_sources([candidates], references, **options)[0]
        systems = find_systems([candidates])
        if [run.path for system in systems for run in system.runs] == [expand_path(candidates)]:
            (results,) = select_results(systems, table_options["test"], _get_name(references))
            if results and results[0].is_captioning:
                for caveat in results[0].entry.get("caveats", ()):
                    logger.warning("%s", caveat)
                return rescore_sources(results, references, **options)[0]
    if not isinstance(candidates, Mapping | pd.DataFrame):
        return evaluate_runs(candidates, references, **table_options, **options)
    if references is None or any(table_options.values()):
        raise UsageError(
            "A dict or DataFrame of predictions needs references. compare_systems compares two."
        )
    return score_systems([candidates], references, **options)[0]


def evaluate_runs(
    systems: PathLike | Sequence[PathLike],
    references: ReferenceSource | None = None,
    *,
    against: PathLike | None = None,
    best: bool = False,
    test: str | None = None,
    names: Sequence[str] | None = None,
    **options: Unpack[EvaluationOptions],
) -> ResultsTable:
    """Return the table of several systems' scores, each averaged over its seeds.

    The stored scores are used if they suffice. With `references`, `tokenization`, a file of
    predictions or other `metrics`, the stored predictions are scored again. No model is loaded.

    Args:
        systems: Runs, directories of seeds (one system each), sweeps (several) or CSV files.
        references: A SPEC, or a dict from file name to captions. Default: those of the runs.
        against: A baseline, against which every other system is tested over clips and seeds.
        best: Of each sweep, keep only the configuration with the best validation score.
        test: The test set, if the runs have several.
        names: A label for each row. The baseline's is the first.
        **options: As for `aac_datasets.metrics.evaluate`.

    Raises:
        DataError: The runs were scored on different clips, or against different references.
    """
    paths = [systems] if isinstance(systems, str | os.PathLike) else systems
    if not isinstance(paths, Sequence) or not paths:
        raise UsageError(
            f"The systems are {reprlib.repr(systems)}. Give a list of runs or files. For the "
            "captions of one system, give `evaluate` a CSV or a dict by file name."
        )
    if paths is systems and (missing := [path for path in paths if not _is_existing_path(path)]):
        raise UsageError(
            f"There is no file or directory {format_names(map(str, missing))}. Give runs, or "
            "captions as a CSV or a dict by file name. Scorer takes lists of captions."
        )
    return compare_runs(
        find_systems(paths, against, best), against is not None, references, test, names, **options
    )


def _is_existing_path(path: object) -> bool:
    """`path` may be a caption, for whose length `Path.is_file` would raise OSError."""
    if not isinstance(path, str | os.PathLike):
        return False
    return is_directory(path) or os.path.isfile(Table.parse(path).path)  # noqa: PTH113


def compare_runs(
    systems: Sequence[System],
    has_baseline: bool,
    references: ReferenceSource | None = None,
    test: str | None = None,
    names: Sequence[str] | None = None,
    **options: Unpack[EvaluationOptions],
) -> ResultsTable:
    """As `evaluate_runs`, for the result of `find_systems`."""
    resampling = options.get("resamples", DEFAULT_RESAMPLES), options.get("seed", 0)
    validate_resampling(*resampling)
    if names is not None:
        if isinstance(names, str) or len(names) != len(systems):
            raise UsageError(
                f"Give one name for each row, in this order: {'; '.join(s.name for s in systems)}."
            )
        systems = [replace(s, name=name) for s, name in zip(systems, names, strict=True)]
    references_name = _get_name(references)
    stored = select_results(systems, test, references_name)
    pairs = list(zip(systems, stored, strict=True))
    rows = [(system, results) for system, results in pairs if results or system.file]
    omitted = [system.name for system, results in pairs if not (results or system.file)]
    if not rows or (has_baseline and rows[0][0] is not systems[0]):
        raise MissingDataError(
            f"{omitted[0]} has no results on {test or 'a test set'}. Run its training command "
            "again to finish it, with --test."
        )
    sources: list[Sequence[Source]] = [[s.file] if s.file else results for s, results in rows]
    scored = score_sources([each for seeds in sources for each in seeds], references, **options)
    metrics = list(scored.scores[0]) if options.get("metrics") else sort_metrics(scored.scores[0])
    score_iterator, statistics_iterator = iter(scored.scores), iter(scored.statistics)
    statistics = [list(islice(statistics_iterator, len(seeds))) for seeds in sources]
    table_rows = []
    for index, (system, results) in enumerate(rows):
        scores = list(islice(score_iterator, len(sources[index])))
        differences = {}
        if has_baseline and index:
            differences = compute_seed_differences(statistics[index], statistics[0], *resampling)
        table_rows.append(
            SystemScores(
                system.name,
                [str(result.run.path) for result in results] or [str(system.file)],
                {metric: [each[metric] for each in scores] for metric in metrics},
                _read_parameter_count(results),
                _collect_caveats(system, results),
                {metric: differences[metric] for metric in metrics if metric in differences},
            )
        )
    stored_name = next((results[0].test_name for results in stored if results), "the references")
    return ResultsTable(
        references_name or stored_name,
        _adjust_p_values(table_rows),
        has_baseline,
        scored.clips,
        scored.clip_list_hash,
        scored.tokenization,
        [f"Omitted, as they have no results: {'; '.join(omitted)}."] if omitted else [],
    )


def _get_name(references: ReferenceSource | None) -> str | None:
    if references is None or isinstance(references, Mapping):
        return None
    return (
        references.name
        if isinstance(references, ClipTable)
        else str(format_spec(references, "captions"))
    )


def _read_parameter_count(results: Sequence[StoredResult]) -> int | None:
    """Return the total, frozen encoder included, of the first seed that records one."""
    counts = filter(None, (read_parameter_counts(result.run) for result in results))
    return next((each.total for each in counts if each.total), None)


def _collect_caveats(system: System, results: Sequence[StoredResult]) -> list[str]:
    caveats = [*system.notes, *(text for r in results for text in r.entry.get("caveats", ()))]
    scored_paths = {result.run.path for result in results}
    if missing := [run.path.name for run in system.runs if run.path not in scored_paths]:
        caveats.append(f"Without the unfinished or diverged runs {', '.join(missing)}.")
    return list(dict.fromkeys(caveats))


def _adjust_p_values(systems: Sequence[SystemScores]) -> list[SystemScores]:
    """Apply Holm's correction to each metric, across the systems that were tested."""
    adjusted: list[dict[str, float]] = [{} for _ in systems]
    for metric in systems[-1].differences:
        p_values = {
            i: s.differences[metric].p_value for i, s in enumerate(systems) if s.differences
        }
        order = sorted(p_values, key=p_values.__getitem__)
        scaled = [(len(order) - rank) * p_values[index] for rank, index in enumerate(order)]
        for index, p_value in zip(order, np.maximum.accumulate(scaled), strict=True):
            adjusted[index][metric] = min(float(p_value), 1.0)
    return [replace(s, adjusted_p_values=p) for s, p in zip(systems, adjusted, strict=True)]
