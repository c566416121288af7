"""Read a recording's annotations: its timed transcript and its time-continuous ratings.

A transcript is a CSV of `start`, `end` and `text`, or an Audacity label file. Ratings are a CSV
with a column per target or per rater, or an ARFF file as distributed by AVEC.
"""

import re
import string
import unicodedata
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from aac_datasets.base.errors import DataError
from aac_datasets.base.tables import (
    Sheet,
    Table,
    build_sheet,
    iter_csv_rows,
    parse_user_sheet,
    read_text,
    read_user_sheet,
)
from aac_datasets.speech.emotion.alignment import MAX_SECONDS, Float64Array
from aac_datasets.speech.emotion.feature_spec import DEFAULT_TARGETS

TRANSCRIPT_SUFFIXES = (".csv", ".tsv", ".txt")
RATINGS_SUFFIXES = (".arff", *TRANSCRIPT_SUFFIXES)

_UNIT_SUFFIX = r"(_?\(?(in_)?s(ec|econds)?\)?)?"  # of a column name, as in "End (s)"
_TRANSCRIPT_COLUMNS = {
    "start": re.compile(rf"(start|begin|onset)(_time)?{_UNIT_SUFFIX}"),
    "end": re.compile(rf"(end|stop|offset)(_time)?{_UNIT_SUFFIX}"),
    "text": re.compile(r"text|transcript(ion)?|sentence|utterance|words?|label"),
}
_TURN_COLUMN = re.compile(rf"speaker|duration{_UNIT_SUFFIX}")
_AUDACITY_LABEL = re.compile(r'\s*"?\d[\d.,:eE+-]*"? *\t *"?\d[\d.,:eE+-]*"? *(\t|[\r\n]|$)')
_PUNCTUATION = string.punctuation + "\N{ACUTE ACCENT}\N{MODIFIER LETTER APOSTROPHE}"

_TIME_COLUMN = re.compile(rf"(frame_?)?time(stamp)?{_UNIT_SUFFIX}|seconds")
_MEAN_COLUMN = re.compile(r"(.*[\W_])?(mean|average|avg|gold_?standard)")
_STATISTIC_COLUMN = re.compile(
    r"(.*[\W_])?(sd|std|std?[\W_]*dev\W*|deviation|var|variance|median|count|confidence)"
)
_MISSING_VALUES = ("?", "na", "n/a", "#n/a", "nan")


@dataclass(frozen=True)
class Transcript:
    """The utterances of a recording, sorted by start time.

    Attributes:
        starts: (utterances,), in seconds.
        ends: (utterances,), in seconds.
        texts: Cleaned by `clean_text`. All are empty if the file has only speaker turns.
        is_cacheable: Whether the bytes of `path` alone determine `texts`. False for a cropped
            transcript, and for one that was read with an explicit encoding.
    """

    path: Path
    starts: Float64Array
    ends: Float64Array
    texts: list[str]
    is_cacheable: bool = True

    @property
    def has_only_turns(self) -> bool:
        return bool(self.texts) and not any(self.texts)

    def split_words(self) -> list[list[str]]:
        """Return the words of each utterance."""
        return [text.split() for text in self.texts]

    def crop(self, start: float, end: float) -> Self:
        """Keep the utterances that overlap `start` to `end` seconds, with `start` as time 0."""
        indices = np.flatnonzero((self.ends > start) & (self.starts < end))
        return replace(
            self,
            starts=self.starts[indices] - start,
            ends=self.ends[indices] - start,
            texts=[self.texts[index] for index in indices],
            is_cacheable=False,
        )


class Ratings(NamedTuple):
    """The mean over the raters of one target, at increasing times in seconds."""

    times: Float64Array
    values: Float64Array


def read_transcript(source: Path | Table) -> Transcript:
    """Read the transcript or the speaker turns in `source`."""
    table = Table.parse(source)
    path, csv_table = table.path, _read_transcript_table(table)
    starts, ends = (
        np.array(csv_table.parse_seconds("start")),
        np.array(csv_table.parse_seconds("end")),
    )
    for row in np.flatnonzero(~((starts >= 0) & (starts <= ends) & (ends <= MAX_SECONDS)))[:1]:
        raise DataError(
            f"{csv_table.format_location(row)}, runs from {starts[row]:g} to {ends[row]:g} s. "
            "Give times in seconds, with 0 <= start <= end <= 24 hours."
        )
    if len(starts) and (ends == starts).all():
        raise DataError(f"{path} has only point labels. Give each utterance a start and an end.")
    texts = list(map(clean_text, csv_table.columns.get("text", [""] * len(starts))))
    # If any row has text, the rows without text are pauses.
    rows = [row for row, text in enumerate(texts) if text] or list(range(len(texts)))
    rows.sort(key=lambda row: (starts[row], -ends[row]))
    texts = [texts[row] for row in rows]
    return Transcript(path, starts[rows], ends[rows], texts, is_cacheable=not table.encoding)


