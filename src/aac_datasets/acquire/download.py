"""Download selections of a corpus: metadata first, then the missing or corrupt clips.

The manifest's `audio_from` chooses the downloader. Running a download again repairs any failure.
"""

import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

import numpy as np

from aac_datasets.acquire.archives import (
    ArchiveDownloader,
    ZipMemberDownloader,
    get_archive_output_directory,
)
from aac_datasets.acquire.metadata import (
    download_metadata_files,
    find_stale_metadata,
    list_metadata_files,
    suggest_manual_download,
)
from aac_datasets.acquire.plan import DownloadOptions, DownloadPlan, DownloadRequest, Transfer
from aac_datasets.acquire.validation import find_invalid_clips
from aac_datasets.acquire.writer import lock_corpus
from aac_datasets.acquire.youtube import download_videos, get_retry_mask
from aac_datasets.base.errors import MissingDataError, format_names, validate_choice
from aac_datasets.base.files import back_up_file
from aac_datasets.corpora import ClipTable, CorpusFile, Split, read_split
from aac_datasets.corpora.download_state import edit_download_state, read_download_state
from aac_datasets.corpora.registry import is_listing_complete
from aac_datasets.corpora.split import warn_if_root_misplaced
from aac_datasets.corpora.table import Mask
from aac_datasets.fetch.http import HttpClient
from aac_datasets.selection import Selection, apply_criteria, read_selection
from aac_datasets.selection.availability import Coverage, get_on_disk_mask, list_file_names
from aac_datasets.selection.filters import iter_required_splits

log = logging.getLogger(__name__)


@dataclass
class DownloadReport:
    plan: DownloadPlan
    coverage: dict[str, Coverage] = field(default_factory=dict)  # by SPEC
    failure_count: int = 0  # clips that a later run may still download


def download_selections(
    selections: Sequence[Selection], options: DownloadOptions
) -> DownloadReport:
    """Download the missing and corrupt files of `selections`, which share a corpus and a root.

    If the data is complete, nothing is requested or written.
    """
    root = selections[0].root
    audio_splits = list(dict.fromkeys(split for each in selections for split in each.splits))
    # These include the splits that exclusions refer to.
    splits = list(dict.fromkeys(s for each in selections for s in iter_required_splits(each)))
    stale = list_metadata_files(splits) if options.force else find_stale_metadata(splits)
    report = DownloadReport(plan := DownloadPlan(root))
    warn_if_root_misplaced(audio_splits)
    with (
        HttpClient() as client,
        suggest_manual_download(splits, audio_splits if options.download_audio else []),
    ):
        planned = _plan_archive_requests(audio_splits, options) if stale else []
        plan.add(
            [
                Transfer(f.path.name, f.remote.size or client.try_get_size(f.remote.url))
                for f in stale
            ],
            [split for split in splits if _has_stale_metadata(split, stale)],
        )
        if planned:
            plan.add(create_downloader(client, planned, options).list_transfers(), audio_splits)
        if options.dry_run and (planned or not options.download_audio):
            return report
        if stale and not options.dry_run:
            log.info("%s", plan)

        with _prepare_metadata(client, splits, stale, root, options.dry_run) as metadata_root:
            tables = [_read_selected_clips(each, stale, metadata_root) for each in selections]
        requests = _build_requests(selections, tables) if options.download_audio else []
        requests = _remove_valid_clips(requests, options)
        if requests and options.dry_run:
            plan.add(create_downloader(client, requests, options).list_transfers(), audio_splits)
        elif requests:
            transfers, report.failure_count = execute_requests(client, requests, options, planned)
            plan.add(transfers, audio_splits)
    for selection, table in zip(selections, tables, strict=True):
        if table is None and options.download_audio and not options.dry_run:
            table = read_selection(selection)
        if table is not None:
            present = get_on_disk_mask(selection, table).sum() if table.has_audio else len(table)
            report.coverage[selection.name] = Coverage(int(present), len(table))
    return report


def _has_stale_metadata(split: Split, stale: Sequence[CorpusFile]) -> bool:
    return not set(split.list_metadata_files()).isdisjoint(stale)


def _plan_archive_requests(
    splits: Sequence[Split], options: DownloadOptions
) -> list[DownloadRequest]:
    """Return the archives that are needed whatever the metadata, so that one plan lists both."""
    if not options.download_audio or splits[0].manifest.get("audio_from") != "whole archives":
        return []
    requests = {
        split.audio_path: DownloadRequest(split, None)
        for split in splits
        if split.audio_directory and (options.force or not list_file_names(split.audio_path))
    }
    return list(requests.values())


