"""The dual encoder: an ensemble of small audio and text heads on pretrained features."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import torch
from annotated_types import Interval
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from aac_datasets.backends.device import copy_to_device
from aac_datasets.backends.linear import FastLinear, linear
from aac_datasets.base.config import Config, Fraction, NonNegativeInt, PositiveInt
from aac_datasets.encoders.sentence import DEFAULT_SENTENCE_MODEL, SentenceEncoder, TokenIds

_VARIANCE_FLOOR = 1e-4
_MIN_RELATIVE_STD = 1e-2  # of the mean over channels, so that a constant channel is not amplified


@dataclass(frozen=True)
class Architecture(Config):
    """The `model` section. docs/retrieval.md describes each setting."""

    text_model: str = DEFAULT_SENTENCE_MODEL
    tuned_layers: NonNegativeInt = 0
    members: PositiveInt = 8
    dim: PositiveInt = 64
    frame_width: PositiveInt = 256
    width: PositiveInt = 512
    word_width: PositiveInt = 1024
    temperature: Annotated[float, Interval(ge=1e-3, le=1)] = 0.07
    dropout: Fraction = 0.3
    text_dropout: Fraction = 0.3


class TextFeatures(NamedTuple):
    """What the sentence model provides for a batch of texts.

    Attributes:
        sentences: (texts, sentence dim) standardized mean token vectors.
        words: (distinct tokens, word dim) input embeddings, which have no context.
        word_indices: (texts, longest) rows of `words`, padded with each text's first index.
    """

    sentences: Tensor
    words: Tensor
    word_indices: Tensor


def _create_linear(input_dim: int, output_dim: int) -> nn.Linear:
    return FastLinear(nn.Linear(input_dim, output_dim))


class AudioHead(nn.Module):
    """Pools a clip's frames, and the outputs of one layer on each frame, into a unit vector."""

    def __init__(self, architecture: Architecture, input_dim: int) -> None:
        super().__init__()
        pooled_dim, dropout = 2 * (architecture.frame_width + input_dim), architecture.dropout
        self.frame_layer = _create_linear(input_dim, architecture.frame_width)
        self.layers = nn.Sequential(
            nn.BatchNorm1d(pooled_dim),
            nn.Dropout(dropout),
            _create_linear(pooled_dim, architecture.width),
            nn.GELU(),
            nn.Dropout(dropout),
            _create_linear(architecture.width, architecture.dim),
        )

    def forward(self, frames: Tensor, lengths: Tensor) -> Tensor:
        """Map packed (total frames, channels) `frames` of (clips,) `lengths` to (clips, dim)."""
        rows = torch.arange(len(frames), device=frames.device)
        offsets = copy_to_device(lengths.cumsum(0) - lengths, frames.device)

        def pool(values: Tensor, mode: str) -> Tensor:
            return functional.embedding_bag(rows, values, offsets, mode=mode)

        hidden, mean = self.frame_layer(frames).relu(), pool(frames, "mean")
        variance = (pool(frames.square(), "mean") - mean.square()).clamp(min=0)
        pooled = (
            pool(hidden, "mean"),
            pool(hidden, "max"),
            mean,
            (variance + _VARIANCE_FLOOR).sqrt(),
        )
        return functional.normalize(self.layers(torch.cat(pooled, 1)), dim=1)


class TextHead(nn.Module):
    """Adds a projection of the sentence vector to one of the maximum over its words' features.

    The maximum represents the set of sounds that a text names, however many words surround them.
    """

    def __init__(self, architecture: Architecture, sentence_dim: int, word_dim: int) -> None:
        super().__init__()
        self.dropout = nn.Dropout(architecture.text_dropout)
        self.sentence_projection = _create_linear(sentence_dim, architecture.dim)
        self.word_layer = _create_linear(word_dim, architecture.word_width)
        self.word_projection = _create_linear(architecture.word_width, architecture.dim)

    def forward(self, features: TextFeatures) -> Tensor:
        """Return (texts, dim) unit vectors."""
        hidden = self.word_layer(features.words).relu()
        pooled = functional.embedding_bag(features.word_indices, hidden, mode="max")
        vectors = self.sentence_projection(self.dropout(features.sentences))
        return functional.normalize(vectors + self.word_projection(self.dropout(pooled)), dim=1)


