"""Per-clip statistics of stored runs: read from their files, or computed from their predictions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Unpack

import numpy as np

from aac_datasets.base.environment import PathLike
from aac_datasets.base.errors import DataError, UsageError, format_names
from aac_datasets.metrics import DEFAULT_METRICS, Scorer, Scores
from aac_datasets.metrics.bootstrap import PooledScore
from aac_datasets.metrics.evaluation import EvaluationOptions, ReferenceSource, score_systems
from aac_datasets.metrics.ptb import tokenize_ptb
from aac_datasets.metrics.registry import METRICS, parse_metrics
from aac_datasets.metrics.scorer import CANDIDATES_ONLY_TOKENIZATION
from aac_datasets.report.score_tables import extract_scores
from aac_datasets.report.systems import StoredResult

Source = StoredResult | PathLike  # one seed's predictions

# Their corpus-level score is not the mean of the per-clip scores that a run stores.
_BLEU_METRICS = tuple(name for name in DEFAULT_METRICS if name.startswith("bleu_"))
_METEOR, _WER = "meteor", "wer"


@dataclass(frozen=True)
class ScoredSources:
    """The scores of several sources on the same clips.

    Attributes:
        scores: The corpus-level scores of each source, with the same metrics.
        statistics: The per-clip statistics of each source, for the metrics that have them.
        clips: The number of clips.
        clip_list_hash: SHA-256 of the sorted clip names, if it is known.
        tokenization: Description of the tokenization, if there is one.
    """

    scores: list[dict[str, float]]
    statistics: list[Mapping[str, PooledScore]]
    clips: int
    clip_list_hash: str | None
    tokenization: str | None


def score_sources(
    sources: Sequence[Source],
    references: ReferenceSource | None,
    **options: Unpack[EvaluationOptions],
) -> ScoredSources:
    """Reuse the runs' stored scores if they answer the request, else score every source again."""
    results = [source for source in sources if isinstance(source, StoredResult)]
    if references is None and len(results) == len(sources) and "tokenization" not in options:
        _check_same_clips(results)
        stored = [extract_scores(result.entry) for result in results]
        metrics = [name for name in stored[0] if all(name in scores for scores in stored)]
        is_stored = True
        if requested := options.get("metrics"):
            choices = list(dict.fromkeys([*METRICS, *metrics]))
            available = set(metrics) - {_METEOR, "custom_sbert_sim", "custom_fense"}
            metrics = list(parse_metrics(requested, choices))
            is_stored = available.issuperset(metrics)
        if is_stored:
            return _read_stored_scores(results, metrics)
    scores = rescore_sources(sources, references, **options)
    return ScoredSources(
        [each.corpus for each in scores],
        [each.pooled for each in scores],
        scores[0].clips,
        scores[0].clip_list_hash,
        scores[0].tokenization,
    )


def rescore_sources(
    sources: Sequence[Source],
    references: ReferenceSource | None,
    **options: Unpack[EvaluationOptions],
) -> list[Scores]:
    """Score the captions of `sources`. The runs supply the default references and tokenization."""
    results = [source for source in sources if isinstance(source, StoredResult)]
    if other := next((result for result in results if not result.is_captioning), None):
        raise UsageError(
            f"{other.run.path} is a {other.run.kind} run, so only its stored scores can be "
            "compared. Remove --references, --tokenization, other --metrics and any CSV."
        )
    is_overridden = "tokenization" in options
    if not is_overridden:
        options["tokenization"] = _get_tokenization_name(results)
    if references is None:
        if not results:
            raise UsageError("A CSV or a dict of predictions has no references. Give --references.")
        _check_same_clips(results)
        first = results[0]
        captions = first.references if is_overridden else _prepare_references(first)
        references = {name: captions[row] for name, row in first.rows_by_clip.items()}
    files = [s.predictions_path if isinstance(s, StoredResult) else s for s in sources]
    return score_systems(files, references, **options)


