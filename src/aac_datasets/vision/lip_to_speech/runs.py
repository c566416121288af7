"""This system's part of a training run: its data, its training module and its evaluation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

from aac_datasets.base.environment import PathLike
from aac_datasets.base.errors import UsageError
from aac_datasets.cache import ClipEmbeddings, ensure_embedded
from aac_datasets.corpora import ClipTable
from aac_datasets.corpora.media import VIDEOS
from aac_datasets.overlap.leakage import compute_data_digest
from aac_datasets.recipes import api
from aac_datasets.recipes.data import DataPlan, RunData
from aac_datasets.recipes.encoder import EmbeddingSource
from aac_datasets.recipes.runs import (
    PreparedRuns,
    RunInputs,
    RunParts,
    RunRequest,
    SharedData,
    TrainResult,
)
from aac_datasets.training import RunFolder
from aac_datasets.training.results import EvaluationResult, record_test_results, reserve_file_stem
from aac_datasets.training.trainer import fork_seeded_rng
from aac_datasets.video import probe_video
from aac_datasets.vision.lip_to_speech.data import (
    find_speaker_index,
    get_speakers,
    get_video_clips,
    split_long_clips,
)
from aac_datasets.vision.lip_to_speech.evaluation import (
    MAX_SCORED_SECONDS,
    check_scorers_installed,
    evaluate_videos,
)
from aac_datasets.vision.lip_to_speech.module import ExampleSet, LipToSpeechModule
from aac_datasets.vision.lip_to_speech.mouth import MouthEncoder
from aac_datasets.vision.lip_to_speech.networks import NETWORKS
from aac_datasets.vision.lip_to_speech.recipe import RUN_KIND, LipToSpeechRecipe
from aac_datasets.vision.lip_to_speech.spectrogram import SpectrogramEncoder
from aac_datasets.vision.lip_to_speech.synthesizer import WINDOW_SECONDS, Synthesizer


def train(
    out: PathLike,
    recipe: PathLike = "lip-to-speech",
    *,
    cropped: bool | None = None,
    settings: Mapping[str, Any] | None = None,
    **options: Any,
) -> TrainResult:
    """Train or resume a model on videos with sound, and score it on the test sets.

    Args:
        out: The run directory.
        recipe: `lip-to-speech`, `lip-to-speech-published`, or a TOML file that extends one.
        cropped: Whether the videos show only the mouth. Default: the recipe's, which is False.
        settings: Overrides of the recipe, such as `{"epochs": 10}`.
        **options: `train`, `val`, `test`, `cache`, `root` and `device`, as for the `train` of a
            captioner.
    """
    overrides = {} if cropped is None else {"model.cropped": cropped}
    return api.train(out, recipe, settings={**(settings or {}), **overrides}, **options)


class _VideoPlan(DataPlan):
    needs_captions = False

    def prepare_table(self, table: ClipTable, is_test: bool) -> ClipTable:
        return split_long_clips(table, MAX_SCORED_SECONDS if is_test else WINDOW_SECONDS)


@dataclass(frozen=True)
class _VideoInputs(RunInputs):
    speakers: tuple[str, ...]  # empty without speaker identity

    def get_key(self) -> tuple[object, ...]:
        return super().get_key(), self.speakers


@dataclass(frozen=True)
class _VideoData(RunData):
    targets: Sequence[ClipEmbeddings]  # the Mel frames of each set of `train`, then of `val`


class LipToSpeechRuns(PreparedRuns[_VideoInputs, _VideoData]):
    kind = RUN_KIND
    recipe_class = LipToSpeechRecipe
    media = VIDEOS
    plan_class = _VideoPlan

    def create_inputs(self, request: RunRequest, plan: DataPlan) -> _VideoInputs:
        check_scorers_installed()
        recipe = cast(LipToSpeechRecipe, request.recipe)
        tables, speakers = [table for _, table in plan.selected_tables], []
        if recipe.model.speaker_identity:
            train_tables = tables[: len(set(recipe.data.train))]
            speakers = sorted({name for table in train_tables for name in get_speakers(table)})
            if "" in speakers:
                raise UsageError("speaker_identity needs a column `speaker`, filled in every row.")
        for table in tables:
            for clip, speaker in zip(get_video_clips(table), get_speakers(table), strict=True):
                find_speaker_index(speakers, speaker, clip)  # raises before any video is decoded
        recipe = replace(recipe, encoder=self.create_encoder(recipe).identity.name)
        return _VideoInputs(plan, recipe, None, tuple(speakers))

    def create_encoder(self, recipe: Any) -> MouthEncoder:
        network = NETWORKS[recipe.model.network]
        return MouthEncoder(network.crop_size, None if recipe.model.cropped else network.window)

    def load_auxiliary_models(self, inputs: Sequence[_VideoInputs]) -> None:
        """The face detector and the recognizer are part of their packages."""

    def build_data(
        self, inputs: _VideoInputs, data: RunData, source: EmbeddingSource
    ) -> tuple[_VideoData, dict[str, Any]]:
        tables = [clip_set.table for clip_set in (*data.train, *data.val)]
        targets = ensure_embedded(
            *tables, encoder=SpectrogramEncoder(), root=self.root, ranks=self.ranks
        )
        labels = list(map(get_speakers, tables)) if inputs.speakers else []
        is_cropped = cast(LipToSpeechRecipe, inputs.recipe).model.cropped
        paths = {path for each in data.train for path in each.table.get_audio_paths() if is_cropped}
        facts = {
            "speakers": inputs.speakers,
            "speakers_hash": compute_data_digest([([], labels)]),
            "cropped_sizes": sorted({probe_video(path).size for path in paths}),
        }
        return _VideoData(**vars(data), targets=targets), facts

    def build_parts(self, inputs: _VideoInputs, shared: SharedData[_VideoData]) -> RunParts:
        recipe, data = cast(LipToSpeechRecipe, inputs.recipe), shared.data
        with fork_seeded_rng(recipe.seed):
            network = NETWORKS[recipe.model.network](recipe.model.channels, len(inputs.speakers))
        train_set, val_set = (
            ExampleSet(sets, targets, network.crop_size, inputs.speakers)
            for sets, targets in (
                (data.train, data.targets[: len(data.train)]),
                (data.val, data.targets[len(data.train) :]),
            )
        )
        network.mean_crop, network.mean_frame = train_set.compute_means()
        module = LipToSpeechModule(network, train_set, val_set, recipe, self.ranks.device)

        def score_sets(run: RunFolder) -> dict[str, Any]:
            synthesizer, results = Synthesizer(run, self.ranks.device), {}
            for clip_set in data.test or data.val:
                directory = run.path / "results" / reserve_file_stem(run, clip_set.name)
                result = evaluate_videos(
                    synthesizer, clip_set.table, directory, recipe.model.cropped
                )
                caveats = shared.leakage_caveats[clip_set.name] + result.caveats
                results[clip_set.name] = EvaluationResult(
                    result.scores, caveats, result.write_per_clip
                )
            return record_test_results(run, results)

        return RunParts(
            module,
            lambda run: None,
            lambda run: (self.ranks.run_on_rank_zero(partial(score_sets, run)), {}),
        )
