"""A speech recognizer that is held to GRID's grammar: PocketSphinx, with its English model."""

from aac_datasets.audio import Samples
from aac_datasets.base.environment import check_extra_installed
from aac_datasets.corpora.grid import GRAMMAR
from aac_datasets.metrics.speech_quality import normalize_peak

RECOGNIZER_NAME = "PocketSphinx en-us, held to GRID's grammar"


class GridRecognizer:
    """Transcribes one sentence at a time. Not thread-safe."""

    def __init__(self) -> None:
        check_extra_installed("vision", "The word error rate", "pocketsphinx", "jiwer")
        from pocketsphinx import Decoder

        self._decoder = Decoder(lm=None, bestpath=False, loglevel="FATAL")
        self._decoder.add_word("z(2)", "Z EH D")  # GRID's speakers are British
        sentence = " ".join(f"({'|'.join(choices.values())})" for choices in GRAMMAR)
        grammar = f"#JSGF V1.0; grammar grid; public <sentence> = {sentence};"
        self._decoder.add_jsgf_string("grid", grammar)
        self._decoder.activate_search("grid")

    def transcribe(self, samples: Samples) -> str:
        """Return the sentence in mono 16 kHz `samples`, or "" if no sentence fits them."""
        decoder = self._decoder
        decoder.reinit_feat()  # otherwise its noise estimate carries over from the previous clip
        decoder.start_utt()
        decoder.process_raw((30_000 * normalize_peak(samples)).astype("<i2").tobytes(), False, True)
        decoder.end_utt()
        hypothesis = decoder.hyp()
        return str(hypothesis.hypstr) if hypothesis else ""
