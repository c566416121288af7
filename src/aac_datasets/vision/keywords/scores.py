"""The mean area under the precision-recall curve (AUPR) of keyword scores, against captions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aac_datasets.base.errors import DataError, format_names
from aac_datasets.corpora import ClipTable
from aac_datasets.metrics.average_precision import AveragePrecision
from aac_datasets.metrics.bootstrap import DEFAULT_RESAMPLES, Interval
from aac_datasets.vision.keywords.labels import count_mentions

UNITS = ("caption", "image")


@dataclass(frozen=True)
class KeywordScores:
    """One model's result on one set. Values are fractions; intervals resample the images.

    Attributes:
        name: The model and, for CLIP, the prompt.
        aupr: The mean of the keywords' average precisions.
        interval: Its 95% bootstrap interval.
        prevalence: The mean fraction of positive examples, which is the AUPR of a constant score.
        by_keyword: Each keyword's `aupr`, `low`, `high`, `prevalence` and `positives`. A keyword
            without a positive example is left out, here and in the means.
        per: What one example is: a `caption`, or an `image` with the union of its captions.
        image_count: The number of images.
        clip_list_hash: SHA-256 of their sorted names.
        caveats: Sentences that qualify the result.
        parameter_count: Of the whole model, if it is known.
    """

    name: str
    aupr: float
    interval: Interval
    prevalence: float
    by_keyword: dict[str, dict[str, Any]]
    per: str
    image_count: int
    clip_list_hash: str
    caveats: tuple[str, ...] = ()
    parameter_count: int | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return an entry of scores.json, which is also what `evaluate --json` lists."""
        return {
            "aupr": self.aupr,
            "chance": {"aupr": self.prevalence},
            "intervals": {"aupr": list(self.interval)},
            "per": self.per,
            "clips": self.image_count,
            "clip_list_hash": self.clip_list_hash,
            "by_label": self.by_keyword,
            "caveats": list(self.caveats),
        }


class Labels:
    """Which examples of `table` have each of `keywords`. An example is one of `UNITS`.

    Attributes:
        positive_counts: (images, keywords).
        example_counts: (images,).

    Raises:
        DataError: An image has no caption, or no caption contains any keyword.
    """

    def __init__(self, table: ClipTable, keywords: Sequence[str], per: str = "caption") -> None:
        self.table, self.keywords, self.per = table, keywords, per
        captions = table.values("captions")
        self.example_counts = np.array(list(map(len, captions)))
        if names := table.take(self.example_counts == 0).values("fname"):
            raise DataError(
                f"{len(names):,} images of {table.name} have no caption ({format_names(names)}). "
                "Give flickr8k:SUBSET, or a table with a `file_name` and a `caption` in every row."
            )
        self.positive_counts = count_mentions(captions, keywords)
        if not self.positive_counts.any():
            raise DataError(
                f"No caption of {table.name} contains any of the keywords "
                f"({format_names(keywords)}). Give others with --keywords."
            )
        if per == "image":
            self.positive_counts = self.positive_counts.clip(max=1)
            self.example_counts = self.example_counts.clip(max=1)

    def compute_mean_aupr(self, scores: NDArray[np.float32]) -> float:
        """Return the mean AUPR of (images, keywords) `scores`."""
        metric = AveragePrecision(scores, self.positive_counts, self.example_counts)
        return float(np.nanmean(metric.compute()))

    def evaluate(
        self,
        name: str,
        scores: NDArray[np.float32],
        caveats: Sequence[str] = (),
        resamples: int = DEFAULT_RESAMPLES,
    ) -> KeywordScores:
        """Return the result of the model `name`, from its (images, keywords) `scores`."""
        metric = AveragePrecision(scores, self.positive_counts, self.example_counts)
        interval, intervals = metric.compute_intervals(resamples)
        example_count, totals = int(self.example_counts.sum()), self.positive_counts.sum(0).tolist()
        by_keyword = {
            keyword: {"aupr": aupr}
            | dict(zip(("low", "high"), bounds or (0.0, 1.0), strict=True))
            | {"prevalence": total / example_count, "positives": total}
            for keyword, aupr, bounds, total in zip(
                self.keywords, metric.compute().tolist(), intervals, totals, strict=True
            )
            if total
        }
        if absent := [keyword for keyword in self.keywords if keyword not in by_keyword]:
            note = f"The mean omits the keywords that no caption contains: {format_names(absent)}."
            caveats = [*caveats, note]
        aupr, prevalence = (
            float(np.mean([row[key] for row in by_keyword.values()]))
            for key in ("aupr", "prevalence")
        )
        image_count, list_hash = len(self.table), self.table.compute_clip_list_hash()
        return KeywordScores(
            name,
            aupr,
            interval,
            prevalence,
            by_keyword,
            self.per,
            image_count,
            list_hash,
            tuple(caveats),
        )
