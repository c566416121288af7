"""A trained captioner without its encoder, which maps frame embeddings to text."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor

from aac_datasets.base.config import apply_overrides
from aac_datasets.base.errors import DataError, MissingDataError
from aac_datasets.captioner.generation import CaptionGenerator
from aac_datasets.captioner.network import Architecture, Network
from aac_datasets.captioner.reranker import RERANKER_FILE, RERANKER_SECTION, Reranker
from aac_datasets.captioner.search import Search
from aac_datasets.captioner.vocabulary import Vocabulary
from aac_datasets.encoders import Encoder, EncoderIdentity
from aac_datasets.encoders.checkpoints import validate_state_dict
from aac_datasets.encoders.loading import Weights
from aac_datasets.recipes.encoder import EncoderReference, validate_identity
from aac_datasets.recipes.snapshots import read_model_weights
from aac_datasets.training.run_directory import RUN_FILE, RunFolder

RUN_KIND = "captioner"
VOCABULARY_FILE = "vocabulary.json"
# Names of training data that is not a published corpus.
PRIVATE_DATA, UNRECORDED_DATA = "private data", "unrecorded data"


@dataclass(frozen=True)
class Model:
    """A network with the vocabulary and settings that turn its output into captions.

    Attributes:
        network: The projection and the Transformer decoder.
        vocabulary: Its tokens and tasks.
        encoder: Identity of the encoder whose embeddings it was trained on.
        search: The decoding settings.
        default_task: Task of a clip that has none. None for a model without tasks.
        reranker: Scores the candidates of the decoding `rerank`, if the recipe trained one.
    """

    network: Network
    vocabulary: Vocabulary
    encoder: EncoderIdentity
    search: Search = field(default_factory=Search)
    default_task: str | None = None
    reranker: Reranker | None = None

    @classmethod
    def from_run(cls, run: RunFolder) -> Self:
        """Load the model of the finished `run` onto the CPU."""
        state, source = read_model_weights(run), str(run.path / RUN_FILE)
        try:
            architecture = apply_overrides(Architecture(), run.settings["model"], source)
            search = apply_overrides(Search(), run.settings["search"], source)
            encoder = EncoderIdentity.from_dict(run.facts["encoder"])
            vocabulary = Vocabulary.from_json(run.read(VOCABULARY_FILE))
            vocabulary.start(default_task := run.facts.get("default_task"))  # validates the task
            if not isinstance(encoder.dim, int) or encoder.dim < 1:
                raise ValueError(f"dim is {encoder.dim!r}")
            if not isinstance(encoder.frame_seconds, int | float) or not all(
                isinstance(label, str)
                for each in (encoder, *encoder.parts)
                for label in (each.name, each.training_data)
            ):
                raise ValueError("the encoder's name, training_data or frame_seconds is invalid")
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise DataError(
                f"{source} or {VOCABULARY_FILE} beside it has been edited ({error}). Restore it."
            ) from None
        network = load_network(state, architecture, encoder.dim, len(vocabulary), run.weights_path)
        reranker, path = None, run.path / RERANKER_FILE
        if RERANKER_SECTION in run.settings:
            if not path.exists():
                raise MissingDataError(
                    f"{run.path} has no {RERANKER_FILE}. Run its train command again to finish "
                    "it, or restore all of the model's files from one copy."
                )
            reranker = Reranker.load(path, encoder.dim)
        return cls(network, vocabulary, encoder, search, default_task, reranker)

    def move_to(self, device: torch.device) -> None:
        """Move the network and the reranker to `device`, in place."""
        for module in filter(None, (self.network, self.reranker)):
            module.to(device)

    def validate_encoder(self, identity: EncoderIdentity) -> None:
        """Raise DataError unless `identity` is the model's encoder, at any precision."""
        validate_identity(self.encoder, identity)

    def get_start_id(self, task: str | None = None) -> int:
        """Return the start token of `task`, or of `default_task` if that is None."""
        return self.vocabulary.start(self.default_task if task is None else task)

    def generate_captions(
        self, frames: Tensor, lengths: Tensor, tasks: Iterable[str | None] | None = None
    ) -> list[str]:
        """Return the best caption of each clip.

        Args:
            frames: (total frames, dim), the clips concatenated.
            lengths: (clips,) frame count of each clip.
            tasks: Task of each clip. None selects `default_task`.
        """
        candidates = CaptionGenerator([self], self.search).generate(frames, lengths, tasks)
        return [best.text for best, *_ in candidates]

    def extend(
        self,
        captions: Iterable[str],
        tasks: Sequence[str] = (),
        character_scripts: Sequence[str] | None = None,
    ) -> Self:
        """Return a model with additional tokens, for fine-tuning. See `Vocabulary.extend`.

        The network is shared with this model and is modified in place. The start tokens of new
        tasks, and the plain `<bos>`, are initialized from that of `default_task`.
        """
        vocabulary = self.vocabulary.extend(captions, tasks, character_scripts)
        new_tasks = [task for task in tasks if task not in self.vocabulary.tasks]
        copy_from = {vocabulary.start(task): self.get_start_id() for task in (None, *new_tasks)}
        self.network.extend_vocabulary(len(vocabulary), copy_from)
        return replace(self, vocabulary=vocabulary)


class LoadedModel(NamedTuple):
    """A model, its origin, and the arguments with which `reload_encoder` finds its encoder."""

    model: Model
    root: Path
    encoder: str | None = None
    weights: Weights | None = None
    run: RunFolder | None = None  # None for a pretrained model
    trained_on: tuple[str, ...] = ()  # the training data of a pretrained model or an export

    @property
    def encoder_reference(self) -> EncoderReference:
        return EncoderReference(self.model.encoder, self.root, self.encoder, self.weights)

    def load_encoder(self, device: torch.device) -> Encoder:
        """Load the model's encoder onto `device`."""
        return self.encoder_reference.load(device)


def load_network(
    state: Mapping[str, Tensor],
    architecture: Architecture,
    input_dim: int,
    vocabulary_size: int,
    origin: object,
    advice: str = "Restore all of the model's files from one copy.",
) -> Network:
    """Build a `Network` in evaluation mode from a state dict.

    Args:
        state: The state dict.
        architecture: The layer sizes.
        input_dim: Number of channels of an encoder frame.
        vocabulary_size: Number of tokens, including the special tokens.
        origin: The file or model name, for error messages.

    Raises:
        DataError: A tensor is missing, unexpected, misshapen or not finite. It names `origin`,
            and ends with `advice`.
    """
    with torch.device("meta"):  # skips initialization, so the caller's RNG state is unchanged
        network = Network(architecture, input_dim, vocabulary_size)
        if "input_mean" in state:
            network.input_mean, network.input_std = torch.empty(2, input_dim)
    validate_state_dict(
        state,
        network.state_dict(),
        f"{origin} does not fit its settings and vocabulary",
        advice,
    )
    float_state = {name: tensor.float().contiguous() for name, tensor in state.items()}
    network.load_state_dict(float_state, assign=True)
    return network.eval()
