"""List the files of an emotion corpus, and assign its recordings to splits.

A corpus is a directory in one of three layouts (both RECOLA releases and a generic one), or a CSV
of paths. No audio or annotation is read here.
"""

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from aac_datasets.audio import AUDIO_SUFFIXES
from aac_datasets.base.errors import DataError, MissingDataError, format_names
from aac_datasets.base.file_names import fold_file_name
from aac_datasets.base.files import find_files
from aac_datasets.base.tables import Table, read_user_sheet
from aac_datasets.corpora.segments import Bounds, format_fragment, split_fragment
from aac_datasets.corpora.user_tables import (
    NAME_COLUMNS,
    read_bounds,
    read_source_ids,
    resolve_file_name,
)
from aac_datasets.speech.emotion.annotations import RATINGS_SUFFIXES, TRANSCRIPT_SUFFIXES

log = logging.getLogger(__name__)

SPLITS = ("train", "val", "test")
_SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "devel", "development"), "val"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}


@dataclass(frozen=True)
class CorpusEntry:
    """The paths and the metadata of one recording.

    Attributes:
        turns: Speech intervals without text. Used if there is no `transcript`.
        ratings: A file that may rate several targets. `ratings_by_target` takes precedence.
        split: As the user spelled it, until `assign_splits` normalizes it.
        bounds: Start and end of the recording in `audio`, in seconds.
    """

    name: str
    audio: Path
    transcript: Path | None = None
    turns: Path | None = None
    ratings: Path | None = None
    ratings_by_target: Mapping[str, Path] = field(default_factory=dict)
    split: str = ""
    speaker: str = ""
    source: str = ""
    source_id: str = ""
    bounds: Bounds = (None, None)


class _DirectoryLayout(NamedTuple):
    audio: str
    ratings: tuple[str, ...]  # in order of preference; each may have a subdirectory per target
    turns: str


_LAYOUTS = (
    _DirectoryLayout(
        "RECOLA-Audio-recordings",
        ("RECOLA-Annotation/emotional_behaviour",),
        "RECOLA-Audio_timings",
    ),
    _DirectoryLayout("recordings_audio", ("ratings_gold_standard", "ratings_individual"), "turns"),
    _DirectoryLayout("audio", ("ratings",), "turns"),
)


def list_corpus(
    corpus: Table, targets: Sequence[str], transcript_directory: Path | None
) -> list[CorpusEntry]:
    """Return an entry for each recording.

    Args:
        corpus: A directory, or a CSV of paths.
        targets: The targets whose rating files are listed.
        transcript_directory: Replaces the corpus's transcripts. Files are matched by stem.
    """
    path = corpus.path
    if not path.exists():
        raise MissingDataError(f"{path} does not exist. Give a corpus directory or a CSV of paths.")
    entries = _list_directory(path, targets) if path.is_dir() else _list_table(corpus, targets)
    if transcript_directory is None:
        return entries
    transcripts = _index_by_stem(transcript_directory, TRANSCRIPT_SUFFIXES)
    if not _has_unique_stems([entry.audio for entry in entries]):
        raise DataError(f"Audio files in {path} share a name. Add a `transcript` column there.")
    paths = [transcripts.get(fold_file_name(entry.audio.stem)) for entry in entries]
    if not any(paths):
        raise MissingDataError(
            f"{transcript_directory} contains no transcript with the name of a recording, such as "
            f"{entries[0].audio.stem}.csv or .txt."
        )
    return [replace(entry, transcript=each) for entry, each in zip(entries, paths, strict=True)]


