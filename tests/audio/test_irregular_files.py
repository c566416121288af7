"""Files as recorders, streaming writers and `cat` leave them. Expected lengths are ffmpeg's."""

import io
import os
import shutil
import subprocess
from functools import partial
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile

from aac_datasets.acquire.writer import ClipFormat
from aac_datasets.audio import (
    downmix,
    has_decoding_changed,
    iter_blocks,
    iter_mono_blocks,
    probe,
    read_audio,
    verify_audio,
)
from aac_datasets.audio.packets import SeekError, Stream
from aac_datasets.base.errors import AudioError

FILES = Path(__file__).parent / "files"
SAMPLE_RATE = 16000


def make_tone(seconds, rate=SAMPLE_RATE, channel_count=1, frequency=440):
    tone = 0.3 * np.sin(2 * np.pi * frequency * np.arange(round(seconds * rate)) / rate)
    return np.tile(tone, (channel_count, 1)).astype(np.float32)


def make_noise(seconds, rate=SAMPLE_RATE):
    return np.random.default_rng(0).uniform(-0.3, 0.3, (1, round(seconds * rate))).astype("f4")


def encode(audio_format, samples, rate=SAMPLE_RATE):
    return ClipFormat(audio_format, rate, len(samples)).encode(samples, 16)


@pytest.fixture
def write_file(tmp_path):
    def write(content, name="clip"):
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    return write


