"""BLEU, ROUGE-L and CIDEr-D of CoNeTTE's 1,045 Clotho captions, against pycocoevalcap."""

import csv
from pathlib import Path

import numpy as np
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge
from threadpoolctl import threadpool_limits

from aac_datasets.metrics import Scorer, ptb
from benchmarks.harness import Result, get_real_data_directory, measure_interleaved, measure_seconds


def run(scratch: Path) -> Result:
    with (get_real_data_directory().parent / "golden" / "clotho_eval_scores.csv").open(
        encoding="utf-8"
    ) as file:
        rows = list(csv.DictReader(file))
    names = [row["file_name"] for row in rows]
    candidates = [row["candidate"] for row in rows]
    references = [[row[f"reference_{n}"] for n in range(1, 6)] for row in rows]

    def score_ours() -> list[np.ndarray]:
        """Includes tokenization with a cold cache, and intervals. The peer does neither."""
        ptb.tokenize_span.cache_clear()
        return list(Scorer(references, names=names).score(candidates).per_clip.values())

    def score_peer() -> list[np.ndarray]:
        inputs = dict(enumerate(references)), {n: [text] for n, text in enumerate(candidates)}
        bleu = Bleu(4).compute_score(*inputs, verbose=0)[1]
        return [*bleu, Rouge().compute_score(*inputs)[1], Cider().compute_score(*inputs)[1]]

    prepared = Scorer(references)
    sides = score_ours, score_peer, lambda: prepared.corpus_scores(candidates)
    with threadpool_limits(1):
        difference = float(np.abs(np.array(score_ours()) - score_peer()).max())
        *medians, prepared_seconds = measure_interleaved(
            *(lambda side=side: measure_seconds(side) for side in sides), rounds=9
        )
    if difference > 1e-9:
        raise RuntimeError(f"The two sides' scores differ by {difference}.")
    details = {
        "clips": len(rows),
        "largest_difference": difference,
        "seconds_with_prepared_references": round(prepared_seconds, 4),
    }
    return Result(*medians, "s", details=details)
