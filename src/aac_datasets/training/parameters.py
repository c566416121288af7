"""The parameter counts of a run, as DCASE asks for them. Imports no torch."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from safetensors import SafetensorError, safe_open

from aac_datasets.training.run_directory import WEIGHTS_FILE, RunFolder

PARAMETERS_FACT = "parameters"
ENCODER_SIZE_FACT = "encoder_parameters"  # of the audio encoder alone, whether frozen or not
# By `EncoderIdentity.architecture`, for the encoders of a fixed size. A complete cache is used
# without the encoder's weights, so they cannot be counted. The AudioSet classifiers are included.
ENCODER_PARAMETER_COUNTS = {"logmel": 0, "convnext-tiny": 28_222_767, "cnn14": 80_753_615}
_LEGACY_KIND = "captioner"  # of the runs whose counts can be recovered from their weights
_LEGACY_BUFFERS = ("input_mean", "input_std")


@dataclass(frozen=True)
class ParameterCounts:
    """The size of a system.

    Attributes:
        trainable: Number of parameters that training updates.
        frozen_encoder: Number of parameters of the frozen encoder, or None if it is unknown.
    """

    trainable: int
    frozen_encoder: int | None

    @property
    def total(self) -> int | None:
        return None if self.frozen_encoder is None else self.trainable + self.frozen_encoder

    def to_dict(self) -> dict[str, int | None]:
        """Return the stored form."""
        return {
            "trainable": self.trainable,
            "frozen_encoder": self.frozen_encoder,
            "total": self.total,
        }


def format_parameter_counts(counts: Mapping[str, Any]) -> str:
    """Return the result of `ParameterCounts.to_dict` as a phrase."""
    if counts["total"] is None:
        return f"{counts['trainable']:,} trainable, and a frozen encoder of unknown size"
    template = "{trainable:,} trainable, {frozen_encoder:,} in the frozen encoder, {total:,} in all"
    return template.format_map(counts)


def find_parameter_counts(runs: Iterable[RunFolder]) -> ParameterCounts | None:
    """Return the counts of the first of `runs` that has any, such as one of several seeds."""
    return next(filter(None, map(read_parameter_counts, runs)), None)


def read_parameter_counts(run: RunFolder) -> ParameterCounts | None:
    """Return the counts that `run` records, else those of its final weights, else None."""
    if counts := run.facts.get(PARAMETERS_FACT):
        return ParameterCounts(counts["trainable"], counts["frozen_encoder"])
    if run.kind != _LEGACY_KIND:
        return None
    try:
        with safe_open(run.path / WEIGHTS_FILE, "numpy") as file:
            names = set(file.keys()).difference(_LEGACY_BUFFERS)
            trainable = sum(math.prod(file.get_slice(name).get_shape()) for name in names)
    except (SafetensorError, OSError):
        return None
    architecture = run.facts.get("encoder", {}).get("architecture")
    return ParameterCounts(trainable, ENCODER_PARAMETER_COUNTS.get(architecture))
