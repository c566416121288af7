import hashlib
import json
import random

import numpy as np
import pytest
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge

from aac_datasets.base.errors import DataError, UsageError
from aac_datasets.metrics import TOKENIZATIONS, Scorer, paired_test
from aac_datasets.metrics.registry import COMPOSITE_METRICS, threshold_errors

PUBLISHED = {
    "bleu_1": 0.6051047003,
    "bleu_2": 0.4019568595,
    "bleu_3": 0.2716314632,
    "bleu_4": 0.1788488808,
    "rouge_l": 0.3965672506,
    "cider_d": 0.4817801446,
    "vocabulary": 636,
}
REFERENCES = [["A dog barks.", "A dog is barking"], ["Rain falls on a roof."], ["A bell rings."]]
CANDIDATES = ["A dog barks", "rain falls", "a dog rings"]


@pytest.mark.parametrize("tokenization", TOKENIZATIONS)
def test_scorer_equals_golden_scores(golden, tokenization):
    scores = Scorer(golden.references, tokenization=tokenization).score(
        golden.get_texts("candidate")
    )
    assert scores.corpus == pytest.approx(PUBLISHED, abs=1e-9)
    assert scores.per_clip.keys() == PUBLISHED.keys() - {"vocabulary"}
    for metric, values in scores.per_clip.items():
        np.testing.assert_allclose(values, golden.get_scores(metric), rtol=1e-12, atol=0)
        low, high = scores.intervals[metric]
        assert low < scores.corpus[metric] < high


@pytest.mark.parametrize("metric", ["spider", "spider_fl", "fense"])
def test_composite_metrics_equal_golden_scores(golden, metric):
    combine, first, second = COMPOSITE_METRICS[metric]
    assert (
        threshold_errors(golden.get_scores("fer_error_prob")).tolist()
        == golden.get_scores("fer").tolist()
    )
    combined = combine(golden.get_scores(first), golden.get_scores(second))
    np.testing.assert_allclose(
        combined, golden.get_scores(metric), atol=1e-7
    )  # the golden values are float32


@pytest.mark.parametrize("seed", range(30))
def test_scorer_equals_coco_toolkit_on_random_text(seed):
    """A small vocabulary makes n-grams repeat. Lengths exceed the 64 bits of the LCS state."""
    generator = random.Random(seed)
    words, max_length = (
        "abcdefg"[: generator.randint(2, 7)],
        generator.choice([1, 3, 12, 64, 65, 90]),
    )

    def make_text(min_length, extra=""):
        length = generator.choice([max_length, generator.randint(min_length, max_length)])
        return " ".join(generator.choices(words + extra, k=length))

    references = [
        [make_text(1) for _ in range(generator.randint(1, 5))]
        for _ in range(generator.randint(2, 9))
    ]
    candidates = [make_text(0, "yz") for _ in references]
    scores = Scorer(references, tokenization="none").score(candidates)

    inputs = dict(enumerate(references)), {n: [text] for n, text in enumerate(candidates)}
    corpus, per_clip = Bleu(4).compute_score(*inputs, verbose=0)
    expected = {f"bleu_{n + 1}": (corpus[n], per_clip[n]) for n in range(4)}
    expected |= {
        "rouge_l": Rouge().compute_score(*inputs),
        "cider_d": Cider().compute_score(*inputs),
    }
    for metric, (total, values) in expected.items():
        assert scores.corpus[metric] == pytest.approx(total, abs=1e-12)
        np.testing.assert_allclose(scores.per_clip[metric], values, atol=1e-12)


def test_scorer_returns_zero_for_references_without_words():
    scores = Scorer([["..."], ["!"]]).score(["a dog", ""])
    assert scores.corpus == pytest.approx(dict.fromkeys(PUBLISHED, 0) | {"vocabulary": 2}, abs=1e-6)


def test_scorer_keeps_no_state_between_calls():
    scorer = Scorer(REFERENCES)
    before = scorer.score(CANDIDATES)
    scorer.corpus_scores(["new words", "other new words", "more"])
    assert scorer.score(CANDIDATES).to_dict() == before.to_dict()
    assert scorer.corpus_scores(CANDIDATES, "cider_d") == {"cider_d": before.corpus["cider_d"]}


def test_scorer_ignores_blank_references():
    padded = [[*texts, "", " "] for texts in REFERENCES]
    assert Scorer(padded).corpus_scores(CANDIDATES) == Scorer(REFERENCES).corpus_scores(CANDIDATES)


def test_scores_to_dict_has_documented_keys():
    scorer = Scorer(REFERENCES, ["rouge_l", "vocabulary"], names=["b.wav", "a.flac", "c.wav"])
    result = json.loads(json.dumps(scorer.score(CANDIDATES, seed=3).to_dict(), allow_nan=False))
    assert list(result["intervals"]) == ["rouge_l"]
    assert (result["vocabulary"], result["clips"], result["tokenization"]) == (6, 3, "ptb")
    assert result["bootstrap"] == {"resamples": 1000, "seed": 3, "confidence": 0.95}
    assert result["clip_list_hash"] == hashlib.sha256(b"a\nb\nc\n").hexdigest()


@pytest.mark.parametrize(
    ("references", "options", "message"),
    [
        (REFERENCES, {"metrics": ["cider"]}, "Unknown metric 'cider'. Choose from: bleu_1"),
        (REFERENCES, {"tokenization": "spacy"}, "Unknown tokenization"),
        (REFERENCES, {"names": ["a"]}, "1 names for 3 clips"),
        (REFERENCES, {"metrics": "custom_fense"}, "both or neither"),
        (REFERENCES, {"metrics": "fense", "sentence_model": "other"}, "both or neither"),
        (REFERENCES[:1], {}, "two clips or more"),
        ([], {}, "no clips"),
        (CANDIDATES, {}, "a list of reference captions for each clip"),
        (dict(enumerate(REFERENCES)), {}, "a list of reference captions for each clip"),
        ([["a"], [""]], {"names": ["x.wav", "y.wav"]}, "no reference caption for 'y.wav'"),
        ([["a"], [float("nan")]], {}, "not a string"),
        ([["a"], ["a" * 10_001]], {}, "limit of 10,000 characters"),
    ],
)
def test_scorer_rejects_invalid_arguments(references, options, message):
    with pytest.raises((UsageError, DataError), match=message):
        Scorer(references, **options)


@pytest.mark.parametrize("candidates", [CANDIDATES[:2], "abc", dict.fromkeys(CANDIDATES)])
def test_scorer_requires_one_candidate_per_clip(candidates):
    with pytest.raises(UsageError, match="a list of 3 candidates"):
        Scorer(REFERENCES).score(candidates)


def test_paired_test_rejects_different_references():
    first, second = (
        Scorer(references).score(CANDIDATES) for references in (REFERENCES, REFERENCES[::-1])
    )
    with pytest.raises(UsageError, match="differ in their references"):
        paired_test(first, second)
