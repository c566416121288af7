"""The errors of `embed` and the reader, and the commands that they suggest."""

import shlex
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import soundfile

from aac_datasets import AudioFolder
from aac_datasets.base.errors import AacDatasetsError, MissingDataError, UsageError
from aac_datasets.cache import EmbeddingCache, embed
from tests.cache.clips import read_stored_keys, run_embed, write_clip, write_clip_table
from tests.encoders.custom_encoder import Projection
from tests.support.waiting import wait_until

BUSY_ENCODER = """
import pathlib, torch
from aac_datasets.encoders import Encoder

class Busy(Encoder):
    sample_rate, frame_samples, window_frames = 8000, 80, 2000

    def __init__(self, device):
        super().__init__("busy", 80, device=device)

    def encode(self, waveforms):
        while not waveforms[0].any():
            pathlib.Path("started").touch()
            torch.ones(200, 200) @ torch.ones(200, 200)
        return [clip.unfold(0, 80, 80) for clip in waveforms]
"""


@pytest.mark.parametrize("content", ['{"a": 1}', "{}", "[1]", "notes", '{"format_version": 1}'])
def test_embed_refuses_foreign_encoder_json(audio, out, content):
    out.mkdir()
    (out / "encoder.json").write_text(content)
    with pytest.raises(UsageError, match=r"encoder\.json does not describe an embedding cache"):
        run_embed(audio, out)
    assert {path.name: path.read_text() for path in out.iterdir()} == {"encoder.json": content}


@pytest.mark.parametrize("kind", ["directory", "dangling symlink", "deeply nested JSON"])
def test_embed_refuses_unreadable_encoder_json(audio, out, kind):
    out.mkdir()
    path = out / "encoder.json"
    if kind == "directory":
        path.mkdir()
    elif kind == "dangling symlink":
        path.symlink_to("absent")
    else:
        path.write_text("[" * 100_000)
    with pytest.raises(UsageError, match=r"encoder\.json does not describe an embedding cache"):
        run_embed(audio, out)
    assert list(out.iterdir()) == [path]


def test_embed_keeps_foreign_files_in_cache(audio, filled_cache):
    paths = [
        filled_cache / "shard-0001.h5",
        filled_cache / ".mine.tmp",
        filled_cache / "pending/mine.json",
    ]
    for path in paths:
        path.write_text("mine")
    assert run_embed(audio, filled_cache, verify=True) == (0, 4, 0)
    assert [path.read_text() for path in paths] == ["mine"] * 3


def test_embed_refuses_clip_that_is_too_long_once_resampled(tmp_path, out):
    soundfile.write(tmp_path / "slow.flac", np.zeros(200 * 3600, np.int16), 1)
    (clip,) = embed(tmp_path / "slow.flac", out=out, encoder="logmel").skipped
    assert clip.problem == "too large"
    assert "slow.flac" in clip.message


def test_embed_checks_frame_count_on_short_clips(audio, out):
    encoder = Projection()
    encoder.frame_samples = 79
    with pytest.raises(RuntimeError, match="Check its frame_samples") as caught:
        embed(audio, out=out, encoder=encoder)
    assert isinstance(caught.value, AacDatasetsError)
    assert not out.exists()


def test_embed_on_empty_root_suggests_download_with_audio(tmp_path):
    with pytest.raises(MissingDataError, match="download") as caught:
        embed("clotho:dev", root=tmp_path, encoder="logmel")
    assert "--download-audio" not in str(caught.value)


@pytest.mark.parametrize(
    ("argument", "expected_directory"),
    [("logmel", "data/embeddings/logmel"), ("x/logmel-pool-2", "x/logmel-pool-2")],
)
def test_missing_cache_suggests_named_encoder(
    audio, cli, tmp_path, monkeypatch, argument, expected_directory
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(MissingDataError) as caught:
        AudioFolder(audio, embeddings=argument)
    arguments = shlex.split(str(caught.value).rpartition("aac-datasets ")[2])
    cli(*({"SPEC": audio, "ROOT": "data"}.get(word, word) for word in arguments))
    assert EmbeddingCache(expected_directory).encoder.architecture == "logmel"


@pytest.mark.parametrize("problem", ["empty", "missing"])
def test_dataset_suggests_embed_only_once_skipped_clip_is_replaced(audio, out, problem):
    table_path = write_clip_table(audio)
    (audio / "a.wav").unlink()
    if problem == "empty":
        (audio / "a.wav").touch()
    assert run_embed(table_path, out) == (3, 0, 1)
    with pytest.raises(MissingDataError, match=rf"a\.wav is {problem}") as caught:
        AudioFolder(table_path, embeddings=out)
    assert "aac-datasets embed" not in str(caught.value)
    write_clip(audio / "a.wav")
    with pytest.raises(MissingDataError, match="aac-datasets embed"):
        AudioFolder(table_path, embeddings=out)


def test_embed_sigterm_abandons_busy_encoder_and_keeps_finished_clip(tmp_path, out):
    (tmp_path / "busy.py").write_text(BUSY_ENCODER)
    write_clip(tmp_path / "audio/sound.wav", 12, 8000)
    soundfile.write(tmp_path / "audio/silence.wav", np.zeros(8000), 8000)
    command = [sys.executable, "-m", "aac_datasets", "embed", "audio", "--out", out]
    options = ["--encoder", "busy.py:Busy", "--threads", "1"]
    with subprocess.Popen([*command, *options], cwd=tmp_path) as process:
        try:
            wait_until(lambda: (tmp_path / "started").exists() or process.poll() is not None)
            time.sleep(0.5)  # the main thread must first receive the finished clip
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 130
        finally:
            process.kill()
    assert read_stored_keys(out) == ["folder/sound.wav"]
