import os
import signal
import threading
import time

import numpy as np
import pytest
import soundfile
import torch

from aac_datasets.backends.workload import allocate_workers
from aac_datasets.base.errors import UsageError
from aac_datasets.cache import embed_clips
from aac_datasets.corpora.table import ClipTable, build_clip_columns
from aac_datasets.corpora.user_data import read_path
from tests.cache.clips import (
    CLIPS,
    LOGMEL,
    assert_frames_close,
    compute_embeddings,
    list_shards,
    open_embeddings,
    overwrite_clip,
    read_all_rows,
    read_stored_keys,
    run_embed,
    write_clip,
)
from tests.support.waiting import wait_until


@pytest.fixture
def before_each_clip(monkeypatch):
    """Install a callback that receives each clip's index before the clip is encoded."""

    def install(function):
        numbers, embed = iter(range(100)), LOGMEL.encode

        def interrupted(*arguments):
            function(next(numbers))
            return embed(*arguments)

        monkeypatch.setattr(LOGMEL, "encode", interrupted)
        monkeypatch.setattr(LOGMEL.batch_runner, "max_batch_cost", 1)

    return install


def test_embed_skips_and_retries_unreadable_clips(audio, out, caplog):
    (audio / "empty.wav").touch()
    (audio / "page.wav").write_text("<html>Not found</html>")
    (audio / "cut.wav").write_bytes((audio / "a.wav").read_bytes()[:9000])
    soundfile.write(audio / "huge.wav", np.full(9000, 1e30), 32_000, "FLOAT")
    soundfile.write(audio / "fast.wav", np.zeros(9000), 2**30)
    bad = {"cut": "truncated", "empty": "empty", "fast": "undecodable", "gone": "missing"}
    bad |= {"huge": "not finite", "page": "undecodable"}
    (audio / "a.csv").write_text("file_name\na.wav\n" + "".join(f"{n}.wav\n" for n in bad))
    report = embed_clips(read_path(audio / "a.csv"), out, LOGMEL)
    assert (report.embedded, report.audio_seconds) == (1, 1.0)
    assert [(clip.key, clip.problem) for clip in report.skipped] == [
        (f"folder/{name}.wav", problem) for name, problem in bad.items()
    ]
    assert all(clip.path in clip.message for clip in report.skipped)
    assert all(f"{name}.wav" in caplog.text for name in bad)
    write_clip(audio / "cut.wav")
    assert run_embed(audio / "a.csv", out) == (1, 1, 5)


def test_embed_skips_file_modified_during_read(audio, out, before_each_clip):
    before_each_clip(lambda _: overwrite_clip(audio / "a.wav"))
    (clip,) = embed_clips(read_path(audio / "a.wav"), out, LOGMEL).skipped
    assert (clip.problem, list_shards(out)) == ("changing", [])


def test_embed_streams_clip_above_decoding_limit(out, tmp_path, monkeypatch):
    clip = write_clip(tmp_path / "long.wav", seconds=200, rate=8000, channels=2)
    expected = compute_embeddings(clip)
    monkeypatch.setenv("AAC_DATASETS_MAX_DECODED_BYTES", "4000000")
    assert run_embed(clip, out) == (1, 0, 0)
    torch.testing.assert_close(
        read_all_rows(open_embeddings(clip, out)), expected, atol=0.01, rtol=0
    )


@pytest.mark.parametrize("threads", [1, 3, 8])
def test_embed_restores_thread_count_and_gives_equal_frames(audio, out, threads):
    before, seen = torch.get_num_threads(), []
    run_embed(audio, out, threads=threads)
    later = threading.Thread(target=lambda: seen.append(torch.get_num_threads()))
    later.start()
    later.join()
    assert seen == [before] == [torch.get_num_threads()]
    assert_frames_close(read_all_rows(open_embeddings(audio, out)), compute_embeddings(audio))


@pytest.mark.parametrize(
    ("cores", "clips", "split"),
    [(2, 99, (2, 1)), (8, 1, (1, 8)), (8, 4, (4, 2)), (24, 99, (12, 2)), (64, 99, (16, 4))],
)
def test_allocate_workers_uses_every_core(cores, clips, split):
    assert allocate_workers(torch.device("cpu"), cores, clips) == split


