"""The directory of stored fingerprints.

Shards are immutable and are added atomically, so processes share a store without locks. A clip's
*identity* is its file's content hash and size, followed for a segment by its start and duration. A
file's *signature* is the string `size:mtime:ctime:path`.

`<root>/fingerprints/v1-<digest of the settings>/` has `settings.json`, with the format version and
every fingerprint parameter, and shards named `<random>.fingerprints`. A shard has:

- Line 1: the CRC-32 of line 2, in hex.
- Line 2: JSON. `entries` has each fingerprint's identity, seconds, key count, peak count and
  CRC-32; `files` the identity of each signature; `decoder_version` that of the entries (1 if
  absent); `confirmed` the CRC-32, by identity, of each earlier entry found to be correct.
- For each entry, its keys (u32 key, u32 frame), then its peaks (u32 time, u16 frequency, u8 phase),
  little-endian.
"""

import hashlib
import json
import logging
import os
import time
import uuid
import zlib
from bisect import bisect_left
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from aac_datasets.audio import DECODER_VERSION
from aac_datasets.base.environment import get_cache_directory
from aac_datasets.base.errors import DataError
from aac_datasets.base.files import write_atomically
from aac_datasets.overlap import settings
from aac_datasets.overlap.settings import KEY_RECORD, PEAK_RECORD, Fingerprint, Records

log = logging.getLogger(__name__)

_SUFFIX = ".fingerprints"
_SHARD_PATTERN = "[0-9a-f]" * 32 + _SUFFIX  # any other name may be a user's file
_SHARD_BYTES = 2**24
_SHARD_SECONDS = 15.0  # the flush interval, which bounds the work lost to a kill
_FIRST_DECODER_VERSION = 1


class StoreEntry(NamedTuple):
    """The location of one fingerprint. Its arrays are read on demand."""

    identity: str
    seconds: float
    key_count: int
    peak_count: int
    checksum: int  # CRC-32 of both arrays
    shard: Path
    byte_offset: int  # of the keys, which the peaks follow
    decoder_version: int

    @property
    def byte_count(self) -> int:
        return self.key_count * KEY_RECORD.itemsize + self.peak_count * PEAK_RECORD.itemsize

    def is_intact(self) -> bool:
        """Return whether the arrays can be read and match `checksum`."""
        try:
            return zlib.crc32(self._read_bytes(self.byte_count)) == self.checksum
        except DataError:
            return False

    def read_keys(self) -> Records:
        """Return all KEY_RECORDs."""
        return np.frombuffer(self._read_bytes(self.key_count * KEY_RECORD.itemsize), KEY_RECORD)

    def read_peaks(self, start_tick: int, stop_tick: int) -> Records:
        """Return the PEAK_RECORDs in [start_tick, stop_tick). The others are not read."""
        byte_offset = self.byte_offset + self.key_count * KEY_RECORD.itemsize
        try:
            peaks = np.asarray(
                np.memmap(self.shard, PEAK_RECORD, "r", byte_offset, self.peak_count)
            )
        except (OSError, ValueError):
            raise self._make_read_error() from None
        ticks = peaks["tick"]
        return peaks[bisect_left(ticks, max(start_tick, 0)) : bisect_left(ticks, stop_tick)].copy()

    def _read_bytes(self, size: int) -> bytes:
        try:
            with self.shard.open("rb") as file:
                file.seek(self.byte_offset)
                content = file.read(size)
        except OSError:
            raise self._make_read_error() from None
        if len(content) < size:
            raise self._make_read_error()
        return content

    def _make_read_error(self) -> DataError:
        return DataError(
            f"{self.shard} was removed or truncated while in use. Run the command again."
        )


@dataclass
class _ShardBuffer:
    """The content of the next shard."""

    fingerprints: dict[str, Fingerprint] = field(default_factory=dict)  # by identity
    identities: dict[str, str] = field(default_factory=dict)  # by file signature
    confirmed: dict[str, int] = field(default_factory=dict)  # checksums, by identity
    byte_count: int = 0
    start_time: float = field(default_factory=time.monotonic)


