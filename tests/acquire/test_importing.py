import csv
import json
import os
import shutil
import subprocess
from pathlib import Path, PurePath

import numpy as np
import pytest
import soundfile

from aac_datasets.acquire.importing import ClipNameIndex, UnusableFileError, import_audiocaps
from aac_datasets.audio import probe, read_audio
from aac_datasets.base.errors import UsageError
from aac_datasets.corpora import Split, read_split
from tests.support.commands import run_command, start_command
from tests.support.videos import locate_file, make_time_code, make_video
from tests.support.waiting import wait_until
from tests.youtube.clips import list_audio_files, make_video_ids, write_split

A, B, C = make_video_ids(3)


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "my clips").mkdir()
    return tmp_path / "my clips"


def write_clip(path, start=0, seconds=1, rate=16_000, channels=1, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    samples = np.repeat(make_time_code(start, seconds, rate)[:, None], channels, axis=1)
    soundfile.write(path, samples, rate, **options)
    return path


def get_reasons(report):
    return {file.file: file.reason for file in report.skipped}


def get_start_times(table):
    """Return each clip's offset in the time code, in seconds; None if it is missing."""
    paths = map(Path, table.get_audio_paths())
    return [round(locate_file(path)[0], 1) if path.exists() else None for path in paths]


def take_snapshot(directory):
    files = filter(Path.is_file, directory.rglob("*"))
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def match_name(index, name):
    try:
        return tuple(index.find_clip(PurePath(name)))
    except UnusableFileError as error:
        return error.reason


@pytest.mark.parametrize("id_", ["YYabcdefghi", "-abcdefghij", "ab_cd_30_40", "abcdefghij_"])
@pytest.mark.parametrize("start", [0, 30])
def test_name_index_matches_each_naming_scheme(root, id_, start):
    index = ClipNameIndex([write_split(root, [(id_, start)])])
    end = start + 10
    times = ["", f"_{start}", f"_{start}.000", f"_{start}000", f"_{start}_{end}"]
    times += [f"_{start * 1000}_{end * 1000}", f"_{start}.000_{end}.000", f"_{start}_{end - 4}"]
    for name in [f"{y}{id_}{tail}" for y in ("", "Y") for tail in times] + ["200"]:
        assert match_name(index, f"{name}.wav") == (id_, start), name
    for tail in ["_20", f"_{start}.5", f"_{start}_{end + 20}", "_20000_30000", f"_{start}_{start}"]:
        assert match_name(index, f"{id_}{tail}.wav") == "wrong span", tail
    for name in [id_[1:], f"YY{id_}", id_.swapcase(), f"{id_} copy", f"{id_}_1_2_3", "0200", "7"]:
        assert match_name(index, f"{name}.wav") == "unmatched", name


def test_name_index_rejects_ambiguous_names(root):
    train = write_split(root, [(A, 0), (A, 50)], "train", caption_ids=[1, 2])
    index = ClipNameIndex([train, write_split(root, [(B, 0)], "test", caption_ids=[1])])
    assert [match_name(index, name) for name in (f"{A}.wav", "1.wav", "val/2.wav")] == [
        "ambiguous"
    ] * 3
    assert match_name(index, f"{A}_50.wav") == match_name(index, "test_run/2.wav") == (A, 50)
    assert [match_name(index, f"{name}/1.wav") for name in ("train", "Test_audio")] == [
        (A, 0),
        (B, 0),
    ]


def test_name_index_matches_every_published_clip(shared, root):
    shutil.copytree(shared / "data/audiocaps/v1", root / "AUDIOCAPS/csv_files_v1")
    splits = [Split("audiocaps", name, "v1", root) for name in ("train", "val", "test")]
    index = ClipNameIndex(map(read_split, splits))
    for split in splits:
        with split.get_file("captions").path.open(encoding="utf-8", newline="") as file:
            for number, id_, start, _ in list(csv.reader(file))[1:]:
                span = f"{id_}_{int(start) * 1000}_{int(start) * 1000 + 10_000}"
                names = (f"{id_}_{start}", f"Y{id_}", id_, span, number)
                assert {match_name(index, f"{name}.wav") for name in names} == {(id_, int(start))}


def test_import_converts_any_format_and_keeps_sources(root, directory, mirror, ffmpeg):
    names = make_video_ids(7)
    table = write_split(root, [(name, 30) for name in names])
    write_clip(directory / f"a/b/{names[0]}_30.WAV", 0, 10, 44_100, 2)
    write_clip(directory / f"Y{names[1]}.mp3", 11, rate=48_000)
    write_clip(directory / f"{names[2]}.ogg", 12, rate=22_050)
    write_clip(directory / f"{names[3]}_30000_40000.wav", 13, rate=32_000, format="FLAC")
    write_clip(directory / "204.wav", 14, channels=6, subtype="FLOAT")
    (directory / f"{names[5]}.webm").write_bytes(make_video("webm", 10))
    (directory / f"{names[6]}.m4a").write_bytes(make_video("m4a", 10))
    for junk in (".DS_Store", f"._{names[0]}.wav", f".git/{A}.wav", f"__MACOSX/{A}.wav"):
        (directory / junk).parent.mkdir(exist_ok=True)
        (directory / junk).write_bytes(b"junk")
    (directory / "a/loop").symlink_to(directory)
    before = take_snapshot(directory)
    report = import_audiocaps(directory, root, subsets="val")
    assert (report.imported, report.skipped, report.coverage) == (7, [], {"val": (7, 7)})
    assert get_start_times(table) == [0, 11, 12, 13, 14, 0, 0]
    infos = [probe(path) for path in table.get_audio_paths()]
    assert {(i.encoding, i.sample_rate, i.num_channels) for i in infos} == {("FLAC", 32_000, 1)}
    assert [i.duration for i in infos] == pytest.approx([10, 1, 1, 1, 1, 10, 10], abs=0.025)
    assert (
        Path(table.get_audio_path(3)).read_bytes()
        == next(directory.glob("*_40000.wav")).read_bytes()
    )
    assert (take_snapshot(directory), mirror.requests) == (before, [])


@pytest.mark.parametrize(
    ("audio_format", "codec"),
    [
        ("wav", "pcm_s16le"),
        *[(name, name) for name in ("flac", "opus", "mp3")],
        ("ogg", "vorbis"),
        ("m4a", "aac"),
    ],
)
def test_import_writes_requested_format(root, directory, ffmpeg, audio_format, codec):
    layout = {"sr": 48_000, "audio_format": audio_format}
    table = write_split(root, [(A, 0)], **layout)
    write_clip(directory / f"{A}.{audio_format}", 7, rate=48_000, format="AIFF")
    import_audiocaps(directory, root, subsets="val", audio_n_channels=2, **layout)
    log = subprocess.run(
        [ffmpeg, "-i", table.get_audio_path(0)], capture_output=True, text=True
    ).stderr
    assert f"Audio: {codec}" in log
    assert "48000 Hz" in log
    assert probe(table.get_audio_path(0)).num_channels == 2
    assert locate_file(table.get_audio_path(0)) == pytest.approx((7, 8), abs=0.025)


def test_import_clamps_instead_of_overflowing(root, directory):
    table = write_split(root, [(A, 0)])
    soundfile.write(directory / f"{A}.wav", np.repeat([1.0, -1.0], 8000), 16_000)
    import_audiocaps(directory, root, subsets="val")
    assert read_audio(table.get_audio_path(0)).samples[0, 10:15_990].min() > 0.5


def test_import_reports_and_skips_unusable_files(root, directory, ffmpeg):
    names = make_video_ids(9)
    write_split(root, [(name, 30) for name in names])
    write_split(root, [("another0000", 0)], "test")
    complete = write_clip(directory / "unknown.flac").read_bytes()
    wav = write_clip(directory / f"{names[0]}_20.wav").read_bytes()
    write_clip(directory / f"{names[1]}.wav", seconds=45)
    write_clip(directory / "another0000.wav")
    contents = {
        f"{names[2]}_30.webm": make_video("webm", 14),
        f"{names[3]}.flac": complete[:-3000],
        f"{names[4]}.wav": wav[:-3000],
        f"{names[5]}.wav": b"",
        f"{names[6]}.wav": b"<html>",
        "rest.zip": b"PK",
    }
    for name, content in contents.items():
        (directory / name).write_bytes(content)
    (directory / f"{names[7]}.wav").symlink_to("nowhere")
    os.mkfifo(directory / f"{names[8]}.wav")
    report = import_audiocaps(directory, root, subsets="val")
    assert {name.rpartition(".")[0]: reason for name, reason in get_reasons(report).items()} == {
        "unknown": "unmatched",
        "another0000": "unmatched",
        "rest": "not audio",
        f"{names[0]}_20": "wrong span",
        names[1]: "too long",
        f"{names[2]}_30": "too long",
    } | dict.fromkeys(names[3:], "unreadable")
    assert (list_audio_files(root), report.ok) == ([], False)


def test_import_resolves_duplicates_and_conflicts(root, directory):
    table = write_split(root, [(A, 0), (B, 0), (C, 0)])
    write_clip(directory / f"{A}.mp3", 1.05, 3, 44_100)
    write_clip(directory / f"{A}_0.flac", 1, 2)
    write_clip(directory / f"Y{A}.wav", 1, 3)
    write_clip(directory / f"{B}.wav", 10)
    write_clip(directory / "201.wav", 20)
    (directory / f"{C}.wav").write_bytes(b"")
    write_clip(directory / f"{C}_0.wav", 30)
    report = import_audiocaps(directory, root, subsets="val")
    assert get_start_times(table) == [1, None, 30]
    assert get_reasons(report) == {
        f"{A}.mp3": "duplicate",
        f"{A}_0.flac": "duplicate",
        f"{B}.wav": "conflict",
        "201.wav": "conflict",
        f"{C}.wav": "unreadable",
    }


def test_import_replaces_only_corrupt_clips(root, directory):
    table = write_split(root, [(A, 0), (B, 0)])
    for name, path in zip((A, B), table.get_audio_paths(), strict=True):
        write_clip(directory / f"{name}.wav", 5)
        write_clip(Path(path), 20, rate=32_000)
    os.truncate(table.get_audio_path(1), 5000)
    report = import_audiocaps(directory, root, subsets="val")
    assert (report.imported, report.already_there, get_start_times(table)) == (1, 1, [20, 5])


def test_import_fills_shared_splits_and_accepts_root_as_source(root, directory):
    tables = [write_split(root, [(A, 0)], name, "v2") for name in ("train", "val", "test")]
    write_clip(directory / f"{A}.wav", 5)
    import_audiocaps(directory, root, version="v2")
    assert [get_start_times(table) for table in tables] == [[5]] * 3
    assert import_audiocaps(root, root, version="v2", sr=8000).imported == 1
    assert probe(root / f"AUDIOCAPS/audio_8000Hz/val/{A}_0.flac").num_frames == 8000


@pytest.mark.parametrize(
    "options",
    [{"subsets": "dev"}, {"version": "v3"}, {"version": "v2", "subsets": "train_fixed"}, {"sr": 1}],
    ids=str,
)
def test_import_rejects_invalid_options(root, directory, options):
    with pytest.raises(UsageError):
        import_audiocaps(directory, root, **options)


def test_import_command_downloads_captions_and_prints_report(shared, root, directory, mirror):
    captions = Split("audiocaps", "val", "v1", root).get_file("captions")
    mirror.add(captions.remote.url, shared / "data/audiocaps/v1/val.csv")
    number = (shared / "data/audiocaps/v1/val.csv").read_text("utf-8").split()[1].split(",")[0]
    write_clip(directory / f"{number}.wav")
    (directory / os.fsdecode(b"caf\xe9.wav")).write_bytes(b"")
    args = (
        "import",
        "audiocaps",
        ".",
        "--root",
        root,
        "--subsets",
        "val",
        "--audio_format",
        "wav",
    )
    result = run_command(*args, cwd=directory)
    assert result.returncode == 0
    assert "unmatched: 'caf" in result.stdout
    assert result.stdout.endswith("val: 1 of 495 clips\n")
    again = json.loads(run_command(*args, "--json", cwd=directory).stdout)
    assert (again["imported"], again["already_there"]) == (0, 1)
    assert again["coverage"] == {"val": {"on_disk": 1, "listed": 495}}


def test_import_command_fails_on_empty_or_missing_directory(root, directory):
    write_split(root, [(A, 0)])
    args = ("import", "--subsets", "val", "--root", root, "audiocaps")
    assert run_command(*args, directory).returncode == 1
    result = run_command(*args, directory / "clips.zip")
    assert (result.returncode, "is not a directory" in result.stderr) == (2, True)


def test_import_resumes_after_kill_with_concurrent_runs(root, directory):
    names = make_video_ids(40)
    table = write_split(root, [(name, 0) for name in names])
    first = write_clip(directory / f"{names[0]}.wav", 0, 10)
    for name in names[1:]:
        os.link(first, directory / f"{name}.wav")
    args = ("import", "audiocaps", directory, "--root", root, "--subsets", "val", "--json")
    with start_command(*args, "--max-workers", 1) as run:
        wait_until(lambda: Path(table.get_audio_path(0)).exists() or run.poll() is not None)
        run.kill()
    reports = [json.loads(r.communicate()[0]) for r in [start_command(*args) for _ in range(2)]]
    assert [report["imported"] + report["already_there"] for report in reports] == [40, 40]
    assert min(report["imported"] for report in reports) == 0
    assert list_audio_files(root) == [f"{name}_0.flac" for name in names]
    assert {probe(path).num_frames for path in table.get_audio_paths()} == {320_000}
