"""MusicCaps: 10 s of music from AudioSet's videos, with one long caption by a musician each."""

import ast

import pyarrow as pa

from aac_datasets.corpora.source_ids import parse_youtube_id
from aac_datasets.corpora.split import Split
from aac_datasets.corpora.table import STRING_LIST, build_clip_columns

_COLUMNS = (
    *("ytid", "start_s", "audioset_positive_labels", "aspect_list", "caption", "author_id"),
    *("is_balanced_subset", "is_audioset_eval"),
)
_BOOLEANS = {"true": True, "false": False}


def read_clips(split: Split) -> pa.Table:
    """Read the clip columns of `split`. One CSV lists the clips of both splits."""
    file = split.get_file("captions")
    columns = file.read_csv(*_COLUMNS).columns
    video_ids = columns["ytid"]
    try:
        if invalid_ids := [text for text in video_ids if parse_youtube_id(text) != text]:
            raise ValueError(f"{invalid_ids[0]!r} is not a video id")
        starts = list(map(int, columns["start_s"]))
        is_eval = [_BOOLEANS[text.lower()] for text in columns["is_audioset_eval"]]
        labels = [text.split(",") if text else [] for text in columns["audioset_positive_labels"]]
        extra_columns = {
            "youtube_id": video_ids,
            "start_time": starts,
            "aspects": pa.array(list(map(_parse_list, columns["aspect_list"])), STRING_LIST),
            "audioset_labels": pa.array(labels, STRING_LIST),
            "author_id": list(map(int, columns["author_id"])),
            "is_balanced_subset": [_BOOLEANS[t.lower()] for t in columns["is_balanced_subset"]],
        }
    except (ValueError, KeyError, SyntaxError, TypeError) as error:
        raise file.make_error(f"it is not MusicCaps' list of clips ({error})") from None
    suffix = split.layout.audio_format
    names = [f"{video}_{start}.{suffix}" for video, start in zip(video_ids, starts, strict=True)]
    file.validate_file_names(names)
    clips = build_clip_columns(
        "musiccaps",
        split.subset,
        split.audio_directory,
        names,
        captions=[[text] for text in columns["caption"]],
        source="youtube",
        source_id=video_ids,
        extra_columns=extra_columns,
    )
    return clips.filter([value == split.is_audioset_eval for value in is_eval])


def _parse_list(text: str) -> list[str]:
    if not isinstance(values := ast.literal_eval(text), list):
        raise ValueError(f"{text!r} is not a list")
    return values
