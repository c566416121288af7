"""Export a run's model alone, for other people to load.

Every exported file is rebuilt from selected values. None is copied from the run.
"""

import json
import logging
import re
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save

from aac_datasets.base.environment import PathLike, expand_path
from aac_datasets.base.errors import UsageError
from aac_datasets.captioner.export_format import (
    ENCODER_CONFIG_FILES,
    is_export,
    is_local_encoder_name,
    remove_unsafe_keys,
    validate_export,
    write_manifest,
)
from aac_datasets.captioner.model import RUN_KIND, Model, load_network
from aac_datasets.captioner.model_card import EncoderSummary, render_model_card
from aac_datasets.captioner.provenance import read_provenance
from aac_datasets.captioner.saving import stage_directory, write_model_files
from aac_datasets.captioner.vocabulary import SPECIAL_TOKENS, Vocabulary, format_task_token
from aac_datasets.encoders import EncoderIdentity
from aac_datasets.encoders.checkpoints import read_tensors
from aac_datasets.encoders.fusion import fuse_identities
from aac_datasets.encoders.hub import HUB_PREFIX
from aac_datasets.encoders.loading import get_encoder_flags
from aac_datasets.recipes.snapshots import (
    PRETRAINED_FACT,
    SNAPSHOT_DIRECTORY,
    SNAPSHOT_FILE,
    list_hub_weight_files,
    list_snapshot_directories,
    split_encoder_name,
)
from aac_datasets.training.checkpoints import read_weights, write_weights
from aac_datasets.training.parameters import ENCODER_SIZE_FACT, read_parameter_counts
from aac_datasets.training.run_directory import WEIGHTS_FILE, RunFolder, read_json, write_json

log = logging.getLogger(__name__)

_CARD_FILE = "README.md"
_TOKEN_TENSORS = ("emb_layer.weight", "classifier.weight", "classifier.bias")  # a row per token
_LOCAL_PATH = re.compile(r'"(?:~|\.{1,2}|[A-Za-z]:|hf:)?(?:/|\\\\)[^"]+"')  # in JSON text
_WHISPER_ENCODER_KEY = re.compile(r"(model\.)?encoder\.")


def export_model(run: PathLike, out: PathLike) -> Path:
    """Write the model of a run, with a model card, and return the output directory.

    The export has no captions, predictions, clip names or local paths. It does have the task
    names, and the words of the training captions in sorted order. A reranker also lists the
    phrases of up to four words that occur in the captions of at least four clips.

    Args:
        run: The directory of a finished captioner run.
        out: The output directory. It must be absent, or hold only hidden files such as `.git`.
    """
    source, output_directory = RunFolder.open(run, RUN_KIND), expand_path(out)
    if is_export(source.path):
        raise UsageError(f"{source.path} is already an export. Copy the directory instead.")
    model, provenance = _sort_vocabulary(Model.from_run(source)), read_provenance(source)
    public_model = replace(model, encoder=_remove_local_paths(model.encoder))
    with stage_directory(output_directory) as directory:
        write_model_files(public_model, directory)
        encoder = _export_encoder(source, model.encoder, public_model.encoder, directory)
        card = render_model_card(public_model, encoder, provenance)
        (directory / _CARD_FILE).write_text(card, encoding="utf-8")
        write_manifest(directory, provenance.trained_on)
        validate_export(directory)
    if encoder.required_option:
        log.warning(
            "The encoder %s is not in the export. Its users must give --%s.",
            public_model.encoder.name,
            encoder.required_option,
        )
    return output_directory


def _sort_vocabulary(model: Model) -> Model:
    """Renumber the words in sorted order. In order of first occurrence, they spell captions."""
    vocabulary, network = model.vocabulary, model.network
    task_tokens = list(map(format_task_token, vocabulary.tasks))
    words = sorted(set(vocabulary.tokens) - {*SPECIAL_TOKENS, *task_tokens})
    tokens = [*SPECIAL_TOKENS, *words, *task_tokens]
    old_ids = {token: token_id for token_id, token in enumerate(vocabulary.tokens)}
    order, state = torch.tensor([old_ids[token] for token in tokens]), network.state_dict()
    for name in _TOKEN_TENSORS:
        state[f"decoder.{name}"] = state[f"decoder.{name}"][order]
    return replace(
        model,
        network=load_network(state, network.architecture, network.input_dim, len(tokens), "export"),
        vocabulary=Vocabulary.from_json(vocabulary.to_json() | {"tokens": tokens}),
    )


