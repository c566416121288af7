"""Read WAV files of 16-bit or 24-bit integer PCM, whose samples need no decoder.

Opening a file in libsndfile takes many calls that each contend for the interpreter lock, and it
unpacks 24-bit samples one byte at a time.
"""

import io
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aac_datasets.audio.errors import make_inaccessible_error, make_truncated_error
from aac_datasets.audio.pcm import BLOCK_SAMPLES, RandomAccessReader, scale_blocks
from aac_datasets.audio.structure import PcmLayout
from aac_datasets.audio.waveform import AudioInfo

_LEAD_BYTES = 16  # `_unpack` needs one, and this many keep the samples aligned


class WavReader(RandomAccessReader):
    """Reads the samples at `layout`, from `content` if given, or else from the file."""

    def __init__(
        self, path: str, layout: PcmLayout, content: memoryview | None, keep_int16: bool
    ) -> None:
        self.path, self._layout, self._content = path, layout, content
        self.info = AudioInfo(
            layout.sample_rate, layout.frame_count, layout.channel_count, layout.bits, "PCM_S"
        )
        self._keeps_int16 = keep_int16 and (layout.channel_count, layout.bits) == (1, 16)
        self._frame_bytes = layout.channel_count * layout.bits // 8

    def _read(self, first_frame: int, count: int) -> NDArray[Any]:
        layout = self._layout
        block_frames = count if self._keeps_int16 else BLOCK_SAMPLES // layout.channel_count
        blocks = map(self._unpack, self._iter_bytes(first_frame, count, min(count, block_frames)))
        if self._keeps_int16:
            (samples,) = blocks
            return samples
        return scale_blocks(blocks, (layout.channel_count, count), 2.0 ** (1 - layout.bits))

    def _iter_bytes(self, first_frame: int, count: int, block_frames: int) -> Iterator[memoryview]:
        """Yield the bytes of each block after `_LEAD_BYTES` others. A block overwrites the last."""
        start = self._layout.offset + first_frame * self._frame_bytes
        end, step = start + count * self._frame_bytes, block_frames * self._frame_bytes
        if self._content is not None:
            for offset in range(start, end, step):
                yield self._content[offset - _LEAD_BYTES : min(offset + step, end)]
            return
        buffer = np.empty(_LEAD_BYTES + step, np.uint8).data
        try:
            with io.BufferedReader(io.FileIO(self.path)) as file:
                file.seek(start)
                for offset in range(start, end, step):
                    block = buffer[: _LEAD_BYTES + end - offset]
                    if _LEAD_BYTES + file.readinto(block[_LEAD_BYTES:]) < len(block):
                        raise make_truncated_error(self.path)
                    yield block
        except OSError as error:
            raise make_inaccessible_error(self.path, error.strerror) from None

    def _unpack(self, block: memoryview) -> NDArray[Any]:
        """Return the (channels, frames) integers of a result of `_iter_bytes`."""
        frame_bytes = self._frame_bytes
        shape = self._layout.channel_count, (len(block) - _LEAD_BYTES) // frame_bytes
        if self._layout.bits == 16:
            return np.ndarray(shape, "<i2", block, _LEAD_BYTES, (2, frame_bytes))
        # View each sample as an int32 that includes the preceding byte. The shift drops that byte.
        samples = np.ndarray(shape, "<i4", block, _LEAD_BYTES - 1, (3, frame_bytes)).copy()
        samples >>= 8
        return samples
