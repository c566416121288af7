"""The embedding job on some real clips, and on ten copies of them.

The baseline is our own rate on the smaller job, so a ratio of 1 is perfect scaling. Each copy is a
separate file, and is hashed, decoded and embedded in full. Each job runs in a fresh process
and is timed from listing the directory to the last shard, after one second of noise. With ConvNeXt
the encoder hides the bookkeeping, so the details repeat this with `logmel` on many short clips.
"""

import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from aac_datasets.corpora.user_data import read_path
from benchmarks.harness import Result, get_real_data_directory, run_script
from tests.support.golden import write_convnext_checkpoint

JOB = """
import json, pathlib, re, sys, time, torch
from aac_datasets.cache import embed
from aac_datasets.encoders import load_encoder

audio, out, name, *weights = sys.argv[1:]
encoder = load_encoder(name, weights=weights[0] if weights else None, device="cpu")
encoder.embed(torch.rand(32000), 32000)
status = pathlib.Path("/proc/self/status")
status.with_name("clear_refs").write_text("5")  # reset the peak memory after loading the weights
start = time.perf_counter()
report = embed(audio, out=out, encoder=encoder)
rate = report.audio_seconds / (time.perf_counter() - start)
assert not report.skipped and not report.already_cached
peak = int(re.search(r"VmHWM:\\s*(\\d+)", status.read_text())[1]) * 1024 / 1e6
print(json.dumps([rate, peak, report.embedded]))
"""


def run(scratch: Path) -> Result:
    def list_clips(directory: str) -> list[str]:
        return read_path(get_real_data_directory() / directory).get_audio_paths()

    mixed = (
        list_clips("clotho/audio")[::3] + list_clips("librispeech")[::8] + list_clips("esc10")[::20]
    )
    small, large = _measure_small_and_large(
        scratch / "convnext", mixed, "convnext", write_convnext_checkpoint(scratch)
    )
    small_logmel, large_logmel = _measure_small_and_large(
        scratch / "logmel", list_clips("fsdd") * 3, "logmel"
    )
    details = {
        "clips": [round(small[2]), round(large[2])],
        "peak_megabytes": [round(small[1]), round(large[1])],
        "logmel_clips": [round(small_logmel[2]), round(large_logmel[2])],
        "logmel_ratio": round(large_logmel[0] / small_logmel[0], 2),
        "logmel_peak_megabytes": [round(small_logmel[1]), round(large_logmel[1])],
    }
    return Result(large[0], small[0], "s of audio per s", True, details, has_peer=False)


def _measure_small_and_large(
    directory: Path, paths: list[str], *encoder: object
) -> tuple[list[float], list[float]]:
    """The small job runs before and after the large one, to cancel drift."""
    (first_copy := directory / "ten" / "0").mkdir(parents=True)
    for index, path in enumerate(paths):
        shutil.copyfile(path, first_copy / f"{index}{Path(path).suffix}")
    for copy in range(1, 10):
        shutil.copytree(first_copy, first_copy.with_name(str(copy)))
    before, large, after = (
        run_script(sys.executable, JOB, audio, tempfile.mkdtemp(dir=directory), *encoder)
        for audio in (first_copy, first_copy.parent, first_copy)
    )
    return list(map(statistics.mean, zip(before, after, strict=True))), large
