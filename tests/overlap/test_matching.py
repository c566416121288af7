import itertools

import numpy as np
import pandas as pd
import pytest

from aac_datasets.overlap import matching
from aac_datasets.overlap.matching import find_matches
from tests.support.sounds import (
    SAMPLE_RATE,
    make_common_sounds,
    make_dither,
    make_rain,
    randomize_phase,
)


def cut_samples(samples, start, stop):
    return samples[round(start * SAMPLE_RATE) : round(stop * SAMPLE_RATE)]


def get_pairs(matches):
    return list(zip(matches["row_a"], matches["row_b"], strict=True))


def test_find_matches_locates_excerpt_at_any_offset(clips):
    recording = make_rain(0, 20)
    starts = 30_000 + np.arange(0, 128, 9)
    excerpts = clips("b", [recording[start : start + 5 * SAMPLE_RATE] for start in starts])
    matches = find_matches(clips("a", [make_rain(1, 20), recording]), excerpts)
    assert list(matches) == ["row_a", "row_b", "offset", "seconds", "score"]
    assert get_pairs(matches) == [(1, row) for row in range(len(starts))]
    assert matches["offset"].to_numpy() == pytest.approx(starts / SAMPLE_RATE, abs=1e-4)
    assert matches["seconds"].to_numpy() == pytest.approx(5, abs=0.01)


def test_find_matches_locates_partial_overlap(clips):
    recording = make_rain(0, 20)
    (match,) = find_matches(
        clips("a", [cut_samples(recording, 7, 20)]),
        clips("b", [-0.1 * cut_samples(recording, 0, 10)]),
    ).itertuples()
    assert (match.offset, match.seconds) == pytest.approx((-7, 3), abs=0.01)


def test_find_matches_locates_spliced_interval(clips):
    excerpt = make_rain(0, 3)
    a = clips("a", [np.r_[make_rain(1, 11), excerpt, make_rain(2, 6)]])
    (match,) = find_matches(
        a, clips("b", [np.r_[make_rain(3, 4), excerpt, make_rain(4, 9)]])
    ).itertuples()
    assert match.offset == pytest.approx(7, abs=1e-3)
    assert match.seconds == pytest.approx(3, abs=0.4)


def test_find_matches_locates_short_and_long_excerpts(clips):
    recording = make_rain(0, 300)
    matches = find_matches(
        clips("a", [recording]),
        clips("b", [cut_samples(recording, 261.7, 262.7), cut_samples(recording, 20.3, 250.3)]),
    )
    assert matches["offset"].tolist() == pytest.approx([261.7, 20.3], abs=1e-3)
    assert matches["seconds"].tolist() == pytest.approx([1, 230], abs=0.01)


def test_find_matches_reports_looped_recording_once(clips):
    loop = make_rain(0, 2.7)
    (match,) = find_matches(clips("a", [np.tile(loop, 30)]), clips("b", [loop])).itertuples()
    assert match.offset / 2.7 == pytest.approx(round(match.offset / 2.7), abs=1e-3)


def test_find_matches_is_symmetric(clips):
    recording = make_rain(0, 30)
    a = clips(
        "a", [cut_samples(recording, 0, 12), cut_samples(recording, 9.1, 30), make_rain(1, 5)]
    )
    b = clips(
        "b",
        [
            cut_samples(recording, 10.003, 15),
            cut_samples(recording, 0, 12),
            cut_samples(recording, 5.5, 11),
        ],
    )
    forward, backward = find_matches(a, b), find_matches(b, a)
    backward = backward.assign(
        row_a=backward["row_b"], row_b=backward["row_a"], offset=-backward["offset"]
    )
    assert len(forward) == 6
    pd.testing.assert_frame_equal(
        forward, backward.sort_values(["row_a", "row_b"], ignore_index=True), check_exact=True
    )


