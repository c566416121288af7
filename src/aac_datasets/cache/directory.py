"""The files of a cache directory.

    encoder.json   The encoder and the storage dtype. Every shard repeats them.
    shard-*.h5     Entries with frames.
    sightings/     Shards of aliases.
    pending/       Key lists: the clips of unfinished jobs.
    skipped/       Key lists: pending clips that a job could not embed.
    failures/      The error message of each skipped clip.
    listings/      The current file names of a user directory from which clips were removed.

The last four exist for readers without the audio. From the shards alone, they could not distinguish
a clip that is not yet embedded from one that is unavailable, or know that a clip was removed.
"""

import hashlib
import json
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from aac_datasets.base.environment import expand_path
from aac_datasets.base.errors import DataError, UsageError
from aac_datasets.base.files import (
    acquire_lock,
    back_up_file,
    supports_locks,
    try_get_file_signature,
    write_atomically,
)
from aac_datasets.cache.format import (
    FORMAT_VERSION,
    SHARD_NAME,
    SHARD_PATTERN,
    DamagedShardError,
    Shard,
    read_shard,
    validate_format_version,
)
from aac_datasets.cache.index import NOT_FOUND, CacheIndex, TableLookup, resolve_audio_root
from aac_datasets.corpora.table import USER_CORPUS, ClipTable
from aac_datasets.encoders import ENCODERS, EncoderIdentity
from aac_datasets.encoders.hub import HUB_PREFIX
from aac_datasets.encoders.identity import UNKNOWN

ALIAS_DIRECTORY = "sightings"
PENDING, SKIPPED, _FAILURES, _LISTINGS = "pending", "skipped", "failures", "listings"
_JSON_PATTERN = "[0-9a-f]" * 32 + ".json"
_METADATA_NAME = "encoder.json"
_METADATA_PREFIX = b'{"format_version":1,"encoder":{"architecture":'  # without whitespace
_METADATA_TIMEOUT_SECONDS = 2  # after this, an unparsable file is damaged, not being written


class CacheDirectory:
    """The shards of a cache as of the last `refresh`. Only `claim` and `lock_job` write.

    Args:
        path: The directory, which need not exist.
        encoder: The required encoder. None adopts that of the cache.
        storage: The required storage dtype. None adopts that of the cache.

    Raises:
        DataError: If the metadata or a shard has another encoder, storage or format version.
    """

    def __init__(
        self, path: Path, encoder: EncoderIdentity | None = None, storage: str | None = None
    ) -> None:
        if path.exists() and not path.is_dir():
            raise UsageError(f"{path} is a file. A cache is a directory: choose another --out.")
        self.path, self.encoder, self._storage = path, encoder, storage
        self.shards: dict[Path, Shard] = {}
        self.damaged_paths: list[Path] = []
        self.refresh()

    @property
    def storage(self) -> str:
        return self._storage or "float32"

    @property
    def shard_directories(self) -> tuple[Path, Path]:
        return self.path, self.path / ALIAS_DIRECTORY

    @cached_property
    def index(self) -> CacheIndex:
        return CacheIndex(self.shards.values())

    def refresh(self) -> bool:
        """Read any new shards, and return whether the set of shards has changed."""
        if metadata := _read_metadata(self.path):
            self._validate_compatible(*metadata, self.path)
        previous, self.shards, self.damaged_paths = self.shards, {}, []
        for directory in self.shard_directories:
            for path in sorted(directory.glob(SHARD_PATTERN)):
                try:
                    self.shards[path] = shard = previous.get(path) or read_shard(path)
                except DamagedShardError:
                    if SHARD_NAME.fullmatch(path.name):
                        self.damaged_paths.append(path)
                except FileNotFoundError:  # another process has just quarantined it
                    pass
                else:
                    self._validate_compatible(shard.encoder, shard.storage, path)
        if has_changed := previous.keys() != self.shards.keys():
            vars(self).pop("index", None)
        return has_changed

    def write_metadata(self, encoder: EncoderIdentity) -> None:
        """Write encoder.json. If jobs with two encoders do so concurrently, one of them raises."""
        self._validate_compatible(encoder, self._storage, self.path)
        path = self.path / _METADATA_NAME
        metadata = {"format_version": FORMAT_VERSION, "encoder": encoder.to_dict()}
        text = json.dumps(metadata | {"storage": self.storage}, indent=2) + "\n"
        self.path.mkdir(parents=True, exist_ok=True)
        # Exclusive creation needs no lock, and is atomic on NFS too.
        with suppress(FileExistsError), path.open("x") as file:
            file.write(text)
        deadline = time.monotonic() + _METADATA_TIMEOUT_SECONDS
        while not (stored := _read_metadata(self.path)):
            if not path.is_file() or not self._is_damaged_metadata(content := path.read_bytes()):
                raise UsageError(
                    f"{path} does not describe an embedding cache, and a cache needs "
                    "that file name. Choose another --out, or move the file away."
                )
            if time.monotonic() < deadline:  # another process may still be writing it
                time.sleep(0.05)
                continue
            if not text.encode().startswith(content):
                back_up_file(path)
            with write_atomically(path) as temporary:
                temporary.write_text(text)
        self._validate_compatible(*stored, self.path)

    def lock_job(self, job_id: str) -> AbstractContextManager[None]:
        """Lock `job_id`, if the file system has locks. The lock only prevents duplicate work."""
        directory = self.path / ".locks"
        if not supports_locks(directory):
            return nullcontext()
        return acquire_lock(directory / f"{job_id}.lock")

    def _is_damaged_metadata(self, content: bytes) -> bool:
        """Return whether an invalid encoder.json is the cache's own, rather than a user's file."""
        content = b"".join(content.split())
        if content.startswith(_METADATA_PREFIX) or _METADATA_PREFIX.startswith(content):
            return True
        try:
            json.loads(content)
        except (ValueError, RecursionError):
            return bool(self.shards)
        return False

    def _validate_compatible(
        self, encoder: EncoderIdentity, storage: str | None, path: Path
    ) -> None:
        """Compare the `encoder` and `storage` of `path` with the cache's, or adopt them."""
        self.encoder, self._storage = self.encoder or encoder, self._storage or storage
        advice = "Choose another directory for the cache" if path == self.path else "Move it away"
        if encoder != self.encoder:
            raise DataError(
                f"{path} holds embeddings of another encoder ({encoder.name}), which cannot be "
                f"mixed with those of {self.encoder.name}: it has "
                f"{encoder.format_differences(self.encoder)}. {advice}."
            )
        if storage != self._storage:
            raise DataError(
                f"{path} stores {storage}, which cannot be mixed with {self._storage}. {advice}."
            )


