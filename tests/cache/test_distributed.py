"""Independent workers embed each clip once, in partitions of equal duration.

The torchrun tests run the real launcher, with two ranks on loopback.
"""

import errno
import fcntl
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from aac_datasets import AudioFolder
from aac_datasets.base.errors import AacDatasetsError, DataError, MissingDataError
from aac_datasets.cache import distributed, embed
from aac_datasets.cache.directory import CacheDirectory
from aac_datasets.cache.distributed import Partition, partition_clips, select_worker_clips
from aac_datasets.cache.index import CacheIndex
from aac_datasets.corpora.user_data import read_path
from tests.cache.clips import (
    LOGMEL,
    assert_frames_close,
    compute_embeddings,
    open_embeddings,
    read_all_rows,
    read_stored_keys,
    run_embed,
    write_clip,
)
from tests.support.golden import publish_checkpoint, write_convnext_checkpoint
from tests.support.torchrun import run_with_torchrun

RANDOM = np.random.default_rng(0)
DURATIONS = {
    "equal": np.full(5000, 10.0),
    "like Clotho's": RANDOM.uniform(15, 30, 5000),
    "with a long tail": np.minimum(RANDOM.lognormal(2, 1.6, 5000), 5000),
    "a few": RANDOM.uniform(15, 30, 140),
}


def make_keys(durations):
    return [f"clip {number}" for number in range(len(durations))]


@pytest.mark.parametrize("count", [2, 7, 20])
@pytest.mark.parametrize("kind", DURATIONS)
def test_partition_clips_balances_durations(kind, count):
    durations = DURATIONS[kind]
    loads = np.bincount(partition_clips(make_keys(durations), durations, count), durations)
    assert len(loads) == count
    assert loads.max() < 1.02 * loads.mean()


def test_partition_clips_isolates_oversized_clip():
    durations = np.array([1000.0, *[1.0] * 900])
    owners = partition_clips(make_keys(durations), durations, 4)
    assert sorted(np.bincount(owners, durations)) == [300, 300, 300, 1000]


def test_partition_clips_allows_more_partitions_than_clips():
    assert len(set(partition_clips(["a", "b"], np.ones(2), 9))) == 2
    assert len(partition_clips([], np.ones(0), 9)) == 0


def test_partition_clips_is_stable_under_insertion_and_reordering():
    durations = DURATIONS["like Clotho's"]
    keys = make_keys(durations)
    owners = partition_clips(keys, durations, 8)
    assert (partition_clips(keys[1:], durations[1:], 8) != owners[1:]).sum() <= 8
    assert (partition_clips(keys[::-1], durations[::-1], 8)[::-1] == owners).all()


@pytest.mark.parametrize("count", [2, 4, 16])
def test_partition_clips_redistributes_under_another_count(count):
    durations = DURATIONS["equal"]
    is_unfinished = partition_clips(make_keys(durations), durations, 8) == 3
    shares = np.bincount(partition_clips(make_keys(durations), durations, count)[is_unfinished])
    assert shares.max() < 1.5 * is_unfinished.sum() / count


@pytest.fixture
def mixed_directory(tmp_path):
    """Clips whose durations are not proportional to their file sizes."""
    for number, seconds in enumerate([4, 2, 2, *[0.5] * 8]):
        rate = 8000 if seconds > 1 else 96_000
        write_clip(tmp_path / f"mixed/{number}.wav", seconds, rate)
    return tmp_path / "mixed"


def test_select_worker_clips_is_independent_of_cache_state(mixed_directory, out):
    table = read_path(mixed_directory)
    planned = [
        select_worker_clips([table], CacheIndex([]), [Partition(number, 3)])[0]
        for number in range(3)
    ]
    for number, share in enumerate(planned):
        report = embed(table, out=out, encoder=LOGMEL, shard=(number, 3))
        assert (report.embedded, report.already_cached) == (len(share), 0)
        assert report.audio_seconds == pytest.approx(4, abs=0.5)
        for path in share.get_audio_paths():  # as a job script may, to free the disk
            shutil.move(path, mixed_directory.parent)
    assert read_stored_keys(out) == table.values("key")


def test_select_worker_clips_subdivides_shard_among_ranks(mixed_directory):
    table = read_path(mixed_directory)
    workers = [(Partition(0, 2), Partition(rank, 3)) for rank in range(3)] + [
        (Partition(1, 2), Partition(0, 1))
    ]
    keys = [
        select_worker_clips([table], CacheIndex([]), parts)[0].values("key") for parts in workers
    ]
    assert all(keys)
    assert sorted(key for share in keys for key in share) == table.values("key")


def test_embed_partitions_several_specs_together(mixed_directory, out):
    specs = [*sorted(mixed_directory.iterdir()), mixed_directory]
    reports = [embed(*specs, out=out, encoder=LOGMEL, shard=(part, 2)) for part in (1, 2)]
    assert [report.audio_seconds for report in reports] == pytest.approx([6, 6], abs=0.5)
    assert read_stored_keys(out) == read_path(mixed_directory).values("key")


def test_embed_with_another_shard_count_computes_only_missing_clips(mixed_directory, out):
    done = sum(run_embed(mixed_directory, out, shard=(part, 3))[0] for part in (0, 2))
    assert (
        sum(run_embed(mixed_directory, out, shard=(part, 2))[0] for part in (0, 1)) == 11 - done > 0
    )
    assert read_stored_keys(out) == read_path(mixed_directory).values("key")


