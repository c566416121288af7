"""The metric names, the definitions of the composite metrics, and the loading of each metric."""

import logging
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from functools import cached_property, partial
from itertools import chain
from typing import Any, TypeVar, cast
from weakref import WeakValueDictionary

import numpy as np

from aac_datasets.base.environment import check_extra_installed
from aac_datasets.base.errors import UsageError, validate_choice
from aac_datasets.base.manifests import RemoteFile, load_manifest
from aac_datasets.metrics.bootstrap import FloatArray, PooledScore
from aac_datasets.metrics.java import Meteor, Spice, build_spice_command, find_java
from aac_datasets.metrics.ngram_metrics import (
    MAX_ORDER,
    CiderD,
    MatchedCandidates,
    ReferenceIndex,
    RougeL,
    Tokens,
    compute_bleu,
)

log = logging.getLogger(__name__)

VOCABULARY = "vocabulary"
_BLEU_METRICS = tuple(f"bleu_{order}" for order in range(1, MAX_ORDER + 1))
DEFAULT_METRICS = (*_BLEU_METRICS, "rouge_l", "cider_d", VOCABULARY)
METRICS = (
    *DEFAULT_METRICS,
    *("meteor", "spice", "spider", "sbert_sim", "fer", "fense", "spider_fl"),
    *("custom_sbert_sim", "custom_fense"),  # with the user's `sentence_model`
)

ERROR_THRESHOLD = 0.9  # on the probability of a fluency error
ERROR_PENALTY = 0.9
_LOG_CLIP_COUNT = 100  # above it, embedding the references logs a progress message

_T = TypeVar("_T")
_shared_instances: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()


def average_scores(first: FloatArray, second: FloatArray) -> FloatArray:
    """Return the per-clip mean of two (clips,) scores."""
    return (first + second) / 2


def apply_fluency_penalty(scores: FloatArray, has_error: FloatArray) -> FloatArray:
    """Reduce the (clips,) `scores` by `ERROR_PENALTY` where `has_error` is 1."""
    return scores * (1 - ERROR_PENALTY * has_error)


def threshold_errors(probabilities: FloatArray) -> FloatArray:
    """Return 1 where the (clips,) `probabilities` exceed `ERROR_THRESHOLD`, else 0."""
    return (probabilities > ERROR_THRESHOLD).astype(np.float64)


# Name -> (function, first operand, second operand). The function combines per-clip scores.
COMPOSITE_METRICS: dict[str, tuple[Callable[[FloatArray, FloatArray], FloatArray], str, str]] = {
    "spider": (average_scores, "cider_d", "spice"),
    "spider_fl": (apply_fluency_penalty, "spider", "fer"),
    "fense": (apply_fluency_penalty, "sbert_sim", "fer"),
    "custom_fense": (apply_fluency_penalty, "custom_sbert_sim", "fer"),
}


def parse_metrics(
    metrics: str | Iterable[str], choices: Collection[str] = METRICS
) -> tuple[str, ...]:
    """Return the canonical names of `metrics`, without duplicates.

    Args:
        metrics: Names in any case, such as `CIDEr-D`, or one string of them separated by commas or
            spaces. `default` expands to `DEFAULT_METRICS`.
        choices: The valid names. Any other raises UsageError.
    """
    text = metrics if isinstance(metrics, str) else " ".join(map(str, metrics))
    words = text.lower().replace(",", " ").replace("-", "_").split()
    expanded = (DEFAULT_METRICS if word == "default" else [word] for word in words)
    names = tuple(dict.fromkeys(chain.from_iterable(expanded)))
    for name in names or [""]:
        validate_choice("metric", name, choices)
    return names


class _Candidates:
    """One system's tokenized candidates, and the intermediate results that metrics share.

    Args:
        tokens: The candidates.
        references: The tokenized references of every clip of `corpus_index`.
        corpus_index: The index of `references`.
        clip_indices: The clip of each candidate. None for one candidate per clip, in order.
    """

    def __init__(
        self,
        tokens: Sequence[Tokens],
        references: Sequence[Sequence[Tokens]],
        corpus_index: ReferenceIndex,
        clip_indices: Sequence[int] | None,
    ) -> None:
        self._tokens, self._corpus_index = tokens, corpus_index
        self.is_subset = clip_indices is not None
        self.clip_indices = range(len(references)) if clip_indices is None else clip_indices
        self._references = [references[index] for index in self.clip_indices]

    @cached_property
    def index(self) -> ReferenceIndex:
        """An index with one clip per candidate."""
        corpus = self._corpus_index
        return ReferenceIndex(self._references, corpus) if self.is_subset else corpus

    @cached_property
    def reference_texts(self) -> list[list[str]]:
        return [list(map(" ".join, captions)) for captions in self._references]

    @cached_property
    def texts(self) -> list[str]:
        return list(map(" ".join, self._tokens))

    @cached_property
    def matches(self) -> MatchedCandidates:
        return self.index.match(self._tokens)

    @cached_property
    def bleu_scores(self) -> dict[str, PooledScore]:
        return dict(zip(_BLEU_METRICS, compute_bleu(self.index, self.matches), strict=True))


