"""The two kinds of retrieval model, a trained run and CLAP, behind one interface."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from aac_datasets.backends.agreement import check_against_cpu
from aac_datasets.backends.device import copy_to_device, exact_float32
from aac_datasets.base.config import apply_overrides
from aac_datasets.base.errors import DataError, MissingDataError
from aac_datasets.encoders import Encoder, EncoderIdentity, load_encoder
from aac_datasets.encoders.clap import ClapTextEncoder, pool_joint_vectors
from aac_datasets.encoders.hub import HUB_PREFIX
from aac_datasets.encoders.identity import hash_tensors
from aac_datasets.encoders.sentence import SentenceEncoder
from aac_datasets.recipes.encoder import EncoderReference
from aac_datasets.recipes.snapshots import find_encoder_snapshot, read_model_weights
from aac_datasets.retrieval.network import Architecture, DualEncoder
from aac_datasets.retrieval.texts import TEXTS_PER_BATCH
from aac_datasets.retrieval.vectors import ClipVectors
from aac_datasets.training.checkpoints import (
    get_trainable_state,
    load_trainable_state,
    read_weights,
)
from aac_datasets.training.run_directory import RUN_FILE, RunFolder

RUN_KIND = "retrieval"
BANK_FILE = "query_bank.safetensors"
TEXT_MODEL_DIRECTORY = "text_model"  # the snapshot of a local sentence model
TOKENIZER_FILE = "query_tokenizer.json"  # optional; see `SentenceEncoder.export_tokenizer`
TEXT_MODEL_FACT = "text_model_hash"

_FRAMES_PER_BATCH, _CLIPS_PER_BATCH = 2**13, 1024


class RetrievalModel(ABC):
    """Maps clips and texts to vectors. All results are on the CPU.

    Attributes:
        dim: Size of a vector.
        identity: That of the audio encoder, whose frames `embed_clips` takes.
    """

    dim: int
    identity: EncoderIdentity

    @property
    @abstractmethod
    def encoder(self) -> Encoder:
        """The audio encoder."""

    @property
    @abstractmethod
    def digest(self) -> str:
        """A hash of everything on which the vectors of a clip depend."""

    @abstractmethod
    def embed_clips(self, clips: Sequence[Tensor]) -> ClipVectors:
        """Embed one batch of (frames, channels) tensors."""

    @abstractmethod
    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        """Return the (texts, dim) unit vectors of one or more `texts`."""

    def embed_stream(self, clips: Iterable[Tensor]) -> ClipVectors:
        """Like `embed_clips`, for one or more clips of any total size."""
        batches = iter_frame_batches(enumerate(clips))
        return ClipVectors.concatenate([self.embed_clips(batch) for _, batch in batches])


class TrainedModel(RetrievalModel):
    """A `DualEncoder` in evaluation mode.

    Args:
        network: The network.
        reference: Its audio encoder.
        bank: (queries, dim) vectors of training captions. If there are none, offsets are 0.
    """

    def __init__(self, network: DualEncoder, reference: EncoderReference, bank: Tensor) -> None:
        self.network, self.reference, self.bank = network, reference, bank.to(network.device)
        self.dim, self.identity = network.dim, reference.identity

    @classmethod
    def from_run(cls, run: RunFolder, reference_root: Path, device: torch.device) -> Self:
        """Load the finished `run`. Its encoder's weights are looked up under `reference_root`."""
        weights, source = read_model_weights(run), str(run.path / RUN_FILE)
        try:
            architecture = apply_overrides(Architecture(), run.settings["model"], source)
            identity = EncoderIdentity.from_dict(run.facts["encoder"])
            expected_hash = run.facts[TEXT_MODEL_FACT]
        except (KeyError, TypeError) as error:
            raise DataError(f"{source} has been edited ({error!r}). Restore it.") from None
        if not (run.path / BANK_FILE).exists():
            raise MissingDataError(f"{run.path} has no {BANK_FILE}. Run its command again.")
        snapshot = run.path / TEXT_MODEL_DIRECTORY
        text_model = str(snapshot) if snapshot.is_dir() else architecture.text_model
        text_encoder = SentenceEncoder.load_for_inference(
            text_model, architecture.tuned_layers, run.path / TOKENIZER_FILE, expected_hash
        )
        if text_encoder is None:
            raise DataError(
                f"The text model {text_model} has changed since {run.path} was trained. "
                "Restore its weights, or train again."
            )
        with torch.random.fork_rng(devices=[]):
            network = DualEncoder(architecture, identity.dim, text_encoder)
        load_trainable_state(network, weights, run.weights_path)
        reference = EncoderReference(identity, reference_root, *find_encoder_snapshot(run))
        bank = read_weights(run.path / BANK_FILE)[0]["vectors"]
        _check_device(network.to(device).eval(), identity.dim)
        return cls(network, reference, bank)

    @cached_property
    def encoder(self) -> Encoder:
        return self.reference.load(self.network.device)

    @cached_property
    def digest(self) -> str:
        tensors = get_trainable_state(self.network) | {"bank": self.bank}
        return _compute_digest(self.identity, hash_tensors(tensors))

    def embed_clips(self, clips: Sequence[Tensor]) -> ClipVectors:
        network, lengths = self.network, torch.tensor([len(clip) for clip in clips])
        with torch.no_grad(), exact_float32(network.device):
            frames = copy_to_device(torch.cat(list(clips)).float(), network.device)
            vectors = network.embed_audio(frames, lengths)
            return ClipVectors(vectors.cpu(), network.compute_offsets(vectors, self.bank).cpu())

    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        network, rows = self.network, {text: row for row, text in enumerate(dict.fromkeys(texts))}
        token_ids, parts = network.text_encoder.tokenize(list(rows)), []
        with torch.no_grad(), exact_float32(network.device):
            for start in range(0, len(rows), TEXTS_PER_BATCH):
                features = network.compute_text_features(token_ids[start : start + TEXTS_PER_BATCH])
                parts.append(network.embed_text(features).cpu())
        return torch.cat(parts)[[rows[text] for text in texts]]


