"""Write clips under a root: the corpus lock, staging directories, encoding and atomic renames."""

import io
import os
import re
import shutil
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile

from aac_datasets.acquire.ledger import ClipId, get_clip_ids
from aac_datasets.audio import AudioInfo, Samples, verify_audio
from aac_datasets.audio.formats import AUDIO_FORMATS
from aac_datasets.audio.headers import read_structure
from aac_datasets.base.errors import AudioError, UsageError, validate_choice
from aac_datasets.base.files import acquire_lock
from aac_datasets.corpora.table import ClipTable

_BLOCK_FRAMES = 2**16  # libsndfile's Vorbis encoder overflows the stack on very long writes


def lock_corpus(root: Path, name: str) -> AbstractContextManager[None]:
    """Return the inter-process lock for writing the files of corpus `name` under `root`."""
    return acquire_lock(root / ".locks" / f"{name}.lock")


@contextmanager
def create_staging_directory(parent: Path) -> Iterator[Path]:
    """Yield an empty hidden directory in `parent`, and delete it afterwards.

    The caller must hold the corpus lock, because files left by a killed run are deleted.
    """
    directory = parent / ".incoming"
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    try:
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def get_clip_paths(*tables: ClipTable) -> dict[ClipId, list[Path]]:
    """Return the audio paths of each YouTube clip: several if more than one split lists it."""
    paths: dict[ClipId, list[Path]] = defaultdict(list)
    for table in tables:
        for clip, path in zip(get_clip_ids(table), map(Path, table.get_audio_paths()), strict=True):
            if path not in paths[clip]:
                paths[clip].append(path)
    return dict(paths)


@dataclass(frozen=True)
class AtomicClipWriter:
    # One for each audio directory, which may be a symlink to another file system.
    staging_directories: dict[Path, Path]

    def write(self, content: bytes, num_frames: int, path: Path, *, thorough: bool = True) -> None:
        """Stage and verify an encoded clip, then rename it to `path`, replacing any file there.

        Args:
            content: The encoded file.
            num_frames: The minimum number of frames that it must decode to.
            path: The final path.
            thorough: Whether to decode every sample, and not only the end.
        """
        staged_path = self.staging_directories[path.parent] / uuid.uuid4().hex
        try:
            with staged_path.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            decoded = verify_audio(staged_path, thorough=thorough).num_frames
            if decoded < num_frames:  # AAC decodes to more, because it pads its last block
                raise AudioError(f"{path} was discarded: {decoded} of {num_frames} frames decode.")
            staged_path.replace(path)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path)) from None


@contextmanager
def open_clip_writer(clip_paths: Iterable[list[Path]]) -> Iterator[AtomicClipWriter]:
    """Yield a writer for the directories of `clip_paths`. The caller holds the corpus lock."""
    directories = {path.parent for paths in clip_paths for path in paths}
    with ExitStack() as stack:
        yield AtomicClipWriter(
            {each: stack.enter_context(create_staging_directory(each)) for each in directories}
        )


@dataclass(frozen=True)
class ClipFormat:
    """The file format, sample rate in Hz and channel count of clips. Validated on construction."""

    audio_format: str
    sample_rate: int
    num_channels: int

    def __post_init__(self) -> None:
        validate_choice("audio format", self.audio_format, AUDIO_FORMATS)
        validate_count("sr", self.sample_rate)
        validate_count("audio_n_channels", self.num_channels)
        try:
            self.encode(np.zeros((self.num_channels, 1), np.float32))
        except (soundfile.LibsndfileError, OverflowError, ValueError):
            raise UsageError(
                f"The format {self.audio_format} does not support {self.num_channels} channel(s) "
                f"at {self.sample_rate} Hz. Choose another format, or a rate such as 48000."
            ) from None

    def matches_file(self, path: Path, info: AudioInfo) -> bool:
        """Return whether `path`, described by `info`, has this format, whatever its suffix."""
        codec = AUDIO_FORMATS[self.audio_format]
        actual = (info.encoding, info.sample_rate, info.num_channels)
        if actual != (codec.encoding, self.sample_rate, self.num_channels):
            return False
        structure = read_structure(str(path))
        if not structure.is_finalized or structure.byte_ranges != ((0, 0),):
            return False  # other programs would misread a byte copy
        with path.open("rb") as file:
            return re.match(codec.magic, file.read(16), re.S) is not None

    def encode(self, samples: Samples, bits: int = 24) -> bytes:
        """Encode `samples` of shape (channels, frames), with `bits` per sample if lossless.

        Encoding in memory lets a full disk raise OSError later, not a generic libsndfile error.
        """
        codec, content = AUDIO_FORMATS[self.audio_format], io.BytesIO()
        if codec.container is None:
            return self._encode_aac(samples)
        subtype = codec.subtype.format(bits=bits)
        with soundfile.SoundFile(
            content, "w", self.sample_rate, self.num_channels, subtype, format=codec.container
        ) as file:
            for start in range(0, samples.shape[1], _BLOCK_FRAMES):
                file.write(samples[:, start : start + _BLOCK_FRAMES].T)
        return content.getvalue()

    def _encode_aac(self, samples: Samples) -> bytes:
        import av

        content = io.BytesIO()
        layout = f"{self.num_channels}c"  # FFmpeg's default layout for that many channels
        with av.open(content, "w", "ipod") as container:
            stream = container.add_stream("aac", int(self.sample_rate), layout=layout)
            interleaved = np.ascontiguousarray(samples.T, np.float32).reshape(1, -1)
            frame = av.AudioFrame.from_ndarray(interleaved, "flt", layout)
            frame.sample_rate, frame.pts = int(self.sample_rate), 0
            container.mux([*stream.encode(frame), *stream.encode(None)])
        return content.getvalue()


def validate_count(name: str, value: object) -> None:
    """Raise UsageError unless `value`, of the parameter `name`, is a positive integer."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise UsageError(f"{name} must be a positive integer, not {value!r}.")
