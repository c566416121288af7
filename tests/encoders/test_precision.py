import json
import shutil
from functools import partial

import pytest
import soundfile
import torch

from aac_datasets.base.errors import DataError
from aac_datasets.cache import embed
from tests.cache.clips import (
    compute_embeddings,
    open_embeddings,
    read_all_rows,
    write_audio_directory,
    write_clip,
)
from tests.encoders.custom_encoder import Projection
from tests.encoders.helpers import compute_mean_cosine


@pytest.fixture(autouse=True)
def min_seconds(monkeypatch):
    """Sets the shortest job that uses a reduced arithmetic. By default, every job does."""
    set_limit = partial(monkeypatch.setattr, "aac_datasets.backends.precision._MIN_CPU_SECONDS")
    set_limit(0)
    return set_limit


class Reduced(Projection):
    """Has a reduced arithmetic on any processor."""

    def fast(self, arithmetic=None):
        encoder = super().fast()
        encoder.arithmetic = "int8"
        return encoder


class Inaccurate(Reduced):
    def __init__(self, error):
        super().__init__()
        self.error, self.calls = error, []

    def encode(self, waveforms):
        self.calls.append(self.arithmetic)
        error = self.error if self.identity.precision == "fast" else 0
        return [frames + error * frames.flip(1) for frames in super().encode(waveforms)]


def test_embed_fast_reports_agreement_and_uses_separate_cache(tmp_path, cli, weights, convnext):
    audio = write_audio_directory(tmp_path / "audio")
    command = "embed", audio, "--root", tmp_path, "--weights", weights, "--device", "cpu"
    is_reduced = convnext.fast().arithmetic != "float32"
    expected = "with float32 to a cosine of " if is_reduced else "computed in float32"
    assert expected in cli(*command, "--precision", "fast").stdout
    write_clip(audio / "new.wav")
    report = json.loads(cli(*command, "--precision", "fast", "--json").stdout)
    assert (report["embedded"], report["encoder"]["precision"]) == (1, "fast")
    assert report["agreement"]["arithmetic"] == convnext.fast().arithmetic
    assert report["agreement"]["cosine"] > 0.999
    assert report["folder"].endswith("-fast")
    actual = read_all_rows(open_embeddings(audio, report["folder"]))
    assert min(map(compute_mean_cosine, actual, compute_embeddings(audio, convnext))) > 0.999
    assert "precision fast, not float32" in cli(*command, "--out", report["folder"]).stderr


@pytest.mark.parametrize("error", [0.06, torch.nan])
def test_embed_fast_refuses_low_agreement_without_claiming_directory(tmp_path, error):
    audio, options = write_audio_directory(tmp_path / "audio"), {"out": tmp_path / "out"}
    with pytest.raises(DataError, match=r"below 0.999 .*Leave out --precision fast"):
        embed(audio, encoder=Inaccurate(error), precision="fast", **options)
    report = embed(audio, encoder=Inaccurate(error), **options)
    assert (report.embedded, report.agreement) == (4, None)


def test_embed_fast_sample_skips_bad_clips_and_accepts_silence(tmp_path):
    audio = write_clip(tmp_path / "audio/sound.wav", 30).parent
    soundfile.write(audio / "silence.wav", [0.0] * 8000, 8000)
    soundfile.write(audio / "absurd rate.wav", [0.0] * 8000, 2**30)
    soundfile.write(audio / "huge.wav", [3e38] * 8000, 8000, "FLOAT")
    for number in range(5):
        (audio / f"{number}.wav").touch()
    report = embed(audio, out=tmp_path / "out", encoder=Inaccurate(0.02), precision="fast")
    assert (report.embedded, report.agreement.clips, report.agreement.seconds) == (2, 2, 5)
    assert 0.999 < report.agreement.cosine < 0.99995


class Lossy(Reduced):
    """In reduced precision, has `error` on clips whose peak is at most `max_peak`."""

    def __init__(self, error, max_peak):
        super().__init__()
        self.error, self.max_peak = error, max_peak

    def encode(self, waveforms):
        errors = [
            self.error * (self.arithmetic == "int8" and clip.abs().max() <= self.max_peak)
            for clip in waveforms
        ]
        return [x + e * x.flip(1) for x, e in zip(super().encode(waveforms), errors, strict=True)]


@pytest.mark.parametrize(
    ("error", "max_peak", "is_used"), [(0.005, 9, True), (0.03, 9, False), (0.5, 1e-3, False)]
)
def test_embed_fast_falls_back_to_float32_without_margin(tmp_path, error, max_peak, is_used):
    path = write_clip(tmp_path / "a.wav")
    report = embed(path, out=tmp_path / "out", encoder=Lossy(error, max_peak), precision="fast")
    assert report.agreement.is_used is is_used
    difference = (
        open_embeddings(path, report.folder).read(0) - compute_embeddings(path, Projection())[0]
    )
    assert bool(difference.abs().max() > 1e-4) is is_used


def test_fast_is_float32_for_encoder_that_declares_no_arithmetics():
    assert Projection().fast().arithmetic == "float32"


def test_embed_fast_makes_no_check_without_reduced_arithmetic(tmp_path):
    path = write_clip(tmp_path / "a.wav")
    agreement = embed(path, out=tmp_path / "out", encoder=Projection(), precision="fast").agreement
    assert (agreement.arithmetic, agreement.clips, agreement.is_used) == ("float32", 0, False)


@pytest.mark.parametrize(("limit", "is_used"), [(1.5, True), (1.6, False)])
def test_embed_fast_uses_reduced_arithmetic_from_minimum_duration(
    tmp_path, min_seconds, limit, is_used
):
    min_seconds(limit)
    write_clip(tmp_path / "a.wav", 9)
    (table_path := tmp_path / "clips.csv").write_text(
        "file_name,start,end\na.wav,0,1\na.wav,2,2.5\n"
    )
    encoder = Inaccurate(0.001)
    report = embed(table_path, out=tmp_path / "out", encoder=encoder, precision="fast")
    assert (report.agreement.is_used, report.agreement.seconds) == (is_used, 1.5 * is_used)
    assert (report.encoder.precision, encoder.calls[-1]) == (
        "fast",
        "int8" if is_used else "float32",
    )


def test_embed_fast_does_not_count_copies_of_cached_files(tmp_path, min_seconds):
    min_seconds(1)
    options = {"out": tmp_path / "out", "encoder": Inaccurate(0.001), "precision": "fast"}
    assert embed(write_audio_directory(tmp_path / "a"), **options).agreement.is_used
    assert not embed(shutil.copytree(tmp_path / "a", tmp_path / "b"), **options).agreement.clips
    assert embed(write_audio_directory(tmp_path / "c", "other"), **options).agreement.is_used
