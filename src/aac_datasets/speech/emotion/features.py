"""Extract step-aligned features from recordings, through the embedding cache where possible."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from aac_datasets.base.environment import PathLike
from aac_datasets.base.errors import DataError, MissingDataError, format_names
from aac_datasets.base.files import compute_content_hash
from aac_datasets.base.tables import Table
from aac_datasets.cache import ensure_embedded
from aac_datasets.corpora.segments import Bounds, get_bounds, with_segments
from aac_datasets.corpora.table import USER_CORPUS, ClipTable, build_clip_columns
from aac_datasets.encoders import Encoder, load_encoder
from aac_datasets.features import MelConfig, log_mel
from aac_datasets.speech.emotion.alignment import (
    AlignedFeatures,
    Float32Array,
    align_tokens,
    pool_frames,
)
from aac_datasets.speech.emotion.annotations import Transcript
from aac_datasets.speech.emotion.data import Recording
from aac_datasets.speech.emotion.feature_spec import (
    CONTROL,
    FILE_KINDS,
    SHARED_TFIDF,
    FeatureSource,
)
from aac_datasets.speech.emotion.text_features import (
    TextEncoder,
    TfidfModel,
    read_fasttext,
    read_lexicon,
)

log = logging.getLogger(__name__)

# A transcript's (tokens, dim) vectors, and the token count of each utterance
_TokenVectors = tuple[Float32Array, list[int]]
_MEL = MelConfig(sample_rate=16_000, n_fft=400, hop_length=160, n_mels=40, f_min=0, f_max=8000)


class ExtractionResult(NamedTuple):
    """One source's features of each recording, and the identity of its weights or its file."""

    features: list[AlignedFeatures]
    identity: dict[str, Any]


@dataclass(frozen=True)
class FeatureExtractor:
    """Extracts any source from a fixed list of recordings.

    Attributes:
        language: For a text model with language embeddings.
        tfidf: Fitted on the training transcripts. Required for the source `tfidf`.
        root: The data root of the embedding cache, or None to bypass the cache.
    """

    recordings: Sequence[Recording]
    device: torch.device
    language: str | None
    tfidf: TfidfModel | None
    root: PathLike | None = None

    def extract(self, source: FeatureSource, target: str) -> ExtractionResult:
        """Extract `source` from each recording. Only a lexicon depends on `target`."""
        if source.is_audio:
            return self._extract_audio(source)
        transcripts = [r.transcript for r in self.recordings if r.transcript]
        token_vectors, identity = self._extract_tokens(source, target, transcripts)
        features = [
            AlignedFeatures(vectors, align_tokens(t.starts, t.ends, counts, recording.step_count))
            for recording, t, (vectors, counts) in zip(
                self.recordings, transcripts, token_vectors, strict=True
            )
        ]
        return ExtractionResult(features, identity)

    def _extract_audio(self, source: FeatureSource) -> ExtractionResult:
        is_mel, device = source.kind == "logmel", self.device
        encoder = SpeechMelEncoder(device) if is_mel else load_encoder(str(source), device=device)
        clips = [(r.audio, r.bounds) for r in self.recordings if r.audio]
        features = [
            pool_frames(frames.numpy(), 1 / encoder.frame_seconds, recording.step_count)
            for frames, recording in zip(self._embed(encoder, clips), self.recordings, strict=True)
        ]
        return ExtractionResult(features, _get_identity(encoder))

    def _extract_tokens(
        self, source: FeatureSource, target: str, transcripts: Sequence[Transcript]
    ) -> tuple[list[_TokenVectors], dict[str, Any]]:
        if source.kind == CONTROL:
            counts = [[1] * len(transcript.texts) for transcript in transcripts]
            return [(np.ones((len(each), 1), np.float32), each) for each in counts], {}
        if source.kind == "tfidf":
            shared = self.tfidf if source == SHARED_TFIDF else None
            return [(shared or TfidfModel.fit(t.texts)).transform(t.texts) for t in transcripts], {}
        if source.kind == "text":
            encoder = TextEncoder(source, self.language, self.device)
            return self._embed_transcripts(encoder, transcripts), _get_identity(encoder)
        file_hash = compute_content_hash(Table.parse(source.argument).path)
        return _look_up_words(source, target, transcripts), {"file": file_hash}

    def _embed_transcripts(
        self, encoder: TextEncoder, transcripts: Sequence[Transcript]
    ) -> list[_TokenVectors]:
        counts = [list(map(len, encoder.tokenize(t.texts))) for t in transcripts]
        indices = [i for i, t in enumerate(transcripts) if t.is_cacheable and any(counts[i])]
        embeddings = self._embed(encoder, [(transcripts[i].path, (None, None)) for i in indices])
        cached = dict(zip(indices, embeddings, strict=True))
        return [
            ((cached[i] if i in cached else encoder.embed_texts(t.texts)).numpy(), counts[i])
            for i, t in enumerate(transcripts)
        ]

    def _embed(self, encoder: Encoder, clips: Sequence[tuple[Path, Bounds]]) -> Iterator[Tensor]:
        """Yield (frames, dim) for each (path, bounds). Only the cache can embed a segment."""
        if self.root is None or not clips:
            assert not any(any(bounds) for _, bounds in clips)
            return (encoder.embed_file(path) for path, _ in clips)
        paths = [Path(os.path.abspath(path)) for path, _ in clips]  # noqa: PTH100
        directory = Path(os.path.commonpath([path.parent for path in paths]))
        keys = [
            (path.relative_to(directory).as_posix(), (start or None, end))
            for path, (_, (start, end)) in zip(paths, clips, strict=True)
        ]
        table = _build_clip_table(directory, sorted(dict.fromkeys(keys), key=lambda key: key[0]))
        (cached,) = ensure_embedded(table, encoder=encoder, root=self.root)
        cached_keys = zip(cached.table.values("path"), get_bounds(cached.table), strict=True)
        rows = {key: row for row, key in enumerate(cached_keys)}
        return (cached.read(rows[key]) for key in keys)


