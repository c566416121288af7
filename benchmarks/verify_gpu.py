"""Test and measure the GPU paths, with synthetic data and weights, in under eight minutes."""

import argparse
import json
import os
import re
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch._dynamo  # every optimizer imports it; here it is imported once for all measurements

from aac_datasets.base.environment import get_cpu_count
from benchmarks import embed_gpu, train_gpu
from benchmarks.gpu_session import Row, Session

_TIME_LIMIT_SECONDS = 455
_TESTS_TIMEOUT_SECONDS = 120
_MAX_LISTED_FAILURES = 12


class _OutcomeRecorder:
    """A pytest plugin that counts the outcomes, and keeps the reason for each failure."""

    def __init__(self) -> None:
        self.counts, self.failures = Counter(), []

    def pytest_runtest_logreport(self, report) -> None:
        if report.when == "call" or not report.passed:
            self.counts[report.outcome] += 1
        if report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            reason = crash.message if crash else report.longreprtext.strip().splitlines()[-1]
            self.failures.append(f"{report.nodeid}: {' '.join(reason.split())[:200]}")

    pytest_collectreport = pytest_runtest_logreport


def _run_tests(is_small: bool) -> Row:
    """Run the tests marked `gpu`. Other test files may need packages that are not installed."""
    paths = [
        str(path)
        for path in sorted(Path("tests").rglob("test_graphs.py" if is_small else "test_*.py"))
        if re.search("accelerator|(cuda|each|each_real)_device", path.read_text())
    ]
    os.environ.pop("CI", None)  # a test that lacks real data or a program is skipped
    os.environ["OMP_NUM_THREADS"] = "2"
    options = ["-q", "--tb=short", "-m", "gpu and not live", "--continue-on-collection-errors"]
    if not is_small:
        options += ["--numprocesses", str(max(1, min(8, get_cpu_count() // 2)))]
    recorder = _OutcomeRecorder()
    descriptor, log_path = tempfile.mkstemp(".log", "aac-verify-gpu-tests-")
    for stream in sys.stdout, sys.stderr:
        os.dup2(descriptor, stream.fileno())
    status = pytest.main([*options, *paths], [recorder])
    if not status:
        Path(log_path).unlink()
    failures = recorder.failures[:_MAX_LISTED_FAILURES]
    details = {"failed": len(recorder.failures), "exit_status": int(status), "log": log_path}
    return dict(recorder.counts) | (details | {"failures": failures} if status else {})


def _measure_tests(session: Session) -> None:
    session.measure("tests", _TESTS_TIMEOUT_SECONDS, _run_tests, session.is_small)


def _describe_machine(device: str) -> Row:
    name = torch.cuda.get_device_name() if device == "cuda" else "cpu, at a small size"
    return {"device": name, "torch": str(torch.__version__), "cores": get_cpu_count()}


PARTS = {"tests": _measure_tests, "embed_gpu": embed_gpu.measure, "train_gpu": train_gpu.measure}


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/verify-gpu", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--json", action="store_true")
    parser.add_argument(
        "--device", choices=("cuda", "cpu"), default="cuda", help="cpu runs at a small size"
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="aac-verify-gpu-") as scratch:
        os.environ["AAC_DATASETS_CACHE_DIR"] = f"{scratch}/user-cache"
        deadline = time.monotonic() + _TIME_LIMIT_SECONDS
        output = sys.stderr if args.json else sys.stdout
        session = Session(args.device, Path(scratch), deadline, output)
        # A forked process cannot use CUDA if one of the imports has initialized the driver.
        for session.start_method in ("fork", "spawn"):
            if "failed" not in session.measure("machine", 60, _describe_machine, args.device):
                break
        else:
            print(f"{sys.executable} finds no CUDA GPU. Set PYTHON to another.", file=sys.stderr)
            return 1
        for part in args.only:
            PARTS[part](session)
    if args.json:
        print(json.dumps(session.rows, indent=2))
    return int(any("failed" in row for row in session.rows.values()))


if __name__ == "__main__":
    raise SystemExit(main())
