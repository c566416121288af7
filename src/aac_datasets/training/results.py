"""What every system records in a run: its test results, and the clips that it used.

scores.json       the scores and caveats of each test set
results/          a CSV file per test set, with a row per clip
queries/          for a system that ranks clips, a CSV file per test set, with a row per query
test_sets.json    the file stem of each test set
clips/            a CSV file per role, from which a later run checks for leakage
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import count, zip_longest
from pathlib import Path
from typing import Any

from aac_datasets.base.errors import DataError
from aac_datasets.base.files import compute_content_hash
from aac_datasets.base.tables import read_user_sheet, write_csv
from aac_datasets.corpora.segments import get_bounds, has_segments
from aac_datasets.corpora.table import ClipTable
from aac_datasets.overlap.leakage import Clip, ClipList
from aac_datasets.training.run_directory import SCORES_FILE, RunFolder

INHERITED_ROLE = "inherited"  # the training clips of the models that this run was tuned from
QUERIES_DIRECTORY = "queries"

_STEMS_FILE = "test_sets.json"
_MAX_STEM_LENGTH = 80
_TABLE_OPTIONS_PATTERN = re.compile(r"::[\w -]+=.*")
_REQUIRED_CLIP_COLUMNS = ("set", "key", "task", "source", "source_id", "audio_hash")
# Runs of the first release lack these.
_OPTIONAL_CLIP_COLUMNS = ("sample_hash", "recording_hash", "audio", "start", "duration")


@dataclass(frozen=True)
class EvaluationResult:
    """The result of one test set.

    Attributes:
        scores: JSON-serializable metric values, with the conditions under which they hold.
        caveats: Sentences that qualify the scores, such as those of the leakage check.
        write_per_clip: Writes the per-clip predictions to the CSV path that it receives.
    """

    scores: Mapping[str, Any]
    caveats: Sequence[str]
    write_per_clip: Callable[[Path], None] | None = None


def record_test_results(run: RunFolder, results: Mapping[str, EvaluationResult]) -> dict[str, Any]:
    """Store `results`, by test set name, and return their entries of scores.json.

    The per-clip files are written first, so an entry never refers to a missing file. Entries of
    other test sets are kept, and an unchanged scores.json is not rewritten. Call it on one rank.
    """
    entries = {}
    for name, result in results.items():
        entries[name] = {**result.scores, "caveats": list(result.caveats)}
        if result.write_per_clip:
            stem = reserve_file_stem(run, name)
            result.write_per_clip(run.path / "results" / f"{stem}.csv")
            entries[name] = {"stem": stem} | entries[name]
    stored_entries = run.scores()
    if stored_entries | entries != stored_entries:
        run.write(SCORES_FILE, stored_entries | entries)
    return entries


def get_audio_columns(table: ClipTable, names: Sequence[str]) -> dict[str, Sequence[object]]:
    """Return the columns of a results file that locate the audio of the clips called `names`."""
    columns: dict[str, Sequence[object]] = {
        "file_name": names,
        "audio": [str(Path(audio).absolute()) for audio in table.get_audio_paths()],
    }
    if has_segments(table):
        bounds = get_bounds(table)
        columns["start"] = [start or 0 for start, _ in bounds]
        columns["end"] = ["" if end is None else end for _, end in bounds]
    return columns


def get_reference_columns(captions: Sequence[Sequence[str]]) -> dict[str, Sequence[object]]:
    """Return the columns `reference_1`, ... of a results file, from each clip's `captions`."""
    columns = enumerate(zip_longest(*captions, fillvalue=""), 1)
    return {f"reference_{number}": texts for number, texts in columns}


def read_file_stems(run: RunFolder) -> dict[str, str]:
    """Return the file stems that `reserve_file_stem` has recorded, by test set name."""
    return dict(run.read(_STEMS_FILE)) if (run.path / _STEMS_FILE).exists() else {}


def reserve_file_stem(run: RunFolder, test_name: str) -> str:
    """Return the stem of the files of `test_name` in `run`, which no other test set has or gets."""
    reserved = read_file_stems(run)
    # Transcription runs of the first release record their stems in scores.json only.
    stems = {name: entry["stem"] for name, entry in run.scores().items() if "stem" in entry}
    stems |= reserved
    other_stems = [stem for name, stem in stems.items() if name != test_name]
    if test_name not in stems or stems[test_name].casefold() in map(str.casefold, other_stems):
        stems[test_name] = find_unused_stem(test_name, other_stems)
    if stems != reserved:
        run.write(_STEMS_FILE, stems)
    return str(stems[test_name])


