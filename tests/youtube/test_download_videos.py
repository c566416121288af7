"""`download_videos` with scripted YouTube responses, a fake yt-dlp and the real ffmpeg."""

import errno
import os
import resource
import signal
import ssl
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from aac_datasets.acquire.ledger import ClipId, Ledger, Outcome
from aac_datasets.acquire.youtube import (
    MAX_CONSECUTIVE_FAILURES,
    MAX_CONSECUTIVE_UNAVAILABLE,
    RateLimiter,
    VideoOptions,
    download_videos,
    get_default_pause,
)
from aac_datasets.base.errors import DownloadError, UsageError
from aac_datasets.fetch.retry import CancelledError
from tests.support.mirror import Mirror
from tests.support.videos import locate_file, write_fake_ytdlp, write_program
from tests.youtube.clips import list_audio_files, make_video_ids, read_outcomes, write_split

THROTTLED = "Video unavailable. This content isn't available, try again later"
SIGN_IN = "Sign in to confirm you're not a bot"
UNAVAILABLE, GONE, RESET = "Video unavailable", "Private video", "Connection reset by peer"


@pytest.fixture
def download(tmp_path, monkeypatch):
    monkeypatch.setenv("AAC_DATASETS_BACKOFF", "0.00001")
    monkeypatch.setenv("AAC_DATASETS_YTDLP_PATH", str(write_fake_ytdlp(tmp_path)))
    return lambda table, **options: download_videos(table, VideoOptions(**options))


@pytest.fixture
def make_table(site, root):
    """Return a factory of tables with one clip per script: a response, or a list of them."""

    def make(*scripts):
        names = make_video_ids(len(scripts))
        for name, responses in zip(names, scripts, strict=True):
            site.script(name, *(responses if isinstance(responses, list) else [responses]))
        return write_split(root, [(name, 5) for name in names])

    return make


def count_requests(site, table):
    return [site.list_requested_ids().count(name) for name in table.values("youtube_id")]


def test_download_videos_maps_errors_to_outcomes_and_attempts(site, make_table, download):
    table = make_table(
        GONE, "confirm your age", UNAVAILABLE, [RESET, True], RESET, "HTTP Error 403"
    )
    report = download(table, num_dl_attempts=3, max_workers=2)
    assert read_outcomes(table) == [
        "gone",
        "restricted",
        "unavailable",
        "fetched",
        "failed",
        "failed",
    ]
    assert count_requests(site, table) == [1, 1, 1, 2, 3, 2]
    assert str(report).endswith("1 fetched, 1 gone, 1 unavailable, 1 restricted, 2 failed")
    assert report.failed["video000004_5.flac"] == RESET
    assert "old yt-dlp" in report.failed["video000005_5.flac"]


def test_download_videos_ignores_watch_page_429_warning(site, make_table, download, caplog):
    warning = {"warning": "Unable to download webpage: HTTP Error 429: Too Many Requests"}
    table = make_table(warning | {"refusal": GONE}, warning | {"refusal": UNAVAILABLE}, warning)
    download(table)
    assert read_outcomes(table) == ["gone", "unavailable", "fetched"]
    assert count_requests(site, table) == [1, 1, 1]
    assert "All workers pause" not in caplog.text


def test_download_videos_does_not_fail_on_per_video_states(make_table, download):
    table = make_table("Please sign in", "age-restricted", "inappropriate", "DRM protected")
    assert download(table).failed == {}
    assert read_outcomes(table) == ["restricted"] * 4


def test_download_videos_stops_on_ip_block(make_table, download):
    table = make_table(UNAVAILABLE, "Your IP is likely being blocked by Youtube", GONE)
    with pytest.raises(DownloadError, match=r"blocks this IP address.*another network"):
        download(table)
    assert read_outcomes(table) == ["failed", "failed", None]


