import csv
import json
import shutil

import pytest

from aac_datasets import AudioCaps, AudioFolder, Clotho, WavCaps, compare
from aac_datasets.base.errors import DataError, UsageError
from aac_datasets.corpora.source_ids import normalize_source_id
from tests.support.archives import make_noise_clip, make_zip
from tests.support.corpora import build_segment_list, csv_bytes


def read_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write_wavcaps(root, source, prefix, get_ids):
    data = [{"id": id, "caption": "", "duration": 5} for id in dict.fromkeys(get_ids)]
    path = root / f"WavCaps/json_files/{source}/{prefix}_final.json"
    path.write_text(json.dumps({"data": data}))


def test_overlap_finds_recordings_shared_by_clotho_splits(real_root, cli, tmp_path, mirror):
    result = cli("overlap", "--root", real_root, "clotho", "--out", tmp_path / "pairs.csv")
    rows = read_rows(tmp_path / "pairs.csv")
    assert list(rows[0])[:6] == [
        "file_name_a",
        "file_name_b",
        "corpus_a",
        "subset_a",
        "corpus_b",
        "subset_b",
    ]
    assert {(row["subset_a"], row["subset_b"], row["source_id"]) for row in rows} == {
        *(("dev", "val", "86163"), ("dev", "val", "130603"), ("dev", "eval", "137692")),
        *(("val", "eval", "66304"), ("val", "eval", "86161")),
    }
    assert result.stdout.splitlines()[1].split() == [
        "clotho:dev",
        "3,839",
        "-",
        "2",
        "(0.1%)",
        "1",
        "(0.0%)",
    ]
    assert not mirror.requests
    assert len(Clotho(real_root, exclude=["clotho:val", "clotho:eval"])) == 3839 - 3
    assert len(Clotho(real_root, exclude=tmp_path / "pairs.csv")) == 3839 - 3


def test_overlap_counts_both_directions_and_missing_ids(real_root, cli):
    write_wavcaps(real_root, "FreeSound", "fsd", ["86163", "156", "1", "2"])
    lines = cli("overlap", "--root", real_root, "clotho", "wavcaps:freesound").stdout.splitlines()
    assert lines[:4] == [
        "3 of 5,929 clips of clotho (0.1%) are in wavcaps:freesound",
        "2 of 4 clips of wavcaps:freesound (50.0%) are in clotho",
        "3 pairs, by id",
        "19 clips of clotho have no id and could not be checked",
    ]
    assert any("risas nenas.wav" in line and "156.flac" in line for line in lines)


def test_compare_separates_equal_ids_of_different_sources(real_root):
    soundbible = WavCaps(real_root, "soundbible", download_audio=False)
    clotho = Clotho(real_root)
    assert set(soundbible[:, "id"]) & set(clotho[:, "sound_id"])
    assert compare("clotho", "wavcaps:soundbible", root=real_root).pairs.empty


def test_compare_audiocaps_matches_published_blacklist(real_root):
    comparison = compare("audiocaps", "blacklist:audiocaps", root=real_root)
    assert [len(item.table) for item in comparison.sets] == [51_308, 51_308]
    assert comparison.shared == {(0, 1): 51_308, (1, 0): 51_308}
    published = {row["id"] for row in read_rows(real_root / "WavCaps/blacklist_audiocaps.full.csv")}
    assert {f"Y{id}.wav" for id in comparison.sets[0].table.values("source_id")} == published


def test_named_selections_match_published_lists(real_root):
    videos = [row["id"] for row in read_rows(real_root / "WavCaps/blacklist_audiocaps.full.csv")]
    sounds = [row["id"] for row in read_rows(real_root / "WavCaps/blacklist_clotho.full.v2.csv")]
    sounds.remove("Not found")
    write_wavcaps(real_root, "AudioSet_SL", "as", [*videos, "YYnot_in_it_.wav"])
    write_wavcaps(real_root, "FreeSound", "fsd", [*sounds, "1"])

    def get_ids(subset):
        return WavCaps(real_root, subset, download_audio=False)[:, "id"]

    assert get_ids("audioset_no_audiocaps_v1") == ["YYnot_in_it_.wav"]
    assert get_ids("freesound_no_clotho_v2") == ["1"]
    bbc, soundbible = (
        [e["id"] for e in json.loads(path.read_bytes())["data"] if 0.1 <= e["duration"] <= 30]
        for path in sorted(real_root.glob("WavCaps/json_files/[BS]*/*.json"))
    )
    assert get_ids("clean") == ["YYnot_in_it_.wav", *bbc, "1", *soundbible]


