"""The search index: the vectors of a set's clips, stored with what identifies their files."""

import hashlib
import json
import logging
import os
from collections.abc import Callable
from contextlib import closing, suppress
from functools import cached_property
from itertools import chain
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from aac_datasets.audio import DECODER_VERSION
from aac_datasets.base.errors import DataError, UsageError
from aac_datasets.cache import EmbeddingCache
from aac_datasets.cache.frames import iter_clip_frames
from aac_datasets.cache.fusion import FusedEmbeddings, locate_files
from aac_datasets.corpora.segments import get_clip_names
from aac_datasets.corpora.table import ClipTable, RowIndices
from aac_datasets.encoders import EncoderIdentity
from aac_datasets.retrieval.model import RetrievalModel, iter_frame_batches
from aac_datasets.retrieval.vectors import OVERFLOW_MESSAGE, ClipVectors, select_top
from aac_datasets.training.checkpoints import write_weights

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
ErrorCallback = Callable[[str], None]  # receives the message for a clip that cannot be read
# A row per clip: a hash of its path and segment, then the size, mtime and ctime of each file.
Signatures = NDArray[np.int64]
CacheGetter = Callable[[], EmbeddingCache | None]

_ABSENT = -1  # as a size


class Hit(NamedTuple):
    """A clip that a search found. A higher `score` is a better match."""

    file_name: str
    score: float
    path: str

    def to_dict(self) -> dict[str, Any]:
        """Return an item of `search --json`."""
        return {"file_name": self.file_name, "score": self.score, "path": self.path}


class SearchIndex:
    """The clips of `table` in memory, as their files were when `Retriever.index` returned."""

    def __init__(self, model: RetrievalModel, table: ClipTable, clips: ClipVectors) -> None:
        self._model, self.table, self.clips = model, table, clips

    def __len__(self) -> int:
        return len(self.table)

    def search(self, query: str, top_k: int = 10) -> list[Hit]:
        """Return the `top_k` clips that match the text `query` best, best first."""
        validate_query(query, top_k)
        scores = next(self.clips.iter_scores(self._model.embed_texts([query])))
        return [
            Hit(self._names[row], float(scores[row]), self.table.get_audio_path(row))
            for row in select_top(scores, top_k)
        ]

    @cached_property
    def _names(self) -> list[str]:
        return get_clip_names(self.table)


def validate_query(query: str, top_k: int) -> None:
    """Raise UsageError unless these are valid arguments of `SearchIndex.search`."""
    if not (isinstance(query, str) and query.strip()):
        raise UsageError(f"query is {query!r:.80}. Describe a sound, such as 'a dog barks'.")
    if query.encode(errors="replace").decode() != query:
        raise UsageError(f"query is {query!a:.80}, which is not valid Unicode. Give it as UTF-8.")
    if not isinstance(top_k, Integral) or top_k < 1:
        raise UsageError(f"top_k is {top_k!r}. Give an integer of 1 or more.")


