import json
import math
import threading
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from aac_datasets.base.environment import is_rank_zero_process
from aac_datasets.base.errors import AacDatasetsError, DataError, MissingDataError, UsageError
from aac_datasets.training import (
    LoopSettings,
    Ranks,
    RunFolder,
    fit,
    joined_ranks,
    start_run,
)
from aac_datasets.training.errors import DivergedError
from aac_datasets.training.module import (
    compute_cosine_decay,
    compute_inverse_sqrt_decay,
)
from tests.support.torchrun import run_with_torchrun
from tests.support.waiting import wait_until
from tests.training.courses import LoadingRegression, Regression


def train(path, course, **options):
    settings = LoopSettings(**{"epochs": 5, "seed": 1} | options)
    with start_run(path, "test", asdict(settings), {}, Ranks()) as run:
        return fit(course, run, settings, Ranks())


def read_log_without_seconds(path):
    return [row | {"seconds": 0} for row in RunFolder.open(path).log()]


@pytest.mark.parametrize("fail_at", [2, 5, 11, 20])
def test_fit_resumes_exactly_after_interrupt(tmp_path, fail_at):
    uninterrupted, resumed = Regression(), Regression()
    train(tmp_path / "uninterrupted", uninterrupted, average=3)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "interrupted", Regression(fail_at=fail_at), average=3)
    with pytest.raises(MissingDataError, match="has not finished"):
        _ = RunFolder.open(tmp_path / "interrupted").weights_path
    train(tmp_path / "interrupted", resumed, average=3)
    assert resumed.loss_call_count == uninterrupted.loss_call_count - fail_at + 1
    assert torch.equal(resumed.get_weights(), uninterrupted.get_weights())
    assert read_log_without_seconds(tmp_path / "interrupted") == read_log_without_seconds(
        tmp_path / "uninterrupted"
    )
    assert not (tmp_path / "interrupted/checkpoints").exists()


def test_fit_keeps_updates_when_validation_fails(tmp_path):
    with pytest.raises(IndexError):
        train(tmp_path, Regression(scores=[3, 2]))
    resumed = Regression(scores=[3, 2, 1, 4, 5])
    assert train(tmp_path, resumed).best_epochs == [3]
    assert resumed.loss_call_count == 2 * 4


def test_fit_only_loads_weights_of_finished_run(tmp_path):
    first, second = Regression(), Regression()
    assert train(tmp_path, first) == train(tmp_path, second)
    assert second.loss_call_count == 0
    assert torch.equal(first.get_weights(), second.get_weights())


def test_fit_depends_on_seed_and_preserves_global_rng(tmp_path):
    state, courses = torch.get_rng_state(), [Regression() for _ in range(3)]
    for index, (course, seed) in enumerate(zip(courses, [1, 1, 2], strict=True)):
        train(tmp_path / str(index), course, seed=seed)
    assert torch.equal(courses[0].get_weights(), courses[1].get_weights())
    assert not torch.equal(courses[0].get_weights(), courses[2].get_weights())
    assert torch.equal(state, torch.get_rng_state())


def test_fit_accumulation_matches_larger_batch(tmp_path):
    large, small = Regression(batch_size=12, dropout=0), Regression(batch_size=3, dropout=0)
    train(tmp_path / "large", large)
    train(tmp_path / "small", small, accumulation=4)
    torch.testing.assert_close(small.get_weights(), large.get_weights())


def test_fit_clips_gradients(tmp_path):
    course = Regression()
    train(tmp_path, course, epochs=1, clip_norm=0.01)
    norm = torch.cat([p.grad.flatten() for p in course.model.parameters()]).norm()
    assert norm == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize("seconds", ["0", "60"])
