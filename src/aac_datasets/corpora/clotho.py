"""Clotho: clips of 15 to 30 s from Freesound, with five captions each."""

import re
from typing import Any

import pyarrow as pa

from aac_datasets.base.errors import MissingDataError, format_names
from aac_datasets.corpora.download_state import list_archive_clips
from aac_datasets.corpora.split import Split
from aac_datasets.corpora.table import STRING_LIST, build_clip_columns

_EXTRA_COLUMNS = (
    "keywords",
    "sound_id",
    "sound_link",
    "start_end_samples",
    "manufacturer",
    "license",
)
_CAPTION_COLUMNS = [f"caption_{number}" for number in range(1, 6)]


def read_clips(split: Split) -> pa.Table:
    """Read the clip columns of `split`."""
    if split.audio_directory is None:
        texts = split.get_file("captions").read_csv("caption").columns["caption"]
        names = [f"no_fname_{row}" for row in range(len(texts))]
        return build_clip_columns(
            "clotho", split.subset, None, names, captions=[[t] for t in texts]
        )
    if not split.has_file("metadata"):
        return build_clip_columns(
            "clotho", split.subset, split.audio_directory, _list_archive_clips(split)
        )

    file = split.get_file("metadata")
    columns: dict[str, Any] = file.read_csv("file_name").columns
    archive_names = split.subset_manifest.get("names_in_archive", {})
    names = [archive_names.get(name, name) for name in columns["file_name"]]
    file.validate_file_names(names)
    captions = None
    if split.has_file("captions"):
        names, captions, rows = _join_captions(split, names)
        columns = {name: [cells[row] for row in rows] for name, cells in columns.items()}
    if "keywords" in columns:
        keywords: list[list[str]] = [
            text.split(";") if text else [] for text in columns["keywords"]
        ]
        columns["keywords"] = pa.array(keywords, STRING_LIST)
    sound_ids = columns.get("sound_id", [""] * len(names))
    sample_ranges = columns.get("start_end_samples", [""] * len(names))
    return build_clip_columns(
        "clotho",
        split.subset,
        split.audio_directory,
        names,
        captions=captions,
        source="freesound",
        source_id=[text if text.isdecimal() else None for text in sound_ids],
        duration=[
            _parse_duration(sample_range, split.manifest["sample_rate"])
            for sample_range in sample_ranges
        ],
        extra_columns={name: columns[name] for name in _EXTRA_COLUMNS if name in columns},
    )


def _join_captions(split: Split, names: list[str]) -> tuple[list[str], list[Any], list[int]]:
    """Return the file names in the caption file's order, their captions and metadata rows."""
    file = split.get_file("captions")
    columns = file.read_csv("file_name", *_CAPTION_COLUMNS).columns
    captioned_names = columns["file_name"]
    file.validate_file_names(captioned_names)
    if unmatched := sorted(set(captioned_names) ^ set(names)):
        shorter_file = file if len(captioned_names) < len(names) else split.get_file("metadata")
        raise shorter_file.make_error(
            f"captions and metadata disagree on {format_names(unmatched)}"
        )
    rows = {name: row for row, name in enumerate(names)}
    captions = list(zip(*(columns[name] for name in _CAPTION_COLUMNS), strict=True))
    return captioned_names, captions, [rows[name] for name in captioned_names]


def _parse_duration(sample_range: str, sample_rate: int) -> float | None:
    match = re.fullmatch(r"\[(\d+), *(\d+)\]", sample_range)
    return (int(match[2]) - int(match[1])) / sample_rate if match else None


def _list_archive_clips(split: Split) -> list[str]:
    """Return the file names of a `split` without metadata: as recorded, else as on disk."""
    names = list_archive_clips(split.audio_path, ".wav")
    if not names:
        raise MissingDataError(
            f"Clotho {split.subset!r} is not under {split.root}, and only its archive lists its "
            f"clips. Fetch it with: {split.format_download_command()}"
        )
    return names
