from pathlib import Path

from tests.support.emotion_corpus import write_emotion_corpus, write_lexicon


def prepare(request):
    corpus = write_emotion_corpus(Path("my_corpus"), (2, 1, 1), segment_count=6)
    write_lexicon(Path("lexicon.csv"))
    Path("interview.wav").write_bytes((corpus / "audio/test_1.wav").read_bytes())
    Path("interview.csv").write_bytes((corpus / "transcripts/test_1.csv").read_bytes())
