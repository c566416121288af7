import json
import os
import shlex
import shutil

import pytest

from aac_datasets import WavCaps
from aac_datasets.acquire import validation
from aac_datasets.corpora.user_data import read_path
from tests.support.archives import make_noise_clip

AUDIO_DIRECTORY = "WavCaps/Audio/SoundBible"


def parse_problems(result):
    subsets = json.loads(result.stdout)["subsets"]
    return {p["path"].rpartition("/")[2]: p["problem"] for s in subsets for p in s["problems"]}


def test_check_reports_each_fault_and_repairs_only_those(publish, cli, root, mirror):
    audio = publish.wavcaps(durations={str(n): 1 for n in range(40)}).audio
    cli("download", "--root", root, "wavcaps:soundbible")
    paths = [root / AUDIO_DIRECTORY / f"{n}.flac" for n in range(5)]
    paths[0].unlink()
    paths[1].write_bytes(b"")
    paths[2].write_bytes(audio["2.flac"][:30_000])
    paths[3].write_bytes(b"<html>Not audio</html>")
    paths[4].write_bytes(audio["4.flac"][:20_000] + bytes(300) + audio["4.flac"][20_300:])
    mirror.requests.clear()

    result = cli("check", "--root", root, "--json")
    kinds = ["missing", "empty", "truncated", "undecodable", "undecodable"]
    assert parse_problems(result) == {f"{n}.flac": kind for n, kind in enumerate(kinds)}
    assert (result.returncode, mirror.requests) == (1, [])
    assert f"truncated: {paths[2]}\n" in cli("check", "--root", root).stdout

    result = cli("check", "--root", root, "--repair")
    assert (result.returncode, "40 of 40 clips" in result.stdout) == (0, True)
    assert {path.name: path.read_bytes() for path in (root / AUDIO_DIRECTORY).iterdir()} == audio
    assert mirror.count_sent_bytes() < 5.2 * len(audio["0.flac"])


def test_check_expects_only_requested_clips_without_spec(publish, cli, root):
    publish.wavcaps(durations={"1": 1, "2": 60})
    publish.clotho()
    cli("download", "--root", root, "wavcaps:soundbible", "--max-duration", "30")
    cli("download", "--root", root, "clotho:dev", "--download-audio", "false")
    result = cli("check", "--root", root)
    assert (result.returncode, "clotho:dev: 4 listed, no audio" in result.stdout) == (0, True)
    result = cli("check", "--root", root, "wavcaps:soundbible", "--json")
    assert parse_problems(result) == {"2.flac": "missing"}
    (root / AUDIO_DIRECTORY / "1.flac").unlink()
    assert parse_problems(cli("check", "--root", root, "--json")) == {"1.flac": "missing"}
    assert cli("check", "--root", root, "--datasets", "clotho").returncode == 0


@pytest.mark.parametrize("problem", ["missing", "damaged"])
def test_check_reports_and_repairs_metadata(publish, cli, root, problem):
    publish.clotho()
    cli("download", "--root", root, "clotho:dev")
    (path,) = root.rglob("*captions*.csv")
    path.unlink() if problem == "missing" else path.write_bytes(path.read_bytes()[:200])
    assert parse_problems(cli("check", "--root", root, "--json")) == {path.name: problem}
    assert cli("check", "--root", root, "--repair").returncode == 0


def test_check_accepts_user_directory(cli, tmp_path):
    (tmp_path / "good.wav").write_bytes(make_noise_clip("good"))
    (tmp_path / "cut.wav").write_bytes(make_noise_clip("cut")[:999])
    assert parse_problems(cli("check", tmp_path, "--json", "--repair")) == {"cut.wav": "truncated"}


def test_check_rejects_empty_root(cli, tmp_path):
    result = cli("check", "--root", tmp_path)
    assert (result.returncode, "No dataset was found" in result.stderr) == (1, True)


def test_find_invalid_clips_reopens_only_changed_files(tmp_path, monkeypatch):
    clip = make_noise_clip("clip", 0.01)
    for number in range(1000):
        (tmp_path / f"{number:04}.wav").write_bytes(clip)
    table, opened, verify = read_path(tmp_path), [], validation.verify_audio
    assert not validation.find_invalid_clips(table, thorough=False)
    (tmp_path / "0007.wav").write_bytes(clip[:-10])
    monkeypatch.setattr(
        validation, "verify_audio", lambda p, **o: opened.append(p) or verify(p, **o)
    )
    for _ in range(2):
        assert list(validation.find_invalid_clips(table, thorough=False)) == [7]
    assert opened == [str(tmp_path / "0007.wav")] * 2


