"""Retry policy for HTTP requests: exponential backoff and server-requested delays."""

import logging
import re
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime

from aac_datasets.base.environment import get_env_number
from aac_datasets.base.errors import DownloadError

log = logging.getLogger(__name__)

_MAX_BACKOFF_SECONDS = 60
_SECONDS_PER_EXTRA_RETRY, _MAX_EXTRA_RETRIES = 300, 30
_MAX_RETRY_DELAY_SECONDS = 3660  # the hosts' longest quota period is one hour


class CancelledError(Exception):
    """Another thread failed, or the user interrupted the job."""


class RetryableError(Exception):
    """A transient failure of one request.

    Attributes:
        retry_delay: Seconds that the server asked the client to wait.
        is_connection_error: Whether no connection was established.
    """

    def __init__(
        self, reason: str, retry_delay: float = 0.0, is_connection_error: bool = False
    ) -> None:
        super().__init__(reason)
        self.retry_delay, self.is_connection_error = retry_delay, is_connection_error


class RetryPolicy:
    """Backoff and cancellation state. A job's threads share it, so one delay pauses them all."""

    def __init__(self) -> None:
        self.cancel_event = threading.Event()
        self.has_received_response = False
        self._max_retries = int(get_env_number("AAC_DATASETS_RETRIES", 5))
        self._initial_backoff = get_env_number("AAC_DATASETS_BACKOFF", 1)
        self._start_time = self._resume_time = time.monotonic()

    def raise_if_cancelled(self) -> None:
        if self.cancel_event.is_set():
            raise CancelledError

    def wait_for_backoff(self) -> None:
        """Block until the scheduled delay has elapsed. Raise CancelledError on cancellation."""
        while (remaining := self._resume_time - time.monotonic()) > 0:
            if self.cancel_event.wait(remaining):
                break
        self.raise_if_cancelled()

    def schedule_retry(self, url: str, error: RetryableError, failure_count: int) -> None:
        """Delay the next request after `failure_count` consecutive failures of `url`.

        Raises:
            DownloadError: The retries are exhausted, or the server's delay is too long.
        """
        is_offline = error.is_connection_error and not self.has_received_response
        if is_offline and failure_count > min(2, self._max_retries):
            raise DownloadError(
                f"Cannot reach {url}: {error}. Check the network; on a machine without "
                "internet, set AAC_DATASETS_MIRROR, or HF_ENDPOINT for the Hugging Face Hub only."
            ) from None
        if error.retry_delay > _MAX_RETRY_DELAY_SECONDS:
            raise DownloadError(
                f"{url}: {error}, with a retry delay of {error.retry_delay / 3600:.1f} hours. "
                "Run the same command after that delay; it resumes."
            ) from None
        # A job that has run for hours tolerates a longer outage than one that has just started.
        elapsed = time.monotonic() - self._start_time
        extra_retries = min(elapsed // _SECONDS_PER_EXTRA_RETRY, _MAX_EXTRA_RETRIES)
        if failure_count > self._max_retries + extra_retries:
            raise DownloadError(
                f"Cannot download {url} after {failure_count} attempts: {error}. "
                "Run the same command later; it resumes."
            ) from None
        backoff = min(self._initial_backoff * 2 ** (failure_count - 1), _MAX_BACKOFF_SECONDS)
        delay = max(backoff, error.retry_delay)
        level = logging.WARNING if delay > _MAX_BACKOFF_SECONDS / 2 else logging.INFO
        log.log(level, "%s: %s. Retrying in %.0f s.", url, error, delay)
        self._resume_time = max(self._resume_time, time.monotonic() + delay)


def parse_retry_delay(headers: Mapping[str, str]) -> float:
    """Return the delay in seconds from Retry-After, or the Hub's or Zenodo's rate limit headers."""
    if retry_after := headers.get("Retry-After"):
        with suppress(ValueError):
            return float(retry_after)
        with suppress(ValueError):
            return parsedate_to_datetime(retry_after).timestamp() - time.time()
    if match := re.search(r"\br=0; ?t=(\d+)", headers.get("RateLimit", "")):
        return float(match[1])
    if headers.get("X-RateLimit-Remaining") == "0":
        with suppress(ValueError):
            return float(headers.get("X-RateLimit-Reset", "")) - time.time()
    return 0.0
