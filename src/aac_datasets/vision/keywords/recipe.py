"""The settings of a tagger. docs/vision-keywords.md describes them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from annotated_types import Interval

from aac_datasets.base.config import NonNegativeFloat, PositiveInt
from aac_datasets.base.errors import UsageError
from aac_datasets.recipes.settings import BaseRecipe
from aac_datasets.training import LoopSettings
from aac_datasets.vision.keywords.labels import KEYWORDS, read_keywords
from aac_datasets.vision.keywords.network import TaggerConfig


@dataclass(frozen=True)
class KeywordRecipe(BaseRecipe):
    """Field names are the keys of `--set`, recipe files and run.json."""

    keywords: tuple[str, ...] = KEYWORDS
    model: TaggerConfig = field(default_factory=TaggerConfig)
    batch_size: PositiveInt = 64
    learning_rate: Annotated[float, Interval(ge=1e-12, le=1)] = 1e-3
    weight_decay: NonNegativeFloat = 0.01
    average: PositiveInt = 5  # number of best checkpoints whose mean is the model

    @property
    def peak_learning_rate(self) -> float:
        return self.learning_rate

    @property
    def loop_settings(self) -> LoopSettings:
        return LoopSettings(
            self.epochs,
            self.seed,
            select_by="aupr",
            higher_is_better=True,
            average=self.average,
            tensorboard=self.tensorboard,
        )

    @classmethod
    def complete_overrides(cls, overrides: Mapping[str, Any]) -> Mapping[str, Any]:
        if "keywords" not in overrides:
            return overrides
        return {**overrides, "keywords": tuple(read_keywords(overrides["keywords"]))}

    def validate(self, overrides: Mapping[str, Any]) -> None:
        if not self.data.train:
            raise UsageError("Give --train: flickr8k:train, or a CSV of file_name and caption.")
        if self.init or self.encoder_training.unfrozen_stages or not self.encoder:
            raise UsageError(
                "A tagger starts from random weights, on a frozen trunk. Give `encoder`, and "
                "neither `init` nor `unfrozen_stages`."
            )
        super().validate(overrides)