def _check_same_clips(results: Sequence[StoredResult]) -> None:
    """Raise DataError unless all `results` have the same clips and references."""
    first, *others = results
    for other in others:
        subject = f"{first.run.path} and {other.run.path} were scored"
        if labels := {*first.entry.get("by_label", ())} ^ {*other.entry.get("by_label", ())}:
            raise DataError(
                f"{subject} on different labels: only one has {format_names(sorted(labels))}. "
                "Compare runs with the same labels."
            )
        if unpaired := sorted(first.rows_by_clip.keys() ^ other.rows_by_clip.keys()):
            raise DataError(
                f"{subject} on different clips: only one has {format_names(unpaired)}. "
                "Repeat their training commands with the same --test."
            )
        for name, row in first.rows_by_clip.items():
            if sorted(first.references[row]) != sorted(other.references[other.rows_by_clip[name]]):
                raise DataError(
                    f"{subject} against different references, such as those of {name!r}. "
                    "Give --references to score both against the same ones."
                )


def _get_tokenization_name(results: Sequence[StoredResult]) -> str:
    descriptions = filter(None, (result.entry.get("tokenization") for result in results))
    names = sorted({description.replace(",", " ").split()[0] for description in descriptions})
    if len(names) > 1:
        raise UsageError(
            f"The runs were scored with the tokenizations {' and '.join(names)}. "
            "Give --tokenization to score all with one."
        )
    return str(names[0]) if names else "ptb"


def _prepare_references(result: StoredResult) -> list[list[str]]:
    """Return the references as the run's scorer received them."""
    if result.entry.get("tokenization") != CANDIDATES_ONLY_TOKENIZATION:
        return result.references
    return [[" ".join(tokenize_ptb(text)) for text in texts] for texts in result.references]


def _read_stored_scores(results: Sequence[StoredResult], metrics: Sequence[str]) -> ScoredSources:
    """Needs neither Java nor a model: only BLEU's statistics are computed again."""
    first, tokenization = results[0], _get_tokenization_name(results)
    scorer = None
    if bleu_metrics := [name for name in metrics if name in _BLEU_METRICS]:
        scorer = Scorer(_prepare_references(first), bleu_metrics, tokenization=tokenization)
    statistics: list[Mapping[str, PooledScore]] = []
    for result in results:
        rows = [result.rows_by_clip[name] for name in first.rows_by_clip]
        pooled: dict[str, PooledScore] = {}
        if scorer:
            predictions = result.predictions
            pooled |= scorer.score([predictions[row] for row in rows], resamples=1).pooled
        for metric in metrics:
            if metric not in pooled and (score := _read_pooled_score(result, metric, rows)):
                pooled[metric] = score
        for metric, score in pooled.items():
            if not np.isclose(score.total, result.entry[metric], rtol=1e-6, atol=1e-6):
                raise DataError(
                    f"{result.sheet.path} gives {metric} {score.total:.6g}, but the run's "
                    f"scores.json has {result.entry[metric]:.6g}. Restore the edited file, or give "
                    "--references to score the predictions again."
                )
        statistics.append(pooled)
    common = [name for name in metrics if all(name in pooled for pooled in statistics)]
    return ScoredSources(
        [{metric: result.entry[metric] for metric in metrics} for result in results],
        [{name: pooled[name] for name in common} for pooled in statistics],
        len(first.rows_by_clip),
        first.entry.get("clip_list_hash"),
        first.entry.get("tokenization"),
    )


def _read_pooled_score(result: StoredResult, metric: str, rows: list[int]) -> PooledScore | None:
    sheet = result.sheet
    if metric == _WER and {"errors", "words"} <= sheet.columns.keys():
        errors, words = (np.array(sheet.parse_numbers(name))[rows] for name in ("errors", "words"))
        return PooledScore.ratio(100 * errors, words)
    if metric in sheet.columns and "queries" in sheet.columns:  # a row has the mean of its queries
        means, counts = (np.array(sheet.parse_numbers(name))[rows] for name in (metric, "queries"))
        return PooledScore.ratio((means * counts)[counts > 0], counts[counts > 0])
    if metric in sheet.columns and metric not in (_METEOR, _WER):
        values = np.array(sheet.parse_numbers(metric))[rows]  # NaN where a clip has no such score
        return PooledScore.ratio(np.nan_to_num(values), ~np.isnan(values))
    return None
