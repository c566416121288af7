"""An HTTP client with retries, range requests and redirect caching, and URL routing to mirrors."""

import json
import math
import os
import re
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from itertools import count
from typing import Any, NamedTuple, Self, TypeVar
from urllib.parse import parse_qs, urljoin, urlsplit

import requests
import urllib3
from requests import Response

from aac_datasets.base.environment import get_env_number
from aac_datasets.base.errors import DownloadError, UsageError
from aac_datasets.base.version import __version__
from aac_datasets.fetch.retry import RetryableError, RetryPolicy, parse_retry_delay

T = TypeVar("T")
Headers = dict[str, str]

HUB_URL = "https://huggingface.co"
# Zenodo rejects generic user agents.
USER_AGENT = f"aac-datasets/{__version__} (downloader of audio captioning research datasets)"
_CHUNK_BYTES = 2**20
_MIN_PROGRESS_BYTES = 1024  # a transfer has stalled if fewer bytes arrive within the timeout
_MAX_REDIRECTS = 10
_MAX_ERROR_PAGE_BYTES = 8192
_HTML_START = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body)\b", re.I)
_HTML_MESSAGE = "the host sent a web page, not the file"
_SUPPORT_REFERENCE = re.compile(rb"Reference:(?:\s|<[^<>]*>)*([\w-]{8,64})")


class RangeNotSupportedError(Exception):
    """The host responds to a range request with the entire file."""


class ForbiddenError(DownloadError):
    """HTTP 403, which is not retried. `url` is the manifest's URL, before routing."""

    def __init__(self, message: str, url: str = "") -> None:
        super().__init__(message)
        self.url = url


class _Redirect(NamedTuple):
    target: str
    renewal_time: float  # on the monotonic clock


