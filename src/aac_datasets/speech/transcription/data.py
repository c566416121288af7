"""Read audio clips and transcribed utterances, and validate the train, val and test sets."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from aac_datasets.audio import Samples, downmix, iter_mono_blocks, probe, read_audio, resample
from aac_datasets.base.environment import PathLike, check_extra_installed, resolve_root
from aac_datasets.base.errors import DataError, UsageError
from aac_datasets.base.parallel import map_parallel
from aac_datasets.corpora.segments import get_segments
from aac_datasets.corpora.table import ClipTable
from aac_datasets.metrics.wer import normalize_text
from aac_datasets.overlap.leakage import ClipList, compute_data_digest, find_leakage
from aac_datasets.selection.spec import Spec, Specs, format_specs, index_clip_specs
from aac_datasets.speech.transcription.corpora import read_speech
from aac_datasets.speech.transcription.model import HOP_LENGTH, SAMPLE_RATE
from aac_datasets.training import Ranks

_PAUSE_FRAMES = 20  # of 10 ms each
_END_TOLERANCE_SECONDS = 1.0  # a segment may end after its file, as subtitles do


class AudioClip(NamedTuple):
    """An audio file or a segment of one. Times are in seconds."""

    path: str
    start: float = 0
    duration: float | None = None  # None extends to the end of the file

    def read(self, speed: float = 1) -> Samples:
        """Return mono (samples,) at 16 kHz. `speed` resamples, so it also shifts the pitch."""
        samples, info = read_audio(
            self.path, start=self.start, duration=self.duration, target_rate=SAMPLE_RATE
        )
        mono: Samples = resample(downmix(samples), round(info.sample_rate * speed), SAMPLE_RATE)[0]
        return mono

    def iter_chunks(self, max_seconds: int) -> Iterator[Samples]:
        """Yield the clip in constant memory, split at pauses into chunks of up to `max_seconds`."""
        # Open the entire clip once: no single chunk would reach the limit on resampled frames.
        blocks = iter_mono_blocks(
            self.path, start=self.start, duration=self.duration, target_rate=SAMPLE_RATE
        )
        next(blocks, None)
        del blocks
        offset = 0.0
        while True:
            duration = min(max_seconds + 0.01, (self.duration or np.inf) - offset)
            samples = AudioClip(self.path, self.start + offset, duration).read()
            if len(samples) <= max_seconds * SAMPLE_RATE + 1:
                yield samples
                return
            split_index = _find_pause(samples)
            yield samples[:split_index]
            offset += split_index / SAMPLE_RATE


class Utterance(NamedTuple):
    clip: AudioClip
    text: str
    duration: float  # in seconds
    file_size: int  # in bytes


@dataclass(frozen=True)
class UtteranceSet:
    """The rows of `table`, each validated against its audio file's header."""

    table: ClipTable
    items: list[Utterance]
    root: Path

    @classmethod
    def read(cls, spec: Spec, root: PathLike | None) -> Self:
        """Read `spec` under the data root `root`. Every row needs a transcript."""
        table = read_speech(spec, root=root)
        captions, clips = table.values("captions"), get_audio_clips(table)
        if not any(normalize_text(text) for texts in captions for text in texts):
            raise UsageError(
                f"{table.name} has no transcripts. Give librispeech:SUBSET, flickr8k:SUBSET, or "
                "a CSV with the columns `file_name` and `text`."
            )
        paths = list(dict.fromkeys(clip.path for clip in clips))
        file_infos = dict(zip(paths, map_parallel(_get_duration_and_size, paths), strict=True))
        items = []
        for row, (clip, texts) in enumerate(zip(clips, captions, strict=True)):
            if not texts:
                raise DataError(
                    f"{_describe_row(table, row)} has no text. Fill it in or delete the row."
                )
            file_duration, file_size = file_infos[clip.path]
            remaining = file_duration - clip.start
            if remaining <= 0 or (clip.duration or 0) > remaining + _END_TOLERANCE_SECONDS:
                raise DataError(
                    f"{_describe_row(table, row)} runs past the end of {clip.path}, which "
                    f"lasts {file_duration:.2f} s. Give `start` and `end` in seconds."
                )
            duration = min(clip.duration or remaining, remaining)
            items.append(Utterance(clip, texts[0], duration, file_size))
        return cls(table, items, resolve_root(root))

    @property
    def name(self) -> str:
        return self.table.name

    @property
    def texts(self) -> list[str]:
        return [item.text for item in self.items]

    @cached_property
    def clip_list(self) -> ClipList:
        total_seconds = sum(item.duration for item in self.items)
        return ClipList.from_table(self.table, self.root, total_seconds).attach_hashes()

    @cached_property
    def digest(self) -> str:
        """A hash of the audio, the segments and the transcripts. It excludes the paths."""
        return compute_data_digest([(self.clip_list.clips, [self.texts])])

    @property
    def size_digest(self) -> str:
        """The `digest` that older runs stored. It covers the files' sizes, not their content."""
        rows = [(item.text, item.duration, item.file_size) for item in self.items]
        content = json.dumps([self.table.values("key"), rows])
        return hashlib.sha256(content.encode()).hexdigest()[:16]

    def select(self, mask: Sequence[bool]) -> Self:
        """Return the utterances where `mask` is true."""
        items = [item for item, is_selected in zip(self.items, mask, strict=True) if is_selected]
        return type(self)(self.table.take(np.array(mask, bool)), items, self.root)


