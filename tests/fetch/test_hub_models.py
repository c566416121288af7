"""The Hub's own client, against a mirror on loopback."""

import hashlib
import json

import pytest

from aac_datasets.base.errors import DownloadError, UsageError
from aac_datasets.fetch.hub import resolve_model_directory

hub = pytest.importorskip("huggingface_hub")
MODEL, COMMIT = "someone/model", "c0ffee" * 6 + "c0ff"
SETTINGS = {"config.json": b"{}", "vocab.txt": b"a b"}
SHARDS = {"model-1.safetensors": b"one", "model-2.safetensors": b"two"}
INDEX = {
    "model.safetensors.index.json": json.dumps({"weight_map": {s: s for s in SHARDS}}).encode()
}


@pytest.fixture(autouse=True)
def _empty_cache(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)


def publish_model(mirror, files):
    def add(path, body, **headers):
        mirror.add(f"https://huggingface.co/{path}", lambda _: (200, headers, body))

    tree = []
    for name, content in files.items():
        oid = hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
        tree.append({"type": "file", "path": name, "size": len(content), "oid": oid})
        add(f"{MODEL}/resolve/{COMMIT}/{name}", content, ETag=oid, **{"X-Repo-Commit": COMMIT})
    info = {"id": MODEL, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
    for path in ("", "/revision/main"):
        add(f"api/models/{MODEL}{path}", json.dumps(info).encode())
    add(f"api/models/{MODEL}/tree/{COMMIT}", json.dumps(tree).encode())


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize(
    ("expected", "excluded"),
    [
        ({"model.safetensors": b"new"}, {"pytorch_model.bin": b"old", "tf_model.h5": b"other"}),
        ({"model.safetensors": b"new"}, {"model.fp32-1.safetensors": b"variant"}),
        ({"pytorch_model.bin": b"old"}, {"modeling.py": b"code"}),
        (SHARDS | INDEX, {"pytorch_model.bin": b"old"}),
    ],
)
def test_resolve_model_downloads_one_weight_format_once(mirror, expected, excluded):
    publish_model(mirror, SETTINGS | expected | excluded)
    directory = resolve_model_directory(MODEL)
    assert read_files(directory) == SETTINGS | expected
    mirror.requests.clear()
    assert resolve_model_directory(MODEL) == directory
    assert not mirror.requests


def test_resolve_model_completes_interrupted_download(mirror):
    publish_model(mirror, SETTINGS | SHARDS | INDEX)
    mirror.fail("model-2.safetensors", status=403)
    with pytest.raises(DownloadError, match="could not be fetched"):
        resolve_model_directory(MODEL)
    assert read_files(resolve_model_directory(MODEL)) == SETTINGS | SHARDS | INDEX


def test_resolve_model_adds_missing_preprocessor(mirror):
    files = SETTINGS | {"model.safetensors": b"new"}
    publish_model(mirror, files)
    endpoint = f"{mirror.url}/huggingface.co"
    hub.snapshot_download(MODEL, ignore_patterns="vocab.txt", endpoint=endpoint, token=False)
    assert read_files(resolve_model_directory(MODEL)) == files


def test_resolve_model_downloads_weights_only_on_request(mirror):
    files = SETTINGS | {"model.safetensors": b"new"}
    publish_model(mirror, files)
    mirror.fail("vocab.txt", status=403)
    with pytest.raises(DownloadError, match="could not be fetched"):
        resolve_model_directory(MODEL, weights=False)
    assert read_files(resolve_model_directory(MODEL, weights=False)) == SETTINGS
    mirror.requests.clear()
    resolve_model_directory(MODEL, weights=False)
    assert not mirror.requests
    assert read_files(resolve_model_directory(MODEL)) == files


def test_resolve_model_sends_no_token_to_mirror(mirror, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    publish_model(mirror, SETTINGS | {"model.safetensors": b"new"})
    resolve_model_directory(MODEL)
    assert mirror.requests
    assert "hf_made_up" not in str(mirror.requests)


def test_resolve_model_reports_unknown_id_and_missing_weights(mirror):
    with pytest.raises(DownloadError, match=r"'someone/model' could not be fetched.*Check the id"):
        resolve_model_directory(MODEL)
    publish_model(mirror, SETTINGS)
    with pytest.raises(DownloadError, match="with PyTorch weights"):
        resolve_model_directory(MODEL)


@pytest.mark.parametrize("name", ["", "./absent", "/absent/directory", "a b"])
def test_resolve_model_rejects_missing_directory_without_request(mirror, name, tmp_path):
    with pytest.raises(UsageError, match="neither a directory nor"):
        resolve_model_directory(name)
    assert resolve_model_directory(str(tmp_path)) == tmp_path
    assert not mirror.requests


def test_resolve_model_reads_hf_endpoint_at_call_time(mirror, monkeypatch):
    files = SETTINGS | {"model.safetensors": b"new"}
    publish_model(mirror, files)
    monkeypatch.delenv("AAC_DATASETS_MIRROR")
    monkeypatch.setenv("HF_ENDPOINT", f"{mirror.url}/huggingface.co")
    assert read_files(resolve_model_directory(MODEL)) == files
