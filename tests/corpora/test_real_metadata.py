"""The readers, on the complete published metadata."""

import csv
import json
import shutil
from itertools import chain

import pytest

from aac_datasets import MACS, AudioCaps, Clotho, WavCaps
from aac_datasets.base.errors import DataError
from aac_datasets.corpora import Split, read_split
from tests.support.corpora import csv_bytes
from tests.support.real_data import read_complete_file


@pytest.mark.parametrize(
    ("subset", "version", "clip_count"),
    [("dev", "v2.1", 3839), ("val", "v2.1", 1045), ("eval", "v2.1", 1045), ("dev", "v1", 2893)],
)
def test_clotho_matches_published_captions(real_root, caplog, subset, version, clip_count):
    dataset = Clotho(real_root, subset, version=version)
    (path,) = real_root.glob(f"CLOTHO_{version}/*/clotho_captions_{subset}*.csv")
    with path.open(newline="", encoding="ascii") as file:
        rows = list(csv.reader(file))[1:]
    assert len(dataset) == clip_count
    assert [[row["fname"], *row["captions"]] for row in dataset.to_list()] == rows
    assert "not the published file" not in caplog.text


def test_clotho_preserves_irregular_metadata(real_root):
    dev = Clotho(real_root).to_pandas()
    assert {" Ambience Birds.wav", " typical neighborhood in Porto.wav"} < set(dev["fname"])
    assert "Oscar de Ávila" in set(dev["manufacturer"])
    assert (dev["sound_id"] == "Not found").sum() == dev["source_id"].isna().sum() == 8
    assert Clotho(real_root, "dcase_aac_test")[:, "fname"][::1042] == [
        "test_0001.wav",
        "test_1043.wav",
    ]


@pytest.mark.parametrize("at_line_end", [True, False])
def test_clotho_rejects_truncated_captions(real_root, at_line_end):
    path = real_root / "CLOTHO_v2.1/clotho_csv_files/clotho_captions_development.csv"
    content = path.read_bytes()
    path.write_bytes(content[: content.index(b"\n", 9000) + (1 if at_line_end else -5)])
    with pytest.raises(DataError, match=f"{path.name} cannot be used.*Restore it with"):
        Clotho(real_root)


@pytest.mark.parametrize(
    ("subset", "version", "clip_count", "caption_count"),
    [
        ("train", "v1", 49_838, 49_838),
        ("train_fixed", "v1", 49_810, 49_810),
        ("val", "v1", 495, 2475),
        ("test", "v1", 975, 4875),
        ("train", "v2", 91_254, 91_254),
        ("val", "v2", 495, 2475),
        ("test", "v2", 975, 4875),
    ],
)
def test_audiocaps_matches_published_counts(
    real_root, caplog, subset, version, clip_count, caption_count
):
    dataset = AudioCaps(real_root, subset, version=version, download_audio=False)
    assert (len(dataset), sum(map(len, dataset[:, "captions"]))) == (clip_count, caption_count)
    assert "not the published file" not in caplog.text


def test_audiocaps_versions_differ_in_captions_and_not_in_clips(real_root):
    v1, v2 = (AudioCaps(real_root, "test", version=v, download_audio=False) for v in ("v1", "v2"))
    assert v1.clip_list_hash == v2.clip_list_hash
    assert sorted(v1[:, "captions"]) != sorted(v2[:, "captions"])


def test_audiocaps_corrections_match_published_counts(real_root):
    fixed = AudioCaps(real_root, "train_fixed", download_audio=False)
    changes = fixed.corrections()
    assert changes["change"].value_counts().to_dict() == {"edited": 1020, "removed": 28}
    assert set(changes["corrected"].dropna()) <= {each[0] for each in fixed[:, "captions"]}
    assert "/audio_32000Hz/train/" in fixed[0, "fpath"]


@pytest.mark.parametrize("line_break", ["\n", "\r", "\r\n"])
def test_audiocaps_joins_unquoted_line_breaks(root, line_break):
    path = root / "AUDIOCAPS/csv_files_v2/train.csv"
    path.parent.mkdir(parents=True)
    head = "audiocap_id,youtube_id,start_time,caption\n"
    path.write_bytes(
        f"{head}1,aaaaaaaaaaa,0,a dog{line_break}barks, loudly\n2,bbbbbbbbbbb,5,x\n".encode()
    )
    dataset = AudioCaps(root, version="v2", download_audio=False)
    assert dataset[:, "captions"] == [["a dog barks, loudly"], ["x"]]
    path.write_text(f"{head}1,aaaaaaaaaaa,0,a dog\n2,bbbbb\n")
    with pytest.raises(DataError, match="line 3"):
        AudioCaps(root, version="v2")


