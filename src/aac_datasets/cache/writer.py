"""Write shards: of new entries, of revalidated entries, and of those saved from a damaged shard."""

import io
import logging
import os
import re
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from aac_datasets.audio import DECODER_VERSION
from aac_datasets.base.errors import AudioError
from aac_datasets.base.files import back_up_file, try_get_file_signature
from aac_datasets.base.parallel import iter_in_threads
from aac_datasets.base.progress import create_progress_bar
from aac_datasets.cache.directory import ALIAS_DIRECTORY, CacheDirectory
from aac_datasets.cache.format import (
    STORAGE_DTYPES,
    DamagedShardError,
    Origin,
    Shard,
    ShardEntry,
    convert_to_storage,
    read_frames,
    write_shard,
)
from aac_datasets.cache.index import NOT_FOUND, TableLookup, is_entry_outdated
from aac_datasets.encoders import EncoderIdentity
from aac_datasets.encoders.identity import PRECOMPUTED

log = logging.getLogger(__name__)

SHARD_BYTES = 128 * 2**20
SHARD_CLIPS = 2048  # bounds the per-entry overhead, which dominates for short clips
# The flush interval, which bounds the work lost to a kill. It doubles from the first value to the
# second, so that a short job loses little and a long job does not write many small files.
SHARD_SECONDS = (2.0, 120.0)

_TEMPORARY_NAME = re.compile(r"\.[0-9a-f]{32}\.tmp")
_ABANDONED_SECONDS = 3600


class ShardWriter:
    """Buffers entries, and writes each shard in a background thread while the next one fills.

    Args:
        directory: The cache.
        encoder: The identity of the encoder that computed the frames.
        origin: The shards' origin. Their `written_ns` exceeds its value, even if the clock is slow.
        storage: The dtype to store the frames in.
    """

    def __init__(
        self, directory: Path, encoder: EncoderIdentity, origin: Origin, storage: str = "float32"
    ) -> None:
        self._directory, self._encoder = directory, encoder
        self._origin, self._storage = origin, storage
        self._entries: list[ShardEntry] = []
        self._byte_count = 0
        self._flush_interval, self._flush_time = SHARD_SECONDS[0], time.monotonic()
        self._executor = ThreadPoolExecutor(1, "write")
        self._last_write: Future[None] = self._executor.submit(lambda: None)

    def add(self, entry: ShardEntry) -> None:
        """Buffer `entry`. Raises AudioError if its frames overflow the storage dtype."""
        entry = convert_to_storage(entry, self._storage, self._encoder.architecture == PRECOMPUTED)
        self._entries.append(entry)
        self._byte_count += 0 if entry.frames is None else entry.frames.nbytes

    def flush_if_due(self) -> None:
        """Start writing a shard if the buffer is full or the flush interval has elapsed."""
        if self._last_write.done():
            self._last_write.result()  # raises, so that a full disk stops the job immediately
        is_expired = time.monotonic() - self._flush_time >= self._flush_interval
        is_full = self._byte_count >= SHARD_BYTES or len(self._entries) >= SHARD_CLIPS
        if is_full or (is_expired and self._entries):
            self._flush()
            self._flush_interval = min(2 * self._flush_interval, SHARD_SECONDS[1])

    def close(self) -> None:
        """Write the remaining entries, and wait until they are on disk."""
        with self._executor:
            self._flush()
            self._last_write.result()

    def _flush(self) -> None:
        self._last_write.result()
        entries, self._entries = self._entries, []
        self._last_write = self._executor.submit(self._write_entries, entries)
        self._byte_count, self._flush_time = 0, time.monotonic()

    def _write_entries(self, entries: list[ShardEntry]) -> None:
        by_directory = {
            self._directory: [entry for entry in entries if entry.frames is not None],
            self._directory / ALIAS_DIRECTORY: [entry for entry in entries if entry.frames is None],
        }
        for directory, group in by_directory.items():
            if group:
                written_ns = max(time.time_ns(), self._origin.written_ns + 1)
                self._origin = replace(self._origin, written_ns=written_ns)
                write_shard(directory, self._encoder, self._origin, group, self._storage)


def open_writer(cache: CacheDirectory, lookup: TableLookup) -> ShardWriter:
    """Return a writer for `lookup.table`, whose shards are newer than all in `lookup.index`."""
    assert cache.encoder is not None
    newest_ns = max((shard.origin.written_ns for shard in lookup.index.shards), default=0)
    origin = Origin(lookup.root, lookup.table.listing_hash, newest_ns)
    return ShardWriter(cache.path, cache.encoder, origin, cache.storage)


