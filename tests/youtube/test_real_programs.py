"""The real yt-dlp and ffmpeg, against loopback."""

import os
import re
import shlex

import numpy as np
import pytest
import soundfile

from aac_datasets.acquire.youtube import VideoOptions, download_videos
from aac_datasets.audio import probe, read_audio
from aac_datasets.base.errors import UsageError
from aac_datasets.base.manifests import get_manifest_directory
from tests.support.commands import run_command
from tests.support.mirror import Mirror
from tests.support.videos import KINDS, locate_file, make_time_code
from tests.youtube.clips import list_audio_files, make_video_ids, read_outcomes, write_split

ID = "-Yab_cd-e_1"

_PLUGIN = """
from yt_dlp.extractor.common import InfoExtractor


class LoopbackIE(InfoExtractor):
    _VALID_URL = r"http://127\\.0\\.0\\.1:\\d+/www\\.youtube\\.com/watch\\?v=(?P<id>.+)"

    def _real_extract(self, url):
        answer = self._download_json(url, self._match_id(url))
        if "refusal" in answer:
            self.raise_no_formats(answer["refusal"], expected=True, video_id=self._match_id(url))
        return {"title": "A video"} | answer
"""


@pytest.fixture
def plugin(tmp_path):
    """Return the arguments that make the real yt-dlp read `VideoSite.script`."""
    directory = tmp_path / "plugins/loopback/yt_dlp_plugins/extractor"
    directory.mkdir(parents=True)
    (directory / "loopback.py").write_text(_PLUGIN)
    return ["--plugin-dirs", str(tmp_path / "plugins")]


@pytest.mark.parametrize("kind", KINDS)
def test_download_videos_is_accurate_to_25_ms(site, root, kind):
    site.add(ID, kind)
    table = write_split(root, [(ID, 24)])
    report = download_videos(table, VideoOptions())
    assert (str(report), report.failed) == ("Clips from YouTube: 1 fetched", {})
    assert list_audio_files(root) == [f"{ID}_24.flac"]
    path = table.get_audio_path(0)
    assert locate_file(path) == pytest.approx((24, 34), abs=0.025)
    samples, info = read_audio(path)
    assert (info.encoding, info.sample_rate, samples.shape) == ("FLAC", 32_000, (1, 320_000))
    assert samples.std() == pytest.approx(make_time_code(24, 10, 32_000).std(), rel=0.1)
    assert read_outcomes(table) == ["fetched"]


def test_download_videos_handles_clips_beyond_end_of_video(site, root):
    site.add(ID)
    table = write_split(root, [(ID, 40), (ID, 50)])
    report = download_videos(table, VideoOptions(max_workers=None))
    assert (report.counts, report.failed) == ({"fetched": 1, "too short": 1}, {})
    assert list_audio_files(root) == [f"{ID}_40.flac"]
    assert locate_file(table.get_audio_path(0)) == pytest.approx((40, 45), abs=0.025)
    assert probe(table.get_audio_path(0)).duration == pytest.approx(5, abs=0.025)


def test_download_videos_retries_429_and_fails_on_html_or_503(site, mirror, root, monkeypatch):
    names = make_video_ids(3)
    for name in names:
        site.add(name)
    mirror.fail("watch", status=429, times=2)
    page = {"headers": {"Content-Type": "text/html"}, "body": b"<html>Video unavailable</html>"}
    mirror.fail(f"streams/{names[1]}", status=200, times=9, **page)
    mirror.fail(f"streams/{names[2]}", status=503, times=9)
    table = write_split(root, [(name, 0) for name in names])
    monkeypatch.setenv("AAC_DATASETS_BACKOFF", "0.0001")
    report = download_videos(table, VideoOptions(num_dl_attempts=1))
    assert read_outcomes(table) == ["fetched", "failed", "failed"]
    assert "503" in report.failed[f"{names[2]}_0.flac"]


def test_download_videos_classifies_real_ytdlp_errors(site, root, plugin):
    names = ["copyright00", "captcha0000"]
    site.script(names[0], "Sign in to confirm your age. This video may be inappropriate")
    site.script(names[1], "Private video. Sign in if you\u2019ve been granted access")
    table = write_split(root, [(name, 0) for name in names])
    download_videos(table, VideoOptions(ytdlp_opts=plugin, max_workers=2))
    assert read_outcomes(table) == ["restricted", "gone"]


@pytest.mark.parametrize(
    ("user_args", "chosen"),
    [([], "sound"), (["-f", "both"], "both"), (["-f", "picture+sound"], "sound")],
)
def test_resolver_prefers_audio_only_stream_by_default(site, root, plugin, user_args, chosen):
    codecs = {"sound": ("none", "opus"), "both": ("h264", "aac"), "picture": ("vp9", "none")}
    formats = [
        {"format_id": name, "url": site.stream(name), "ext": "webm", "vcodec": v, "acodec": a}
        for name, (v, a) in codecs.items()
    ]
    site.script(ID, {"formats": formats})
    report = download_videos(
        write_split(root, [(ID, 3)]), VideoOptions(ytdlp_opts=plugin + user_args)
    )
    assert report.counts["fetched"] == 1
    assert {request.path for request in site.mirror.get_requests("streams")} == {
        f"streams/{chosen}"
    }


