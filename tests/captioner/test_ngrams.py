"""The reranker's n-gram utilities, against the CIDEr-D metric."""

import numpy as np
import pytest

from aac_datasets.captioner import ngrams
from aac_datasets.captioner.ngrams import NgramTable, compute_consensus, compute_expected_cider
from aac_datasets.metrics.ngram_metrics import CiderD, ReferenceIndex

SENTENCES = [
    text.split()
    for text in (
        "a dog barks and a dog growls and a man speaks",
        "a dog barks",
        "rain falls while a man speaks",
        "rain",
        "a man speaks and a dog barks loudly",
    )
]


def compute_metric_matrix():
    """Return CIDEr-D / 10 by (candidate, reference), with the frequencies of `SENTENCES`."""
    index = ReferenceIndex([[sentence] for sentence in SENTENCES] + [[["silence"]]])
    rows = [CiderD(index)(index.match([sentence] * 6)).per_item[:5] for sentence in SENTENCES]
    return np.array(rows) / 10


@pytest.fixture
def table(monkeypatch):
    monkeypatch.setattr(ngrams, "_MIN_DOCUMENT_FREQUENCY", 1)
    return NgramTable.from_captions([[sentence] for sentence in SENTENCES])


def test_compute_consensus_equals_mean_cider_against_other_samples(table):
    counts = np.array([3, 0, 1, 2, 1])
    consensus = compute_consensus(table.compute_weights(SENTENCES), counts)
    other_counts = np.maximum(counts - np.eye(len(counts)), 0)  # by candidate
    assert consensus == pytest.approx(np.average(compute_metric_matrix(), 1, other_counts))


@pytest.mark.parametrize("reference", [0, 2, 4])
def test_compute_expected_cider_equals_metric_for_certain_reference(table, reference):
    target, expected_weights = table.compute_weights([SENTENCES[reference]]), np.zeros(len(table))
    expected_weights[target.table_indices] = target.counts * target.weights
    length_probabilities = np.arange(20) == len(SENTENCES[reference])
    candidates = table.compute_weights(SENTENCES[1:4])  # those that repeat no word
    scores = compute_expected_cider(candidates, expected_weights, length_probabilities)
    assert scores == pytest.approx(compute_metric_matrix()[1:4, reference])


def test_compute_consensus_accepts_empty_sentences():
    consensus = compute_consensus(NgramTable().compute_weights([[]]), np.array([2]))
    assert consensus.tolist() == [0]


def test_ngram_table_omits_phrases_of_few_clips():
    captions = [[["a", "dog"]]] * 4 + [[["call", "alice"]] * 5]
    assert NgramTable.from_captions(captions).ngrams == [("a",), ("dog",), ("a", "dog")]
