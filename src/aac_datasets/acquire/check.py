"""Validate the metadata and audio of selections, and download the invalid files again."""

import filecmp
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from aac_datasets.acquire.download import execute_requests, get_obtainable_mask
from aac_datasets.acquire.metadata import (
    download_metadata_files,
    find_stale_metadata,
    suggest_manual_download,
)
from aac_datasets.acquire.plan import DownloadOptions, DownloadRequest
from aac_datasets.acquire.validation import find_invalid_clips
from aac_datasets.acquire.youtube import VideoOptions
from aac_datasets.audio import AUDIO_SUFFIXES, probe
from aac_datasets.audio.formats import has_media_signature
from aac_datasets.base.errors import DataError
from aac_datasets.base.files import back_up_file, find_files
from aac_datasets.corpora import AudioLayout, ClipTable, Split, get_corpus
from aac_datasets.corpora.download_state import read_download_state
from aac_datasets.corpora.registry import is_listing_complete
from aac_datasets.corpora.split import reject_misplaced_root
from aac_datasets.corpora.table import Mask
from aac_datasets.fetch.http import HttpClient
from aac_datasets.selection import Selection, apply_criteria, build_corpus_selection, read_selection
from aac_datasets.selection.availability import (
    Coverage,
    find_layouts,
    get_on_disk_mask,
    list_file_names,
)
from aac_datasets.selection.filters import iter_required_splits

log = logging.getLogger(__name__)

_HEADERLESS_SUFFIXES = (".pcm", ".raw", ".gsm", ".ulaw", ".alaw", ".vox")


@dataclass(frozen=True)
class Problem:
    path: str
    kind: str  # missing, empty, truncated, undecodable, wrong rate, ...; damaged for metadata
    detail: str


@dataclass
class CheckResult:
    selection: Selection
    coverage: Coverage = Coverage(0, 0)  # noqa: RUF009
    unobtainable_count: int = 0  # clips that are missing because the source lacks them
    problems: list[Problem] = field(default_factory=list)
    # These three are None if no audio was read.
    expected_clips: ClipTable | None = None
    valid_clips: ClipTable | None = None
    invalid_clips: ClipTable | None = None
    ignored_paths: list[str] = field(default_factory=list)  # audio with an unsupported suffix

    @cached_property
    def clip_list_hash(self) -> str | None:
        """The hash of the valid clips' keys; None if no audio was read."""
        return None if self.valid_clips is None else self.valid_clips.compute_clip_list_hash()

    def to_dict(self) -> dict[str, Any]:
        return {
            "name": self.selection.name,
            "present": self.coverage.present,
            "expected": self.coverage.expected,
            "unobtainable": self.unobtainable_count,
            "clip_list_hash": self.clip_list_hash,
            "problems": [
                {"path": each.path, "problem": each.kind, "detail": each.detail}
                for each in self.problems
            ],
            "ignored": self.ignored_paths,
        }


class Checker:
    """Checks selections of one split each. A valid file that several share is decoded once.

    Args:
        num_workers: Number of decoding threads. The default is one for each core.
        requested_only: If True, a clip that no download has requested may be missing.
    """

    def __init__(self, num_workers: int | None = None, requested_only: bool = True) -> None:
        self._num_workers, self._requested_only = num_workers, requested_only
        self._valid_paths: set[str] = set()

    def check(self, selection: Selection) -> CheckResult:
        """Verify the metadata of `selection` and decode its clips, without network access."""
        reject_misplaced_root(selection.splits)
        result = CheckResult(selection)
        for file in find_stale_metadata(list(iter_required_splits(selection))):
            result.problems.append(_make_problem(file.path, "not the published file"))
        try:
            table, _ = apply_criteria(selection, read_selection(selection))
        except DataError as error:
            if not result.problems and any(split.archive_directory for split in selection.splits):
                result.problems.append(_make_problem(selection.splits[0].audio_path, str(error)))
            if result.problems:
                return result
            raise
        for split in selection.splits:
            for path in get_corpus(split.corpus).list_absent_directories(split) or ():
                result.problems.append(Problem(str(path), "missing", f"{path} is missing."))
        if selection.path is not None and selection.path.is_dir():
            result.ignored_paths = _find_ignored_audio(selection.path, table)
        result.coverage = Coverage(0 if table.has_audio else len(table), len(table))
        if table.has_audio and len(clips := table.take(self._get_expected_mask(selection, table))):
            self._check_clips(result, clips)
        return result

    def repair(self, result: CheckResult) -> CheckResult:
        """Download the files that `result` reports, and return the result of a new check."""
        selection = result.selection
        if not (result.problems and selection.splits):
            return result
        split, required_splits = selection.splits[0], list(iter_required_splits(selection))
        with HttpClient() as client, suggest_manual_download(required_splits, [split]):
            if stale := find_stale_metadata(required_splits):
                download_metadata_files(client, stale, selection.root)
                result = self.check(selection)
            if split.archive_directory and not is_listing_complete(split):
                options = DownloadOptions(clean_archives=True)
                execute_requests(client, [DownloadRequest(split, None)], options)
                result = self.check(selection)
            if result.invalid_clips is not None and len(result.invalid_clips):
                valid_clips = result.valid_clips if split.has_layout_options else None
                videos = _infer_video_options(valid_clips, split.layout)
                options = DownloadOptions(verify_files=True, clean_archives=True, videos=videos)
                request = DownloadRequest(split, result.invalid_clips, result.expected_clips)
                with _back_up_resampled_clips(result.problems):
                    execute_requests(client, [request], options)
                result = self.check(selection)
        return result

    def _get_expected_mask(self, selection: Selection, table: ClipTable) -> Mask:
        """Return which rows of `table` must be on disk."""
        is_on_disk = get_on_disk_mask(selection, table)
        if not (self._requested_only and selection.splits) or selection.splits[0].archive_directory:
            return np.ones_like(is_on_disk)
        split = selection.splits[0]
        if state := read_download_state(split.audio_path):
            return is_on_disk | table.isin("fname", [*state.requested, *state.pending])
        archives = [file.path for file in split.list_archive_files()]
        was_extracted = bool(archives) and any(map(Path.exists, [split.audio_path, *archives]))
        return np.full_like(is_on_disk, was_extracted or is_on_disk.any())

    def _check_clips(self, result: CheckResult, clips: ClipTable) -> None:
        """Decode the expected `clips`, and store the outcome in `result`."""
        paths, splits = clips.get_audio_paths(), result.selection.splits
        unchecked_rows = np.flatnonzero([path not in self._valid_paths for path in paths])
        unchecked_errors = find_invalid_clips(
            clips.take(unchecked_rows),
            thorough=True,
            num_workers=self._num_workers,
            sample_rate=splits[0].sample_rate if splits else None,
        )
        errors = {int(unchecked_rows[index]): error for index, error in unchecked_errors.items()}
        is_valid = np.ones(len(clips), dtype=bool)
        is_valid[list(errors)] = False
        self._valid_paths.update(compress(paths, is_valid))

        if result.selection.allows_missing:
            is_obtainable = get_obtainable_mask(splits[0], clips, DownloadOptions())
            errors = {r: e for r, e in errors.items() if e.problem != "missing" or is_obtainable[r]}
        elif splits and (state := read_download_state(splits[0].audio_path)):
            for row in np.flatnonzero(clips.isin("fname", state.damaged) & ~is_valid).tolist():
                if errors[row].is_file_corrupt:
                    errors[row].problem += " as published"
        result.unobtainable_count = int((~is_valid).sum()) - len(errors)
        result.problems += [Problem(paths[row], e.problem, str(e)) for row, e in errors.items()]
        result.coverage = Coverage(int(is_valid.sum()), len(clips))
        result.expected_clips, result.valid_clips = clips, clips.take(is_valid)
        result.invalid_clips = clips.take(np.array(list(errors), dtype=np.intp))


