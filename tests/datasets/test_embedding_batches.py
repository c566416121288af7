"""Reading embeddings directly into a padded batch must not change any result."""

import gc
import shlex

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from aac_datasets import AudioCaps, AudioFolder
from aac_datasets.cache import reader
from aac_datasets.utils.collate import AdvancedCollate
from tests.cache.clips import (
    assert_frames_close,
    compute_embeddings,
    run_embed,
    write_audio_directory,
)
from tests.support.archives import make_noise_clip

CHANGES = {
    "none": lambda items: items,
    "reordered": lambda items: items[::-1],
    "fewer": lambda items: items[:2],
    "cropped": lambda items: [{"embedding": item["embedding"][:2]} for item in items],
}


@pytest.fixture
def dataset(tmp_path):
    run_embed(write_audio_directory(tmp_path / "audio"), tmp_path / "cache")
    return AudioFolder(tmp_path / "audio", embeddings=tmp_path / "cache")


@pytest.mark.parametrize("fill", [0.0, -1.0])
@pytest.mark.parametrize("change", CHANGES)
def test_advanced_collate_reuses_only_unchanged_batch(dataset, change, fill):
    items = CHANGES[change](dataset.__getitems__([0, 1, 2, 3]))
    clips = [item["embedding"] for item in items]
    batch = AdvancedCollate({"embedding": fill})(items)
    assert torch.equal(batch["embedding"], pad_sequence(clips, True, fill))
    assert batch["embedding_lengths"].tolist() == list(map(len, clips))
    is_reused = batch["embedding"].data_ptr() == clips[0].data_ptr()
    assert is_reused == ((change, fill) == ("none", 0))


def test_workers_read_into_shared_memory(dataset):
    (batch,) = DataLoader(dataset, 4, num_workers=1, collate_fn=AdvancedCollate({"embedding": 0}))
    assert_frames_close(batch["embedding"], pad_sequence(compute_embeddings(dataset.path), True))


def test_embedding_owns_its_storage_outside_loader(dataset):
    for frames in dataset[:, "embedding"]:
        assert frames.untyped_storage().nbytes() == frames.nbytes


def test_memory_maps_stay_within_descriptor_budget(dataset, tmp_path, monkeypatch):
    gc.collect()
    before, expected = len(reader._OPEN_MAPS), dataset[0, "embedding"]
    monkeypatch.setattr(reader.os, "sysconf", lambda name: 8 * (before + 2))
    datasets = [AudioFolder(dataset.path, embeddings=tmp_path / "cache") for _ in range(5)]
    assert all(torch.equal(each[0, "embedding"], expected) for each in datasets * 2)
    assert len(reader._OPEN_MAPS) == before + 2


def test_suggested_embed_command_covers_dataset(dataset, publish, root, cli, tmp_path):
    cache, published = tmp_path / "cache", publish.audiocaps()
    AudioCaps(root, "val", download=True, download_audio=False)
    with pytest.raises(RuntimeError, match="holds no clip of audiocaps:val"):
        AudioCaps(root, "val", embeddings=cache)
    for rate in (16000, 32000):
        (directory := root / f"AUDIOCAPS/audio_{rate}Hz/val").mkdir(parents=True)
        for index, name in enumerate(published.audio):
            (directory / name).write_bytes(make_noise_clip(name, 1 + index, rate, format="FLAC"))
    options = {"sr": 16000, "max_duration": 2, "embeddings": cache}
    with pytest.raises(RuntimeError) as caught:
        AudioCaps(root, "val", **options)[0]
    assert (
        "2 embedded" in cli(*shlex.split(str(caught.value).partition(": aac-datasets")[2])).stdout
    )
    assert len(AudioCaps(root, "val", **options)[:, "embedding"]) == 2