def assign_splits(entries: Sequence[CorpusEntry], split_table: Table | None) -> list[CorpusEntry]:
    """Set each entry's `split` to one of `SPLITS`.

    It is taken from `split_table`, else from the entry, else from a name such as dev_3. If none
    of these gives any split, the speakers are assigned round-robin.
    """
    if split_table is not None:
        entries = _apply_split_table(entries, split_table)
    if not any(entry.split for entry in entries):
        prefixes = [re.split(r"[\W\d_]", entry.name.lower())[0] for entry in entries]
        splits = prefixes if set(prefixes) & set(_SPLIT_ALIASES) else _assign_round_robin(entries)
        entries = [replace(e, split=split) for e, split in zip(entries, splits, strict=True)]
    if unassigned := [entry.name for entry in entries if entry.split.lower() not in _SPLIT_ALIASES]:
        raise DataError(
            f"Some recordings have no split: {format_names(unassigned)}. Put train, val or test "
            "in the column `split` of the corpus's CSV, or of a CSV given as --splits."
        )
    entries = [replace(entry, split=_SPLIT_ALIASES[entry.split.lower()]) for entry in entries]
    last_split = {entry.speaker: entry.split for entry in entries}
    if shared := {e.speaker for e in entries if e.speaker and e.split != last_split[e.speaker]}:
        log.warning(
            "Scores will not be speaker-independent. In two splits: %s",
            format_names(sorted(shared)),
        )
    return entries


def _list_directory(directory: Path, targets: Sequence[str]) -> list[CorpusEntry]:
    layout = next((layout for layout in _LAYOUTS if (directory / layout.audio).is_dir()), None)
    if layout is None:
        raise MissingDataError(
            f"{directory} has none of the subdirectories "
            f"{', '.join(layout.audio for layout in _LAYOUTS)}. Give the parent of one of them, "
            "or a CSV of paths."
        )
    audio = _index_by_stem(directory / layout.audio, AUDIO_SUFFIXES)
    if not audio:
        raise MissingDataError(f"{directory / layout.audio} contains no audio files.")
    transcripts = _index_by_stem(directory / "transcripts", TRANSCRIPT_SUFFIXES)
    turns = _index_by_stem(directory / layout.turns, TRANSCRIPT_SUFFIXES)
    ratings = _index_by_stem(directory / layout.ratings[0], RATINGS_SUFFIXES, recursive=False)
    by_target: dict[str, dict[str, Path]] = {target: {} for target in targets}
    for ratings_name in reversed(layout.ratings):
        for subdirectory in (directory / ratings_name).glob("*/"):
            paths = _index_by_stem(subdirectory, RATINGS_SUFFIXES)
            by_target.get(fold_file_name(subdirectory.name), {}).update(paths)
    if without_audio := sorted(set(ratings).union(*by_target.values()) - set(audio)):
        log.warning("Skipping names with ratings but no audio: %s", format_names(without_audio))
    return [
        CorpusEntry(
            path.stem,
            path,
            transcripts.get(stem),
            turns.get(stem),
            ratings.get(stem),
            {target: paths[stem] for target, paths in by_target.items() if stem in paths},
        )
        for stem, path in audio.items()
    ]


def _index_by_stem(
    directory: Path, suffixes: Collection[str], *, recursive: bool = True
) -> dict[str, Path]:
    """Map case-folded stems to the files with one of `suffixes`. `directory` may be absent."""

    def raise_error(error: OSError) -> None:
        raise error

    paths: dict[str, Path] = {}
    for path in find_files(directory, raise_error) if directory.is_dir() else ():
        is_match = path.suffix.lower() in suffixes and (recursive or path.parent == directory)
        if is_match and (other := paths.setdefault(fold_file_name(path.stem), path)) != path:
            raise DataError(f"{other} and {path} belong to the same recording. Remove one.")
    return paths


