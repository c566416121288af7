"""Read a sample of the clips: format, duration, spectrogram and, if needed, an MP3 to embed."""

import io
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.fft
import soundfile
from matplotlib.image import imsave
from numpy.lib.stride_tricks import sliding_window_view

from aac_datasets.audio import (
    ARRAY_SUFFIX,
    Audio,
    AudioInfo,
    Samples,
    iter_mono_blocks,
    resample,
    verify_audio,
)
from aac_datasets.audio.headers import read_structure
from aac_datasets.base.errors import AudioError, UsageError
from aac_datasets.base.parallel import map_parallel
from aac_datasets.corpora.media import IMAGES
from aac_datasets.corpora.segments import Segment
from aac_datasets.images import read_image

EXCERPT_SECONDS = 30  # of each clip, for its spectrogram and its embedded MP3
_MIN_PROGRESS_CLIPS = 50
_MAX_OPENED_CLIPS = 6000  # covers all of Clotho
_MAX_OPENED_HEADERLESS_CLIPS = 500
# The headers of these formats give the duration. Other formats may need a full decode.
_HEADER_SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".aif", ".aiff")
_MP3_SAMPLE_RATE = 32_000
_BROWSER_CONTAINER_PATTERN = re.compile(
    rb"(?P<wav>RIFF....WAVE)|fLaC|....ftyp|OggS|ID3|\xff[\xe0-\xff]|\x1aE\xdf\xa3.*webm", re.S
)
_BROWSER_WAV_ENCODINGS = ("PCM_S", "PCM_U", "PCM_F")
_BROWSER_CODECS = ("AAC", "FLAC", "MP3", "OPUS", "VORBIS")  # in the other containers

_SPECTROGRAM_WIDTH, _SPECTROGRAM_HEIGHT = 320, 64  # pixels
_THUMBNAIL_SIZE = 320, 180  # largest width and height, in pixels
_FFT_BLOCK_COUNT = 20  # so that each block of columns fits in the CPU cache
_MAX_FREQUENCY = 16_000  # Hz
_WINDOW_SECONDS = 0.025
_DYNAMIC_RANGE_DB = 70
_MIN_PEAK_DBFS = -50  # so that normalization does not amplify silence into visible noise


@dataclass(frozen=True)
class PageOptions:
    """Limits on a page's size. `write_report` documents each."""

    max_clips: int = 100_000  # covers all of AudioCaps
    spectrograms: int = 500
    embed_audio: bool = False
    audio_minutes: float = 30

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if not (isinstance(value, float | int if field.type is float else int) and value >= 0):
                raise UsageError(f"{field.name} is {value!r}. Give a number, 0 or more.")


class Clip(NamedTuple):
    """An audio file, or a segment of one."""

    path: str
    segment: Segment | None = None


@dataclass(frozen=True)
class AudioPreview:
    """What the page shows and embeds for one clip."""

    error: str | None = None  # why the clip cannot be read
    duration: float | None = None  # seconds
    info: AudioInfo | None = None  # of the file
    is_playable: bool = False  # by browsers, without transcoding
    spectrogram: bytes | None = None  # WebP of the excerpt
    mp3: bytes | None = None  # of the excerpt
    thumbnail: bytes | None = None  # WebP, if the clip is an image


class _FileProperties(NamedTuple):
    info: AudioInfo
    is_playable: bool


def is_audio_path(path: str | Path) -> bool:
    """Return False for precomputed features, which a page lists without a player."""
    return Path(path).suffix.lower() != ARRAY_SUFFIX


def create_previews(clips: Iterable[Clip], options: PageOptions) -> dict[Clip, AudioPreview]:
    """Open the first clips, each distinct one once.

    Args:
        clips: In order of priority. The first `options.spectrograms` get a spectrogram.
        options: The limits on spectrograms and on embedded audio.
    """
    pending = list(dict.fromkeys(clips))
    with_spectrogram = set(pending[: options.spectrograms])
    inspect_file = cache(_inspect_file)  # many segments may share a file

    def create_preview(clip: Clip) -> AudioPreview:
        try:
            if IMAGES.matches(clip.path):
                thumbnail = _render_thumbnail(clip.path) if clip in with_spectrogram else None
                return AudioPreview(is_playable=True, thumbnail=thumbnail)
            return _create_preview(clip, inspect_file(clip.path), clip in with_spectrogram)
        except AudioError as error:
            return _create_error_preview(clip, error)

    previews: dict[Clip, AudioPreview] = {}
    to_embed: list[Clip] = []
    remaining_seconds = options.audio_minutes * 60
    # With `embed_audio`, further batches are opened until `audio_minutes` is used up.
    while pending and (not previews or (options.embed_audio and remaining_seconds > 0)):
        count = _get_batch_size(pending, options.spectrograms)
        batch, pending = pending[:count], pending[count:]
        description = "Reading audio" if len(batch) > _MIN_PROGRESS_CLIPS else None
        results = map_parallel(create_preview, batch, description=description)
        for clip, preview in zip(batch, results, strict=True):
            previews[clip] = preview
            if preview.duration and (options.embed_audio or not preview.is_playable):
                remaining_seconds -= min(preview.duration, EXCERPT_SECONDS)
                if remaining_seconds >= 0:
                    to_embed.append(clip)
    description = "Embedding audio" if len(to_embed) > _MIN_PROGRESS_CLIPS else None
    embedded = map_parallel(lambda c: _add_mp3(c, previews[c]), to_embed, description=description)
    return previews | dict(zip(to_embed, embedded, strict=True))


