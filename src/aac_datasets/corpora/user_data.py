"""Read user data: a directory of audio, or a table of file names, captions or source ids."""

import logging
import os
import posixpath
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from aac_datasets.base.environment import PathLike, disable_gc
from aac_datasets.base.errors import DataError, MissingDataError, UsageError, format_names
from aac_datasets.base.files import compute_content_hash, find_file_names
from aac_datasets.base.tables import (
    NoHeaderError,
    Sheet,
    Table,
    parse_user_sheet,
    read_text,
    read_user_sheet,
)
from aac_datasets.corpora import audioset, id_lists
from aac_datasets.corpora.media import AUDIO, IMAGES, VIDEOS, Media
from aac_datasets.corpora.source_ids import YouTubeNameIndex
from aac_datasets.corpora.table import (
    COMMON_COLUMNS,
    STRING_LIST,
    USER_CORPUS,
    ClipTable,
    build_clip_columns,
    set_column,
)
from aac_datasets.corpora.user_tables import (
    NAME_COLUMNS,
    VIDEO_COLUMNS,
    ClipRows,
    find_column,
    find_name_column,
    is_clip_header,
)

log = logging.getLogger(__name__)

_EXPECTED_COLUMNS = "`file_name`, or with `source` and `source_id`"
_METADATA_FILES = ("metadata.csv", "metadata.jsonl")


@disable_gc()
def read_path(spec: PathLike, *, is_speech: bool = False, media: Media = AUDIO) -> ClipTable:
    """Read a directory, one clip's file, or a table, whose format is detected from its header.

    Args:
        spec: A path, a `Table`, or the text form of one.
        is_speech: Each row must be one utterance. Adds the columns `speaker` and `line`.
        media: The kind of the clips' files.
    """
    options = Table.parse(spec)
    path = options.path
    if path.is_dir():
        return _read_directory(options, is_speech, media)
    if not path.exists():
        raise MissingDataError(f"{path} does not exist. Give a directory of {media.name} or a CSV.")
    if path.suffix.lower() in media.all_suffixes or (media == AUDIO and VIDEOS.matches(path.name)):
        return build_file_table(path.parent, [path.name], str(path))
    if any(other.matches(path.name) for other in (AUDIO, VIDEOS, IMAGES)):
        raise DataError(
            f"{path} is not a table, and this command reads {media.name}. "
            f"Files must end in one of: {' '.join(sorted(media.all_suffixes))}"
        )
    return parse_table(options, read_text(options), is_speech, compute_content_hash(path))


def find_audio_files(directory: Path) -> Iterator[str]:
    """Yield the audio files at any depth, relative to `directory`. Hidden entries are skipped."""
    return filter(AUDIO.matches, _find_relative_names(directory))


def _find_relative_names(directory: Path) -> Iterator[str]:
    def raise_error(error: OSError) -> None:
        raise error

    return find_file_names(directory, raise_error)


def build_file_table(
    directory: Path, paths: Sequence[str], name: str | None = None, media: Media = AUDIO
) -> ClipTable:
    """Return a table of the sorted `paths`, relative to `directory`. `name` is its SPEC."""
    if not paths:
        suffixes = " ".join(sorted(media.all_suffixes))
        raise MissingDataError(
            f"{directory} holds no {media.name}. Files must end in one of: {suffixes}"
        )
    try:
        columns = build_clip_columns(USER_CORPUS, USER_CORPUS, "", sorted(paths))
    except UnicodeEncodeError as error:
        raise DataError(
            f"{error.object!a} in {directory} is not a UTF-8 name. Rename it."
        ) from None
    return ClipTable(USER_CORPUS, name or str(directory), directory.resolve(), (columns,))


