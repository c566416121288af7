"""Reading a damaged shard raises an error, and the next job repairs the cache."""

import os
import shutil

import pytest

from aac_datasets.base.errors import DataError
from aac_datasets.cache import EmbeddingCache
from aac_datasets.cache.format import DamagedShardError, read_shard
from tests.cache.clips import (
    assert_frames_close,
    compute_embeddings,
    delete_audio,
    list_shards,
    open_embeddings,
    read_all_rows,
    run_embed,
    write_clip_table,
)


@pytest.fixture(autouse=True)
def _disable_flush_timer(monkeypatch):
    monkeypatch.setattr("aac_datasets.cache.writer.SHARD_SECONDS", (1e9, 1e9))


def flip_bit(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 0x10
    path.write_bytes(content)


DAMAGE = {
    "emptied": lambda path: path.write_bytes(b""),
    "halved": lambda path: os.truncate(path, path.stat().st_size // 2),
    "one byte short": lambda path: os.truncate(path, path.stat().st_size - 1),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "a bit of a key": lambda path: flip_bit(path, path.read_bytes().index(b"tiny")),
    "a bit of a frame": lambda path: flip_bit(path, read_shard(path).data_offset + 99),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_repair_shards_replaces_shard_that_reader_rejects(audio, filled_cache, damage):
    (shard,) = list_shards(filled_cache)
    DAMAGE[damage](shard)
    with pytest.raises(DataError, match=rf"{shard.name}.*aac-datasets embed"):
        read_all_rows(open_embeddings(audio, filled_cache))
    assert run_embed(audio, filled_cache) == (
        (1, 3, 0) if damage == "a bit of a frame" else (4, 0, 0)
    )
    assert_frames_close(
        read_all_rows(open_embeddings(audio, filled_cache)), compute_embeddings(audio)
    )
    assert shard.with_name(f"{shard.name}.replaced").exists()


@pytest.mark.parametrize("damage", [DAMAGE["halved"], DAMAGE["zeroed"], os.unlink])
def test_read_detects_damage_after_opening(audio, filled_cache, damage):
    embeddings = open_embeddings(audio, filled_cache)
    read_all_rows(embeddings)
    damage(*list_shards(filled_cache))
    with pytest.raises(DataError, match=r"'folder/.*' cannot be read.*shard-.*--verify"):
        read_all_rows(embeddings)


def test_verify_repairs_corruption_with_unchanged_mtime(audio, filled_cache):
    (shard,) = list_shards(filled_cache)
    before = shard.stat()
    DAMAGE["a bit of a frame"](shard)
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert run_embed(audio, filled_cache) == (
        0,
        4,
        0,
    )  # a plain run reads no frames of an untouched shard
    assert run_embed(audio, filled_cache, verify=True) == (1, 3, 0)
    assert_frames_close(
        read_all_rows(open_embeddings(audio, filled_cache)), compute_embeddings(audio)
    )


def test_repair_shards_keeps_intact_entries_without_audio(audio, out):
    table_path = write_clip_table(audio)
    run_embed(table_path, out)
    expected = compute_embeddings(table_path)
    delete_audio(audio)
    DAMAGE["a bit of a frame"](*list_shards(out))
    assert run_embed(table_path, out) == (0, 3, 1)
    embeddings = open_embeddings(table_path, out)
    kept = [frames for frames, cached in zip(expected, embeddings.is_cached, strict=True) if cached]
    assert_frames_close(read_all_rows(embeddings.take(embeddings.is_cached)), kept)


def test_bind_tolerates_unneeded_damaged_shard(audio, out, caplog):
    run_embed(audio / "a.wav", out)
    (intact_shard,) = list_shards(out)
    run_embed(audio, out)
    DAMAGE["halved"](*(set(list_shards(out)) - {intact_shard}))
    assert_frames_close(
        read_all_rows(open_embeddings(audio / "a.wav", out)), compute_embeddings(audio / "a.wav")
    )
    assert "damaged" in caplog.text
    with pytest.raises(DataError, match="damaged"):
        EmbeddingCache(out).list_audio_paths(audio)


def test_alias_without_frames_is_not_served(audio, filled_cache, tmp_path):
    copy = shutil.copytree(audio, tmp_path / "copy")
    run_embed(copy, filled_cache)
    list_shards(filled_cache)[0].unlink()
    assert not open_embeddings(copy, filled_cache).is_cached.any()
    assert run_embed(copy, filled_cache) == (4, 0, 0)


def test_write_metadata_rebuilds_damaged_metadata(audio, filled_cache, monkeypatch):
    monkeypatch.setattr("aac_datasets.cache.directory._METADATA_TIMEOUT_SECONDS", 0.1)
    metadata = (filled_cache / "encoder.json").read_text()
    (filled_cache / "encoder.json").write_text(metadata[:20])
    assert open_embeddings(audio, filled_cache).is_cached.all()
    assert run_embed(audio, filled_cache, verify=True) == (0, 4, 0)
    assert (filled_cache / "encoder.json").read_text() == metadata


def test_read_shard_detects_flipped_metadata_bits(filled_cache):
    (path,) = list_shards(filled_cache)

    def get_content(shard):
        arrays = shard.keys, shard.records, shard.offsets
        return shard.encoder.to_json(), shard.origin, shard.data_offset, *map(bytes, arrays)

    shard, rejected_count = read_shard(path), 0
    for position in range(0, shard.data_offset, 7):
        flip_bit(path, position)
        try:
            assert get_content(read_shard(path)) == get_content(shard)
        except DamagedShardError:
            rejected_count += 1
        flip_bit(path, position)
    assert rejected_count > 100
