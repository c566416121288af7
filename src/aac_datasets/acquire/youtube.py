"""Download clips from YouTube, with rate limiting and detection of blocks. A run may take days."""

import logging
import math
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from urllib.parse import quote

import numpy as np

from aac_datasets.acquire.ledger import ClipId, Ledger, Outcome
from aac_datasets.acquire.writer import (
    AtomicClipWriter,
    ClipFormat,
    get_clip_paths,
    open_clip_writer,
    validate_count,
)
from aac_datasets.base.environment import PathLike, get_cpu_count, get_env_number
from aac_datasets.base.errors import DownloadError, UsageError
from aac_datasets.base.manifests import load_manifest
from aac_datasets.base.parallel import map_parallel
from aac_datasets.corpora.table import ClipTable, Mask
from aac_datasets.fetch.http import apply_mirror
from aac_datasets.fetch.retry import CancelledError
from aac_datasets.fetch.youtube.errors import Failure, VideoError
from aac_datasets.fetch.youtube.ffmpeg import Segment, extract_segment
from aac_datasets.fetch.youtube.subprocesses import Deadline, find_ffmpeg
from aac_datasets.fetch.youtube.ytdlp import Stream, StreamResolver

log = logging.getLogger(__name__)

MAX_CONSECUTIVE_UNAVAILABLE = 10  # about one video in ten is removed, so this is not chance
MAX_CONSECUTIVE_FAILURES = 20
_MAX_DEFAULT_WORKERS = 8
_MAX_PROBE_VIDEOS = 3
# YouTube serves a guest about 300 videos an hour. An account gets more, but risks a ban.
_GUEST_PAUSE_SECONDS, _ACCOUNT_PAUSE_SECONDS = 12.0, 5.0
_THROTTLE_PAUSES = (60, 300, 900, 2400)  # seconds; the rate limit lasts up to an hour
_INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 5, 120
# Failures that describe the video, and so are not retried.
_DEFINITE_OUTCOMES = {
    Failure.GONE: Outcome.GONE,
    Failure.RESTRICTED: Outcome.RESTRICTED,
    Failure.TOO_SHORT: Outcome.TOO_SHORT,
    Failure.UNAVAILABLE: Outcome.UNAVAILABLE,
}
# (cause, advice) of the failures that would repeat for every video, and so stop the run.
_FATAL_MESSAGES = {
    Failure.SIGN_IN: (
        "YouTube requires a sign-in before it serves more videos",
        "Run the same command later or from another network, or pass fresh cookies with "
        '--ytdlp-opts "--cookies FILE", which risks a ban of the account.',
    ),
    Failure.BLOCKED: (
        "YouTube blocks this IP address",
        "Run the same command later or from another network.",
    ),
    Failure.TLS: (
        "The server's TLS certificate could not be verified",
        "The CA certificates are probably missing, or a proxy uses a private CA. Install the "
        "system's CA store (the package ca-certificates), or set SSL_CERT_FILE to a CA bundle, "
        "and run the same command.",
    ),
}
_SETUP_ADVICE = " (an old yt-dlp or a missing JavaScript runtime often causes this)"


@dataclass(frozen=True)
class VideoOptions:
    audio_duration: float = 10.0  # seconds
    audio_n_channels: int = 1
    sr: int = 32000
    audio_format: str = "flac"
    ffmpeg_path: PathLike | None = None
    ytdlp_path: PathLike | None = None
    ytdlp_opts: Sequence[str] = field(default=(), repr=False)  # may contain a password
    max_workers: int | None = 1  # None derives it from the number of cores
    num_dl_attempts: int = 2
    clip_timeout: float = 300.0  # seconds for one attempt at one clip
    retry_unavailable: bool = False  # also request the UNAVAILABLE and RESTRICTED clips
    pause: float | None = None  # seconds between two videos, across all workers

    def __post_init__(self) -> None:
        self.create_clip_format()
        validate_count("num_dl_attempts", self.num_dl_attempts)
        if self.max_workers is not None:
            validate_count("max_workers", self.max_workers)
        _validate_seconds("audio_duration", self.audio_duration, minimum=1 / self.sr)
        _validate_seconds("clip_timeout", self.clip_timeout, minimum=0.001)
        if self.pause is not None:
            _validate_seconds("pause", self.pause, minimum=0)
        object.__setattr__(self, "ytdlp_opts", _normalize_ytdlp_args(self.ytdlp_opts))

    def create_clip_format(self) -> ClipFormat:
        return ClipFormat(self.audio_format, self.sr, self.audio_n_channels)


