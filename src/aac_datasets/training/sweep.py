"""Train the runs of a sweep over seeds or settings, and summarize them. Imports no torch."""

import logging
import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from aac_datasets.base.errors import UsageError
from aac_datasets.base.files import check_output_directory
from aac_datasets.training.parameters import find_parameter_counts
from aac_datasets.training.run_directory import (
    FORMAT_VERSION,
    RUN_FILE,
    RunFolder,
    is_run_directory,
    read_json,
    write_json,
)
from aac_datasets.training.run_groups import RunGroup, find_run_groups

if TYPE_CHECKING:
    from aac_datasets.training.distributed import Ranks

log = logging.getLogger(__name__)

T = TypeVar("T")
SUMMARY_FILE = "summary.json"
MIN_SEEDS_FOR_T_INTERVAL = 3  # for two seeds, the t quantile would be 12.7
RunScores = Mapping[str, Mapping[str, Any]]  # entries of scores.json, by test set name

# The range of each known metric, to which an interval over seeds is clipped.
_METRIC_BOUNDS = (
    dict.fromkeys(("spice", "meteor", "rouge_l", "fer", "aupr"), (0.0, 1.0))
    | dict.fromkeys((f"bleu_{order}" for order in (1, 2, 3, 4)), (0.0, 1.0))
    | dict.fromkeys((f"recall_at_{rank}" for rank in (1, 5, 10)), (0.0, 1.0))
    | dict.fromkeys(("map_at_10", "map_at_16"), (0.0, 1.0))
    | dict.fromkeys(("ccc", "fense", "sbert_sim", "stoi", "estoi"), (-1.0, 1.0))
    | dict.fromkeys(("spider", "spider_fl", "cider_d"), (0.0, 10.0))
    | dict.fromkeys(("vocabulary", "wer", "rmse", "mcd", "recordings_wer"), (0.0, math.inf))
)


def run_seed_sweep(
    output_directory: Path,
    seeds: Sequence[int],
    train_run: Callable[[Path, int], RunScores],
    ranks: "Ranks",
) -> dict[str, Any]:
    """Train or resume a run per seed, then write and return the content of summary.json.

    Args:
        output_directory: Receives a `seed-N` run per seed, and the summary.
        seeds: Two or more distinct, non-negative seeds.
        train_run: Called on every rank with a run's directory and seed. Returns its scores.
        ranks: From `joined_ranks`.

    Raises:
        DivergedError: A run diverged. The other seeds are trained first.
    """
    run_seeds = dict(zip(get_seed_directories(output_directory, seeds), seeds, strict=True))
    scores, errors = _train_runs(
        list(run_seeds), lambda path: train_run(path, run_seeds[path]), ranks
    )
    if errors:
        raise errors[0]
    return ranks.run_on_rank_zero(lambda: write_summary(output_directory, seeds, scores))


def run_sweep(
    output_directory: Path,
    directories: Sequence[Path],
    train_run: Callable[[Path], object],
    ranks: "Ranks",
) -> dict[str, Any]:
    """Train or resume the runs of a sweep, then write and return the content of summary.json.

    Args:
        output_directory: Receives the summary, which covers every run below it.
        directories: The runs, from `get_sweep_directories`.
        train_run: Called on every rank with a run's directory.
        ranks: From `joined_ranks`.

    Raises:
        DivergedError: Every run diverged.
        OutOfMemoryError: A run did not fit in memory. In a single process, the other runs are
            trained and summarized first.
    """
    from aac_datasets.training.errors import DivergedError

    results, errors = _train_runs(directories, train_run, ranks)
    summary = ranks.run_on_rank_zero(lambda: write_sweep_summary(output_directory))
    for error in errors:
        if not (results and isinstance(error, DivergedError)):
            raise error
    return summary