def test_allocate_workers_tolerates_indivisible_core_count():
    for cores in range(16, 257):
        workers, threads_each = allocate_workers(torch.device("cpu"), cores, 999)
        assert workers >= 8
        assert 0.9 * cores <= workers * threads_each <= cores


def test_embed_limits_clips_per_shard(out, tmp_path, monkeypatch):
    monkeypatch.setattr("aac_datasets.cache.writer.SHARD_CLIPS", 2)
    for number in range(6):
        write_clip(tmp_path / f"many/{number}.wav", seconds=10)  # so each is a batch
    run_embed(tmp_path / "many", out, threads=1)
    assert len(list_shards(out)) >= 3


@pytest.mark.parametrize("parts", [(0, 1, 2), (1, 2, 3)])
def test_embed_shard_option_covers_each_clip_once(out, tmp_path, parts):
    for number in range(12):
        write_clip(tmp_path / f"many/{number}.wav", seconds=0.1)
    counts = [run_embed(tmp_path / "many", out, shard=(part, 3))[0] for part in parts]
    assert min(counts) > 0
    assert read_stored_keys(out) == read_path(tmp_path / "many").values("key")


def test_embed_computes_repeated_key_once(audio, out):
    assert embed_clips(read_path(audio).take(np.array([1, 1])), out, LOGMEL).embedded == 1


@pytest.mark.usefixtures("one_shard_per_clip")
def test_embed_flushes_full_shard_immediately(audio, out, before_each_clip):
    before_each_clip(lambda number: wait_until(lambda: len(list_shards(out)) == number))
    assert run_embed(audio, out, threads=1) == (4, 0, 0)
    assert len(list_shards(out)) == 4


def test_embed_flushes_on_timer_during_slow_clip(audio, out, before_each_clip, monkeypatch):
    monkeypatch.setattr("aac_datasets.cache.writer.SHARD_SECONDS", (0.2, 0.2))
    before_each_clip(
        lambda number: number == 3 and wait_until(lambda: len(read_stored_keys(out)) == 3)
    )
    assert run_embed(audio, out, threads=1) == (4, 0, 0)


def test_embed_interrupt_keeps_finished_clips(audio, out, before_each_clip, monkeypatch):
    def interrupt(number):
        if number == 2:
            time.sleep(0.2)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            wait_until(lambda: list_shards(out))

    monkeypatch.setattr("aac_datasets.cache.writer.SHARD_SECONDS", (1e9, 1e9))
    before_each_clip(interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_embed(audio, out, threads=1)
    assert run_embed(audio, out) == (2, 2, 0)


def test_embed_encoder_error_keeps_finished_clips(audio, out, before_each_clip):
    before_each_clip(lambda number: 1 / (3 - number))
    with pytest.raises(ZeroDivisionError):
        run_embed(audio, out, threads=1)
    assert len(read_stored_keys(out)) == 3


def test_embed_removes_only_abandoned_temporary_files(audio, out, monkeypatch):
    out.mkdir()
    temporary, user_file = out / f".{'a' * 32}.tmp", out / ".mine.tmp"
    temporary.touch()
    user_file.touch()
    os.utime(temporary, (0, 0))  # like another job's shard just before its rename
    run_embed(audio / "a.wav", out)
    assert temporary.exists()
    monkeypatch.setattr("aac_datasets.cache.writer._ABANDONED_SECONDS", -1)
    run_embed(audio, out)
    assert (temporary.exists(), user_file.exists()) == (False, True)


@pytest.mark.parametrize("options", [{"shard": (3, 2)}, {"shard": (0, 0)}, {"threads": 0}])
def test_embed_rejects_invalid_options(audio, out, options):
    with pytest.raises(UsageError, match=next(iter(options))):
        run_embed(audio, out, **options)


def test_embed_rejects_file_as_cache_and_table_without_audio(audio, out):
    with pytest.raises(UsageError, match="is a file"):
        run_embed(audio, audio / "a.wav")
    ids = ClipTable(
        "audioset", "ids", audio, (build_clip_columns("audioset", "x", None, list(CLIPS)),)
    )
    with pytest.raises(UsageError, match="names no audio"):
        embed_clips(ids, out, LOGMEL)
