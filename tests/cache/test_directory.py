"""A cache with an unfinished job is rejected on opening, with or without the audio."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from aac_datasets import AudioCaps, AudioFolder, Clotho
from aac_datasets.base.errors import MissingDataError
from aac_datasets.cache import embed, ensure_embedded
from tests.cache.clips import CLIPS, read_stored_keys, run_embed, write_clip


@pytest.fixture
def audiocaps(publish, root):
    """A directory with five of the six clips: one video is unavailable."""
    published = publish.audiocaps(videos=[f"video{number:06}" for number in range(6)])
    AudioCaps(root, "val", download=True, download_audio=False)
    (directory := root / "AUDIOCAPS/audio_32000Hz/val").mkdir(parents=True, exist_ok=True)
    for name, content in list(published.audio.items())[1:]:
        (directory / name).write_bytes(content)
    return directory


def embed_partition(root, part):
    return embed("audiocaps:val", root=root, encoder="logmel", shard=(part, 2)).folder


def test_incomplete_cache_error_counts_clips_and_suggests_repair(publish, root, cli):
    publish.clotho("dev")
    Clotho(root, "dev", download=True)
    out = embed("clotho:dev", root=root, encoder="logmel", shard=(0, 2)).folder
    with pytest.raises(MissingDataError, match="incomplete: it lacks 2 of the 4") as caught:
        Clotho(root, "dev", embeddings=out)
    result = cli(*shlex.split(str(caught.value).partition("aac-datasets ")[2]))
    assert "2 embedded, 2 already cached" in result.stdout
    assert len(Clotho(root, "dev", embeddings=out)[:, "embedding"]) == 4
    assert not list(out.glob("pending/*"))


def test_pending_list_rejects_corpus_with_optional_audio(audiocaps, root):
    out = embed_partition(root, 0)
    moved = audiocaps.rename(root / "away")
    with pytest.raises(MissingDataError, match=r"incomplete.*aac-datasets embed audiocaps:val"):
        AudioCaps(root, "val", embeddings=out)
    embed_partition(root, 0)  # without the audio, this must not clear the pending list
    with pytest.raises(MissingDataError, match="incomplete"):
        ensure_embedded("audiocaps:val", encoder="logmel", root=root)
    moved.rename(audiocaps)
    embed_partition(root, 1)
    shutil.rmtree(audiocaps)
    assert len(AudioCaps(root, "val", embeddings=out)) == 5


def test_pending_list_error_names_file_to_delete(audiocaps, root):
    out = embed_partition(root, 0)
    shutil.rmtree(audiocaps)
    with pytest.raises(MissingDataError) as caught:
        AudioCaps(root, "val", embeddings=out)
    Path(re.search("delete (.*).$", str(caught.value))[1]).unlink()
    assert len(AudioCaps(root, "val", embeddings=out)) == 3


def test_pending_list_ignores_skipped_clip(audiocaps, root):
    next(audiocaps.iterdir()).write_bytes(b"")
    out = embed_partition(root, 0)
    embed_partition(root, 1)
    assert not list(out.glob("pending/*"))
    shutil.rmtree(audiocaps)
    assert len(AudioCaps(root, "val", embeddings=out)) == 4


def test_pending_list_rejects_directory_without_audio(audio, out):
    run_embed(audio, out, shard=(0, 2))
    shutil.rmtree(audio)
    with pytest.raises(MissingDataError, match=f"lacks . of the {len(CLIPS)} clips"):
        AudioFolder(audio, embeddings=out)


def test_pending_list_ignores_clips_deleted_before_rerun(audio, out):
    embedded = run_embed(audio, out, shard=(0, 2))[0]
    kept = set(AudioFolder(audio)[:, "key"]) - set(read_stored_keys(out))
    for key in kept:
        (audio / key.removeprefix("folder/")).unlink()
    run_embed(audio, out)
    shutil.rmtree(audio)
    assert len(AudioFolder(audio, embeddings=out)) == embedded


def test_pending_list_ignores_other_audio_root(audio, filled_cache, tmp_path):
    for name in ("b.wav", "c.wav"):
        write_clip(tmp_path / "other" / name)
    run_embed(tmp_path / "other", filled_cache, shard=(0, 2))
    assert len(AudioFolder(audio, embeddings=filled_cache)[:, "embedding"]) == len(CLIPS)
