import os
import signal
import threading
from contextvars import ContextVar

import pytest

from aac_datasets.base.parallel import iter_in_processes, map_parallel

TIMEOUT_SECONDS = 30


def test_map_parallel_returns_results_in_item_order():
    last_finished = threading.Event()

    def square(number):
        if number == 0:
            assert last_finished.wait(TIMEOUT_SECONDS)
        if number == 4:
            last_finished.set()
        return number**2

    assert map_parallel(square, range(5), 2) == [0, 1, 4, 9, 16]
    assert map_parallel(square, []) == []


def test_map_parallel_copies_context_variables():
    variable = ContextVar("variable")
    variable.set("caller")
    assert map_parallel(lambda _: variable.get(), range(3), 2) == ["caller"] * 3


def test_map_parallel_raises_first_error_and_starts_no_further_item():
    cancel, second_started, started = threading.Event(), threading.Event(), []

    def fail(number):
        started.append(number)
        if number == 0:
            assert second_started.wait(TIMEOUT_SECONDS)
            raise IndexError("cause")
        second_started.set()
        assert cancel.wait(TIMEOUT_SECONDS)
        raise ValueError("consequence")

    with pytest.raises(IndexError, match="cause"):
        map_parallel(fail, range(10), 2, cancel=cancel)
    assert sorted(started) == [0, 1]


@pytest.mark.parametrize("wait_on_interrupt", [True, False])
def test_map_parallel_waits_for_running_call_on_interrupt_if_requested(wait_on_interrupt):
    cancel, release, finished = threading.Event(), threading.Event(), []

    def interrupt(number):
        release.wait(0.1)  # lets the caller finish starting this thread
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        (cancel if wait_on_interrupt else release).wait(TIMEOUT_SECONDS)
        finished.append(number)

    with pytest.raises(KeyboardInterrupt):
        map_parallel(interrupt, range(3), 1, cancel=cancel, wait_on_interrupt=wait_on_interrupt)
    assert finished == ([0] if wait_on_interrupt else [])
    release.set()


def test_iter_in_processes_yields_indices_from_other_processes():
    results = dict(iter_in_processes(lambda letter: (letter, os.getpid()), "abc", 2))
    assert [results[index][0] for index in range(3)] == ["a", "b", "c"]
    assert os.getpid() not in {pid for _, pid in results.values()}
