import numpy as np
import pytest
import soundfile
import torch

from aac_datasets.base.errors import UsageError
from aac_datasets.cache import embed
from aac_datasets.encoders import Encoder
from tests.cache.clips import (
    LOGMEL,
    assert_frames_close,
    compute_embeddings,
    open_embeddings,
    read_all_rows,
    run_embed,
    write_clip,
)
from tests.encoders.custom_encoder import Projection


class ByteEncoder(Encoder):
    """Encodes any file: each byte is a frame of two values."""

    batch_size = 2

    def __init__(self, device="cpu"):
        super().__init__("bytes", 2, training_data="none", device=device)
        self.batch_sizes = []

    def load(self, path):
        return torch.tensor(list(path.read_bytes()), dtype=torch.long)

    def encode(self, batch):
        self.batch_sizes.append(len(batch))
        return [torch.stack([codes, -codes], dim=1).float() for codes in batch]


class Reversed(Projection):
    window_frames = 20

    def load(self, path):
        return super().load(path).flip(0)


@pytest.mark.parametrize("shape", [(32, 16_000), (9, 16_000), (16_000, 2), (2, 1, 16_000)])
def test_embed_refuses_batch_as_waveform(shape):
    with pytest.raises(UsageError, match="embed_batch"):
        LOGMEL.embed(torch.zeros(shape), 16_000)


def test_embed_file_returns_frames(tmp_path):
    path = write_clip(tmp_path / "a.wav", 2, 16_000, channels=2)
    assert_frames_close([LOGMEL.embed_file(str(path))], compute_embeddings(path))


def test_embed_uses_one_of_two_cancelling_channels(tmp_path):
    samples, path = np.sin(np.arange(16_000, dtype=np.float32)) / 3, tmp_path / "a.wav"
    soundfile.write(path, np.c_[samples, -samples], 16_000, "FLOAT")
    run_embed(path, tmp_path / "out")
    expected = LOGMEL.embed(torch.tensor(samples), 16_000)
    assert_frames_close(open_embeddings(path, tmp_path / "out").read(0), expected)
    assert_frames_close(LOGMEL.embed(torch.tensor(np.stack([samples, -samples])), 16_000), expected)


def test_load_then_encode_equals_embed_file(tmp_path):
    path = write_clip(tmp_path / "a.wav", 2, 44_100, channels=2)
    assert_frames_close(LOGMEL.encode([LOGMEL.load(path)])[0], LOGMEL.embed_file(path))


def test_embed_windows_and_pools_waveform_of_custom_loader(tmp_path):
    path, encoder = write_clip(tmp_path / "a.wav"), Reversed().pooled(4)
    expected = Projection().pooled(4).embed(Projection().load(path).flip(0), 8000)
    embed(path, out=tmp_path / "out", encoder=encoder)
    assert_frames_close(read_all_rows(open_embeddings(path, tmp_path / "out")), [expected])
    assert_frames_close(encoder.embed_file(path), expected)


@pytest.mark.parametrize("precision", ["float32", "fast"])
def test_embed_batches_and_pools_files_that_are_not_audio(tmp_path, precision):
    for index in range(5):
        (tmp_path / f"{index}.txt").write_bytes(bytes([index, index + 2, 9]))
    table, encoder = tmp_path / "clips.csv", ByteEncoder().pooled(2)
    table.write_text("file_name,caption\n" + "".join(f"{i}.txt,a text\n" for i in range(5)))
    embed(table, out=tmp_path / "out", encoder=encoder, threads=1, precision=precision)
    assert encoder.batch_sizes == [2, 2, 1]
    expected = [torch.tensor([[i + 1.0, -i - 1], [9, -9]]) for i in range(5)]
    assert_frames_close(read_all_rows(open_embeddings(table, tmp_path / "out")), expected)
    assert_frames_close(encoder.embed_file(tmp_path / "3.txt"), expected[3])
    assert (encoder.identity.front_end, encoder.frame_seconds) == ({"pool": 2}, 0)


def test_embed_rejects_waveform_for_encoder_without_sample_rate():
    with pytest.raises(UsageError, match="does not take audio"):
        ByteEncoder().embed(torch.zeros(800), 8000)


def test_encoder_requires_sample_rate_or_loader():
    class Incomplete(Encoder):
        encode = ByteEncoder.encode

    with pytest.raises(UsageError, match=r"must set sample_rate.*or define load"):
        Incomplete("incomplete", 2)


@pytest.mark.parametrize("shape", [(1, 16_000), (2, 16_000)])
def test_embed_blocks_rejects_blocks_with_channels(shape):
    with pytest.raises(UsageError, match=r"shape \(samples,\)"):
        LOGMEL.embed_blocks([torch.zeros(shape)], 32_000)


def test_embed_batch_rejects_waveforms_without_rates():
    with pytest.raises(UsageError, match="pairs"):
        LOGMEL.embed_batch(torch.zeros(4, 16_000))


@pytest.mark.parametrize("helper", [lambda self: None, classmethod(lambda cls, path: cls())])
def test_embed_file_ignores_unrelated_method_named_load(tmp_path, helper):
    path, encoder = (
        write_clip(tmp_path / "a.wav"),
        type("Custom", (Projection,), {"load": helper})(),
    )
    assert_frames_close(encoder.embed_file(path), Projection().embed_file(path))
