"""The tagger's part of a training run: its data checks, training module and evaluation."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from aac_datasets.backends.device import copy_to_device
from aac_datasets.base.environment import check_extra_installed
from aac_datasets.base.errors import format_names
from aac_datasets.base.tables import write_csv
from aac_datasets.corpora.media import IMAGES
from aac_datasets.recipes.data import ClipSet, DataPlan, RunData
from aac_datasets.recipes.encoder import EmbeddingSource
from aac_datasets.recipes.frames import FrameLoader, MemoryBudget, sample_epoch_clips
from aac_datasets.recipes.runs import PreparedRuns, RunInputs, RunParts, RunRequest, SharedData
from aac_datasets.recipes.snapshots import split_encoder_name
from aac_datasets.training import Course, RunFolder
from aac_datasets.training.module import Examples, compute_cosine_decay, split_into_batches
from aac_datasets.training.results import (
    EvaluationResult,
    get_audio_columns,
    get_reference_columns,
    record_test_results,
)
from aac_datasets.training.trainer import fork_seeded_rng
from aac_datasets.vision.keywords.labels import count_mentions
from aac_datasets.vision.keywords.network import Tagger
from aac_datasets.vision.keywords.recipe import KeywordRecipe
from aac_datasets.vision.keywords.scorers import RUN_KIND, score_features
from aac_datasets.vision.keywords.scores import Labels

log = logging.getLogger(__name__)

_POOL_OPTION = ",pool=49"  # the MLP needs only the mean of the grid, which is 49 times smaller
_MAX_STATISTICS_IMAGES = 2000  # of each training set
_LISTED_KEYWORD_COUNT = 5  # for each image of a results file


class TaggerModule(Course):
    """Sigmoid cross-entropy against the fraction of an image's captions that has each keyword."""

    model: Tagger

    def __init__(self, recipe: KeywordRecipe, data: RunData, device: torch.device) -> None:
        self._recipe, self._val, self._device = recipe, data.val, device
        self._frames = FrameLoader(data.train, MemoryBudget(device))
        self._is_balanced = [clip_set.name in recipe.data.balance for clip_set in data.train]
        self._val_labels = [Labels(clip_set.table, recipe.keywords) for clip_set in data.val]
        self._targets = _compute_targets(data.train, recipe.keywords)
        self.prefetch_batches = 0 if self._frames.is_resident else 2
        shape = int(self._frames.frame_counts[0]), data.train[0].embeddings.encoder.dim
        with fork_seeded_rng(recipe.seed):
            self.model = Tagger(recipe.model, *shape, len(recipe.keywords))
        self.model.output.bias.data = self._targets.mean(0).logit(1e-3)
        if recipe.standardize:
            pooled = [
                clip_set.embeddings.read(row).mean(0)
                for clip_set in data.train
                for row in range(0, len(clip_set), 1 + len(clip_set) // _MAX_STATISTICS_IMAGES)
            ]
            self.model.set_input_statistics(torch.stack(pooled))
        self.optimizer = torch.optim.AdamW(
            self.model.to(device).parameters(),
            recipe.learning_rate,
            weight_decay=recipe.weight_decay,
        )

    def batches(self, epoch: int, random: np.random.Generator) -> Sequence[Examples]:
        images = sample_epoch_clips(self._frames.set_sizes, self._is_balanced, random)
        return split_into_batches(images, self._recipe.batch_size)

    def load_batch(self, examples: Examples, random: np.random.Generator) -> tuple[Tensor, Tensor]:
        images = np.sort(examples)
        features = torch.unflatten(self._frames.load_frames(images)[0], 0, (len(images), -1))
        return features, copy_to_device(self._targets[images], self._device)

    def loss(self, batch: tuple[Tensor, Tensor], /) -> Tensor:
        logits, targets = self.model(batch[0]), batch[1]
        return functional.binary_cross_entropy_with_logits(logits, targets, reduction="sum")

    def rate(self, epoch: int, update: int) -> float:
        return self._recipe.learning_rate * compute_cosine_decay(epoch, self._recipe.epochs)

    def validate(self, epoch: int) -> Mapping[str, float]:
        logits = list(map(self.compute_logits, self._val))
        targets = np.concatenate(
            [x.positive_counts / x.example_counts[:, None] for x in self._val_labels]
        )
        all_logits = np.concatenate(logits)
        loss = (np.logaddexp(0, all_logits) - targets * all_logits).sum(1).mean()
        auprs = list(map(Labels.compute_mean_aupr, self._val_labels, logits))
        return {"loss": float(loss), "aupr": float(np.mean(auprs))}

    def compute_logits(self, clip_set: ClipSet) -> NDArray[np.float32]:
        """Return the (images, keywords) logits of `clip_set`."""
        features = map(clip_set.embeddings.read, range(len(clip_set)))
        return score_features(self.model, features, self._device)


def _compute_targets(clip_sets: Sequence[ClipSet], keywords: Sequence[str]) -> Tensor:
    captions = [texts for clip_set in clip_sets for texts in clip_set.captions]
    counts = count_mentions(captions, keywords)
    if absent := [keyword for keyword, n in zip(keywords, counts.sum(0), strict=True) if not n]:
        log.warning("No training caption contains %s, which stay unlearned.", format_names(absent))
    return torch.from_numpy(counts) / torch.tensor(list(map(len, captions)))[:, None]


class KeywordRuns(PreparedRuns[RunInputs, RunData]):
    kind = RUN_KIND
    recipe_class = KeywordRecipe
    media = IMAGES

    def create_inputs(self, request: RunRequest, plan: DataPlan) -> RunInputs:
        check_extra_installed("vision", "A tagger", "transformers")
        recipe = cast(KeywordRecipe, request.recipe)
        for _, table in plan.selected_tables:
            Labels(table, recipe.keywords)  # raises before any image is embedded
        if recipe.model.head == "mlp" and not split_encoder_name(str(recipe.encoder))[1]:
            recipe = replace(recipe, encoder=f"{recipe.encoder}{_POOL_OPTION}")
        return RunInputs(plan, recipe, None)

    def load_auxiliary_models(self, inputs: Sequence[RunInputs]) -> None:
        """A tagger needs none."""

    def build_data(
        self, inputs: RunInputs, data: RunData, source: EmbeddingSource
    ) -> tuple[RunData, dict[str, Any]]:
        return data, {"cell_count": int(data.train[0].embeddings.lengths[0])}

    def build_parts(self, inputs: RunInputs, shared: SharedData[RunData]) -> RunParts:
        recipe = cast(KeywordRecipe, inputs.recipe)
        module = TaggerModule(recipe, shared.data, self.ranks.device)

        def score_sets(run: RunFolder) -> dict[str, Any]:
            results = {}
            for clip_set in shared.data.test or shared.data.val:
                logits, caveats = module.compute_logits(clip_set), shared.leakage_caveats
                labels = Labels(clip_set.table, recipe.keywords)
                scores = labels.evaluate(clip_set.name, logits, caveats[clip_set.name])
                write = partial(_write_results, clip_set, recipe.keywords, logits)
                results[clip_set.name] = EvaluationResult(scores.to_dict(), scores.caveats, write)
            return record_test_results(run, results)

        return RunParts(
            module,
            lambda run: None,
            lambda run: (self.ranks.run_on_rank_zero(partial(score_sets, run)), {}),
        )


def _write_results(
    clip_set: ClipSet, keywords: Sequence[str], logits: NDArray[np.float32], path: Path
) -> None:
    """Write each image's most probable keywords beside its captions, for the run's page."""
    top = torch.from_numpy(logits).sigmoid().topk(min(_LISTED_KEYWORD_COUNT, len(keywords)))
    columns = get_audio_columns(clip_set.table, clip_set.table.values("fname"))
    columns["prediction"] = [
        ", ".join(f"{keywords[i]} {value:.2f}" for value, i in zip(values, indices, strict=True))
        for values, indices in zip(top.values.tolist(), top.indices.tolist(), strict=True)
    ]
    columns |= get_reference_columns(clip_set.captions)
    write_csv(path, list(columns), zip(*columns.values(), strict=True))
