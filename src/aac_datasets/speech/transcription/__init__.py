"""Transcription by transfer learning: tune Whisper, score it, and transcribe files."""

from typing import TYPE_CHECKING

from aac_datasets.base.lazy import lazy_exports

if TYPE_CHECKING:
    from aac_datasets.speech.transcription.corpora import read_speech
    from aac_datasets.speech.transcription.corpora.download import download_librispeech
    from aac_datasets.speech.transcription.evaluation import evaluate
    from aac_datasets.speech.transcription.job import train
    from aac_datasets.speech.transcription.scoring import normalize_text, word_error_rate
    from aac_datasets.speech.transcription.table import transfer_table
    from aac_datasets.speech.transcription.transcriber import Transcriber

__all__ = [
    "Transcriber",
    "download_librispeech",
    "evaluate",
    "normalize_text",
    "read_speech",
    "train",
    "transfer_table",
    "word_error_rate",
]

__getattr__ = lazy_exports(
    __name__,
    {
        "corpora": "read_speech",
        "corpora.download": "download_librispeech",
        "evaluation": "evaluate",
        "job": "train",
        "scoring": "normalize_text word_error_rate",
        "table": "transfer_table",
        "transcriber": "Transcriber",
    },
)