def revalidate_entries(
    cache: CacheDirectory, lookup: TableLookup, thread_count: int | None
) -> bool:
    """Check the table's entries of earlier decoder versions against the audio that is on disk.

    A correct entry gets the current version: in `lookup.index` and, if `cache` is writable, through
    an alias. The job recomputes the entries that keep their version. No encoder is needed.

    Returns:
        Whether any entry was confirmed.
    """
    index, table = lookup.index, lookup.table
    is_earlier = index.has_frames & (index.records["decoder_version"] < DECODER_VERSION)
    rows = np.flatnonzero(np.isin(lookup.key_ids, index.key_ids[is_earlier])).tolist()
    rows = [row for row in rows if try_get_file_signature(table.get_audio_path(row))]
    if not rows:
        return False
    is_writable, is_any_confirmed = os.access(cache.path, os.W_OK), False
    check = partial(_revalidate_row, lookup)
    with (
        closing(iter_in_threads(check, rows, thread_count, wait_on_interrupt=False)) as results,
        create_progress_bar(f"Checking cached clips of {table.name}", len(rows)) as bar,
        closing(open_writer(cache, lookup)) as writer,
    ):
        for _, result in results:
            if result:
                entry, alias = result
                index.records["decoder_version"][entry], is_any_confirmed = DECODER_VERSION, True
                if is_writable:
                    writer.add(alias)
            bar.update()
            writer.flush_if_due()
    return is_any_confirmed


def _revalidate_row(lookup: TableLookup, row: int) -> tuple[int, ShardEntry] | None:
    """If the row has a correct entry of an earlier decoder, return it and a confirming alias."""
    key, path = lookup.table.value("key", row), lookup.table.get_audio_path(row)
    if (signature := try_get_file_signature(path)) is None:
        return None
    try:
        if lookup.is_unchanged(row, signature):
            entry = int(lookup.expected[row])
        else:
            entry = lookup.find_by_content(row, path, signature)
        if entry == NOT_FOUND or lookup.is_reusable(entry):
            return None
        if is_entry_outdated(lookup.index.records[entry], key, path, signature):
            return None
    except (AudioError, OSError):  # the job reports the error when it reads the file
        return None
    alias = lookup.make_alias(key, entry, signature)
    alias.record["decoder_version"] = DECODER_VERSION
    return entry, alias


def repair_shards(cache: CacheDirectory, *, verify: bool) -> None:
    """Quarantine the damaged shards of `cache`, so that the job recomputes the lost entries.

    Frames are checksummed in every shard if `verify`, else in shards with an unexpected mtime.
    """
    for path in cache.damaged_paths:
        _quarantine_shard(path)
    for shard in cache.shards.values():
        with suppress(FileNotFoundError):  # another process has just quarantined it
            if not shard.offsets[-1]:
                continue  # aliases have no frames
            if not verify and shard.path.stat().st_mtime == shard.origin.expected_mtime:
                continue
            intact = _read_intact_entries(shard)
            if len(intact) == len(shard.keys):
                continue
            # The intact entries are saved because their audio may be gone. Concurrent workers may
            # both save them, which only duplicates them.
            if intact and shard.path.exists():
                write_shard(shard.path.parent, shard.encoder, shard.origin, intact, shard.storage)
            _quarantine_shard(shard.path)


def remove_abandoned_files(cache: CacheDirectory) -> None:
    """Delete the temporary files that killed jobs left over `_ABANDONED_SECONDS` ago."""
    for directory in cache.shard_directories:
        for path in directory.glob(".*.tmp"):
            with suppress(OSError):
                is_old = time.time() - path.stat().st_ctime > _ABANDONED_SECONDS
                if is_old and _TEMPORARY_NAME.fullmatch(path.name):
                    path.unlink()


def _read_intact_entries(shard: Shard) -> list[ShardEntry]:
    entries = []
    columns = shard.keys, shard.records, shard.byte_offsets.tolist(), np.diff(shard.offsets)
    with io.FileIO(shard.path) as file:
        for key, record, byte_offset, length in zip(*columns, strict=True):
            frames = np.empty((length, shard.encoder.dim), STORAGE_DTYPES[shard.storage])
            with suppress(DamagedShardError):
                read_frames(file, byte_offset, frames, record["checksum"])
                entries.append(ShardEntry(key.decode(), record, frames))
    return entries


def _quarantine_shard(path: Path) -> None:
    with suppress(FileNotFoundError):
        backup = back_up_file(path)
        log.warning(
            "%s is damaged, and is now %s. Delete it once no clip is missing.", path, backup.name
        )