def _get_batch_size(clips: Sequence[Clip], min_count: int) -> int:
    """Return how many of the first `clips` to open within the limits, at least `min_count`."""
    headerless_indices = [
        index
        for index, clip in enumerate(clips[:_MAX_OPENED_CLIPS])
        if not clip.path.lower().endswith(_HEADER_SUFFIXES)
    ]
    excess_indices = headerless_indices[_MAX_OPENED_HEADERLESS_CLIPS:]
    return max(min_count, excess_indices[0] if excess_indices else _MAX_OPENED_CLIPS)


def _inspect_file(path: str) -> _FileProperties:
    info = verify_audio(path, thorough=False)
    return _FileProperties(info, _is_playable(path, info))


def _is_playable(path: str, info: AudioInfo) -> bool:
    """Whether browsers play the file. Like them, this checks the content and not the suffix."""
    if info.bits_per_sample > 32 or info.num_channels > 8 or info.sample_rate < 8000:
        return False
    structure = read_structure(path)
    if len(structure.byte_ranges) > 1 or structure.ignores_length:
        return False  # a browser would play only part of a chained Ogg or an understated WAV
    with Path(path).open("rb") as file:
        match = _BROWSER_CONTAINER_PATTERN.match(file.read(64))
    if match is None:
        return False
    return info.encoding in (_BROWSER_WAV_ENCODINGS if match["wav"] else _BROWSER_CODECS)


def _create_preview(clip: Clip, file: _FileProperties, has_spectrogram: bool) -> AudioPreview:
    start, max_duration = clip.segment or (0.0, None)
    duration = min(file.info.duration - start, max_duration or math.inf)
    if duration <= 0:
        raise AudioError(
            f"{clip.path} ends at {file.info.duration:.3f} s, before the segment's start of "
            f"{start:g} s."
        )
    image = None
    if has_spectrogram:
        samples, info = _read_excerpt(clip)
        image = render_spectrogram(samples[0], info.sample_rate)
    return AudioPreview(None, duration, file.info, file.is_playable, image)


def _render_thumbnail(path: str) -> bytes:
    image, buffer = read_image(path, min_size=max(_THUMBNAIL_SIZE)), io.BytesIO()
    image.thumbnail(_THUMBNAIL_SIZE)
    image.save(buffer, "webp", quality=60, method=1)
    return buffer.getvalue()


def _create_error_preview(clip: Clip, error: AudioError) -> AudioPreview:
    return AudioPreview(str(error).replace(clip.path, "The file", 1))


def _read_excerpt(clip: Clip) -> Audio:
    """Decode the clip's first `EXCERPT_SECONDS` to (1, frames)."""
    start, max_duration = clip.segment or (0.0, None)
    duration = min(max_duration or math.inf, EXCERPT_SECONDS)
    try:
        blocks = list(iter_mono_blocks(clip.path, start=start, duration=duration))
    except UsageError as error:  # the segment is outside the decoded audio
        raise AudioError(str(error)) from None
    return Audio(np.concatenate([block.samples for block in blocks], axis=1), blocks[0].info)


def _add_mp3(clip: Clip, preview: AudioPreview) -> AudioPreview:
    try:
        samples, info = _read_excerpt(clip)
    except AudioError as error:
        return _create_error_preview(clip, error)
    mono = resample(samples, info.sample_rate, _MP3_SAMPLE_RATE)[0].clip(-1, 1)
    buffer = io.BytesIO()
    soundfile.write(
        buffer, mono, _MP3_SAMPLE_RATE, format="MP3", compression_level=0.9, bitrate_mode="CONSTANT"
    )
    return replace(preview, mp3=buffer.getvalue())


def get_max_frequency(sample_rate: int) -> float:
    """Return the frequency at the top of a spectrogram, in Hz."""
    return min(sample_rate / 2, _MAX_FREQUENCY)


def render_spectrogram(samples: Samples, sample_rate: int) -> bytes:
    """Return a WebP image of (frames,) audio: time on x, Mel-spaced frequency on y, 70 dB range."""
    fft_size = 2 ** max(4, round(np.log2(sample_rate * _WINDOW_SECONDS)))
    window = np.hanning(fft_size).astype(np.float32) * np.float32(4 / fft_size)
    padded = np.pad(samples, (0, fft_size)) if len(samples) < fft_size else samples
    frames = sliding_window_view(padded, fft_size)
    # Each column is the maximum of overlapping frames, so that no impulse falls between columns.
    frames_per_column = math.ceil(len(samples) / (_SPECTROGRAM_WIDTH * fft_size * 3 // 4))
    centers = np.linspace(0, len(samples), _SPECTROGRAM_WIDTH * frames_per_column).astype(np.intp)
    starts = (centers - fft_size // 2).clip(0, len(frames) - 1)
    max_frequency = get_max_frequency(sample_rate)
    bin_count = int(max_frequency * fft_size / sample_rate) + 1
    magnitudes = np.concatenate(
        [
            np.abs(scipy.fft.rfft(frames[block] * window)[..., :bin_count]).max(1)
            for block in starts.reshape(_FFT_BLOCK_COUNT, -1, frames_per_column)
        ]
    )
    band_edges = np.geomspace(700, 700 + max_frequency, _SPECTROGRAM_HEIGHT, endpoint=False) - 700
    first_bins = np.rint(band_edges * fft_size / sample_rate).astype(np.intp)
    decibels = 20 * np.log10(np.maximum.reduceat(magnitudes, first_bins, axis=1).T + 1e-9)
    peak = max(float(decibels.max()), _MIN_PEAK_DBFS)
    buffer = io.BytesIO()
    imsave(
        buffer,
        decibels,
        vmin=peak - _DYNAMIC_RANGE_DB,
        vmax=peak,
        cmap="magma",
        format="webp",
        origin="lower",
        pil_kwargs={"quality": 50, "method": 1},
    )
    return buffer.getvalue()
