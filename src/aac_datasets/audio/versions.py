"""Identify stored embeddings and fingerprints computed from wrongly decoded samples."""

import os

import numpy as np
import soundfile

from aac_datasets.audio.decode import iter_blocks, probe
from aac_datasets.audio.headers import read_structure
from aac_datasets.audio.pcm import encode_path
from aac_datasets.audio.structure import Structure
from aac_datasets.audio.waveform import DOWNMIX_FRAMES, AudioInfo, has_cancelling_channels
from aac_datasets.base.environment import PathLike
from aac_datasets.base.errors import AudioError

# Version 1 averaged all channels, and used libsndfile for every file whose length it knew.
# It decoded the other files with FFmpeg, as version 2 does.
DECODER_VERSION = 2
_ROUNDING_TOLERANCE = 1e-3  # two conforming decoders of a lossy codec differ by less
_UNKNOWN_LENGTH = 2**62
# Two correct decoders of a lossy codec may keep different amounts of its final padding.
_LOSSY_TOLERANCE_SECONDS = 0.1


def is_result_outdated(path: str, duration: float | None, sample_rate: int | None = None) -> bool:
    """Return whether a result computed from `path` by decoder version 1 is wrong.

    Args:
        path: The audio file, unchanged since the result was stored.
        duration: Seconds of audio that the result recorded. None if it covers only a segment.
        sample_rate: The rate in Hz that the result recorded, if it recorded one.

    Raises:
        AudioError: The file may be intact but cannot be read, so the answer is unknown.
    """
    try:
        info = probe(path)
        tolerance = 0.5 / info.sample_rate if info.bits_per_sample else _LOSSY_TOLERANCE_SECONDS
        return (
            sample_rate not in (None, info.sample_rate)
            or (duration is not None and abs(duration - info.duration) > tolerance)
            or has_decoding_changed(path)
        )
    except AudioError as error:
        if error.is_file_corrupt:
            return True
        raise


def has_decoding_changed(path: PathLike) -> bool:
    """Whether decoder version 1 gave different mono samples for `path`, beyond rounding.

    A well-formed mono WAV or FLAC file costs a read of its header; any other may be decoded.
    Raises `AudioError` if the file cannot be read.
    """
    path = os.fspath(path)
    structure, info = read_structure(path), probe(path)
    if len(structure.byte_ranges) > 1 or structure.ignores_length:
        return True
    if structure.decoder == "pyav" and _differs_from_libsndfile(path, structure, info):
        return True
    return info.num_channels > 1 and any(
        has_cancelling_channels(block.samples) for block in iter_blocks(path, DOWNMIX_FRAMES)
    )


def _differs_from_libsndfile(path: str, structure: Structure, info: AudioInfo) -> bool:
    if info.encoding in ("MP1", "MP2"):  # libsndfile estimated their length
        return structure.demuxer == "mp3"
    if structure.demuxer == "mp3":
        # Version 1 lost samples only if the Xing count is too low. Opening such a file with
        # libsndfile would print a warning to stderr.
        packet_frames = 1152 if info.sample_rate >= 32000 else 576
        return 0 < structure.declared_packets * packet_frames < info.num_frames
    if structure.demuxer is None or info.encoding == "MP3":
        return False
    try:
        with soundfile.SoundFile(encode_path(path)) as file:
            if file.frames >= _UNKNOWN_LENGTH:
                return False
            if (file.samplerate, file.frames) != (info.sample_rate, info.num_frames):
                return True
            for block in iter_blocks(path, 2**16):
                previous = file.read(block.samples.shape[1], "float32", always_2d=True).T
                if previous.shape != block.samples.shape:
                    return True
                if np.abs(previous - block.samples).max() > _ROUNDING_TOLERANCE:
                    return True
    except (soundfile.LibsndfileError, TypeError):
        return False
    return False
