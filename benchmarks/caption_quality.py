"""CIDEr-D of the recipe `medium` on real captions, against CoNeTTE's method.

Both sides train with `train` on the same VGGish frames, and are scored on the `test` split. All
settings were chosen on WavCaps' `val`. MusicCaps gets the same ones, with higher length limits.

To run one corpus, and to keep its runs so that a repeated command resumes:

    python -m benchmarks.caption_quality OUTPUT_DIRECTORY [wavcaps] [musiccaps]
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

from aac_datasets import train
from aac_datasets.metrics import compare_systems
from aac_datasets.training.run_directory import read_json, write_json
from benchmarks.harness import Result
from benchmarks.vggish import unpack_vggish

# `reranker.sentence_model` is the first of these too. The second is independent of the training.
SENTENCE_MODELS = "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"
CORPUS_SETTINGS: dict[str, dict[str, Any]] = {
    "wavcaps": {},
    "musiccaps": {"max_words": 100, "max_tokens": 101},
}
SHARED_SETTINGS = {"precision": "bfloat16", "validate_every": 8, "metrics": ["cider_d"]}
# One decoder with mixup, SpecAugment and label smoothing, and CoNeTTE's beam search of width 3.
BASELINE_SETTINGS = {
    "epochs": 12,
    "width": 256,
    "heads": 8,
    "layers": 2,
    "feedforward": 512,
    "projection_dropout": 0.2,
    "batch_size": 64,
    "learning_rate": 1e-3,
    "weight_decay": 0.1,
    "label_smoothing": 0.1,
    "min_tokens": 3,
    "average": 1,
}
SYSTEMS = {"ours": ("medium", {}), "baseline": ("default", BASELINE_SETTINGS)}


def train_system(
    system: str, corpus: str, tables: dict[str, Path], output_directory: Path
) -> dict[str, Any]:
    """Train `system` and caption `test`. Return the predictions' path and the time that it took."""
    record_path = output_directory / f"{corpus}-{system}.json"
    if not record_path.exists():
        recipe, settings = SYSTEMS[system]
        start_time, start_processor_time = time.perf_counter(), time.process_time()
        result = train(
            output_directory / f"{corpus}-{system}",
            recipe,
            **tables,
            encoder="precomputed",
            settings=SHARED_SETTINGS | CORPUS_SETTINGS[corpus] | settings,
            root=output_directory,
        )
        (predictions,) = result.predictions.values()
        record = {
            "predictions": str(predictions),
            "parameters": result.parameters.trainable,
            "seconds": round(time.perf_counter() - start_time),
            "processor_seconds": round(time.process_time() - start_processor_time),
        }
        write_json(record_path, record)
    return dict(read_json(record_path))


def measure_corpus(corpus: str, output_directory: Path) -> dict[str, Any]:
    """Return both systems' scores and paired tests, and store them as `<corpus>.json`."""
    tables = unpack_vggish(corpus, output_directory)
    records = {name: train_system(name, corpus, tables, output_directory) for name in SYSTEMS}
    predictions = [record.pop("predictions") for record in records.values()]
    results: dict[str, Any] = {"training_and_decoding": records}
    for model in SENTENCE_MODELS:
        test = compare_systems(
            *predictions,
            tables["test"],
            root=output_directory,
            metrics=["cider_d", "rouge_l", "vocabulary", "custom_sbert_sim"],
            sentence_model=model,
        )
        for metric, ours in test.first.corpus.items():
            paired = test.differences.get(metric)
            key = f"similarity by {model}" if metric == "custom_sbert_sim" else metric
            scores = {"ours": ours, "baseline": test.second.corpus[metric]}
            results[key] = scores | (paired.to_dict() if paired else {})
        write_json(output_directory / f"{corpus}.json", results)
    return results


def run(scratch: Path) -> Result:
    details = {corpus: measure_corpus(corpus, scratch) for corpus in CORPUS_SETTINGS}
    scores = details["wavcaps"]["cider_d"]
    unit = "CIDEr-D on WavCaps"
    return Result(scores["ours"], scores["baseline"], unit, True, details, has_peer=False)


if __name__ == "__main__":
    for name in sys.argv[2:] or CORPUS_SETTINGS:
        print(json.dumps({name: measure_corpus(name, Path(sys.argv[1]).resolve())}, indent=2))