def test_overlap_kept_uses_audioset_format(real_root, cli, tmp_path):
    videos = [
        AudioCaps(real_root, s, download_audio=False)[0, "youtube_id"] for s in ("train", "test")
    ]
    (real_root / "AUDIOCAPS/unbalanced_train_segments.csv").write_bytes(build_segment_list(videos))
    kept = tmp_path / "as-ac.csv"
    result = cli("overlap", "--root", real_root, "audioset:train", "audiocaps", "--kept", kept)
    assert "2 of 22,162 clips of audioset:train" in result.stdout
    original = (real_root / "AUDIOCAPS/balanced_train_segments.csv").read_bytes()
    assert kept.read_bytes().split(b"\n")[1:] == original.split(b"\n")[1:]
    assert compare(kept, "audioset:balanced_train", root=real_root).shared[0, 1] == 22_160


def test_compare_reads_windows_segment_list_and_rejects_damage(tmp_path, root):
    path, kept = tmp_path / "list.csv", tmp_path / "kept.csv"
    content = build_segment_list(["b" * 11, "a" * 11, "b" * 11])
    path.write_bytes(b"\xef\xbb\xbf" + content.replace(b"\n", b" \r\n\r\n"))
    for videos, counts in (("c", "ytids=2, num_segs=3"), ("ab", "ytids=0, num_segs=0")):
        (tmp_path / "other.csv").write_bytes(build_segment_list([video * 11 for video in videos]))
        compare(path, tmp_path / "other.csv", root=root).write_kept(kept)
        assert counts in kept.read_text()
    path.write_bytes(content.replace(b"a" * 11, b"#NAME?") + b"stray\n")
    with pytest.raises(DataError, match=r"line 7, is not a video id.*'stray'"):
        compare(path, root=root)


@pytest.mark.parametrize(
    ("entry", "name"),
    [
        ("audiocaps", "AUDIOCAPS/csv_files_v1/test.csv"),
        ("audioset:eval", "AUDIOCAPS/eval_segments.csv"),
        ("blacklist:clotho", "WavCaps/blacklist_clotho.full.v2.csv"),
    ],
)
def test_exclude_rejects_incomplete_list(real_root, entry, name):
    path = real_root / name
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:-1]))
    for _ in ("cut short", "absent"):
        with pytest.raises(DataError, match=f"{path.name}.*aac-datasets-download"):
            Clotho(real_root, exclude=[entry])
        path.unlink(missing_ok=True)


def test_exclude_pairs_applies_across_versions_and_rejects_unknown_name(real_root, tmp_path):
    pairs = tmp_path / "pairs.csv"
    compare("clotho@v1:dev", "clotho:val", root=real_root).write_pairs(pairs)
    rows = read_rows(pairs)
    removed = Clotho(real_root, exclude=pairs).removed["fname"]
    assert {row["corpus_a"] for row in rows} == {"clotho@v1"}
    assert set(removed) == {row["file_name_a"] for row in rows} != set()
    pairs.write_text(pairs.read_text().replace(rows[0]["file_name_b"], "garbled.wav"))
    with pytest.raises(DataError, match=r"'garbled\.wav', not in clotho:val"):
        Clotho(real_root, "val", exclude=pairs)


def test_exclude_rejects_list_without_ids(real_root):
    with pytest.raises(UsageError, match="--by audio"):
        Clotho(real_root, exclude=["clotho:dcase_aac_test"])


def test_overlap_downloads_missing_metadata(publish, root, cli):
    publish.clotho("dev")
    publish.clotho("val", ids=[100, 7, 8, 9])
    assert cli("overlap", "--root", root, "clotho").returncode == 1
    publish.clotho("eval")
    result = json.loads(cli("overlap", "--root", root, "clotho", "--json").stdout)
    assert [pair["source_id"] for pair in result["pairs"]] == ["100"]
    assert [item["unchecked"] for item in result["sets"]] == [1, 0, 1]
    assert not list(root.rglob("*.wav"))


