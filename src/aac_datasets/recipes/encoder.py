"""A run's frozen encoder: which one provides the frames, and how it is found again."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from aac_datasets.base.environment import PathLike, expand_path, resolve_root
from aac_datasets.base.errors import AacDatasetsError, DataError, UsageError
from aac_datasets.cache import ClipEmbeddings, EmbeddingCache
from aac_datasets.cache.api import Source, fill_cache
from aac_datasets.cache.directory import CacheDirectory, get_default_directory
from aac_datasets.cache.fusion import FusedCache, PartArguments, embed_parts, split_arguments
from aac_datasets.encoders import Encoder, EncoderIdentity, load_encoder, reload_encoder
from aac_datasets.encoders.fusion import FusedEncoder, assign_weights, fuse_identities
from aac_datasets.encoders.hub import HUB_PREFIX
from aac_datasets.encoders.identity import EXACT, UNKNOWN
from aac_datasets.encoders.loading import Weights, is_built_in, split_overrides
from aac_datasets.encoders.trainable import validate_trainable
from aac_datasets.fetch.hub import is_model_local
from aac_datasets.recipes.data import RunData
from aac_datasets.recipes.settings import BaseRecipe
from aac_datasets.recipes.snapshots import find_snapshot, list_snapshot_directories
from aac_datasets.training import Ranks
from aac_datasets.training.checkpoints import read_weights
from aac_datasets.training.parameters import ENCODER_PARAMETER_COUNTS
from aac_datasets.training.run_directory import RunFolder


class EncoderReference(NamedTuple):
    """A model's encoder, and the arguments with which `reload_encoder` finds it.

    For a fused encoder, `weights` is the run's directory, which has its parts' snapshots.
    """

    identity: EncoderIdentity
    root: Path
    encoder: str | Encoder | None = None
    weights: Weights | None = None

    @property
    def parts(self) -> list["EncoderReference"]:
        """A reference to each fused encoder, or else this one."""
        if not self.identity.parts:
            return [self]
        assert isinstance(self.weights, Path)
        directories = list_snapshot_directories(self.weights, self.identity)
        overrides, _ = split_overrides(self.identity, self.encoder, None)
        references = []
        for part, directory, override in zip(
            self.identity.parts, directories, overrides, strict=True
        ):
            snapshot = find_snapshot(directory, part.name)
            arguments = (override, None) if snapshot == (None, None) else snapshot
            references.append(EncoderReference(part, self.root, *arguments))
        return references

    def load(self, device: torch.device) -> Encoder:
        """Load the encoder onto `device`."""
        if self.identity.parts:
            return FusedEncoder([part.load(device) for part in self.parts])
        # A run's snapshot is passed as tensors; as a path, it would be logged as an unknown file.
        weights = read_weights(self.weights)[0] if isinstance(self.weights, Path) else self.weights
        return reload_encoder(
            self.identity, encoder=self.encoder, weights=weights, root=self.root, device=device
        )


class EncoderSource(NamedTuple):
    """One encoder, and its cache."""

    encoder: str | Encoder | None  # a name if possible: a complete cache then needs no weights
    weights: Weights | None  # local weights, of which the run stores a snapshot
    cache: PathLike | None
    precision: str

    @property
    def arguments(self) -> PartArguments:
        """Those with which the cache loads the encoder."""
        weights = self.weights if isinstance(self.weights, str | os.PathLike) else None
        is_loaded = isinstance(self.encoder, Encoder)
        return PartArguments(self.encoder, None if is_loaded else weights, self.cache)


class EmbeddingSource(NamedTuple):
    """The encoders and the caches that provide a run's frames: several if they are fused."""

    parts: tuple[EncoderSource, ...]

    def embed_sources(
        self, sources: Sequence[Source], root: Path, ranks: Ranks
    ) -> list[ClipEmbeddings]:
        """Run `ensure_embedded` on `sources`, at each cache's own precision."""
        fill = partial(fill_cache, root=root, device=ranks.device, ranks=ranks)
        parts = [
            (part.arguments, partial(fill, part.arguments, precision=part.precision))
            for part in self.parts
        ]
        return embed_parts(sources, parts)

    def load_trainable(self, root: Path, device: torch.device) -> "EmbeddingSource":
        """Return this source with its encoder loaded. Raises UsageError if it cannot be trained."""
        if len(self.parts) > 1:
            raise UsageError(
                "Fused encoders cannot be trained. Name one, or set unfrozen_stages=0."
            )
        (part,) = self.parts
        name, weights, directory = part.arguments
        options: dict[str, Any] = {"weights": weights, "root": root, "device": device}
        if name is None:
            assert directory is not None
            encoder = reload_encoder(EmbeddingCache(directory).encoder, **options)
        else:
            encoder = load_encoder(name, **options)
        return EmbeddingSource((part._replace(encoder=validate_trainable(encoder)),))


def resolve_embedding_source(
    recipe: BaseRecipe,
    loaded_encoder: Encoder | None,
    init: EncoderReference | None,
    root: Path,
    device: torch.device,
) -> EmbeddingSource:
    """Choose the encoder: `loaded_encoder`, else that of the recipe, of `init` or of the cache.

    An existing `recipe.cache` determines the precision. An explicit encoder must match `init`'s.
    """
    encoder, weights = loaded_encoder or recipe.encoder, recipe.weights
    if init and init.identity.parts and not (encoder or recipe.cache):
        names = [part.name for part in init.identity.parts]
        arguments = [PartArguments(None, path, None) for path in assign_weights(names, weights)]
    else:
        arguments = split_arguments(encoder, weights, recipe.cache or None)
    init_parts = init.parts if init else [None] * len(arguments)
    if init and len(init_parts) != len(arguments):
        raise DataError(
            f"The model was trained with {len(init_parts)} encoder(s), {init.identity.name}, and "
            f"the recipe names {len(arguments)}. Leave out --encoder and --cache."
        )
    pairs = zip(arguments, init_parts, strict=True)
    return EmbeddingSource(tuple(_resolve_part(*pair, root, device) for pair in pairs))


