"""The public functions that fill an embedding cache."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from aac_datasets.audio import CLIP_SUFFIXES
from aac_datasets.base.environment import PathLike, expand_path
from aac_datasets.base.errors import DataError, MissingDataError, UsageError, format_names
from aac_datasets.base.files import check_output_path, has_csv_header
from aac_datasets.base.tables import write_csv
from aac_datasets.cache.directory import CacheDirectory, find_cache, get_default_directory
from aac_datasets.cache.distributed import ProcessGroup
from aac_datasets.cache.fusion import PartArguments, embed_parts, split_arguments
from aac_datasets.cache.job import EmbedReport, JobOptions, update_cache
from aac_datasets.cache.reader import ClipEmbeddings, EmbeddingCache, get_cached_durations
from aac_datasets.corpora import ClipTable
from aac_datasets.corpora.segments import get_clip_names
from aac_datasets.corpora.user_data import build_file_table
from aac_datasets.encoders import Encoder, load_encoder, named_tags, reload_encoder, tag_names
from aac_datasets.encoders.identity import PRECOMPUTED
from aac_datasets.selection import Criteria, Selection, parse_spec, read_selection
from aac_datasets.selection.availability import detect_layouts, select_audio_clips
from aac_datasets.selection.in_memory import ClipSpec, is_in_memory
from aac_datasets.selection.spec import (
    Layouts,
    Spec,
    Specs,
    format_spec,
    format_specs,
    resolve_default_download,
    resolve_spec_root,
)

# The tuple is a selection with its table, which is already read and possibly filtered.
Source = Spec | Selection | ClipTable | tuple[Selection, ClipTable]

_TAG_HEADER = ("file_name", "key", "tag", "probability")


class _SourceTable(NamedTuple):
    selection: Selection | None  # None if the caller passed a table
    table: ClipTable


def embed(
    *specs: Spec | ClipTable,
    root: PathLike | None = None,
    out: PathLike | None = None,
    encoder: str | Encoder = "convnext",
    weights: PathLike | None = None,
    precision: str = "float32",
    storage: str | None = None,
    device: str | torch.device = "auto",
    shard: tuple[int, int] = (0, 1),
    ranks: ProcessGroup | None = None,
    threads: int | None = None,
    verify: bool = False,
    tags: PathLike | None = None,
    sr: int | None = None,
    audio_format: str | None = None,
    exclude: Specs | None = (),
    min_duration: float | None = None,
    max_duration: float | None = None,
) -> EmbedReport:
    """Embed the clips that are missing from a cache, like `aac-datasets embed`.

    Args:
        specs: SPECs ("clotho:dev", a directory, a CSV file), Datasets, DataFrames or clip tables.
        root: The data root.
        out: The cache directory. The default is `<root>/embeddings/<encoder name>`.
        encoder: An encoder name, or an `Encoder`.
        weights: A local checkpoint to load instead of the published weights.
        precision: "float32", or "fast" for reduced precision that is checked against float32.
        storage: "float32" or "float16". The default is that of the cache, or float32 in a new one.
        device: Where the encoder runs. Ignored with `ranks`.
        shard: (index, count): embed one of `count` partitions of equal duration.
        ranks: The processes of a torchrun job. Every rank must call this function.
        threads: Number of CPU threads. The default is torch's thread count.
        verify: Hash every audio file and checksum all cached frames, regardless of timestamps.
        tags: A CSV file to write each clip's AudioSet tags to.
        sr: Sample rate in Hz of the AudioCaps or MusicCaps copy to use, if `root` has several.
        audio_format: File format of that copy.
        exclude: SPECs or pairs files whose clips are omitted.
        min_duration: Omit shorter clips, in seconds.
        max_duration: Omit longer clips, in seconds.

    Returns:
        The report. Pass `report.folder` to a dataset as `embeddings=`. An unreadable clip raises
        no error: it is listed in `report.skipped`.
    """
    _validate_single_encoder(encoder)
    sources = [s for spec in specs for s in (format_specs(spec) if is_in_memory(spec) else [spec])]
    if not sources or not all(isinstance(s, str | os.PathLike | ClipTable) for s in sources):
        raise UsageError('Name what to embed, as in embed("clotho:dev", "clotho:val", root=...).')
    options, root = (
        JobOptions(shard, threads, verify, storage, ranks),
        resolve_spec_root(root, sources),
    )
    criteria, layout = Criteria(exclude, min_duration, max_duration), detect_layouts(root)
    layout = {
        corpus: replace(each, sr=sr or each.sr, audio_format=audio_format or each.audio_format)
        for corpus, each in layout.items()
    }
    # Read the tables first, so that a mistyped SPEC fails before the weights are downloaded.
    distinct = {id(s) if isinstance(s, ClipSpec) else s: s for s in sources}.values()
    source_tables = [_read_source(source, root, criteria, layout) for source in distinct]
    device = ranks.device if ranks else device
    model = load_encoder(encoder, weights=weights, root=root, precision=precision, device=device)
    model = _adapt_encoder(model, [source.table for source in source_tables])
    directory = _open_directory(root, out, model, storage)
    tag_writer = None if tags is None else _TagWriter(expand_path(tags), model, root, shard)
    tables = [_select_clips(source, directory)[0] for source in _merge_file_specs(source_tables)]
    report = update_cache(directory, tables, lambda: model, options)
    if tag_writer and not (ranks and ranks.rank):
        tag_writer.write(tables, report)
    return report


def embed_clips(
    table: ClipTable,
    out: PathLike,
    encoder: Encoder,
    *,
    shard: tuple[int, int] = (0, 1),
    threads: int | None = None,
    verify: bool = False,
    storage: str | None = None,
) -> EmbedReport:
    """Embed the clips of `table` that are missing from the cache directory `out`.

    `encoder` is a loaded `Encoder`. The other arguments and the result are those of `embed`.
    """
    options = JobOptions(shard, threads, verify, storage)
    _validate_single_encoder(encoder)
    encoder = _adapt_encoder(encoder, [table])
    directory = CacheDirectory(expand_path(out), encoder.identity, storage)
    return update_cache(directory, [table], lambda: encoder, options)


def ensure_embedded(
    *sources: Source,
    encoder: str | Encoder | None = "convnext",
    weights: PathLike | None = None,
    precision: str = "float32",
    device: str | torch.device = "auto",
    root: PathLike | None = None,
    out: PathLike | None = None,
    ranks: ProcessGroup | None = None,
) -> list[ClipEmbeddings]:
    """Embed the clips that are missing from a cache, and return each source's embeddings.

    A complete cache needs no audio, no weights and no write access. The arguments that are not
    listed are those of `embed`.

    Args:
        sources: SPECs, Datasets, DataFrames or clip tables.
        encoder: An encoder name, an `Encoder`, or None for the encoder of the cache `out`. Fused
            encoders, `A + B`, have a cache each: `out` is then None or `DIRECTORY + DIRECTORY`.

    Raises:
        DataError: If a clip is not cached and cannot be embedded.
    """
    sources = tuple(format_spec(source) if is_in_memory(source) else source for source in sources)
    root, parts = resolve_spec_root(root, sources), split_arguments(encoder, weights, out)
    embed_part = partial(fill_cache, precision=precision, root=root, device=device, ranks=ranks)
    return embed_parts(sources, [(part, partial(embed_part, part)) for part in parts])


def fill_cache(
    part: PartArguments,
    *sources: Source,
    precision: str,
    root: Path,
    device: str | torch.device,
    ranks: ProcessGroup | None,
) -> list[ClipEmbeddings]:
    """Run `ensure_embedded` for one encoder, which reads the files of `sources` themselves."""
    encoder, weights, out = part
    layout = detect_layouts(root)
    source_tables = [_read_source(source, root, Criteria(), layout) for source in sources]
    device = ranks.device if ranks else device
    path = None if out is None else expand_path(out)
    load: Callable[..., Encoder]
    if encoder is not None:
        load = partial(load_encoder, encoder, precision=precision)
        is_named = isinstance(encoder, str) and weights is None
        existing_path = find_cache(root, path, str(encoder), precision) if is_named else None
    elif path is not None:
        identity, existing_path = EmbeddingCache(path).encoder, path
        load = partial(reload_encoder, identity, precision=identity.precision)
    else:
        raise UsageError("Name an encoder, or a cache whose encoder to use.")

    @cache
    def get_encoder() -> Encoder:
        loaded = load(weights=weights, root=root, device=device)
        return _adapt_encoder(loaded, [source.table for source in source_tables])

    if existing_path and str(encoder).startswith(PRECOMPUTED):
        with suppress(MissingDataError):  # if the files are here, their `dim` selects the cache
            get_encoder()
            existing_path = None
    if existing_path:
        directory = CacheDirectory(existing_path)
    else:
        directory = _open_directory(root, out, get_encoder())

    selected = [_select_clips(source, directory) for source in source_tables]
    if os.access(directory.path, os.W_OK) or not directory.path.exists():
        tables = [table for table, _ in selected]
        report = update_cache(directory, tables, get_encoder, JobOptions(ranks=ranks))
        _validate_report(report, tables[0].noun if tables else "clip")

    reader, results = EmbeddingCache(directory.path), []
    for source, (table, tables_without_audio) in zip(source_tables, selected, strict=True):
        for omitted in tables_without_audio:
            reader.bind(omitted, source.selection)  # raises if an unfinished job lists these clips
        embeddings = reader.bind(table, source.selection)
        embeddings.validate_complete()
        embeddings.validate_decoder_version()
        results.append(embeddings)
    return results


def _validate_single_encoder(encoder: str | Encoder) -> None:
    if len(split_arguments(encoder, None, None)) > 1:
        raise UsageError(
            "Fused encoders have a cache each. Run embed with each encoder, or leave that to train."
        )


def _adapt_encoder(encoder: Encoder, tables: Sequence[ClipTable]) -> Encoder:
    if encoder.is_audio:
        if names := [table.name for table in tables if table.has_images]:
            raise UsageError(
                f"{names[0]} lists images, and {encoder.identity.name} encodes audio. Give a "
                "ResNet or a CLIP model as the encoder, such as hf:microsoft/resnet-50."
            )
        return encoder
    paths = [path for table in tables if table.has_audio for path in table.get_audio_paths()]
    return encoder.adapt_to_files(paths)


def _read_source(source: Source, root: Path, criteria: Criteria, layout: Layouts) -> _SourceTable:
    if isinstance(source, ClipTable):
        return _SourceTable(None, source)
    if isinstance(source, tuple):
        return _SourceTable(*source)
    if not isinstance(source, Selection):
        source = parse_spec(resolve_default_download(format_spec(source)), root, criteria, layout)
    return _SourceTable(source, read_selection(source, needs_audio=True))


def _merge_file_specs(sources: Sequence[_SourceTable]) -> list[_SourceTable]:
    """Merge the single-file SPECs of each directory, so that `*.wav` is not one shard per file."""
    groups: dict[Path | int, list[_SourceTable]] = {}
    for index, source in enumerate(sources):
        path = Path(source.table.name)
        is_file = source.selection and path.suffix.lower() in CLIP_SUFFIXES and path.is_file()
        groups.setdefault(source.table.root if is_file else index, []).append(source)
    merged = []
    for (selection, table), *others in groups.values():
        if others:
            names = table.values("path") + [other.table.value("path", 0) for other in others]
            table = build_file_table(table.root, names, f"{table.name} and {len(others):,} more")
        merged.append(_SourceTable(selection, table))
    return merged


def _open_directory(
    root: Path, out: PathLike | None, encoder: Encoder, storage: str | None = None
) -> CacheDirectory:
    path = get_default_directory(root, encoder.identity) if out is None else expand_path(out)
    return CacheDirectory(path, encoder.identity, storage)


def _select_clips(
    source: _SourceTable, directory: CacheDirectory
) -> tuple[ClipTable, list[ClipTable]]:
    """Return the clips that meet the selection's criteria, and those omitted for missing audio."""
    if source.selection is None:
        return source.table, []
    get_durations = partial(get_cached_durations, directory.index) if directory.shards else None
    result = select_audio_clips(source.selection, source.table, cached=get_durations)
    omitted = [removal.clips for removal in result.removals if removal.reason == "no audio"]
    return result.table, omitted