def test_resolver_forwards_headers_and_cookies_and_keeps_jar(site, root, tmp_path):
    jar = tmp_path / "cookies.txt"
    text = "# Netscape HTTP Cookie File\n127.0.0.1\tFALSE\t/\tFALSE\t0\tSID\ttop=secret/1\n"
    text += "other.invalid\tFALSE\t/\tFALSE\t0\tELSEWHERE\tnot-for-here\n"
    jar.write_text(text)
    site.add(ID)
    user_args = ["--cookies", jar, "--add-headers", "X-Mark:a b; $(c)", "--user-agent", "Browser/1"]
    report = download_videos(write_split(root, [(ID, 3)]), VideoOptions(ytdlp_opts=user_args))
    assert report.counts["fetched"] == 1
    from_ffmpeg = [
        r.headers for r in site.mirror.get_requests("streams") if "Icy-MetaData" in r.headers
    ]
    assert {(h["Cookie"], h["X-Mark"], h["User-Agent"]) for h in from_ffmpeg} == {
        ("SID=top=secret/1", "a b; $(c)", "Browser/1")
    }
    assert jar.read_text() == text


@pytest.mark.parametrize("given_by", ["option", "environment"])
def test_download_videos_uses_proxy_for_both_programs(site, root, monkeypatch, given_by):
    site.add(ID)
    table = write_split(root, [(ID, 3)])
    with Mirror() as proxy:  # serves an absolute-URL request by its path
        proxy.files = site.mirror.files
        if given_by == "environment":
            monkeypatch.setenv("ALL_PROXY", proxy.url)
        user_args = [f"--proxy={proxy.url}"] if given_by == "option" else []
        assert download_videos(table, VideoOptions(ytdlp_opts=user_args)).counts["fetched"] == 1
    assert site.mirror.requests == []


@pytest.mark.parametrize(
    ("user_args", "message"),
    [
        (["--no-such-flag"], "no such option: --no-such-flag"),
        (["--proxy", "socks5://127.0.0.1:1"], "cannot use a socks5:// proxy"),
        (["--cookies", "absent.txt"], "cannot be read"),
        (["--cookies", "wrong.txt"], "Netscape format"),
    ],
)
def test_download_videos_rejects_invalid_ytdlp_options(site, root, monkeypatch, user_args, message):
    table = write_split(root, [(ID, 3)])
    monkeypatch.chdir(root)
    (root / "wrong.txt").write_text("SID=top-secret\n")
    with pytest.raises(UsageError, match=message) as caught:
        download_videos(table, VideoOptions(ytdlp_opts=user_args))
    assert "top-secret" not in str(caught.value)
    assert (site.mirror.requests, read_outcomes(table)) == ([], [None])


def test_download_videos_writes_requested_format(site, root):
    site.add(ID, "m4a")
    table = write_split(root, [(ID, 7)], sr=16_000, audio_format="wav")
    options = VideoOptions(sr=16_000, audio_format="wav", audio_n_channels=2, audio_duration=2.5)
    download_videos(table, options)
    path = root / f"AUDIOCAPS/audio_16000Hz/val/{ID}_7.wav"
    samples, rate = soundfile.read(path)
    assert (soundfile.info(path).format, rate, samples.shape) == ("WAV", 16_000, (40_000, 2))
    assert np.corrcoef(samples[:, 1], make_time_code(7, 2.5, 16_000))[0, 1] > 0.95


def test_download_command_skips_removed_and_repairs_truncated_clips(
    site, root, tmp_path, monkeypatch, plugin
):
    good, gone = make_video_ids(2)
    site.script(good, True)
    site.script(gone, "This video has been removed by the uploader")
    table = write_split(root, [(good, 24), (gone, 0)])
    manifest = (get_manifest_directory() / "audiocaps.toml").read_text()
    (tmp_path / "audiocaps.toml").write_text(re.sub(r"(?m)^(checksum|size) =.*", "", manifest))
    monkeypatch.setenv("AAC_DATASETS_MANIFESTS", str(tmp_path))
    args = ["download", "--root", root, "audiocaps", "--subsets", "val", "--with-tags", "false"]
    args += ["--ytdlp-opts", shlex.join(plugin)]
    for _ in range(2):
        result = run_command(*args)
        assert result.returncode == 0, result.stderr
        assert locate_file(table.get_audio_path(0)) == pytest.approx((24, 34), abs=0.025)
        os.truncate(table.get_audio_path(0), 50_000)
    assert site.list_requested_ids() == [good, gone, good]
