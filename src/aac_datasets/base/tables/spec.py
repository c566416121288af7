"""`Table`: the path of a user's table with its column roles and encoding, and text decoding."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from aac_datasets.base.environment import PathLike, expand_path
from aac_datasets.base.errors import DataError, MissingDataError, UsageError
from aac_datasets.base.progress import format_bytes
from aac_datasets.base.tables.sheet import normalize_column_name

SEPARATOR = "::"
COLUMN_ROLES = (
    *("file_name", "caption", "start", "end", "source", "source_id", "task", "speaker", "split"),
    *("youtube_id", "name", "transcript", "turns", "ratings", "word"),
)
_ROLE_ALIASES = {"text": "caption", "captions": "caption", "caption_predicted": "caption"}
ColumnT = TypeVar("ColumnT")
# caption, captions, caption_1, and DCASE's caption_reference_01. Group 1 is the number.
CAPTION_COLUMN = re.compile(r"(?:captions?(?:_reference)?|reference_captions?)[_#.]*(\d{0,9})")
_MAX_BYTES = 2**30


@dataclass(frozen=True, init=False)
class Table:
    """A table file, or a directory with `metadata.csv`, and how to read it. It is a SPEC.

    `str(table)` is the same SPEC as text, for commands and recipes:
    `list.tsv::file_name=clip::caption=description::audio_directory=wav::encoding=cp1251`.

    Args:
        path: The file or directory.
        columns: The column name for each role, such as `{"file_name": "clip"}`. `caption`
            takes a list of columns too. None leaves a role unused: `{"start": None}`.
        audio_directory: Base directory of the file names. A relative path is resolved against
            the table's directory, then the working directory. Default: the table's directory.
        encoding: A Python codec name. Default: UTF-8, or UTF-16 with a byte order mark.
    """

    path: Path
    columns: tuple[tuple[str, str], ...]  # (role, column); an empty column for an unused role
    audio_directory: Path | None
    encoding: str | None

    def __init__(
        self,
        path: PathLike,
        *,
        columns: Mapping[str, str | Sequence[str] | None] | None = None,
        audio_directory: PathLike | None = None,
        encoding: str | None = None,
    ) -> None:
        if encoding is not None:
            _validate_encoding(encoding)
        directory = None if audio_directory is None else expand_path(audio_directory)
        object.__setattr__(self, "path", Path(path) if os.path.lexists(path) else expand_path(path))
        object.__setattr__(self, "columns", _pair_columns(columns or {}))
        object.__setattr__(self, "audio_directory", directory)
        object.__setattr__(self, "encoding", encoding)

    @classmethod
    def parse(cls, spec: PathLike) -> "Table":
        """Parse the text form `spec`. An existing path is not split, even if it contains `::`."""
        if isinstance(spec, Table):
            return spec
        text = os.fspath(spec)
        if SEPARATOR not in text or os.path.lexists(text):
            return cls(text)
        parts = text.split(SEPARATOR)
        path_part_count = next((index for index in range(1, len(parts)) if "=" in parts[index]), 1)
        options: dict[str, list[str]] = {}
        for option in parts[path_part_count:]:
            key, equals, value = option.partition("=")
            if not equals:
                raise UsageError(
                    f"{option!r} in {text!r} is not an option. Write {SEPARATOR}KEY=VALUE."
                )
            options.setdefault(key.strip().lower().replace("-", "_"), []).append(value)
        directory = options.pop("audio_directory", [None])[-1]
        encoding = options.pop("encoding", [None])[-1]
        path = SEPARATOR.join(parts[:path_part_count])
        return cls(path, columns=options, audio_directory=directory, encoding=encoding)

    def replace_path(self, path: PathLike) -> "Table":
        """Return a copy with the same options and another `path`."""
        table = Table(path, audio_directory=self.audio_directory, encoding=self.encoding)
        object.__setattr__(table, "columns", self.columns)
        return table

    def has_role(self, role: str) -> bool:
        """Whether `columns` assigns a column to `role`, or declares `role` unused."""
        return any(assigned_role == role for assigned_role, _ in self.columns)

    def find_audio_directory(self) -> Path | None:
        """Return the absolute `audio_directory`, which need not exist, or None if it is unset."""
        if self.audio_directory is None:
            return None
        sibling = (self.path if self.path.is_dir() else self.path.parent) / self.audio_directory
        in_working_directory = not sibling.is_dir() and self.audio_directory.is_dir()
        return (self.audio_directory if in_working_directory else sibling).resolve()

    def __str__(self) -> str:
        keywords = (("audio_directory", self.audio_directory), ("encoding", self.encoding))
        options = [
            f"{key}={value}" for key, value in (*self.columns, *keywords) if value is not None
        ]
        return SEPARATOR.join([str(self.path), *options])

    def __fspath__(self) -> str:
        """Return the text form, so that a `Table` is accepted wherever a SPEC may be a path."""
        return str(self)


def _pair_columns(columns: Mapping[str, str | Sequence[str] | None]) -> tuple[tuple[str, str], ...]:
    """Validate `Table`'s `columns` argument, and flatten it to (role, column name) pairs."""
    pairs: list[tuple[str, str]] = []
    for key, value in columns.items():
        if (role := _ROLE_ALIASES.get(key, key)) not in COLUMN_ROLES:
            raise UsageError(
                f"{key!r} is not a table option. The options are audio_directory, encoding and "
                f"the column roles {', '.join(COLUMN_ROLES)}, as in caption=MY_COLUMN."
            )
        names = [value or ""] if value is None or isinstance(value, str) else list(value)
        if len(names) > 1 and role != "caption":
            raise UsageError(f"{role} is given {len(names)} columns. Only caption takes several.")
        if any(SEPARATOR in name for name in names):
            raise UsageError(f"The column of {role} has {SEPARATOR!r} in its name. Rename it.")
        pairs += [(role, name) for name in names]
    return tuple(pairs)


