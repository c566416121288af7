import numpy as np
import pytest
import soundfile

from aac_datasets.corpora.user_data import build_file_table, find_audio_files
from aac_datasets.overlap.pipeline import fingerprint_clips
from tests.support.sounds import SAMPLE_RATE


@pytest.fixture
def write_sounds(tmp_path):
    """Write sounds as 000.wav, 001.wav, ... so that their rows are in the order given."""

    def write_sounds(name, sounds, rate=SAMPLE_RATE, subtype="PCM_16"):
        directory = tmp_path / name
        directory.mkdir(exist_ok=True)
        for number, samples in enumerate(sounds):
            soundfile.write(directory / f"{number:03}.wav", np.clip(samples, -1, 1), rate, subtype)
        return directory

    return write_sounds


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def fingerprint(store):
    def fingerprint(directory, workers=1):
        return fingerprint_clips(
            build_file_table(directory, list(find_audio_files(directory))), store, workers
        )

    return fingerprint


@pytest.fixture
def clips(write_sounds, fingerprint):
    return lambda *arguments, **options: fingerprint(write_sounds(*arguments, **options))