def test_download_videos_names_tls_failure_of_ffmpeg(tmp_path, ffmpeg, make_table, download):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=127.0.0.1".split()
    subprocess.run([*command, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    # Verification is the default from ffmpeg 9 on.
    source = f"import os, sys\nos.execv({ffmpeg!r}, ['ffmpeg', '-tls_verify', '1', *sys.argv[1:]])"
    verifying_ffmpeg = write_program(tmp_path / "ffmpeg", source)
    with Mirror(context) as server:
        table = make_table({"url": f"{server.url}/stream"}, True)
        with pytest.raises(DownloadError, match=r"TLS certificate.*ffmpeg: .*CA store") as caught:
            download(table, ffmpeg_path=verifying_ffmpeg)
    assert "yt-dlp" not in str(caught.value)
    assert read_outcomes(table) == ["failed", None]


def test_throttling_does_not_count_as_attempt(make_table, download, caplog):
    table = make_table([THROTTLED] * 3 + [True], [THROTTLED] * 3 + [GONE])
    download(table, num_dl_attempts=1)
    assert read_outcomes(table) == ["fetched", "gone"]
    assert caplog.text.count("All workers pause") == 6


@pytest.mark.parametrize("workers", [1, 3])
def test_persistent_throttling_stops_run_and_marks_nothing_gone(make_table, download, workers):
    table = make_table(*[THROTTLED] * 8)
    with pytest.raises(DownloadError, match="still limits the rate after 4 pauses"):
        download(table, max_workers=workers)
    assert set(read_outcomes(table)) == {"failed", None}


def test_rate_limiter_pauses_once_for_concurrent_requests(monkeypatch, caplog):
    monkeypatch.setenv("AAC_DATASETS_BACKOFF", "1")
    cancel = threading.Event()
    limiter = RateLimiter(0, cancel)
    for generation in [limiter.acquire() for _ in range(9)]:
        limiter.report_throttling(generation, THROTTLED)
    assert caplog.text.count("All workers pause") == 1
    assert "pause for 60 s" in caplog.text
    threading.Timer(0.05, cancel.set).start()
    with pytest.raises(CancelledError):
        limiter.acquire()


def test_rate_limiter_spaces_requests_of_all_workers():
    cancel = threading.Event()
    limiter = RateLimiter(3600, cancel)
    limiter.acquire()
    threading.Timer(0.05, cancel.set).start()
    with pytest.raises(CancelledError):
        limiter.acquire()


def test_default_pause_stays_within_rate_limits(monkeypatch):
    monkeypatch.delenv("AAC_DATASETS_BACKOFF")
    assert 3600 / get_default_pause(has_account=False) <= 300
    assert 300 < 3600 / get_default_pause(has_account=True) <= 2000


def test_sign_in_error_stops_run_and_rerun_starts_with_new_clips(site, make_table, download):
    table = make_table(UNAVAILABLE, [SIGN_IN, True], GONE)
    with pytest.raises(DownloadError, match=r"requires a sign-in.*--cookies"):
        download(table)
    assert read_outcomes(table) == ["failed", "failed", None]
    download(table)
    assert read_outcomes(table) == ["unavailable", "fetched", "gone"]
    assert [name[-1] for name in site.list_requested_ids()] == list("01201")


@pytest.mark.parametrize(
    "first", [GONE, [True, UNAVAILABLE]], ids=["none known", "known one refused"]
)
def test_consecutive_unavailable_errors_indicate_block(make_table, download, first):
    table = make_table(first, *[UNAVAILABLE] * (MAX_CONSECUTIVE_UNAVAILABLE + 1))
    with pytest.raises(DownloadError, match="blocks this address"):
        download(table)
    assert read_outcomes(table)[1:] == ["failed"] * MAX_CONSECUTIVE_UNAVAILABLE + [None]


@pytest.mark.parametrize("known_from", ["ledger", "disk"])
def test_successful_probe_rules_out_block(root, make_table, download, known_from):
    table = make_table(True, *[UNAVAILABLE] * (MAX_CONSECUTIVE_UNAVAILABLE + 1))
    if known_from == "ledger":
        Ledger(root, "audiocaps").record(ClipId("video000000", 5), Outcome.FETCHED)
    else:
        Path(table.get_audio_path(0)).parent.mkdir(parents=True)
        Path(table.get_audio_path(0)).write_bytes(b"from an older download")
    report = download(table.take(np.arange(1, len(table))), max_workers=2)
    assert report.counts == {"unavailable": MAX_CONSECUTIVE_UNAVAILABLE + 1}


def test_consecutive_failures_stop_run(make_table, download):
    table = make_table(*[RESET] * (MAX_CONSECUTIVE_FAILURES + 1))
    with pytest.raises(DownloadError, match=f"consecutive clips failed.*{RESET}"):
        download(table, num_dl_attempts=1)
    assert read_outcomes(table) == ["failed"] * MAX_CONSECUTIVE_FAILURES + [None]


def test_download_videos_replaces_file_only_on_success(site, make_table, download):
    table = make_table(True)
    path = Path(table.get_audio_path(0))
    path.parent.mkdir(parents=True)
    path.write_bytes(b"damaged")
    site.mirror.fail("streams", cut_after=9000, times=99)
    assert list(download(table, num_dl_attempts=1).failed) == [path.name]
    assert path.read_bytes() == b"damaged"
    site.mirror.faults.clear()
    download(table)
    assert locate_file(path) == pytest.approx((5, 15), abs=0.025)


def test_download_videos_runs_workers_concurrently(site, make_table, download):
    table = make_table(GONE, GONE, GONE)
    watch, together = site.mirror.files["www.youtube.com/watch"], threading.Barrier(3, timeout=30)

    def watch_together(request):
        together.wait()
        return watch(request)

    site.mirror.files["www.youtube.com/watch"] = watch_together
    assert download(table, max_workers=3).counts == {"gone": 3}


def test_timeout_kills_ytdlp_and_its_children(tmp_path, make_table, download):
    os.mkfifo(tmp_path / "alive")
    reader = os.open(tmp_path / "alive", os.O_RDONLY | os.O_NONBLOCK)
    source = f"import os, time\nos.write(os.open({str(tmp_path / 'alive')!r}, os.O_WRONLY), b'x')\n"
    program = write_program(tmp_path / "hangs", source + "os.fork()\ntime.sleep(600)")
    report = download(make_table(True), ytdlp_path=program, clip_timeout=1, num_dl_attempts=1)
    assert "timed out after 1 s" in report.failed["video000000_5.flac"]
    os.set_blocking(reader, True)
    with os.fdopen(reader, "rb") as pipe:
        assert pipe.read() == b"x"  # EOF arrives only once both writers have exited


@pytest.mark.parametrize("program", ["ytdlp", "ffmpeg"])
def test_download_videos_reports_missing_program_before_any_request(
    site, root, make_table, download, program
):
    with pytest.raises(UsageError, match=f"'/absent' was not found.*--{program}-path"):
        download(make_table(True), **{f"{program}_path": "/absent"})
    assert (site.mirror.requests, list(root.glob("AUDIOCAPS/[al]*"))) == ([], [])


def test_write_error_stops_run_without_recording_outcome(root, make_table, download):
    table = make_table(True, True)
    _, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    result = subprocess.run(
        [sys.executable, "-c", _DOWNLOAD_SCRIPT, root],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, hard)),
        capture_output=True,
        text=True,
    )
    assert f"[Errno {errno.EFBIG}]" in result.stderr
    assert "video000000_5.flac" in result.stderr
    assert (list_audio_files(root), read_outcomes(table)) == ([], [None, None])
    assert download(table).counts["fetched"] == 2