def test_check_expects_pending_clips_until_next_download(publish, cli, root, monkeypatch):
    publish.wavcaps(durations={"1": 1, "2": 60})
    args = ["download", "--root", root, "wavcaps:soundbible"]
    with monkeypatch.context() as patch:
        patch.setattr("aac_datasets.acquire.plan.get_free_bytes", lambda path: 0)
        assert cli(*args).returncode == 1
    assert cli("check", "--root", root).returncode == 1
    cli(*args, "--max-duration", "30")
    assert cli("check", "--root", root).returncode == 0


def test_check_reports_deleted_audio_directory(publish, cli, root):
    publish.clotho()
    cli("download", "--root", root, "clotho:dev")
    shutil.rmtree(root / "CLOTHO_v2.1/clotho_audio_files")
    assert set(parse_problems(cli("check", "--root", root, "--json")).values()) == {"missing"}


def test_corrupt_clip_error_suggests_working_command(publish, cli, root):
    publish.wavcaps(durations={"1": 3})
    dataset = WavCaps(root, "soundbible", download=True)
    with (root / AUDIO_DIRECTORY / "1.flac").open("r+b") as file:
        file.seek(50_000)
        file.write(bytes(300))
    with pytest.raises(RuntimeError) as caught:
        dataset[0]
    cli("download", *shlex.split(str(caught.value).partition("aac-datasets-download")[2]))
    assert dataset[0, "audio"].shape == (1, 96_000)


def test_repair_backs_up_clip_with_wrong_rate(publish, cli, root):
    audio = publish.wavcaps(durations={"1": 1, "2": 1}).audio
    cli("download", "--root", root, "wavcaps:soundbible")
    converted = make_noise_clip("1", 1, 16_000, format="FLAC")
    (root / AUDIO_DIRECTORY / "1.flac").write_bytes(converted)
    assert parse_problems(cli("check", "--root", root, "--json")) == {"1.flac": "wrong rate"}
    cli("download", "--root", root, "wavcaps:soundbible", "--verify-files")
    assert (root / AUDIO_DIRECTORY / "1.flac").read_bytes() == converted

    assert cli("check", "--root", root, "--repair").returncode == 0
    found = {path.name: path.read_bytes() for path in (root / AUDIO_DIRECTORY).iterdir()}
    assert found == audio | {"1.flac.replaced": converted}


def test_repair_leaves_no_backup_if_published_rate_differs(publish, cli, root):
    publish.wavcaps(
        durations={"1": 1}, audio={"1.flac": make_noise_clip("1", 1, 8000, format="FLAC")}
    )
    cli("download", "--root", root, "wavcaps:soundbible")
    assert parse_problems(cli("check", "--root", root, "--json", "--repair")) == {
        "1.flac": "wrong rate"
    }
    assert [path.name for path in (root / AUDIO_DIRECTORY).iterdir()] == ["1.flac"]


@pytest.mark.parametrize("kind", ["fifo", "symlink loop", "dangling symlink", "directory"])
def test_check_reports_and_repairs_special_file_at_clip_path(publish, cli, root, kind):
    audio = publish.wavcaps(durations={"1": 1, "2": 1}).audio
    cli("download", "--root", root, "wavcaps:soundbible")
    path = root / AUDIO_DIRECTORY / "1.flac"
    path.unlink()
    if kind == "fifo":
        os.mkfifo(path)
    elif kind == "directory":
        path.mkdir()
        (path / "notes.txt").write_text("the user's")
    else:
        path.symlink_to(path.name if kind == "symlink loop" else "missing.flac")
    assert list(parse_problems(cli("check", "--root", root, "--json"))) == ["1.flac"]
    result = cli("check", "--root", root, "--repair")
    assert result.returncode == 0, result.stdout + result.stderr
    assert path.read_bytes() == audio["1.flac"]
    assert len(list(root.rglob("notes.txt"))) == (kind == "directory")
