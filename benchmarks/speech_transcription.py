"""Word error rate on the spoken digits of a held-out speaker: tuned, against pretrained."""

import json
from pathlib import Path

import jiwer
from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

from aac_datasets.fetch.hub import resolve_model_directory
from aac_datasets.speech.transcription import Transcriber, evaluate, train
from aac_datasets.speech.transcription.transcriber import Evaluation
from benchmarks.harness import Result, get_real_data_directory
from tests.support.fsdd import SPEAKERS, write_fsdd_tables

MODEL = "openai/whisper-tiny"
# Chosen on the validation speaker. The longest clip lasts 1.3 s.
SETTINGS = {
    "model": MODEL,
    "window": 2,
    "augment": True,
    "epochs": 4,
    "average": 3,
    "rate": 1e-4,
}


def run(scratch: Path) -> Result:
    sets = write_fsdd_tables(get_real_data_directory(), scratch)
    trained = train(scratch / "run", train=sets["train"], val=sets["val"], settings=SETTINGS)
    tuned = evaluate(trained.path, sets["test"])
    pretrained_model = Transcriber.load(MODEL, language="en")  # with its own window of 30 s
    # A beam makes the untuned model add words, so the baseline is the better of two searches.
    pretrained = {
        f"beam_{beam}": evaluate(pretrained_model, sets["test"], beam=beam) for beam in (1, 5)
    }
    librispeech_scores = {
        subset: _summarize(
            evaluate(pretrained_model, f"librispeech:{subset}", root=_get_librispeech_root())
        )
        for subset in ("test-clean", "train-clean-5")
    }
    details = {
        "held_out": SPEAKERS["test"][0],
        "tuned": _summarize(tuned),
        "pretrained": {search: _summarize(evaluation) for search, evaluation in pretrained.items()},
        "pretrained_on_librispeech": librispeech_scores,
    }
    # A run without errors counts as one error, so that the ratio is finite.
    ours = max(tuned.wer, 100 / len(tuned.counts))
    baseline = min(evaluation.wer for evaluation in pretrained.values())
    return Result(ours, baseline, "% WER", details=details, has_peer=False)


def _get_librispeech_root() -> Path:
    return get_real_data_directory() / "librispeech"


def _summarize(evaluation: Evaluation) -> dict[str, object]:
    """With two figures that show whether insertions or the normalisation decide the result."""
    spellings = json.loads((resolve_model_directory(MODEL) / "normalizer.json").read_bytes())
    whisper_normalizer = EnglishTextNormalizer(spellings)
    references = [whisper_normalizer(item.text) for item in evaluation.utterances.items]
    texts = list(map(whisper_normalizer, evaluation.transcriptions))
    score = evaluation.to_dict()
    return {
        "wer": round(score["wer"], 2),
        "interval": [round(end, 1) for end in score["intervals"]["wer"]],
        "words": score["words"],
        "clips_wrong": f"{(evaluation.counts[:, 0] > 0).sum()} of {score['clips']}",
        "wer_by_whispers_normaliser": round(100 * jiwer.wer(references, texts), 2),
    }