def _resolve_part(
    arguments: PartArguments, init: EncoderReference | None, root: Path, device: torch.device
) -> EncoderSource:
    encoder, weights, directory = arguments
    cached = CacheDirectory(expand_path(directory)).encoder if directory else None
    source = EncoderSource(encoder, weights, directory, cached.precision if cached else EXACT)
    if init is None:
        return source._replace(encoder=encoder or (None if cached else "convnext"))
    identity = init.identity
    if encoder not in (None, identity.name) or weights is not None:
        verified = reload_encoder(
            identity, encoder=encoder, weights=weights, root=root, device=device
        )
        return source._replace(encoder=verified)
    has_snapshot = init.encoder is not None or init.weights is not None
    # `identity.name` may come from an untrusted file, so it is never imported as a custom encoder.
    if not has_snapshot and (encoder or is_built_in(identity.name)):
        return source._replace(encoder=identity.name)
    # An encoder loaded from `init`'s snapshot has another name, so find its cache by identity.
    if directory is None and (cache := find_float32_cache(root, identity)):
        source = source._replace(cache=cache.folder)
    if not has_snapshot and source.cache:
        return source  # the cache's encoder, which `resolve_identity` compares with `identity`
    snapshot_encoder = init._replace(root=root).load(device)
    return source._replace(encoder=snapshot_encoder, weights=init.weights)


def resolve_identity(
    data: RunData, source: EmbeddingSource, init: EncoderReference | None
) -> EncoderIdentity:
    """Return the identity that a run on `data` records. It must match that of `init`."""
    identity = data.train[0].embeddings.encoder
    init_parts = init.parts if init else [None] * len(source.parts)
    rows = zip(identity.parts or [identity], source.parts, init_parts, strict=True)
    parts = [_resolve_part_identity(*row) for row in rows]
    return fuse_identities(parts) if identity.parts else parts[0]


def _resolve_part_identity(
    identity: EncoderIdentity, source: EncoderSource, init: EncoderReference | None
) -> EncoderIdentity:
    if isinstance(source.encoder, Encoder) and identity.name.startswith(HUB_PREFIX):
        # The cache records the model's directory, which may have moved since.
        identity = replace(identity, name=source.encoder.identity.name)
    if init:
        validate_identity(init.identity, identity)
        if identity.training_data == UNKNOWN:  # as for an encoder loaded from a snapshot
            identity = replace(identity, training_data=init.identity.training_data)
    return identity


def validate_identity(expected: EncoderIdentity, actual: EncoderIdentity) -> None:
    """Raise DataError unless `actual` is a model's `expected` encoder, at any precision."""
    if not expected.has_same_features(actual):
        actual = replace(actual, precision=expected.precision)
        raise DataError(
            f"The model was trained with the encoder {expected.name}, but {actual.name} "
            f"has {actual.format_differences(expected)}. Use the model's encoder."
        )


def find_float32_cache(root: Path, encoder: EncoderIdentity) -> EmbeddingCache | None:
    """Return the cache of `encoder` under `root`, if it was computed and stored in float32.

    Only such a cache gives the same results as the audio files.
    """
    if encoder.parts:
        caches = [find_float32_cache(root, part) for part in encoder.parts]
        return FusedCache(list(filter(None, caches))) if all(caches) else None
    expected = replace(encoder, precision=EXACT)
    # The directory name depends on whether the training data was known when it was created.
    for identity in (expected, replace(expected, training_data=UNKNOWN)):
        with suppress(DataError):
            cache = EmbeddingCache(get_default_directory(root, identity))
            if cache.encoder == expected and cache.storage == "float32":
                return cache
    return None


def count_encoder_parameters(
    identity: EncoderIdentity, source: EmbeddingSource, root: Path
) -> int | None:
    """Return the size of the encoder `identity`, or None if it is unknown. Downloads nothing."""
    pairs = zip(identity.parts or [identity], source.parts, strict=True)
    counts = [_count_part_parameters(*pair, root) for pair in pairs]
    return None if None in counts else sum(filter(None, counts))


def _count_part_parameters(
    identity: EncoderIdentity, source: EncoderSource, root: Path
) -> int | None:
    if identity.architecture in ENCODER_PARAMETER_COUNTS:
        return ENCODER_PARAMETER_COUNTS[identity.architecture]
    if isinstance(source.encoder, Encoder):
        return source.encoder.parameter_count
    name = source.encoder or identity.name
    try:
        model_name = name.removeprefix(HUB_PREFIX).partition(",")[0]
        if name.startswith(HUB_PREFIX) and not is_model_local(model_name):
            return None
        options: dict[str, Any] = {"weights": source.weights, "root": root, "device": "cpu"}
        return reload_encoder(identity, encoder=source.encoder, **options).parameter_count
    except AacDatasetsError:  # a complete cache is usable without its encoder
        return None


def resolve_weights_root(run: RunFolder, root: PathLike | None) -> Path:
    """Without an explicit `root`, prefer the training root, which already has the encoder."""
    training_root = Path(str(run.facts.get("root")))
    is_explicit = root is not None or resolve_root(root) != Path()
    if is_explicit or not os.access(training_root / "weights", os.R_OK):
        return resolve_root(root)
    return training_root
