"""Parse JSON as a table: JSON Lines, a list of objects, pandas' layouts or COCO captions."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from aac_datasets.base.errors import DataError
from aac_datasets.base.tables.sheet import (
    Sheet,
    get_row_limit,
    make_sparse_table_error,
    normalize_column_name,
)
from aac_datasets.base.tables.spec import (
    count_line_ends,
)

_Record = dict[str, Any]
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_JSON_START = re.compile(r'\s*(?:\[\s*)?\{\s*"(?:[^"\\]|\\.)*+"\s*:')
_WHITESPACE = re.compile(r"\s*")
_SURROGATE = re.compile("[\ud800-\udfff]")
_COCO_ITEMS = ("images", "audios", "audio", "videos")
_COCO_IDS = ("image_id", "audio_id", "video_id")


def is_json(path: Path, text: str) -> bool:
    """Whether the suffix of `path` or the start of `text` indicates JSON."""
    return path.suffix.lower() in _JSON_SUFFIXES or _JSON_START.match(text) is not None


def parse_json(path: Path, text: str) -> Sheet:
    """Parse one row per object. Cells are text as in a CSV; nested values stay JSON."""
    try:
        lines, values = [], []
        for line, value in _iter_values(path, text):
            lines.append(line)
            values.append(value)
        unit = "line"
        if len(values) == 1 and (records := _find_records(path, values[0])) is not None:
            values, lines, unit = records, list(range(1, len(records) + 1)), "record"
        sheet = Sheet(path, {}, lines, unit)
        _fill_columns(sheet, values, len(text))
    except RecursionError:
        raise DataError(f"{path} is nested too deeply. Give a list of flat objects.") from None
    return sheet


def _iter_values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Yield (first line number, value) for each top-level JSON value in `text`."""
    decoder = json.JSONDecoder(object_pairs_hook=_make_object)
    line, start, end = 1, 0, 0
    while (space := _WHITESPACE.match(text, end)) and space.end() < len(text):
        line += count_line_ends(text[start : space.end()])
        start = space.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            line += count_line_ends(text[start : error.pos].rstrip())
            raise DataError(
                f"{path}, line {line}, is not valid JSON: {error.msg}, at "
                f"{text[error.pos : error.pos + 20]!r}. JSON has no comments or trailing commas."
            ) from None
        except ValueError as error:
            raise DataError(f"{path}, line {line} or below: {error}") from None
        yield line, value


def _make_object(pairs: list[tuple[str, Any]]) -> _Record:
    record = dict(pairs)
    if len(record) < len(pairs):  # the json module would keep only the last value
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"an object has the key {key!r} twice. Keep one.")
    return record


def _find_records(path: Path, document: Any) -> list[Any] | None:
    """Return the rows of the JSON `document`, or None if it is itself the only row."""
    if isinstance(document, list):
        return document
    if not isinstance(document, dict) or isinstance(document.get("file_name"), str):
        return None
    tables = {
        key: value
        for key, value in document.items()
        if isinstance(value, list) and value and all(isinstance(item, dict) for item in value)
    }
    if "annotations" in tables and any(key in tables["annotations"][0] for key in _COCO_IDS):
        items = next((tables[key] for key in _COCO_ITEMS if key in tables), [])
        return _join_coco(path, items, tables["annotations"])
    if len(tables) > 1:
        raise DataError(f"{path} holds several tables: {', '.join(tables)}. Split it.")
    if tables:
        return next(iter(tables.values()))
    if (records := _convert_pandas_layout(document)) is not None:
        return records
    if document and all("." in key for key in document):  # captions by file name
        return [
            {"file_name": name} | (value if isinstance(value, dict) else {"caption": value})
            for name, value in document.items()
        ]
    return None


def _convert_pandas_layout(document: _Record) -> list[_Record] | None:
    """Return the rows of a `DataFrame.to_json` or `to_dict` layout, or None for other JSON."""
    names, rows, values = document.get("columns"), document.get("data"), list(document.values())
    if not document or any("." in key for key in document):
        return None
    if isinstance(names, list) and isinstance(rows, list):  # orient="split"
        if not all(isinstance(row, list) and len(row) == len(names) for row in rows):
            return None
        return [_make_object(list(zip(map(str, names), row, strict=True))) for row in rows]
    if all(isinstance(value, list) and len(value) == len(values[0]) for value in values):  # "list"
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    if not all(isinstance(value, dict) for value in values):
        return None
    if all(map(str.isdecimal, document)):  # "index"
        return values
    keys = values[0].keys()
    if all(map(str.isdecimal, keys)) and all(value.keys() == keys for value in values):  # "columns"
        return [{name: column[key] for name, column in document.items()} for key in keys]
    return None


def _join_coco(path: Path, items: list[_Record], annotations: list[_Record]) -> list[_Record]:
    """Return one row per item, with its id as `image_id` and the captions of its annotations."""
    id_key = next(key for key in _COCO_IDS if key in annotations[0])
    captions: dict[str, list[Any]] = defaultdict(list)
    for number, annotation in enumerate(annotations, 1):
        if id_key not in annotation or not isinstance(annotation.get("caption"), str):
            raise DataError(f"{path}, annotation {number}, lacks `{id_key}` or a text `caption`.")
        captions[_format_cell(annotation[id_key])].append(annotation["caption"])
    records: dict[str, _Record] = {}
    for item in items or [{"id": item_id} for item_id in captions]:
        item_id = _format_cell(item.get("id", item.get(id_key)))
        if item_id in records:
            raise DataError(f"{path} has two items with the id {item_id!r}. Make the ids unique.")
        fields = {key: value for key, value in item.items() if key != "id"}
        records[item_id] = fields | {"image_id": item_id, "captions": captions.get(item_id, [])}
    if orphans := captions.keys() - records.keys():
        raise DataError(f"{path} has annotations of the id {min(orphans)!r}, which no item has.")
    return list(records.values())


def _fill_columns(sheet: Sheet, records: list[Any], text_length: int) -> None:
    normalize = cache(normalize_column_name)
    for row, record in enumerate(records):
        if not isinstance(record, dict):
            raise sheet.make_error(row, 'expected an object, such as {"file_name": "a.wav"}.')
        if len(set(map(normalize, record))) < len(record):
            raise sheet.make_error(
                row, "two keys differ only in letter case or spacing. Rename one."
            )
        for key, value in record.items():
            if (name := normalize(key)) not in sheet.columns:
                column_count = len(sheet.columns) + 1
                if len(records) > get_row_limit(sheet.path, column_count, text_length):
                    raise make_sparse_table_error(sheet.path, column_count)
                sheet.columns[name] = [""] * len(records)
            cell = sheet.columns[name][row] = _format_cell(value)
            if not (cell.isascii() and name.isascii()) and _SURROGATE.search(name + cell):
                raise sheet.make_error(
                    row, f"{key!a} holds an unpaired surrogate, which is not text."
                )
            if "\0" in cell:
                raise sheet.make_error(row, f"{key!r} holds a NUL character. Delete it.")
    sheet.columns.pop("", None)


def _format_cell(value: Any) -> str:
    if isinstance(value, str):
        return value
    if value is None or value != value:  # NaN, as pandas writes a missing value
        return ""
    if isinstance(value, dict) and isinstance(value.get("path"), str):  # Hugging Face's Audio
        return str(value["path"])
    return json.dumps(value, ensure_ascii=False)
