"""Frames and audio by their timestamps, and replacing the audio track."""

import subprocess

import av
import numpy as np
import pytest
import soundfile

from aac_datasets.base.errors import AudioError, UsageError
from aac_datasets.corpora.user_data import read_path
from aac_datasets.video import iter_frames, probe_video, read_soundtrack, replace_soundtrack
from tests.support.lip_videos import SAMPLE_RATE, make_talking_mouth, write_video

LEVELS_PER_SECOND = 50
VARIABLE_TIMES = np.r_[0 : 1 : 1 / 60, 1 : 3 : 1 / 8, 3 : 4 : 1 / 30]


def write_clock(path, times, **options):
    """Write a video whose grey level is proportional to the time since its first frame."""
    frames = [np.full((32, 48), 20 + round(LEVELS_PER_SECOND * (t - times[0]))) for t in times]
    return write_video(path, frames, times, **options)


def read_clock(path, *window):
    return np.array([(f.mean() - 20) / LEVELS_PER_SECOND for f in iter_frames(path, 25, *window)])


def make_click(seconds, click_time):
    samples = np.zeros(round(seconds * SAMPLE_RATE), np.float32)
    samples[round(click_time * SAMPLE_RATE)] = 0.9
    return samples


@pytest.mark.parametrize(
    ("name", "times"),
    [
        ("25.mpg", np.r_[0 : 4 : 1 / 25]),
        ("5.mkv", np.r_[0 : 4 : 1 / 5]),
        ("60.mp4", np.r_[0 : 4 : 1 / 60]),
        ("25.ts", np.r_[0 : 4 : 1 / 25]),
        ("wrapping.ts", 2**33 // 90_000 - 2 + np.r_[0 : 4 : 1 / 25]),
        ("variable.mp4", VARIABLE_TIMES),
        ("late start.mkv", 7 + VARIABLE_TIMES),
    ],
)
def test_iter_frames_resamples_by_timestamp(tmp_path, name, times):
    path = write_clock(tmp_path / name, times)
    assert probe_video(path).duration == pytest.approx(4, abs=0.04)
    np.testing.assert_allclose(read_clock(path)[:95], np.arange(95) / 25, atol=0.05)
    np.testing.assert_array_equal(read_clock(path, 2.6, 1), read_clock(path)[65:90])


def write_piped_clock(ffmpeg, path, muxer):
    """Write a clock of 2 s through a pipe, in which ffmpeg cannot add an index or a length."""
    source = write_clock(path.with_name("source.mkv"), np.r_[0 : 2 : 1 / 25])
    command = [ffmpeg, "-v", "error", "-i", source, "-f", muxer, "-"]
    path.write_bytes(subprocess.run(command, capture_output=True, check=True).stdout)
    return path


@pytest.mark.parametrize(
    "muxer",
    ["avi", "flv", "ivf", "matroska", "nut", "ogv", "yuv4mpegpipe"],
)
def test_iter_frames_reads_container_without_index_or_duration(tmp_path, ffmpeg, muxer):
    path = write_piped_clock(ffmpeg, tmp_path / "piped", muxer)
    assert probe_video(path).duration == pytest.approx(2, abs=0.05)
    np.testing.assert_allclose(read_clock(path)[:48], np.arange(48) / 25, atol=0.05)
    np.testing.assert_array_equal(read_clock(path, 1.4, 0.4), read_clock(path)[35:45])


def test_probe_video_rejects_streams_without_usable_timestamps(tmp_path, ffmpeg):
    with pytest.raises(AudioError, match=r"raw stream.*ffmpeg -r FPS"):
        probe_video(write_piped_clock(ffmpeg, tmp_path / "camera.h264", "h264"))
    first, later = (
        write_clock(tmp_path / "a.ts", start + np.r_[0 : 2 : 1 / 25]).read_bytes()
        for start in (1, 103)
    )
    for content, step in ((first + first, "-2.0"), (first + later, r"\+100.0")):
        (tmp_path / "joined.ts").write_bytes(content)
        with pytest.raises(AudioError, match=f"jump by {step} s"):
            probe_video(tmp_path / "joined.ts")


def test_read_path_takes_named_transport_stream_as_audio(tmp_path):
    path = write_clock(tmp_path / "a.ts", np.r_[0 : 1 : 1 / 25], audio=make_click(1, 0))
    assert read_path(path).values("fname") == ["a.ts"]


def test_read_soundtrack_reads_transport_stream_cut_in_stuffing_bytes(tmp_path):
    path = write_clock(tmp_path / "a.ts", np.r_[0 : 3 : 1 / 25], audio=make_click(3, 2.5))
    content = path.read_bytes()
    path.write_bytes(content[content.index(b"\xff" * 8, len(content) // 4) :])
    seconds_to_end = probe_video(path).duration
    seconds_to_end -= np.abs(read_soundtrack(path, SAMPLE_RATE)).argmax() / SAMPLE_RATE
    assert seconds_to_end == pytest.approx(0.5, abs=0.002)


@pytest.mark.parametrize("rotation", [90, 180, -90])
def test_iter_frames_applies_display_rotation(tmp_path, rotation):
    upright = np.zeros((48, 32))
    upright[:16, :16] = 200
    stored = np.rot90(upright, -rotation // 90)
    path = write_video(tmp_path / "phone.mp4", [stored] * 3, rotation=rotation)
    np.testing.assert_allclose(next(iter_frames(path, 25)), upright, atol=12)


def test_iter_frames_gives_square_pixels_and_limits_size(tmp_path):
    path = write_video(tmp_path / "wide.mp4", np.zeros((2, 32, 48)), pixel_aspect=2)
    assert next(iter_frames(path, 25)).shape == (32, 96)
    path = write_video(tmp_path / "large.mkv", np.zeros((2, 1080, 1920), np.uint8))
    assert next(iter_frames(path, 25)).shape == (720, 1280)


def test_probe_video_rejects_unusable_files(tmp_path):
    soundfile.write(tmp_path / "sound.wav", np.zeros(100), SAMPLE_RATE)
    (tmp_path / "text.mp4").write_text("not a video")
    complete = write_clock(tmp_path / "a:b.mkv", np.r_[0 : 4 : 1 / 25])
    for source in (complete, write_video(tmp_path / "a.avi", make_talking_mouth(0, seconds=4)[0])):
        content = source.read_bytes()
        (tmp_path / f"cut{source.suffix}").write_bytes(content[: len(content) * 3 // 4])
    for name, message in {
        "sound.wav": "has no video stream",
        "text.mp4": "cannot be decoded",
        "absent.mp4": "is missing",
        "cut.mkv": "is truncated",
        "cut.avi": "is truncated",
    }.items():
        with pytest.raises(AudioError, match=f"{name} {message}"):
            probe_video(tmp_path / name)
    with pytest.raises(AudioError, match=r"no frame at 5 s\. It lasts 4\.000"):
        next(iter_frames(complete, 25, start=5))
    with pytest.raises(AudioError, match="has no audio track"):
        read_soundtrack(complete, SAMPLE_RATE)


@pytest.mark.parametrize("suffix", [".mkv", ".mp4", ".mpg", ".ts"])
@pytest.mark.parametrize(("video_start", "audio_start"), [(0, 0), (0, 0.5), (1, 0.2)])
def test_read_soundtrack_aligns_tracks(tmp_path, suffix, video_start, audio_start):
    audio = make_click(2.5, video_start + 1.5 - audio_start)
    times = video_start + np.r_[0 : 3 : 1 / 25]
    path = write_clock(tmp_path / f"a{suffix}", times, audio=audio, audio_start=audio_start)
    samples = read_soundtrack(path, SAMPLE_RATE)
    assert len(samples) == 3 * SAMPLE_RATE
    assert np.abs(samples).argmax() / SAMPLE_RATE == pytest.approx(1.5, abs=0.002)
    window = read_soundtrack(path, 8000, start=1.2, duration=1)
    assert np.abs(window).argmax() / 8000 == pytest.approx(0.3, abs=0.002)


def test_read_soundtrack_aligns_opus_copy_with_original(shared):
    grid = shared / "data/vision/grid"
    original = read_soundtrack(grid / "original/s1/lbby3s.mpg", SAMPLE_RATE)
    copy = read_soundtrack(grid / "mouth/s1/lbby3s.mp4", SAMPLE_RATE)
    assert len(original) == len(copy) == 3 * SAMPLE_RATE
    assert np.corrcoef(original, copy)[0, 1] > 0.9  # its first sample is 4 ms before the video


@pytest.mark.parametrize(
    ("source", "output"),
    [("a.mp4", "b.mp4"), ("a.mkv", "b.MKV"), ("a.mpg", "b.mov"), ("a.ts", "b.mp4")],
)
def test_replace_soundtrack_keeps_frames(tmp_path, source, output):
    rotation = 90 if source == "a.mp4" else 0
    times = 1 + np.r_[0 : 2 : 1 / 25]
    path = write_clock(tmp_path / source, times, audio=make_click(3, 0), rotation=rotation)
    blocks = np.array_split(make_click(2, 1.5), 3)
    replace_soundtrack(path, tmp_path / output, blocks, SAMPLE_RATE)
    np.testing.assert_array_equal(*(list(iter_frames(p, 25)) for p in (path, tmp_path / output)))
    with av.open(tmp_path / output) as container:
        assert [stream.type for stream in container.streams] == ["video", "audio"]
    samples = read_soundtrack(tmp_path / output, SAMPLE_RATE)
    assert np.abs(samples).argmax() / SAMPLE_RATE == pytest.approx(1.5, abs=0.002)


def test_replace_soundtrack_encodes_clicks_in_silence(tmp_path):
    path = write_clock(tmp_path / "a.mp4", np.r_[0 : 1 : 1 / 25])
    blocks = [make_click(0.5, 0.3 + offset / SAMPLE_RATE) for offset in range(0, 1024, 32)]
    replace_soundtrack(path, tmp_path / "b.mp4", blocks, SAMPLE_RATE)
    assert np.abs(read_soundtrack(tmp_path / "b.mp4", SAMPLE_RATE)).argmax() == 0.3 * SAMPLE_RATE


def test_avi_with_b_frames_is_read_in_step_and_not_copied(tmp_path):
    frames = make_talking_mouth(0, seconds=3)[0]
    path = write_video(tmp_path / "a.avi", frames)
    with av.open(path) as container:
        timestamps, expected = zip(
            *((f.pts, f.to_ndarray(format="gray")) for f in container.decode(video=0)), strict=True
        )
    assert list(timestamps) != sorted(timestamps)
    np.testing.assert_allclose(list(iter_frames(path, 25)), expected, atol=1)
    np.testing.assert_allclose(list(iter_frames(path, 25, 2)), expected[50:], atol=1)
    with pytest.raises(UsageError, match="out of order"):
        replace_soundtrack(path, tmp_path / "b.mp4", [make_click(1, 0)], SAMPLE_RATE)


def test_replace_soundtrack_rejects_unsupported_container(tmp_path):
    path = write_clock(tmp_path / "a.mp4", np.r_[0 : 1 : 1 / 25])
    with pytest.raises(UsageError, match=r"\.webm file cannot hold the h264 video"):
        replace_soundtrack(path, tmp_path / "b.webm", [make_click(1, 0)], SAMPLE_RATE)
    assert list(tmp_path.iterdir()) == [path]


def test_replace_soundtrack_reports_muxer_error_as_unsupported_codec(tmp_path, ffmpeg):
    path = write_piped_clock(ffmpeg, tmp_path / "a.y4m", "yuv4mpegpipe")
    with pytest.raises(UsageError, match=r"\.mkv file cannot hold the rawvideo"):
        replace_soundtrack(path, tmp_path / "b.mkv", [make_click(1, 0)], SAMPLE_RATE)
