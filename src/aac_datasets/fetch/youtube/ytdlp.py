"""Resolve a video's audio stream with yt-dlp, without downloading it."""

import json
import logging
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.cookies import SimpleCookie
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

from aac_datasets.base.environment import PathLike, expand_path
from aac_datasets.base.errors import UsageError
from aac_datasets.fetch.youtube.errors import (
    Failure,
    VideoError,
    parse_ytdlp_error,
    sanitize_message,
)
from aac_datasets.fetch.youtube.subprocesses import Deadline, find_ytdlp, run_program

log = logging.getLogger(__name__)

# Prefer a single HTTP file, in which ffmpeg seeks exactly. Old videos have only combined streams.
_SINGLE_FILE_FILTER = "[protocol^=http][protocol!*=dash]"
_FORMAT_SELECTOR = f"bestaudio{_SINGLE_FILE_FILTER}/best{_SINGLE_FILE_FILTER}/bestaudio/best"
# A configuration file could set a proxy that would not be passed on to ffmpeg.
_DEFAULT_ARGS = ("--ignore-config", "--no-playlist", "--format", _FORMAT_SELECTOR)
_USAGE_ERROR = re.compile(
    r": error: (.*)|^ERROR: (.*(?:Netscape format|load cookies|cookies database).*)", re.M
)
_FORWARDED_WARNING = re.compile(
    r"No supported JavaScript runtime.*|The provided .* cookies are no longer valid.*"
)
_COOKIE_ATTRIBUTES = ("Domain", "Path", "Secure", "Expires", "Version")
_SECRET_FLAGS = ("-p", "--password", "--video-password", "--add-header", "--add-headers", "--proxy")
_MIN_SECRET_LENGTH = 6  # redacting a value such as "1" or "en" would corrupt messages


@dataclass(frozen=True, repr=False)  # the URL, headers, cookies and proxy are sensitive
class Stream:
    url: str
    headers: dict[str, str] = field(default_factory=dict)
    cookies: tuple[tuple[str, str], ...] = ()
    proxy: str | None = None
    duration: float | None = None  # of the video; YouTube rounds it to seconds
    available_at: float = 0.0  # Unix time; YouTube rejects requests while an ad would be playing


class StreamResolver:
    """Runs yt-dlp with the user's `args`. `ytdlp_path` overrides the installed yt-dlp."""

    def __init__(self, ytdlp_path: PathLike | None = None, args: Sequence[str] = ()) -> None:
        self._command = find_ytdlp(ytdlp_path)
        self.options = YtdlpOptions(args)
        self._logged_warnings: set[str] = set()

    def resolve(self, url: str, deadline: Deadline) -> Stream:
        """Return the audio stream of the video at `url`.

        Raises:
            VideoError: This video failed.
            UsageError: The options are invalid, so every video would fail.
        """
        self.options.get_proxy(url)  # rejects an unsupported proxy before the first request
        with self._copy_cookie_jar() as cookie_args:
            args = (*_DEFAULT_ARGS, *self.options.args, *cookie_args, "--simulate", "--dump-json")
            result = run_program("yt-dlp", [*self._command, *args, "--", url], deadline)
        secrets = self.options.secrets
        if result.returncode and (match := _USAGE_ERROR.search(result.stderr)):
            reason = sanitize_message(match[1] or match[2], secrets)
            raise UsageError(f"yt-dlp rejected its options ({reason}). Correct --ytdlp-opts.")
        video = None if result.returncode else _parse_last_json_line(result.stdout)
        if video is None:
            raise parse_ytdlp_error(result.stderr, secrets)
        for warning in set(_FORWARDED_WARNING.findall(result.stderr)) - self._logged_warnings:
            self._logged_warnings.add(warning)
            log.warning("yt-dlp: %s", sanitize_message(warning, secrets))
        return self._select_stream(video)

    @contextmanager
    def _copy_cookie_jar(self) -> Iterator[tuple[str, ...]]:
        """Yield the arguments for a temporary copy of the user's cookie jar.

        yt-dlp rewrites the jar in place, so concurrent or killed processes would corrupt it.
        """
        if self.options.cookie_jar is None:
            yield ()
            return
        with tempfile.TemporaryDirectory(prefix="aac_datasets-") as directory:
            path = Path(directory, "cookies.txt")
            path.write_bytes(self.options.cookie_jar)
            yield "--cookies", str(path)

    def _select_stream(self, video: dict[str, Any]) -> Stream:
        # The user's --format may select video and audio as two streams.
        for candidate in video.get("requested_formats") or [video]:
            url = candidate.get("url") or ""
            if candidate.get("acodec") != "none" and url.startswith(("http://", "https://")):
                return Stream(
                    url,
                    candidate.get("http_headers") or {},
                    _parse_cookies(candidate.get("cookies") or ""),
                    self.options.get_proxy(url),
                    video.get("duration"),
                    candidate.get("available_at") or 0.0,
                )
        raise VideoError(Failure.SETUP, "yt-dlp selected a format that has no audio over HTTP")


