"""Audio file formats, recognized by their first bytes."""

import os
import re
from contextlib import suppress
from typing import NamedTuple

_MEDIA_SIGNATURE = re.compile(
    rb"(RIF[FX]|RF64)....(WAVE|AVI )|FORM....AIF|fLaC|OggS|ID3[\2-\4]|caff|\.snd|NIST_1A|#!AMR"
    rb"|\xff[\xf1-\xf3\xf9-\xfd]|....ftyp(?!hei|avi|mif|crx)|\x1aE\xdf\xa3|0&\xb2u|MThd|DSD "
    rb"|(G[\0\x40].{186}){2}G",  # MPEG-TS
    re.S,
)


class AudioFormat(NamedTuple):
    """A format in which clips can be written."""

    magic: bytes  # a pattern for the first bytes of such a file
    encoding: str  # as AudioInfo reports it
    container: str | None  # libsndfile's names; None where PyAV writes it
    subtype: str = "PCM_{bits}"


# The formats in which downloaded clips can be stored, by suffix.
AUDIO_FORMATS = {
    "flac": AudioFormat(b"fLaC", "FLAC", "FLAC"),
    "wav": AudioFormat(b"RIFF", "PCM_S", "WAV"),
    "ogg": AudioFormat(b"OggS", "VORBIS", "OGG", "VORBIS"),
    "opus": AudioFormat(b"OggS", "OPUS", "OGG", "OPUS"),
    "mp3": AudioFormat(rb"ID3|\xff[\xe0-\xff]", "MP3", "MP3", "MPEG_LAYER_III"),
    "m4a": AudioFormat(b"....ftypM4A", "AAC", None),
}


def has_media_signature(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is a readable regular file that starts as an audio or video file does."""
    with suppress(OSError):
        if os.path.isfile(path):  # noqa: PTH113
            with open(path, "rb") as file:  # noqa: PTH123
                return _MEDIA_SIGNATURE.match(file.read(400)) is not None
    return False