def test_wavcaps_reads_published_fields(real_root):
    soundbible = WavCaps(real_root, "soundbible", download_audio=False)
    assert (len(soundbible), soundbible[0, "duration"]) == (1232, 14.1424375)
    assert WavCaps(real_root, "freesound", download_audio=False)[0, "tags"][1] == "ringtone"
    audioset = WavCaps(real_root, "audioset", download_audio=False)
    assert audioset[0, ["fname", "source_id"]] == {
        "fname": "Yb0RFKhbpFJA.flac",
        "source_id": "b0RFKhbpFJA",
    }


@pytest.mark.parametrize(
    ("subset", "file_name", "clip_count", "short_clip_count"),
    [("audioset", "as_final.json", 108_317, 108_311), ("bbc", "bbc_final.json", 31_201, 7609)],
)
def test_wavcaps_reads_complete_list(
    shared, real_root, subset, file_name, clip_count, short_clip_count
):
    entries = json.loads(read_complete_file(shared / "data", file_name))["data"]
    table = read_split(Split("wavcaps", subset, "", real_root))
    assert len(table) == len(set(table.values("key"))) == clip_count
    assert table.values("id") == [entry["id"] for entry in entries]  # with their leading zeros
    assert table.values("captions") == [[entry["caption"]] for entry in entries]
    assert table.values("duration") == [entry["duration"] for entry in entries]
    assert table.values("description") == [entry.get("description", "") for entry in entries]
    limits = {"min_duration": 0.1, "max_duration": 30}
    assert len(WavCaps(real_root, subset, download_audio=False, **limits)) == short_clip_count


def test_wavcaps_exclusion_removes_every_audiocaps_video(real_root):
    def read_videos(**options):
        return set(WavCaps(real_root, download_audio=False, **options)[:, "source_id"])

    videos = read_videos(subset="audioset")
    assert {len(video) for video in videos} == {11}
    assert any(video.startswith("Y") for video in videos)
    audiocaps_videos = {
        video
        for subset in ("train", "val", "test")
        for video in read_split(Split("audiocaps", subset, "v1", real_root)).values("youtube_id")
    }
    assert len(videos & audiocaps_videos) / len(audiocaps_videos) == pytest.approx(0.176, abs=5e-4)
    assert read_videos(subset="audioset", exclude="audiocaps") == videos - audiocaps_videos
    assert read_videos(subset="audioset_no_audiocaps_v1") == videos - audiocaps_videos


def test_audiocaps_v2_train_extends_v1_and_keeps_caption_ids(real_root):
    def read_caption_ids(subset, version):
        table = read_split(Split("audiocaps", subset, version, real_root))
        return dict(zip(table.values("youtube_id"), table.values("audiocaps_ids"), strict=True))

    train = read_caption_ids("train", "v2")
    assert read_caption_ids("train", "v1").items() < train.items()
    held_out = read_caption_ids("val", "v2") | read_caption_ids("test", "v2")
    assert not held_out.keys() & train.keys()
    assert not {*chain(*held_out.values())} & {*chain(*train.values())}


def test_macs_finds_its_scenes_in_the_real_tau_list(shared, root):
    (root / "MACS/tau_meta").mkdir(parents=True)
    shutil.copy(shared / "data/tau2019/meta.csv", root / "MACS/tau_meta")
    (root / "MACS/MACS_competence.csv").write_bytes(
        csv_bytes([["annotator_id", "competence"], [3, 0.5]], "\t")
    )
    (root / "MACS/MACS.yaml").write_text(
        "files:\n- filename: airport-lisbon-1000-40000-a.wav\n  annotations:\n"
        "  - annotator_id: 3\n    sentence: no\n    tags:\n"
    )
    (row,) = MACS(root).to_list()
    assert (row["identifier"], row["captions"], row["tags"]) == ("lisbon-1000", ["no"], [[]])
