"""Worker threads that run torch, and that Ctrl-C does not wait for."""

import atexit
import os
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TypeVar

import torch

TaskT = TypeVar("TaskT")
ResultT = TypeVar("ResultT")

_POLL_SECONDS = 0.5
_STOP_TIMEOUT_SECONDS = 1.0
_MAX_QUEUED_BATCHES = 64  # when the caller is this far behind, the workers block


@contextmanager
def run_workers(
    process: Callable[[Iterator[TaskT], threading.Event], Iterator[list[ResultT]]],
    tasks: Sequence[TaskT],
    worker_count: int,
    threads_per_worker: int,
) -> Iterator[Iterator[list[ResultT]]]:
    """Run `process` in `worker_count` threads, which take `tasks` from one shared queue.

    The context's value yields the workers' lists of results, and an empty list after every
    `_POLL_SECONDS` without one.

    Exiting the context sets the event that `process` receives, and joins the threads. After a
    KeyboardInterrupt it waits `_STOP_TIMEOUT_SECONDS` at most, because a worker may be blocked in
    a read or in the encoder.
    """
    stop, pending, original_thread_count = threading.Event(), deque(tasks), torch.get_num_threads()
    # A worker's final message is None or its exception. It follows the worker's results, so an
    # error discards no finished clip.
    messages: queue.Queue[list[ResultT] | BaseException | None]
    messages = queue.Queue(_MAX_QUEUED_BATCHES)

    def iter_tasks() -> Iterator[TaskT]:
        with suppress(IndexError):
            while not stop.is_set():
                yield pending.popleft()

    def send_message(message: list[ResultT] | BaseException | None) -> None:
        while not stop.is_set():
            with suppress(queue.Full):
                messages.put(message, timeout=_POLL_SECONDS)
                return

    def run_worker() -> None:
        try:
            torch.set_num_threads(threads_per_worker)
            for results in process(iter_tasks(), stop):
                send_message(results)
        except BaseException as error:
            send_message(error)
        else:
            send_message(None)

    def iter_results() -> Iterator[list[ResultT]]:
        running_count = worker_count
        while running_count:
            try:
                message = messages.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                message = []
            if isinstance(message, BaseException):
                raise message
            running_count -= message is None
            yield message or []

    threads = [
        threading.Thread(target=run_worker, name="embed", daemon=True) for _ in range(worker_count)
    ]
    try:
        for thread in threads:
            thread.start()
        yield iter_results()
    except KeyboardInterrupt:
        stop.set()
        _abandon_threads(threads)
        threads = []
        raise
    finally:
        stop.set()
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join()
        torch.set_num_threads(original_thread_count)  # new threads inherit the workers' setting


def _abandon_threads(threads: list[threading.Thread]) -> None:
    """Join `threads` with a timeout, and keep those still running from delaying the exit."""

    def exit_if_running() -> None:
        # Finalizing the interpreter while a thread is inside torch aborts the process.
        if any(thread.is_alive() for thread in threads):
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(130)

    atexit.register(exit_if_running)
    deadline = time.monotonic() + _STOP_TIMEOUT_SECONDS
    for thread in filter(threading.Thread.is_alive, threads):
        thread.join(max(0, deadline - time.monotonic()))
