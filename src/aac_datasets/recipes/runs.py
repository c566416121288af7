"""Validate one or more runs, prepare the data that they share, and train each of them."""

import copy
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from aac_datasets.base.environment import expand_path
from aac_datasets.base.errors import UsageError
from aac_datasets.cache.fusion import FusedEmbeddings
from aac_datasets.corpora.media import AUDIO, Media
from aac_datasets.encoders import Encoder, EncoderIdentity
from aac_datasets.encoders.fusion import split_paths
from aac_datasets.overlap.leakage import ClipList, compute_data_digest
from aac_datasets.recipes.caveats import collect_leakage_caveats, read_inherited_clips
from aac_datasets.recipes.data import DataPlan, RunData, compute_sets_digest
from aac_datasets.recipes.encoder import (
    EmbeddingSource,
    EncoderReference,
    count_encoder_parameters,
    resolve_embedding_source,
    resolve_identity,
)
from aac_datasets.recipes.encoder_training import (
    EncoderTraining,
    EncoderTrainingModule,
    check_audio_is_present,
)
from aac_datasets.recipes.settings import COMMON_CHANGEABLE_SETTINGS, BaseRecipe, SetsConfig
from aac_datasets.recipes.snapshots import PRETRAINED_FACT, save_encoder_snapshot
from aac_datasets.selection.in_memory import ClipSpec
from aac_datasets.selection.spec import index_clip_specs
from aac_datasets.training import Course, Outcome, Ranks, RunFolder, fit, start_run
from aac_datasets.training.errors import translate_memory_errors
from aac_datasets.training.parameters import (
    ENCODER_SIZE_FACT,
    PARAMETERS_FACT,
    ParameterCounts,
    read_parameter_counts,
)
from aac_datasets.training.results import INHERITED_ROLE, read_clip_lists, write_clip_lists
from aac_datasets.training.run_directory import (
    check_tensorboard_installed,
    find_resumable_run,
    is_run_directory,
)

log = logging.getLogger(__name__)

_COPIES_ROLE = "copies"  # training clips that were dropped because their audio is held out
_CHANGEABLE_FACTS = (
    *("recipe", "root", "dropped"),
    *(
        f"{fact}.{label}"
        for fact in ("encoder", PRETRAINED_FACT)
        for label in ("name", "training_data")
    ),
)
# Older runs lack these.
_DERIVED_FACTS = (PARAMETERS_FACT, ENCODER_SIZE_FACT, "validation_clips_hash")


@dataclass(frozen=True)
class TrainResult:
    """The result of `train`.

    Attributes:
        folder: The run's directory.
        outcome: The number of epochs, and which of them were selected.
        scores: The entries of scores.json for this call's test sets, by name.
        predictions: The predictions file of each test set, including those without captions.
        dropped: Number of training clips dropped for matching a validation or test clip.
        parameters: Has the counts `trainable`, `frozen_encoder` and `total`.
    """

    folder: Path
    outcome: Outcome
    scores: dict[str, Any]
    predictions: dict[str, Path]
    dropped: int
    parameters: ParameterCounts

    def to_dict(self) -> dict[str, Any]:
        """Return what `train --json` prints."""
        return {
            "folder": str(self.folder),
            "outcome": self.outcome.to_dict(),
            "scores": self.scores,
            "predictions": {name: str(path) for name, path in self.predictions.items()},
            "dropped": self.dropped,
            "parameters": self.parameters.to_dict(),
        }


@dataclass(frozen=True)
class RunRequest:
    """A run to train. `overrides` are the user's settings, which `recipe` already includes."""

    directory: Path
    recipe: BaseRecipe
    recipe_name: str
    overrides: Mapping[str, Any]
    clip_specs: Sequence[ClipSpec]  # the in-memory selections that `recipe` names


class InitModel(NamedTuple):
    """The origin of the model that the setting `init` names."""

    encoder: EncoderReference
    weights_hash: str
    run: RunFolder | None  # None for a published model
    trained_on: tuple[str, ...] = ()  # the training data of a published model or an export


@dataclass(frozen=True)
class RunInputs:
    """What determines the embedded data of a run. Runs with equal `get_key` share that data."""

    plan: DataPlan
    recipe: BaseRecipe  # with the values that follow from `init` and from the data
    init: InitModel | None

    def get_key(self) -> Hashable:
        recipe = self.recipe
        return self.plan, recipe.encoder, recipe.weights, recipe.cache, recipe.init


