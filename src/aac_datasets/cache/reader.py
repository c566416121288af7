"""Read embeddings from a cache. This module never writes to disk."""

import io
import logging
import mmap
import os
import shlex
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, Self
from weakref import WeakSet

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from aac_datasets.audio import DECODER_VERSION
from aac_datasets.base.environment import PathLike, expand_path
from aac_datasets.base.errors import AudioError, DataError, MissingDataError, format_names
from aac_datasets.base.files import FileSignature, get_file_signature, try_get_file_signature
from aac_datasets.cache.directory import (
    PENDING,
    CacheDirectory,
    find_failures,
    list_caches,
    read_key_lists,
    read_listing,
    remove_finished_keys,
)
from aac_datasets.cache.format import (
    CLIP_RECORD,
    STORAGE_DTYPES,
    DamagedShardError,
    Frames,
    copy_as_float32,
    read_frames,
)
from aac_datasets.cache.index import (
    FRAME_LOCATION,
    NOT_FOUND,
    CacheIndex,
    FileHasher,
    TableLookup,
    is_entry_outdated,
    resolve_audio_root,
)
from aac_datasets.corpora.segments import SEGMENT_KEY
from aac_datasets.corpora.table import USER_CORPUS, ClipTable, Mask, RowIndices
from aac_datasets.encoders import EncoderIdentity
from aac_datasets.encoders.loading import get_encoder_flags, guess_encoder_flags
from aac_datasets.selection import Selection
from aac_datasets.selection.filters import Durations

log = logging.getLogger(__name__)

# The entry of one table row. `reason` says why there is none, if `cached` is False.
_ROW_RECORD = np.dtype(
    [*FRAME_LOCATION.descr, *CLIP_RECORD.descr, ("cached", "?"), ("reason", "u1")]
)
_ABSENT, _CHANGED, _AMBIGUOUS, _OUTDATED = range(4)
_REASON_MESSAGES = {
    _ABSENT: "is not in the cache {cache}. Add it",
    _CHANGED: "differs from the audio that was embedded into {cache}. Recompute it",
    _AMBIGUOUS: "is not on disk, and {cache} has that name only from other directories, none of "
    "which is known to be this one. Move the directory back to where it was embedded, or restore "
    "its audio and embed it",
    _OUTDATED: "was decoded wrongly by the earlier release that embedded it into {cache}. "
    "Recompute it",
}

_OPEN_MAPS: "WeakSet[mmap.mmap]" = WeakSet()  # of this process
_ReadRequest = tuple[int, int, Frames]  # the table row, its byte offset in the shard, the output