def update_index(
    model: RetrievalModel,
    table: ClipTable,
    directory: Path,
    get_cache: CacheGetter,
    on_error: ErrorCallback,
) -> SearchIndex:
    """Return the index of `table`. Only clips whose files are new or have changed are embedded.

    Args:
        model: Its `digest` is part of the index file's name, so no other model reads that file.
        table: The clips.
        directory: Holds a file for each model and set.
        get_cache: Returns the embedding cache from which to read frames, if there is one.
        on_error: Called for each clip that cannot be read or embedded. The index omits it.
    """
    key = [FORMAT_VERSION, DECODER_VERSION, model.digest, *_identify_table(table)]
    path = directory / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]}.safetensors"
    # Read before the frames, so that a file that changes meanwhile is embedded again next time.
    signatures = _read_signatures(table, model.identity, get_cache)
    stored_signatures, stored = _read_index(path, key)
    if stored is not None and np.array_equal(signatures, stored_signatures):
        return SearchIndex(model, table, stored)
    stored_rows = {row.tobytes(): index for index, row in enumerate(stored_signatures)}
    sources = np.array([stored_rows.get(row.tobytes(), -1) for row in signatures], np.intp)
    is_indexed = sources >= 0
    clips = ClipVectors(torch.empty(len(table), model.dim), torch.empty(len(table)))

    def insert(rows: RowIndices, values: ClipVectors) -> None:
        clips.vectors[rows], clips.offsets[rows], is_indexed[rows] = *values, True

    if stored is not None:
        insert(np.flatnonzero(is_indexed), stored.take(sources[is_indexed]))
    try:
        if len(new_rows := np.flatnonzero(~is_indexed)):
            frames = iter_clip_frames(
                [table.take(new_rows)],
                get_cache(),
                lambda: model.encoder,
                lambda clip: on_error(clip.message),
                "Indexing",
            )
            with closing(frames):
                for indices, batch in iter_frame_batches(frames):
                    rows, values = new_rows[indices], model.embed_clips(batch)
                    has_overflow = values.find_overflows()
                    insert(rows[~has_overflow], values.take(np.flatnonzero(~has_overflow)))
                    for row in rows[has_overflow]:
                        on_error(f"{table.get_audio_path(row)} {OVERFLOW_MESSAGE}")
    finally:  # an interrupted call keeps its work
        if not is_indexed.all():
            clips, signatures = clips.take(np.flatnonzero(is_indexed)), signatures[is_indexed]
        if len(signatures) and not np.array_equal(signatures, stored_signatures):
            _write_index(path, key, signatures, clips)
    if not len(signatures):
        raise DataError(f"No clip of {table.name} can be read, so there is nothing to search.")
    return SearchIndex(model, table.take(is_indexed), clips)


def _identify_table(table: ClipTable) -> tuple[str, str]:
    """Return a root and a name that are equal for every spelling of the path of a user's set."""
    is_path = table.is_user_data and os.path.exists(table.name)  # noqa: PTH110 (it never raises)
    return str(table.root.resolve()), os.path.realpath(table.name) if is_path else table.name


def _write_index(path: Path, key: list[Any], signatures: Signatures, clips: ClipVectors) -> None:
    """Store the index. The search does not depend on that, so a failure is only logged."""
    tensors = {"vectors": clips.vectors, "offsets": clips.offsets}
    try:
        write_weights(path, tensors | {"signatures": torch.from_numpy(signatures)}, key)
    except OSError as error:
        log.warning(
            "The index cannot be stored in %s (%s), so the next search embeds these clips again. "
            "Give a writable directory as --index.",
            *(path.parent, error),
        )


def _read_index(path: Path, key: list[Any]) -> tuple[Signatures, ClipVectors | None]:
    """Memory-map the file `path`. An absent, unreadable or damaged one gives no rows."""
    with suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
        if (file.metadata() or {}).get("note") == json.dumps(key):
            vectors = ClipVectors(file.get_tensor("vectors"), file.get_tensor("offsets"))
            return file.get_tensor("signatures").numpy(), vectors
    return np.empty((0, 0), np.int64), None


def _read_signatures(
    table: ClipTable, encoder: EncoderIdentity, get_cache: CacheGetter
) -> Signatures:
    """An absent file is identified by the length and the checksum of its cached frames."""
    columns: list[NDArray[Any]] = [
        pd.util.hash_array(np.array(table.values("key"), object), categorize=False)
    ]
    for index, part in enumerate(encoder.parts or [encoder]):  # each may read other files
        files = locate_files(table, part.name) if index else table
        values = chain.from_iterable(map(_stat_file, files.get_audio_paths()))
        statuses = np.fromiter(values, np.int64).reshape(-1, 3)
        if (is_absent := statuses[:, 0] == _ABSENT).any() and (cache := get_cache()):
            cached = cache.bind(table.take(is_absent))
            records = (cached.parts[index] if isinstance(cached, FusedEmbeddings) else cached).rows
            statuses[is_absent, 1], statuses[is_absent, 2] = records["length"], records["checksum"]
        columns.append(statuses)
    return np.column_stack([column.view(np.int64) for column in columns])


def _stat_file(path: str) -> tuple[int, int, int]:
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path per clip would double the time)
    except OSError:
        return _ABSENT, 0, 0
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
