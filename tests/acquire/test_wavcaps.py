import json
import shutil
from unittest.mock import Mock

import pytest

from aac_datasets import WavCaps
from aac_datasets.base.errors import MissingDataError
from tests.support.archives import make_noise_clip
from tests.support.corpora import snapshot_mtimes

AUDIO_DIRECTORY = "WavCaps/Audio/FreeSound"
# Mostly long clips, each of which spans three parts, between runs of short ones.
DURATIONS = {str(n): 0.3 if n % 10 < 4 else 60 for n in range(1, 71)}
SHORT = {f"{id}.flac" for id, seconds in DURATIONS.items() if seconds < 30}


@pytest.fixture
def freesound(publish, zip_program):
    return publish.wavcaps("freesound", DURATIONS, zip_options=["-fz"])


def read_clips(root):
    return {path.name: path.read_bytes() for path in (root / AUDIO_DIRECTORY).iterdir()}


def select_audio(published, names):
    return {name: published.audio[name] for name in names}


def write_parts(publish, root):
    directory = root / "WavCaps/Zip_files/FreeSound"
    directory.mkdir(parents=True)
    for name, content in publish.parts.items():
        (directory / name).write_bytes(content)
    return directory


def test_download_transfers_only_selected_members(freesound, publish, root, mirror):
    assert "FreeSound.z100" in publish.parts
    dataset = WavCaps(root, "freesound", download=True, max_duration=30)
    assert read_clips(root) == select_audio(freesound, SHORT)
    assert set(dataset[:, "fname"]) == SHORT
    expected = sum(len(freesound.audio[name]) for name in SHORT)
    assert mirror.count_sent_bytes("hf.co/Zip") < 1.05 * expected + 12_000  # and the directory
    assert len(mirror.get_requests("hf.co/Zip")) < len(SHORT) * 0.8
    assert (
        len(mirror.get_requests("tree/")) == 1 + 3
    )  # the JSON's directory, and three pages of parts
    assert not (root / "WavCaps/Zip_files").exists()
    assert {request.status for request in mirror.requests} == {200, 206, 302}


def test_wider_selection_downloads_only_new_clips(freesound, root, mirror):
    WavCaps(root, "freesound", download=True, min_duration=1)
    mirror.requests.clear()
    assert len(WavCaps(root, "freesound", min_duration=1)) == 70 - len(SHORT)
    with pytest.raises(MissingDataError, match=r"28 of its 70 clips.*--subsets freesound$"):
        WavCaps(root, "freesound")
    assert not mirror.requests
    assert len(WavCaps(root, "freesound", download=True)) == 70
    assert read_clips(root) == freesound.audio
    assert mirror.count_sent_bytes() < 1.2 * sum(len(freesound.audio[name]) for name in SHORT)


def test_download_renews_expired_redirects(publish, root, mirror, caplog):
    caplog.set_level("INFO", "aac_datasets")
    published = publish.wavcaps("freesound", DURATIONS)
    publish.hub.uses_per_redirect = 2
    WavCaps(root, "freesound", download=True, max_duration=30)
    assert read_clips(root) == select_audio(published, SHORT)
    assert 403 in {request.status for request in mirror.requests}
    assert "Retrying" not in caplog.text  # which would pause every thread


def test_download_reuses_redirect_for_all_ranges(publish, root, mirror):
    publish.wavcaps("freesound", DURATIONS)
    WavCaps(root, "freesound", download=True, max_duration=30)
    assert len(mirror.get_requests("hf.co/Zip")) == 2 + 8  # end record, directory, 8 batches
    assert (
        len([request for request in mirror.get_requests("resolve/") if "Zip" in request.path]) == 1
    )


@pytest.mark.parametrize("refused_after", [0, 4])
def test_download_falls_back_to_entire_parts(freesound, publish, root, mirror, refused_after):
    parts_on_disk = []

    def wrap_handler(serve):
        def response(request):
            mirror.ranges = len(mirror.get_requests("hf.co/Zip")) <= refused_after
            parts_on_disk.append(len(list(root.glob("WavCaps/Zip_files/*/*"))))
            return serve(request)

        return response

    mirror.files = {p: wrap_handler(f) if "hf.co/Zip" in p else f for p, f in mirror.files.items()}
    WavCaps(root, "freesound", download=True, max_duration=30)
    assert read_clips(root) == select_audio(freesound, SHORT)
    assert max(parts_on_disk) <= 3
    assert not list(root.glob("WavCaps/Zip_files/*/*"))
    assert (
        len({request.path for request in mirror.get_requests("hf.co/Zip")}) < len(publish.parts) / 3
    )


