"""What an embedding job reads from a file, and what it sends to an accelerator."""

import hashlib
import os

import numpy as np
import pytest
import soundfile
import torch

from aac_datasets.audio import iter_blocks, read_audio
from aac_datasets.audio.waveform import hash_samples
from aac_datasets.backends import batch_memory
from aac_datasets.backends.runner import WaveformRunner
from aac_datasets.base.files import compute_content_hash, get_file_signature
from aac_datasets.cache import embed
from aac_datasets.encoders import Encoder, load_encoder
from tests.cache.clips import LOGMEL, open_embeddings, read_all_rows, write_clip
from tests.encoders.helpers import assert_close
from tests.support.emulated_device import count_operations
from tests.support.golden import generate_waveform


class Samples(Encoder):
    """Returns its input as frames, and records the windows that it receives."""

    sample_rate, frame_samples, min_samples = 32_000, 1280, 1500
    window_frames, uses_sinc_resampler = 3, True

    def __init__(self, device, context_frames=1):
        self.context_frames, self.windows = context_frames, []
        super().__init__("samples", self.frame_samples, device=device)

    def encode(self, waveforms):
        self.windows += [waveform.cpu() for waveform in waveforms]
        return [waveform.unfold(0, 1280, 1280) for waveform in waveforms]


@pytest.fixture
def staged_buffers(monkeypatch):
    """The buffers that get copied to the device."""
    buffers, concatenate = [], WaveformRunner._concatenate
    monkeypatch.setattr(
        WaveformRunner,
        "_concatenate",
        lambda *args: buffers.append(concatenate(*args)) or buffers[-1],
    )
    return buffers


@pytest.mark.parametrize("context_frames", [0, 1])
def test_device_resampler_gives_same_windows_as_cpu(accelerator, context_frames, monkeypatch):
    monkeypatch.setenv("AAC_DATASETS_CHECK_DEVICE", "0")  # it would be recorded too
    clips = []
    for rate in (8000, 11_025, 32_000, 44_100, 48_000, 44_101, 384_000):
        boundary = rate * (3 + context_frames) // 25  # a longer clip has a second window
        for count in (1, 100, boundary - 1, boundary, boundary + 1, 3 * boundary + 7):
            clips.append((generate_waveform(count, rate, str(count)), rate))
    on_cpu, on_device = Samples("cpu", context_frames), Samples(accelerator, context_frames)
    assert_close(on_device.embed_batch(clips), on_cpu.embed_batch(clips), 1e-6)
    assert_close(on_device.windows, on_cpu.windows, 1e-6)


def test_embed_on_accelerator_writes_same_cache_as_cpu(accelerator, tmp_path):
    audio = tmp_path / "audio"
    for name, rate, channel_count in [
        ("a.wav", 44_100, 1),
        ("b.flac", 44_100, 1),
        ("c.wav", 32_000, 1),
        ("d.wav", 48_000, 2),
        ("e.ogg", 44_100, 1),
        ("f.wav", 44_101, 1),
    ]:
        write_clip(audio / name, 1.3, rate, channel_count)
    write_clip(audio / "long.wav", 140, 8000)  # two blocks and two windows
    caches = []
    for device in ("cpu", str(accelerator)):
        embed(audio, out=tmp_path / device[:3], encoder="logmel", device=device)
        caches.append(open_embeddings(audio, tmp_path / device[:3]))
    expected, actual = caches
    # In decibels. Near the floor, an upsampled clip's higher bands hold only rounding errors.
    assert_close(*([row.clamp(min=-80) for row in read_all_rows(c)] for c in caches), 0.05)
    for name in ("hash", "sample_hash", "duration", "sample_rate"):
        assert actual.rows[name].tolist() == expected.rows[name].tolist()
    path = audio / "a.wav"
    assert actual.rows["hash"][0].decode() == hashlib.sha256(path.read_bytes()).hexdigest()[:32]
    assert actual.sample_hashes[0] == hash_samples([soundfile.read(path)[0]], 44_100)


def test_embed_on_accelerator_keeps_samples_of_batch_that_spans_slabs(
    accelerator, tmp_path, monkeypatch
):
    """The queued samples of a mono 16-bit WAV file are a view of the buffer that it was read to."""
    monkeypatch.setattr(batch_memory, "_SLAB_BYTES", 12_000)  # two files
    audio, encoder = tmp_path / "audio", Samples(accelerator)
    audio.mkdir()
    for index in range(12):
        soundfile.write(audio / f"{index:02}.wav", np.full(2560, index / 16), 32_000, "PCM_16")
    embed(audio, out=tmp_path / "out", encoder=encoder, threads=1)
    rows = read_all_rows(open_embeddings(audio, tmp_path / "out"))
    assert [row.unique().tolist() for row in rows] == [[index / 16] for index in range(12)]


