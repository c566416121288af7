"""`extract_segment` on complete, short and truncated streams."""

import re

import numpy as np
import pytest

from aac_datasets.fetch.youtube.errors import Failure, VideoError
from aac_datasets.fetch.youtube.ffmpeg import Segment, extract_segment
from aac_datasets.fetch.youtube.subprocesses import Deadline
from aac_datasets.fetch.youtube.ytdlp import Stream
from tests.support.mirror import Mirror
from tests.support.videos import KINDS, locate_samples, make_time_code, make_video

RATE = 32_000
COMMON_KINDS = ["webm", "m4a", "dash-m4a"]


def decode_stream(url, start, timeout=60, **fields):
    return extract_segment(
        "ffmpeg", Stream(url, **fields), Segment(start, 10, RATE, 1), Deadline(timeout)
    )


def get_failure(url, start, message=None, **options):
    with pytest.raises(VideoError, match=message) as caught:
        decode_stream(url, start, **options)
    assert "127.0.0.1" not in str(caught.value)
    return caught.value.failure


@pytest.mark.parametrize("kind", COMMON_KINDS)
@pytest.mark.parametrize("start", [0, 1, 30])
def test_extract_segment_is_exact_at_start_and_dash_boundary(site, kind, start):
    samples = decode_stream(site.stream("a", kind), start)
    assert samples.shape == (1, 10 * RATE)
    assert locate_samples(samples, RATE) == pytest.approx((start, start + 10), abs=0.025)


def test_extract_segment_seeks_and_decodes_first_samples(site):
    samples = decode_stream(site.stream("a", "m4a"), 30)
    assert np.corrcoef(samples[0, :320], make_time_code(29, 2, RATE)[RATE:][:320])[0, 1] > 0.9
    last = int(re.search(r"\d+", site.mirror.get_requests()[-1].headers["Range"])[0])
    assert last > len(make_video("m4a")) / 2


@pytest.mark.parametrize("kind", KINDS)
def test_extract_segment_works_without_range_support(site, kind):
    site.mirror.ranges = False
    url = site.stream("a", kind)
    assert locate_samples(decode_stream(url, 24), RATE) == pytest.approx((24, 34), abs=0.025)
    assert locate_samples(decode_stream(url, 40), RATE) == pytest.approx((40, 45), abs=0.025)


@pytest.mark.parametrize("kind", [*COMMON_KINDS, "combined-mp4"])
def test_extract_segment_stops_at_end_of_video(site, kind):
    url = site.stream("a", kind)
    assert locate_samples(decode_stream(url, 40, duration=46), RATE) == pytest.approx(
        (40, 45), abs=0.025
    )
    assert get_failure(url, 50, "lasts 4[45]") is Failure.TOO_SHORT


@pytest.mark.parametrize("kind", COMMON_KINDS)
@pytest.mark.parametrize("fault", ["cut_after", "stall_after"])
def test_extract_segment_rejects_lost_connection(site, monkeypatch, kind, fault):
    monkeypatch.setenv("AAC_DATASETS_TIMEOUT", "0.1")
    site.mirror.ranges = False
    site.mirror.fail("streams", times=99, **{fault: len(make_video(kind)) // 9})
    assert get_failure(site.stream("a", kind), 0) is Failure.OTHER


@pytest.mark.parametrize("kind", COMMON_KINDS)
@pytest.mark.parametrize("start", [20, 30], ids=["inside the clip", "before the clip"])
def test_extract_segment_rejects_truncated_file(mirror, ffmpeg, kind, start):
    mirror.files["half"] = make_video(kind)[: len(make_video(kind)) // 2]
    assert get_failure(f"{mirror.url}/half", start) is Failure.OTHER


def test_extract_segment_rejects_stream_shorter_than_video(site):
    url = site.stream("a")
    assert get_failure(url, 40, "ended by 45.0 s of 60.0 s", duration=60) is Failure.OTHER
    assert get_failure(url, 50, duration=60) is Failure.OTHER


def test_extract_segment_recovers_from_one_lost_connection(site):
    site.mirror.fail("streams", cut_after=len(make_video("m4a")) // 9)
    assert locate_samples(decode_stream(site.stream("a", "m4a"), 0), RATE) == pytest.approx(
        (0, 10), abs=0.025
    )


def test_extract_segment_times_out_on_slow_stream(site):
    site.mirror.fail("streams", trickle=True)
    assert get_failure(site.stream("a"), 0, "timed out after 0.3 s", timeout=0.3) is Failure.OTHER


def test_extract_segment_waits_until_stream_is_available(site):
    get_failure(site.stream("a"), 0, "the stream to open", timeout=0.1, available_at=2**33)
    assert site.mirror.requests == []


@pytest.mark.parametrize(
    ("status", "failure"),
    [(429, Failure.THROTTLED), (403, Failure.SETUP), (404, Failure.OTHER), (503, Failure.OTHER)],
)
def test_extract_segment_classifies_http_error_after_one_request(site, status, failure):
    site.mirror.fail("streams", status=status, times=9)
    assert get_failure(site.stream("a") + "?signature=1", 0, str(status)) is failure
    assert len(site.mirror.requests) == 1


def test_extract_segment_rejects_local_file_in_playlist(mirror, ffmpeg, tmp_path):
    (tmp_path / "private.m4a").write_bytes(make_video("m4a"))
    entry = f"#EXT-X-TARGETDURATION:45\n#EXTINF:45,\nfile:{tmp_path}/private.m4a"
    mirror.files["a.m3u8"] = f"#EXTM3U\n{entry}\n#EXT-X-ENDLIST\n".encode()
    assert get_failure(f"{mirror.url}/a.m3u8", 0) is Failure.OTHER


def test_extract_segment_sends_no_cookies_to_redirect_target(site):
    with Mirror() as first:
        first.fail("moved", status=302, times=9, headers={"Location": site.stream("a")})
        decode_stream(f"{first.url}/moved", 0, cookies=(("SID", "secret"),))
    assert first.requests[0].headers["Cookie"] == "SID=secret"
    assert not any(request.headers.get("Cookie") for request in site.mirror.requests)
