"""Turn frame embeddings into ranked candidate captions, with one model or an ensemble."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from numbers import Integral
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from aac_datasets.backends.device import exact_float32
from aac_datasets.backends.workload import get_max_pending_hypotheses
from aac_datasets.base.errors import UsageError
from aac_datasets.captioner.reranking import CandidatePool, score_candidates
from aac_datasets.captioner.search import (
    MAX_SAMPLES,
    Member,
    Search,
    TokenGenerator,
    check_network_device,
)
from aac_datasets.captioner.similarity import SimilarityScorer
from aac_datasets.captioner.vocabulary import EOS, Vocabulary, join_tokens
from aac_datasets.nn.decoding import MAX_BEAM, Hypothesis

if TYPE_CHECKING:
    from aac_datasets.captioner.model import Model

Key = TypeVar("Key")
# Maps the candidate texts of each clip to their similarities to that clip's audio.
TextScorer = Callable[[list[list[str]]], Sequence[Sequence[float]]]

_MAX_BUFFERED_VALUES = 2**24  # embedding elements that are collected before a search starts


class Candidate(NamedTuple):
    """One of a clip's captions.

    Attributes:
        text: The caption.
        score: What ranks the candidates: `log_probability`, or the weighted sum of `rerank`.
        log_probability: The model's mean log-probability per token, in nats.
        terms: With `rerank`, the other unweighted terms of `score`, such as `consensus`.
    """

    text: str
    score: float
    log_probability: float
    terms: dict[str, float]


class CaptionGenerator:
    """Generates captions with one model, or with the mean probabilities of several.

    Args:
        models: Models of one encoder, on one device. Their vocabularies may differ.
        settings: The decoding settings.
        candidate_count: Maximum number of candidates per clip. It is also the least beam width
            of `beam` and the least sample count of `rerank`, and the sample count of `sample`.
    """

    def __init__(
        self, models: Sequence["Model"], settings: Search, candidate_count: int = 1
    ) -> None:
        self._models, self._candidate_count = models, candidate_count
        self._settings = _fit_candidate_count(settings, candidate_count)
        self._vocabulary, members = _merge_vocabularies(models)
        # Label smoothing gives the special tokens probability. They have no text, so they would
        # yield duplicate and empty candidates. CoNeTTE's search for one caption allows them.
        is_plain_beam = settings.decoding == "beam" and candidate_count == 1
        excluded_ids = () if is_plain_beam else self._vocabulary.special_ids - {EOS}
        self._token_generator = TokenGenerator(members, self._vocabulary.repeatable, excluded_ids)
        self.tasks = tuple(
            task
            for task in self._vocabulary.tasks
            if all(task in model.vocabulary.tasks for model in models)
        )

    def generate(
        self,
        frames: Tensor,
        lengths: Tensor,
        tasks: Iterable[str | None] | None = None,
        score_texts: TextScorer | None = None,
    ) -> list[list[Candidate]]:
        """Return the candidates of each clip, best first.

        Args:
            frames: (total frames, dim), the clips concatenated.
            lengths: (clips,) frame count of each clip.
            tasks: Task of each clip. None selects the default task.
            score_texts: Gives `rerank` the audio-text similarities.
        """
        for model in self._models:
            check_network_device(model.network, frames)
        tasks = list[str | None]([None] * len(lengths) if tasks is None else tasks)
        settings, generator = self._settings, self._token_generator
        arguments = (
            frames,
            lengths,
            torch.tensor(list(map(cache(self.get_start_id), tasks))),
            settings,
        )
        candidates: Iterable[list[Candidate]]
        if settings.decoding == "beam":
            candidates = map(self._list_hypotheses, generator.search_beams(*arguments))
        elif settings.decoding == "sample":
            candidates = map(self._list_hypotheses, generator.draw_samples(*arguments))
        else:
            beams, samples = generator.search_beams(*arguments), generator.draw_samples(*arguments)
            pools = list(map(self._build_pool, beams, samples))
            candidates = self._rerank_pools(frames, lengths, tasks, pools, score_texts)
        return [
            sorted(each, key=lambda candidate: -candidate.score)[: self._candidate_count]
            for each in candidates
        ]

    def generate_streaming(
        self,
        clips: Iterable[tuple[Key, Tensor]],
        task: str | None = None,
        get_clip_task: Callable[[Key], str | None] = lambda _: None,
        similarity: SimilarityScorer | None = None,
    ) -> dict[Key, list[Candidate]]:
        """Generate the candidates of a stream of embeddings in float32, with bounded memory.

        Args:
            clips: Pairs of a key and a (frames, dim) embedding.
            task: Task of all clips.
            get_clip_task: Returns the task of a key, which is used if `task` is None. A task that
                is not in `tasks` is replaced by the default task.
            similarity: Has the audio vector of each key by the time that `clips` yields it.
        """
        settings, candidates = self._settings, dict[Key, list[Candidate]]()
        hypothesis_count = settings.beam if settings.decoding == "beam" else settings.num_samples
        device = self._models[0].network.device
        for batch in _iter_batches(clips, get_max_pending_hypotheses(device) // hypothesis_count):
            frames = torch.cat(list(batch.values()))
            lengths = torch.tensor([len(clip) for clip in batch.values()])
            tasks = [
                task or (clip_task if clip_task in self.tasks else None)
                for clip_task in map(get_clip_task, batch)
            ]
            score_texts = partial(similarity.score_texts, list(batch)) if similarity else None
            with exact_float32(device):
                results = self.generate(frames, lengths, tasks, score_texts)
            candidates.update(zip(batch, results, strict=True))
        return candidates

    def get_start_id(self, task: str | None) -> int:
        """Return the start token of `task`, which all models must share."""
        tokens = {model.vocabulary.tokens[model.get_start_id(task)] for model in self._models}
        if len(tokens) > 1:
            defaults = ", ".join(str(model.default_task) for model in self._models)
            advice = (
                f"Give a task: {', '.join(self.tasks)}"
                if self.tasks
                else "Use each model separately"
            )
            raise UsageError(f"The models have different default tasks ({defaults}). {advice}.")
        return self._models[0].get_start_id(task)

    def _list_hypotheses(self, hypotheses: list[Hypothesis]) -> list[Candidate]:
        decode = self._vocabulary.decode
        best = sorted(hypotheses, key=lambda each: -each.score)[: self._candidate_count]
        return [Candidate(decode(tokens), score, score, {}) for tokens, score in best]

    def _build_pool(self, beam: list[Hypothesis], samples: list[Hypothesis]) -> CandidatePool:
        """Merge the hypotheses that have the same words. The first gives the log-probability."""
        get_words, log_probs = self._vocabulary.get_words, dict[tuple[str, ...], float]()
        keys = [get_words(hypothesis.tokens) for hypothesis in (*beam, *samples)]
        for key, hypothesis in zip(keys, (*beam, *samples), strict=True):
            log_probs.setdefault(key, hypothesis.score)
        counts, scripts = Counter(keys[len(beam) :]), self._vocabulary.character_scripts
        return CandidatePool(
            [join_tokens(key, scripts) for key in log_probs],
            list(map(list, log_probs)),
            np.array(list(log_probs.values())),
            np.array([counts[key] for key in log_probs]),
        )

    def _rerank_pools(
        self,
        frames: Tensor,
        lengths: Tensor,
        tasks: Sequence[str | None],
        pools: list[CandidatePool],
        score_texts: TextScorer | None,
    ) -> Iterator[list[Candidate]]:
        if score_texts:
            similarities = score_texts([pool.texts for pool in pools])
            pools = [
                pool._replace(similarities=np.array(values, float))
                for pool, values in zip(pools, similarities, strict=True)
            ]
        results = score_candidates(self._models, frames, lengths, tasks, pools, self._settings)
        for pool, terms in zip(pools, results, strict=True):
            columns = (pool.log_probs, terms.pop("score"), *terms.values())
            yield [
                Candidate(text, score, log_prob, dict(zip(terms, values, strict=True)))
                for text, (log_prob, score, *values) in zip(
                    pool.texts, np.column_stack(columns).tolist(), strict=True
                )
            ]


def _fit_candidate_count(settings: Search, count: int) -> Search:
    """Return settings that generate at least `count` hypotheses per clip."""
    limit = MAX_BEAM if settings.decoding == "beam" else MAX_SAMPLES
    if isinstance(count, bool) or not isinstance(count, Integral) or not 1 <= count <= limit:
        raise UsageError(
            f"num_candidates is {count!r}. With the decoding {settings.decoding}, give an integer "
            f"from 1 to {limit}."
        )
    if settings.decoding == "beam":
        return replace(settings, beam=max(settings.beam, count))
    if settings.decoding == "sample":
        return replace(settings, num_samples=count)
    return replace(settings, num_samples=max(settings.num_samples, count))


def _merge_vocabularies(models: Sequence["Model"]) -> tuple[Vocabulary, list[Member]]:
    """Return the union of the vocabularies, which keeps the ids of the first, and the members."""
    first = models[0].vocabulary
    tokens = tuple(dict.fromkeys(token for model in models for token in model.vocabulary.tokens))
    if all(model.vocabulary.tokens == tokens for model in models):
        return first, [Member(model.network) for model in models]
    ids = {token: token_id for token_id, token in enumerate(tokens)}
    stop_words = [word for model in models for word in model.vocabulary.to_json()["stop_words"]]
    members = [
        Member(model.network, torch.tensor([ids[token] for token in model.vocabulary.tokens]))
        for model in models
    ]
    return Vocabulary(tokens, stop_words, first.character_scripts), members


def _iter_batches(
    clips: Iterable[tuple[Key, Tensor]], max_clips: int
) -> Iterator[dict[Key, Tensor]]:
    """Group consecutive `clips` until a group has `max_clips` or `_MAX_BUFFERED_VALUES`."""
    batch, value_count = {}, 0
    for key, frames in clips:
        batch[key] = frames
        value_count += frames.numel()
        if value_count >= _MAX_BUFFERED_VALUES or len(batch) == max_clips:
            yield batch
            batch, value_count = {}, 0
    if batch:
        yield batch