@dataclass(frozen=True)
class DataSplits:
    """The sets of a run, and the leakage check's caveats by the name of each held-out set."""

    root: Path
    train: list[UtteranceSet]
    val: list[UtteranceSet]
    test: list[UtteranceSet]
    caveats: dict[str, list[str]]

    @classmethod
    def read(
        cls,
        train: Specs,
        val: Specs,
        test: Specs,
        root: PathLike | None,
        ranks: Ranks | None = None,
    ) -> Self:
        """Read the SPECs. Raise `UsageError` if two splits share audio or a source id."""
        check_extra_installed("speech", "Transcription", "transformers", "jiwer")
        train_sets, val_sets, test_sets = (
            [UtteranceSet.read(spec, root) for spec in _list_specs(specs)]
            for specs in (train, val, test)
        )
        caveats: dict[str, list[str]] = {}
        pairs = *product(train_sets, val_sets + test_sets), *product(val_sets, test_sets)
        for seen, held_out in pairs:
            check = partial(find_leakage, seen.clip_list, held_out.clip_list)
            leakage = (ranks or Ranks()).run_on_rank_zero(check)
            if pair := leakage.first_pair:
                raise UsageError(
                    f"Data leakage: {_describe_row(seen.table, pair[0])} and "
                    f"{_describe_row(held_out.table, pair[1])} contain the same audio or have the "
                    "same source id (matching clips in the first set: "
                    f"{leakage.leak_mask.sum():,}). "
                    "Make the training, validation and test sets disjoint."
                )
            caveats.setdefault(held_out.name, []).extend(leakage.caveats)
        return cls(resolve_root(root), train_sets, val_sets, test_sets, caveats)

    def get_names(self) -> dict[str, list[str]]:
        """Return the set names of "train", "val" and "test"."""
        splits = {"train": self.train, "val": self.val, "test": self.test}
        return {split: [each.name for each in sets] for split, sets in splits.items()}


def get_audio_clips(table: ClipTable) -> list[AudioClip]:
    """Return the file and the segment of each row of `table`."""
    rows = zip(table.get_audio_paths(), get_segments(table), strict=True)
    return [AudioClip(path, *segment or ()) for path, segment in rows]


def _find_pause(samples: Samples) -> int:
    """Return the center sample of the quietest 0.2 s between 50% and 95% of `samples`.

    The upper bound keeps the next chunk from being very short.
    """
    frame_count = len(samples) // HOP_LENGTH
    power = np.square(samples[: frame_count * HOP_LENGTH]).reshape(-1, HOP_LENGTH).mean(1)
    smoothed = np.convolve(power, np.hanning(_PAUSE_FRAMES + 1), "same")
    first, last = frame_count // 2, int(frame_count * 0.95)
    return (first + int(smoothed[first:last].argmin())) * HOP_LENGTH


def _get_duration_and_size(path: str) -> tuple[float, int]:
    return probe(path).duration, os.path.getsize(path)  # noqa: PTH202


def _describe_row(table: ClipTable, row: int) -> str:
    if "line" in table.column_names:
        return f"{table.name}, line {table.value('line', row)},"
    return f"{table.value('fname', row)} of {table.name}"


def _list_specs(specs: Specs) -> list[str]:
    texts = format_specs(specs)
    index_clip_specs(texts)  # raises if equal names would hide a set
    return list(dict.fromkeys(texts))
