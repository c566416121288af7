"""Models that score keywords from an image's features: CLIP with a prompt, or a trained tagger."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from aac_datasets.backends.agreement import check_against_cpu
from aac_datasets.backends.device import copy_to_device, exact_float32
from aac_datasets.base.config import apply_overrides
from aac_datasets.base.environment import PathLike, expand_path
from aac_datasets.base.errors import DataError, UsageError, format_names
from aac_datasets.encoders import Encoder, EncoderIdentity, load_encoder
from aac_datasets.encoders.hub import HUB_PREFIX
from aac_datasets.encoders.images import ClipImageEncoder
from aac_datasets.recipes.encoder import EncoderReference
from aac_datasets.recipes.snapshots import find_encoder_snapshot
from aac_datasets.training import RunFolder
from aac_datasets.training.checkpoints import load_trainable_state, read_weights
from aac_datasets.training.parameters import read_parameter_counts
from aac_datasets.training.run_directory import RUN_FILE
from aac_datasets.vision.keywords.labels import split_words
from aac_datasets.vision.keywords.network import Tagger, TaggerConfig

RUN_KIND = "keywords"
PROMPTS = {"word": "{keyword}", "photo of": "this is a photo of {keyword}"}

_BATCH_SIZE = 64


@dataclass(frozen=True)
class Scorer:
    """`score` maps (images, frames, dim) features of `encoder` to (images, keywords)."""

    name: str
    encoder: Encoder
    score: Callable[[Tensor], Tensor]
    parameter_count: int | None


@torch.no_grad()
def score_features(
    score: Callable[[Tensor], Tensor], features: Iterable[Tensor], device: torch.device
) -> NDArray[np.float32]:
    """Apply `score` on `device`, in batches, to each image's (frames, dim) `features`."""
    iterator, parts = iter(features), []
    with exact_float32(device):
        while batch := list(islice(iterator, _BATCH_SIZE)):
            parts.append(score(copy_to_device(torch.stack(batch), device)).cpu())
    return torch.cat(parts).numpy()


def open_run(model: PathLike) -> RunFolder | None:
    """Return the run that `model` names, or None for `hf:ID` or a directory of transformers."""
    path = expand_path(model)
    if str(model).startswith(HUB_PREFIX) or (path / "config.json").exists():
        return None
    if not path.exists():
        raise UsageError(f"There is no directory {model}. Give a run, or hf:ID for a CLIP model.")
    return RunFolder.open(path, RUN_KIND)


def resolve_prompt(prompt: str) -> str:
    """Return the template that `prompt` names or is."""
    template = PROMPTS.get(re.sub("[-_]", " ", prompt.lower()), prompt)
    if "{keyword}" not in template:
        raise UsageError(
            f"The prompt {prompt!r} has no {{keyword}}. Give {format_names(PROMPTS)} or a template "
            "such as 'a drawing of {keyword}'."
        )
    return template


def load_zero_shot_scorers(
    model: PathLike, keywords: Sequence[str], prompts: Sequence[str], device: torch.device
) -> list[Scorer]:
    """Return, for each prompt, the cosine between CLIP's embeddings of image and text."""
    name = str(model).removeprefix(HUB_PREFIX)
    encoder = load_encoder(HUB_PREFIX + name, device=device)
    if not isinstance(encoder, ClipImageEncoder):
        raise UsageError(f"{name} is not a CLIP model. Give one, or a run of `keywords train`.")

    def create_scorer(prompt: str) -> Scorer:
        texts = [resolve_prompt(prompt).replace("{keyword}", keyword) for keyword in keywords]
        vectors = functional.normalize(encoder.embed_texts(texts), dim=-1).to(device)
        return Scorer(
            f"{name}, {prompt}",
            encoder,
            lambda features: functional.normalize(features[:, 0], dim=-1) @ vectors.T,
            encoder.total_parameter_count,
        )

    return list(map(create_scorer, prompts))


def load_tagger_scorer(run: RunFolder, keywords: Sequence[str], device: torch.device) -> Scorer:
    """Return the probability, by the tagger of `run`, that a caption contains each keyword."""
    try:
        learned, cell_count = run.settings["keywords"], run.facts["cell_count"]
        config = apply_overrides(TaggerConfig(), run.settings["model"], str(run.path / RUN_FILE))
        identity = EncoderIdentity.from_dict(run.facts["encoder"])
    except (KeyError, TypeError) as error:
        raise DataError(f"{run.path / RUN_FILE} is damaged ({error!r}). Restore it.") from None
    columns = {split_words(keyword): index for index, keyword in enumerate(learned)}
    if unknown := [keyword for keyword in keywords if split_words(keyword) not in columns]:
        raise UsageError(
            f"{run.path} was not trained for {format_names(unknown)}. Train a tagger with these "
            "--keywords, or use a CLIP model, which takes any."
        )
    with torch.random.fork_rng([]):
        tagger: nn.Module = Tagger(config, cell_count, identity.dim, len(learned))
    load_trainable_state(tagger, read_weights(run.weights_path)[0], run.weights_path)
    tagger.to(device).eval()
    shape, generator = (2, cell_count, identity.dim), torch.Generator().manual_seed(0)
    probe = torch.rand(shape, generator=generator).to(device)
    check_against_cpu(lambda: tagger(probe), tagger, device, "tagging")
    indices = torch.tensor([columns[split_words(keyword)] for keyword in keywords], device=device)
    counts = read_parameter_counts(run)
    return Scorer(
        str(run.path),
        EncoderReference(identity, Path(), *find_encoder_snapshot(run)).load(device),
        lambda features: tagger(features).sigmoid().index_select(1, indices),
        counts.total if counts else None,
    )
