"""The torch Datasets: views of a clip table."""

from aac_datasets.datasets.audiocaps import AudioCaps
from aac_datasets.datasets.clotho import Clotho
from aac_datasets.datasets.folder import AudioFolder
from aac_datasets.datasets.macs import MACS
from aac_datasets.datasets.musiccaps import MusicCaps
from aac_datasets.datasets.wavcaps import WavCaps

__all__ = ["MACS", "AudioCaps", "AudioFolder", "Clotho", "MusicCaps", "WavCaps"]
