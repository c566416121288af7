"""Import YouTube clips from a user's directory: match file names, convert, verify and write."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np

from aac_datasets.acquire.ledger import ClipId, get_clip_ids
from aac_datasets.acquire.metadata import fetch_metadata
from aac_datasets.acquire.writer import (
    AtomicClipWriter,
    ClipFormat,
    get_clip_paths,
    lock_corpus,
    open_clip_writer,
    validate_count,
)
from aac_datasets.audio import AUDIO_SUFFIXES, Audio, downmix, read_audio, resample, verify_audio
from aac_datasets.base.environment import PathLike, expand_path, get_cpu_count, resolve_root
from aac_datasets.base.errors import AudioError, UsageError, validate_choice
from aac_datasets.base.files import find_files
from aac_datasets.base.parallel import map_parallel
from aac_datasets.corpora import CORPORA, AudioLayout, ClipTable, Corpus, Split, read_split
from aac_datasets.corpora.source_ids import CLIP_SECONDS, matches_start_time, parse_clip_stem

__all__ = ["ImportReport", "Reason", "Skipped", "import_audiocaps", "import_clips"]

_ARCHIVE_SUFFIXES = (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".zst", ".7z", ".rar")
_MAX_SECONDS = CLIP_SECONDS + 0.5  # encoders pad, and stream copies round up to a packet
_SUBSET_ALIASES = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SUBSET_ALIASES |= {"val": "val", "valid": "val", "validation": "val"}
_IGNORED_DIRECTORY_WORDS = {"audio", "audios", "audiocaps", "clips", "flac", "set", "wav", "wavs"}
# For comparing two files that name the same clip.
_COMPARISON_RATE, _MAX_LAG_SECONDS, _SILENCE_STD, _MIN_CORRELATION = 16_000, 0.25, 1e-4, 0.5


class Reason(StrEnum):
    """Why a file was not imported."""

    UNREADABLE = "unreadable"
    TOO_LONG = "too long"
    WRONG_SPAN = "wrong span"
    AMBIGUOUS = "ambiguous"
    CONFLICT = "conflict"
    UNMATCHED = "unmatched"
    NOT_AUDIO = "not audio"
    DUPLICATE = "duplicate"  # of a file that was imported


@dataclass(frozen=True)
class Skipped:
    """A file that was not imported."""

    file: str  # relative to the imported directory
    reason: Reason
    detail: str


@dataclass(frozen=True)
class ImportReport:
    """The result of `import_clips`."""

    imported: int  # number of clips
    already_there: int  # number of clips that were already valid under the root
    skipped: list[Skipped]
    coverage: dict[str, tuple[int, int]]  # (clips on disk, clips listed) by subset

    @property
    def ok(self) -> bool:
        """False if a file was unreadable, or if no file matched a clip."""
        has_unreadable = any(file.reason is Reason.UNREADABLE for file in self.skipped)
        return bool(self.imported or self.already_there) and not has_unreadable

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `import --json` prints."""
        return {
            "imported": self.imported,
            "already_there": self.already_there,
            "skipped": [
                {"file": each.file, "reason": each.reason, "detail": each.detail}
                for each in self.skipped
            ],
            "coverage": {
                subset: {"on_disk": on_disk, "listed": listed}
                for subset, (on_disk, listed) in self.coverage.items()
            },
        }

    def __str__(self) -> str:
        lines = [
            f"{file.reason}: {file.file!r}: {file.detail}"
            for file in self.skipped
            if file.reason is not Reason.DUPLICATE  # four in five files, if named by caption id
        ]
        counts = Counter(file.reason for file in self.skipped)
        skipped = ", ".join(f"{counts[reason]:,} {reason}" for reason in Reason if counts[reason])
        lines.append(
            f"Clips: {self.imported:,} imported, {self.already_there:,} already there. "
            f"Files not used: {skipped or 'none'}."
        )
        for subset, (on_disk, listed) in self.coverage.items():
            lines.append(f"{subset}: {on_disk:,} of {listed:,} clips")
        return "\n".join(lines)


class UnusableFileError(Exception):
    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


