"""Measure this package and its peers, interleaved in one run."""

import argparse
import json
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks.harness import BenchmarkUnavailableError, format_results

# Each is a module with `run(scratch: Path) -> Result`.
NAMES = (
    "load_item",
    "load_compressed",
    "cli_start",
    "log_mel",
    "embed_exact",
    "embed_fast",
    "embed_feed",
    "embed_scale",
    "embed_gpu",
    "cache_read",
    "download_clotho",
    "wavcaps_bytes",
    "wavcaps_disk",
    "wavcaps_open",
    "overlap_recall",
    "overlap_speed",
    "overlap_ids",
    "beam_search",
    "train_step",
    "metrics",
    "learns",
    "learns_encoder",
    "caption_quality",
    "retrieval",
    "search_speed",
    "train_gpu",
    "speech_emotion",
    "speech_transcription",
    "speech_frozen",
    "image_keywords",
    "lip_to_speech",
    "entry_points",
)


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES, metavar="NAME")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    results = {}
    for name in args.only:
        print(f"Measuring {name} ...", file=sys.stderr)
        with tempfile.TemporaryDirectory(prefix="aac-benchmark-") as scratch:
            try:
                results[name] = import_module(f"benchmarks.{name}").run(Path(scratch))
            except BenchmarkUnavailableError as reason:
                print(f"{name} was not measured: {reason}", file=sys.stderr)
    if args.json:
        print(json.dumps({name: result.to_dict() for name, result in results.items()}, indent=2))
    else:
        print(format_results(results))
    # A machine without a GPU is not a failure, unless a GPU benchmark was requested by name.
    required = {name for name in args.only if args.only is not NAMES or not name.endswith("_gpu")}
    return int(not required <= set(results))


if __name__ == "__main__":
    raise SystemExit(main())
