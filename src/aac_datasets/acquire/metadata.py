"""Download the caption and list files of splits, and explain a manual download after HTTP 403."""

import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

from aac_datasets.acquire.writer import lock_corpus
from aac_datasets.base.errors import DataError, DownloadError
from aac_datasets.base.files import get_file_signature
from aac_datasets.corpora import CorpusFile, Split, read_split
from aac_datasets.corpora.split import warn_if_root_misplaced
from aac_datasets.fetch.files import download_to_partial, install_file, is_valid_file
from aac_datasets.fetch.http import ForbiddenError, HttpClient
from aac_datasets.fetch.hub import add_hub_checksum, is_hub_dataset_url
from aac_datasets.selection.availability import list_file_names


def fetch_metadata(splits: Sequence[Split]) -> None:
    """Download the missing metadata files of `splits`. Existing files are not validated."""
    if missing := [file for file in list_metadata_files(splits) if not file.path.is_file()]:
        warn_if_root_misplaced(splits)
        with HttpClient() as client:
            download_metadata_files(client, missing, splits[0].root)


def list_metadata_files(splits: Iterable[Split]) -> list[CorpusFile]:
    """Return the metadata files of `splits`, each path once."""
    files = {file.path: file for split in splits for file in split.list_metadata_files()}
    return list(files.values())


def find_stale_metadata(splits: Sequence[Split]) -> list[CorpusFile]:
    """Return the files that are missing, fail their checksum or, without one, fail to parse."""
    stale = {
        file.path: file
        for file in list_metadata_files(splits)
        if not is_valid_file(replace(file.remote, checksum=file.checksum), file.path)
    }
    for split in splits:
        files = split.list_metadata_files()
        unverifiable = [file for file in files if file.checksum is None]
        if unverifiable and not any(file.path in stale for file in files):
            try:
                read_split(split)
            except DataError as error:
                stale |= {file.path: file for file in unverifiable if file.path == error.path}
    return list(stale.values())


def download_metadata_files(client: HttpClient, files: Sequence[CorpusFile], root: Path) -> None:
    """Download `files` under the metadata lock of `root`. If `files` is empty, write nothing."""
    if not files:
        return
    signatures = [get_file_signature(file.path) for file in files]
    with lock_corpus(root, "metadata"):
        for file, signature in zip(files, signatures, strict=True):
            if get_file_signature(file.path) == signature:  # else another process downloaded it
                _download_metadata_file(client, file)


def _download_metadata_file(client: HttpClient, file: CorpusFile) -> None:
    for directory in file.path.parents:
        if directory.is_symlink() and not directory.exists():  # 0.7 linked into the Hub's cache
            raise DataError(
                f"{directory} is a link to {directory.readlink()}, which does not exist. Restore "
                "the target, or remove the link and run the same command."
            )
    partial = download_to_partial(client, add_hub_checksum(client, file.remote), file.path)
    if file.member:
        partial.write_bytes(_read_zip_member(partial, file.member, file.remote.url))
    file.record_checksum(partial)
    install_file(partial, file.path)


def _read_zip_member(archive_path: Path, base_name: str, url: str) -> bytes:
    try:
        with zipfile.ZipFile(archive_path) as archive:
            paths = {path.rpartition("/")[2]: path for path in archive.namelist()}
            return archive.read(paths[base_name])
    except (zipfile.BadZipFile, KeyError) as error:
        raise DownloadError(f"{url} is not a zip that contains {base_name}.") from error


@contextmanager
def suggest_manual_download(
    metadata_splits: Sequence[Split], audio_splits: Sequence[Split]
) -> Iterator[None]:
    """Add to an HTTP 403 error the URL and path of every file still needed from that host.

    Args:
        metadata_splits: Splits whose captions and lists the job needs.
        audio_splits: Splits whose archives the job needs.
    """
    try:
        yield
    except ForbiddenError as error:
        archives = [
            file
            for split in audio_splits
            for file in split.list_archive_files()
            if file.remote.url == error.url
            or not (file.path.is_file() or list_file_names(split.audio_path))
        ]
        lines = dict.fromkeys(
            _format_instruction(file)
            for file in (*find_stale_metadata(metadata_splits), *archives)
            if urlsplit(file.remote.url).netloc == urlsplit(error.url).netloc
        )
        if not lines:
            raise
        raise DownloadError(
            f"{error}\nOr download these files with a browser or on another network, save them "
            "at these paths, and run the same command:\n" + "\n".join(lines)
        ) from None


def _format_instruction(file: CorpusFile) -> str:
    note = f" (only its member {file.member})" if file.member else ""
    if file.role == "audio" and is_hub_dataset_url(file.remote.url):
        note = " (with its parts .z01, .z02 ..., if it has any)"
    return f"  {file.remote.url}{note}\n    -> {file.path}"
