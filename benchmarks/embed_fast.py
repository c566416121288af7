"""The job of `embed_exact` with `--precision fast`, against the peer and against float32.

Jobs of one and of ten clips are also compared with float32. To simulate another processor, set
ONEDNN_MAX_CPU_ISA and ATEN_CPU_CAPABILITY.
"""

from functools import partial
from pathlib import Path

from benchmarks.embed_jobs import EmbeddingJobs, list_mixed_clips
from benchmarks.harness import Result, measure_interleaved


def run(scratch: Path) -> Result:
    clips, ratios = list_mixed_clips(), {}
    for count, rounds in ((1, 1), (10, 1), (len(clips), 2)):
        jobs = EmbeddingJobs(scratch, clips[:: len(clips) // count][:count])
        exact, fast = measure_interleaved(
            *(partial(jobs.measure_ours, name) for name in ("float32", "fast")), rounds=rounds
        )
        ratios[f"{count} clip(s), in {jobs.arithmetic}"] = round(exact / fast, 2)
    peer = jobs.measure_peer()
    audio_seconds, details = jobs.compare("fast")
    details |= {"arithmetic": jobs.arithmetic, "ratio_to_float32": ratios}
    return Result(audio_seconds / fast, audio_seconds / peer, "s of audio per s", True, details)
