"""Apply a function to many items in worker threads or worker processes."""

import functools
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from contextvars import copy_context
from typing import Any, TypeVar

from tqdm import tqdm

from aac_datasets.base.environment import get_cpu_count
from aac_datasets.base.progress import create_progress_bar

Item = TypeVar("Item")
Result = TypeVar("Result")

_MAX_DEFAULT_THREADS = 8  # more threads contend for the interpreter lock
_PARENT_POLL_SECONDS = 0.5


def map_parallel(
    function: Callable[[Item], Result],
    items: Sequence[Item],
    num_workers: int | None = None,
    description: str | None = None,
    cancel: threading.Event | None = None,
    *,
    wait_on_interrupt: bool = True,
) -> list[Result]:
    """Return `function(item)` for each item, in order, computed in threads.

    The first exception is raised once the running calls have returned; no further item starts.

    Args:
        function: Called with one item, in a copy of the caller's context variables.
        items: Started in this order.
        num_workers: Number of threads. The default is the number of usable cores, up to 8.
        description: Label of a progress bar. None shows no bar.
        cancel: Set on an exception or an interrupt, so that `function` can poll it and return
            early. If the caller sets it, the items that have not started are omitted.
        wait_on_interrupt: If False, Ctrl-C does not wait for the running calls. Use it only for
            a `function` that writes nothing.
    """
    results = {}
    completed = iter_in_threads(function, items, num_workers, cancel, wait_on_interrupt)
    with (
        create_progress_bar(description or "", len(items), show=description is not None) as bar,
        closing(completed),
    ):
        for index, result in completed:
            results[index] = result
            bar.update()
    return [results[index] for index in sorted(results)]


def iter_in_threads(
    function: Callable[[Item], Result],
    items: Sequence[Item],
    num_workers: int | None = None,
    cancel: threading.Event | None = None,
    wait_on_interrupt: bool = True,
) -> Generator[tuple[int, Result], None, None]:
    """Yield (index, result) in order of completion. The arguments are those of `map_parallel`."""
    cancel = cancel or threading.Event()
    pending = deque(enumerate(items))
    completed: queue.SimpleQueue[tuple[int, Result] | None] = queue.SimpleQueue()
    errors: list[BaseException] = []

    def run_worker() -> None:
        try:
            while not cancel.is_set():
                try:
                    index, item = pending.popleft()
                except IndexError:
                    break
                completed.put((index, function(item)))
        except BaseException as error:
            errors.append(error)  # before `cancel` is set, which may cause further errors
            cancel.set()
        finally:
            completed.put(None)

    thread_count = min(num_workers or min(get_cpu_count(), _MAX_DEFAULT_THREADS), len(items))
    threads = [
        threading.Thread(target=copy_context().run, args=[run_worker], daemon=True)
        for _ in range(thread_count)
    ]
    try:
        for thread in threads:
            thread.start()
        for _ in threads:
            yield from iter(completed.get, None)
    except BaseException:
        cancel.set()
        for thread in filter(threading.Thread.is_alive, threads) if wait_on_interrupt else ():
            thread.join()
        raise
    if errors:
        raise errors[0]


def iter_in_processes(
    function: Callable[[Item], Result], items: Sequence[Item], num_workers: int
) -> Iterator[tuple[int, Result]]:
    """Yield (index, result) in order of completion, computed in up to `num_workers` processes.

    With one worker, `function` runs in this process. joblib's processes need no `__main__` guard,
    and share large arrays through a copy-on-write memory map.

    Raises:
        concurrent.futures.BrokenExecutor: A worker process was killed.
    """
    import joblib

    process_count = max(1, min(num_workers, len(items)))
    pool = joblib.Parallel(process_count, mmap_mode="c", return_as="generator_unordered")
    call = joblib.delayed(_call_in_process)
    yield from pool(call(function, item, index, os.getpid()) for index, item in enumerate(items))


def _call_in_process(
    function: Callable[[Any], Result], item: object, index: int, parent_pid: int
) -> tuple[int, Result]:
    if os.getpid() != parent_pid:
        _initialize_process(parent_pid)
    return index, function(item)


@functools.cache
def _initialize_process(parent_pid: int) -> None:
    # tqdm's default lock is a semaphore, which Python reports as leaked if the worker is killed.
    tqdm.set_lock(threading.RLock())

    def exit_with_parent() -> None:
        # A worker would otherwise outlive a killed parent by minutes, and keep its pipes open.
        while os.getppid() == parent_pid:
            time.sleep(_PARENT_POLL_SECONDS)
        os._exit(1)

    if os.name == "posix":
        threading.Thread(target=exit_with_parent, daemon=True).start()
