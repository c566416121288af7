"""AudioSet's segment lists: two million rows, so they are parsed by Arrow, not row by row."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from aac_datasets.base.errors import DataError
from aac_datasets.base.files import write_atomically
from aac_datasets.base.parallel import map_parallel
from aac_datasets.corpora.split import Split
from aac_datasets.corpora.table import ClipTable, build_clip_columns, join_lines

_SEGMENT_PATTERN = r'^[\w-]{11}, *\d+(\.\d*)?, *\d+(\.\d*)?, *("[^"]*"|[^"]*)$'


def is_segment_list(text: str) -> bool:
    """Return whether `text` starts like a segment list, with or without its header."""
    head = text[:1024]
    return bool(
        re.search(r"^# *YTID,", head, re.M) or re.match(_SEGMENT_PATTERN, head.split("\n")[0])
    )


def read_clips(split: Split) -> pa.Table:
    """Read the clip columns of `split`."""
    file = split.get_file("segments")
    return read_segment_list(file.path, split.subset, f"Restore it with: {file.repair_command}")


def read_segment_list(path: Path, subset: str, advice: str, text: str | None = None) -> pa.Table:
    """Read a segment list into clip columns. The extra column `line` holds each original line.

    Args:
        path: The CSV file.
        subset: The value of the `subset` column.
        advice: The repair advice for error messages.
        text: The content of `path`, if it is already decoded.
    """
    source = path if text is None else pa.BufferReader(text.encode())
    try:
        parse_options = csv.ParseOptions(
            delimiter="\x1f", quote_char=False, ignore_empty_lines=False
        )
        convert_options = csv.ConvertOptions(column_types={"line": pa.string()})
        read_options = csv.ReadOptions(column_names=["line"])
        raw_lines = csv.read_csv(source, read_options, parse_options, convert_options)[0]
    except pa.ArrowInvalid as error:
        raise DataError(
            f"{path} is not a list of segments ({error}). {advice}", path=path
        ) from None

    def filter_segments(block: pa.Array) -> pa.Array:
        lines = pc.ascii_trim_whitespace(block)
        is_segment = pc.match_substring_regex(lines, _SEGMENT_PATTERN)
        if is_segment.false_count == 0:
            return lines
        for line in lines.filter(pc.invert(is_segment)).to_pylist():
            if line and not line.startswith("#"):
                line_number = pc.index(pc.ascii_trim_whitespace(raw_lines), line).as_py() + 1
                raise DataError(
                    f"{path}, line {line_number}, is not a video id, a start, an end and labels: "
                    f"{line[:80]!r}. {advice}",
                    path=path,
                )
        return lines.filter(is_segment)

    lines = pa.chunked_array(map_parallel(filter_segments, raw_lines.chunks), pa.string())
    count_match = re.search(r"^#.*num_segs=(\d+)", "\n".join(raw_lines[:9].to_pylist()), re.M)
    if len(lines) < (expected_count := int(count_match[1]) if count_match else 1):
        raise DataError(
            f"{path} is incomplete: it has {len(lines):,} of the {expected_count:,} segments that "
            f"its header states. {advice}",
            path=path,
        )
    ids = pc.binary_slice(lines.cast(pa.binary()), 0, 11).combine_chunks().view(pa.string())
    return build_clip_columns(
        "audioset",
        subset,
        None,
        ids,
        source="youtube",
        source_id=ids,
        extra_columns={"line": lines},
    )


def write_segment_list(path: Path, segments: ClipTable, description: str) -> None:
    """Write `segments` to `path` in AudioSet's format, with `description` and counts on top."""

    def count_labels(block: pa.Array) -> tuple[int, pa.Array]:
        labels = pc.split_pattern(
            _extract_labels(pc.split_pattern(block, ",", max_splits=3)), ","
        ).flatten()
        return len(labels), labels.unique()

    lines = segments.column("line")
    labels = map_parallel(count_labels, lines.chunks)
    names = pa.chunked_array([names for _, names in labels], pa.string())
    header = (
        f"# {' '.join(description.split())}\n"
        f"# num_ytids={_count_videos(segments)}, num_segs={len(lines)}, "
        f"num_unique_labels={pc.count_distinct(names)}, "
        f"num_positive_labels={sum(count for count, _ in labels)}\n"
        "# YTID, start_seconds, end_seconds, positive_labels\n"
    )
    with write_atomically(path) as staged, staged.open("wb") as file:
        file.write(header.encode())
        file.writelines(join_lines(pa.chunked_array([block])) for block in lines.chunks)


def _count_videos(segments: ClipTable) -> int:
    # The lists are already sorted, so a stable sort is much faster than hashing (about 1 s).
    ids = segments.column("source_id").cast(pa.binary(11)).combine_chunks()
    videos = np.sort(np.frombuffer(ids.buffers()[1] or b"", "S11", len(ids)), kind="stable")
    return int(np.count_nonzero(videos[1:] != videos[:-1])) + bool(len(videos))


def read_class_names(split: Split) -> dict[int, str]:
    """Return the display name of each class index, from the class file of `split`."""
    columns = split.get_file("classes").read_csv("index", "display_name").columns
    return dict(zip(map(int, columns["index"]), columns["display_name"], strict=True))


def look_up_tags(split: Split, clips: Sequence[tuple[str, int]]) -> list[list[int]]:
    """Return the class indices of each (video id, start) in `clips`; [] if `split` lacks it."""
    classes = split.get_file("classes")
    columns = classes.read_csv("index", "mid").columns
    index_by_mid = dict(zip(columns["mid"], map(int, columns["index"]), strict=True))
    segments = read_clips(split)
    videos = pa.array([video for video, _ in clips], pa.string())
    lines = segments["line"].filter(pc.is_in(segments["source_id"], videos))
    fields = pc.split_pattern(lines, ",", max_splits=3)
    tags = {}
    for (video, start, *_), labels in zip(
        fields.to_pylist(), _extract_labels(fields).to_pylist(), strict=True
    ):
        try:
            tags[video, int(float(start))] = [index_by_mid[mid] for mid in labels.split(",") if mid]
        except KeyError as error:
            raise classes.make_error(f"it lacks the class {error}") from None
    return [tags.get(clip, []) for clip in clips]


def _extract_labels(fields: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.ascii_trim(pc.list_element(fields, 3), ' "')
