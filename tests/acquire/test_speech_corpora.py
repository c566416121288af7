"""LibriSpeech and Flickr8k through the commands that every corpus takes."""

import json
import shutil

import pytest

from aac_datasets.base.manifests import load_manifest
from aac_datasets.selection import parse_spec, read_selection
from aac_datasets.speech.transcription import download_librispeech, read_speech
from tests.support.archives import make_noise_clip, make_tar, make_zip
from tests.support.corpora import snapshot_mtimes
from tests.support.librispeech import publish_librispeech

CHAPTER = "LibriSpeech/dev-clean/84/121"
CLIP_PATHS = {
    "librispeech:dev-clean": f"{CHAPTER}/84-121-0000.flac",
    "flickr8k:test": "Flickr8k/flickr_audio/wavs/test_0.wav",
}
FIRST_KEYS = {
    "librispeech:dev-clean": f"librispeech/{CHAPTER}/84-121-0000.flac",
    "flickr8k:test": "flickr8k/flickr_audio/wavs/test_0.wav",
}


def publish_flickr8k(publisher):
    """Publish one image for each subset, with four spoken captions."""
    subsets = ("train", "dev", "test")
    clips = {f"{name}_{n}.wav": (f"{name}.jpg", n) for name in subsets for n in range(4)}
    members = {f"wavs/{wav}": make_noise_clip(wav, 1, 16_000) for wav in clips}
    members["wav2capt.txt"] = "".join(f"{w} {i} #{n}\n" for w, (i, n) in clips.items()).encode()
    members["wav2spk.txt"] = "".join(f"{wav} 7\n" for wav in clips).encode()
    archive = make_tar({f"flickr_audio/{name}": content for name, content in members.items()})
    publisher.file("flickr8k", "flickr_audio.tar.gz", archive)
    texts = {f"Flickr_8k.{name}Images.txt": f"{name}.jpg\n" for name in subsets}
    texts["Flickr8k.token.txt"] = "".join(f"{i}#{n}\tDog {n} .\n" for i, n in clips.values())
    publisher.file("flickr8k", ".txt", make_zip(texts))


@pytest.fixture(params=CLIP_PATHS)
def spec(request, publish):
    publish_flickr8k(publish)
    publish_librispeech(publish, "dev-clean")
    return request.param


def test_download_completes_corpus_once(spec, cli, root, mirror):
    assert ".tar.gz" in cli("download", "--root", root, spec, "--dry-run").stdout
    assert not root.exists()
    assert cli("download", "--root", root, spec).stdout == f"{spec}: 4 of 4 clips\n"
    table = read_selection(parse_spec(spec, root))
    assert (table.value("key", 0), table.get_audio_path(0)) == (
        FIRST_KEYS[spec],
        str(root / CLIP_PATHS[spec]),
    )
    assert read_speech(spec, root=root).values("key") == table.values("key")
    before = snapshot_mtimes(root)
    mirror.requests.clear()
    assert cli("download", "--root", root, spec).returncode == 0
    assert (mirror.requests, snapshot_mtimes(root)) == ([], before)


def test_embed_overlap_and_report_take_speech_corpus(spec, cli, root, tmp_path):
    cli("download", "--root", root, spec)
    result = cli("embed", "--root", root, spec, "--encoder", "logmel")
    assert result.returncode == 0, result.stderr
    (tmp_path / "own").mkdir()
    copy = shutil.copy(root / CLIP_PATHS[spec], tmp_path / "own")
    pairs = tmp_path / "pairs.csv"
    result = cli("overlap", "--root", root, spec, tmp_path / "own", "--by", "audio", "--out", pairs)
    assert result.returncode == 0, result.stderr
    (pair,) = pairs.read_text().splitlines()[1:]
    assert pair.count(copy.rpartition("/")[2]) == 2
    result = cli("download", "--root", root, spec, "--exclude", pairs)
    assert result.stdout == f"{spec}: 3 of 3 clips\n"
    result = cli("report", "--root", root, spec, "--out", tmp_path / "page.html")
    assert result.returncode == 0, result.stderr
    assert copy.rpartition("/")[2] in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize("fault", ["missing clip", "truncated clip", "missing listing"])
def test_check_names_and_repairs_fault(spec, cli, root, fault):
    cli("download", "--root", root, spec, "--clean-archives")
    assert f"{spec}: 4 of 4 clips" in cli("check", "--root", root).stdout
    path = root / CLIP_PATHS[spec]
    if fault == "missing listing":
        path = min([*root.rglob("*.trans.txt"), *root.rglob("wav2capt.txt")])
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2]) if fault == "truncated clip" else path.unlink()
    result = cli("check", "--root", root, "--json")
    assert result.returncode == 1
    (problem,) = json.loads(result.stdout)["subsets"][0]["problems"]
    assert str(path) in problem["detail"]
    assert cli("check", "--root", root, "--repair").returncode == 0
    assert path.read_bytes() == content


def test_check_names_and_repairs_absent_chapter(publish, cli, root):
    publish_librispeech(publish, "dev-clean")
    download_librispeech("dev-clean", root=root)
    shutil.rmtree(root / CHAPTER)
    assert f"missing: {root / CHAPTER}" in cli("check", "--root", root).stdout
    assert "4 of 4 clips" in cli("check", "--root", root, "--repair").stdout


def test_download_fetches_shared_archive_once(publish, cli, root, mirror):
    publish_flickr8k(publish)
    assert cli("download", "--root", root, "flickr8k").stdout.count("4 of 4 clips") == 3
    assert len(mirror.get_requests("flickr_audio.tar.gz")) == 1
    own_root = read_selection(parse_spec("flickr8k:test", root / "Flickr8k"))
    assert own_root.value("key", 0) == FIRST_KEYS["flickr8k:test"]
    assert own_root.get_audio_path(0) == str(root / CLIP_PATHS["flickr8k:test"])


def test_manifest_of_subset_urls_takes_packaged_layout(publish, root):
    publish_librispeech(publish, "dev-clean")
    entry = load_manifest("librispeech")["subsets"]["dev-clean"]
    lines = ["[subsets.dev-clean]", *(f'{key} = "{value}"' for key, value in entry.items())]
    (publish.manifests / "librispeech.toml").write_text("\n".join(lines))
    assert download_librispeech("dev-clean", root=root) == {"dev-clean": 4}


def test_parse_spec_prefers_existing_directory_to_bare_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert parse_spec("LibriSpeech", tmp_path).splits
    (tmp_path / "LibriSpeech").mkdir()
    assert parse_spec("LibriSpeech", tmp_path).path.name == "LibriSpeech"
    assert parse_spec("LibriSpeech:dev-clean", tmp_path).splits


@pytest.mark.parametrize("corpus_root", [".", "Flickr8k"])
def test_dry_run_omits_extracted_archive_if_only_text_is_missing(publish, cli, root, corpus_root):
    publish_flickr8k(publish)
    cli("download", "--root", root, "flickr8k", "--clean-archives")
    (root / "Flickr8k/Flickr8k.token.txt").unlink()
    before = snapshot_mtimes(root)
    args = ("download", "--root", root / corpus_root, "flickr8k", "--dry-run", "--json")
    result = json.loads(cli(*args).stdout)
    assert [file["name"] for file in result["plan"]["files"]] == ["Flickr8k.token.txt"]
    assert result["subsets"]["flickr8k:test"] == {"present": 4, "expected": 4}
    assert snapshot_mtimes(root) == before

    (root / CLIP_PATHS["flickr8k:test"]).unlink()
    assert "flickr_audio.tar.gz" in cli(*args).stdout