def read_ratings(
    source: Path | Table, target: str, *, is_single_target: bool = False
) -> Ratings | None:
    """Return the mean rating of `target`, or None if `source` has no ratings of it.

    Args:
        source: A CSV or ARFF file with a time column.
        target: The rater columns are `<target>`, or else `<target>_<rater>`.
        is_single_target: The file rates only `target`, so its rater columns may have any names.
    """
    table = Table.parse(source)
    if table.path.suffix.lower() == ".arff":
        csv_table = _read_arff(table)
    else:
        expected = "`time` and a column for each target or rater"
        csv_table = read_user_sheet(table, _is_ratings_header, expected)
    time_column = next(filter(_TIME_COLUMN.fullmatch, csv_table.columns))
    other_columns = [name for name in csv_table.columns if name != time_column]
    raters = _select_rater_columns(other_columns, target, is_single_target)
    if not raters:
        return None
    times = np.array(csv_table.parse_seconds(time_column))
    for row in np.flatnonzero(~(times >= 0))[:1]:
        raise DataError(
            f"{csv_table.format_location(row)}, has no time of 0 s or more. Correct it."
        )
    values = np.array([_parse_rater_column(csv_table, name) for name in raters])
    for name, column in zip(raters, values, strict=True):
        if len(raters) > 1 and len(column) > 20 and (np.diff(column) > 0).all():
            raise DataError(
                f"{table.path}: `{name}` is strictly increasing, so it is a row index and not a "
                "rater. Delete the column."
            )
    rows = np.flatnonzero(~np.isnan(values).all(axis=0))
    rows = rows[np.argsort(times[rows], kind="stable")]
    for row in rows[1:][np.diff(times[rows]) == 0][:1]:
        raise DataError(
            f"{csv_table.format_location(row)}, repeats the time {times[row]:g} s. "
            "Give each time one row, and each rater a column."
        )
    return Ratings(times[rows], np.nanmean(values[:, rows], axis=0)) if len(rows) else None


def clean_text(text: str) -> str:
    """Convert `text` to lower case and remove its punctuation: "C'est ça !" gives "cest ça"."""
    return " ".join(unicodedata.normalize("NFC", text.lower()).translate(_DELETIONS).split())


class _DeletionTable(dict[int, int | None]):
    """A lazily filled `str.translate` table that deletes punctuation and format characters."""

    def __missing__(self, code_point: int) -> int | None:
        character = chr(code_point)
        category = unicodedata.category(character)
        is_deleted = category[0] == "P" or category == "Cf" or character in _PUNCTUATION
        self[code_point] = None if is_deleted else code_point
        return self[code_point]


_DELETIONS = _DeletionTable()


def _read_transcript_table(table: Table) -> Sheet:
    """Return the columns `start`, `end` and, if present, `text`, under these names."""
    path, text = table.path, read_text(table)
    if not text.strip():
        raise DataError(f"{path} is empty. If there is no speech, write the header: start,end,text")
    if _AUDACITY_LABEL.match(text):
        # A line that starts with a backslash holds the frequency range of the previous label.
        lines = enumerate(re.split(r"\r*\n|\r", text.replace('"', "")), 1)
        labels = ((number, line) for number, line in lines if line.strip()[:1] not in ("", "\\"))
        rows = ((number, [*line.split("\t", 2), "", ""][:3]) for number, line in labels)
        return build_sheet(path, list(_TRANSCRIPT_COLUMNS), rows)

    def is_header(names: set[str]) -> bool:
        return all(any(map(_TRANSCRIPT_COLUMNS[key].fullmatch, names)) for key in ("start", "end"))

    csv_table = parse_user_sheet(table, text, is_header, "`start`, `end` and `text`")
    if table.has_role("caption") and "caption" in csv_table.columns:
        csv_table.columns["text"] = csv_table.columns.pop("caption")
    columns = {
        name: csv_table.columns[name if name in matches else matches[0]]
        for name, pattern in _TRANSCRIPT_COLUMNS.items()
        if (matches := list(filter(pattern.fullmatch, csv_table.columns)))
    }
    patterns = (*_TRANSCRIPT_COLUMNS.values(), _TURN_COLUMN)
    unknown = [name for name in csv_table.columns if not any(p.fullmatch(name) for p in patterns)]
    if unknown and "text" not in columns:
        raise DataError(f"{path} has no column `text`. Rename `{unknown[0]}` to it, or delete it.")
    return replace(csv_table, columns=columns)


def _is_ratings_header(names: set[str]) -> bool:
    return len(names) > 1 and any(map(_TIME_COLUMN.fullmatch, names))


def _read_arff(table: Table) -> Sheet:
    # scipy's reader rejects string attributes, which AVEC's files have.
    path = table.path
    head, *body = re.split(r"(?im)^\s*?@data\b", read_text(table), maxsplit=1)
    header = [name.lower() for name in re.findall(r"(?im)^\s*@attribute\s+['\"]?(\w+)", head)]
    if not body or not _is_ratings_header(set(header)):
        raise DataError(f"{path} lacks `@data` or the attribute `frameTime`. Copy it again.")
    data = "\n" * head.count("\n") + re.sub(r"(?m)^%.*", "", body[0])  # keeps the line numbers
    return build_sheet(path, header, iter_csv_rows(path, data, ","))


def _select_rater_columns(names: list[str], target: str, is_single_target: bool) -> list[str]:
    """A mean column replaces the individual raters. Other statistics are ignored."""
    raters = [name for name in names if name == target]
    raters = raters or [name for name in names if name.startswith(f"{target}_")]
    if not raters and is_single_target:
        raters = [n for n in names if n != "instance_name" and not n.startswith(DEFAULT_TARGETS)]
    means = list(filter(_MEAN_COLUMN.fullmatch, raters))
    if means or len(raters) == 1:
        return means or raters
    return [name for name in raters if not _STATISTIC_COLUMN.fullmatch(name)]


def _parse_rater_column(csv_table: Sheet, name: str) -> list[float]:
    cells = ["" if c.strip().lower() in _MISSING_VALUES else c for c in csv_table.columns[name]]
    return replace(csv_table, columns={name: cells}).parse_numbers(name)
