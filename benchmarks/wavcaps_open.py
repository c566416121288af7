"""Opening all of WavCaps again: 403,050 generated rows in the real schema, with their files."""

import json
import os
import random
import statistics
import sys
from pathlib import Path
from typing import Any

from benchmarks.harness import BenchmarkUnavailableError, Result, get_peer_python, run_script
from tests.support.corpora import WAVCAPS_SOURCES

_ROWS = {"audioset": 108_317, "bbc": 31_201, "freesound": 262_300, "soundbible": 1232}
_SURPLUS = {"soundbible": 88}  # files that the JSON lacks, which 0.7 requires

# The same program runs on both sides. With a number of workers, it reads every row's metadata.
_SCRIPT = """
import json, os, re, sys, time
os.environ["AAC_DATASETS_CACHE_DIR"] = sys.argv[1] + "/cache"
import torch
from aac_datasets import WavCaps

def read_megabytes(field, file="status"):
    return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/" + file).read())[1]) / 1000

before, start = read_megabytes("VmRSS"), time.perf_counter()
sets = [WavCaps(sys.argv[1], name) for name in ("audioset", "bbc", "freesound", "soundbible")]
result = {"seconds": time.perf_counter() - start, "process": read_megabytes("VmHWM")}
result["added"] = result["process"] - before
assert sum(map(len, sets)) == 403_050

def get_private_memory(batch):  # memory that a worker does not share with its parent
    return os.getpid(), read_megabytes("Private_Dirty", "smaps_rollup")

if workers := int(sys.argv[2]):
    for each in sets:
        each.column_names = ["captions", "fname", "id", "description", "author", "href", "tags"]
    dataset = torch.utils.data.ConcatDataset(sets)
    order = torch.randperm(len(dataset)).split(256)
    options = {"num_workers": workers, "collate_fn": get_private_memory}
    batches = (rows.tolist() for rows in order)
    loader = torch.utils.data.DataLoader(dataset, batch_sampler=batches, **options)
    seen = {}
    for worker, size in loader:
        seen.setdefault(worker, []).append(size)
    result["private"] = sum(sizes[-1] for sizes in seen.values()) / workers
    result["grown"] = sum(sizes[-1] - sizes[0] for sizes in seen.values()) / workers
print(json.dumps(result))
"""


def _make_entry(
    subset: str, number: int, generator: random.Random, words: list[str]
) -> dict[str, Any]:
    def make_text(count: int) -> str:
        return " ".join(generator.choices(words, k=count))

    id = {"audioset": f"Y{number:011}.wav", "bbc": f"{number:08}"}.get(subset, str(number))
    entry = {
        "id": id,
        "caption": make_text(8),
        "duration": generator.uniform(1, 99),
        "audio": "wav_path",
    }
    if subset == "audioset":
        return entry
    entry |= {
        "description": make_text(generator.randrange(40)),
        "download_link": f"https://{make_text(9)}",
    }
    if subset == "bbc":
        return entry | {"category": "['Nature']"}
    entry |= {"author": make_text(1), "href": f"/people/{make_text(2)}/sounds/{id}/"}
    if subset == "soundbible":
        return entry | {"title": make_text(3)}
    return entry | {"file_name": f"{make_text(3)}.wav", "tags": generator.choices(words, k=8)}


def _generate_corpus(root: Path) -> None:
    generator = random.Random(0)
    words = [
        "".join(generator.choices("abcdefghij", k=generator.randint(3, 8))) for _ in range(20_000)
    ]
    for subset, count in _ROWS.items():
        source, prefix = WAVCAPS_SOURCES[subset]
        entries = [_make_entry(subset, number, generator, words) for number in range(count)]
        json_path = root / f"WavCaps/json_files/{source}/{prefix}_final.json"
        json_path.parent.mkdir(parents=True)
        json_path.write_text(json.dumps({"num_captions_per_audio": 1, "data": entries}))
        directory = root / "WavCaps/Audio" / source
        directory.mkdir(parents=True)
        ids = [entry["id"].removesuffix(".wav") for entry in entries]
        for id in ids + [f"surplus{n}" for n in range(_SURPLUS.get(subset, 0))]:
            os.close(os.open(f"{directory}/{id}.flac", os.O_CREAT))  # opening reads no audio


def run(scratch: Path) -> Result:
    if sys.platform != "linux":
        raise BenchmarkUnavailableError("it reads memory use from /proc")
    _generate_corpus(scratch)
    pythons = (sys.executable, get_peer_python())
    first = [run_script(python, _SCRIPT, scratch, 0) for python in pythons]
    rounds = [[run_script(python, _SCRIPT, scratch, 0) for python in pythons] for _ in range(3)]

    def get_medians(field: str) -> list[float]:
        return [statistics.median(each[side][field] for each in rounds) for side in (0, 1)]

    details = {
        "first_open_seconds": [round(each["seconds"], 2) for each in first],
        "peak_mb_added_by_opening": list(map(round, get_medians("added"))),
        "peak_mb_of_the_process": list(map(round, get_medians("process"))),
    }
    for workers in (1, 4):
        epochs = [run_script(python, _SCRIPT, scratch, workers) for python in pythons]
        for field in ("private", "grown"):
            details[f"{field}_mb_per_worker_of_{workers}"] = [round(e[field]) for e in epochs]
    ours, peer = get_medians("seconds")
    return Result(ours, peer, "s", details=details | {"pairs_are": "[ours, baseline]"})
