"""Downloaders for audio in archives: entire archives, or selected members of remote zips."""

import logging
import shutil
from collections.abc import Iterator, Sequence, Set
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from aac_datasets.acquire.plan import DownloadOptions, DownloadRequest, Transfer, check_disk_space
from aac_datasets.acquire.writer import create_staging_directory
from aac_datasets.audio import AUDIO_SUFFIXES
from aac_datasets.base.environment import get_cpu_count
from aac_datasets.base.errors import DownloadError, format_names
from aac_datasets.base.files import write_atomically
from aac_datasets.base.progress import create_progress_bar, format_bytes
from aac_datasets.corpora import CorpusFile, Split, read_split
from aac_datasets.corpora.download_state import edit_download_state
from aac_datasets.fetch.archives import (
    ArchiveError,
    ExtractionTarget,
    MemberT,
    ProgressCallback,
    extract_tar,
    select_members,
)
from aac_datasets.fetch.files import (
    download_to_partial,
    get_partial_size,
    install_file,
    is_valid_file,
)
from aac_datasets.fetch.http import HttpClient, RangeNotSupportedError
from aac_datasets.fetch.hub import is_hub_dataset_url, list_sibling_files
from aac_datasets.fetch.remote_zip import (
    SplitZip,
    ZipMember,
    ZipPart,
    count_remote_bytes,
    extract_members,
    list_part_names,
    read_central_directory,
)
from aac_datasets.selection.availability import list_file_names

log = logging.getLogger(__name__)


class ArchiveDownloader:
    """Downloads one entire archive for each request, and extracts it while the next downloads."""

    def __init__(
        self, client: HttpClient, requests: Sequence[DownloadRequest], options: DownloadOptions
    ) -> None:
        self._client, self._options = client, options
        self._tasks = [(each, self._add_size(each.split.get_file("audio"))) for each in requests]

    def list_transfers(self) -> list[Transfer]:
        return [self._describe_transfer(request.split, file) for request, file in self._tasks]

    def run(self) -> int:
        extractions: list[Future[None]] = []
        with ThreadPoolExecutor(get_cpu_count()) as pool:
            try:
                for request, file in self._order_tasks():
                    for extraction in filter(Future.done, extractions):
                        extraction.result()
                    path = self._download_archive(file)
                    extractions.append(pool.submit(self._extract_archive, request, file, path))
                for extraction in extractions:
                    extraction.result()
            except KeyboardInterrupt:  # after any other error, running extractions complete
                self._client.retry_policy.cancel_event.set()
                raise
        return 0

    def _order_tasks(self) -> list[tuple[DownloadRequest, CorpusFile]]:
        """Put small archives first and last, where a download and an extraction do not overlap."""
        tasks = sorted(self._tasks, key=lambda task: -(task[1].remote.size or 0))
        return [tasks[-1], *tasks[:-1]] if len(tasks) > 2 else self._tasks

    def _has_local_copy(self, file: CorpusFile) -> bool:
        return file.path.is_file() and not self._options.force

    def _add_size(self, file: CorpusFile) -> CorpusFile:
        if file.remote.size is not None or self._has_local_copy(file):
            return file
        size = self._client.try_get_size(file.remote.url)
        return replace(file, remote=replace(file.remote, size=size))

    def _describe_transfer(self, split: Split, file: CorpusFile) -> Transfer:
        if self._has_local_copy(file):
            return Transfer(file.path.name, 0, "(on disk: to extract)")
        gigabytes = split.subset_manifest.get("unpacked_gb")
        remark = f"(extracts to about {gigabytes:g} GB more)" if gigabytes else ""
        return Transfer(file.path.name, _get_remaining_bytes(file), remark)

    def _download_archive(self, file: CorpusFile) -> Path:
        """Return the path of a verified copy of `file`."""
        if self._has_local_copy(file):
            log.info("Verifying %s", file.path)
            if is_valid_file(file.remote, file.path):
                return file.path
            log.warning("%s fails its checksum, so it is downloaded again.", file.path)
        check_disk_space(file.path.parent, _get_remaining_bytes(file) or 0, file.path.name)
        partial = download_to_partial(self._client, file.remote, file.path)
        if self._options.clean_archives:
            return partial  # never renamed, so it cannot be mistaken for a user's archive
        install_file(partial, file.path)
        return file.path

    def _extract_archive(self, request: DownloadRequest, file: CorpusFile, path: Path) -> None:
        name, split = file.path.name, request.split
        with create_progress_bar(f"Extracting {name}", None, "B") as bar:

            def on_start(total_bytes: int) -> None:
                check_disk_space(split.audio_path, total_bytes, f"extracting {name}")
                bar.reset(total_bytes)

            def on_progress(byte_count: int) -> None:
                self._client.retry_policy.raise_if_cancelled()
                bar.update(byte_count)

            if split.archive_directory:
                on_start(path.stat().st_size)  # the content is at least as large
                _extract_directory(split, path, on_progress)
            else:
                self._extract_clips(request, name, path, on_start, on_progress)
        if path != file.path:
            path.unlink()

    def _extract_clips(
        self,
        request: DownloadRequest,
        name: str,
        path: Path,
        on_start: ProgressCallback,
        on_progress: ProgressCallback,
    ) -> None:
        """Extract the requested clips from the 7z or zip archive `name`, stored at `path`."""
        missing = set(request.file_names)

        def select_clips(members: list[MemberT]) -> list[MemberT]:
            members = _select_clip_members(request, name, members)
            missing.difference_update(member.name for member in members)
            on_start(sum(member.size for member in members))
            return members

        with create_staging_directory(request.split.audio_path) as staging:
            target = ExtractionTarget(request.split.audio_path, staging)
            if name.endswith(".7z"):
                # Late: every Dataset imports this module, and py7zr is slow to import.
                from aac_datasets.fetch.seven_zip import extract_7z, list_7z_members

                extract_7z(path, select_clips(list_7z_members(path)), target, on_progress)
            else:
                archive = SplitZip([ZipPart(path, path.stat().st_size)], self._client)
                members = select_clips(read_central_directory(archive))
                errors = extract_members(archive, members, target, get_cpu_count(), on_progress)
                if errors:
                    raise ArchiveError(f"{path} is corrupt: {format_names(errors.values())}.")
        if missing:
            raise ArchiveError(
                f"{name} lacks {len(missing):,} clips that the metadata lists: "
                f"{format_names(sorted(missing))}. "
                "Check that the manifest's archive and CSV files belong to the same version."
            )