def test_download_reads_local_zips_in_place(freesound, publish, root, mirror):
    WavCaps(root, "freesound", download=True, download_audio=False)
    directory = write_parts(publish, root)
    before = snapshot_mtimes(directory)
    mirror.requests.clear()
    WavCaps(root, "freesound", download=True)
    assert (read_clips(root), mirror.requests, snapshot_mtimes(directory)) == (
        freesound.audio,
        [],
        before,
    )


@pytest.mark.parametrize("damage", ["absent", "cut", "flipped"])
def test_download_reads_invalid_local_part_from_host(freesound, publish, root, mirror, damage):
    part = write_parts(publish, root) / "FreeSound.z07"
    content = part.read_bytes()
    part.unlink()
    if damage != "absent":
        part.write_bytes(
            content[:999] + (bytes(len(content) - 999) if damage == "flipped" else b"")
        )
    WavCaps(root, "freesound", download=True)
    assert read_clips(root) == freesound.audio
    assert mirror.count_sent_bytes("hf.co/Zip") < 500_000


def test_download_does_not_retry_unpublished_clips(publish, root, mirror, caplog, cli):
    durations = {"1": 0.2, "2": 0.2, "3": 0.2, "4": 60}
    publish.wavcaps("freesound", durations, lacking=["2", "4"], audio={"3.flac": b""})
    WavCaps(root, "freesound", download=True, max_duration=30)
    mirror.requests.clear()
    caplog.clear()
    dataset = WavCaps(root, "freesound", download=True)
    assert (dataset[:, "id"], str(dataset.coverage), mirror.requests) == (["1"], "1 of 4", [])
    assert f"1 of 4 clips are here (clip list {dataset.clip_list_hash[:12]})" in caplog.text
    assert cli("check", "--root", root).returncode == 0


def test_dry_run_counts_bytes_without_writing(freesound, cli, root, mirror):
    args = ["download", "--root", root, "wavcaps:freesound", "--max-duration", "30"]
    plan = json.loads(cli(*args, "--dry-run", "--json").stdout)["plan"]
    assert not root.exists()
    lookups = mirror.count_sent_bytes("hf.co/Zip")
    mirror.requests.clear()
    cli(*args)
    assert plan["bytes"] == mirror.count_sent_bytes("hf.co/") - lookups


def test_dry_run_needs_no_symlinks(publish, cli, root, monkeypatch):
    for subset in ("train", "val", "test"):
        publish.audiocaps(subset, [f"{subset:_<11}"])
    publish.wavcaps("audioset", {"Ytest_______.wav": 1, "Yother______.wav": 1})
    cli("download", "--root", root, "audiocaps", "--download-audio", "false")
    before = snapshot_mtimes(root)
    monkeypatch.setattr("os.symlink", Mock(side_effect=OSError("A required privilege is not held")))
    result = cli("download", "--root", root, "wavcaps:audioset", "--exclude=audiocaps", "--dry-run")
    assert "(1 of 3 files" in result.stdout
    assert snapshot_mtimes(root) == before


def test_root_from_0_7_opens_unchanged(publish, root, tmp_path, mirror, cli):
    published = publish.wavcaps("audioset", {"YYabcdefghij.wav": 1, "Yplain000003.wav": 1})
    publish.blacklist("audiocaps", ["Yplain000003.wav"])
    WavCaps(tmp_path / "first", download=True, download_audio=False)
    hub_snapshot = shutil.move(tmp_path / "first/WavCaps", tmp_path / "snapshot")
    listing = hub_snapshot / "json_files/AudioSet_SL/as_final.json"
    listing.symlink_to(listing.rename(tmp_path / "blob"))
    (hub_snapshot / "Audio/AudioSet_SL").mkdir(parents=True)
    for name, clip in (published.audio | {"surplus.flac": make_noise_clip("surplus")}).items():
        (hub_snapshot / "Audio/AudioSet_SL" / name).write_bytes(clip)
    root.mkdir()
    (root / "WavCaps").symlink_to(hub_snapshot)
    before = snapshot_mtimes(tmp_path)
    mirror.requests.clear()

    item = WavCaps(root, download=True)[0]
    assert (item["id"], item["source"], item["audio"].shape) == (
        *("YYabcdefghij.wav", "AudioSet_SL"),
        (1, 32000),
    )
    assert cli("check", "--root", root).returncode == 0
    assert (mirror.requests, snapshot_mtimes(tmp_path)) == ([], before)

    (hub_snapshot / "Audio/AudioSet_SL/Yplain000003.flac").unlink()
    assert str(WavCaps(root, "audioset").coverage) == "1 of 2"