def get_default_directory(root: Path, encoder: EncoderIdentity) -> Path:
    """Return `<root>/embeddings/<name>`, or for local weights an existing cache of equal ones."""
    default = root / "embeddings" / encoder.directory_name
    if encoder.training_data == UNKNOWN and not default.exists():
        for directory, identity in _iter_identities(list_caches(default.parent)):
            if identity == encoder:
                return directory
    return default


def find_cache(root: Path, out: Path | None, name: str, precision: str) -> Path | None:
    """Return the cache of the encoder `name` at `precision`, without loading the encoder.

    The search covers `out` or, if that is None, the default directories under `root`.
    """
    base_name = name.partition(",")[0]
    is_on_hub = (
        base_name.startswith(HUB_PREFIX)
        and not expand_path(base_name.removeprefix(HUB_PREFIX)).exists()
    )
    if base_name not in ENCODERS and not is_on_hub:
        return None  # local weights and user code can change while their name stays the same
    candidates = [out] if out else list_caches(root / "embeddings")
    matches = [
        directory
        for directory, identity in _iter_identities(candidates)
        if (identity.name, identity.precision) == (name, precision)
        and directory == (out or get_default_directory(root, identity))
    ]
    return matches[0] if len(matches) == 1 else None


def list_caches(directory: Path) -> list[Path]:
    """Return the subdirectories of `directory` that have an encoder.json."""
    return sorted(path.parent for path in directory.glob(f"*/{_METADATA_NAME}"))


def _iter_identities(directories: list[Path]) -> Iterator[tuple[Path, EncoderIdentity]]:
    for directory in directories:
        with suppress(DataError):  # another format version
            if metadata := _read_metadata(directory):
                yield directory, metadata[0]


def _read_metadata(directory: Path) -> tuple[EncoderIdentity, str] | None:
    """Return the encoder and the storage dtype, or None if encoder.json is absent or invalid."""
    path = directory / _METADATA_NAME
    with suppress(FileNotFoundError, KeyError, RecursionError, TypeError, ValueError):
        if path.is_file():
            content = json.loads(path.read_bytes())
            validate_format_version(content["format_version"], directory)
            return EncoderIdentity.from_dict(content["encoder"]), content.get("storage", "float32")
    return None


class KeyList(NamedTuple):
    """The file `path` in pending/ or skipped/, which lists clips of the audio root `root`."""

    path: Path
    root: str
    keys: list[str]


def write_key_list(directory: Path, kind: str, root: str, keys: Iterable[str]) -> None:
    """Record `keys` of the audio root `root` as PENDING or SKIPPED (`kind`) in a cache."""
    if unique_keys := sorted(set(keys)):
        _write_json(directory / kind, {"root": root, "keys": unique_keys})


def read_key_lists(directory: Path, kind: str) -> Iterator[KeyList]:
    """Yield the PENDING or SKIPPED (`kind`) lists of the cache `directory`."""
    for path in sorted((directory / kind).glob(_JSON_PATTERN)):
        try:
            content = json.loads(path.read_bytes())
            yield KeyList(path, content["root"], content["keys"])
        except FileNotFoundError:  # its job has just finished
            pass
        except (KeyError, TypeError, ValueError):
            raise DataError(f"{path} is damaged. Copy it again, or delete it.") from None


