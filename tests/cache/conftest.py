import pytest

from aac_datasets.base.files import compute_content_hash
from tests.cache.clips import run_embed, write_audio_directory


@pytest.fixture
def audio(tmp_path):
    return write_audio_directory(tmp_path / "my audio")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "cache [1]"


@pytest.fixture
def filled_cache(audio, out):
    assert run_embed(audio, out) == (4, 0, 0)
    return out


@pytest.fixture
def hashed_paths(monkeypatch):
    """The audio files that get hashed."""
    paths = []
    monkeypatch.setattr(
        "aac_datasets.cache.index.compute_content_hash",
        lambda path: paths.append(path) or compute_content_hash(path),
    )
    return paths


@pytest.fixture
def one_shard_per_clip(monkeypatch):
    monkeypatch.setattr("aac_datasets.cache.writer.SHARD_BYTES", 1)
