"""BLEU, ROUGE-L and CIDEr-D, as the COCO caption toolkit defines them, vectorized with NumPy.

`ReferenceIndex` counts the n-grams of the references once. Its `match` looks up the n-grams of a
set of candidates, and each metric is computed from that result.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, count
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from aac_datasets.metrics.bootstrap import FloatArray, PooledScore

MAX_ORDER = 4
# BLEU's only smoothing. Per-clip scores depend on these exact values.
_NUMERATOR_EPSILON, _DENOMINATOR_EPSILON = 1e-15, 1e-9
_ROUGE_BETA = 1.2
CIDER_SIGMA = 6

IntArray = NDArray[np.signedinteger[Any]]
Tokens = Sequence[str]


@dataclass(frozen=True)
class PackedSentences:
    """Tokenized sentences, concatenated."""

    lengths: IntArray  # (sentences,)
    token_ids: IntArray  # (tokens,)
    sentence_indices: IntArray  # (tokens,)
    positions: IntArray  # (tokens,) within the sentence

    @classmethod
    def from_tokens(cls, sentences: Sequence[Tokens], vocabulary: dict[str, int]) -> Self:
        """Pack `sentences`. `vocabulary` is a defaultdict that assigns ids to new tokens."""
        lengths = np.fromiter(map(len, sentences), np.int64, len(sentences))
        ids = np.fromiter(map(vocabulary.__getitem__, chain.from_iterable(sentences)), np.int64)
        sentence_indices = np.repeat(np.arange(len(lengths)), lengths)
        positions = np.arange(len(ids)) - _compute_offsets(lengths)[sentence_indices]
        return cls(lengths, ids, sentence_indices, positions)

    def extend_ngrams(self, ends: IntArray, ngram_ids: IntArray) -> tuple[IntArray, IntArray]:
        """Append the next token to the n-grams `ngram_ids`, whose last tokens are at `ends`.

        Returns:
            The last token index and the key of each (n+1)-gram that fits in its sentence.
        """
        has_next = self.positions[ends] + 1 < self.lengths[self.sentence_indices[ends]]
        next_ends = ends[has_next] + 1
        return next_ends, _pack_keys(ngram_ids[has_next], self.token_ids[next_ends])


@dataclass(frozen=True)
class ReferenceNgrams:
    """The references' n-grams of one order.

    A pair is a distinct (n-gram, clip), and an entry is a distinct (n-gram, sentence).
    """

    keys: IntArray  # (n-grams,) sorted; an n-gram's id is its index
    pair_keys: IntArray  # (pairs,) sorted
    document_frequencies: IntArray  # (n-grams,) number of clips that contain the n-gram
    pair_max_counts: IntArray  # (pairs,) highest count in any one reference of the clip
    entry_pair_indices: IntArray
    entry_ngram_ids: IntArray
    entry_sentence_indices: IntArray
    entry_counts: IntArray


@dataclass(frozen=True)
class CandidateNgrams:
    """The candidates' n-grams of one order. An entry is a distinct (n-gram, clip)."""

    clip_indices: IntArray  # (entries,)
    counts: IntArray  # (entries,)
    document_frequencies: IntArray  # (entries,) in the references
    pair_counts: IntArray  # (reference pairs,) count in the clip's candidate, 0 if absent
    clipped_counts: IntArray  # (entries,) `counts`, clipped to `pair_max_counts`


@dataclass(frozen=True)
class MatchedCandidates:
    """One candidate per clip, with its n-grams of each order looked up in the references."""

    sentences: PackedSentences
    ngrams: list[CandidateNgrams]


