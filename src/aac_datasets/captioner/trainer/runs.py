"""The captioner's part of a run: its model, its training module and its evaluation."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from aac_datasets.captioner.loading import load_model
from aac_datasets.captioner.model import RUN_KIND, VOCABULARY_FILE, LoadedModel
from aac_datasets.captioner.trainer.data import TrainingData, build_training_data
from aac_datasets.captioner.trainer.evaluation import FinalEvaluator
from aac_datasets.captioner.trainer.initialization import (
    build_model,
    check_model_size,
    choose_character_scripts,
)
from aac_datasets.captioner.trainer.module import CaptionerModule
from aac_datasets.captioner.trainer.recipe import (
    CHANGEABLE_SETTINGS,
    Recipe,
    resolve_precision,
    scale_token_limits,
)
from aac_datasets.captioner.trainer.reranker import RerankerTrainer
from aac_datasets.captioner.trainer.scorers import ScorerFactory, validate_references
from aac_datasets.encoders import Encoder
from aac_datasets.encoders.identity import hash_tensors
from aac_datasets.encoders.sentence import SentenceEncoder
from aac_datasets.recipes.data import DataPlan, RunData
from aac_datasets.recipes.encoder import EmbeddingSource
from aac_datasets.recipes.runs import (
    InitModel,
    PreparedRuns,
    RunInputs,
    RunParts,
    RunRequest,
    SharedData,
)
from aac_datasets.training import Ranks, RunFolder


@dataclass(frozen=True)
class _Inputs(RunInputs):
    recipe: Recipe  # with the layer sizes of `init`, and the token limits for `character_scripts`
    parent: LoadedModel | None  # the model of `init`
    character_scripts: tuple[str, ...]

    def get_key(self) -> Hashable:
        data = self.recipe.data
        caption_settings = self.character_scripts, data.max_words, data.tasks, data.default_task
        return super().get_key(), caption_settings


class CaptionerRuns(PreparedRuns[_Inputs, TrainingData]):
    """The runs of the captioner's recipes."""

    kind = RUN_KIND
    recipe_class = Recipe
    changeable_settings = CHANGEABLE_SETTINGS

    def __init__(
        self, requests: Sequence[RunRequest], encoder: Encoder | None, root: Path, ranks: Ranks
    ) -> None:
        self._load_parent = cache(lambda name, weights: load_model(name, root, weights))
        self._load_sentence_encoder = cache(lambda name: SentenceEncoder(name) if name else None)
        super().__init__(requests, encoder, root, ranks)

    def create_inputs(self, request: RunRequest, plan: DataPlan) -> _Inputs:
        recipe, init = request.recipe, None
        assert isinstance(recipe, Recipe)
        parent = self._load_parent(recipe.init, recipe.weights) if recipe.init else None
        if parent:
            recipe = recipe.replace_layer_sizes(parent.model.network.architecture)
            weights_hash = hash_tensors(parent.model.network.state_dict())[:16]
            init = InitModel(parent.encoder_reference, weights_hash, parent.run, parent.trained_on)
        character_scripts = self.ranks.run_on_rank_zero(
            lambda: choose_character_scripts(
                plan.iter_training_captions(), parent, request.directory
            )
        )
        recipe = scale_token_limits(
            recipe, character_scripts, request.overrides, plan.max_caption_words
        )
        recipe = self.ranks.run_on_rank_zero(
            partial(resolve_precision, recipe, request.directory, self.ranks.device)
        )
        check_model_size(recipe, self.ranks.device)
        return _Inputs(plan, recipe, init, parent, character_scripts)

    def load_auxiliary_models(self, inputs: Sequence[_Inputs]) -> None:
        self._scorer_factory = ScorerFactory([each.recipe for each in inputs], self.ranks)
        for each in inputs:
            if each.recipe.reranker.epochs:
                self._load_sentence_encoder(each.recipe.reranker.sentence_model)

    def build_data(
        self, inputs: _Inputs, data: RunData, source: EmbeddingSource
    ) -> tuple[TrainingData, dict[str, Any]]:
        recipe, parent, scripts = inputs.recipe, inputs.parent, inputs.character_scripts
        inherited_tasks = parent.model.vocabulary.tasks if parent else ()
        data = build_training_data(data, recipe.data, inherited_tasks, scripts)
        model = build_model(recipe, data, source, parent, scripts)
        for clip_set in (*data.val, *data.test):
            validate_references(clip_set)
        return data, {"default_task": model.default_task}

    def build_parts(self, inputs: _Inputs, shared: SharedData[TrainingData]) -> RunParts:
        recipe, data, scorers, ranks = inputs.recipe, shared.data, self._scorer_factory, self.ranks
        model = build_model(recipe, data, shared.source, inputs.parent, inputs.character_scripts)
        module = CaptionerModule(model, data, recipe, scorers, ranks)
        evaluator = FinalEvaluator(data, recipe, scorers, shared.leakage_caveats, ranks)
        parts = RunParts(
            module,
            lambda run: run.write(VOCABULARY_FILE, model.vocabulary.to_json()),
            partial(evaluator.evaluate, model),
        )
        if not recipe.reranker.epochs:
            return parts
        parent = inputs.parent.model.reranker if inputs.parent else None
        sentence_encoder = self._load_sentence_encoder(recipe.reranker.sentence_model)
        trainer = RerankerTrainer(recipe, data, inputs.character_scripts, sentence_encoder, parent)

        def train_reranker_and_evaluate(run: RunFolder) -> tuple[dict[str, Any], dict[str, Path]]:
            # After the decoder, because `encoder_training` changes the frames until then.
            return evaluator.evaluate(replace(model, reranker=trainer.train(run, ranks)), run)

        return parts._replace(
            evaluate=train_reranker_and_evaluate,
            other_trainable_count=trainer.reranker.parameter_count,
        )
