"""Get the fingerprint of every clip of a table, computing those that the store does not have."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from aac_datasets.audio import iter_mono_blocks
from aac_datasets.audio.versions import is_result_outdated
from aac_datasets.base.errors import AudioError, DataError, UsageError
from aac_datasets.base.files import compute_content_hash, get_file_signature
from aac_datasets.base.parallel import iter_in_processes, iter_in_threads
from aac_datasets.base.progress import create_progress_bar
from aac_datasets.corpora.segments import Segment, get_segments
from aac_datasets.corpora.table import ClipTable
from aac_datasets.overlap.fingerprint import fingerprint_audio
from aac_datasets.overlap.settings import SAMPLE_RATE, Fingerprint
from aac_datasets.overlap.store import FingerprintStore, StoreEntry

log = logging.getLogger(__name__)

T = TypeVar("T")

_MIN_BYTES_PER_WORKER = 2**24  # less audio takes less time than starting a process


@dataclass(frozen=True, eq=False)
class Fingerprints:
    """The fingerprints of a clip table.

    Attributes:
        entries: By row, for each readable clip.
        unreadable: The error message, by row, of each other clip.
        computed: Number of fingerprints that were not in the store.
    """

    entries: dict[int, StoreEntry] = field(repr=False)
    unreadable: dict[int, str] = field(default_factory=dict)
    computed: int = 0

    @property
    def reused(self) -> int:
        return len(self.entries) - self.computed

    @property
    def featureless(self) -> list[int]:
        """The rows that cannot match: silent, too short, or only a tone or an exact repeat."""
        return [row for row, entry in self.entries.items() if not entry.key_count]


class _Task(NamedTuple):
    """A file, or one clip of it, to process in a worker."""

    path: str  # absolute
    size: int  # in bytes
    signature: str  # in the store's format
    segment: Segment | None = None
    stored_seconds: float | None = None  # the duration in the entry of an earlier decoder version


def fingerprint_clips(table: ClipTable, store: Path, workers: int | None = None) -> Fingerprints:
    """Return the fingerprints of the clips of `table`.

    Args:
        table: The clips.
        store: The root directory of a `FingerprintStore`, which any tables may share.
        workers: Number of worker processes. The default is up to one per core.
    """
    if not table.has_audio:
        raise UsageError(f"{table.name} names no audio files. Compare it by id, not by sound.")
    if workers is not None and workers < 1:
        raise UsageError(f"Fingerprinting needs at least one worker, not {workers}.")
    paths = [os.path.abspath(path) for path in table.get_audio_paths()]  # noqa: PTH100
    clips = list(zip(paths, get_segments(table), strict=True))
    job = _Job(FingerprintStore(store), workers)
    try:
        job.identify_files(dict.fromkeys(paths))
        computed_count = job.compute_missing(dict.fromkeys(clips))
    finally:
        job.store.flush()

    entries, unreadable = {}, {}
    for row, (path, segment) in enumerate(clips):
        if message := job.file_errors.get(path) or job.clip_errors.get((path, segment)):
            unreadable[row] = message
        elif entry := job.store.get_entry(job.get_identity(path, segment)):
            entries[row] = entry
        else:
            unreadable[row] = f"The fingerprint of {path} was lost. Check {job.store.directory}."
    result = Fingerprints(entries, unreadable, computed_count)
    log.info("%s: %d fingerprints computed, %d reused", table.name, computed_count, result.reused)
    return result


@dataclass
class _Job:
    """The state of one call of `fingerprint_clips`."""

    store: FingerprintStore
    worker_count: int | None
    files: dict[str, _Task] = field(default_factory=dict)  # by path
    identities: dict[str, str] = field(default_factory=dict)  # by path
    file_errors: dict[str, str] = field(default_factory=dict)  # by path
    clip_errors: dict[tuple[str, Segment | None], str] = field(default_factory=dict)

    def identify_files(self, paths: Iterable[str]) -> None:
        """Find each file's identity: in the store by its signature, or else by hashing it."""
        tasks = []
        for path in paths:
            try:
                self.files[path] = task = _stat_file(path)
            except OSError as error:
                self.file_errors[path] = _format_os_error(path, error)
                continue
            if identity := self.store.get_identity(task.signature):
                self.identities[path] = identity
            else:
                tasks.append(task)
        for task, result in _run_tasks(_compute_identity, tasks, "Hashing", self.worker_count):
            if isinstance(result, AudioError):
                self.file_errors[task.path] = str(result)
            else:
                self.identities[task.path] = result
                self.store.add_identity(task.signature, result)

    def get_identity(self, path: str, segment: Segment | None) -> str:
        """Return the file's identity, followed for a segment by its start and duration."""
        suffix = f"@{segment.start!r}+{segment.duration or ''}" if segment else ""
        return self.identities[path] + suffix

    def compute_missing(self, clips: Iterable[tuple[str, Segment | None]]) -> int:
        """Add the missing fingerprints to the store, and return their number.

        One clip of each identity is decoded. If that fails, the next copy is tried.
        """
        tasks = [
            self.files[path]._replace(segment=segment)
            for path, segment in clips
            if path not in self.file_errors
        ]
        self._revalidate_entries(tasks)
        computed_count = 0
        while missing := self._select_missing(tasks):
            for task, result in _run_tasks(
                _fingerprint_clip, missing, "Fingerprinting", self.worker_count, use_processes=True
            ):
                if isinstance(result, AudioError):
                    self.clip_errors[task.path, task.segment] = str(result)
                else:
                    self.store.add(self.get_identity(task.path, task.segment), result)
                    computed_count += 1
            self.store.flush()
            attempted = set(missing)
            tasks = [task for task in tasks if task not in attempted]
        return computed_count

    def _revalidate_entries(self, tasks: list[_Task]) -> None:
        """Confirm the correct entries of an earlier decoder. The others then count as missing."""
        entries = {
            task._replace(stored_seconds=entry.seconds): entry
            for task in self._select_missing(tasks)
            if (entry := self.store.get_entry(self.get_identity(task.path, task.segment)))
        }
        for task, is_outdated in _run_tasks(
            _is_fingerprint_outdated, list(entries), "Checking fingerprints", self.worker_count
        ):
            if is_outdated is False:  # not True, and not an error
                self.store.confirm(entries[task])

    def _select_missing(self, tasks: list[_Task]) -> list[_Task]:
        """Return a task per identity without a current entry, largest first to balance workers."""
        by_identity = {self.get_identity(task.path, task.segment): task for task in tasks}
        missing = (
            task
            for identity, task in by_identity.items()
            if not ((entry := self.store.get_entry(identity)) and self.store.is_current(entry))
        )
        return sorted(missing, key=lambda task: -task.size)


