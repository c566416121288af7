"""Find the cache entry of each clip of a table. The reader and the job share these rules.

An *entry* records that the clip with some key had a certain file size, content hash and timestamps.
Its shard's `Origin` adds the audio root and the hash of the CSV file that listed it. Entries are
never modified, so a key gains an entry whenever its audio changes. An *alias* is an entry without
frames: it records known content under new timestamps, another root or another CSV file.

A key alone is ambiguous, because unrelated user directories may have the same file names. The
entry of a clip is therefore chosen as follows:

- The *expected* entry is the key's newest under the table's root. For a published corpus, whose
  keys are unique, it is the key's newest under any root.
- If the file has the size and timestamps of the expected entry, that entry is used.
- If the file exists with others, it is hashed, and the entry with that hash is used.
- If the file is absent, the expected entry is used. If there is none, the directory may have been
  moved, and the entry of another root with the same CSV file is used, if it is unambiguous.
"""

import os
import threading
from collections.abc import Iterable
from functools import cache, cached_property, lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from aac_datasets.audio import DECODER_VERSION
from aac_datasets.audio.versions import is_result_outdated
from aac_datasets.base.files import FileSignature, compute_content_hash, try_get_file_signature
from aac_datasets.cache.format import CLIP_RECORD, Shard, ShardEntry
from aac_datasets.corpora.segments import SEGMENT_KEY, has_segments
from aac_datasets.corpora.table import ClipTable, Mask, RowIndices

NOT_FOUND = -1  # as an entry index or a key id
# The shard's index, the file position of the first frame in bytes, and the number of frames.
FRAME_LOCATION = np.dtype([("shard", "<i4"), ("start", "<i8"), ("length", "<i8")])
_MAX_FILES_COMPARED = 16  # to test whether two roots have the same audio


class CacheIndex:
    """The entries of all shards in flat arrays, oldest first. An entry is an index into them.

    Attributes:
        shards: Oldest first.
        keys: The distinct keys. A key's index in this array is its *key id*.
        key_ids: Each entry's key id.
        shard_indices: The shard that holds each entry.
        records: Each entry's CLIP_RECORD.
        locations: Each entry's FRAME_LOCATION. That of an alias is in another shard.
        has_frames: False for an alias whose frames were in a shard that is lost.
    """

    def __init__(self, shards: Iterable[Shard]) -> None:
        self.shards = sorted(shards, key=lambda shard: (shard.origin.written_ns, shard.path))
        entry_counts = [len(shard.keys) for shard in self.shards]
        self.shard_indices = np.repeat(np.arange(len(entry_counts)), entry_counts)
        self.records = _concatenate([shard.records for shard in self.shards], CLIP_RECORD)
        self.locations = np.empty(len(self.records), FRAME_LOCATION)
        self.locations["shard"] = self.shard_indices
        self.locations["start"] = _concatenate([s.byte_offsets for s in self.shards], np.int64)
        self.locations["length"] = _concatenate([np.diff(s.offsets) for s in self.shards], np.int64)
        chunks = [_to_arrow_strings(shard.keys) for shard in self.shards]
        keys = pa.chunked_array(chunks, pa.string()).combine_chunks()
        encoded = keys.dictionary_encode()
        self.keys, self.key_ids = encoded.dictionary, encoded.indices.to_numpy()
        if len(self.keys) < len(keys):
            self._resolve_aliases(keys)
        self.has_frames: Mask = self.locations["length"] > 0

    def get_key_ids(self, keys: pa.ChunkedArray) -> RowIndices:
        """Return the id of each of `keys`, or NOT_FOUND."""
        return np.asarray(pc.index_in(keys, value_set=self.keys).fill_null(NOT_FOUND), np.intp)

    def match_origin(self, root: str, listing_hash: str | None = None) -> Mask:
        """Return which entries have this audio root and, if one is given, this CSV hash."""
        origins = (shard.origin for shard in self.shards)
        matches = [o.root == root and listing_hash in (None, o.listing_hash) for o in origins]
        return np.array(matches, bool)[self.shard_indices]

    def find_newest(self, key_ids: RowIndices, mask: Mask | bool = True) -> RowIndices:
        """Return, for each key id, its newest entry in `mask` that has frames, or NOT_FOUND."""
        entries = np.flatnonzero(self.has_frames & mask)
        newest = np.full(len(self.keys) + 1, NOT_FOUND, np.intp)  # NOT_FOUND indexes the extra item
        np.maximum.at(newest, self.key_ids[entries], entries)
        return newest[key_ids]

    def have_same_audio(self, entries: RowIndices, other_entries: RowIndices) -> Mask:
        """Return, elementwise, whether both entries exist and have the same file hash."""
        is_same: Mask = (entries != NOT_FOUND) & (other_entries != NOT_FOUND)
        hashes = self.records["hash"]
        is_same[is_same] = hashes[entries[is_same]] == hashes[other_entries[is_same]]
        return is_same

    def get_entries(self, key_id: int) -> RowIndices:
        """Return the entries of one key that have frames, oldest first."""
        if key_id == NOT_FOUND:
            return np.empty(0, np.intp)
        entries, offsets = self._entries_by_key
        return entries[offsets[key_id] : offsets[key_id + 1]]

    @cached_property
    def _entries_by_key(self) -> tuple[RowIndices, RowIndices]:
        """The entries that have frames, sorted by key id, and the offset of each key id."""
        entries = np.flatnonzero(self.has_frames)
        entries = entries[np.argsort(self.key_ids[entries], kind="stable")]
        return entries, np.searchsorted(self.key_ids[entries], np.arange(len(self.keys) + 1))

    def _resolve_aliases(self, keys: pa.Array) -> None:
        """Point all entries of one key and file hash at the frames of the latest decoder."""
        records = self.records
        group_names = pc.binary_join_element_wise(_to_arrow_strings(records["hash"]), keys, "")
        groups = group_names.dictionary_encode().indices.to_numpy()
        stored = np.flatnonzero(self.locations["length"] > 0)
        stored = stored[np.argsort(-records["decoder_version"][stored], kind="stable")]
        stored_groups, first = np.unique(groups[stored], return_index=True)
        group_sources = np.full(len(records), NOT_FOUND)
        group_sources[stored_groups] = stored[first]
        entries = np.flatnonzero(group_sources[groups] != NOT_FOUND)
        sources = group_sources[groups[entries]]
        # An alias raises the decoder version only of frames with its checksum. Other frames are
        # older ones that remain after the shard that it refers to was lost.
        confirms = records["checksum"][entries] == records["checksum"][sources]
        versions = records["decoder_version"]
        np.maximum.at(versions, sources[confirms], versions[entries[confirms]])
        self.locations[entries] = self.locations[sources]
        for name in ("checksum", "duration", "sample_rate", "decoder_version", "sample_hash"):
            records[name][entries] = records[name][sources]


