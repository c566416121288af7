"""The settings of a run. docs/vision-lip-to-speech.md describes them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from annotated_types import Interval

from aac_datasets.base.config import Config, Fraction, NonNegativeFloat, NonNegativeInt, PositiveInt
from aac_datasets.base.errors import UsageError
from aac_datasets.recipes.settings import BaseRecipe
from aac_datasets.training import LoopSettings

RUN_KIND = "lip_to_speech"

_PLATEAU_EPOCHS = 4


@dataclass(frozen=True)
class ModelConfig(Config):
    """The `model` section."""

    network: Literal["small", "published"] = "small"
    channels: Annotated[int, Interval(ge=1, le=256)] = 32  # every layer's width is a multiple
    cropped: bool = False  # the training videos show only the mouth
    speaker_identity: bool = False


@dataclass(frozen=True)
class LipToSpeechRecipe(BaseRecipe):
    """Field names are the keys of `--set`, recipe files and run.json."""

    model: ModelConfig = field(default_factory=ModelConfig)
    batch_size: PositiveInt = 8
    learning_rate: Annotated[float, Interval(ge=1e-12, le=1)] = 3e-3
    schedule: Literal["linear", "plateau"] = "linear"
    weight_decay: Fraction = 0.05
    clip_norm: NonNegativeFloat = 1
    average: PositiveInt = 3  # number of best checkpoints whose mean is the model
    patience: NonNegativeInt = 0
    precision: Literal["float32", "fast"] = "fast"  # bfloat16, where the device has it

    @property
    def peak_learning_rate(self) -> float:
        return self.learning_rate

    @property
    def loop_settings(self) -> LoopSettings:
        return LoopSettings(
            self.epochs,
            self.seed,
            clip_norm=self.clip_norm,
            average=self.average,
            patience=self.patience,
            tensorboard=self.tensorboard,
            plateau_patience=_PLATEAU_EPOCHS if self.schedule == "plateau" else 0,
        )

    def validate(self, overrides: Mapping[str, Any]) -> None:
        if not self.data.train:
            raise UsageError(
                "Give --train: grid:s1-train, a directory of videos, or a CSV of them."
            )
        unsupported = {
            "encoder": self.encoder,
            "weights": self.weights,
            "init": self.init,
            "standardize": self.standardize,
            "unfrozen_stages": self.encoder_training.unfrozen_stages,
            "min_duration": self.data.min_duration,
            "max_duration": self.data.max_duration,
        }
        for name in filter(unsupported.get, unsupported):
            raise UsageError(f"Lip to speech has no setting `{name}`. Omit it.")
        super().validate(overrides)