class SpeechMelEncoder(Encoder):
    """40 log-Mel bands of 25 ms, every 10 ms. The `logmel` encoder's frames exceed a step."""

    sample_rate, frame_samples = _MEL.sample_rate, _MEL.hop_length
    window_frames, context_frames = 6000, 2

    def __init__(self, device: torch.device) -> None:
        super().__init__(
            "logmel-speech", _MEL.n_mels, settings=asdict(_MEL), training_data="none", device=device
        )

    def encode(self, waveforms: Sequence[Tensor]) -> Sequence[Tensor]:
        return [log_mel(waveform, _MEL) for waveform in waveforms]


def get_missing_input(source: FeatureSource, recording: Recording) -> str | None:
    """Name the input that `source` needs and `recording` lacks, or return None."""
    if source.is_audio:
        return None if recording.audio else "audio"
    if recording.transcript is None:
        return "a transcript"
    is_sufficient = source.kind == CONTROL or not recording.transcript.has_only_turns
    return None if is_sufficient else "a transcript with text"


def validate_inputs(source: FeatureSource, recordings: Sequence[Recording], hint: str) -> None:
    """Raise `MissingDataError`, ending in `hint`, unless `source` can be read from `recordings`."""
    if incomplete := [r for r in recordings if get_missing_input(source, r)]:
        raise MissingDataError(
            f"The feature {source.label} needs {get_missing_input(source, incomplete[0])}, and "
            f"there is none for {format_names(recording.name for recording in incomplete)}. {hint}"
        )
    if source.kind in FILE_KINDS and not Table.parse(source.argument).path.is_file():
        raise MissingDataError(f"{source.argument}, of the feature {source.label}, is not a file.")


def _build_clip_table(directory: Path, clips: Sequence[tuple[str, Bounds]]) -> ClipTable:
    """Build a table of (path relative to `directory`, bounds)."""
    try:
        columns = build_clip_columns(USER_CORPUS, USER_CORPUS, "", [name for name, _ in clips])
    except UnicodeEncodeError as error:
        raise DataError(
            f"{error.object!a} in {directory} is not a UTF-8 name. Rename it."
        ) from None
    starts, ends = zip(*(bounds for _, bounds in clips), strict=True)
    if any(starts + ends):
        columns = with_segments(columns, starts, ends)
    return ClipTable(
        USER_CORPUS, f"{len(clips)} files in {directory}", directory.resolve(), (columns,)
    )


def _get_identity(encoder: Encoder) -> dict[str, Any]:
    """Omit the encoder's name, so that a model directory can be moved."""
    identity = encoder.identity.to_dict()
    return {key: identity[key] for key in ("architecture", "weights_hash", "front_end")}


def _look_up_words(
    source: FeatureSource, target: str, transcripts: Sequence[Transcript]
) -> list[_TokenVectors]:
    """An out-of-vocabulary word keeps its time interval, with a zero vector."""
    word_lists = [[word for words in t.split_words() for word in words] for t in transcripts]
    table, vocabulary = Table.parse(source.argument), set().union(*word_lists)
    if source.kind == "lexicon":
        vectors, dim = read_lexicon(table, vocabulary, target)
    else:
        vectors, dim = read_fasttext(table.path, vocabulary)
    log.info("%s has %d of the %d distinct words.", source.label, len(vectors), len(vocabulary))
    if len(transcripts) > 1 and not vectors:
        raise DataError(f"{table.path} has none of the transcripts' words. Check its language.")
    zeros = np.zeros(dim, np.float32)
    return [
        (
            np.array([vectors.get(word, zeros) for word in words], np.float32).reshape(-1, dim),
            list(map(len, transcript.split_words())),
        )
        for transcript, words in zip(transcripts, word_lists, strict=True)
    ]
