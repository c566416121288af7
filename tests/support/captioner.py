"""Captioners with synthetic weights, and a reference implementation in plain PyTorch."""

import csv
import json
import math
import tomllib
from dataclasses import asdict
from functools import cache

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from aac_datasets.base.files import compute_checksum
from aac_datasets.base.manifests import get_manifest_directory
from aac_datasets.captioner import Architecture, Network, Search, Vocabulary
from aac_datasets.captioner.model import RUN_KIND, VOCABULARY_FILE, load_network
from aac_datasets.captioner.vocabulary import SPECIAL_TOKENS, format_task_token
from aac_datasets.training import Ranks, start_run
from aac_datasets.training.checkpoints import write_weights
from aac_datasets.training.run_directory import OUTCOME_FILE
from aac_datasets.training.trainer import fork_seeded_rng
from tests.support.golden import (
    GOLDEN_DIRECTORY,
    create_convnext_state,
    generate_tensor,
    load_golden,
)

WORDS = "rain wind dog bird car door bell falls barks sings a the is in and of on as while by loud"
TASKS = ["clotho", "audiocaps", "macs"]
TASKS += [f"wavcaps_{s}" for s in ("audioset_sl", "bbc_sound_effects", "freesound", "soundbible")]
GOLDEN_TOKENS = [*SPECIAL_TOKENS, *WORDS.split(), *map(format_task_token, TASKS)]
GOLDEN_REPEATABLE = range(4, 12)  # differs from the stop words, to detect a stored mask
SMALL = Architecture(16, 2, 2, 32)


def pack_clips(clips):
    return torch.cat(clips), torch.tensor([len(clip) for clip in clips])


def make_small_network(vocabulary_size, eos_bias):
    """Return a network for frames of 8 channels, whose tokens depend on the frames."""
    torch.manual_seed(vocabulary_size)
    network = Network(SMALL, 8, vocabulary_size)
    with torch.no_grad():
        network.decoder.emb_layer.weight /= 4
        network.decoder.classifier.weight *= 3
        network.decoder.classifier.bias[2] = eos_bias
    return network


def make_decoder_state(vocabulary_size=32):
    """Return synthetic values for CoNeTTE's trained `model.*` tensors, without that prefix."""
    return dict(_build_decoder_state(vocabulary_size))


@cache
def _build_decoder_state(vocabulary_size):
    state = {}
    with (GOLDEN_DIRECTORY / "conette_state.tsv").open() as file:
        for row in csv.DictReader(file, delimiter="\t"):
            key = row["key"]
            if key.startswith("model.") and key.endswith(("weight", "bias")):
                shape = [
                    int(n) for n in row["shape"].replace("19788", str(vocabulary_size)).split(",")
                ]
                factor = 0.25 if key.endswith(("out_proj.weight", "linear2.weight")) else 1
                factor = 2 if key.endswith("classifier.weight") else factor
                state[key.removeprefix("model.")] = generate_tensor(key, shape, "golden") * factor
    state["decoder.classifier.bias"][2] = 2.0
    return state


def load_golden_network(vocabulary_size=32):
    state = {name: tensor.clone() for name, tensor in make_decoder_state(vocabulary_size).items()}
    return load_network(state, Architecture(), 768, vocabulary_size, "the golden weights")


def get_golden_caption(task):
    """Return the golden model's caption of the 1.3 s waveform for `task`."""
    beams = {
        name: array[1, TASKS.index(task)]
        for name, array in load_golden("decoder").items()
        if "beam3_" in name
    }
    best = beams["beam3_tokens"][beams["beam3_scores"].argmax()]
    return " ".join(GOLDEN_TOKENS[token_id] for token_id in best if 4 <= token_id < 25)


def compute_sinusoids(length, width, device=None):
    frequencies = 1e4 ** (-torch.arange(0, width, 2, device=device) / width)
    angles = torch.arange(length, device=device)[:, None] * frequencies
    return torch.stack([angles.sin(), angles.cos()], 2).flatten(1)


