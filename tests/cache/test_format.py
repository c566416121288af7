import shutil
import tracemalloc

import h5py
import numpy as np
import pytest
import torch

from aac_datasets.base.errors import DataError, UsageError
from aac_datasets.cache import EmbeddingCache, embed
from aac_datasets.cache.format import CLIP_RECORD, Origin, ShardEntry, read_shard, write_shard
from aac_datasets.encoders import Encoder
from tests.cache.clips import (
    LOGMEL,
    compute_embeddings,
    list_shards,
    open_embeddings,
    read_all_rows,
    run_embed,
    write_clip,
)


class Length(Encoder):
    """One frame of three values, each the clip's number of samples."""

    sample_rate, frame_samples, window_frames = 32_000, 320_000, 1

    def encode(self, waveforms):
        return [torch.full((1, 3), float(len(waveform))) for waveform in waveforms]


def compute_float16_embeddings(audio):
    return [frames.half().float() for frames in compute_embeddings(audio)]


def assert_float16_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=2**-10)


def test_float16_storage_halves_size_and_reads_as_float32(audio, out, cli):
    result = cli("embed", audio, "--out", out, "--encoder", "logmel", "--storage", "float16")
    assert result.returncode == 0
    with h5py.File(list_shards(out)[0]) as file:
        assert file["frames"].dtype == "float16"
        assert file["frames"].id.get_storage_size() == 2 * file["frames"].size
    embeddings = open_embeddings(audio, out)
    for _ in ("from the file", "from its map"):
        assert_float16_close(read_all_rows(embeddings), compute_float16_embeddings(audio))
    batch = torch.full((2, 7, 224), torch.nan)
    embeddings.read_padded([2, 3], batch)
    assert_float16_close(
        batch, torch.nn.utils.rnn.pad_sequence(compute_float16_embeddings(audio)[2:], True)
    )


def test_storage_dtype_cannot_be_mixed(audio, out, tmp_path):
    run_embed(audio / "a.wav", out, storage="float16")
    assert run_embed(audio, out) == (3, 1, 0)
    assert {read_shard(path).storage for path in list_shards(out)} == {"float16"}
    with pytest.raises(DataError, match=r"stores float16.*another directory"):
        run_embed(audio, out, storage="float32")
    with pytest.raises(UsageError, match="Unknown storage"):
        run_embed(audio, out, storage="int8")
    run_embed(audio, tmp_path / "wide")
    shutil.copy(list_shards(tmp_path / "wide")[0], out)
    with pytest.raises(DataError, match=r"stores float32.*Move it away"):
        EmbeddingCache(out)


def test_float16_storage_skips_overflowing_clip(out, tmp_path):
    write_clip(tmp_path / "two/fits.wav", seconds=65_504 / 32_000)
    write_clip(tmp_path / "two/overflows.wav", seconds=65_520 / 32_000)
    report = embed(tmp_path / "two", out=out, encoder=Length("length", 3), storage="float16")
    (clip,) = report.skipped
    assert (clip.key, clip.problem, report.embedded) == ("folder/overflows.wav", "overflow", 1)
    assert clip.path in clip.message
    assert "--storage float32" in clip.message
    embeddings = open_embeddings(tmp_path / "two", out)
    assert embeddings.is_cached.tolist() == [True, False]
    assert embeddings.read(0).tolist() == [[65_504] * 3]


def test_float16_storage_detects_and_repairs_damage(audio, out):
    run_embed(audio, out, storage="float16")
    path = list_shards(out)[0]
    with path.open("r+b") as file:
        file.seek(read_shard(path).data_offset + 8)
        file.write(b"\1\1")
    with pytest.raises(DataError, match="cannot be read"):
        read_all_rows(open_embeddings(audio, out))
    assert run_embed(audio, out) == (1, 3, 0)
    assert_float16_close(
        read_all_rows(open_embeddings(audio, out)), compute_float16_embeddings(audio)
    )


def test_write_shard_does_not_copy_frames_in_memory(tmp_path):
    record, frames = np.zeros((), CLIP_RECORD), np.zeros((100, 224), np.float32)
    entries = [ShardEntry(f"{index}.wav", record, frames) for index in range(200)]
    tracemalloc.start()
    try:
        write_shard(tmp_path, LOGMEL.identity, Origin("/audio", None, 1), entries)
        assert tracemalloc.get_traced_memory()[1] < 200 * frames.nbytes / 4
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("frame_count", [1, 2, 3, 80, 5000])
def test_write_shard_stores_frames_around_hdf5_block_sizes(audio, out, tmp_path, frame_count):
    run_embed(audio / "a.wav", out)
    shard = read_shard(list_shards(out)[0])
    frames = np.random.default_rng(0).random((frame_count, 224), np.float32)
    (directory := tmp_path / "shard").mkdir()
    entry = ShardEntry("key", np.zeros((), CLIP_RECORD), frames)
    write_shard(directory, shard.encoder, shard.origin, [entry])
    with h5py.File(*directory.iterdir()) as file:
        assert np.array_equal(file["frames"], frames)
