"""WavCaps: 403,050 clips from four sites, each with one machine-written caption."""

import json
import re

import numpy as np
import pyarrow as pa

from aac_datasets.corpora.source_ids import parse_youtube_id
from aac_datasets.corpora.split import Split
from aac_datasets.corpora.table import STRING_LIST, build_clip_columns

_TEXT_COLUMNS = ("author", "description", "download_link", "href")
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


def read_clips(split: Split) -> pa.Table:
    """Read the clip columns of `split`."""
    file, source = split.get_file("captions"), split.subset_manifest["source"]
    try:
        # Deduplicate by id, so that each clip has one row.
        entries = list({str(e["id"]): e for e in json.loads(file.read_text())["data"]}.values())
        ids = [str(entry["id"]) for entry in entries]
        captions = _to_string_array([entry["caption"] for entry in entries])
        durations = [float(entry["duration"]) for entry in entries]
    except (ValueError, KeyError, TypeError) as error:
        raise file.make_error(f"it is not WavCaps' list of clips ({error})") from None
    names = [f"{clip_id.removesuffix('.wav')}.flac" for clip_id in ids]
    file.validate_file_names(names)
    tags = [entry.get("tags") or [] for entry in entries]
    tag_offsets = np.cumsum([0, *map(len, tags)], dtype=np.int32)
    return build_clip_columns(
        "wavcaps",
        split.subset,
        split.audio_directory,
        names,
        captions=pa.ListArray.from_arrays(np.arange(len(ids) + 1, dtype=np.int32), captions),
        source=source,
        source_id=list(map(parse_youtube_id, ids)) if source == "youtube" else ids,
        duration=durations,
        extra_columns={
            "id": ids,
            "collection": pa.repeat(split.audio_path.name, len(ids)),
            **{
                name: _to_string_array([entry.get(name) or "" for entry in entries])
                for name in _TEXT_COLUMNS
            },
            "tags": pa.ListArray.from_arrays(
                tag_offsets, _to_string_array([tag for each in tags for tag in each]), STRING_LIST
            ),
        },
    )


def _to_string_array(values: list[object]) -> pa.Array:
    try:
        return pa.array(values, pa.string())
    except (pa.ArrowTypeError, UnicodeEncodeError):  # scraped text: numbers, NaN, lone surrogates
        texts = [str(value) if value == value else "" for value in values]
        return pa.array([_LONE_SURROGATE.sub("\ufffd", text) for text in texts], pa.string())
