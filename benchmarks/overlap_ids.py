"""AS-AC by the `overlap` command: 2 million AudioSet rows against the real AudioCaps.

No peer has this. The baseline is the pandas script that a user would write for the same file.
"""

import base64
import csv
import os
import random
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import Result, get_real_data_directory, measure_interleaved, measure_seconds
from tests.support.corpora import build_segment_list
from tests.support.real_data import copy_metadata

_UNBALANCED_ROWS = 2_041_789
_PANDAS_SCRIPT = """
import sys, pandas as pd
root = sys.argv[1] + "/AUDIOCAPS"
used = pd.concat(pd.read_csv(f"{root}/csv_files_v1/{s}.csv") for s in ("train", "val", "test"))
segments = pd.concat(
    pd.read_csv(f"{root}/{s}_train_segments.csv", skiprows=3, header=None, skipinitialspace=True)
    for s in ("balanced", "unbalanced")
)
segments[~segments[0].isin(set(used["youtube_id"]))].to_csv(sys.argv[2], index=False, header=False)
"""


def _write_unbalanced(root: Path) -> None:
    videos = set()
    for path in (root / "AUDIOCAPS/csv_files_v1").iterdir():
        with path.open(newline="", encoding="utf-8") as file:
            videos |= {row["youtube_id"] for row in csv.DictReader(file)}
    generator = random.Random(0)
    while len(videos) < _UNBALANCED_ROWS:
        videos.add(base64.urlsafe_b64encode(generator.randbytes(8)).decode()[:11])
    content = build_segment_list(sorted(videos), "/m/09x0r,/m/04rlf")
    (root / "AUDIOCAPS/unbalanced_train_segments.csv").write_bytes(content)


def run(scratch: Path) -> Result:
    root = copy_metadata(get_real_data_directory(), scratch / "root")
    _write_unbalanced(root)
    ours, baseline_path = scratch / "ours.csv", scratch / "baseline.csv"
    overlap = [sys.executable, "-m", "aac_datasets", "overlap", "--root", root]
    overlap += ["audioset:train", "audiocaps"]

    def measure_command(*command: object) -> float:
        environment = os.environ | {"AAC_DATASETS_CACHE_DIR": str(scratch / "cache")}
        arguments = list(map(str, command))
        return measure_seconds(
            lambda: subprocess.run(arguments, check=True, capture_output=True, env=environment)
        )

    with_file, baseline, counts_only = measure_interleaved(
        lambda: measure_command(*overlap, "--kept", ours, "--force"),
        lambda: measure_command(sys.executable, "-c", _PANDAS_SCRIPT, root, baseline_path),
        lambda: measure_command(*overlap),
        rounds=3,
    )
    kept = [line[:11] for line in ours.read_bytes().splitlines()[3:]]
    if kept != [line[:11] for line in baseline_path.read_bytes().splitlines()]:
        raise RuntimeError("the two sides kept different segments")
    details = {"seconds_without_writing": round(counts_only, 2), "segments_kept": len(kept)}
    return Result(with_file, baseline, "s", details=details)