def test_download_and_embed_accept_exclusions(publish, root, cli):
    publish.clotho("dev")
    publish.clotho("val", ids=[100, 7, 8, 9])
    options = ["--root", root, "clotho:dev", "--exclude", "clotho:val"]
    assert cli("download", *options).stdout == "clotho:dev: 3 of 3 clips\n"
    assert len(list(root.rglob("*.wav"))) == 3
    result = cli("embed", *options, "--encoder", "logmel", "--out", root / "cache")
    assert (result.returncode, "removed 1 of 4 clips" in result.stderr) == (0, True)
    assert len(Clotho(root, exclude="clotho:val", embeddings=root / "cache")[:, "embedding"]) == 3


def test_compare_reads_fsd50k_by_name_and_path(publish, root, tmp_path):
    publish.clotho("dev")
    header = ["fname", "labels", "mids", "split"]
    dev = csv_bytes(
        [header, [100, "A,B", "/m/a", "train"], [101, "A", "/m/a", "val"], [5, "", "", "val"]]
    )
    publish.file("fsd50k", "dev.csv", make_zip({"FSD50K.ground_truth/dev.csv": dev}))
    assert compare("clotho:dev", "fsd50k:train", root=root).shared[0, 1] == 1
    (tmp_path / "dev.csv").write_bytes(dev)
    for spec in ("fsd50k:dev", tmp_path / "dev.csv"):
        assert compare(spec, "clotho:dev", root=root).write_kept(tmp_path / "kept.csv") == 1
        assert (tmp_path / "kept.csv").read_bytes() == csv_bytes([header, [5, "", "", "val"]])


def test_overlap_accepts_user_csv(publish, root, tmp_path, cli):
    publish.clotho("dev")
    user_path = tmp_path / "mine.csv"
    user_path.write_text(
        "File name;Source;Source ID;caption;note\n=a.wav;Freesound ; 100.0;A;x\n"
        "b.wav;soundbible;101;B;=y\nc.wav;;;C;z\n"
    )
    kept, pairs = tmp_path / "out/kept.csv", tmp_path / "pairs.csv"
    result = cli("overlap", "--root", root, user_path, "clotho:dev", "--kept", kept, "--out", pairs)
    assert f"1 clips of {user_path} have no id" in result.stdout
    assert [row["file_name_a"] for row in read_rows(pairs)] == ["'=a.wav"]
    assert AudioFolder(kept)[:, ["fname", "captions", "note"]] == {
        "fname": ["../b.wav", "../c.wav"],
        "captions": [["B"], ["C"]],
        "note": ["=y", "z"],
    }
    for entry in (pairs, "clotho:dev"):
        assert AudioFolder(user_path, root=root, exclude=[entry])[:, "fname"] == ["b.wav", "c.wav"]
    assert (
        cli("overlap", "--root", root, user_path, "clotho:dev", "--kept", user_path).returncode == 2
    )


@pytest.mark.parametrize(
    ("source", "text", "expected"),
    [
        ("youtube", "Yabcdefghij", "Yabcdefghij"),
        ("youtube", "YYabcdefghij.wav", "Yabcdefghij"),
        ("youtube", "Yabcdefghij.wav", "Yabcdefghij"),
        ("youtube", "https://www.youtube.com/watch?v=-bcdefghijk&t=3", "-bcdefghijk"),
        ("freesound", "https://freesound.org/people/x/sounds/156/", "156"),
        ("freesound", "Not found", None),
        ("bbc", "7066104", "07066104"),
    ],
)
def test_normalize_source_id_accepts_spellings(source, text, expected):
    assert normalize_source_id(source, text) == expected


@pytest.mark.parametrize("ending", [b"", b"\r\n"])
def test_compare_rejects_truncated_list_until_redownloaded(publish, root, cli, ending):
    rows = [[n, f"video{n:06}", 0, "a dog barks"] for n in range(6)]
    content = csv_bytes([["audiocap_id", "youtube_id", "start_time", "caption"], *rows])
    publish.file("audiocaps", "v2/train.csv", content)
    arguments = ["download", "--root", root, "audiocaps@v2:train", "--download-audio", "false"]
    cli(*arguments)
    path = root / "AUDIOCAPS/csv_files_v2/train.csv"
    path.write_bytes(content[: content.index(b"rks")] + ending)
    with pytest.raises(DataError, match="cannot be used"):
        compare("audiocaps@v2:train", root=root)
    cli(*arguments)
    assert path.read_bytes() == content


