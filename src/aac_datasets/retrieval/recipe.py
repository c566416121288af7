"""The settings of the recipe `retrieval`. docs/retrieval.md describes each."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from aac_datasets.base.config import (
    Config,
    Fraction,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
)
from aac_datasets.base.errors import UsageError
from aac_datasets.recipes.settings import BaseRecipe
from aac_datasets.retrieval.network import Architecture
from aac_datasets.training import LoopSettings

# The model of `init` determines these.
INHERITED_SETTINGS = ("text_model", "members", "dim", "frame_width", "width", "word_width")


@dataclass(frozen=True)
class OptimizerConfig(Config):
    """The `optimizer` section: AdamW, with a linear warm-up and cosine decay by update."""

    batch_size: PositiveInt = 256
    learning_rate: NonNegativeFloat = 2e-3
    text_rate: NonNegativeFloat = 5e-5  # of the sentence model's tuned layers
    weight_decay: NonNegativeFloat = 0.1
    warmup_fraction: Fraction = 0.05


@dataclass(frozen=True)
class AugmentConfig(Config):
    """The `augment` section. Each member of the ensemble draws its own random numbers."""

    noise: NonNegativeFloat = 0.5
    frame_masking: Fraction = 0.2


@dataclass(frozen=True)
class ScoringConfig(Config):
    """The `scoring` section: checkpoint selection, and the query bank."""

    select_by: Literal["map_at_10", "recall_at_1", "recall_at_10", "loss"] = "map_at_10"
    average: PositiveInt = 3
    validate_every: PositiveInt = 1
    patience: NonNegativeInt = 0
    bank_size: NonNegativeInt = 8192


@dataclass(frozen=True)
class RetrievalRecipe(BaseRecipe):
    """All settings of a retrieval run."""

    HUB_MODEL_SETTINGS = ("model.text_model",)

    model: Architecture = field(default_factory=Architecture)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    scoring: ScoringConfig = field(default_factory=ScoringConfig)

    @property
    def peak_learning_rate(self) -> float:
        """The highest learning rate of any parameter."""
        return self.optimizer.learning_rate

    @property
    def loop_settings(self) -> LoopSettings:
        return LoopSettings(
            self.epochs,
            self.seed,
            self.scoring.select_by,
            higher_is_better=self.scoring.select_by != "loss",
            average=self.scoring.average,
            patience=self.scoring.patience,
            validate_every=self.scoring.validate_every,
            tensorboard=self.tensorboard,
        )

    def validate(self, overrides: Mapping[str, Any]) -> None:
        if self.init and (names := [n for n in INHERITED_SETTINGS if f"model.{n}" in overrides]):
            raise UsageError(f"--init determines model.{names[0]}. Remove that setting.")
        super().validate(overrides)
        if self.optimizer.learning_rate < self.optimizer.text_rate * bool(self.model.tuned_layers):
            raise UsageError("optimizer.text_rate exceeds optimizer.learning_rate. Lower it.")
        if not self.optimizer.learning_rate:
            raise UsageError("optimizer.learning_rate is 0, so no weight would change. Raise it.")
        if self.optimizer.batch_size < 2:
            raise UsageError("optimizer.batch_size is 1, so a clip has no negatives. Raise it.")
