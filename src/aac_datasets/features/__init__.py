"""Signal processing in torch: sinc resampling, log-Mel spectrograms and their inversion."""

from aac_datasets.features.inversion import invert_log_mel
from aac_datasets.features.mel import MelConfig, MelFilters, log_mel, mel_config, mel_matrix
from aac_datasets.features.resampling import resample, resample_blocks

__all__ = [
    "MelConfig",
    "MelFilters",
    "invert_log_mel",
    "log_mel",
    "mel_config",
    "mel_matrix",
    "resample",
    "resample_blocks",
]
