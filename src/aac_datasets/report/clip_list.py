"""The clip list of a page, and its serialization for templates/list.js."""

import base64
import math
import os
import posixpath
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple
from urllib.parse import quote

import numpy as np

from aac_datasets.corpora.media import IMAGES
from aac_datasets.corpora.segments import Segment
from aac_datasets.corpora.table import Mask
from aac_datasets.report.audio_preview import EXCERPT_SECONDS, AudioPreview, Clip, get_max_frequency

_TIME_DIGITS = 6  # finer than one frame, so that sorting by duration is exact


@dataclass(frozen=True)
class Tag:
    """A label on some rows, by which the list can be filtered."""

    label: str
    mask: Mask
    kind: Literal["set", "overlap", "error", "filter"] = "set"  # a "filter" is not shown on rows


class Query(NamedTuple):
    """A text, with the clips that a system ranked first for it. A clip is a row of `ClipList`."""

    text: str
    clip: int  # the relevant clip
    rank: int  # of that clip, from 1
    hits: Sequence[tuple[int, float]]  # (clip, score), best first


@dataclass(frozen=True)
class ClipList:
    """The columns of the list. Each sequence has one entry per row, or is empty if optional.

    If there are `queries`, the page lists those in place of the rows. `predicted_audio` has the
    same rows, with the audio that a system generated for each.
    """

    names: Sequence[str]
    captions: Sequence[Sequence[str]]
    clips: Sequence[Clip | None]  # None where the audio file is missing
    previews: Mapping[Clip, AudioPreview]  # of the clips that were opened
    embed_audio: bool
    durations: Sequence[float] = ()  # seconds; NaN where unknown
    tags: Sequence[Tag] = ()
    predictions: Sequence[str] = ()
    scores: Mapping[str, Sequence[float]] = field(default_factory=dict)
    queries: Sequence[Query] = ()
    predicted_audio: "ClipList | None" = None

    def count_rows(self) -> dict[str, int]:
        """Return the row counts that `Report` holds."""
        previews = [preview for preview in self._get_row_previews() if preview]
        readable = [preview for preview in previews if not preview.error]
        return {
            "listed": len(self.names),
            "with_audio": sum(clip is not None for clip in self.clips),
            "opened": len(previews),
            "unreadable": len(previews) - len(readable),
            "spectrograms": sum(preview.spectrogram is not None for preview in previews),
            "copied": sum(preview.mp3 is not None for preview in previews),
            "unplayable": sum(not (preview.is_playable or preview.mp3) for preview in readable),
            "thumbnails": sum(preview.thumbnail is not None for preview in previews),
        }

    def serialize(self, page_path: Path) -> dict[str, Any]:
        """Return JSON data by column. Sparse columns are objects keyed by row, to save space."""
        previews = self._get_row_previews()
        directories: dict[str, int] = {}
        directory_indices, file_names = [], {}
        for row, (name, clip) in enumerate(zip(self.names, self.clips, strict=True)):
            directory, file_name = os.path.split(clip.path if clip else "")
            index = directories.setdefault(directory, len(directories)) if clip else None
            directory_indices.append(index)
            if clip and file_name != posixpath.basename(name):
                file_names[row] = file_name
        metadata_durations = self.durations or [math.nan] * len(previews)
        durations = (
            round(preview.duration if preview and preview.duration else duration, _TIME_DIGITS)
            for preview, duration in zip(previews, metadata_durations, strict=True)
        )
        preview_indices = {clip: index for index, clip in enumerate(self.previews)}
        return {
            "names": self.names,
            "captions": self.captions,
            "predictions": self.predictions,
            "predictedAudio": self.predicted_audio and self.predicted_audio.serialize(page_path),
            "queries": [query._asdict() for query in self.queries],
            "scores": [[name, _replace_non_finite(values)] for name, values in self.scores.items()],
            "durations": _replace_non_finite(durations),
            "excerptSeconds": EXCERPT_SECONDS,
            "embedAudio": self.embed_audio,
            "hasImages": any(clip and IMAGES.matches(clip.path) for clip in self.clips),
            "directories": [_get_directory_urls(directory, page_path) for directory in directories],
            "directoryIndices": directory_indices,
            "fileNames": file_names,
            "segments": {
                row: _serialize_segment(clip.segment)
                for row, clip in enumerate(self.clips)
                if clip and clip.segment
            },
            "previews": [_serialize_preview(preview) for preview in self.previews.values()],
            "previewIndices": {
                row: preview_indices[clip]
                for row, clip in enumerate(self.clips)
                if clip in preview_indices
            },
            "tags": [
                {"label": tag.label, "kind": tag.kind, "rows": np.flatnonzero(tag.mask).tolist()}
                for tag in (*self.tags, *self._create_audio_tags(previews))
                if tag.mask.any() and not tag.mask.all()
            ],
        }

    def _get_row_previews(self) -> list[AudioPreview | None]:
        return [self.previews.get(clip) if clip else None for clip in self.clips]

    def _create_audio_tags(self, previews: Sequence[AudioPreview | None]) -> list[Tag]:
        def create_mask(attribute: str) -> Mask:
            return np.array([bool(p and getattr(p, attribute)) for p in previews], dtype=bool)

        has_audio = np.array([clip is not None for clip in self.clips], dtype=bool)
        return [
            Tag("with a spectrogram", create_mask("spectrogram"), "filter"),
            Tag("with audio", has_audio, "filter"),
            Tag("with embedded audio", create_mask("mp3"), "filter"),
            Tag("without audio", ~has_audio, "filter"),
            Tag("unreadable", create_mask("error"), "error"),
        ]


