"""Trains the encoder's last stages together with a system's model, from the audio.

The system needs no change: its clip sets get embeddings that are computed on demand, and its
training module is wrapped. The frozen encoder's cache still provides the clips' hashes and frame
counts, and the statistics for standardization.
"""

import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from aac_datasets.backends.device import copy_to_device, exact_float32
from aac_datasets.backends.precision import BFLOAT16, get_fast_arithmetics
from aac_datasets.base.errors import ComputeError, MissingDataError, UsageError, format_names
from aac_datasets.base.parallel import map_parallel
from aac_datasets.cache.pipeline import read_clip_blocks
from aac_datasets.corpora import ClipTable
from aac_datasets.corpora.segments import Segment, get_segments
from aac_datasets.encoders import Encoder, EncoderIdentity
from aac_datasets.encoders.trainable import TrainableEncoder
from aac_datasets.features.resampling import pad_to_length
from aac_datasets.recipes.data import ClipSet, RunData
from aac_datasets.recipes.frames import ComputedEmbeddings
from aac_datasets.recipes.settings import EncoderTrainingConfig
from aac_datasets.recipes.snapshots import TUNED_PREFIX, save_tuned_encoder
from aac_datasets.training import Course, Ranks, RunFolder
from aac_datasets.training.module import Examples

DataT = TypeVar("DataT", bound=RunData)

_CLIPS_PER_EVALUATION_BATCH = 16
_MAX_MEMOIZED_BYTES = 2**30


class _AudioClip(NamedTuple):
    path: str
    segment: Segment | None


class EncoderTraining:
    """One run's trainable encoder, and the `FrameSource` of its clip sets.

    Args:
        encoder: The pretrained encoder, which is not modified.
        config: The stages, their learning rate and the augmentation.
        ranks: From `joined_ranks`.
    """

    def __init__(self, encoder: Encoder, config: EncoderTrainingConfig, ranks: Ranks) -> None:
        self.trainable = TrainableEncoder(encoder, config.unfrozen_stages)
        self.config, self._encoder, self._ranks = config, encoder, ranks
        if encoder.device != ranks.device:
            raise UsageError(
                f"The encoder is on {encoder.device}, and training on {ranks.device}. Load the "
                "encoder with that device."
            )
        has_bfloat16 = BFLOAT16 in get_fast_arithmetics(ranks.device)
        precision = config.encoder_precision
        self._uses_autocast = has_bfloat16 if precision == "auto" else precision == BFLOAT16
        self.has_changed = False
        self._batch_waveforms: Mapping[_AudioClip, Tensor] = {}
        # Validation reads each clip twice, for its loss and for its predictions.
        self._memoized_frames: dict[_AudioClip, Tensor] = {}
        self._memoized_bytes = 0

    @property
    def parameter_count(self) -> int:
        """The number of the encoder's parameters that are trained."""
        return sum(parameter.numel() for parameter in self.trainable.list_unfrozen_parameters())

    def attach(self, data: DataT) -> DataT:
        """Return `data` with embeddings that this encoder computes."""

        def attach_sets(clip_sets: Sequence[ClipSet]) -> list[ClipSet]:
            return [
                replace(each, embeddings=ComputedEmbeddings.from_cached(each.embeddings, self))
                for each in clip_sets
            ]

        train, val, test = map(attach_sets, (data.train, data.val, data.test))
        return replace(data, train=train, val=val, test=test)

    def start_batch(self, waveforms: Mapping[_AudioClip, Tensor]) -> None:
        """Use `waveforms` for the next gradients, and discard the frames of earlier weights."""
        self.has_changed, self._batch_waveforms = True, waveforms
        self._memoized_frames, self._memoized_bytes = {}, 0

    def finish(self, run: RunFolder, pretrained: EncoderIdentity) -> None:
        """Store the final encoder in `run`. Every rank must call this, after `fit`."""
        self.start_batch({})
        run.facts["encoder"] = self._ranks.run_on_rank_zero(
            lambda: save_tuned_encoder(run, self.trainable, pretrained)
        )

    def load_waveforms(self, clips: Sequence[_AudioClip]) -> list[Tensor]:
        """Decode `clips` in threads, into mono (samples,) tensors at the encoder's rate."""
        encoder = self._encoder

        def load_waveform(clip: _AudioClip) -> Tensor:
            blocks, info = read_clip_blocks(clip.path, clip.segment, encoder.sample_rate)
            samples = torch.cat([torch.zeros(0), *encoder.resample(blocks, info.sample_rate)])
            return pad_to_length(samples, 1)

        return map_parallel(load_waveform, clips)

    def compute_frames(self, table: ClipTable, frame_counts: Sequence[int]) -> Tensor:
        """Return the concatenated frames of `table` on the device, with gradients in a batch."""
        clips, device = _list_audio_clips(table), self._ranks.device
        if torch.is_grad_enabled() and all(clip in self._batch_waveforms for clip in clips):
            with torch.autocast(device.type, torch.bfloat16, enabled=self._uses_autocast):
                outputs = self.trainable([self._batch_waveforms[c] for c in clips])
        else:
            outputs = self._compute_without_gradients(clips)
        for clip, frames, frame_count in zip(clips, outputs, frame_counts, strict=True):
            if len(frames) != frame_count:
                raise ComputeError(
                    f"{clip.path} gives {len(frames):,} frames, and gave {frame_count:,} when the "
                    "run started. Restore the file, and run the same command."
                )
        return torch.cat([copy_to_device(frames, device) for frames in outputs])

    def _compute_without_gradients(self, clips: Sequence[_AudioClip]) -> list[Tensor]:
        """Compute in float32, as `caption` will."""
        memoized = self._memoized_frames
        frames_by_clip = {clip: memoized[clip] for clip in clips if clip in memoized}
        missing = [clip for clip in dict.fromkeys(clips) if clip not in memoized]
        for start in range(0, len(missing), _CLIPS_PER_EVALUATION_BATCH):
            batch = missing[start : start + _CLIPS_PER_EVALUATION_BATCH]
            with torch.no_grad(), exact_float32(self._ranks.device):
                outputs = self.trainable(self.load_waveforms(batch))
            for clip, frames in zip(batch, outputs, strict=True):
                frames_by_clip[clip] = frames
                self._memoized_bytes += frames.nbytes
                if self._memoized_bytes <= _MAX_MEMOIZED_BYTES:
                    memoized[clip] = frames.cpu()
        return [frames_by_clip[clip] for clip in clips]


