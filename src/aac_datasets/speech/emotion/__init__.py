"""Arousal or valence over time, from transcripts and audio."""

from typing import TYPE_CHECKING

from aac_datasets.base.lazy import lazy_exports

if TYPE_CHECKING:
    from aac_datasets.speech.emotion.grid import train
    from aac_datasets.speech.emotion.prediction import predict
    from aac_datasets.speech.emotion.results import Result

__all__ = ["Result", "predict", "train"]

__getattr__ = lazy_exports(
    __name__, {"results": "Result", "prediction": "predict", "grid": "train"}
)