def test_find_matches_reports_each_pair_once_within_one_set(clips):
    recording = make_rain(0, 10)
    table = clips("a", [cut_samples(recording, 2, 8), recording, make_rain(1, 5), recording])
    matches = find_matches(table, table)
    assert get_pairs(matches) == [(0, 1), (0, 3), (1, 3)]
    assert matches["offset"].tolist() == [-2, -2, 0]
    assert matches["seconds"].tolist() == [6, 6, 10]


def test_find_matches_is_independent_of_batch_size(clips, monkeypatch):
    recording = make_rain(0, 30)
    table = clips("a", [cut_samples(recording, 2.1 * n, 2.1 * n + 6) for n in range(10)])
    expected = find_matches(table, table)
    assert len(expected) == 17
    for limit in ("_BATCH_HITS", "_MIN_BATCH_KEYS"):
        monkeypatch.setattr(matching, limit, 50)
        pd.testing.assert_frame_equal(find_matches(table, table), expected)


def test_find_matches_ignores_frequent_keys(clips, monkeypatch):
    table = clips("a", [gain * make_rain(0, 5) for gain in (1, 0.5, 0.25, 2)], subtype="FLOAT")
    assert len(find_matches(table, table)) == 6
    monkeypatch.setattr(matching, "MAX_KEY_USES", 1)
    assert find_matches(table, table).empty


@pytest.mark.parametrize(("subtype", "gain"), [("PCM_16", 1e-2), ("PCM_24", 1e-4), ("FLOAT", 1e-4)])
def test_find_matches_finds_quiet_copy(clips, subtype, gain):
    quiet = clips("b", [gain * cut_samples(make_rain(0, 10), 1.234, 6)], subtype=subtype)
    assert get_pairs(find_matches(clips("a", [make_rain(0, 10)]), quiet)) == [(0, 0)]


def test_find_matches_rejects_similar_recordings(clips):
    random = np.random.default_rng(0)
    sounds = [make_rain(seed, 10) for seed in range(30)]
    table = clips("a", sounds + [randomize_phase(samples, random) for samples in sounds])
    assert not table.featureless
    assert find_matches(table, table).empty


@pytest.mark.parametrize("rate", [8000, 44100])
def test_find_matches_ignores_featureless_clips(clips, rate):
    noise = make_dither(0, 6, rate)
    sounds = [np.zeros(rate), np.zeros(rate), noise, noise[rate:], np.full(rate, 0.1), [0.5]]
    table = clips("a", [*sounds, make_rain(0, 0.1, rate), make_rain(0, 0.1, rate)], rate)
    assert table.featureless == list(range(8))
    matches = find_matches(table, table)
    assert matches.empty
    assert matches["row_a"].dtype == np.int64


@pytest.mark.parametrize(
    "padding",
    [
        np.zeros(6 * SAMPLE_RATE),
        make_dither(0, 6),
        np.random.default_rng(0).integers(-1, 2, 6 * SAMPLE_RATE) / 2**15,
    ],
    ids=["zeros", "dither", "last bit"],
)
def test_find_matches_ignores_shared_padding(clips, padding):
    table = clips("a", [np.r_[padding, make_rain(seed, 1), padding] for seed in range(4)])
    assert not table.featureless
    assert find_matches(table, table).empty


@pytest.mark.parametrize("name", make_common_sounds(1))
def test_find_matches_rejects_common_hum_or_click(clips, name):
    sound = 0.4 * make_common_sounds(7)[name]
    gains = itertools.chain(*[(0, 0.01, 0.1, 1)] * 2)
    table = clips("a", [sound + gain * make_rain(seed, 7) for seed, gain in enumerate(gains)])
    assert find_matches(table, table).empty


@pytest.mark.parametrize("name", ["hum", "buzz", "tone", "ping every 0.5 s", "clack every 2.0 s"])
def test_find_matches_finds_copy_under_hum_or_click(clips, name):
    recording = 0.4 * make_common_sounds(15)[name] + 0.3 * make_rain(0, 15)
    (match,) = find_matches(
        clips("a", [recording]), clips("b", [cut_samples(recording, 6.01, 11)])
    ).itertuples()
    assert match.offset == pytest.approx(6.01, abs=1e-3)