def _get_remaining_bytes(file: CorpusFile) -> int | None:
    return file.remote.size and max(0, file.remote.size - get_partial_size(file.path))


def _select_clip_members(
    request: DownloadRequest, archive_name: str, members: list[MemberT]
) -> list[MemberT]:
    if request.clips is not None:
        return select_members(archive_name, members, request.file_names)
    members = [
        member
        for member in select_members(archive_name, members, None)
        if Path(member.name).suffix in AUDIO_SUFFIXES and not member.name.startswith(".")
    ]
    # Recorded before extraction, so that a partial extraction is never taken as complete.
    with edit_download_state(request.split.audio_path) as state:
        state.requested = state.listed = sorted(member.name for member in members)
    return members


def get_archive_output_directory(split: Split) -> Path:
    """Return the local path of `split.archive_directory`: the audio directory or a parent of it."""
    name = PurePosixPath(split.archive_directory or "").name
    return next(path for path in (split.audio_path, *split.audio_path.parents) if path.name == name)


def _extract_directory(split: Split, archive_path: Path, on_progress: ProgressCallback) -> None:
    """Extract `split.archive_directory` from a verified .tar.gz.

    A new directory appears atomically. In an existing one, a file that differs is backed up, and
    other files are kept.
    """
    output_directory = get_archive_output_directory(split)
    staging_parent = output_directory.with_name(f".{output_directory.name}")
    with create_staging_directory(staging_parent) as staging:
        extract_tar(archive_path, staging, on_progress)
        source = staging / (split.archive_directory or "")
        if not source.is_dir():
            raise ArchiveError(
                f"{archive_path} does not contain {split.archive_directory}. Check the manifest."
            )
        # Files beside the directory, such as the licence, are shared by the corpus's subsets.
        for path in filter(Path.is_file, source.parent.glob("[!.]*")):
            if not (shared_path := output_directory.with_name(path.name)).exists():
                with write_atomically(shared_path) as temporary:
                    shutil.copyfile(path, temporary)
            if path.name in split.manifest.get("copied_into_subset", ()):
                path.rename(source / path.name)
        if output_directory.exists():
            for path in sorted(filter(Path.is_file, source.rglob("*"))):
                output_path = output_directory / path.relative_to(source)
                output_path.parent.mkdir(parents=True, exist_ok=True)
                install_file(path, output_path)
        else:
            source.rename(output_directory)
    staging_parent.rmdir()


@dataclass
class _ZipArchive:
    file: CorpusFile
    reader: SplitZip
    members: list[ZipMember] | None = None  # None until the central directory has been read

    @property
    def member_names(self) -> set[str]:
        return {member.name for member in self.members or ()}

    def find_members(self, names: Set[str]) -> list[ZipMember]:
        if self.members is None:
            directory = read_central_directory(self.reader)
            self.members = select_members(self.reader.name, directory, None)
        return [member for member in self.members if member.name in names]

    def describe_transfer(self, names: Set[str]) -> Transfer:
        reader = self.reader
        if self.members is None:
            size = sum(part.size for part in reader.parts if part.remote)
            return Transfer(reader.name, size, "(at most: the host serves no ranges)")
        members = self.find_members(names)
        source = f"of {format_bytes(reader.size)}" if reader.is_remote else "from the local archive"
        remark = f"({len(members):,} of {len(self.members):,} files, {source})"
        return Transfer(reader.name, count_remote_bytes(reader, members), remark)


