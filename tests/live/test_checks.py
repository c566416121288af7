"""Each live check passes against a correct mirror, and fails against a faulty one."""

import io
import re

import pytest
import soundfile

from aac_datasets.base.manifests import get_manifest_directory
from tests.live import checks
from tests.support.archives import make_noise_clip
from tests.support.captioner import get_golden_caption, publish_captioners
from tests.support.golden import generate_waveform, publish_checkpoint, write_convnext_checkpoint
from tests.support.videos import VideoSite, write_fake_ytdlp


@pytest.mark.parametrize("name", checks.MANIFESTS)
def test_check_urls_requests_every_url(mirror, name):
    def make_first_byte_handler(size):
        return lambda _: (206, {"Content-Range": f"bytes 0-0/{size}"}, b"x")

    for remote in checks.list_remote_files(name):
        mirror.add(remote.url, make_first_byte_handler(remote.size or 99))
    checks.check_urls(name)
    text = (get_manifest_directory() / f"{name}.toml").read_text(encoding="utf-8")
    pattern = r'\.speaker = "(.*?)"' if "{speaker}" in text else r'\burl = "(.*?)"'
    assert len(mirror.get_requests()) == len(set(re.findall(pattern, text))) > 0
    assert not any("{" in request.path for request in mirror.get_requests())


def test_check_urls_reports_missing_and_resized_files(mirror):
    resized, *absent = files = checks.list_remote_files("captioners")
    mirror.add(resized.url, b"other weights")
    with pytest.raises(AssertionError, match=f"has 13 bytes.*{resized.size}") as caught:
        checks.check_urls("captioners")
    assert absent
    assert all(remote.url.removeprefix("https://") in str(caught.value) for remote in files)


@pytest.mark.usefixtures("zip_program")
@pytest.mark.parametrize("fault", [None, "no ranges", "lacks", "format", "duration"])
def test_wavcaps_check_detects_each_fault(publish, mirror, root, fault):
    durations, middle = {f"Y{number:011}.wav": 1 for number in range(9)}, f"Y{4:011}"
    seconds, rate = {"format": (1, 16_000), "duration": (2, 32_000)}.get(fault, (1, 32_000))
    audio = {f"{middle}.flac": make_noise_clip(middle, seconds, rate, format="FLAC")}
    lacking, audio = ([f"{middle}.wav"], {}) if fault == "lacks" else ((), audio)
    publish.wavcaps("audioset", durations, lacking, audio, zip_options=[])
    mirror.ranges = fault != "no ranges"
    if fault:
        with pytest.raises(AssertionError, match=fault):
            checks.check_wavcaps_member(root)
    else:
        checks.check_wavcaps_member(root)
        assert len(publish.parts) > 1
        assert [path.stem for path in root.rglob("*.flac")] == [middle]


@pytest.mark.usefixtures("ffmpeg")
@pytest.mark.parametrize("second", [True, "Private video"])
def test_youtube_check_skips_removed_video(publish, mirror, root, tmp_path, monkeypatch, second):
    monkeypatch.setenv("AAC_DATASETS_YTDLP_PATH", str(write_fake_ytdlp(tmp_path)))
    videos, site = ["gone0000000", "next0000000"], VideoSite(mirror)
    publish.audiocaps(videos=videos)
    site.script(videos[0], "Private video")
    site.script(videos[1], second)
    if second is True:
        checks.check_youtube_clip(root)
    else:
        with pytest.raises(AssertionError, match="No clip was downloaded"):
            checks.check_youtube_clip(root)
    assert site.list_requested_ids() == videos


def test_conette_check_compares_caption(publish, mirror, root, tmp_path_factory):
    publish_captioners(publish, tmp_path_factory.getbasetemp())
    publish_checkpoint(
        publish, "convnext", write_convnext_checkpoint(tmp_path_factory.getbasetemp())
    )
    soundfile.write(
        sample := io.BytesIO(), generate_waveform(41_600), 32_000, "FLOAT", format="WAV"
    )
    mirror.add(checks.SAMPLE_URL, sample.getvalue())
    checks.check_conette(root, get_golden_caption("clotho"))
    with pytest.raises(AssertionError, match="CoNeTTE returned"):
        checks.check_conette(root, get_golden_caption("macs"))