def import_clips(
    corpus: str,
    folder: PathLike,
    root: PathLike | None = None,
    *,
    subsets: str | Iterable[str] | None = None,
    version: str | None = None,
    sr: int = 32000,
    audio_format: str = "flac",
    audio_n_channels: int = 1,
    max_workers: int | None = None,
) -> ImportReport:
    """Copy or convert the clips of `corpus` into `root`. Missing caption files are downloaded.

    Args:
        corpus: A corpus whose clips are cut from videos: "audiocaps" or "musiccaps".
        folder: The source directory. It is searched recursively and not modified.
        root: The data root. The default is AAC_DATASETS_ROOT, else the working directory.
        subsets: The subsets to import. The default is all published splits.
        version: The version whose clip lists and caption ids are matched, if the corpus has any.
        sr: Output sample rate in Hz.
        audio_format: Output format: "flac", "wav", "ogg", "opus", "mp3" or "m4a".
        audio_n_channels: Output channel count.
        max_workers: Number of threads. The default is one for each core.
    """
    validate_choice(
        "corpus to import", corpus, [n for n, c in CORPORA.items() if c.has_layout_options]
    )
    directory, root = expand_path(folder), resolve_root(root)
    if not directory.is_dir():
        raise UsageError(f"{directory} is not a directory. If it is an archive, extract it first.")
    if max_workers is not None:
        validate_count("max_workers", max_workers)
    clip_format = ClipFormat(audio_format, sr, audio_n_channels)
    layout = AudioLayout(sr=sr, audio_format=audio_format)
    requested, others = _resolve_splits(CORPORA[corpus], root, subsets, version, layout)
    fetch_metadata(requested)
    tables = {split.subset: read_split(split) for split in requested}
    # Other subsets are indexed too, because they may show that a file name is ambiguous.
    index = ClipNameIndex([*tables.values(), *map(read_split, others)])
    with lock_corpus(root, corpus):
        return _ImportJob(directory, clip_format, tables).run(index, max_workers or get_cpu_count())


import_audiocaps = partial(import_clips, "audiocaps")


def _resolve_splits(
    corpus: Corpus,
    root: Path,
    subsets: str | Iterable[str] | None,
    version: str | None,
    layout: AudioLayout,
) -> tuple[list[Split], list[Split]]:
    """Return the splits to import, and the other default splits whose captions are on disk."""
    version = corpus.resolve_version(version)
    defaults = corpus.list_default_subsets(version)
    names = [subsets] if isinstance(subsets, str) else list(subsets or defaults)
    for name in names:
        validate_choice(
            f"{corpus.manifest['name']} {version}".strip() + " subset",
            name,
            corpus.list_subsets(version),
        )
    splits = [Split(corpus.name, n, version, root, layout) for n in dict.fromkeys(names + defaults)]
    return (
        [split for split in splits if split.subset in names],
        [s for s in splits if s.subset not in names and s.get_file("captions").path.is_file()],
    )


class _SourceFile(NamedTuple):
    path: Path
    audio: Audio

    @property
    def duration(self) -> float:
        return float(self.audio.samples.shape[1] / self.audio.info.sample_rate)