@dataclass(frozen=True)
class Page:
    """The input of a template: its own variables, and the clip list that every page has."""

    kind: Literal["dataset", "run"]  # the template's name
    title: str
    context: Mapping[str, Any]
    clip_list: ClipList
    clip_count: int  # of which `clip_list` may hold a sample


def encode_data_url(media_type: str, content: bytes) -> str:
    """Return `content` as a base64 `data:` URL."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _replace_non_finite(values: Iterable[float]) -> list[float | None]:
    """JSON has no NaN or infinity."""
    return [value if math.isfinite(value) else None for value in values]


def _get_directory_urls(directory: str, page_path: Path) -> list[str]:
    """Return a relative URL, valid if page and audio move together, then an absolute one."""
    absolute = Path(directory).resolve()
    urls = [absolute.as_uri()]
    if absolute.anchor == page_path.anchor:  # on Windows, relative paths cannot change the drive
        relative = Path(os.path.relpath(absolute, page_path.parent)).as_posix()
        urls.insert(0, quote(os.fsencode(relative)))
    return [url.removesuffix("/") + "/" for url in urls]


def _serialize_segment(segment: Segment) -> tuple[float, float | None]:
    """Return the start and the end in seconds. An end of None is the end of the file."""
    start, duration = segment
    return start, None if duration is None else round(start + duration, _TIME_DIGITS)


def _serialize_preview(preview: AudioPreview) -> dict[str, Any]:
    if preview.thumbnail:
        return {"thumbnail": encode_data_url("image/webp", preview.thumbnail)}
    if preview.info is None:
        return {"error": preview.error}
    channel_count, sample_rate = preview.info.num_channels, preview.info.sample_rate
    channels = {1: "mono", 2: "stereo"}.get(channel_count, f"{channel_count} channels")
    data: dict[str, Any] = {"format": f"{sample_rate / 1000:g} kHz, {channels}"}
    if preview.spectrogram:
        data["spectrogram"] = encode_data_url("image/webp", preview.spectrogram)
        data["maxFrequency"] = get_max_frequency(sample_rate)
    if preview.mp3:
        data["mp3"] = encode_data_url("audio/mpeg", preview.mp3)
    if not preview.is_playable:
        data["isUnplayable"] = True
    return data