class HttpClient:
    """The connections and retry state of one job. Thread-safe."""

    def __init__(self) -> None:
        self.retry_policy = RetryPolicy()
        self._timeout = get_env_number("AAC_DATASETS_TIMEOUT", 30) or None
        self._session = requests.Session()
        self._session.headers["User-Agent"] = USER_AGENT
        self._session.headers["Accept-Encoding"] = "identity"  # ranges refer to the stored bytes
        # Cached because the Hub's quota counts redirects, not the requests to their targets.
        self._redirects: dict[str, _Redirect] = {}
        self._direct_urls: set[str] = set()  # /resolve/ URLs that served the file directly
        self._resolve_locks: dict[str, threading.Lock] = {}
        self._has_head_failed = self._has_served_ranges = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._session.close()

    def stream(
        self, url: str, start: int = 0, end: int | None = None
    ) -> Generator[bytes, None, None]:
        """Yield the bytes [start, end) of `url` exactly once, resuming after transient failures.

        Raises:
            RangeNotSupportedError: `end` is given, and the host ignores ranges.
        """
        position, failure_count, ignored_range_count = start, 0, 0
        while end is None or position < end:
            resume_position = position
            try:
                for chunk in self._stream_once(url, position, end):
                    position += len(chunk)
                    yield chunk
                return
            except RangeNotSupportedError:
                # The caller's fallback can multiply the transfer, so one response is not enough.
                ignored_range_count += 1
                if not self._has_served_ranges or ignored_range_count > 2:
                    raise
                ignored = RetryableError("the range was ignored")
                self.retry_policy.schedule_retry(route_url(url), ignored, 0)
            except RetryableError as error:
                has_progressed = position - resume_position >= _MIN_PROGRESS_BYTES
                failure_count = 1 if has_progressed else failure_count + 1
                self.retry_policy.schedule_retry(route_url(url), error, failure_count)

    def iter_json_pages(self, url: str) -> Iterator[Any]:
        """Yield the JSON at `url`, then each page that a `Link: rel="next"` header names."""

        def read_page(response: Response) -> tuple[Any, str | None]:
            try:
                page = json.loads(b"".join(self._iter_body(response)))
            except ValueError:
                raise RetryableError("the response is not JSON") from None
            link = response.links.get("next", {}).get("url")
            return page, link and urljoin(response.url, link)

        visited: set[str] = set()
        next_url: str | None = url
        while next_url and next_url not in visited:
            visited.add(next_url)
            page, next_url = self._get_with_retries(next_url, {}, read_page)
            yield page

    def get_size(self, url: str) -> int | None:
        """Return the file's size in bytes, or None if the host omits it. Needs no range support."""

        def read_size(response: Response) -> int | None:
            if response.status_code == 206:
                b"".join(self._iter_body(response))  # a drained connection can be reused
            else:
                next(self._iter_body(response), None)  # raises for an HTML error page
            return _parse_offset_and_size(response)[1]

        return self._get_with_retries(url, {"Range": "bytes=0-0"}, read_size)

    def try_get_size(self, url: str) -> int | None:
        """Return the size in bytes from one HEAD request, or None on failure. For display."""
        if not self._has_head_failed:
            try:
                with self._open_response("HEAD", url, {}) as response:
                    return _parse_offset_and_size(response)[1]
            except RetryableError:
                self._has_head_failed = True
            except DownloadError:
                pass
        return None

    def _get_with_retries(self, url: str, headers: Headers, read: Callable[[Response], T]) -> T:
        for failure_count in count(1):
            try:
                with self._open_response("GET", url, headers) as response:
                    return read(response)
            except RetryableError as error:
                self.retry_policy.schedule_retry(route_url(url), error, failure_count)
        raise AssertionError("schedule_retry raises once the retries are exhausted")

    def _stream_once(self, url: str, start: int, end: int | None) -> Iterator[bytes]:
        byte_range = f"bytes={start}-{'' if end is None else end - 1}"
        headers = {"Range": byte_range} if start or end else {}
        with self._open_response("GET", url, headers) as response:
            if response.status_code == 416:
                if end is None:
                    return  # no bytes remain; the caller verifies the checksum
                raise DownloadError(f"{url} is shorter than its listed size. Try again later.")
            position, size = _parse_offset_and_size(response)
            is_entire_file = start == 0 and end == size
            if end is not None and response.status_code != 206 and not is_entire_file:
                next(self._iter_body(response), None)  # raises for an HTML error page
                if size is not None and size < end:
                    raise RetryableError(f"the response has {size} bytes, so it is not the file")
                raise RangeNotSupportedError
            self._has_served_ranges |= response.status_code == 206
            if position > start:
                raise RetryableError(f"the host sent bytes from {position}, not from {start}")
            for chunk in self._iter_body(response, at_file_start=position == 0):
                # If the host ignored the range, skip the bytes before `start`.
                first, last = max(start - position, 0), None if end is None else end - position
                position += len(chunk)
                if first < len(chunk):
                    yield chunk[first:last]
                if end is not None and position > end:
                    return
            if position < (end or size or 0):
                raise RetryableError("the response is truncated")

    def _iter_body(self, response: Response, at_file_start: bool = True) -> Iterator[bytes]:
        received_bytes, elapsed = 0, 0.0
        while True:
            start_time = time.monotonic()
            chunk: bytes = response.raw.read1(_CHUNK_BYTES, decode_content=True)
            if not chunk:
                return
            self.retry_policy.raise_if_cancelled()
            if at_file_start and _HTML_START.match(chunk):
                raise RetryableError(_HTML_MESSAGE)
            at_file_start = False
            received_bytes += len(chunk)
            elapsed += time.monotonic() - start_time
            if received_bytes >= _MIN_PROGRESS_BYTES:
                received_bytes, elapsed = 0, 0.0
            elif self._timeout and elapsed > self._timeout:
                raise RetryableError("the transfer stalled")
            yield chunk

    @contextmanager
    def _open_response(self, method: str, url: str, headers: Headers) -> Iterator[Response]:
        self.retry_policy.wait_for_backoff()
        try:
            response, final_url = self._follow_cached_redirect(method, url, headers)
            with response:
                _raise_for_status(response, url, is_redirected=final_url != route_url(url))
                yield response
        except RetryableError:
            self._redirects.pop(url, None)
            raise
        except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
            self._redirects.pop(url, None)
            raise _to_retryable_error(error) from error

    def _follow_cached_redirect(
        self, method: str, url: str, headers: Headers
    ) -> tuple[Response, str]:
        """Return the final response for `url` and its URL, using a cached redirect if valid."""
        cached = None
        if method == "GET" and (cached := self._get_cached_redirect(url)):
            response = self._send_request(method, cached.target, headers)
            if not (response.is_redirect or response.status_code in (400, 401, 403, 404, 410)):
                return response, cached.target
            response.close()  # it expired early: renew it immediately, without a backoff
        if method != "GET" or not _is_resolve_url(url) or route_url(url) in self._direct_urls:
            return self._follow_redirects(method, url, headers)
        # Of concurrent threads, one requests the Hub's redirect and the others reuse it.
        with self._resolve_locks.setdefault(url, threading.Lock()):
            self.retry_policy.raise_if_cancelled()
            if self._get_cached_redirect(url) in (None, cached):
                return self._follow_redirects(method, url, headers)
        return self._follow_cached_redirect(method, url, headers)

    def _get_cached_redirect(self, url: str) -> _Redirect | None:
        redirect = self._redirects.get(url)
        return redirect if redirect and time.monotonic() < redirect.renewal_time else None

    def _follow_redirects(self, method: str, url: str, headers: Headers) -> tuple[Response, str]:
        target, renewal_time = route_url(url), math.inf
        for _ in range(_MAX_REDIRECTS):
            response = self._send_request(method, target, headers)
            if not response.is_redirect:
                if method == "GET" and target != route_url(url):  # a signature binds the method
                    self._redirects[url] = _Redirect(target, renewal_time)
                return response, target
            response.close()
            target = apply_mirror(urljoin(target, response.headers["Location"]))
            renewal_time = min(renewal_time, _get_renewal_time(target, response))
        raise DownloadError(f"{url} exceeds {_MAX_REDIRECTS} redirects. Try again later.")

    def _send_request(self, method: str, url: str, headers: Headers) -> Response:
        """Send a request, but never obtain a redirect from the Hub with a Range header.

        The Hub signs a redirect for the Range that it received, and the target then rejects every
        other range. A redirect obtained without Range is valid for all ranges.
        """
        if "Range" not in headers or not _is_resolve_url(url):
            return self._send_unmodified(method, url, headers)
        if url in self._direct_urls:
            response = self._send_unmodified(method, url, headers)
            if not response.is_redirect:
                return response
            response.close()
            self._direct_urls.discard(url)
        without_range = {name: value for name, value in headers.items() if name != "Range"}
        response = self._send_unmodified(method, url, without_range)
        if response.status_code != 200:
            return response
        response.close()  # a small file, or a mirror that stores the file itself
        self._direct_urls.add(url)
        return self._send_unmodified(method, url, headers)

    def _send_unmodified(self, method: str, url: str, headers: Headers) -> Response:
        response = self._session.request(
            method,
            url,
            headers=headers | get_auth_headers(url),
            stream=True,
            timeout=self._timeout,
            allow_redirects=False,
        )
        self.retry_policy.has_received_response = True
        return response


