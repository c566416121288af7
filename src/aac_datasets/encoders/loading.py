"""Resolves an encoder's name and weights: built-in, published, Hugging Face or custom."""

import copy
import inspect
import logging
import pkgutil
import re
import runpy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from aac_datasets.backends.device import resolve_device
from aac_datasets.base.environment import PathLike, expand_path, resolve_root
from aac_datasets.base.errors import DataError, UsageError, validate_choice
from aac_datasets.base.files import compute_checksum
from aac_datasets.base.manifests import RemoteFile, load_manifest
from aac_datasets.encoders.base import Encoder
from aac_datasets.encoders.checkpoints import read_tensors
from aac_datasets.encoders.cnn14 import Cnn14Encoder
from aac_datasets.encoders.convnext import ConvNeXtEncoder
from aac_datasets.encoders.fusion import (
    PART_SEPARATOR,
    FusedEncoder,
    assign_weights,
    list_parts,
    split_names,
)
from aac_datasets.encoders.hub import HUB_PREFIX as HUB_PREFIX
from aac_datasets.encoders.hub import load_hub_encoder
from aac_datasets.encoders.identity import (
    EXACT,
    FAST,
    PRECISIONS,
    PRECOMPUTED,
    UNKNOWN,
    EncoderIdentity,
)
from aac_datasets.encoders.logmel import LogMelEncoder
from aac_datasets.encoders.precomputed import PrecomputedEncoder
from aac_datasets.fetch.weights import download_weights

log = logging.getLogger(__name__)

Weights = PathLike | Mapping[str, Tensor]
ENCODERS = ("convnext", "convnext-dcase2024", "convnext-audioset", "cnn14", "logmel", PRECOMPUTED)
_OPTION_PATTERN = re.compile(r"(.*?)\s*,\s*(\w+)\s*=\s*([^,/\\]*)")
_PAIR_PATTERN = re.compile(r"[^:]+:[^:]+\Z")
_UNPUBLISHED_NAME_PATTERN = re.compile(r"(convnext|cnn14)-[0-9a-f]{12}")
_IMPORT_PATH_PATTERN = re.compile(r"(.+\.py|[\w.]+):\w+")


class _ParsedName(NamedTuple):
    base: str
    pool: int = 1
    frames: str = "audio"
    window_seconds: int = 0
    dim: int = 0
    directory: str | None = None


class _PublishedCheckpoint(NamedTuple):
    name: str
    training_data: str
    remote: RemoteFile


def load_encoder(
    name: str | Encoder = "convnext",
    *,
    weights: Weights | None = None,
    root: PathLike | None = None,
    precision: str = EXACT,
    device: str | torch.device = "auto",
    training_data: str = UNKNOWN,
) -> Encoder:
    """Load an encoder.

    Args:
        name: One of `ENCODERS`, `hf:MODEL`, `FILE.py:CLASS` or `MODULE:CLASS`, optionally followed
            by options such as `,pool=N`; or several of those, joined by ` + `.
            An `Encoder` is used as it is.
        weights: A checkpoint file or its tensors. Defaults to the published file.
        root: The data directory. Published weights are downloaded into `<root>/weights`.
        precision: `float32` or `fast`.
        device: `auto`, `cpu`, `cuda`, `cuda:N`, `mps` or `xpu`.
        training_data: Label of `weights`. A file with a published checksum gets the published
            name and label instead.
    """
    validate_choice("precision", precision, PRECISIONS)
    if isinstance(name, Encoder):
        _validate_no_weights(name.identity.name, weights)
        encoder = name
    elif isinstance(name, str) and len(names := split_names(name)) > 1:
        load = partial(load_encoder, root=root, device=device, training_data=training_data)
        pairs = zip(names, assign_weights(names, weights), strict=True)
        encoder = FusedEncoder([load(part, weights=path) for part, path in pairs])
    else:
        parsed = _parse_name(name)
        encoder = _create_encoder(parsed, weights, root, resolve_device(device), training_data)
        encoder = encoder.pooled(parsed.pool)
    return encoder if precision in (EXACT, encoder.identity.precision) else encoder.fast()


