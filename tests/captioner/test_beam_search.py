from contextlib import nullcontext
from itertools import pairwise
from string import ascii_lowercase

import pytest
import torch

from aac_datasets.backends.device import exact_float32
from aac_datasets.base.errors import DataError
from aac_datasets.captioner import Search, Vocabulary, beam_search
from aac_datasets.captioner.model import Model
from aac_datasets.captioner.trainer.graphed_search import GraphedSearch
from tests.support.captioner import (
    GOLDEN_REPEATABLE,
    SMALL,
    PaddedCaptioner,
    load_golden_network,
    make_small_network,
    pack_clips,
)
from tests.support.emulated_device import count_operations
from tests.support.golden import load_golden

GOLDEN_SEARCHES = {f"beam{beam}": Search(beam) for beam in (1, 2, 3)}
GOLDEN_SEARCHES["beam3long"] = Search(3, 14, 16)


@torch.no_grad()
def run_reference_search(reference, clip, start, settings, repeatable):
    """Decode one hypothesis at a time from its full prefix, without a cache."""
    active, finished = [([start], 0.0)], []
    for step in range(settings.max_tokens):
        candidates = []
        for ids, total in active:
            logits = reference(clip[None], torch.tensor([len(clip)]), torch.tensor([ids]))[0, -1]
            banned = {"none": [], "all": ids, "content": [i for i in ids if i not in repeatable]}
            logits[banned[settings.ban] + [2] * (step < settings.min_tokens)] = -torch.inf
            scores = enumerate(logits.log_softmax(0).tolist())
            candidates += [([*ids, i], total + score) for i, score in scores if score > -torch.inf]
        best = sorted(candidates, key=lambda candidate: -candidate[1])[
            : settings.beam - len(finished)
        ]
        active = [o for o in best if o[0][-1] != 2 and step + 1 < settings.max_tokens]
        finished += [(o[0][1:], o[1] / (step + 1)) for o in best if o not in active]
    return sorted(finished, key=lambda hypothesis: -hypothesis[1])


@pytest.mark.parametrize("name", GOLDEN_SEARCHES)
def test_beam_search_equals_golden_values(name, each_real_device):
    expected, network = load_golden("decoder"), load_golden_network().to(each_real_device)
    clips = [
        load_golden(f"convnext_tiny_{n}")["frame_embs"] for n in ("10s", "1p3s") for _ in range(7)
    ]
    starts = list(range(25, 32)) * 2
    with exact_float32(network.device):
        results = beam_search(
            network, *pack_clips(clips), starts, GOLDEN_SEARCHES[name], GOLDEN_REPEATABLE
        )
    tokens, scores = (expected[f"{name}_{part}"].flatten(0, 1) for part in ("tokens", "scores"))
    for hypotheses, clip_tokens, clip_scores in zip(results, tokens, scores, strict=True):
        order = clip_scores.argsort(descending=True)
        padded = [h.tokens + [0] * (tokens.shape[2] - len(h.tokens)) for h in hypotheses]
        assert padded == clip_tokens[order].tolist()
        assert [h.score for h in hypotheses] == pytest.approx(clip_scores[order].tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("vocabulary_size", "eos_bias", "settings"),
    [
        (1100, 3.5, Search(3, 2, 9)),  # large enough for the blockwise top-k
        (40, 2, Search(4, 0, 8, "none")),
        (40, 0, Search(2, 5, 7, "all")),
        (7, 0, Search(9, 1, 6)),  # a beam wider than the vocabulary
    ],
)
def test_beam_search_equals_unbatched_reference(vocabulary_size, eos_bias, settings, monkeypatch):
    monkeypatch.setattr("aac_datasets.captioner.search.get_key_value_capacity", lambda _: 300)
    network, reference = (
        make_small_network(vocabulary_size, eos_bias),
        PaddedCaptioner(SMALL, 8, vocabulary_size).eval(),
    )
    reference.load_state_dict(network.state_dict())
    clips = [3 * torch.randn(length, 8) for length in (4, 1, 400, 9, 9, 2, 17, 3, 5, 6, 1, 8)]
    starts = [1, vocabulary_size - 1, vocabulary_size - 2] * 4
    results = beam_search(network, *pack_clips(clips), starts, settings, [4, 5])
    assert network.training
    for hypotheses, clip, start in zip(results, clips, starts, strict=True):
        expected = run_reference_search(reference, clip, start, settings, [4, 5])
        assert [h.tokens for h in hypotheses] == [tokens for tokens, _ in expected]
        assert [h.score for h in hypotheses] == pytest.approx([s for _, s in expected], abs=1e-4)


