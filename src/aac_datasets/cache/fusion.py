"""Reads the caches of several encoders as one. Each encoder keeps its own cache."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from torch import Tensor

from aac_datasets.base.environment import PathLike, expand_path
from aac_datasets.base.errors import UsageError
from aac_datasets.cache.reader import ClipEmbeddings, EmbeddingCache
from aac_datasets.corpora.segments import get_segments
from aac_datasets.corpora.table import USER_CORPUS, ClipTable, Mask, RowIndices, build_clip_columns
from aac_datasets.encoders import Encoder
from aac_datasets.encoders.fusion import (
    PART_SEPARATOR,
    assign_weights,
    fuse_frames,
    fuse_identities,
    list_parts,
    split_names,
    split_paths,
    validate_part_names,
)
from aac_datasets.encoders.precomputed import get_directory_option, locate_array
from aac_datasets.selection import Selection


class PartArguments(NamedTuple):
    """The arguments of `ensure_embedded` that differ between fused encoders."""

    encoder: str | Encoder | None
    weights: PathLike | None
    out: PathLike | None


@dataclass(frozen=True, eq=False)
class FusedEmbeddings(ClipEmbeddings):
    """The embeddings of the same clips by several encoders. The metadata is the first one's."""

    parts: tuple[ClipEmbeddings, ...] = ()

    @classmethod
    def from_parts(cls, parts: Sequence[ClipEmbeddings]) -> Self:
        values: dict[str, Any] = {f.name: getattr(parts[0], f.name) for f in fields(ClipEmbeddings)}
        values["encoder"] = fuse_identities([part.encoder for part in parts])
        values["folder"] = PART_SEPARATOR.join(part.folder for part in parts)
        return cls(**values, parts=tuple(parts))

    @property
    def is_cached(self) -> Mask:
        return np.asarray(np.all([part.is_cached for part in self.parts], axis=0))

    def read(self, row: int) -> Tensor:
        return fuse_frames([part.read(row) for part in self.parts])

    def read_padded(self, rows: Sequence[int], out: Tensor) -> None:
        self._pad_separate_reads(rows, out)

    def take(self, rows: RowIndices | Mask) -> Self:
        return self.from_parts([part.take(rows) for part in self.parts])

    def validate_complete(self, required: Mask | bool = True) -> None:
        for part in self.parts:
            part.validate_complete(required)

    def validate_decoder_version(self) -> None:
        for part in self.parts:
            part.validate_decoder_version()


class FusedCache(EmbeddingCache):
    """The caches `parts`, with the interface of one."""

    def __init__(self, parts: Sequence[EmbeddingCache]) -> None:
        self._parts, self.encoder = parts, fuse_identities([part.encoder for part in parts])
        validate_part_names([part.encoder.name for part in parts])
        self.folder = Path(PART_SEPARATOR.join(str(part.folder) for part in parts))
        self.storage = min(part.storage for part in parts)  # float16 if any is

    def bind(self, table: ClipTable, selection: Selection | None = None) -> ClipEmbeddings:
        first, *others = self._parts
        bound = (part.bind(locate_files(table, part.encoder.name)) for part in others)
        return FusedEmbeddings.from_parts([first.bind(table, selection), *bound])

    def list_audio_paths(self, directory: Path) -> list[str]:
        return self._parts[0].list_audio_paths(directory)


def open_cache(directories: PathLike) -> EmbeddingCache:
    """Open a cache, or the caches of fused encoders that `directories` joins with a plus sign."""
    caches = [EmbeddingCache(directory) for directory in split_paths(directories)]
    return caches[0] if len(caches) == 1 else FusedCache(caches)


def split_arguments(
    encoder: str | Encoder | None, weights: PathLike | None, out: PathLike | None
) -> list[PartArguments]:
    """Return the arguments of each encoder that `encoder` or `out` names: one, unless fused."""
    directories: Sequence[PathLike | None] = [None] if out is None else split_paths(out)
    encoders: Sequence[str | Encoder | None]
    if encoder is not None:
        encoders = split_names(encoder) if isinstance(encoder, str) else list_parts(encoder)
    else:  # a new cache may have a plus sign in its path, but fused ones must exist
        is_fused = any(each and expand_path(each).exists() for each in directories)
        encoders = [None] * (len(directories) if is_fused else 1)
    if len(encoders) == 1:
        validate_part_names([encoder] if isinstance(encoder, str) else [""])
        return [PartArguments(encoder, weights, out)]
    if out is None:
        directories = [None] * len(encoders)
    elif len(directories) != len(encoders):
        raise UsageError(
            f"{len(encoders)} encoder(s) need as many caches, and {str(out)!r} names "
            f"{len(directories)}. Give one for each, in order, as in 'FIRST{PART_SEPARATOR}SECOND'."
        )
    names = [_get_name(*pair) for pair in zip(encoders, directories, strict=True)]
    validate_part_names(names)
    rows = zip(encoders, assign_weights(names, weights), directories, strict=True)
    return [PartArguments(*row) for row in rows]


def embed_parts(
    sources: Sequence[Any],
    parts: Sequence[tuple[PartArguments, Callable[..., list[ClipEmbeddings]]]],
) -> list[ClipEmbeddings]:
    """Fill each encoder's cache with the clips that the first selects, and fuse the results.

    Args:
        sources: As for `ensure_embedded`.
        parts: Each encoder, and the function that maps sources to its embeddings.
    """
    (_, embed_first), *others = parts
    results = [embed_first(*sources)]
    for part, embed in others:
        name = _get_name(part.encoder, part.out)
        results.append(embed(*(locate_files(each.table, name) for each in results[0])))
    if not others:
        return results[0]
    return [FusedEmbeddings.from_parts(each) for each in zip(*results, strict=True)]


def locate_files(table: ClipTable, encoder_name: str) -> ClipTable:
    """Return the table of the files that the encoder reads for the clips of `table`, by row."""
    if not (option := get_directory_option(encoder_name)) or not len(table):
        return table
    if any(get_segments(table)):
        raise UsageError(
            f"{table.name} has segments, which {encoder_name} cannot cut. Store each segment in a "
            "separate file."
        )
    located = [locate_array(path, option) for path in table.get_audio_paths()]
    root = located[0][0]
    names = [
        Path(os.path.relpath(directory / name, root)).as_posix() for directory, name in located
    ]
    columns = build_clip_columns(USER_CORPUS, USER_CORPUS, "", names)
    return ClipTable(USER_CORPUS, f"{root} (for {table.name})", root.resolve(), (columns,))


def _get_name(encoder: str | Encoder | None, directory: PathLike | None) -> str:
    if encoder is None:
        assert directory is not None
        return EmbeddingCache(directory).encoder.name
    return encoder if isinstance(encoder, str) else encoder.identity.name
