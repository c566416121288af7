"""`ds[i]` on real Clotho audio, with the files in the page cache."""

import sys
from functools import partial
from pathlib import Path

from benchmarks.harness import (
    Result,
    get_peer_python,
    get_real_data_directory,
    measure_interleaved,
    run_script,
)
from tests.support.real_data import build_clotho_csv, read_clotho_clips

# The same program runs on both sides.
_SCRIPT = """
import json, statistics, sys, time
from aac_datasets import Clotho

datasets = [Clotho(sys.argv[1], subset) for subset in ("val", "eval")]
passes = []
for _ in range(21):
    start = time.perf_counter()
    frames = [dataset[i]["audio"].shape[1] for dataset in datasets for i in range(len(dataset))]
    passes.append((time.perf_counter() - start) / len(frames))
assert sum(frames) == int(sys.argv[2])
print(json.dumps(1000 * statistics.median(passes[1:])))
"""


def run(scratch: Path) -> Result:
    data, frames, count = get_real_data_directory(), 0, 0
    csv_directory = scratch / "CLOTHO_v2.1/clotho_csv_files"
    csv_directory.mkdir(parents=True)
    for split in ("validation", "evaluation"):
        clips = read_clotho_clips(data, split)
        for kind in ("captions", "metadata"):
            content = build_clotho_csv(data, kind, split, clips)
            (csv_directory / f"clotho_{kind}_{split}.csv").write_bytes(content)
        audio_directory = scratch / "CLOTHO_v2.1/clotho_audio_files" / split
        audio_directory.mkdir(parents=True)
        for name, content in clips.items():
            (audio_directory / name).write_bytes(content)
            frames, count = frames + (len(content) - 44) // 2, count + 1
    pythons = (sys.executable, get_peer_python())
    ours, peer = measure_interleaved(
        *(partial(run_script, p, _SCRIPT, scratch, frames) for p in pythons)
    )
    return Result(ours, peer, "ms per item", details={"clips": count})
