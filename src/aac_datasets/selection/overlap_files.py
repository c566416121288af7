"""The files that `overlap` writes: pairs files, which `exclude` reads, and lists of kept clips."""

import json
import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from aac_datasets.audio import CLIP_SUFFIXES
from aac_datasets.base.environment import disable_gc
from aac_datasets.base.errors import DataError, format_names
from aac_datasets.base.tables import (
    Sheet,
    Table,
    escape_list_cell,
    find_header,
    parse_user_sheet,
    read_text,
    write_csv,
)
from aac_datasets.corpora import CORPORA, Split
from aac_datasets.corpora.segments import SEGMENT_COLUMNS, get_clip_names, has_segments
from aac_datasets.corpora.table import USER_CORPUS, ClipTable, Mask, remove_suffixes
from aac_datasets.corpora.user_tables import END_COLUMNS, VIDEO_COLUMNS, resolve_file_name
from aac_datasets.selection.matching import Overlap, match_listed_files

log = logging.getLogger(__name__)

_PAIR_COLUMNS = ["file_name_a", "file_name_b", "corpus_a", "subset_a", "corpus_b", "subset_b"]
_MAX_CAPTION_COLUMNS = 100  # with more captions, a clip has one cell that holds a JSON list
_REWRITE_ADVICE = "Write the file again with `aac-datasets overlap --out`."


def build_pairs_frame(overlaps: Iterable[Overlap]) -> pd.DataFrame:
    """Return the rows of a pairs file, one per pair of `overlaps`.

    For user data, the corpus is `USER_CORPUS` and the subset is the table's root directory.
    """
    frames = []
    for overlap in overlaps:
        frame = overlap.pairs.drop(columns=["row_a", "row_b"])
        method_columns = list(frame.columns)
        for side, table in (("a", overlap.a), ("b", overlap.b)):
            clips = table.take(overlap.pairs[f"row_{side}"].to_numpy(dtype=np.intp))
            is_user = table.is_user_data
            frame[f"file_name_{side}"] = get_clip_names(clips) if is_user else clips.values("fname")
            frame[f"corpus_{side}"] = _format_corpus(table)
            frame[f"subset_{side}"] = str(table.root) if is_user else clips.values("subset")
        frames.append(frame[_PAIR_COLUMNS + method_columns])
    return pd.concat(frames, ignore_index=True)


def is_pairs_file(source: Path | Table) -> bool:
    """Return whether `source` is a text file with the header of a pairs file."""
    path = source.path if isinstance(source, Table) else source
    if not path.is_file() or path.suffix.lower() in CLIP_SUFFIXES:
        return False
    return find_header(read_text(source), {"file_name_a"}.issubset) is not None


def match_pairs_file(table: ClipTable, path: Path | Table, root: Path) -> Mask:
    """Return a mask of the clips of `table` that are on either side of a pair.

    Args:
        table: The clips to test.
        path: The pairs file.
        root: The directory that holds the corpora which the file names.
    """
    mask = np.zeros(len(table), dtype=bool)
    user_files: dict[Path, set[str]] = {}
    corpus_files: dict[Path, set[str]] = {}
    listed = _read_pairs(path)
    for (corpus, subset), names in listed.items():
        name, _, version = corpus.partition("@")
        if name == USER_CORPUS:
            user_files[Path(subset)] = names
        elif name == table.corpus:
            if corpus == _format_corpus(table) and (
                unknown := _find_unknown_names(table, subset, names)
            ):
                raise DataError(
                    f"{path} lists {format_names(unknown)}, not in {corpus}:{subset}. "
                    f"{_REWRITE_ADVICE}"
                )
            mask |= _match_corpus_names(table, subset, names)
        elif table.is_user_data and subset in CORPORA[name].manifest["subsets"]:
            version = version or CORPORA[name].resolve_version(None)
            corpus_files[Split(name, subset, version, root).audio_path] = names
    # A corpus's audio directory may have been compared, or be opened, as user data.
    mask |= match_listed_files(table, corpus_files, match_converted=False)
    mask |= match_listed_files(table, user_files, match_converted=table.is_user_data)
    if listed and not mask.any():
        log.warning("%s names no clip of %s, so it removes nothing.", path, table.name)
    return mask


def _read_pairs(path: Path | Table) -> dict[tuple[str, str], set[str]]:
    """Return the file names of both sides, by (corpus, subset)."""
    text = read_text(path)
    csv_table = parse_user_sheet(path, text, set(_PAIR_COLUMNS).issubset, ", ".join(_PAIR_COLUMNS))
    *_, last_column = csv_table.columns.values()
    if last_column and not last_column[-1] and not text.endswith(("\n", "\r")):
        raise DataError(f"{csv_table.format_location(-1)}, is cut short. {_REWRITE_ADVICE}")
    listed: dict[tuple[str, str], set[str]] = {}
    for side in "ab":
        for row in range(len(csv_table.lines)):
            corpus, subset, name = _parse_clip(csv_table, side, row)
            listed.setdefault((corpus, subset), set()).add(name)
    return listed


def _format_corpus(table: ClipTable) -> str:
    """Return the corpus name, with its version unless that is the default: "audiocaps@v2"."""
    name = table.name.partition(":")[0]
    return name if not table.is_user_data and name.startswith(f"{table.corpus}@") else table.corpus


