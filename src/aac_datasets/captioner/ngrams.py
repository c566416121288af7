"""CIDEr-D's n-gram weights with the document frequencies of a training set, as sparse matrices.

CIDEr-D is linear in the reference's weights, apart from its length penalty. So its expectation over
references needs only their expected weights and the distribution of their lengths.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count, repeat
from typing import NamedTuple, Self

import numpy as np
import scipy  # imports each subpackage on first use

from aac_datasets.metrics.bootstrap import FloatArray
from aac_datasets.metrics.ngram_metrics import CIDER_SIGMA, MAX_ORDER, IntArray, Tokens

Ngram = tuple[str, ...]

_MIN_DOCUMENT_FREQUENCY = 4
_MAX_NGRAM_COUNT = 2**14
# The metric counts frequencies in the test set, where no IDF exceeds the logarithm of its size.
_TYPICAL_TEST_CLIP_COUNT = 2000


class NgramWeights(NamedTuple):
    """The n-grams of some sentences. An entry is a distinct (sentence, n-gram)."""

    lengths: IntArray  # (sentences,) in words
    sentence_indices: IntArray  # (entries,)
    ngram_ids: IntArray  # (entries,) equal for equal n-grams among these sentences
    table_indices: IntArray  # (entries,) in the `NgramTable`, or -1
    counts: IntArray  # (entries,)
    weights: FloatArray  # (entries,) IDF over the norm of the sentence's TF-IDF vector of the order


class NgramTable:
    """The frequent n-grams of a set of captions.

    Args:
        ngrams: Sorted by order, so that the words come first.
        idf: (n-grams,) inverse document frequencies, in nats.
        default_idf: That of all other n-grams. Without `ngrams`, all n-grams have equal weight.

    Attributes:
        words: The unigrams.
        indices: The index of each n-gram.
    """

    def __init__(
        self, ngrams: Iterable[Ngram] = (), idf: Iterable[float] = (), default_idf: float = 1.0
    ) -> None:
        self.ngrams, self.idf, self.default_idf = list(ngrams), np.fromiter(idf, float), default_idf
        if len(self.idf) != len(self.ngrams) or not (np.append(self.idf, default_idf) > 0).all():
            raise ValueError("idf must have a positive value for each n-gram")
        self.indices = {ngram: index for index, ngram in enumerate(self.ngrams)}
        self.words = [ngram[0] for ngram in self.ngrams if len(ngram) == 1]
        self._idf_with_default = np.append(self.idf, default_idf)

    @classmethod
    def from_captions(cls, captions: Sequence[Sequence[Tokens]]) -> Self:
        """Keep the n-grams that occur in the most clips. `captions` has those of each clip."""
        frequencies = Counter(
            chain.from_iterable(set(chain.from_iterable(map(_iter_ngrams, c))) for c in captions)
        )
        frequent = [key for key, total in frequencies.items() if total >= _MIN_DOCUMENT_FREQUENCY]
        frequent.sort(key=lambda ngram: (-frequencies[ngram], ngram))
        ngrams = sorted(frequent[:_MAX_NGRAM_COUNT], key=lambda ngram: (len(ngram), ngram))
        document_count = len(captions) + 1  # so that no IDF is 0
        max_idf = math.log(min(document_count, _TYPICAL_TEST_CLIP_COUNT))
        idf = (min(math.log(document_count / frequencies[ngram]), max_idf) for ngram in ngrams)
        return cls(ngrams, idf, max_idf)

    def __len__(self) -> int:
        return len(self.ngrams)

    def compute_weights(self, sentences: Sequence[Tokens]) -> NgramWeights:
        """Count and weight the n-grams of `sentences`."""
        ids = defaultdict[Ngram, int](count().__next__)
        ngrams = chain.from_iterable(map(_iter_ngrams, sentences))
        occurrence_ids = np.fromiter(map(ids.__getitem__, ngrams), np.int64)
        lengths = np.fromiter(map(len, sentences), np.int64)
        totals = np.maximum(lengths[:, None] - np.arange(MAX_ORDER), 0).sum(1)
        keys = np.repeat(np.arange(len(sentences)), totals) * len(ids) + occurrence_ids
        keys, counts = np.unique(keys, return_counts=True)
        sentence_indices, ngram_ids = np.divmod(keys, max(len(ids), 1))
        table_indices = np.fromiter(map(self.indices.get, ids, repeat(-1)), np.int64)[ngram_ids]
        idf = self._idf_with_default[table_indices]
        groups = sentence_indices * MAX_ORDER + np.fromiter(map(len, ids), np.int64)[ngram_ids]
        norms = np.sqrt(np.bincount(groups, (counts * idf) ** 2))[groups]
        return NgramWeights(
            lengths, sentence_indices, ngram_ids, table_indices, counts, idf / norms
        )

    def count_words(self, sentences: NgramWeights) -> "scipy.sparse.csr_array":
        """Return the (sentences, words) counts of this table's words."""
        is_word = (sentences.table_indices >= 0) & (sentences.table_indices < len(self.words))
        indices = sentences.sentence_indices[is_word], sentences.table_indices[is_word]
        shape = len(sentences.lengths), len(self.words)
        return scipy.sparse.csr_array(
            (sentences.counts[is_word].astype(np.float32), indices), shape
        )