class DualEncoder(nn.Module):
    """`architecture.members` pairs of heads, which are trained separately and then concatenated.

    Args:
        architecture: The sizes.
        input_dim: Number of channels of an audio frame.
        text_encoder: The sentence model, which all members share.
    """

    frame_mean: Tensor
    frame_std: Tensor
    sentence_mean: Tensor
    sentence_std: Tensor

    def __init__(
        self, architecture: Architecture, input_dim: int, text_encoder: SentenceEncoder
    ) -> None:
        super().__init__()
        self.architecture, self.text_encoder = architecture, text_encoder
        self.dim, members = architecture.members * architecture.dim, range(architecture.members)
        text_dims = text_encoder.dim, text_encoder.word_embeddings.embedding_dim
        self.audio_heads = nn.ModuleList(AudioHead(architecture, input_dim) for _ in members)
        self.text_heads = nn.ModuleList(TextHead(architecture, *text_dims) for _ in members)
        for name, dim in {"frame": input_dim, "sentence": text_encoder.dim}.items():
            self.register_buffer(f"{name}_mean", torch.zeros(dim))
            self.register_buffer(f"{name}_std", torch.ones(dim))

    @property
    def device(self) -> torch.device:
        return self.frame_mean.device

    def set_frame_statistics(self, mean: Tensor, std: Tensor) -> None:
        """Standardize the frames by these (channels,) values from now on."""
        self.frame_mean.copy_(mean)
        self.frame_std.copy_(std.clamp(min=_MIN_RELATIVE_STD * float(std.mean()) or 1))

    def set_sentence_statistics(self, sentences: Tensor) -> None:
        """Center the sentence vectors on (texts, dim) `sentences`, and scale all channels alike."""
        self.sentence_mean.copy_(sentences.mean(0))
        spread = float((sentences - self.sentence_mean).square().mean().sqrt())
        self.sentence_std.fill_(max(spread, _MIN_RELATIVE_STD))

    def standardize_frames(self, frames: Tensor) -> Tensor:
        """Return the input of an `AudioHead` for (total frames, channels) `frames`."""
        return (frames - self.frame_mean) / self.frame_std

    def compute_text_features(
        self, token_ids: TokenIds, sentences: Tensor | None = None
    ) -> TextFeatures:
        """Return the input of a `TextHead`.

        Args:
            token_ids: From the sentence model's `tokenize`.
            sentences: Its (texts, dim) unit vectors, if they are already computed.
        """
        if sentences is None:
            sentences = functional.normalize(self.text_encoder(token_ids), dim=1)
        padded = pad_sequence([torch.tensor(ids) for ids in token_ids], True, -1)
        tokens, indices = torch.unique(
            torch.where(padded < 0, padded[:, :1], padded), return_inverse=True
        )
        words = self.text_encoder.word_embeddings(copy_to_device(tokens, self.device))
        return TextFeatures(
            (sentences - self.sentence_mean) / self.sentence_std,
            functional.layer_norm(words, words.shape[1:]),
            copy_to_device(indices, self.device),
        )

    def embed_audio(self, frames: Tensor, lengths: Tensor) -> Tensor:
        """Map the encoder's packed `frames` of (clips,) `lengths` to (clips, dim) unit vectors."""
        frames = self.standardize_frames(frames)
        return _join_members([head(frames, lengths) for head in self.audio_heads])

    def embed_text(self, features: TextFeatures) -> Tensor:
        """Return the (texts, dim) unit vectors."""
        return _join_members([head(features) for head in self.text_heads])

    def compute_offsets(self, clip_vectors: Tensor, bank: Tensor) -> Tensor:
        """Return the (clips,) soft maximum of each clip's similarity to the (texts, dim) `bank`.

        Subtracting it turns a similarity into the log-probability of the query given the clip, up
        to the temperature and a constant. So a clip that resembles every text is not favored.
        """
        if not len(bank):
            return clip_vectors.new_zeros(len(clip_vectors))
        temperature = self.architecture.temperature
        logits = linear(clip_vectors / temperature, bank)
        return temperature * (logits.logsumexp(1) - math.log(len(bank)))


def _join_members(vectors: Sequence[Tensor]) -> Tensor:
    """The dot product of two results is the mean of the members' dot products."""
    return torch.cat(list(vectors), 1) / math.sqrt(len(vectors))