class EncoderTrainingModule(Course):
    """Adds the encoder's unfrozen parameters to a system's training module.

    Args:
        module: The system's module. The first column of its examples is the clip's index.
        training: The source of the frames of `clip_sets`.
        clip_sets: The training sets.
        peak_learning_rate: Of `module`. The encoder's rate follows the same schedule.
    """

    def __init__(
        self,
        module: Course,
        training: EncoderTraining,
        clip_sets: Sequence[ClipSet],
        peak_learning_rate: float,
    ) -> None:
        self._module, self._training = module, training
        self._clips = [clip for each in clip_sets for clip in _list_audio_clips(each.table)]
        self.model, self.optimizer = module.model, module.optimizer
        self.allows_tf32 = module.allows_tf32
        self.model.add_module(TUNED_PREFIX, training.trainable)
        parameters = training.trainable.list_unfrozen_parameters()
        ratio = training.config.encoder_rate / peak_learning_rate
        self._rate_factor = max(1.0, ratio)  # `rate` is that of the group with the highest
        highest_rate = max(group["lr"] for group in self.optimizer.param_groups)
        self.optimizer.add_param_group(  # a decay would pull the pretrained weights towards zero
            {"params": parameters, "lr": ratio * highest_rate, "weight_decay": 0.0}
        )

    def batches(self, epoch: int, random: np.random.Generator) -> Sequence[Examples]:
        return self._module.batches(epoch, random)

    def load_batch(self, examples: Examples, random: np.random.Generator) -> Any:
        """Decode and augment the audio. The system's batch needs the weights, so it comes later."""
        clips = list(dict.fromkeys(self._clips[index] for index in examples[:, 0]))
        waveforms = {
            clip: torch.from_numpy(self._training.config.augment(waveform.numpy(), random))
            for clip, waveform in zip(clips, self._training.load_waveforms(clips), strict=True)
        }
        return examples, waveforms, random

    def loss(self, batch: Any) -> Tensor:
        examples, waveforms, random = batch
        self._training.start_batch(waveforms)
        module, random = self._module, copy.deepcopy(random)  # a batch may be computed twice
        return module.loss(module.merge_batches([module.load_batch(examples, random)]))

    def weight(self, examples: Examples) -> float:
        return self._module.weight(examples)

    def rate(self, epoch: int, update: int) -> float:
        return self._rate_factor * self._module.rate(epoch, update)

    def validate(self, epoch: int) -> Mapping[str, float]:
        self._training.start_batch({})
        return self._module.validate(epoch)


def check_audio_is_present(data: RunData) -> None:
    """Raise MissingDataError if a clip of `data` is only in the cache."""
    for clip_set in (*data.train, *data.val, *data.test):
        paths = dict.fromkeys(clip_set.table.get_audio_paths())
        if missing := [path for path in paths if not os.path.isfile(path)]:  # noqa: PTH113
            raise MissingDataError(
                f"Training the encoder needs the audio, and {len(missing):,} file(s) of "
                f"{clip_set.name} are missing: {format_names(missing)}. Restore them, or set "
                "unfrozen_stages=0."
            )


def _list_audio_clips(table: ClipTable) -> list[_AudioClip]:
    return list(map(_AudioClip, table.get_audio_paths(), get_segments(table)))