def parse_table(
    options: Table, text: str, is_speech: bool = False, listing_hash: str | None = None
) -> ClipTable:
    """Parse `text`, the content of the table `options`. See `read_path` and `ClipTable`."""
    path = options.path
    if audioset.is_segment_list(text):
        advice = "Fetch it again or, if you edited it, correct it."
        columns = audioset.read_segment_list(path, path.stem, advice, text)
        return ClipTable("audioset", str(options), path.parent, (columns,))
    csv_table = parse_user_sheet(options, text, is_clip_header, _EXPECTED_COLUMNS)
    if not csv_table.lines:
        raise DataError(f"{path} lists no clips.")
    if id_lists.is_fsd50k_header(set(csv_table.columns)) and csv_table.columns.keys().isdisjoint(
        NAME_COLUMNS
    ):
        columns = id_lists.build_fsd50k_columns(csv_table, path.stem)
        return ClipTable("fsd50k", str(options), path.parent, (columns,))
    directory = options.find_audio_directory()
    if directory is None:
        csv_table, directory = _find_default_audio_directory(csv_table)
    columns = _read_columns(csv_table, options, directory, is_speech)
    table = ClipTable(USER_CORPUS, str(options), directory, (columns,), None, listing_hash)
    if (
        options.audio_directory
        and not table.has_audio
        and find_column(csv_table.columns, VIDEO_COLUMNS)
    ):
        return _attach_video_files(table)
    return table


def _read_columns(csv_table: Sheet, options: Table, directory: Path, is_speech: bool) -> pa.Table:
    rows = ClipRows.group(csv_table, options, directory)
    if not is_speech:
        return rows.to_columns()
    rows.validate_utterances()
    columns = rows.to_columns()
    captions = columns["captions"].to_pylist()
    for row in (row for row, texts in enumerate(captions) if len(texts) > 1):
        raise csv_table.make_error(
            row, "an utterance has one text, and this row has several. Keep one."
        )
    speaker_column = find_column(csv_table.columns, ("speaker", "speaker_id", "client_id"))
    speakers = csv_table.columns[speaker_column] if speaker_column else [""] * len(captions)
    texts = [[" ".join(text.split()) for text in each] for each in captions]
    columns = set_column(columns, "captions", pa.array(texts, STRING_LIST))
    columns = set_column(columns, "speaker", pa.array([cell.strip() for cell in speakers]))
    return set_column(columns, "line", pa.array(csv_table.lines))


def _find_default_audio_directory(csv_table: Sheet) -> tuple[Sheet, Path]:
    """Return the table and the directory that its file names are relative to.

    That is the table's directory, except in Common Voice's layout and in a Dataset's export.
    """
    directory, columns = csv_table.path.parent.resolve(), csv_table.columns
    name_column = find_name_column(columns)
    if name_column == "fname" and "fpath" in columns:  # from `to_pandas()`
        pairs = list(zip(columns["fpath"], columns["fname"], strict=True))
        prefixes = {path.removesuffix(name) for path, name in pairs}
        if len(prefixes) > 1 or not min(prefixes).endswith(("/", "\\")):  # several splits
            return replace(csv_table, columns=columns | {"file_name": columns["fpath"]}), directory
        export_directory = Table(
            csv_table.path, audio_directory=prefixes.pop()
        ).find_audio_directory()
        return (
            csv_table,
            export_directory if export_directory and export_directory.is_dir() else directory,
        )
    if name_column == "path" and "sentence" in columns and (directory / "clips").is_dir():
        is_in_directory = os.path.isfile(directory / columns["path"][0])  # noqa: PTH113
        return csv_table, directory if is_in_directory else directory / "clips"
    return csv_table, directory


def _attach_video_files(table: ClipTable) -> ClipTable:
    """Match each clip of a list of YouTube ids to a file under `table.root`, by file name."""
    index, name_by_row = YouTubeNameIndex(table), dict[int, str]()
    for name in find_audio_files(table.root) if table.root.is_dir() else ():
        rows = index.find_rows(name)
        if len(rows) > 1 or (rows and name_by_row.setdefault(rows[0], name) != name):
            raise DataError(
                f"{table.root / name} fits several clips of {table.name}, or is the second file "
                "of one. Name each file <youtube_id>_<start_time>, or add a column `file_name`."
            )
    names = [name_by_row.get(row, f"{name}.wav") for row, name in enumerate(table.values("fname"))]
    return replace(table, parts=(_rename_files(table.base_table, names),))


def _rename_files(columns: pa.Table, names: list[str]) -> pa.Table:
    old_keys = zip(columns["key"].to_pylist(), columns["fname"].to_pylist(), strict=True)
    fragments = [key.removeprefix(f"{USER_CORPUS}/{name}") for key, name in old_keys]
    keys = [f"{USER_CORPUS}/{name}{each}" for name, each in zip(names, fragments, strict=True)]
    for column, values in (("key", keys), ("path", names), ("fname", names)):
        columns = set_column(columns, column, pa.array(values, pa.string()))
    return columns


