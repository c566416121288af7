"""Signal handling: graceful termination under a scheduler, and reliable Ctrl-C."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

# The time between SIGTERM and a forced exit, in which a job can save its state.
_GRACE_SECONDS = 8.0


@contextmanager
def resend_dropped_interrupts() -> Iterator[None]:
    """Resend SIGINT if Python drops `KeyboardInterrupt` in a finalizer or a weakref callback."""
    previous_hook = sys.unraisablehook

    def handle_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
        if unraisable.exc_type is KeyboardInterrupt:
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        else:
            previous_hook(unraisable)

    sys.unraisablehook = handle_unraisable
    try:
        yield
    finally:
        sys.unraisablehook = previous_hook


@contextmanager
def handle_sigterm() -> Iterator[None]:
    """Raise `KeyboardInterrupt` on SIGTERM, with which Slurm and torchrun stop a worker.

    A job that is still running `_GRACE_SECONDS` later, in native code or waiting for a thread,
    exits with status 143. Its files stay valid, as they do after SIGKILL.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with _run_watchdog():
            yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


@contextmanager
def _run_watchdog() -> Iterator[None]:
    """Enforce the timeout by the wakeup descriptor, as Python handlers need the main thread."""
    import socket  # late, like all imports that `--help` does not need

    receiver, sender = socket.socketpair()
    sender.setblocking(False)
    finished = threading.Event()

    def exit_after_sigterm() -> None:
        with receiver:
            while signal_numbers := receiver.recv(64):
                if signal.SIGTERM in signal_numbers and not finished.wait(_GRACE_SECONDS):
                    with suppress(OSError):
                        os.write(2, b"Terminated. Run the same command to resume.\n")
                    os._exit(128 + signal.SIGTERM)

    previous_descriptor = signal.set_wakeup_fd(sender.fileno(), warn_on_full_buffer=False)
    threading.Thread(target=exit_after_sigterm, daemon=True).start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous_descriptor)
        finished.set()
        sender.close()


if sys.platform != "win32":  # a forked worker's signals must not reach the parent's watchdog
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
