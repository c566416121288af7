"""The `evaluate` command: read the references of a SPEC, match candidates to them, and score.

This is the only module of the package that reads SPECs.
"""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict, TypeVar, Unpack

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from aac_datasets.base.environment import PathLike, resolve_root
from aac_datasets.base.errors import DataError, UsageError, format_names
from aac_datasets.corpora import ClipTable
from aac_datasets.corpora.table import USER_CORPUS, build_clip_columns
from aac_datasets.metrics.bootstrap import DEFAULT_RESAMPLES, validate_resampling
from aac_datasets.metrics.candidates import clip_names, match_names, read_candidates
from aac_datasets.metrics.registry import DEFAULT_METRICS, parse_metrics
from aac_datasets.metrics.scorer import Scorer
from aac_datasets.metrics.scores import PairedTest, Scores, paired_test
from aac_datasets.selection import Selection, apply_criteria, parse_spec, read_selection
from aac_datasets.selection.availability import detect_layouts, get_on_disk_mask
from aac_datasets.selection.spec import Spec, describe_captioned_subsets, format_spec

log = logging.getLogger(__name__)

CandidateSource = PathLike | pd.DataFrame | Mapping[str, str]
ReferenceSource = Spec | ClipTable | Mapping[str, Sequence[str]]
_T = TypeVar("_T")


class EvaluationOptions(TypedDict, total=False):
    """The keyword arguments of `evaluate` and `compare_systems`."""

    root: PathLike | None
    metrics: str | Iterable[str]
    tokenization: str
    partial: bool
    resamples: int
    seed: int
    device: str
    sentence_model: str | None


def evaluate(
    candidates: CandidateSource, references: ReferenceSource, **options: Unpack[EvaluationOptions]
) -> Scores:
    """Score one system's captions.

    Args:
        candidates: A CSV or JSON file, a DataFrame, or a dict from file name to caption.
        references: A SPEC, a `ClipTable`, or a dict from file name to reference captions. With a
            Dataset or a DataFrame, the candidates of other clips are ignored.
        root: The data directory. Default: `$AAC_DATASETS_ROOT`, else the working directory.
        metrics: Names from `METRICS`. Default: `DEFAULT_METRICS`.
        tokenization: `ptb` (the default), `conette`, or `none` for pretokenized text.
        partial: Score only the clips that have a candidate, instead of requiring all.
        resamples: Number of bootstrap resamples. Default: 1,000.
        seed: Seed of the resampling. Default: 0.
        device: Device of the metrics that use a model. Default: `auto`.
        sentence_model: Hugging Face id or directory of the model for the `custom_` metrics.
    """
    return score_systems([candidates], references, **options)[0]


def compare_systems(
    first: CandidateSource,
    second: CandidateSource,
    references: ReferenceSource,
    **options: Unpack[EvaluationOptions],
) -> PairedTest:
    """Score two systems on the same clips, and test whether they differ.

    Args:
        first: The first system's candidates, as for `evaluate`.
        second: The second system's candidates.
        references: As for `evaluate`.
        **options: The keyword arguments of `evaluate`.
    """
    return paired_test(*score_systems([first, second], references, **options))


def score_systems(
    systems: Sequence[CandidateSource],
    reference_source: ReferenceSource,
    root: PathLike | None = None,
    metrics: str | Iterable[str] = DEFAULT_METRICS,
    tokenization: str = "ptb",
    partial: bool = False,
    resamples: int = DEFAULT_RESAMPLES,
    seed: int = 0,
    device: str = "auto",
    sentence_model: str | None = None,
) -> list[Scores]:
    """Score each of `systems` on the same clips. The other arguments are those of `evaluate`."""
    metrics = parse_metrics(metrics)
    validate_resampling(resamples, seed)
    if not all(
        isinstance(system, str | os.PathLike | pd.DataFrame | Mapping) for system in systems
    ):
        raise UsageError("Give candidates as a CSV or a dict by file name. Scorer takes lists.")
    references = _read_references(reference_source, resolve_root(root))
    captions = [references.match_candidates(system, partial) for system in systems]
    for system, by_row in zip(systems, captions, strict=True):
        if unpaired_rows := sorted(captions[0].keys() ^ by_row.keys()):
            names = clip_names(references.table)
            pair = "the two systems" if len(systems) == 2 else f"{systems[0]} and {system}"
            raise DataError(
                f"Only one of {pair} has a caption for "
                f"{format_names(names[row] for row in unpaired_rows)}. Give both the same clips."
            )
    rows = sorted(captions[0])
    scorer = Scorer.from_table(
        references.table.take(np.array(rows)),
        metrics,
        tokenization=tokenization,
        device=device,
        sentence_model=sentence_model,
    )
    results = [scorer.score([by_row[row] for row in rows], resamples, seed) for by_row in captions]
    for system, scores in zip(systems, results, strict=True):
        pairs = zip(scores.candidates, scores.references, strict=True)
        if not isinstance(system, Mapping) and all(text in texts for text, texts in pairs):
            log.warning(
                "Every candidate in %s is identical to a reference. If the predictions are in "
                "another column, select it with FILE::caption=COLUMN.",
                _describe_source(system),
            )
    return results


