"""Probe, decode and resample audio, as NumPy arrays of shape (channels, frames)."""

from aac_datasets.audio.decode import (
    iter_blocks,
    iter_mono_blocks,
    probe,
    read_audio,
    verify_audio,
)
from aac_datasets.audio.versions import DECODER_VERSION, has_decoding_changed
from aac_datasets.audio.waveform import (
    ARRAY_SUFFIX,
    AUDIO_SUFFIXES,
    CLIP_SUFFIXES,
    Audio,
    AudioInfo,
    Samples,
    downmix,
    resample,
)

__all__ = [
    "ARRAY_SUFFIX",
    "AUDIO_SUFFIXES",
    "CLIP_SUFFIXES",
    "DECODER_VERSION",
    "Audio",
    "AudioInfo",
    "Samples",
    "downmix",
    "has_decoding_changed",
    "iter_blocks",
    "iter_mono_blocks",
    "probe",
    "read_audio",
    "resample",
    "verify_audio",
]
