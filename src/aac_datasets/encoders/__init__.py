"""Encoders that turn a clip into (frames, dim) embeddings, and their checkpoints."""

from aac_datasets.encoders.audioset import named_tags, tag_names
from aac_datasets.encoders.base import Encoder
from aac_datasets.encoders.identity import EncoderIdentity
from aac_datasets.encoders.loading import ENCODERS, load_encoder, reload_encoder

__all__ = [
    "ENCODERS",
    "Encoder",
    "EncoderIdentity",
    "load_encoder",
    "named_tags",
    "reload_encoder",
    "tag_names",
]
