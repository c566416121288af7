import json
import multiprocessing
import pickle
import shutil
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

from aac_datasets.base.errors import DataError, MissingDataError
from aac_datasets.cache import ClipEmbeddings, EmbeddingCache, embed_clips
from aac_datasets.cache.format import (
    CLIP_RECORD,
    Origin,
    ShardEntry,
    compute_frames_checksum,
    write_shard,
)
from aac_datasets.corpora.user_data import build_file_table, read_path
from tests.cache.clips import (
    A_ROW,
    CLIPS,
    LOGMEL,
    assert_frames_close,
    compute_embeddings,
    list_shards,
    open_embeddings,
    read_all_rows,
    write_clip,
)
from tests.support.corpora import snapshot_mtimes


def test_read_returns_encoder_output(audio, filled_cache):
    embeddings, expected = open_embeddings(audio, filled_cache), compute_embeddings(audio)
    assert_frames_close(read_all_rows(embeddings), expected)
    assert embeddings.is_cached.all()
    assert embeddings.lengths.tolist() == [len(frames) for frames in expected]
    assert embeddings.durations.tolist() == pytest.approx(
        [audio_format[0] for audio_format in CLIPS.values()]
    )
    assert embeddings.sample_rates.tolist() == [audio_format[1] for audio_format in CLIPS.values()]
    assert embeddings.encoder == LOGMEL.identity


def test_shard_is_readable_with_plain_h5py(audio, filled_cache):
    expected = dict(zip(read_path(audio).values("key"), compute_embeddings(audio), strict=True))
    for path in list_shards(filled_cache):
        with h5py.File(path) as file:
            assert file["frames"].chunks is None
            assert json.loads(file.attrs["encoder"])["precision"] == "float32"
            offsets = file["offsets"][:]
            for at, key in enumerate(file["keys"].asstr()):
                frames = file["frames"][offsets[at] : offsets[at + 1]]
                assert_frames_close(torch.from_numpy(frames), expected.pop(key))
    assert not expected


@pytest.mark.usefixtures("one_shard_per_clip")
def test_read_padded_fills_batch(audio, filled_cache):
    rows, expected = [3, 0, 2, 0], compute_embeddings(audio)
    batch = torch.full((4, 7, 224), torch.nan)
    open_embeddings(audio, filled_cache).read_padded(rows, batch)
    padded = torch.nn.utils.rnn.pad_sequence([expected[row] for row in rows], batch_first=True)
    assert_frames_close(batch, padded)


@pytest.mark.parametrize("damage", ["cut", "overwritten", "deleted"])
def test_read_detects_damage_after_verification(audio, filled_cache, damage):
    embeddings = open_embeddings(audio, filled_cache)
    for _ in range(3):
        assert_frames_close(read_all_rows(embeddings), compute_embeddings(audio))
        read_all_rows(embeddings)[0].zero_()
    assert_frames_close(
        read_all_rows(pickle.loads(pickle.dumps(embeddings))), compute_embeddings(audio)
    )
    for path in list_shards(filled_cache):
        if damage == "deleted":
            path.unlink()
        else:
            path.write_bytes(bytes(99 if damage == "cut" else path.stat().st_size))
    with pytest.raises(DataError, match="cannot be read"):
        read_all_rows(embeddings)


def test_bind_follows_table_order(audio, filled_cache):
    order, expected = np.array([2, 0, 3]), compute_embeddings(audio)
    embeddings = EmbeddingCache(filled_cache).bind(read_path(audio).take(order))
    assert_frames_close(read_all_rows(embeddings), [expected[row] for row in order])
    assert_frames_close(
        read_all_rows(embeddings.take(np.array([False, True, True]))), expected[::3]
    )
    assert len(EmbeddingCache(filled_cache).bind(read_path(audio).take(order[:0]))) == 0


def test_read_missing_clip_error_suggests_command(audio, filled_cache):
    write_clip(audio / "z.wav")
    embeddings = open_embeddings(audio, filled_cache)
    assert embeddings.is_cached.tolist() == [True] * 4 + [False]
    assert np.isnan(embeddings.durations[4])
    assert embeddings.sample_rates[4] == 0
    with pytest.raises(MissingDataError) as caught:
        embeddings.read(4)
    assert "'folder/z.wav' is not in the cache" in str(caught.value)
    assert f"aac-datasets embed '{audio}' --out '{filled_cache}' --encoder logmel" in str(
        caught.value
    )


def test_read_returns_independent_copy(audio, filled_cache):
    embeddings = open_embeddings(audio, filled_cache)
    embeddings.read(A_ROW).zero_()
    assert_frames_close(embeddings.read(A_ROW), compute_embeddings(audio)[A_ROW])


