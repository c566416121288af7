"""From a recipe's SPECs to embedded training, validation and test sets that do not overlap."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Self

import numpy as np

from aac_datasets.audio import probe
from aac_datasets.base.errors import (
    AudioError,
    DataError,
    UsageError,
    format_names,
)
from aac_datasets.cache import ClipEmbeddings
from aac_datasets.corpora import CORPORA
from aac_datasets.corpora.media import AUDIO, IMAGES, Media
from aac_datasets.corpora.segments import get_clip_names, get_segments
from aac_datasets.corpora.table import ClipTable, Mask
from aac_datasets.overlap.leakage import (
    NO_MATCH,
    ClipList,
    compute_data_digest,
    find_leakage,
    match_clips,
)
from aac_datasets.overlap.splitting import choose_held_out
from aac_datasets.recipes.settings import SetsConfig
from aac_datasets.selection import Criteria, Selection, apply_criteria, parse_spec, read_selection
from aac_datasets.selection.availability import detect_layouts
from aac_datasets.selection.filters import Durations, get_metadata_durations
from aac_datasets.selection.spec import describe_captioned_subsets, select_media
from aac_datasets.training import Ranks

log = logging.getLogger(__name__)

SelectedTable = tuple[Selection, ClipTable]

MAX_CLIP_SECONDS = 3600  # longest audio that gets a single caption


@dataclass(frozen=True, eq=False)
class ClipSet:
    """Embedded clips with their captions. A clip with captions for several tasks has a row each."""

    name: str
    embeddings: ClipEmbeddings
    captions: list[list[str]]
    tasks: list[str | None]  # None for a row without a task
    clip_list: ClipList
    caveats: tuple[str, ...] = ()  # from comparing a held-out set with the training sets

    @classmethod
    def from_embeddings(cls, name: str, embeddings: ClipEmbeddings, root: Path) -> Self:
        """Create a set without tasks, with a row per clip of `embeddings`."""
        table = embeddings.table
        file_hashes = [digest.decode() for digest in embeddings.rows["hash"].tolist()]
        clip_list = ClipList.from_table(table, root, float(embeddings.durations.sum()))
        clip_list = replace(clip_list, name=name).attach_hashes(
            file_hashes, embeddings.sample_hashes
        )
        return cls(name, embeddings, table.values("captions"), [None] * len(table), clip_list)

    def __len__(self) -> int:
        return len(self.captions)

    @property
    def table(self) -> ClipTable:
        return self.embeddings.table

    def select(self, mask: Mask | Sequence[bool]) -> Self:
        """Return the rows where `mask` is true."""
        rows = np.flatnonzero(mask)
        return replace(
            self,
            embeddings=self.embeddings.take(rows),
            captions=[self.captions[row] for row in rows],
            tasks=[self.tasks[row] for row in rows],
            clip_list=self.clip_list.take(rows),
        )


@dataclass(frozen=True)
class RunData:
    """All the sets of a run."""

    train: list[ClipSet]
    val: list[ClipSet]
    test: list[ClipSet]
    dropped_count: int  # training clips that matched a validation or test clip
    has_kept_overlap: bool  # whether `data.keep_overlap` kept any such clip
    copies: list[ClipList]  # the dropped clips that matched by audio, not by metadata


class DataPlan:
    """The clip tables of a recipe. The constructor runs every check that needs no embedding.

    Args:
        config: Without `val`, a part of the first training set is held out, by source.
        root: The data root.
        clip_specs: The in-memory selections that `config` names, by name.
        media: The kind of the clips' files.
    """

    needs_captions = True

    def __init__(
        self,
        config: SetsConfig,
        root: Path,
        clip_specs: Mapping[str, str] | None = None,
        media: Media = AUDIO,
    ) -> None:
        def get_spec(name: str) -> str:
            return (clip_specs or {}).get(name, name)

        self._config, self._root = config, root
        self._dropped_count, self._has_kept_overlap = 0, False
        criteria = Criteria(map(get_spec, config.exclude), config.min_duration, config.max_duration)
        train = {spec: _read_table(get_spec(spec), root, media, criteria) for spec in config.train}
        self._noun = "image" if media == IMAGES else "clip"
        self._held_out = {
            spec: _read_table(get_spec(spec), root, media) for spec in (*config.val, *config.test)
        }
        for tables in (train, self._held_out):
            for spec, (selection, table) in tables.items():
                is_test = tables is not train and spec not in config.val
                tables[spec] = selection, self.prepare_table(table, is_test)
        for spec, (_, table) in (*train.items(), *((s, self._held_out[s]) for s in config.val)):
            if self.needs_captions and not any(table.values("captions")):
                raise DataError(
                    f"{spec} has no captions. Give a CSV with the columns file_name and caption."
                    + describe_captioned_subsets(table)
                )
        # Includes the clips whose audio is missing, so that their sources are excluded too.
        held_out_clips = {
            name: ClipList.from_table(table, root).clips
            for name, (_, table) in self._held_out.items()
        }
        self._train: dict[str, SelectedTable] = {}
        for spec, selected_table in train.items():
            selection, table = _apply_exclusions(*selected_table)
            clips = ClipList.from_table(table, root).clips
            matches = {
                name: match_clips(clips, other_clips) != NO_MATCH
                for name, other_clips in held_out_clips.items()
            }
            if matches:
                table = table.take(~self._resolve_overlap(spec, matches, "share a source with"))
            self._train[spec] = selection, table
            if not self._config.val:
                name, table = self._hold_out_validation(spec)
                held_out_clips[name] = ClipList.from_table(table, root).clips

    def prepare_table(self, table: ClipTable, is_test: bool) -> ClipTable:
        """Return the clips that the system uses of a set's `table`. The default returns `table`."""
        return table

    def _hold_out_validation(self, spec: str) -> tuple[str, ClipTable]:
        """Move `data.val_fraction` of the training set `spec` to a new validation set."""
        config, (selection, table), name = self._config, self._train[spec], f"{spec} (validation)"
        if self.needs_captions:
            table = table.take(np.array(list(map(bool, table.values("captions"))), dtype=bool))
        clip_list = ClipList.from_table(table, self._root)
        is_held_out = choose_held_out(clip_list, config.val_fraction, config.split_seed, 2)
        log.warning(
            "No --val: %s of the %s %ss of %s are held out for validation, by source "
            "(val_fraction=%g, split_seed=%d).",
            *(
                f"{is_held_out.sum():,}",
                f"{len(table):,}",
                "captioned " * self.needs_captions + table.noun,
                spec,
            ),
            *(config.val_fraction, config.split_seed),
        )
        validation = table.take(is_held_out)
        self._train[spec] = selection, table.take(~is_held_out)
        self._held_out = {name: (selection, validation), **self._held_out}
        self._config = replace(config, val=(name,), never_overlap=(*config.never_overlap, name))
        return name, validation

    @property
    def selected_tables(self) -> list[SelectedTable]:
        """The tables to embed: the training sets, then the held-out sets."""
        return [*self._train.values(), *self._held_out.values()]

    @property
    def max_caption_words(self) -> int:
        """The largest `max_caption_words` in the manifests of the training corpora, or 0."""
        corpora = {table.corpus for _, table in self._train.values()} & CORPORA.keys()
        return max((CORPORA[n].manifest.get("max_caption_words", 0) for n in corpora), default=0)

    def iter_training_captions(self) -> Iterator[str]:
        for _, table in self._train.values():
            for captions in table.values("captions"):
                yield from captions

    def check_durations(self) -> None:
        """Raise `DataError` for a clip over `MAX_CLIP_SECONDS`, without decoding any audio."""
        max_duration = self._config.max_duration
        if max_duration is None or max_duration > MAX_CLIP_SECONDS:
            for spec, (_, table) in self._train.items():
                durations = _read_durations(table)
                is_used = durations <= (max_duration or np.inf)
                _check_durations(spec, table.take(is_used), durations[is_used], is_training=True)
        for spec, (_, table) in self._held_out.items():
            _check_durations(spec, table, _read_durations(table), is_training=False)

    def build_sets(
        self, embeddings: Sequence[ClipEmbeddings], known_copies: Sequence[ClipList], ranks: Ranks
    ) -> RunData:
        """Create the sets, without the training clips whose audio is held out.

        Args:
            embeddings: An entry for each of `selected_tables`.
            known_copies: The `copies` of the run that is resumed. They stay dropped on a machine
                that lacks the audio to find them again.
            ranks: Rank 0 compares the audio.
        """
        config, train_count = self._config, len(self._train)
        clip_sets = [
            ClipSet.from_embeddings(name, entry, self._root)
            for name, entry in zip([*self._train, *self._held_out], embeddings, strict=True)
        ]
        for index, clip_set in enumerate(clip_sets):
            name, durations = clip_set.name, clip_set.embeddings.durations
            _check_durations(name, clip_set.table, durations, is_training=index < train_count)
            if not len(clip_set):
                raise DataError(f"{name} has no clip left. Check its audio and exclusions.")

        held_out = {clip_set.name: clip_set for clip_set in clip_sets[train_count:]}
        known_ids = {clip.content_id for clip_list in known_copies for clip in clip_list.clips}
        train, copies = [], []
        for clip_set in clip_sets[:train_count]:
            clip_list, matches = clip_set.clip_list, {}
            is_known_copy = np.array([clip.content_id in known_ids for clip in clip_list.clips])
            for name, other in held_out.items():
                leakage = ranks.run_on_rank_zero(partial(find_leakage, clip_list, other.clip_list))
                matches[name] = leakage.leak_mask | is_known_copy
                held_out[name] = replace(other, caveats=(*other.caveats, *leakage.caveats))
            is_copy = self._resolve_overlap(clip_set.name, matches, "are copies from")
            train.append(clip_set.select(~is_copy))
            copies.append(clip_list.take(np.flatnonzero(is_copy)))

        return RunData(
            train,
            [held_out[spec] for spec in dict.fromkeys(config.val)],
            [held_out[spec] for spec in dict.fromkeys(config.test)],
            self._dropped_count,
            self._has_kept_overlap,
            copies,
        )

    def _resolve_overlap(self, spec: str, matches: Mapping[str, Mask], relation: str) -> Mask:
        """Return the mask of the clips to drop from the training set `spec`, and log the counts.

        Args:
            spec: The training set's name.
            matches: For each held-out set, the mask of the training clips that match it.
            relation: The verb phrase that describes a match in messages.
        """

        def describe(mask: Mask) -> str:
            counts = f"{mask.sum():,} of {len(mask):,}"
            return f"{spec}: {counts} {self._noun}s {relation} a validation or test set"

        is_match: Mask = np.any([*matches.values()], axis=0)
        is_dropped = np.zeros_like(is_match)
        for name, mask in matches.items():
            if spec not in self._config.keep_overlap or name in self._config.never_overlap:
                is_dropped |= mask
        if (is_kept := is_match & ~is_dropped).any():
            log.warning("%s. They are kept because of data.keep_overlap.", describe(is_kept))
            self._has_kept_overlap = True
        if is_dropped.any():
            if is_dropped.all():
                raise DataError(
                    f"{describe(is_dropped)}, so none is left to train on. Hold out other clips."
                )
            log.warning("%s, and are dropped.", describe(is_dropped))
        self._dropped_count += int(is_dropped.sum())
        return is_dropped


