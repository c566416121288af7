"""The leakage check on files, without a trainer."""

from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr

from aac_datasets.corpora.user_data import read_path
from aac_datasets.overlap.leakage import Clip, ClipList, compute_data_digest, find_leakage
from tests.support.sounds import make_rain

RATE = 16000


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_rain(name, seed=0, seconds=4):
    """Write 16-bit audio and return its decoded samples."""
    soundfile.write(name, make_rain(seed, seconds, RATE), RATE, "PCM_16")
    return soundfile.read(name)[0]


def write_tone(name, seconds=4):
    soundfile.write(name, 0.3 * np.sin(2 * np.pi * 440 * np.arange(seconds * RATE) / RATE), RATE)
    return soundfile.read(name)[0]


def make_list(name, *rows, header="file_name"):
    Path(name).write_text("\n".join([header, *rows]))
    return ClipList.from_table(read_path(Path(name)), Path("root")).attach_hashes()


def compare_rows(train_rows, test_rows, header="file_name"):
    """Return which training clips leak, and the caveats."""
    leakage = find_leakage(
        make_list("train.csv", *train_rows, header=header),
        make_list("test.csv", *test_rows, header=header),
    )
    return leakage.leak_mask.tolist(), leakage.caveats


@pytest.mark.parametrize(
    ("name", "subtype", "channel_count"),
    [
        ("copy.flac", "PCM_16", 1),
        ("copy.aiff", "PCM_16", 1),
        ("copy.wav", "PCM_24", 1),
        ("copy.wav", "FLOAT", 1),
        ("copy.wav", "PCM_16", 2),
    ],
)
def test_find_leakage_matches_lossless_copy(name, subtype, channel_count):
    samples = write_tone("a.wav")  # has no fingerprint, so only its samples can match
    write_rain("b.wav")
    soundfile.write(name, np.tile(samples[:, None], channel_count), RATE, subtype)
    assert compare_rows(["b.wav", "a.wav"], [name]) == ([False, True], [])


@pytest.mark.parametrize(
    ("name", "rate"), [("copy.mp3", RATE), ("copy.ogg", RATE), ("copy.wav", 44100)]
)
def test_find_leakage_matches_transcoded_copy(name, rate):
    soundfile.write(name, soxr.resample(write_rain("a.wav"), RATE, rate), rate)
    write_rain("b.wav", seed=1)
    assert compare_rows(["b.wav", "a.wav"], [name]) == ([False, True], [])


@pytest.mark.parametrize("gain", [1, 0.5])
def test_find_leakage_matches_excerpt_in_own_file(gain):
    soundfile.write("cut.wav", gain * write_rain("a.wav", seconds=8)[30_001:80_000], RATE)
    assert compare_rows(["a.wav"], ["cut.wav"]) == ([True], [])


def test_find_leakage_matches_segment_cut_to_own_file():
    soundfile.write("cut.flac", write_tone("a.wav")[RATE + 4000 : 2 * RATE], RATE)
    actual = compare_rows(["a.wav,1.25,2", "a.wav,3,4"], ["cut.flac,,"], "file_name,start,end")
    assert actual == ([True, False], [])


@pytest.mark.parametrize("other", ["a.wav", "copy.flac", "copy.mp3"])
def test_find_leakage_matches_only_overlapping_segments(other):
    samples = write_rain("a.wav", seconds=12)
    if other != "a.wav":
        soundfile.write(other, samples, RATE)
    train_rows = ["a.wav,0,3.1", "a.wav,4,8", "a.wav,9,12"]
    actual = compare_rows(train_rows, [f"{other},3,7"], "file_name,start,end")
    assert actual == ([False, True, False], [])


@pytest.mark.parametrize("other", ["a.wav", "copy.flac", "copy.mp3", "copy.ogg"])
def test_find_leakage_matches_window_covered_by_two_halves(other):
    samples = write_rain("a.wav", seconds=12)
    if other != "a.wav":
        soundfile.write(other, samples, RATE)
    train_rows = ["a.wav,3,4", "a.wav,4,5", "a.wav,5,6"]
    result = compare_rows(train_rows, [f"{other},3.5,4.5"], "file_name,start,end")
    assert result == ([True, True, False], [])


