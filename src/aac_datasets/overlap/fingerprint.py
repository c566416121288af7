"""Compute the fingerprint of a clip: its spectral peaks, and hash keys of small groups of peaks.

Audio of any length is processed in overlapping chunks. `settings` defines the units.
"""

import functools
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
import scipy  # imports each subpackage on first use
import soxr
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from aac_datasets.audio import Audio, AudioInfo, Samples, downmix
from aac_datasets.overlap.settings import (
    BACKGROUND_MARGIN_DB,
    BACKGROUND_RADIUS,
    DYNAMIC_RANGE_DB,
    HOP,
    KEY_BIN_STEP,
    KEY_BINS,
    KEY_BITS,
    KEY_FRAME_STEP,
    KEY_FRAMES,
    KEY_RECORD,
    KEY_SIMULTANEOUS_FRAMES,
    MAX_FREQUENCY_HZ,
    MAX_KEY_REPEATS,
    MIN_FREQUENCY_HZ,
    NOISE_MARGIN_DB,
    PEAK_RADIUS,
    PEAK_RECORD,
    PHASE_RADIANS,
    PITCH_HZ,
    PROMINENCE_DB,
    SAMPLE_RATE,
    SUBDIVISIONS,
    SUPPRESSION_MARGIN_DB,
    SUPPRESSION_RADIUS,
    TICK_SECONDS,
    WINDOW,
    Fingerprint,
    Floats,
    Integers,
    Mask,
    Records,
)
from aac_datasets.overlap.verification import matches_itself

_CHUNK_FRAMES = 2048
# The receptive field of a peak or a key, so that chunk boundaries do not affect the result.
_MARGIN_FRAMES = SUPPRESSION_RADIUS + KEY_FRAMES + WINDOW // HOP + 4
_MAX_RESAMPLED_SAMPLES = 2**20  # per call of the resampler

_HANN = np.hanning(WINDOW + 1)[:-1].astype(np.float32)
_FIRST_BIN = MIN_FREQUENCY_HZ * WINDOW // SAMPLE_RATE - 1
_LAST_BIN = MAX_FREQUENCY_HZ * WINDOW // SAMPLE_RATE + 1
_WINDOW_CENTER_FRAMES = WINDOW // HOP // 2
_PROMINENCE_BIN_OFFSETS = np.arange(-16, 17, 2)

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 divided by the golden ratio
# Each neighbor adds a frequency delta to a key, and a time delta unless it is simultaneous with a
# peak that is already in the key. A key thus has five peaks for a click, and three for rain.
_DELTAS_PER_KEY = 4


class _Landmarks(NamedTuple):
    """The distinctive peaks, with unquantized coordinates, sorted by time."""

    frames: Floats
    bins: Floats
    robustness: Floats  # higher for a peak that is more likely to survive transcoding