def reload_encoder(
    identity: EncoderIdentity,
    *,
    weights: Weights | None = None,
    root: PathLike | None = None,
    device: str | torch.device = "auto",
    encoder: str | Encoder | None = None,
    precision: str = EXACT,
) -> Encoder:
    """Load the encoder of a cache or a model, and verify that it computes the same features.

    Args:
        identity: The stored identity. It may come from an untrusted file, so its name is never
            imported.
        encoder: Replaces `identity.name`, for a custom encoder or a model that was moved.
        weights, root, device, precision: As in `load_encoder`.

    Raises:
        DataError: If the loaded encoder differs from `identity` in more than its precision.
    """
    if identity.parts:
        load = partial(reload_encoder, root=root, device=device, precision=precision)
        rows = zip(identity.parts, *split_overrides(identity, encoder, weights), strict=True)
        return FusedEncoder([load(part, encoder=name, weights=path) for part, name, path in rows])
    if encoder is None:
        base = _parse_name(identity.name).base
        encoder = identity.name
        if unpublished := _UNPUBLISHED_NAME_PATTERN.fullmatch(base):
            if weights is None:
                raise UsageError(f"The weights of {base} are not published. Give --weights FILE.")
            encoder = identity.name.replace(base, unpublished[1], 1)
        elif not is_built_in(identity.name):
            raise UsageError(f"{base} is not one of this package's encoders. Give it as --encoder.")
    loaded = load_encoder(encoder, weights=weights, root=root, precision=precision, device=device)
    if isinstance(loaded, PrecomputedEncoder) and not loaded.identity.dim:
        loaded = loaded.with_dim(identity.dim)
    if not identity.has_same_features(loaded.identity):
        actual = replace(loaded.identity, precision=identity.precision)
        raise DataError(
            f"{actual.name} is not the encoder that is needed ({identity.name}): it has "
            f"{actual.format_differences(identity)}. Give the encoder and weights that were used."
        )
    return loaded


def split_overrides(
    identity: EncoderIdentity, encoder: str | Encoder | None, weights: Weights | None
) -> tuple[Sequence[str | Encoder | None], Sequence[str | None]]:
    """Return the `encoder` and the `weights` of each part of the fused `identity`."""
    parts: Sequence[str | Encoder | None] = [None] * len(identity.parts)
    if encoder is not None:
        parts = split_names(encoder) if isinstance(encoder, str) else list_parts(encoder)
    if len(parts) != len(identity.parts):
        raise DataError(
            f"The model fuses {len(identity.parts)} encoders ({identity.name}), and --encoder "
            f"names {len(parts)}. Name all of them, in that order."
        )
    return parts, assign_weights([part.name for part in identity.parts], weights)


def get_encoder_flags(identity: EncoderIdentity) -> list[str]:
    """Return the command-line options that load `identity`, with placeholders for local paths."""
    if identity.parts:
        names = (get_encoder_flags(part)[1] for part in identity.parts)
        return ["--encoder", PART_SEPARATOR.join(names)]
    base, comma, options = identity.name.partition(",")
    if unpublished := _UNPUBLISHED_NAME_PATTERN.fullmatch(base):
        flags = ["--encoder", unpublished[1] + comma + options, "--weights", "<your weights file>"]
    elif is_built_in(identity.name):
        flags = ["--encoder", identity.name]
    else:
        flags = ["--encoder", f"<FILE.py:CLASS>{comma}{options}"]
    return flags if identity.precision == EXACT else [*flags, "--precision", identity.precision]


def guess_encoder_flags(text: str) -> list[str] | None:
    """Return the command-line options if `text` names a built-in encoder or its default cache."""
    name = re.sub(r"-pool-(\d+)$", r",pool=\1", text.removesuffix(f"-{FAST}"))
    if not is_built_in(name):
        return None
    return ["--encoder", name, *(["--precision", FAST] if text.endswith(f"-{FAST}") else [])]


def is_built_in(name: str) -> bool:
    """Return whether `name` is of one encoder, which loads without importing user code."""
    base_name = name.partition(",")[0]
    is_known = base_name in ENCODERS or base_name.startswith(HUB_PREFIX)
    return is_known and len(split_names(name)) == 1


def _parse_name(name: str) -> _ParsedName:
    if not isinstance(name, str):
        raise UsageError(f"An encoder is a name or an Encoder, not {type(name).__name__}.")
    parsed = _ParsedName(name.strip())
    while match := _OPTION_PATTERN.fullmatch(parsed.base):
        base, option, value = match.groups()
        is_positive = value.isdecimal() and int(value) > 0
        if option == "pool" and is_positive:
            parsed = parsed._replace(base=base, pool=int(value))
        elif option == "frames" and value in ("all", "joint") and base.startswith(HUB_PREFIX):
            parsed = parsed._replace(base=base, frames=value)
        elif option == "window" and is_positive and base.startswith(HUB_PREFIX):
            parsed = parsed._replace(base=base, window_seconds=int(value))
        elif option == "dim" and is_positive and base.startswith(PRECOMPUTED):
            parsed = parsed._replace(base=base, dim=int(value))
        elif option == "directory" and base.startswith(PRECOMPUTED) and _PAIR_PATTERN.match(value):
            parsed = parsed._replace(base=base, directory=value)
        else:
            raise UsageError(
                f"{option}={value} is not an option of the encoder {base}. Add ,pool=N to average "
                "each N frames. Whisper also takes ,frames=all and ,window=SECONDS; CLAP "
                f",frames=all and ,frames=joint; and {PRECOMPUTED} ,dim=N and ,directory=OLD:NEW."
            )
    return parsed