def _validate_report(report: EmbedReport, noun: str) -> None:
    if skipped := report.skipped:
        raise DataError(
            f"{len(skipped):,} {noun}(s) are not in the cache {report.folder} and cannot be "
            f"embedded: {format_names(clip.key for clip in skipped)}. {skipped[0].message} "
            "Download, replace or exclude them, and run the same command."
        )


class _TagWriter:
    """Writes AudioSet tags from cached frames. Construction validates before the job starts."""

    def __init__(self, path: Path, encoder: Encoder, root: Path, shard: tuple[int, int]) -> None:
        if shard[1] > 1:
            raise UsageError("--tags needs every clip. Run it without --shard, once all are done.")
        check_output_path(path, is_earlier_output=lambda file: has_csv_header(file, _TAG_HEADER))
        encoder.tags(torch.zeros(1, encoder.identity.dim))  # raises if it has no classifier
        self._path, self._encoder, self._names = path, encoder, tag_names(root)

    def write(self, tables: Sequence[ClipTable], report: EmbedReport) -> None:
        """Write one row per tag of each clip that was not skipped."""
        write_csv(self._path, _TAG_HEADER, self._iter_rows(tables, report))

    def _iter_rows(
        self, tables: Sequence[ClipTable], report: EmbedReport
    ) -> Iterator[Sequence[str]]:
        skipped = {(clip.key, clip.path) for clip in report.skipped}
        for table in tables:
            clips = zip(table.values("key"), table.get_audio_paths(), strict=True)
            table = table.take(np.array([clip not in skipped for clip in clips], bool))
            if not len(table):
                continue
            embeddings = EmbeddingCache(report.folder).bind(table)
            names = zip(get_clip_names(table), table.values("key"), strict=True)
            for row, (file_name, key) in enumerate(names):
                tags = named_tags(self._encoder.tags(embeddings.read(row)), self._names)
                for tag, probability in tags.items():
                    yield file_name, key, tag, f"{probability:.4f}"
