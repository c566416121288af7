"""A run's directory: its description, lock and epoch log. Imports no torch."""

import json
import math
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from aac_datasets.base.environment import PathLike, check_extra_installed, expand_path
from aac_datasets.base.errors import DataError, MissingDataError, UsageError
from aac_datasets.base.files import acquire_lock, check_output_directory, write_atomically
from aac_datasets.base.tables import read_user_sheet, write_csv
from aac_datasets.base.version import __version__

if TYPE_CHECKING:
    from aac_datasets.training.distributed import Ranks

FORMAT_VERSION = 1
RUN_FILE = "run.json"
WEIGHTS_FILE = "model.safetensors"
OUTCOME_FILE = "training.json"
SCORES_FILE = "scores.json"
LOG_FILE = "log.csv"

_LOG_WRITE_INTERVAL_SECONDS = 2
_MAX_LISTED_CHANGES = 4


@dataclass(frozen=True)
class RunFolder:
    """The directory of one training run.

    Attributes:
        path: The directory.
        kind: Name of the system that the run trains.
        settings: The settings that the run was started with.
        facts: Metadata on which the weights also depend, such as the encoder and data digests.
    """

    path: Path
    kind: str
    settings: dict[str, Any]
    facts: dict[str, Any]

    @classmethod
    def open(cls, path: PathLike, kind: str | None = None) -> Self:
        """Open the existing run at `path`. If `kind` is given, the run must be of that kind."""
        directory = expand_path(path)
        if not is_run_directory(directory):
            patterns = f"*/{RUN_FILE}", f"*=*/seed-*/{RUN_FILE}"  # seeds, or a sweep over settings
            nested = sorted(file.parent for pattern in patterns for file in directory.glob(pattern))
            advice = (
                f"a run inside it, such as {nested[0]}" if nested else "the --out of a training"
            )
            raise MissingDataError(
                f"{directory} is not a run: it has no {RUN_FILE}. Give {advice}."
            )
        content = read_json(directory / RUN_FILE)
        try:
            if content["format_version"] != FORMAT_VERSION:
                raise DataError(
                    f"{directory} is a run of format {content['format_version']}, and this version "
                    f"reads format {FORMAT_VERSION}. Upgrade aac_datasets."
                )
            run = cls(directory, content["kind"], dict(content["settings"]), dict(content["facts"]))
        except (KeyError, TypeError, ValueError):
            raise DataError(
                f"{directory / RUN_FILE} does not describe a run. Restore it."
            ) from None
        if kind not in (None, run.kind):
            raise UsageError(
                f"{directory} is a run of the kind {run.kind}, not {kind}. Choose another."
            )
        return run

    def to_dict(self) -> dict[str, Any]:
        """Return the content of run.json."""
        return {
            "format_version": FORMAT_VERSION,
            "written_by": __version__,
            "kind": self.kind,
            "settings": self.settings,
            "facts": self.facts,
        }

    @property
    def is_trained(self) -> bool:
        """Whether the final weights have been written."""
        return (self.path / OUTCOME_FILE).is_file()

    @property
    def has_diverged(self) -> bool:
        """Whether training stopped at a NaN or infinite loss."""
        last_rows = [] if self.is_trained else self.log()[-1:]
        losses = (row.get(name, 0) for row in last_rows for name in ("train_loss", "val_loss"))
        return not all(map(math.isfinite, losses))

    @property
    def weights_path(self) -> Path:
        """The file of the final weights. Raises `MissingDataError` if training is unfinished."""
        if not self.is_trained:
            raise MissingDataError(
                f"{self.path} has not finished training. Run its command again to finish it."
            )
        return self.path / WEIGHTS_FILE

    def read(self, name: str) -> Any:
        """Return the content of the run's JSON file `name`."""
        return read_json(self.path / name)

    def write(self, name: str, content: Any) -> None:
        """Write `content` atomically to the run's JSON file `name`."""
        write_json(self.path / name, content)

    def scores(self) -> dict[str, Any]:
        """Return the results by test set name. Empty until the run is scored."""
        return dict(self.read(SCORES_FILE)) if (self.path / SCORES_FILE).is_file() else {}

    def log(self) -> list[dict[str, float]]:
        """Return a row per logged epoch. Epochs without validation lack the `val_` keys."""
        if not (self.path / LOG_FILE).is_file():
            return []
        table = read_user_sheet(self.path / LOG_FILE, lambda names: "epoch" in names, "`epoch`")
        try:
            return [
                {name: float(cells[row]) for name, cells in table.columns.items() if cells[row]}
                for row in range(len(table.lines))
            ]
        except ValueError as error:
            raise DataError(f"{table.path} has been edited ({error}). Restore it.") from None


