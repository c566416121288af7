"""Merged passes: after a failure on any rank, the update is repeated from its start."""

from unittest import mock

import numpy as np
import pytest
import torch

from aac_datasets.training import LoopSettings, Ranks, fit, start_run
from aac_datasets.training.checkpoints import TrainerState
from aac_datasets.training.errors import OutOfMemoryError
from tests.training.courses import Regression


class MergingRegression(Regression):
    """Four batches of five, with batch norm. A pass of over `max_examples` runs out of memory."""

    def __init__(self, max_examples):
        super().__init__(batch_size=5, batch_norm=True)
        self.max_examples = max_examples

    def load_batch(self, examples, random):
        return random.permutation(examples)

    def merge_batches(self, batches):
        return np.concatenate(batches)

    def loss(self, examples):
        loss = super().loss(examples)
        if len(examples) > self.max_examples:
            raise torch.OutOfMemoryError("out of memory")
        return loss


def train(directory, course, merges=True):
    with (
        mock.patch("aac_datasets.training.trainer.should_merge_batches", return_value=merges),
        start_run(directory, "test", {}, {}, Ranks()) as run,
    ):
        fit(course, run, LoopSettings(2, 0, accumulation=4, show_progress=False), Ranks())
    return course.model.state_dict()


def test_fit_after_failed_passes_equals_unmerged_run(tmp_path):
    expected = train(tmp_path / "unmerged", MergingRegression(20), merges=False)
    actual = train(tmp_path / "merged", course := MergingRegression(5))
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
    assert course.loss_call_count == 2 + 8  # passes of four and of two batches fail, once each


def test_fit_splits_pass_if_another_rank_fails(tmp_path):
    expected, course = train(tmp_path / "own", MergingRegression(10)), MergingRegression(20)

    def gather(ranks, value):
        return [value, course.loss_call_count == 1]  # the other rank fails in the first pass

    with mock.patch.object(Ranks, "gather", gather):
        actual = train(tmp_path / "other", course)
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_fit_raises_if_one_batch_does_not_fit(tmp_path):
    with pytest.raises(OutOfMemoryError, match="smaller batch_size"):
        train(tmp_path, MergingRegression(4))


def test_trainer_state_without_pass_size_keeps_separate_passes():
    content = TrainerState().to_dict()
    del content["max_batches_per_pass"]
    assert TrainerState.from_dict(content).max_batches_per_pass == 1