@contextmanager
def _prepare_metadata(
    client: HttpClient,
    splits: Sequence[Split],
    stale: Sequence[CorpusFile],
    root: Path,
    dry_run: bool,
) -> Iterator[Path]:
    """Download `stale`, and yield a root with all metadata of `splits`: temporary in a dry run."""
    if not (dry_run and stale):
        download_metadata_files(client, stale, root)
        yield root
        return
    existing = [file.path for file in list_metadata_files(splits) if file not in stale]
    for split in splits:
        if split.archive_directory:  # its reader also needs the lists from the archive
            existing += filter(Path.is_file, get_archive_output_directory(split).glob("*"))
    with tempfile.TemporaryDirectory(prefix="aac_datasets-") as directory:
        temporary_root = Path(directory)
        for path in set(existing):
            copy = temporary_root / path.relative_to(root)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)  # a symlink needs a privilege on Windows
        files = [replace(f, path=temporary_root / f.path.relative_to(root)) for f in stale]
        download_metadata_files(client, files, temporary_root)
        yield temporary_root


def _read_selected_clips(
    selection: Selection, stale: Sequence[CorpusFile], metadata_root: Path
) -> ClipTable | None:
    """Return the selected clips, or None if only an archive that is not extracted lists them."""
    # A split without stale files is read in place, where its audio directory may list its clips.
    splits = tuple(
        replace(split, root=metadata_root) if _has_stale_metadata(split, stale) else split
        for split in selection.splits
    )
    if splits[0].archive_directory and not all(map(is_listing_complete, splits)):
        return None
    relocated = replace(selection, root=metadata_root, splits=splits)
    try:
        table = read_selection(relocated)
    except MissingDataError:
        if splits[0].is_listed_by_archive:
            return None
        raise
    return replace(apply_criteria(relocated, table)[0], root=selection.root)


def _build_requests(
    selections: Sequence[Selection], tables: Sequence[ClipTable | None]
) -> list[DownloadRequest]:
    """Return one request for each audio directory, merging the selections that share it."""
    requests: dict[Path, DownloadRequest] = {}
    for selection, table in zip(selections, tables, strict=True):
        for split in selection.splits:
            previous = requests.get(split.audio_path)
            if split.audio_directory is None or (previous and previous.clips is None):
                continue  # no audio, or the entire archive is already requested
            clips = None if table is None else table.take(table.isin("subset", [split.subset]))
            if previous and previous.clips is not None and clips is not None:
                clips = _merge_tables(previous.clips, clips)
            requests[split.audio_path] = DownloadRequest(split, clips)
    return list(requests.values())


def _merge_tables(a: ClipTable, b: ClipTable) -> ClipTable:
    """Return the rows of `a`, followed by the rows of `b` whose key is not in `a`."""
    added = b.row_indices[~b.isin("key", a.column("key"))] + a.base_table.num_rows
    return replace(a, parts=a.parts + b.parts, rows=np.concatenate([a.row_indices, added]))


def _remove_valid_clips(
    requests: Sequence[DownloadRequest], options: DownloadOptions
) -> list[DownloadRequest]:
    """Restrict each request to its missing or corrupt obtainable clips, and drop empty ones."""
    remaining = []
    for request in requests:
        clips = request.clips
        if clips is not None and not options.force:
            clips = _find_clips_to_download(request.split, clips, options)
        if clips is None or len(clips):
            selected_clips = request.selected_clips or request.clips
            remaining.append(DownloadRequest(request.split, clips, selected_clips))
    return remaining


def _find_clips_to_download(split: Split, clips: ClipTable, options: DownloadOptions) -> ClipTable:
    errors = find_invalid_clips(clips, thorough=options.verify_files)
    invalid = clips.take(np.array(list(errors), dtype=np.intp))
    is_corrupt = np.array([error.is_file_corrupt for error in errors.values()], dtype=bool)
    # A directory, a FIFO or a symlink loop at a clip's path counts as a missing clip.
    is_missing = ~np.array(list(map(os.path.isfile, invalid.get_audio_paths())), dtype=bool)
    is_obtainable = get_obtainable_mask(split, invalid, options)
    if split.manifest["audio_from"] == "videos":  # its downloader backs up irreplaceable files
        is_obtainable |= is_corrupt
    return invalid.take((is_corrupt | is_missing) & is_obtainable)


def get_obtainable_mask(split: Split, clips: ClipTable, options: DownloadOptions) -> Mask:
    """Return a mask of shape (len(clips),): False where the source is known to lack the clip."""
    if split.manifest["audio_from"] == "videos":
        return get_retry_mask(clips, options.videos)
    state = read_download_state(split.audio_path)
    if state is None or (state.absent_by_local_copy and not split.get_file("audio").path.exists()):
        return np.ones(len(clips), dtype=bool)
    return ~clips.isin("fname", state.unobtainable)


