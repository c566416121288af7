"""Score the candidate captions of a batch of clips, for the decoding `rerank`.

This is minimum-Bayes-risk decoding. A candidate's score estimates how it will score against the
unknown reference caption, in CIDEr-D and in the cosine of their sentence vectors.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aac_datasets.captioner.ngrams import NgramTable, compute_consensus, compute_expected_cider
from aac_datasets.captioner.reranker import ReferencePrediction, Reranker
from aac_datasets.captioner.search import Search

if TYPE_CHECKING:
    from aac_datasets.captioner.model import Model

Terms = dict[str, NDArray[np.float64]]  # (candidates,) values by name


class CandidatePool(NamedTuple):
    """The distinct captions among one clip's beam and samples. A field has an entry for each."""

    texts: list[str]
    words: list[list[str]]  # the tokens of the text, without special tokens
    log_probs: NDArray[np.float64]  # mean per token, with EOS
    sample_counts: NDArray[np.int64]  # how often it was drawn; 0 if only the beam found it
    similarities: NDArray[np.float64] | None = None  # to the audio, by an outside model


def list_term_names(models: Sequence["Model"], has_similarity_model: bool) -> list[str]:
    """Return the terms that `score_candidates` computes for `models`."""
    rerankers = [model.reranker for model in models if model.reranker]
    has_similarity = has_similarity_model or any(each.word_vectors.numel() for each in rerankers)
    return ["consensus", *["prediction"] * bool(rerankers), *["similarity"] * has_similarity]


def score_candidates(
    models: Sequence["Model"],
    frames: Tensor,
    lengths: Tensor,
    tasks: Sequence[str | None],
    pools: Sequence[CandidatePool],
    settings: Search,
) -> list[Terms]:
    """Return the terms of each clip's candidates. `score` ranks them, highest first.

    Args:
        models: The model, or the members of an ensemble, whose rerankers' terms are averaged.
        frames: (total frames, dim), the clips concatenated.
        lengths: (clips,) frame count of each clip.
        tasks: Task of each clip. None selects the default task.
        pools: The candidates of each clip.
        settings: The weights of the terms.
    """
    weights = {
        "consensus": settings.consensus_weight,
        "prediction": settings.prediction_weight,
        "similarity": settings.similarity_weight,
    }
    tasks = [task or models[0].default_task for task in tasks]
    rerankers = [model.reranker for model in models if model.reranker]
    with torch.inference_mode():
        predictions = [each.predict_references(frames, lengths, tasks) for each in rerankers]
    results = []
    for pool, *clip_predictions in zip(pools, *predictions, strict=True):
        terms = _compute_terms(pool, rerankers, clip_predictions)
        score = sum(weights[name] * values for name, values in terms.items())
        results.append({"score": score + settings.likelihood_weight * pool.log_probs, **terms})
    return results


def _compute_terms(
    pool: CandidatePool, rerankers: Sequence[Reranker], predictions: Sequence[ReferencePrediction]
) -> Terms:
    """Return one clip's terms. An outside model's similarities replace the rerankers'."""
    tables = [reranker.table for reranker in rerankers] or [NgramTable()]
    ngrams = [table.compute_weights(pool.words) for table in tables]
    terms = {"consensus": [compute_consensus(ngrams[0], pool.sample_counts)]}
    for reranker, sentences, prediction in zip(rerankers, ngrams, predictions, strict=False):
        terms.setdefault("prediction", []).append(compute_expected_cider(sentences, *prediction))
        if reranker.word_vectors.numel():
            similarities = reranker.compute_similarities(sentences, prediction.ngram_weights)
            terms.setdefault("similarity", []).append(similarities)
    if pool.similarities is not None:
        terms["similarity"] = [pool.similarities]
    return {name: np.mean(values, 0) for name, values in terms.items()}
