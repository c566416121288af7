"""One call of a `Captioner`: embed its input, and generate the candidates of each clip."""

import os
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from aac_datasets.base.environment import PathLike
from aac_datasets.base.errors import DataError, UsageError
from aac_datasets.cache import ClipEmbeddings, EmbeddingCache
from aac_datasets.cache.fusion import open_cache
from aac_datasets.captioner.embedding import (
    ErrorCallback,
    Span,
    iter_file_embeddings,
    iter_window_embeddings,
    validate_window,
)
from aac_datasets.captioner.generation import Candidate, CaptionGenerator, Key
from aac_datasets.captioner.inputs import (
    AudioFile,
    get_clip_tasks,
    iter_embeddings,
    list_audio_files,
    prepare_waveform,
    read_specs,
    resolve_audio_file,
)
from aac_datasets.captioner.model import Model
from aac_datasets.captioner.similarity import DualEncoder, SimilarityScorer
from aac_datasets.encoders import Encoder, EncoderIdentity
from aac_datasets.recipes.data import MAX_CLIP_SECONDS
from aac_datasets.recipes.encoder import find_float32_cache
from aac_datasets.selection.in_memory import ClipSpec, is_in_memory, preserves_row_order
from aac_datasets.selection.spec import Spec, format_spec


class Caption(NamedTuple):
    """The caption of a clip, or of one window of it."""

    file_name: str
    text: str
    start: float | None = None  # window bounds, in seconds from the start of the file
    end: float | None = None


class ClipCandidates(NamedTuple):
    """The candidate captions of a clip, or of one window of it, best first."""

    file_name: str
    candidates: list[Candidate]
    start: float | None = None  # window bounds, in seconds from the start of the file
    end: float | None = None

    def get_best(self) -> Caption:
        """Return the first candidate."""
        return Caption(self.file_name, self.candidates[0].text, self.start, self.end)


class _FrameSource(NamedTuple):
    """An encoder with which the clips are embedded: the model's, or the similarity model's."""

    identity: EncoderIdentity
    get_encoder: Callable[[], Encoder]


