"""`Scorer` on subsets of its clips, and with several candidates per clip."""

import numpy as np
import pytest

from aac_datasets.base.errors import UsageError
from aac_datasets.metrics import Scorer

WORDS = "a dog cat barks meows rain falls on the roof loudly".split()
NAMES = [f"{index}.wav" for index in range(30)]


def sample_captions(generator, count):
    return [" ".join(generator.choice(WORDS, generator.integers(1, 9))) for _ in range(count)]


@pytest.fixture(scope="module")
def scorer():
    generator = np.random.default_rng(0)
    return Scorer([sample_captions(generator, 1 + n % 4) for n in range(30)], names=NAMES)


def test_subset_scores_match_scoring_from_scratch(scorer):
    captions, indices = sample_captions(np.random.default_rng(1), 30), [17, 3, 29, 4, 8]
    subset, names = [captions[i] for i in indices], [NAMES[i] for i in indices]
    actual = scorer.score(subset, clips=indices)
    separate = Scorer([scorer.references[i] for i in indices], names=names).score(subset)
    cider_d = scorer.score(captions).per_clip["cider_d"][indices].mean()
    assert actual.corpus == pytest.approx(separate.corpus | {"cider_d": cider_d})
    assert separate.corpus["cider_d"] != pytest.approx(cider_d)  # other document frequencies
    assert (actual.names, actual.clip_list_hash) == (names, separate.clip_list_hash)
    assert scorer.corpus_scores(subset, clips=names) == actual.corpus


def test_score_candidates_matches_one_candidate_at_a_time(scorer):
    generator, indices = np.random.default_rng(2), np.array([5, 0, 5, 21])
    candidates = [sample_captions(generator, count) for count in (3, 1, 2)]
    candidates.append(["", "unseen words here", scorer.references[21][0]])
    actual = scorer.score_candidates(candidates, clips=indices)
    assert list(actual) == [name for name in scorer.metrics if name != "vocabulary"]
    assert np.isnan(actual["cider_d"]).sum(axis=1).tolist() == [0, 2, 1, 0]
    for row, (index, captions) in enumerate(zip(indices, candidates, strict=True)):
        for column, caption in enumerate(captions):
            for name, values in scorer.score([caption] * 30, resamples=1).per_clip.items():
                assert actual[name][row, column] == pytest.approx(values[index])


@pytest.mark.parametrize("clips", [[30], [-1], ["x.wav"], [True], [0.0], [], "0.wav", 3])
def test_scorer_rejects_invalid_clips(scorer, clips):
    with pytest.raises(UsageError, match=r"^clips "):
        scorer.corpus_scores(["a dog"], clips=clips)


@pytest.mark.parametrize("candidates", [["a dog"], [[]], [["a"], ["b"]]])
def test_score_candidates_requires_one_list_per_clip(scorer, candidates):
    with pytest.raises(UsageError, match="non-empty list of candidates"):
        scorer.score_candidates(candidates, clips=[0])
