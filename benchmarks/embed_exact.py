"""Real files to ConvNeXt embeddings on disk, in float32 on every core. See `embed_jobs`."""

from pathlib import Path

from benchmarks.embed_jobs import EmbeddingJobs, list_mixed_clips
from benchmarks.harness import Result, measure_interleaved


def run(scratch: Path) -> Result:
    jobs = EmbeddingJobs(scratch, list_mixed_clips())
    ours, peer = measure_interleaved(
        lambda: jobs.measure_ours("float32"), jobs.measure_peer, rounds=3
    )
    audio_seconds, details = jobs.compare("float32")
    return Result(audio_seconds / ours, audio_seconds / peer, "s of audio per s", True, details)