def _create_encoder(
    parsed: _ParsedName,
    weights: Weights | None,
    root: PathLike | None,
    device: torch.device,
    training_data: str,
) -> Encoder:
    name = parsed.base
    if name.startswith(HUB_PREFIX):
        _validate_no_weights(name, weights)
        model = name.removeprefix(HUB_PREFIX)
        return load_hub_encoder(model, device, parsed.frames, parsed.window_seconds)
    if _IMPORT_PATH_PATTERN.fullmatch(name):
        return _load_custom_encoder(name, device, weights)
    validate_choice("encoder", name, (*ENCODERS, f"{HUB_PREFIX}<model id>", "<module>:<class>"))
    if name == "logmel":
        _validate_no_weights(name, weights)
        return LogMelEncoder(device)
    if name == PRECOMPUTED:
        _validate_no_weights(name, weights)
        return PrecomputedEncoder(parsed.dim, parsed.directory)
    return _load_audioset_encoder(name, weights, root, device, training_data)


def _validate_no_weights(name: str, weights: Weights | None) -> None:
    if weights is not None:
        raise UsageError(f"The encoder {name} has no weights file. Leave out --weights.")


def _load_audioset_encoder(
    name: str,
    weights: Weights | None,
    root: PathLike | None,
    device: torch.device,
    training_data: str,
) -> Encoder:
    encoder_class = Cnn14Encoder if name == Cnn14Encoder.family else ConvNeXtEncoder
    if isinstance(weights, Mapping):
        # Copied, so that later updates of the caller's tensors or of the network stay separate.
        network = copy.deepcopy(encoder_class.load_network(weights, "The given state"))
        return encoder_class(network, device, None, training_data)
    published = None
    if weights is None:
        weights, published = _download_published_checkpoint(name, resolve_root(root))
    path = expand_path(weights)
    network = encoder_class.load_network(read_tensors(path), path)
    if published := published or _identify_checkpoint(path, name):
        return encoder_class(network, device, published.name, published.training_data)
    return encoder_class(network, device, None, training_data)


def _list_published_checkpoints() -> list[_PublishedCheckpoint]:
    return [
        _PublishedCheckpoint(
            name, entry.get("training_data", UNKNOWN), RemoteFile.from_entry(entry)
        )
        for name, entry in load_manifest("encoders").items()
        if "url" in entry
    ]


def _download_published_checkpoint(name: str, root: Path) -> tuple[Path, _PublishedCheckpoint]:
    published = next((entry for entry in _list_published_checkpoints() if entry.name == name), None)
    if published is None or published.remote.checksum is None:
        raise UsageError(
            f"encoders.toml gives no url and checksum for {name!r}. Add them, or give --weights."
        )
    description = f"the weights of {name!r}"
    return download_weights(published.remote, root / "weights", description, "--weights"), published


def _identify_checkpoint(path: Path, requested_name: str) -> _PublishedCheckpoint | None:
    """Return the published checkpoint that has the checksum of the file at `path`, if any."""
    by_checksum = {
        entry.remote.checksum: entry
        for entry in _list_published_checkpoints()
        if entry.remote.checksum
    }
    for algorithm in {checksum.partition(":")[0] for checksum in by_checksum}:
        if match := by_checksum.get(compute_checksum(path, algorithm)):
            if match.name != requested_name:
                log.warning(
                    "%s is the checkpoint of %r, not of %r.", path, match.name, requested_name
                )
            return match
    log.info("%s is not a published checkpoint, so its training data is unknown.", path)
    return None


def _load_custom_encoder(name: str, device: torch.device, weights: Weights | None) -> Encoder:
    """Import the class or function `name`, and call it with `device=` and any `weights=`."""
    source, _, attribute = name.rpartition(":")
    try:
        if source.endswith(".py"):
            factory = runpy.run_path(str(expand_path(source))).get(attribute)
        else:
            factory = getattr(pkgutil.resolve_name(f"{source}:"), attribute, None)
    except (ImportError, OSError, ValueError) as error:
        raise UsageError(
            f"The encoder {name} cannot be imported ({error}). Give an installed module or a "
            ".py file, as in my_encoder.py:MyEncoder."
        ) from error
    if not callable(factory):
        raise UsageError(f"{source} has no class or function {attribute}. Check the name.")
    options = {"device": device} | ({} if weights is None else {"weights": weights})
    try:
        inspect.signature(factory).bind(**options)
    except TypeError as error:
        raise UsageError(f"{name} must take just {', '.join(options)} ({error}).") from None
    encoder = factory(**options)
    if not isinstance(encoder, Encoder) or not hasattr(encoder, "identity"):
        raise UsageError(f"{name} must give an Encoder that has called Encoder.__init__.")
    return encoder
