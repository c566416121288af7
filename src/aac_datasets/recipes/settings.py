"""The settings that every recipe has. docs/recipes.md describes them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from annotated_types import Interval

from aac_datasets.base.config import (
    Config,
    Fraction,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
)
from aac_datasets.base.errors import UsageError
from aac_datasets.nn.waveform_augmentation import WaveformAugmentation
from aac_datasets.recipes.systems import list_recipe_names
from aac_datasets.training import LoopSettings

# A run may be resumed or rescored with other values of these. If one changes the encoder or the
# training clips, the digests in the run's facts detect it.
COMMON_CHANGEABLE_SETTINGS = (
    "weights",
    "cache",
    "tensorboard",
    "data.test",
    "data.never_overlap",
    "data.val_fraction",
    "data.split_seed",
)


@dataclass(frozen=True)
class SetsConfig(Config):
    """The `data` section: the sets, as SPECs, and the filters on the training clips."""

    train: tuple[str, ...] = ()
    val: tuple[str, ...] = ()
    test: tuple[str, ...] = ()
    val_fraction: Fraction = 0.1  # without `val`, this part of the first training set is held out
    split_seed: NonNegativeInt = 0  # of that split; not `seed`, so that all seeds share the split
    balance: tuple[str, ...] = ()  # training sets that each get an equal part of an epoch
    keep_overlap: tuple[str, ...] = ()  # training sets that keep clips which match held-out clips
    never_overlap: tuple[str, ...] = ()  # held-out sets to which `keep_overlap` does not apply
    exclude: tuple[str, ...] = ()
    min_duration: NonNegativeFloat | None = None
    max_duration: NonNegativeFloat | None = None


@dataclass(frozen=True)
class EncoderTrainingConfig(WaveformAugmentation):
    """The `encoder_training` section. It has no effect while `unfrozen_stages` is 0."""

    unfrozen_stages: NonNegativeInt = 0
    encoder_rate: Annotated[float, Interval(gt=0, le=1)] = 2e-5  # the peak learning rate
    encoder_precision: Literal["auto", "float32", "bfloat16"] = "auto"


@dataclass(frozen=True)
class BaseRecipe(Config, ABC):
    """A system adds its sections. Field names are the keys of recipe files and run.json."""

    HUB_MODEL_SETTINGS: ClassVar[tuple[str, ...]] = ()  # each is a Hub id or a directory

    epochs: PositiveInt = 400
    seed: NonNegativeInt = 1234
    encoder: str | None = None  # None: that of `init` or of `cache`, else convnext
    weights: str | None = None
    cache: str | None = None
    init: str | None = None
    standardize: bool = False
    tensorboard: bool = False
    data: SetsConfig = field(default_factory=SetsConfig)
    encoder_training: EncoderTrainingConfig = field(default_factory=EncoderTrainingConfig)

    @property
    @abstractmethod
    def peak_learning_rate(self) -> float:
        """The highest value of the training module's `rate`."""

    @property
    @abstractmethod
    def loop_settings(self) -> LoopSettings:
        """The settings of `training.fit`."""

    @classmethod
    def complete_overrides(cls, overrides: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return one layer's `overrides`, by dotted name, with the settings that they imply."""
        return overrides

    @classmethod
    def resolve_model_name(cls, name: str, directory: Path) -> str | None:
        """Return the published model that `init = name` denotes in a recipe file in `directory`.

        The result is None if `name` is a path.
        """
        return None

    def validate(self, overrides: Mapping[str, Any]) -> None:
        """Check the constraints that apply once all layers and `overrides` are merged."""
        data = self.data
        if not data.train:
            names = ", ".join(list_recipe_names())
            raise UsageError(
                "There is nothing to train on. Give --train and --val, such as two CSV files of "
                f"file_name and caption, or a --recipe that names its data: {names}."
            )
        if not data.val and not 0 < data.val_fraction < 1:
            raise UsageError(
                "Give --val, or a val_fraction between 0 and 1: held-out clips are needed to "
                "select the best checkpoint."
            )
        for name, specs, role, choices in (
            ("balance", data.balance, "training", data.train),
            ("keep_overlap", data.keep_overlap, "training", data.train),
            ("never_overlap", data.never_overlap, "validation or test", (*data.val, *data.test)),
        ):
            if unknown := [spec for spec in specs if spec not in choices]:
                raise UsageError(
                    f"data.{name} names {unknown[0]!r}, which is not a {role} set. Choose from: "
                    f"{', '.join(choices)}. To name none: --set {name}="
                )
        if data.balance and set(data.balance) == set(data.train):
            raise UsageError(
                "data.balance names every training set. Leave some to balance against."
            )

    def to_dict(self) -> dict[str, Any]:
        """Return the settings by section, as run.json stores them."""
        settings = asdict(self)
        if not self.encoder_training.unfrozen_stages:  # as in runs that predate the section
            del settings["encoder_training"]
        return settings
