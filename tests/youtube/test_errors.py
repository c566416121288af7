import pytest

from aac_datasets.fetch.youtube.errors import Failure, parse_ytdlp_error
from aac_datasets.fetch.youtube.ytdlp import YtdlpOptions

MESSAGES = {
    Failure.THROTTLED: [
        "Video unavailable. This content isn\u2019t available, try again later.",
        "The current session has been rate-limited by YouTube for up to an hour",
        "Unable to download webpage: HTTP Error 429: Too Many Requests",
        "HTTP Error 402: Payment Required",
    ],
    Failure.SIGN_IN: [
        "Sign in to confirm you\u2019re not a bot. Use --cookies-from-browser or --cookies",
        "Video unavailable. YouTube is requiring a CAPTCHA challenge before playback",
    ],
    Failure.BLOCKED: [
        "All player responses are invalid. Your IP is likely being blocked by Youtube",
    ],
    Failure.TLS: [
        "Unable to download API page: [SSL: CERTIFICATE_VERIFY_FAILED] certificate verify failed",
    ],
    Failure.SETUP: ["Requested format is not available", "HTTP Error 403: Forbidden"],
    Failure.RESTRICTED: [
        "The uploader has not made this video available in your country",
        "Video unavailable. It has content from X, who has blocked it in your country on copyright",
        "Sign in to confirm your age",
        "Please sign in. Use --cookies-from-browser or --cookies for the authentication",
        "Sorry, this content is age-restricted",
        "This video may be inappropriate for some users.",
        "This video is DRM protected",
        "This video requires payment to watch.",
        "Join this channel to get access to members-only content",
    ],
    Failure.GONE: [
        "Private video. Sign in if you've been granted access to this video",
        "Video unavailable. This video is private",
        "Private video. Please sign in",
        "This video has been removed for inappropriate content",
        "Video unavailable\nThis video has been removed by the uploader",
        "Video unavailable. The account associated with this video has been terminated.",
        "Video unavailable. This video is no longer available due to a copyright claim",
    ],
    Failure.UNAVAILABLE: [
        "Video unavailable",
        "This video is unavailable",
        "This video is not available",
        "This video isn\u2019t available anymore",
    ],
    Failure.OTHER: [
        "Unable to download webpage: HTTP Error 503: Service Unavailable",
        "Unsupported URL: http://127.0.0.1/watch?v=copyright00",
        "The read operation timed out",
    ],
}


@pytest.mark.parametrize("failure", MESSAGES)
def test_parse_error_classifies_known_messages(failure):
    for text in MESSAGES[failure]:
        assert parse_ytdlp_error(f"ERROR: [youtube] captcha0000: {text}\n").failure is failure, text


@pytest.mark.parametrize(
    ("warning", "failure"),
    [
        ("Unable to download webpage: HTTP Error 429: Too Many Requests", Failure.GONE),
        ("The provided YouTube account cookies are no longer valid.", Failure.SIGN_IN),
        ("Some formats may yield HTTP Error 403", Failure.GONE),
    ],
)
def test_parse_error_prefers_only_session_warning(warning, failure):
    stderr = f"WARNING: [youtube] {warning}\n\x1b[0;31mERROR:\x1b[0m [youtube] a: Private video\n"
    assert parse_ytdlp_error(stderr).failure is failure


WATCH_PAGE_429 = "Unable to download webpage: HTTP Error 429: Too Many Requests"
NO_RESPONSE, NO_FORMAT = (
    "Failed to extract any player response",
    "Requested format is not available",
)


@pytest.mark.parametrize(
    ("warning", "error", "expected"),
    [
        (WATCH_PAGE_429, "Video unavailable", Failure.UNAVAILABLE),
        (WATCH_PAGE_429, "This live event will begin in a few moments", Failure.OTHER),
        (WATCH_PAGE_429, "This content isn't available, try again later", Failure.THROTTLED),
        (WATCH_PAGE_429, NO_RESPONSE, Failure.OTHER),
        ("Unable to download API page: HTTP Error 429", NO_RESPONSE, Failure.THROTTLED),
        ("[SSL: CERTIFICATE_VERIFY_FAILED]", NO_RESPONSE, Failure.TLS),
        (
            "This video is DRM protected and only images are available",
            NO_FORMAT,
            Failure.RESTRICTED,
        ),
        (
            "This video is age-restricted; some formats may be missing",
            NO_FORMAT,
            Failure.RESTRICTED,
        ),
        ("Some tv formats have been skipped as they are DRM protected", NO_FORMAT, Failure.SETUP),
    ],
)
def test_parse_error_uses_warning_only_for_unspecific_error(warning, error, expected):
    stderr = f"WARNING: [youtube] {warning}\nERROR: [youtube] video000000: {error}\n"
    assert parse_ytdlp_error(stderr).failure is expected


def test_parse_error_handles_traceback_and_empty_output():
    assert str(parse_ytdlp_error("Traceback:\n  copyright.py\nKeyError: 1\n")) == "KeyError: 1"
    assert parse_ytdlp_error("").failure is Failure.OTHER


def test_parse_error_redacts_secrets(tmp_path):
    (tmp_path / "jar").write_text("#HttpOnly_.a.invalid\tTRUE\t/\tTRUE\t0\tSID\tfrom-the-jar\n")
    args = [f"--cookies={tmp_path}/jar", "--add-headers", "Cookie:a=in-header; b=1"]
    secrets = YtdlpOptions([*args, "--password", "hunter22"]).secrets
    stderr = "ERROR: from-the-jar in-header hunter22 https://a.invalid/?sig=1 failed 1 time"
    assert (
        str(parse_ytdlp_error(stderr, secrets)) == "<hidden> <hidden> <hidden> <url> failed 1 time"
    )
