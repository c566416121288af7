"""Open a Dataset by the name of its class."""

from typing import Any

from aac_datasets.base.errors import validate_choice
from aac_datasets.datasets import MACS, AudioCaps, Clotho, MusicCaps, WavCaps
from aac_datasets.datasets.corpus import CorpusDataset

_DATASET_CLASSES: dict[str, type[CorpusDataset]] = {
    each.__name__: each for each in (AudioCaps, Clotho, MACS, WavCaps, MusicCaps)
}


def list_datasets_names() -> tuple[str, ...]:
    """Return the names that `load_dataset` accepts."""
    return tuple(_DATASET_CLASSES)


def load_dataset(name: str, *args: Any, **kwargs: Any) -> CorpusDataset:
    """Construct the Dataset class `name`, such as "Clotho", with `args` and `kwargs`."""
    validate_choice("dataset", name, _DATASET_CLASSES)
    return _DATASET_CLASSES[name](*args, **kwargs)
