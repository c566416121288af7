import numpy as np
import pytest
import soundfile

from aac_datasets.speech.transcription import train
from tests.support.speech_corpus import synthesize_word, write_speech_corpus, write_whisper


@pytest.fixture(scope="session")
def whisper_directory(tmp_path_factory):
    return write_whisper(tmp_path_factory.mktemp("whisper"))


@pytest.fixture
def sets(tmp_path):
    return write_speech_corpus(tmp_path / "tones")


@pytest.fixture
def train_run(whisper_directory, sets, root, tmp_path):
    def run_training(out="run", **overrides):
        settings = {
            "model": whisper_directory,
            "epochs": 2,
            "batch_size": 5,
            "rate": 3e-3,
            "beam": 2,
        }
        options = {"root": root, "device": overrides.pop("device", "cpu")}
        return train(tmp_path / out, **sets, **options, settings=settings | overrides)

    return run_training


@pytest.fixture(scope="session")
def trained_run(whisper_directory, tmp_path_factory):
    """A run that transcribes the synthetic corpus without error, and the corpus's CSVs."""
    directory = tmp_path_factory.mktemp("tuned")
    sets = write_speech_corpus(directory / "tones")
    settings = {
        "model": whisper_directory,
        "window": 1,
        "epochs": 60,
        "batch_size": 6,
        "rate": 1e-2,
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AAC_DATASETS_CACHE_DIR", str(directory / "cache"))
        return train(directory / "run", **sets, device="cpu", settings=settings), sets


@pytest.fixture
def stereo_path(tmp_path):
    """A stereo file at 22,050 Hz with one word per second."""
    words = "mi do re re mi do".split()
    rng, samples = np.random.default_rng(1), np.zeros((len(words), 22_050))
    for second, word in zip(samples, words, strict=True):
        tone = synthesize_word(word, rng, 22_050)
        second[: len(tone)] = tone
    soundfile.write(tmp_path / "words.wav", np.stack([samples.flatten()] * 2, 1), 22_050)
    return tmp_path / "words.wav"
