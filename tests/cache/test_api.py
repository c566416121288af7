"""`ensure_embedded`, for whole files and for segments."""

import os
import shutil

import numpy as np
import pytest
import torch

from aac_datasets import Clotho
from aac_datasets.audio import read_audio
from aac_datasets.base.errors import DataError, MissingDataError
from aac_datasets.cache import EmbeddingCache, ensure_embedded
from aac_datasets.corpora.segments import with_segments
from aac_datasets.corpora.table import USER_CORPUS, ClipTable, build_clip_columns
from aac_datasets.corpora.user_data import read_path
from aac_datasets.selection import Criteria, parse_spec
from tests.cache.clips import (
    LOGMEL,
    assert_frames_close,
    compute_embeddings,
    read_all_rows,
    run_embed,
    write_clip,
)
from tests.support.corpora import snapshot_mtimes
from tests.support.golden import publish_checkpoint, write_convnext_checkpoint


def test_ensure_embedded_accepts_specs_selections_and_tables(audio, root):
    table, expected = read_path(audio), compute_embeddings(audio)
    selection = parse_spec(str(audio), root, Criteria(min_duration=0.9))
    sources = audio, table.take(np.array([3])), selection, (selection, table.take(np.arange(2)))
    actual = ensure_embedded(*sources, encoder=LOGMEL, root=root)
    assert_frames_close(
        list(map(read_all_rows, actual)), [expected, expected[3:], expected[1:3], expected[1:2]]
    )
    assert {item.folder for item in actual} == {str(root / "embeddings/logmel")}


def test_ensure_embedded_complete_cache_needs_no_audio_or_weights(publish, root, tmp_path_factory):
    publish.clotho("dev")
    publish_checkpoint(
        publish, "convnext", write_convnext_checkpoint(tmp_path_factory.getbasetemp())
    )
    audio = (root / Clotho(root, "dev", download=True)[0, "fpath"]).parent
    (first,) = ensure_embedded("clotho:dev", root=root)
    expected = read_all_rows(first)
    for directory in (audio, root / "weights"):
        shutil.rmtree(directory)
    before = snapshot_mtimes(root), len(publish.mirror.requests)
    for options in ({}, {"out": first.folder}, {"out": first.folder, "encoder": None}):
        assert_frames_close(
            read_all_rows(*ensure_embedded("clotho:dev", root=root, **options)), expected
        )
    assert (snapshot_mtimes(root), len(publish.mirror.requests)) == before
    with pytest.raises(DataError, match="another encoder"):
        ensure_embedded("clotho:dev", root=root, out=first.folder, encoder="logmel")


def test_ensure_embedded_uses_cache_encoder_for_missing_clips(audio, filled_cache):
    write_clip(audio / "new.wav")
    assert_frames_close(
        read_all_rows(*ensure_embedded(audio, out=filled_cache, encoder=None)),
        compute_embeddings(audio),
    )


def test_ensure_embedded_raises_for_skipped_clip_and_keeps_others(audio, out):
    (audio / "empty.wav").touch()
    with pytest.raises(DataError, match=r"'folder/empty.wav'.*is empty"):
        ensure_embedded(audio, out=out, encoder="logmel")
    assert run_embed(audio, out) == (0, 4, 1)


def test_ensure_embedded_read_only_cache_serves_copied_audio(audio, filled_cache, monkeypatch):
    copy, before = shutil.copytree(audio, audio.with_name("copy")), snapshot_mtimes(filled_cache)
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write anywhere
    assert_frames_close(
        read_all_rows(*ensure_embedded(copy, out=filled_cache, encoder="logmel")),
        compute_embeddings(audio),
    )
    write_clip(copy / "new.wav")
    with pytest.raises(MissingDataError, match="lacks 1 of the 5"):
        ensure_embedded(copy, out=filled_cache, encoder="logmel")
    assert snapshot_mtimes(filled_cache) == before


def make_segment_table(recording, starts, ends):
    columns = build_clip_columns(USER_CORPUS, USER_CORPUS, "", [recording.name] * len(starts))
    return ClipTable(USER_CORPUS, "talk", recording.parent, (with_segments(columns, starts, ends),))


def test_ensure_embedded_embeds_each_segment_separately(tmp_path, out, hashed_paths):
    recording = write_clip(tmp_path / "talks/talk.wav", seconds=4, rate=16_000)
    table = make_segment_table(recording, [None, 0, 1, 2.5], [None, 1, 2, None])
    (actual,) = ensure_embedded(table, encoder=LOGMEL, out=out)
    samples = torch.from_numpy(read_audio(recording).samples)
    parts = samples, samples[:, :16_000], samples[:, 16_000:32_000], samples[:, 40_000:]
    assert_frames_close(read_all_rows(actual), [LOGMEL.embed(part, 16_000) for part in parts])
    assert actual.durations.tolist() == [4, 1, 1, 1.5]
    assert len(hashed_paths) <= torch.get_num_threads()  # workers that start at once each hash it
    assert EmbeddingCache(out).list_audio_paths(recording.parent) == ["talk.wav"]

    write_clip(recording, seconds=4, rate=16_000, salt="another take")
    with pytest.raises(DataError, match="differs"):
        actual.read(2)
    with pytest.raises(DataError, match=r"#t=9.0,10.0.*no window at 9"):
        ensure_embedded(make_segment_table(recording, [9], [10]), encoder=LOGMEL, out=out)


def test_ensure_embedded_cuts_segment_named_by_table_columns(audio, out):
    (audio / "a.csv").write_text("file_name,segment_start,segment_end\na.wav,0.1,0.2\n")
    assert ensure_embedded(audio / "a.csv", encoder=LOGMEL, out=out)[0].durations.tolist() == [0.1]
