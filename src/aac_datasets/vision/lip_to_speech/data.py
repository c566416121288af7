"""The videos of a clip table, their labels, and the division of long ones into segments."""

import math
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np

from aac_datasets.base.errors import AudioError, DataError, UsageError
from aac_datasets.base.parallel import map_parallel
from aac_datasets.corpora import ClipTable
from aac_datasets.corpora.grid import parse_sentence
from aac_datasets.corpora.media import VIDEOS
from aac_datasets.corpora.segments import get_segments, split_clips
from aac_datasets.selection import parse_spec, read_selection
from aac_datasets.selection.availability import select_audio_clips
from aac_datasets.selection.spec import Spec, format_spec
from aac_datasets.video import compute_window_seconds, probe_video
from aac_datasets.vision.lip_to_speech.mouth import VideoClip
from aac_datasets.vision.lip_to_speech.spectrogram import FRAME_RATE


def read_videos(spec: Spec, root: Path) -> ClipTable:
    """Read a corpus under `root`, a video file, a directory, a table, a Dataset or a DataFrame."""
    selection = parse_spec(format_spec(spec), root)
    table = read_selection(selection, needs_audio=True, media=VIDEOS)
    if not len(table):
        raise DataError(f"{table.name} has no clips. Name another set.")
    return select_audio_clips(selection, table).table


def get_video_clips(table: ClipTable) -> list[VideoClip]:
    """Return the file and the segment of each row."""
    rows = zip(table.get_audio_paths(), get_segments(table), strict=True)
    return [VideoClip(path, *segment or ()) for path, segment in rows]


def get_texts(table: ClipTable) -> list[str]:
    """Return each clip's first caption, else the GRID sentence that its name spells, else ""."""
    rows = zip(table.values("captions"), table.values("fname"), get_segments(table), strict=True)
    return [
        texts[0] if texts else (not segment and parse_sentence(name)) or ""
        for texts, name, segment in rows
    ]


def get_speakers(table: ClipTable) -> list[str]:
    """Return the column `speaker`, or "" for each clip if there is none."""
    if "speaker" not in table.column_names:
        return [""] * len(table)
    return ["" if cell is None else str(cell).strip() for cell in table.values("speaker")]


def find_speaker_index(speakers: Sequence[str], speaker: str, clip: VideoClip) -> int:
    """Return the index of `speaker`, who is in `clip`; 0 if there are no `speakers` to choose."""
    if not speakers or (len(speakers) == 1 and not speaker):
        return 0
    if speaker not in speakers:
        raise UsageError(
            f"The speaker of {clip} is {repr(speaker) if speaker else 'not given'}, and the "
            f"model's speakers are {', '.join(speakers)}. Name one in the column `speaker`, or "
            "with --speaker when synthesizing."
        )
    return speakers.index(speaker)


def list_file_stems(table: ClipTable) -> list[str]:
    """Return a distinct file stem for each clip: that of its video, numbered if it is repeated."""
    stems, counts = [], dict[str, int]()
    for name in table.values("fname"):
        stem = base = Path(name).stem
        while stem.casefold() in counts:
            counts[base.casefold()] += 1
            stem = f"{base}-{counts[base.casefold()]}"
        counts[stem.casefold()] = 1
        stems.append(stem)
    return stems


def split_long_clips(table: ClipTable, max_seconds: float) -> ClipTable:
    """Divide each clip of over `max_seconds` into equal segments, which have no text.

    Raises:
        AudioError: A video is unreadable, has no audio track, or ends before its segment starts.
    """
    clips = get_video_clips(table)
    return split_clips(table, map_parallel(lambda clip: _divide_clip(clip, max_seconds), clips))


def _divide_clip(clip: VideoClip, max_seconds: float) -> list[tuple[float, float]]:
    """Return the (start, end) of each segment, on frame boundaries; none if `clip` is short."""
    info = probe_video(clip.path)
    if info.audio_offset is None:
        raise AudioError(
            f"{clip.path} has no audio track, which training and evaluation need.", "no audio"
        )
    frame_count = round(FRAME_RATE * compute_window_seconds(*clip))
    segment_count = math.ceil(frame_count / round(FRAME_RATE * max_seconds))
    if segment_count < 2:
        return []
    times = clip.start + np.linspace(0, frame_count, segment_count + 1).round() / FRAME_RATE
    return list(pairwise(times.round(6).tolist()))
