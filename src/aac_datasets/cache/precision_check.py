"""Check `precision="fast"` against float32, with the user's weights and clips."""

import logging
import math
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from aac_datasets.audio import probe
from aac_datasets.audio.decode import locate_window
from aac_datasets.backends.precision import FLOAT32, get_min_fast_seconds
from aac_datasets.base.errors import AudioError, DataError, UsageError
from aac_datasets.base.files import try_get_file_signature
from aac_datasets.cache.index import TableLookup
from aac_datasets.cache.pipeline import ClipTask, read_clip_blocks
from aac_datasets.encoders import Encoder
from aac_datasets.encoders.batching import Batcher
from aac_datasets.encoders.identity import EXACT

log = logging.getLogger(__name__)

MIN_COSINE = 0.999
# Required of the tested clips, so that a clip with five times their error still meets MIN_COSINE.
MARGIN_COSINE = 0.9998
# One clip in eight is tested, within these bounds, so that the check pays off in a small job too.
_CLIPS_PER_EXCERPT, _MIN_EXCERPTS, _MAX_EXCERPTS = 8, 2, 32
_EXCERPT_SECONDS = 4
_MAX_PROBED_CLIPS = 64
_SYNTHETIC_SECONDS = 0.5

_Waveform = tuple[Tensor, int]  # mono samples, and their rate in Hz


@dataclass(frozen=True)
class Agreement:
    """The similarity of fast precision and float32, on excerpts of the clips to embed.

    Attributes:
        arithmetic: The data type that fast precision computes in.
        cosine: The lowest, over the excerpts, of the mean cosine similarity of their frames.
        clips: Number of excerpts.
        seconds: Their total duration.
        is_used: False if the job computed in float32: because MARGIN_COSINE was not reached or,
            if `clips` is 0, because a reduced arithmetic would not have been faster.
    """

    arithmetic: str
    cosine: float
    clips: int
    seconds: float
    is_used: bool = True

    def __str__(self) -> str:
        if not self.clips:
            return "Fast precision computed in float32, which is the fastest for this job."
        fallback = " Its margin is too narrow to hold for every clip, so float32 was used instead."
        return (
            f"Fast precision ({self.arithmetic}) agrees with float32 to a cosine of "
            f"{self.cosine:.6f}, at worst, on {self.seconds:.1f} s of {self.clips} clip(s)."
        ) + ("" if self.is_used else fallback)

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `embed --json` prints."""
        return {
            "arithmetic": self.arithmetic,
            "cosine": self.cosine,
            "clips": self.clips,
            "seconds": self.seconds,
            "is_used": self.is_used,
        }


_NOT_REDUCED = Agreement(FLOAT32, cosine=1.0, clips=0, seconds=0.0, is_used=False)


def check_precision(
    encoder: Encoder, tasks: Sequence[ClipTask], lookup: TableLookup
) -> tuple[Encoder, Agreement | None]:
    """Return the encoder to compute `tasks` with, and the agreement on a sample of them.

    The result is `encoder` only if the sample and a set of synthetic edge cases all reach
    MARGIN_COSINE. Otherwise it is the float32 version of `encoder`. So it is, without a check, for
    `tasks` with too little audio to recoup one.

    Args:
        encoder: The job's encoder.
        tasks: The clips that the job will hash.
        lookup: The cache's entries for them. A copy of a cached file is not computed.

    Raises:
        DataError: If a clip of the sample is below MIN_COSINE.
    """
    if encoder.identity.precision == EXACT:
        return encoder, None
    if not encoder.is_audio:  # the agreement is measured on waveforms
        return encoder.exact(), None
    if encoder.arithmetic == FLOAT32:
        log.info("%s has no faster precision on %s.", encoder.identity.name, encoder.device)
        return encoder.exact(), _NOT_REDUCED
    # In pseudo-random order, because tables are often sorted by sound class.
    tasks = _omit_copies(sorted(tasks, key=lambda task: zlib.crc32(task.key.encode())), lookup)
    if not _has_duration(tasks, min_seconds := get_min_fast_seconds(encoder.device)):
        log.info(
            "Under %g s of new audio, float32 is faster than a check of %s.",
            min_seconds,
            encoder.arithmetic,
        )
        return encoder.exact(), _NOT_REDUCED
    sample_size = min(_MAX_EXCERPTS, max(_MIN_EXCERPTS, len(tasks) // _CLIPS_PER_EXCERPT))
    excerpts = _iter_excerpts(tasks, encoder.sample_rate)
    cosines: dict[ClipTask, float] = {}
    total_seconds = 0.0
    while sample := dict(islice(excerpts, sample_size - len(cosines))):
        measured = _measure_cosines(encoder, list(sample.values()))
        for (task, (samples, sample_rate)), cosine in zip(sample.items(), measured, strict=True):
            if cosine is not None:  # otherwise the clip is invalid, which the job will report
                cosines[task] = cosine
                total_seconds += len(samples) / sample_rate
    if not cosines:
        return encoder.exact(), None
    worst = min(cosines, key=cosines.__getitem__)
    agreement = Agreement(encoder.arithmetic, cosines[worst], len(cosines), total_seconds)
    if agreement.cosine < MIN_COSINE:
        raise DataError(
            f"{agreement} That is below {MIN_COSINE} (for {worst.path}), so it does not suit "
            f"{encoder.identity.name} on this machine. Leave out --precision fast."
        )
    has_margin = agreement.cosine >= MARGIN_COSINE and _measure_extremes(encoder) >= MARGIN_COSINE
    agreement = replace(agreement, is_used=has_margin)
    log.info("%s", agreement)
    return encoder if has_margin else encoder.exact(), agreement


def _omit_copies(tasks: Sequence[ClipTask], lookup: TableLookup) -> Sequence[ClipTask]:
    """Omit the files that have the size of a cached one, if the first also has its content."""
    others, same_size = list[ClipTask](), list[ClipTask]()
    for task in tasks:
        (same_size if len(lookup.find_by_size(task.row, task.size)) else others).append(task)
    if same_size and (signature := try_get_file_signature((first := same_size[0]).path)):
        with suppress(OSError):
            if lookup.is_reusable(lookup.find_by_content(first.row, first.path, signature)):
                return others
    return tasks


def _has_duration(tasks: Sequence[ClipTask], min_seconds: float) -> bool:
    """Return whether `tasks` last `min_seconds`, by extrapolation from the first ones' headers."""
    sample, seconds = tasks[:_MAX_PROBED_CLIPS], 0.0
    for task in sample:
        with suppress(AudioError, UsageError, OSError):
            info = probe(task.path)
            _, frame_count = locate_window(task.path, info, *(task.segment or (0.0, None)))
            seconds += frame_count / info.sample_rate
        if seconds * len(tasks) / len(sample) >= min_seconds:
            return True
    return False


