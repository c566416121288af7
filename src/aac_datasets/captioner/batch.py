"""The network's input: a `Batch` as users build it, and the `PackedBatch` that a device gets."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from aac_datasets.base.errors import UsageError
from aac_datasets.captioner.vocabulary import PAD
from aac_datasets.nn.augmentation import Mixup, sample_spec_augment
from aac_datasets.nn.packing import PackedSize


@dataclass(frozen=True)
class Batch:
    """Frame embeddings and their captions.

    Only `frames` should be on the network's device. With the other tensors on the CPU, a training
    step needs no device synchronization.

    Attributes:
        frames: (total frames, dim), the clips concatenated.
        frame_lengths: (clips,) frame count of each clip.
        tokens: (captions, max length): the start token, the words, EOS, then PAD.
        caption_counts: (clips,) number of captions of each clip, at least 1. None means 1 each.
    """

    frames: Tensor
    frame_lengths: Tensor
    tokens: Tensor
    caption_counts: Tensor | None = None

    @classmethod
    def of(cls, clips: Sequence[Tensor], captions: Sequence[Sequence[int]]) -> Self:
        """Collate (frames, dim) `clips` and the token ids of `captions`, from start to EOS."""
        tokens = pad_sequence([torch.tensor(ids) for ids in captions], batch_first=True)
        return cls(torch.cat(list(clips)), torch.tensor([len(clip) for clip in clips]), tokens)

    @property
    def target_counts(self) -> Tensor:
        """(captions,) number of target tokens of each caption: its words and EOS."""
        return (self.tokens[:, 1:] != PAD).sum(1).cpu()

    @property
    def targets(self) -> Tensor:
        """(target_counts.sum(),) the target tokens of all captions, concatenated."""
        shifted = self.tokens[:, 1:].cpu()
        return shifted.masked_select(torch.arange(shifted.shape[1]) < self.target_counts[:, None])


class PackedBatch(NamedTuple):
    """One or more batches, with their sampled augmentation and the size of every packing.

    That is all the work of the host. The forward pass only launches kernels whose shapes these
    fields decide, so a CUDA graph can replay it.

    Attributes:
        frames: (frame_size.row_count, dim), the clips concatenated, then zeros.
        frame_lengths: (clips,) frame count of each clip.
        frame_size: The size of `frames`.
        tokens: (captions, token_size.max_length + 1), as in `Batch`.
        target_counts: (captions,) number of target tokens of each caption.
        targets: (token_size.row_count,) the target tokens concatenated, then PAD.
        token_size: The size of the decoder's input.
        query_lengths: (clips,) total `target_counts` of each clip, if it may have several captions.
        query_size: The size of the decoder's input grouped by clip, with `query_lengths`.
        masked_intervals: The result of `sample_spec_augment`, or None.
        mixup: The partner and weight of each clip, or None.
        mixed_size: The size of the frames after `mixup`.
    """

    frames: Tensor
    frame_lengths: Tensor
    frame_size: PackedSize
    tokens: Tensor
    target_counts: Tensor
    targets: Tensor
    token_size: PackedSize
    query_lengths: Tensor | None
    query_size: PackedSize | None
    masked_intervals: Tensor | None
    mixup: Mixup | None
    mixed_size: PackedSize | None


def pack_batches(
    batches: Sequence[Batch],
    mixup_alpha: float = 0.0,
    spec_augment: bool = False,
    round_for: torch.device | None = None,
) -> PackedBatch:
    """Merge `batches`. Each is augmented as if it were alone, so the summed loss is the same.

    Args:
        batches: Their frames are on one device.
        mixup_alpha: Beta parameter for mixing frames and input tokens. 0 disables mixup.
        spec_augment: Whether to mask intervals of frames and of channels.
        round_for: The device for which sizes are rounded up. None keeps them exact.
    """
    intervals, mixups = [], []
    for batch in batches:
        if spec_augment:
            intervals.append(sample_spec_augment(batch.frame_lengths, batch.frames.shape[1]))
        if mixup_alpha:
            mixups.append(Mixup.sample(len(batch.frame_lengths), mixup_alpha))
    mixup = Mixup.concat(mixups) if mixups else None
    lengths = torch.cat([batch.frame_lengths for batch in batches])
    frame_size = PackedSize.measure(lengths, round_for)
    frames = [batch.frames for batch in batches]
    if surplus := frame_size.row_count - sum(map(len, frames)):
        frames.append(frames[0].new_zeros(surplus, frames[0].shape[1]))

    target_counts = torch.cat([batch.target_counts for batch in batches])
    query_lengths = _count_targets_per_clip(batches)
    if query_lengths is not None and mixup:
        raise UsageError("Mixup takes one caption for each clip.")
    token_size = PackedSize.measure(target_counts, round_for if query_lengths is None else None)
    width = token_size.max_length + 1
    tokens = torch.cat([pad(b.tokens.cpu(), (0, width - b.tokens.shape[1])) for b in batches])
    targets = Batch(frames[0], lengths, tokens).targets
    return PackedBatch(
        frames=torch.cat(frames) if len(frames) > 1 else frames[0],
        frame_lengths=lengths,
        frame_size=frame_size,
        tokens=tokens,
        target_counts=target_counts,
        targets=pad(targets, (0, token_size.row_count - len(targets)), value=PAD),
        token_size=token_size,
        query_lengths=query_lengths,
        query_size=None if query_lengths is None else PackedSize.measure(query_lengths),
        masked_intervals=torch.cat(intervals) if intervals else None,
        mixup=mixup,
        mixed_size=PackedSize.measure(mixup.mix_lengths(lengths), round_for) if mixup else None,
    )


def _count_targets_per_clip(batches: Sequence[Batch]) -> Tensor | None:
    """Return (clips,) counts, or None if no batch has `caption_counts`."""
    if all(batch.caption_counts is None for batch in batches):
        return None
    totals = []
    for batch in batches:
        counts = batch.target_counts
        if batch.caption_counts is not None:
            ends = counts.cumsum(0)[batch.caption_counts.cumsum(0) - 1]
            counts = ends.diff(prepend=ends.new_zeros(1))
        totals.append(counts)
    return torch.cat(totals)
