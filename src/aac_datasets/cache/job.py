"""The embedding job: plan which clips to compute, run the pipeline, and record the outcome."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from aac_datasets.base.errors import (
    AudioError,
    ComputeError,
    UsageError,
    format_names,
    validate_choice,
)
from aac_datasets.base.files import try_get_file_signature
from aac_datasets.base.progress import create_progress_bar
from aac_datasets.cache.directory import (
    PENDING,
    SKIPPED,
    CacheDirectory,
    remove_finished_jobs,
    update_listing,
    write_failures,
    write_key_list,
)
from aac_datasets.cache.distributed import (
    Partition,
    ProcessGroup,
    get_threads_per_rank,
    select_worker_clips,
)
from aac_datasets.cache.format import STORAGE_DTYPES, ShardEntry
from aac_datasets.cache.index import NOT_FOUND, FileHasher, TableLookup, resolve_audio_root
from aac_datasets.cache.pipeline import ClipResult, ClipTask, SkippedClip, run_pipeline
from aac_datasets.cache.precision_check import Agreement, check_precision
from aac_datasets.cache.writer import (
    open_writer,
    remove_abandoned_files,
    repair_shards,
    revalidate_entries,
)
from aac_datasets.corpora.segments import get_segments
from aac_datasets.corpora.table import ClipTable
from aac_datasets.encoders import Encoder, EncoderIdentity
from aac_datasets.encoders.batching import check_encoder_device, validate_frame_count

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class JobOptions:
    """The arguments of `api.embed` that control a job."""

    shard: tuple[int, int] = (0, 1)
    threads: int | None = None
    verify: bool = False
    storage: str | None = None
    ranks: ProcessGroup | None = None

    def __post_init__(self) -> None:
        index, count = self.shard
        if not (count >= 1 and 0 <= index <= count):
            raise UsageError(
                f"There is no shard {index}/{count}. Number N shards from 0 to N-1, or from 1 to N."
            )
        if self.threads is not None and self.threads < 1:
            raise UsageError(f"The number of threads must be 1 or more, not {self.threads}.")
        validate_choice("storage", self.storage or "float32", STORAGE_DTYPES)

    @property
    def partitions(self) -> list[Partition]:
        """The partition that `shard` selects, then this rank's partition of that."""
        index, count = self.shard
        rank, world_size = (self.ranks.rank, self.ranks.size) if self.ranks else (0, 1)
        return [Partition(index % count, count), Partition(rank, world_size)]

    @property
    def thread_count(self) -> int | None:
        """`threads`, or else this rank's share of the cores. None for torch's thread count."""
        return self.threads or (get_threads_per_rank() if self.partitions[1].total > 1 else None)


@dataclass
class EmbedReport:
    """The outcome of an embedding job.

    Attributes:
        folder: The cache directory.
        encoder: The identity of the cache's encoder.
        embedded: Number of clips that were computed.
        already_cached: Number of clips that were not computed because the cache has them.
        audio_seconds: Total duration of the computed clips.
        skipped: The clips that could not be embedded, sorted by key.
        agreement: The lowest agreement with float32, if fast precision was checked.
    """

    folder: Path
    encoder: EncoderIdentity
    embedded: int = 0
    already_cached: int = 0
    audio_seconds: float = 0.0
    skipped: list[SkippedClip] = field(default_factory=list)
    agreement: Agreement | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `embed --json` prints."""
        return {
            "folder": str(self.folder),
            "encoder": self.encoder.to_dict(),
            "embedded": self.embedded,
            "already_cached": self.already_cached,
            "audio_seconds": self.audio_seconds,
            "skipped": [clip.to_dict() for clip in self.skipped],
            "agreement": self.agreement.to_dict() if self.agreement else None,
        }

    def add_result(self, result: ClipResult) -> None:
        """Count one result of the pipeline."""
        if isinstance(result, SkippedClip):
            log.warning("Skipped: %s", result.message)
            self.skipped.append(result)
        elif result is None or result.frames is None:
            self.already_cached += 1
        else:
            self.embedded += 1
            self.audio_seconds += float(result.record["duration"])

    def add_agreement(self, agreement: Agreement | None) -> None:
        """Keep `agreement` if its cosine is the lowest so far."""
        agreements = filter(None, (self.agreement, agreement))
        self.agreement = min(agreements, key=lambda item: item.cosine, default=None)

    def merge(self, other: "EmbedReport") -> None:
        """Add the report of another rank."""
        self.embedded += other.embedded
        self.already_cached += other.already_cached
        self.audio_seconds += other.audio_seconds
        self.skipped += other.skipped
        self.add_agreement(other.agreement)


@dataclass
class _Plan:
    """The clips of one table, classified without reading their audio.

    Attributes:
        lookup: The state of the cache that the plan is based on.
        cached_count: Number of clips with a valid entry.
        tasks: Clips whose file must be hashed, and encoded unless the cache has that content.
        missing: Clips with neither a file nor an entry.
        aliases: Alias entries for cached clips that are not yet recorded under the table's CSV.
    """

    lookup: TableLookup
    cached_count: int = 0
    tasks: list[ClipTask] = field(default_factory=list)
    missing: list[SkippedClip] = field(default_factory=list)
    aliases: list[ShardEntry] = field(default_factory=list)


def update_cache(
    cache: CacheDirectory,
    tables: Sequence[ClipTable],
    get_encoder: Callable[[], Encoder],
    options: JobOptions,
) -> EmbedReport:
    """Embed this worker's partition of `tables`, and return the report of all ranks.

    `get_encoder` is called only if the cache must change.
    """
    for table in tables:
        if not table.has_audio:
            raise UsageError(f"{table.name} names no audio files, so there is nothing to embed.")
    assert cache.encoder is not None
    repair_shards(cache, verify=options.verify)
    report = EmbedReport(cache.path, cache.encoder)
    cache.refresh()
    has_started = False
    for table in select_worker_clips(tables, cache.index, options.partitions):
        hash_file, skipped_count = FileHasher(table), len(report.skipped)
        plan = _plan_table(cache, table, hash_file, options)
        if plan.tasks or plan.aliases:
            encoder = get_encoder()
            if not has_started:
                validate_frame_count(encoder)
                check_encoder_device(encoder)  # here it has all of torch's threads
            # Before `_start_job`, so that a rejected encoder is not written to the metadata.
            checked_encoder, agreement = check_precision(encoder, plan.tasks, plan.lookup)
            report.add_agreement(agreement)
            if not has_started:
                _start_job(cache, encoder, tables)
                has_started = True
            # A concurrent run of the identical job waits here, and then finds the clips cached.
            with cache.lock_job(_compute_job_id(table, options)):
                if cache.refresh():
                    plan = _plan_table(cache, table, hash_file, options)
                _execute_plan(cache, plan, checked_encoder, options, report)
            cache.refresh()
        update_listing(cache.path, plan.lookup)
        if plan.missing:
            log.warning("Skipped, as missing: %s", format_names(clip.path for clip in plan.missing))
        report.already_cached += plan.cached_count
        report.skipped += plan.missing
        failures = {clip.key: (clip.path, clip.message) for clip in report.skipped[skipped_count:]}
        write_failures(cache.path, plan.lookup.root, failures)
    if has_started:
        remove_finished_jobs(cache)
    report = _gather_reports(options.ranks, report)
    report.skipped.sort(key=lambda clip: clip.key)
    return report


def _plan_table(
    cache: CacheDirectory, table: ClipTable, hash_file: FileHasher, options: JobOptions
) -> _Plan:
    """Revalidate the table's entries of earlier decoder versions, then classify its clips."""
    lookup = TableLookup(cache.index, table, hash_file)
    if revalidate_entries(cache, lookup, options.thread_count) and cache.refresh():
        lookup = TableLookup(cache.index, table, hash_file)
    plan, seen_keys, segments = _Plan(lookup), set(), get_segments(table)
    for row, (key, path) in enumerate(
        zip(table.values("key"), table.get_audio_paths(), strict=True)
    ):
        if key in seen_keys:
            continue
        seen_keys.add(key)
        signature, expected = try_get_file_signature(path), lookup.expected[row]
        is_reusable = not options.verify and lookup.is_reusable(expected)
        if signature is not None and not (is_reusable and lookup.is_unchanged(row, signature)):
            plan.tasks.append(ClipTask(row, key, path, signature.size, segments[row]))
        elif signature is None and lookup.find_without_audio(row) == NOT_FOUND:
            plan.missing.append(SkippedClip(key, path, "missing", f"{path} is missing."))
        else:
            plan.cached_count += 1
            if not lookup.is_recorded_under_csv[row] and expected != NOT_FOUND:
                plan.aliases.append(ShardEntry(key, lookup.index.records[expected], None))
    return plan


