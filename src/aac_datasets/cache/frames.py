"""Read clips' frames from a cache if it has them, and compute the others without storing them."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from contextlib import closing

import torch
from torch import Tensor

from aac_datasets.base.errors import AudioError
from aac_datasets.base.files import try_get_file_signature
from aac_datasets.base.progress import create_progress_bar
from aac_datasets.cache.pipeline import ClipTask, SkippedClip, make_skipped_clip, run_pipeline
from aac_datasets.cache.reader import EmbeddingCache
from aac_datasets.corpora.segments import format_fragment, get_bounds, make_segment
from aac_datasets.corpora.table import ClipTable
from aac_datasets.encoders import Encoder
from aac_datasets.encoders.fusion import FusedEncoder, fuse_frames, list_parts
from aac_datasets.encoders.precomputed import locate_file

_FUSED_CHUNK_SIZE = 256  # clips whose frames wait in memory for the other encoders
_KeyedResults = Generator[tuple[str, Tensor | SkippedClip], None, None]


def iter_clip_frames(
    tables: Sequence[ClipTable],
    cache: EmbeddingCache | None,
    get_encoder: Callable[[], Encoder],
    on_error: Callable[[SkippedClip], object],
    description: str,
) -> Generator[tuple[int, Tensor], None, None]:
    """Yield (row, frames) for each readable clip: first the cached ones, in no fixed order.

    Args:
        tables: One or more. A row counts through all of them.
        cache: A cache of the encoder's frames. The entry of a file that has changed is not used.
        get_encoder: Called only if a file must be encoded.
        on_error: Called for each clip that cannot be read.
        description: The label of the progress bar.
    """
    rows, uncached_rows, files = itertools.count(), [], []
    with create_progress_bar(description, sum(map(len, tables)), tables[0].noun) as bar:
        for table in tables:
            embeddings = cache.bind(table) if cache else None
            pairs = zip(table.get_audio_paths(), get_bounds(table), strict=True)
            for index, (path, bounds) in enumerate(pairs):
                if (frames := embeddings.try_read(index) if embeddings else None) is None:
                    uncached_rows.append(next(rows))
                    files.append((path, *bounds))
                else:
                    yield next(rows), frames
                    bar.update()
        with closing(embed_files(files, get_encoder)) as results:
            for indices, result in results:
                if isinstance(result, SkippedClip):
                    on_error(result)
                else:
                    yield from ((uncached_rows[index], result) for index in indices)
                bar.update(len(indices))


def embed_files(
    files: Sequence[tuple[str, float | None, float | None]], get_encoder: Callable[[], Encoder]
) -> Generator[tuple[list[int], Tensor | SkippedClip], None, None]:
    """Embed audio files on all cores, without reading or writing a cache.

    Args:
        files: The (path, start, end) of each clip, in seconds. None is the file's start or end.
        get_encoder: Returns the encoder. It is not called if none of the files exists.

    Yields:
        For each distinct clip, in order of completion: its indices in `files`, and either its
        float32 frames of shape (frames, dim) or the reason why it was skipped.
    """
    indices, tasks = defaultdict(list), []
    for index, (path, start, end) in enumerate(files):
        indices[path + format_fragment(start, end)].append(index)
    for key, (index, *_) in indices.items():
        path, start, end = files[index]
        if signature := try_get_file_signature(path):
            tasks.append(ClipTask(index, key, path, signature.size, make_segment(start, end)))
        else:
            yield indices[key], SkippedClip(key, path, "missing", f"{path} is missing.")
    if not tasks:
        return
    encoder = get_encoder()
    embed = _embed_with_parts if isinstance(encoder, FusedEncoder) else _embed_tasks
    with closing(embed(encoder, tasks)) as results:
        for key, value in results:
            yield indices[key], value


def _embed_tasks(encoder: Encoder, tasks: Sequence[ClipTask]) -> _KeyedResults:
    with run_pipeline(encoder, tasks) as batches:
        for result in filter(None, itertools.chain.from_iterable(batches)):
            value = result if isinstance(result, SkippedClip) else torch.from_numpy(result.frames)
            yield result.key, value


def _embed_with_parts(encoder: Encoder, tasks: Sequence[ClipTask]) -> _KeyedResults:
    """Run a pipeline for each part of a fused encoder, on one chunk of `tasks` at a time."""
    for start in range(0, len(tasks), _FUSED_CHUNK_SIZE):
        pending = {task.key: task for task in tasks[start : start + _FUSED_CHUNK_SIZE]}
        outputs: dict[str, list[Tensor]] = {key: [] for key in pending}
        for part in list_parts(encoder):
            located, name = [], part.identity.name
            for task in list(pending.values()):
                try:
                    located.append(task._replace(path=locate_file(task.path, name)))
                except AudioError as error:
                    yield task.key, make_skipped_clip(pending.pop(task.key), error)
            for key, value in list(_embed_tasks(part, located)):
                if isinstance(value, SkippedClip):
                    yield pending.pop(key).key, value
                else:
                    outputs[key].append(value)
        yield from ((key, fuse_frames(outputs.pop(key))) for key in pending)
