"""The captioner's training module: what `training.fit` calls for each batch and epoch."""

import logging
import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from aac_datasets.backends.precision import BFLOAT16, get_training_arithmetic
from aac_datasets.captioner.batch import Batch, PackedBatch, pack_batches
from aac_datasets.captioner.model import Model
from aac_datasets.captioner.network import loss_sum
from aac_datasets.captioner.trainer.batches import BatchLoader
from aac_datasets.captioner.trainer.data import TrainingData
from aac_datasets.captioner.trainer.evaluation import EvaluationSet
from aac_datasets.captioner.trainer.recipe import Recipe
from aac_datasets.captioner.trainer.scorers import ScorerFactory
from aac_datasets.corpora.segments import get_clip_names
from aac_datasets.recipes.frames import Indices, MemoryBudget
from aac_datasets.training import Course, Ranks
from aac_datasets.training.errors import DivergedError
from aac_datasets.training.module import compute_cosine_decay, create_adamw, split_into_batches

log = logging.getLogger(__name__)

_SAMPLE_LOGS_PER_RUN = 10
_CAPTIONS_PER_SAMPLE_LOG = 3


class CaptionerModule(Course):
    """Trains `model` on cached frames. An example is a row of (clip index, caption index)."""

    is_capturable = True

    def __init__(
        self,
        model: Model,
        data: TrainingData,
        recipe: Recipe,
        scorer_factory: ScorerFactory,
        ranks: Ranks,
    ) -> None:
        self.model = self._network = model.network.to(ranks.device)
        self._recipe, self._ranks = recipe, ranks
        self._scorers = [
            scorer_factory.create(s, recipe.validation_metrics, recipe) for s in data.val
        ]
        budget = MemoryBudget(ranks.device)
        beam_model = replace(model, search=replace(model.search, decoding="beam"))
        self._validation_sets = [EvaluationSet(s, beam_model, budget, ranks) for s in data.val]
        self._loader = BatchLoader(data.train, model, budget)
        if self._loader.is_resident:  # there is no I/O to overlap
            self.prefetch_batches = 0
        self._is_balanced = [clip_set.name in recipe.data.balance for clip_set in data.train]
        self._next_sample_log_epoch = 0.0
        self.allows_tf32 = recipe.optimizer.precision in ("tf32", "bfloat16")
        self._validates_in_autocast = get_training_arithmetic(ranks.device) == BFLOAT16
        self.optimizer = create_adamw(self.model, recipe.optimizer.weight_decay)

    def batches(self, epoch: int, random: np.random.Generator) -> list[Indices]:
        """Sample the epoch's clips, and one caption for each."""
        pairs = self._loader.sample_pairs(self._is_balanced, random)
        return split_into_batches(pairs, self._recipe.optimizer.batch_size)

    def load_batch(self, examples: Indices, random: np.random.Generator) -> Batch:
        """Return the packed frames and padded token ids of the (batch, 2) `examples`."""
        return self._loader.load_batch(examples[:, 0], examples[:, 1])

    def merge_batches(self, batches: Sequence[Batch]) -> PackedBatch:
        """Sample the augmentation of each batch, and pad their concatenation to a common size."""
        augment, device = self._recipe.augment, self._ranks.device
        return pack_batches(batches, augment.mixup_alpha, augment.spec_augment, round_for=device)

    def loss(self, batch: PackedBatch) -> Tensor:
        """Return the cross-entropy of `batch`, summed over its target tokens."""
        with self._create_autocast():
            return loss_sum(self._network, batch, smoothing=self._recipe.optimizer.label_smoothing)

    def _create_autocast(self) -> torch.autocast:
        is_enabled = self._recipe.optimizer.precision == "bfloat16"
        return torch.autocast(self._ranks.device.type, torch.bfloat16, enabled=is_enabled)

    def enable_graphs(self) -> None:
        """Replay the search of each validation set."""
        for validation_set in self._validation_sets:
            validation_set.enable_graph(self._create_autocast)

    def release_graphs(self) -> None:
        for validation_set in self._validation_sets:
            validation_set.release_graph()

    def weight(self, examples: Indices) -> float:
        """Return the number of target tokens."""
        return float(self._loader.target_counts[examples[:, 1]].sum())

    def rate(self, epoch: int, update: int) -> float:
        """Return the learning rate: a cosine decay that is constant within an `epoch`."""
        return self._recipe.peak_learning_rate * compute_cosine_decay(epoch, self._recipe.epochs)

    def validate(self, epoch: int) -> dict[str, float]:
        """Return the loss and the metrics, each averaged over the validation sets.

        The host scores the captions of graphed searches while the device computes the loss.
        """
        sets = self._validation_sets
        pending_searches = [each.start_graphed_search() for each in sets]
        with self._create_autocast() if self._validates_in_autocast else nullcontext():
            pending_losses = [each.start_loss() for each in sets]

        @cache
        def wait_for_loss() -> float:
            losses = [wait() for wait in pending_losses]
            if not math.isfinite(total := sum(losses)):
                raise DivergedError.from_loss(total, epoch, is_validation=True)
            return statistics.fmean(losses)

        captions = []
        for validation_set, wait_for_captions in zip(sets, pending_searches, strict=True):
            if not (candidates := wait_for_captions()):
                wait_for_loss()  # divergence takes precedence over the search's error
                candidates = validation_set.generate_captions()
            captions.append(candidates)
        metrics = self._ranks.run_on_rank_zero(lambda: self._compute_mean_metrics(captions))
        scores = {"loss": wait_for_loss(), **metrics}
        if self._ranks.is_rank_zero:
            self._log_samples_if_due(epoch + 1, scores, captions[0])
        return scores

    def _compute_mean_metrics(self, captions: Sequence[Sequence[str]]) -> dict[str, float]:
        """Score each validation set's `captions`, and average each metric over the sets."""
        scores = defaultdict(list)
        for scorer, candidates in zip(self._scorers, captions, strict=True):
            for name, score in (scorer.corpus_scores(candidates) if scorer else {}).items():
                scores[name].append(score)
        return {name: statistics.fmean(values) for name, values in scores.items()}

    def _log_samples_if_due(
        self, epoch: int, scores: Mapping[str, float], captions: Sequence[str]
    ) -> None:
        """Log `scores` and a few of the first validation set's `captions`. `epoch` is 1-based."""
        epoch_count = self._recipe.epochs
        if epoch < min(self._next_sample_log_epoch, epoch_count):
            return
        log_count = epoch * _SAMPLE_LOGS_PER_RUN // epoch_count
        self._next_sample_log_epoch = (log_count + 1) * epoch_count / _SAMPLE_LOGS_PER_RUN
        score_text = ", ".join(f"{name} {score:.3f}" for name, score in scores.items())
        names = get_clip_names(self._validation_sets[0].clip_set.table)
        count = _CAPTIONS_PER_SAMPLE_LOG
        rows = sorted({len(names) * index // count for index in range(count)})
        samples = "".join(f"\n  {names[row]}: {captions[row]}" for row in rows)
        log.info("Epoch %d of %d, validation: %s%s", epoch, epoch_count, score_text, samples)
