"""Clip selection: SPECs, exclusions, duration limits, and availability on disk."""

from aac_datasets.selection.filters import Removal, apply_criteria, read_selection
from aac_datasets.selection.spec import Criteria, Selection, build_corpus_selection, parse_spec

__all__ = [
    "Criteria",
    "Removal",
    "Selection",
    "apply_criteria",
    "build_corpus_selection",
    "parse_spec",
    "read_selection",
]
