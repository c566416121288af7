"""The trainer: `fit` runs a `Course` to its final weights.

Every random number derives from the seed and the position in the run. A run therefore resumes
exactly from any update without storing a generator's state, and prefetching changes no result.
"""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext
from contextvars import copy_context
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from tqdm import tqdm

from aac_datasets.backends.device import (
    allow_tf32,
    fork_rng,
    is_out_of_memory,
    seed_device,
    set_current_device,
)
from aac_datasets.backends.workload import should_merge_batches
from aac_datasets.base.environment import get_env_number
from aac_datasets.base.progress import create_progress_bar
from aac_datasets.training.checkpoints import (
    CheckpointManager,
    ModelBuffers,
    load_trainable_state,
    read_weights,
    write_weights,
)
from aac_datasets.training.distributed import Ranks
from aac_datasets.training.errors import DivergedError, translate_memory_errors
from aac_datasets.training.gradients import GradientComputer, check_training_device
from aac_datasets.training.module import Course, Examples, LoopSettings, is_overridden
from aac_datasets.training.run_directory import OUTCOME_FILE, WEIGHTS_FILE, EpochLogger, RunFolder

log = logging.getLogger(__name__)

# Independent random streams. A changed number would change the result of resuming a stored run.
_SAMPLING_STREAM, _UPDATE_STREAM, _VALIDATION_STREAM, _INIT_STREAM, _LOADING_STREAM = range(5)


@dataclass(frozen=True)
class Outcome:
    """The result of `fit`.

    Attributes:
        epochs: Number of epochs that were run.
        best_epochs: The epochs whose weights were averaged, counted from 1, best first.
        select_by: Name of the validation score that ranked them.
        best_score: That score in the best epoch.
        seconds: Training time, summed over resumptions.
    """

    epochs: int
    best_epochs: list[int]
    select_by: str
    best_score: float
    seconds: float

    def to_dict(self) -> dict[str, Any]:
        """Return the content of training.json."""
        return {
            "epochs": self.epochs,
            "best_epochs": self.best_epochs,
            "select_by": self.select_by,
            "best_score": self.best_score,
            "seconds": self.seconds,
        }

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> Self:
        """Invert `to_dict`."""
        keys = "epochs", "best_epochs", "select_by", "best_score", "seconds"
        return cls(*(content[key] for key in keys))


def fit(course: Course, run: RunFolder, settings: LoopSettings, ranks: Ranks) -> Outcome:
    """Train or resume `run`, unless it is finished, and load its final weights into the model.

    Args:
        course: The model, optimizer, data and loss. The model is left in evaluation mode.
        run: From `start_run`. Receives the checkpoints, the epoch log and the final weights.
        settings: The number of epochs, the seed, and how checkpoints are selected.
        ranks: From `joined_ranks`. Every rank must call `fit`.
    """
    if ranks.run_on_rank_zero(lambda: run.is_trained):
        log.info("%s is already trained. Loading its weights.", run.path)
    else:
        with translate_memory_errors(), fork_rng(ranks.device):
            trainer = _Trainer(course, run, settings, ranks)
            with allow_tf32() if course.allows_tf32 else nullcontext():
                check_training_device(course, ranks.device)
                trainer.train()
    path = run.path / WEIGHTS_FILE
    load_trainable_state(course.model, read_weights(path)[0], path)
    course.model.eval()
    return Outcome.from_dict(run.read(OUTCOME_FILE))


@contextmanager
def fork_seeded_rng(seed: int) -> Iterator[None]:
    """Seed the CPU generator inside the block, so that every rank initializes the same model."""
    cpu = torch.device("cpu")
    with fork_rng(cpu):
        _seed_torch(cpu, seed, _INIT_STREAM)
        yield


def _seed_torch(device: torch.device, *entropy: int) -> None:
    seed_device(device, int(np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0]))


class _Update(NamedTuple):
    """The examples of one optimizer step."""

    batches: list[Examples]  # this rank's non-empty slices
    loss_term_count: float  # over all ranks


