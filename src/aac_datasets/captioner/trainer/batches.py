"""The captioner's batches: the frames of clips, and the token ids of their captions."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from aac_datasets.captioner.batch import Batch
from aac_datasets.captioner.model import Model
from aac_datasets.captioner.vocabulary import EOS
from aac_datasets.nn.packing import concat_ranges
from aac_datasets.recipes.data import ClipSet
from aac_datasets.recipes.frames import FrameLoader, Indices, MemoryBudget


class BatchLoader(FrameLoader):
    """Loads batches from `clip_sets`. Clip and caption indices count through all the sets.

    Attributes:
        tasks: Each clip's task.
        target_counts: (captions,) number of tokens to predict, including eos.
    """

    def __init__(self, clip_sets: Sequence[ClipSet], model: Model, budget: MemoryBudget) -> None:
        super().__init__(clip_sets, budget)
        self.tasks = [task for clip_set in clip_sets for task in clip_set.tasks]
        captions = [texts for clip_set in clip_sets for texts in clip_set.captions]
        sequences = [
            [model.get_start_id(task), *model.vocabulary.encode(text), EOS]
            for task, texts in zip(self.tasks, captions, strict=True)
            for text in texts
        ]
        self.target_counts = np.array([len(sequence) - 1 for sequence in sequences], np.int64)
        self._token_ids = np.array([token for ids in sequences for token in ids], np.int64)
        self._token_offsets = (self.target_counts + 1).cumsum() - (self.target_counts + 1)

    def load_batch(self, clips: Indices, captions: Indices) -> Batch:
        """Return the batch that pairs `clips[i]` with `captions[i]`, sorted by clip index."""
        order = np.argsort(clips, kind="stable")
        return Batch(*self.load_frames(clips[order]), self._pad_tokens(captions[order]))

    def load_batch_with_all_captions(self, clips: Indices) -> Batch:
        """Return the batch of the ascending `clips`, each with all of its captions."""
        counts = self.caption_counts[clips]
        tokens = self._pad_tokens(concat_ranges(self.caption_offsets[clips], counts))
        return Batch(*self.load_frames(clips), tokens, torch.from_numpy(counts))

    def _pad_tokens(self, captions: Indices) -> Tensor:
        """Return the (captions, longest) token ids, padded with zeros."""
        lengths = self.target_counts[captions] + 1
        tokens = np.zeros((len(captions), lengths.max()), np.int64)
        is_token = np.arange(lengths.max()) < lengths[:, None]
        tokens[is_token] = self._token_ids[concat_ranges(self._token_offsets[captions], lengths)]
        return torch.from_numpy(tokens)
