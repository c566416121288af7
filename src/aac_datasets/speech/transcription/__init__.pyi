from .corpora import download_librispeech as download_librispeech
from .corpora import read_speech as read_speech
from .training import train as train
from .training import transfer_table as transfer_table
from .transcriber import Transcriber as Transcriber
from .transcriber import evaluate as evaluate
from .wer import normalize_text as normalize_text
from .wer import word_error_rate as word_error_rate