class ReferenceIndex:
    """The n-gram counts of orders 1 to 4 of the references.

    Args:
        references: The tokenized captions of each clip.
        corpus: An index that contains every clip of `references`. Its n-gram ids and document
            frequencies are shared, so the cost depends on the size of `references` alone.
    """

    def __init__(self, references: Sequence[Sequence[Tokens]], corpus: Self | None = None) -> None:
        self.clip_count = len(references)
        self.document_count: int = corpus.document_count if corpus else self.clip_count
        self.reference_counts = np.fromiter(map(len, references), np.int64, self.clip_count)
        self.clip_offsets = _compute_offsets(self.reference_counts)  # each clip's first sentence
        self.clip_indices = np.repeat(np.arange(self.clip_count), self.reference_counts)
        self._vocabulary: dict[str, int] = (
            corpus._vocabulary if corpus else defaultdict(count().__next__)
        )
        sentences = list(chain.from_iterable(references))
        self.sentences = PackedSentences.from_tokens(sentences, self._vocabulary)
        self.ngrams: list[ReferenceNgrams] = []
        keys = self.sentences.token_ids
        ends = np.arange(len(keys))
        for order in range(MAX_ORDER):
            unique_keys, ngram_ids = np.unique(keys, return_inverse=True)
            sentence_indices, frequencies = self.sentences.sentence_indices[ends], None
            if corpus:
                shared = corpus.ngrams[order]
                ngram_ids = np.searchsorted(shared.keys, unique_keys)[ngram_ids]
                unique_keys, frequencies = shared.keys, shared.document_frequencies
            self.ngrams.append(
                self._count_ngrams(unique_keys, ngram_ids, sentence_indices, frequencies)
            )
            ends, keys = self.sentences.extend_ngrams(ends, ngram_ids)

    def match(self, candidates: Sequence[Tokens]) -> MatchedCandidates:
        """Look up the n-grams of `candidates`, one tokenized caption per clip."""
        vocabulary = defaultdict(count(len(self._vocabulary)).__next__, self._vocabulary)
        sentences = PackedSentences.from_tokens(candidates, vocabulary)
        matches = []
        keys = sentences.token_ids
        ends = np.arange(len(keys))
        for reference in self.ngrams:
            unique_keys, inverse = np.unique(keys, return_inverse=True)
            indices, is_known = _search_sorted(reference.keys, unique_keys)
            # An n-gram that no reference contains still needs a unique id to be counted.
            new_ids = len(reference.keys) + np.arange(len(unique_keys))
            ngram_ids = np.where(is_known, indices, new_ids)[inverse]
            matches.append(_match_ngrams(reference, ngram_ids, sentences.sentence_indices[ends]))
            ends, keys = sentences.extend_ngrams(ends, ngram_ids)
        return MatchedCandidates(sentences, matches)

    def find_unigram_pairs(
        self, token_ids: IntArray, clip_indices: IntArray
    ) -> tuple[IntArray, NDArray[np.bool_]]:
        """Return the index of each (token, clip) among the unigram pairs, and whether it exists."""
        unique_keys, inverse = np.unique(_pack_keys(token_ids, clip_indices), return_inverse=True)
        indices, is_found = _search_sorted(self.ngrams[0].pair_keys, unique_keys)
        return indices[inverse], is_found[inverse]

    def _count_ngrams(
        self,
        keys: IntArray,
        ngram_ids: IntArray,
        sentence_indices: IntArray,
        frequencies: IntArray | None,
    ) -> ReferenceNgrams:
        entries, counts = np.unique(_pack_keys(ngram_ids, sentence_indices), return_counts=True)
        entry_ngrams, entry_sentences = _unpack_keys(entries)
        # Still sorted, because the sentences of a clip are consecutive.
        pair_keys = _pack_keys(entry_ngrams, self.clip_indices[entry_sentences])
        is_new_pair = np.diff(pair_keys, prepend=-1) != 0
        pair_starts = np.flatnonzero(is_new_pair)
        if frequencies is None:
            frequencies = np.bincount(entry_ngrams[pair_starts], minlength=len(keys))
        max_counts = np.maximum.reduceat(counts, pair_starts)
        entry_pairs = np.cumsum(is_new_pair) - 1
        arrays = frequencies, max_counts, entry_pairs, entry_ngrams, entry_sentences, counts
        return ReferenceNgrams(
            keys, pair_keys[pair_starts], *(a.astype(np.int32, copy=False) for a in arrays)
        )