def test_select_worker_clips_assigns_file_without_header(mixed_directory, out):
    (mixed_directory / "page.m4a").write_text("<html>")
    assert sum(run_embed(mixed_directory, out, shard=(part, 2))[2] for part in (0, 1)) == 1


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK])
def no_locks(request, monkeypatch):
    def refuse(*_):
        raise OSError(request.param, "no locks here")

    monkeypatch.setattr(fcntl, "flock", refuse)


@pytest.mark.usefixtures("no_locks")
def test_embed_works_without_file_locks(mixed_directory, out):
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(
                lambda part: run_embed(mixed_directory, out, shard=part),
                [(0, 2), (1, 2), (0, 1), (0, 1)],
            )
        )
    assert_frames_close(
        read_all_rows(open_embeddings(mixed_directory, out)), compute_embeddings(mixed_directory)
    )
    assert not list(out.glob(".locks/*"))


@pytest.mark.parametrize("no_locks", [errno.ENOLCK], indirect=True)
def test_embed_downloads_weights_without_file_locks(
    no_locks, audio, root, publish, tmp_path_factory
):
    publish_checkpoint(
        publish, "convnext", write_convnext_checkpoint(tmp_path_factory.getbasetemp())
    )
    with ThreadPoolExecutor(2) as pool:
        reports = pool.map(lambda name: embed(audio / name, root=root), ["a.wav", "tiny.flac"])
        assert [report.embedded for report in reports] == [1, 1]
    assert len(list((root / "weights").iterdir())) == 1


def test_write_metadata_rejects_second_concurrent_encoder(out):
    other = replace(LOGMEL.identity, weights_hash="other")
    first, second = CacheDirectory(out, LOGMEL.identity), CacheDirectory(out, other)
    first.write_metadata(LOGMEL.identity)
    with pytest.raises(DataError, match="another encoder"):
        second.write_metadata(other)


# The logmel encoder, in which rank 1 is killed once it has a shard on disk. Rank 0 has then
# finished three clips, which it has not written.
CRASHING_ENCODER = """
import itertools, os, pathlib, signal, sys, time
from aac_datasets.cache import writer
from aac_datasets.encoders import load_encoder

def encoder(device):
    model, calls = load_encoder("logmel", device=device), itertools.count()
    encode, out = model.encode, pathlib.Path(sys.argv[sys.argv.index("--out") + 1])
    is_killed, ready = os.environ["RANK"] == "1", out.with_name("ready")
    writer.SHARD_SECONDS = (0, 0) if is_killed else (1e9, 1e9)

    def wait_until(condition):
        while not condition():
            time.sleep(0.01)

    def count_calls(waveforms):
        call = next(calls)
        if is_killed and call == 1:
            wait_until(lambda: ready.exists() and list(out.glob("*.h5")))
            os.kill(os.getpid(), signal.SIGKILL)
        if not is_killed and call == 3:
            time.sleep(0.5)
            ready.touch()
            wait_until(lambda: len(list(out.glob("*.h5"))) == 2)
        return encode(waveforms)

    model.encode = count_calls
    return model
"""


@pytest.fixture
def clips(tmp_path):
    for number in range(12):
        write_clip(tmp_path / f"clips/{number:02}.wav", seconds=15, rate=8000)
    return tmp_path / "clips"


def test_torchrun_killed_rank_is_resumed_by_any_worker_count(clips, out, tmp_path):
    (tmp_path / "crashing.py").write_text(CRASHING_ENCODER)
    encoder = f"{tmp_path}/crashing.py:encoder"
    result = run_with_torchrun("embed", clips, "--out", out, "--encoder", encoder, "--threads", 1)
    assert result.returncode != 0
    assert len(read_stored_keys(out)) == 1 + 3, result.stderr
    with pytest.raises(MissingDataError, match="incomplete: it lacks 8 of the 12"):
        AudioFolder(clips, embeddings=out)

    assert sum(run_embed(clips, out, shard=(part, 3))[0] for part in range(3)) == 8
    assert read_stored_keys(out) == read_path(clips).values("key")
    expected = compute_embeddings(clips)
    shutil.rmtree(clips)
    torch.testing.assert_close(
        AudioFolder(clips, embeddings=out)[:, "embedding"], expected, atol=0.01, rtol=0
    )


def test_torchrun_merges_reports_despite_skipped_clip(audio, out):
    (audio / "empty.wav").touch()
    result = run_with_torchrun("embed", audio, "--out", out, "--encoder", "logmel", "--json")
    report = json.loads(result.stdout)
    assert (report["embedded"], len(report["skipped"]), result.returncode) == (4, 1, 1)
    (audio / "empty.wav").unlink()
    assert read_stored_keys(out) == read_path(audio).values("key")
    assert_frames_close(
        AudioFolder(audio, embeddings=out)[:, "embedding"], compute_embeddings(audio)
    )


def test_embed_reports_dead_rank(audio, out):
    def gather(_):
        raise RuntimeError("Connection closed by peer")

    ranks = SimpleNamespace(device=torch.device("cpu"), rank=0, size=2, gather=gather)
    with pytest.raises(AacDatasetsError, match="run the same command again"):
        embed(audio, out=out, encoder=LOGMEL, ranks=ranks)
    assert 0 < len(read_stored_keys(out)) < 4


@pytest.mark.parametrize(("omp_threads", "expected"), [(1, 16), (4, 4), (64, 16)])
def test_get_threads_per_rank_divides_cores(monkeypatch, omp_threads, expected):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.setattr(distributed, "get_cpu_count", lambda: 64)
    monkeypatch.setattr(torch, "get_num_threads", lambda: omp_threads)
    assert distributed.get_threads_per_rank() == expected
