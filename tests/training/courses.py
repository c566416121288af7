"""Small courses for the trainer's tests. Under torchrun, this module trains one with BatchNorm."""

import sys
import threading
from pathlib import Path

import torch
from torch import nn

from aac_datasets.base.errors import DataError
from aac_datasets.training import Course, LoopSettings, fit, joined_ranks, start_run
from aac_datasets.training.module import split_into_batches
from aac_datasets.training.trainer import fork_seeded_rng


class Regression(Course):
    """20 examples, without `load_batch`.

    `scores` replaces each epoch's validation loss. Call `fail_at` of `loss` raises `failure`.
    """

    def __init__(
        self,
        batch_size=6,
        dropout=0.3,
        scores=None,
        fail_at=None,
        peak_rate=0.05,
        failure=KeyboardInterrupt,
        batch_norm=False,
    ):
        with fork_seeded_rng(0):
            norm = nn.BatchNorm1d(8) if batch_norm else nn.Identity()
            self.model = nn.Sequential(nn.Linear(4, 8), norm, nn.Dropout(dropout), nn.Linear(8, 1))
            self.inputs = torch.randn(20, 4)
        self.targets = self.inputs.sum(1, keepdim=True)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=True)
        self.batch_size, self.scores, self.peak_rate = batch_size, scores, peak_rate
        self.fail_at, self.failure = fail_at, failure
        self.loss_call_count, self.validated_weights = 0, []

    def batches(self, epoch, random):
        return split_into_batches(random.permutation(20), self.batch_size)

    def loss(self, examples):
        self.loss_call_count += 1
        if self.loss_call_count == self.fail_at:
            raise self.failure
        return (self.model(self.inputs[examples]) - self.targets[examples]).square().sum()

    def rate(self, epoch, update):
        return self.peak_rate / (1 + update)

    def validate(self, epoch):
        self.validated_weights.append(self.get_weights())
        error = (self.model(self.inputs) - self.targets).square().mean()
        return {"loss": error if self.scores is None else self.scores[epoch]}

    def get_weights(self):
        return nn.utils.parameters_to_vector(self.model.parameters()).detach()


class LoadingRegression(Regression):
    """Weights each batch by a number drawn in `load_batch`, whose call `fail_loading_at` raises."""

    def __init__(self, prefetch_batches, fail_loading_at=None, **options):
        super().__init__(**options)
        self.prefetch_batches, self.fail_loading_at = prefetch_batches, fail_loading_at
        self.random_numbers, self.loader_threads = [], set()

    def load_batch(self, examples, random):
        self.loader_threads.add(threading.current_thread())
        self.random_numbers.append(factor := random.random())
        if len(self.random_numbers) == self.fail_loading_at:
            raise DataError("The clip is unreadable.")
        return examples, factor

    def loss(self, batch):
        examples, factor = batch
        return factor * super().loss(examples)


def record_running_means(run_directory):
    """Write the running mean that each rank validates with, by rank and epoch."""
    running_means = []

    class RecordingRegression(Regression):
        def validate(self, epoch):
            running_means.append(self.model[1].running_mean.tolist())
            return super().validate(epoch)

    with joined_ranks("cpu") as ranks, start_run(run_directory, "test", {}, {}, ranks) as run:
        fit(RecordingRegression(batch_size=10, batch_norm=True), run, LoopSettings(2, 0), ranks)
        means_by_rank = ranks.gather(running_means)
        ranks.run_on_rank_zero(lambda: run.write("running_means.json", means_by_rank))


if __name__ == "__main__":
    record_running_means(Path(sys.argv[1]))
