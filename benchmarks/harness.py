"""Shared benchmark code: the result type, timing, the real data and the peers' environment."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

CHECKOUT = Path(__file__).parents[1]
_PEERS = CHECKOUT / ".peers"
_PEER_PACKAGES = (
    ["torch==2.13.0", "datasets", "librosa", "py7zr", "pythonwrench>=0.3,<0.5", "soundfile"],
    # Their own requirements would pull in a torchaudio that does not import, or torch 1.13.
    ["--no-deps", "aac-datasets==0.7.0", "torchaudio==2.8.0", "torchwrench>=0.7.2,<0.8"],
    ["--no-deps", "conette==0.3.2", "torchlibrosa", "torchoutil==0.3.*"],
)


class BenchmarkUnavailableError(Exception):
    """The benchmark cannot run on this machine."""


@dataclass(frozen=True)
class Result:
    """One row of the output.

    Attributes:
        has_peer: Whether `baseline` is another program that does the same job. If False, it is a
            target, a control or a part of the job, and `ratio` is not a speedup.
    """

    ours: float
    baseline: float
    unit: str
    higher_is_better: bool = False
    details: dict[str, Any] = field(default_factory=dict)
    has_peer: bool = True

    @property
    def ratio(self) -> float:
        return self.ours / self.baseline if self.higher_is_better else self.baseline / self.ours

    def to_dict(self) -> dict[str, Any]:
        results = {"ours": self.ours, "baseline": self.baseline, "ratio": self.ratio}
        return results | {"unit": self.unit, "has_peer": self.has_peer} | self.details

    def __str__(self) -> str:
        if self.has_peer:
            return (
                f"{self.ratio:.2f}x: ours {self.ours:.4g}, baseline {self.baseline:.4g} {self.unit}"
            )
        return f"{self.ours:.4g} {self.unit} (reference: {self.baseline:.4g})"


def format_results(results: dict[str, Result]) -> str:
    """Return the rows that have a peer and then the others, each group under its heading."""
    lines, width = [], max(map(len, results), default=0)
    for heading, has_peer in (("Ratios to a peer", True), ("Without a peer", False)):
        rows = {name: result for name, result in results.items() if result.has_peer == has_peer}
        lines += [heading] * bool(rows)
        for name, result in rows.items():
            lines.append(f"  {name:{width}}  {result}")
            lines += [f"  {'':{width}}  {key}: {value}" for key, value in result.details.items()]
    return "\n".join(lines)


def measure_seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def measure_interleaved(*measurements: Callable[[], float], rounds: int = 5) -> list[float]:
    """Return the median of each measurement. Interleaving cancels drift in the machine's speed."""
    results = [[measure() for measure in measurements] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*results, strict=True)]


def get_real_data_directory() -> Path:
    directory = os.environ.get("AAC_DATASETS_TEST_DATA")
    if not directory:
        raise BenchmarkUnavailableError("it needs real data: set AAC_DATASETS_TEST_DATA")
    return Path(directory).resolve() / "data"


def get_peer_python() -> Path:
    """Return the interpreter of the peers' virtual environment, created on first use."""
    python, marker = _PEERS / "bin" / "python", _PEERS / ".installed"
    if not marker.exists():
        print(f"Installing the peers into {_PEERS} ...", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", _PEERS], check=True)
        for packages in _PEER_PACKAGES:
            install = [python, "-m", "pip", "install", "--quiet", *packages]
            subprocess.run(install, check=True, stdout=sys.stderr)
        # Built for another torch. Without them, torchaudio falls back on soundfile.
        for package in ("torchaudio", "torio"):
            for library in _PEERS.glob(f"lib/*/site-packages/{package}/**/*.so"):
                library.unlink()
        marker.touch()
    return python


def get_environment(program: Path | str) -> dict[str, str]:
    """Return the environment for `program`. A peer gets no PYTHONPATH: 0.7 has our import name."""
    is_peer = Path(program).is_relative_to(_PEERS)
    return {
        key: value for key, value in os.environ.items() if not (is_peer and key == "PYTHONPATH")
    }


def run_script(python: Path | str, script: str, *arguments: object) -> Any:
    """Run a program in a fresh process, and return the JSON on its last line of output."""
    command = [str(python), "-W", "ignore", "-c", script, *map(str, arguments)]
    environment = get_environment(python)
    result = subprocess.run(command, capture_output=True, text=True, check=False, env=environment)
    if result.returncode:
        raise RuntimeError(f"{python} failed:\n{result.stderr}")
    return json.loads(result.stdout.splitlines()[-1])
