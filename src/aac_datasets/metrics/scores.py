"""Results: the scores of one system, and the paired test between two systems."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from aac_datasets.base.environment import PathLike, expand_path
from aac_datasets.base.errors import UsageError
from aac_datasets.base.tables import align_columns, write_csv
from aac_datasets.metrics.bootstrap import (
    CONFIDENCE,
    Difference,
    FloatArray,
    Interval,
    PooledScore,
    compute_paired_differences,
)
from aac_datasets.metrics.candidates import HEADER


@dataclass(frozen=True, eq=False)
class Scores:
    """The scores of one system, as fractions.

    `vocabulary` is a count, and has neither per-clip values nor an interval.

    Attributes:
        corpus: The corpus-level score of each metric.
        intervals: The 95% bootstrap interval of each metric.
        clip_list_hash: SHA-256 of the sorted clip names. None if the clips have no names.
        tokenization: Description of the tokenization that was applied.
        resamples: Number of bootstrap resamples.
        seed: Seed of the resampling.
        models: The external model or program of each metric that used one.
        names: Name of each clip.
        candidates: Candidate caption of each clip.
        references: Reference captions of each clip.
        pooled: The per-clip statistics of each metric.
    """

    corpus: dict[str, float]
    intervals: dict[str, Interval]
    clip_list_hash: str | None
    tokenization: str
    resamples: int
    seed: int
    models: Mapping[str, str]
    names: Sequence[str] = field(repr=False)
    candidates: Sequence[str] = field(repr=False)
    references: Sequence[Sequence[str]] = field(repr=False)
    pooled: Mapping[str, PooledScore] = field(repr=False)

    @property
    def clips(self) -> int:
        """The number of clips."""
        return len(self.names)

    @cached_property
    def per_clip(self) -> dict[str, FloatArray]:
        """The (clips,) scores of each metric."""
        return {name: pooled.per_item for name, pooled in self.pooled.items()}

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `evaluate --json` prints."""
        return self.corpus | {
            "intervals": {name: list(interval) for name, interval in self.intervals.items()},
            "clips": self.clips,
            "clip_list_hash": self.clip_list_hash,
            "tokenization": self.tokenization,
            "bootstrap": {"resamples": self.resamples, "seed": self.seed, "confidence": CONFIDENCE},
            "models": dict(self.models),
        }

    def write_per_clip(self, path: PathLike) -> None:
        """Write each clip's name, candidate and scores to the CSV `path`."""
        columns = [values.tolist() for values in self.per_clip.values()]
        rows = zip(self.names, self.candidates, *columns, strict=True)
        write_csv(expand_path(path), [*HEADER, *self.per_clip], rows)

    def __str__(self) -> str:
        rows = [
            [name, _format_score(score), _format_interval(self.intervals.get(name))]
            for name, score in self.corpus.items()
        ]
        return _format_table(self, ["metric", "score", f"{CONFIDENCE:.0%} interval"], rows)


@dataclass(frozen=True)
class PairedTest:
    """The scores of two systems on the same clips, and their difference in each metric."""

    first: Scores
    second: Scores
    differences: dict[str, Difference]

    def to_dict(self) -> dict[str, Any]:
        """Return the first system's scores, plus the keys `against` and `paired`."""
        differences = {name: value.to_dict() for name, value in self.differences.items()}
        return self.first.to_dict() | {"against": self.second.to_dict(), "paired": differences}

    def __str__(self) -> str:
        rows = []
        for name, score in self.first.corpus.items():
            row = [name, _format_score(score), _format_score(self.second.corpus[name])]
            if paired := self.differences.get(name):
                row += [
                    f"{paired.difference:+.4f}",
                    _format_interval(paired.interval),
                    f"{paired.p_value:.3g}",
                ]
            rows.append(row)
        header = ["metric", "first", "second", "difference", f"{CONFIDENCE:.0%} interval", "p"]
        return _format_table(self.first, header, rows)


def paired_test(first: Scores, second: Scores) -> PairedTest:
    """Test whether two systems differ significantly.

    Args:
        first: Scores of the first system. Its `resamples` and `seed` are used.
        second: Scores of the second system, with the same clips, references and metrics.
    """
    for attribute in ("names", "references", "tokenization", "models"):
        if getattr(first, attribute) != getattr(second, attribute):
            raise UsageError(
                f"The two results differ in their {attribute}. Score both with one Scorer."
            )
    if first.corpus.keys() != second.corpus.keys():
        raise UsageError("The two results differ in their metrics. Score both with one Scorer.")
    differences = compute_paired_differences(
        first.pooled, second.pooled, first.resamples, first.seed
    )
    return PairedTest(first, second, differences)


def _format_score(score: float) -> str:
    return f"{score:,}" if isinstance(score, int) else f"{score:.4f}"


def _format_interval(interval: Interval | None) -> str:
    return "" if interval is None else f"{interval[0]:.4f} to {interval[1]:.4f}"


def _format_table(scores: Scores, header: list[str], rows: list[list[str]]) -> str:
    lines = align_columns([header, *rows])
    hash_suffix = f" (list {scores.clip_list_hash[:12]})" if scores.clip_list_hash else ""
    lines.append(f"{scores.clips:,} clips{hash_suffix}, tokenization: {scores.tokenization}")
    lines += [f"{metric}: {model}" for metric, model in scores.models.items()]
    return "\n".join(lines)
