"""Corpora as clip tables. A corpus is a manifest plus one reader of its metadata."""

from aac_datasets.corpora.registry import CORPORA, Corpus, get_corpus, read_split, read_splits
from aac_datasets.corpora.split import AudioLayout, CorpusFile, Split
from aac_datasets.corpora.table import ClipTable

__all__ = [
    "CORPORA",
    "AudioLayout",
    "ClipTable",
    "Corpus",
    "CorpusFile",
    "Split",
    "get_corpus",
    "read_split",
    "read_splits",
]
