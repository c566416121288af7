"""Compare runs: a score table for each test set, with means over seeds."""

import math
import statistics
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any

from aac_datasets.corpora.registry import is_audioset_subset
from aac_datasets.selection.spec import split_spec
from aac_datasets.training.sweep import compute_seed_interval, get_metric_names

Result = Mapping[str, Any]  # an entry of a run's scores.json

# In column order. The first metric that a run has is shown at the top of its page.
_METRIC_LABELS = {
    "spider": "SPIDEr",
    "cider_d": "CIDEr-D",
    "fense": "FENSE",
    "spider_fl": "SPIDEr-FL",
    "spice": "SPICE",
    "meteor": "METEOR",
    "rouge_l": "ROUGE-L",
    **{f"bleu_{order}": f"BLEU-{order}" for order in (1, 2, 3, 4)},
    "sbert_sim": "SBERT",
    "fer": "FER",
    "vocabulary": "Distinct words",
    "map_at_10": "mAP@10",
    "map_at_16": "mAP@16",
    **{f"recall_at_{rank}": f"R@{rank}" for rank in (1, 5, 10)},
    "stoi": "STOI",
    "estoi": "Extended STOI",
    "pesq": "PESQ",
    "mcd": "MCD (dB)",
    "wer": "WER (%)",
    "recordings_wer": "WER of the recordings (%)",
    "aupr": "AUPR",
    "ccc": "CCC",
    "rmse": "RMSE",
}
# The label and format of each key of a result that must match for scores to be comparable.
_CONDITION_FORMATS = {
    "clips": ("Clips", "{:,}"),
    "clip_list_hash": ("Clip list", "{:.12}"),
    "tokenization": ("Tokenisation", "{}"),
    "chance": ("AUPR of a constant score", "{0[aupr]:.3f}"),
}
_PUBLISHED_METRICS = ("spider", "fense")  # most published systems report only these


@dataclass(frozen=True)
class ScoreRow:
    """The scores of one run, of a mean over seeds, or of a published system."""

    name: str
    scores: Mapping[str, float]
    intervals: Mapping[str, Sequence[float]] = field(default_factory=dict)
    trained_on_test_set: bool | None = False  # of the encoder; None if unknown
    source: str = ""  # citation of a published system
    seed_count: int = 0  # nonzero for a mean
    group: str = ""  # name of a mean's group


@dataclass(frozen=True)
class ScoreTable:
    test_name: str
    run_rows: list[ScoreRow]
    conditions: dict[str, list[str]]  # distinct values by label; several if the runs differ
    caveats: list[str]
    published_rows: list[ScoreRow]
    published_note: str  # a caveat on the published scores, or why they are omitted
    label_rows: list[tuple[str, Mapping[str, float]]]  # of a single run's `by_label`, best first

    @property
    def run_metrics(self) -> list[str]:
        return sort_metrics(name for row in self.run_rows for name in row.scores)

    @property
    def metrics(self) -> list[str]:
        published_metrics = _PUBLISHED_METRICS if self.published_rows else ()
        return list(dict.fromkeys([*self.run_metrics, *published_metrics]))


def get_metric_label(name: str) -> str:
    """Return the display name of a metric: "CIDEr-D" for "cider_d"."""
    return _METRIC_LABELS.get(name, name.replace("_", " "))


def sort_metrics(metrics: Iterable[str]) -> list[str]:
    """Return the distinct names in column order, with unknown metrics last."""
    names = set(metrics)
    known = [name for name in _METRIC_LABELS if name in names]
    return known + sorted(names - _METRIC_LABELS.keys())


def extract_scores(result: Result) -> dict[str, float]:
    """Return the metric values of `result`, without the counts and settings stored with them."""
    return {name: float(result[name]) for name in get_metric_names(result)}


