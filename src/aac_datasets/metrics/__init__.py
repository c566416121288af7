"""Caption metrics, with bootstrap confidence intervals and paired tests."""

from aac_datasets.metrics.candidates import clip_names, read_candidates, write_candidates
from aac_datasets.metrics.evaluation import compare_systems, evaluate
from aac_datasets.metrics.registry import DEFAULT_METRICS, METRICS
from aac_datasets.metrics.scorer import Scorer
from aac_datasets.metrics.scores import PairedTest, Scores, paired_test
from aac_datasets.metrics.tokenization import TOKENIZATIONS, normalize_caption

__all__ = [
    "DEFAULT_METRICS",
    "METRICS",
    "TOKENIZATIONS",
    "PairedTest",
    "Scorer",
    "Scores",
    "clip_names",
    "compare_systems",
    "evaluate",
    "normalize_caption",
    "paired_test",
    "read_candidates",
    "write_candidates",
]