def compute_sets_digest(clip_sets: Iterable[ClipSet]) -> str:
    """Hash the audio, captions and tasks of `clip_sets`, in order. Paths are not included."""
    return compute_data_digest((s.clip_list.clips, (s.captions, s.tasks)) for s in clip_sets)


def _read_table(
    spec: str, root: Path, media: Media, criteria: Criteria | None = None
) -> SelectedTable:
    selection = select_media(parse_spec(spec, root, criteria, detect_layouts(root)), media)
    if selection.subset is None and len(selection.splits) > 1:
        choices = ", ".join(f"{spec}:{split.subset}" for split in selection.splits)
        raise UsageError(f"{spec!r} is several subsets. Name one: {choices}.")
    return selection, read_selection(selection, needs_audio=media != AUDIO, media=media)


def _apply_exclusions(selection: Selection, table: ClipTable) -> SelectedTable:
    """Apply `exclude` now. The cache applies the duration limits, since it has more durations."""
    criteria = selection.criteria
    table, _ = apply_criteria(replace(selection, criteria=Criteria(criteria.exclude)), table)
    duration_limits = Criteria((), criteria.min_duration, criteria.max_duration)
    return replace(selection, criteria=duration_limits), table


def _read_durations(table: ClipTable) -> Durations:
    """Return each clip's seconds, from the metadata or the file's header, else NaN."""
    durations = get_metadata_durations(table)
    if not table.has_audio:
        return durations
    paths, segments, get_info = table.get_audio_paths(), get_segments(table), cache(probe)
    for row in np.flatnonzero(np.isnan(durations)):
        start, duration = segments[row] or (0, None)
        with suppress(AudioError):  # an unreadable file is reported when it is embedded
            durations[row] = min(duration or np.inf, get_info(paths[row]).duration - start)
    return durations


def _check_durations(spec: str, table: ClipTable, durations: Durations, is_training: bool) -> None:
    if (is_too_long := durations > MAX_CLIP_SECONDS).any():
        names = format_names(get_clip_names(table.take(is_too_long)))
        alternative = (
            f", or omit such clips: --set max_duration={MAX_CLIP_SECONDS}"
            if is_training
            else ": max_duration applies to training sets only."
        )
        raise DataError(
            f"{spec}: {names} lasts over an hour, the limit for one caption. Cut it with the "
            f"columns `start` and `end`{alternative}"
        )