def _run_tasks(
    function: Callable[[_Task], T],
    tasks: Sequence[_Task],
    description: str,
    worker_count: int | None,
    use_processes: bool = False,
) -> Iterator[tuple[_Task, T | AudioError]]:
    """Yield each task with its result or its error, in order of completion."""
    if not tasks:
        return
    import joblib  # late: a command that only compares lists of clips does not need it

    total_bytes = sum({task.path: task.size for task in tasks}.values())
    worker_count = worker_count or min(joblib.cpu_count(), 1 + total_bytes // _MIN_BYTES_PER_WORKER)
    run = partial(_run_task, function)
    if use_processes:
        results = iter_in_processes(run, tasks, worker_count)
    else:
        results = iter_in_threads(run, tasks, worker_count, wait_on_interrupt=False)
    try:
        with create_progress_bar(description, len(tasks)) as bar:
            for index, result in results:
                yield tasks[index], result
                bar.update()
    except BrokenExecutor:
        raise DataError(
            "A fingerprinting process was killed, perhaps for lack of memory. The finished "
            "fingerprints are stored: run the command again, with fewer workers."
        ) from None


def _run_task(function: Callable[[_Task], T], task: _Task) -> T | AudioError:
    try:
        return function(task)
    except AudioError as error:
        return error
    except UsageError as error:  # a segment that starts after the end of its file
        return AudioError(str(error))
    except OSError as error:
        return AudioError(_format_os_error(task.path, error))


def _stat_file(path: str) -> _Task:
    signature = get_file_signature(path)
    if signature is None:
        raise FileNotFoundError(path)
    text = f"{signature.size}:{signature.mtime_ns}:{signature.ctime_ns}:{path}"
    return _Task(path, signature.size, text)


def _compute_identity(task: _Task) -> str:
    return f"{compute_content_hash(task.path)}-{task.size}"


def _is_fingerprint_outdated(task: _Task) -> bool:
    return is_result_outdated(task.path, task.stored_seconds)


def _fingerprint_clip(task: _Task) -> Fingerprint:
    start, duration = task.segment or (0.0, None)
    fingerprint = fingerprint_audio(
        iter_mono_blocks(task.path, start=start, duration=duration, target_rate=SAMPLE_RATE)
    )
    if _stat_file(task.path).signature != task.signature:
        raise AudioError(f"{task.path} changed while it was read. Run the command again.")
    return fingerprint


def _format_os_error(path: str, error: OSError) -> str:
    if isinstance(error, FileNotFoundError):
        return f"{path} is missing."
    return f"{path} cannot be opened: {error.strerror}."
