"""AudioCaps: 10 s segments of YouTube videos from AudioSet's training set."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd
import pyarrow as pa

from aac_datasets.corpora import audioset
from aac_datasets.corpora.split import CorpusFile, Split
from aac_datasets.corpora.table import build_clip_columns

_HEADER = ["audiocap_id", "youtube_id", "start_time", "caption"]
_VIDEO_ID = re.compile(r"[\w-]{11}", re.ASCII)
_INTEGER_LIST = pa.list_(pa.int64())


class _Caption(NamedTuple):
    audiocap_id: int
    youtube_id: str
    start_time: int
    caption: str


def read_clips(split: Split) -> pa.Table:
    """Read the clip columns of `split`."""
    clips: dict[tuple[str, int], list[_Caption]] = {}
    for row in _read_captions(split.get_file("captions")):
        clips.setdefault((row.youtube_id, row.start_time), []).append(row)
    video_ids = [video_id for video_id, _ in clips]
    tags = (
        audioset.look_up_tags(split.get_tag_split(), list(clips))
        if split.layout.with_tags
        else None
    )
    return build_clip_columns(
        "audiocaps",
        split.subset,
        split.audio_directory,
        [f"{video_id}_{start}.{split.layout.audio_format}" for video_id, start in clips],
        captions=[[row.caption for row in rows] for rows in clips.values()],
        source="youtube",
        source_id=video_ids,
        extra_columns={
            "audiocaps_ids": pa.array(
                [[row.audiocap_id for row in rows] for rows in clips.values()], _INTEGER_LIST
            ),
            "youtube_id": video_ids,
            "start_time": [start for _, start in clips],
            "tags": pa.array(tags or [[]] * len(clips), _INTEGER_LIST),
        },
    )


def read_corrections(train: Split, train_fixed: Split) -> pd.DataFrame:
    """Return one row for each caption of `train` that `train_fixed` edits or removes."""
    files = [train.get_file("captions"), train_fixed.get_file("captions")]
    for file in files:
        file.validate()
    original, fixed = (pd.DataFrame(_read_captions(file)) for file in files)
    fixed = fixed.rename(columns={"caption": "corrected"})
    merged = original.merge(fixed, on=_HEADER[:3], how="left")
    merged["change"] = merged["corrected"].isna().map({True: "removed", False: "edited"})
    return merged[merged["caption"] != merged["corrected"]].reset_index(drop=True)


def _read_captions(file: CorpusFile) -> list[_Caption]:
    header, rows = file.read_rows(*_HEADER)
    if header != _HEADER or not rows:
        raise file.make_error(f"it should hold rows of {','.join(_HEADER)}")
    captions = []
    for line_number, (caption_id, *fields) in _join_continuation_lines(rows):
        video_id, start, text = fields if len(fields) == 3 else ("", "", "")
        if not (caption_id.isdecimal() and start.isdecimal() and _VIDEO_ID.fullmatch(video_id)):
            raise file.make_error(
                f"line {line_number} is not a caption id, a video id, a start and a text"
            )
        captions.append(_Caption(int(caption_id), video_id, int(start), text))
    return captions


def _join_continuation_lines(rows: list[tuple[int, list[str]]]) -> Iterator[tuple[int, list[str]]]:
    """Join continuation lines: earlier revisions of v2 have unquoted line breaks in captions."""
    line_number, current_row = rows[0]
    for next_line_number, row in rows[1:]:
        if row[0].isdecimal():
            yield line_number, current_row
            line_number, current_row = next_line_number, row
        else:
            current_row[-1] = f"{current_row[-1].rstrip()} {','.join(row).lstrip()}"
    yield line_number, current_row
