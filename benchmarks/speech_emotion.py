"""The CCC of audio features on unseen EmoDB speakers, against the control.

The arousal is constructed from the emotion labels. Validation speakers choose the epoch, the
feature and the head, on both sides. The text path is checked on template-made transcripts.
"""

from pathlib import Path

from aac_datasets.base.errors import DownloadError
from aac_datasets.fetch.hub import resolve_model_directory
from aac_datasets.speech import emotion
from benchmarks.harness import BenchmarkUnavailableError, Result, get_real_data_directory
from tests.support.emodb import write_emodb_corpus
from tests.support.emotion_corpus import write_emotion_corpus

WAV2VEC, BERT = "facebook/wav2vec2-base-960h", "google-bert/bert-base-multilingual-cased"


class Concordance(Result):
    @property
    def ratio(self) -> float:
        """The ratio of the losses, 1 - CCC: the control's CCC may be zero or below."""
        return (1 - self.baseline) / (1 - self.ours)


def select_best_on_validation(results: list[emotion.Result]) -> dict[str, emotion.Result]:
    return {result.feature: result for result in sorted(results, key=lambda r: r.val_ccc)}


def describe_results(results: list[emotion.Result]) -> dict[str, str]:
    best = select_best_on_validation(results)
    return {name: f"{result.test_ccc:.3f} ({result.head})" for name, result in best.items()}


def run(scratch: Path) -> Result:
    emodb_corpus = write_emodb_corpus(get_real_data_directory() / "emodb", scratch / "emodb")
    try:
        for model in (WAV2VEC, BERT):
            resolve_model_directory(model)
    except DownloadError as error:
        raise BenchmarkUnavailableError(str(error)) from error
    options = {"root": scratch, "settings": {"plots": 0}}
    audio_results = emotion.train(
        emodb_corpus, scratch / "audio", features=["logmel", f"hf:{WAV2VEC}"], **options
    )
    details = {"EmoDB, constructed arousal": describe_results(audio_results)}

    options |= {"features": [f"text:{BERT}", "tfidf"], "heads": ["linear", "gru64"]}
    for words in ("seen", "unseen"):
        corpus = write_emotion_corpus(
            scratch / words, (8, 3, 3), 20, unseen_words=words == "unseen"
        )
        text_results = emotion.train(corpus, scratch / f"text-{words}", **options)
        for target in ("arousal", "valence"):
            target_results = [result for result in text_results if result.target == target]
            details[f"template-made transcripts, {words} words, {target}"] = describe_results(
                target_results
            )

    best = select_best_on_validation(audio_results)
    control = best.pop("speaking")
    ours = max(best.values(), key=lambda result: result.val_ccc)
    return Concordance(ours.test_ccc, control.test_ccc, "CCC", True, details, has_peer=False)
