"""Validation and test sets: their loss, captions and scores."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from aac_datasets.backends.workload import get_evaluation_batch_limits
from aac_datasets.base.tables import write_csv
from aac_datasets.captioner.model import Model
from aac_datasets.captioner.network import caption_losses
from aac_datasets.captioner.trainer.batches import BatchLoader
from aac_datasets.captioner.trainer.data import TrainingData
from aac_datasets.captioner.trainer.graphed_search import GraphedSearch, can_capture_search
from aac_datasets.captioner.trainer.recipe import Recipe
from aac_datasets.captioner.trainer.scorers import ScorerFactory
from aac_datasets.corpora.segments import get_clip_names
from aac_datasets.encoders.pretraining import check_pretraining_overlap
from aac_datasets.metrics import Scores, write_candidates
from aac_datasets.recipes.data import ClipSet
from aac_datasets.recipes.frames import Indices, MemoryBudget
from aac_datasets.training import Ranks, RunFolder
from aac_datasets.training.results import (
    EvaluationResult,
    get_audio_columns,
    get_reference_columns,
    record_test_results,
    reserve_file_stem,
)

log = logging.getLogger(__name__)


class EvaluationSet:
    """Runs `model` on `clip_set`. Each rank processes a slice, and all get the entire result."""

    def __init__(self, clip_set: ClipSet, model: Model, budget: MemoryBudget, ranks: Ranks) -> None:
        self.clip_set, self._model, self._ranks = clip_set, model, ranks
        self._loader = BatchLoader([clip_set], model, budget)
        self._max_frames, self._max_logits = get_evaluation_batch_limits(ranks.device)
        self._graphed_search: GraphedSearch | None = None

    def enable_graph(self, autocast: Callable[[], AbstractContextManager[object]]) -> None:
        """Replay the beam search as a graph under `autocast`, if the set is small enough."""
        loader = self._loader
        if loader.is_resident and can_capture_search(self._model, loader.frame_counts):
            clips = loader.load_frames(np.arange(len(loader.frame_counts)))
            self._graphed_search = GraphedSearch(self._model, *clips, loader.tasks, autocast)

    def release_graph(self) -> None:
        """Free the memory of the graph. Later searches run eagerly."""
        self._graphed_search = None

    def start_graphed_search(self) -> Callable[[], list[str] | None]:
        """See `GraphedSearch.start`. Without a graph, the returned function returns None."""
        return self._graphed_search.start() if self._graphed_search else lambda: None

    def generate_captions(self) -> list[str]:
        """Return a caption per clip, from the eager search."""
        loader, captions = self._loader, []
        for clips in self._iter_batches(loader.frame_counts / self._max_frames):
            tasks = [loader.tasks[clip] for clip in clips]
            captions += self._model.generate_captions(*loader.load_frames(clips), tasks)
        return [caption for part in self._ranks.gather(captions) for caption in part]

    def start_loss(self) -> Callable[[], float]:
        """Launch the computation of the loss, and return a function that waits for it.

        The loss is the mean over captions of each one's mean token loss, without label smoothing.
        """
        loader = self._loader
        target_counts = np.add.reduceat(loader.target_counts, loader.caption_offsets)
        logit_counts = target_counts * len(self._model.vocabulary)
        costs = np.maximum(loader.frame_counts / self._max_frames, logit_counts / self._max_logits)
        total = torch.zeros((), device=self._ranks.device)
        for clips in self._iter_batches(costs):
            batch = loader.load_batch_with_all_captions(clips)
            total += caption_losses(self._model.network, batch).sum()
        return lambda: sum(self._ranks.gather(float(total))) / len(loader.target_counts)

    def _iter_batches(self, costs: NDArray[np.float64]) -> Iterator[Indices]:
        """Split this rank's clips into consecutive batches whose `costs` sum to about 1."""
        clips = np.arange(len(costs))[self._ranks.get_rank_slice(len(costs))]
        boundaries = np.flatnonzero(np.diff(costs[clips].cumsum().astype(int))) + 1
        return (batch for batch in np.split(clips, boundaries) if len(batch))


