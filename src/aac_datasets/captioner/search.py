"""The decoding settings, and the token sequences that one network or an ensemble generates."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import torch
from annotated_types import Interval
from torch import Tensor

from aac_datasets.backends.agreement import check_against_cpu
from aac_datasets.backends.device import copy_to_device
from aac_datasets.backends.workload import get_key_value_capacity, get_max_sample_width
from aac_datasets.base.config import Fraction, NonNegativeFloat, NonNegativeInt, apply_overrides
from aac_datasets.base.errors import UsageError
from aac_datasets.captioner.batch import Batch
from aac_datasets.captioner.network import Network
from aac_datasets.captioner.vocabulary import BOS, EOS, UNK
from aac_datasets.nn.decoding import (
    Hypothesis,
    StepFunction,
    StepInput,
    TokenSearch,
    run_beam_search,
    run_sampling,
)
from aac_datasets.nn.key_value_cache import create_key_value_cache
from aac_datasets.nn.packing import Packing, bucket_by_length

MAX_SAMPLES = 1024
_CHECKED_FRAMES = 32
# The stored keys of the fields of `Search` that beam search does not read.
DECODING_SETTINGS = (
    "decoding",
    "num_samples",
    "temperature",
    "top_p",
    "sample_seed",
    "consensus_weight",
    "prediction_weight",
    "similarity_weight",
    "likelihood_weight",
)
_BEAM_SETTINGS = ("beam", "min_tokens", "max_tokens", "ban")
_SAMPLE_SETTINGS = ("min_tokens", "max_tokens", "ban", "temperature", "top_p", "sample_seed")
_TERM_SOURCES = {
    "prediction": "a reranker, which the recipe medium trains",
    "similarity": "--similarity, or a reranker that was trained with a sentence model",
}
_SIGNATURE_GROUPS, _SIGNATURE_LEVELS = 4, 512  # channel groups; levels per unit of log-magnitude


@dataclass(frozen=True)
class Search(TokenSearch):
    """Decoding settings.

    Attributes:
        beam: Number of hypotheses per clip in beam search.
        min_tokens: Minimum number of tokens before the end-of-sequence token.
        max_tokens: Maximum number of tokens, including the end-of-sequence token.
        ban: Tokens that must not repeat: `content` (all but the stop words), `all` or `none`.
        decoding: `beam`; `sample`, nucleus sampling; or `rerank`, which chooses among the beam's
            hypotheses and `num_samples` samples.
        num_samples: Number of samples per clip that `rerank` draws.
        temperature: Divides the logits in sampling.
        top_p: A sample's tokens come from the fewest whose probabilities sum to this.
        sample_seed: Seed of the samples.
        consensus_weight: In `rerank`, the weight of a candidate's agreement with the samples.
        prediction_weight: In `rerank`, the weight of its agreement with the reranker's prediction.
        similarity_weight: In `rerank`, the weight of its audio-text similarity.
        likelihood_weight: In `rerank`, the weight of its mean log-probability per token.
    """

    decoding: Literal["beam", "sample", "rerank"] = "beam"
    num_samples: Annotated[int, Interval(ge=1, le=MAX_SAMPLES)] = 32
    temperature: Annotated[float, Interval(ge=0.01, le=100)] = 0.7
    top_p: Fraction = 0.95
    sample_seed: NonNegativeInt = 0
    consensus_weight: NonNegativeFloat = 1.0
    prediction_weight: NonNegativeFloat = 1.0
    similarity_weight: NonNegativeFloat = 1.0
    likelihood_weight: NonNegativeFloat = 0.0

    def to_dict(self) -> dict[str, Any]:
        """Return the `search` section of a run."""
        return {key: getattr(self, key) for key in (*_BEAM_SETTINGS, *DECODING_SETTINGS)}


def override_search(
    settings: Search, overrides: Mapping[str, Any], term_names: Collection[str]
) -> Search:
    """Apply the user's `overrides`. Raise UsageError for one that the decoding would ignore.

    `term_names` are the terms that `rerank` can compute with the loaded models.
    """
    result = apply_overrides(settings, overrides, "search")
    used_keys = {"beam": _BEAM_SETTINGS, "sample": _SAMPLE_SETTINGS}.get(result.decoding)
    for key, value in result.to_dict().items():
        if key == "decoding" or value == getattr(settings, key):
            continue
        if used_keys and key not in used_keys:
            advice = "--decoding " + ("sample or rerank" if key in _SAMPLE_SETTINGS else "rerank")
            if key == "beam":
                advice = "--decoding beam or rerank"
            elif key == "num_samples":
                advice += ". For several captions, give --num-candidates"
            raise UsageError(
                f"{key} has no effect with the decoding {result.decoding}. Leave it out, or give "
                f"{advice}."
            )
        term_name = key.removesuffix("_weight")
        if value and term_name in _TERM_SOURCES and term_name not in term_names:
            raise UsageError(
                f"{key} has no effect without {_TERM_SOURCES[term_name]}. Leave it out."
            )
    return result


class Member(NamedTuple):
    """A network of an ensemble."""

    network: Network
    token_ids: Tensor | None = None  # the ensemble's id of each of its tokens, if they differ


class TokenGenerator:
    """Generates token sequences from the mean of the next-token probabilities of `members`.

    Args:
        members: The networks, on one device. They run in evaluation mode.
        repeatable: Token ids that may repeat if the `ban` setting is `content`.
        excluded_ids: Token ids that are never generated.
    """

    def __init__(
        self,
        members: Sequence[Member],
        repeatable: Collection[int],
        excluded_ids: Collection[int] = (),
    ) -> None:
        self._members, self._repeatable, self._excluded_ids = members, repeatable, excluded_ids
        self._device = members[0].network.device

    def search_beams(
        self, frames: Tensor, lengths: Tensor, start_ids: Tensor, settings: TokenSearch
    ) -> list[list[Hypothesis]]:
        """Return each clip's hypotheses, best first. See `beam_search` for the arguments."""

        def search(indices: list[int], step: StepFunction) -> list[list[Hypothesis]]:
            batch_start_ids = copy_to_device(start_ids[indices], self._device)
            return run_beam_search(
                step,
                batch_start_ids,
                settings,
                EOS,
                self._repeatable,
                excluded_ids=self._excluded_ids,
            )

        clips = _split_clips(frames, lengths)
        return self._map_batches(search, clips, settings.beam, settings.max_tokens)

    def draw_samples(
        self, frames: Tensor, lengths: Tensor, start_ids: Tensor, settings: Search
    ) -> list[list[Hypothesis]]:
        """Return `settings.num_samples` independent samples of each clip, duplicates included."""
        clips, signatures = _split_clips(frames, lengths), _compute_signatures(frames, lengths)
        # Self-attention is quadratic in `width`, so a clip is decoded as `group_count` sequences.
        max_width = get_max_sample_width(self._device, settings.max_tokens)
        group_count = math.ceil(settings.num_samples / max_width)
        width = math.ceil(settings.num_samples / group_count)

        @lru_cache(maxsize=1)  # the sequences of a clip are consecutive
        def draw_quantiles(clip_index: int) -> Tensor:
            generator = np.random.default_rng([settings.sample_seed, *signatures[clip_index]])
            shape = group_count, width, settings.max_tokens
            return torch.from_numpy(generator.random(shape, np.float32))

        def sample(indices: list[int], step: StepFunction) -> list[list[Hypothesis]]:
            quantiles = [draw_quantiles(i // group_count)[i % group_count] for i in indices]
            return run_sampling(
                step,
                copy_to_device(start_ids[[i // group_count for i in indices]], self._device),
                settings,
                EOS,
                self._repeatable,
                quantiles=torch.stack(quantiles),
                temperature=settings.temperature,
                top_p=settings.top_p,
                excluded_ids=self._excluded_ids,
            )

        sequences = [clip for clip in clips for _ in range(group_count)]
        groups = self._map_batches(sample, sequences, width, settings.max_tokens)
        return [
            [*chain.from_iterable(groups[start : start + group_count])][: settings.num_samples]
            for start in range(0, len(groups), group_count)
        ]

    @torch.inference_mode()
    def _map_batches(
        self,
        decode: Callable[[list[int], StepFunction], list[list[Hypothesis]]],
        clips: Sequence[Tensor],
        width: int,
        max_steps: int,
    ) -> list[list[Hypothesis]]:
        """Call `decode` for batches of clip indices, and return its results in the clips' order."""
        lengths, results = torch.tensor(list(map(len, clips))), dict[int, list[Hypothesis]]()
        cache_lengths = (lengths + width * max_steps).tolist()
        with use_evaluation_mode([member.network for member in self._members]):
            # Bucketing keeps one long recording from padding all other clips to its length.
            for indices in bucket_by_length(cache_lengths, get_key_value_capacity(self._device)):
                batch = torch.cat([clips[index] for index in indices]), lengths[indices]
                step = _create_step(self._members, *batch, width, max_steps)
                results.update(zip(indices, decode(indices, step), strict=True))
                del step  # frees its cache before the next one is allocated
        return [results[index] for index in range(len(clips))]


def _split_clips(frames: Tensor, lengths: Tensor) -> Sequence[Tensor]:
    return torch.split(frames, lengths.tolist())


def beam_search(
    network: Network,
    frames: Tensor,
    lengths: Tensor,
    start_ids: Tensor | Sequence[int],
    settings: Search,
    repeatable: Collection[int],
) -> list[list[Hypothesis]]:
    """Generate captions for any number of clips, in evaluation mode.

    Args:
        network: The network to run. Its training mode is restored afterwards.
        frames: (total frames, dim), the clips concatenated.
        lengths: (clips,) frame count of each clip.
        start_ids: (clips,) start token of each clip.
        settings: Beam width, length limits and repetition rule.
        repeatable: Token ids that may repeat if `settings.ban` is `content`.

    Returns:
        The hypotheses of each clip, best first.
    """
    generator = TokenGenerator([Member(network)], repeatable)
    return generator.search_beams(frames, lengths, torch.as_tensor(start_ids), settings)


def check_network_device(network: Network, frames: Tensor) -> None:
    """Compare logits and a short search for the first of (rows, dim) `frames` with the CPU's."""
    clip = frames[:_CHECKED_FRAMES]

    def compute_scores() -> list[Tensor]:
        batch = Batch.of([clip], [[BOS, UNK, UNK, EOS]])
        settings = Search(min_tokens=0, max_tokens=2, ban="none")
        (beam,) = beam_search(network, batch.frames, batch.frame_lengths, [BOS], settings, ())
        return [network(batch), torch.tensor(1 - beam[0].score)]  # a score may be close to 0

    check_against_cpu(compute_scores, network, network.device, "captioning")


@contextmanager
def use_evaluation_mode(networks: Sequence[Network]) -> Iterator[None]:
    """Put `networks` in evaluation mode, and restore their modes on exit."""
    with ExitStack() as stack:
        for network in networks:
            stack.callback(network.train, network.training)
            network.eval()
        yield


def _create_step(
    members: Sequence[Member], frames: Tensor, lengths: Tensor, width: int, max_steps: int
) -> StepFunction:
    """Encode a batch of clips, and return the step function for `width` hypotheses per clip."""
    steps = [
        create_network_step(network, network.encode(frames, lengths), width, max_steps)
        for network, _ in members
    ]
    return steps[0] if len(steps) == 1 else _create_ensemble_step(members, steps)


def create_network_step(
    network: Network, memory: tuple[Tensor, Packing], width: int, max_steps: int
) -> StepFunction:
    """Return the step function for `width` hypotheses per clip. `memory` is from `encode`."""
    decoder = network.decoder
    cache = create_key_value_cache(decoder.project_memory(*memory), width, max_steps)

    def compute_logits(step: StepInput) -> Tensor:
        packing, embeddings = cache.advance(step), decoder.emb_layer(step.tokens)
        logits: Tensor = decoder(embeddings, packing, cache.memory, packing, cache)
        return logits

    return compute_logits


def _create_ensemble_step(members: Sequence[Member], steps: list[StepFunction]) -> StepFunction:
    """Average the members' probabilities. A member reads a token that it lacks as `<unk>`."""
    device = members[0].network.device
    token_count = max(
        network.decoder.emb_layer.num_embeddings if ids is None else int(ids.max()) + 1
        for network, ids in members
    )
    id_maps: list[Tensor | None] = []  # by member: its id of each of the ensemble's tokens
    for _, ids in members:
        id_map = None
        if ids is not None:
            id_map = torch.full((token_count,), -1).index_copy_(0, ids, torch.arange(len(ids)))
            id_map = copy_to_device(id_map, device)
        id_maps.append(id_map)

    def compute_probabilities(step: StepInput, index: int) -> Tensor:
        if (id_map := id_maps[index]) is None:
            return steps[index](step).softmax(1, torch.float32)
        tokens = id_map[step.tokens]
        logits = steps[index](step._replace(tokens=tokens.masked_fill(tokens < 0, UNK)))
        probabilities = logits.softmax(1, torch.float32).index_select(1, id_map.clamp(min=0))
        return probabilities.mul_(id_map >= 0)

    def compute_logits(step: StepInput) -> Tensor:
        total = compute_probabilities(step, 0)
        for index in range(1, len(members)):
            total += compute_probabilities(step, index)
        # The search normalizes the sum. The floor keeps a token whose probability underflows.
        return total.clamp_(min=torch.finfo(total.dtype).tiny).log_()

    return compute_logits


def _compute_signatures(frames: Tensor, lengths: Tensor) -> list[list[int]]:
    """Return a few integers per clip, which seed its samples.

    They differ between clips, so that the clips' random numbers are independent. They are coarse,
    so that they survive the rounding errors of another batch or device, which a hash would not.
    """
    groups = frames.tensor_split(_SIGNATURE_GROUPS, 1)
    magnitudes = torch.stack([group.float().abs().sum(1) for group in groups], 1).cpu().double()
    counts = lengths.cpu().numpy()
    sums = np.add.reduceat(magnitudes.numpy(), counts.cumsum() - counts)
    levels = np.floor(_SIGNATURE_LEVELS * np.log(np.nan_to_num(sums) + math.ulp(0.0)))
    signatures: list[list[int]] = (np.column_stack([counts, levels]).astype(int) % 2**32).tolist()
    return signatures
