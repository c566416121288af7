import signal
import subprocess
import sys

import numpy as np
import pytest

from aac_datasets import compare
from aac_datasets.base.files import compute_content_hash
from aac_datasets.corpora.user_data import read_path
from aac_datasets.overlap import pipeline
from aac_datasets.overlap.matching import find_matches
from aac_datasets.overlap.pipeline import fingerprint_clips
from tests.support.sounds import make_rain
from tests.support.waiting import wait_until


def write_table(directory, spans):
    rows = "".join(f"000.wav,{start},{end},rain\n" for start, end in spans)
    (directory / "clips.csv").write_text(f"file_name,start,end,caption\n{rows}")
    return directory / "clips.csv"


def test_fingerprint_clips_pairs_only_overlapping_segments(write_sounds, store, monkeypatch):
    hashed_paths = []
    monkeypatch.setattr(
        pipeline,
        "compute_content_hash",
        lambda path: hashed_paths.append(path) or compute_content_hash(path),
    )
    spans = [(0, 5), (10, 15), (12, 18), (30, 31)]
    table = read_path(write_table(write_sounds("a", [make_rain(0, 20)]), spans))
    clips = fingerprint_clips(table, store, 1)
    assert [entry.seconds for entry in clips.entries.values()] == [5, 5, 6]
    assert (list(clips.unreadable), len(hashed_paths)) == ([3], 1)
    matches = find_matches(clips, clips)[["row_a", "row_b", "offset"]]
    assert matches.to_numpy().tolist() == [[1, 2, pytest.approx(2, abs=0.005)]]
    assert fingerprint_clips(table, store, 1).computed == 0


def test_compare_finds_excerpt_in_its_segment_only(write_sounds, tmp_path):
    samples = make_rain(0, 20)
    table_path = write_table(write_sounds("a", [samples]), [(0, 10), (10, 20)])
    excerpt = write_sounds("b", [samples[len(samples) * 3 // 4 :]])
    pairs = compare(table_path, excerpt, root=tmp_path, by="audio").pairs
    assert pairs["offset"].tolist() == [pytest.approx(5, abs=0.005)]


def test_fingerprint_clips_uses_one_of_two_cancelling_channels(clips):
    samples = make_rain(0, 5)
    assert len(find_matches(clips("a", [np.c_[samples, -samples]]), clips("b", [samples]))) == 1


def test_fingerprint_clips_refuses_clip_that_is_too_long_once_resampled(clips):
    (message,) = clips("a", [np.zeros(200 * 3600)], 1).unreadable.values()
    assert "000.wav" in message
    assert "limit" in message


def test_store_keeps_foreign_files(write_sounds, fingerprint, store):
    directory = write_sounds("a", [make_rain(0, 3)])
    fingerprint(directory)
    path = next(store.iterdir()) / "mine.fingerprints"
    path.write_text("mine")
    assert fingerprint(directory).reused == 1
    assert path.read_text() == "mine"


def test_overlap_sigterm_keeps_finished_fingerprints(write_sounds, tmp_path):
    directory = write_sounds("a", [make_rain(0, 20)])
    write_sounds("slow", [np.zeros(50 * 3600)], 1).joinpath("000.wav").rename(tmp_path / "slow.wav")
    command = [sys.executable, "-m", "aac_datasets", "overlap", directory, tmp_path / "slow.wav"]
    store = tmp_path / "fingerprints"
    with subprocess.Popen([*command, "--by", "audio", "--root", tmp_path]) as process:
        try:
            wait_until(lambda: any(store.glob("*/*.fingerprints")) or process.poll() is not None)
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 130
        finally:
            process.kill()
    assert fingerprint_clips(read_path(directory), store).reused == 1
