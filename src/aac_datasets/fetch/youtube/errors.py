"""Classify the error output of yt-dlp and ffmpeg, and remove secrets from it."""

import re
from collections.abc import Iterable
from enum import StrEnum

from aac_datasets.base.errors import DownloadError


class Failure(StrEnum):
    THROTTLED = "throttled"
    SIGN_IN = "sign-in"
    BLOCKED = "blocked"  # the IP address
    TLS = "tls"  # a certificate cannot be verified
    SETUP = "setup"  # often an outdated yt-dlp, or no JavaScript runtime
    RESTRICTED = "restricted"  # may be available in another country or to another account
    GONE = "gone"  # removed or private
    UNAVAILABLE = "unavailable"  # no reason given: probably removed, but an IP block is identical
    TOO_SHORT = "too short"  # the video ends before the segment starts
    OTHER = "other"


class VideoError(DownloadError):
    """A failed attempt. The message has no URL or cookie, so it can be logged and stored."""

    def __init__(self, failure: Failure, message: str) -> None:
        super().__init__(message)
        self.failure = failure


_THROTTLED_PATTERN = r"try again later|rate-limited by youtube|http error (429|402)"
_SIGN_IN_PATTERN = r"not a bot|captcha|cookies are no longer valid"
_SETUP_PATTERN = r"ffmpeg is not installed|requested format is not available|http error 403"
# The messages of Python, OpenSSL, GnuTLS, Mbed TLS, Schannel and Secure Transport.
TLS_FAILURE = (
    r"certificate.verify.failed|certificate failed verification|unable to verify peer certificate"
    r"|certificate verification failed|certificate is not correctly signed"
    r"|certificate check failed|0x80090325|invalid certificate chain"
)
# The first match decides: a throttling message can begin with "Video unavailable", and a country
# restriction can mention copyright.
_ERROR_PATTERNS = (
    (Failure.THROTTLED, _THROTTLED_PATTERN),
    (Failure.SIGN_IN, _SIGN_IN_PATTERN),
    (Failure.BLOCKED, r"ip is likely being blocked"),
    (Failure.TLS, TLS_FAILURE),
    (Failure.SETUP, _SETUP_PATTERN),
    (
        Failure.RESTRICTED,
        r"available in your country|blocked it in your country|confirm your age|members-only",
    ),
    (
        Failure.GONE,
        r"private video|video is private|has been removed|has been terminated|copyright"
        r"|no longer available",
    ),
    (
        Failure.RESTRICTED,
        r"please sign in|age.restricted|inappropriate|drm.protected|requires payment"
        r"|premium members|join this channel",
    ),
    (Failure.UNAVAILABLE, r"video unavailable|(video|recording) is( un| not |n.t )available"),
)
_NO_PLAYER_RESPONSE = r"failed to extract any player response"
# (error, warning, failure): the only cases in which a warning determines the failure. In all others
# yt-dlp recovered, as it does through the player API after HTTP 429 for the watch page.
_WARNING_RULES = (
    (r"", _SIGN_IN_PATTERN, Failure.SIGN_IN),  # without the account, any error may be spurious
    (_NO_PLAYER_RESPONSE, rf"api (page|json).*({_THROTTLED_PATTERN})", Failure.THROTTLED),
    (_NO_PLAYER_RESPONSE, TLS_FAILURE, Failure.TLS),
    (
        r"requested format is not available|no video formats",
        r"this video is (drm.protected|age.restricted)",
        Failure.RESTRICTED,
    ),
)
_URL = re.compile(r"\b[a-z][a-z0-9+]*://\S+")
_ANSI_COLOR = re.compile(r"\x1b\[[0-9;]*m")
_LINE_PREFIX = re.compile(r"^(ERROR|WARNING): (\[[\w:]+\] (\S+: )?)?", re.M)
_MAX_MESSAGE_LENGTH = 300


def parse_ytdlp_error(stderr: str, secrets: Iterable[str] = ()) -> VideoError:
    """Return the error that a failed yt-dlp reported in `stderr`, with `secrets` redacted."""
    text = _ANSI_COLOR.sub("", stderr)
    first_error = re.search(r"^ERROR: ", text, re.M)
    error_text = text[first_error.start() :] if first_error else text.strip().rpartition("\n")[2]
    lines = (error_text, *re.findall(r"^WARNING: .*", text, re.M))
    # The prefix and URLs contain the video id, which could match a pattern.
    error, *warnings = (_URL.sub("<url>", _LINE_PREFIX.sub("", line)) for line in lines)
    matches = (kind for kind, pattern in _ERROR_PATTERNS if re.search(pattern, error, re.I))
    failure = next(matches, Failure.OTHER)
    if failure not in (Failure.THROTTLED, Failure.BLOCKED):
        for error_pattern, warning_pattern, cause in _WARNING_RULES:
            for warning in warnings if re.search(error_pattern, error, re.I) else ():
                if re.search(warning_pattern, warning, re.I):
                    return VideoError(cause, sanitize_message(warning, secrets))
    return VideoError(failure, sanitize_message(error, secrets) or "yt-dlp returned no stream")


def classify_http_error(message: str) -> Failure:
    """Classify ffmpeg's HTTP error `message`. Never GONE, because yt-dlp resolved the video."""
    if re.search(_THROTTLED_PATTERN, message, re.I):
        return Failure.THROTTLED
    return Failure.SETUP if re.search(_SETUP_PATTERN, message, re.I) else Failure.OTHER


def sanitize_message(message: str, secrets: Iterable[str] = ()) -> str:
    """Return `message` as one short line, without `secrets` or URLs.

    A stream's URL contains a signature and the user's IP address.
    """
    text = _URL.sub("<url>", message)
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = text.replace(secret, "<hidden>")
    return " ".join(text.split())[:_MAX_MESSAGE_LENGTH]
