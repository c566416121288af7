"""Train a captioner's `Reranker`, as a run of its own inside the captioner's directory."""

import logging
import math
import shutil
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, softplus

from aac_datasets.backends.device import copy_to_device
from aac_datasets.base.errors import UsageError
from aac_datasets.captioner.ngrams import NgramTable
from aac_datasets.captioner.reranker import LENGTH_COUNT, RERANKER_FILE, Reranker
from aac_datasets.captioner.trainer.data import TrainingData
from aac_datasets.captioner.trainer.recipe import Recipe
from aac_datasets.captioner.vocabulary import words
from aac_datasets.encoders.sentence import SentenceEncoder
from aac_datasets.recipes.data import ClipSet
from aac_datasets.recipes.frames import (
    FrameLoader,
    Indices,
    MemoryBudget,
    compute_channel_statistics,
    sample_epoch_clips,
)
from aac_datasets.training import Course, LoopSettings, Ranks, RunFolder, fit, start_run
from aac_datasets.training.module import compute_cosine_decay, create_adamw, split_into_batches
from aac_datasets.training.trainer import fork_seeded_rng

log = logging.getLogger(__name__)

_RUN_KIND = "reranker"  # also the name of its directory
_MAX_TABLE_CLIPS = 20_000
_MAX_MEMOIZED_CAPTIONS = 2**16
_MAX_EMBEDDED_WORDS = 100_000  # of the captions that the word vectors are fitted to
_RIDGE_PENALTY = 0.3
_BATCHES_PER_EPOCH, _MIN_BATCH_SIZE, _MAX_BATCH_SIZE = 40, 8, 256
_LEARNING_RATE, _WARMUP_FRACTION, _WEIGHT_DECAY = 3e-3, 0.1, 0.3
_OUTPUT_WEIGHT_SCALE, _MIN_PRIOR = 0.3, 1e-6


class _Batch(NamedTuple):
    frames: Tensor
    frame_lengths: Tensor
    tasks: list[str | None]
    target_indices: Tensor  # (entries,) into the flattened (clips, table size) logits
    target_weights: Tensor  # (entries,)
    caption_lengths: Tensor


class _BatchLoader(FrameLoader):
    """Loads the frames of clips, and the n-gram weights of their captions."""

    def __init__(
        self,
        clip_sets: Sequence[ClipSet],
        default_task: str | None,
        character_scripts: Sequence[str],
        budget: MemoryBudget,
    ) -> None:
        super().__init__(clip_sets, budget)
        self._tasks = [task or default_task for clip_set in clip_sets for task in clip_set.tasks]
        self._texts = [text for each in clip_sets for texts in each.captions for text in texts]
        split_words = partial(words, character_scripts=character_scripts)
        self._split_words = lru_cache(_MAX_MEMOIZED_CAPTIONS)(split_words)

    def load_batch(self, pairs: Indices, table: NgramTable) -> _Batch:
        """Return the batch of the (pairs, 2) clip and caption indices, sorted by clip."""
        clips, captions = pairs[np.argsort(pairs[:, 0], kind="stable")].T
        ngrams = table.compute_weights([self._split_words(self._texts[i]) for i in captions])
        is_known = ngrams.table_indices >= 0
        targets = (
            (ngrams.sentence_indices * len(table) + ngrams.table_indices)[is_known],
            (ngrams.counts * ngrams.weights)[is_known].astype(np.float32),
            np.minimum(ngrams.lengths, LENGTH_COUNT - 1),
        )
        tasks = [self._tasks[clip] for clip in clips]
        return _Batch(*self.load_frames(clips), tasks, *map(torch.from_numpy, targets))


