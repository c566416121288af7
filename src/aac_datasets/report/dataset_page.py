"""The page of a SPEC. Statistics cover every clip; the clip list and the audio are sampled."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from aac_datasets.base.errors import DataError
from aac_datasets.corpora import CORPORA, ClipTable
from aac_datasets.corpora.segments import get_clip_names, get_segments
from aac_datasets.corpora.table import Mask, RowIndices
from aac_datasets.metrics.tokenization import STOP_WORDS, detect_unspaced_scripts, split_characters
from aac_datasets.report.audio_preview import (
    AudioPreview,
    Clip,
    PageOptions,
    create_previews,
    is_audio_path,
)
from aac_datasets.report.clip_list import ClipList, Page, Tag
from aac_datasets.selection import Selection, build_corpus_selection, read_selection
from aac_datasets.selection.availability import check_availability
from aac_datasets.selection.filters import Durations, get_metadata_durations
from aac_datasets.selection.matching import count_without_id, get_sources, match_source_ids
from aac_datasets.training.plots import plot_histogram

logger = logging.getLogger(__name__)

_PLOT_SIZE = (4.6, 3.2)  # inches
_FREQUENT_WORD_COUNT = 20
_OUTER_PUNCTUATION_PATTERN = r"^[^\pL\pN]+|[^\pL\pM\pN]+$"


@dataclass(frozen=True)
class WordCounts:
    caption_lengths: NDArray[np.intp]  # in words
    vocabulary_size: int
    most_frequent: list[tuple[str, int]]  # (word, count), without English stop words
    character_scripts: tuple[str, ...]  # in these, each character counts as a word


@dataclass(frozen=True)
class Overlap:
    """The clips that share a source id with another split."""

    spec: str  # of the other split
    mask: Mask  # over the reported clips
    other_count: int  # overlapping clips of the other split
    other_total: int


@dataclass(frozen=True)
class OverlapSummary:
    """The other splits, by the result of the comparison. The lists of strings hold SPECs."""

    overlapping: list[Overlap] = field(default_factory=list)
    disjoint: list[str] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)  # no metadata under the root


def build_dataset_page(selection: Selection, options: PageOptions) -> Page:
    """Compute the statistics and the clip list of `selection`. Downloads nothing."""
    inventory = check_availability(
        selection,
        read_selection(selection),
        keep_missing=True,
        needs_durations=False,
        keep_unknown_duration=False,
    )
    table, has_audio = inventory.table, inventory.on_disk
    # One seeded shuffle, with the clips that have audio first. Every sample is a prefix of it.
    rows = np.random.default_rng(0).permutation(len(table))
    rows = rows[np.argsort(~has_audio[rows], kind="stable")][: options.max_clips]
    clips = _get_clips_by_row(table, rows[has_audio[rows]])
    previews = create_previews(clips.values(), options)
    row_previews = {row: previews[clip] for row, clip in clips.items() if clip in previews}

    durations = get_metadata_durations(table)
    metadata_duration_count = int((~np.isnan(durations)).sum())
    for row, preview in row_previews.items():
        durations[row] = preview.duration or durations[row]
    word_counts = count_words(pc.list_flatten(table.column("captions")))
    overlaps = _find_overlaps(selection, table)
    subsets = {split.subset: table.isin("subset", [split.subset]) for split in selection.splits}

    rows, names = _sort_rows(rows, has_audio, row_previews), get_clip_names(table)
    clip_list = ClipList(
        [names[row] for row in rows],
        table.take(rows).values("captions"),
        [clips.get(row) for row in rows.tolist()],
        previews,
        options.embed_audio,
        durations[rows].tolist(),
        [Tag(name, mask[rows]) for name, mask in subsets.items()]
        + [Tag(f"also in {o.spec}", o.mask[rows], "overlap") for o in overlaps.overlapping],
    )
    # The same clips as a Dataset, which drops those without audio if the corpus allows it.
    hashed_table = table.take(has_audio) if selection.allows_missing and has_audio.any() else table
    context = {
        "table": table,
        "manifest": selection.splits[0].manifest if selection.splits else None,
        "download_command": selection.format_download_command() if selection.splits else None,
        "audio_count": int(has_audio.sum()),
        "subsets": [
            (name, int(has_audio[mask].sum()), int(mask.sum())) for name, mask in subsets.items()
        ],
        "removals": inventory.removals,
        "clip_list_hash": hashed_table.compute_clip_list_hash(),
        "hashed_count": len(hashed_table),
        "durations": _summarize_durations(durations, metadata_duration_count),
        "word_counts": word_counts,
        "caption_length_plot": plot_histogram(
            word_counts.caption_lengths, x_label="words", y_label="captions", size=_PLOT_SIZE
        ),
        "overlaps": overlaps,
        "missing_id_count": count_without_id(table),
    }
    return Page("dataset", selection.name, context, clip_list, len(table))


def _get_clips_by_row(table: ClipTable, rows: RowIndices) -> dict[int, Clip]:
    sample = table.take(rows)
    clips = map(Clip, sample.get_audio_paths(), get_segments(sample))
    pairs = zip(rows.tolist(), clips, strict=True)
    return {row: clip for row, clip in pairs if is_audio_path(clip.path)}


def _sort_rows(
    rows: RowIndices, has_audio: Mask, previews: Mapping[int, AudioPreview]
) -> RowIndices:
    """Sort by spectrogram, then embedded audio, then any audio, then position in the table."""
    priorities = has_audio.astype(int)
    for row, preview in previews.items():
        priorities[row] += 2 * bool(preview.spectrogram) + bool(preview.mp3)
    return rows[np.lexsort((rows, -priorities[rows]))]


def _summarize_durations(durations: Durations, metadata_count: int) -> dict[str, Any] | None:
    known = durations[~np.isnan(durations)]
    if not len(known):
        return None
    return {
        "known_count": len(known),
        "measured_count": len(known) - metadata_count,
        "quantiles": np.quantile(known, [0, 0.5, 1]).tolist(),
        "total": float(known.sum()),
        "plot": plot_histogram(known, x_label="seconds", y_label="clips", size=_PLOT_SIZE),
    }


def count_words(captions: pa.Array | pa.ChunkedArray) -> WordCounts:
    """Count whitespace-separated words, lowercased and stripped of outer punctuation.

    In a script without spaces, each character is a word, as it is for the metrics.
    """
    texts, scripts = _separate_characters(pa.chunked_array(captions).combine_chunks())
    tokens = pc.utf8_split_whitespace(texts)
    # Only distinct tokens are normalized: there are about a hundred times fewer.
    encoded_tokens = pc.dictionary_encode(tokens.flatten())
    lowercase = pc.utf8_lower(encoded_tokens.dictionary)
    words = pc.dictionary_encode(
        pc.replace_substring_regex(lowercase, _OUTER_PUNCTUATION_PATTERN, "")
    )
    word_indices = words.indices.to_numpy()[encoded_tokens.indices.to_numpy()]
    is_word = pc.not_equal(words.dictionary, "").to_numpy(zero_copy_only=False)
    counts = np.bincount(word_indices, minlength=len(is_word)) * is_word
    caption_indices = pc.list_parent_indices(tokens).to_numpy()
    top = np.argsort(-counts, kind="stable")[: _FREQUENT_WORD_COUNT + len(STOP_WORDS)]
    ranked = zip(words.dictionary.take(top).to_pylist(), counts[top].tolist(), strict=True)
    frequent = [(word, count) for word, count in ranked if count and word not in STOP_WORDS]
    return WordCounts(
        np.bincount(caption_indices[is_word[word_indices]], minlength=len(texts)),
        int(is_word.sum()),
        frequent[:_FREQUENT_WORD_COUNT],
        scripts,
    )


def _separate_characters(texts: pa.Array) -> tuple[pa.Array, tuple[str, ...]]:
    """Return `texts` with spaces around each character of an unspaced script, and those scripts."""
    is_non_ascii = pc.invert(pc.string_is_ascii(texts))
    non_ascii_texts = texts.filter(is_non_ascii).to_pylist()
    if scripts := detect_unspaced_scripts(non_ascii_texts):
        spaced = [" ".join(split_characters(text, scripts, str.split)) for text in non_ascii_texts]
        texts = pc.replace_with_mask(texts, is_non_ascii, pa.array(spaced, texts.type))
    return texts, scripts


def _find_overlaps(selection: Selection, table: ClipTable) -> OverlapSummary:
    """Compare source ids with the default splits of every corpus under the root.

    If such a split is part of `selection`, only the selection's other splits are compared with it.
    """
    summary, sources = OverlapSummary(), get_sources(table)
    audio_subsets = [_get_audio_subset(selection, split.subset) for split in selection.splits]
    for other in _iter_default_splits(selection) if sources else ():
        (split,) = other.splits
        if not split.list_metadata_files():
            continue  # source ids come from metadata files
        if CORPORA[split.corpus].source not in (None, *sources):
            continue  # avoids reading two million rows that cannot match
        if CORPORA[split.corpus].lists_ids_by_corpus and split.subset == table.corpus:
            continue  # lists the corpus's own ids
        is_compared = np.ones(len(table), dtype=bool)
        if split.corpus == table.corpus and split.subset in audio_subsets:
            own_split = selection.splits[audio_subsets.index(split.subset)]
            is_compared = ~table.isin("subset", [own_split.subset])
        if not is_compared.any():
            continue
        if not _has_metadata(other):
            summary.missing.append(other.name)
            continue
        try:
            other_table = read_selection(other, exact=True)
        except DataError as error:
            logger.warning("Not compared with %s: %s", other.name, error)
            summary.unreadable.append(other.name)
            continue
        mask = match_source_ids(table, other_table) & is_compared
        if mask.any():
            other_count = int(match_source_ids(other_table, table.take(mask)).sum())
            summary.overlapping.append(Overlap(other.name, mask, other_count, len(other_table)))
        elif get_sources(other_table):
            summary.disjoint.append(other.name)
    summary.overlapping.sort(key=lambda overlap: -overlap.mask.sum())
    return summary


def _get_audio_subset(selection: Selection, subset: str) -> str:
    """Return the subset whose audio `subset` uses, which is usually itself."""
    return str(selection.splits[0].manifest["subsets"][subset].get("same_audio_as", subset))


def _iter_default_splits(selection: Selection) -> Iterator[Selection]:
    """Yield each corpus's default splits, in the selection's version or else in one on disk."""
    for name, corpus in CORPORA.items():
        own_versions = [split.version for split in selection.splits[:1] if split.corpus == name]
        splits_by_version = [
            [
                build_corpus_selection(name, subset, version, selection.root)
                for subset in corpus.list_default_subsets(version)
            ]
            for version in own_versions or [corpus.resolve_version(None), *corpus.versions]
        ]
        available = (splits for splits in splits_by_version if any(map(_has_metadata, splits)))
        yield from next(available, splits_by_version[0])


def _has_metadata(selection: Selection) -> bool:
    return all(file.path.is_file() for file in selection.splits[0].list_metadata_files())
