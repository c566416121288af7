import shutil
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch

from aac_datasets import AudioFolder, Table
from aac_datasets.base.errors import AudioError, DataError
from aac_datasets.base.files import compute_content_hash
from aac_datasets.cache import embed
from aac_datasets.selection import matching
from aac_datasets.selection.overlap_files import write_kept_clips
from tests.support.archives import make_noise_clip

NAMES = [" lead.wav", "b.WAV", "deep/é.flac"]
CAPTIONS = {" lead.wav": ["One, two.", 'A "b"'], "deep/é.flac": ["Three."]}


@pytest.fixture
def directory(tmp_path):
    for name in [*NAMES, "._b.WAV", ".hidden/c.wav", "notes.txt"]:
        path = tmp_path / "mine" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(make_noise_clip(name, 0.5, 8000))
    (tmp_path / "mine/deep/loop").symlink_to(tmp_path / "mine")
    return tmp_path / "mine"


def test_audio_folder_lists_audio_recursively(directory):
    dataset = AudioFolder(directory)
    assert dataset[:, "fname"] == NAMES
    assert (dataset[2]["sr"], dataset.sr, "captions" in dataset[0]) == (8000, None, False)


@pytest.mark.parametrize(
    "text",
    [
        'file_name,caption_1,caption_2\n lead.wav,"One, two.","A ""b"""\ndeep/é.flac,Three.,\n',
        'file_name,caption\n lead.wav,"One,\xa0two."\ndeep/é.flac,Three.\n lead.wav,"A ""b"""',
        '\ufeffFile Name;Caption 2;Caption 1;;\r\n lead.wav;"A ""b""";One, two.;;\r\n;;;;\r\n'
        "deep\\é.flac;;Three. ;;\r\n",
        'My clips\n\nfilename\tcaption1\tcaption2\n lead.wav\tOne, two.\tA "b"\n'
        "./deep/e\u0301.flac\tThree.",
        'caption_1, caption_2, file_name\r"One, two.", "A ""b""", lead.wav\r'
        "Three., , deep/é.flac \r",
    ],
)
def test_audio_folder_reads_csv_dialects(directory, text):
    (directory / "list.csv").write_bytes(text.encode())
    dataset = AudioFolder(directory / "list.csv")
    assert {item["fname"]: item["captions"] for item in dataset} == CAPTIONS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no header row"),
        (b"name,text\na,b\n", "no header row with `file_name`"),
        (b"file_name,caption\n", "lists no clips"),
        (b"file_name,caption\nb.WAV,One, two\n", "line 2, has 3 fields"),
        (b'file_name,caption\nb.WAV,"One\nc.wav,Two\n', "line 2: unexpected end of data"),
        (b"file_name,caption\n\n,Text\n", "line 3, has no file name"),
        (b"file_name,caption,caption\nb.WAV,a,b\n", "two columns named 'caption'"),
        (b"PK\x03\x04\x14\0\0\0", "is not UTF-8 text"),
        (
            b"file_name,source,source_id\nb.WAV,youtube,#NAME?\n",
            "line 2: '#NAME.' is not a youtube",
        ),
        (b"file_name,source,source_id\nb.WAV,fresound,1\n", "line 2: .*Is it freesound"),
        (b"file_name,source,source_id\nb.WAV,,12\n", "an id but no source"),
    ],
)
def test_audio_folder_reports_invalid_csv(directory, content, message):
    (directory / "list.csv").write_bytes(content)
    with pytest.raises(DataError, match=message):
        AudioFolder(directory / "list.csv")


def test_audio_folder_keeps_extra_columns_and_reports_missing_file(directory):
    (directory / "list.csv").write_text("file_name,speaker,duration\nb.WAV,007,99\ngone.wav,x,1\n")
    dataset = AudioFolder(directory / "list.csv")
    columns = ["speaker", "csv_duration", "duration"]
    assert dataset[0, columns] == {"speaker": "007", "csv_duration": "99", "duration": 0.5}
    with pytest.raises(AudioError, match=r"gone\.wav is missing"):
        dataset[1]


def test_audio_folder_reads_deleted_directory_from_cache(directory, root):
    cache = embed(directory, root=root, encoder="logmel").folder
    expected = AudioFolder(directory, embeddings=cache)[:, "embedding"]
    shutil.rmtree(directory)
    assert torch.equal(
        torch.cat(AudioFolder(directory, embeddings=cache)[:, "embedding"]), torch.cat(expected)
    )
    with pytest.raises(DataError, match="does not exist"):
        AudioFolder(directory)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_audio_folder_decodes_tables_and_pairs_files(directory, tmp_path, encoding):
    listing, pairs = directory / "list.csv", tmp_path / "pairs.csv"
    listing.write_text("file_name;caption\ndeep/é.flac;Un café\nb.WAV;NA\n", encoding)
    table = Table(listing, encoding=encoding)
    assert AudioFolder(table)[:, "captions"] == [["Un café"], ["NA"]]
    header = "File Name A,file_name_b,corpus_a,subset_a,corpus_b,subset_b"
    pairs.write_text(f"{header}\n deep\\é.flac,x.wav,folder,{directory},clotho,dev\n", encoding)
    assert AudioFolder(table, exclude=Table(pairs, encoding=encoding))[:, "fname"] == ["b.WAV"]