class FileHasher:
    """Computes content hashes. For a table with segments, it hashes each file only once."""

    def __init__(self, table: ClipTable) -> None:
        self._is_memoized = has_segments(table)
        self._hashes: dict[tuple[str, FileSignature], str] = {}
        self._locks: dict[str, threading.Lock] = {}  # by path

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_locks": {}}

    def __call__(self, path: str, signature: FileSignature) -> str:
        if not self._is_memoized:
            return compute_content_hash(path)
        with self._locks.setdefault(path, threading.Lock()):
            if (path, signature) not in self._hashes:
                self._hashes[path, signature] = compute_content_hash(path)
            return self._hashes[path, signature]


class TableLookup:
    """Applies the rules of the module docstring to the rows of one clip table.

    Attributes:
        root: The table's audio root, as `Origin.root` stores it.
        key_ids: Each row's key id in `index`, or NOT_FOUND.
        expected: Each row's expected entry, or NOT_FOUND.
    """

    def __init__(
        self, index: CacheIndex, table: ClipTable, hash_file: FileHasher | None = None
    ) -> None:
        self.index, self.table = index, table
        self.root = resolve_audio_root(table.root)
        self.hash_file = hash_file or FileHasher(table)
        self.key_ids = index.get_key_ids(table.column("key"))
        self.expected: RowIndices = index.find_newest(self.key_ids, index.match_origin(self.root))
        if not table.is_user_data:
            # Of two entries with equal content, that of this root has this file's timestamps.
            newest = index.find_newest(self.key_ids)
            is_same = index.have_same_audio(self.expected, newest)
            self.expected = np.where(is_same, self.expected, newest)
        self._may_be_former_root = cache(self._is_consistent_with_root)

    @cached_property
    def is_recorded_under_csv(self) -> Mask:
        """Which rows' expected audio has an entry with the table's CSV hash. All, without a CSV."""
        index, listing_hash = self.index, self.table.listing_hash
        if listing_hash is None:
            return np.ones(len(self.table), bool)
        entries = index.find_newest(self.key_ids, index.match_origin(self.root, listing_hash))
        return index.have_same_audio(entries, self.expected)

    def find_ambiguous_rows(self) -> Mask:
        """Return which rows' keys have an entry for other audio than the expected entry's."""
        index = self.index
        all_entries = np.arange(len(index.records))
        is_superseded = ~index.have_same_audio(all_entries, index.find_newest(index.key_ids))
        has_conflict = np.zeros(len(index.keys) + 1, bool)  # by key id
        has_conflict[index.key_ids[is_superseded & index.has_frames]] = True
        has_entry = index.find_newest(self.key_ids) != NOT_FOUND
        return np.asarray(has_entry & (has_conflict[self.key_ids] | (self.expected == NOT_FOUND)))

    def is_unchanged(self, row: int, signature: FileSignature) -> bool:
        """Return whether the row's expected entry has the size and timestamps of `signature`."""
        entry, records = self.expected[row], self.index.records
        return bool(
            entry != NOT_FOUND
            and signature.size == records["size"][entry]
            and signature.timestamp_hash == records["dates"][entry]
        )

    def is_reusable(self, entry: int) -> bool:
        """Return whether `entry` exists, and the current decoder computed or confirmed it."""
        versions = self.index.records["decoder_version"]
        return bool(entry != NOT_FOUND and versions[entry] >= DECODER_VERSION)

    def is_fully_recorded(self, row: int, entry: int, signature: FileSignature) -> bool:
        """Return whether the row needs no alias for a file with the content of `entry`.

        That is so if its expected entry has that content and `signature`, under the table's CSV.
        """
        hashes, expected = self.index.records["hash"], self.expected[row]
        is_expected = self.is_unchanged(row, signature) and hashes[entry] == hashes[expected]
        return bool(is_expected and self.is_recorded_under_csv[row])

    def make_alias(self, key: str, entry: int, signature: FileSignature) -> ShardEntry:
        """Return an alias of `entry` with the timestamps of `signature`."""
        record = np.array(self.index.records[entry].item(), CLIP_RECORD)
        record["dates"] = signature.timestamp_hash
        return ShardEntry(key, record, None)

    def find_by_size(self, row: int, size: int) -> RowIndices:
        """Return the entries of the row's key whose file had `size` bytes, oldest first."""
        entries = self.index.get_entries(self.key_ids[row])
        return entries[self.index.records["size"][entries] == size] if len(entries) else entries

    def find_by_content(self, row: int, path: str, signature: FileSignature) -> int:
        """Return the newest entry of the row's key with the content of `path`, or NOT_FOUND."""
        entries = self.find_by_size(row, signature.size)
        if len(entries):
            digest = self.hash_file(path, signature).encode()
            entries = entries[self.index.records["hash"][entries] == digest]
        return int(entries[-1]) if len(entries) else NOT_FOUND

    def find_without_audio(self, row: int) -> int:
        """Return the expected entry, else the only one of a root with the same CSV hash."""
        if self.expected[row] != NOT_FOUND or self.table.listing_hash is None:
            return int(self.expected[row])
        newest_by_root, roots = {}, set()
        for entry in self.index.get_entries(self.key_ids[row]):
            origin = self.index.shards[self.index.shard_indices[entry]].origin
            newest_by_root[origin.root] = int(entry)
            if origin.listing_hash == self.table.listing_hash:
                roots.add(origin.root)
        candidates = [newest_by_root[root] for root in filter(self._may_be_former_root, roots)]
        by_hash = {self.index.records["hash"][entry]: entry for entry in candidates}
        return next(iter(by_hash.values())) if len(by_hash) == 1 else NOT_FOUND

    def _is_consistent_with_root(self, root: str) -> bool:
        """Return False if `root` had other audio under the same keys, such as a noisy version."""
        index = self.index
        entries = index.find_newest(self.key_ids, index.match_origin(root))
        is_in_both = (entries != NOT_FOUND) & (self.expected != NOT_FOUND)
        if not index.have_same_audio(entries, self.expected)[is_in_both].all():
            return False
        matches = (
            self.hash_file(path, signature).encode() == index.records["hash"][entry]
            for path, entry in zip(self.table.get_audio_paths(), entries.tolist(), strict=True)
            if entry != NOT_FOUND and (signature := try_get_file_signature(path))
        )
        return all(islice(matches, _MAX_FILES_COMPARED))


