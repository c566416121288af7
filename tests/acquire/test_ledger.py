import pytest

from aac_datasets.acquire.ledger import ClipId, Ledger, Outcome
from aac_datasets.acquire.youtube import VideoOptions, get_retry_mask
from aac_datasets.base.errors import DataError
from tests.youtube.clips import make_video_ids, read_outcomes, write_split

A, B, C = (ClipId(name, 30) for name in make_video_ids(3))


def test_retry_mask_excludes_permanent_failures(root):
    clips = [ClipId(name, 0) for name in make_video_ids(len(Outcome) + 1)]
    table = write_split(root, clips)
    for clip, outcome in zip(clips, Outcome, strict=False):
        Ledger(root, "audiocaps").record(clip, outcome)

    def get_retried_outcomes(**options):
        return set(read_outcomes(table.take(get_retry_mask(table, VideoOptions(**options)))))

    assert get_retried_outcomes(ytdlp_path="absent") == {"fetched", "failed", None}
    assert get_retried_outcomes(retry_unavailable=True) == {
        "fetched",
        "failed",
        None,
        "unavailable",
        "restricted",
    }


def test_retry_mask_writes_nothing(root):
    table = write_split(root, [A])
    before = sorted(root.rglob("*"))
    assert get_retry_mask(table, VideoOptions()).tolist() == [True]
    assert sorted(root.rglob("*")) == before


def test_ledger_applies_last_outcome_to_every_version_and_rate(root):
    for clip, outcome in [(A, "failed"), (B, "too short"), (A, "gone")]:
        Ledger(root, "audiocaps").record(clip, Outcome(outcome))
    clips = [A, B, A._replace(start_time=0), B._replace(start_time=0)]
    table = write_split(root, clips, "train", "v2", sr=16_000)
    assert read_outcomes(table) == ["gone", "too short", "gone", None]


def test_ledger_skips_only_truncated_line(root):
    ledger = Ledger(root, "audiocaps")
    ledger.record(A, Outcome.GONE, "caf\u00e9\nsecond line")
    ledger.record(B, Outcome.GONE)
    complete = ledger.path.read_bytes()
    for size in range(complete.index(b"\n") + 1, len(complete) - 1, 7):
        ledger.path.write_bytes(complete[:size])
        ledger.record(C, Outcome.FETCHED)
        assert list(ledger.read_entries()) == [A, C]
        assert ledger.path.read_bytes().startswith(complete[:size])
    assert ledger.read_entries()[A].detail == "caf\u00e9\nsecond line"


def test_ledger_skips_invalid_lines_and_rejects_newer_format(root):
    ledger = Ledger(root, "audiocaps")
    ledger.record(A, Outcome.GONE)
    ledger.path.write_bytes(b"\0\0\xff\n[1]\n{}\n\n" + ledger.path.read_bytes())
    assert list(ledger.read_entries()) == [A]
    ledger.path.write_text('{"format": 2}\n')
    with pytest.raises(DataError, match="format 2"):
        ledger.read_entries()