def test_beam_search_runs_under_autocast(each_device):
    network, clips = make_small_network(40, 2).to(each_device), [torch.randn(n, 8) for n in (3, 9)]
    expected = beam_search(network, *pack_clips(clips), [1, 1], Search(), ())
    with torch.autocast(each_device.type, torch.bfloat16):
        results = beam_search(network, *pack_clips(clips), [1, 1], Search(), ())
    assert [h[0].score for h in results] == pytest.approx([h[0].score for h in expected], abs=0.1)


@pytest.mark.parametrize(("eos_bias", "min_tokens"), [(0, 10), (torch.nan, 0)])
def test_beam_search_reports_missing_hypothesis(eos_bias, min_tokens):
    network, clips = make_small_network(6, eos_bias), pack_clips([torch.randn(3, 8)])
    with pytest.raises(DataError, match="found no caption"):
        beam_search(network, *clips, [1], Search(min_tokens=min_tokens), ())


def assert_same_hypotheses(actual, expected):
    assert [[h.tokens for h in beam] for beam in actual] == [
        [h.tokens for h in beam] for beam in expected
    ]
    scores = [[h.score for beam in beams for h in beam] for beams in (actual, expected)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-4)


@pytest.mark.parametrize(
    ("vocabulary_size", "eos_bias", "settings"),
    [(40, 2, Search(4, 1, 8)), (7, 0, Search(9, 1, 6))],
)
def test_beam_search_on_accelerator_equals_cpu(vocabulary_size, eos_bias, settings, accelerator):
    network = make_small_network(vocabulary_size, eos_bias)
    arguments = (
        *pack_clips([3 * torch.randn(n, 8) for n in (4, 1, 9, 2)]),
        [1] * 4,
        settings,
        [4, 5],
    )
    expected = beam_search(network, *arguments)
    assert len({len(h.tokens) for beam in expected for h in beam}) > 2
    with exact_float32(accelerator):
        assert_same_hypotheses(beam_search(network.to(accelerator), *arguments), expected)


def test_graphed_search_runs_only_required_steps(accelerator, monkeypatch):
    monkeypatch.setenv("AAC_DATASETS_CUDA_GRAPHS", "1")
    vocabulary = Vocabulary.from_captions([" ".join(ascii_lowercase)])
    network = make_small_network(len(vocabulary), 0).eval().to(accelerator)
    model = Model(network, vocabulary, None, Search(2, 1, 10))
    frames, lengths = pack_clips([torch.randn(n, 8).to(accelerator) for n in (4, 1)])
    search, step_counts = GraphedSearch(model, frames, lengths, [None] * 2, nullcontext), []
    for eos_bias in 9, 9, 9, -9, 9:  # with -9, the four steps of the previous call are too few
        network.decoder.classifier.bias.data[2].fill_(eos_bias)
        assert search.start()() == model.generate_captions(frames, lengths)
        step_counts.append(search._step_count)
    assert step_counts == [4, 4, 4, 10, 4]
    network.decoder.classifier.bias.data.fill_(torch.nan)
    assert search.start()() is None


def test_beam_search_of_20_steps_stays_on_device(emulated_device):
    network = make_small_network(40, -1)
    arguments = *pack_clips([3 * torch.randn(n, 8) for n in (4, 1, 9)]), [1] * 3, Search(), [4, 5]
    expected = beam_search(network, *arguments)
    assert max(len(h.tokens) for beam in expected for h in beam) == 20
    network.to(emulated_device)
    with count_operations() as counts:
        actual = beam_search(network, *arguments)
    assert_same_hypotheses(actual, expected)
    assert counts.synchronizations <= 8
    assert counts.copies <= 20


def test_beam_search_repeats_one_static_step(emulated_device):
    network, calls = make_small_network(40, -9).to(emulated_device), []
    clips = pack_clips([torch.randn(3, 8), torch.randn(5, 8)])
    with count_operations() as counts:
        network.decoder.register_forward_hook(lambda *_: calls.append(len(counts.calls)))
        beam_search(network, *clips, [1, 1], Search(3, 1, 4), ())
    second, third = (counts.calls[start:end] for start, end in pairwise(calls[1:]))
    assert second == third
    assert {kind for kind, _, _ in second} == {"kernel"}