_DOWNLOAD_SCRIPT = """
import pathlib, signal, sys
from aac_datasets.acquire.youtube import VideoOptions
from aac_datasets.acquire.youtube import download_videos
from aac_datasets.corpora import Split, read_split

signal.signal(signal.SIGINT, signal.default_int_handler)
table = read_split(Split("audiocaps", "val", "v1", pathlib.Path(sys.argv[1])))
download_videos(table, VideoOptions())
"""


@pytest.mark.parametrize(
    "signal_number", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "SIGKILL"]
)
def test_download_videos_resumes_after_signal(site, root, make_table, download, signal_number):
    table = make_table(GONE, True, True)
    site.mirror.fail("streams/video000002", stall_after=9000, times=99)
    with subprocess.Popen(
        [sys.executable, "-c", _DOWNLOAD_SCRIPT, root], stderr=subprocess.PIPE
    ) as run:
        assert site.mirror.stalled.wait(60)
        run.send_signal(signal_number)
        run.communicate(timeout=20)
    assert read_outcomes(table) == ["gone", "fetched", None]
    assert [name for name in list_audio_files(root) if name != ".incoming"] == [
        "video000001_5.flac"
    ]
    site.mirror.faults.clear()
    download(table.take(np.array([2])))
    assert list_audio_files(root) == ["video000001_5.flac", "video000002_5.flac"]


@pytest.mark.parametrize(
    "options",
    [
        {"audio_duration": 0},
        {"audio_duration": float("nan")},
        {"audio_n_channels": 0},
        {"sr": 32000.5},
        {"audio_format": "txt"},
        {"audio_format": "opus", "sr": 32000},
        {"ytdlp_opts": "--cookies jar"},
        {"ytdlp_opts": ["--retries", 3]},
        {"max_workers": 0},
        {"num_dl_attempts": 0},
        {"clip_timeout": -1},
        {"pause": "soon"},
    ],
    ids=str,
)
def test_video_options_reject_invalid_values(options):
    with pytest.raises(UsageError):
        VideoOptions(**options)
