"""AudioCaps through `download`, `check` and the Dataset. Decoding is tested in `youtube`."""

from pathlib import Path

import numpy as np
import pytest

from aac_datasets import AudioCaps
from aac_datasets.acquire.validation import find_invalid_clips
from aac_datasets.acquire.writer import ClipFormat
from tests.support.commands import start_command
from tests.support.corpora import snapshot_mtimes
from tests.support.videos import VideoSite, locate_samples, write_fake_ytdlp

VIDEOS = ("-dash_00001", "Yabcdefghij", "plain000003")


@pytest.fixture
def site(publish, mirror, ffmpeg):
    publish.audiocaps("val", VIDEOS)
    publish.audioset_tags(VIDEOS)
    return VideoSite(mirror)


def test_download_check_and_repair_work_with_real_programs(site, root, cli, mirror):
    for video in VIDEOS:
        site.add(video)
    args = ["download", "--root", root, "audiocaps", "--subsets", "val", "--max_workers", "none"]
    assert cli(*args).stdout == "audiocaps:val: 3 of 3 clips\n"
    item = AudioCaps(root, "val", with_tags=True)[0]
    assert locate_samples(item["audio"].numpy(), item["sr"]) == pytest.approx((30, 40), abs=0.025)
    assert (item["sr"], item["tags"]) == (32000, [0, 1])

    clip = root / "AUDIOCAPS/audio_32000Hz/val/plain000003_30.flac"
    clip.write_bytes(clip.read_bytes()[:9000])
    mirror.requests.clear()
    assert f"truncated: {clip}" in cli("check", "--root", root).stdout
    assert cli("check", "--root", root, "--repair").returncode == 0
    assert set(site.list_requested_ids()) == {"plain000003"}


def test_download_resumes_and_skips_removed_videos(site, root, cli, mirror, tmp_path):
    site.script(VIDEOS[0], True)
    site.script(VIDEOS[1], "Video unavailable. This video has been removed by the uploader")
    site.script(VIDEOS[2], "HTTP Error 503", "HTTP Error 503", True)
    args = [
        "download",
        "--root",
        root,
        "audiocaps:val",
        "--ytdlp-path",
        write_fake_ytdlp(tmp_path),
    ]
    result = cli(*args)
    assert (result.returncode, result.stdout.splitlines()[0]) == (1, "audiocaps:val: 1 of 3 clips")
    assert cli("check", "--root", root).returncode == 1

    mirror.requests.clear()
    assert (cli(*args).returncode, site.list_requested_ids()) == (0, [VIDEOS[2]])
    result = cli("check", "--root", root)
    assert (result.returncode, "2 of 3 clips, 1 gone" in result.stdout) == (0, True)

    before = snapshot_mtimes(root)
    mirror.requests.clear()
    dataset = AudioCaps(root, "val", download=True, ytdlp_path="/nowhere", ffmpeg_path="/nowhere")
    assert (str(dataset.coverage), mirror.requests, snapshot_mtimes(root)) == ("2 of 3", [], before)


def test_repair_preserves_channel_count(site, root, cli, tmp_path, monkeypatch):
    for video in VIDEOS:
        site.script(video, True)
    monkeypatch.setenv("AAC_DATASETS_YTDLP_PATH", str(write_fake_ytdlp(tmp_path)))
    dataset = AudioCaps(root, "val", download=True, audio_n_channels=2)
    Path(dataset[0, "fpath"]).unlink()
    assert cli("check", "--root", root, "--repair").returncode == 0
    assert dataset[:, "num_channels"] == [2, 2, 2]


def test_download_requests_shared_audio_once(site, publish, root, cli, tmp_path):
    publish.audiocaps("train_fixed", VIDEOS[1:])
    publish.audiocaps("train", VIDEOS[:2])
    for video in VIDEOS:
        site.script(video, True)
    args = [
        "audiocaps",
        "--subsets",
        "train",
        "train_fixed",
        "--ytdlp-path",
        write_fake_ytdlp(tmp_path),
    ]
    assert cli("download", "--root", root, *args).stdout.count("2 of 2 clips") == 2
    assert sorted(site.list_requested_ids()) == sorted(VIDEOS)


@pytest.mark.parametrize("fault", [{"cut_after": 50}, {"status": 503}, {"corrupt": True}])
def test_download_recovers_from_metadata_faults(site, root, cli, mirror, fault):
    mirror.fail("val.csv", **fault)
    args = ["download", "--root", root, "audiocaps:val", "--download-audio", "false"]
    assert cli(*args).returncode == ("corrupt" in fault)
    assert cli(*args).stdout == "audiocaps:val: 3 clips listed\n"


def test_download_backs_up_truncated_clip_of_removed_video(site, root, tmp_path):
    for video in VIDEOS:
        site.script(video, True, "Private video")
    options = {"download": True, "ytdlp_path": write_fake_ytdlp(tmp_path)}
    clip = Path(AudioCaps(root, "val", **options)[0, "fpath"])
    clip.write_bytes(clip.read_bytes()[:9000])
    assert str(AudioCaps(root, "val", **options).coverage) == "2 of 3"
    assert clip.with_name(f"{clip.name}.replaced").exists()


def test_download_marks_nothing_gone_on_full_disk(site, small_disk, cli, tmp_path):
    root, resize = small_disk
    for video in VIDEOS:
        site.script(video, True)
    args = [
        "download",
        "--root",
        root,
        "audiocaps:val",
        "--ytdlp-path",
        write_fake_ytdlp(tmp_path),
    ]
    result = cli(*args)
    assert (result.returncode, "ree some space" in result.stderr) == (1, True)
    assert not list(root.rglob("*.flac"))
    resize(10_000)
    assert cli(*args).stdout == "audiocaps:val: 3 of 3 clips\n"


def test_concurrent_downloads_request_each_video_once(site, root, tmp_path):
    for video in VIDEOS:
        site.script(video, True)
    args = [
        "download",
        "--root",
        root,
        "audiocaps:val",
        "--ytdlp-path",
        write_fake_ytdlp(tmp_path),
    ]
    outputs = [each.communicate(timeout=120)[0] for each in [start_command(*args) for _ in "ab"]]
    assert outputs == ["audiocaps:val: 3 of 3 clips\n"] * 2
    assert sorted(site.list_requested_ids()) == sorted(VIDEOS)


def test_m4a_clips_need_no_ffmpeg_program(publish, root, tmp_path, monkeypatch):
    names = publish.audiocaps("val", VIDEOS).audio
    directory = root / "AUDIOCAPS/audio_32000Hz/val"
    directory.mkdir(parents=True)
    clip = ClipFormat("m4a", 32000, 1).encode(np.zeros((1, 32000), np.float32))
    for name in names:
        (directory / name).with_suffix(".m4a").write_bytes(clip)
    monkeypatch.setenv("AAC_DATASETS_FFMPEG_PATH", str(tmp_path / "absent"))
    options = {"audio_format": "m4a", "max_duration": 0.5}
    assert len(AudioCaps(root, "val", download=True, **options)) == 0
    dataset = AudioCaps(root, "val", audio_format="m4a")
    assert dataset[0]["duration"] == pytest.approx(1, abs=0.05)
    assert not find_invalid_clips(dataset.table, thorough=True)
