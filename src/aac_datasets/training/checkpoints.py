"""Weight files, the state from which a run resumes, and its best checkpoints."""

import json
import math
import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from aac_datasets.base.errors import DataError
from aac_datasets.base.files import write_atomically
from aac_datasets.encoders.checkpoints import validate_state_dict
from aac_datasets.training.module import Course, LoopSettings

StateDict = dict[str, Tensor]


@dataclass
class TrainerState:
    """The position of a run, which a checkpoint stores with the weights and the optimizer state."""

    epoch: int = 0  # in progress, counted from 0
    epoch_update_count: int = 0  # completed in that epoch
    update_count: int = 0  # completed in the run
    loss_sum: float = 0  # over the epoch's completed updates
    seconds: float = 0
    log: list[dict[str, float]] = field(default_factory=list)  # a row per completed epoch
    # (epoch counted from 1, score), best first
    best_checkpoints: list[tuple[int, float]] = field(default_factory=list)
    # 0 until a pass runs out of memory. It decides the dropout masks, so resuming needs it.
    max_batches_per_pass: int = 0

    def to_dict(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "epoch_updates": self.epoch_update_count,
            "updates": self.update_count,
            "loss_sum": self.loss_sum,
            "seconds": self.seconds,
            "log": self.log,
            "best": self.best_checkpoints,
            "max_batches_per_pass": self.max_batches_per_pass,
        }

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> Self:
        return cls(
            epoch=content["epoch"],
            epoch_update_count=content["epoch_updates"],
            update_count=content["updates"],
            loss_sum=content["loss_sum"],
            seconds=content["seconds"],
            log=content["log"],
            best_checkpoints=[(epoch, score) for epoch, score in content["best"]],
            max_batches_per_pass=content.get("max_batches_per_pass", 1),  # as before the key
        )


class CheckpointManager:
    """The `checkpoints/` directory of a run.

    The weights of a new best epoch stay in memory until the next `save`, because a later epoch
    usually replaces them first.
    """

    def __init__(self, run_directory: Path, course: Course, settings: LoopSettings) -> None:
        self._course, self._settings = course, settings
        self._directory = run_directory / "checkpoints"
        self._resume_path = self._directory / "resume.safetensors"
        self._unsaved_weights: dict[int, StateDict] = {}  # by epoch

    def restore(self) -> TrainerState:
        """Load the last checkpoint, if any, into the model and the optimizer. Return its state."""
        if not self._resume_path.exists():
            return TrainerState()
        tensors, metadata = read_weights(self._resume_path)
        weights: StateDict = {}
        optimizer_state: dict[int, StateDict] = defaultdict(dict)
        for key, tensor in tensors.items():
            prefix, _, name = key.partition("/")  # "model", or a parameter's index
            (weights if prefix == "model" else optimizer_state[int(prefix)])[name] = tensor
        load_trainable_state(self._course.model, weights, self._resume_path)
        optimizer = self._course.optimizer
        optimizer.load_state_dict(optimizer.state_dict() | {"state": dict(optimizer_state)})
        return TrainerState.from_dict(metadata)

    def save(self, state: TrainerState) -> None:
        """Write the best weights, then the resume file, then delete the files it does not need.

        In this order, a kill at any point leaves a resume file with all of its best checkpoints.
        """
        for epoch, weights in self._unsaved_weights.items():
            write_weights(self._get_epoch_path(epoch), weights)
        self._unsaved_weights.clear()
        state_dicts = {"model": get_trainable_state(self._course.model)}
        state_dicts |= self._course.optimizer.state_dict()["state"]
        tensors = {
            f"{prefix}/{name}": tensor
            for prefix, state_dict in state_dicts.items()
            for name, tensor in state_dict.items()
        }
        write_weights(self._resume_path, tensors, state.to_dict())
        best_paths = {self._get_epoch_path(epoch) for epoch, _ in state.best_checkpoints}
        paths = {*self._directory.glob("*.safetensors"), *self._directory.glob(".*.tmp")}
        for path in paths - best_paths - {self._resume_path}:
            path.unlink()

    def update_best(self, state: TrainerState, score: float, keep_weights: bool) -> None:
        """Rank the epoch that has just ended by `score`. The earlier epoch wins a tie."""
        if math.isnan(score):
            return
        ranked = [*state.best_checkpoints, (state.epoch, score)]
        ranked.sort(key=lambda entry: entry[1], reverse=self._settings.higher_is_better)
        state.best_checkpoints = ranked[: self._settings.average]
        best_epochs = {epoch for epoch, _ in state.best_checkpoints}
        for epoch in self._unsaved_weights.keys() - best_epochs:
            del self._unsaved_weights[epoch]
        if keep_weights and state.epoch in best_epochs:
            weights = get_trainable_state(self._course.model)
            self._unsaved_weights[state.epoch] = {name: t.clone() for name, t in weights.items()}

    def average_best(self, state: TrainerState) -> StateDict:
        """Return the mean of the best checkpoints. Integer tensors are those of the best one."""
        mean: StateDict = {}
        # A running mean, because all checkpoints together may not fit in memory.
        for count, (epoch, _) in enumerate(state.best_checkpoints, 1):
            path = self._get_epoch_path(epoch)
            for name, tensor in (self._unsaved_weights.get(epoch) or read_weights(path)[0]).items():
                if name not in mean:
                    mean[name] = tensor.to("cpu", copy=True)
                elif tensor.is_floating_point():
                    mean[name].lerp_(tensor.cpu(), 1 / count)
        return mean

    def remove(self) -> None:
        """Delete the directory."""
        shutil.rmtree(self._directory, ignore_errors=True)

    def _get_epoch_path(self, epoch: int) -> Path:
        return self._directory / f"epoch-{epoch}.safetensors"