def test_exclude_pairs_matches_copied_or_converted_directory(tmp_path, root):
    for name in ("train", "test"):
        (tmp_path / name).mkdir()
        for number in "123":
            (tmp_path / name / f"{number}.wav").write_bytes(make_noise_clip(name + number))
    (tmp_path / "train/l.csv").write_text("file_name,source,source_id\n1.wav,fsd,5\n2.wav,fsd,6\n")
    (tmp_path / "test/l.csv").write_text("file_name,source,source_id\n2.wav,fsd,5\n")
    pairs = tmp_path / "pairs.csv"
    compare(tmp_path / "train/l.csv", tmp_path / "test/l.csv", root=root).write_pairs(pairs)
    copy = shutil.copytree(tmp_path / "train", tmp_path / "scratch")
    for directory in (tmp_path / "train", copy):
        assert AudioFolder(directory, exclude=pairs)[:, "fname"] == ["2.wav", "3.wav"]
    (copy / "1.wav").write_bytes(make_noise_clip("resampled"))
    assert "1.wav" not in AudioFolder(copy, exclude=pairs)[:, "fname"]
    (tmp_path / "unrelated").mkdir()
    (tmp_path / "unrelated/1.wav").write_bytes(make_noise_clip("other", 3))
    assert len(AudioFolder(tmp_path / "unrelated", exclude=pairs)) == 1

    pairs.write_bytes(pairs.read_bytes()[:-8])
    with pytest.raises(DataError, match="line 2, is cut short"):
        AudioFolder(copy, exclude=pairs)


def test_exclude_rejects_unknown_source(publish, root, tmp_path):
    publish.clotho()
    (tmp_path / "ids.csv").write_text("source,source_id\nwavcaps,100\n")
    with pytest.raises(UsageError, match="Name the site"):
        Clotho(root, download=True, exclude=tmp_path / "ids.csv")


def write_pairs(path, corpus, subset, names):
    header = ["file_name_a", "file_name_b", "corpus_a", "subset_a", "corpus_b", "subset_b"]
    path.write_bytes(
        csv_bytes([header, *([n, "x.wav", corpus, subset, "macs", "full"] for n in names)])
    )
    return path


def test_exclude_pairs_matches_partly_converted_copy(tmp_path):
    (tmp_path / "train").mkdir()
    for number in "012":
        (tmp_path / f"train/{number}.wav").write_bytes(make_noise_clip(number))
    pairs = write_pairs(tmp_path / "pairs.csv", "folder", tmp_path / "train", ["0.wav", "1.wav"])
    copy = shutil.copytree(tmp_path / "train", tmp_path / "copy")
    (copy / "1.wav").unlink()
    (copy / "1.flac").write_bytes(make_noise_clip("1", rate=16000, format="FLAC"))
    assert AudioFolder(copy, exclude=pairs)[:, "fname"] == ["2.wav"]


def test_exclude_pairs_applies_to_corpus_opened_as_directory(publish, root, tmp_path, caplog):
    publish.clotho()
    directory = Clotho(root, download=True)[0, "fpath"].rpartition("/")[0]
    for side in (("folder", directory), ("clotho", "dev")):
        pairs = write_pairs(tmp_path / "pairs.csv", *side, ["-dash.wav"])
        for dataset in (
            Clotho(root, exclude=pairs),
            AudioFolder(directory, root=root, exclude=pairs),
        ):
            assert dataset.removed["fname"].tolist() == ["-dash.wav"]
    Clotho(root, exclude=write_pairs(pairs, "clotho", "val", ["-dash.wav"]))
    assert "removes nothing" in caplog.text


@pytest.mark.parametrize("flag", ["--out", "--kept"])
def test_overlap_overwrites_user_file_only_with_force(cli, tmp_path, flag):
    for name in ("a.csv", "b.csv", "mine.csv"):
        (tmp_path / name).write_text("source,source_id\nfreesound,1\n")
    arguments = ["overlap", tmp_path / "a.csv", tmp_path / "b.csv", flag, tmp_path / "mine.csv"]
    assert "add --force" in cli(*arguments).stderr
    assert (tmp_path / "mine.csv").read_text() == "source,source_id\nfreesound,1\n"
    assert cli(*arguments, "--force").returncode == 0
    assert (cli(*arguments).returncode == 0) == (flag == "--out")
