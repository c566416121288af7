"""Validate the captioner's inputs (SPECs, files, waveforms, embeddings), and find their tasks."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from aac_datasets.base.environment import PathLike, expand_path
from aac_datasets.base.errors import MissingDataError, UsageError
from aac_datasets.cache import ClipEmbeddings, EmbeddingCache
from aac_datasets.corpora.segments import format_fragment, get_bounds, get_clip_names
from aac_datasets.corpora.table import ClipTable
from aac_datasets.encoders.base import downmix_waveform
from aac_datasets.selection import Selection, parse_spec, read_selection
from aac_datasets.selection.availability import detect_layouts, select_audio_clips
from aac_datasets.selection.spec import Spec, format_specs, resolve_default_download

_WAVCAPS_TASKS = {
    "audioset": "wavcaps_audioset_sl",
    "bbc": "wavcaps_bbc_sound_effects",
    "freesound": "wavcaps_freesound",
    "soundbible": "wavcaps_soundbible",
}
_SUBSET_TASKS = {"wavcaps": _WAVCAPS_TASKS}  # corpora with one task per subset
CORPUS_TASKS = ("clotho", "audiocaps", "macs", *_WAVCAPS_TASKS.values())


class AudioFile(NamedTuple):
    """A file, or a segment of one, that gets one caption."""

    name: str
    path: str
    cache_entry: tuple[ClipEmbeddings, int] | None = None  # the cached embeddings and the row
    task: str | None = None  # from its corpus or CSV row; the model may not have this task
    start: float | None = None  # segment bounds, in seconds
    end: float | None = None

    @property
    def location(self) -> str:
        """The path with the segment, which identifies the clip."""
        return self.path + format_fragment(self.start, self.end)


def read_specs(specs: Sequence[Spec], root: Path) -> list[tuple[Selection, ClipTable]]:
    """Parse `specs` and read their clip tables. Corpora are found under `root`."""
    layout = detect_layouts(root)
    selections = [
        parse_spec(resolve_default_download(spec), root, None, layout)
        for spec in format_specs(specs)
    ]
    return [(selection, read_selection(selection)) for selection in selections]


def list_audio_files(
    sources: Sequence[tuple[Selection, ClipTable]], cache: EmbeddingCache | None
) -> list[AudioFile]:
    """List the distinct files and segments of `sources`. Duplicate names are replaced by paths.

    Args:
        sources: The result of `read_specs`.
        cache: If given, its clips are listed even if their audio is absent.
    """
    files: dict[str, AudioFile] = {}
    get_durations = None if cache is None else lambda table: cache.bind(table).durations
    for selection, full_table in sources:
        table = select_audio_clips(selection, full_table, cached=get_durations).table
        embeddings = cache.bind(table) if cache else None
        rows = zip(
            get_clip_names(table),
            table.get_audio_paths(),
            get_clip_tasks(table),
            get_bounds(table),
            strict=True,
        )
        for row, (name, path, task, bounds) in enumerate(rows):
            entry = (
                (embeddings, row) if embeddings is not None and embeddings.is_cached[row] else None
            )
            file = AudioFile(name, path, entry, task, *bounds)
            files.setdefault(file.location, file)
    name_counts = Counter(file.name for file in files.values())
    return [
        file if name_counts[file.name] == 1 else file._replace(name=key)
        for key, file in files.items()
    ]


def get_clip_tasks(table: ClipTable) -> list[str | None]:
    """Return each clip's task: its corpus, its WavCaps source, or its CSV `task` value.

    It is None for a user's clip that has no task, or captions of several tasks.
    """
    if subset_tasks := _SUBSET_TASKS.get(table.corpus):
        return [subset_tasks[subset] for subset in table.values("subset")]
    if not has_task_column(table):
        return [None if table.is_user_data else table.corpus] * len(table)
    rows = zip(table.values("caption_tasks"), table.values("task"), strict=True)
    return [
        None if len(set(caption_tasks)) > 1 else next(iter(caption_tasks), task).strip() or None
        for caption_tasks, task in rows
    ]


def has_task_column(table: ClipTable) -> bool:
    """Return whether `table` was read from a file with a `task` column."""
    return "caption_tasks" in table.column_names


def resolve_audio_file(path: PathLike) -> AudioFile:
    """Return the existing file `path`. `~` and variables are expanded unless it exists as is."""
    resolved = Path(path) if os.path.lexists(path) else expand_path(path)
    if resolved.is_dir() or not resolved.exists():
        raise MissingDataError(
            f"{resolved} is not a file. For a directory or a SPEC, use caption_clips."
        )
    return AudioFile(resolved.name, str(resolved))


def prepare_waveform(samples: object, sample_rate: int | None) -> tuple[Tensor, int]:
    """Validate (samples,) or (channels, samples) audio, and return it as mono with its rate."""
    if not isinstance(samples, Tensor | np.ndarray) or not samples.ndim:
        raise UsageError(f"A clip is a path, a tensor or an array, not {type(samples).__name__}.")
    if not isinstance(sample_rate, Integral) or sample_rate < 1:
        raise UsageError("Give the sample rate of the audio, as in caption(samples, 44100).")
    tensor = samples if isinstance(samples, Tensor) else torch.from_numpy(samples.copy())
    return downmix_waveform(tensor), int(sample_rate)


def iter_embeddings(
    embeddings: Iterable[Any], lengths: Iterable[int] | None, dim: int
) -> Iterator[Tensor]:
    """Yield each clip's (frames, dim) tensor, without its padding.

    Args:
        embeddings: Arrays or tensors of (frames, dim), or one padded (clips, frames, dim) batch.
        lengths: The number of frames of each clip. Required where there may be padding.
        dim: Embedding dimension of the model's encoder.
    """
    advice = 'Pass lengths=batch["embedding_lengths"], or padding would be captioned as audio.'
    if lengths is None:
        if getattr(embeddings, "ndim", 0) == 3 and len(clips := list(embeddings)) > 1:
            raise UsageError(f"A batch of {len(clips)} embeddings needs their lengths. {advice}")
        for index, frames in enumerate(_convert_frames(clip, dim) for clip in embeddings):
            if not frames[-1].any():
                raise UsageError(f"Embedding {index} ends in a frame of zeros. {advice}")
            yield frames
        return
    clips, frame_counts = list(embeddings), torch.as_tensor(lengths).tolist()
    if not isinstance(frame_counts, list) or len(frame_counts) != len(clips):
        raise UsageError(f"lengths needs one number for each of the {len(clips)} embeddings.")
    for index, (clip, frame_count) in enumerate(zip(clips, frame_counts, strict=True)):
        frames = _convert_frames(clip, dim)
        if type(frame_count) is not int or not 1 <= frame_count <= len(frames):
            raise UsageError(
                f"lengths[{index}] is {frame_count!r}. Give an integer from 1 to {len(frames)}."
            )
        yield frames[:frame_count]


def _convert_frames(frames: Any, dim: int) -> Tensor:
    shape = tuple(getattr(frames, "shape", ()))
    if shape[1:] != (dim,) or not shape[0]:
        raise UsageError(f"Give a list of embeddings of shape (frames, {dim}), not {shape}.")
    if isinstance(frames, np.ndarray):  # torch rejects another byte order and negative strides
        frames = np.array(frames, np.float32, order="C")
    return torch.as_tensor(frames)