class ModelBuffers:
    """A model's persistent buffers, which a forward pass may change, as BatchNorm's does."""

    def __init__(self, model: nn.Module) -> None:
        persistent_names = model.state_dict().keys()
        paths = (n.rpartition(".") for n, _ in model.named_buffers() if n in persistent_names)
        # Looked up on each use, because a module may replace a buffer instead of changing it.
        self._attributes = [(model.get_submodule(parent), name) for parent, _, name in paths]
        self._backup: list[Tensor] = []

    def __iter__(self) -> Iterator[Tensor]:
        return (getattr(module, name) for module, name in self._attributes)

    def back_up(self) -> None:
        """Copy the current values, for `restore_backup`."""
        self._backup = [buffer.clone() for buffer in self]

    def discard_backup(self) -> None:
        self._backup = []

    def restore_backup(self) -> None:
        """Restore the values of the last `back_up`, unless they were discarded."""
        for buffer, value in zip(self, self._backup, strict=False):
            buffer.copy_(value)


def get_trainable_state(model: nn.Module) -> StateDict:
    """Return the persistent buffers and the parameters that require gradients, tied ones once."""
    names = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    names |= {name for name, _ in model.named_buffers()}
    return {name: tensor for name, tensor in model.state_dict().items() if name in names}


def load_trainable_state(model: nn.Module, weights: Mapping[str, Tensor], source: Path) -> None:
    """Copy `weights`, read from `source`, into `model`. All names and shapes must match."""
    targets = get_trainable_state(model)
    problem, advice = f"{source} does not fit this model", "Check that it belongs to this run."
    validate_state_dict(weights, targets, problem, advice, check_finite=False)
    for name, target in targets.items():
        target.copy_(weights[name])


def write_weights(path: Path, weights: Mapping[str, Tensor], metadata: Any = None) -> None:
    """Write `weights` and JSON-serializable `metadata` atomically to a safetensors file."""
    cpu_weights = {name: tensor.detach().cpu().contiguous() for name, tensor in weights.items()}
    with write_atomically(path) as temporary_path:
        temporary_path.touch()
        default_mode = temporary_path.stat().st_mode
        try:
            save_file(cpu_weights, temporary_path, {"note": json.dumps(metadata)})
        except SafetensorError as error:
            raise OSError(f"{path} could not be written ({error}). Is the disk full?") from None
        temporary_path.chmod(default_mode)  # safetensors may ignore the umask and use 0o600


def read_weights(path: Path) -> tuple[StateDict, Any]:
    """Return the CPU tensors and the metadata of a file of `write_weights`."""
    try:
        with safe_open(path, "pt") as file:
            names = file.keys()
            weights = {name: file.get_tensor(name).clone() for name in names}
            return weights, json.loads((file.metadata() or {}).get("note", "null"))
    except (SafetensorError, FileNotFoundError) as error:
        raise DataError(
            f"{path} is missing or damaged ({error}). Restore it, or train into another --out."
        ) from None
