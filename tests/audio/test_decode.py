import subprocess

import numpy as np
import pytest
import soundfile

from aac_datasets.audio import iter_blocks, probe, read_audio, verify_audio
from aac_datasets.base.errors import AudioError, UsageError
from tests.support.archives import decode_samples, make_noise_clip

SAMPLE_RATE = 48000


@pytest.fixture
def encode(tmp_path, ffmpeg):
    """Encode 4 s of audio that is loud and then almost silent, so that the bit rate varies."""
    samples = np.random.default_rng(0).uniform(-0.5, 0.5, 4 * SAMPLE_RATE) * (
        np.arange(4 * SAMPLE_RATE) < SAMPLE_RATE
    )
    soundfile.write(
        tmp_path / "source.wav",
        samples + 0.01 * np.sin(np.arange(4 * SAMPLE_RATE) / 9),
        SAMPLE_RATE,
    )

    def encode_source(name, *options):
        path, is_piped = tmp_path / name, "-f" in options
        command = [ffmpeg, "-v", "error", "-i", tmp_path / "source.wav", *options]
        output = subprocess.check_output([*command, "-" if is_piped else path])
        if is_piped:
            path.write_bytes(output)
        return path

    return encode_source


@pytest.mark.parametrize("channels", [1, 2, 5])
@pytest.mark.parametrize(
    "format_spec", ["WAV FILE", "WAV BIG", "WAVEX FILE", "AIFF FILE", "FLAC FILE"]
)
def test_read_audio_keeps_24_bits_across_blocks(tmp_path, channels, format_spec):
    samples = np.random.default_rng(0).integers(-(2**23), 2**23, (150_001, channels)) / 2**23
    format, endian = format_spec.split()
    soundfile.write(tmp_path / "a", samples, SAMPLE_RATE, "PCM_24", endian, format)
    assert np.array_equal(read_audio(tmp_path / "a").samples, samples.T)


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT"])
def test_read_audio_matches_libsndfile_despite_wrong_suffix(tmp_path, subtype):
    content = make_noise_clip(subtype, 0.3, 8000, 2, subtype=subtype)
    path = tmp_path / "\udcff.flac"
    path.write_bytes(content)
    samples, info = read_audio(path)
    assert np.array_equal(samples, decode_samples(content))
    assert (samples.flags.c_contiguous, info) == (True, probe(path))
    assert np.array_equal(np.hstack([block.samples for block in iter_blocks(path, 999)]), samples)
    assert np.array_equal(read_audio(path, start=0.25, duration=9).samples, samples[:, 2000:])


SUFFIXES = ("wav", "flac", "ogg", "opus", "mp3", "aiff", "au", "w64", "m4a", "webm")
ENCODER_OPTIONS = {
    **{f"a.{suffix}": [] for suffix in SUFFIXES},
    "rf64.wav": ["-rf64", "always"],
    "piped.flac": ["-f", "flac"],
}
OPTIONS_WITHOUT_LENGTH = {
    "piped.wav": ["-f", "wav"],
    "untagged.mp3": ["-q:a", "4", "-write_xing", "0"],
}


@pytest.mark.parametrize("name", ENCODER_OPTIONS | OPTIONS_WITHOUT_LENGTH)
def test_read_audio_loads_complete_file_and_refuses_truncated_file(encode, name):
    path = encode(name, *(ENCODER_OPTIONS | OPTIONS_WITHOUT_LENGTH)[name])
    assert read_audio(path).samples.shape[1] / SAMPLE_RATE == pytest.approx(4, abs=0.06)
    window = read_audio(path, start=0.5, duration=1).samples[0]
    assert len(window) == pytest.approx(SAMPLE_RATE, abs=100)
    assert window[: SAMPLE_RATE // 3].std() > 10 * window[-SAMPLE_RATE // 3 :].std()
    if name in ENCODER_OPTIONS:
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
        for read in (read_audio, lambda path: verify_audio(path, thorough=False)):
            with pytest.raises(AudioError, match=name):
                read(path)


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (None, "missing"),
        (b"", "empty"),
        (make_noise_clip("", 0), "empty"),
        (b"text" * 99, "undecodable"),
    ],
)
def test_read_audio_classifies_problem(tmp_path, content, problem):
    if content is not None:
        (tmp_path / "a.wav").write_bytes(content)
    with pytest.raises(AudioError) as raised:
        read_audio(tmp_path / "a.wav")
    assert raised.value.problem == problem