def _start_job(cache: CacheDirectory, encoder: Encoder, tables: Sequence[ClipTable]) -> None:
    """Write `encoder` to the metadata, and list the clips of all workers as pending."""
    cache.write_metadata(encoder.identity)
    remove_abandoned_files(cache)
    for table in tables:
        write_key_list(cache.path, PENDING, resolve_audio_root(table.root), table.values("key"))


def _compute_job_id(table: ClipTable, options: JobOptions) -> str:
    partitions = [tuple(partition) for partition in options.partitions]
    return hashlib.sha256(f"{table.compute_clip_list_hash()}{partitions}".encode()).hexdigest()[:32]


def _execute_plan(
    cache: CacheDirectory, plan: _Plan, encoder: Encoder, options: JobOptions, report: EmbedReport
) -> None:
    """Run the plan's tasks, write their entries to shards, and count the results in `report`."""
    lookup, skipped_count = plan.lookup, len(report.skipped)
    writer = open_writer(cache, lookup)
    paths = {task.key: task.path for task in plan.tasks}
    with (
        run_pipeline(encoder, plan.tasks, options.thread_count, lookup) as batches,
        create_progress_bar(
            f"Embedding {lookup.table.name}", len(plan.tasks), lookup.table.noun
        ) as bar,
        closing(writer),  # exits first: Ctrl-C saves finished clips before it joins the workers
    ):
        for alias in plan.aliases:
            writer.add(alias)
        for results in batches:
            for result in results:
                if isinstance(result, ShardEntry):
                    try:
                        writer.add(result)
                    except AudioError as error:  # the frames overflow the storage dtype
                        path = paths[result.key]
                        result = SkippedClip(result.key, path, error.problem, f"{path}: {error}")
                report.add_result(result)
            bar.update(len(results))
            writer.flush_if_due()
    skipped_keys = (clip.key for clip in report.skipped[skipped_count:])
    write_key_list(cache.path, SKIPPED, lookup.root, skipped_keys)


def _gather_reports(ranks: ProcessGroup | None, local_report: EmbedReport) -> EmbedReport:
    """Merge the reports of all ranks.

    This is also a barrier: if a rank exited early with an error status, torchrun would terminate
    the others.
    """
    try:
        report, *others = ranks.gather(local_report) if ranks else [local_report]
    except RuntimeError as error:
        raise ComputeError(
            "Another rank has died. Finished clips are saved: run the same command again, with "
            "any number of ranks."
        ) from error
    for other in others:
        if other.encoder != report.encoder:
            raise ComputeError(
                f"The ranks do not have the same encoder: one has "
                f"{other.encoder.format_differences(report.encoder)}. Use machines of one kind."
            )
        report.merge(other)
    return report