def test_audio_folder_keeps_task_per_caption(directory):
    rows = "b.WAV,One,Two,long\ndeep/é.flac,,,\nb.WAV,Three,, short\n"
    (directory / "list.csv").write_text(f"file_name,caption_1,caption_2,task\n{rows}")
    write_kept_clips(directory / "kept.csv", AudioFolder(directory / "list.csv").table, "")
    for name in ("list.csv", "kept.csv"):
        assert AudioFolder(directory / name)[:, ["captions", "caption_tasks"]] == {
            "captions": [["One", "Two", "Three"], []],
            "caption_tasks": [["long", "long", "short"], []],
        }


def test_audio_folder_decodes_common_formats(tmp_path, ffmpeg):
    ffmpeg_options = {
        "a/007.WAV": "-c:a pcm_u8 -ar 8000",
        "b/007.WAV": "-c:a pcm_s24le -ac 6",
        "b/c/007.wav": "-c:a pcm_s32le -ar 96000",
        "double.Wav": "-c:a pcm_f64le -ar 11025",
        "mu.wav": "-c:a pcm_mulaw -ar 8000",
        "x.FLAC": "-ac 2 -ar 192000",
        "x.MP3": "-ac 2 -ar 22050",
        "x.OGG": "-ac 2",
        "x.M4A": "-ac 2 -ar 48000",
    }
    command = [ffmpeg, "-v", "error", "-f", "lavfi", "-i", "sine=440:d=1"]
    for name, options in ffmpeg_options.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).with_name(f"._{Path(name).name}").write_bytes(b"\0\5\x16\7")
        command += [*options.split(), tmp_path / name]
    subprocess.run(command, check=True)
    dataset = AudioFolder(tmp_path, target_sr=16000, mono=True)
    assert dataset[:, "fname"] == sorted(ffmpeg_options)
    for item in dataset:
        assert item["audio"].shape == (1, pytest.approx(16000, abs=400))
        assert torch.fft.rfft(item["audio"][0], 16000).abs().argmax() == 440


def test_exclude_hashes_same_named_files_once(tmp_path, monkeypatch):
    for number in range(40):
        (tmp_path / f"mine/{number}").mkdir(parents=True)
        (tmp_path / f"mine/{number}/audio.wav").write_bytes(
            make_noise_clip(str(number), 0.01) + bytes(9999)
        )
    shutil.copytree(tmp_path / "mine", tmp_path / "copy")
    sides = f"folder,{tmp_path / 'mine'},clotho,dev"
    rows = "".join(f"{number}/audio.wav,x.wav,{sides}\n" for number in range(1, 40))
    header = "file_name_a,file_name_b,corpus_a,subset_a,corpus_b,subset_b\n"
    (tmp_path / "pairs.csv").write_text(header + rows)
    monkeypatch.setattr(
        matching, "compute_content_hash", hashes := mock.Mock(wraps=compute_content_hash)
    )
    dataset = AudioFolder(tmp_path / "copy", exclude=tmp_path / "pairs.csv")
    assert (dataset[:, "fname"], hashes.call_count) == (["0/audio.wav"], 40 + 39)


@pytest.mark.parametrize("listed_name", ["007.wav", "007", "7"])
def test_missing_file_error_suggests_similar_name(tmp_path, cli, listed_name):
    (tmp_path / "007.WAV").write_bytes(make_noise_clip("007"))
    (tmp_path / "list.csv").write_text(f"file_name\n{listed_name}\n8\n")
    dataset = AudioFolder(tmp_path / "list.csv")
    with pytest.raises(AudioError, match=r"is missing\. Is it '007\.WAV'"):
        dataset[0]
    with pytest.raises(AudioError, match=r"8 is missing\.$"):
        dataset[1]
    assert cli("check", tmp_path / "list.csv").stdout.count("(is it '007.WAV'?)") == 1


def test_audio_folder_orders_numbered_caption_columns(tmp_path):
    (tmp_path / "a.csv").write_text("file_name,Caption #2,caption.1,caption\na.wav,c,b,a\n")
    assert AudioFolder(tmp_path / "a.csv")[:, "captions"] == [["a", "b", "c"]]


def test_audio_folder_takes_table_options(directory, tmp_path):
    path, caption = tmp_path / "list.csv", "\u0414\u043e\u0436\u0434\u044c"
    path.write_text(f"clip,about\nb.WAV,{caption}\n", encoding="cp1251")
    columns = {"file_name": "clip", "caption": "about"}
    dataset = AudioFolder(path, columns=columns, audio_directory=directory, encoding="cp1251")
    assert (dataset[0]["captions"], dataset[0]["audio"].shape) == ([caption], (1, 4000))
    with pytest.raises(ValueError, match="already has table options"):
        AudioFolder(f"{path}::encoding=cp1251", columns=columns)
