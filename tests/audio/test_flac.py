"""The one-call FLAC decoder, against libsndfile."""

import io
import re

import av
import numpy as np
import pytest
import soundfile

from aac_datasets.audio import iter_blocks, probe, read_audio, verify_audio
from aac_datasets.audio.flac import decode_intact_flac, has_zero_crc16
from aac_datasets.audio.headers import read_structure
from aac_datasets.base.errors import AudioError


def encode_flac(layout="mono", dtype="int16", frame_count=40_000, **options):
    """Return a full-scale noisy tone as FLAC, of 16 bits for int16 and 24 bits for int32."""
    shape = frame_count, av.AudioLayout(layout).nb_channels
    tone = np.sin(0.05 * np.arange(frame_count))[:, None]
    samples = (tone + np.random.default_rng(0).normal(0, 0.1, shape)).clip(-1, 1)
    samples = (samples * np.iinfo(dtype).max).astype(dtype)
    output, sample_format = io.BytesIO(), dtype.replace("int", "s")
    with av.open(output, "w", format="flac") as container:
        stream = container.add_stream("flac", 44100, options, layout=layout, format=sample_format)
        frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), sample_format, layout)
        frame.sample_rate = 44100
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return output.getvalue()


def decode_file(path):
    return decode_intact_flac(str(path), read_structure(str(path)).flac_layout, None, False)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "clip.flac"


@pytest.mark.parametrize("dtype", ["int16", "int32"])
@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("mono", {"frame_count": 150_000}),
        ("mono", {"frame_count": 20, "frame_size": "16"}),
        ("mono", {"min_prediction_order": "32", "max_prediction_order": "32"}),
        ("stereo", {"ch_mode": "mid_side", "max_prediction_order": "12"}),
        ("stereo", {"ch_mode": "right_side", "lpc_type": "fixed"}),
        ("5.1", {}),
    ],
)
def test_decode_intact_flac_equals_libsndfile(path, dtype, layout, options):
    path.write_bytes(encode_flac(layout, dtype, **options))
    expected = soundfile.read(path, dtype="float32", always_2d=True)[0].T
    assert decode_file(path).info == probe(path)
    samples = read_audio(path).samples
    assert samples.flags.c_contiguous
    np.testing.assert_array_equal(samples, expected, strict=True)
    blocks = iter_blocks(path, 9000, content=memoryview(path.read_bytes()), keep_int16=True)
    samples = np.concatenate([block.samples for block in blocks], axis=1)
    if (layout, dtype) == ("mono", "int16"):
        expected = (expected * 2**15).astype(np.int16)
    np.testing.assert_array_equal(samples, expected, strict=True)


@pytest.mark.parametrize(
    "damage",
    [
        lambda frame: frame[:99] + bytes([frame[99] ^ 1]) + frame[100:],
        lambda frame: frame[:99] + frame[199:],
        lambda frame: bytes(len(frame)),
        lambda frame: frame + b"garbage",
        lambda frame: frame[:99] + frame,  # dr_flac alone would resynchronize
    ],
    ids=["flipped_bit", "deleted_bytes", "zeroed_frame", "inserted_bytes", "partial_frame"],
)
def test_read_audio_reports_corrupt_flac_as_verify_audio_does(path, damage):
    content = encode_flac()
    first_offset = content.index(b"\xff\xf8", 42)
    frame_header = re.escape(content[first_offset : first_offset + 4])
    start, end = [match.start() for match in re.finditer(frame_header, content)][2:4]
    path.write_bytes(content[:start] + damage(content[start:end]) + content[end:])
    with pytest.raises(AudioError) as expected:
        verify_audio(path)
    with pytest.raises(AudioError, match=re.escape(str(expected.value))):
        read_audio(path)


def test_read_audio_reports_flac_without_its_last_byte(path):
    path.write_bytes(encode_flac()[:-1])
    with pytest.raises(AudioError, match="truncated"):
        read_audio(path)


def test_decode_intact_flac_refuses_content_with_more_channels_than_layout(path):
    path.write_bytes(encode_flac("mono"))
    layout = read_structure(str(path)).flac_layout
    assert decode_intact_flac(str(path), layout, memoryview(encode_flac("stereo")), False) is None


@pytest.mark.parametrize("size", [1, 32_765, 70_000])
def test_has_zero_crc16_equals_bitwise_crc(size):
    data, checksum = np.random.default_rng(size).bytes(size), 0
    for byte in data:
        checksum ^= byte << 8
        for _ in range(8):
            checksum = checksum << 1 ^ (0x18005 if checksum & 0x8000 else 0)
    for error in (0, 1, 0b11, 0x8003):  # the last two are the factors of the polynomial
        assert has_zero_crc16(memoryview(data + (checksum ^ error).to_bytes(2))) == (not error)