@pytest.mark.parametrize(("higher", "best"), [(False, [2, 5]), (True, [4, 1])])
def test_fit_averages_best_checkpoints(tmp_path, monkeypatch, seconds, higher, best):
    monkeypatch.setenv("AAC_DATASETS_CHECKPOINT_SECONDS", seconds)
    course = Regression(scores=[3, 1, float("nan"), 4, 2])
    assert train(tmp_path, course, average=2, higher_is_better=higher).best_epochs == best
    torch.testing.assert_close(
        course.get_weights(), sum(course.validated_weights[n - 1] for n in best) / 2
    )


def test_fit_translates_out_of_memory_and_saves(tmp_path):
    with pytest.raises(AacDatasetsError, match="smaller batch_size"):
        train(tmp_path, Regression(fail_at=5, failure=torch.OutOfMemoryError))
    train(tmp_path, resumed := Regression())
    assert resumed.loss_call_count == 16


def test_joined_ranks_ignores_incomplete_environment(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("RANK", "2")
    with joined_ranks("cpu") as ranks:
        assert (ranks, is_rank_zero_process()) == (Ranks(), True)


def test_fit_counts_patience_at_validations(tmp_path):
    course = Regression(scores=[1] * 5)
    assert train(tmp_path, course, patience=1, validate_every=2).epochs == 4


def test_fit_stops_early_and_validates_last_epoch(tmp_path):
    outcome = train(tmp_path / "a", Regression(scores=[3, 1, 1, 2, 0]), patience=2)
    assert (outcome.epochs, outcome.best_epochs) == (4, [2])
    train(tmp_path / "b", Regression(), validate_every=2)
    assert [
        row["epoch"] for row in read_log_without_seconds(tmp_path / "b") if "val_loss" in row
    ] == [
        2,
        4,
        5,
    ]


def test_fit_logs_non_finite_loss_and_saves_no_weights(tmp_path):
    with pytest.raises(DivergedError, match="Lower the learning rate"):
        train(tmp_path, Regression(peak_rate=1e30))
    assert not list(tmp_path.rglob("*.safetensors"))
    (row,) = RunFolder.open(tmp_path).log()
    assert (row["epoch"], math.isfinite(row["train_loss"])) == (1, False)


def test_fit_writes_tensorboard_log(tmp_path):
    train(tmp_path, Regression(scores=[5, 4, 3, 2, 1]), tensorboard=True)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("val_loss")
    assert [(event.step, event.value) for event in events] == [(n, 6 - n) for n in range(1, 6)]


def test_start_run_refuses_other_run_or_files(tmp_path):
    train(tmp_path / "run", Regression())
    with pytest.raises(UsageError, match="epochs was 5 and is now 6"):
        train(tmp_path / "run", Regression(), epochs=6)
    assert RunFolder.open(tmp_path / "run").settings["epochs"] == 5
    with pytest.raises(UsageError, match="not a run, and is not empty"):
        train(tmp_path, Regression())
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_run_reports_damaged_checkpoint_and_newer_format(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, Regression(fail_at=7))
    state = tmp_path / "checkpoints/resume.safetensors"
    state.write_bytes(state.read_bytes()[:-9])
    with pytest.raises(DataError, match=r"resume\.safetensors is missing or damaged"):
        train(tmp_path, Regression())
    description = tmp_path / "run.json"
    description.write_text(json.dumps(json.loads(description.read_text()) | {"format_version": 2}))
    with pytest.raises(DataError, match="Upgrade"):
        RunFolder.open(tmp_path)


def test_learning_rate_schedules_match_formulas():
    assert [compute_cosine_decay(k, 4) for k in (0, 2)] == pytest.approx([1, 0.5])
    assert [compute_inverse_sqrt_decay(n, 4) for n in (0, 1, 3, 15)] == [0.25, 0.5, 1, 0.5]


@pytest.mark.parametrize("accumulation", [1, 3])
def test_fit_result_is_independent_of_prefetching(tmp_path, accumulation):
    courses = [LoadingRegression(prefetch_batches) for prefetch_batches in (0, 1, 9)]
    for index, course in enumerate(courses):
        train(tmp_path / str(index), course, accumulation=accumulation)
        assert torch.equal(course.get_weights(), courses[0].get_weights())
        assert len(set(course.random_numbers)) == 20  # a separate stream for every batch
    assert courses[0].loader_threads == {threading.current_thread()}
    assert threading.current_thread() not in courses[1].loader_threads


def test_fit_loads_ahead_across_epoch_boundary(tmp_path):
    class WaitingRegression(LoadingRegression):
        def validate(self, epoch):
            wait_until(lambda: len(self.random_numbers) == min(4 * (epoch + 1) + 2, 20))
            return super().validate(epoch)

    assert train(tmp_path, WaitingRegression(2)).epochs == 5


@pytest.mark.parametrize(
    ("options", "error"),
    [({"fail_at": 7}, KeyboardInterrupt), ({"fail_loading_at": 7}, DataError)],
)
def test_fit_with_prefetching_resumes_exactly_after_error(tmp_path, options, error):
    failing, resumed = LoadingRegression(2, **options), LoadingRegression(2)
    with pytest.raises(error):
        train(tmp_path / "interrupted", failing)
    assert not any(thread.is_alive() for thread in failing.loader_threads)
    train(tmp_path / "interrupted", resumed)
    train(tmp_path / "uninterrupted", uninterrupted := LoadingRegression(0))
    assert resumed.loss_call_count == 20 - 6
    assert torch.equal(resumed.get_weights(), uninterrupted.get_weights())


def test_fit_ignores_loading_error_beyond_early_stop(tmp_path):
    course = LoadingRegression(2, fail_loading_at=9, scores=[1] * 5)
    assert train(tmp_path, course, patience=1).epochs == 2


def test_fit_resumes_batch_norm_exactly_within_update(tmp_path):
    with pytest.raises(KeyboardInterrupt):  # after the first forward pass of the second update
        train(tmp_path / "interrupted", Regression(batch_norm=True, fail_at=4), accumulation=2)
    resumed, uninterrupted = Regression(batch_norm=True), Regression(batch_norm=True)
    train(tmp_path / "interrupted", resumed, accumulation=2)
    train(tmp_path / "uninterrupted", uninterrupted, accumulation=2)
    expected = uninterrupted.model.state_dict()
    torch.testing.assert_close(resumed.model.state_dict(), expected, rtol=0, atol=0)


def test_fit_keeps_learning_rate_ratio_of_parameter_groups(tmp_path):
    course, rates = Regression(fail_at=3), []
    first_layer, *_, last_layer = course.model
    groups = [{"params": first_layer.parameters(), "lr": 0.1}, {"params": last_layer.parameters()}]
    course.optimizer = torch.optim.SGD(groups, lr=0.4)
    course.optimizer.register_step_pre_hook(
        lambda optimizer, *_: rates.append([group["lr"] for group in optimizer.param_groups])
    )
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, course, epochs=1)
    train(tmp_path, course, epochs=1)
    np.testing.assert_allclose(rates, [[0.0125 / n, 0.05 / n] for n in range(1, 5)])


def test_fit_synchronizes_buffers_across_ranks(tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    process = run_with_torchrun(tmp_path, module="tests.training.courses")
    assert process.returncode == 0, process.stderr
    first, second = json.loads((tmp_path / "running_means.json").read_text())
    assert first == second
    assert first[0] != first[1]


def test_fit_reduces_rate_on_plateau_across_resume(tmp_path):
    scores, options = [3, 4, 4, 2, 4, 4, 4], {"epochs": 7, "plateau_patience": 1}
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, Regression(scores=scores, fail_at=18), **options)
    train(tmp_path, Regression(scores=scores), **options)
    factors = [row["rate"] * row["updates"] / 0.05 for row in RunFolder.open(tmp_path).log()]
    assert factors == pytest.approx([1, 1, 1, 0.2, 0.2, 0.2, 0.04])
