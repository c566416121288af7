"""Every command and main Python entry point, on a generated input and on one ten times as large.

The figure is the largest factor by which any of them slows down; the baseline is 10, which is
linear. Times are CPU times, over all threads and child processes, once imports are done.
`python -m benchmarks.entry_points WORD ...` runs the cases whose names contain one of the words.
"""

import gc
import io
import os
import shutil
import sys
import tempfile
import time
from contextlib import chdir, redirect_stdout
from pathlib import Path
from unittest import mock

from benchmarks.entry_cases import data, lists, models  # noqa: F401 (they fill CASES)
from benchmarks.entry_cases.inputs import CASES, Case
from benchmarks.harness import Result, format_results
from tests.support.corpora import Publisher
from tests.support.mirror import Mirror

_GROWTH = 10
_MIN_SECONDS = 0.1  # shorter times are mostly noise


def _get_cpu_seconds() -> float:
    children = os.times()
    return time.process_time() + children.children_user + children.children_system


def _measure(case: Case, size: int, directory: Path) -> float:
    directory.mkdir()
    with Mirror() as mirror, chdir(directory), redirect_stdout(io.StringIO()):
        environment = {
            "AAC_DATASETS_MIRROR": mirror.url,
            "AAC_DATASETS_MANIFESTS": str(directory / "manifests"),
            "AAC_DATASETS_CACHE_DIR": str(directory / "user-cache"),
            "AAC_DATASETS_ROOT": str(directory / "data"),
        }
        with mock.patch.dict(os.environ, environment):
            workload = case.prepare(size, Publisher(mirror, directory / "manifests"))
            gc.collect()
            start = _get_cpu_seconds()
            workload()
            seconds = _get_cpu_seconds() - start
    shutil.rmtree(directory)
    return seconds


def run(scratch: Path, name_filters: tuple[str, ...] = ("",)) -> Result:
    details, worst = {}, 0.0
    for case in CASES:
        if any(word in case.name for word in name_filters):
            sizes = (case.warm_up, case.size, _GROWTH * case.size)
            _, small, large = (_measure(case, size, scratch / "case") for size in sizes)
            worst = max(worst, large / max(small, _MIN_SECONDS))
            details[case.name] = (
                f"{case.size:,} {case.unit}: {small:.2f} s; ten times: {large:.2f} s"
            )
            print(f"{case.name}: {details[case.name]}", file=sys.stderr)
    return Result(
        worst, _GROWTH, "times the time for ten times the input", details=details, has_peer=False
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="aac-benchmark-") as temporary:
        print(format_results({"entry_points": run(Path(temporary), tuple(sys.argv[1:]) or ("",))}))