def _remove_local_paths(identity: EncoderIdentity) -> EncoderIdentity:
    """Rename an encoder that is named after a path. Its other fields cannot be changed."""
    if identity.parts:
        return fuse_identities([_remove_local_paths(part) for part in identity.parts])
    base_name, options = split_encoder_name(identity.name)
    if is_local_encoder_name(base_name):
        identity = replace(identity, name=f"local-encoder{options}")
    if match := _LOCAL_PATH.search(json.dumps(identity.to_dict())):
        raise UsageError(
            f"The identity of the encoder contains the local path {match[0]}, which an export "
            "would publish. Remove it from the encoder's `architecture`, `settings` and "
            "`training_data`, and train again."
        )
    return identity


def _export_encoder(
    run: RunFolder, identity: EncoderIdentity, public_identity: EncoderIdentity, directory: Path
) -> EncoderSummary:
    """Write the weights of each local encoder into `directory`, if they can be found."""
    summaries = list(
        map(
            _export_part,
            list_snapshot_directories(run.path, identity),
            identity.parts or [identity],
            public_identity.parts or [public_identity],
            list_snapshot_directories(directory, identity),
        )
    )
    counts = read_parameter_counts(run)
    parameter_count = run.facts.get(ENCODER_SIZE_FACT, counts and counts.frozen_encoder)
    if parameter_count is None and not identity.parts:
        parameter_count = summaries[0].parameter_count
    return EncoderSummary(
        parameter_count,
        any(summary.is_included for summary in summaries),
        next(filter(None, (summary.required_option for summary in summaries)), None),
        PRETRAINED_FACT in run.facts,
    )


def _export_part(
    run_directory: Path,
    identity: EncoderIdentity,
    public_identity: EncoderIdentity,
    directory: Path,
) -> EncoderSummary:
    base_name = split_encoder_name(identity.name)[0]
    if (run_directory / SNAPSHOT_FILE).is_file():
        write_weights(directory / SNAPSHOT_FILE, read_weights(run_directory / SNAPSHOT_FILE)[0])
        return EncoderSummary(None, True, None)
    candidates = [run_directory / SNAPSHOT_DIRECTORY]
    if base_name.startswith(HUB_PREFIX) and is_local_encoder_name(base_name):
        candidates.append(Path(base_name.removeprefix(HUB_PREFIX)))
    if source := next(filter(list_hub_weight_files, candidates), None):
        value_count = _export_hub_directory(source, directory / SNAPSHOT_DIRECTORY)
        return EncoderSummary(value_count, True, None)
    flags = get_encoder_flags(public_identity)  # has a <placeholder> for each local file
    option = "weights" if "--weights" in flags else "encoder" if flags[1][0] == "<" else None
    return EncoderSummary(None, False, option)


def _export_hub_directory(source: Path, destination: Path) -> int:
    """Write a transformers model's encoder as one safetensors file. Return its value count."""
    for name in ENCODER_CONFIG_FILES:
        if (source / name).is_file():
            write_json(destination / name, remove_unsafe_keys(read_json(source / name)))
    paths = list_hub_weight_files(source)
    tensors = {key: tensor for path in paths for key, tensor in read_tensors(path).items()}
    if read_json(source / "config.json").get("model_type") == "whisper":
        encoder_tensors = {key: t for key, t in tensors.items() if _WHISPER_ENCODER_KEY.match(key)}
        tensors = encoder_tensors or tensors
    tensors = {key: tensor.contiguous().clone() for key, tensor in tensors.items()}  # untied
    (destination / WEIGHTS_FILE).write_bytes(save(tensors, {"format": "pt"}))
    return sum(tensor.numel() for tensor in tensors.values())
