"""Atomic writes, locks, checksums, file signatures, output paths and directory traversal."""

import codecs
import errno
import hashlib
import io
import logging
import os
import stat
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from aac_datasets.base.environment import PathLike, expand_path
from aac_datasets.base.errors import UsageError

log = logging.getLogger(__name__)

_SYSTEM_FILE_NAMES = ("__macosx", "@eadir", "thumbs.db", "desktop.ini")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a hidden temporary path, which is renamed to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def acquire_lock(lock_path: Path) -> Iterator[None]:
    """Hold an inter-process lock, waiting if needed. It is released if the process dies."""
    lock_path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(lock_path)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        log.warning("Waiting for another process that holds %s", lock_path)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def supports_locks(directory: Path) -> bool:
    """Return False if the file system has no locks, like some Lustre and NFS mounts."""
    directory.mkdir(parents=True, exist_ok=True)
    if sys.platform != "win32":
        import fcntl

        with tempfile.TemporaryFile(dir=directory) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                return False
    return True


def compute_checksum(path: Path, algorithm: str) -> str:
    """Return the digest in the format of the manifests, such as "md5:d41d..."."""
    if not stat.S_ISREG(path.stat().st_mode):  # a FIFO or a device may never end
        raise OSError(errno.EINVAL, "Not a regular file", str(path))
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False))
    return f"{algorithm}:{digest.hexdigest()}"


def matches_checksum(path: Path, checksum: str) -> bool:
    """Return whether the file `path` has `checksum`, given as "algorithm:hex digest"."""
    return compute_checksum(path, checksum.partition(":")[0]) == checksum


def compute_content_hash(file: str | Path | memoryview) -> str:
    """Return 32 hex digits of the SHA-256 of a file, given by its path or its bytes.

    With the size, they identify the file.
    """
    if isinstance(file, memoryview):
        return hashlib.sha256(file).hexdigest()[:32]
    return compute_checksum(Path(file), "sha256").partition(":")[2][:32]


def read_file_into(path: PathLike, buffer: memoryview) -> memoryview:
    """Fill the bytes of `buffer` from the start of a file, and return the part that was filled."""
    filled_count = 0
    with io.FileIO(path) as file:  # a buffered file makes two more system calls
        while filled_count < len(buffer) and (count := file.readinto(buffer[filled_count:])):
            filled_count += count
    return buffer[:filled_count]


class FileSignature(NamedTuple):
    """The `os.stat` fields that change with a file's content. Equal signatures skip hashing."""

    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int  # also changes if the mtime is restored, or if two files swap names

    @property
    def timestamp_hash(self) -> int:
        """Both timestamps as one int64. Embedding caches store this value."""
        return hash((self.mtime_ns, self.ctime_ns))


