"""`check`, `AudioFolder` and SIGTERM, on directories with unusual files."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

from aac_datasets import AudioFolder
from aac_datasets.base.errors import AudioError
from aac_datasets.base.files import compute_content_hash, find_files
from tests.support.commands import run_command

FILES = Path(__file__).parent / "files"


def test_audio_folder_reads_video_containers_in_forked_workers(tmp_path):
    shutil.copytree(FILES / "containers", tmp_path, dirs_exist_ok=True)
    for suffix in ("m4b", "3gp", "AVI"):
        shutil.copy(tmp_path / "clip_mp4.mp4", tmp_path / f"other.{suffix}")
    dataset = AudioFolder(tmp_path)
    expected = [dataset[index]["audio"].tolist() for index in range(6)]
    loader = DataLoader(dataset, None, num_workers=1, multiprocessing_context="fork")
    assert [item["audio"].tolist() for item in loader] == expected


@pytest.mark.parametrize("options", [{"target_sr": 32000}, {"log_mel": "convnext"}])
def test_audio_folder_refuses_clip_too_long_after_resampling(options):
    dataset = AudioFolder(FILES / "long_low_rate", **options)
    with pytest.raises(AudioError, match=r"silence\.flac would decode to more"):
        dataset[1]


def test_check_lists_special_and_ignored_files(tmp_path):
    for name in ("good.ogg", "voice.dat", "song.ogg.part"):
        shutil.copy(FILES / "chained.ogg", tmp_path / name)
    (tmp_path / "notes.txt").write_text("not audio")
    os.mkfifo(tmp_path / "fifo.wav")
    os.mkfifo(tmp_path / "fifo.txt")
    (tmp_path / "zero.wav").symlink_to("/dev/zero")
    (tmp_path / "loop.wav").symlink_to("loop.wav")
    result = run_command("check", tmp_path, "--json")
    (subset,) = json.loads(result.stdout)["subsets"]
    names = [Path(problem["path"]).name for problem in subset["problems"]]
    assert (result.returncode, names) == (1, ["fifo.wav", "loop.wav", "zero.wav"])
    assert [Path(path).name for path in subset["ignored"]] == ["song.ogg.part", "voice.dat"]
    with pytest.raises(OSError, match="Not a regular file"):
        compute_content_hash(tmp_path / "zero.wav")


def test_find_files_descends_1100_directories(tmp_path):
    directory = tmp_path
    try:
        for _ in range(1100):
            (directory := directory / "d").mkdir()
        shutil.copy(FILES / "chained.ogg", directory)
        assert list(find_files(tmp_path, pytest.fail)) == [directory / "chained.ogg"]
        assert "1 of 1 clips" in run_command("check", tmp_path).stdout
    finally:  # pytest's own cleanup would recurse
        subprocess.check_call(["rm", "-rf", tmp_path / "d"])


def test_handle_sigterm_ends_job_blocked_in_native_code():
    script = """
import hashlib
from aac_datasets.cli import signals

signals._GRACE_SECONDS = 0.2
with signals.handle_sigterm():
    import os, threading
    threading.Timer(0.3, os.kill, (os.getpid(), 15)).start()
    hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert (result.returncode, result.stderr[:11]) == (143, b"Terminated.")
