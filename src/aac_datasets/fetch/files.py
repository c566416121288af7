"""Resumable file downloads. A file gets its final name only after its checksum is verified."""

import filecmp
import hashlib
import logging
import os
import tempfile
from pathlib import Path

from aac_datasets.base.errors import DownloadError
from aac_datasets.base.files import acquire_lock, back_up_file, matches_checksum, supports_locks
from aac_datasets.base.manifests import RemoteFile
from aac_datasets.base.progress import create_progress_bar
from aac_datasets.fetch.http import HttpClient

log = logging.getLogger(__name__)


def download_file(remote: RemoteFile, path: Path) -> None:
    """Download `remote` to `path`. If `path` is a valid copy, nothing is requested or written."""
    if is_valid_file(remote, path):
        return
    if not supports_locks(path.parent):  # each process then downloads to a private directory
        with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as directory:
            with HttpClient() as client:
                partial = download_to_partial(client, remote, Path(directory, path.name))
            install_file(partial, path)
        return
    with acquire_lock(path.with_name(f".{path.name}.lock")), HttpClient() as client:
        if not is_valid_file(remote, path):
            install_file(download_to_partial(client, remote, path), path)


def is_valid_file(remote: RemoteFile, path: Path) -> bool:
    """Return whether `path` is a non-empty file that matches `remote.checksum`, if there is one."""
    if not path.is_file() or not path.stat().st_size:
        return False
    return remote.checksum is None or matches_checksum(path, remote.checksum)


def get_partial_path(path: Path) -> Path:
    """Return the temporary name of a download whose final name is `path`."""
    return path.with_name(f"{path.name}.aac.part")  # browsers use a plain ".part"


def get_partial_size(path: Path) -> int:
    """Return the number of bytes that an interrupted download of `path` has stored."""
    partial = get_partial_path(path)
    return partial.stat().st_size if partial.exists() else 0


def download_to_partial(client: HttpClient, remote: RemoteFile, path: Path) -> Path:
    """Download or resume `remote` at `get_partial_path(path)`, verify it, and return that path.

    The caller must hold a lock on `path`.
    """
    partial = get_partial_path(path)
    partial.parent.mkdir(parents=True, exist_ok=True)
    if remote.checksum is None:  # a resumed download could mix two versions undetected
        partial.unlink(missing_ok=True)
    while True:
        is_resumed = get_partial_size(path) > 0
        checksum = _append_remaining_bytes(client, remote, partial, path.name)
        if remote.checksum in (None, checksum):
            return partial
        partial.unlink()
        if not is_resumed:
            raise DownloadError(
                f"{remote.url} has the wrong checksum: expected {remote.checksum}, got {checksum}. "
                "The download was discarded. Run the same command to download it again; if that "
                "fails too, the host's file has changed."
            )
        log.info("The resumed download of %s is corrupt. Restarting it.", path.name)


def install_file(source: Path, path: Path) -> None:
    """Rename the verified `source` to `path`. A different file at `path` is backed up first."""
    if path.is_file() and path.stat().st_size and not filecmp.cmp(source, path, shallow=False):
        log.warning("%s was not the published file. It is now %s", path, back_up_file(path).name)
    source.replace(path)


def _append_remaining_bytes(
    client: HttpClient, remote: RemoteFile, partial: Path, description: str
) -> str:
    """Complete `partial`, and return the checksum of the entire file."""
    algorithm = (remote.checksum or "md5").partition(":")[0]
    with partial.open("ab+") as file, create_progress_bar(description, remote.size, "B") as bar:
        file.seek(0)
        digest = hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False))
        bar.update(file.tell())
        if f"{algorithm}:{digest.hexdigest()}" == remote.checksum:
            return remote.checksum
        for chunk in client.stream(remote.url, file.tell()):
            if remote.max_size is not None and file.tell() + len(chunk) > remote.max_size:
                raise DownloadError(
                    f"{remote.url} exceeds its listed {remote.max_size:,} bytes, so it is refused."
                )
            file.write(chunk)
            file.flush()
            digest.update(chunk)
            bar.update(len(chunk))
        os.fsync(file.fileno())
    return f"{algorithm}:{digest.hexdigest()}"