def _train_runs(
    directories: Sequence[Path], train_run: Callable[[Path], T], ranks: "Ranks"
) -> tuple[list[T], list[Exception]]:
    """Return the results of the runs that finished, and the errors of the others."""
    from aac_datasets.training.errors import DivergedError, OutOfMemoryError

    # All ranks diverge together, but one alone may run out of memory.
    isolated_errors = (DivergedError, OutOfMemoryError) if ranks.size == 1 else (DivergedError,)
    results: list[T] = []
    errors: list[Exception] = []
    for number, directory in enumerate(directories, 1):
        log.info("Run %d of %d: %s", number, len(directories), directory)
        try:
            if ranks.run_on_rank_zero(partial(_has_diverged, directory)):
                raise DivergedError("It diverged earlier. To train it again, delete it.")
            results.append(train_run(directory))
        except isolated_errors as error:
            # A new error, because the traceback would keep the run's tensors alive.
            errors.append(type(error)(f"{directory}: {error}"))
            log.warning("%s", errors[-1])
    return results, errors


def _has_diverged(directory: Path) -> bool:
    return is_run_directory(directory) and RunFolder.open(directory).has_diverged


def get_sweep_directories(output_directory: Path, name: str, seeds: Sequence[int]) -> list[Path]:
    """Validate `output_directory` and `seeds`, and return the runs of the combination `name`."""
    if not seeds or len(set(seeds)) < len(seeds):
        raise UsageError(f"A sweep needs one or more different seeds, not {list(seeds)}.")
    if output_directory.exists() and not _is_grid_directory(output_directory):
        raise UsageError(
            f"{output_directory} is neither empty nor the directory of a sweep over settings. "
            "Choose another --out."
        )
    return _name_seed_directories(output_directory / name, seeds)


def _is_grid_directory(path: Path) -> bool:
    if not path.is_dir() or is_run_directory(path) or any(path.glob(f"seed-*/{RUN_FILE}")):
        return False
    if (path / SUMMARY_FILE).exists():
        summary = read_json(path / SUMMARY_FILE)
        return isinstance(summary, dict) and {"format_version", "groups"} <= summary.keys()
    return any(path.glob(f"*=*/seed-*/{RUN_FILE}")) or all(
        entry.name.startswith(".") or ("=" in entry.name and entry.is_dir())
        for entry in path.iterdir()
    )


def _name_seed_directories(directory: Path, seeds: Sequence[int]) -> list[Path]:
    if invalid := [seed for seed in seeds if not isinstance(seed, Integral) or seed < 0]:
        raise UsageError(f"A seed must be an integer of 0 or more, not {invalid[0]!r}.")
    return [directory / f"seed-{seed}" for seed in seeds]


def get_seed_directories(output_directory: Path, seeds: Sequence[int]) -> list[Path]:
    """Validate the arguments of `run_seed_sweep`, and return each seed's run directory."""
    if len(set(seeds)) < max(len(seeds), 2):
        raise UsageError(f"A summary needs two or more different seeds, not {list(seeds)}.")
    if not any(output_directory.glob(f"seed-*/{RUN_FILE}")):
        check_output_directory(output_directory, "a directory of runs by seed", _is_sweep_entry)
    return _name_seed_directories(output_directory, seeds)


def _is_sweep_entry(path: Path) -> bool:
    return path.name.startswith(("seed-", SUMMARY_FILE))


def write_summary(
    output_directory: Path, seeds: Sequence[int], run_scores: Sequence[RunScores]
) -> dict[str, Any]:
    """Write and return the summary of `run_scores`, which has an item per seed."""
    directories = get_seed_directories(output_directory, seeds)
    runs = [RunFolder.open(directory) for directory in filter(is_run_directory, directories)]
    summary = {
        "format_version": FORMAT_VERSION,
        "seeds": list(seeds),
        "runs": [directory.name for directory in directories],
        **_summarize_scores(run_scores),
        "parameters": _get_parameter_counts(runs),
    }
    write_json(output_directory / SUMMARY_FILE, summary)
    return summary


