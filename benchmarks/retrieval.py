"""mAP@10 of text-to-audio retrieval on WavCaps `test`: VGGish frames, 2,000 candidates.

Ours is the recipe `retrieval` with its default settings. The baseline is ridge regression from the
mean and the deviation of a clip's frames to its caption's TF-IDF vector, ranked by cosine.
"""

import csv
import time
from pathlib import Path

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer

from aac_datasets import train
from aac_datasets.metrics.ranking import compute_query_scores, compute_relevant_ranks
from benchmarks.harness import Result
from benchmarks.vggish import unpack_vggish

RIDGE_PENALTY = 1000


def read_features(table: Path) -> tuple[np.ndarray, list[str]]:
    """Return the (clips, 256) means and deviations of the frames, and the captions."""
    with table.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    arrays = (np.load(table.parent / row["file_name"]).astype(np.float64) for row in rows)
    features = np.array([[*frames.mean(0), *frames.std(0)] for frames in arrays])
    return features, [row["caption"] for row in rows]


def score_ridge(training_table: Path, test_table: Path) -> dict[str, float]:
    inputs, captions = read_features(training_table)
    test_inputs, queries = read_features(test_table)
    mean, deviation = inputs.mean(0), inputs.std(0)
    inputs, test_inputs = (inputs - mean) / deviation, (test_inputs - mean) / deviation
    vectorizer = TfidfVectorizer()
    targets = vectorizer.fit_transform(captions)
    gram = inputs.T @ inputs + RIDGE_PENALTY * np.eye(inputs.shape[1])
    predicted = test_inputs @ np.linalg.solve(gram, inputs.T @ targets) + targets.mean(0).A
    predicted /= np.linalg.norm(predicted, axis=1, keepdims=True)
    similarities = vectorizer.transform(queries) @ predicted.T
    ranks = [compute_relevant_ranks(scores, [row]) for row, scores in enumerate(similarities)]
    return {name: float(values.mean()) for name, values in compute_query_scores(ranks).items()}


def run(scratch: Path) -> Result:
    tables = unpack_vggish("wavcaps", scratch)
    start = time.process_time()
    result = train(scratch / "run", "retrieval", **tables, encoder="precomputed", root=scratch)
    processor_seconds = time.process_time() - start
    (ours,), baseline = result.scores.values(), score_ridge(tables["train"], tables["test"])
    details = {
        "scores": {name: ours[name] for name in baseline},
        "interval": ours["intervals"]["map_at_10"],
        "baseline_scores": baseline,
        "validation": result.outcome.best_score,
        "processor_seconds": round(processor_seconds),
        "trainable_parameters": result.parameters.trainable,
    }
    return Result(ours["map_at_10"], baseline["map_at_10"], "mAP@10", True, details, has_peer=False)