def _validate_seconds(name: str, value: object, minimum: float) -> None:
    if not isinstance(value, int | float) or not minimum <= value < math.inf:
        raise UsageError(f"{name} must be a number of seconds >= {minimum:g}, not {value!r}.")


def _normalize_ytdlp_args(options: object) -> tuple[str, ...]:
    if isinstance(options, Iterable) and not isinstance(options, str):
        args = tuple(options)
        if all(isinstance(arg, str | os.PathLike) for arg in args):
            return tuple(map(os.fspath, args))
    raise UsageError('ytdlp_opts must be a list of strings, such as ["--cookies", "cookies.txt"].')


@dataclass(frozen=True)
class VideoReport:
    counts: dict[str, int] = field(default_factory=dict)  # number of clips by outcome
    failed: dict[str, str] = field(default_factory=dict)  # error by file name; a rerun retries them

    def __str__(self) -> str:
        counts = ", ".join(f"{count:,} {outcome}" for outcome, count in self.counts.items())
        return f"Clips from YouTube: {counts or 'none requested'}"


def download_videos(table: ClipTable, options: VideoOptions) -> VideoReport:
    """Download every clip of `table`, replacing existing files. The caller holds the corpus lock.

    Raises:
        DownloadError: The run cannot continue. Completed clips and their outcomes are kept.
    """
    return _VideoJob(table, options).run() if len(table) else VideoReport()


def get_retry_mask(table: ClipTable, options: VideoOptions) -> Mask:
    """Return a mask of shape (len(table),): False where the ledger has a permanent failure."""
    permanent = {Outcome.GONE, Outcome.TOO_SHORT}
    if not options.retry_unavailable:
        permanent |= {Outcome.UNAVAILABLE, Outcome.RESTRICTED}
    outcomes = Ledger(table.root, table.corpus).read_outcomes(table)
    return np.array([outcome not in permanent for outcome in outcomes], dtype=bool)


