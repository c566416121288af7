"""Decode an entire, intact FLAC file with miniaudio's dr_flac.

It is almost twice as fast as libsndfile, and decodes a file from memory in one call. But it skips
a corrupt frame without an error, so its samples are used only if all checksums and the length are
correct. libsndfile reads every other file, and reports the fault.
"""

from typing import Any

import numpy as np
from miniaudio import ffi, lib
from numpy.typing import NDArray

from aac_datasets.audio.errors import make_inaccessible_error
from aac_datasets.audio.pcm import BLOCK_SAMPLES, RandomAccessReader, scale_blocks
from aac_datasets.audio.structure import FlacLayout
from aac_datasets.audio.waveform import AudioInfo
from aac_datasets.base.files import read_file_into

_CRC_PERIOD = 2**15 - 1  # the polynomial of FLAC's CRC-16 divides x**_CRC_PERIOD + 1


class FlacReader(RandomAccessReader):
    """Reads from the decoded (channels, frames) `samples`, which fill the range of their dtype."""

    def __init__(self, path: str, info: AudioInfo, samples: NDArray[Any], keep_int16: bool) -> None:
        self.path, self.info, self._samples = path, info, samples
        self._keeps_int16 = keep_int16 and (info.num_channels, info.bits_per_sample) == (1, 16)

    def _read(self, first_frame: int, count: int) -> NDArray[Any]:
        samples = self._samples[:, first_frame : first_frame + count]
        if self._keeps_int16:
            return samples
        step = BLOCK_SAMPLES // len(samples)
        blocks = (samples[:, start : start + step] for start in range(0, count, step))
        return scale_blocks(blocks, samples.shape, 2.0 ** (1 - 8 * samples.itemsize))


def decode_intact_flac(
    path: str, layout: FlacLayout, content: memoryview | None, keep_int16: bool
) -> FlacReader | None:
    """Decode `content`, or else the file at `path`. Return None unless it is intact."""
    if content is None:
        try:
            content = read_file_into(path, np.empty(layout.file_size, np.uint8).data)
        except OSError as error:
            raise make_inaccessible_error(path, error.strerror) from None
    if not has_zero_crc16(content[layout.offset :]):
        return None
    info = layout.info
    dtype, read_frames = (
        ("int16", lib.ma_dr_flac_read_pcm_frames_s16)
        if info.bits_per_sample == 16
        else ("int32", lib.ma_dr_flac_read_pcm_frames_s32)
    )
    # The extra row reveals a stream that is longer than its header declares.
    samples = np.empty((info.num_frames + 1, info.num_channels), dtype)
    decoder = lib.ma_dr_flac_open_memory(ffi.from_buffer(content), len(content), ffi.NULL)
    if not decoder:
        return None
    try:
        if decoder.channels != info.num_channels:  # replaced since `layout` was read
            return None
        output = ffi.from_buffer(f"ma_dr_flac_{dtype}[]", samples)
        frame_count = read_frames(decoder, len(samples), output)
    finally:
        lib.ma_dr_flac_close(decoder)
    if frame_count != info.num_frames:
        return None
    return FlacReader(path, info, samples[:-1].T, keep_int16)


def has_zero_crc16(data: memoryview) -> bool:
    """Return whether `data`, as a polynomial over GF(2), is a multiple of (x + 1)(x^15 + x + 1).

    That is FLAC's CRC-16. Each frame ends in its checksum, so any sequence of intact frames is
    such a multiple, and no frame boundaries are needed.
    """
    head_size = len(data) % _CRC_PERIOD
    rows = np.frombuffer(data[head_size:], np.uint8).reshape(-1, _CRC_PERIOD)
    remainder = int.from_bytes(data[:head_size]) ^ int.from_bytes(np.bitwise_xor.reduce(rows).data)
    if remainder.bit_count() % 2:  # not a multiple of x + 1
        return False
    for shift in (2**exponent for exponent in reversed(range(15))):
        # Subtract multiples of (x^15 + x + 1)^shift, which is x^(15 shift) + x^shift + 1.
        while quotient := remainder >> 15 * shift:
            remainder ^= quotient << 15 * shift ^ quotient << shift ^ quotient
    return not remainder
