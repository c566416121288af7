"""The settings of a captioner's training. The defaults are the CoNeTTE paper's for Clotho.

docs/recipes.md describes each setting.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

import torch

from aac_datasets.backends.precision import get_training_arithmetic
from aac_datasets.base.config import (
    Config,
    Fraction,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    replace_fields,
    validate_overrides,
)
from aac_datasets.base.errors import UsageError
from aac_datasets.captioner.loading import parse_hub_model, parse_pretrained_name
from aac_datasets.captioner.model import RUN_KIND
from aac_datasets.captioner.network import Architecture
from aac_datasets.captioner.reranker import RERANKER_SECTION
from aac_datasets.captioner.search import DECODING_SETTINGS, Search
from aac_datasets.encoders.hub import HUB_PREFIX
from aac_datasets.encoders.sentence import DEFAULT_SENTENCE_MODEL
from aac_datasets.metrics import DEFAULT_METRICS
from aac_datasets.metrics.registry import parse_metrics
from aac_datasets.recipes.settings import BaseRecipe, SetsConfig
from aac_datasets.recipes.systems import SYSTEMS
from aac_datasets.training import LoopSettings, RunFolder
from aac_datasets.training.run_directory import is_run_directory, iter_flat_items

log = logging.getLogger(__name__)

RECIPES = SYSTEMS[RUN_KIND].recipe_names
# A run may be resumed or rescored with other values of these.
CHANGEABLE_SETTINGS = (
    "scoring.metrics",
    "scoring.optional_metrics",
    *(f"search.{name}" for name in DECODING_SETTINGS),  # validation always uses beam search
)
_LAYER_SIZES = ("width", "heads", "layers", "feedforward")
_CHARACTERS_PER_WORD = 3
# The token limits of the packaged recipes, which were chosen for word tokens.
_PACKAGED_TOKEN_LIMITS = {"data.max_words": (40,), "search.max_tokens": (20, 41)}


@dataclass(frozen=True)
class DataConfig(SetsConfig):
    """The `data` section, with the filter on the captions and the task tokens."""

    max_words: PositiveInt = 40
    tasks: Literal["auto", "true", "false"] = "false"
    default_task: str | None = None


@dataclass(frozen=True)
class OptimizerConfig(Config):
    """The `optimizer` section: AdamW, with cosine decay by epoch."""

    batch_size: PositiveInt = 512
    accumulation: PositiveInt = 1
    learning_rate: NonNegativeFloat = 5e-4
    tuning_rate: NonNegativeFloat | None = None  # replaces `learning_rate` if `init` is set
    weight_decay: NonNegativeFloat = 2.0
    clip_norm: NonNegativeFloat = 1.0
    label_smoothing: Fraction = 0.2
    precision: Literal["auto", "float32", "tf32", "bfloat16"] = "auto"


@dataclass(frozen=True)
class AugmentConfig(Config):
    """The `augment` section."""

    mixup_alpha: NonNegativeFloat = 0.4
    spec_augment: bool = True


@dataclass(frozen=True)
class ScoringConfig(Config):
    """The `scoring` section: checkpoint selection, and the metrics of the test sets."""

    select_by: Literal["fense", "cider_d", "loss"] = "fense"
    average: PositiveInt = 1
    validate_every: PositiveInt = 1
    patience: NonNegativeInt = 0
    metrics: tuple[str, ...] = DEFAULT_METRICS
    optional_metrics: tuple[str, ...] = ()  # also reported, if their models and programs are usable
    tokenization: Literal["ptb", "conette", "none"] = "conette"


@dataclass(frozen=True)
class RerankerConfig(Config):
    """The `reranker` section: a second network, for the decoding `rerank`."""

    epochs: NonNegativeInt = 0  # 0 trains none
    sentence_model: str | None = DEFAULT_SENTENCE_MODEL  # None: no audio-text similarity


@dataclass(frozen=True)
class Recipe(BaseRecipe):
    """All settings of a run. The field names are the keys of recipe files and of run.json."""

    HUB_MODEL_SETTINGS = ("reranker.sentence_model",)

    data: DataConfig = field(default_factory=DataConfig)
    model: Architecture = field(default_factory=Architecture)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    search: Search = field(default_factory=Search)
    reranker: RerankerConfig = field(default_factory=RerankerConfig)
    scoring: ScoringConfig = field(default_factory=ScoringConfig)

    @property
    def peak_learning_rate(self) -> float:
        return (self.init and self.optimizer.tuning_rate) or self.optimizer.learning_rate

    @property
    def validation_metrics(self) -> tuple[str, ...]:
        return ("cider_d", "fense") if self.scoring.select_by == "fense" else ("cider_d",)

    @property
    def test_metrics(self) -> tuple[str, ...]:
        selection_metrics = () if self.scoring.select_by == "loss" else (self.scoring.select_by,)
        return tuple(dict.fromkeys([*self.scoring.metrics, *selection_metrics]))

    @property
    def optional_test_metrics(self) -> tuple[str, ...]:
        """The canonical names of `scoring.optional_metrics` that are not in `test_metrics`."""
        if not self.scoring.optional_metrics:
            return ()
        required = parse_metrics(self.test_metrics) if self.test_metrics else ()
        return tuple(m for m in parse_metrics(self.scoring.optional_metrics) if m not in required)

    @property
    def loop_settings(self) -> LoopSettings:
        return LoopSettings(
            self.epochs,
            self.seed,
            self.scoring.select_by,
            higher_is_better=self.scoring.select_by != "loss",
            accumulation=self.optimizer.accumulation,
            clip_norm=self.optimizer.clip_norm,
            average=self.scoring.average,
            patience=self.scoring.patience,
            validate_every=self.scoring.validate_every,
            tensorboard=self.tensorboard,
        )

    @classmethod
    def complete_overrides(cls, overrides: Mapping[str, Any]) -> Mapping[str, Any]:
        """An explicit learning rate also applies to tuning, and explicit metrics are complete."""
        if "optimizer.learning_rate" in overrides:
            overrides = {"optimizer.tuning_rate": None, **overrides}
        if "scoring.metrics" in overrides:
            overrides = {"scoring.optional_metrics": (), **overrides}
        return overrides

    @classmethod
    def resolve_model_name(cls, name: str, directory: Path) -> str | None:
        if parse_hub_model(name, directory):
            return HUB_PREFIX + name.removeprefix(HUB_PREFIX)
        return name if parse_pretrained_name(name) else None

    def validate(self, overrides: Mapping[str, Any]) -> None:
        if self.init and (sizes := [size for size in _LAYER_SIZES if f"model.{size}" in overrides]):
            raise UsageError(f"--init determines the model's sizes. Remove model.{sizes[0]}.")
        super().validate(overrides)
        if not self.optimizer.learning_rate:
            raise UsageError("optimizer.learning_rate is 0, so no weight would change. Raise it.")

    def to_dict(self) -> dict[str, Any]:
        settings = super().to_dict()
        if not self.reranker.epochs:
            del settings[RERANKER_SECTION]
        return settings

    def replace_layer_sizes(self, architecture: Architecture) -> Self:
        """Return a copy with the layer sizes of `architecture` and this recipe's dropout rates."""
        sizes = {name: getattr(architecture, name) for name in _LAYER_SIZES}
        return replace(self, model=replace(self.model, **sizes))