def test_read_moved_cache_without_audio_writes_nothing(audio, filled_cache, tmp_path):
    expected, moved = compute_embeddings(audio), filled_cache.rename(tmp_path / "moved")
    shutil.rmtree(audio)
    before, cache = snapshot_mtimes(moved), EmbeddingCache(moved)
    assert cache.list_audio_paths(audio) == list(CLIPS)
    assert cache.list_audio_paths(tmp_path) == []
    assert_frames_close(read_all_rows(cache.bind(build_file_table(audio, list(CLIPS)))), expected)
    assert snapshot_mtimes(moved) == before


def test_cache_opens_without_metadata_file(audio, filled_cache):
    (filled_cache / "encoder.json").unlink()
    (filled_cache / "notes.h5").write_text("a file of the user's")
    assert_frames_close(
        read_all_rows(open_embeddings(audio, filled_cache)), compute_embeddings(audio)
    )


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_read_works_in_another_process(audio, filled_cache, method, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    embeddings = open_embeddings(audio, Path(filled_cache.name))
    expected = embeddings.read(A_ROW)
    monkeypatch.chdir(audio)
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        assert torch.equal(pool.submit(ClipEmbeddings.read, embeddings, A_ROW).result(), expected)


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="counts descriptors in /proc")
def test_read_many_shards_holds_no_descriptors(audio, out):
    names = [f"{number:05}.wav" for number in range(6000)]
    for first in range(0, len(names), 20):
        clips = []
        for number in range(first, first + 20):
            frames = np.full((1, 224), number, np.float32)
            record = np.array(
                (1, "", 0, 0.3, 32_000, compute_frames_checksum(frames), 2, ""), CLIP_RECORD
            )
            clips.append(ShardEntry(f"folder/{names[number]}", record, frames))
        write_shard(out, LOGMEL.identity, Origin(str(audio), None, 10**18), clips)
    open_before = len(list(Path("/proc/self/fd").iterdir()))
    embeddings = EmbeddingCache(out).bind(build_file_table(audio, names))
    tensors = read_all_rows(embeddings)
    assert [int(frames[0, 0]) for frames in tensors] == list(range(6000))
    assert len(list(Path("/proc/self/fd").iterdir())) <= open_before
    assert len(pickle.dumps(replace(embeddings, table=None))) < 150 * len(names)


def test_cache_rejects_directory_without_shards(filled_cache, tmp_path):
    with pytest.raises(MissingDataError, match=r"no embedding cache.*aac-datasets embed"):
        EmbeddingCache(tmp_path / "nowhere")
    with pytest.raises(MissingDataError, match=r"Did you mean .*cache \[1\]"):
        EmbeddingCache(tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        {"architecture": "other"},
        {"weights_hash": "0123"},
        {"precision": "float16"},
        {"front_end": dict(LOGMEL.identity.front_end) | {"resampler": "soxr"}},
    ],
)
def test_cache_rejects_another_encoder(audio, filled_cache, tmp_path, change, monkeypatch):
    monkeypatch.setattr(LOGMEL, "identity", replace(LOGMEL.identity, **change))
    before = snapshot_mtimes(filled_cache)
    with pytest.raises(DataError, match=f"another encoder.*{next(iter(change)).replace('_', ' ')}"):
        embed_clips(read_path(audio), filled_cache, LOGMEL)
    assert snapshot_mtimes(filled_cache) == before
    embed_clips(read_path(audio), tmp_path / "other", LOGMEL)
    foreign_shard = list_shards(tmp_path / "other")[0]
    shutil.copy(foreign_shard, filled_cache)
    with pytest.raises(
        DataError, match=f"{foreign_shard.name} holds embeddings of another encoder"
    ):
        EmbeddingCache(filled_cache)


@pytest.mark.parametrize("location", ["metadata", "shard"])
def test_cache_rejects_another_format_version(audio, filled_cache, location):
    if location == "metadata":
        (filled_cache / "encoder.json").write_text('{"format_version": 2}')
    else:
        with h5py.File(list_shards(filled_cache)[0], "r+") as file:
            file.attrs["format_version"] = 2
    before = snapshot_mtimes(filled_cache)
    with pytest.raises(DataError, match="cache format 2"):
        EmbeddingCache(filled_cache)
    with pytest.raises(DataError, match="cache format 2"):
        embed_clips(read_path(audio), filled_cache, LOGMEL)
    assert snapshot_mtimes(filled_cache) == before