class _Trainer:
    def __init__(self, course: Course, run: RunFolder, settings: LoopSettings, ranks: Ranks):
        self._course, self._run, self._settings, self._ranks = course, run, settings, ranks
        self._parameters = [p for p in course.model.parameters() if p.requires_grad]
        self._buffers = ModelBuffers(course.model)
        self._learning_rate_scales = _get_learning_rate_scales(course.optimizer)
        self._checkpoints = CheckpointManager(run.path, course, settings)
        self._state = self._checkpoints.restore()
        # Shared by the training loop and the loader, which may be several short epochs ahead.
        self._get_updates = lru_cache(course.prefetch_batches + 2)(self._plan_updates)
        self._loaded_batches = self._iter_loaded_batches()
        self._gradients = GradientComputer(course, self._parameters, ranks, settings.clip_norm)
        self._merges = should_merge_batches(ranks.device) and is_overridden(course, "merge_batches")
        self._pending_losses: list[torch.Tensor] = []  # on the device, so that no update blocks
        self._is_consistent = True  # False while the weights and `_state` are of different updates
        self._checkpoint_interval = get_env_number("AAC_DATASETS_CHECKPOINT_SECONDS", 60)
        self._last_save_time = self._last_sync_time = time.monotonic()

    def train(self) -> None:
        state, settings, ranks = self._state, self._settings, self._ranks
        ranks.gather(None)  # barrier: rank 0 must not replace a checkpoint that another is reading
        if state.update_count and ranks.is_rank_zero:
            log.info("Resuming %s after %s updates.", self._run.path, f"{state.update_count:,}")
        show_progress = ranks.is_rank_zero and settings.show_progress
        logger = EpochLogger(self._run.path, state.log, settings.tensorboard, ranks.is_rank_zero)
        with (
            closing(logger),
            create_progress_bar("Training", None, "update", show_progress) as bar,
        ):
            try:
                with self._save_on_failure():
                    while not self._is_finished():
                        self._train_epoch(bar)
                        logger.append(self._finish_epoch(bar))
                        self._save_if_due()
            except DivergedError as error:
                logger.append(self._create_log_row(error.log_values))
                raise
            finally:
                self._loaded_batches.close()
                self._gradients.release_graphs()
        ranks.run_on_rank_zero(self._write_final_weights)

    def _is_finished(self) -> bool:
        state, settings = self._state, self._settings
        if settings.patience and state.best_checkpoints:
            last_validated_epoch = state.epoch - state.epoch % settings.validate_every
            if last_validated_epoch - state.best_checkpoints[0][0] >= settings.patience:
                return True
        return state.epoch >= settings.epochs

    def _plan_updates(self, epoch: int) -> list[_Update]:
        """Group the batches of `epoch` into updates, and take this rank's slice of each batch."""
        course, accumulation = self._course, self._settings.accumulation
        random = np.random.default_rng([self._settings.seed, _SAMPLING_STREAM, epoch])
        batches, updates = course.batches(epoch, random), []
        for start in range(0, len(batches), accumulation):
            group = batches[start : start + accumulation]
            slices = (batch[self._ranks.get_rank_slice(len(batch))] for batch in group)
            updates.append(_Update(list(filter(len, slices)), sum(map(course.weight, group))))
        return updates

    def _iter_loaded_batches(self) -> Generator[Any, None, None]:
        """Yield the result of `Course.load_batch` for each remaining batch of the run, in order."""
        course, batches = self._course, self._iter_remaining_batches()
        if not is_overridden(course, "load_batch"):
            yield from (examples for examples, _ in batches)
            return
        calls = (partial(self._load_batch, examples, position) for examples, position in batches)
        if course.prefetch_batches:
            yield from _iter_prefetched(calls, course.prefetch_batches, self._ranks.device)
        else:
            yield from (call() for call in calls)

    def _iter_remaining_batches(self) -> Iterator[tuple[Examples, tuple[int, int, int]]]:
        """Yield (examples, (epoch, update index in the epoch, batch index in the update))."""
        first_update = self._state.epoch_update_count
        for epoch in range(self._state.epoch, self._settings.epochs):
            updates = self._get_updates(epoch)
            for update_index in range(first_update, len(updates)):
                for batch_index, examples in enumerate(updates[update_index].batches):
                    yield examples, (epoch, update_index, batch_index)
            first_update = 0

    def _load_batch(self, examples: Examples, position: tuple[int, int, int]) -> Any:
        entropy = [self._settings.seed, _LOADING_STREAM, *position, self._ranks.rank]
        return self._course.load_batch(examples, np.random.default_rng(entropy))

    def _train_epoch(self, bar: "tqdm[Any]") -> None:
        state, updates = self._state, self._get_updates(self._state.epoch)
        if bar.total is None:
            bar.total = self._settings.epochs * len(updates)
            bar.n = bar.initial = bar.last_print_n = state.update_count
        self._course.model.train()
        for update in updates[state.epoch_update_count :]:
            self._run_update(update)
            bar.update()
            self._save_if_due()

    def _try_compute_gradients(self, update: _Update) -> torch.Tensor | None:
        """Return this rank's summed loss, or None if the update must be retried in less memory."""
        state, ranks, settings = self._state, self._ranks, self._settings
        pass_size = (state.max_batches_per_pass or settings.accumulation) if self._merges else 1
        _seed_torch(ranks.device, settings.seed, _UPDATE_STREAM, state.update_count, ranks.rank)
        loss_sum = None
        try:
            loss_sum = self._gradients.compute_gradients(
                self._loaded_batches, len(update.batches), pass_size, update.loss_term_count
            )
        except RuntimeError as error:
            if not (is_out_of_memory(error) and (pass_size > 1 or self._gradients.uses_graphs)):
                raise
        # All ranks change together, because only the state of rank 0 is saved.
        if not any(ranks.gather(loss_sum is None) if pass_size > 1 else [loss_sum is None]):
            return loss_sum
        if self._gradients.uses_graphs:
            self._release_graph_memory()
        else:
            state.max_batches_per_pass = (pass_size + 1) // 2
            log.info(
                "%s ran out of memory. Continuing with %d batch(es) per pass.",
                *(ranks.device, state.max_batches_per_pass),
            )
        self._buffers.restore_backup()
        self._loaded_batches.close()
        self._loaded_batches = self._iter_loaded_batches()
        return None

    def _release_graph_memory(self) -> None:
        log.info("%s ran out of memory. Continuing without CUDA graphs.", self._ranks.device)
        self._gradients.release_graphs()

    def _run_update(self, update: _Update) -> None:
        """Accumulate the gradients of the batches of `update`, and step the optimizer."""
        course, state, ranks = self._course, self._state, self._ranks
        self._buffers.back_up()
        while (loss_sum := self._try_compute_gradients(update)) is None:
            pass
        loss_sum = ranks.sum_gradients(self._parameters, loss_sum)
        ranks.synchronize_buffers(self._buffers)
        self._gradients.clip_gradients()
        learning_rate, groups = (
            self._get_learning_rate(state.update_count),
            course.optimizer.param_groups,
        )
        for group, scale in zip(groups, self._learning_rate_scales, strict=True):
            group["lr"] = learning_rate * scale
        self._is_consistent = False
        course.optimizer.step()
        self._buffers.discard_backup()
        self._pending_losses.append(loss_sum)
        state.epoch_update_count += 1
        state.update_count += 1
        self._is_consistent = True

    def _get_learning_rate(self, update: int) -> float:
        """Return the course's rate, reduced once for each plateau in the log of earlier epochs."""
        settings, rate = self._settings, self._course.rate(self._state.epoch, update)
        if not settings.plateau_patience:
            return rate
        key, sign = f"val_{settings.select_by}", -1 if settings.higher_is_better else 1
        best_score, stale_count = math.inf, 0
        for score in (sign * row[key] for row in self._state.log if key in row):
            best_score, stale_count = (
                (score, 0) if score < best_score else (best_score, stale_count + 1)
            )
            if stale_count > settings.plateau_patience:
                rate, stale_count = rate * settings.plateau_factor, 0
        return rate

    def _finish_epoch(self, bar: "tqdm[Any]") -> dict[str, float]:
        """Validate if it is due, advance to the next epoch, and return the epoch's log row."""
        state, settings = self._state, self._settings
        epoch_count = state.epoch + 1
        is_due = epoch_count % settings.validate_every == 0 or epoch_count == settings.epochs
        try:  # the host prepares validation while the device finishes the updates
            scores = self._validate() if is_due else {}
        finally:  # a diverged training loss takes precedence over an error that it causes
            self._sync_loss()
        row = self._create_log_row({f"val_{name}": score for name, score in scores.items()})
        self._is_consistent = False
        state.epoch, state.epoch_update_count, state.loss_sum = epoch_count, 0, 0
        state.log.append(row)
        if scores:
            score = scores[settings.select_by]
            self._checkpoints.update_best(state, score, keep_weights=self._ranks.is_rank_zero)
        self._is_consistent = True
        if scores:
            omitted = "updates", "rate", "seconds"
            bar.set_postfix({key: row[key] for key in row if key not in omitted}, refresh=False)
        return row

    def _validate(self) -> dict[str, float]:
        try:
            return self._compute_validation_scores()
        except RuntimeError as error:  # validation cannot reuse the memory that graphs reserve
            if not (is_out_of_memory(error) and self._gradients.uses_graphs):
                raise
        self._release_graph_memory()
        return self._compute_validation_scores()

    def _compute_validation_scores(self) -> dict[str, float]:
        _seed_torch(self._ranks.device, self._settings.seed, _VALIDATION_STREAM, self._state.epoch)
        self._course.model.eval()
        with torch.no_grad():
            scores = self._course.validate(self._state.epoch)
        return self._ranks.gather({name: float(score) for name, score in scores.items()})[0]

    def _create_log_row(self, values: Mapping[str, float]) -> dict[str, float]:
        """Return the current epoch's row of log.csv, with the columns `values` added."""
        state = self._state
        loss_term_count = sum(update.loss_term_count for update in self._get_updates(state.epoch))
        return {
            "epoch": state.epoch + 1,
            "updates": state.update_count,
            "rate": self._get_learning_rate(state.update_count - 1),
            "train_loss": state.loss_sum / loss_term_count,
            **values,
            "seconds": round(state.seconds, 2),
        }

    def _sync_loss(self) -> None:
        """Add the pending losses and the elapsed time to the state. Waits for the device."""
        state, now = self._state, time.monotonic()
        state.seconds += now - self._last_sync_time
        self._last_sync_time = now
        losses, self._pending_losses = self._pending_losses, []
        for loss in torch.stack(losses).tolist() if losses else ():
            state.loss_sum += loss
        if not math.isfinite(state.loss_sum):
            raise DivergedError.from_loss(state.loss_sum, state.epoch)

    @contextmanager
    def _save_on_failure(self) -> Iterator[None]:
        """Save the last completed update on Ctrl-C, SIGTERM or any error except divergence."""
        try:
            yield
        except DivergedError:
            raise
        except BaseException:
            if self._is_consistent and self._state.update_count:
                self._buffers.restore_backup()  # undo the unfinished update's forward passes
                self._save()
            raise

    def _save_if_due(self) -> None:
        if time.monotonic() - self._last_save_time >= self._checkpoint_interval:
            try:
                self._save()
            except DivergedError:
                # Ranks save by their own clocks. They must raise together, at the epoch's end.
                if self._ranks.size == 1:
                    raise

    def _save(self) -> None:
        self._sync_loss()
        if self._ranks.is_rank_zero:
            self._checkpoints.save(self._state)
        self._last_save_time = time.monotonic()

    def _write_final_weights(self) -> None:
        state, select_by = self._state, self._settings.select_by
        if not state.best_checkpoints:
            raise DivergedError(
                f"val_{select_by} was NaN in every validated epoch, so no checkpoint can be "
                "selected. Check the validation data, or lower the learning rate."
            )
        write_weights(self._run.path / WEIGHTS_FILE, self._checkpoints.average_best(state))
        epochs, scores = zip(*state.best_checkpoints, strict=True)
        outcome = Outcome(state.epoch, list(epochs), select_by, scores[0], round(state.seconds, 2))
        self._run.write(OUTCOME_FILE, outcome.to_dict())
        self._checkpoints.remove()


def _get_learning_rate_scales(optimizer: torch.optim.Optimizer) -> list[float]:
    """Return each parameter group's initial learning rate as a fraction of the highest."""
    rates = [float(group.setdefault("initial_lr", group["lr"])) for group in optimizer.param_groups]
    return [rate / max(rates) if max(rates) else 1.0 for rate in rates]


def _iter_prefetched(
    calls: Iterable[Callable[[], Any]], depth: int, device: torch.device
) -> Iterator[Any]:
    """Yield the result of each call, while a thread runs up to `depth` further calls.

    Exceptions are raised in call order. Closing the iterator waits for the running call.
    """
    executor = ThreadPoolExecutor(1, "prefetch", partial(set_current_device, device))
    context, pending = copy_context(), deque[Future[Any]]()
    try:
        for call in calls:
            pending.append(executor.submit(context.run, call))
            if len(pending) > depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        executor.shutdown(cancel_futures=True)