class FingerprintStore:
    """The fingerprints under `root` that were computed with the current settings.

    If the store is read-only, new shards go to the user's cache directory.

    Attributes:
        directory: Where new shards are written.
    """

    def __init__(self, root: Path) -> None:
        self._settings_json = json.dumps(settings.to_dict(), indent=2) + "\n"
        digest = hashlib.sha256(self._settings_json.encode()).hexdigest()[:8]
        self.directory = root.absolute() / f"v{settings.FORMAT_VERSION}-{digest}"
        self._identities: dict[str, str] = {}  # by file signature
        self._unverified: dict[str, list[StoreEntry]] = {}  # by identity
        self._verified: dict[str, StoreEntry] = {}
        self._confirmed: set[tuple[str, int]] = set()  # identities and checksums
        self._buffer = _ShardBuffer()
        directories = [self.directory]
        if self.directory.exists() and not os.access(self.directory, os.W_OK):
            self.directory = get_cache_directory() / "fingerprints" / self.directory.name
            directories.append(self.directory)
        for directory in directories:
            for path in sorted(directory.glob(f"*{_SUFFIX}")):
                self._load_shard(path)

    def get_identity(self, signature: str) -> str | None:
        """Return the recorded identity of the file with this `signature`, if any."""
        return self._identities.get(signature)

    def get_entry(self, identity: str) -> StoreEntry | None:
        """Return None if the fingerprint is absent, damaged or not yet flushed."""
        for entry in sorted(self._unverified.pop(identity, ()), key=self.is_current, reverse=True):
            if entry.is_intact():
                self._verified[identity] = entry
                break
        return self._verified.get(identity)

    def is_current(self, entry: StoreEntry) -> bool:
        """Return whether the current decoder version computed or confirmed `entry`."""
        is_confirmed = (entry.identity, entry.checksum) in self._confirmed
        return is_confirmed or entry.decoder_version >= DECODER_VERSION

    def add(self, identity: str, fingerprint: Fingerprint) -> None:
        """Buffer the `fingerprint` of the clip with this `identity`."""
        self._buffer.fingerprints[identity] = fingerprint
        self._buffer.byte_count += fingerprint.peaks.nbytes + fingerprint.keys.nbytes
        self._flush_if_due()

    def add_identity(self, signature: str, identity: str) -> None:
        """Record the `identity` of a file, so that it is not hashed again."""
        self._buffer.identities[signature] = identity
        self._flush_if_due()

    def confirm(self, entry: StoreEntry) -> None:
        """Record that `entry`, of an earlier decoder version, is correct."""
        self._confirmed.add((entry.identity, entry.checksum))
        self._buffer.confirmed[entry.identity] = entry.checksum
        self._flush_if_due()

    def flush(self) -> None:
        """Write everything that is buffered as one shard."""
        buffer, self._buffer = self._buffer, _ShardBuffer()
        if not (buffer.fingerprints or buffer.identities or buffer.confirmed):
            return
        path = self.directory / (uuid.uuid4().hex + _SUFFIX)
        try:
            if not (settings_path := self.directory / "settings.json").exists():
                with write_atomically(settings_path) as temporary:
                    temporary.write_text(self._settings_json)
            _write_shard(path, buffer)
        except OSError as error:
            if not buffer.fingerprints:
                return  # the other records only save time, and a complete store may be read-only
            raise DataError(
                f"New fingerprints cannot be saved in {self.directory}: {error.strerror}. "
                "Free disk space there and allow writing, or use another root."
            ) from None
        self._load_shard(path)

    def _flush_if_due(self) -> None:
        elapsed = time.monotonic() - self._buffer.start_time
        if self._buffer.byte_count >= _SHARD_BYTES or elapsed >= _SHARD_SECONDS:
            self.flush()

    def _load_shard(self, path: Path) -> None:
        """Read the header of a shard. Its entries are verified on first use."""
        try:
            with path.open("rb") as file:
                checksum_line, header_line = file.readline(), file.readline()
                byte_offset = file.tell()
        except OSError as error:
            log.warning("%s cannot be read (%s) and is ignored.", path, error.strerror)
            return
        if checksum_line != _format_checksum_line(header_line):
            if path.match(_SHARD_PATTERN):
                log.warning("%s is damaged. Its fingerprints are recomputed when needed.", path)
                with suppress(OSError):
                    path.unlink()
            return
        header = json.loads(header_line)
        version = header.get("decoder_version", _FIRST_DECODER_VERSION)
        self._identities |= header["files"]
        if version >= DECODER_VERSION:
            self._confirmed.update(header["confirmed"].items())
        for identity, seconds, key_count, peak_count, checksum in header["entries"]:
            entry = StoreEntry(
                identity, seconds, key_count, peak_count, checksum, path, byte_offset, version
            )
            self._unverified.setdefault(identity, []).append(entry)
            byte_offset += entry.byte_count


def _write_shard(path: Path, buffer: _ShardBuffer) -> None:
    """Atomically write a checksum line, a JSON header line, and the concatenated arrays."""
    contents, entries = [], []
    for identity, (peaks, keys, seconds) in buffer.fingerprints.items():
        contents.append(keys.tobytes() + peaks.tobytes())
        entries.append((identity, seconds, len(keys), len(peaks), zlib.crc32(contents[-1])))
    header = {
        "entries": entries,
        "files": buffer.identities,
        "confirmed": buffer.confirmed,
        "decoder_version": DECODER_VERSION,
    }
    header_line = json.dumps(header).encode() + b"\n"
    with write_atomically(path) as temporary, temporary.open("wb") as file:
        file.writelines([_format_checksum_line(header_line), header_line, *contents])


def _format_checksum_line(header_line: bytes) -> bytes:
    return b"%08x\n" % zlib.crc32(header_line)