class EmbeddingCache:
    """A read-only snapshot of the cache in the directory `folder`.

    Attributes:
        folder: The absolute path of the cache.
        encoder: The identity of the encoder that computed the frames.
        storage: The dtype on disk, "float32" or "float16".
    """

    def __init__(self, folder: PathLike) -> None:
        self.folder = expand_path(folder).absolute()
        # Read before the shards. Otherwise the clips of a job that ends in between are in neither.
        pending_lists = list(read_key_lists(self.folder, PENDING))
        directory = CacheDirectory(self.folder)
        self._damaged_paths = directory.damaged_paths
        if directory.encoder is None:
            if self._damaged_paths:
                raise self._make_damage_error("aac-datasets embed")
            raise _make_no_cache_error(self.folder, str(folder))
        self.encoder, self.storage = directory.encoder, directory.storage
        self._index = directory.index
        self._pending = [remove_finished_keys(directory, pending) for pending in pending_lists]

    def bind(self, table: ClipTable, selection: Selection | None = None) -> "ClipEmbeddings":
        """Look up the entry of each clip. A file is accessed only if its key is ambiguous.

        Args:
            table: The clips.
            selection: The selection that produced `table`. It completes the suggested command.

        Raises:
            DataError: If clips may be missing only because of a damaged shard or an unfinished
                job. A dataset that omits missing clips would otherwise shrink silently.
        """
        lookup = TableLookup(self._index, table)
        rows, command = _look_up_rows(lookup), self._format_command(table, selection)
        if self._damaged_paths:
            if not rows["cached"].all():
                raise self._make_damage_error(command)
            log.warning("%s", self._make_damage_error(command))
        for pending in self._pending if selection and selection.allows_missing else ():
            if (is_pending := table.isin("key", pending.keys)).any():
                keys = table.take(is_pending).values("key")
                raise MissingDataError(
                    f"The cache {self.folder} is incomplete: a job that has not finished was to "
                    f"embed {len(keys):,} more clip(s) ({format_names(keys)}). Wait for it or, "
                    f"where the audio is, run: {command}\nTo do without those clips, delete "
                    f"{pending.path}."
                )
        shards = _ShardMaps([str(shard.path) for shard in self._index.shards], self.storage)
        verified = _allocate_shared_zeros(len(rows), bool)
        return ClipEmbeddings(
            table, self.encoder, str(self.folder), command, shards, rows, verified, lookup.hash_file
        )

    def list_audio_paths(self, directory: Path) -> list[str]:
        """Return the sorted relative paths of the files that `embed` found in `directory`."""
        if self._damaged_paths:
            raise self._make_damage_error(f"aac-datasets embed {shlex.quote(str(directory))}")
        index, root, prefix = self._index, resolve_audio_root(directory), f"{USER_CORPUS}/"
        key_ids = np.unique(index.key_ids[index.match_origin(root) & index.has_frames])
        keys = index.keys.take(key_ids).to_pylist()
        for pending in self._pending:
            keys += pending.keys if pending.root == root else []
        keys = [key for key in keys if key.startswith(prefix) and not SEGMENT_KEY.search(key)]
        paths = {key.removeprefix(prefix) for key in keys}
        paths = {path for path in paths if PurePosixPath(path).parts[0] not in ("/", "..")}
        listing = read_listing(self.folder, root)
        return sorted(paths if listing is None else paths & set(listing))

    def _format_command(self, table: ClipTable, selection: Selection | None) -> str:
        """Return the shell command that embeds `table` into this cache."""
        arguments = ["aac-datasets", "embed", table.name]
        if selection and (selection.splits or selection.criteria.exclude):
            arguments += ["--root", str(selection.root)]
        elif not table.is_user_data:
            arguments += ["--root", str(table.root)]
        if selection:
            arguments += selection.criteria.to_flags()
            arguments += selection.splits[0].format_layout_flags() if selection.splits else []
        return shlex.join([*arguments, "--out", str(self.folder), *get_encoder_flags(self.encoder)])

    def _make_damage_error(self, command: str) -> DataError:
        names = format_names(path.name for path in self._damaged_paths)
        return DataError(
            f"The cache {self.folder} has truncated or damaged shards: {names}. "
            f"Copy them again, or recompute their clips with: {command}"
        )