class YtdlpOptions:
    """The proxy, cookies and secrets among the user's yt-dlp arguments `args`."""

    def __init__(self, args: Sequence[str]) -> None:
        self.args = tuple(args)
        self.cookie_jar = self._read_cookie_jar()
        self.has_account = bool(self.cookie_jar or self._get_values("--cookies-from-browser"))
        values = [value for flag in _SECRET_FLAGS for value in self._get_values(flag)]
        values += [value for header in values for value in re.findall(r"=([^;\s]+)", header)]
        jar_lines = (self.cookie_jar or b"").decode(errors="replace").splitlines()
        values += [line.split()[-1] for line in jar_lines if line.strip() and line[:2] != "# "]
        self.secrets = tuple(value for value in values if len(value) >= _MIN_SECRET_LENGTH)

    def get_proxy(self, url: str) -> str | None:
        """Return yt-dlp's proxy for `url`. ffmpeg needs the same: streams are bound to an IP."""
        parts, proxies = urlsplit(url), getproxies()
        if values := self._get_values("--proxy"):
            proxy = values[-1]
        elif proxy_bypass(parts.netloc):
            proxy = ""
        else:
            http_proxy = proxies.get("http", "")  # yt-dlp uses it for https too
            proxy = proxies.get(parts.scheme) or http_proxy or proxies.get("all", "")
        if not proxy:
            return None
        scheme, _, address = proxy.rpartition("://")
        if scheme.lower() not in ("", "http"):
            raise UsageError(
                f"ffmpeg cannot use a {scheme}:// proxy and would bypass it. "
                "Pass an http:// proxy with yt-dlp's option --proxy."
            )
        return f"http://{address}"

    def _read_cookie_jar(self) -> bytes | None:
        if not (paths := self._get_values("--cookies")):
            return None
        try:
            return expand_path(paths[-1]).read_bytes()
        except OSError as error:  # yt-dlp would silently continue without cookies
            raise UsageError(
                f"The file given to yt-dlp's --cookies cannot be read: {error.strerror}."
            ) from None

    def _get_values(self, flag: str) -> list[str]:
        values = []
        for arg, next_arg in zip(self.args, (*self.args[1:], ""), strict=False):
            if arg == flag:
                values.append(next_arg)
            elif arg.startswith(f"{flag}="):
                values.append(arg.partition("=")[2])
        return values


def _parse_last_json_line(stdout: bytes) -> dict[str, Any] | None:
    """Return the last JSON object. The user's options may make yt-dlp print other lines too."""
    for line in reversed(stdout.splitlines()):
        if line.startswith(b"{"):
            with suppress(ValueError):
                return dict(json.loads(line))
    return None


def _parse_cookies(text: str) -> tuple[tuple[str, str], ...]:
    """Return (name, value) pairs from "a=1; Domain=x; b=2", which yt-dlp scoped to the stream."""
    pairs = (part.partition("=") for part in text.split("; ") if part)
    unquote = SimpleCookie().value_decode
    return tuple(
        (name, unquote(value)[0]) for name, _, value in pairs if name not in _COOKIE_ATTRIBUTES
    )