def _validate_encoding(encoding: str) -> None:
    try:
        "a".encode(encoding)
    except (LookupError, ValueError):
        raise UsageError(
            f"encoding={encoding!r} is unknown. Give a Python codec name, such as cp1252, cp1251, "
            "gbk or shift_jis."
        ) from None


def get_named_columns(table: Table) -> set[str]:
    """Return the normalized names of the columns to which `table` assigns a role."""
    return {normalize_column_name(name) for _, name in table.columns if name}


def rename_columns(table: Table, columns: Mapping[str, ColumnT]) -> dict[str, ColumnT]:
    """Rename the keys of `columns` to the roles that `table` assigns to them.

    A column that has a role's name, while that role is assigned elsewhere, gets the prefix `csv_`.
    """
    roles = [(role, normalize_column_name(name)) for role, name in table.columns if name]
    captions = [name for role, name in roles if role == "caption"]
    renamed = {role: columns[name] for role, name in roles}
    if len(captions) > 1:
        del renamed["caption"]
        renamed |= {f"caption_{number}": columns[name] for number, name in enumerate(captions, 1)}
    named_columns = get_named_columns(table)
    for name, cells in columns.items():
        if name not in named_columns:
            role = "caption" if CAPTION_COLUMN.fullmatch(name) else name
            renamed[f"csv_{name}" if table.has_role(role) else name] = cells
    return renamed


def read_text(source: Path | Table) -> str:
    """Decode the file `source` strictly. Remove its byte order mark, and keep its line ends.

    The encoding is the `Table`'s, or else UTF-8, UTF-16 or UTF-32. A legacy code page is never
    guessed, because most of them decode any bytes without an error.
    """
    path, encoding = (source.path, source.encoding) if isinstance(source, Table) else (source, None)
    if not path.exists():
        raise MissingDataError(f"{path} does not exist.")
    if not path.is_file():  # a pipe would block, and a device may never end
        raise DataError(f"{path} is not a regular file. Save the text to a regular file.")
    if path.stat().st_size > _MAX_BYTES:
        raise DataError(f"{path} is larger than the limit of {format_bytes(_MAX_BYTES)}. Split it.")
    data = path.read_bytes()
    try:
        text = data.decode(encoding or json.detect_encoding(data))
    except UnicodeDecodeError as error:
        valid_text = error.object[: error.start].decode(encoding or error.encoding, "replace")
        cause = f"is not {encoding or error.encoding.upper()} text"
        raise _make_encoding_error(source, valid_text, cause) from None
    if "\0" in text:
        cause = f"holds a NUL character, so it is not {encoding or 'UTF-8'} text"
        raise _make_encoding_error(source, text[: text.index("\0")], cause)
    # Concatenated files keep their BOMs, and Windows's `copy a+b` ends them with Ctrl-Z.
    return text.replace("\n\ufeff", "\n").removeprefix("\ufeff").removesuffix("\x1a")


def count_line_ends(text: str) -> int:
    """Count LF, CRLF and CR in `text`."""
    return text.count("\n") + text.count("\r") - text.count("\r\n")


def _make_encoding_error(source: Path | Table, valid_text: str, cause: str) -> DataError:
    path = source.path if isinstance(source, Table) else source
    advice = 'Save it as UTF-8 (in a spreadsheet, as "CSV UTF-8").'
    if isinstance(source, Table):
        advice += (
            f" Or, if the whole file has one encoding, append {SEPARATOR}encoding=NAME to the path "
            "that you give (in Python: Table(path, encoding=NAME)). Excel writes cp1252 in Western "
            "Europe and America, and elsewhere cp1250, cp1251, gbk, shift_jis and others."
        )
    line = count_line_ends(valid_text) + 1
    return DataError(f"{path}, line {line}, {cause}. {advice}", path=path)