def resolve_audio_root(directory: Path) -> str:
    """Return `directory` in the form of `Origin.root`."""
    return os.path.realpath(directory)


def is_entry_outdated(record: np.void, key: str, path: str, signature: FileSignature) -> bool:
    """Return whether an earlier decoder version decoded an entry's audio incorrectly.

    Args:
        record: The entry's CLIP_RECORD.
        key: The entry's key.
        path: A file with the entry's content hash.
        signature: The signature of that file.

    Raises:
        AudioError: If the file may be intact but cannot be read.
    """
    if not record["sample_rate"]:  # the encoder read the file without the decoder
        return False
    duration = None if SEGMENT_KEY.search(key) else float(record["duration"])
    return _is_file_outdated(path, signature, duration, int(record["sample_rate"]))


@lru_cache(maxsize=256)
def _is_file_outdated(
    path: str, _signature: FileSignature, duration: float | None, sample_rate: int
) -> bool:
    """Memoized, so that the segments of one file share one check."""
    return is_result_outdated(path, duration, sample_rate)


def _concatenate(arrays: list[NDArray[Any]], dtype: Any) -> NDArray[Any]:
    return np.concatenate(arrays, dtype=dtype) if arrays else np.empty(0, dtype)


def _to_arrow_strings(padded: NDArray[np.bytes_]) -> pa.Array:
    return pa.array(padded.tolist(), pa.string())
