"""Find and run yt-dlp and ffmpeg. A timeout or Ctrl-C kills the entire process group."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from typing import IO, NamedTuple

from aac_datasets.base.environment import PathLike, resolve_ffmpeg, resolve_ytdlp
from aac_datasets.base.errors import UsageError
from aac_datasets.fetch.retry import CancelledError
from aac_datasets.fetch.youtube.errors import Failure, VideoError

_POLL_SECONDS = 0.1


class Deadline:
    """A timeout, in seconds from construction, that the event `cancel` can end early."""

    def __init__(self, timeout: float, cancel: threading.Event | None = None) -> None:
        self._timeout = timeout
        self._end_time = time.monotonic() + timeout
        self._cancel = cancel or threading.Event()

    def raise_if_expired(self, waiting_for: str) -> None:
        if self._cancel.is_set():
            raise CancelledError
        if time.monotonic() >= self._end_time:
            message = f"timed out after {self._timeout:g} s, waiting for {waiting_for}"
            raise VideoError(Failure.OTHER, message)

    def sleep(self, seconds: float, waiting_for: str) -> None:
        self._cancel.wait(min(seconds, self._end_time - time.monotonic()))
        self.raise_if_expired(waiting_for)


class ProcessResult(NamedTuple):
    returncode: int
    stdout: bytes
    stderr: str


def find_ffmpeg(path: PathLike | None) -> str:
    """Return the ffmpeg program: `path`, else the environment's, else the one on PATH."""
    program = resolve_ffmpeg(path)
    if not shutil.which(program):
        raise UsageError(
            f"This job needs ffmpeg, and {program!r} was not found. Install it, "
            "or set its path with --ffmpeg-path or AAC_DATASETS_FFMPEG_PATH."
        )
    return program


def find_ytdlp(path: PathLike | None) -> list[str]:
    """Return the yt-dlp command: the user's path, else the installed module, else PATH's."""
    if not path and not os.environ.get("AAC_DATASETS_YTDLP_PATH") and find_spec("yt_dlp"):
        return [sys.executable, "-P", "-m", "yt_dlp"]  # -P: no imports from the working directory
    program = resolve_ytdlp(path)
    if not shutil.which(program):
        raise UsageError(
            f"Fetching audio from YouTube needs yt-dlp, from the extra `youtube`, and {program!r} "
            'was not found. In a clone of aac_datasets, run: pip install ".[youtube]". Or set the '
            "path with --ytdlp-path or AAC_DATASETS_YTDLP_PATH."
        )
    return [program]


def run_program(
    name: str,
    command: Sequence[str],
    deadline: Deadline,
    env: Mapping[str, str] | None = None,
    has_failed: Callable[[str], bool] | None = None,
) -> ProcessResult:
    """Run a subprocess and capture its output.

    Args:
        name: Names the program in the timeout message.
        command: The program and its arguments.
        deadline: When it expires, the process is killed and VideoError is raised.
        env: The environment. None inherits this process's.
        has_failed: Polled with the stderr so far. If it returns True, the process is killed.
    """
    deadline.raise_if_expired(name)
    # A new session lets its children be killed with it, and keeps Ctrl-C from reaching it, so an
    # interrupt is never recorded as a failed video.
    with subprocess.Popen(
        command,
        bufsize=0,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=env,
        start_new_session=True,
    ) as process:
        try:
            # Not `communicate`, whose TimeoutExpired carries no partial output on Windows.
            stdout, stderr = _PipeReader(process.stdout), _PipeReader(process.stderr)
            while not _wait_for_exit(process, stdout, stderr):
                if has_failed and has_failed(stderr.get_bytes().decode(errors="replace")):
                    _kill_process_group(process)
                deadline.raise_if_expired(name)
            log_text = stderr.get_bytes().decode(errors="replace")
            return ProcessResult(process.returncode, stdout.get_bytes(), log_text)
        except BaseException:
            _kill_process_group(process)
            raise


class _PipeReader(threading.Thread):
    """Drains a pipe from construction to its end of file."""

    def __init__(self, pipe: IO[bytes] | None) -> None:
        super().__init__(daemon=True)
        self._pipe = pipe
        self._chunks: list[bytes] = []
        self.start()

    def run(self) -> None:
        with suppress(OSError, ValueError):  # the pipe is closed after a kill
            while self._pipe and (chunk := self._pipe.read(2**16)):
                self._chunks.append(chunk)

    def get_bytes(self) -> bytes:
        """Return what has been read so far."""
        return b"".join(self._chunks.copy())


def _wait_for_exit(process: "subprocess.Popen[bytes]", *readers: _PipeReader) -> bool:
    """Wait one poll interval. True once the process has exited and its pipes are drained."""
    for reader in readers:
        reader.join(_POLL_SECONDS)
        if reader.is_alive():
            return False
    with suppress(subprocess.TimeoutExpired):
        process.wait(_POLL_SECONDS)
    return process.returncode is not None


def _kill_process_group(process: "subprocess.Popen[bytes]") -> None:
    if sys.platform == "win32":
        process.kill()
    else:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
