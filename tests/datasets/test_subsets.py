import pickle
import shutil
from functools import partial

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch

from aac_datasets import AudioFolder, Clotho, audio
from aac_datasets.base.errors import UsageError
from aac_datasets.cache import embed
from tests.support.caption_corpus import write_clips


@pytest.fixture(scope="module")
def table_path(tmp_path_factory):
    return write_clips(tmp_path_factory.mktemp("tones") / "tones.csv", 8, ("plain", "wordy"))


@pytest.fixture(scope="module")
def cache_directory(table_path):
    return embed(table_path, encoder="logmel", out=table_path.parent / "cache").folder


def get_label(labels, _dataset, row):
    return labels[row]


def crop_audio(dataset, row):
    samples, _ = soundfile.read(dataset[row, "fpath"], frames=dataset[row, "num_frames"] // 2)
    return torch.from_numpy(samples)[None]


@pytest.mark.parametrize(
    "indices",
    [
        [5, 7],
        [-3, -1],
        slice(5, None, 2),
        torch.tensor([5, 7]),
        np.isin(range(8), [5, 7]),
        pd.Series(range(8)).isin([5, 7]),
    ],
)
def test_select_accepts_index_types(table_path, indices):
    subset = AudioFolder(table_path).select(indices)
    assert type(subset) is AudioFolder
    assert subset[:, "fname"] == subset.raw_data["fname"] == ["tones-5.wav", "tones-7.wav"]
    assert (subset[:, "index"], str(subset.coverage)) == ([0, 1], "2 of 2")


def test_select_rejects_invalid_indices(table_path):
    dataset = AudioFolder(table_path)
    for indices, error in ((3, TypeError), ([8], IndexError), ([True], IndexError)):
        with pytest.raises(error):
            dataset.select(indices)
    assert list(dataset.select([])) == []


@pytest.mark.parametrize("flat_captions", [False, True])
def test_select_keeps_items_through_pickling(table_path, cache_directory, flat_captions):
    dataset = AudioFolder(table_path, dict, embeddings=cache_directory, flat_captions=flat_captions)
    dataset.add_raw_column("weight", range(len(dataset)))
    dataset.add_online_column("label", partial(get_label, list("abcdefghijklmnop")))
    dataset.column_names = ["fname", "captions", "caption_tasks", "embedding", "weight", "label"]
    subset = pickle.loads(pickle.dumps(dataset.select([7, 0, 2, 6, 7]).select([4, 3, 1, 0])))
    assert subset.transform is dict
    for item, row in zip(subset.__getitems__([0, 1, 2, 3]), (7, 6, 0, 7), strict=True):
        expected = dataset[row]
        assert torch.equal(item.pop("embedding"), expected.pop("embedding"))
        assert item == expected


def test_select_keeps_replaced_audio_and_leaves_original(table_path):
    dataset = AudioFolder(table_path)
    frame_count = dataset[3, "num_frames"]
    dataset.add_online_column("audio", crop_audio, allow_replace=True)
    subset = dataset.select([3])
    assert subset[0, "num_frames"] == frame_count // 2
    subset.remove_column("captions")
    assert "captions" in dataset.column_names


def test_filter_on_metadata_decodes_no_audio(table_path, monkeypatch):
    dataset = AudioFolder(table_path, transform=len)
    expected = [item for item in dataset[:, "duration"] if item > 0.8]
    monkeypatch.setattr(audio, "read_audio", None)
    assert len(dataset.filter(lambda item: "low" in item["captions"][0])) == 4
    assert dataset.filter(lambda item: item["duration"] > 0.8)[:, "duration"] == expected
    with pytest.raises(UsageError, match="caption"):
        dataset.filter(lambda item: item["caption"])


def test_select_keeps_corpus_class_and_hashes_its_clips(publish, root):
    publish.clotho()
    dataset = Clotho(root, download=True)
    subset = dataset.select([2, 0])
    assert (type(subset), subset.subset) == (Clotho, "dev")
    assert dataset.clip_list_hash != subset.clip_list_hash == dataset.select([0, 2]).clip_list_hash
    assert torch.equal(subset[0, "audio"], dataset[2, "audio"])


def test_embedding_length_reads_no_frames(table_path, cache_directory, monkeypatch):
    dataset = AudioFolder(table_path, embeddings=cache_directory).select([4, 1])
    expected = list(map(len, dataset[:, "embedding"]))
    monkeypatch.setattr("aac_datasets.cache.ClipEmbeddings._read_rows", None)
    assert dataset[:, "embedding_length"] == expected
    assert not AudioFolder(table_path).has_column("embedding_length")


def test_find_rows_matches_names_and_segments(table_path):
    dataset = AudioFolder(table_path)
    assert dataset.find_rows(["tones-3.wav", "tones-1", table_path.parent / "tones-2.wav"]) == [
        3,
        1,
        2,
    ]
    assert dataset.select([6, 3]).get_by_name("tones-3.wav", "index") == 1
    with pytest.raises(UsageError, match="not among"):
        dataset.select([6]).find_rows("tones-3.wav")
    frame = pd.DataFrame({"file_name": "tones-0.wav", "start": [0, 0.2], "end": [0.2, 0.3]})
    segments = AudioFolder(frame, audio_directory=table_path.parent).select([1, 0])
    assert segments.get_by_name("tones-0.wav#t=0.2,0.3")["audio"].shape == (1, 3200)
    with pytest.raises(UsageError, match="2 rows"):
        segments.get_by_name("tones-0.wav")


@pytest.fixture
def related_clips(tmp_path):
    """A table of 12 clips in the 8 groups that its column `group` gives."""
    write_clips(tmp_path / "t.csv", 9)
    shutil.copy(tmp_path / "t-0.wav", tmp_path / "copy.wav")
    soundfile.write(tmp_path / "t-1.flac", *soundfile.read(tmp_path / "t-1.wav", dtype="int16"))
    names = [*(f"t-{n}.wav" for n in range(8)), "copy.wav", "t-1.flac", "t-2.wav", "t-8.wav"]
    frame = pd.DataFrame({"file_name": names, "group": [*range(8), 0, 1, 2, 3], "caption": "a"})
    frame.loc[[2, 10], ["start", "end"]] = [[0, 0.2], [0.2, 0.4]]
    frame.loc[[3, 11], ["source", "source_id"]] = ["freesound", "7"]
    return AudioFolder(frame, audio_directory=tmp_path)


def test_split_by_source_separates_groups(related_clips):
    held_out_groups = set()
    for seed in range(8):
        train, val = related_clips.split_by_source(0.4, seed)
        assert not set(train[:, "group"]) & set(val[:, "group"])
        assert (len(train) + len(val), abs(len(val) - 5) <= 1) == (12, True)
        _, reversed_val = related_clips.select(slice(None, None, -1)).split_by_source(0.4, seed)
        assert reversed_val[:, "key"] == val[::-1, "key"]
        held_out_groups.add(frozenset(val[:, "group"]))
    assert len(held_out_groups) > 4


def test_split_into_folds_holds_out_each_group_once(related_clips):
    folds = related_clips.split_into_folds(3)
    assert [(len(train), len(val)) for train, val in folds] == [(8, 4)] * 3
    assert sorted(g for _, val in folds for g in set(val[:, "group"])) == list("01234567")


def test_split_by_source_rejects_impossible_requests(related_clips):
    with pytest.raises(UsageError, match="1 distinct recordings"):
        related_clips.select([0, 8]).split_by_source()
    with pytest.raises(UsageError, match="fraction is 10"):
        related_clips.split_by_source(10)
    with pytest.raises(UsageError, match="make 9 folds"):
        related_clips.split_into_folds(9)
