"""A real HTTP server on loopback that replaces every host, with fault injection."""

import re
import ssl
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

ZENODO_REFERENCE = "0123456789abcdef0123456789abcdef"
_ZENODO_BLOCK_PAGE = (
    "<html><body><h1>403 Forbidden</h1><p>Blocked due to unusual traffic.</p>\n"
    f"<strong>Reference:</strong> <code>{ZENODO_REFERENCE}</code></body></html>"
).encode()
# Zenodo sends these with successful responses too.
_ZENODO_HEADERS = {"Retry-After": 60, "X-RateLimit-Limit": 133, "X-RateLimit-Remaining": 132}
_GENERIC_AGENT = re.compile(r"(python-requests|aria2)/|$")


@dataclass
class Request:
    method: str
    path: str  # "zenodo.org/records/...", unquoted, without the query
    query: str
    headers: dict
    time: float
    status: int = 0
    sent: int = 0


@dataclass
class Fault:
    """A fault to inject into the next `times` GET requests whose path contains `match`."""

    match: str
    times: float = 1
    skip: int = 0  # let this many requests pass first
    status: int | None = None
    headers: dict | None = None
    body: bytes = b""
    cut_after: int | None = None  # bytes of the body, then close
    stall_after: int | None = None  # bytes of the body, then block until `Mirror.release`
    trickle: bool = False
    corrupt: bool = False


class Mirror:
    def __init__(self, tls_context=None):
        self.files = {}  # path -> bytes, Path, or a function (Request) -> (status, headers, body)
        self.faults = []
        self.requests = []
        self.ranges = True
        self.is_blocked_by_zenodo = False
        self.release = threading.Event()
        self.stalled = threading.Event()
        self._lock = threading.Lock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.mirror = self
        if tls_context:
            self._server.socket = tls_context.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if tls_context else 'http'}://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.release.set()
        self._server.shutdown()
        self._server.server_close()

    def add(self, url, content):
        parts = urlsplit(url)
        self.files[unquote(parts.netloc + parts.path)] = content

    def fail(self, match, **fields):
        self.faults.append(Fault(match, **fields))

    def get_requests(self, match=""):
        return [r for r in self.requests if r.method == "GET" and match in r.path]

    def count_sent_bytes(self, match=""):
        return sum(request.sent for request in self.get_requests(match))

    def _take_fault(self, request):
        with self._lock:
            for fault in self.faults:
                if request.method == "GET" and fault.match in request.path and fault.times > 0:
                    if fault.skip:
                        fault.skip -= 1
                        continue
                    fault.times -= 1
                    return fault
        return Fault("")


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(ConnectionError, ssl.SSLError):
            super().handle()

    def do_GET(self):
        mirror, url = self.server.mirror, urlsplit(self.path)
        request = Request(
            self.command, unquote(url.path)[1:], url.query, dict(self.headers), time.monotonic()
        )
        mirror.requests.append(request)
        fault = mirror._take_fault(request)
        status, headers, body = self._build_response(mirror, request, fault)
        request.status = status
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self._send_body(mirror, request, fault, body)

    do_HEAD = do_GET

    def _build_response(self, mirror, request, fault):
        if fault.status:
            return fault.status, fault.headers or {}, fault.body
        content = mirror.files.get(request.path)
        status, headers = 200, {"Content-Type": "application/octet-stream"}
        if request.path.startswith("zenodo.org/"):
            agent = self.headers.get("User-Agent", "")
            if mirror.is_blocked_by_zenodo or _GENERIC_AGENT.match(agent):
                return 403, {"Content-Type": "text/html"}, _ZENODO_BLOCK_PAGE
            headers |= _ZENODO_HEADERS
        if content is None:
            return 404, {}, b"not found"
        if callable(content):
            status, headers, content = content(request)
        if isinstance(content, Path):
            content = content.read_bytes()
        headers = headers | (fault.headers or {})
        byte_range = re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))
        if status != 200 or not byte_range or not mirror.ranges:
            return status, headers, content
        size = len(content)
        first = int(byte_range[1]) if byte_range[1] else max(0, size - int(byte_range[2]))
        last = min(size - 1, int(byte_range[2])) if byte_range[1] and byte_range[2] else size - 1
        if first >= size:
            return 416, {"Content-Range": f"bytes */{size}"}, b""
        headers = {"Content-Range": f"bytes {first}-{last}/{size}"} | headers
        return 206, headers, memoryview(content)[first : last + 1]

    def _send_body(self, mirror, request, fault, body):
        if fault.corrupt:
            body = bytearray(body)
            body[len(body) // 3] ^= 0xFF
        stop = fault.cut_after if fault.stall_after is None else fault.stall_after
        body, step = body[:stop], 1 if fault.trickle else 2**18
        for start in range(0, len(body), step):
            request.sent += len(body[start : start + step])
            self.wfile.write(body[start : start + step])
            if fault.trickle and mirror.release.wait(0.05):
                break
        if fault.stall_after is not None:
            mirror.stalled.set()
            mirror.release.wait(60)
        self.close_connection = stop is not None or fault.trickle
