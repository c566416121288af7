"""The kinds of file that the clips of a table can be."""

from dataclasses import dataclass

from aac_datasets.audio import ARRAY_SUFFIX, AUDIO_SUFFIXES
from aac_datasets.audio.waveform import VIDEO_SUFFIXES


@dataclass(frozen=True)
class Media:
    """A kind of file. It selects the files of a directory, and tells a clip from a table.

    Attributes:
        name: The noun for such files in messages, and the value of a manifest's `media`.
        suffixes: In lower case, with the dot.
        fallback_suffixes: Those of the clips in a directory that has no file with `suffixes`.
    """

    name: str
    suffixes: frozenset[str]
    fallback_suffixes: tuple[str, ...] = ()

    @property
    def all_suffixes(self) -> frozenset[str]:
        return self.suffixes.union(self.fallback_suffixes)

    def matches(self, file_name: str) -> bool:
        """Return whether `file_name` ends in one of `suffixes`, in any letter case."""
        stem, _, extension = file_name.rpartition(".")  # three times as fast as `splitext`
        return f".{extension.lower()}" in self.suffixes and stem[-1:] not in ("", "/")


AUDIO = Media("audio", AUDIO_SUFFIXES, (ARRAY_SUFFIX,))
# A search for audio omits the additional suffixes: most have no sound, and .ts is also TypeScript.
VIDEOS = Media(
    "videos",
    VIDEO_SUFFIXES.union(
        ".264 .f4v .h264 .h265 .hevc .ivf .m2t .m2v .mxf .nut .rm .rmvb .ts .vob .y4m".split()
    ),
)
IMAGES = Media(
    "images",
    frozenset(
        ".avif .bmp .gif .heic .heif .jfif .jpe .jpeg .jpg .pgm .png .ppm .tif .tiff .webp".split()
    ),
)