@dataclass(frozen=True, eq=False)
class ClipEmbeddings:
    """The cached embeddings of the rows of `table`.

    It pickles as arrays, without open files, so it is cheap to send to DataLoader workers.
    """

    table: ClipTable
    encoder: EncoderIdentity
    folder: str  # the cache directory
    command: str  # the shell command that embeds `table` into this cache
    shards: "_ShardMaps" = field(repr=False)
    rows: NDArray[np.void] = field(repr=False)  # a _ROW_RECORD per table row
    verified: Mask = field(repr=False)  # which rows' frames have passed their checksum
    hash_file: FileHasher = field(repr=False)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def is_cached(self) -> Mask:
        """Which rows have an entry. `read` still raises if the audio has changed since."""
        return self._get_column("cached")

    @property
    def lengths(self) -> NDArray[np.int64]:
        """The number of frames of each clip; 0 if it is not cached."""
        return self._get_column("length")

    @property
    def durations(self) -> NDArray[np.float64]:
        """The audio duration of each clip, in seconds; NaN if it is not cached."""
        return self._get_column("duration")

    @property
    def sample_rates(self) -> NDArray[np.int32]:
        """The sample rate of each clip's file, in Hz; 0 if it is not cached."""
        return self._get_column("sample_rate")

    @property
    def sample_hashes(self) -> list[str | None]:
        """`hash_samples` of each clip's mono samples, at the file's sample rate.

        None if the clip is not cached, is not audio, or has an entry that predates the hash.
        """
        return [digest.decode() or None for digest in self.rows["sample_hash"].tolist()]

    def read(self, row: int) -> Tensor:
        """Return a new float32 tensor of shape (frames, dim) for the clip at index `row`."""
        frames = np.empty((self.rows["length"][row], self.encoder.dim), np.float32)
        self._read_rows([row], [self.table.get_audio_path(row)], frames[None])
        return torch.from_numpy(frames)

    def try_read(self, row: int) -> Tensor | None:
        """Like `read`, but return None if the clip is not cached, has changed or is damaged."""
        if not self.is_cached[row]:
            return None
        try:
            return self.read(row)
        except DataError as error:
            log.info("%s. Its audio is read instead.", error)
            return None

    def read_padded(self, rows: Sequence[int], out: Tensor) -> None:
        """Read a zero-padded batch, with one copy per clip; `read` and padding would take two.

        Args:
            rows: The indices of the clips.
            out: The contiguous float32 tensor to fill, of shape (len(rows), max frames, dim).
        """
        paths = self.table.take(np.array(rows, np.intp)).get_audio_paths()
        self._read_rows(list(rows), paths, out.numpy())

    def take(self, rows: RowIndices | Mask) -> Self:
        """Return the embeddings of a subset, given as indices or as a boolean mask."""
        return replace(
            self, table=self.table.take(rows), rows=self.rows[rows], verified=self.verified[rows]
        )

    def validate_complete(self, required: Mask | bool = True) -> None:
        """Raise DataError if a `required` row is not cached, so that no epoch fails midway."""
        missing = np.flatnonzero(~self.is_cached & required)
        if not len(missing):
            return
        self._validate_not_skipped(missing)
        if (reason := self.rows["reason"][missing[0]]) != _ABSENT:
            raise self._make_row_error(missing[0], reason)
        raise MissingDataError(
            f"The cache {self.folder} is incomplete: it lacks {len(missing):,} of the "
            f"{len(self):,} clips of {self.table.name} "
            f"({format_names(self.table.take(missing).values('key'))}). "
            f"Wait for the jobs that fill it, or add them with: {self.command}"
        )

    def validate_decoder_version(self) -> None:
        """Raise DataError if an earlier decoder misread a clip whose audio is on disk."""
        is_earlier = self.is_cached & (self.rows["decoder_version"] < DECODER_VERSION)
        for row in np.flatnonzero(is_earlier).tolist():
            path = self.table.get_audio_path(row)
            if signature := try_get_file_signature(path):
                self._validate_entry(row, path, signature)

    def _pad_separate_reads(self, rows: Sequence[int], out: Tensor) -> None:
        """Implement `read_padded` for a subclass that overrides `read`."""
        for row, padded in zip(rows, out.zero_(), strict=True):
            frames = self.read(row)
            padded[: len(frames)] = frames

    def _get_column(self, name: str) -> NDArray[Any]:
        view = self.rows[name]  # not a copy, because a dataset calls this for every item
        view.flags.writeable = False
        return view

    def _read_rows(self, rows: list[int], audio_paths: list[str], out: Frames) -> None:
        """Fill `out[i]` with the frames of `rows[i]`, followed by zeros.

        The first read of a row verifies its checksum. Later reads copy from a memory map.
        """
        records = self.rows[rows]
        columns = (
            records[name].tolist()
            for name in ("shard", "start", "length", "decoder_version", "size", "dates")
        )
        unverified: dict[int, list[_ReadRequest]] = defaultdict(list)  # by shard
        verified: dict[int, list[_ReadRequest]] = defaultdict(list)
        for row, path, padded, is_verified, shard, start, length, version, size, timestamps in zip(
            rows, audio_paths, out, self.verified[rows].tolist(), *columns, strict=True
        ):
            if not length:
                raise self._make_row_error(row, self.rows["reason"][row])
            signature = try_get_file_signature(path)
            if signature is not None and (
                signature.size != size
                or signature.timestamp_hash != timestamps
                or version < DECODER_VERSION
            ):
                self._validate_entry(row, path, signature)
            padded[length:] = 0
            (verified if is_verified else unverified)[shard].append((row, start, padded[:length]))
        for shard, requests in verified.items():
            if not self.shards.try_copy(shard, requests):
                unverified[shard] += requests
        for shard, requests in unverified.items():
            self._read_and_verify(self.shards.paths[shard], requests)

    def _read_and_verify(self, shard_path: str, requests: Sequence[_ReadRequest]) -> None:
        row = requests[0][0]
        try:
            with io.FileIO(shard_path) as file:
                for row, byte_offset, out in requests:
                    needs_conversion = self.shards.dtype != out.dtype
                    stored = np.empty(out.shape, self.shards.dtype) if needs_conversion else out
                    read_frames(file, byte_offset, stored, self.rows["checksum"][row])
                    if needs_conversion:
                        copy_as_float32(stored, out)
                    self.verified[row] = True
        except (DamagedShardError, FileNotFoundError) as error:
            cause = error if isinstance(error, DataError) else f"{error.filename} is gone"
            raise DataError(
                f"The embedding of {self.table.value('key', row)!r} cannot be read: {cause}. "
                f"Repair the cache, then open it again: {self.command} --verify"
            ) from None

    def _validate_entry(self, row: int, path: str, signature: FileSignature) -> None:
        """Raise unless the entry is of this file's content, as the current decoder reads it."""
        record = self.rows[row]
        if signature.size != record["size"] or (
            signature.timestamp_hash != record["dates"]
            and self.hash_file(path, signature).encode() != record["hash"]
        ):
            self._validate_not_skipped(np.array([row]))
            raise self._make_row_error(row, _CHANGED)
        if record["decoder_version"] < DECODER_VERSION:
            with suppress(AudioError):  # inaccessible audio counts as absent
                if is_entry_outdated(record, self.table.value("key", row), path, signature):
                    self._validate_not_skipped(np.array([row]))
                    raise self._make_row_error(row, _OUTDATED)
        if self.rows.flags.writeable:  # memoize both checks
            record["dates"], record["decoder_version"] = signature.timestamp_hash, DECODER_VERSION

    def _validate_not_skipped(self, rows: RowIndices) -> None:
        if failures := find_failures(Path(self.folder), self.table.take(rows)):
            raise MissingDataError(
                f"The cache {self.folder} lacks {len(failures):,} clip(s) of {self.table.name} "
                f"that were skipped when it was filled ({format_names(failures)}): "
                f"{next(iter(failures.values()))} Leave them out: remove them from the directory "
                "or table, or list their file names in a CSV for `exclude`. Or first download or "
                "replace their audio, and only then fill the cache again."
            )

    def _make_row_error(self, row: int, reason: int) -> DataError:
        error_type = DataError if reason in (_CHANGED, _OUTDATED) else MissingDataError
        key, message = self.table.value("key", row), _REASON_MESSAGES[reason]
        return error_type(
            f"The clip {key!r} {message.format(cache=self.folder)} with: {self.command}"
        )