def _get_renewal_time(target: str, redirect: Response) -> float:
    """Return the midpoint of a signed URL's lifetime; infinity if `target` has no expiry."""
    with suppress(KeyError, ValueError):
        expiry = float(parse_qs(urlsplit(target).query)["Expires"][0])
        # By the server's clock, because the local one may be wrong.
        lifetime = expiry - parsedate_to_datetime(redirect.headers["Date"]).timestamp()
        return time.monotonic() + lifetime / 2
    return math.inf


def _raise_for_status(response: Response, url: str, is_redirected: bool) -> None:
    status = response.status_code
    reason = f"HTTP {status} {response.reason}".strip()
    prefix = f"{response.url} returned {reason}"
    if status in (408, 425, 429) or status >= 500:
        raise RetryableError(reason, parse_retry_delay(response.headers))
    if status == 403:
        page = response.raw.read(_MAX_ERROR_PAGE_BYTES, decode_content=True)
        if reference := _SUPPORT_REFERENCE.search(page):
            raise ForbiddenError(
                f"{prefix}: the host blocks this network or this program. "
                f"Try again later, or give its support the reference {reference[1].decode()}.",
                url,
            )
        if not is_redirected:
            raise ForbiddenError(
                f"{prefix}: the host, or a proxy, denies access to this network or account. "
                "Try again later, or use a mirror (AAC_DATASETS_MIRROR).",
                url,
            )
    if status not in (200, 206, 416):
        if is_redirected:  # signed URLs expire, so retry from the original URL
            raise RetryableError(reason)
        if status == 401:
            raise DownloadError(f"{prefix}. If HF_TOKEN is set, check that it is valid.")
        raise DownloadError(
            f"{prefix}. If the file has moved, set its new URL in a manifest "
            "(AAC_DATASETS_MANIFESTS) or use a mirror (AAC_DATASETS_MIRROR)."
        )
    if status == 200 and response.headers.get("Content-Type", "").startswith("text/html"):
        raise RetryableError(_HTML_MESSAGE)