def find_unused_stem(name: str, used_stems: Collection[str]) -> str:
    """Return `to_file_stem(name)`, numbered if it equals one of `used_stems` ignoring case."""
    folded_stems = {stem.casefold() for stem in used_stems}
    candidates = (to_file_stem(name) + (f"-{number}" if number > 1 else "") for number in count(1))
    return next(stem for stem in candidates if stem.casefold() not in folded_stems)


def to_file_stem(name: str) -> str:
    """Convert a SPEC or a label to a file stem: `clotho:eval` gives `clotho-eval`."""
    # Not `Table.parse`: a suffix such as " (task)" would invalidate the last option.
    base_name = Path(_TABLE_OPTIONS_PATTERN.sub("", name)).name.removesuffix(".csv")
    return re.sub(r"\W+", "-", base_name).strip("-")[:_MAX_STEM_LENGTH] or "clips"


def write_clip_lists(
    run_directory: Path,
    role: str,
    clip_lists: Sequence[ClipList],
    tasks: Sequence[Sequence[str | None]] | None = None,
) -> None:
    """Write `clips/<role>.csv`.

    Args:
        run_directory: The run.
        role: Such as "train", or `INHERITED_ROLE`.
        clip_lists: The sets of that role. A clip with an empty key stands for a published subset.
        tasks: For each set, each clip's task.
    """
    rows = (
        row
        for index, clip_list in enumerate(clip_lists)
        for row in _iter_clip_rows(clip_list, tasks[index] if tasks else None)
    )
    header = (*_REQUIRED_CLIP_COLUMNS, *_OPTIONAL_CLIP_COLUMNS)
    write_csv(run_directory / "clips" / f"{role}.csv", header, rows)


def _iter_clip_rows(
    clip_list: ClipList, tasks: Sequence[str | None] | None
) -> Iterator[tuple[object, ...]]:
    clips = clip_list.clips if clip_list.is_published else clip_list.decoded_clips
    for clip, task in zip(clips, tasks or [None] * len(clips), strict=True):
        path = "" if clip_list.is_too_large_to_decode else clip.path
        identifiers = clip_list.name, clip.key, task or "", clip.source, clip.source_id
        hashes = clip.file_hash, clip.sample_hash, clip.recording_hash
        segment = (clip.start, clip.duration or "") if clip.is_segment else ("", "")
        yield *identifiers, *hashes, path, *segment


def read_training_clips(run_directory: Path, root: Path) -> list[ClipList]:
    """Return the training clips of a run, and of the models that it was tuned from."""
    return read_clip_lists(run_directory, (INHERITED_ROLE, "train"), root)


def read_clip_lists(run_directory: Path, roles: Iterable[str], root: Path) -> list[ClipList]:
    """Return the run's clips of `roles`, as one `ClipList` per set name, under the data `root`.

    A clip keeps its path only if that file still has the recorded content.
    """
    clips_by_set: dict[tuple[str, bool], dict[Clip, None]] = defaultdict(dict)
    hash_file = cache(lambda path: compute_content_hash(path) if Path(path).is_file() else None)
    for csv_path in filter(Path.is_file, (run_directory / "clips" / f"{r}.csv" for r in roles)):
        table = read_user_sheet(csv_path, set(_REQUIRED_CLIP_COLUMNS).issubset, "`audio_hash`")
        for index in range(len(table.lines)):
            row = defaultdict(str, {name: cells[index] for name, cells in table.columns.items()})
            # Without an `audio` column, a key is a path relative to the set's CSV file.
            path = row.get("audio", str(Path(row["set"]).parent / row["key"].partition("/")[2]))
            try:
                start, duration = float(row["start"] or 0), float(row["duration"] or 0) or None
            except ValueError as error:
                raise DataError(f"{csv_path} has been edited ({error}). Restore it.") from None
            clip = Clip(
                row["key"],
                str(Path(path).resolve()) if hash_file(path) == row["audio_hash"] else "",
                start,
                duration,
                row["source"],
                row["source_id"],
                row["audio_hash"],
                row["sample_hash"],
                row["recording_hash"],
            )
            clips_by_set[row["set"], bool(clip.key)][clip] = None
    return [ClipList(name, list(clips), root) for (name, _), clips in clips_by_set.items()]
