"""The captioner's view of a run's sets: their tasks, and the captions that it trains on."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from aac_datasets.base.errors import (
    DataError,
    UsageError,
    validate_choice,
)
from aac_datasets.captioner.inputs import (
    CORPUS_TASKS,
    get_clip_tasks,
    has_task_column,
)
from aac_datasets.captioner.trainer.recipe import DataConfig
from aac_datasets.captioner.vocabulary import words
from aac_datasets.corpora.table import ClipTable
from aac_datasets.recipes.data import ClipSet, RunData

log = logging.getLogger(__name__)

_CUSTOM_TASK = "custom"  # of a user's clips whose table names no task


@dataclass(frozen=True)
class TaskSet:
    """A model's task tokens, and the task that it uses by default."""

    names: tuple[str, ...] = ()  # empty for a model without task tokens
    default: str | None = None

    @classmethod
    def from_clip_sets(
        cls, train: Sequence[ClipSet], val: ClipSet, inherited: Sequence[str], default: str | None
    ) -> Self:
        """Append the tasks of `train` to the `inherited` ones.

        If `default` is None, it is the most frequent of these tasks in `val`, else in `train`.
        """
        counts = Counter(task or _CUSTOM_TASK for clip_set in train for task in clip_set.tasks)
        names = tuple(dict.fromkeys([*inherited, *filter(counts.get, CORPUS_TASKS), *counts]))
        if default is not None:
            validate_choice("default_task", default, names)
        validation_counts = Counter(task or _CUSTOM_TASK for task in val.tasks)
        ranked = [*validation_counts.most_common(), *counts.most_common()]
        return cls(names, default or next(task for task, _ in ranked if task in names))

    def assign_for_training(self, clip_set: ClipSet) -> ClipSet:
        """Give each row its task's name, or None if the model has no task tokens."""
        tasks = [(task or _CUSTOM_TASK) if self.names else None for task in clip_set.tasks]
        return replace(clip_set, tasks=tasks)

    def assign_for_evaluation(self, clip_set: ClipSet) -> ClipSet:
        """Like `assign_for_training`, but replace a corpus's untrained task with the default."""
        if not self.names:
            return self.assign_for_training(clip_set)
        if unknown := sorted({task for task in clip_set.tasks if task and task not in self.names}):
            if clip_set.table.is_user_data:
                raise UsageError(
                    f"{clip_set.name} has the task {unknown[0]!r}, which no training clip has. "
                    f"Choose from: {', '.join(self.names)}."
                )
            log.info("%s is captioned with the task %s.", clip_set.name, self.default)
        tasks = [task or _CUSTOM_TASK for task in clip_set.tasks]
        return replace(clip_set, tasks=[t if t in self.names else self.default for t in tasks])


@dataclass(frozen=True)
class TrainingData(RunData):
    """All the sets of a run, with their `tasks`."""

    tasks: TaskSet


def build_training_data(
    data: RunData,
    config: DataConfig,
    inherited_tasks: Sequence[str],
    character_scripts: Sequence[str],
) -> TrainingData:
    """Assign the tasks, and omit the training captions that exceed `config.max_words`.

    Args:
        data: The sets, from `DataPlan.build_sets`.
        config: The recipe's `data` section.
        inherited_tasks: The task tokens of the `init` model.
        character_scripts: The scripts that have a token per character.
    """
    use_tasks = _should_use_tasks(config, [s.table for s in data.train], inherited_tasks)
    train, val, test = (
        [_label_tasks(clip_set, use_tasks) for clip_set in sets]
        for sets in (data.train, data.val, data.test)
    )
    train = [_filter_captions(s, config.max_words, character_scripts) for s in train]
    tasks = TaskSet()
    if use_tasks:
        tasks = TaskSet.from_clip_sets(train, val[0], inherited_tasks, config.default_task)
    elif config.default_task:
        raise UsageError("data.default_task needs task tokens. Add: --set tasks=true")

    def prepare_held_out(sets: Sequence[ClipSet]) -> list[ClipSet]:
        return [part for s in sets for part in _split_by_task(tasks.assign_for_evaluation(s))]

    return TrainingData(
        list(map(tasks.assign_for_training, train)),
        prepare_held_out(val),
        prepare_held_out(test),
        data.dropped_count,
        data.has_kept_overlap,
        data.copies,
        tasks,
    )


