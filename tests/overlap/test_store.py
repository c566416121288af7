import json
import os
import resource
import shutil
import signal
import subprocess
import sys

import pytest

from aac_datasets.base.errors import DataError, UsageError
from aac_datasets.corpora.table import ClipTable, build_clip_columns
from aac_datasets.corpora.user_data import build_file_table
from aac_datasets.overlap import pipeline, settings
from aac_datasets.overlap.matching import find_matches
from aac_datasets.overlap.pipeline import fingerprint_clips
from tests.support.sounds import make_rain
from tests.support.waiting import wait_until

# As a user would write it: with no `__main__` guard.
SCRIPT = """
import sys
from pathlib import Path
from aac_datasets.corpora.user_data import find_audio_files
from aac_datasets.corpora.user_data import build_file_table
from aac_datasets.overlap.pipeline import fingerprint_clips
from aac_datasets.overlap import store

store._SHARD_BYTES = 1
directory = Path(sys.argv[1])
table = build_file_table(directory, list(find_audio_files(directory)))
clips = fingerprint_clips(table, Path(sys.argv[2]), 2)
print(len(clips.entries))
"""


@pytest.fixture
def directory(write_sounds):
    return write_sounds("a", [make_rain(seed, 3) for seed in range(3)])


@pytest.fixture
def start_script(tmp_path, store):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return lambda directory: subprocess.Popen([sys.executable, script, directory, store], **pipes)


def get_counts(clips):
    return clips.computed, clips.reused


def list_shards(store):
    return sorted(store.glob("*/*.fingerprints"))


def test_store_second_run_reads_no_audio_and_writes_nothing(
    directory, fingerprint, store, monkeypatch
):
    assert get_counts(fingerprint(directory)) == (3, 0)
    before = list_shards(store)
    monkeypatch.delattr(pipeline, "_run_task")
    assert get_counts(fingerprint(directory)) == (0, 3)
    assert list_shards(store) == before


def test_store_reuses_copies(directory, fingerprint, tmp_path):
    shutil.copy(directory / "000.wav", directory / "again.wav")
    assert get_counts(fingerprint(directory)) == (3, 1)
    assert get_counts(fingerprint(shutil.copytree(directory, tmp_path / "moved"))) == (0, 4)


def test_store_recomputes_change_with_same_size_and_mtime(directory, fingerprint, write_sounds):
    old, status = fingerprint(directory), (directory / "000.wav").stat()
    write_sounds("a", [make_rain(9, 3)])
    os.utime(directory / "000.wav", ns=(status.st_atime_ns, status.st_mtime_ns))
    new = fingerprint(directory)
    assert get_counts(new) == (1, 2)
    assert find_matches(old, new)["row_b"].tolist() == [1, 2]


def test_store_separates_equal_names_in_two_directories(directory, fingerprint, clips):
    assert find_matches(fingerprint(directory), clips("b", [make_rain(9, 3)])).empty


@pytest.mark.parametrize(
    ("damage", "recomputed"),
    [
        (lambda content: b"", 3),
        (lambda content: content.replace(b"3.0", b"4.0", 1), 3),
        (lambda content: content[:-10], 1),
        (lambda content: content[:-10] + bytes(10), 1),
    ],
    ids=["emptied", "header", "cut", "arrays"],
)
def test_store_recomputes_damaged_shard_once(directory, fingerprint, store, damage, recomputed):
    fingerprint(directory)
    (shard,) = list_shards(store)
    shard.write_bytes(damage(shard.read_bytes()))
    repaired = fingerprint(directory)
    assert repaired.computed == recomputed
    assert fingerprint(directory).computed == 0
    assert len(find_matches(repaired, fingerprint(directory))) == 3


def test_store_removed_during_use_raises(directory, fingerprint, store):
    clips = fingerprint(directory)
    shutil.rmtree(store)
    with pytest.raises(DataError, match="removed or truncated while in use"):
        find_matches(clips, clips)


def test_store_separates_other_settings(directory, fingerprint, store, monkeypatch):
    fingerprint(directory)
    monkeypatch.setattr(settings, "KEY_BINS", 64)
    assert get_counts(fingerprint(directory)) == (3, 0)
    stored_settings = [json.loads(path.read_text()) for path in store.glob("v1-*/settings.json")]
    assert sorted(item["key_bins"] for item in stored_settings) == [64, 128]


def test_store_complete_needs_no_write_access(directory, fingerprint, write_sounds, tmp_path):
    fingerprint(directory)
    moved, new = (
        shutil.copytree(directory, tmp_path / "moved"),
        write_sounds("b", [make_rain(9, 3)]),
    )
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))  # unlike a mode, this applies to root
    try:
        assert get_counts(fingerprint(moved)) == (0, 3)
        with pytest.raises(DataError, match="cannot be saved"):
            fingerprint(new)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_store_unwritable_raises(directory, fingerprint, store):
    store.write_text("a file is in the way")
    with pytest.raises(DataError, match="cannot be saved"):
        fingerprint(directory)


def test_fingerprint_clips_reports_unreadable_clips(directory, store):
    (directory / "001.wav").write_bytes((directory / "001.wav").read_bytes()[:9000])
    shutil.copy(directory / "001.wav", directory / "003.wav")
    (directory / "004.wav").touch()
    (directory / "005.wav").mkdir()
    clips = fingerprint_clips(build_file_table(directory, [f"{n:03}.wav" for n in range(7)]), store)
    assert get_counts(clips) == (2, 0)
    problems = {
        1: "is truncated",
        3: "is truncated",
        4: "is empty",
        5: "cannot be",
        6: "is missing",
    }
    assert clips.unreadable.keys() == problems.keys()
    assert all(f"{row:03}.wav {text}" in clips.unreadable[row] for row, text in problems.items())


def test_fingerprint_clips_rejects_invalid_arguments(directory, store):
    ids_only = ClipTable(
        "audioset", "ids", directory, (build_clip_columns("audioset", "s", None, ["x"]),)
    )
    with pytest.raises(UsageError, match="ids names no audio"):
        fingerprint_clips(ids_only, store)
    with pytest.raises(UsageError, match="at least one worker"):
        fingerprint_clips(build_file_table(directory, ["000.wav"]), store, 0)


def test_store_is_shared_by_concurrent_scripts(directory, fingerprint, start_script):
    scripts = [start_script(directory) for _ in range(2)]
    assert [script.communicate(timeout=120) for script in scripts] == [("3\n", "")] * 2
    assert get_counts(fingerprint(directory)) == (0, 3)


def test_store_keeps_work_of_killed_job(write_sounds, fingerprint, store, start_script):
    directory = write_sounds("a", [make_rain(seed, 20) for seed in range(100)])
    script = start_script(directory)
    wait_until(lambda: len(list_shards(store)) >= 2 or script.poll() is not None)
    script.kill()
    script.communicate(timeout=60)  # returns only when no worker holds the pipes
    assert script.returncode == -signal.SIGKILL
    clips = fingerprint(directory)
    assert clips.reused >= 2
    assert len(clips.entries) == 100