class _ShardMaps:
    """Lazily opened memory maps of the shards at `paths`, for frames that were verified before."""

    def __init__(self, paths: Sequence[str], storage: str) -> None:
        self.paths, self.dtype = tuple(paths), STORAGE_DTYPES[storage]
        self._signatures = list(map(get_file_signature, paths))
        self._maps: dict[int, mmap.mmap] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_maps": {}}

    def try_copy(self, shard: int, requests: Sequence[_ReadRequest]) -> bool:
        """Fill the outputs, or return False if the shard has changed or cannot be mapped."""
        signature = get_file_signature(self.paths[shard])
        if signature is None or signature != self._signatures[shard]:
            return False  # reading the map of a truncated file would raise SIGBUS
        if shard not in self._maps:
            # Each map holds a file descriptor, and DataLoaders need many descriptors too.
            if not hasattr(os, "sysconf") or len(_OPEN_MAPS) >= os.sysconf("SC_OPEN_MAX") // 8:
                return False
            with io.FileIO(self.paths[shard]) as file:
                try:
                    self._maps[shard] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                except OSError:  # some network file systems do not support mmap
                    return False
            _OPEN_MAPS.add(self._maps[shard])
        buffer = self._maps[shard]
        for _, byte_offset, out in requests:
            copy_as_float32(np.ndarray(out.shape, self.dtype, buffer, byte_offset), out)
        return True


