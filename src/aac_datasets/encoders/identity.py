"""The identity of an encoder, which decides whether two sets of embeddings are compatible."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from torch import Tensor

UNKNOWN = "unknown"
PRECOMPUTED = "precomputed"  # the name and the architecture of the encoder of `.npy` files
LABEL_SEPARATOR = " + "  # between the labels of several training sets
EXACT, FAST = PRECISIONS = ("float32", "fast")
# Whether a training data label includes AudioCaps' test clips, which are in AudioSet's train split.
_INCLUDES_AUDIOCAPS = {"AS": True} | dict.fromkeys(
    ("AS-AC", "none", "LibriSpeech", "Libri-Light", "MLS, Common Voice and BABEL"), False
)


@dataclass(frozen=True)
class EncoderIdentity:
    """Equal for two encoders if and only if they compute the same frames; labels are ignored."""

    architecture: str
    weights_hash: str
    front_end: Mapping[str, Any]
    precision: str
    dim: int
    name: str = field(compare=False)
    training_data: str = field(compare=False)  # such as "AS", "AS-AC", "none" or "unknown"
    frame_seconds: float = field(default=0.32, compare=False)  # hop between frames; 0 if not audio
    parts: tuple["EncoderIdentity", ...] = ()  # of a fused encoder, in order

    @property
    def has_heard_audiocaps(self) -> bool | None:
        """Whether it was pretrained on AudioCaps' test clips. None where that is not known."""
        answers = {_INCLUDES_AUDIOCAPS.get(label) for label in self.training_sets}
        return True if True in answers else None if None in answers else False

    @property
    def training_sets(self) -> list[str]:
        """The labels that `training_data` joins."""
        return self.training_data.split(LABEL_SEPARATOR)

    @property
    def directory_name(self) -> str:
        """The name of its default cache directory, valid on any file system."""
        name = re.sub(r"[^\w.]+", "-", self.name, flags=re.ASCII).strip("-.")[-100:]
        if self.architecture == PRECOMPUTED:
            name += f"-{self.dim}"
        elif self.training_data == UNKNOWN and self.weights_hash[:12] not in name:
            name += f"-{self.weights_hash[:12]}"  # other weights may have the same name
        return name if self.precision == EXACT else f"{name}-{self.precision}"

    def has_same_features(self, other: Self) -> bool:
        """Return whether `other` differs at most in precision, so that one model accepts both."""
        return self.with_precision(EXACT) == other.with_precision(EXACT)

    def with_precision(self, precision: str) -> Self:
        """Return a copy that has `precision`, in each of its parts too."""
        parts = tuple(part.with_precision(precision) for part in self.parts)
        return replace(self, precision=precision, parts=parts)

    def format_differences(self, other: Self) -> str:
        """Format each field that differs as "<field> <this value>, not <value of `other`>"."""
        if self.parts and len(self.parts) == len(other.parts):
            parts = zip(self.parts, other.parts, strict=True)
            return "; ".join(f"in {a.name}, {a.format_differences(b)}" for a, b in parts if a != b)
        if self.parts or other.parts:
            return f"{len(self.parts) or 1} encoder(s), not {len(other.parts) or 1}"
        compared = [f.name for f in fields(self) if f.compare]
        pairs = {name: (getattr(self, name), getattr(other, name)) for name in compared}
        return "; ".join(
            f"{name.replace('_', ' ')} {value}, not {other_value}"
            for name, (value, other_value) in pairs.items()
            if value != other_value
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form. Its keys are part of the cache and run formats."""
        return {
            "architecture": self.architecture,
            "weights_hash": self.weights_hash,
            "front_end": dict(self.front_end),
            "precision": self.precision,
            "dim": self.dim,
            "name": self.name,
            "training_data": self.training_data,
            "frame_seconds": self.frame_seconds,
            **({"parts": [part.to_dict() for part in self.parts]} if self.parts else {}),
        }

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> Self:
        """Invert `to_dict`. Raises KeyError if a key is missing."""
        return cls(
            architecture=content["architecture"],
            weights_hash=content["weights_hash"],
            front_end=content["front_end"],
            precision=content["precision"],
            dim=content["dim"],
            name=content["name"],
            training_data=content["training_data"],
            frame_seconds=content.get("frame_seconds", cls.frame_seconds),
            parts=tuple(cls.from_dict({**part, "parts": ()}) for part in content.get("parts", ())),
        )

    def to_json(self) -> str:
        return json.dumps(self.to_dict())

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls.from_dict(json.loads(text))


def hash_tensors(tensors: Mapping[str, Tensor]) -> str:
    """Return the SHA-256 of the names, shapes and float32 values, whatever the file format."""
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(f"{name}{tuple(tensors[name].shape)}".encode())
        digest.update(tensors[name].detach().cpu().float().contiguous().numpy().data)
    return digest.hexdigest()
