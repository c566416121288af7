"""Find transformed 5 s excerpts of held-out clips among all the real clips, and nothing else.

No peer does this, so the baseline is the target: 99%. One false pair makes our figure 0.

The settings were chosen on ESC-10 folds 1 and 2, Clotho's evaluation clips and half of the
speakers. The excerpts are from the other clips, and count if their offset is right to 5 ms. The
decoys are silence, dither, shared padding, real clips with new phases, and hums, tones and ticks
over seven levels of background. ESC-10's Freesound ids 28314 and 30322 are one recording.

The null distribution is from pairs of one speaker or class, each at the offset where most peaks
coincide. The worst of three exponential fits to its tail reaches the threshold of 40 once in 1.3
million pairs. The 11 chance candidates of `overlap_speed` scale to about 400,000 for WavCaps, which
gives the estimate of 0.3 false pairs.
"""

import itertools
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import scipy.signal

from aac_datasets.overlap.matching import find_matches
from aac_datasets.overlap.pipeline import Fingerprints
from benchmarks.harness import BenchmarkUnavailableError, Result, get_real_data_directory
from benchmarks.overlap_copies import TRANSFORMS, make_copies
from benchmarks.overlap_decoys import (
    compute_best_aligned_score,
    describe_null_distribution,
    iter_decoys,
)
from benchmarks.overlap_real import (
    RealClip,
    fingerprint_files,
    fingerprint_samples,
    list_real_clips,
    read_mono,
    store_by_index,
)
from tests.support.sounds import SAMPLE_RATE

TARGET = 99.0
_OFFSET_TOLERANCE = 0.005  # seconds
_SAME_WAVEFORM = 0.8  # correlation over one second


def run(scratch: Path) -> Result:
    if not shutil.which("ffmpeg"):
        raise BenchmarkUnavailableError("it needs the ffmpeg program")
    clips = list_real_clips(get_real_data_directory())
    library = fingerprint_files((clip.path for clip in clips), scratch / "store")
    copies = make_copies([clip for clip in clips if clip.held_out], scratch / "copies")
    excerpts = fingerprint_files((copy.path for copy in copies), scratch / "store")

    overlapping, false_pairs = set(), Counter()
    for pair in find_matches(library, library).itertuples():
        a, b = clips[pair.row_a], clips[pair.row_b]
        if _compute_correlation(a, b, pair.offset) >= _SAME_WAVEFORM:
            overlapping |= {(a, b), (b, a)}
        else:
            false_pairs["among the real clips"] += 1

    def are_related(a: RealClip, b: RealClip) -> bool:
        return a.recording == b.recording or (a, b) in overlapping

    found_counts, wrong_offset_count, scores = Counter(), 0, []
    for pair in find_matches(library, excerpts).itertuples():
        clip, copy = clips[pair.row_a], copies[pair.row_b]
        if not are_related(clip, copy.original):
            false_pairs["excerpts with real clips"] += 1
        elif clip == copy.original and abs(pair.offset - copy.start) > _OFFSET_TOLERANCE:
            wrong_offset_count += 1
        elif clip == copy.original:
            found_counts[copy.transform] += 1
            scores.append(pair.score)

    decoy_sources = [
        read_mono(c.path) for c in clips if c.held_out and c.corpus in ("esc10", "clotho")
    ]
    decoys = store_by_index(
        map(fingerprint_samples, iter_decoys(decoy_sources)), scratch / "decoys"
    )
    false_pairs["among the decoys"] += len(find_matches(decoys, decoys))
    false_pairs["decoys with real clips"] += len(find_matches(decoys, library))

    recall, copies_per_transform = (
        100 * found_counts.total() / len(copies),
        len(copies) // len(TRANSFORMS),
    )
    details = {
        "baseline is": "the target; a false pair would make ours 0",
        "found at the right offset": f"{found_counts.total()} of {len(copies)}, none left out",
        "by transform": {
            name: f"{found_counts[name]} of {copies_per_transform}" for name in TRANSFORMS
        },
        "found at another offset, counted as missed": wrong_offset_count,
        "featureless excerpts, counted as missed": len(excerpts.featureless),
        "their scores: lowest, median": [min(scores), float(np.median(scores))],
        "real clips": len(clips),
        "featureless real clips": dict(Counter(clips[row].corpus for row in library.featureless)),
        "decoys": len(decoys.entries),
        "false pairs": false_pairs.total(),
        "false pairs by test": dict(+false_pairs),
        "real clips whose waveforms do overlap": sorted(
            f"{a.path.name} {b.path.name}" for a, b in overlapping if a.path < b.path
        ),
        "held-out clips of one class or speaker": _measure_null_distribution(
            clips, library, are_related
        ),
    }
    return Result(
        0.0 if false_pairs.total() else recall, TARGET, "% found", True, details, has_peer=False
    )


def _compute_correlation(a: RealClip, b: RealClip, offset: float) -> float:
    """Return the highest waveform correlation over one second. It uses no fingerprints."""
    shift = round(offset * SAMPLE_RATE)
    x, y = read_mono(a.path)[max(shift, 0) :], read_mono(b.path)[max(-shift, 0) :]
    best = 0.0
    for start in range(0, min(len(x), len(y)) - SAMPLE_RATE + 1, SAMPLE_RATE // 4):
        p, q = (side[start : start + SAMPLE_RATE].astype(float) for side in (x, y))
        top = np.abs(scipy.signal.correlate(p, q)[len(p) - 2 : len(p) + 1]).max()
        best = max(best, top / (np.linalg.norm(p) * np.linalg.norm(q) + 1e-12))
    return best


def _measure_null_distribution(
    clips: list[RealClip], library: Fingerprints, are_related
) -> dict[str, float]:
    peaks = {
        clips[row]: entry.read_peaks(0, 2**32)
        for row, entry in library.entries.items()
        if clips[row].held_out and entry.peak_count
    }
    return describe_null_distribution(
        [
            compute_best_aligned_score(peaks[a], peaks[b])
            for a, b in itertools.combinations(peaks, 2)
            if a.kind == b.kind and not are_related(a, b)
        ]
    )
