"""Turn audio files into frame embeddings, in worker threads.

Each worker reads, hashes and decodes clips until it has a batch, and then runs the encoder.
Decoding, encoding and the caller's processing of the results therefore overlap.
"""

import itertools
import logging
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from aac_datasets.audio import DECODER_VERSION, AudioInfo
from aac_datasets.audio.decode import locate_window
from aac_datasets.audio.waveform import SampleHasher
from aac_datasets.backends.batch_memory import BufferPool
from aac_datasets.backends.cuda import start_launch_thread
from aac_datasets.backends.runner import SourceSamples
from aac_datasets.backends.workload import allocate_workers
from aac_datasets.base.errors import AudioError, UsageError
from aac_datasets.base.files import (
    FileSignature,
    compute_content_hash,
    read_file_into,
    try_get_file_signature,
)
from aac_datasets.cache.format import CLIP_RECORD, ShardEntry, compute_frames_checksum, hash_array
from aac_datasets.cache.index import NOT_FOUND, TableLookup
from aac_datasets.cache.workers import run_workers
from aac_datasets.corpora.segments import SEGMENT_KEY, Segment
from aac_datasets.encoders import Encoder
from aac_datasets.encoders.base import read_mono_arrays, read_mono_blocks
from aac_datasets.encoders.batching import Batcher, PendingEmbedding
from aac_datasets.encoders.precomputed import PrecomputedEncoder

log = logging.getLogger(__name__)

_SORTED_TASKS_PER_WORKER = 16
_MAX_BUFFERED_FILE_BYTES = 2**26  # a larger file is streamed twice: to hash it, and to decode it


class ClipTask(NamedTuple):
    """One clip to process."""

    row: int  # in the clip table
    key: str
    path: str
    size: int  # of the file, in bytes
    segment: Segment | None = None


@dataclass(frozen=True)
class SkippedClip:
    """A clip that could not be embedded.

    Attributes:
        key: The clip's key in its table.
        path: Its audio file.
        problem: "missing", "empty", "truncated", "undecodable", "too large", "not finite",
            "overflow", "rounding", "wrong shape" or "changing".
        message: The error message, which names the file.
    """

    key: str
    path: str
    problem: str
    message: str

    @property
    def location(self) -> str:
        """The path, followed by `#t=START,END` for a segment."""
        fragment = SEGMENT_KEY.search(self.key)
        return self.path + (fragment[0] if fragment else "")

    def to_dict(self) -> dict[str, str]:
        """Return the object that `embed --json` prints."""
        return {
            "key": self.key,
            "path": self.path,
            "problem": self.problem,
            "message": self.message,
        }


# The entry is an alias if the cache has frames for the file's content. None means that the cache
# already records the file as it is, so that nothing must be written.
ClipResult = ShardEntry | SkippedClip | None


class _SubmittedClip(NamedTuple):
    """A clip that is decoded, and waits in the batcher for its frames."""

    task: ClipTask
    record: NDArray[np.void]  # a CLIP_RECORD without its checksum
    embedding: PendingEmbedding


@contextmanager
def run_pipeline(
    encoder: Encoder,
    tasks: Sequence[ClipTask],
    thread_count: int | None = None,
    lookup: TableLookup | None = None,
) -> Iterator[Iterator[list[ClipResult]]]:
    """Process `tasks` in worker threads, which run until the returned context exits.

    Args:
        encoder: Computes the frames.
        tasks: The clips.
        thread_count: Total number of CPU threads. None for torch's thread count.
        lookup: The cache's entries for the tasks' table. If given, each file is hashed, and is
            encoded only if the cache has no frames for its content.

    Returns:
        A context whose value yields lists of results, in order of completion. It yields an empty
        list periodically while there is none, so that the caller can flush on a timer.
    """
    worker_count, threads_per_worker = allocate_workers(encoder.device, thread_count, len(tasks))
    log.debug(
        "%d workers for %s, %d threads each", worker_count, encoder.device, threads_per_worker
    )
    # Finish with the smallest files, so that the workers end at about the same time.
    tail_count = _SORTED_TASKS_PER_WORKER * worker_count
    ordered = [*tasks[:-tail_count], *sorted(tasks[-tail_count:], key=lambda task: -task.size)]
    with start_launch_thread(encoder.device) as launcher:
        process = partial(_process_tasks, encoder, launcher, lookup)
        with run_workers(process, ordered, worker_count, threads_per_worker) as batches:
            yield batches


def read_clip_blocks(
    path: str, segment: Segment | None = None, target_rate: int | None = None
) -> tuple[Iterator[Tensor], AudioInfo]:
    """Return `read_mono_blocks` of a file or a segment. `info.num_frames` is the clip's length."""
    start, duration = segment or (0.0, None)
    blocks, info = read_mono_blocks(path, start, duration, target_rate)
    _, frame_count = locate_window(path, info, start, duration)
    return blocks, replace(info, num_frames=frame_count)