class PaddedCaptioner(nn.Module):
    """`Network` built from PyTorch's layers, on padded batches, with the same state dict."""

    def __init__(self, architecture, input_dim, vocabulary_size):
        super().__init__()
        self.projection = nn.Sequential(
            nn.Dropout(architecture.projection_dropout),
            nn.Identity(),
            nn.Linear(input_dim, architecture.width),
            nn.ReLU(),
            nn.Dropout(architecture.projection_dropout),
        )
        layer = nn.TransformerDecoderLayer(
            architecture.width,
            architecture.heads,
            architecture.feedforward,
            architecture.dropout,
            "gelu",
            batch_first=True,
        )
        self.decoder = nn.TransformerDecoder(layer, architecture.layers)
        self.decoder.emb_layer = nn.Embedding(vocabulary_size, architecture.width, padding_idx=0)
        self.decoder.classifier = nn.Linear(architecture.width, vocabulary_size)
        self.dropout = nn.Dropout(architecture.dropout)

    def forward(self, frames, lengths, tokens, mixup=None):
        """Return the logits for padded (clips, frames, dim) `frames` and an optional `Mixup`."""
        embedded = self.decoder.emb_layer(tokens)
        if mixup:
            weights = mixup.weights[:, None, None]
            frames = weights * frames + (1 - weights) * frames[mixup.permutation]
            embedded = weights * embedded + (1 - weights) * embedded[mixup.permutation]
            lengths = torch.maximum(lengths, lengths[mixup.permutation])
        return self.decoder.classifier(self.decode(embedded, self.projection(frames), lengths))

    def decode(self, embedded, memory, lengths):
        """Return the (clips, steps, width) output of the last layer."""
        (_, steps, width), device = embedded.shape, embedded.device
        return self.decoder(
            self.dropout(embedded * math.sqrt(width) + compute_sinusoids(steps, width, device)),
            memory,
            tgt_mask=torch.ones(steps, steps, dtype=torch.bool, device=device).triu(1),
            tgt_is_causal=True,
            memory_key_padding_mask=torch.arange(memory.shape[1], device=device)
            >= lengths[:, None],
        )

    def loss(self, frames, lengths, tokens, smoothing=0.0, mixup=None):
        logits = self(frames, lengths, tokens[:, :-1], mixup).flatten(0, 1)
        targets = tokens[:, 1:].flatten()
        return cross_entropy(logits, targets, ignore_index=0, label_smoothing=smoothing)


def write_run(directory, identity, tasks=("plain", "wordy"), seed=0, words=WORDS):
    """Write a finished run of a small untrained network, whose captions depend on the audio."""
    vocabulary = Vocabulary.from_captions([words], tasks)
    architecture = Architecture(32, 2, 1, 32)
    with fork_seeded_rng(seed), torch.no_grad():
        network = Network(architecture, identity.dim, len(vocabulary))
        network.decoder.emb_layer.weight /= 2
        network.projection[2].weight *= 8
        network.decoder.classifier.weight *= 4
    settings = {"model": asdict(architecture), "search": asdict(Search(max_tokens=8, ban="all"))}
    facts = {"encoder": identity.to_dict(), "default_task": next(iter(tasks), None)}
    with start_run(directory, RUN_KIND, settings, facts, Ranks(torch.device("cpu"))) as run:
        run.write(VOCABULARY_FILE, vocabulary.to_json())
        run.write(OUTCOME_FILE, {})
        write_weights(run.weights_path, network.state_dict())
    return run


def publish_captioners(publisher, directory, has_task_tokens=True):
    """Serve both published models from the mirror, in their formats, with golden weights."""
    ids = {token: token_id for token_id, token in enumerate(GOLDEN_TOKENS)}
    stoi = {token: n for token, n in ids.items() if has_task_tokens or "<bos_" not in token}
    state = make_decoder_state() | {
        "forbid_rep_mask": ~torch.isin(torch.arange(32), torch.tensor(GOLDEN_REPEATABLE)),
        "decoder.pos_encoding.pos_embedding": compute_sinusoids(5000, 256)[:, None],
    }
    bundle = {f"model.{key}": tensor for key, tensor in state.items()}
    bundle["model.task_id_to_token_id"] = torch.arange(25, 32)
    bundle["_extra_state_"] = torch.zeros(9, dtype=torch.uint8)
    for key, tensor in create_convnext_state().items():
        bundle[f"preprocessor.encoder.{key.replace('gamma', 'scale_layer')}"] = tensor
    config = {"task_names": TASKS, "beam_size": 3, "tokenizer_state": {"tokenizer": {"stoi": stoi}}}
    words = {token.strip("<>") if "_" in token else token: n for token, n in ids.items()}
    contents = {
        "conette": (bundle, config),
        "dcase2024": ({"epoch": 192, "state_dict": state}, {"model": {"vocab": words}}),
    }
    text = (get_manifest_directory() / "captioners.toml").read_text()
    for name, (weights, vocabulary) in contents.items():
        paths = {"weights": directory / f"{name}.bin", "vocabulary": directory / f"{name}.json"}
        if not paths["weights"].exists():
            torch.save(weights, paths["weights"])
        paths["vocabulary"].write_text(json.dumps(vocabulary))
        for role, path in paths.items():
            entry = tomllib.loads(text)[name][role]
            text = text.replace(entry["checksum"], compute_checksum(path, "md5"))
            add = publisher.hub.add_file if name == "conette" else publisher.mirror.add
            add(entry["url"], path)
    (publisher.manifests / "captioners.toml").write_text(text)