InputsT = TypeVar("InputsT", bound=RunInputs)
DataT = TypeVar("DataT", bound=RunData)


@dataclass(frozen=True)
class SharedData(Generic[DataT]):
    """Embedded sets that are checked for leakage, and what is derived from them alone."""

    data: DataT
    source: EmbeddingSource
    encoder: EncoderIdentity
    inherited_clips: list[ClipList]
    leakage_caveats: dict[str, list[str]]
    encoder_parameter_count: int | None
    facts: dict[str, Any]


class RunParts(NamedTuple):
    """A system's part of one run.

    Attributes:
        module: What `training.fit` trains.
        write_files: Stores the system's own files in the run, before training. Called on rank 0.
        evaluate: Scores the trained model into the run, on every rank. Returns the entries of
            scores.json and the predictions files, both by set name.
        frozen_parameter_count: Parameters that count as part of the frozen encoder.
        other_trainable_count: Parameters that are trained outside `module`.
    """

    module: Course
    write_files: Callable[[RunFolder], object]
    evaluate: Callable[[RunFolder], tuple[dict[str, Any], dict[str, Path]]]
    frozen_parameter_count: int = 0
    other_trainable_count: int = 0


class PreparedRuns(ABC, Generic[InputsT, DataT]):
    """The constructor runs every check of every run, and embeds the audio. It writes to no run.

    Tables are read, embedded and compared for leakage once for all runs with the same data.

    Args:
        requests: The runs.
        encoder: A loaded encoder that replaces the recipes'.
        root: The data root.
        ranks: From `joined_ranks`.
    """

    kind: ClassVar[str]  # as run.json records it
    recipe_class: ClassVar[type[BaseRecipe]]
    media: ClassVar[Media] = AUDIO
    plan_class: ClassVar[type[DataPlan]] = DataPlan
    changeable_settings: ClassVar[tuple[str, ...]] = ()  # besides `COMMON_CHANGEABLE_SETTINGS`

    def __init__(
        self, requests: Sequence[RunRequest], encoder: Encoder | None, root: Path, ranks: Ranks
    ) -> None:
        self._encoder, self.root, self.ranks = encoder, root, ranks
        self._changeable_keys = (
            *(*COMMON_CHANGEABLE_SETTINGS, *self.changeable_settings),
            *(*_CHANGEABLE_FACTS, *_DERIVED_FACTS),
        )
        self._requests = {request.directory: request for request in requests}
        clip_specs = index_clip_specs([spec for each in requests for spec in each.clip_specs])
        self._get_plan = cache(
            partial(self.plan_class, root=root, clip_specs=clip_specs, media=self.media)
        )
        # The cheapest checks come first.
        self._inputs = {request.directory: self._validate_request(request) for request in requests}
        for plan in dict.fromkeys(inputs.plan for inputs in self._inputs.values()):
            if self.media == AUDIO:
                ranks.run_on_rank_zero(plan.check_durations)
        self.load_auxiliary_models(list(self._inputs.values()))
        directories_by_key: dict[Hashable, list[Path]] = {}
        for directory, inputs in self._inputs.items():
            directories_by_key.setdefault(inputs.get_key(), []).append(directory)
        self._shared_data: dict[Path, SharedData[DataT]] = {}
        for directories in directories_by_key.values():
            self._shared_data |= dict.fromkeys(directories, self._prepare_data(directories))
        for directory, shared in self._shared_data.items():
            facts = self._get_facts(directory, shared)
            self._check_resumable(directory, self._inputs[directory].recipe, facts)

    @abstractmethod
    def create_inputs(self, request: RunRequest, plan: DataPlan) -> InputsT:
        """Load the `init` model of `request`, and run the system's checks that need no frames."""

    @abstractmethod
    def load_auxiliary_models(self, inputs: Sequence[InputsT]) -> None:
        """Load the other models that the runs need, so that a failure precedes the embedding."""

    @abstractmethod
    def build_data(
        self, inputs: InputsT, data: RunData, source: EmbeddingSource
    ) -> tuple[DataT, dict[str, Any]]:
        """Return the validated sets as the system uses them, and its own `facts` of run.json."""

    @abstractmethod
    def build_parts(self, inputs: InputsT, shared: SharedData[DataT]) -> RunParts:
        """Create the model of one run, with its training module and its evaluation."""

    def create_encoder(self, recipe: BaseRecipe) -> Encoder | None:
        """Return the loaded encoder of a run, or None for the one that `recipe` names."""
        return self._encoder

    def train(self, directory: Path) -> TrainResult:
        """Train or resume the run that was requested for `directory`, and score it."""
        inputs, shared, ranks = self._inputs[directory], self._shared_data[directory], self.ranks
        with translate_memory_errors():
            parts = self._build_parts_with_encoder(inputs, shared)
            frozen_count = shared.encoder_parameter_count
            counts = ParameterCounts(
                sum(p.numel() for p in parts.module.model.parameters() if p.requires_grad)
                + parts.other_trainable_count,
                None if frozen_count is None else frozen_count + parts.frozen_parameter_count,
            )
            facts = self._get_facts(directory, shared) | {
                "recipe": self._requests[directory].recipe_name,
                PARAMETERS_FACT: counts.to_dict(),
                ENCODER_SIZE_FACT: frozen_count,
            }
            settings, changeable_keys = inputs.recipe.to_dict(), self._changeable_keys
            with start_run(directory, self.kind, settings, facts, ranks, changeable_keys) as run:
                ranks.run_on_rank_zero(lambda: self._write_inputs(run, parts, shared))
                outcome = fit(parts.module, run, inputs.recipe.loop_settings, ranks)
                scores, paths = parts.evaluate(run)
        return TrainResult(run.path, outcome, scores, paths, shared.data.dropped_count, counts)

    def _build_parts_with_encoder(self, inputs: InputsT, shared: SharedData[DataT]) -> RunParts:
        """Return `build_parts`, extended to the encoder's stages if the recipe unfreezes any."""
        recipe, encoder = inputs.recipe, shared.source.parts[0].encoder
        if not recipe.encoder_training.unfrozen_stages:
            return self.build_parts(inputs, shared)
        assert isinstance(encoder, Encoder)
        training = EncoderTraining(encoder, recipe.encoder_training, self.ranks)
        data = training.attach(shared.data)
        parts = self.build_parts(inputs, replace(shared, data=data))

        def evaluate(run: RunFolder) -> tuple[dict[str, Any], dict[str, Path]]:
            training.finish(run, shared.encoder)
            return parts.evaluate(run)

        module = EncoderTrainingModule(
            parts.module, training, data.train, recipe.peak_learning_rate
        )
        frozen_count = parts.frozen_parameter_count - training.parameter_count
        return parts._replace(module=module, evaluate=evaluate, frozen_parameter_count=frozen_count)

    def _get_facts(self, directory: Path, shared: SharedData[DataT]) -> dict[str, Any]:
        """Return `shared.facts`. The `encoder` of a run that trains it is the result, if any."""
        if not self._inputs[directory].recipe.encoder_training.unfrozen_stages:
            return shared.facts

        def read_tuned_identity() -> dict[str, Any]:
            stored = RunFolder.open(directory).facts if is_run_directory(directory) else {}
            return {"encoder": stored["encoder"]} if "encoder" in stored else {}

        facts = shared.facts | {PRETRAINED_FACT: shared.encoder.to_dict()}
        del facts["encoder"]
        return facts | self.ranks.run_on_rank_zero(read_tuned_identity)

    def _validate_request(self, request: RunRequest) -> InputsT:
        if request.recipe.tensorboard:
            check_tensorboard_installed()
        check_cache_location(request.recipe, request.directory)
        sets = {f.name: getattr(request.recipe.data, f.name) for f in fields(SetsConfig)}
        sets["balance"] = ()  # it affects only the sampling
        inputs = self.create_inputs(request, self._get_plan(SetsConfig(**sets)))
        self._check_resumable(request.directory, inputs.recipe)
        return inputs

    def _check_resumable(
        self, directory: Path, recipe: BaseRecipe, facts: Mapping[str, Any] | None = None
    ) -> None:
        arguments = directory, self.kind, recipe.to_dict(), self._changeable_keys, facts
        self.ranks.run_on_rank_zero(lambda: find_resumable_run(*arguments))

    def _prepare_data(self, directories: Sequence[Path]) -> SharedData[DataT]:
        inputs, root, ranks = self._inputs[directories[0]], self.root, self.ranks
        recipe, init = inputs.recipe, inputs.init
        init_encoder = init.encoder if init else None
        source = resolve_embedding_source(
            recipe, self.create_encoder(recipe), init_encoder, root, ranks.device
        )
        recipes = (self._inputs[directory].recipe for directory in directories)
        if trains_encoder := any(each.encoder_training.unfrozen_stages for each in recipes):
            source = source.load_trainable(root, ranks.device)
        embeddings = source.embed_sources(inputs.plan.selected_tables, root, ranks)

        def read_known_copies() -> list[ClipList]:
            stored = (read_clip_lists(directory, [_COPIES_ROLE], root) for directory in directories)
            return [clip_list for clip_lists in stored for clip_list in clip_lists]

        # A copy, because the plan counts the clips that it drops, and may serve several encoders.
        plan = copy.copy(inputs.plan)
        sets = plan.build_sets(embeddings, ranks.run_on_rank_zero(read_known_copies), ranks)
        if trains_encoder:
            check_audio_is_present(sets)
        encoder = resolve_identity(sets, source, init_encoder)
        data, system_facts = self.build_data(inputs, sets, source)
        inherited_clips = read_inherited_clips(init.run, init.trained_on, root) if init else []
        caveats = ranks.run_on_rank_zero(lambda: collect_leakage_caveats(data, inherited_clips))

        def get_encoder_parameter_count() -> int | None:
            stored_count = _read_encoder_parameter_count(directories)
            return stored_count or count_encoder_parameters(encoder, source, root)

        parameter_count = ranks.run_on_rank_zero(get_encoder_parameter_count)
        facts = {"encoder": encoder.to_dict(), **system_facts, **_collect_facts(data, init, root)}
        return SharedData(data, source, encoder, inherited_clips, caveats, parameter_count, facts)

    def _write_inputs(self, run: RunFolder, parts: RunParts, shared: SharedData[DataT]) -> None:
        """Store the system's files, a local encoder's weights and the clip lists."""
        data = shared.data
        parts.write_files(run)
        if PRETRAINED_FACT not in run.facts:  # else the snapshot is of the trained encoder
            save_encoder_snapshot(run, tuple(part.weights for part in shared.source.parts))
        for role, sets in {"train": data.train, "val": data.val, "test": data.test}.items():
            write_clip_lists(run.path, role, [s.clip_list for s in sets], [s.tasks for s in sets])
        other_lists = {INHERITED_ROLE: shared.inherited_clips, _COPIES_ROLE: data.copies}
        for role, clip_lists in other_lists.items():
            if any(clip_list.clips for clip_list in clip_lists):
                write_clip_lists(run.path, role, clip_lists)
        log.info(
            "%s: %s training %ss, %s parameters, on %s.",
            run.path,
            f"{run.facts['training_clips']:,}",
            data.train[0].table.noun,
            f"{run.facts[PARAMETERS_FACT]['trainable']:,}",
            self.ranks.device,
        )


