import json
import os
import pickle
from pathlib import Path

import pytest

from aac_datasets import WavCaps
from aac_datasets.base.errors import DataError


def write_listing(root, caption, count=12_000, **fields):
    path = root / "WavCaps/json_files/FreeSound/fsd_final.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    entry = {"caption": caption, "duration": 1, "description": "x" * 50} | fields
    path.write_text(json.dumps({"data": [{"id": str(n)} | entry for n in range(count)]}))
    return path


def open_listing(root):
    return WavCaps(root, "freesound", download_audio=False)


def list_cached_tables():
    return list(Path(os.environ["AAC_DATASETS_CACHE_DIR"]).rglob("*.arrow"))


def test_table_cache_pickles_large_table_by_path(root):
    path = write_listing(root, "Rain.")
    pickled = pickle.dumps(open_listing(root))
    assert len(pickled) < path.stat().st_size / 20
    assert pickle.loads(pickled)[11_999, ["id", "captions"]] == {
        "id": "11999",
        "captions": ["Rain."],
    }


def test_table_cache_detects_edit_with_same_size_and_mtime(root):
    before = write_listing(root, "Rain.").stat()
    running_job = pickle.dumps(open_listing(root))
    os.utime(write_listing(root, "Wind."), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert open_listing(root)[0, "captions"] == ["Wind."]
    assert pickle.loads(running_job)[0, "captions"] == ["Rain."]
    for cached_table in list_cached_tables():
        os.utime(cached_table, (0, 0))
    write_listing(root, "Snow.")
    assert (len(open_listing(root)), len(list_cached_tables())) == (12_000, 1)


def test_table_cache_tolerates_damaged_or_unwritable_file(root, monkeypatch):
    path = write_listing(root, "Rain.")
    open_listing(root)
    (cached_table,) = list_cached_tables()
    cached_table.unlink()
    cached_table.write_bytes(b"ARROW1 cut")
    assert len(open_listing(root)) == 12_000
    monkeypatch.setenv("AAC_DATASETS_CACHE_DIR", str(path))  # a file, so mkdir fails
    assert len(open_listing(root)) == 12_000


def test_wavcaps_converts_non_string_text(root):
    write_listing(root, "Rain \ud83d", 1, author=7, description=float("nan"), tags=["a", 5])
    assert open_listing(root)[0, ["captions", "author", "description", "tags"]] == {
        "captions": ["Rain \ufffd"],
        "author": "7",
        "description": "",
        "tags": ["a", "5"],
    }


def test_wavcaps_rejects_name_outside_directory(root):
    write_listing(root, "Rain.", 1, id="../../x")
    with pytest.raises(DataError, match="not a plain file name"):
        open_listing(root)