class _VideoJob:
    """Resolves, decodes, verifies and records each clip of `table`."""

    def __init__(self, table: ClipTable, options: VideoOptions) -> None:
        self._table, self._options, self._format = table, options, options.create_clip_format()
        self._ffmpeg_path = find_ffmpeg(options.ffmpeg_path)
        self._resolver = StreamResolver(options.ytdlp_path, options.ytdlp_opts)
        self._url_template = str(load_manifest(table.corpus)["video_url"])
        self._ledger = Ledger(table.root, table.corpus)
        self._tracker = _OutcomeTracker(self._ledger, self._can_resolve_known_video)
        self._cancel = threading.Event()
        self._pause = self._choose_pause()
        self._limiter = RateLimiter(self._pause, self._cancel)
        self._paths = get_clip_paths(table)

    def run(self) -> VideoReport:
        # New clips first, then the least recently tried, so persistent failures block no run.
        order = {clip: index for index, clip in enumerate(self._ledger.read_entries())}
        clips = sorted(self._paths, key=lambda clip: order.get(clip, -1))
        if (hours := len(clips) * self._pause / 3600) >= 1:
            log.info(
                "At one video every %g s, this takes at least %.1f hours. You can stop at any "
                "time: the same command resumes.",
                self._pause,
                hours,
            )
        # A worker spends about half of its time on network I/O.
        num_workers = self._options.max_workers or min(_MAX_DEFAULT_WORKERS, 2 * get_cpu_count())
        with open_clip_writer(self._paths.values()) as writer:
            process_clip = partial(self._download_with_retries, writer=writer)
            map_parallel(process_clip, clips, num_workers, "YouTube", self._cancel)
        return self._tracker.finish(lambda clip: self._paths[clip][0].name)

    def _choose_pause(self) -> float:
        if self._options.pause is not None:
            return self._options.pause
        is_mirrored = apply_mirror(self._url_template) != self._url_template
        return 0.0 if is_mirrored else get_default_pause(self._resolver.options.has_account)

    def _download_with_retries(self, clip: ClipId, writer: AtomicClipWriter) -> None:
        failure_count = throttle_count = 0
        while error := self._try_download(clip, writer):
            if error.failure is Failure.THROTTLED:
                # Not counted as an attempt: the limiter stops the run if throttling persists. If
                # other workers succeed meanwhile, "try again later" is specific to this video.
                if (throttle_count := throttle_count + 1) > len(_THROTTLE_PAUSES):
                    return self._tracker.add(clip, Outcome.FAILED, str(error))
                continue
            failure_count += 1
            if error.failure in _DEFINITE_OUTCOMES:
                return self._tracker.add(clip, _DEFINITE_OUTCOMES[error.failure], str(error))
            is_setup = error.failure is Failure.SETUP
            if failure_count >= self._options.num_dl_attempts or (is_setup and failure_count == 2):
                advice = _SETUP_ADVICE if is_setup else ""
                return self._tracker.add(clip, Outcome.FAILED, f"{error}{advice}")
            self._limiter.back_off(failure_count)
        return self._tracker.add(clip, Outcome.FETCHED)

    def _try_download(self, clip: ClipId, writer: AtomicClipWriter) -> VideoError | None:
        generation = self._limiter.acquire()
        try:
            self._download_clip(clip, writer)
        except VideoError as error:
            if error.failure is Failure.THROTTLED or error.failure in _FATAL_MESSAGES:
                self._tracker.add_session_error(clip, str(error))
            self._handle_error(error, generation)
            return error
        self._limiter.report_response(generation)
        return None

    def _handle_error(self, error: VideoError, generation: int) -> None:
        if error.failure in _FATAL_MESSAGES:
            cause, advice = _FATAL_MESSAGES[error.failure]
            raise DownloadError(f"{cause} ({error}). Nothing was marked as gone. {advice}")
        if error.failure is Failure.THROTTLED:
            self._limiter.report_throttling(generation, str(error))
        elif error.failure in _DEFINITE_OUTCOMES:
            self._limiter.report_response(generation)

    def _download_clip(self, clip: ClipId, writer: AtomicClipWriter) -> None:
        options = self._options
        deadline = Deadline(options.clip_timeout, self._cancel)
        stream = self._resolve_stream(clip, deadline)
        duration = options.audio_duration
        segment = Segment(clip.start_time, duration, options.sr, options.audio_n_channels)
        samples = extract_segment(self._ffmpeg_path, stream, segment, deadline)
        content = self._format.encode(samples)
        for path in self._paths[clip]:
            writer.write(content, samples.shape[1], path)

    def _resolve_stream(self, clip: ClipId, deadline: Deadline) -> Stream:
        url = self._url_template.replace("{id}", quote(clip.youtube_id, safe=""))
        return self._resolver.resolve(apply_mirror(url), deadline)

    def _can_resolve_known_video(self) -> bool:
        """Probe a few videos that were available: the last ones downloaded, then those on disk."""
        newest_first = reversed(self._ledger.read_entries().items())
        fetched = (clip for clip, entry in newest_first if entry.outcome is Outcome.FETCHED)
        columns = ("youtube_id", "start_time", "path")
        rows = zip(*(self._table.base_table[name].to_pylist() for name in columns), strict=True)
        on_disk = (ClipId(*clip) for *clip, path in rows if (self._table.root / path).exists())
        for clip in dict.fromkeys(islice(chain(fetched, on_disk), _MAX_PROBE_VIDEOS)):
            generation = self._limiter.acquire()
            try:
                self._resolve_stream(clip, Deadline(self._options.clip_timeout, self._cancel))
            except VideoError as error:
                self._handle_error(error, generation)
            else:
                return True
        return False


class RateLimiter:
    """Spaces the requests of all workers `pause` seconds apart, and suspends them when throttled.

    Each throttling starts a new generation. Responses to requests of an earlier generation are
    ignored, so concurrent requests that are throttled together count once.
    """

    def __init__(self, pause: float, cancel: threading.Event) -> None:
        self._pause, self._cancel = pause, cancel
        self._lock = threading.Lock()
        self._next_request_time = 0.0
        self._generation = 0
        self._consecutive_throttles = 0

    def acquire(self) -> int:
        """Block until a request is allowed, and return its generation."""
        while not self._cancel.is_set():
            with self._lock:
                now = time.monotonic()
                if (delay := self._next_request_time - now) <= 0:
                    self._next_request_time = now + self._pause
                    return self._generation
            self._cancel.wait(delay)
        raise CancelledError

    def report_response(self, generation: int) -> None:
        with self._lock:
            if generation == self._generation:
                self._consecutive_throttles = 0

    def report_throttling(self, generation: int, reason: str) -> None:
        """Suspend all workers, or raise DownloadError if the longest pause did not help."""
        with self._lock:
            if generation != self._generation:
                return
            if self._consecutive_throttles == len(_THROTTLE_PAUSES):
                raise DownloadError(
                    f"YouTube still limits the rate after {len(_THROTTLE_PAUSES)} pauses "
                    f"({reason}). Nothing was marked as gone. Run the same command in a few "
                    "hours, with a longer --pause."
                )
            delay = _scale_delay(_THROTTLE_PAUSES[self._consecutive_throttles])
            self._generation += 1
            self._consecutive_throttles += 1
            self._next_request_time = max(self._next_request_time, time.monotonic() + delay)
        log.warning("YouTube limits the rate (%s). All workers pause for %.4g s.", reason, delay)

    def back_off(self, failure_count: int) -> None:
        """Block the calling worker before it retries a clip that failed `failure_count` times."""
        delay = min(_INITIAL_BACKOFF_SECONDS * 2 ** (failure_count - 1), _MAX_BACKOFF_SECONDS)
        self._cancel.wait(_scale_delay(delay))