class FinalEvaluator:
    """Scores the trained model on the test sets, or on the validation sets if there are none.

    Construct it before training, so that an invalid test set fails early.
    """

    def __init__(
        self,
        data: TrainingData,
        recipe: Recipe,
        scorer_factory: ScorerFactory,
        leakage_caveats: Mapping[str, list[str]],
        ranks: Ranks,
    ) -> None:
        self._ranks, self._clip_sets = ranks, data.test or data.val
        self._recipe, self._scorer_factory = recipe, scorer_factory
        self._scorers = [
            scorer_factory.create(clip_set, recipe.test_metrics, recipe)
            for clip_set in self._clip_sets
        ]
        self._leakage_caveats = leakage_caveats

    def evaluate(self, model: Model, run: RunFolder) -> tuple[dict[str, Any], dict[str, Path]]:
        """Caption and score each set into `run`.

        Returns:
            The scores.json entries of the sets that have captions, and the predictions file of
            every set, both by set name.
        """
        ranks = self._ranks
        captions = [
            EvaluationSet(clip_set, model, MemoryBudget(ranks.device), ranks).generate_captions()
            for clip_set in self._clip_sets
        ]
        # Written first, so that a failing metric loses no predictions.
        paths = ranks.run_on_rank_zero(lambda: self._write_predictions(run, captions))
        return ranks.run_on_rank_zero(lambda: self._record_scores(run, model, captions)), paths

    def _write_predictions(self, run: RunFolder, captions: list[list[str]]) -> dict[str, Path]:
        paths = {}
        for clip_set, candidates in zip(self._clip_sets, captions, strict=True):
            stem = reserve_file_stem(run, clip_set.name)
            paths[clip_set.name] = run.path / "predictions" / f"{stem}.csv"
            write_candidates(paths[clip_set.name], get_clip_names(clip_set.table), candidates)
        return paths

    def _record_scores(
        self, run: RunFolder, model: Model, captions: list[list[str]]
    ) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        for clip_set, scorer, candidates in zip(
            self._clip_sets, self._scorers, captions, strict=True
        ):
            if scorer is None:
                continue
            name, scores = clip_set.name, scorer.score(candidates)
            scores = self._scorer_factory.add_optional_scores(scores, clip_set, self._recipe)
            result, stored_entry = (
                self._build_result(clip_set, model, scores),
                run.scores().get(name),
            )
            if stored_entry and self._has_further_optional_scores(stored_entry, result):
                entries[name] = stored_entry
            else:
                entries |= record_test_results(run, {name: result})
        return entries

    def _has_further_optional_scores(
        self, stored_entry: Mapping[str, Any], result: EvaluationResult
    ) -> bool:
        """Return whether `stored_entry` is `result` plus optional metrics that are unusable now."""
        optional_metrics = self._recipe.optional_test_metrics
        compared_keys = result.scores.keys() - {"intervals", "models"}
        return (
            any(name in stored_entry and name not in result.scores for name in optional_metrics)
            and all(stored_entry.get(key) == result.scores[key] for key in compared_keys)
            and stored_entry.get("caveats") == list(result.caveats)
        )

    def _build_result(self, clip_set: ClipSet, model: Model, scores: Scores) -> EvaluationResult:
        tasks = {task or model.default_task for task in clip_set.tasks}
        encoder_trained_on_set, caveats = check_pretraining_overlap(model.encoder, clip_set.table)
        conditions: dict[str, Any] = {
            "task": tasks.pop() if len(tasks) == 1 else None,
            "encoder_has_heard_it": encoder_trained_on_set,
        }
        if model.search.decoding != "beam":  # a later call may change the run's settings
            conditions["search"] = model.search.to_dict()
        return EvaluationResult(
            conditions | scores.to_dict(),
            caveats + self._leakage_caveats[clip_set.name],
            partial(_write_per_clip_results, clip_set, scores),
        )


def _write_per_clip_results(clip_set: ClipSet, scores: Scores, path: Path) -> None:
    columns = get_audio_columns(clip_set.table, scores.names)
    columns["caption_predicted"] = scores.candidates
    columns |= {metric: values.tolist() for metric, values in scores.per_clip.items()}
    columns |= get_reference_columns(clip_set.captions)
    write_csv(path, list(columns), zip(*columns.values(), strict=True))
