"""Each fault ends in correct data or one clear error, and the same command then repairs it."""

import os
import re
import signal
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.archives import make_7z, make_noise_clip
from tests.support.commands import start_command
from tests.support.corpora import snapshot_mtimes
from tests.support.waiting import wait_until

PAGE = b"<!DOCTYPE html><html><body>Down for maintenance</body></html>"


@dataclass
class Case:
    root: Path
    args: list
    directory: str
    audio: dict
    archive: str  # substring of the archive's URL
    metadata: str
    lookups: int  # requests to the archive before the first for clip data

    def build_command(self, *more):
        return ["download", "--root", self.root, *self.args, *more]

    def read_clips(self):
        paths = (self.root / self.directory).glob("[!.]*")
        return {path.name: path.read_bytes() for path in paths}

    def assert_no_invalid_clips(self):
        assert self.read_clips().items() <= self.audio.items()

    def assert_complete(self):
        assert self.read_clips() == self.audio
        assert not [*self.root.rglob("*.part"), *self.root.rglob(".incoming")]


@pytest.fixture(params=["clotho", "macs", "wavcaps"])
def case(request, publish, root):
    if request.param == "clotho":
        directory = "CLOTHO_v2.1/clotho_audio_files/development"
        args, audio = ["clotho", "--subsets", "dev"], publish.clotho().audio
        return Case(root, args, directory, audio, "development.7z", "captions_development", 0)
    if request.param == "macs":
        return Case(root, ["macs"], "MACS/audio", publish.macs().audio, "audio.2.", "MACS.yaml", 3)
    directory, audio = "WavCaps/Audio/SoundBible", publish.wavcaps().audio
    return Case(root, ["wavcaps:soundbible"], directory, audio, "hf.co/Zip", "hf.co/json", 2)


def assert_one_error(result, *phrases):
    assert result.returncode == 1
    assert result.stderr.count("error: ") == 1
    for phrase in phrases:
        assert phrase in result.stderr.partition("error: ")[2]


def test_download_of_complete_data_makes_no_request_or_write(case, cli, mirror):
    first = cli(*case.build_command())
    assert first.returncode == 0
    assert all(text in first.stderr for text in ("To fetch", "Free disk", "Licence of", "100%"))
    case.assert_complete()
    before = snapshot_mtimes(case.root)
    mirror.requests.clear()
    assert cli(*case.build_command()).returncode == 0
    assert (mirror.requests, snapshot_mtimes(case.root)) == ([], before)


TRANSIENT_FAULTS = {
    "cut": {"cut_after": 200},
    "stall": {"stall_after": 200},
    "trickle": {"trickle": True},
    "429": {"status": 429, "headers": {"Retry-After": "0"}},
    "503": {"status": 503, "times": 3},
    "page": {"status": 200, "body": PAGE, "headers": {"Content-Type": "text/html"}},
    "unlabelled page": {"status": 200, "body": PAGE},
}


@pytest.mark.parametrize("fault", TRANSIENT_FAULTS)
def test_download_retries_transient_fault(case, cli, mirror, monkeypatch, fault):
    if fault in ("stall", "trickle"):
        monkeypatch.setenv("AAC_DATASETS_TIMEOUT", "0.4")
    mirror.fail(case.metadata, **TRANSIENT_FAULTS[fault])
    mirror.fail(case.archive, skip=case.lookups, **TRANSIENT_FAULTS[fault])
    assert cli(*case.build_command()).returncode == 0
    assert [fault.times for fault in mirror.faults] == [0, 0]
    zip_requests = [
        r for r in mirror.get_requests(".zip") if not re.search("meta|/resolve/", r.path)
    ]
    assert all("Range" in request.headers for request in zip_requests)
    case.assert_complete()


PERSISTENT_FAULTS = {
    "the connection was lost": {"cut_after": 10},
    "HTTP 503": {"status": 503},
    "HTTP 404": {"status": 404},
    "web page": {"status": 200, "body": PAGE},
    "retry delay of 24.0 hours": {"status": 429, "headers": {"Retry-After": "86400"}},
}


@pytest.mark.parametrize("message", PERSISTENT_FAULTS)
def test_download_reports_persistent_fault_and_resumes(case, cli, mirror, monkeypatch, message):
    monkeypatch.setenv("AAC_DATASETS_RETRIES", "2")
    mirror.fail(case.archive, times=1000, skip=case.lookups, **PERSISTENT_FAULTS[message])
    assert_one_error(cli(*case.build_command()), message)
    case.assert_no_invalid_clips()
    mirror.faults.clear()
    assert cli(*case.build_command()).returncode == 0
    case.assert_complete()


@pytest.mark.parametrize("target", ["archive", "metadata"])
def test_download_never_installs_corrupt_data(case, cli, mirror, target):
    skip = case.lookups if target == "archive" else 0
    mirror.fail(getattr(case, target), times=1000, skip=skip, corrupt=True)
    result = cli(*case.build_command())
    assert_one_error(result, "same command")
    case.assert_no_invalid_clips()
    mirror.faults.clear()
    assert cli(*case.build_command()).returncode == 0
    case.assert_complete()


