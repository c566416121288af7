"""The scorers of a run: required metrics fail before training, and optional ones never fail."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace

from aac_datasets.base.errors import AacDatasetsError, DataError, UsageError, format_names
from aac_datasets.captioner.trainer.recipe import Recipe
from aac_datasets.corpora.segments import get_clip_names
from aac_datasets.metrics import Scorer, Scores
from aac_datasets.recipes.data import ClipSet
from aac_datasets.training import Ranks

log = logging.getLogger(__name__)


class ScorerFactory:
    """Loads the models and programs of the recipes' metrics once, and creates scorers on rank 0.

    The constructor computes every metric on two captions, so that a broken required metric fails
    before any audio is embedded, and an unusable optional one is reported then.
    """

    def __init__(self, recipes: Sequence[Recipe], ranks: Ranks) -> None:
        self._ranks = ranks
        # Scorers share a metric's model while one of them is alive. These own the models, so that
        # none is loaded twice.
        self._model_owners: list[Scorer] = []
        self._usable_optional_metrics: set[str] = set()
        required = [m for r in recipes for m in (*r.validation_metrics, *r.test_metrics)]
        optional = [metric for recipe in recipes for metric in recipe.optional_test_metrics]
        try:
            ranks.run_on_rank_zero(lambda: self._load_and_check_metrics(required))
        except AacDatasetsError as error:
            if any(recipe.scoring.select_by == "fense" for recipe in recipes):
                advice = "To choose checkpoints without FENSE, add: --set select_by=cider_d"
                raise type(error)(f"{error}\n{advice}") from error
            raise
        ranks.run_on_rank_zero(lambda: self._load_optional_metrics(dict.fromkeys(optional)))

    def _load_and_check_metrics(self, metrics: Iterable[str]) -> None:
        references = [["a bell rings"], ["a dog barks"]]
        scorer = Scorer(references, metrics, device=str(self._ranks.device))
        scorer.corpus_scores(["a bell", "a dog"])
        self._model_owners.append(scorer)

    def _load_optional_metrics(self, metrics: Iterable[str]) -> None:
        problems = []
        for metric in metrics:
            try:
                self._load_and_check_metrics([metric])
                self._usable_optional_metrics.add(metric)
            except Exception as error:  # a third-party model or program may fail in any way
                problems.append(f"{metric} will not be reported: {_format_as_line(error)}")
        if problems:
            log.warning("%s Once installed, the same command adds it.", " ".join(problems))

    def create(self, clip_set: ClipSet, metrics: Sequence[str], recipe: Recipe) -> Scorer | None:
        """Return a scorer of `clip_set`, or None if it has no captions or this is not rank 0."""
        if not any(clip_set.captions):
            return None
        return self._ranks.run_only_on_rank_zero(
            lambda: self._create_scorer(clip_set, metrics, recipe)
        )

    def _create_scorer(self, clip_set: ClipSet, metrics: Sequence[str], recipe: Recipe) -> Scorer:
        options = {"tokenization": recipe.scoring.tokenization, "device": str(self._ranks.device)}
        return Scorer.from_table(clip_set.table, metrics, clip_set.captions, **options)

    def add_optional_scores(self, scores: Scores, clip_set: ClipSet, recipe: Recipe) -> Scores:
        """Return `scores` with those optional metrics that can be computed. Call it on rank 0."""
        for metric in recipe.optional_test_metrics:
            if metric not in self._usable_optional_metrics:
                continue
            try:
                added = self._create_scorer(clip_set, [metric], recipe).score(scores.candidates)
            except Exception as error:
                log.warning(
                    "%s failed on %s, and is not reported: %s The same command tries again.",
                    *(metric, clip_set.name, _format_as_line(error)),
                )
                continue
            scores = replace(
                scores,
                corpus=scores.corpus | added.corpus,
                intervals=scores.intervals | added.intervals,
                models={**scores.models, **added.models},
                pooled={**scores.pooled, **added.pooled},
            )
        return scores


def _format_as_line(error: Exception) -> str:
    text = str(error) if isinstance(error, AacDatasetsError) else repr(error)
    return " ".join(text.split()).removesuffix(".") + "."


def validate_references(clip_set: ClipSet) -> None:
    """Raise unless `clip_set` has no captions at all, or can be scored."""
    name, captions = clip_set.name, clip_set.captions
    if not any(captions):
        return
    clips = zip(get_clip_names(clip_set.table), captions, strict=True)
    if uncaptioned := [clip_name for clip_name, texts in clips if not texts]:
        raise DataError(
            f"{name} has no caption for {format_names(uncaptioned)}. Add one, or remove the row."
        )
    if len(clip_set) < 2:
        raise UsageError(f"{name} has one clip, and scoring takes two or more. Add clips.")