@dataclass(frozen=True)
class CaptionJob:
    """Generates candidates for each kind of input. `Captioner` documents the arguments.

    Attributes:
        models: The members of the ensemble. The first has the decoding settings.
        get_encoder: Returns their encoder.
        similarity: Adds audio-text similarity to the scores of `rerank`.
        root: The data directory.
        task: Task of all clips, or None for each clip's own.
        candidate_count: Maximum number of candidates per clip.
    """

    models: Sequence[Model]
    get_encoder: Callable[[], Encoder]
    similarity: DualEncoder | None
    root: Path
    task: str | None
    candidate_count: int

    @property
    def _encoder_identity(self) -> EncoderIdentity:
        return self.models[0].encoder

    def generate_for_specs(
        self,
        specs: Sequence[Spec],
        window: float | None = None,
        embeddings: PathLike | None = None,
        on_error: ErrorCallback | None = None,
    ) -> list[ClipCandidates]:
        """Return the candidates of each readable clip of `specs`, or of each of its windows."""
        sources, on_error = read_specs(specs, self.root), on_error or _raise_data_error
        embedding_cache = None if embeddings is None else open_cache(embeddings)
        if embedding_cache:
            self.models[0].validate_encoder(embedding_cache.encoder)
        if window is not None:
            files = list_audio_files(sources, None)
            return self.generate_for_windows(files, window, on_error)
        # For single files, opening the default cache costs more than embedding them.
        should_find_cache = any(len(table) > 1 for _, table in sources)

        def list_files(identity: EncoderIdentity, given: EmbeddingCache | None) -> list[AudioFile]:
            if not given and should_find_cache:
                given = find_float32_cache(self.root, identity)
            return list_audio_files(sources, given)

        files = list_files(self._encoder_identity, embedding_cache)

        def iter_frames(source: _FrameSource) -> Generator[tuple[int, Tensor], None, None]:
            own_files = files
            if source.identity is not self._encoder_identity:
                entries = {f.location: f.cache_entry for f in list_files(source.identity, None)}
                own_files = [f._replace(cache_entry=entries.get(f.location)) for f in files]
            seconds = source.identity.frame_seconds
            return iter_file_embeddings(own_files, source.get_encoder, seconds, on_error)

        results = self._generate(iter_frames, lambda index: files[index].task)
        return [ClipCandidates(files[index].name, results[index]) for index in sorted(results)]

    def generate_for_embeddings(
        self, embeddings: ClipEmbeddings | Iterable[Tensor], lengths: Iterable[int] | Tensor | None
    ) -> list[list[Candidate]]:
        """Return the candidates of each clip of `embeddings`."""
        clip_tasks: dict[int, str | None] = {}
        clips: Iterable[Tensor]
        if isinstance(embeddings, ClipEmbeddings):
            if lengths is not None:
                raise UsageError("A cache's embeddings are not padded. Leave out lengths.")
            self.models[0].validate_encoder(embeddings.encoder)
            clip_tasks = dict(enumerate(get_clip_tasks(embeddings.table)))
            clips = map(embeddings.read, range(len(embeddings)))
        else:
            clips = iter_embeddings(embeddings, lengths, self._encoder_identity.dim)

        def iter_frames(source: _FrameSource) -> Generator[tuple[int, Tensor], None, None]:
            if source.identity is not self._encoder_identity:
                raise UsageError(
                    f"The similarity model reads frames of {source.identity.name}, not of "
                    f"{self._encoder_identity.name}, so it needs the audio. Use caption_clips."
                )
            yield from enumerate(clips)

        return list(self._generate(iter_frames, clip_tasks.get).values())

    def validate_window(self, window: float) -> None:
        """Raise UsageError unless the audio can be split into windows of `window` seconds."""
        validate_window(window)
        if not self._encoder_identity.frame_seconds:
            raise UsageError(
                f"The encoder {self._encoder_identity.name} has no sample rate, so its files "
                "cannot be split into windows of seconds. Leave out --window."
            )

    def generate_for_audio(self, audio: Any, sample_rate: int | None) -> list[list[Candidate]]:
        """Return the candidates of each path, waveform or row of `audio`."""
        if is_in_memory(audio):
            return self._generate_for_rows(audio)
        clips = audio if is_clip_list(audio) else [audio]
        path_indices = [i for i, clip in enumerate(clips) if isinstance(clip, str | os.PathLike)]
        waveform_indices = sorted({*range(len(clips))} - {*path_indices})
        if waveform_indices and not self._encoder_identity.frame_seconds:
            raise UsageError(
                f"The encoder {self._encoder_identity.name} takes files, not waveforms. Give their "
                "paths, or pass a list of (frames, dim) arrays to caption_embeddings."
            )
        waveforms = [prepare_waveform(clips[index], sample_rate) for index in waveform_indices]
        if any(len(samples) > MAX_CLIP_SECONDS * rate for samples, rate in waveforms):
            raise UsageError(
                f"At sample_rate={sample_rate}, a waveform lasts over an hour, the limit for one "
                "caption. Use caption_windows."
            )
        files = [resolve_audio_file(clips[index]) for index in path_indices]

        def iter_frames(source: _FrameSource) -> Generator[tuple[int, Tensor], None, None]:
            arguments = source.get_encoder, source.identity.frame_seconds, _raise_data_error
            with closing(iter_file_embeddings(files, *arguments)) as embeddings:
                yield from ((path_indices[index], frames) for index, frames in embeddings)
            for index, waveform in zip(waveform_indices, waveforms, strict=True):
                yield index, source.get_encoder().embed(*waveform)

        results = self._generate(iter_frames)
        return [results[index] for index in range(len(clips))]

    def _generate_for_rows(self, rows: Any) -> list[list[Candidate]]:
        """Return the candidates of each row of a Dataset or a DataFrame, if they can be aligned."""
        advice = "Use caption_clips, which gives each clip's name with its caption."
        spec = format_spec(rows)
        assert isinstance(spec, ClipSpec)
        if not preserves_row_order(rows) or len(spec.clips.table) != len(rows):
            raise UsageError(f"{spec} is a concatenation, or has several rows per clip. {advice}")
        results = self.generate_for_specs([spec])
        if len(results) != len(rows):
            raise DataError(f"{len(rows) - len(results):,} rows of {spec} have no audio. {advice}")
        return [result.candidates for result in results]

    def generate_for_windows(
        self,
        files: Sequence[AudioFile],
        window: float,
        on_error: ErrorCallback | None = None,
    ) -> list[ClipCandidates]:
        """Return the candidates of each `window` seconds of `files`."""
        self.validate_window(window)
        on_error = on_error or _raise_data_error
        clip_tasks = {file.name: file.task for file in files}

        def iter_frames(
            source: _FrameSource,
        ) -> Generator[tuple[tuple[str, Span], Tensor], None, None]:
            yield from iter_window_embeddings(files, window, source.get_encoder, on_error)

        results = self._generate(iter_frames, lambda key: clip_tasks[key[0]])
        return [ClipCandidates(name, each, *span) for (name, span), each in results.items()]

    def _generate(
        self,
        iter_frames: Callable[[_FrameSource], Generator[tuple[Key, Tensor], None, None]],
        get_clip_task: Callable[[Key], str | None] = lambda _: None,
    ) -> dict[Key, list[Candidate]]:
        """Return the candidates by key, for the pairs of a key and frames of `iter_frames`."""
        generator = CaptionGenerator(self.models, self.models[0].search, self.candidate_count)
        generator.get_start_id(self.task)  # rejects an unknown task before any audio is embedded
        with closing(iter_frames(_FrameSource(self._encoder_identity, self.get_encoder))) as clips:
            if (similarity := self.similarity) is None:
                return generator.generate_streaming(clips, self.task, get_clip_task)
            scorer, identity = SimilarityScorer(similarity), similarity.encoder_identity
            if identity.has_same_features(self._encoder_identity):
                scored_clips = scorer.add_clips(clips)
            else:  # a first pass with the other encoder, which reports the clips that it skips
                with closing(
                    iter_frames(_FrameSource(identity, lambda: similarity.encoder))
                ) as others:
                    keys = {key for key, _ in scorer.add_clips(others)}
                scored_clips = (clip for clip in clips if clip[0] in keys)
            return generator.generate_streaming(scored_clips, self.task, get_clip_task, scorer)


def is_clip_list(audio: object) -> bool:
    """Return whether the `audio` of `Captioner.caption` holds several clips."""
    return isinstance(audio, list | tuple) or is_in_memory(audio)


def _raise_data_error(message: str) -> None:
    raise DataError(message)