def test_download_works_without_range_support(case, cli, mirror):
    mirror.ranges = False
    mirror.fail(case.archive, cut_after=20_000, times=3)
    assert cli(*case.build_command("--clean-archives")).returncode == 0
    case.assert_complete()
    assert not [*case.root.rglob("*.zip"), *case.root.rglob("*.7z")]


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_download_resumes_after_kill_during_transfer(case, cli, mirror, signal_number):
    mirror.fail(case.archive, skip=case.lookups, stall_after=30_000)
    process = start_command(*case.build_command(), env=os.environ | {"AAC_DATASETS_TIMEOUT": "2"})
    assert mirror.stalled.wait(60)
    wait_until(
        lambda: case.read_clips() or any(p.stat().st_size for p in case.root.rglob("*.7z.aac.part"))
    )
    process.send_signal(signal_number)
    assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode in (-signal.SIGKILL, 130)
    case.assert_no_invalid_clips()
    mirror.requests.clear()
    assert cli(*case.build_command()).returncode == 0
    case.assert_complete()
    if case.args[0] == "clotho":
        assert [request.status for request in mirror.get_requests()] == [206]


def test_download_resumes_after_kill_during_extraction(publish, root, cli, mirror):
    audio = {f"{n}.wav": make_noise_clip(str(n), 0.5) for n in range(300)}
    publish.clotho(audio=audio)
    directory = "CLOTHO_v2.1/clotho_audio_files/development"
    case = Case(root, ["clotho:dev", "--clean-archives"], directory, audio, "", "", 0)
    process = start_command(*case.build_command())
    wait_until((root / directory / "0.wav").exists)
    process.kill()
    process.communicate()
    assert len(case.read_clips()) < len(audio)
    case.assert_no_invalid_clips()
    mirror.requests.clear()
    assert cli(*case.build_command()).returncode == 0
    case.assert_complete()
    assert not mirror.get_requests()


def test_concurrent_downloads_transfer_audio_once(case, mirror):
    mirror.fail(case.archive, skip=case.lookups, stall_after=1000)
    first = start_command(*case.build_command())
    assert mirror.stalled.wait(60)
    second = start_command(*case.build_command())
    assert any("Waiting for another process" in line for line in second.stderr)
    mirror.release.set()
    for process in (first, second):
        process.communicate(timeout=60)
        assert process.returncode == 0
    case.assert_complete()
    assert len(mirror.get_requests(case.archive)) == case.lookups + 2  # stalled, then resumed


@pytest.mark.parametrize("kilobytes", [4, 60, 150])
def test_download_reports_insufficient_disk_space(case, cli, small_disk, kilobytes):
    case.root, resize = small_disk
    resize(kilobytes)
    assert_one_error(cli(*case.build_command()), "ree some space")
    case.assert_no_invalid_clips()
    resize(10_000)
    assert cli(*case.build_command()).returncode == 0
    case.assert_complete()


def test_download_reports_disk_full_during_transfer(case, cli, small_disk, monkeypatch):
    case.root, resize = small_disk
    resize(150)
    monkeypatch.setattr("aac_datasets.acquire.plan.get_free_bytes", lambda path: 10**9)
    assert_one_error(cli(*case.build_command()), "The disk is full")
    case.assert_no_invalid_clips()
    resize(10_000)
    assert cli(*case.build_command()).returncode == 0
    case.assert_complete()


def test_download_ignores_and_keeps_unrelated_files(case, cli, mirror):
    cli(*case.build_command())
    unrelated_files = [
        case.root / case.directory / name for name in (".DS_Store", "._x.wav", "\udcff.txt")
    ]
    for unrelated in unrelated_files:
        unrelated.write_bytes(b"mine")
    mirror.requests.clear()
    assert (
        cli(*case.build_command()).returncode == cli("check", "--root", case.root).returncode == 0
    )
    assert not mirror.requests
    assert all(unrelated.read_bytes() == b"mine" for unrelated in unrelated_files)


def test_download_replaces_only_invalid_clips(case, cli):
    cli(*case.build_command())
    deleted, truncated, empty, complete = (
        case.root / case.directory / name for name in list(case.audio)[:4]
    )
    deleted.unlink()
    truncated.write_bytes(truncated.read_bytes()[:-500])
    empty.write_bytes(b"")
    inode = complete.stat().st_ino
    assert cli(*case.build_command()).returncode == 0
    case.assert_complete()
    assert complete.stat().st_ino == inode


def test_download_backs_up_and_replaces_corrupt_metadata(case, cli):
    cli(*case.build_command())
    patterns = ("*captions_development.csv", "MACS.yaml", "sb_final.json")
    (path,) = (path for pattern in patterns for path in case.root.rglob(pattern))
    content = path.read_bytes()
    path.write_bytes(content[:100])
    assert cli(*case.build_command()).returncode == 0
    assert path.read_bytes() == content
    assert path.with_name(f"{path.name}.replaced").read_bytes() == content[:100]


def test_download_ignores_members_with_unsafe_paths(publish, root, cli, tmp_path):
    outside = {"../../../../out.wav": b"x", "development/../../-dash.wav": b"x"}
    audio = publish.clotho(extra_members=outside | {f"{tmp_path}/abs.wav": b"x"}).audio
    result = cli("download", "--root", root, "clotho:dev")
    assert (result.returncode, "pointing outside" in result.stderr) == (0, True)
    assert {path.name: path.read_bytes() for path in tmp_path.rglob("*.wav")} == audio


def test_download_rejects_archive_with_missing_clip(publish, root, cli):
    audio = publish.clotho().audio
    del audio["-dash.wav"]
    publish.file("clotho", "audio_development.7z", make_7z(audio))
    assert_one_error(cli("download", "--root", root, "clotho:dev"), "lacks 1", "-dash.wav")
