import tracemalloc

import numpy as np
import pytest

from aac_datasets.audio import Audio, AudioInfo, iter_blocks
from aac_datasets.overlap import fingerprint
from aac_datasets.overlap.fingerprint import fingerprint_audio
from tests.support.sounds import SAMPLE_RATE, make_rain


def assert_fingerprints_equal(a, b):
    assert len(a.keys)
    np.testing.assert_array_equal(a.peaks, b.peaks)
    np.testing.assert_array_equal(a.keys, b.keys)


@pytest.mark.parametrize("rate", [8000, 44100])
def test_fingerprint_audio_is_independent_of_block_size(write_sounds, rate):
    path = (
        write_sounds("a", [np.c_[make_rain(0, 40, rate), make_rain(1, 40, rate)]], rate) / "000.wav"
    )
    assert_fingerprints_equal(
        *(fingerprint_audio(iter_blocks(path, size)) for size in (1001, 2**22))
    )


@pytest.mark.parametrize("frames", [599, 600, 603, 610, 737, 806])
def test_fingerprint_audio_is_independent_of_chunk_size(write_sounds, monkeypatch, frames):
    path = write_sounds("a", [make_rain(0, frames * 0.016)]) / "000.wav"
    recording = fingerprint_audio(iter_blocks(path))
    monkeypatch.setattr(fingerprint, "_CHUNK_FRAMES", 300)
    assert_fingerprints_equal(recording, fingerprint_audio(iter_blocks(path)))


def test_fingerprint_audio_streams_long_clip():
    def measure_peak_bytes(minutes):
        info = AudioInfo(SAMPLE_RATE, minutes * 60 * SAMPLE_RATE, 1, 16, "PCM_S")
        blocks = (
            Audio(make_rain(n, 10)[None].astype(np.float32), info) for n in range(6 * minutes)
        )
        tracemalloc.start()
        try:
            fingerprint_audio(blocks)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    samples_of_18_minutes = 18 * 60 * SAMPLE_RATE * 4
    assert measure_peak_bytes(20) - measure_peak_bytes(2) < samples_of_18_minutes / 10
