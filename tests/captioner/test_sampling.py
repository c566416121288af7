from collections import Counter
from dataclasses import replace

import pytest
import torch

from aac_datasets.backends.device import exact_float32
from aac_datasets.base.errors import DataError
from aac_datasets.captioner import Batch, Search, beam_search, caption_losses, search
from aac_datasets.captioner.search import Member, TokenGenerator
from aac_datasets.nn.decoding import TokenSearch, run_sampling
from tests.support.captioner import make_small_network, pack_clips
from tests.support.emulated_device import count_operations

SETTINGS = Search(3, 1, 8, num_samples=6, temperature=1.0)


def draw_samples(network, clips, settings=SETTINGS):
    generator = TokenGenerator([Member(network)], [4, 5])
    return generator.draw_samples(*pack_clips(clips), torch.ones(len(clips)).long(), settings)


def get_tokens(results):
    return [[hypothesis.tokens for hypothesis in hypotheses] for hypotheses in results]


@pytest.fixture
def network():
    return make_small_network(40, 2).eval()


@pytest.fixture
def clips(network):
    return [3 * torch.randn(length, 8) for length in (4, 1, 9, 4)]


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [
        (1, 1, {0: 100, 1: 400, 2: 100, 3: 200}),
        (1, 0.6, {1: 533, 3: 267}),
        (0.5, 0.9, {1: 640, 3: 160}),
        (1, 0, {1: 800}),
    ],
)
def test_run_sampling_draws_from_tempered_nucleus(temperature, top_p, expected):
    logits = torch.tensor([1.0, 4, 1, 2, 0]).log()
    [samples] = run_sampling(
        lambda step: logits.repeat(len(step.tokens), 1),
        torch.tensor([0]),
        TokenSearch(1, 0, 1, "none"),
        eos_id=4,
        quantiles=(torch.arange(800.0).view(1, -1, 1) + 0.5) / 800,
        temperature=temperature,
        top_p=top_p,
    )
    assert Counter(sample.tokens[0] for sample in samples) == expected


def test_draw_samples_scores_equal_teacher_forcing(network, clips):
    with torch.no_grad():
        network.decoder.classifier.bias[0] = -100  # `Batch` reads <pad> as padding
    settings = Search(3, 0, 8, "none", num_samples=40, temperature=0.6)  # in two groups
    for clip, samples in zip(clips, draw_samples(network, clips, settings), strict=True):
        assert len(samples) == 40
        batch = Batch.of([clip] * 40, [[1, *sample.tokens] for sample in samples])
        expected = (-caption_losses(network, batch)).tolist()
        assert [sample.score for sample in samples] == pytest.approx(expected, abs=1e-4)


def test_draw_samples_obeys_length_limits_and_ban(network, clips):
    results = draw_samples(
        network, clips, replace(SETTINGS, min_tokens=4, ban="all", num_samples=30)
    )
    samples = [tokens for clip in get_tokens(results) for tokens in clip]
    assert {len(tokens) for tokens in samples} == {5, 6, 7, 8}
    assert all(len({1, *tokens}) == len(tokens) + 1 for tokens in samples)


def test_draw_samples_depends_on_seed_and_clip_only(network, clips):
    expected, rng_state = get_tokens(draw_samples(network, clips)), torch.get_rng_state()
    assert [get_tokens(draw_samples(network, [clip]))[0] for clip in clips] == expected
    rounded = [clip * (1 + 2e-7) for clip in reversed(clips)]
    assert get_tokens(draw_samples(network, rounded)) == expected[::-1]
    more = get_tokens(draw_samples(network, clips, replace(SETTINGS, num_samples=35)))
    assert [samples[:6] for samples in more] == expected
    assert get_tokens(draw_samples(network, clips, replace(SETTINGS, sample_seed=1))) != expected
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_draw_samples_does_not_depend_on_grouping(network, clips, monkeypatch):
    settings = replace(SETTINGS, num_samples=7)
    expected = get_tokens(draw_samples(network, clips, settings))
    # Three groups of three samples per clip, in batches that split a clip's groups.
    monkeypatch.setattr(search, "get_max_sample_width", lambda *_: 3)
    monkeypatch.setattr(search, "get_key_value_capacity", lambda _: 70)
    assert get_tokens(draw_samples(network, clips, settings)) == expected


def test_draw_samples_uses_other_random_numbers_for_each_clip(network, clips):
    with torch.no_grad():
        network.projection[2].weight.zero_()  # all clips have the same distribution
    assert len({str(samples) for samples in get_tokens(draw_samples(network, clips))}) == len(clips)


def test_draw_samples_with_smallest_nucleus_is_greedy(network, clips):
    greedy = beam_search(network, *pack_clips(clips), [1] * 4, Search(1, 1, 8), [4, 5])
    samples = draw_samples(network, clips, replace(SETTINGS, top_p=0.0, num_samples=1))
    assert get_tokens(samples) == get_tokens(greedy)


def test_draw_samples_reports_output_that_is_not_finite(clips):
    with pytest.raises(DataError, match="found no caption"):
        draw_samples(make_small_network(6, torch.nan), clips)


def test_draw_samples_on_accelerator_equals_cpu(network, clips, accelerator):
    expected = get_tokens(draw_samples(network, clips))
    with exact_float32(accelerator):
        assert get_tokens(draw_samples(network.to(accelerator), clips)) == expected


def test_draw_samples_of_20_steps_stays_on_device(clips, emulated_device):
    network = make_small_network(40, -1).to(emulated_device)
    with count_operations() as counts:
        samples = draw_samples(network, clips, Search())
    assert max(len(sample.tokens) for sample in samples[0]) == 20
    assert counts.synchronizations <= 8
    assert counts.copies <= 20
