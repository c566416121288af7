from pathlib import Path

from tests.support.librispeech import publish_librispeech
from tests.support.speech_corpus import write_whisper


def prepare(request):
    write_whisper(Path("small-whisper"))
    for subset in ("train-clean-5", "dev-clean", "test-clean"):
        publish_librispeech(request.getfixturevalue("publish"), subset)