def read_consistently(path):
    """Return all samples of `path`, after comparing them with the results of the other readers."""
    full_samples, info = read_audio(path)
    assert probe(path) == verify_audio(path) == verify_audio(path, thorough=False) == info
    assert (full_samples.shape, full_samples.flags.c_contiguous) == (
        (info.num_channels, info.num_frames),
        True,
    )
    blocks = [block.samples for block in iter_blocks(path, 7001)]
    np.testing.assert_allclose(np.hstack(blocks), full_samples, atol=1e-6)
    for start in (0.3 * info.duration, 0.9 * info.duration):
        expected = full_samples[:, round(start * info.sample_rate) :][:, : info.sample_rate // 2]
        window = read_audio(path, start=start, duration=0.5)
        np.testing.assert_allclose(window.samples, expected, atol=1e-5)
        assert window.info == info
    return full_samples


def get_problem(read, path):
    with pytest.raises(AudioError, match=path.name) as raised:
        read(path)
    return raised.value.problem


@pytest.mark.parametrize(
    ("name", "frame_count"),
    [
        ("joined_tagged.mp3", 82415),
        ("joined_untagged.mp3", 82368),
        ("layer2.mp3", 66816),
        ("chained.ogg", 80000),  # ffmpeg 5.1 adds 256 frames of padding between the links
        ("from_webm.opus", 144648),
        ("no_end_flag.ogg", 144648),
        ("no_end_flag_segment.opus", 95688),
        ("size_44_over.wav", 32000),
        ("size_zero.wav", 32000),
        ("rf64_count_zero.wav", 16000),
        ("containers/clip_mkv.mkv", 17408),
        ("containers/clip_mov.mov", 16000),
        ("containers/clip_mp4.mp4", 16000),
    ],
)
def test_read_audio_loads_all_frames_of_irregular_file(name, frame_count, capfd, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert read_consistently(FILES / name).shape[1] == frame_count
    has_decoding_changed(FILES / name)
    assert capfd.readouterr().err == ""


def test_read_audio_aligns_opus_copied_from_webm():
    samples = read_audio(FILES / "from_webm.opus").samples
    np.testing.assert_allclose(samples[:, 24000], [0.0014, -0.0019], atol=1e-4)
    assert np.abs(np.diff(samples[0])).max() < 0.03


def test_read_audio_advises_repair_of_trimmed_flac():
    for read in (read_audio, probe):
        with pytest.raises(AudioError, match=r"truncated.*repair its header"):
            read(FILES / "copy_trimmed.flac")


@pytest.mark.parametrize("trailer", [b"", b"LIST\x04\0\0\0INFO"])
def test_read_audio_loads_wav_with_understated_length(write_file, trailer):
    original = encode("wav", make_noise(2384 / SAMPLE_RATE))
    path = write_file(original[:40] + (400).to_bytes(4, "little") + original[44:] + trailer)
    expected = soundfile.read(io.BytesIO(original), dtype="float32")[0]
    assert np.array_equal(read_consistently(path)[0], expected)
    assert has_decoding_changed(path)


@pytest.mark.parametrize("declared_frames", [0, 200, 4096])
def test_read_audio_loads_flac_with_understated_length(write_file, declared_frames):
    original = encode("flac", make_noise(1))
    path = write_file(original[:22] + declared_frames.to_bytes(4) + original[26:])
    expected = soundfile.read(io.BytesIO(original), dtype="float32")[0]
    assert np.array_equal(read_consistently(path)[0], expected)
    assert has_decoding_changed(path) == bool(declared_frames)


@pytest.mark.parametrize("audio_format", ["wav", "flac", "mp3", "ogg"])
@pytest.mark.parametrize("trailer", [bytes(5000), b"TAG" + b"title".ljust(125)], ids=["0", "tag"])
def test_read_audio_ignores_trailing_tag_or_padding(write_file, audio_format, trailer):
    original = encode(audio_format, make_noise(1))
    expected = read_audio(write_file(original, "original")).samples
    samples = read_consistently(write_file(original + trailer))
    assert np.array_equal(samples[:, :SAMPLE_RATE], expected)
    assert samples.shape[1] - SAMPLE_RATE <= (576 if audio_format == "mp3" else 0)  # its last frame


@pytest.mark.parametrize("audio_format", ["wav", "flac", "mp3", "ogg"])
@pytest.mark.parametrize(("rate", "channel_count"), [(SAMPLE_RATE, 1), (44100, 2)])
def test_read_audio_converts_concatenated_parts(write_file, audio_format, rate, channel_count):
    second = encode(audio_format, make_tone(2, rate, channel_count, 1000), rate)
    path = write_file(encode(audio_format, make_tone(2)) + second)
    (samples,) = read_consistently(path)
    assert len(samples) / SAMPLE_RATE == pytest.approx(4, abs=0.2)
    for start, frequency in ((SAMPLE_RATE // 2, 440), (5 * SAMPLE_RATE // 2, 1000)):
        assert np.abs(np.fft.rfft(samples[start : start + SAMPLE_RATE])).argmax() == frequency
    assert has_decoding_changed(path)


@pytest.mark.parametrize("audio_format", ["wav", "flac", "mp3", "ogg", "opus", "m4a"])
@pytest.mark.parametrize("fraction", [0.5, 0.97])
def test_readers_refuse_partly_copied_file(write_file, audio_format, fraction):
    content = encode(audio_format, make_noise(4))
    path = write_file(content[: int(fraction * len(content))])
    verify_end = partial(verify_audio, thorough=False)
    for read in (read_audio, verify_end, lambda path: list(iter_blocks(path))):
        assert get_problem(read, path) == "truncated"


@pytest.mark.parametrize("audio_format", ["wav", "ogg"])
def test_verify_audio_refuses_unfinalized_download(write_file, audio_format):
    content = encode(audio_format, make_noise(4))
    path = write_file(content[: content.rfind(b"OggS") if audio_format == "ogg" else -44])
    assert verify_audio(path).duration < 4
    assert get_problem(lambda path: verify_audio(path, must_be_finalized=True), path) == "truncated"


def test_readers_refuse_corrupt_ogg_page(write_file):
    content = bytearray(encode("opus", make_noise(4)))
    content[len(content) // 2] ^= 1
    path = write_file(content)
    assert [get_problem(read, path) for read in (read_audio, probe)] == ["undecodable"] * 2


def test_verify_audio_reports_header_only_flac_as_empty(write_file):
    content = encode("flac", make_noise(1))
    path = write_file(b"fLaC\x80" + content[5:22] + bytes(20))
    assert get_problem(lambda path: verify_audio(path, thorough=False), path) == "empty"


def test_read_audio_conceals_one_corrupt_packet_and_refuses_many(write_file):
    content = bytearray(encode("m4a", make_noise(4)))
    with av.open(io.BytesIO(content)) as container:
        spans = [(packet.pos, packet.size) for packet in container.demux() if packet.size]

    def corrupt_packets(selected):
        for position, size in selected:
            content[position : position + size] = b"\x01" * size
        return write_file(content, f"clip{len(selected)}")

    assert read_consistently(corrupt_packets(spans[30:31])).shape == (1, 4 * SAMPLE_RATE)
    path = corrupt_packets(spans[20:40])
    for read in (read_audio, verify_audio, lambda path: list(iter_blocks(path))):
        assert get_problem(read, path) == "undecodable"


@pytest.mark.parametrize(
    "arguments",
    ["a.m4a -aac_pns 0", "a.mkv -c:a aac -aac_pns 0", "a.mp3 -q:a 5", "a.ogg", "a.opus", "a.webm"],
)
def test_read_audio_seeks_to_late_window(tmp_path, ffmpeg, monkeypatch, arguments):
    name, *options = arguments.split()
    source = ["-f", "lavfi", "-i", "anoisesrc=d=30:r=16000:a=0.3:seed=1"]
    subprocess.check_call([ffmpeg, "-v", "error", *source, *options, path := tmp_path / name])
    monkeypatch.setattr("aac_datasets.audio.packets._NOISE_CODEC_SECONDS", 0)
    full_samples, info = read_audio(path)
    expected = full_samples[:, 28 * info.sample_rate : 29 * info.sample_rate]
    packets, decode_packet = [], Stream.decode_packet

    def record_packet(stream, packet):
        packets.append(packet)
        return decode_packet(stream, packet)

    monkeypatch.setattr(Stream, "decode_packet", record_packet)
    np.testing.assert_allclose(read_audio(path, start=28, duration=1).samples, expected, atol=1e-4)
    window_packet_count = len(packets)
    read_audio(path)
    assert window_packet_count < (len(packets) - window_packet_count) / 2

    def fail_to_seek(*_):
        raise SeekError

    monkeypatch.setattr("aac_datasets.audio.packets._seek_to_checkpoint", fail_to_seek)
    np.testing.assert_allclose(read_audio(path, start=28, duration=1).samples, expected, atol=1e-4)


@pytest.mark.parametrize("audio_format", ["ogg", "opus", "mp3", "m4a"])
def test_read_audio_gives_exact_length_of_short_clip(write_file, audio_format):
    for frame_count in (80, 1600, 1691, 16000, 16147, 16399):
        path = write_file(
            encode(audio_format, make_tone(frame_count / SAMPLE_RATE)), str(frame_count)
        )
        assert read_consistently(path).shape == (1, frame_count)


def test_read_audio_keeps_input_rate_of_ogg_opus(write_file):
    samples, info = read_audio(write_file(encode("opus", make_tone(1))))
    assert (info.sample_rate, info.num_frames) == (SAMPLE_RATE, SAMPLE_RATE)
    assert np.abs(samples - make_tone(1))[:, 1000:-1000].max() < 0.05


@pytest.mark.parametrize("name", ["\udcff.m4a", "concat:a|b.m4a", "data:,x.m4a", "50%d, off.m4a"])
def test_read_audio_takes_any_name_as_local_path(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    shutil.copy(FILES / "chained.ogg", name)
    assert read_audio(name).samples.shape == (1, 80000)


def test_read_audio_refuses_hls_playlist(write_file):
    write_file(encode("mp3", make_tone(1)), "other.mp3")
    playlist = b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.mp3\n#EXT-X-ENDLIST\n"
    assert get_problem(read_audio, write_file(playlist, "a.m3u8")) == "undecodable"


def test_read_audio_skips_cover_art_and_refuses_video_without_audio(tmp_path, ffmpeg):
    picture = [ffmpeg, "-v", "error", "-f", "lavfi", "-i", "color=s=16x16:d=0.04"]
    cover = ["-f", "lavfi", "-i", "sine=d=1:r=16000", "-map", "0", "-map", "1", "-c:v", "mjpeg"]
    subprocess.check_call([*picture, *cover, "-metadata", b"title=caf\xe9", tmp_path / "a.mp3"])
    subprocess.check_call([*picture, tmp_path / "silent.avi"])
    assert read_consistently(tmp_path / "a.mp3").shape == (1, SAMPLE_RATE)
    with pytest.raises(AudioError, match=r"silent\.avi has no audio stream"):
        read_audio(tmp_path / "silent.avi")


def test_read_audio_refuses_special_files(tmp_path):
    os.mkfifo(tmp_path / "fifo.wav")
    (tmp_path / "zero.wav").symlink_to("/dev/zero")
    (tmp_path / "loop.wav").symlink_to("loop.wav")
    assert [get_problem(read_audio, path) for path in tmp_path.iterdir()] == ["inaccessible"] * 3


def test_readers_limit_resampled_frames():
    path = FILES / "long_low_rate/silence.flac"
    assert read_audio(path).info.duration == 200 * 3600
    for read in (read_audio, lambda path, **options: next(iter_mono_blocks(path, **options))):
        with pytest.raises(AudioError, match=r"silence\.flac.*from 1 to 32000 Hz"):
            read(path, target_rate=32000)
    assert read_audio(path, duration=10, target_rate=32000).samples.shape == (1, 10)
    with pytest.raises(AudioError, match="would decode to more"):
        read_audio(FILES / "chained.ogg", max_decoded_bytes=400_000, target_rate=32000)


def test_downmix_takes_one_channel_only_where_channels_cancel(write_file):
    tone = make_tone(70)
    stereo = np.vstack([tone, -tone])
    stereo[1, 2**20 :] = 0
    path = write_file(encode("wav", stereo))
    mono = downmix(read_audio(path).samples)
    np.testing.assert_allclose(mono[:, : 2**20], tone[:, : 2**20], atol=1e-4)
    np.testing.assert_allclose(mono[:, 2**20 :], tone[:, 2**20 :] / 2, atol=1e-4)
    assert np.array_equal(np.hstack([block.samples for block in iter_mono_blocks(path)]), mono)
    assert has_decoding_changed(path)


@pytest.mark.parametrize("audio_format", ["wav", "flac", "mp3", "ogg", "m4a"])
def test_has_decoding_changed_is_false_for_well_formed_file(write_file, audio_format):
    path = write_file(encode(audio_format, make_tone(1, channel_count=2)))
    assert not has_decoding_changed(path)


@pytest.mark.parametrize("name", ["joined_tagged.mp3", "chained.ogg", "from_webm.opus"])
def test_has_decoding_changed_is_true_for_misread_file(name):
    assert has_decoding_changed(FILES / name)