def _list_table(table: Table, targets: Sequence[str]) -> list[CorpusEntry]:
    audio_directory = table.find_audio_directory() or table.path.parent
    aliases = (*NAME_COLUMNS, "audio")
    csv_table = read_user_sheet(table, lambda names: not names.isdisjoint(aliases), "`file_name`")
    if not csv_table.lines:
        raise DataError(f"{table.path} lists no recordings.")
    audio_column = next(name for name in aliases if name in csv_table.columns)

    def get_cell(column: str, row: int) -> str:
        return csv_table.columns[column][row].strip() if column in csv_table.columns else ""

    def resolve_path(column: str, row: int) -> Path:
        base = audio_directory if column == audio_column else table.path.parent
        path = base / resolve_file_name(csv_table, column, row, base)
        if not path.is_file():
            raise MissingDataError(
                f"{csv_table.format_location(row)}: `{column}` is {path}, which is not a file. "
                "Give its path, relative to the CSV."
            )
        return path

    def resolve_paths(row: int, *columns: str) -> dict[str, Path]:
        return {column: resolve_path(column, row) for column in columns if get_cell(column, row)}

    rows = range(len(csv_table.lines))
    bounds = read_bounds(csv_table, table)
    sources, source_ids = read_source_ids(csv_table)
    audio_paths = [resolve_path(audio_column, row) for row in rows]
    if _has_unique_stems(audio_paths):
        names = [path.stem for path in audio_paths]
    else:
        names = [resolve_file_name(csv_table, audio_column, row, audio_directory) for row in rows]
    return [
        CorpusEntry(
            names[row] + format_fragment(*bounds[row]),
            audio_paths[row],
            ratings_by_target=resolve_paths(row, *targets),
            split=get_cell("split", row),
            speaker=get_cell("speaker", row),
            source=sources[row] or "",
            source_id=source_ids[row] or "",
            bounds=bounds[row],
            **resolve_paths(row, "transcript", "turns", "ratings"),
        )
        for row in rows
    ]


def _has_unique_stems(paths: Sequence[Path]) -> bool:
    return len({fold_file_name(path.stem) for path in paths}) == len(set(paths))


def _assign_round_robin(entries: Sequence[CorpusEntry]) -> list[str]:
    # Segments of one file stay together, unless they name different speakers.
    speakers = [fold_file_name(e.speaker or split_fragment(e.name)[0]) for e in entries]
    indices = {speaker: index for index, speaker in enumerate(sorted(set(speakers)))}
    log.info("No split is given: assigning %d speakers to the splits round-robin.", len(indices))
    if not all(entry.speaker for entry in entries):
        log.info("Each file without a `speaker` counts as a separate speaker.")
    return [SPLITS[indices[speaker] % len(SPLITS)] for speaker in speakers]


def _apply_split_table(entries: Sequence[CorpusEntry], table: Table) -> list[CorpusEntry]:
    """Return the entries that `table` lists, with its `split` and `speaker` values."""
    aliases = ("name", "recording", *NAME_COLUMNS)

    def is_header(names: set[str]) -> bool:
        return bool(names & {*aliases} and names & {"split", "speaker"})

    csv_table = read_user_sheet(table, is_header, "`name`, and `split` or `speaker`")
    columns = csv_table.columns
    by_name = {
        fold_file_name(name): entry
        for entry in entries
        for name in (entry.audio.name + format_fragment(*entry.bounds), entry.name)
    }
    listed: dict[str, CorpusEntry] = {}
    for row, name in enumerate(columns[next(alias for alias in aliases if alias in columns)]):
        entry = by_name.get(fold_file_name(name))
        if entry is None or entry.name in listed:
            problem = "is listed twice" if entry else "is not a recording of the corpus"
            raise DataError(
                f"{csv_table.format_location(row)}: {name!r} {problem}. Correct or delete it."
            )
        listed[entry.name] = replace(
            entry,
            split=columns["split"][row].strip() if "split" in columns else entry.split,
            speaker=columns["speaker"][row].strip() if "speaker" in columns else entry.speaker,
        )
    if unlisted := [entry.name for entry in entries if entry.name not in listed]:
        log.warning("Skipping recordings that %s does not list: %s", table, format_names(unlisted))
    return [listed[entry.name] for entry in entries if entry.name in listed]