class ClapModel(RetrievalModel):
    """The CLAP model `name`, a Hub id or a directory, on `device`. Offsets are 0."""

    def __init__(self, name: str, device: torch.device) -> None:
        self._text_encoder = ClapTextEncoder(name, device)
        self._encoder = load_encoder(f"{HUB_PREFIX}{name},frames=joint", device=device)
        self.dim, self.identity = self._text_encoder.dim, self._encoder.identity

    @property
    def encoder(self) -> Encoder:
        return self._encoder

    @property
    def digest(self) -> str:
        return _compute_digest(self.identity, "clap")

    def embed_clips(self, clips: Sequence[Tensor]) -> ClipVectors:
        vectors = torch.stack([pool_joint_vectors(clip.cpu().float()) for clip in clips])
        return ClipVectors(vectors, torch.zeros(len(clips)))

    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        return self._text_encoder.embed_texts(texts)


def _check_device(network: DualEncoder, channel_count: int) -> None:
    """Raise `DeviceMismatchError` unless the network's device computes what the CPU does."""

    def embed_examples() -> list[Tensor]:
        steps = torch.arange(4.0 * channel_count, device=network.device)
        features = network.compute_text_features(network.text_encoder.tokenize(["a dog barks"]))
        frames = steps.sin().view(4, -1) * network.frame_std + network.frame_mean
        return [network.embed_audio(frames, torch.tensor([1, 3])), network.embed_text(features)]

    check_against_cpu(embed_examples, network, network.device, "search")


def _compute_digest(identity: EncoderIdentity, weights_hash: str) -> str:
    fields = identity.name, identity.weights_hash, dict(identity.front_end), weights_hash
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def iter_frame_batches(
    clips: Iterable[tuple[int, Tensor]],
) -> Iterator[tuple[list[int], list[Tensor]]]:
    """Group consecutive pairs of an index and frames, into batches of a bounded size."""
    batch, frame_count = {}, 0
    for index, frames in clips:
        batch[index] = frames
        frame_count += len(frames)
        if frame_count >= _FRAMES_PER_BATCH or len(batch) == _CLIPS_PER_BATCH:
            yield list(batch), list(batch.values())
            batch, frame_count = {}, 0
    if batch:
        yield list(batch), list(batch.values())