class _ImportJob:
    def __init__(
        self, directory: Path, clip_format: ClipFormat, tables: dict[str, ClipTable]
    ) -> None:
        self._directory, self._format, self._tables = directory, clip_format, tables
        self._output_paths = get_clip_paths(*tables.values())
        self._skipped: list[Skipped] = []
        self._imported: set[ClipId] = set()
        self._existing: set[ClipId] = set()

    def run(self, index: "ClipNameIndex", num_workers: int) -> ImportReport:
        files = self._match_files(index)
        with open_clip_writer(self._output_paths[clip] for clip in files) as writer:
            map_parallel(
                lambda clip: self._import_clip(clip, files[clip], writer),
                list(files),
                num_workers,
                "Import",
            )
        return ImportReport(
            len(self._imported),
            len(self._existing),
            sorted(self._skipped, key=lambda file: (list(Reason).index(file.reason), file.file)),
            {
                subset: (sum(map(os.path.exists, table.get_audio_paths())), len(table))
                for subset, table in self._tables.items()
            },
        )

    def _match_files(self, index: "ClipNameIndex") -> dict[ClipId, list[Path]]:
        def on_error(error: OSError) -> None:
            self._skip_file(Path(error.filename), Reason.UNREADABLE, str(error.strerror))

        files = defaultdict(list)
        for path in find_files(self._directory, on_error):
            with self._skip_if_unusable(path):
                _validate_suffix(path)
                clip = index.find_clip(path if path.parent.name else path.absolute())
                if clip not in self._output_paths:
                    raise UnusableFileError(Reason.UNMATCHED, "its subset was not requested")
                files[clip].append(path)
        return files

    def _import_clip(self, clip: ClipId, files: Sequence[Path], writer: AtomicClipWriter) -> None:
        output_paths = [path for path in self._output_paths[clip] if not _is_valid_clip(path)]
        if not output_paths:
            self._existing.add(clip)
        elif source := self._select_source(files):
            if is_copy := self._format.matches_file(source.path, source.audio.info):
                content, num_frames = source.path.read_bytes(), source.audio.samples.shape[1]
            else:
                content, num_frames = _convert_audio(source.audio, self._format)
            for path in output_paths:
                # The bytes of a copy have just been decoded entirely.
                writer.write(content, num_frames, path, thorough=not is_copy)
            self._imported.add(clip)

    def _select_source(self, files: Sequence[Path]) -> _SourceFile | None:
        """Return the best of the `files` that name one clip, and record the others as skipped."""
        sources = []
        for path in files:
            with self._skip_if_unusable(path):
                sources.append(_read_source(path))
        best = _find_best_source(sources) if sources else None
        for source in sources:
            if best is None:
                others = [repr(self._format_path(s.path)) for s in sources if s is not source]
                detail = f"the same clip is named by {', '.join(others)}, and the audio differs"
                self._skip_file(source.path, Reason.CONFLICT, detail)
            elif source is not best:
                detail = f"{self._format_path(best.path)!r} was used"
                self._skip_file(source.path, Reason.DUPLICATE, detail)
        return best

    @contextmanager
    def _skip_if_unusable(self, path: Path) -> Iterator[None]:
        try:
            yield
        except UnusableFileError as error:
            self._skip_file(path, error.reason, str(error))

    def _skip_file(self, path: Path, reason: Reason, detail: str) -> None:
        self._skipped.append(Skipped(self._format_path(path), reason, detail))

    def _format_path(self, path: Path) -> str:
        return str(path.relative_to(self._directory))


class ClipNameIndex:
    """Maps a file name, made of a YouTube id or a caption id, to a clip of `tables`."""

    def __init__(self, tables: Iterable[ClipTable]) -> None:
        self._by_video_id: dict[str, set[ClipId]] = defaultdict(set)
        self._by_caption_id: dict[str, set[tuple[str, ClipId]]] = defaultdict(set)
        for table in tables:
            self._corpus_name = CORPORA[table.corpus].manifest["name"]
            has_ids = "audiocaps_ids" in table.column_names
            ids_by_clip = table.values("audiocaps_ids") if has_ids else [[]] * len(table)
            columns = (get_clip_ids(table), table.values("path"), ids_by_clip)
            for clip, path, caption_ids in zip(*columns, strict=True):
                self._by_video_id[clip.youtube_id].add(clip)
                for caption_id in caption_ids:
                    self._by_caption_id[str(caption_id)].add((path.split("/")[-2], clip))

    def find_clip(self, path: PurePath) -> ClipId:
        """Return the clip that `path` names. Raise UnusableFileError unless exactly one matches."""
        candidates = [
            (clip, times)
            for video_id, times in parse_clip_stem(path.stem)
            for clip in self._by_video_id.get(video_id, ())
        ]
        clips = {clip for clip, times in candidates if matches_start_time(clip.start_time, times)}
        if not candidates:
            clips = self._find_by_caption_id(path)
        elif not clips:
            listed = _format_clips(clip for clip, _ in candidates)
            raise UnusableFileError(Reason.WRONG_SPAN, f"{self._corpus_name} has {listed}")
        if len(clips) > 1:
            raise UnusableFileError(Reason.AMBIGUOUS, f"it could be {_format_clips(clips)}")
        return clips.pop()

    def _find_by_caption_id(self, path: PurePath) -> set[ClipId]:
        if not (matches := self._by_caption_id.get(path.stem)):
            raise UnusableFileError(Reason.UNMATCHED, "no clip of this version and subsets matches")
        # A bare number may be a row index, so the directory name must not contradict the subset.
        directory_subset = _parse_subset_name(path.parent.name)
        if clips := {clip for subset, clip in matches if directory_subset in (None, subset)}:
            return clips
        actual = min(subset for subset, _ in matches)
        raise UnusableFileError(
            Reason.AMBIGUOUS, f"it is under {directory_subset}, but is a caption id of {actual}"
        )


