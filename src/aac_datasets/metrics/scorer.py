"""`Scorer` prepares the references once, and scores any number of systems against them."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self
from unicodedata import normalize

import numpy as np

from aac_datasets.base.errors import DataError, UsageError, format_names, validate_choice
from aac_datasets.corpora.table import ClipTable
from aac_datasets.corpora.user_data import build_file_table
from aac_datasets.metrics.bootstrap import (
    DEFAULT_RESAMPLES,
    FloatArray,
    PooledScore,
    compute_intervals,
)
from aac_datasets.metrics.candidates import clip_names
from aac_datasets.metrics.ptb import tokenize_ptb
from aac_datasets.metrics.registry import DEFAULT_METRICS, VOCABULARY, MetricSet, parse_metrics
from aac_datasets.metrics.scores import Scores
from aac_datasets.metrics.tokenization import (
    TOKENIZATIONS,
    describe_splitting,
    detect_unspaced_scripts,
    split_characters,
)

log = logging.getLogger(__name__)

MAX_CAPTION_CHARACTERS = 10_000
CANDIDATES_ONLY_TOKENIZATION = "none for candidates, ptb for references"

ClipSelector = Iterable[int | str]  # indices into the references, or names


class Scorer:
    """Scores lists of candidate captions against fixed references.

    The constructor loads every model and test-runs every Java program that `metrics` need.

    Every method takes `clips`, to score a subset. CIDEr-D keeps the document frequencies of all the
    references, so a clip's score does not depend on the subset. For those of the subset alone, as
    `evaluate --partial` uses, construct a scorer from its references.

    Args:
        references: The reference captions of each clip.
        metrics: Names from `METRICS`.
        names: The file name of each clip, for messages and for `clip_list_hash`.
        tokenization: A key of `TOKENIZATIONS`.
        device: Device of the metrics that use a model.
        sentence_model: Hugging Face id or directory of the model for the `custom_` metrics.
    """

    def __init__(
        self,
        references: Sequence[Sequence[str]],
        metrics: str | Iterable[str] = DEFAULT_METRICS,
        *,
        names: Sequence[str] | None = None,
        tokenization: str = "ptb",
        device: str = "auto",
        sentence_model: str | None = None,
    ) -> None:
        validate_choice("tokenization", tokenization, TOKENIZATIONS)
        self.metrics, self.tokenization = parse_metrics(metrics), tokenization
        self._tokenize = TOKENIZATIONS[tokenization]
        self._has_names = names is not None
        self._table: ClipTable | None = None
        self.names = [f"clip {n}" for n in range(len(references))] if names is None else list(names)
        if len(self.names) != len(references):
            raise UsageError(f"There are {len(self.names):,} names for {len(references):,} clips.")
        if not self.names:
            raise UsageError("There are no clips to score.")
        if isinstance(references, Mapping) or any(isinstance(texts, str) for texts in references):
            raise UsageError("Give a list of reference captions for each clip, not one string.")
        # Blank strings that pad a clip's list are dropped, because they would lower its scores.
        self.references = [[t for t in texts if str(t).strip()] for texts in references]
        clips = list(zip(self.names, self.references, strict=True))
        if unreferenced := [name for name, captions in clips if not captions]:
            raise DataError(
                f"There is no reference caption for {format_names(unreferenced)}. Add one for each."
            )
        texts = [text for captions in self.references for text in captions if isinstance(text, str)]
        scripts = detect_unspaced_scripts(texts)
        self._character_scripts = () if tokenization == "none" else scripts
        if scripts and tokenization == "none" and all(len(text.split()) == 1 for text in texts):
            log.warning(
                "The %s references contain no spaces, so tokenization 'none' makes each caption "
                "one token. Segment the captions into words, or use the default tokenization.",
                " and ".join(scripts),
            )
        if self._character_scripts:
            self.tokenization += f", {describe_splitting(self._character_scripts)}"
        tokens = [
            [self._tokenize_caption(name, text) for text in captions] for name, captions in clips
        ]
        self._metric_set = MetricSet(tokens, self.metrics, device, sentence_model)

    @classmethod
    def from_table(
        cls,
        table: ClipTable,
        metrics: str | Iterable[str] = DEFAULT_METRICS,
        references: Sequence[Sequence[str]] | None = None,
        **options: Any,
    ) -> Self:
        """Create a scorer for the clips of `table`.

        Args:
            table: Provides the clip names and, by default, the references.
            metrics: Names from `METRICS`.
            references: Replaces the table's captions.
            **options: Passed to the constructor. The captions of a published corpus are raw text,
                so for those `tokenization="none"` applies to the candidates only.
        """
        references = table.values("captions") if references is None else references
        tokenize_references = options.get("tokenization") == "none" and not table.is_user_data
        if tokenize_references:
            references = [[" ".join(tokenize_ptb(text)) for text in texts] for texts in references]
        scorer = cls(references, metrics, names=clip_names(table), **options)
        scorer._table = table
        if tokenize_references:
            scorer.tokenization = CANDIDATES_ONLY_TOKENIZATION
        return scorer

    @cached_property
    def clip_list_hash(self) -> str | None:
        """SHA-256 of the sorted clip names, or None if `names` was not given."""
        return self._hash_clips(range(len(self.names)))

    def corpus_scores(
        self,
        candidates: Sequence[str],
        metrics: str | Iterable[str] | None = None,
        *,
        clips: ClipSelector | None = None,
    ) -> dict[str, float]:
        """Return the corpus-level scores, without intervals.

        Args:
            candidates: One caption per clip, in the order of `clips`.
            metrics: A subset of this scorer's metrics. Default: all of them.
            clips: Indices or names of the clips. Default: all, in the order of the references.
        """
        selected = self.metrics if metrics is None else parse_metrics(metrics, self.metrics)
        return self._compute_scores(candidates, selected, self._resolve_clips(clips))[0]

    def score_candidates(
        self,
        candidates: Sequence[Sequence[str]],
        metrics: str | Iterable[str] | None = None,
        *,
        clips: ClipSelector | None = None,
    ) -> dict[str, FloatArray]:
        """Score several candidates for each clip, as reranking and reinforcement learning do.

        Args:
            candidates: A list of captions per clip, in the order of `clips`.
            metrics: A subset of this scorer's metrics. Default: all but `vocabulary`.
            clips: Indices or names, which may repeat. Default: all, in the order of the references.

        Returns:
            The (clips, candidates) scores of each metric. NaN pads the rows of shorter lists.
        """
        choices = [name for name in self.metrics if name != VOCABULARY]
        selected = parse_metrics(choices if metrics is None else metrics, choices)
        indices = self._resolve_clips(clips) or range(len(self.names))
        if len(candidates) != len(indices) or any(
            isinstance(texts, str) or not len(texts) for texts in candidates
        ):
            raise UsageError(
                f"Give a non-empty list of candidates for each of the {len(indices):,} clips."
            )
        counts = np.array(list(map(len, candidates)))
        captions = [text for texts in candidates for text in texts]
        _, pooled = self._compute_scores(captions, selected, np.repeat(indices, counts).tolist())
        is_present = np.arange(counts.max()) < counts[:, None]
        scores = {name: np.full(is_present.shape, np.nan) for name in pooled}
        for name, values in scores.items():
            values[is_present] = pooled[name].per_item
        return scores

    def score(
        self,
        candidates: Sequence[str],
        resamples: int = DEFAULT_RESAMPLES,
        seed: int = 0,
        *,
        clips: ClipSelector | None = None,
    ) -> Scores:
        """Return the corpus-level and per-clip scores, with bootstrap intervals.

        Args:
            candidates: One caption per clip, in the order of `clips`.
            resamples: Number of bootstrap resamples.
            seed: Seed of the resampling.
            clips: Distinct indices or names. Default: all, in the order of the references.
        """
        indices = self._resolve_clips(clips)
        names, references, clip_list_hash = self.names, self.references, self.clip_list_hash
        if indices:
            if len(set(indices)) < len(indices):
                raise UsageError("clips repeats a clip. Use score_candidates for several captions.")
            names, references = [names[i] for i in indices], [references[i] for i in indices]
            if len(indices) < len(self.names):
                clip_list_hash = self._hash_clips(indices)
        corpus, pooled = self._compute_scores(candidates, self.metrics, indices)
        return Scores(
            corpus,
            compute_intervals(pooled, resamples, seed),
            clip_list_hash,
            self.tokenization,
            resamples,
            seed,
            self._metric_set.models,
            names,
            list(candidates),
            references,
            pooled,
        )

    def _hash_clips(self, indices: Sequence[int]) -> str | None:
        if not self._has_names:
            return None
        if self._table is not None:
            return self._table.take(np.array(indices)).compute_clip_list_hash()
        return build_file_table(Path(), [self.names[i] for i in indices]).compute_clip_list_hash()

    @cached_property
    def _indices_by_name(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names)}

    def _resolve_clips(self, clips: ClipSelector | None) -> list[int] | None:
        if clips is None:
            return None
        items = clips.tolist() if hasattr(clips, "tolist") else clips  # an array or a tensor
        if isinstance(items, str) or not np.iterable(items) or not (items := list(items)):
            raise UsageError(f"clips is {clips!r}. Give a non-empty list of indices or names.")
        indices = []
        for clip in items:
            index = self._indices_by_name.get(clip) if isinstance(clip, str) else clip
            is_integer = isinstance(index, int | np.integer) and not isinstance(index, bool)
            if index is None or not (is_integer and 0 <= index < len(self.names)):
                raise UsageError(
                    f"clips contains {clip!r}. Give indices from 0 to {len(self.names) - 1}, or "
                    f"names such as {self.names[0]!r}."
                )
            indices.append(int(index))
        return indices

    def _compute_scores(
        self, candidates: Sequence[str], metrics: Sequence[str], indices: Sequence[int] | None
    ) -> tuple[dict[str, float], dict[str, PooledScore]]:
        names = self.names if indices is None else [self.names[index] for index in indices]
        if isinstance(candidates, str | Mapping) or len(candidates) != len(names):
            raise UsageError(f"Give a list of {len(names):,} candidates, one for each clip.")
        tokens = list(map(self._tokenize_caption, names, candidates))
        pooled_metrics = [name for name in metrics if name != VOCABULARY]
        pooled = self._metric_set.compute(tokens, pooled_metrics, indices)
        corpus = {
            name: len(set().union(*tokens)) if name == VOCABULARY else pooled[name].total
            for name in metrics
        }
        return corpus, pooled

    def _tokenize_caption(self, name: str, caption: str) -> list[str]:
        if not isinstance(caption, str):
            raise UsageError(f"A caption of {name!r} is {caption!r}, which is not a string.")
        if len(caption) > MAX_CAPTION_CHARACTERS:
            raise DataError(
                f"A caption of {name!r} is longer than the limit of {MAX_CAPTION_CHARACTERS:,} "
                "characters. If it comes from a CSV, check the quotes there."
            )
        return split_characters(normalize("NFC", caption), self._character_scripts, self._tokenize)
