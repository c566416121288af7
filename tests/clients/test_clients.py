"""The calls of published clients, against the results of aac-datasets 0.7.0 on the same root.

To regenerate `expected/`, set `PEER_PYTHON` to an interpreter that has 0.7.0 and run this file.
"""

import copy
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import aac_datasets
from aac_datasets import MACS, AudioCaps, Clotho, WavCaps
from aac_datasets.base.errors import MissingDataError, UsageError
from aac_datasets.datasets import functional
from aac_datasets.datasets.functional.wavcaps import download_wavcaps_datasets
from aac_datasets.utils.audioset_mapping import load_audioset_mapping
from aac_datasets.utils.collections import list_dict_to_dict_list
from tests.clients import scenarios
from tests.support.hub import REVISION

VIDEOS = ("-dash_00001", "Yabcdefghij", "plain000003")
WAVCAPS_DURATIONS = {"Yplain000003.wav": 0.2, "Yother000001.wav": 0.3, "Yother000002.wav": 0.4}


@pytest.fixture
def wavcaps_mirror(publish):
    publish.wavcaps("soundbible", {"1": 0.2, "2": 0.3})
    publish.wavcaps("audioset", WAVCAPS_DURATIONS)
    publish.blacklist("audiocaps", [f"Y{video}.wav" for video in VIDEOS])


@pytest.fixture
def filled_root(publish, wavcaps_mirror, root, tmp_path):
    """All four corpora, downloaded through the functions that the clients call."""
    publish.clotho("dev")
    publish.macs(8)
    publish.audioset_tags(VIDEOS)
    clips = publish.audiocaps("val", VIDEOS).audio
    functional.download_clotho_dataset(root, "dev", False, 0, True, clean_archives=False)
    functional.download_macs_dataset(root=root, clean_archives=True)
    functional.download_audiocaps_dataset(root, "val", download_audio=False, with_tags=True)
    download_wavcaps_datasets(
        subsets=["audioset", "audioset_no_audiocaps", "soundbible"],
        root=str(root),
        hf_cache_dir=tmp_path / "hub cache",
        revision=REVISION,
        clean_archives=True,
        zip_path="zip",
    )
    (directory := root / "AUDIOCAPS/audio_32000Hz/val").mkdir(parents=True)
    for name in list(clips)[1:]:  # the first video is unavailable
        (directory / name).write_bytes(clips[name])
    return root


@pytest.mark.parametrize("name", scenarios.SCENARIOS)
def test_scenario_matches_version_0_7(name, request):
    root = "unused root" if name == "cards" else str(request.getfixturevalue("filled_root"))
    path = Path(__file__).with_name("expected") / f"{name}.json"
    if python := os.environ.get("PEER_PYTHON"):
        command = [python, "-I", scenarios.__file__, name, root]
        environment = os.environ | {"HF_HUB_OFFLINE": "1"}
        path.write_bytes(subprocess.check_output(command, env=environment))
    assert json.loads(scenarios.run_scenario(name, root)) == json.loads(path.read_bytes())


def test_wavcaps_accepts_former_subset_name(wavcaps_mirror, root, caplog):
    dataset = WavCaps(root, subset="audioset_no_audiocaps", download=True)
    assert dataset[:, "fname"] == ["Yother000001.flac", "Yother000002.flac"]
    assert dataset.subset == dataset[0, "subset"] == "audioset_no_audiocaps_v1"
    assert "is replaced by 'audioset_no_audiocaps_v1'" in caplog.text


def test_download_wavcaps_datasets_runs_as_in_retrieval_baseline(publish, root, monkeypatch):
    publish.wavcaps("freesound", {"11": 0.2, "12": 0.2})
    publish.blacklist("clotho", ["12"])
    is_prepared = aac_datasets.datasets.functional.wavcaps._is_prepared_wavcaps
    assert not is_prepared(root, "freesound_no_clotho")
    monkeypatch.setattr(functional.wavcaps, "_is_prepared_wavcaps", lambda *_: False)
    names = ["freesound_no_clotho_v2", "freesound_no_clotho"]
    download_wavcaps_datasets(subsets=names, root=str(root), verbose=8, hf_cache_dir="cache")
    assert is_prepared(root, "freesound_no_clotho")
    assert WavCaps(root, "freesound_no_clotho")[:, "id"] == ["11"]