def execute_requests(
    client: HttpClient,
    requests: Sequence[DownloadRequest],
    options: DownloadOptions,
    planned: Sequence[DownloadRequest] = (),
) -> tuple[list[Transfer], int]:
    """Log the plan, download the clips under the corpus lock, and update the download state.

    Args:
        client: The job's HTTP client.
        requests: Requests for one corpus under one root.
        options: The download options.
        planned: Requests whose archives an earlier plan has listed.

    Returns:
        The transfers that `planned` does not cover, and the number of failed clips.
    """
    split = requests[0].split
    plan = DownloadPlan(split.root)
    with lock_corpus(split.root, split.corpus):
        # Another process may have downloaded them while this one waited for the lock.
        requests = _remove_valid_clips(list(map(_add_archive_listing, requests)), options)
        if not requests:
            return [], 0
        downloader = create_downloader(client, requests, options)
        planned_names = {request.split.get_file("audio").path.name for request in planned}
        plan.add([t for t in downloader.list_transfers() if t.name not in planned_names], [split])
        if plan.transfers:
            log.info("%s", plan)
        for request in requests:
            _back_up_special_files(request.clips)
            if request.selected_clips is not None:
                with edit_download_state(request.split.audio_path) as state:
                    state.pending = request.selected_clips.values("fname")
        failure_count = downloader.run()
        for request in map(_add_archive_listing, requests):
            with edit_download_state(request.split.audio_path) as state:
                state.requested, state.pending = sorted({*state.requested, *state.pending}), []
            # Clips from videos are verified before they are written.
            if request.clips is not None and not isinstance(downloader, _VideoDownloader):
                _record_corrupt_clips(request.split, request.clips)
    return plan.transfers, failure_count


def _back_up_special_files(clips: ClipTable | None) -> None:
    """Rename any directory or FIFO that occupies the path of one of `clips`."""
    paths = [] if clips is None else clips.get_audio_paths()
    for path in map(Path, filter(os.path.exists, paths)):
        if not path.is_file():
            log.warning("%s was not a regular file. It is now %s", path, back_up_file(path).name)


def _add_archive_listing(request: DownloadRequest) -> DownloadRequest:
    """Set `request.clips` if it is None and the archive's listing is now on disk."""
    if request.clips is not None:
        return request
    split = request.split
    if split.archive_directory:
        is_listed = is_listing_complete(split)
    else:
        state = read_download_state(split.audio_path)
        is_listed = bool(state and state.listed)
    return replace(request, clips=read_split(split)) if is_listed else request


def _record_corrupt_clips(split: Split, clips: ClipTable) -> None:
    """Record the `clips` that passed their CRC but do not decode, so that they are not retried."""
    errors = find_invalid_clips(clips, thorough=False)
    names = [clips.value("fname", row) for row, error in errors.items() if error.is_file_corrupt]
    with edit_download_state(split.audio_path) as state:
        state.damaged = sorted({*state.damaged} - {*clips.values("fname")} | {*names})
    if names:
        log.warning("Damaged as published, in %s: %s", clips.name, format_names(names))
    if split.allows_missing:
        for name in names:
            (split.audio_path / name).unlink()


class Downloader(Protocol):
    def list_transfers(self) -> list[Transfer]:
        """Return the transfers that `run` would make."""

    def run(self) -> int:
        """Download the clips, and return the number that failed without stopping the job."""


class _VideoDownloader:
    def __init__(
        self, _client: HttpClient, requests: Sequence[DownloadRequest], options: DownloadOptions
    ) -> None:
        self._tasks = [(each.split, each.clips) for each in requests if each.clips is not None]
        self._options = options

    def list_transfers(self) -> list[Transfer]:
        return [
            Transfer(str(split.audio_directory), None, f"({len(clips):,} clips from YouTube)")
            for split, clips in self._tasks
        ]

    def run(self) -> int:
        failure_count, options = 0, self._options.videos
        for split, clips in self._tasks:
            should_request = get_retry_mask(clips, options) | self._options.force
            report = download_videos(clips.take(should_request), options)
            level = logging.WARNING if report.failed else logging.INFO
            log.log(level, "%s: %s", split.subset, report)
            failure_count += len(report.failed)
            unobtainable = clips.take(~get_retry_mask(clips, options))
            for row, error in find_invalid_clips(unobtainable, thorough=True).items():
                if error.is_file_corrupt:  # it would count as present, and fail in every epoch
                    backup = back_up_file(Path(unobtainable.get_audio_path(row)))
                    log.warning("%s Its video is unavailable, so it is now %s", error, backup.name)
        return failure_count


_DOWNLOADERS: dict[
    str, Callable[[HttpClient, Sequence[DownloadRequest], DownloadOptions], Downloader]
] = {
    "videos": _VideoDownloader,
    "whole archives": ArchiveDownloader,
    "zip members": ZipMemberDownloader,
}


def create_downloader(
    client: HttpClient, requests: Sequence[DownloadRequest], options: DownloadOptions
) -> Downloader:
    """Return the downloader for `requests`, by the `audio_from` of their manifest."""
    source = requests[0].split.manifest["audio_from"]
    validate_choice("audio_from in the manifest", source, _DOWNLOADERS)
    return _DOWNLOADERS[source](client, requests, options)
