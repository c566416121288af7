"""Corruption in the middle of a file, and concatenations that a decoder would not follow."""

import random
import subprocess

import pytest

from aac_datasets.audio import iter_blocks, probe, read_audio, verify_audio
from aac_datasets.base.errors import AudioError

READERS = (read_audio, probe, verify_audio, lambda path: list(iter_blocks(path)))
VIDEO_INPUT = "-f lavfi -i testsrc=d=4:s=32x32:r=5"


@pytest.fixture
def encode(tmp_path, ffmpeg):
    """Return a function that encodes 4 s of noise, given the file name and ffmpeg's options."""

    def encode_noise(arguments):
        name, *options = arguments.split()
        source = ["-f", "lavfi", "-i", "anoisesrc=d=4:r=44100:a=0.3:seed=1"]
        subprocess.check_call([ffmpeg, "-v", "error", *source, *options, tmp_path / name])
        return tmp_path / name

    return encode_noise


@pytest.mark.parametrize(
    "arguments",
    [
        "a.mp3",
        "a.mp3 -write_xing 0",
        "a.mp3 -write_xing 0 -q:a 5 -ar 8000",
        "a.mp2 -ar 16000",
        "a.aac",
        "a.wma",
        f"a.avi {VIDEO_INPUT} -c:a libmp3lame",
        f"a.avi {VIDEO_INPUT} -c:a pcm_s16le",
        f"a.mkv {VIDEO_INPUT} -c:v mpeg4 -c:a aac",
        "a.webm -live 1 -cluster_time_limit 500",
        f"a.flv {VIDEO_INPUT} -c:a aac",
    ],
)
def test_readers_refuse_overwritten_span(encode, arguments):
    path = encode(arguments)
    assert verify_audio(path).duration == pytest.approx(4, abs=0.2)
    content = path.read_bytes()
    start, size = len(content) // 2, len(content) // 8
    for index, filler in enumerate([bytes(size), random.Random(0).randbytes(size)]):
        corrupt_path = path.with_stem(f"corrupt{index}")
        corrupt_path.write_bytes(content[:start] + filler + content[start + size :])
        for read in READERS:
            with pytest.raises(AudioError, match=rf"{corrupt_path.name}.* corrupt"):
                read(corrupt_path)


@pytest.mark.parametrize(
    "separator",
    [bytes(4000), b"TAG" + bytes(125), b"ID3\3\0\0\0\3\0\0" + random.Random(0).randbytes(3 << 14)],
    ids=["padding", "ID3v1", "cover art"],
)
def test_read_audio_accepts_separator_between_concatenated_mp3s(encode, separator):
    path = encode("a.mp3 -id3v2_version 0")
    path.write_bytes(separator.join([path.read_bytes()] * 2))
    assert read_audio(path).info.duration == pytest.approx(8, abs=0.1)


def test_read_audio_accepts_partial_frame_in_recorded_stream(encode):
    path = encode("a.mp3 -write_xing 0")
    content = path.read_bytes()
    path.write_bytes(content[:10_000] + content[10_100:])
    assert read_audio(path).info.duration == pytest.approx(4, abs=0.1)


@pytest.mark.parametrize("name", ["a.m4a", "a.wma", "a.aiff", "a.au", "a.caf"])
def test_readers_refuse_concatenation_of_self_contained_files(encode, name):
    path = encode(name)
    path.write_bytes(2 * path.read_bytes())
    for read in READERS:
        with pytest.raises(AudioError, match="concatenation of several files"):
            read(path)


def test_read_audio_refuses_au_with_understated_length(encode):
    path = encode("a.au")
    content = path.read_bytes()
    path.write_bytes(content[:8] + (400).to_bytes(4) + content[12:])
    with pytest.raises(AudioError, match="understates its length"):
        read_audio(path)


@pytest.mark.parametrize("muxer", ["caf", "au", "avi", "matroska", "asf", "flv"])
@pytest.mark.parametrize("trailer", [b"", bytes(500), b"TAG" + b"x" * 125], ids=len)
def test_read_audio_accepts_piped_file_of_unknown_size(tmp_path, ffmpeg, muxer, trailer):
    source = ["-f", "lavfi", "-i", "anoisesrc=d=1:r=44100"]
    content = subprocess.check_output([ffmpeg, "-v", "error", *source, "-f", muxer, "-"])
    (tmp_path / "clip").write_bytes(content + trailer)
    assert read_audio(tmp_path / "clip").info.duration == pytest.approx(1, abs=0.1)
