"""The functions of aac-datasets 0.7 that download a corpus or read its metadata."""

from aac_datasets.datasets.functional.audiocaps import (
    AudioCapsCard,
    download_audiocaps_dataset,
    download_audiocaps_datasets,
    load_audiocaps_dataset,
)
from aac_datasets.datasets.functional.clotho import (
    ClothoCard,
    download_clotho_dataset,
    download_clotho_datasets,
    load_clotho_dataset,
)
from aac_datasets.datasets.functional.macs import (
    MACSCard,
    download_macs_dataset,
    download_macs_datasets,
    load_macs_dataset,
)
from aac_datasets.datasets.functional.wavcaps import (
    WavCapsCard,
    download_wavcaps_dataset,
    download_wavcaps_datasets,
    load_wavcaps_dataset,
)

__all__ = [
    "AudioCapsCard",
    "ClothoCard",
    "MACSCard",
    "WavCapsCard",
    "download_audiocaps_dataset",
    "download_audiocaps_datasets",
    "download_clotho_dataset",
    "download_clotho_datasets",
    "download_macs_dataset",
    "download_macs_datasets",
    "download_wavcaps_dataset",
    "download_wavcaps_datasets",
    "load_audiocaps_dataset",
    "load_clotho_dataset",
    "load_macs_dataset",
    "load_wavcaps_dataset",
]
