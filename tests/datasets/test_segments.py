from unittest import mock

import numpy as np
import pytest
import soundfile
import torch

from aac_datasets import AudioFolder, audio, features
from aac_datasets.base.errors import AudioError, UsageError
from aac_datasets.cache import embed

RATE = 8000
SAMPLES = np.random.default_rng(0).uniform(-0.5, 0.5, 4 * RATE).astype(np.float32)
BOUNDS = [(0, 1), (2, 3.5), (3, 4), (3.5, 4), (0, 4)]


@pytest.fixture
def table_path(tmp_path):
    soundfile.write(tmp_path / "a.wav", SAMPLES, RATE, "FLOAT")
    rows = ["0,1,First", "2,3.5,Second", "3,,Open end", "3.5,9,Past the end", ",,Whole"]
    path = tmp_path / "clips.csv"
    path.write_text("file_name,start,end,caption\n" + "".join(f"a.wav,{row}\n" for row in rows))
    return path


def cut_samples(start, end):
    return torch.from_numpy(SAMPLES[None, round(start * RATE) : round(end * RATE)])


def test_dataset_cuts_segments(table_path):
    dataset = AudioFolder(table_path, log_mel="cnn14")
    for item, (start, end) in zip(dataset, BOUNDS, strict=True):
        expected = cut_samples(start, end)
        assert torch.equal(item["audio"], expected)
        assert item["duration"] == end - start
        resampled = features.resample(expected[0], RATE, 32000)
        assert torch.equal(item["log_mel"], features.log_mel(resampled, "cnn14"))


def test_dataset_reports_segment_lengths_without_decoding(table_path):
    dataset = AudioFolder(table_path, target_sr=16000)
    durations = [end - start for start, end in BOUNDS]
    assert dataset[:, "duration"] == durations
    assert dataset[:, "num_frames"] == [item["audio"].shape[1] for item in dataset]
    assert [info.duration for info in dataset[:, "audio_metadata"]] == durations


def test_dataset_filters_segments_by_their_duration(table_path):
    dataset = AudioFolder(table_path, min_duration=1, max_duration=1.2)
    assert dataset[:, "captions"] == [["First"], ["Open end"]]
    assert [2, 3.5] in dataset.removed[["start", "end"]].to_numpy().tolist()


def test_dataset_reads_segment_embeddings_without_audio(table_path, tmp_path):
    cache = embed(table_path, out=tmp_path / "cache", encoder="logmel").folder
    (tmp_path / "a.wav").unlink()
    dataset = AudioFolder(table_path, embeddings=cache)
    assert dataset[:, "duration"] == [end - start for start, end in BOUNDS]
    assert not torch.equal(dataset[0, "embedding"], dataset[2, "embedding"])


def test_read_window_stays_inside_segment(table_path):
    dataset = AudioFolder(table_path)
    assert torch.equal(dataset.read_window(1, 0.5, 0.25), cut_samples(2.5, 2.75))
    assert torch.equal(dataset.read_window(1, 1, 30), cut_samples(3, 3.5))
    for start in (-0.5, 1.5):
        with pytest.raises(UsageError, match=r"0 <= start < 1\.5"):
            dataset.read_window(1, start, 1)


@pytest.mark.parametrize("column", ["audio", "duration"])
def test_dataset_refuses_segment_after_end_of_file(table_path, column):
    table_path.write_text("file_name,start,end\na.wav,5,6\n")
    with pytest.raises((ValueError, RuntimeError), match=r"a\.wav"):
        AudioFolder(table_path)[0, column]


def test_exports_hold_segments(table_path):
    dataset = AudioFolder(table_path)
    frame = dataset.to_pandas(load_online_values=True)
    assert (frame["start"][1], frame["end"][1], frame["duration"][1]) == (2, 3.5, 1.5)
    row = dataset.to_hf_dataset(load_online_values=True)[1]
    assert torch.equal(torch.tensor(row["audio"]), cut_samples(2, 3.5))
    assert (row["start"], row["end"], row["audio_metadata"]["num_frames"]) == (2, 3.5, 12000)
    assert dataset._repr_html_().count(">3.5<") == 2


def test_item_decodes_file_once(table_path):
    dataset = AudioFolder(table_path, log_mel="cnn14")
    dataset.column_names = dataset.all_columns
    with (
        mock.patch.object(audio, "read_audio", wraps=audio.read_audio) as read_audio,
        mock.patch.object(audio, "probe", wraps=audio.probe) as probe,
    ):
        dataset[1]
    assert (read_audio.call_count, probe.call_count) == (1, 0)


def test_mono_preserves_opposite_phase_signal(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.stack([SAMPLES, -SAMPLES], 1), RATE, "FLOAT")
    soundfile.write(tmp_path / "b.wav", SAMPLES, RATE, "FLOAT")
    opposite, mono = AudioFolder(tmp_path, mono=True, log_mel="cnn14")
    assert torch.equal(opposite["audio"].abs(), mono["audio"].abs())
    assert torch.allclose(opposite["log_mel"], mono["log_mel"])


@pytest.mark.parametrize("options", [{"target_sr": 32000}, {"log_mel": "convnext"}])
def test_size_limit_counts_resampled_frames(tmp_path, options):
    soundfile.write(tmp_path / "slow.wav", np.zeros(720_000, np.int16), 1)  # 200 hours
    with pytest.raises(AudioError, match=r"slow\.wav.*limit"):
        AudioFolder(tmp_path, **options)[0]
