"""Fingerprinting on one core, and how matching grows from 2,000 to 20,000 clips.

No peer does this, so the baseline is decoding the same files and nothing else: the ratio is the
share of the time that no fingerprinter could save. Growth beyond n log n, a false pair or a
projection over 16 GB makes our figure 0.

Each synthetic clip is a random 10 s of the real audio, with its speed changed by up to half an
octave, rebuilt from its 32 ms spectra with random phases. It shares a waveform with no other clip.
"""

import math
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import joblib
import numpy as np
import soxr

from aac_datasets.audio import read_audio
from aac_datasets.overlap.matching import KeyIndex, find_matches
from aac_datasets.overlap.pipeline import Fingerprints
from aac_datasets.overlap.settings import KEY_BITS, KEY_RECORD, PEAK_RECORD, Fingerprint
from benchmarks.harness import (
    CHECKOUT,
    Result,
    get_real_data_directory,
    measure_interleaved,
    measure_seconds,
    run_script,
)
from benchmarks.overlap_real import (
    RealClip,
    fingerprint_files,
    fingerprint_samples,
    list_real_clips,
    read_mono,
    store_by_index,
)
from tests.support.sounds import SAMPLE_RATE, randomize_phase

SMALL, LARGE = 2_000, 20_000
CLIP_SECONDS = 10
WAVCAPS_SECONDS = 7_563 * 3600
MEMORY_LIMIT = 16e9

_MATCH = """
import json, re, sys, time
from pathlib import Path
sys.path.insert(0, sys.argv[1])
from aac_datasets.overlap.matching import find_matches
from benchmarks.overlap_real import load_by_index

def get_peak():  # getrusage would also count the parent's memory before exec
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

before, start = get_peak(), time.perf_counter()
clips = load_by_index(Path(sys.argv[2]), int(sys.argv[3]))
pairs = len(find_matches(clips, clips))
print(json.dumps([time.perf_counter() - start, get_peak() - before, pairs]))
"""


def run(scratch: Path) -> Result:
    clips = list_real_clips(get_real_data_directory())
    speed, decoding_speed, by_corpus = _measure_fingerprinting(clips, scratch)
    synthetic = _make_synthetic_clips(clips, scratch)
    rounds = [
        [run_script(sys.executable, _MATCH, CHECKOUT, scratch / str(n), n) for n in (SMALL, LARGE)]
        for _ in range(5)
    ]
    small, large = np.median(rounds, axis=0).tolist()
    growth = large[0] / small[0], large[1] / small[1]
    allowed = LARGE * math.log(LARGE) / (SMALL * math.log(SMALL))

    generated = _compute_key_statistics(synthetic)
    library = fingerprint_files((clip.path for clip in clips), scratch / "real")
    real = _compute_key_statistics(_select_unrelated(clips, library))
    # The projection takes the worse of the synthetic and the real clips' key rate and bits.
    keys, bits = generated["keys"], min(generated["bits per key"], real["bits per key"])
    scale = WAVCAPS_SECONDS * max(generated["keys per second"], real["keys per second"]) / keys
    memory = small[1] + (large[1] - small[1]) * scale * LARGE / (LARGE - SMALL)
    stored = keys * KEY_RECORD.itemsize + PEAK_RECORD.itemsize * sum(
        e.peak_count for e in _list_entries(synthetic)
    )
    hits = (keys * scale) ** 2 / 2**bits
    details = {
        "baseline is": "decoding alone; a missed limit on growth or memory would make ours 0",
        "ratio to decoding alone": round(speed / decoding_speed, 2),
        "times real time by corpus, and that of decoding": by_corpus,
        "matching, seconds": {SMALL: round(small[0], 2), LARGE: round(large[0], 2)},
        "matching, MB": {SMALL: round(small[1] / 1e6), LARGE: round(large[1] / 1e6)},
        "growth": {"time": round(growth[0], 1), "memory": round(growth[1], 1)},
        "growth of n log n": round(allowed, 1),
        "false pairs among the synthetic clips": int(large[2]),
        "synthetic clips": generated,
        "real clips": real,
        "WavCaps against itself, projected": {
            "memory, GB": round(memory / 1e9, 1),
            "store, GB": round(stored * scale / 1e9, 1),
            "fingerprinting, core hours": round(WAVCAPS_SECONDS / speed / 3600, 1),
            "matching without chance hits, minutes": round(
                large[0] * scale * math.log(keys * scale) / math.log(keys) / 60
            ),
            "chance hits, minutes": round(hits * _measure_seconds_per_hit(synthetic) / 60),
            "keys": float(f"{keys * scale:.1e}"),
            "chance hits, which grow as n squared": float(f"{hits:.1e}"),
            "chance candidates, if like the synthetic clips": float(
                f"{max(generated['candidates'], 1) * scale**2:.1e}"
            ),
        },
    }
    is_within_limits = max(growth) <= allowed and memory <= MEMORY_LIMIT and not large[2]
    return Result(
        speed if is_within_limits else 0.0,
        decoding_speed,
        "x real time per core",
        True,
        details,
        has_peer=False,
    )


