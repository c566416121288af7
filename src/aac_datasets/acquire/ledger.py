"""An append-only JSON Lines log of the download outcome of each clip from YouTube.

A clip is identified by its video and start time, so a corpus has one log for all its layouts.
"""

import json
import os
import threading
from datetime import UTC, datetime
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from aac_datasets.base.environment import PathLike
from aac_datasets.base.errors import DataError
from aac_datasets.corpora import ClipTable, get_corpus

FORMAT_VERSION = 1


class Outcome(StrEnum):
    FETCHED = "fetched"
    GONE = "gone"  # removed or private
    TOO_SHORT = "too short"  # the video ends before the clip starts
    UNAVAILABLE = "unavailable"  # no reason given, while YouTube served other videos
    RESTRICTED = "restricted"  # by country, age or membership
    FAILED = "failed"  # a transient error, unrelated to the video's state


class ClipId(NamedTuple):
    youtube_id: str
    start_time: int  # seconds


class LedgerEntry(NamedTuple):
    outcome: Outcome
    detail: str
    time: str  # UTC, in ISO 8601


def get_clip_ids(table: ClipTable) -> list[ClipId]:
    """Return the YouTube id and start time of each row of `table`."""
    return list(map(ClipId, table.values("youtube_id"), table.values("start_time")))


class Ledger:
    """The log of `corpus` under `root`. Reading needs no write access; writing needs its lock."""

    def __init__(self, root: PathLike, corpus: str) -> None:
        self.path = Path(root, get_corpus(corpus).directory, "ledger.jsonl")
        self._lock = threading.Lock()

    def read_entries(self) -> dict[ClipId, LedgerEntry]:
        """Return the last entry of each clip, oldest first."""
        try:
            lines = self.path.read_bytes().splitlines()
        except FileNotFoundError:
            return {}
        entries: dict[ClipId, LedgerEntry] = {}
        for clip, entry in filter(None, map(self._parse_line, lines)):
            entries.pop(clip, None)
            entries[clip] = entry
        return entries

    def read_outcomes(self, table: ClipTable) -> list[Outcome | None]:
        """Return the last outcome for each row of `table`; None if it was never requested."""
        outcomes = {clip: entry.outcome for clip, entry in self.read_entries().items()}
        # GONE applies to every clip of the video.
        removed = {clip.youtube_id for clip, outcome in outcomes.items() if outcome is Outcome.GONE}
        return [
            Outcome.GONE if clip.youtube_id in removed else outcomes.get(clip)
            for clip in get_clip_ids(table)
        ]

    def record(self, clip: ClipId, outcome: Outcome, detail: str = "") -> None:
        """Append an entry and flush it to disk. `detail` is the error message, if any."""
        fields = {
            "format": FORMAT_VERSION,
            "youtube_id": clip.youtube_id,
            "start_time": clip.start_time,
            "outcome": outcome,
            "detail": detail,
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
        }
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._lock, self.path.open("ab+") as file:
            file.seek(max(0, file.tell() - 1))
            has_partial_line = file.read(1) not in (b"", b"\n")
            file.write(b"\n" * has_partial_line + json.dumps(fields).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())

    def _parse_line(self, line: bytes) -> tuple[ClipId, LedgerEntry] | None:
        try:
            fields = json.loads(line)
            if fields["format"] > FORMAT_VERSION:
                raise DataError(
                    f"{self.path} is in format {fields['format']}, and this release reads format "
                    f"{FORMAT_VERSION}. Upgrade aac-datasets, or move the file away."
                )
            clip = ClipId(str(fields["youtube_id"]), int(fields["start_time"]))
            return clip, LedgerEntry(Outcome(fields["outcome"]), fields["detail"], fields["time"])
        except (ValueError, KeyError, TypeError):
            return None  # truncated by a kill or a full disk; that clip is requested again