def test_read_audio_refuses_concat_playlist(encode, tmp_path):
    encode("other.m4a")
    (tmp_path / "a.m4a").write_text("ffconcat version 1.0\nfile other.m4a\n")
    with pytest.raises(AudioError, match="cannot be decoded"):
        read_audio(tmp_path / "a.m4a")


def test_read_audio_refuses_nan_samples(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.array([0, np.nan]), SAMPLE_RATE, "FLOAT")
    with pytest.raises(AudioError, match="NaN"):
        read_audio(tmp_path / "a.wav")


def test_read_audio_refuses_oversized_clip_but_reads_windows(tmp_path, monkeypatch):
    path, size = tmp_path / "long.wav", 2 * 32000 * 3600 * 8
    header = make_noise_clip("", 0, 32000)
    with path.open("wb") as file:  # sparse
        file.write(header[:4] + (size + 36).to_bytes(4, "little") + header[8:40])
        file.write(size.to_bytes(4, "little"))
        file.seek(44 + size - 2)
        file.write(b"\x00\x40")
    with pytest.raises(AudioError, match=r"long\.wav would decode to more than.*1\.1 GB"):
        read_audio(path)
    assert read_audio(path, start=8 * 3600 - 1).samples[0, -2:].tolist() == [0, 0.5]
    with pytest.raises(UsageError, match="no window at"):
        read_audio(path, start=9 * 3600, duration=1)
    monkeypatch.setenv("AAC_DATASETS_MAX_DECODED_BYTES", "1e3")
    with pytest.raises(AudioError, match=r"1\.0 kB"):
        read_audio(path, duration=1)


@pytest.mark.parametrize(
    "arguments",
    [
        "tagged.mp3 -ar 16000 -b:a 8k",
        "untagged.mp3 -ar 16000 -b:a 8k -write_xing 0",
        "a.m4a -aac_pns 0",  # disables the decoder's random noise substitution
        "a.ogg",
        "a.opus -b:a 12k",
    ],
)
def test_read_audio_lossy_blocks_and_windows_match_full_decode(encode, arguments):
    path = encode(*arguments.split())
    full_samples, info = read_audio(path)
    blocks = [block.samples for block in iter_blocks(path, 5000)]
    np.testing.assert_allclose(np.concatenate(blocks, axis=1), full_samples, atol=1e-6)
    for start in (0.5, 1.5, 2.25, 3):
        window = read_audio(path, start=start, duration=0.5).samples
        expected = full_samples[:, round(start * info.sample_rate) :][:, : info.sample_rate // 2]
        np.testing.assert_allclose(window, expected, atol=1e-4)


def test_probe_ignores_timestamp_gap(encode):
    path = encode("a.mka", "-af", r"asetpts=PTS+gt(T\,2)*100/TB", "-c:a", "aac")
    assert probe(path) == read_audio(path).info


def test_probe_matches_read_audio_for_concatenated_stream(encode, ffmpeg, tmp_path):
    command = [ffmpeg, "-v", "error", "-stream_loop", "4", "-i", encode("a.aac"), "-c", "copy"]
    subprocess.check_call([*command, path := tmp_path / "joined.m4a"])
    assert probe(path) == read_audio(path).info


def test_iter_blocks_may_exceed_memory_limit(encode, monkeypatch):
    path = encode("a.m4a")
    monkeypatch.setenv("AAC_DATASETS_MAX_DECODED_BYTES", "2e5")
    with pytest.raises(AudioError, match="would decode to more"):
        read_audio(path)
    assert sum(block.samples.shape[1] for block in iter_blocks(path, 9999)) >= 4 * SAMPLE_RATE


def test_read_audio_is_silent_on_low_bit_rate_mp3_windows(encode, capfd):
    path = encode("a.mp3", "-af", "aloop=9:48000", "-ar", "22050", "-b:a", "32k")
    for start in np.arange(1.1, 12, 0.3):
        read_audio(path, start=start, duration=0.1)
    verify_audio(path, thorough=False)
    assert capfd.readouterr().err == ""


def test_probe_detects_format_despite_raw_suffix(encode, tmp_path):
    assert probe(encode("a.wav").rename(tmp_path / "a.raw")).num_frames == 4 * SAMPLE_RATE
    (tmp_path / "b.raw").write_bytes(bytes(9999))
    with pytest.raises(AudioError, match="cannot be decoded"):
        probe(tmp_path / "b.raw")
