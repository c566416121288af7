import tracemalloc

import numpy as np
import pytest
import soundfile
import torch

from aac_datasets.audio import read_audio
from aac_datasets.audio.waveform import hash_samples
from aac_datasets.cache import embed_files, ensure_embedded
from aac_datasets.cache.pipeline import read_clip_blocks
from aac_datasets.corpora.segments import Segment
from tests.cache.clips import (
    LOGMEL,
    assert_frames_close,
    open_embeddings,
    read_all_rows,
    run_embed,
    write_clip,
)


def write_segments(path, spans):
    rows = "".join(f"{path.name},{start},{end},a sound\n" for start, end in spans)
    table_path = path.with_suffix(".csv")
    table_path.write_text(f"file_name,start,end,caption\n{rows}")
    return table_path


def test_embed_files_groups_duplicates_and_hashes_no_file(tmp_path, hashed_paths):
    path, empty = str(write_clip(tmp_path / "a.wav", 2)), tmp_path / "empty.wav"
    empty.touch()
    files = [(path, None, None), (path, 1, 2), (str(empty), None, None), (path, None, None)]
    results = {tuple(indices): value for indices, value in embed_files(files, lambda: LOGMEL)}
    samples = torch.tensor(read_audio(path).samples)
    assert results.keys() == {(0, 3), (1,), (2,)}
    assert_frames_close(results[0, 3], LOGMEL.embed(samples, 32_000))
    assert_frames_close(results[(1,)], LOGMEL.embed(samples[:, 32_000:], 32_000))
    assert (results[(2,)].problem, hashed_paths) == ("empty", [])


def test_embed_files_loads_no_encoder_for_missing_file(tmp_path):
    files = [(str(tmp_path / "absent.wav"), None, None)]
    ((indices, clip),) = embed_files(files, lambda: pytest.fail("The encoder was loaded."))
    assert (indices, clip.problem) == ([0], "missing")


def test_embed_segments_match_their_samples_and_hash_file_once(tmp_path, out, hashed_paths):
    path, spans = write_clip(tmp_path / "a.wav", 12), [(n, n + 1) for n in range(12)]
    table_path = write_segments(path, spans)
    assert run_embed(table_path, out, threads=4) == (12, 0, 0)
    assert len(hashed_paths) == 1
    seconds = np.split(read_audio(path).samples, 12, axis=1)
    embeddings = open_embeddings(table_path, out)
    assert_frames_close(
        read_all_rows(embeddings), [LOGMEL.embed(torch.tensor(x), 32_000) for x in seconds]
    )
    assert embeddings.sample_hashes == [hash_samples([x], 32_000) for x in seconds]
    assert embeddings.durations.tolist() == [1] * 12


def test_ensure_embedded_never_reuses_another_segment_of_same_file(tmp_path, out):
    path = write_clip(tmp_path / "a.wav", 3)
    run_embed(write_segments(path, [(0, 1)]), out)
    path.touch()
    (embeddings,) = ensure_embedded(write_segments(path, [(2, "")]), encoder=LOGMEL, out=out)
    last_second = torch.tensor(read_audio(path, start=2).samples)
    assert_frames_close(embeddings.read(0), LOGMEL.embed(last_second, 32_000))


def test_embed_names_segment_beyond_end_of_file(tmp_path, cli, out):
    table_path = write_segments(write_clip(tmp_path / "a.wav"), [(0, 1), (5, 6)])
    result = cli("embed", table_path, "--encoder", "logmel", "--out", out)
    assert "1 embedded, 0 already cached, 1 skipped" in result.stdout
    assert "a.wav#t=5.0,6.0" in result.stdout


def test_read_clip_blocks_streams_long_segment(tmp_path):
    soundfile.write(tmp_path / "long.flac", np.zeros(2**24, np.int16), 8000)
    tracemalloc.start()
    try:
        blocks, info = read_clip_blocks(str(tmp_path / "long.flac"), Segment(1, 2000))
        assert sum(map(len, blocks)) == info.num_frames == 2000 * 8000
        assert tracemalloc.get_traced_memory()[1] < info.num_frames * 4 / 3
    finally:
        tracemalloc.stop()


def test_sample_hashes_are_equal_for_wav_and_flac(tmp_path, out):
    path = write_clip(tmp_path / "audio/a.wav", channels=2)
    soundfile.write(path.with_name("b.flac"), *soundfile.read(path, dtype="int16"))
    write_clip(path.with_name("c.wav"), channels=2)
    run_embed(path.parent, out)
    wav_hash, flac_hash, other_hash = open_embeddings(path.parent, out).sample_hashes
    assert wav_hash == flac_hash != other_hash


@pytest.mark.parametrize("block_count", [2, 7])
def test_hash_samples_depends_on_rate_but_not_block_size(block_count):
    samples = np.random.default_rng(0).random((1, 1000), np.float32)
    digest = hash_samples(np.array_split(samples, block_count, axis=1), 8000)
    assert digest == hash_samples([samples[0]], 8000) != hash_samples([samples], 16_000)