def _iter_excerpts(
    tasks: Sequence[ClipTask], target_rate: int
) -> Iterator[tuple[ClipTask, _Waveform]]:
    """Yield an excerpt of each readable clip."""
    for task in tasks:
        with suppress(AudioError, UsageError, OSError):
            blocks, info = read_clip_blocks(task.path, task.segment, target_rate)
            block, length = next(blocks), _EXCERPT_SECONDS * info.sample_rate
            start = max(0, len(block) - length) // 2  # clips often start with silence
            yield task, (block[start : start + length].clone(), info.sample_rate)


def _measure_extremes(encoder: Encoder) -> float:
    """Return the lowest cosine on the kinds of signal that a random sample is likely to miss."""
    sample_rate = encoder.sample_rate
    times = torch.arange(math.ceil(_SYNTHETIC_SECONDS * sample_rate)) / sample_rate
    noise = torch.randn(len(times), generator=torch.Generator().manual_seed(0))
    signals = {
        "silence": torch.zeros_like(times),
        "near silence": noise * 2**-15,
        "clipped": noise.sign(),
        "DC": torch.full_like(times, 0.5),
        "tone": torch.sin(2 * math.pi * 1000 * times),
        "very short": 0.1 * noise[: math.ceil(sample_rate / 100)],
    }
    cosines = _measure_cosines(encoder, [(samples, sample_rate) for samples in signals.values()])
    return min((cosine for cosine in cosines if cosine is not None), default=0.0)


def _measure_cosines(encoder: Encoder, waveforms: Sequence[_Waveform]) -> list[float | None]:
    """Return each waveform's agreement with float32, or None if float32 fails on it too."""
    exact, fast = _compute_frames(encoder.exact(), waveforms), _compute_frames(encoder, waveforms)
    return [
        None if expected is None else _compute_mean_cosine(expected, actual)
        for expected, actual in zip(exact, fast, strict=True)
    ]


def _compute_frames(encoder: Encoder, waveforms: Sequence[_Waveform]) -> list[Tensor | None]:
    """Return each waveform's frames, or None for an unsupported rate or non-finite frames."""
    batcher, embeddings = Batcher(encoder), {}
    for index, (samples, sample_rate) in enumerate(waveforms):
        with suppress(UsageError):
            embeddings[index] = batcher.add([samples], sample_rate)
    batcher.flush()
    frames: list[Tensor | None] = [None] * len(waveforms)
    for index, embedding in embeddings.items():
        with suppress(AudioError):
            frames[index] = embedding.get_frames()
    return frames


def _compute_mean_cosine(expected: Tensor, actual: Tensor | None) -> float:
    if actual is None:
        return 0.0
    cosines = torch.cosine_similarity(expected.double(), actual.double(), eps=1e-30)
    is_equal = (expected == actual).all(1)  # includes all-zero frames, whose cosine is undefined
    return float(cosines.masked_fill(is_equal, 1).mean())