def _parse_clip(csv_table: Sheet, side: str, row: int) -> tuple[str, str, str]:
    corpus, subset, name = (
        csv_table.columns[f"{column}_{side}"][row] for column in ("corpus", "subset", "file_name")
    )
    corpus = corpus.strip().lower()
    if corpus.partition("@")[0] not in (USER_CORPUS, *CORPORA) or name.strip() in ("", "#NAME?"):
        raise DataError(
            f"{csv_table.format_location(row)}, names no clip ({corpus!r}, {name!r}). "
            f"{_REWRITE_ADVICE}"
        )
    if corpus == USER_CORPUS:
        name = resolve_file_name(csv_table, f"file_name_{side}", row, Path(subset.strip()))
    return corpus, subset.strip(), name


def _get_stems(names: pa.Array | pa.ChunkedArray) -> pa.ChunkedArray:
    """Remove the suffixes of `names`, because a clip may be stored in another format."""
    return pc.utf8_trim_whitespace(remove_suffixes(names))


def _find_unknown_names(table: ClipTable, subset: str, names: set[str]) -> list[str]:
    """Return the `names` that `subset` lacks. A corrupted name would fail to exclude its clip."""
    unfiltered = replace(table, rows=None)
    known = unfiltered.take(unfiltered.isin("subset", [subset])).column("fname")
    listed = pa.array(sorted(names))
    unknown = listed.filter(pc.invert(pc.is_in(_get_stems(listed), _get_stems(known))))
    return list(unknown.to_pylist()) if len(known) else []


def _match_corpus_names(table: ClipTable, subset: str, names: set[str]) -> Mask:
    subsets = CORPORA[table.corpus].manifest["subsets"]
    audio_subset = {name: section.get("same_audio_as", name) for name, section in subsets.items()}
    equivalent_subsets = [
        name for name in subsets if audio_subset[name] == audio_subset.get(subset)
    ]
    has_name = pc.is_in(_get_stems(table.column("fname")), _get_stems(pa.array(names)))
    mask = np.array(has_name.to_numpy(), dtype=bool)
    return mask & table.isin("subset", equivalent_subsets) if equivalent_subsets else mask


@disable_gc()
def write_kept_clips(path: Path, table: ClipTable, description: str) -> None:
    """Write the clips that remain after an exclusion.

    A published id list keeps its format. User data is written as a CSV that is a valid SPEC.

    Args:
        path: The output file.
        table: The clips.
        description: A header comment, for formats that have one.
    """
    if not table.is_user_data and (write_list := CORPORA[table.corpus].write_list):
        write_list(path, table, description)
        return
    columns = _build_export_columns(table, path.parent.resolve())
    rows = zip(*columns.values(), strict=True)
    write_csv(path, list(columns), _explode_lists(rows) if "caption" in columns else rows)


def _build_export_columns(table: ClipTable, output_directory: Path) -> dict[str, list[Any]]:
    columns: dict[str, list[Any]] = {}
    extra_columns: dict[str, list[Any]] = {}
    if not table.is_user_data:
        columns = {"file_name": table.values("fname"), "subset": table.values("subset")}
    else:
        extra_columns = {name: table.values(name) for name in table.extra_column_names}
        if table.has_audio:
            columns["file_name"] = _make_relative(table.get_audio_paths(), output_directory)
    if has_segments(table):
        for name, stored_name in zip(("start", "end"), SEGMENT_COLUMNS, strict=True):
            columns[name] = extra_columns.pop(stored_name)
            extra_columns.pop(name, None)
    elif table.has_audio and extra_columns.keys().isdisjoint(VIDEO_COLUMNS):
        # Time columns that the user disabled must not define segments when the file is read.
        extra_columns = {
            f"csv_{name}" if name in END_COLUMNS else name: cells
            for name, cells in extra_columns.items()
        }
    captions, tasks = table.values("captions"), extra_columns.pop("caption_tasks", None)
    caption_count = max(map(len, captions), default=0)
    if tasks and table.has_audio:
        columns["caption"] = [list(map(escape_list_cell, texts)) for texts in captions]
        extra_columns["task"] = tasks
    elif caption_count > _MAX_CAPTION_COLUMNS:
        columns["captions"] = [json.dumps(texts, ensure_ascii=False) for texts in captions]
    else:
        for index in range(caption_count):
            columns[f"caption_{index + 1}"] = [
                escape_list_cell(texts[index]) if index < len(texts) else "" for texts in captions
            ]
    if table.column("source").null_count < len(table) or not columns:
        columns |= {name: table.values(name) for name in ("source", "source_id")}
    return columns | extra_columns


def _make_relative(paths: list[str], base: Path) -> list[str]:
    get_prefix = cache(lambda directory: f"{os.path.relpath(directory, base)}/".removeprefix("./"))
    return [get_prefix(directory) + name for directory, name in map(os.path.split, paths)]


def _explode_lists(rows: Iterable[tuple[Any, ...]]) -> Iterator[list[object]]:
    """Yield one row per caption, for rows that hold parallel lists of captions and tasks."""
    for row in rows:
        count = max((len(cell) for cell in row if isinstance(cell, list)), default=0)
        for index in range(count or 1):
            yield [(cell or [""])[index] if isinstance(cell, list) else cell for cell in row]