def compute_consensus(sentences: NgramWeights, sample_counts: IntArray) -> FloatArray:
    """Return the (sentences,) mean CIDEr-D / 10 of each sentence, with the samples as references.

    One draw of a sentence is left out of its own references. Otherwise every sample would outscore
    the sentences that only beam search found.

    Args:
        sentences: The distinct candidates.
        sample_counts: (sentences,) how often each was sampled.
    """
    # min(a, b) is the number of levels k >= 1 that both counts reach, so it is a dot product.
    entries = np.repeat(np.arange(len(sentences.counts)), sentences.counts)
    levels = np.arange(len(entries)) - (sentences.counts.cumsum() - sentences.counts)[entries]
    id_count, lengths = sentences.ngram_ids.max(initial=0) + 1, sentences.lengths
    indices = sentences.sentence_indices[entries], levels * id_count + sentences.ngram_ids[entries]
    shape = len(lengths), (levels.max(initial=0) + 1) * id_count
    candidates = scipy.sparse.csr_array((sentences.weights[entries], indices), shape)
    references = scipy.sparse.csr_array(
        ((sentences.weights * sentences.counts)[entries], indices), shape
    )
    products = (candidates @ references.T).toarray() * compute_length_penalties(lengths, lengths)
    is_sampled = sample_counts > 0
    sums = products @ sample_counts - is_sampled * products.diagonal()
    consensus: FloatArray = sums / (MAX_ORDER * np.maximum(sample_counts.sum() - is_sampled, 1))
    return consensus


def compute_expected_cider(
    sentences: NgramWeights, expected_weights: FloatArray, length_probabilities: FloatArray
) -> FloatArray:
    """Return the (sentences,) expected CIDEr-D / 10, if n-grams and length are independent.

    An n-gram that a sentence repeats counts once.

    Args:
        sentences: The candidates.
        expected_weights: (table size,) expectation of the reference's `counts * weights`.
        length_probabilities: Probability that the reference has 0, 1, 2... words.
    """
    terms = sentences.weights * np.append(expected_weights, 0)[sentences.table_indices]
    products = np.bincount(sentences.sentence_indices, terms, len(sentences.lengths))
    penalties = compute_length_penalties(sentences.lengths, np.arange(len(length_probabilities)))
    expected: FloatArray = products * (penalties @ length_probabilities) / MAX_ORDER
    return expected


def compute_length_penalties(lengths: IntArray, reference_lengths: IntArray) -> FloatArray:
    """Return CIDEr-D's (lengths, reference lengths) Gaussian factors."""
    return np.exp(-((lengths[:, None] - reference_lengths) ** 2) / (2 * CIDER_SIGMA**2))


def _iter_ngrams(words: Tokens) -> Iterator[Ngram]:
    suffixes = [words[start:] for start in range(MAX_ORDER)]
    return chain.from_iterable(
        zip(*suffixes[:order], strict=False) for order in range(1, MAX_ORDER + 1)
    )
