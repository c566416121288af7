"""The dual encoder's training module: what `training.fit` calls for each batch and epoch."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from aac_datasets.backends.device import copy_to_device
from aac_datasets.base.errors import UsageError
from aac_datasets.nn.contrastive import compute_info_nce, match_labels
from aac_datasets.recipes.data import ClipSet, RunData
from aac_datasets.recipes.frames import FrameLoader, Indices, MemoryBudget
from aac_datasets.retrieval.evaluation import Ranking
from aac_datasets.retrieval.network import DualEncoder
from aac_datasets.retrieval.queries import Queries
from aac_datasets.retrieval.recipe import AugmentConfig, RetrievalRecipe
from aac_datasets.retrieval.texts import TextStore
from aac_datasets.retrieval.vectors import ClipVectors
from aac_datasets.training import Course, Ranks
from aac_datasets.training.errors import DivergedError
from aac_datasets.training.module import compute_cosine_decay

_MIN_BATCHES_PER_EPOCH = 16  # a small set gets smaller batches, and so enough updates
_MIN_BATCH_SIZE = 16
_FRAMES_PER_EVALUATION_BATCH = 2**13
_VALIDATION_BANK_SIZE = 1024


class _Batch(NamedTuple):
    frames: Tensor  # (total frames, channels)
    lengths: Tensor  # (pairs,)
    texts: Indices  # (pairs,) rows of the `TextStore`


class RetrievalModule(Course):
    """Trains `network` on cached frames. An example is a row of (clip index, caption index).

    Args:
        network: The model, on the CPU.
        data: The sets.
        texts: Has the captions of all the sets.
        recipe: The settings.
        ranks: The ranks share each batch's vectors, so that every clip has all its negatives.
    """

    def __init__(
        self,
        network: DualEncoder,
        data: RunData,
        texts: TextStore,
        recipe: RetrievalRecipe,
        ranks: Ranks,
    ) -> None:
        self.model = self._network = network.to(ranks.device)
        self._texts, self._recipe, self._ranks = texts, recipe, ranks
        budget = MemoryBudget(ranks.device)
        self._validation_sets = [(s, FrameLoader([s], budget)) for s in data.val]
        self._loader = FrameLoader(data.train, budget)
        if self._loader.is_resident:  # there is no I/O to overlap
            self.prefetch_batches = 0
        self._is_balanced = [clip_set.name in recipe.data.balance for clip_set in data.train]
        self._text_rows = texts.find_rows(t for s in data.train for ts in s.captions for t in ts)
        self._update_count = recipe.epochs * len(self.batches(0, np.random.default_rng(0)))
        self.optimizer = _create_optimizer(network, recipe)

    def batches(self, epoch: int, random: np.random.Generator) -> list[Indices]:
        """Sample the epoch's clips and a caption for each, and split them into equal batches."""
        pairs = self._loader.sample_pairs(self._is_balanced, random)
        size = max(_MIN_BATCH_SIZE, len(pairs) // _MIN_BATCHES_PER_EPOCH)
        batch_count = math.ceil(len(pairs) / min(size, self._recipe.optimizer.batch_size))
        # Batch normalization needs two clips on each rank.
        if not (batch_count := min(batch_count, len(pairs) // (2 * self._ranks.size))):
            raise UsageError(
                f"{len(pairs)} training clips cannot be split among {self._ranks.size} ranks. "
                "Start fewer ranks."
            )
        return np.array_split(pairs, batch_count)

    def load_batch(self, examples: Indices, random: np.random.Generator) -> _Batch:
        """Return the frames and the text rows of the (batch, 2) `examples`, sorted by clip."""
        clips, captions = examples[np.argsort(examples[:, 0], kind="stable")].T
        return _Batch(*self._loader.load_frames(clips), self._text_rows[captions])

    def loss(self, batch: _Batch) -> Tensor:
        """Return this rank's share of the batch's InfoNCE loss, averaged over the members.

        Pairs with the same caption are positives for each other.
        """
        network, augment, ranks = self._network, self._recipe.augment, self._ranks
        frames = network.standardize_frames(batch.frames)
        features = self._texts.compute_features(network, batch.texts)
        audio = [h(*_augment_frames(frames, batch.lengths, augment)) for h in network.audio_heads]
        text = [head(features) for head in network.text_heads]
        audio_vectors, text_vectors = (
            ranks.gather_rows(torch.stack(vectors, 1)).unbind(1) for vectors in (audio, text)
        )
        labels = copy_to_device(np.concatenate(ranks.gather(batch.texts)), ranks.device)
        is_positive, temperature = match_labels(labels), network.architecture.temperature
        losses = [
            compute_info_nce(clips @ texts.T / temperature, is_positive)
            for clips, texts in zip(audio_vectors, text_vectors, strict=True)
        ]
        # Every rank has the entire loss, and the gradient of its own rows. The trainer sums both.
        loss = torch.stack(losses).mean()
        return loss - loss.detach() * (1 - 1 / ranks.size)

    def rate(self, epoch: int, update: int) -> float:
        warmup_count = max(1.0, self._recipe.optimizer.warmup_fraction * self._update_count)
        factor = min((update + 1) / warmup_count, compute_cosine_decay(update, self._update_count))
        return self._recipe.peak_learning_rate * factor

    def validate(self, epoch: int) -> dict[str, float]:
        """Return the loss and the metrics, each averaged over the validation sets.

        The loss is the cross-entropy of a query's clip among all clips of its set.
        """
        return self._ranks.run_on_rank_zero(lambda: self._score_validation_sets(epoch))

    def _score_validation_sets(self, epoch: int) -> dict[str, float]:
        bank = self.compute_bank(min(_VALIDATION_BANK_SIZE, self._recipe.scoring.bank_size))
        scores = defaultdict(list)
        for clip_set, loader in self._validation_sets:
            ranking = self.rank_clips(clip_set, loader, bank)
            loss = ranking.compute_loss(self._network.architecture.temperature)
            if not math.isfinite(loss):
                raise DivergedError.from_loss(loss, epoch, is_validation=True)
            for name, score in {"loss": loss, **ranking.scores}.items():
                scores[name].append(score)
        return {name: statistics.fmean(values) for name, values in scores.items()}

    def compute_bank(self, max_size: int) -> Tensor:
        """Return the (texts, dim) vectors of a fixed sample of the training captions."""
        rows = np.random.default_rng(0).permutation(self._text_rows)[:max_size]
        return self._texts.embed_rows(self._network, rows)

    def rank_clips(self, clip_set: ClipSet, loader: FrameLoader, bank: Tensor) -> Ranking:
        """Rank `clip_set`, whose frames `loader` has, for each of its captions."""
        network, parts = self._network, []
        batch_indices = loader.frame_counts.cumsum() // _FRAMES_PER_EVALUATION_BATCH
        for clips in np.split(np.arange(len(clip_set)), np.flatnonzero(np.diff(batch_indices)) + 1):
            vectors = network.embed_audio(*loader.load_frames(clips))
            parts.append(ClipVectors(vectors.cpu(), network.compute_offsets(vectors, bank).cpu()))
        queries = Queries.from_captions(clip_set.captions)
        query_vectors = self._texts.embed_rows(network, self._texts.find_rows(queries.texts)).cpu()
        return Ranking(clip_set.table, ClipVectors.concatenate(parts), queries, query_vectors)


def _create_optimizer(network: DualEncoder, recipe: RetrievalRecipe) -> torch.optim.Optimizer:
    config = recipe.optimizer
    heads = [*network.audio_heads.parameters(), *network.text_heads.parameters()]
    tuned = [p for p in network.text_encoder.parameters() if p.requires_grad]
    groups: Sequence[dict[str, Any]] = [
        {"params": [p for p in heads if p.ndim > 1], "weight_decay": config.weight_decay},
        {"params": [p for p in heads if p.ndim == 1]},
        *([{"params": tuned, "lr": config.text_rate}] if tuned else []),
    ]
    return torch.optim.AdamW(groups, config.learning_rate, weight_decay=0, fused=True)


def _augment_frames(
    frames: Tensor, lengths: Tensor, config: AugmentConfig
) -> tuple[Tensor, Tensor]:
    """Drop random frames, but never all of a clip's, and add one noise vector to each clip."""
    clips, starts = torch.repeat_interleave(lengths), lengths.cumsum(0) - lengths
    is_kept = torch.rand(len(clips)) >= config.frame_masking
    is_kept[starts + (torch.rand(len(lengths)) * lengths).long()] = True
    rows, clips = is_kept.nonzero()[:, 0], clips[is_kept]
    noise = config.noise * torch.randn(len(lengths), frames.shape[1], device=frames.device)
    kept_frames = frames.index_select(0, copy_to_device(rows, frames.device))
    noisy_frames = kept_frames + noise.index_select(0, copy_to_device(clips, frames.device))
    return noisy_frames, torch.bincount(clips)