def test_replaced_loader_reads_audiocaps_mp3_copy(publish, root):
    publish.audiocaps("train", VIDEOS)
    (directory := root / "AUDIOCAPS/audio_32000Hz/train").mkdir(parents=True)
    (directory / "plain000003_30.mp3").write_bytes(b"only the client decodes this")
    dataset = AudioCaps(root, download=True, download_audio=False, audio_format="mp3")
    dataset.add_online_column("audio", scenarios.load_silence, True)
    dataset.add_online_column(
        "audio_metadata", lambda *_: {"sample_rate": 9, "num_frames": -1}, True
    )
    assert [(item["fname"], item["sr"]) for item in dataset] == [("plain000003_30.mp3", 9)]


def test_audiocaps_links_are_read_only():
    from aac_datasets.datasets.audiocaps import _AUDIOCAPS_LINKS

    assert _AUDIOCAPS_LINKS["val"]["captions"]["fname"] == "val.csv"
    with pytest.raises(TypeError):
        _AUDIOCAPS_LINKS["custom"] = {}


@pytest.mark.parametrize("function", [WavCaps, download_wavcaps_datasets])
@pytest.mark.parametrize("option", [{"revision": "main"}, {"repo_id": "someone/WavCaps"}])
def test_wavcaps_rejects_other_repository(function, option, root, mirror):
    with pytest.raises(UsageError, match="WavCaps is pinned to"):
        function(root, **option)
    assert mirror.requests == []


def test_audiocaps_accepts_former_names(publish, root, ffmpeg):
    publish.audiocaps("train_fixed")
    with pytest.raises(aac_datasets.AacDatasetsError, match="missing-ytdl"):
        AudioCaps(root, "train_v2", download=True, ytdl_path=root / "missing-ytdl")
    assert AudioCaps(root, "train_v2", download_audio=False).subset == "train_fixed"


def test_raw_data_is_cached_and_read_only(publish, root):
    publish.clotho("dev")
    dataset = Clotho(root, download=True, download_audio=False)
    assert dataset.raw_data is dataset.raw_data
    with pytest.raises(TypeError, match="add_raw_column"):
        dataset.raw_data["fpath"][0] = "other.wav"
    with pytest.raises(TypeError, match="add_raw_column"):
        dataset.raw_data["fpath"] = []
    copy.deepcopy(dataset.raw_data)["fpath"].clear()
    assert dataset.select([2]).raw_data["fname"] == [dataset[2, "fname"]]
    dataset.add_raw_column("rank", range(4))
    assert dataset.raw_data["rank"] == [0, 1, 2, 3]
    assert pickle.loads(pickle.dumps(dataset)).raw_data == dataset.to_dict()


def test_list_dict_to_dict_list_applies_key_mode():
    items = [{"a": 1, "b": 2}, {"a": 3}]
    assert list_dict_to_dict_list(items) == {"a": [1, 3]}
    assert list_dict_to_dict_list(items, key_mode="union") == {"a": [1, 3], "b": [2, None]}


def test_load_audioset_mapping_downloads_once(publish, tmp_path, mirror):
    publish.audioset_tags(VIDEOS)
    with pytest.raises(MissingDataError, match="download_audioset_mapping"):
        load_audioset_mapping(offline=True, cache_path=tmp_path)
    assert load_audioset_mapping(cache_path=tmp_path) == {0: "Speech", 1: "Dog, big"}
    mirror.requests.clear()
    assert load_audioset_mapping("mid", "index", cache_path=tmp_path) == {"/m/a": 0, "/m/b": 1}
    assert mirror.requests == []


def test_set_default_root_overrides_environment(monkeypatch):
    monkeypatch.setenv("AAC_DATASETS_ROOT", "from-environment")
    aac_datasets.set_default_root(Path("from-setter"))
    try:
        with pytest.raises(MissingDataError, match="from-setter"):
            MACS()
    finally:
        aac_datasets.set_default_root(None)
    assert aac_datasets.get_default_root() == "from-environment"


def test_set_default_root_does_not_import_torch():
    code = "import sys; from aac_datasets import set_default_root; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_load_dataset_rejects_unknown_name():
    with pytest.raises(ValueError, match="Clotho"):
        aac_datasets.load_dataset("clotho")