def get_cached_durations(index: CacheIndex, table: ClipTable) -> Durations:
    """Return the seconds that `index` records for each clip of `table`; NaN if not cached."""
    return _look_up_rows(TableLookup(index, table))["duration"]


def _look_up_rows(lookup: TableLookup) -> NDArray[np.void]:
    """Return a _ROW_RECORD for each row of `lookup.table`."""
    entries, rows = lookup.expected.copy(), _allocate_shared_zeros(len(lookup.table), _ROW_RECORD)
    timestamp_hashes = {}  # by row; these replace the entries' values
    for row in np.flatnonzero(lookup.find_ambiguous_rows()).tolist():
        path = lookup.table.get_audio_path(row)
        if (signature := try_get_file_signature(path)) is None:
            entries[row], rows["reason"][row] = lookup.find_without_audio(row), _AMBIGUOUS
            if lookup.expected[row] == NOT_FOUND:
                # The entry is of another root, so a file that appears here later must be hashed.
                timestamp_hashes[row] = -1
        elif not lookup.is_unchanged(row, signature):
            entries[row] = lookup.find_by_content(row, path, signature)
            rows["reason"][row], timestamp_hashes[row] = _CHANGED, signature.timestamp_hash
    rows["cached"] = is_cached = entries != NOT_FOUND
    rows["duration"] = np.nan
    for source in (lookup.index.locations, lookup.index.records):
        values = source[entries[is_cached]]
        for name in values.dtype.names or ():
            rows[name][is_cached] = values[name]
    rows["dates"][list(timestamp_hashes)] = list(timestamp_hashes.values())
    return rows


def _allocate_shared_zeros(count: int, dtype: DTypeLike) -> NDArray[Any]:
    """Allocate memory that forked workers share, so that verification results outlive an epoch."""
    return np.frombuffer(mmap.mmap(-1, count * np.dtype(dtype).itemsize + 1), dtype, count)


def _make_no_cache_error(directory: Path, argument: str) -> MissingDataError:
    """Return the error for a `directory` without a cache, which the user gave as `argument`."""
    nested_caches = list_caches(directory) or list_caches(directory / "embeddings")
    hint = f" Did you mean {format_names(nested_caches)}?" if nested_caches else ""
    if flags := guess_encoder_flags(argument):
        advice = (
            f"{argument!r} names an encoder, and the directory of a cache is expected. This "
            "command fills one under ROOT/embeddings, and prints its path: aac-datasets embed SPEC "
            f"--root ROOT {shlex.join(flags)}"
        )
    else:
        flags = [
            "--out",
            str(directory),
            *(guess_encoder_flags(directory.name) or ["--encoder", "NAME"]),
        ]
        advice = f"Make one with: aac-datasets embed SPEC {shlex.join(flags)}"
    return MissingDataError(f"There is no embedding cache in {directory}.{hint} {advice}")
