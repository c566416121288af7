"""Normalization of sources and source ids, and matching of file names to YouTube clips."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from difflib import get_close_matches

from aac_datasets.audio import CLIP_SUFFIXES
from aac_datasets.base.file_names import normalize_file_name, remove_suffix
from aac_datasets.corpora.table import ClipTable

_SOURCE_ALIASES = {
    "youtube": ("youtube", "yt", "audioset", "audiosetsl", "audiocaps", "musiccaps", "vggsound"),
    "freesound": ("freesound", "fsd", "fsd50k", "clotho"),
    "bbc": ("bbc", "bbcsoundeffects"),
    "soundbible": ("soundbible",),
    "tau": ("tau", "macs"),
}
_SOURCE_BY_ALIAS = {
    alias: source for source, aliases in _SOURCE_ALIASES.items() for alias in aliases
}
_PLACEHOLDERS = frozenset({"", "not found", "na", "n/a", "nan", "none", "null", "-"})
_YOUTUBE_ID = re.compile(
    r"(?:.*(?:[?&]v=|youtu\.be/)|Y)?([\w-]{11})(?:\.\w{3,4}|[?&].*)?", re.ASCII
)
_NUMERIC_ID = re.compile(r"(?:.*/(?:sounds|s)/)?0*(\d+)(?:\.0+|\.[a-z]\w{2,3}|/)?", re.ASCII)
CLIP_SECONDS = 10
_DECIMAL = re.compile(r"[0-9]+(\.[0-9]+)?")


def parse_youtube_id(text: str) -> str | None:
    """Return the video id in `text`: an id, a watch URL or WavCaps' "Y<id>.wav"; else None."""
    match = _YOUTUBE_ID.fullmatch(text)
    return match[1] if match else None


def normalize_source(text: str) -> str:
    """Return the canonical name of the site `text`. An unknown site keeps its name.

    Raises:
        ValueError: `text` is probably a misspelling of a known site.
    """
    name = re.sub(r"\.(org|com)\b|[\W_]", "", unicodedata.normalize("NFKC", text).lower())
    if name not in _SOURCE_BY_ALIAS and (
        similar := get_close_matches(name, _SOURCE_BY_ALIAS, 1, cutoff=0.8)
    ):
        raise ValueError(f"the source {text!r} is unknown. Is it {_SOURCE_BY_ALIAS[similar[0]]}?")
    return _SOURCE_BY_ALIAS.get(name, name)


def is_known_source(source: str) -> bool:
    """Return whether `source` is the canonical name of a known source, such as "freesound"."""
    return source in _SOURCE_ALIASES


def normalize_source_id(source: str, text: str) -> str | None:
    """Return the canonical form of the id `text`, or None for a placeholder such as "NA".

    Raises:
        ValueError: `text` is not a valid id of `source`.
    """
    text = text.strip()
    if source == "freesound" and text.isascii() and text.isdecimal() and text[0] != "0":
        return text  # the common case, without a regular expression
    if text.lower() in _PLACEHOLDERS:
        return None
    if source == "youtube":
        source_id = parse_youtube_id(text)
    elif source in ("freesound", "soundbible"):
        source_id = match[1] if (match := _NUMERIC_ID.fullmatch(text)) else None
    elif source == "bbc" and text.isdecimal():
        source_id = text.zfill(8)  # spreadsheets drop the leading zero
    else:
        source_id = text.removesuffix(".wav") if source in _SOURCE_ALIASES else text
    if source_id is None:
        raise ValueError(f"{text!r} is not a {source} id")
    return source_id


def parse_clip_stem(stem: str) -> Iterator[tuple[str, list[float]]]:
    """Yield every parse of `stem` as a video id and up to two times.

    A stem is ambiguous, because an id may contain "_" and digits, and start with "Y".
    """
    times: list[float] = []
    while True:
        yield stem, times
        if stem.startswith("Y"):
            yield stem[1:], times
        stem, _, last = stem.rpartition("_")
        if len(times) == 2 or not _DECIMAL.fullmatch(last):
            return
        times = [float(last), *times]


def matches_start_time(start_time: float, times: list[float]) -> bool:
    """Return whether `times` describe the clip that starts at `start_time` seconds.

    `times` is [], [start] or [start, end], in seconds or milliseconds.
    """
    for units_per_second in (1, 1000):
        start, *end = [time / units_per_second for time in times] or [start_time]
        # A clip is shorter than CLIP_SECONDS if its video ends first.
        if start == start_time and all(0.1 < time - start <= CLIP_SECONDS for time in end):
            return True
    return False


class YouTubeNameIndex:
    """Finds a table's YouTube clips by name: `<id>` or `Y<id>` plus times, or a caption id."""

    def __init__(self, table: ClipTable) -> None:
        def get_values(name: str) -> list[object]:
            return table.values(name) if name in table.column_names else [None] * len(table)

        self._rows_by_video: dict[str, list[tuple[int, float | None]]] = defaultdict(list)
        self._rows_by_caption_id: dict[str, list[int]] = defaultdict(list)
        columns = map(get_values, ("source", "source_id", "start_time", "audiocaps_ids"))
        for row, (source, video_id, start, caption_ids) in enumerate(zip(*columns, strict=True)):
            if source == "youtube" and video_id:
                start_time = float(str(start)) if _DECIMAL.fullmatch(str(start)) else None
                self._rows_by_video[str(video_id)].append((row, start_time))
                for caption_id in caption_ids if isinstance(caption_ids, list) else ():
                    self._rows_by_caption_id[str(caption_id)].append(row)

    def find_rows(self, name: str) -> list[int]:
        """Return the indices of the rows that match `name`, ignoring directories and suffix."""
        stem = remove_suffix(posixpath.basename(normalize_file_name(name)), CLIP_SUFFIXES)
        rows = {
            row
            for video_id, times in parse_clip_stem(stem)
            for row, start_time in self._rows_by_video.get(video_id, ())
            if start_time is None or matches_start_time(start_time, times)
        }
        return sorted(rows) or self._rows_by_caption_id.get(stem, [])
