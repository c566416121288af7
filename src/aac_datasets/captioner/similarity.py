"""The audio-text similarity that `rerank` gets from a model outside the captioner."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Protocol, TypeVar

from torch import Tensor

from aac_datasets.encoders import Encoder, EncoderIdentity

Key = TypeVar("Key", bound=Hashable)


class DualEncoder(Protocol):
    """Maps audio and text to unit vectors, whose dot product is their similarity.

    A `Retriever` is one.
    """

    @property
    def encoder_identity(self) -> EncoderIdentity:
        """Identity of the encoder whose frames `embed_frames` takes."""

    @property
    def encoder(self) -> Encoder:
        """That encoder. It is not accessed if it is the captioner's."""

    def embed_frames(self, clips: Sequence[Tensor]) -> Tensor:
        """Map the (frames, channels) tensors `clips` to (clips, dim)."""

    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        """Map `texts` to (texts, dim)."""


class SimilarityScorer:
    """Keeps one audio vector per clip, and compares candidate captions with it."""

    def __init__(self, model: DualEncoder) -> None:
        self._model = model
        self._audio_vectors: dict[Hashable, Tensor] = {}

    def add_clips(self, clips: Iterable[tuple[Key, Tensor]]) -> Iterator[tuple[Key, Tensor]]:
        """Store the vector of each pair of a key and frames, and pass the pair on."""
        for key, frames in clips:
            self._audio_vectors[key] = self._model.embed_frames([frames])[0]
            yield key, frames

    def score_texts(self, keys: Sequence[Hashable], texts: list[list[str]]) -> list[list[float]]:
        """Return the similarity of each of `texts[i]` to the clip `keys[i]`."""
        distinct_texts = dict.fromkeys(text for clip_texts in texts for text in clip_texts)
        indices = {text: index for index, text in enumerate(distinct_texts)}
        vectors = self._model.embed_texts(list(indices))
        return [
            (vectors[[indices[text] for text in clip_texts]] @ self._audio_vectors[key]).tolist()
            for key, clip_texts in zip(keys, texts, strict=True)
        ]
