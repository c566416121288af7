"""Shared code of the GPU benchmarks: isolated measurements, their rows, and profiles."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.harness import CHECKOUT, BenchmarkUnavailableError, Result

Row = dict[str, Any]
_PROFILE_ROW_COUNT = 6


@dataclass
class Session:
    """Runs each measurement in a forked process, so that none can warm up or break another.

    This process must therefore start neither CUDA nor torch's threads.

    Attributes:
        device: `cuda`, or `cpu` for a check of the code at a small size.
        scratch: A directory for the data.
        deadline: The `time.monotonic` after which nothing runs.
        output: Receives each row as text when it is recorded.
        rows: The results so far, by name. A row with the key `failed` is a failure.
        start_method: Of `multiprocessing`. Forking saves the imports of each measurement.
    """

    device: str
    scratch: Path
    deadline: float
    output: TextIO
    rows: dict[str, Row] = field(default_factory=dict)
    start_method: str = "fork"

    @property
    def is_small(self) -> bool:
        return self.device == "cpu"

    @property
    def remaining_seconds(self) -> float:
        return self.deadline - time.monotonic()

    def measure(self, name: str, timeout: float, function: Callable[..., Row], *arguments) -> Row:
        """Run `function(*arguments)` for at most `timeout` seconds, and record its row."""
        if self.remaining_seconds < 5:
            return self.record(name, {"skipped": "the time limit was reached"})
        context = multiprocessing.get_context(self.start_method)
        receiver, sender = context.Pipe(duplex=False)
        process = context.Process(target=_run_child, args=(sender, function, arguments))
        process.start()
        sender.close()
        timeout = min(timeout, self.remaining_seconds)
        try:
            has_result = receiver.poll(timeout)
            row = receiver.recv() if has_result else {"failed": f"timeout after {timeout:.0f} s"}
        except EOFError:
            row = {"failed": "the process died"}
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with its workers
            process.join()
        return self.record(name, row)

    def record(self, name: str, row: Row) -> Row:
        self.rows[name] = row
        print(format_rows({name: row}), file=self.output, flush=True)
        return row


def _run_child(sender, function: Callable[..., Row], arguments: tuple) -> None:
    os.setsid()
    os.dup2(2, 1)  # stdout is for the table
    try:
        row = function(*arguments)
    except Exception as error:
        traceback.print_exc()
        frame = traceback.extract_tb(error.__traceback__)[-1]
        message = " ".join(str(error).split())[:300]
        row = {"failed": f"{type(error).__name__}: {message} ({frame.filename}:{frame.lineno})"}
    sender.send(row)


def format_rows(rows: dict[str, Row]) -> str:
    """Return a line per row, followed by an indented line for each item of its lists."""
    lines = []
    for name, row in rows.items():
        cells = [
            f"{key} {f'{value:.6g}' if isinstance(value, float) else value}"
            for key, value in row.items()
            if not isinstance(value, list)
        ]
        lines.append(f"{name:32}  {', '.join(cells)}")
        lists = [value for value in row.values() if isinstance(value, list)]
        lines += [f"    {item}" for items in lists for item in items]
    return "\n".join(lines)


def profile_call(function: Callable[[], object], device: str) -> Row:
    """Return the wall time, the kernels' total time and the most expensive kernels of a call."""
    is_cpu = device == "cpu"
    activities = [ProfilerActivity.CPU if is_cpu else ProfilerActivity.CUDA]
    # CUDA kernels are recorded for every thread, and CPU operators only with this option.
    config = torch.profiler._ExperimentalConfig(profile_all_threads=True) if is_cpu else None
    with profile(activities=activities, experimental_config=config, acc_events=True) as trace:
        start = time.perf_counter()
        function()
        seconds = time.perf_counter() - start
    attribute = "self_cpu_time_total" if is_cpu else "self_device_time_total"
    events = [(getattr(e, attribute) / 1e6, e.count, e.key) for e in trace.key_averages()]
    events = sorted((event for event in events if event[0]), reverse=True)
    total = sum(event[0] for event in events)
    top = [
        f"{duration / total:4.0%} {count:6} calls  {name.replace('at::native::', '')[:100]}"
        for duration, count, name in events[:_PROFILE_ROW_COUNT]
    ]
    counts = {"kernel_seconds": round(total, 3), "kernels": sum(event[1] for event in events)}
    return {"seconds": round(seconds, 3), **counts, "top": top}


def initialize_device(device: str) -> None:
    """Create the CUDA context, which neither side of a benchmark is timed for."""
    torch.ones(1, device=device).item()


def run_part(part: str, key: str, unit: str, higher_is_better: bool) -> Result:
    """Run a part of `scripts/verify-gpu`, and return its `key` beside that of its baseline."""
    if not torch.cuda.is_available():
        raise BenchmarkUnavailableError("it needs a CUDA GPU")
    command = [sys.executable, "-m", "benchmarks.verify_gpu", "--json", "--only", part]
    output = subprocess.run(command, cwd=CHECKOUT, stdout=subprocess.PIPE, check=True).stdout
    rows = json.loads(output)
    return Result(rows[part][key], rows[f"{part} baseline"][key], unit, higher_is_better, rows)