def test_embed_sends_16_bit_samples_in_one_buffer(accelerator, tmp_path, staged_buffers):
    for index in range(6):
        write_clip(tmp_path / f"audio/{index}.{'wav' if index % 2 else 'flac'}", 1, 44_100)
    encoder = load_encoder("logmel", device=accelerator)
    embed(tmp_path / "audio", out=tmp_path / "out", encoder=encoder, threads=1)
    buffer = staged_buffers[-1]
    assert (buffer.dtype, len(buffer)) == (torch.int16, 6 * (44_100 + 2 * 441))
    assert buffer.is_pinned() == (accelerator.type == "cuda")


def test_device_resampler_cost_is_independent_of_clip_count(emulated_device):
    encoder, totals = Samples(emulated_device), []
    encoder.encode = lambda waveforms: [waveform.unfold(0, 1280, 1280) for waveform in waveforms]
    encoder.embed(torch.ones(4000), 44_100)  # the first call also compares with the CPU
    for clip_count in (2, 20):
        with count_operations() as counts:
            encoder.embed_batch([(torch.ones(4000), 44_100)] * clip_count)
        totals.append((counts.kernels, counts.copies, counts.synchronizations))
    assert totals[0] == totals[1]
    assert totals[0][2] == 1


def test_overridden_resample_runs_on_cpu(accelerator):
    encoder = Samples(accelerator)
    encoder.resample = lambda blocks, rate: (2 * block for block in blocks)
    assert encoder.embed(torch.ones(2000), 32_000).unique().tolist() == [2]


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs in-memory files")
@pytest.mark.parametrize("name", ["a.wav", "a.flac"])
def test_embed_decodes_the_bytes_that_it_hashed(name, tmp_path, monkeypatch):
    path = write_clip(tmp_path / "audio" / name)
    expected, signature = LOGMEL.embed_file(path), get_file_signature(path)

    def hash_and_move(content):
        path.rename(tmp_path / name)
        return compute_content_hash(content)

    monkeypatch.setattr("aac_datasets.cache.pipeline.compute_content_hash", hash_and_move)
    monkeypatch.setattr("aac_datasets.cache.pipeline.try_get_file_signature", lambda _: signature)
    assert embed(path.parent, out=tmp_path / "out", encoder=LOGMEL).embedded == 1
    (tmp_path / name).rename(path)
    (entry,) = read_all_rows(open_embeddings(path.parent, tmp_path / "out"))
    assert torch.equal(entry, expected)


@pytest.mark.parametrize("container", ["WAV", "WAVEX", "RF64", "FLAC"])
@pytest.mark.parametrize(
    ("subtype", "channel_count"), [("PCM_16", 1), ("PCM_16", 3), ("PCM_24", 2)]
)
def test_iter_blocks_matches_libsndfile_from_file_and_content(
    container, subtype, channel_count, tmp_path
):
    path, noise = (
        tmp_path / "a.wav",
        np.random.default_rng(0).uniform(-1, 1, (150_001, channel_count)),
    )
    soundfile.write(path, noise, 8000, subtype, format=container)
    expected = soundfile.read(path, dtype="float32", always_2d=True)[0].T
    assert np.array_equal(read_audio(path).samples, expected)
    for content in (None, memoryview(path.read_bytes())):
        blocks = list(iter_blocks(path, 140_000, start=1, content=content, keep_int16=True))
        samples = np.concatenate([block.samples for block in blocks], axis=1)
        assert (samples.dtype == np.int16) == (channel_count == 1)
        assert np.array_equal(samples, expected[:, 8000:] * (2**15 if channel_count == 1 else 1))


def test_embed_on_cuda_matches_cpu_with_many_threads(tmp_path, cuda_device):
    """Small batches, so that many threads stage buffers while the device computes."""
    audio, encoder = tmp_path / "audio", load_encoder("logmel", device="cuda")
    for index in range(200):
        write_clip(audio / f"{index}.wav", 1 + index / 100, (16_000, 44_100, 48_000)[index % 3])
    encoder.batch_runner.max_batch_cost = 5 * encoder.sample_rate
    embed(audio, out=tmp_path / "cuda", encoder=encoder, threads=8)
    embed(audio, out=tmp_path / "cpu", encoder=LOGMEL)
    actual, expected = (open_embeddings(audio, tmp_path / name) for name in ("cuda", "cpu"))
    # Below 8 kHz: an upsampled clip's higher bands hold only rounding errors.
    assert_close(*([row[:, :180] for row in read_all_rows(e)] for e in (actual, expected)), 0.01)