def resolve_precision(recipe: Recipe, run_directory: Path, device: torch.device) -> Recipe:
    """Replace the precision `auto` with that of the run being resumed, else that of `device`."""
    if recipe.optimizer.precision != "auto":
        return recipe
    stored = RunFolder.open(run_directory).settings if is_run_directory(run_directory) else {}
    key = "optimizer.precision"
    precision = dict(iter_flat_items(stored, ())).get(key)
    if precision not in ("float32", "tf32", "bfloat16"):  # a new run, or one of another system
        precision = get_training_arithmetic(device)
    return replace_fields(recipe, {key: precision})


def scale_token_limits(
    recipe: Recipe,
    character_scripts: Sequence[str],
    overrides: Mapping[str, Any],
    max_caption_words: int = 0,
) -> Recipe:
    """Raise the packaged length limits, except those set in `overrides`.

    Args:
        recipe: The recipe with `overrides` applied.
        character_scripts: The scripts that have a token per character. Any multiplies the limits.
        overrides: The user's settings.
        max_caption_words: The caption length that a training corpus declares, or 0.
    """
    if not (character_scripts or max_caption_words):
        return recipe
    factor = _CHARACTERS_PER_WORD if character_scripts else 1
    explicit_keys = validate_overrides(Recipe, overrides, "settings")
    limits = {
        "data.max_words": recipe.data.max_words,
        "search.max_tokens": recipe.search.max_tokens,
    }
    scaled_limits = {
        key: max(limit * factor, max_caption_words + (key == "search.max_tokens"))  # with EOS
        for key, limit in limits.items()
        if key not in explicit_keys and limit in _PACKAGED_TOKEN_LIMITS[key]
    }
    if max_caption_words and scaled_limits:
        changes = ", ".join(f"{key}={limit}" for key, limit in scaled_limits.items())
        log.info("Training captions have up to %d words, so: %s.", max_caption_words, changes)
    return replace_fields(recipe, scaled_limits)