class MetricSet:
    """Metrics that are prepared for one set of references. All of them read tokenized text.

    Args:
        references: The tokenized reference captions of each clip.
        metrics: Names from `METRICS`. Their models and Java programs are loaded here.
        device: Device of the models.
        sentence_model: Hugging Face id or directory of the model for the `custom_` metrics.

    Attributes:
        models: The external model or program of each metric that uses one.
    """

    def __init__(
        self,
        references: Sequence[Sequence[Tokens]],
        metrics: Sequence[str],
        device: str,
        sentence_model: str | None,
    ) -> None:
        required = set(_expand_dependencies(metrics))
        _validate_requirements(required, len(references), sentence_model)
        self.models: dict[str, str] = {}
        self._reference_tokens, self._index = references, ReferenceIndex(references)
        self._functions: dict[str, Callable[[_Candidates], PooledScore]] = {}
        for name, metric_class in (("rouge_l", RougeL), ("cider_d", CiderD)):
            if name in required:
                self._functions[name] = partial(_score_matches, metric_class(self._index))
        model_metrics = required & {"sbert_sim", "custom_sbert_sim", "fer"}
        if model_metrics:  # checked first, because starting Java is slow
            check_extra_installed("fense", "FENSE", "transformers", "sentence_transformers")
        if "spice" in required:
            command = build_spice_command(find_java("SPICE"))
            self._add_java_metric("spice", _get_shared_instance(Spice, command))
        if "meteor" in required:
            self._add_java_metric("meteor", _get_shared_instance(Meteor, find_java("METEOR")))
        if model_metrics:
            self._add_model_metrics(model_metrics, device, sentence_model)

    def compute(
        self, tokens: Sequence[Tokens], metrics: Sequence[str], clip_indices: Sequence[int] | None
    ) -> dict[str, PooledScore]:
        """Compute `metrics` for `tokens`, the tokenized candidates.

        `clip_indices` gives the clip of each candidate, and may repeat. None means every clip.
        """
        candidates = _Candidates(tokens, self._reference_tokens, self._index, clip_indices)
        scores: dict[str, PooledScore] = {}
        for name in dict.fromkeys(_expand_dependencies(metrics)):
            if name in COMPOSITE_METRICS:
                combine, first, second = COMPOSITE_METRICS[name]
                per_clip = combine(scores[first].per_item, scores[second].per_item)
                scores[name] = PooledScore.mean(per_clip)
            elif name in _BLEU_METRICS:
                scores[name] = candidates.bleu_scores[name]
            else:
                scores[name] = self._functions[name](candidates)
        return {name: scores[name] for name in metrics}

    def _add_java_metric(self, name: str, metric: Meteor | Spice) -> None:
        self.models[name] = metric.description
        self._functions[name] = lambda batch: metric(batch.texts, batch.reference_texts)

    def _add_model_metrics(
        self, names: set[str], device_name: str, custom_model: str | None
    ) -> None:
        # Imported late, because the other metrics do not need torch.
        from aac_datasets.backends.device import resolve_device
        from aac_datasets.metrics.fense import ErrorDetector, SentenceModel

        manifest, device, index = load_manifest("metrics"), resolve_device(device_name), self._index
        sources = {"sbert_sim": manifest["sentence_model"]["id"], "custom_sbert_sim": custom_model}
        sentence_models = {
            name: _get_shared_instance(SentenceModel, source, device)
            for name, source in sources.items()
            if name in names
        }
        if "fer" in names:
            remote = RemoteFile.from_entry(manifest["error_detector"])
            detector = _get_shared_instance(ErrorDetector, remote, device)
            self.models["fer"] = detector.description
            self._functions["fer"] = partial(_score_error_rate, detector)
        for name, model in sentence_models.items():
            if index.clip_count > _LOG_CLIP_COUNT:
                log.info("Embedding the references of %s clips.", f"{index.clip_count:,}")
            # The mean cosine equals the dot product with the mean of the unit vectors.
            vectors = model(list(map(" ".join, chain.from_iterable(self._reference_tokens))))
            means = np.add.reduceat(vectors, index.clip_offsets) / index.reference_counts[:, None]
            self.models[name] = model.description
            self._functions[name] = partial(_score_similarity, model, means)


def _score_matches(metric: RougeL | CiderD, candidates: _Candidates) -> PooledScore:
    if candidates.is_subset:
        metric = type(metric)(candidates.index)
    return metric(candidates.matches)


def _score_error_rate(
    detector: Callable[[list[str]], FloatArray], candidates: _Candidates
) -> PooledScore:
    return PooledScore.mean(threshold_errors(detector(candidates.texts)))


def _score_similarity(
    model: Callable[[list[str]], FloatArray], reference_means: FloatArray, candidates: _Candidates
) -> PooledScore:
    means = reference_means[np.asarray(candidates.clip_indices)]
    return PooledScore.mean(np.einsum("cd,cd->c", model(candidates.texts), means))


def _expand_dependencies(metrics: Iterable[str]) -> list[str]:
    """Return `metrics`, with each composite metric preceded by its operands."""
    return [
        name
        for metric in metrics
        for name in (*_expand_dependencies(COMPOSITE_METRICS.get(metric, ())[1:]), metric)
    ]


def _validate_requirements(metrics: set[str], clip_count: int, sentence_model: str | None) -> None:
    if "cider_d" in metrics and clip_count < 2:
        raise UsageError(
            "CIDEr-D weights n-grams by document frequency, so it needs two clips or more. "
            "Add clips, or choose other metrics."
        )
    if ("custom_sbert_sim" in metrics) != (sentence_model is not None):
        raise UsageError(
            "--sentence-model and the metrics custom_sbert_sim and custom_fense require each "
            "other: give both or neither. Their scores are not comparable with sbert_sim or fense."
        )


def _get_shared_instance(cls: type[_T], *arguments: Hashable) -> _T:
    """Return `cls(*arguments)`, or an existing instance that another live scorer references."""
    key = (cls, *arguments)
    instance = _shared_instances[key] = _shared_instances.get(key) or cls(*arguments)
    return cast(_T, instance)
