"""Indexing and columns, which all datasets share."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import aac_datasets
from aac_datasets import MACS, AudioCaps, Clotho
from aac_datasets.base.errors import AudioError
from aac_datasets.utils.collate import BasicCollate
from tests.support.archives import decode_samples, make_noise_clip
from tests.support.corpora import UNUSUAL_NAMES


@pytest.fixture
def dataset(publish, root):
    publish.clotho()
    return Clotho(root, "dev", True)


@pytest.mark.parametrize(
    ("index", "rows"),
    [
        (slice(1, None, 2), [1, 3]),
        (None, [0, 1, 2, 3]),
        ([3, -4, 3], [3, 0, 3]),
        ((1, 2), [1, 2]),
        (range(2), [0, 1]),
        ([], []),
        (np.array([2, 1]), [2, 1]),
        (np.array([], dtype=int), []),
        (torch.tensor([2, 1]), [2, 1]),
        ([np.int32(1), torch.tensor(0)], [1, 0]),
        ([True, False, False, True], [0, 3]),
        (np.array([False, True, False, False]), [1]),
        (torch.tensor([False, False, True, True]), [2, 3]),
    ],
)
def test_getitem_accepts_multiple_rows(dataset, index, rows):
    names = [UNUSUAL_NAMES[row] for row in rows]
    assert dataset[index]["fname"] == dataset[index, "fname"] == names
    assert dataset[index, ["index", "fname"]] == {"index": rows, "fname": names}
    assert dataset.get_item(index, "fname") == names


@pytest.mark.parametrize("index", [1, -3, np.int64(1), np.array(1), torch.tensor(1)])
def test_getitem_transforms_only_complete_item(dataset, index):
    dataset.transform = lambda item: item["fname"].upper()
    assert dataset[index] == dataset[index, dataset.column_names[::-1]] == UNUSUAL_NAMES[1].upper()
    assert dataset[index, "fname"] == dataset.get_item(index)["fname"] == UNUSUAL_NAMES[1]
    assert dataset[index, ("fname",)] == {"fname": UNUSUAL_NAMES[1]}


@pytest.mark.parametrize(
    ("index", "error"),
    [
        (4, IndexError),
        ([0, -5], IndexError),
        ([True, False], IndexError),
        ((0, "nothing"), ValueError),
        (1.0, TypeError),
        ("fname", TypeError),
        (np.zeros((2, 2), int), TypeError),
        (torch.tensor([0.5]), TypeError),
    ],
)
def test_getitem_rejects_invalid_index(dataset, index, error):
    with pytest.raises(error):
        dataset[index]


def test_getitem_returns_copies(dataset):
    dataset.add_raw_column("extra", [[row] for row in range(4)])
    for column in ("captions", "keywords", "extra"):
        dataset[0, column].clear()
        assert dataset[0, column]
    dataset.column_names.clear()
    assert dataset.shape == (4, 14)


def test_loader_applies_transform_and_getitem_override(dataset, root):
    class UpperCaseClotho(Clotho):
        def __getitem__(self, key):
            return {"fname": super().__getitem__(key)["fname"].upper()}

    dataset.transform = lambda item: {"fname": item["fname"].upper()}
    for each in (dataset, UpperCaseClotho(root)):
        (batch,) = DataLoader(each, batch_size=4, collate_fn=BasicCollate())
        assert batch == {"fname": [name.upper() for name in UNUSUAL_NAMES]}


def test_dataset_adds_renames_and_removes_columns(dataset):
    dataset.column_names = ["fname", "captions", "num_channels"]
    dataset.rename_column("fname", "name")
    dataset.remove_column("captions")
    dataset.add_online_column("twice", lambda ds, row: 2 * ds[row, "index"])
    dataset.column_names += ["twice"]
    assert dataset[3] == {"name": UNUSUAL_NAMES[3], "num_channels": 1, "twice": 6}
    assert "twice" not in dataset.to_dict()
    dataset.preload_online_column("twice")
    assert dataset.to_dict()["twice"] == [0, 2, 4, 6]
    with pytest.raises(ValueError, match="Unknown column 'fname'"):
        dataset.column_names = ["fname"]
    with pytest.raises(ValueError, match="allow_replace"):
        dataset.add_raw_column("name", range(4))
    with pytest.raises(ValueError, match="3 values for 4 rows"):
        dataset.add_raw_column("new", range(3))


def test_clotho_joins_its_files_by_name(dataset):
    assert dataset[:, "sound_id"] == ["100", "101", "102", "Not found"]
    assert dataset[0, ["keywords", "manufacturer", "sound_link"]] == {
        "keywords": ["a", "b"],
        "manufacturer": "Ávila",
        "sound_link": "NA",
    }
    assert repr(dataset) == "Clotho(subset=dev, size=4, num_columns=14, version=v2.1)"
    assert aac_datasets.__name__ == "aac_datasets"


def test_root_defaults_to_environment_variable(dataset, root, monkeypatch):
    monkeypatch.setenv("DATA", str(root))
    monkeypatch.setenv("AAC_DATASETS_ROOT", "$DATA")
    assert Clotho().root == str(root)


def test_duration_limits_reject_unknown_duration(dataset, root):
    (root / dataset[0, "key"].removeprefix("clotho/")).unlink()
    with pytest.raises(RuntimeError, match=r"cannot be applied.*Ambience Birds"):
        Clotho(root, max_duration=20)
    assert len(Clotho(root, max_duration=30)) == 4


def test_read_window_reads_clip_above_size_limit(dataset, root):
    limited = Clotho(root, max_decoded_bytes=20_000)
    with pytest.raises(AudioError, match=r"same name\.wav would decode to more than"):
        limited[3]
    assert torch.equal(limited.read_window(3, 0.2, 0.1), dataset[3, "audio"][:, 8820:13230])


@pytest.mark.parametrize(
    "options",
    [
        {"target_sr": 0},
        {"target_sr": "16k"},
        {"log_mel": "x"},
        {"min_duration": -1},
        {"exclude": [3]},
    ],
)
def test_dataset_rejects_invalid_option(dataset, root, options):
    with pytest.raises(ValueError, match=r"Give|Choose"):
        Clotho(root, **options)


def test_macs_returns_annotations(publish, root):
    publish.macs()
    dataset = MACS(root, download=True)
    assert dataset[1, ["annotators_ids", "competences", "tags", "identifier", "scene_label"]] == {
        "annotators_ids": [7, 8, 9],
        "competences": [0.0, 0.1, 0.2],
        "tags": [[], ["birds_singing"], ["birds_singing"] * 2],
        "identifier": "lisbon-1",
        "scene_label": "airport",
    }
    assert dataset.get_competence(9) == dataset.get_annotator_id_to_competence_dict()[9] == 0.2
    assert len(list(root.rglob("*.wav"))) == len(dataset)


def test_audiocaps_opens_root_of_version_0_7(publish, root, cli):
    """The root has captions at the legacy path, FLAC data named .wav, and missing clips."""
    published = publish.audiocaps()
    AudioCaps(root, "val", download=True, download_audio=False)
    (root / "AUDIOCAPS/csv_files_v1/val.csv").rename(root / "AUDIOCAPS/val.csv")
    directory = root / "AUDIOCAPS/audio_32000Hz/val"
    directory.mkdir(parents=True)
    clip = published.audio["Yabcdefghij_30.flac"]
    (directory / "Yabcdefghij_30.wav").write_bytes(clip)

    dataset = AudioCaps(root, "val", audio_format="wav", download=True, download_audio=False)
    assert (str(dataset.coverage), dataset[0, "audiocaps_ids"]) == ("1 of 3", [10, 11, 12, 13, 14])
    assert np.array_equal(dataset[0, "audio"], decode_samples(clip))
    assert "audiocaps:val: 1 of 3 clips" in cli("check", "--root", root).stdout

    kept = AudioCaps(root, "val", audio_format="wav", exclude_removed_audio=False)
    assert kept[:, "is_on_disk"] == [False, True, False]
    assert (kept[0]["audio"].shape, kept[0, "duration"], kept[0, "sr"]) == ((0,), -1, -1)

    (directory / "Yabcdefghij_30.wav").write_bytes(make_noise_clip("other rate", 1, 8000))
    with pytest.raises(RuntimeError, match="target_sr=32000"):
        dataset[0]
    assert AudioCaps(root, "val", audio_format="wav", target_sr=32000)[0]["audio"].shape == (
        1,
        32000,
    )


def test_audiocaps_downloads_tags_later(publish, root):
    publish.audiocaps()
    publish.audioset_tags(["plain000003", "-dash_00001", "unrelated00"])
    assert AudioCaps(root, "val", download=True, download_audio=False)[0, "tags"] == []
    with pytest.raises(RuntimeError, match="audioset --subsets unbalanced_train --with-tags"):
        AudioCaps(root, "val", with_tags=True)
    dataset = AudioCaps(root, "val", download=True, download_audio=False, with_tags=True)
    assert ("tags" in dataset.column_names, dataset[:, "tags"]) == (True, [[0, 1], [], [0, 1]])
    assert dataset.index_to_name == {0: "Speech", 1: "Dog, big"}