def remove_finished_keys(cache: CacheDirectory, pending: KeyList) -> KeyList:
    """Return `pending` without the keys that are embedded in `cache` or listed as skipped."""
    index, keys = cache.index, pending.keys
    key_ids = index.get_key_ids(pa.chunked_array([keys], pa.string()))
    mask = index.match_origin(pending.root) if keys[0].startswith(f"{USER_CORPUS}/") else True
    entries = index.find_newest(key_ids, mask).tolist()
    remaining = {key for key, entry in zip(keys, entries, strict=True) if entry == NOT_FOUND}
    for skipped in read_key_lists(cache.path, SKIPPED) if remaining else ():
        if skipped.root == pending.root:
            remaining.difference_update(skipped.keys)
    return pending._replace(keys=sorted(remaining))


def remove_finished_jobs(cache: CacheDirectory) -> None:
    """Delete the pending lists that have no key left. A job's last worker thus deletes its list."""
    for pending in read_key_lists(cache.path, PENDING):
        if not remove_finished_keys(cache, pending).keys:
            pending.path.unlink(missing_ok=True)


def write_failures(directory: Path, root: str, failures: Mapping[str, tuple[str, str]]) -> None:
    """Record why clips were skipped, if the cache `directory` exists and is writable.

    A reader repeats the message, instead of suggesting a job that would skip the clip again.

    Args:
        directory: The cache.
        root: The clips' audio root.
        failures: The audio path and the error message, by key.
    """
    clips = {
        key: {"message": message, "stamp": _serialize_signature(path)}
        for key, (path, message) in sorted(failures.items())
    }
    if clips and directory.is_dir():
        with suppress(OSError):
            _write_json(directory / _FAILURES, {"root": root, "clips": clips})


def find_failures(directory: Path, table: ClipTable) -> dict[str, str]:
    """Return the error, by key, of each clip of `table` that was skipped and is unchanged since."""
    root = resolve_audio_root(table.root)
    paths = dict(zip(table.values("key"), table.get_audio_paths(), strict=True))
    messages, recorded_keys = {}, set()
    for path in sorted((directory / _FAILURES).glob(_JSON_PATTERN)):
        with suppress(OSError, KeyError, TypeError, ValueError):  # only a message depends on it
            content = json.loads(path.read_bytes())
            for key in paths.keys() & content["clips"] if content["root"] == root else ():
                recorded_keys.add(key)
                if content["clips"][key]["stamp"] == _serialize_signature(paths[key]):
                    messages[key] = content["clips"][key]["message"]
    for skipped in read_key_lists(directory, SKIPPED):  # released caches have no failures/
        for key in (paths.keys() & skipped.keys) - recorded_keys if skipped.root == root else ():
            messages[key] = f"{paths[key]} could not be read."
    return {key: messages[key] for key in paths if key in messages}


def update_listing(directory: Path, lookup: TableLookup) -> None:
    """Record the file names of a user directory, if the cache has entries for removed clips.

    Without the audio, a reader lists a directory's clips from the cache's keys. The listing keeps
    removed clips out of that list.
    """
    table, index = lookup.table, lookup.index
    if not table.is_user_data or not Path(table.name).is_dir():
        return
    names, listing = table.base_table["fname"].to_pylist(), read_listing(directory, lookup.root)
    if listing is None:
        keys = table.base_table["key"]
        recorded_ids = index.key_ids[index.match_origin(lookup.root)]
        is_outdated = not np.isin(recorded_ids, index.get_key_ids(keys)).all() or any(
            pending.root == lookup.root and set(pending.keys).difference(keys.to_pylist())
            for pending in read_key_lists(directory, PENDING)
        )
    else:
        is_outdated = listing != names
    if is_outdated:
        with write_atomically(_get_listing_path(directory, lookup.root)) as temporary:
            temporary.write_text(json.dumps(names))


def read_listing(directory: Path, root: str) -> list[str] | None:
    """Return the file names that `update_listing` recorded for the audio root `root`, if any."""
    path = _get_listing_path(directory, root)
    try:
        return list(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return None
    except (TypeError, ValueError):
        raise DataError(f"{path} is damaged. Copy it again.") from None


def _get_listing_path(directory: Path, root: str) -> Path:
    return directory / _LISTINGS / _make_json_name(os.fsencode(root))


def _write_json(directory: Path, value: dict[str, Any]) -> None:
    """Write `value` under its content hash, so that workers with equal values need no lock."""
    content = json.dumps(value).encode()
    path = directory / _make_json_name(content)
    if not path.exists():
        with write_atomically(path) as temporary:
            temporary.write_bytes(content)


def _make_json_name(content: bytes) -> str:
    return f"{hashlib.sha256(content).hexdigest()[:32]}.json"


def _serialize_signature(path: str) -> list[int]:
    signature = try_get_file_signature(path)
    return [signature.size, signature.timestamp_hash] if signature else []
