"""Several encoders as one: `A + B` concatenates their channels, at the frame rate of `A`."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool1d

from aac_datasets.base.environment import PathLike, expand_path
from aac_datasets.base.errors import UsageError
from aac_datasets.encoders.base import Encoder
from aac_datasets.encoders.identity import EXACT, FAST, LABEL_SEPARATOR, EncoderIdentity
from aac_datasets.encoders.precomputed import get_directory_option

PART_SEPARATOR = " + "
MAX_PART_COUNT = 8
_BUILT_IN_NAME = r"(?:convnext[\w-]*|cnn14[\w-]*|logmel|precomputed)"
# A path may contain a plus sign, so one without spaces separates only next to a built-in name.
_NAME_SEPARATOR = re.compile(rf"\s+\+\s+|\+(?=hf:|{_BUILT_IN_NAME}(?:[,+]|\s|$))")
_LOCAL_NAME = re.compile(r"(?:hf:(.+?)|(.+\.py):\w+)(?:\s*,\s*\w+\s*=\s*\w+)*")
_LEADING_NAME = re.compile(rf"({_BUILT_IN_NAME}(?:,\w+=\w+)*)\+(.+)")


class FusedEncoder(Encoder):
    """Runs each of `parts` on a clip, and returns `fuse_frames` of their results."""

    def __init__(self, parts: Sequence[Encoder]) -> None:
        self.parts = tuple(parts)
        identity = self.identity
        super().__init__(identity.name, identity.dim, device="cpu")  # the parts have their own
        self._identity = identity
        counts = [part.parameter_count for part in parts]
        self.parameter_count = None if None in counts else sum(filter(None, counts))

    @property  # type: ignore[misc]
    def identity(self) -> EncoderIdentity:
        return fuse_identities([part.identity for part in self.parts])

    def load(self, path: Path) -> Tensor:
        return fuse_frames([part.embed_file(path) for part in self.parts])

    def encode(self, batch: Sequence[Tensor], /) -> Sequence[Tensor]:
        return batch

    def embed_file(self, path: PathLike) -> Tensor:
        return self.load(expand_path(path))

    def pooled(self, frames: int) -> Self:
        return type(self)([self.parts[0].pooled(frames), *self.parts[1:]])

    def fast(self, arithmetic: str | None = None) -> Self:
        return type(self)([part.fast(arithmetic) for part in self.parts])

    def exact(self) -> Self:
        return type(self)([part.exact() for part in self.parts])

    def _embed_streams(self, clips: Iterable[tuple[Iterable[Tensor], int]]) -> list[Tensor]:
        streams = [(list(blocks), sample_rate) for blocks, sample_rate in clips]
        outputs = (part._embed_streams(streams) for part in self.parts)
        return [fuse_frames(frames) for frames in zip(*outputs, strict=True)]


def list_parts(encoder: Encoder) -> tuple[Encoder, ...]:
    """Return the parts of a fused `encoder`, or else `encoder` alone."""
    return encoder.parts if isinstance(encoder, FusedEncoder) else (encoder,)


def fuse_frames(parts: Sequence[Tensor]) -> Tensor:
    """Concatenate one clip's (frames, dim) tensors along `dim`, with the first one's frame count.

    Each tensor spans the clip. A frame of the result has the mean of the frames that overlap it.
    """
    if len(parts) == 1:
        return parts[0]
    frame_count = len(parts[0])
    aligned = [
        frames if len(frames) == frame_count else adaptive_avg_pool1d(frames.T, frame_count).T
        for frames in parts
    ]
    return torch.cat(aligned, dim=1)


def fuse_identities(parts: Sequence[EncoderIdentity]) -> EncoderIdentity:
    """Return the identity of the encoder that fuses `parts`."""
    labels = dict.fromkeys(label for part in parts for label in part.training_sets)
    is_audio = all(part.frame_seconds for part in parts)
    return EncoderIdentity(
        architecture="fused",
        weights_hash="none",
        front_end={},
        precision=EXACT if all(part.precision == EXACT for part in parts) else FAST,
        dim=sum(part.dim for part in parts),
        name=PART_SEPARATOR.join(part.name for part in parts),
        training_data=LABEL_SEPARATOR.join([label for label in labels if label != "none"])
        or "none",
        frame_seconds=parts[0].frame_seconds if is_audio else 0.0,
        parts=tuple(parts),
    )


def split_names(name: str) -> list[str]:
    """Return the name of each encoder that `name` joins with a plus sign.

    The name of an existing model directory or Python file is never split.

    Raises:
        UsageError: If the encoders cannot be fused.
    """
    local_path = _LOCAL_NAME.fullmatch(name.strip())
    if "+" in name and local_path and os.path.exists(local_path[1] or local_path[2]):  # noqa: PTH110
        return [name.strip()]
    names: list[str] = []
    for text in _NAME_SEPARATOR.split(name.strip()):
        match = _LEADING_NAME.fullmatch(text)
        names += match.groups() if match else [text]
    if len(names) > 1:
        validate_part_names(names)
    return names


def validate_part_names(names: Sequence[str]) -> None:
    """Raise UsageError unless the encoders `names` can be fused, in that order."""
    if len(names) > MAX_PART_COUNT:
        raise UsageError(f"At most {MAX_PART_COUNT} encoders can be fused, not {len(names)}.")
    if get_directory_option(names[0]):
        raise UsageError(
            f"{names[0]} must follow an encoder that reads the clips' own files. Put that first."
        )
    for index, name in enumerate(names):
        if len(names) > 1 and re.search(r",\s*frames\s*=\s*all\b", name):
            raise UsageError(
                f"The frames of {name} extend past the clip, so they cannot be aligned with "
                "another encoder's. Leave out frames=all."
            )
        if name in names[:index]:
            raise UsageError(
                f"The encoder {name} is named twice. For a second set of precomputed features, "
                "name their directory: precomputed + precomputed,directory=FIRST:SECOND"
            )


def split_paths(paths: PathLike) -> list[str]:
    """Return the paths that `paths` joins with a plus sign. An existing path is never split."""
    text = os.fspath(paths)
    if expand_path(text).exists():
        return [text]
    if len(spaced := re.split(r"\s+\+\s+", text)) > 1:
        return spaced
    pieces = text.split("+")
    return pieces if all(piece and expand_path(piece).exists() for piece in pieces) else [text]


def assign_weights(names: Sequence[str | None], weights: object) -> list[str | None]:
    """Give each file of `weights`, in order, to the next of the encoders `names` that takes one.

    The custom encoders take weights only if no encoder is a ConvNeXt or CNN14.
    """
    if weights is None:
        return [None] * len(names)
    if not isinstance(weights, str | os.PathLike):
        raise UsageError("The weights of fused encoders are files. Give their paths.")
    paths, patterns = split_paths(weights), ("convnext|cnn14", "(?!hf:|logmel|precomputed).")
    candidates = (
        [index for index, name in enumerate(names) if re.match(pattern, name or "")]
        for pattern in patterns
    )
    indices: list[int] = next(filter(None, candidates), [])
    if len(paths) != len(indices):
        raise UsageError(
            f"--weights names {len(paths)} file(s), and {len(indices)} of the encoders take one. "
            f"Give a file for each of those, in order, as in 'first.pth{PART_SEPARATOR}second.pth'."
        )
    by_index = dict(zip(indices, paths, strict=True))
    return [by_index.get(index) for index in range(len(names))]