def _measure_fingerprinting(
    clips: list[RealClip], scratch: Path
) -> tuple[float, float, dict[str, list[int]]]:
    """Return the speed from the files to an empty store, that of decoding, and both by corpus."""
    corpora, runs, lengths = sorted({clip.corpus for clip in clips}), Counter(), {}

    def measure_corpus(corpus: str) -> float:
        runs[corpus] += 1
        paths = [clip.path for clip in clips if clip.corpus == corpus]
        store = scratch / f"{corpus}-{runs[corpus]}"
        seconds = measure_seconds(lambda: fingerprint_files(paths, store, workers=1))
        lengths[corpus] = sum(e.seconds for e in _list_entries(fingerprint_files(paths, store)))
        return seconds

    def measure_decoding(corpus: str) -> float:
        paths = [clip.path for clip in clips if clip.corpus == corpus]
        return measure_seconds(lambda: [len(read_audio(path).samples) for path in paths])

    measurements = [partial(f, c) for c in corpora for f in (measure_corpus, measure_decoding)]
    times = np.reshape(measure_interleaved(*measurements, rounds=3), (-1, 2))
    by_corpus = {
        corpus: [round(lengths[corpus] / seconds) for seconds in pair]
        for corpus, pair in zip(corpora, times.tolist(), strict=True)
    }
    speed, decoding_speed = (sum(lengths.values()) / times.sum(0)).tolist()
    return speed, decoding_speed, by_corpus


def _make_synthetic_clips(clips: list[RealClip], scratch: Path) -> Fingerprints:
    np.save(scratch / "real.npy", np.concatenate([read_mono(clip.path) for clip in clips]))
    jobs = (joblib.delayed(_synthesize)(scratch / "real.npy", seed) for seed in range(LARGE))
    generated = joblib.Parallel(-1)(jobs)
    store_by_index(generated[:SMALL], scratch / str(SMALL))
    return store_by_index(generated, scratch / str(LARGE))


def _synthesize(real: Path, seed: int) -> Fingerprint:
    """A random excerpt of the real audio, at a random speed, with new phases throughout."""
    random, audio = np.random.default_rng(seed), np.load(real, mmap_mode="r")
    speed = 2 ** random.uniform(-0.5, 0.5)
    count = round(CLIP_SECONDS * SAMPLE_RATE * speed)
    start = random.integers(len(audio) - count)
    model = soxr.resample(
        np.asarray(audio[start : start + count]), speed * SAMPLE_RATE, SAMPLE_RATE, "LQ"
    )
    return fingerprint_samples(randomize_phase(model, random))


def _list_entries(clips: Fingerprints) -> list:
    return list(clips.entries.values())


def _select_unrelated(clips: list[RealClip], library: Fingerprints) -> Fingerprints:
    repeated = set(find_matches(library, library)["row_b"])
    rows = {clip.recording: row for row, clip in enumerate(clips) if row not in repeated}
    return Fingerprints({row: library.entries[row] for row in rows.values()})


def _measure_seconds_per_hit(clips: Fingerprints) -> float:
    """With keys cut to 21 bits, chance hits outnumber the keys here as they will in WavCaps."""

    class ShortKeyIndex(KeyIndex):
        def _read_postings(self, clip: int) -> np.ndarray:
            return super()._read_postings(clip) & ~np.uint64(2**43 - 2 ** (64 - KEY_BITS))

    index, all_clips = ShortKeyIndex(_list_entries(clips)), np.ones(len(clips.entries), bool)
    return measure_seconds(lambda: list(index.search(all_clips, all_clips))) / index.hit_count


def _compute_key_statistics(clips: Fingerprints) -> dict[str, float]:
    """Of clips that share nothing. Two keys are equal by chance once in 2 ** bits."""
    entries = _list_entries(clips)
    index, all_clips = KeyIndex(entries), np.ones(len(entries), bool)
    candidates = sum(len(found) for _, found in index.search(all_clips, all_clips))
    keys = sum(entry.key_count for entry in entries)
    return {
        "keys": keys,
        "keys per second": round(keys / sum(entry.seconds for entry in entries), 1),
        "pairs of equal keys": index.hit_count // 2,
        "bits per key": round(math.log2(keys**2 / max(index.hit_count, 1)), 1),
        "candidates": candidates,
    }