class _RerankerModule(Course):
    """Minimizes the cross-entropies of a caption's n-gram weights and of its length."""

    def __init__(
        self,
        reranker: Reranker,
        data: TrainingData,
        recipe: Recipe,
        character_scripts: Sequence[str],
        ranks: Ranks,
    ) -> None:
        self.model = self._reranker = reranker.to(ranks.device)
        self._recipe, self._ranks, budget = recipe, ranks, MemoryBudget(ranks.device)
        self._loader, self._validation_loader = (
            _BatchLoader(clip_sets, data.tasks.default, character_scripts, budget)
            for clip_sets in (data.train, data.val)
        )
        if self._loader.is_resident:  # there is no I/O to overlap
            self.prefetch_batches = 0
        self._is_balanced = [clip_set.name in recipe.data.balance for clip_set in data.train]
        epoch_size = len(self._loader.sample_pairs(self._is_balanced, np.random.default_rng(0)))
        batch_size = math.ceil(epoch_size / _BATCHES_PER_EPOCH)
        self._batch_size = min(max(batch_size, _MIN_BATCH_SIZE), _MAX_BATCH_SIZE)
        self._update_count = recipe.reranker.epochs * math.ceil(epoch_size / self._batch_size)
        self.optimizer = create_adamw(reranker, _WEIGHT_DECAY)

    def batches(self, epoch: int, random: np.random.Generator) -> list[Indices]:
        pairs = self._loader.sample_pairs(self._is_balanced, random)
        return split_into_batches(pairs, self._batch_size)

    def load_batch(self, examples: Indices, random: np.random.Generator) -> _Batch:
        return self._loader.load_batch(examples, self._reranker.table)

    def loss(self, batch: _Batch) -> Tensor:
        device, use_autocast = self._ranks.device, self._recipe.optimizer.precision == "bfloat16"
        with torch.autocast(device.type, torch.bfloat16, enabled=use_autocast):
            logits, length_logits = self._reranker(batch.frames, batch.frame_lengths, batch.tasks)
        indices, weights, lengths = (copy_to_device(tensor, device) for tensor in batch[3:])
        # The binary cross-entropy with sparse targets.
        positive_sum = (logits.flatten().index_select(0, indices) * weights).sum()
        loss: Tensor = softplus(logits).sum(dtype=torch.float32) - positive_sum
        return loss + cross_entropy(length_logits.float(), lengths, reduction="sum")

    def rate(self, epoch: int, update: int) -> float:
        warmup = min((update + 1) / (_WARMUP_FRACTION * self._update_count), 1)
        decay = compute_cosine_decay(update, self._update_count)
        return _LEARNING_RATE * warmup * decay

    def validate(self, epoch: int) -> dict[str, float]:
        loader, table = self._validation_loader, self._reranker.table
        clips = np.repeat(np.arange(len(loader.caption_counts)), loader.caption_counts)
        pairs = np.stack([clips, np.arange(len(clips))], 1)[self._ranks.get_rank_slice(len(clips))]
        batches = split_into_batches(pairs, _MAX_BATCH_SIZE)
        total = sum(float(self.loss(loader.load_batch(batch, table))) for batch in batches)
        return {"loss": sum(self._ranks.gather(total)) / len(clips)}


