"""Reading Flickr8k and LibriSpeech, and downloading LibriSpeech from a loopback mirror."""

import shutil
import subprocess
import sys

import pytest

from aac_datasets.base.errors import DataError, DownloadError, UsageError
from aac_datasets.speech.transcription import download_librispeech, read_speech
from tests.support.corpora import snapshot_mtimes
from tests.support.librispeech import publish_librispeech

CLIP = "LibriSpeech/dev-clean/84/121/84-121-0001.flac"


@pytest.fixture
def flickr_directory(root):
    files = {
        "flickr_audio/wav2capt.txt": "b_0.wav b.jpg #0\na_1.wav a.jpg #1\na_0.wav a.jpg #0\n",
        "flickr_audio/wav2spk.txt": "a_0.wav 7\na_1.wav 9\nb_0.wav 7\n",
        "Flickr8k.token.txt": "a.jpg#0\tA dog .\r\na.jpg#1\tTwo dogs .\r\nb.jpg#0\tA cat .\r\n",
        "Flickr_8k.trainImages.txt": "a.jpg\n",
        "Flickr_8k.testImages.txt": "b.jpg\n",
    }
    for name, text in files.items():
        (root / "Flickr8k" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "Flickr8k" / name).write_text(text)
    return root / "Flickr8k"


def test_read_speech_joins_flickr8k_audio_text_and_splits(flickr_directory, root):
    table = read_speech("flickr8k:train", root=root)
    assert table.get_audio_paths() == [
        f"{flickr_directory}/flickr_audio/wavs/a_{n}.wav" for n in (0, 1)
    ]
    assert table.values("captions") == [["A dog ."], ["Two dogs ."]]
    assert table.values("speaker") == ["7", "9"]
    assert read_speech("flickr8k:test", root=flickr_directory).values("fname") == ["b_0.wav"]
    with pytest.raises(DataError, match=r"Flickr_8k\.devImages\.txt is missing"):
        read_speech("flickr8k:dev", root=root)


@pytest.mark.parametrize("name", ["Flickr8k.token.txt", "flickr_audio/wav2capt.txt"])
def test_read_speech_rejects_incomplete_flickr8k(flickr_directory, root, name):
    (flickr_directory / name).write_text((flickr_directory / name).read_text().partition("\n")[0])
    with pytest.raises(DataError, match=r"lacks 'a\.jpg"):
        read_speech("flickr8k:train", root=root)


@pytest.fixture
def archive(publish):
    return publish_librispeech(publish, "dev-clean")


def test_read_speech_parses_corpus_spec_as_other_commands_do(root, archive):
    counts = download_librispeech("dev-clean", root=root)
    assert len(read_speech(" LibriSpeech:Dev-Clean ", root=root)) == counts["dev-clean"]
    with pytest.raises(UsageError, match="v9"):
        read_speech("librispeech@v9:dev-clean", root=root)


def test_read_speech_reads_real_librispeech_layout(shared, caplog):
    root = shared / "data" / "librispeech"
    assert len(read_speech("librispeech:train-clean-5", root=root)) == 44
    table = read_speech("LibriSpeech:test-clean", root=root)
    assert table.values("captions")[2] == ["he could wait no longer"]
    assert (
        table.get_audio_path(2)
        == f"{root}/LibriSpeech/test-clean/1089/134691/1089-134691-0000.flac"
    )
    assert table.values("speaker") == ["1089"] * 4
    assert "lacks 85 chapters" in caplog.text


def test_download_runs_once_and_removes_archive(archive, cli, root, mirror):
    result = cli("speech", "transcription", "download", "--root", root, "dev-clean")
    assert result.stdout == "librispeech:dev-clean: 4 utterances.\n"
    assert sorted(path.name for path in root.iterdir()) == [".locks", "LibriSpeech"]
    assert (root / "LibriSpeech" / "LICENSE.TXT").read_text() == "CC BY 4.0\n"
    before, request_count = snapshot_mtimes(root), len(mirror.requests)
    assert download_librispeech("dev-clean", root=root) == {"dev-clean": 4}
    assert (snapshot_mtimes(root), len(mirror.requests)) == (before, request_count)


def test_download_resumes_and_discards_corrupt_archive(archive, root, mirror):
    mirror.fail("dev-clean", corrupt=True)
    with pytest.raises(DownloadError, match="wrong checksum"):
        download_librispeech("dev-clean", root=root)
    assert not (root / "LibriSpeech").exists()
    mirror.fail("dev-clean", cut_after=len(archive) // 2)
    assert download_librispeech("dev-clean", root=root) == {"dev-clean": 4}


@pytest.mark.parametrize("fault", ["clip", "chapter", "truncated clip", "truncated text"])
def test_download_repairs_damaged_subset(archive, root, fault):
    download_librispeech("dev-clean", root=root)
    clip, text = root / CLIP, (root / CLIP).with_name("84-121.trans.txt")
    original = clip.read_bytes(), text.read_bytes()
    (user_file := root / "LibriSpeech" / "dev-clean" / "notes.txt").write_text("mine")
    {
        "clip": clip.unlink,
        "chapter": lambda: shutil.rmtree(clip.parent),
        "truncated clip": lambda: clip.write_bytes(original[0][:-200]),
        "truncated text": lambda: text.write_bytes(original[1].splitlines()[0]),
    }[fault]()
    if fault in ("clip", "truncated text"):
        with pytest.raises(
            DataError, match=r"84-121-0001\.flac.*aac-datasets-download .*librispeech"
        ):
            read_speech("librispeech:dev-clean", root=root)
    download_librispeech("dev-clean", root=root)
    assert (clip.read_bytes(), text.read_bytes(), user_file.read_text()) == (*original, "mine")


def test_download_uses_and_keeps_local_archive(archive, root, mirror):
    root.mkdir()
    (root / "dev-clean.tar.gz").write_bytes(archive)
    assert download_librispeech("dev-clean", root=root) == {"dev-clean": 4}
    assert not mirror.requests
    assert (root / "dev-clean.tar.gz").read_bytes() == archive


def test_download_completes_subsets_with_different_chapter_tables(archive, publish, root, mirror):
    publish_librispeech(publish, "dev-clean-2")
    download_librispeech("dev-clean", "dev-clean-2", root=root)
    request_count = len(mirror.requests)
    download_librispeech("dev-clean", "dev-clean-2", root=root)
    assert len(mirror.requests) == request_count


def test_download_extracts_no_member_outside_subset(publish, root, tmp_path):
    publish_librispeech(publish, "dev-clean", {"../../../../out": b"x", f"{tmp_path}/out": b"x"})
    download_librispeech("dev-clean", root=root)
    assert not list(tmp_path.rglob("out"))


def test_download_lists_valid_subsets(root):
    with pytest.raises(UsageError, match="train-other-500"):
        download_librispeech("dev", root=root)


def test_download_imports_no_torch():
    script = "from aac_datasets.speech.transcription import download_librispeech; import sys;"
    subprocess.run([sys.executable, "-c", f"{script} sys.exit('torch' in sys.modules)"], check=True)