def get_default_pause(has_account: bool) -> float:
    """Return the seconds between two videos that stay within YouTube's rate limit."""
    return _scale_delay(_ACCOUNT_PAUSE_SECONDS if has_account else _GUEST_PAUSE_SECONDS)


def _scale_delay(seconds: float) -> float:
    return seconds * get_env_number("AAC_DATASETS_BACKOFF", 1.0)


class _OutcomeTracker:
    """Writes outcomes to the ledger, and stops the run if they indicate a block or an outage.

    UNAVAILABLE is recorded as FAILED until another request gets a definite result, because an IP
    block returns the same message.
    """

    def __init__(self, ledger: Ledger, can_resolve_known_video: Callable[[], bool]) -> None:
        self._ledger, self._can_resolve_known_video = ledger, can_resolve_known_video
        self._lock = threading.Lock()
        self._results: dict[ClipId, tuple[Outcome, str]] = {}
        self._deferred: dict[ClipId, str] = {}
        self._consecutive_failures = 0

    def add(self, clip: ClipId, outcome: Outcome, detail: str = "") -> None:
        with self._lock:
            if outcome is Outcome.UNAVAILABLE:
                self._defer_unavailable(clip, detail)
            elif outcome is Outcome.FAILED:
                self._record_failure(clip, detail)
            else:
                self._record_outcome(clip, outcome, detail)
                self._commit_unavailable()
                self._consecutive_failures = 0

    def add_session_error(self, clip: ClipId, detail: str) -> None:
        """Record throttling or a fatal error, which may also explain the deferred outcomes."""
        with self._lock:
            self._deferred.clear()
            self._record_outcome(clip, Outcome.FAILED, detail)

    def finish(self, get_file_name: Callable[[ClipId], str]) -> VideoReport:
        self._commit_unavailable()
        counts = Counter(outcome for outcome, _ in self._results.values())
        failed = {
            get_file_name(clip): detail
            for clip, (outcome, detail) in self._results.items()
            if outcome is Outcome.FAILED
        }
        return VideoReport({each.value: counts[each] for each in Outcome if counts[each]}, failed)

    def _defer_unavailable(self, clip: ClipId, detail: str) -> None:
        self._record_outcome(clip, Outcome.FAILED, detail)
        self._deferred[clip] = detail
        if len(self._deferred) < MAX_CONSECUTIVE_UNAVAILABLE:
            return
        # Not necessarily a block: the clips that an earlier download lacks are mostly removed.
        deferred, self._deferred = self._deferred, {}  # stays empty if the probe raises
        if not self._can_resolve_known_video():
            raise DownloadError(
                f"YouTube reported {len(deferred)} consecutive videos as unavailable ({detail}), "
                "which suggests that it blocks this address. None of them was marked as gone. "
                "Run the same command later or from another network."
            )
        self._deferred = deferred
        self._commit_unavailable()

    def _record_failure(self, clip: ClipId, detail: str) -> None:
        log.warning("No audio for %s at %d s: %s", *clip, detail)
        self._record_outcome(clip, Outcome.FAILED, detail)
        self._consecutive_failures += 1
        if self._consecutive_failures >= MAX_CONSECUTIVE_FAILURES:
            raise DownloadError(
                f"{MAX_CONSECUTIVE_FAILURES} consecutive clips failed, the last with: {detail}. "
                "None of them was marked as gone. Check the network, upgrade yt-dlp with "
                "`pip install -U 'yt-dlp[default,deno]'`, and run the same command."
            )

    def _commit_unavailable(self) -> None:
        for clip, detail in self._deferred.items():
            self._record_outcome(clip, Outcome.UNAVAILABLE, detail)
        self._deferred.clear()

    def _record_outcome(self, clip: ClipId, outcome: Outcome, detail: str) -> None:
        log.debug("%s at %d s: %s %s", *clip, outcome, detail)
        self._ledger.record(clip, outcome, detail)
        self._results[clip] = outcome, detail
