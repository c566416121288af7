import numpy as np
import pytest
import soundfile
import torch
from torch.utils.data import DataLoader

from aac_datasets import AudioFolder
from aac_datasets.utils.collate import AdvancedCollate, BasicCollate

ITEMS = [
    {"audio": torch.ones(2, n), "embedding": torch.full((n, 3), 2.0), "sr": 8, "fname": str(n)}
    | {"tags": [1] * n, "pair": [n, n], "same": torch.zeros(2), "captions": ["a", "b"]}
    for n in (3, 1, 2)
]


@pytest.mark.parametrize("workers", [0, 1])
def test_advanced_collate_pads_and_adds_lengths(workers):
    collate = AdvancedCollate({"audio": 0.0, "embedding": -1.0, "absent": 0})
    (batch,) = DataLoader(ITEMS, batch_size=3, num_workers=workers, collate_fn=collate)
    assert batch["audio"][:, 1].tolist() == [[1, 1, 1], [1, 0, 0], [1, 1, 0]]
    assert batch["embedding"][:, :, 0].tolist() == [[2, 2, 2], [2, -1, -1], [2, 2, -1]]
    assert batch["audio_lengths"].tolist() == batch["embedding_lengths"].tolist() == [3, 1, 2]
    assert [batch[key].shape for key in ("sr", "pair", "same")] == [(3,), (3, 2), (3, 2)]
    for key in ("fname", "tags", "captions"):
        assert batch[key] == [item[key] for item in ITEMS]


def test_advanced_collate_pads_lists_and_empty_values():
    items = [{"tags": [], "audio": torch.empty(0)}, {"tags": [4, 5], "audio": torch.ones(1, 2)}]
    batch = AdvancedCollate({"tags": -1, "audio": 0})(items)
    assert (batch["tags"].tolist(), batch["tags"].dtype) == ([[-1, -1], [4, 5]], torch.int64)
    assert (batch["audio"].shape, batch["audio_lengths"].tolist()) == ((2, 1, 2), [0, 2])


def test_advanced_collate_rejects_mixed_channel_counts():
    with pytest.raises(ValueError, match="mono=True"):
        AdvancedCollate({"audio": 0})([{"audio": torch.ones(1, 2)}, {"audio": torch.ones(2, 2)}])


def test_basic_collate_applies_key_mode():
    items = [{"a": 1, "b": 2}, {"a": 3}]
    assert BasicCollate()(items) == {"a": [1, 3]}
    assert BasicCollate("union")(items) == {"a": [1, 3], "b": [2, None]}
    with pytest.raises(ValueError, match="'b'"):
        BasicCollate("same")(items)


@pytest.mark.parametrize(
    ("fill_values", "time_axes", "message"),
    [
        ({"audoi": 0}, None, "'audoi'.*Did you mean 'audio'"),
        ({"audio": 0, "Embeddings": 0}, None, "Did you mean 'embedding'"),
        ({"audio": 0, "logmel": 0}, None, "Did you mean 'log_mel'"),
        ({"waveform": 0}, None, "'waveform'.*The items have: audio, captions"),
        ({"audio": 0, "same": 0}, {"samee": 0}, "time_axes"),
    ],
)
def test_advanced_collate_refuses_misspelled_key(fill_values, time_axes, message):
    with pytest.raises(ValueError, match=message):
        AdvancedCollate(fill_values, time_axes=time_axes)(ITEMS)


def test_advanced_collate_accepts_column_that_batch_lacks():
    items = [{"audio": torch.ones(1, 2), "tokens": [1]}, {"audio": torch.ones(1, 1)}]
    fill_values = {"audio": 0, "embedding": 0, "tokens": 0, "captions": 0, "mult_captions": 0}
    assert list(AdvancedCollate(fill_values)(items)) == ["audio", "audio_lengths"]
    assert AdvancedCollate({"embedding": 0})(items).keys() == {"audio"}


@pytest.mark.parametrize("columns", [["audio", "sr"], ["audio"]])
def test_advanced_collate_refuses_mixed_sample_rates(tmp_path, columns):
    for rate in (32000, 44100):
        soundfile.write(tmp_path / f"{rate}.wav", np.zeros(rate // 10), rate)
    collate = AdvancedCollate({"audio": 0})
    mixed, resampled = AudioFolder(tmp_path), AudioFolder(tmp_path, target_sr=32000)
    with pytest.raises(ValueError, match=r"32000, 44100 Hz.*target_sr"):
        collate([mixed[row, columns] for row in (0, 1)])
    assert collate([resampled[row, columns] for row in (0, 1)])["audio"].shape == (2, 1, 3200)


def test_advanced_collate_checks_rates_of_waveforms_only():
    items = [item | {"sr": rate} for item, rate in zip(ITEMS, (8, 16, -1), strict=True)]
    assert AdvancedCollate({"embedding": 0})(items)["sr"].tolist() == [8, 16, -1]
    assert AdvancedCollate({"audio": 0})(items[1:])["sr"].tolist() == [16, -1]
    with pytest.raises(ValueError, match="target_sr"):
        AdvancedCollate({"audio": 0})(items)