def test_download_defaults_to_clean_selection(publish, cli, root):
    for subset in ("train", "val", "test"):
        publish.audiocaps(subset, [f"{subset:_<11}"])
    for subset in ("dev", "val", "eval"):
        publish.clotho(subset)
    publish.blacklist("clotho", ["100", "777", "Not found"])
    videos = [f"Y{name:_<11}.wav" for name in ("train", "val", "test", "other")]
    publish.wavcaps("audioset", dict.fromkeys(videos, 0.2))
    publish.wavcaps("freesound", dict.fromkeys(["100", "201", "302", "777", "5"], 0.2))
    publish.wavcaps("bbc", {"00000100": 30, "NHU1": 30.01})
    publish.wavcaps("soundbible", {"100": 0.1, "101": 0.09})

    result = cli("download", "--root", root, "wavcaps")
    assert result.stdout == "wavcaps:clean: 4 of 4 clips\n"
    assert "removed 3 of 13 clips: shares a source with audiocaps" in result.stderr
    kept = ["Yother______.flac", "00000100.flac", "5.flac", "100.flac"]
    assert sorted(path.name for path in root.rglob("*.flac")) == sorted(kept)
    assert not list(root.rglob("*.wav"))
    dataset = WavCaps(root, "clean")
    assert [item["fname"] for item in dataset] == kept
    assert dataset.removed["reason"].value_counts(sort=False).to_dict() == {
        "shares a source with audiocaps": 3,
        "shares a source with clotho": 3,
        "shares a source with blacklist:clotho": 1,
        "duration outside 0.1 to 30 s": 2,
    }
    assert cli("check", "--root", root).returncode == 0
    assert len(WavCaps(root, "clean", download=True, max_duration=60)) == 5


def test_default_dataset_opens_after_default_download(publish, cli, root):
    for subset in ("train", "val", "test"):
        publish.audiocaps(subset, [f"{subset:_<11}"])
    publish.wavcaps("audioset", {"Ytest_______.wav": 1, "Yother______.wav": 1})
    cli("download", "--root", root, "wavcaps:audioset", "--exclude", "audiocaps")
    assert WavCaps(root)[:, "id"] == ["Yother______.wav"]


@pytest.mark.parametrize("body", [b'{"error": "busy"}', bytes(10**7)], ids=len)
def test_download_keeps_using_ranges_after_one_ignored_range(publish, root, mirror, body):
    published = publish.wavcaps("freesound", DURATIONS)
    mirror.fail("hf.co/Zip", skip=3, status=200, body=body)
    WavCaps(root, "freesound", download=True, max_duration=30)
    assert read_clips(root) == select_audio(published, SHORT)
    assert all("Range" in request.headers for request in mirror.get_requests("hf.co/Zip"))


def test_download_rechecks_host_once_local_zip_is_removed(publish, root, caplog):
    publish.wavcaps("freesound", {"1": 1, "2": 1}, lacking=["2"])
    directory = write_parts(publish, root)
    (directory / "FreeSound.zip.part").write_bytes(b"a browser's")
    publish.wavcaps("freesound", {"1": 1, "2": 1})
    assert len(WavCaps(root, "freesound", download=True)) == 1
    assert "move it away" in caplog.text
    (directory / "FreeSound.zip").unlink()
    assert len(WavCaps(root, "freesound", download=True)) == 2
    assert (directory / "FreeSound.zip.part").exists()


def test_download_keeps_flac_without_length(publish, root, monkeypatch):
    clip = bytearray(make_noise_clip("1", 1, 32000, format="FLAC"))
    clip[22:26] = bytes(4)  # no length in its header, as when written to a pipe
    publish.wavcaps("freesound", {"1": 1}, audio={"1.flac": bytes(clip)})
    monkeypatch.setenv("AAC_DATASETS_FFMPEG_PATH", "/nowhere")
    assert len(WavCaps(root, "freesound", download=True)) == 1
    assert read_clips(root) == {"1.flac": clip}


def test_download_leaves_out_header_only_flac(publish, root, monkeypatch, caplog):
    header = b"fLaC\x80" + make_noise_clip("1", 1, 32000, format="FLAC")[5:22] + bytes(20)
    publish.wavcaps("freesound", {"1": 0, "2": 1}, audio={"1.flac": header})
    monkeypatch.setenv("PATH", "")
    dataset = WavCaps(root, "freesound", download=True)
    assert "Damaged as published" in caplog.text
    assert [dataset[index]["audio"].shape for index in range(len(dataset))] == [(1, 32000)]


def test_download_reports_dangling_link_from_0_7(publish, cli, root):
    publish.wavcaps()
    root.mkdir()
    (root / "WavCaps").symlink_to("cleared cache")
    assert "remove the link" in cli("download", "--root", root, "wavcaps:soundbible").stderr
