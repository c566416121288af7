"""The training configuration. Field names are the keys of `--set`, recipes and `run.json`."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Interval

from aac_datasets.base.config import Config, Fraction, NonNegativeFloat, NonNegativeInt, PositiveInt

_MaskCount = Annotated[int, Interval(ge=0, le=100)]
_LearningRate = Annotated[float, Interval(ge=1e-12, le=1)]


@dataclass(frozen=True)
class ComponentConfig(Config):
    """The initialization of the encoder or the decoder, and whether it is trained."""

    start: Literal["pretrained", "random"] = "pretrained"
    frozen: bool = False

    def __str__(self) -> str:
        return f"{self.start}, {'frozen' if self.frozen else 'trained'}"


@dataclass(frozen=True)
class AugmentationConfig(Config):
    """Speed perturbation and SpecAugment."""

    speeds: tuple[Annotated[float, Interval(ge=0.5, le=2)], ...] = (0.9, 1.0, 1.1)
    time_masks: _MaskCount = 2
    time_share: Fraction = 0.1  # upper bound on a mask's width, as a fraction of the clip
    frequency_masks: _MaskCount = 2
    frequency_share: Fraction = 0.2  # the same, as a fraction of the Mel bands


@dataclass(frozen=True)
class TranscriptionConfig(Config):
    """All settings of a run. docs/speech-transcription.md describes each."""

    model: str = "openai/whisper-small"
    language: str = "en"
    window: PositiveInt | None = (
        None  # the encoder's input length in seconds; None keeps the model's
    )
    encoder: ComponentConfig = ComponentConfig()
    decoder: ComponentConfig = ComponentConfig()
    augment: bool = False
    augmentation: AugmentationConfig = AugmentationConfig()
    cache: bool = True  # store a frozen encoder's output in the embedding cache
    epochs: PositiveInt = 50
    batch_size: PositiveInt = 16
    accumulation: PositiveInt = 1
    rate: _LearningRate = 1e-5  # peak learning rate of a pretrained component
    random_rate: _LearningRate = 8e-4  # and of a randomly initialized one
    warm_up: NonNegativeInt | None = None  # in updates; None is a tenth of the run, at most 25,000
    clip_norm: NonNegativeFloat = 5
    precision: Literal["float32", "bfloat16"] = "float32"
    select_by: Literal["loss", "wer"] = "loss"
    average: PositiveInt = 10
    patience: NonNegativeInt = 0
    beam: Annotated[int, Interval(ge=1, le=64)] = 5
    seed: NonNegativeInt = 0
    tensorboard: bool = False

    @property
    def is_trainable(self) -> bool:
        return not (self.encoder.frozen and self.decoder.frozen)