def _describe_source(source: object) -> str:
    return "the DataFrame" if isinstance(source, pd.DataFrame) else str(source)


@dataclass(frozen=True)
class _References:
    table: ClipTable
    selection: Selection | None = None  # None unless the references came from a SPEC

    def match_candidates(self, source: CandidateSource, partial: bool) -> dict[int, str]:
        """Return the candidate of each table row. Unless `partial`, a missing one is an error."""
        if isinstance(source, Mapping):
            origin, candidates = "the candidates", _convert_keys(source)
        else:
            origin, candidates = _describe_source(source), read_candidates(source)
        if not any(str(text).strip() for text in candidates.values()):
            raise DataError(f"There are no captions in {origin}.")
        names = clip_names(self.table)
        is_in_memory = self.selection is not None and self.selection.clips is not None
        if is_in_memory and candidates.keys() >= set(names):
            candidates = {name: candidates[name] for name in names}
        rows = match_names(candidates, self.table, origin)
        if is_in_memory:  # it may be a part of the set that was captioned
            rows = {name: row for name, row in rows.items() if row is not None} or rows
        if unknown := [name for name, row in rows.items() if row is None]:
            raise DataError(
                f"{len(unknown):,} of the {len(rows):,} names in {origin} are not clips of "
                f"{self.table.name} ({format_names(unknown)}), whose names look like {names[0]!r}. "
                "Check that these are the intended references."
            )
        captions = {row: candidates[name] for name, row in rows.items() if row is not None}
        if missing := [name for row, name in enumerate(names) if row not in captions]:
            if not (partial or self._equals_downloaded_rows(captions)):
                raise DataError(
                    f"{len(missing):,} of the {len(names):,} clips of {self.table.name} have no "
                    f"caption in {origin} ({format_names(missing)}). Caption them too or, if their "
                    "audio is unavailable, score only the others with --partial."
                )
            log.warning(
                "%s: scoring %s of its %s clips. Compare only with scores of the same clip list.",
                *(self.table.name, f"{len(captions):,}", f"{len(names):,}"),
            )
        if empty := [names[row] for row, text in captions.items() if not str(text).strip()]:
            log.warning("In %s, the caption of %s is empty.", origin, format_names(empty))
        return captions

    def _equals_downloaded_rows(self, rows: Iterable[int]) -> bool:
        """Return whether the corpus allows missing audio and `rows` are the clips on disk.

        A Dataset of such a corpus contains exactly those clips.
        """
        if self.selection is None or not self.selection.allows_missing:
            return False
        is_on_disk = get_on_disk_mask(self.selection, self.table)
        return set(rows) == set(np.flatnonzero(is_on_disk).tolist())


def _read_references(source: ReferenceSource, root: Path) -> _References:
    selection = None
    if isinstance(source, ClipTable):
        table = source
    elif isinstance(source, Mapping):
        table = _build_reference_table(_convert_keys(source), root)
    else:
        selection = parse_spec(format_spec(source, "captions"), root, layout=detect_layouts(root))
        if selection.subset is None and len(selection.splits) > 1:
            choices = ", ".join(f"{selection.name}:{split.subset}" for split in selection.splits)
            raise UsageError(f"Name the subset that holds the references: {choices}.")
        table, _ = apply_criteria(selection, read_selection(selection))
    if not pc.sum(pc.list_value_length(table.column("captions"))).as_py():
        raise UsageError(
            f"There are no reference captions in {table.name}. Give a subset that has some, or "
            "a CSV with `file_name` and `caption` or `caption_1`, `caption_2` and so on."
            + describe_captioned_subsets(table)
        )
    return _References(table, selection)


def _build_reference_table(references: Mapping[str, Any], root: Path) -> ClipTable:
    """Build a table from a dict whose values are captions or lists of captions."""
    captions = []
    for name, value in references.items():
        texts = [value] if isinstance(value, str) or not np.iterable(value) else list(value)
        if invalid := [text for text in texts if not isinstance(text, str)]:
            raise UsageError(f"A reference of {name!r} is {invalid[0]!r}, which is not a string.")
        captions.append(texts)
    columns = build_clip_columns(
        USER_CORPUS, USER_CORPUS, None, list(references), captions=captions
    )
    return ClipTable(USER_CORPUS, "the references", root, (columns,))


def _convert_keys(mapping: Mapping[Any, _T]) -> dict[str, _T]:
    """Return `mapping` with its keys, such as paths or integer ids, converted to strings."""
    converted: dict[str, _T] = {}
    for key, value in mapping.items():
        if str(key) in converted:
            raise UsageError(f"Two keys name the clip {str(key)!r}. Keep one.")
        converted[str(key)] = value
    return converted
