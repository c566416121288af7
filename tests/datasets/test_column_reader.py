import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch

from aac_datasets import AudioFolder, WavCaps, features
from aac_datasets.base.errors import UsageError

RATE = 8000


@pytest.fixture
def directory(tmp_path):
    samples = np.random.default_rng(0).uniform(-0.5, 0.5, (2 * RATE, 2))
    soundfile.write(tmp_path / "a.wav", samples, RATE)
    return tmp_path


def create_noise(dataset, row):
    return torch.rand(1, int(torch.randint(4000, 8000, ())))


def create_metadata(dataset, row):
    return SimpleNamespace(sample_rate=32000, num_frames=16000, num_channels=3)


def test_columns_follow_one_call_of_replaced_audio(directory):
    torch.manual_seed(0)
    dataset = AudioFolder(directory, log_mel="cnn14")
    dataset.add_online_column("audio", create_noise, True)
    dataset.column_names += ["num_frames", "num_channels"]
    for item in [dataset[0], *pickle.loads(pickle.dumps(dataset)).__getitems__([0, 0])]:
        frame_count = item["audio"].shape[1]
        assert (item["sr"], item["duration"]) == (RATE, frame_count / RATE)
        assert (item["num_frames"], item["num_channels"]) == (frame_count, 1)
        resampled = features.resample(item["audio"][0], RATE, 32000)
        assert torch.equal(item["log_mel"], features.log_mel(resampled, "cnn14"))


@pytest.mark.parametrize("target_sr", [None, 16000])
def test_replaced_audio_and_metadata_need_no_file(directory, target_sr):
    dataset = AudioFolder(directory, log_mel="cnn14", target_sr=target_sr)
    (directory / "a.wav").unlink()
    waveform = torch.linspace(0, 900, 16000).sin()
    dataset.add_online_column("audio", lambda *_: waveform[None], True)
    dataset.add_online_column("audio_metadata", create_metadata, True)
    item = dataset[0]
    assert (item["sr"], item["duration"], dataset.sr) == (32000, 0.5, None)
    assert torch.equal(item["log_mel"], features.log_mel(waveform, "cnn14"))
    assert torch.equal(dataset.read_window(0, 0.25, 9)[0], waveform[8000:])


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, [32000, 0.5, 16000, 3]), ({"target_sr": 4000, "mono": True}, [4000, 0.5, 2000, 1])],
)
def test_columns_follow_replaced_metadata(directory, options, expected):
    dataset = AudioFolder(directory, **options)
    dataset.add_online_column("audio_metadata", create_metadata, True)
    assert list(dataset[0, ["sr", "duration", "num_frames", "num_channels"]].values()) == expected


def test_duration_follows_replaced_audio_and_rate(directory):
    dataset = AudioFolder(directory)
    dataset.add_raw_column("audio", [np.zeros(100, np.float32)], True)
    dataset.add_raw_column("sr", [200], True)
    assert dataset[0, ["duration", "num_channels"]] == {"duration": 0.5, "num_channels": 1}


def test_load_function_reads_values_of_file(directory):
    dataset = AudioFolder(directory)
    second_half = dataset[0, "audio"][:, RATE:]

    def load_second_half(dataset, row):
        return dataset.read_window(row, dataset[row, "duration"] / 2, 30)

    dataset.add_online_column("audio", load_second_half, True)
    item = dataset[0]
    assert torch.equal(item["audio"], second_half)
    assert item["duration"] == 1


def test_preloading_audio_changes_no_column(directory):
    dataset = AudioFolder(directory, log_mel="cnn14", target_sr=2000)
    expected = dataset[0, "log_mel"]
    dataset.preload_online_column("audio")
    assert torch.equal(dataset[0, "log_mel"], expected)


def test_wavcaps_duration_follows_replaced_metadata(publish, root):
    publish.wavcaps()
    dataset = WavCaps(root, "soundbible", download=True, download_audio=False)
    dataset.add_online_column("audio_metadata", create_metadata, True)
    assert dataset[:, "duration"] == [0.5] * len(dataset) != []


@pytest.mark.parametrize("column", ["audio", "audio_metadata"])
def test_invalid_replacement_error_names_column(directory, column):
    dataset = AudioFolder(directory)
    dataset.add_online_column(column, lambda *_: "a.wav", True)
    assert dataset[0, column] == "a.wav"
    with pytest.raises(UsageError, match=f"replaced column '{column}'"):
        dataset[0, "duration"]