def _parse_offset_and_size(response: Response) -> tuple[int, int | None]:
    """Return the body's offset in the file, and the file's size if the headers give it."""
    if response.status_code == 206:
        content_range = response.headers.get("Content-Range", "")
        match = re.fullmatch(r"bytes (\d+)-\d+/(\d+|\*)", content_range)
        if not match:
            raise RetryableError(f"HTTP 206 with the invalid Content-Range {content_range!r}")
        return int(match[1]), None if match[2] == "*" else int(match[2])
    length = response.headers.get("Content-Length", "")
    is_unencoded = response.headers.get("Content-Encoding", "identity") == "identity"
    return 0, int(length) if length.isdecimal() and is_unencoded else None


def _to_retryable_error(error: Exception) -> RetryableError:
    if isinstance(error, requests.ReadTimeout | urllib3.exceptions.ReadTimeoutError):
        return RetryableError("the transfer stalled")
    cause = error.args[0] if error.args else None
    if isinstance(cause, urllib3.exceptions.MaxRetryError):
        return RetryableError(str(cause.reason).rpartition("): ")[2], is_connection_error=True)
    return RetryableError("the connection was lost")


def route_url(url: str) -> str:
    """Return the URL to request for `url`, after AAC_DATASETS_MIRROR and HF_ENDPOINT.

    Redirect targets use `apply_mirror` instead, because an HF_ENDPOINT may redirect to the Hub.
    """
    if url.startswith(f"{HUB_URL}/"):
        return get_hub_endpoint() + url.removeprefix(HUB_URL)
    return apply_mirror(url)


def apply_mirror(url: str) -> str:
    """Rewrite https://host/x as <AAC_DATASETS_MIRROR>/host/x, if that variable is set."""
    mirror = _read_base_url("AAC_DATASETS_MIRROR")
    if not mirror or urlsplit(url).netloc == urlsplit(mirror).netloc:
        return url
    return f"{mirror}/{url.partition('://')[2]}"


def get_hub_endpoint() -> str:
    """Return the Hub's base URL: under AAC_DATASETS_MIRROR, else HF_ENDPOINT, else the Hub."""
    if _read_base_url("AAC_DATASETS_MIRROR"):
        return apply_mirror(HUB_URL)
    return _read_base_url("HF_ENDPOINT") or HUB_URL


def is_hub_token_allowed() -> bool:
    """Return False under AAC_DATASETS_MIRROR, which the user has not chosen as a Hub endpoint."""
    return not _read_base_url("AAC_DATASETS_MIRROR")


def get_auth_headers(url: str) -> Headers:
    """Return the header with HF_TOKEN if `url` is a file or API route of the Hub's endpoint."""
    token = os.environ.get("HF_TOKEN", "").strip()
    if not (token and is_hub_token_allowed()):
        return {}
    endpoint = f"{get_hub_endpoint()}/"
    is_hub_route = _is_resolve_url(url) or url.startswith(f"{endpoint}api/")
    return {"Authorization": f"Bearer {token}"} if url.startswith(endpoint) and is_hub_route else {}


def _is_resolve_url(url: str) -> bool:
    """Return whether `url` has the Hub's form for a file, which may redirect to a signed URL."""
    return "/resolve/" in urlsplit(url).path


def _read_base_url(variable: str) -> str:
    url = os.environ.get(variable, "").strip().rstrip("/")
    if url and not url.startswith(("http://", "https://")):
        raise UsageError(f"{variable} is {url!r}. Write it as http://host:port or https://host.")
    return url
