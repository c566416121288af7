"""The functions of `metrics.wer` that this package exports."""

from aac_datasets.metrics.wer import normalize_text, word_error_rate

__all__ = ["normalize_text", "word_error_rate"]