@contextmanager
def start_run(
    path: PathLike,
    kind: str,
    settings: Mapping[str, Any],
    facts: Mapping[str, Any],
    ranks: "Ranks",
    may_change: Collection[str] = (),
) -> Iterator[RunFolder]:
    """Create a run, or resume one that has the same settings and facts, and lock it.

    A second process on the same run waits for the lock.

    Args:
        path: The run's directory. It must be absent, empty, or a matching run.
        kind: Name of the system.
        settings: JSON-serializable settings, which may be nested.
        facts: JSON-serializable metadata on which the weights also depend.
        ranks: From `joined_ranks`. Only rank 0 writes.
        may_change: Dotted keys of settings and facts that have no effect on the weights.
    """
    directory = expand_path(path)
    run = RunFolder(directory, kind, *json.loads(json.dumps([settings, facts])))
    with ExitStack() as stack:

        def lock_and_describe() -> None:
            find_resumable_run(directory, kind, run.settings, may_change)  # before any write
            stack.enter_context(acquire_lock(directory / ".lock"))
            find_resumable_run(directory, kind, run.settings, may_change, run.facts)
            run.write(RUN_FILE, run.to_dict())

        ranks.run_on_rank_zero(lock_and_describe)
        yield run


def find_resumable_run(
    path: PathLike,
    kind: str,
    settings: Mapping[str, Any],
    may_change: Collection[str] = (),
    facts: Mapping[str, Any] | None = None,
) -> RunFolder | None:
    """Return the run at `path`, or None if a new run can start there. Writes nothing.

    The arguments are those of `start_run`. `facts` are compared if they are given.

    Raises:
        UsageError: `path` holds a run of another kind or with other settings, or other files.
    """
    directory = expand_path(path)
    if is_run_directory(directory):
        run = RunFolder.open(directory, kind)
        _check_unchanged(directory, run.settings, settings, may_change)
        if facts is not None:
            _check_unchanged(directory, run.facts, facts, may_change)
        return run
    check_output_directory(directory, "a run")
    return None


def is_run_directory(directory: Path) -> bool:
    """Return whether `directory` has a run.json."""
    return (directory / RUN_FILE).is_file()


def _check_unchanged(
    directory: Path,
    stored: Mapping[str, Any],
    requested: Mapping[str, Any],
    may_change: Collection[str],
) -> None:
    old = dict(iter_flat_items(stored, may_change))
    new = dict(iter_flat_items(json.loads(json.dumps(requested)), may_change))
    changes = [
        f"{key} was {old.get(key)!r} and is now {new.get(key)!r}"
        for key in old | new
        if old.get(key) != new.get(key)
    ]
    if changes:
        raise UsageError(
            f"{directory} holds another run: {'; '.join(changes[:_MAX_LISTED_CHANGES])}. "
            "Repeat its command to resume it, or choose another --out."
        )


def iter_flat_items(
    content: Mapping[str, Any], excluded_keys: Collection[str], prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    """Yield (dotted key, value) for each leaf of `content` that is not under `excluded_keys`."""
    for key, value in content.items():
        if prefix + key in excluded_keys:
            continue
        if isinstance(value, Mapping):
            yield from iter_flat_items(value, excluded_keys, f"{prefix}{key}.")
        else:
            yield prefix + key, value


class EpochLogger:
    """Writes a row per epoch to log.csv, and optionally to TensorBoard.

    Args:
        run_directory: Where to write.
        rows: The epochs that a resumed run has already completed.
        tensorboard: Also write events under `tensorboard/`.
        is_enabled: False on the ranks that write nothing.
    """

    def __init__(
        self,
        run_directory: Path,
        rows: Sequence[Mapping[str, float]],
        tensorboard: bool,
        is_enabled: bool,
    ) -> None:
        self._path, self._rows, self._is_enabled = run_directory / LOG_FILE, list(rows), is_enabled
        self._last_write_time = 0.0
        self._summary_writer: Any = None
        if tensorboard and is_enabled:
            check_tensorboard_installed()
            from torch.utils import tensorboard as torch_tensorboard

            writer_class: Any = torch_tensorboard.SummaryWriter
            # A resumed run repeats the epochs after its checkpoint. Purge their earlier events.
            directory = str(run_directory / "tensorboard")
            self._summary_writer = writer_class(directory, purge_step=len(rows) + 1)

    def append(self, row: Mapping[str, float]) -> None:
        """Log the next epoch. The CSV file is rewritten at most every two seconds."""
        self._rows.append(row)
        if self._summary_writer is not None:
            for name, value in row.items():
                self._summary_writer.add_scalar(name, value, len(self._rows))
        if time.monotonic() - self._last_write_time > _LOG_WRITE_INTERVAL_SECONDS:
            self._write_csv()

    def close(self) -> None:
        """Flush both logs."""
        if self._summary_writer is not None:
            self._summary_writer.close()
        self._write_csv()

    def _write_csv(self) -> None:
        if self._is_enabled and self._rows:
            header = list(dict.fromkeys(name for row in self._rows for name in row))
            cells = ([row.get(name, "") for name in header] for row in self._rows)
            write_csv(self._path, header, cells)
        self._last_write_time = time.monotonic()


def check_tensorboard_installed() -> None:
    """Raise an error that names the extra to install if TensorBoard is missing."""
    check_extra_installed("tensorboard", "A TensorBoard log", "tensorboard")


def read_json(path: Path) -> Any:
    """Return the content of a run's JSON file, or raise an error that names the file."""
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        raise MissingDataError(f"{path} is missing. Copy the entire run directory.") from None
    except (RecursionError, ValueError) as error:
        raise DataError(f"{path} is damaged ({error}). Restore it from a copy.") from None


def write_json(path: Path, content: Any) -> None:
    """Write `content` atomically to `path`, as indented JSON."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
