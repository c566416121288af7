import pytest

from tests.support.emotion_corpus import write_emotion_corpus


@pytest.fixture
def corpus(tmp_path):
    return write_emotion_corpus(tmp_path / "my corpus")


@pytest.fixture
def write_file(tmp_path):
    def write_text(name, text, encoding="utf-8"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write_text