def compute_bleu(references: ReferenceIndex, candidates: MatchedCandidates) -> list[PooledScore]:
    """Compute BLEU-1 to BLEU-4 of `candidates`, which `references.match` returned."""
    lengths = candidates.sentences.lengths
    gaps = references.sentences.lengths - lengths[references.clip_indices]
    # The brevity penalty uses the reference that is closest in length; the shorter one wins a tie.
    ranks = np.minimum.reduceat(2 * np.abs(gaps) + (gaps > 0), references.clip_offsets)
    closest_lengths = lengths + np.where(ranks % 2, 1, -1) * (ranks // 2)
    matches = [
        np.bincount(ngrams.clip_indices, ngrams.clipped_counts, len(lengths))
        for ngrams in candidates.ngrams
    ]
    totals = [np.maximum(lengths - offset, 0) for offset in range(MAX_ORDER)]
    statistics = np.stack([*matches, *totals, closest_lengths], axis=1, dtype=np.float64)
    orders = range(1, MAX_ORDER + 1)
    return [PooledScore(statistics, partial(_score_bleu_statistics, order)) for order in orders]


def _score_bleu_statistics(order: int, sums: FloatArray) -> FloatArray:
    matches, totals = sums[..., :order], sums[..., MAX_ORDER : MAX_ORDER + order]
    precisions = (matches + _NUMERATOR_EPSILON) / (totals + _DENOMINATOR_EPSILON)
    length_ratio = (totals[..., 0] + _NUMERATOR_EPSILON) / (sums[..., -1] + _DENOMINATOR_EPSILON)
    brevity_penalty = np.exp(np.minimum(1 - 1 / length_ratio, 0))
    score: FloatArray = precisions.prod(axis=-1) ** (1 / order) * brevity_penalty
    return score


class RougeL:
    """ROUGE-L against `references`, by a bit-parallel longest common subsequence (LCS)."""

    def __init__(self, references: ReferenceIndex) -> None:
        self._references, sentences = references, references.sentences
        # Sorted longest first, the sentences that have a token at a given position form a prefix.
        self._order = np.argsort(-sentences.lengths, kind="stable")
        offsets = _compute_offsets(sentences.lengths)[self._order]
        clip_indices = references.clip_indices[sentences.sentence_indices]
        pairs, _ = references.find_unigram_pairs(sentences.token_ids, clip_indices)
        self._pairs_by_position = [
            pairs[offsets[:sentence_count] + position]
            for position, sentence_count in enumerate(np.bincount(sentences.positions))
        ]

    def __call__(self, candidates: MatchedCandidates) -> PooledScore:
        references, lcs_lengths = self._references, self._compute_lcs_lengths(candidates.sentences)
        max_lcs_lengths = np.maximum.reduceat(lcs_lengths, references.clip_offsets)
        precision = max_lcs_lengths / np.maximum(candidates.sentences.lengths, 1)
        recalls = lcs_lengths / np.maximum(references.sentences.lengths, 1)
        recall = np.maximum.reduceat(recalls, references.clip_offsets)
        denominator = np.where(recall > 0, recall + _ROUGE_BETA**2 * precision, 1)
        return PooledScore.mean((1 + _ROUGE_BETA**2) * precision * recall / denominator)

    def _compute_lcs_lengths(self, candidates: PackedSentences) -> IntArray:
        """Return the LCS length of each reference sentence with its clip's candidate."""
        references = self._references
        # One bit per candidate token. Python integers take over beyond 64 tokens.
        dtype = np.dtype(np.uint64 if candidates.lengths.max() <= 64 else object)
        pairs, is_found = references.find_unigram_pairs(
            candidates.token_ids, candidates.sentence_indices
        )
        position_masks = np.zeros(len(references.ngrams[0].pair_keys), dtype)
        position_bits = np.ones(1, dtype) << candidates.positions[is_found].astype(dtype)
        np.add.at(position_masks, pairs[is_found], position_bits)
        # Hyyrö's recurrence clears one bit for each token of the LCS.
        state = ~np.zeros(len(self._order), dtype)
        for pair_indices in self._pairs_by_position:
            active = state[: len(pair_indices)]
            matches = active & position_masks[pair_indices]
            active[:] = (active + matches) | (active - matches)
        lcs_lengths = np.empty_like(self._order)
        lcs_lengths[self._order] = list(map(int.bit_count, (~state).tolist()))
        return lcs_lengths


class CiderD:
    """CIDEr-D, with the inverse document frequencies (IDF) of `references`."""

    def __init__(self, references: ReferenceIndex) -> None:
        self._references = references
        self._entry_weights = []  # per order: the factors that do not depend on the candidates
        sentence_count = len(references.clip_indices)
        for ngrams in references.ngrams:
            idf = self._compute_idf(ngrams.document_frequencies[ngrams.entry_ngram_ids])
            counts, sentence_indices = ngrams.entry_counts, ngrams.entry_sentence_indices
            norms = _compute_norms(sentence_indices, counts * idf, sentence_count)
            self._entry_weights.append(counts * idf**2 / norms[sentence_indices])

    def __call__(self, candidates: MatchedCandidates) -> PooledScore:
        references, clip_indices = self._references, self._references.clip_indices
        similarities = np.zeros(len(clip_indices))
        orders = zip(references.ngrams, candidates.ngrams, self._entry_weights, strict=True)
        for reference, candidate, weights in orders:
            tf_idf = candidate.counts * self._compute_idf(candidate.document_frequencies)
            norms = _compute_norms(candidate.clip_indices, tf_idf, references.clip_count)
            candidate_counts = candidate.pair_counts[reference.entry_pair_indices]
            terms = np.minimum(candidate_counts, reference.entry_counts) * weights
            products = np.bincount(reference.entry_sentence_indices, terms, len(similarities))
            similarities += products / norms[clip_indices]
        gaps = references.sentences.lengths - candidates.sentences.lengths[clip_indices]
        similarities *= np.exp(-(gaps**2) / (2 * CIDER_SIGMA**2))
        sums = np.add.reduceat(similarities, references.clip_offsets)
        return PooledScore.mean(10 * sums / (MAX_ORDER * references.reference_counts))

    def _compute_idf(self, document_frequencies: IntArray) -> FloatArray:
        document_count = self._references.document_count
        idf: FloatArray = np.log(document_count / np.maximum(document_frequencies, 1))
        return idf


def _compute_norms(row_indices: IntArray, values: FloatArray, row_count: int) -> FloatArray:
    """Return the L2 norms of sparse rows. A zero row gets 1, as its dot products are 0 anyway."""
    squares = np.bincount(row_indices, values**2, row_count)
    return np.sqrt(np.where(squares > 0, squares, 1))


def _match_ngrams(
    reference: ReferenceNgrams, ngram_ids: IntArray, clip_indices: IntArray
) -> CandidateNgrams:
    entries, counts = np.unique(_pack_keys(ngram_ids, clip_indices), return_counts=True)
    entry_ngrams, entry_clips = _unpack_keys(entries)
    is_known = entry_ngrams < len(reference.keys)
    frequencies = np.zeros_like(counts)
    frequencies[is_known] = reference.document_frequencies[entry_ngrams[is_known]]
    indices, is_found = _search_sorted(reference.pair_keys, entries)
    pair_indices, found_counts = indices[is_found], counts[is_found]
    pair_counts, clipped_counts = np.zeros_like(reference.pair_max_counts), np.zeros_like(counts)
    pair_counts[pair_indices] = found_counts
    clipped_counts[is_found] = np.minimum(found_counts, reference.pair_max_counts[pair_indices])
    return CandidateNgrams(entry_clips, counts, frequencies, pair_counts, clipped_counts)


def _search_sorted(keys: IntArray, queries: IntArray) -> tuple[IntArray, NDArray[np.bool_]]:
    """Return each query's index in sorted `keys`, and whether it is present.

    It is much faster if `queries` is sorted too.
    """
    indices = np.searchsorted(keys, queries)
    is_found = indices < len(keys)
    is_found[is_found] = keys[indices[is_found]] == queries[is_found]
    return indices, is_found


def _compute_offsets(lengths: IntArray) -> IntArray:
    return np.cumsum(lengths) - lengths


def _pack_keys(high: IntArray, low: IntArray) -> IntArray:
    return high << 32 | low


def _unpack_keys(keys: IntArray) -> tuple[IntArray, IntArray]:
    return keys >> 32, keys & 0xFFFFFFFF
