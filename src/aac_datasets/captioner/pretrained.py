"""Download and load the two published captioners: CoNeTTE and the DCASE 2024 baseline."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from aac_datasets.base.environment import PathLike
from aac_datasets.base.errors import DataError, UsageError
from aac_datasets.base.manifests import RemoteFile, load_manifest
from aac_datasets.captioner.model import LoadedModel, Model, load_network
from aac_datasets.captioner.network import Architecture
from aac_datasets.captioner.search import Search
from aac_datasets.captioner.vocabulary import Vocabulary, format_task_token
from aac_datasets.encoders import load_encoder
from aac_datasets.encoders.checkpoints import read_tensors
from aac_datasets.fetch.weights import download_weights
from aac_datasets.metrics.tokenization import STOP_WORDS

_DCASE_ENCODER = "convnext-dcase2024"
_CONETTE_TRAINING_SPECS: tuple[str, ...] = (
    "clotho:dev",
    "audiocaps:train",
    "audiocaps:train_fixed",
    "macs:full",
)
_CONETTE_TRAINING_SPECS += (
    "wavcaps:audioset",
    "wavcaps:bbc",
    "wavcaps:freesound",
    "wavcaps:soundbible",
)
# Maps setting names to the keys of CoNeTTE's config.json.
_ARCHITECTURE_KEYS = {"width": "d_model", "heads": "nhead", "layers": "num_decoder_layers"}
_ARCHITECTURE_KEYS |= {"feedforward": "dim_feedforward"}
_SEARCH_KEYS = {"beam": "beam_size", "min_tokens": "min_pred_size", "max_tokens": "max_pred_size"}


def load_conette(root: Path) -> LoadedModel:
    """Load CoNeTTE from `<root>/weights/conette`. Its checkpoint includes the encoder."""
    weights_path, config_path = _download_files("conette", root)
    tensors = read_tensors(weights_path)
    state, encoder = (
        _select_prefix("model.", tensors),
        _select_prefix("preprocessor.encoder.", tensors),
    )
    with _parse_json(config_path) as config:
        # The stored tokenizer may or may not include the task tokens; the weights give their ids.
        task_ids = zip(config["task_names"], state["task_id_to_token_id"].tolist(), strict=True)
        task_tokens = {token_id: format_task_token(task) for task, token_id in task_ids}
        tokens = _sort_tokens(config["tokenizer_state"]["tokenizer"]["stoi"], task_tokens)
        vocabulary = _build_vocabulary(tokens, state)
        architecture = Architecture(**_translate_config(config, _ARCHITECTURE_KEYS))
        search = Search(**_translate_config(config, _SEARCH_KEYS))
    identity = load_encoder(weights=encoder, training_data="AS-AC", device="cpu").identity
    network = load_network(
        _select_network_state(state), architecture, identity.dim, len(tokens), weights_path
    )
    model = Model(network, vocabulary, identity, search, "clotho")
    return LoadedModel(model, root, "convnext", encoder, trained_on=_CONETTE_TRAINING_SPECS)


def load_dcase2024(root: Path, encoder_weights: PathLike | None = None) -> LoadedModel:
    """Load the DCASE 2024 baseline from `<root>/weights/dcase2024`.

    `encoder_weights` is a local copy of its encoder's published checkpoint.
    """
    weights_path, tokenizer_path = _download_files("dcase2024", root)
    state = read_tensors(weights_path)
    with _parse_json(tokenizer_path) as tokenizer:
        vocabulary = _build_vocabulary(_sort_tokens(tokenizer["model"]["vocab"]), state)
    encoder = load_encoder(_DCASE_ENCODER, weights=encoder_weights, root=root, device="cpu")
    if encoder.identity.name != _DCASE_ENCODER:
        raise DataError(
            f"{encoder_weights} is not the published file of {_DCASE_ENCODER}, the encoder that "
            "dcase2024 was trained with. Give that file, or leave out --weights."
        )
    dim, vocabulary_size = encoder.identity.dim, len(vocabulary)
    network = load_network(
        _select_network_state(state), Architecture(), dim, vocabulary_size, weights_path
    )
    model = Model(network, vocabulary, encoder.identity)
    return LoadedModel(model, root, _DCASE_ENCODER, trained_on=("clotho:dev",))


def _download_files(name: str, root: Path) -> Iterator[Path]:
    """Yield the paths of the weights and the vocabulary in `<root>/weights/<name>`."""
    for role in ("weights", "vocabulary"):
        entry = load_manifest("captioners").get(name, {}).get(role, {})
        if not (entry.get("url") and entry.get("checksum")):
            raise UsageError(f"captioners.toml gives no url and checksum in [{name}.{role}].")
        remote = RemoteFile.from_entry(entry)
        yield download_weights(remote, root / "weights" / name, f"the model {name!r}")


@contextmanager
def _parse_json(path: Path) -> Iterator[Any]:
    """Yield the content of `path`. A lookup or type error in the block becomes DataError."""
    try:
        yield json.loads(path.read_bytes())
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise DataError(
            f"The files in {path.parent} do not have the expected format ({error!r}). "
            "Check their entries in captioners.toml."
        ) from error


def _translate_config(config: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    return {name: config[key] for name, key in names.items() if key in config}


def _select_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)}


def _select_network_state(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        key: tensor
        for key, tensor in state.items()
        if key.startswith(("projection.", "decoder.")) and not key.endswith("pos_embedding")
    }


def _sort_tokens(ids: Mapping[str, int], overrides: Mapping[int, str] | None = None) -> list[str]:
    tokens = {token_id: token for token, token_id in ids.items()} | dict(overrides or {})
    if len(tokens) < len(ids):
        raise ValueError("two tokens have the same id")
    return [tokens[token_id] for token_id in range(len(tokens))]


def _build_vocabulary(tokens: list[str], state: Mapping[str, Tensor]) -> Vocabulary:
    if "forbid_rep_mask" not in state:
        return Vocabulary(tokens, STOP_WORDS)
    token_flags = zip(tokens, state["forbid_rep_mask"].tolist(), strict=True)
    return Vocabulary(tokens, {token for token, is_banned in token_flags if not is_banned})