def build_score_tables(
    run_scores: Mapping[str, Mapping[str, Result]], groups: Mapping[str, Sequence[str]]
) -> list[ScoreTable]:
    """Return one table per test set.

    Args:
        run_scores: The content of each run's scores.json, by run name.
        groups: The result of `group_runs`. A group with several scored runs gets a mean row.
    """
    tables = []
    for test_name in dict.fromkeys(name for scores in run_scores.values() for name in scores):
        results = {run: s[test_name] for run, s in run_scores.items() if test_name in s}
        run_rows = []
        for group, names in groups.items():
            rows = [_create_row(run, test_name, results[run]) for run in names if run in results]
            run_rows += [_compute_mean_row(group, rows), *rows] if len(rows) > 1 else rows
        conditions = _collect_conditions(list(results.values()))
        published = _load_published_rows(test_name, list(results.values()))
        by_label = next(iter(results.values())).get("by_label", {}) if len(results) == 1 else {}
        labels = sorted(by_label.items(), key=lambda item: -item[1]["aupr"])
        tables.append(
            ScoreTable(test_name, run_rows, conditions, _merge_caveats(results), *published, labels)
        )
    return tables


def _merge_caveats(results: Mapping[str, Result]) -> list[str]:
    """A caveat that applies to only some runs is prefixed with their names."""
    run_names: dict[str, list[str]] = {}
    for name, result in results.items():
        for caveat in dict.fromkeys(result.get("caveats", ())):
            run_names.setdefault(caveat, []).append(name)
    return [
        caveat if len(names) == len(results) else f"{', '.join(names)}: {caveat}"
        for caveat, names in run_names.items()
    ]


def _collect_conditions(results: Sequence[Result]) -> dict[str, list[str]]:
    conditions = {
        label: list(dict.fromkeys(template.format(r[key]) for r in results if r.get(key)))
        for key, (label, template) in _CONDITION_FORMATS.items()
    }
    return {label: values for label, values in conditions.items() if values}


def _create_row(name: str, test_name: str, result: Result) -> ScoreRow:
    trained_on_test_set = result.get("encoder_has_heard_it")
    corpus, _, subset = split_spec(test_name) or ("", None, None)
    if trained_on_test_set is None and not is_audioset_subset(corpus, [subset]):
        trained_on_test_set = False  # trainers store None for every other corpus
    intervals = {
        metric: (float(low), float(high))
        for metric, (low, high) in result.get("intervals", {}).items()
    }
    return ScoreRow(name, extract_scores(result), intervals, trained_on_test_set)


def _compute_mean_row(group: str, rows: Sequence[ScoreRow]) -> ScoreRow:
    values = {
        metric: [row.scores[metric] for row in rows]
        for metric in rows[0].scores
        if all(math.isfinite(row.scores.get(metric, math.nan)) for row in rows)
    }
    return ScoreRow(
        f"{group}: mean of {len(rows)} seeds" if group else f"Mean of {len(rows)} seeds",
        {metric: statistics.fmean(scores) for metric, scores in values.items()},
        {metric: compute_seed_interval(metric, scores) for metric, scores in values.items()},
        rows[0].trained_on_test_set,
        seed_count=len(rows),
        group=group,
    )


def _load_published_rows(test_name: str, results: Sequence[Result]) -> tuple[list[ScoreRow], str]:
    """Return the published systems if they are comparable with all `results`, and a note."""
    text = (files("aac_datasets.report") / "published.toml").read_text("utf-8")
    published = tomllib.loads(text)
    corpus, version, subset = split_spec(test_name) or ("", None, None)
    entry = published.get(corpus)
    if not entry or subset != entry["subset"] or any("queries" in result for result in results):
        return [], ""
    if version and version != entry.get("version", version):
        return [], f"The published scores are omitted: they use the captions of {entry['version']}."
    if not all(_is_comparable(result, entry) for result in results):
        return [], "The published scores are omitted: they use a different clip list."
    rows = [
        ScoreRow(**system | {"source": published["sources"][system["source"]]})
        for system in entry["systems"]
    ]
    return rows, entry.get("caveat", "")


def _is_comparable(result: Result, entry: Mapping[str, Any]) -> bool:
    if "clip_list_hash" in entry:
        return bool(result.get("clip_list_hash") == entry["clip_list_hash"])
    return bool(result.get("clips", 0) >= entry["min_clips"])