def _make_problem(path: Path, detail: str) -> Problem:
    return Problem(str(path), "damaged" if path.exists() else "missing", detail)


def _find_ignored_audio(directory: Path, table: ClipTable) -> list[str]:
    """Return the files that look like audio, but that a directory search omits for their suffix."""
    listed = set(table.get_audio_paths())
    return [
        str(path)
        for path in find_files(directory.resolve(), lambda error: None)
        if path.suffix.lower() not in AUDIO_SUFFIXES
        and str(path) not in listed
        and (path.suffix.lower() in _HEADERLESS_SUFFIXES or has_media_signature(path))
    ]


@contextmanager
def _back_up_resampled_clips(problems: list[Problem]) -> Iterator[None]:
    """Keep the clips that have another sample rate, as they may be the user's conversions."""
    paths = [Path(problem.path) for problem in problems if problem.kind == "wrong rate"]
    backups = {path: back_up_file(path) for path in paths}
    try:
        yield
    finally:
        for path, backup in backups.items():
            if path.exists() and not filecmp.cmp(path, backup, shallow=False):
                log.warning("%s had another sample rate. It is now %s", path, backup.name)
            else:  # the download failed or produced the same file
                backup.replace(path)


def _infer_video_options(valid_clips: ClipTable | None, layout: AudioLayout) -> VideoOptions:
    """Match the existing clips, so that a directory of stereo clips is repaired in stereo."""
    channels = probe(valid_clips.get_audio_path(0)).num_channels if valid_clips else 1
    return VideoOptions(sr=layout.sr, audio_format=layout.audio_format, audio_n_channels=channels)


def find_selections(root: Path, corpus_name: str) -> Iterator[Selection]:
    """Yield a selection for each split of `corpus_name` that has metadata or audio under `root`."""
    corpus = get_corpus(corpus_name)
    layouts = (find_layouts(root, corpus) if corpus.has_layout_options else []) or [AudioLayout()]
    default_version = corpus.resolve_version(None)
    candidates = [
        build_corpus_selection(corpus_name, subset, version, root, layout=layout)
        for version in sorted(corpus.versions, key=lambda version: version != default_version)
        for subset in corpus.list_subsets(version)
        for layout in layouts
    ]
    with_metadata = [each for each in candidates if _has_metadata(each.splits[0])]
    covered_directories = {each.splits[0].audio_path for each in with_metadata}
    for selection in candidates:
        split = selection.splits[0]
        if selection in with_metadata:
            if split.layout == layouts[0] or _has_audio(split):
                yield selection
        elif split.audio_path not in covered_directories and _has_audio(split):
            covered_directories.add(split.audio_path)
            yield selection


def _has_metadata(split: Split) -> bool:
    exists = [file.path.is_file() for file in split.list_metadata_files()]
    # Its subsets share files with each other or with another corpus.
    if split.manifest.get("listed_by_archive"):  # all subsets of a directory share its listing
        return _has_audio(split)
    if split.archive_directory or "metadata_from" in split.manifest:
        return bool(exists) and all(exists) and _has_audio(split)
    return any(exists)


def _has_audio(split: Split) -> bool:
    names = list_file_names(split.audio_path) if split.audio_directory else []
    visible_names = (name for name in names if not name.startswith("."))
    if split.archive_directory or "media" in split.manifest:
        return any(visible_names)
    suffix = f".{split.layout.audio_format}" if split.has_layout_options else (".wav", ".flac")
    return any(name.endswith(suffix) for name in visible_names)
