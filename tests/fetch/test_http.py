import hashlib
import random
import socket
import time
from email.utils import formatdate

import pytest

from aac_datasets.base.errors import DownloadError
from aac_datasets.base.manifests import RemoteFile
from aac_datasets.fetch.files import download_file
from aac_datasets.fetch.http import HttpClient
from aac_datasets.fetch.retry import parse_retry_delay

CONTENT = random.Random(0).randbytes(300_000)
REMOTE = RemoteFile("https://host.invalid/a%20b", f"sha256:{hashlib.sha256(CONTENT).hexdigest()}")


@pytest.fixture
def path(tmp_path, mirror):
    mirror.add(REMOTE.url, CONTENT)
    return tmp_path / "file"


def test_download_file_resumes_without_duplicate_bytes(path, mirror):
    mirror.fail("", cut_after=20_000, times=99)
    download_file(REMOTE, path)
    assert (path.read_bytes(), mirror.count_sent_bytes()) == (CONTENT, len(CONTENT))
    assert mirror.requests[1].headers["Range"] == "bytes=20000-"
    assert mirror.requests[0].headers["User-Agent"].startswith("aac-datasets/")


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("partial", [CONTENT[:999], CONTENT, b"wrong", CONTENT + b"more"], ids=len)
def test_download_file_recovers_from_any_partial_file(path, mirror, ranges, partial):
    mirror.ranges = ranges
    path.with_name("file.aac.part").write_bytes(partial)
    download_file(REMOTE, path)
    assert path.read_bytes() == CONTENT
    assert bool(mirror.requests) == (partial != CONTENT)


@pytest.mark.parametrize("first", [0, 5000])
def test_download_file_handles_response_for_other_range(path, mirror, first):
    path.with_name("file.aac.part").write_bytes(CONTENT[:999])
    span = {"Content-Range": f"bytes {first}-{len(CONTENT) - 1}/{len(CONTENT)}"}
    mirror.fail("", status=206, headers=span, body=CONTENT[first:])
    download_file(RemoteFile(REMOTE.url, REMOTE.checksum), path)
    assert path.read_bytes() == CONTENT
    assert all("Range" in request.headers for request in mirror.requests)


def test_download_file_reports_checksum_mismatch_and_leaves_no_file(path):
    with pytest.raises(DownloadError, match=f"expected sha256:0{{64}}, got {REMOTE.checksum}"):
        download_file(RemoteFile(REMOTE.url, "sha256:" + "0" * 64), path)
    assert not list(path.parent.glob("file*"))


def test_client_backs_off_and_obeys_retry_after_on_errors_only(path, mirror, monkeypatch):
    monkeypatch.setenv("AAC_DATASETS_BACKOFF", "0.05")
    mirror.fail("", status=503, times=2)
    mirror.fail("", status=429, headers={"Retry-After": "1"})
    mirror.fail("", headers={"Retry-After": "86400"})
    download_file(REMOTE, path)
    times = [request.time for request in mirror.requests]
    assert all(times[index + 1] - times[index] >= wait for index, wait in enumerate([0.05, 0.1, 1]))


def test_parse_retry_delay_reads_each_header_format():
    soon = time.time() + 100
    for headers in (
        {"Retry-After": "100"},
        {"Retry-After": formatdate(soon, usegmt=True)},
        {"RateLimit": '"resolvers";r=0;t=100'},
        {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": str(int(soon))},
    ):
        assert parse_retry_delay(headers) == pytest.approx(100, abs=20)
    assert parse_retry_delay({"Retry-After": "soon"}) == 0


def test_client_fails_early_on_unreachable_host(path, monkeypatch):
    with socket.socket() as unreachable:  # bound, but not listening
        unreachable.bind(("127.0.0.1", 0))
        monkeypatch.setenv(
            "AAC_DATASETS_MIRROR", f"http://127.0.0.1:{unreachable.getsockname()[1]}"
        )
        with pytest.raises(DownloadError, match=r"Cannot reach.*refused"):
            download_file(REMOTE, path)


def test_client_rejects_redirect_loop(mirror):
    mirror.add(REMOTE.url, lambda request: (302, {"Location": REMOTE.url}, b""))
    with HttpClient() as client, pytest.raises(DownloadError, match="exceeds 10 redirects"):
        client.get_size(REMOTE.url)


def test_retry_policy_allows_more_retries_in_long_job(path, mirror, monkeypatch):
    monkeypatch.setenv("AAC_DATASETS_BACKOFF", "0")
    mirror.fail("", status=503, times=20)
    with HttpClient() as client:
        with pytest.raises(DownloadError, match="after 6 attempts"):
            client.get_size(REMOTE.url)
        client.retry_policy._start_time -= 3600
        assert client.get_size(REMOTE.url) == len(CONTENT)