def get_file_signature(path: PathLike) -> FileSignature | None:
    """Return None if `path` does not exist. Other errors, such as a lack of permission, raise."""
    try:
        status = os.stat(path)  # noqa: PTH116
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        if error.errno != errno.ELOOP:
            raise
        status = os.lstat(path)
    return FileSignature(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def try_get_file_signature(path: PathLike) -> FileSignature | None:
    """Like `get_file_signature`, but return None for an inaccessible file too."""
    try:
        return get_file_signature(path)
    except OSError:
        return None


def check_output_path(
    path: PathLike,
    force: bool | None = None,
    *,
    inputs: Iterable[Path] = (),
    is_earlier_output: Callable[[Path], bool] | None = None,
) -> Path:
    """Return the expanded `path`, or raise UsageError if a command must not write that file.

    Args:
        path: The output file.
        force: Whether `--force` was given. None if the command has no such option.
        inputs: Files that are never overwritten, even with `force`.
        is_earlier_output: Recognizes a file that the same command wrote. Such a file, or an
            empty one, is overwritten without `force`.
    """
    path = expand_path(path)
    if path.resolve() in map(Path.resolve, inputs):
        raise UsageError(f"{path} is an input or another output of this command. Name a new file.")
    if path.is_dir():
        raise UsageError(f"{path} is a directory. Name a new file.")
    is_replaceable = force or (
        is_earlier_output
        and path.is_file()
        and (not path.stat().st_size or is_earlier_output(path))
    )
    if path.exists() and not is_replaceable:
        origin = " and was not written by this command" if is_earlier_output else ""
        advice = "" if force is None else ", or add --force to replace it"
        raise UsageError(f"{path} exists{origin}. Name a new file{advice}.")
    directory = next(parent for parent in path.absolute().parents if parent.exists())
    if not directory.is_dir() or not os.access(directory, os.W_OK):
        raise UsageError(
            f"{path} cannot be written: {directory} is not a writable directory. Name another file."
        )
    return path


def check_output_directory(
    directory: Path, description: str, is_earlier_output: Callable[[Path], bool] | None = None
) -> None:
    """Raise UsageError if `directory` is a file, or has entries that another program wrote.

    Args:
        directory: The output directory, which need not exist. Hidden entries are ignored.
        description: What the command writes there, for the error message, such as "a run".
        is_earlier_output: Recognizes an entry that the same command wrote.
    """
    if not directory.exists():
        return
    if not directory.is_dir() or not all(
        entry.name.startswith(".") or (is_earlier_output and is_earlier_output(entry))
        for entry in directory.iterdir()
    ):
        raise UsageError(
            f"{directory} is not {description}, and is not empty. Choose another --out."
        )


def has_csv_header(path: Path, *headers: Iterable[str]) -> bool:
    """Return whether the first line of `path` consists of the column names of one of `headers`."""
    with path.open("rb") as file:
        first_line = file.readline(1000).removeprefix(codecs.BOM_UTF8).strip()
    return first_line in [",".join(header).encode() for header in headers]


def resolve_real_paths(paths: Iterable[str | Path]) -> list[str]:
    """Return `os.path.realpath` of each path, resolving each directory only once."""
    real_directory = cache(os.path.realpath)
    resolved = []
    for directory, name in map(os.path.split, paths):
        path = os.path.join(real_directory(directory), name)  # noqa: PTH118
        resolved.append(os.path.realpath(path) if os.path.islink(path) else path)  # noqa: PTH114
    return resolved


def back_up_file(path: Path) -> Path:
    """Rename `path` to an unused `<name>.replaced[N]`, and return the new path."""
    backup, number = path.with_name(f"{path.name}.replaced"), 1
    while os.path.lexists(backup):
        number += 1
        backup = path.with_name(f"{path.name}.replaced{number}")
    return path.rename(backup)


def find_files(root: Path, on_error: Callable[[OSError], None]) -> Iterator[Path]:
    """Yield the files that are not hidden, sorted. Symlinks are followed, each directory once."""
    return (root / name for name in find_file_names(root, on_error))


def find_file_names(root: Path, on_error: Callable[[OSError], None]) -> Iterator[str]:
    """Like `find_files`, but yield POSIX paths relative to `root`, which is far faster."""
    # With an explicit stack: before Python 3.12, `os.walk` recurses once for each level.
    stack, seen = [(root, os.path.realpath(root), "")], set()
    while stack:
        directory, real_directory, prefix = stack.pop()
        if real_directory in seen:
            continue
        seen.add(real_directory)
        try:
            with os.scandir(directory) as listing:
                entries = {entry.name: entry for entry in listing if _is_visible(entry.name)}
        except OSError as error:
            on_error(error)
            continue
        subdirectories = []
        for name in sorted(entries):
            if not _is_directory(entry := entries[name]):
                yield prefix + name
                continue
            real = os.path.join(real_directory, name)  # noqa: PTH118
            real = os.path.realpath(real) if entry.is_symlink() else real
            subdirectories.append((directory / name, real, f"{prefix}{name}/"))
        stack += reversed(subdirectories)


def _is_directory(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a symlink loop, which its reader reports
        return False


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _SYSTEM_FILE_NAMES