def write_sweep_summary(output_directory: Path) -> dict[str, Any]:
    """Write and return the summary of all runs below `output_directory`, best group first."""
    ranking = find_run_groups(output_directory)
    summary = {
        "format_version": FORMAT_VERSION,
        "ranked_by": ranking.metric and f"val_{ranking.metric}",
        "note": ranking.note,
        "best": ranking.best and ranking.best.name,
        "groups": [
            _summarize_group(group, ranking.metric or "", output_directory)
            for group in ranking.groups
        ],
    }
    write_json(output_directory / SUMMARY_FILE, summary)
    return summary


def _summarize_group(group: RunGroup, metric: str, output_directory: Path) -> dict[str, Any]:
    """`seeds` and `runs` are those of the trained runs, in the order of every list of `values`."""

    def get_paths(runs: Iterable[RunFolder]) -> list[str]:
        return [run.path.relative_to(output_directory).as_posix() for run in runs]

    runs, validation_scores = list(group.runs.values()), list(group.validation_scores)
    trained_runs = [run for run in runs if run.is_trained]
    return {
        "name": group.name,
        "settings": group.settings,
        "seeds": [run.settings.get("seed") for run in trained_runs],
        "runs": get_paths(trained_runs),
        "diverged": get_paths(run for run in runs if run.has_diverged),
        "unfinished": get_paths(run for run in runs if not (run.is_trained or run.has_diverged)),
        "validation": _summarize_metric(metric, validation_scores) if validation_scores else None,
        **_summarize_scores([run.scores() for run in trained_runs]),
        "parameters": _get_parameter_counts(runs),
    }


def _get_parameter_counts(runs: Iterable[RunFolder]) -> dict[str, int | None] | None:
    counts = find_parameter_counts(runs)
    return counts.to_dict() if counts else None


def _summarize_scores(run_scores: Sequence[RunScores]) -> dict[str, Any]:
    """Return `scores` and `caveats`, for the test sets and the metrics that every run has."""
    scores, caveats = {}, {}
    for test_name in run_scores[0] if run_scores else ():
        entries = [run.get(test_name, {}) for run in run_scores]
        if not all(entries):
            continue
        scores[test_name] = {
            metric: _summarize_metric(metric, [entry[metric] for entry in entries])
            for metric in get_metric_names(entries[0])
            if all(metric in entry for entry in entries)
        }
        all_caveats = (caveat for entry in entries for caveat in entry.get("caveats", ()))
        caveats[test_name] = list(dict.fromkeys(all_caveats))
    return {"scores": scores, "caveats": caveats}


def get_metric_names(entry: Mapping[str, Any]) -> list[str]:
    """Return the keys of a scores.json entry that are metrics, not counts or settings."""
    return [key for key in entry if key in _METRIC_BOUNDS or isinstance(entry[key], float)]


def _summarize_metric(metric: str, values: list[float]) -> dict[str, Any]:
    low, high = compute_seed_interval(metric, values)
    mean, deviation = statistics.fmean(values), statistics.stdev(values) if values[1:] else None
    return {"mean": mean, "sd": deviation, "low": low, "high": high, "values": values}


def compute_seed_interval(metric: str, values: Sequence[float]) -> tuple[float, float]:
    """Return Student's 95% interval of the mean of `values`, clipped to the range of `metric`.

    For two values, return their range instead.
    """
    from scipy.special import stdtrit

    if len(values) < MIN_SEEDS_FOR_T_INTERVAL:
        return min(values), max(values)
    mean, error = statistics.fmean(values), statistics.stdev(values) / math.sqrt(len(values))
    margin = float(stdtrit(len(values) - 1, 0.975)) * error
    lower_bound, upper_bound = _METRIC_BOUNDS.get(metric, (-math.inf, math.inf))
    return max(mean - margin, lower_bound), min(mean + margin, upper_bound)