def check_cache_location(recipe: BaseRecipe, directory: Path) -> None:
    """Raise `UsageError` if `recipe.cache` is inside the output `directory`."""
    for path in split_paths(recipe.cache) if recipe.cache else ():
        if expand_path(path).resolve().is_relative_to(directory.resolve()):
            raise UsageError(f"The cache {path} is inside the run. Choose another --cache.")


def _read_encoder_parameter_count(directories: Sequence[Path]) -> int | None:
    """Return the count that an existing run records, since the encoder may be absent by now."""
    for directory in filter(is_run_directory, directories):
        run = RunFolder.open(directory)
        counts = read_parameter_counts(run)
        if count := run.facts.get(ENCODER_SIZE_FACT, counts and counts.frozen_encoder):
            return int(count)
    return None


def _collect_facts(data: RunData, init: InitModel | None, root: Path) -> dict[str, Any]:
    """Return the `facts` of run.json that are equal for all runs on `data`."""
    fused = [
        s.embeddings for s in (*data.train, *data.val) if isinstance(s.embeddings, FusedEmbeddings)
    ]
    # A fused encoder may read other files than the clips' own.
    file_hashes = [part.rows["hash"].tobytes().decode() for each in fused for part in each.parts]
    return {
        **({"fused_data_hash": compute_data_digest([((), file_hashes)])} if fused else {}),
        "training_clips": sum(map(len, data.train)),
        "training_data_hash": compute_sets_digest(data.train),
        "validation_data_hash": compute_sets_digest(data.val),
        # Without the tasks, which depend on the training sets.
        "validation_clips_hash": compute_data_digest(
            (s.clip_list.clips, [s.captions]) for s in data.val
        ),
        "init_hash": init.weights_hash if init else None,
        "dropped": data.dropped_count,
        "root": str(root.absolute()),
    }
