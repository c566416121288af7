"""Compute the embeddings of files or windows to caption. A cache is read but never written."""

import logging
import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import pairwise
from numbers import Real
from pathlib import Path

from torch import Tensor

from aac_datasets.audio import probe
from aac_datasets.base.errors import AudioError, DataError, UsageError, format_names
from aac_datasets.base.progress import create_progress_bar
from aac_datasets.cache import SkippedClip, embed_files
from aac_datasets.cache.pipeline import read_clip_blocks
from aac_datasets.captioner.inputs import AudioFile
from aac_datasets.corpora.segments import Segment
from aac_datasets.encoders import Encoder
from aac_datasets.encoders.batching import Batcher, PendingEmbedding
from aac_datasets.encoders.fusion import fuse_frames, list_parts
from aac_datasets.recipes.data import MAX_CLIP_SECONDS

log = logging.getLogger(__name__)

ErrorCallback = Callable[[str], None]  # receives the message for a file that cannot be read
Span = tuple[float, float]  # start and end, in seconds

_WINDOW_HINT_SECONDS = 90  # a longer clip logs a hint to use --window
_MIN_WINDOW_SECONDS = 0.25
# A smaller file is shorter than an hour at 9 kbit/s, so its duration is not probed. Lossless files
# are always probed, because silence or a low sample rate makes them arbitrarily small.
_MIN_PROBE_BYTES = 2**22
_LOSSLESS_SUFFIXES = (".flac", ".wav")


def iter_file_embeddings(
    files: Sequence[AudioFile],
    get_encoder: Callable[[], Encoder],
    frame_seconds: float,
    on_error: ErrorCallback,
) -> Generator[tuple[int, Tensor], None, None]:
    """Yield each file's index and (frames, dim) embedding, in order of completion.

    Args:
        files: The files or segments.
        get_encoder: Called only if a file is not cached.
        frame_seconds: Time between two frames.
        on_error: Called for each file that is skipped.
    """
    long_names = []
    with (
        create_progress_bar("Captioning", len(files), show=len(files) > 1) as bar,
        closing(_read_or_embed(files, get_encoder, on_error)) as embeddings,
    ):
        for index, frames in embeddings:
            if len(frames) * frame_seconds > _WINDOW_HINT_SECONDS:
                long_names.append(files[index].name)
            yield index, frames
            bar.update()
    if long_names:
        log.warning(
            "Clips of over %s s get a single caption (%s). Try --window 20.",
            _WINDOW_HINT_SECONDS,
            format_names(long_names),
        )


def _read_or_embed(
    files: Sequence[AudioFile], get_encoder: Callable[[], Encoder], on_error: ErrorCallback
) -> Generator[tuple[int, Tensor], None, None]:
    """Yield the cached embeddings first, then compute the others."""
    uncached = []
    for index, file in enumerate(files):
        if _is_too_long(file):
            on_error(
                f"{file.location} lasts over an hour, the limit for one caption. Give --window."
            )
        elif (frames := _read_cached_frames(file)) is not None:
            yield index, frames
        else:
            uncached.append(index)
    clips = [(files[index].path, files[index].start, files[index].end) for index in uncached]
    for path, _, _ in clips:
        try:
            path.encode()
        except UnicodeEncodeError:
            raise DataError(f"{path!a} is not a UTF-8 name. Rename it.") from None
    with closing(embed_files(clips, get_encoder)) as results:
        for indices, result in results:
            if isinstance(result, SkippedClip):
                on_error(result.message)
            else:
                yield from ((uncached[index], result) for index in indices)


def _is_too_long(file: AudioFile) -> bool:
    start = file.start or 0.0
    if file.cache_entry:
        embeddings, row = file.cache_entry
        return bool(embeddings.durations[row] > MAX_CLIP_SECONDS)
    if file.end is not None and file.end - start <= MAX_CLIP_SECONDS:
        return False
    with suppress(AudioError, OSError):  # decoding reports these errors later
        path = Path(file.path)
        if path.suffix.lower() in _LOSSLESS_SUFFIXES or path.stat().st_size > _MIN_PROBE_BYTES:
            return probe(path).duration - start > MAX_CLIP_SECONDS
    return False


def _read_cached_frames(file: AudioFile) -> Tensor | None:
    if file.cache_entry is None:
        return None
    embeddings, row = file.cache_entry
    return embeddings.try_read(row)


def validate_window(window: float) -> None:
    """Raise UsageError unless `window` is a valid window length in seconds."""
    if not (isinstance(window, Real) and _MIN_WINDOW_SECONDS <= window <= MAX_CLIP_SECONDS):
        raise UsageError(
            f"window is {window!r}. Give {_MIN_WINDOW_SECONDS} to {MAX_CLIP_SECONDS} seconds."
        )


def compute_window_spans(duration: float, window: float) -> list[Span]:
    """Split `duration` seconds into consecutive spans of `window` seconds.

    A remainder that is shorter than both a second and half a window extends the last span.
    """
    count = max(1, math.floor((duration - min(1, window / 2)) / window) + 1)
    starts = (round(index * float(window), 6) for index in range(count))
    return list(pairwise([*starts, duration]))


def iter_window_embeddings(
    files: Sequence[AudioFile],
    window: float,
    get_encoder: Callable[[], Encoder],
    on_error: ErrorCallback,
) -> Iterator[tuple[tuple[str, Span], Tensor]]:
    """Yield ((clip name, span in the file), frames) for each `window` seconds of `files`.

    Each file is decoded once, sequentially, because a seek in an MP3 decodes it from the start.
    """
    with create_progress_bar("Captioning", 0, "window") as bar:
        for file in files:
            encoder, path, offset = get_encoder(), file.path, file.start or 0.0
            segment = Segment(offset, None if file.end is None else file.end - offset)
            try:
                streams = []
                for part in list_parts(encoder):
                    blocks, info = read_clip_blocks(path, segment, part.sample_rate)
                    spans = compute_window_spans(info.duration, window)
                    streams.append(embed_windows(part, blocks, info.sample_rate, spans))
                bar.total = (bar.total or 0) + len(spans)
                for (start, end), *frames in zip(spans, *streams, strict=True):
                    yield (file.name, (offset + start, offset + end)), fuse_frames(frames)
                    bar.update()
            except (AudioError, UsageError) as error:  # UsageError: unsupported sample rate
                on_error(str(error) if path in str(error) else f"{path}: {error}")


def embed_windows(
    encoder: Encoder, blocks: Iterable[Tensor], sample_rate: int, spans: Iterable[Span]
) -> Iterator[Tensor]:
    """Yield the (frames, dim) embedding of each span, encoded independently of the others.

    Args:
        encoder: Computes the frames.
        blocks: Consecutive (samples,) blocks of a mono recording, of any sizes.
        sample_rate: Sample rate of `blocks`, in Hz.
        spans: Consecutive spans that start at 0.
    """
    source, batcher, pending = iter(blocks), Batcher(encoder), deque[PendingEmbedding]()
    buffer = next(source)

    def read_samples(sample_count: int) -> Iterator[Tensor]:
        nonlocal buffer
        while sample_count:
            block = buffer if len(buffer) else next(source)
            samples, buffer = block[:sample_count], block[sample_count:]
            sample_count -= len(samples)
            yield samples

    for start, end in spans:
        sample_count = round(end * sample_rate) - round(start * sample_rate)
        pending.append(batcher.add(read_samples(sample_count), sample_rate))
        while pending and pending[0].is_complete:
            yield pending.popleft().get_frames()
    batcher.flush()
    yield from (embedding.get_frames() for embedding in pending)