def _label_tasks(clip_set: ClipSet, use_tasks: bool) -> ClipSet:
    """Set each row's task. With `use_tasks`, a clip's captions are grouped by the `task` column."""
    table = clip_set.table
    clip_tasks = get_clip_tasks(table)
    if not (use_tasks and has_task_column(table)):
        return replace(clip_set, tasks=clip_tasks)
    groups: dict[tuple[int, str | None], list[str]] = {}
    for row, caption_tasks in enumerate(table.values("caption_tasks")):
        for text, task in zip(clip_set.captions[row], caption_tasks, strict=True):
            groups.setdefault((row, task or None), []).append(text)
        if not caption_tasks:
            groups[row, clip_tasks[row]] = []
    rows = np.array([row for row, _ in groups], np.intp)
    return replace(
        clip_set,
        embeddings=clip_set.embeddings.take(rows),
        captions=[*groups.values()],
        tasks=[task for _, task in groups],
        clip_list=clip_set.clip_list.take(rows),
    )


def _split_by_task(clip_set: ClipSet) -> list[ClipSet]:
    """Return a set per task if a clip has several rows, since a metric scores a clip once."""
    if len(np.unique(clip_set.table.row_indices)) == len(clip_set):
        return [clip_set]
    return [
        replace(_select_task(clip_set, task), name=f"{clip_set.name} ({task})")
        for task in dict.fromkeys(clip_set.tasks)
    ]


def _select_task(clip_set: ClipSet, task: str | None) -> ClipSet:
    """Return a row per clip of `task`.

    A clip has two rows of the default task if some of its captions named no task. Their
    captions are merged.
    """
    clips, captions = (
        clip_set.table.row_indices.tolist(),
        [list(texts) for texts in clip_set.captions],
    )
    first_rows: dict[int, int] = {}
    for row in (row for row, row_task in enumerate(clip_set.tasks) if row_task == task):
        if (first_row := first_rows.setdefault(clips[row], row)) != row:
            captions[first_row] += captions[row]
    is_first_row = np.isin(range(len(clip_set)), [*first_rows.values()])
    return replace(clip_set, captions=captions).select(is_first_row)


def _should_use_tasks(
    config: DataConfig, train_tables: Sequence[ClipTable], inherited_tasks: Sequence[str]
) -> bool:
    if config.tasks != "auto":
        return config.tasks == "true"
    tasks = {task for table in train_tables for task in get_clip_tasks(table)}
    return bool(inherited_tasks) or any(map(has_task_column, train_tables)) or len(tasks) > 1


def _filter_captions(clip_set: ClipSet, max_words: int, scripts: Sequence[str]) -> ClipSet:
    """Omit the captions that are empty or over `max_words`, then the clips without a caption."""
    captions = [
        [text for text in texts if 0 < len(words(text, scripts)) <= max_words]
        for texts in clip_set.captions
    ]
    result = replace(clip_set, captions=captions).select(list(map(bool, captions)))
    if not len(result):
        raise DataError(
            f"{clip_set.name} has no caption of 1 to {max_words} words. Raise data.max_words."
        )
    omitted_caption_count = sum(map(len, clip_set.captions)) - sum(map(len, captions))
    if omitted_caption_count or len(result) < len(clip_set):
        log.warning(
            "%s: omitted %s captions that are empty or over %d words, and %s clips with no other. "
            "To keep longer captions, raise data.max_words and search.max_tokens.",
            clip_set.name,
            f"{omitted_caption_count:,}",
            max_words,
            f"{len(clip_set) - len(result):,}",
        )
    return result