class ZipMemberDownloader:
    """Downloads only the requested members of zips. Construction reads the central directories."""

    def __init__(
        self, client: HttpClient, requests: Sequence[DownloadRequest], options: DownloadOptions
    ) -> None:
        self._client = client
        self._tasks = [(each, list(self._open_archives(each, options.force))) for each in requests]

    def list_transfers(self) -> list[Transfer]:
        return [
            archive.describe_transfer(request.file_names)
            for request, archives in self._tasks
            for archive in archives
            if archive.members is None or archive.find_members(request.file_names)
        ]

    def run(self) -> int:
        size = sum(
            member.size
            for request, archives in self._tasks
            for archive in archives
            if archive.members is not None
            for member in archive.find_members(request.file_names)
        )
        check_disk_space(self._tasks[0][0].split.audio_path, size, "the selected audio")
        if errors := [error for task in self._tasks for error in self._extract_request(*task)]:
            raise DownloadError(
                f"{len(errors):,} clips could not be downloaded: {format_names(errors)}. "
                "All other clips are on disk. Run the same command to retry."
            )
        return 0

    def _open_archives(self, request: DownloadRequest, ignore_local: bool) -> Iterator[_ZipArchive]:
        """Open the split's zips, local ones first, until they contain every requested clip."""
        remaining = request.file_names
        files = request.split.list_archive_files()
        for file in sorted(files, key=lambda file: not file.path.is_file()):
            archive = self._open_archive(file, ignore_local)
            yield archive
            remaining -= archive.member_names
            if not remaining:
                return

    def _open_archive(self, file: CorpusFile, ignore_local: bool) -> _ZipArchive:
        if file.path.is_file() and not ignore_local:
            with suppress(ArchiveError, FileNotFoundError):  # a part is missing or truncated
                return self._read_directory(file, _list_local_parts(file))
        return self._read_directory(file, self._list_remote_parts(file, ignore_local))

    def _read_directory(self, file: CorpusFile, parts: list[ZipPart]) -> _ZipArchive:
        archive = _ZipArchive(file, SplitZip(parts, self._client))
        try:
            archive.find_members(set())
        except RangeNotSupportedError:
            archive.reader.use_ranges = False
        return archive

    def _list_remote_parts(self, file: CorpusFile, ignore_local: bool) -> list[ZipPart]:
        """Return the host's parts, substituting local copies of the same size."""
        name, url = file.path.name, file.remote.url
        if is_hub_dataset_url(url):
            remotes = list_sibling_files(self._client, url)
        else:
            remotes = {name: replace(file.remote, size=self._client.get_size(url))}
        parts = []
        for part_name in list_part_names(name, remotes):
            remote, path = remotes.get(part_name), file.path.with_name(part_name)
            if remote is None or remote.size is None:
                raise DownloadError(
                    f"Cannot get the size of {part_name} from {url}: there is no listing entry or "
                    "Content-Length. Try again later."
                )
            is_local = not ignore_local and path.is_file() and path.stat().st_size == remote.size
            parts.append(ZipPart(path, remote.size, None if is_local else remote))
        return parts

    def _extract_request(self, request: DownloadRequest, archives: list[_ZipArchive]) -> list[str]:
        """Extract the requested clips, and return an error message for each that failed."""
        split, remaining = request.split, request.file_names
        published: set[str] = set()
        errors: dict[str, str] = {}
        for archive in archives:
            if not remaining:
                break
            archive_errors = _extract_zip_members(split, archive, remaining)
            if archive_errors and not all(part.remote for part in archive.reader.parts):
                log.warning("%s is corrupt on disk. Reading from the host.", archive.file.path)
                archive = self._open_archive(archive.file, ignore_local=True)
                archive_errors = _extract_zip_members(split, archive, set(archive_errors))
            errors |= archive_errors
            published |= archive.member_names
            remaining -= published
        if not split.allows_missing:
            return [*errors.values(), *(f"{name} is in no archive" for name in sorted(remaining))]
        if len(archives) == len(split.list_archive_files()):
            is_local = not any(archive.reader.is_remote for archive in archives)
            with edit_download_state(split.audio_path) as state:
                state.absent = sorted(set(read_split(split).values("fname")) - published)
                state.absent_by_local_copy = is_local
            if remaining and is_local:
                log.warning(
                    "%s lacks %s. If it is not the published archive, move it away and run the "
                    "same command.",
                    *(archives[0].file.path, format_names(sorted(remaining))),
                )
        return list(errors.values())


def _list_local_parts(file: CorpusFile) -> list[ZipPart]:
    names = list_part_names(file.path.name, list_file_names(file.path.parent))
    return [ZipPart(path, path.stat().st_size) for path in map(file.path.with_name, names)]


def _extract_zip_members(split: Split, archive: _ZipArchive, names: Set[str]) -> dict[str, str]:
    """Extract `names` into the split's audio directory, and return the errors by name."""
    reader, members = archive.reader, archive.find_members(names)
    num_workers = split.manifest["connections"] if reader.is_remote else get_cpu_count()
    with (
        create_staging_directory(split.audio_path) as staging,
        create_progress_bar(reader.name, sum(member.size for member in members), "B") as bar,
    ):
        target = ExtractionTarget(split.audio_path, staging)
        errors = extract_members(reader, members, target, num_workers, bar.update)
    reader.delete_downloaded_parts()
    return errors
