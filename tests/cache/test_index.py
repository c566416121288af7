"""An entry is served only for the key and the audio content that it was computed from."""

import os
import shutil
import time
from dataclasses import replace

import pytest

from aac_datasets.base.errors import DataError
from aac_datasets.cache import EmbeddingCache, embed_clips
from aac_datasets.corpora.table import ClipTable, build_clip_columns
from tests.cache.clips import (
    A_ROW,
    CLIPS,
    LOGMEL,
    assert_frames_close,
    compute_embeddings,
    delete_audio,
    list_shards,
    open_embeddings,
    overwrite_clip,
    read_all_rows,
    run_embed,
    write_audio_directory,
    write_clip,
    write_clip_table,
)
from tests.support.corpora import snapshot_mtimes


def make_corpus_table(root):
    columns = build_clip_columns("clotho", "dev", "my audio", list(CLIPS))
    return ClipTable("clotho", "clotho:dev", root, (columns,))


def copy_with_new_times(directory, to):
    shutil.copytree(directory, to)
    for name in CLIPS:
        os.utime(to / name, (10**9, 10**9))
    return to


def test_lookup_does_not_hash_unchanged_audio(audio, filled_cache, hashed_paths):
    before = snapshot_mtimes(filled_cache)
    assert run_embed(audio, filled_cache) == (0, 4, 0)
    read_all_rows(open_embeddings(audio, filled_cache))
    assert (hashed_paths, snapshot_mtimes(filled_cache)) == ([], before)


@pytest.mark.parametrize("change", [overwrite_clip, lambda path: write_clip(path, seconds=3)])
def test_lookup_rejects_changed_audio_until_recomputed(audio, filled_cache, change):
    opened_before = open_embeddings(audio, filled_cache)
    change(audio / "a.wav")
    for embeddings in (opened_before, open_embeddings(audio, filled_cache)):
        with pytest.raises(DataError, match=r"'folder/a.wav' differs from.*aac-datasets embed"):
            embeddings.read(A_ROW)
    assert run_embed(audio, filled_cache) == (1, 3, 0)
    assert_frames_close(
        read_all_rows(open_embeddings(audio, filled_cache)), compute_embeddings(audio)
    )


@pytest.mark.parametrize("verify", [False, True])
def test_lookup_detects_change_with_same_size_and_mtime(audio, filled_cache, verify):
    overwrite_clip(audio / "a.wav", mtime_step=0)
    with pytest.raises(DataError, match="differs"):
        open_embeddings(audio, filled_cache).read(A_ROW)
    assert run_embed(audio, filled_cache, verify=verify) == (1, 3, 0)
    assert_frames_close(
        read_all_rows(open_embeddings(audio, filled_cache)), compute_embeddings(audio)
    )
    before = (
        snapshot_mtimes(filled_cache / list_shards(filled_cache)[0].name),
        list_shards(filled_cache),
    )
    assert run_embed(audio, filled_cache, verify=True) == (0, 4, 0)
    assert (
        snapshot_mtimes(filled_cache / list_shards(filled_cache)[0].name),
        list_shards(filled_cache),
    ) == before
    assert not (filled_cache / "sightings").exists()


def test_lookup_without_audio_serves_newest_entry_despite_clock_skew(audio, out, monkeypatch):
    table_path = write_clip_table(audio)
    run_embed(table_path, out)
    monkeypatch.setattr(time, "time_ns", lambda: 10**18)
    for salt, counts in (("new", (1, 3, 0)), ("", (0, 4, 0))):  # changed, then changed back
        overwrite_clip(audio / "a.wav", salt)
        expected = compute_embeddings(table_path)
        assert_frames_close(open_embeddings(table_path, out).read(0), expected[0])
        assert run_embed(table_path, out) == counts
        hidden = (audio / "a.wav").rename(audio / "hidden")
        assert_frames_close(read_all_rows(open_embeddings(table_path, out)), expected)
        hidden.rename(audio / "a.wav")


def test_lookup_hashes_copied_root_until_aliases_are_written(audio, out, tmp_path, hashed_paths):
    embed_clips(make_corpus_table(tmp_path), out, LOGMEL)
    table = make_corpus_table(copy_with_new_times(audio, tmp_path / "copy/my audio").parent)
    expected, stored = compute_embeddings(audio), list_shards(out)
    hashed_paths.clear()
    embeddings = EmbeddingCache(out).bind(table)
    assert_frames_close(read_all_rows(embeddings) + read_all_rows(embeddings), expected * 2)
    assert len(hashed_paths) == 4
    assert embed_clips(table, out, LOGMEL).already_cached == 4
    assert list_shards(out) == stored
    hashed_paths.clear()
    for each_table in (table, make_corpus_table(tmp_path)):
        assert_frames_close(read_all_rows(EmbeddingCache(out).bind(each_table)), expected)
    assert not hashed_paths


