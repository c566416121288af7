"""The Hugging Face Hub on the mirror: paged listings, and redirects to signed URLs.

A signed URL expires, and is bound to the Range header of the request that obtained it, if any.
"""

import hashlib
import json
import math
import threading
import time
from dataclasses import dataclass
from urllib.parse import parse_qs

REPO = "datasets/cvssp/WavCaps"
REVISION = "85a0c21e26fa7696a5a74ce54fada99a9b43c6de"


@dataclass
class _Signature:
    byte_range: str | None
    expiry: int  # Unix time
    remaining_uses: float


class Hub:
    def __init__(self, mirror, page_size=50):
        self.mirror, self.page_size = mirror, page_size
        self.storage_url = "https://cdn-lfs.hf.co"
        self.lifetime = 3600  # of a signed URL, in seconds
        self.uses_per_redirect = math.inf  # after which it is refused before its stated expiry
        self._directories, self._signatures, self._lock = {}, [], threading.Lock()

    def add(self, path, content, repo_id=None, revision=REVISION):
        repo = f"datasets/{repo_id}" if repo_id else REPO
        directory = path.rpartition("/")[0]
        entry = {"type": "file", "path": path, "size": len(content), "oid": "0" * 40}
        entry["lfs"] = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content)}
        self._directories.setdefault(directory, {})[path] = entry
        listing = f"https://huggingface.co/api/{repo}/tree/{revision}/{directory}".rstrip("/")
        self.mirror.add(listing, lambda request: self._serve_listing(request, directory, listing))
        self.add_file(f"https://huggingface.co/{repo}/resolve/{revision}/{path}", content)

    def add_file(self, url, content):
        """Serve a /resolve/ URL of any repository through a redirect."""
        path = url.partition("/resolve/")[2].partition("/")[2]
        self.mirror.add(url, lambda request: self._serve_redirect(request, path))
        self.mirror.add(
            f"https://cdn-lfs.hf.co/{path}", lambda request: self._serve_content(request, content)
        )

    def _serve_listing(self, request, directory, listing):
        start = int(parse_qs(request.query).get("cursor", [0])[0])
        entries, end = (
            [e for _, e in sorted(self._directories[directory].items())],
            start + self.page_size,
        )
        headers = {"Link": f'<{listing}?cursor={end}>; rel="next"'} if end < len(entries) else {}
        return 200, headers, json.dumps(entries[start:end]).encode()

    def _serve_redirect(self, request, path):
        expiry = int(time.time()) + self.lifetime
        with self._lock:
            query = f"Expires={expiry}&Signature={len(self._signatures)}"
            self._signatures.append(
                _Signature(request.headers.get("Range"), expiry, self.uses_per_redirect)
            )
        return 302, {"Location": f"{self.storage_url}/{path}?{query}"}, b""

    def _serve_content(self, request, content):
        signature = self._signatures[int(parse_qs(request.query)["Signature"][0])]
        with self._lock:
            signature.remaining_uses -= 1
            if signature.remaining_uses < 0 or time.time() > signature.expiry:
                return 403, {}, b"Request has expired"
        if signature.byte_range not in (None, request.headers.get("Range")):
            return 403, {}, b"The range is not the signed one"
        return 200, {}, content