class RerankerTrainer:
    """Creates a seeded reranker, and trains it.

    Args:
        recipe: Gives the seed, the `reranker` section and the balance of the training sets.
        data: The captions of one epoch give the n-grams, their priors and the word vectors.
        character_scripts: The Unicode scripts that are tokenized by character.
        sentence_encoder: The model that the word vectors approximate. None gives no word vectors.
        parent: The reranker of `init`, which initializes all weights that it has.
    """

    def __init__(
        self,
        recipe: Recipe,
        data: TrainingData,
        character_scripts: Sequence[str],
        sentence_encoder: SentenceEncoder | None,
        parent: Reranker | None,
    ) -> None:
        self._recipe, self._data, self._character_scripts = recipe, data, character_scripts
        self._sentence_encoder, clip_texts = sentence_encoder, _sample_captions(recipe, data)
        captions = [[words(text, character_scripts) for text in texts] for texts in clip_texts]
        table = NgramTable.from_captions(captions)
        if not table.words:
            raise UsageError(
                "No word occurs in the captions of enough training clips for a reranker to learn "
                "it. Add clips, or give --set reranker.epochs=0."
            )
        self._texts = [text for texts in clip_texts for text in texts]
        self._ngrams = ngrams = table.compute_weights([each for clip in captions for each in clip])
        sums = np.bincount(ngrams.table_indices + 1, ngrams.counts * ngrams.weights)[1:]
        self._input_dim = data.train[0].embeddings.encoder.dim
        vector_dim = sentence_encoder.dim if sentence_encoder else 0
        word_vectors = torch.zeros(len(table.words), vector_dim)
        with fork_seeded_rng(recipe.seed), torch.no_grad():
            self.reranker = Reranker(table, data.tasks.names, self._input_dim, word_vectors)
            output = self.reranker.ngram_output
            output.weight.mul_(_OUTPUT_WEIGHT_SCALE)
            output.bias.copy_(torch.from_numpy(sums / len(self._texts)).logit(_MIN_PRIOR))
            if parent:
                _copy_shared_weights(parent, self.reranker)
            else:
                self.reranker.standardize_input(*compute_channel_statistics(data.train))

    def train(self, run: RunFolder, ranks: Ranks) -> Reranker:
        """Return the reranker of the captioner's `run`, after training or resuming it if needed."""
        path, directory, recipe = run.path / RERANKER_FILE, run.path / _RUN_KIND, self._recipe
        if not ranks.run_on_rank_zero(path.exists):
            log.info("Training the reranker on %s n-grams.", f"{len(self.reranker.table):,}")
            scripts = self._character_scripts
            module = _RerankerModule(self.reranker, self._data, recipe, scripts, ranks)
            with start_run(directory, _RUN_KIND, {}, {}, ranks) as reranker_run:
                fit(module, reranker_run, LoopSettings(recipe.reranker.epochs, recipe.seed), ranks)
            ranks.run_on_rank_zero(partial(self._fit_word_vectors, ranks.device))
            ranks.run_on_rank_zero(partial(self.reranker.save, path))
        ranks.run_on_rank_zero(partial(shutil.rmtree, directory, ignore_errors=True))
        return Reranker.load(path, self._input_dim).to(ranks.device)

    def _fit_word_vectors(self, device: torch.device) -> None:
        """Regress the sentence vectors of the first captions on their word counts."""
        if self._sentence_encoder is None:
            return
        table, lengths = self.reranker.table, self._ngrams.lengths
        count = int(np.searchsorted(lengths.cumsum(), _MAX_EMBEDDED_WORDS)) + 1
        scales = np.maximum(lengths, 1) ** -0.5  # because the targets have unit length
        features = table.count_words(self._ngrams).multiply(scales[:, None]).tocsr()[:count]
        targets = self._sentence_encoder.to(device).embed_texts(self._texts[:count]).cpu().numpy()
        gram = (features.T @ features).toarray() + _RIDGE_PENALTY * np.eye(len(table.words))
        vectors = np.linalg.solve(gram, features.T @ targets)
        self.reranker.word_vectors.copy_(torch.from_numpy(vectors))


def _sample_captions(recipe: Recipe, data: TrainingData) -> list[Sequence[str]]:
    """Return the captions of the distinct clips of one epoch, shuffled and bounded in number."""
    is_balanced = [clip_set.name in recipe.data.balance for clip_set in data.train]
    random = np.random.default_rng(recipe.seed)
    clips = sample_epoch_clips(list(map(len, data.train)), is_balanced, random)
    captions = [texts for clip_set in data.train for texts in clip_set.captions]
    return [captions[clip] for clip in dict.fromkeys(clips[:_MAX_TABLE_CLIPS].tolist())]


def _copy_shared_weights(source: Reranker, target: Reranker) -> None:
    """Copy the layers of `source`, and its rows for the n-grams and tasks that `target` has."""
    state, source_state = target.state_dict(), source.state_dict()
    task_ids = [source.get_task_id(task) for task in (None, *target.tasks)]
    state["task_embeddings"].copy_(source_state.pop("task_embeddings")[task_ids])
    shared = [ngram for ngram in target.table.ngrams if ngram in source.table.indices]
    rows, source_rows = ([each.table.indices[key] for key in shared] for each in (target, source))
    for name, tensor in source_state.items():
        if name.startswith("ngram_output."):
            state[name][rows] = tensor[source_rows]
        else:
            state[name].copy_(tensor)
