"""`aac-datasets-download --help`, from starting the process to its end."""

import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks.harness import (
    Result,
    get_environment,
    get_peer_python,
    measure_interleaved,
    measure_seconds,
)


def _time_help(python: Path) -> float:
    command = [python.with_name("aac-datasets-download"), "--help"]
    environment = get_environment(python)
    return measure_seconds(
        lambda: subprocess.run(command, check=True, capture_output=True, env=environment)
    )


def run(scratch: Path) -> Result:
    sides = [partial(_time_help, python) for python in (Path(sys.executable), get_peer_python())]
    measure_interleaved(*sides, rounds=1)  # fills the page cache and writes the byte code
    ours, peer = measure_interleaved(*sides)
    return Result(ours, peer, "s")
