"""The training module: batches from the two caches, the optimizer, and validation."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from aac_datasets.backends.device import copy_to_device
from aac_datasets.backends.precision import BFLOAT16, get_fast_arithmetics
from aac_datasets.cache import ClipEmbeddings
from aac_datasets.recipes.data import ClipSet
from aac_datasets.recipes.frames import sample_epoch_clips
from aac_datasets.training import Course
from aac_datasets.training.module import Examples, split_into_batches
from aac_datasets.vision.lip_to_speech.data import get_speakers
from aac_datasets.vision.lip_to_speech.mouth import Size
from aac_datasets.vision.lip_to_speech.networks import LipNetwork, average_frames
from aac_datasets.vision.lip_to_speech.recipe import LipToSpeechRecipe
from aac_datasets.vision.lip_to_speech.spectrogram import MEL
from aac_datasets.vision.lip_to_speech.synthesizer import (
    count_mel_frames,
    stack_crops,
)

_WARMUP_UPDATES = 60
_DECAY_FRACTION = 0.6  # of the run, over which the linear schedule falls to 0


class Batch(NamedTuple):
    """The arguments of `LipNetwork.compute_loss`."""

    crops: Tensor
    speakers: Tensor
    targets: Tensor
    mask: Tensor


class ExampleSet:
    """The mouth crops of `clip_sets` with their Mel frames `targets`, read from the caches."""

    def __init__(
        self,
        clip_sets: Sequence[ClipSet],
        targets: Sequence[ClipEmbeddings],
        crop_size: Size,
        speakers: Sequence[str],
    ) -> None:
        self.clip_sets, self._targets, self._crop_shape = clip_sets, targets, crop_size[::-1]
        self._crops = [clip_set.embeddings for clip_set in clip_sets]
        self._rows = [
            (set_index, row, speakers.index(name) if name in speakers else 0)
            for set_index, clip_set in enumerate(clip_sets)
            for row, name in enumerate(get_speakers(clip_set.table))
        ]

    def __len__(self) -> int:
        return len(self._rows)

    def read_batch(self, indices: Examples) -> Batch:
        """Return the examples at `indices`, padded to the longest, on the CPU."""
        rows = [self._rows[index] for index in indices]
        clips = [self._crops[i].read(row).unflatten(1, self._crop_shape) for i, row, _ in rows]
        crops = stack_crops(clips)
        mask = torch.zeros(len(rows), count_mel_frames(crops.shape[1]))
        targets = torch.zeros(*mask.shape, MEL.n_mels)
        for position, (set_index, row, _) in enumerate(rows):
            frames = self._targets[set_index].read(row)[: count_mel_frames(len(clips[position]))]
            targets[position, : len(frames)], mask[position, : len(frames)] = frames, 1
        return Batch(crops, torch.tensor([speaker for *_, speaker in rows]), targets, mask)

    def compute_means(self) -> tuple[Tensor, Tensor]:
        """Return the mean (height, width) crop and the mean (80,) Mel frame."""
        crop, frame = (
            sum((cache[i].read(row).mean(0) for i, row, _ in self._rows), torch.zeros(()))
            / len(self)
            for cache in (self._crops, self._targets)
        )
        return crop.view(self._crop_shape), frame


class LipToSpeechModule(Course):
    """Trains `network`. Validation gives its `loss`, and the `mse` of its own Mel frames."""

    def __init__(
        self,
        network: LipNetwork,
        train_set: ExampleSet,
        val_set: ExampleSet,
        recipe: LipToSpeechRecipe,
        device: torch.device,
    ) -> None:
        self.model = self._network = network.to(device)
        self.optimizer = torch.optim.AdamW(
            network.parameters(), recipe.learning_rate, weight_decay=recipe.weight_decay, fused=True
        )
        self._train_set, self._val_set = train_set, val_set
        self._recipe, self._device = recipe, device
        self._uses_bfloat16 = recipe.precision == "fast" and BFLOAT16 in get_fast_arithmetics(
            device
        )
        self._update_count = recipe.epochs * len(self.batches(0, np.random.default_rng(0)))

    def batches(self, epoch: int, random: np.random.Generator) -> Sequence[Examples]:
        clip_sets = self._train_set.clip_sets
        is_balanced = [clip_set.name in self._recipe.data.balance for clip_set in clip_sets]
        indices = sample_epoch_clips(list(map(len, clip_sets)), is_balanced, random)
        return split_into_batches(indices, self._recipe.batch_size)

    def load_batch(self, examples: Examples, random: np.random.Generator) -> Batch:
        batch = self._train_set.read_batch(examples)
        return self._copy_batch(batch._replace(crops=self._network.augment(batch.crops, random)))

    def loss(self, batch: Batch, /) -> Tensor:
        with self._autocast():
            return self._network.compute_loss(*batch).sum()

    def rate(self, epoch: int, update: int) -> float:
        if self._recipe.schedule == "plateau":  # which the trainer applies
            return self._recipe.learning_rate
        decay = (1 - update / self._update_count) / _DECAY_FRACTION
        return self._recipe.learning_rate * min((update + 1) / _WARMUP_UPDATES, 1, decay)

    def validate(self, epoch: int) -> dict[str, float]:
        sums = torch.zeros(2, device=self._device)
        for indices in split_into_batches(np.arange(len(self._val_set)), self._recipe.batch_size):
            batch = self._copy_batch(self._val_set.read_batch(indices))
            with self._autocast():
                errors = (self._network(batch.crops, batch.speakers) - batch.targets).square()
            sums += torch.stack([self.loss(batch), average_frames(errors, batch.mask).sum()])
        return dict(zip(("loss", "mse"), (sums / len(self._val_set)).tolist(), strict=True))

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, torch.bfloat16, self._uses_bfloat16)

    def _copy_batch(self, batch: Batch) -> Batch:
        return Batch(*(copy_to_device(tensor, self._device) for tensor in batch))
