"""Batching, windows and out-of-memory recovery, with a custom encoder."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from aac_datasets.audio import resample
from aac_datasets.backends.runner import BatchRunner
from aac_datasets.base.errors import AacDatasetsError, UsageError
from aac_datasets.cache import embed
from aac_datasets.encoders import load_encoder
from tests.cache.clips import (
    compute_embeddings,
    open_embeddings,
    read_all_rows,
    write_audio_directory,
    write_clip,
)
from tests.encoders import custom_encoder
from tests.encoders.custom_encoder import Projection
from tests.encoders.helpers import assert_close, generate_clips


class MemoryLimited(Projection):
    def __init__(self, max_samples, error=torch.OutOfMemoryError):
        super().__init__()
        self.max_samples, self.error, self.sizes = max_samples, error, []

    def encode(self, waveforms):
        self.sizes.append(sum(map(len, waveforms)))
        if self.sizes[-1] > self.max_samples:
            raise self.error
        return super().encode(waveforms)


@pytest.mark.parametrize(
    "name", [f"{custom_encoder.__file__}:Projection", "tests.encoders.custom_encoder:Projection"]
)
def test_embed_command_accepts_custom_encoder(name, tmp_path, cli):
    audio = write_audio_directory(tmp_path / "audio")
    result = cli("embed", audio, "--root", tmp_path, "--encoder", f"{name},pool=7")
    assert "4 embedded" in result.stdout
    (directory,) = (tmp_path / "embeddings").iterdir()
    assert_close(
        read_all_rows(open_embeddings(audio, directory)),
        compute_embeddings(audio, Projection().pooled(7)),
    )
    report = embed(audio, root=tmp_path, encoder=Projection().pooled(7))
    assert (report.folder, report.already_cached) == (directory, 4)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("nowhere:Encoder", "cannot be imported"),
        ("nowhere.py:Encoder", "cannot be imported"),
        ("json:Encoder", "no class or function Encoder"),
        ("json:loads", "must take just device"),
        ("argparse:Namespace", "must give an Encoder"),
        ("aac_datasets.encoders:Encoder", "must take just device"),
    ],
)
def test_load_encoder_explains_invalid_import_path(name, message):
    with pytest.raises(UsageError, match=message):
        load_encoder(name)


@pytest.mark.parametrize(
    "encode", [lambda clips: [torch.zeros(3, 5) for _ in clips], lambda clips: clips, lambda _: []]
)
def test_batcher_rejects_frames_of_wrong_shape(encode, tmp_path):
    encoder = Projection()
    encoder.encode = encode
    with pytest.raises(AacDatasetsError, match=r"\(frames, 16\)"):
        embed(write_audio_directory(tmp_path / "audio"), out=tmp_path / "cache", encoder=encoder)


@pytest.mark.parametrize(("size", "hop"), [(200, 80), (40, 40)])
def test_batcher_rejects_wrong_window_frame_count(size, hop):
    encoder = Projection()
    encoder.encode = lambda clips: [clip.unfold(0, size, hop)[:, :16] for clip in clips]
    with pytest.raises(AacDatasetsError, match="Check its frame_samples"):
        encoder.embed(torch.zeros(40_000), 8000)


@pytest.mark.parametrize("pool", [1, 7, 50, 1000])
def test_batcher_pools_and_resamples_across_windows(pool):
    encoder, ((samples, rate),) = Projection(), generate_clips(100_000, rate=44_100)
    at_8k = torch.from_numpy(resample(samples[None].numpy(), rate, 8000)[0])
    expected = torch.stack([group.mean(0) for group in encoder.encode([at_8k])[0].split(pool)])
    encoder.window_frames = 25
    assert_close(encoder.pooled(pool).embed_blocks(samples.split(999), rate), expected)
    assert encoder.pooled(pool).frame_seconds == pytest.approx(pool / 100)
    assert (encoder.pooled(pool).identity == encoder.identity) == (pool == 1)


@pytest.mark.parametrize("pool", [0, 10**20])
def test_pooled_rejects_size_out_of_range(pool):
    with pytest.raises(UsageError, match="Pool once"):
        Projection().pooled(pool)


def test_embed_pads_clip_that_resamples_to_no_samples():
    assert Projection().embed(torch.ones(1), 96_000).shape == (1, 16)


def test_resample_ignores_callers_matmul_precision():
    """Checks the flag itself, because only processors with AMX obey it."""
    matmul, encoder, settings = getattr(torch.backends.mkldnn, "matmul", None), Projection(), []

    def record_precision(blocks, rate):
        settings.append(
            getattr(matmul, "fp32_precision", None) or torch.get_float32_matmul_precision()
        )
        yield from blocks

    encoder.resample = record_precision
    torch.set_float32_matmul_precision("medium")
    try:
        encoder.embed(torch.ones(800), 8000)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert settings in (["ieee"], ["highest"])


def test_embed_ignores_default_dtype(convnext):
    ((samples, rate),) = generate_clips(9000, rate=44_100)
    expected = convnext.embed(samples, rate)
    torch.set_default_dtype(torch.float64)
    try:
        actual = convnext.embed(samples, rate)
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(actual, expected)


def test_batcher_groups_short_clips(tmp_path):
    for number in range(30):
        write_clip(tmp_path / f"audio/{number}.wav", 1, 8000)
    encoder = MemoryLimited(max_samples=10**9)
    assert (
        embed(tmp_path / "audio", out=tmp_path / "out", encoder=encoder, threads=1).embedded == 30
    )
    assert sum(encoder.sizes[1:]) == 30 * 8000  # after the check of the frame count
    assert len(encoder.sizes[1:]) <= 3


@pytest.mark.parametrize(
    ("threads", "error"), [(1, torch.OutOfMemoryError), (3, RuntimeError("CUFFT_ALLOC_FAILED"))]
)
def test_batch_runner_shrinks_batch_when_out_of_memory(tmp_path, threads, error):
    audio, encoder = tmp_path / "audio", MemoryLimited(20_000, error)
    for number in range(60):
        write_clip(audio / f"{number}.wav", 0.2 + number / 50, 8000)
    assert embed(audio, out=tmp_path / "out", encoder=encoder, threads=threads).embedded == 60
    assert_close(
        read_all_rows(open_embeddings(audio, tmp_path / "out")),
        compute_embeddings(audio, Projection()),
    )
    batch_sizes = encoder.sizes[2:]  # after both attempts at the check of the frame count
    assert 0 < sum(size > encoder.max_samples for size in batch_sizes) <= 4 * threads


def test_batch_runner_fails_job_when_one_clip_does_not_fit(tmp_path):
    with pytest.raises(AacDatasetsError, match="out of memory, even for one clip"):
        embed(
            write_audio_directory(tmp_path / "audio"),
            out=tmp_path / "out",
            encoder=MemoryLimited(max_samples=0),
        )


def test_embed_launches_all_batches_from_one_thread(accelerator, tmp_path):
    encoder, thread_ids = load_encoder("logmel", device=accelerator), []
    encoder.embed(*generate_clips(800)[0])  # compares with the CPU, in this thread
    encode = encoder.encode
    encoder.encode = lambda batch: thread_ids.append(threading.get_ident()) or encode(batch)
    encoder.batch_runner.max_batch_cost = 1
    for index in range(12):
        write_clip(tmp_path / f"audio/{index}.wav")
    embed(tmp_path / "audio", out=tmp_path / "out", encoder=encoder, threads=4)
    assert (len(thread_ids), len(set(thread_ids))) == (12, 1)


def test_batch_runner_admits_one_thread_to_accelerator(accelerator):
    runner, barrier = BatchRunner(accelerator, 1), threading.Barrier(2)

    def encode(inputs):
        with pytest.raises(threading.BrokenBarrierError):
            barrier.wait(0.2)
        return inputs

    with ThreadPoolExecutor(2) as pool:
        results = pool.map(lambda value: runner.run(encode, [torch.full((1, 1), value)]), (1, 2))
    assert [frames.item() for (frames,) in results] == [1, 2]


@pytest.mark.parametrize("rate", [32_000, 44_100])
def test_embed_batch_and_embed_blocks_accept_reused_buffer(each_device, rate):
    encoder, buffer = load_encoder("logmel", device=each_device), torch.empty(8000)
    waveforms = torch.randn(3, 8000, generator=torch.Generator().manual_seed(0))
    actual = encoder.embed_batch((buffer.copy_(waveform)[None], rate) for waveform in waveforms)
    assert_close(actual, [encoder.embed(waveform, rate) for waveform in waveforms], 0.05)
    frames = encoder.embed_blocks(map(buffer.copy_, waveforms), rate)
    assert_close(frames, encoder.embed(waveforms.flatten(), rate), 0.05)  # in decibels


def test_embed_rejects_array_as_sample_rate():
    with pytest.raises(UsageError, match="must be an integer"):
        load_encoder("logmel").embed(torch.ones(8000), np.array(32_000))


def test_batch_runner_limits_staged_batches_on_accelerator(accelerator):
    runner, barrier, staged = BatchRunner(accelerator, 1), threading.Barrier(5), []
    stage_inputs = runner._stage_inputs

    def record_staging(inputs):
        with pytest.raises(threading.BrokenBarrierError):
            barrier.wait(0.2)
        staged.append(inputs)
        return stage_inputs(inputs)

    runner._stage_inputs = record_staging
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: runner.run(list, [torch.ones(1, 1)]), range(8)))
    assert len(staged) == 8


def test_batch_runner_recovers_from_real_gpu_out_of_memory(convnext, weights, cuda_device):
    encoder, clips = load_encoder(weights=weights), generate_clips(320_000) * 48
    expected, initial_cost = convnext.embed(*clips[0]), encoder.batch_runner.max_batch_cost
    encoder.embed(*clips[0])
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + 2**29
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        assert_close(encoder.embed_batch(clips), [expected] * 48, 1e-4)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert encoder.batch_runner.max_batch_cost < initial_cost


SECOND_GPU = """
import sys, torch
from aac_datasets.cache import embed
assert embed(sys.argv[1], out=sys.argv[2], encoder="logmel", device="cuda:1").embedded
assert not torch._C._cuda_hasPrimaryContext(0)
"""


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_embed_on_second_gpu_creates_no_context_on_first(tmp_path, cuda_device):
    audio = write_audio_directory(tmp_path / "audio")
    subprocess.run([sys.executable, "-c", SECOND_GPU, audio, tmp_path / "out"], check=True)
