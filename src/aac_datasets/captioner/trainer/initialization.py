"""The model that training starts from, new or given by `init`."""

import copy
import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from aac_datasets.captioner.model import VOCABULARY_FILE, LoadedModel, Model, load_network
from aac_datasets.captioner.network import Network
from aac_datasets.captioner.trainer.data import TrainingData
from aac_datasets.captioner.trainer.recipe import Recipe
from aac_datasets.captioner.vocabulary import Vocabulary
from aac_datasets.metrics.tokenization import describe_splitting, detect_unspaced_scripts
from aac_datasets.recipes.encoder import EmbeddingSource, resolve_identity
from aac_datasets.recipes.frames import compute_channel_statistics
from aac_datasets.training.errors import check_model_fits_in_memory
from aac_datasets.training.run_directory import is_run_directory, read_json
from aac_datasets.training.trainer import fork_seeded_rng

log = logging.getLogger(__name__)


def build_model(
    recipe: Recipe,
    data: TrainingData,
    source: EmbeddingSource,
    init: LoadedModel | None,
    character_scripts: Sequence[str],
) -> Model:
    """Return a seeded new model, or a copy of `init` extended by the new tokens and tasks.

    Args:
        recipe: Gives the seed, the layer sizes and whether to standardize the frames.
        data: Its training sets give the vocabulary and the encoder's identity.
        source: The encoder that computed the frames.
        init: The model to fine-tune, or None.
        character_scripts: The Unicode scripts that are tokenized by character.
    """
    captions = [text for clip_set in data.train for texts in clip_set.captions for text in texts]
    encoder = resolve_identity(data, source, init.encoder_reference if init else None)
    with fork_seeded_rng(recipe.seed):
        if init is None:
            vocabulary = Vocabulary.from_captions(captions, data.tasks.names, character_scripts)
            network = Network(recipe.model, encoder.dim, len(vocabulary))
            if recipe.standardize:
                network.standardize_input(*compute_channel_statistics(data.train))
        else:
            parent = init.model
            weights = copy.deepcopy(parent.network.state_dict())
            vocabulary_size = len(parent.vocabulary)
            network = load_network(weights, recipe.model, encoder.dim, vocabulary_size, "--init")
            child = replace(parent, network=network)
            vocabulary = child.extend(captions, data.tasks.names, character_scripts).vocabulary
    return Model(network, vocabulary, encoder, recipe.search, data.tasks.default)


def check_model_size(recipe: Recipe, device: torch.device) -> None:
    """Raise `OutOfMemoryError` if the layers of `recipe.model` cannot be trained on `device`."""
    with torch.device("meta"):
        network = Network(recipe.model, input_dim=1, vocabulary_size=1)
    check_model_fits_in_memory(
        sum(parameter.numel() for parameter in network.parameters()),
        device,
        "Lower model.width, model.layers or model.feedforward.",
    )


def choose_character_scripts(
    captions: Iterable[str], init: LoadedModel | None, run_directory: Path
) -> tuple[str, ...]:
    """Return the scripts without spaces, such as Chinese, that get a token per character.

    Args:
        captions: Of the training sets.
        init: The model to tune, whose character scripts are inherited.
        run_directory: If it holds a run, the scripts of that run's vocabulary are returned.
    """
    if is_run_directory(run_directory) and (run_directory / VOCABULARY_FILE).is_file():
        return tuple(read_json(run_directory / VOCABULARY_FILE).get("character_scripts", ()))
    inherited = init.model.vocabulary.character_scripts if init else ()
    scripts = tuple(dict.fromkeys([*inherited, *detect_unspaced_scripts(captions)]))
    if scripts:
        log.info("Caption tokens: %s.", describe_splitting(scripts))
    return scripts