def _read_directory(options: Table, is_speech: bool, media: Media) -> ClipTable:
    """List the files of `media`, joined with any Hugging Face `metadata.csv` or `.jsonl` files."""
    directory, audio_names, fallback_names, metadata_names = options.path, [], [], []
    for name in _find_relative_names(directory):
        if media.matches(name):
            audio_names.append(name)
        elif name.lower().endswith(media.fallback_suffixes):
            fallback_names.append(name)
        elif posixpath.basename(name).lower() in _METADATA_FILES:
            metadata_names.append(name)
    audio_names = audio_names or fallback_names
    parts = {
        name: columns
        for name in metadata_names
        if (columns := _read_metadata(options, name, audio_names, is_speech)) is not None
    }
    if not parts:
        if options.columns or options.audio_directory:
            raise UsageError(f"{directory} holds no metadata.csv for the options of {options}.")
        return build_file_table(directory, audio_names, media=media)
    metadata_by_name: dict[str, str] = {}
    for metadata_name, columns in parts.items():
        for name in columns["fname"].to_pylist():
            if (other_name := metadata_by_name.setdefault(name, metadata_name)) != metadata_name:
                raise DataError(
                    f"{name!r} is listed in both {directory / other_name} and "
                    f"{directory / metadata_name}. Give one of these files as the SPEC."
                )
    tables = list(parts.values())
    if unlisted := [name for name in audio_names if name not in metadata_by_name]:
        log.warning(
            "%s: %s audio files are in no metadata file, so they have no captions (%s).",
            *(directory, f"{len(unlisted):,}", format_names(unlisted)),
        )
        tables.append(build_file_table(directory, unlisted).base_table)
    columns = pa.concat_tables(tables, promote_options="default").sort_by("fname")
    if is_speech:  # a line number is ambiguous across several files
        columns = columns.drop_columns("line")
    for name in set(columns.column_names) - set(COMMON_COLUMNS):
        if columns[name].type == pa.string():  # a column that only some of the files have
            columns = set_column(columns, name, columns[name].fill_null(""))
    if "caption_tasks" in columns.column_names:
        pairs = zip(*(columns[n].to_pylist() for n in ("caption_tasks", "captions")), strict=True)
        tasks = [each or [""] * len(captions) for each, captions in pairs]
        columns = set_column(columns, "caption_tasks", pa.array(tasks, STRING_LIST))
    return ClipTable(USER_CORPUS, str(options), directory.resolve(), (columns,))


def _read_metadata(
    options: Table, metadata_name: str, audio_names: list[str], is_speech: bool
) -> pa.Table | None:
    """Read one metadata file, with names relative to `options.path`. None if it lists no file."""
    metadata = options.replace_path(options.path / metadata_name)
    try:
        csv_table = read_user_sheet(metadata, _has_file_names, "`file_name`")
    except NoHeaderError:
        if options.columns:
            raise
        log.warning("%s has no column `file_name`, so it is not read.", metadata.path)
        return None
    if not csv_table.lines:
        return None
    directory = metadata.find_audio_directory() or metadata.path.parent.resolve()
    columns = _read_columns(csv_table, metadata, directory, is_speech)
    prefix = Path(os.path.relpath(directory, options.path.resolve())).as_posix()
    root_prefix, existing = f"{options.path.resolve().as_posix()}/", set(audio_names)
    names = [
        posixpath.normpath(posixpath.join(prefix, name)).removeprefix(root_prefix)
        for name in columns["fname"].to_pylist()
    ]
    if not existing.issuperset(names):  # a base name may refer to a file in a subdirectory
        descendants = [
            name for name in audio_names if prefix == "." or name.startswith(f"{prefix}/")
        ]
        counts = Counter(map(posixpath.basename, descendants))
        unique_names = {
            posixpath.normpath(posixpath.join(prefix, base)): name
            for name in descendants
            if counts[base := posixpath.basename(name)] == 1
        }
        names = [name if name in existing else unique_names.get(name, name) for name in names]
    return _rename_files(columns, names)


def _has_file_names(names: set[str]) -> bool:
    return is_clip_header(names) and find_name_column(names) is not None