def _parse_subset_name(directory_name: str) -> str | None:
    """Return "test" for `test` or `audiocaps_test`, and None for a name such as `test_run`."""
    words = set(re.findall(r"[a-z]+", directory_name.lower())) - _IGNORED_DIRECTORY_WORDS
    return _SUBSET_ALIASES.get(words.pop()) if len(words) == 1 else None


def _format_clips(clips: Iterable[ClipId]) -> str:
    return " or ".join(f"{video_id} from {start} s" for video_id, start in sorted(set(clips)))


def _validate_suffix(path: Path) -> None:
    if path.suffix.lower() in _ARCHIVE_SUFFIXES:
        raise UnusableFileError(Reason.NOT_AUDIO, "extract this archive first")
    if path.suffix.lower() not in AUDIO_SUFFIXES:
        raise UnusableFileError(Reason.NOT_AUDIO, "its suffix is not that of an audio file")


def _is_valid_clip(path: Path) -> bool:
    try:
        verify_audio(path, must_be_finalized=True)
    except AudioError:
        return False
    return True


def _read_source(path: Path) -> _SourceFile:
    """Decode `path`, stopping just after the maximum duration of a clip."""
    if not path.is_file():
        raise UnusableFileError(Reason.UNREADABLE, "it is a broken link, or not a regular file")
    try:
        source = _SourceFile(path, read_audio(path, duration=_MAX_SECONDS + 0.1))
    except AudioError as error:
        raise UnusableFileError(Reason.UNREADABLE, str(error).replace(str(path), "it")) from None
    except UsageError:  # offset 0 is beyond the end
        raise UnusableFileError(Reason.UNREADABLE, "it has no samples") from None
    if source.duration > _MAX_SECONDS:
        raise UnusableFileError(
            Reason.TOO_LONG, f"it is longer than {_MAX_SECONDS} s, and the clip's offset is unknown"
        )
    return source


def _find_best_source(sources: Sequence[_SourceFile]) -> _SourceFile | None:
    """Prefer the longest, then lossless, then the highest rate. None if the audio differs."""
    max_duration = max(min(source.duration, CLIP_SECONDS) for source in sources)

    def rank_source(source: _SourceFile) -> tuple[bool, bool, int]:
        info = source.audio.info
        is_lossless = info.encoding in ("FLAC", "ALAC", "PCM_S")
        return source.duration > max_duration - 0.1, is_lossless, info.sample_rate

    best = max(sources, key=rank_source)
    others = (source for source in sources if source is not best)
    return best if all(_is_same_audio(best.audio, other.audio) for other in others) else None


def _is_same_audio(first: Audio, second: Audio) -> bool:
    """Compare by cross-correlation, which tolerates other formats, rates, lags and truncation."""
    if np.array_equal(first.samples, second.samples):
        return True
    rate = min(_COMPARISON_RATE, first.info.sample_rate, second.info.sample_rate)
    a, b = (resample(downmix(x.samples), x.info.sample_rate, rate)[0] for x in (first, second))
    if not (num_frames := min(len(a), len(b))):
        return True
    a, b = (x[:num_frames] - x[:num_frames].mean() for x in (a, b))
    if max(a.std(), b.std()) < _SILENCE_STD:
        return True
    max_lag = round(_MAX_LAG_SECONDS * rate)
    fft_size = 1 << (num_frames + 2 * max_lag).bit_length()
    correlation = np.fft.irfft(np.fft.rfft(a, fft_size) * np.fft.rfft(b, fft_size).conj())
    peak = np.abs(np.roll(correlation, max_lag)[: 2 * max_lag]).max()
    return bool(peak > _MIN_CORRELATION * num_frames * a.std() * b.std())


def _convert_audio(audio: Audio, clip_format: ClipFormat) -> tuple[bytes, int]:
    """Return `audio` encoded in `clip_format`, and its number of frames."""
    samples, info = audio
    if len(samples) != clip_format.num_channels:
        samples = downmix(samples)
    samples = resample(samples, info.sample_rate, clip_format.sample_rate)
    if len(samples) != clip_format.num_channels:
        samples = np.repeat(samples, clip_format.num_channels, axis=0)
    bits = 16 if 0 < info.bits_per_sample <= 16 else 24
    return clip_format.encode(samples, bits), samples.shape[1]
