"""Entries and fingerprints of decoder version 1."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

from aac_datasets import AudioFolder
from aac_datasets.audio import probe, versions
from aac_datasets.base.errors import DataError
from aac_datasets.cache import ensure_embedded
from aac_datasets.cache import index as cache_index
from aac_datasets.corpora.user_data import read_path
from aac_datasets.overlap.pipeline import fingerprint_clips
from tests.cache.clips import (
    assert_frames_close,
    compute_embeddings,
    list_shards,
    open_embeddings,
    read_all_rows,
    run_embed,
)

STORED = Path(__file__).parents[1] / "released/stored"
CACHE, STORE = Path("root/embeddings/logmel"), Path("root/fingerprints")
MISDECODED, RECORDINGS = Path("misdecoded"), Path("recordings")


@pytest.fixture(autouse=True)
def stored_copy(tmp_path, monkeypatch):
    for path in (CACHE, STORE, MISDECODED, RECORDINGS):
        shutil.copytree(STORED / path, tmp_path / path)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def checked_paths(monkeypatch):
    paths = []

    def record_check(path, *arguments):
        paths.append(path)
        return versions.is_result_outdated(path, *arguments)

    for module in ("cache.index", "overlap.pipeline"):
        monkeypatch.setattr(f"aac_datasets.{module}.is_result_outdated", record_check)
    return paths


@pytest.fixture
def read_only(monkeypatch):
    """Patch `os.access`, because root ignores permission bits."""
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)


def list_files(directory):
    return sorted(directory.rglob("*"))


def test_embed_recomputes_misdecoded_entries_once():
    assert run_embed(MISDECODED, CACHE) == (4, 0, 0)
    embeddings = open_embeddings(MISDECODED, CACHE)
    assert_frames_close(read_all_rows(embeddings), compute_embeddings(MISDECODED))
    assert embeddings.durations.tolist() == [
        probe(path).duration for path in embeddings.table.get_audio_paths()
    ]
    assert run_embed(MISDECODED, CACHE) == (0, 4, 0)


def test_embed_confirms_correct_entries_once_without_encoder(checked_paths, monkeypatch):
    monkeypatch.delattr("aac_datasets.encoders.loading.LogMelEncoder")
    shard_paths = list_shards(CACHE)
    (embeddings,) = ensure_embedded(RECORDINGS, encoder="logmel", root="root")
    assert len(checked_paths) == len(embeddings) == 4
    assert embeddings.sample_hashes == [None] * 4
    cache_index._is_file_outdated.cache_clear()
    read_all_rows(ensure_embedded(RECORDINGS, encoder="logmel", root="root")[0])
    assert (len(checked_paths), list_shards(CACHE)) == (4, shard_paths)


@pytest.mark.parametrize("index", range(4))
def test_dataset_refuses_misdecoded_entry(index):
    with pytest.raises(DataError, match=r"decoded wrongly .* aac-datasets embed .*misdecoded"):
        AudioFolder(MISDECODED, embeddings=CACHE)[index, "embedding"]


def test_reader_serves_misdecoded_entry_without_audio():
    embeddings = open_embeddings(MISDECODED, CACHE)
    shutil.rmtree(MISDECODED)
    assert [len(frames) for frames in read_all_rows(embeddings)] == embeddings.lengths.tolist()


def test_reader_refuses_old_frames_once_recomputed_shard_is_lost():
    released_shards = set(list_shards(CACHE))
    run_embed(MISDECODED, CACHE)
    copy = Path(shutil.copytree(MISDECODED, "copy"))
    assert run_embed(copy, CACHE) == (0, 4, 0)
    for path in set(list_shards(CACHE)) - released_shards:
        path.unlink()
    with pytest.raises(DataError, match="decoded wrongly"):
        open_embeddings(copy, CACHE).read(0)


def test_ensure_embedded_read_only_cache_serves_only_correct_entries(read_only):
    paths = list_files(CACHE)
    (embeddings,) = ensure_embedded(RECORDINGS, encoder="logmel", root="root")
    assert embeddings.is_cached.all()
    with pytest.raises(DataError, match="decoded wrongly"):
        ensure_embedded(MISDECODED, encoder="logmel", root="root")
    assert list_files(CACHE) == paths


def test_is_result_outdated_compares_recorded_duration_and_rate():
    soundfile.write("a.wav", np.zeros(2384), 8000)
    assert not versions.is_result_outdated("a.wav", 2384 / 8000, 8000)
    assert versions.is_result_outdated("a.wav", 200 / 8000, 8000)
    assert versions.is_result_outdated("a.wav", None, 16_000)


def test_fingerprint_clips_recomputes_only_misdecoded_entries(checked_paths):
    def count_computed():
        tables = map(read_path, (MISDECODED, RECORDINGS))
        return [fingerprint_clips(table, STORE, 1).computed for table in tables]

    assert count_computed() == [4, 0]
    assert count_computed() == [0, 0]
    assert len(checked_paths) == 8


def test_fingerprint_clips_leaves_read_only_store_unchanged(read_only, monkeypatch, tmp_path):
    monkeypatch.setenv("AAC_DATASETS_CACHE_DIR", str(tmp_path / "user_cache"))
    paths = list_files(STORE)
    assert [fingerprint_clips(read_path(MISDECODED), STORE, 1).computed for _ in "12"] == [4, 0]
    assert list_files(STORE) == paths