def test_lookup_matches_corpus_key_under_any_root(audio, out, tmp_path):
    embed_clips(make_corpus_table(tmp_path), out, LOGMEL)
    elsewhere = make_corpus_table(tmp_path / "a node without audio")
    assert_frames_close(
        read_all_rows(EmbeddingCache(out).bind(elsewhere)), compute_embeddings(audio)
    )
    report = embed_clips(elsewhere, out, LOGMEL)
    assert (report.already_cached, report.skipped) == (4, [])


def test_lookup_matches_copied_directory_by_content(audio, filled_cache, tmp_path):
    copy = copy_with_new_times(audio, tmp_path / "copy")
    assert_frames_close(
        read_all_rows(open_embeddings(copy, filled_cache)), compute_embeddings(audio)
    )
    assert run_embed(copy, filled_cache) == (0, 4, 0)
    assert EmbeddingCache(filled_cache).list_audio_paths(copy) == list(CLIPS)


@pytest.fixture
def same_name_directory(audio, tmp_path):
    """Another directory with the same names, sizes and times, and other samples."""
    other = write_audio_directory(tmp_path / "other", salt="other")
    for name in CLIPS:
        shutil.copystat(audio / name, other / name)
    return other


def test_lookup_separates_directories_with_equal_names(audio, same_name_directory, out):
    table_paths = [write_clip_table(directory) for directory in (audio, same_name_directory)]
    expected = [compute_embeddings(table_path) for table_path in table_paths]
    run_embed(table_paths[0], out)
    assert not open_embeddings(table_paths[1], out).is_cached.any()
    assert run_embed(table_paths[1], out) == (4, 0, 0)
    assert_frames_close(
        [read_all_rows(open_embeddings(table_path, out)) for table_path in table_paths], expected
    )
    delete_audio(audio)
    delete_audio(same_name_directory)
    assert_frames_close(
        [read_all_rows(open_embeddings(table_path, out)) for table_path in table_paths], expected
    )


def test_lookup_matches_moved_directory_by_csv_hash(audio, same_name_directory, out, tmp_path):
    run_embed(write_clip_table(audio, "first draft"), out)
    assert run_embed(write_clip_table(audio), out) == (0, 4, 0)
    run_embed(write_clip_table(same_name_directory, "another sound"), out)
    expected = compute_embeddings(audio / "clips.csv")
    delete_audio(audio)
    table_path = audio.rename(tmp_path / "moved") / "clips.csv"
    embeddings = open_embeddings(table_path, out)
    assert_frames_close(read_all_rows(embeddings), expected)
    assert run_embed(table_path, out) == (0, 4, 0)
    shutil.copy2(same_name_directory / "a.wav", table_path.parent)
    with pytest.raises(DataError, match="differs"):
        embeddings.read(A_ROW)


@pytest.mark.parametrize("case", ["another CSV", "no CSV", "two directories had this CSV"])
def test_lookup_rejects_unknown_directory_without_audio(
    audio, same_name_directory, out, tmp_path, case
):
    run_embed(write_clip_table(audio), out)
    if case == "two directories had this CSV":
        run_embed(write_clip_table(same_name_directory), out)
    (tmp_path / "unknown").mkdir()
    table_path = write_clip_table(
        tmp_path / "unknown", "else" if case == "another CSV" else "a sound"
    )
    table = open_embeddings(table_path, out).table
    table = replace(table, listing_hash=None) if case == "no CSV" else table
    embeddings = EmbeddingCache(out).bind(table)
    assert not embeddings.is_cached.any()
    with pytest.raises(DataError, match="only from other directories"):
        embeddings.read(A_ROW)
    assert len(embed_clips(table, out, LOGMEL).skipped) == 4


def test_list_audio_paths_omits_files_outside_directory(audio, out, tmp_path):
    outside = write_clip(tmp_path / "outside.wav")
    (audio / "a.csv").write_text(f"file_name\na.wav\n../outside.wav\n{outside}\n")
    assert run_embed(audio / "a.csv", out) == (3, 0, 0)
    assert EmbeddingCache(out).list_audio_paths(audio) == ["a.wav"]


def test_lookup_ignores_root_with_same_csv_and_other_audio(audio, same_name_directory, out):
    run_embed(write_clip_table(audio), out)
    (same_name_directory / "a.wav").unlink()
    table_path = write_clip_table(same_name_directory)
    assert run_embed(table_path, out) == (3, 0, 1)
    for name in set(CLIPS) - {"a.wav"}:
        (same_name_directory / name).unlink()
    assert not open_embeddings(table_path, out).is_cached[A_ROW]


def test_list_audio_paths_omits_removed_clip(audio, filled_cache):
    kept = (audio / "a.wav").rename(audio.parent / "a.wav")
    run_embed(audio, filled_cache)
    assert EmbeddingCache(filled_cache).list_audio_paths(audio) == [
        name for name in CLIPS if name != "a.wav"
    ]
    kept.rename(audio / "a.wav")
    run_embed(audio, filled_cache)
    assert EmbeddingCache(filled_cache).list_audio_paths(audio) == list(CLIPS)