def test_find_leakage_aligns_segments_of_trimmed_lossy_copy():
    soundfile.write("copy.mp3", write_rain("a.wav", seconds=20)[5 * RATE :], RATE)
    train_rows = ["a.wav,1,4", "a.wav,5,9", "a.wav,12,16"]
    result = compare_rows(train_rows, ["copy.mp3,3,7"], "file_name,start,end")
    assert result == ([False, True, False], [])


def test_find_leakage_ignores_digital_silence():
    for name in ("a.wav", "b.flac"):
        soundfile.write(name, np.zeros(RATE), RATE)
    assert compare_rows(["a.wav"], ["b.flac"]) == ([False], [])


def test_find_leakage_keeps_same_chirp_over_independent_noise():
    time, random = np.arange(2 * RATE) / RATE, np.random.default_rng(0)
    chirp = 0.3 * np.sin(2 * np.pi * (200 + 500 * time) * time)
    for name in ("a.wav", "b.wav"):
        soundfile.write(name, chirp + random.normal(0, 0.003, len(time)), RATE)
    leaked, (caveat,) = compare_rows(["a.wav"], ["b.wav"])
    assert leaked == [False]
    assert "1 clips of test.csv may share audio with train.csv" in caveat


def test_find_leakage_reports_transcoded_tone_as_caveat():
    soundfile.write("copy.wav", soxr.resample(write_tone("a.wav"), RATE, 8000), 8000)
    leaked, (caveat,) = compare_rows(["a.wav"], ["copy.wav"])
    assert leaked == [False]
    assert "may share audio" in caveat


@pytest.mark.parametrize(
    ("train_id", "test_id", "expected_leak", "list_without_ids"),
    [
        ("freesound,1", "freesound,1", True, None),
        ("freesound,1", "freesound,2", False, None),
        (",", ",", False, None),
        ("freesound,1", "youtube,", False, None),
        ("freesound,1", ",", False, "test.csv"),
        (",", "freesound,1", False, "train.csv"),
    ],
)
def test_find_leakage_compares_source_ids(train_id, test_id, expected_leak, list_without_ids):
    write_rain("a.wav", seconds=1)
    write_rain("b.wav", seed=1, seconds=1)
    rows = [f"a.wav,{train_id}"], [f"b.wav,{test_id}"]
    leaked, caveats = compare_rows(*rows, "file_name,source,source_id")
    assert leaked == [expected_leak]
    expected = [f"1 of 1 clips of {list_without_ids} have no source id"] * bool(list_without_ids)
    assert [caveat.partition(",")[0] for caveat in caveats] == expected


def test_find_leakage_reports_missing_audio_without_sample_hash():
    write_rain("a.wav", seconds=1)
    cached = ClipList("train.csv", [Clip("folder/gone.wav", "gone.wav", file_hash="1")], Path())
    (caveat,) = find_leakage(cached, make_list("test.csv", "a.wav")).caveats
    assert "1 clips of train.csv is not readable here, so a converted copy" in caveat


def test_find_leakage_does_not_decode_large_corpus():
    write_rain("a.wav", seconds=1)
    corpus = ClipList("wavcaps:bbc", [Clip("wavcaps/a.wav", "a.wav")], Path("root"), 201 * 3600)
    (caveat,) = find_leakage(corpus, make_list("test.csv", "a.wav")).caveats
    assert "wavcaps:bbc exceeds 200 hours" in caveat
    assert not corpus.audio_infos


def test_compute_data_digest_depends_on_content_only():
    clip = Clip("folder/a.wav", "a.wav", file_hash="1")

    def compute(clip, metadata="x"):
        return compute_data_digest([([clip], [[metadata]])])

    assert compute(clip) == compute(clip._replace(key="folder/b.wav", path="b.wav"))
    changed = clip._replace(file_hash="2"), clip._replace(start=1), clip._replace(duration=1)
    assert len({compute(clip), compute(clip, "y"), *map(compute, changed)}) == 5