def fingerprint_audio(blocks: Iterable[Audio]) -> Fingerprint:
    """Fingerprint one clip, given as the consecutive `blocks` that `audio.iter_blocks` yields."""
    _raise_malloc_threshold()
    blocks = iter(blocks)
    first_block = next(blocks)
    info = first_block.info
    noise_floor = _compute_noise_floor(info.sample_rate, info.bits_per_sample)
    sample_count = 0

    def count_samples(block: Audio) -> Audio:
        nonlocal sample_count
        sample_count += block.samples.shape[1]
        return block

    resampled = _iter_resampled(map(count_samples, chain([first_block], blocks)), info)
    chunk_peaks, chunk_keys = [np.empty(0, PEAK_RECORD)], [np.empty(0, KEY_RECORD)]
    for index, (start_frame, samples) in enumerate(_iter_chunks(resampled)):
        peaks, landmarks = _find_peaks(samples, noise_floor)
        keys = _compute_keys(landmarks)
        peaks["tick"] += start_frame * SUBDIVISIONS
        keys["frame"] += start_frame
        chunk_peaks.append(peaks[peaks["tick"] // (_CHUNK_FRAMES * SUBDIVISIONS) == index])
        chunk_keys.append(keys[keys["frame"] // _CHUNK_FRAMES == index])
    peaks, keys = np.concatenate(chunk_peaks), _drop_repeated_keys(np.concatenate(chunk_keys))
    fingerprint = Fingerprint(peaks, keys, sample_count / info.sample_rate)
    if matches_itself(fingerprint):
        return fingerprint
    return Fingerprint(peaks[:0], keys[:0], fingerprint.seconds)


@functools.cache
def _raise_malloc_threshold() -> None:
    """Allocate and free 30 MB, after which glibc keeps smaller freed blocks for reuse.

    Otherwise each clip's arrays are unmapped and fault in again, which can double the CPU time.
    """
    np.empty(30 * 2**20, np.uint8)


def _iter_resampled(blocks: Iterable[Audio], info: AudioInfo) -> Iterator[Samples]:
    """Yield `blocks` as mono samples at SAMPLE_RATE."""
    mono_blocks = (downmix(block.samples)[0] for block in blocks)
    if info.sample_rate == SAMPLE_RATE:
        yield from mono_blocks
        return
    stream = soxr.ResampleStream(info.sample_rate, SAMPLE_RATE, 1)
    step = max(1, _MAX_RESAMPLED_SAMPLES * info.sample_rate // SAMPLE_RATE)
    for block in mono_blocks:
        for start in range(0, len(block), step):
            yield stream.resample_chunk(block[start : start + step])
    yield stream.resample_chunk(np.empty(0, np.float32), last=True)


def _iter_chunks(blocks: Iterable[Samples]) -> Iterator[tuple[int, Samples]]:
    """Yield each chunk's first frame and samples, including `_MARGIN_FRAMES` on both sides."""
    buffer, start, chunk_end = np.empty(0, np.float32), 0, _CHUNK_FRAMES
    for block in chain(blocks, [None]):
        if block is not None:
            buffer = np.concatenate([buffer, block])
        while len(buffer) >= WINDOW:
            length = (chunk_end + _MARGIN_FRAMES - start) * HOP + WINDOW
            if block is not None and len(buffer) < length:
                break
            yield start, buffer[:length]
            if len(buffer) <= (chunk_end - start) * HOP:
                return
            next_start = chunk_end - _MARGIN_FRAMES
            buffer = buffer[(next_start - start) * HOP :]
            start, chunk_end = next_start, chunk_end + _CHUNK_FRAMES


def _compute_noise_floor(sample_rate: int, bits_per_sample: int) -> float:
    """Return the magnitude below which a bin may be only dither. Lossy files count as 16-bit."""
    quantization_step = 2.0 ** (1 - min(max(bits_per_sample, 16), 24))
    dither = quantization_step / 2 * np.sqrt(np.sum(_HANN**2) * SAMPLE_RATE / sample_rate)
    return float(dither * _db_to_ratio(NOISE_MARGIN_DB))


def _find_peaks(samples: Floats, noise_floor: float) -> tuple[Records, _Landmarks]:
    """Return all peaks and the distinctive ones, of at least WINDOW mono samples at SAMPLE_RATE.

    A *distinctive* peak is the maximum at its frequency within SUPPRESSION_RADIUS. This spreads
    peaks over the spectrum regardless of its tilt, gives an isolated transient as many as seconds
    of noise, and gives hum, steady tones and exact repeats none. *Background* peaks, a few per
    second, describe the signal between the loud events.
    """
    spectrum = scipy.fft.rfft(sliding_window_view(samples, WINDOW)[::HOP] * _HANN)
    magnitude = np.abs(spectrum[:, _FIRST_BIN : _LAST_BIN + 1])
    frame_count, bin_count = magnitude.shape
    floor = np.maximum(magnitude.max(axis=1) / _db_to_ratio(DYNAMIC_RANGE_DB), noise_floor)

    # Row r of `padded` is frame r - SUPPRESSION_RADIUS, max-pooled over three bins.
    padded = np.zeros((frame_count + 2 * SUPPRESSION_RADIUS, bin_count), np.float32)
    pooled = padded[SUPPRESSION_RADIUS:-SUPPRESSION_RADIUS, 1:-1]
    np.maximum(np.maximum(magnitude[:, :-2], magnitude[:, 2:]), magnitude[:, 1:-1], out=pooled)
    local_max = _compute_sliding_max(padded, 2 * PEAK_RADIUS + 1)
    is_peak = magnitude == local_max[SUPPRESSION_RADIUS - PEAK_RADIUS :][:frame_count]
    is_peak &= magnitude > floor[:, None]
    is_peak[[0, -1]] = False
    frames, columns = np.divmod(np.flatnonzero(is_peak), bin_count)
    height = magnitude[frames, columns]

    # The maximum within SUPPRESSION_RADIUS, before and after the peak's own frames.
    side_max = _compute_sliding_max(local_max, SUPPRESSION_RADIUS - 3 * PEAK_RADIUS)
    after = frames + SUPPRESSION_RADIUS + PEAK_RADIUS + 1
    context_max = np.maximum(side_max[frames, columns], side_max[after, columns])
    nearby_columns = np.clip(columns[:, None] + _PROMINENCE_BIN_OFFSETS, 0, bin_count - 1)
    prominence = height / magnitude[frames[:, None], nearby_columns].mean(axis=1)
    margin, snr = height / (context_max + floor[frames]), height / floor[frames]
    # The exponents are empirical: they maximize the number of keys that survive MP3 coding.
    robustness = np.log(prominence * np.minimum(margin, np.e) ** 2 * np.sqrt(snr))

    is_prominent = prominence > _db_to_ratio(PROMINENCE_DB)
    is_distinctive = is_prominent & (height > context_max * _db_to_ratio(SUPPRESSION_MARGIN_DB))
    is_audible = is_prominent & (snr > _db_to_ratio(BACKGROUND_MARGIN_DB))
    is_background = is_audible & _is_strongest_nearby(frames, prominence * is_audible, frame_count)
    is_kept = is_distinctive | is_background

    frames, columns = frames[is_kept], columns[is_kept]
    frame_shifts, bin_shifts = _interpolate_peaks(magnitude, frames, columns)
    order = np.argsort(frames + frame_shifts, kind="stable")
    bins = columns + _FIRST_BIN
    peaks = _quantize_peaks(
        frames, frame_shifts, bins, bin_shifts, np.angle(spectrum[frames, bins])
    )
    distinctive = order[is_distinctive[is_kept][order]]
    return peaks[order], _Landmarks(
        (frames + _WINDOW_CENTER_FRAMES + frame_shifts)[distinctive],
        (bins + bin_shifts)[distinctive],
        robustness[is_kept][distinctive],
    )


def _is_strongest_nearby(frames: Integers, strength: Floats, frame_count: int) -> Mask:
    """Return which peaks have the highest `strength` within BACKGROUND_RADIUS frames."""
    frame_max = np.zeros(frame_count + 2 * BACKGROUND_RADIUS, strength.dtype)
    np.maximum.at(frame_max, frames + BACKGROUND_RADIUS, strength)
    return np.asarray(
        strength == _compute_sliding_max(frame_max, 2 * BACKGROUND_RADIUS + 1)[frames]
    )


def _interpolate_peaks(
    magnitude: Floats, frames: Integers, columns: Integers
) -> tuple[Floats, Floats]:
    """Return each peak's fractional shift in frames and bins, so that framing does not move it.

    The shift is the maximum of a quadratic surface through the 3 x 3 log magnitudes around it.
    """
    steps = np.arange(-1, 2)
    patch = magnitude[frames + steps[:, None, None], columns + steps[:, None]]
    patch = np.log(np.maximum(patch, patch[1, 1] * 1e-3))
    slope_t, slope_f = (patch[2, 1] - patch[0, 1]) / 2, (patch[1, 2] - patch[1, 0]) / 2
    curvature_t = 2 * patch[1, 1] - patch[2, 1] - patch[0, 1] + 1e-6
    curvature_f = 2 * patch[1, 1] - patch[1, 2] - patch[1, 0] + 1e-6
    cross = (patch[2, 2] + patch[0, 0] - patch[2, 0] - patch[0, 2]) / 4
    determinant = np.maximum(curvature_t * curvature_f - cross**2, 0.1 * curvature_t * curvature_f)
    shift_t = np.clip((curvature_f * slope_t + cross * slope_f) / determinant, -1, 1)
    shift_f = np.clip((curvature_t * slope_f + cross * slope_t) / determinant, -1, 1)
    return shift_t, shift_f


def _quantize_peaks(
    frames: Integers, frame_shifts: Floats, bins: Integers, bin_shifts: Floats, phases: Floats
) -> Records:
    """Return a PEAK_RECORD per peak. `phases` are those of the FFT, in radians."""
    ticks, pitch = np.rint(frame_shifts * SUBDIVISIONS), np.rint((bins + bin_shifts) * SUBDIVISIONS)
    # The FFT's phase refers to the start of the window. Advance it to the time of the peak.
    phases = phases + np.pi * bins + 2 * np.pi * pitch * PITCH_HZ * ticks * TICK_SECONDS
    peaks = np.empty(len(frames), PEAK_RECORD)
    peaks["tick"] = (frames + _WINDOW_CENTER_FRAMES) * SUBDIVISIONS + ticks
    peaks["pitch"] = pitch
    peaks["phase"] = np.rint(phases / PHASE_RADIANS).astype(np.int64) & 255
    return peaks


def _compute_keys(landmarks: _Landmarks) -> Records:
    """Hash each landmark's frequency with the deltas to its most robust neighbors.

    A pair of peaks has under 20 bits of entropy, so in thousands of hours every pair would occur
    thousands of times by chance. `_DELTAS_PER_KEY` deltas give about 30 bits.
    """
    frames, bins, robustness = landmarks
    first = np.searchsorted(frames, frames - KEY_FRAMES)
    stop = np.searchsorted(frames, frames + KEY_FRAMES)
    neighbors = first[:, None] + np.arange(np.max(stop - first, initial=1))  # (anchors, slots)
    is_in_range = neighbors < stop[:, None]
    neighbors = np.minimum(neighbors, len(frames) - 1)
    bin_deltas = (bins[neighbors] - bins[:, None]).astype(np.float32)
    frame_deltas = (frames[neighbors] - frames[:, None]).astype(np.float32)
    priority = robustness[neighbors] - bin_deltas / KEY_BINS
    priority[~(is_in_range & (bin_deltas > 1) & (bin_deltas <= KEY_BINS))] = -np.inf
    is_simultaneous = np.abs(frame_deltas) < KEY_SIMULTANEOUS_FRAMES

    digests = _hash_integers(np.floor(bins / KEY_BIN_STEP))
    delta_counts = np.zeros(len(frames), np.int64)
    active = np.arange(len(frames))  # the anchors that need another neighbor
    while len(active):
        best = np.argmax(priority[active] - is_simultaneous[active], axis=1)
        has_neighbor = np.isfinite(priority[active, best])
        active = active[has_neighbor]
        chosen = active, best[has_neighbor]
        bin_steps = np.rint(bin_deltas[chosen] / KEY_BIN_STEP)
        frame_steps = np.rint(frame_deltas[chosen] / KEY_FRAME_STEP)
        # A sum, because the order of the neighbors may differ between copies.
        digests[active] += _hash_integers((bin_steps + 1) * 1024 + frame_steps)
        delta_counts[active] += 2 - is_simultaneous[chosen]
        priority[chosen] = -np.inf
        distances = np.abs(frame_deltas[active] - frame_deltas[chosen][:, None])
        is_simultaneous[active] |= distances < KEY_SIMULTANEOUS_FRAMES
        active = active[delta_counts[active] < _DELTAS_PER_KEY]

    keys = np.empty(len(frames), KEY_RECORD)
    keys["key"], keys["frame"] = digests >> np.uint64(64 - KEY_BITS), frames
    return keys[delta_counts >= _DELTAS_PER_KEY]


def _drop_repeated_keys(keys: Records) -> Records:
    """Keep the first MAX_KEY_REPEATS occurrences of a key, so that a loop cannot fill the index."""
    order = np.argsort(keys["key"], kind="stable")
    sorted_keys = keys["key"][order]
    occurrence = np.arange(len(keys)) - np.searchsorted(sorted_keys, sorted_keys)
    return keys[np.sort(order[occurrence < MAX_KEY_REPEATS])]


def _hash_integers(values: Floats) -> NDArray[np.uint64]:
    hashes = values.astype(np.uint64) * _HASH_MULTIPLIER
    return np.asarray((hashes ^ hashes >> np.uint64(29)) * _HASH_MULTIPLIER)


def _compute_sliding_max(values: Floats, window: int) -> Floats:
    """Return an array whose row r is the maximum of `values[r : r + window]`."""
    covered = 1
    while covered < window:
        step = min(covered, window - covered)
        values = np.maximum(values[:-step], values[step:])
        covered += step
    return values


def _db_to_ratio(decibels: float) -> float:
    return float(10 ** (decibels / 20))
