"""The Hub's signed redirects, HF_ENDPOINT and HF_TOKEN."""

import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from aac_datasets import WavCaps
from aac_datasets.base.errors import UsageError
from aac_datasets.base.manifests import RemoteFile
from aac_datasets.fetch.files import download_file
from aac_datasets.fetch.http import HttpClient, get_auth_headers, route_url
from tests.support.hub import Hub
from tests.support.mirror import Mirror

URL = "https://huggingface.co/someone/model/resolve/main/weights.bin"
CONTENT = random.Random(0).randbytes(10_000)


@pytest.fixture
def hub(publish):
    publish.hub.add_file(URL, CONTENT)
    return publish.hub


@pytest.fixture
def endpoint(hub, mirror, monkeypatch):
    """HF_ENDPOINT in place of AAC_DATASETS_MIRROR, with every redirect kept on loopback."""
    monkeypatch.delenv("AAC_DATASETS_MIRROR")
    monkeypatch.setenv("HF_ENDPOINT", f"{mirror.url}/huggingface.co/")
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    hub.storage_url = f"{mirror.url}/cdn-lfs.hf.co"


def read_range(client, start):
    assert b"".join(client.stream(URL, start, start + 100)) == CONTENT[start : start + 100]


def count_statuses(server):
    return Counter(request.status for request in server.requests)


def test_loopback_hub_binds_redirect_to_range(mirror):
    hub = Hub(mirror)
    hub.add_file(URL, CONTENT)
    hub.storage_url = f"{mirror.url}/cdn-lfs.hf.co"
    response = requests.get(route_url(URL), headers={"Range": "bytes=0-9"}, timeout=30)
    assert response.content == CONTENT[:10]
    assert requests.get(response.url, headers={"Range": "bytes=5-9"}, timeout=30).status_code == 403


def test_client_sends_range_to_redirect_target_only(hub, mirror):
    with HttpClient() as client:
        assert client.get_size(URL) == len(CONTENT)
        for start in range(0, 2000, 100):
            read_range(client, start)
    assert count_statuses(mirror) == {302: 1, 206: 21}
    assert "Range" not in mirror.get_requests("/resolve/")[0].headers


def test_client_shares_one_redirect_among_threads(hub, mirror):
    with HttpClient() as client, ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda start: read_range(client, start), range(0, 3200, 100)))
    assert count_statuses(mirror) == {302: 1, 206: 32}


def test_client_omits_range_along_chain_of_resolve_urls(hub, mirror):
    old_url = URL.replace("/model/", "/former-name/")
    mirror.add(old_url, lambda _: (307, {"Location": URL}, b""))
    with HttpClient() as client:
        assert b"".join(client.stream(old_url, 0, 5)) == CONTENT[:5]
        assert b"".join(client.stream(old_url, 5, 9)) == CONTENT[5:9]
    assert count_statuses(mirror) == {307: 1, 302: 1, 206: 2}


def test_client_renews_signed_url_before_expiry(hub, mirror):
    hub.lifetime = 3
    with HttpClient() as client:
        read_range(client, 0)
        time.sleep(hub.lifetime)
        read_range(client, 100)
    assert count_statuses(mirror) == {302: 2, 206: 2}


def test_client_renews_revoked_url_without_using_retries(hub, mirror, monkeypatch):
    monkeypatch.setenv("AAC_DATASETS_RETRIES", "0")
    hub.uses_per_redirect = 1
    with HttpClient() as client:
        read_range(client, 0)
        read_range(client, 100)
    assert count_statuses(mirror) == {302: 2, 206: 2, 403: 1}


def test_client_reads_ranges_from_mirror_that_does_not_redirect(publish, mirror):
    mirror.add(URL, CONTENT)
    with HttpClient() as client:
        for start in (0, 100, 200):
            read_range(client, start)
        assert count_statuses(mirror) == {200: 1, 206: 3}
        publish.hub.add_file(URL, CONTENT)  # from here on, it redirects
        for start in (300, 400):
            read_range(client, start)
    assert 403 not in count_statuses(mirror)


def test_hf_endpoint_serves_wavcaps_and_alone_receives_token(endpoint, publish, mirror, root):
    publish.hub.page_size = 1  # the Link header of a mirror may name huggingface.co
    publish.hub.add("Zip_files/SoundBible/README", b"another entry")
    published = publish.wavcaps()
    assert WavCaps(root, "soundbible", download=True)[:, "fname"] == list(published.audio)
    assert count_statuses(mirror).keys() == {200, 206, 302}
    assert {
        (r.path.partition("/")[0], r.headers.get("Authorization")) for r in mirror.requests
    } == {
        ("huggingface.co", "Bearer hf_made_up"),
        ("cdn-lfs.hf.co", None),
    }


def test_hf_endpoint_serves_model_file_without_token_to_other_server(endpoint, hub, tmp_path):
    with Mirror() as storage:
        storage.files, hub.storage_url = hub.mirror.files, f"{storage.url}/cdn-lfs.hf.co"
        download_file(RemoteFile(URL), tmp_path / "weights.bin")
    assert (tmp_path / "weights.bin").read_bytes() == CONTENT
    assert ["Authorization" in request.headers for request in storage.requests] == [False]


def test_mirror_takes_precedence_over_hf_endpoint(hub, mirror, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    with Mirror() as other, HttpClient() as client:
        monkeypatch.setenv("HF_ENDPOINT", other.url)
        read_range(client, 0)
    assert not other.requests
    assert "hf_made_up" not in str(mirror.requests)


def test_auth_headers_are_for_hub_routes_only(monkeypatch):
    monkeypatch.delenv("AAC_DATASETS_MIRROR")
    monkeypatch.setenv("HF_TOKEN", "secret")
    for url in (URL, "https://huggingface.co/api/x"):
        assert get_auth_headers(url) == {"Authorization": "Bearer secret"}
    for base in (
        "https://cdn-lfs.hf.co",
        "https://huggingface.co.invalid",
        "http://huggingface.co",
    ):
        assert get_auth_headers(f"{base}/a/b/resolve/main/c") == {}
    monkeypatch.setenv("HF_ENDPOINT", "https://hub.invalid")
    assert get_auth_headers(URL) == get_auth_headers("https://hub.invalid/storage/c") == {}
    assert route_url("https://zenodo.org/x") == "https://zenodo.org/x"


def test_hf_endpoint_without_scheme_is_usage_error(monkeypatch):
    monkeypatch.delenv("AAC_DATASETS_MIRROR")
    monkeypatch.setenv("HF_ENDPOINT", "hub.invalid")
    with pytest.raises(UsageError, match=r"HF_ENDPOINT is 'hub\.invalid'"):
        route_url(URL)