def _process_tasks(
    encoder: Encoder,
    launcher: Executor | None,
    lookup: TableLookup | None,
    tasks: Iterator[ClipTask],
    stop: threading.Event,
) -> Iterator[list[ClipResult]]:
    """The loop of one worker thread."""
    batcher, buffers, submitted = Batcher(encoder, stop, launcher), BufferPool(), []
    result: _SubmittedClip | ClipResult
    for task in tasks:
        try:
            result = _submit_clip(batcher, buffers, lookup, task)
        except (AudioError, UsageError, OSError) as error:
            result = make_skipped_clip(task, error)
        if isinstance(result, _SubmittedClip):
            submitted.append(result)
        else:
            yield [result]
        # The batcher completes clips in order of submission.
        if done := list(itertools.takewhile(lambda clip: clip.embedding.is_complete, submitted)):
            del submitted[: len(done)]
            yield list(map(_collect_frames, done))
    if not stop.is_set():
        batcher.flush()
        yield list(map(_collect_frames, submitted))


def _submit_clip(
    batcher: Batcher, buffers: BufferPool, lookup: TableLookup | None, task: ClipTask
) -> _SubmittedClip | ShardEntry | None:
    """Add the clip to `batcher`, unless the cache has frames for the content of its file."""
    signature = try_get_file_signature(task.path)
    if signature is None:
        raise AudioError(f"{task.path} is missing.", "missing")
    result: _SubmittedClip | ShardEntry
    entry = lookup.find_by_content(task.row, task.path, signature) if lookup else NOT_FOUND
    if lookup and lookup.is_reusable(entry):
        if lookup.is_fully_recorded(task.row, entry, signature):
            return None
        result = lookup.make_alias(task.key, entry, signature)
    else:
        record = np.zeros((), CLIP_RECORD)
        record["size"], record["dates"] = signature.size, signature.timestamp_hash
        record["decoder_version"] = DECODER_VERSION
        has_loader = batcher.encoder.has_custom_loader
        content = _read_if_small(task, signature, buffers) if lookup and not has_loader else None
        if content:
            record["hash"] = compute_content_hash(content)
        elif lookup:
            record["hash"] = lookup.hash_file(task.path, signature)
        if has_loader:
            embedding = _add_loaded_file(batcher, task, record)
        else:
            embedding = _add_audio(batcher, task, content, record if lookup else None)
        result = _SubmittedClip(task, record, embedding)
    if try_get_file_signature(task.path) != signature:
        raise AudioError(f"{task.path} changed while it was read. Run again.", "changing")
    return result


def _add_loaded_file(
    batcher: Batcher, task: ClipTask, record: NDArray[np.void]
) -> PendingEmbedding:
    """Read the file with the encoder's `load` override, and add the result to `batcher`."""
    if task.segment:
        return batcher.add_input(batcher.encoder.load_segment(Path(task.path), *task.segment))
    loaded = batcher.encoder.load(Path(task.path))
    if isinstance(batcher.encoder, PrecomputedEncoder):
        # So that the leakage check finds an array that was saved again in another dtype or order.
        record["sample_hash"] = hash_array(loaded.numpy())
    return batcher.add_input(loaded)


def _read_if_small(
    task: ClipTask, signature: FileSignature, buffers: BufferPool
) -> memoryview | None:
    """Return the bytes of the file, unless the clip is a segment or the file is empty or large."""
    if task.segment or not 0 < signature.size <= _MAX_BUFFERED_FILE_BYTES:
        return None
    buffer = buffers.allocate(signature.size)
    return read_file_into(task.path, buffer)


def _add_audio(
    batcher: Batcher, task: ClipTask, content: memoryview | None, record: NDArray[np.void] | None
) -> PendingEmbedding:
    """Decode the clip into `batcher`, and set its duration, rate and sample hash in `record`."""
    encoder, (start, duration) = batcher.encoder, task.segment or (0.0, None)
    blocks, info = read_mono_arrays(
        task.path,
        start,
        duration,
        encoder.sample_rate,
        content=content,
        keep_int16=encoder.batch_runner.takes_sources,
    )
    if record is None:
        return batcher.add(blocks, info.sample_rate)
    hasher = SampleHasher(info.sample_rate)

    def hash_block(block: SourceSamples) -> SourceSamples:
        hasher.update(block)
        return block

    embedding = batcher.add(map(hash_block, blocks), info.sample_rate)
    record["duration"] = hasher.frame_count / info.sample_rate
    record["sample_rate"], record["sample_hash"] = info.sample_rate, hasher.hexdigest()
    return embedding


def _collect_frames(clip: _SubmittedClip) -> ClipResult:
    try:
        frames = clip.embedding.get_array()
    except AudioError as error:
        return make_skipped_clip(clip.task, error)
    clip.record["checksum"] = compute_frames_checksum(frames)
    return ShardEntry(clip.task.key, clip.record, frames)


def make_skipped_clip(task: ClipTask, error: AudioError | UsageError | OSError) -> SkippedClip:
    if isinstance(error, OSError):
        problem = "missing" if isinstance(error, FileNotFoundError) else "undecodable"
        message = f"{task.path} cannot be read: {error.strerror}."
    else:  # a UsageError reports an unsupported sample rate or segment
        problem = error.problem if isinstance(error, AudioError) else "undecodable"
        message = str(error) if task.path in str(error) else f"{task.path}: {error}"
    return SkippedClip(task.key, task.path, problem, message)
