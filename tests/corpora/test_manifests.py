from pathlib import Path

import pytest

from aac_datasets.base.errors import UsageError
from aac_datasets.base.manifests import RemoteFile, load_manifest
from aac_datasets.corpora import CORPORA, AudioLayout, Split

SPLITS = [
    Split(corpus.name, subset, version, Path(), AudioLayout(with_tags=True))
    for corpus in CORPORA.values()
    for version in corpus.versions
    for subset in corpus.list_subsets(version)
]


def test_manifests_list_each_file_once():
    for split in SPLITS:
        files = split.list_metadata_files() + split.list_archive_files()
        assert len({file.path for file in files}) == len(files) > 0
        assert all(file.remote.url.startswith("https://") for file in files)
        needs_archive = bool(split.audio_directory) and not split.has_layout_options
        assert bool(split.list_archive_files()) == needs_archive
        # No checksum is known for the archives of GRID's later speakers.
        if int(split.subset_manifest.get("speaker", "s0")[1:]) <= 10:
            assert all(file.remote.checksum for file in files if "zenodo" in file.remote.url)


def test_load_manifest_rejects_invalid_toml_and_checksum(tmp_path, monkeypatch):
    (tmp_path / "clotho.toml").write_text("name = ")
    monkeypatch.setenv("AAC_DATASETS_MANIFESTS", str(tmp_path))
    assert load_manifest("macs")["name"] == "MACS"
    with pytest.raises(UsageError, match=r"clotho\.toml is not valid"):
        load_manifest("clotho")
    with pytest.raises(UsageError, match="md5:<32 hex digits>"):
        RemoteFile.from_entry({"url": "https://x", "checksum": "abc"})


def test_remote_file_rejects_quoted_size():
    with pytest.raises(UsageError, match="without quotes"):
        RemoteFile.from_entry({"url": "https://host.invalid/a", "size": "12"})
