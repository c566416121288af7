"""Finding and cropping the mouth, in a public-domain portrait and in GRID's own videos."""

import csv

import numpy as np
import pytest

from aac_datasets.base.errors import AudioError
from aac_datasets.vision.lip_to_speech.mouth import (
    MIN_SIMILARITY,
    VideoClip,
    iter_crops,
    match_window,
    measure_similarity,
    resize_frame,
    track_face,
)
from aac_datasets.vision.lip_to_speech.networks import SmallNetwork
from tests.support.lip_videos import read_portrait, write_video

PORTRAIT = read_portrait()
MOUTH_X, MOUTH_Y = 224, 146


def write_portrait(path, offsets, **options):
    """A frame for each horizontal offset, 2.5 a second. None is a frame without the face."""
    frames = [
        PORTRAIT[300:492, :200] if x is None else PORTRAIT[20:212, 110 + x :][:, :200]
        for x in offsets
    ]
    return VideoClip(write_video(path, frames, np.arange(len(frames)) * 0.4, **options))


def locate_window(track, time, window):
    left, top, width = (np.interp(time, track.times, column) for column in track.boxes.T)
    return left + width * window.center_x, top + width * window.center_y, width * window.width


def test_track_face_follows_moving_face(tmp_path):
    offsets = [0] * 4 + [8, 16, None, 32] + [40] * 4
    track = track_face(write_portrait(tmp_path / "a.mkv", offsets), is_cropped=False)
    for index in (0, 6, 11):
        x, y, _ = locate_window(track, 0.4 * index, SmallNetwork.window)
        expected_x = MOUTH_X - 110 - (24 if offsets[index] is None else offsets[index])
        assert (x, y) == pytest.approx((expected_x, MOUTH_Y - 20), abs=8)


def test_track_face_rejects_unexpected_content(tmp_path):
    with pytest.raises(AudioError, match=r"shows no face\. .* add --cropped"):
        track_face(write_portrait(tmp_path / "none.mkv", [None] * 3), is_cropped=False)
    with pytest.raises(AudioError, match="shows a whole face"):
        track_face(write_portrait(tmp_path / "whole.mkv", [0] * 2), is_cropped=True)
    with pytest.raises(AudioError, match=r"no face from 1\.2 to 4\.0 s"):
        track_face(write_portrait(tmp_path / "gap.mkv", [0] * 4 + [None] * 6 + [0] * 3), None)


def test_match_window_recovers_crop_of_training_clips(tmp_path):
    clip = write_portrait(tmp_path / "a.mkv", [0] * 2)
    track = track_face(clip, is_cropped=False)
    template = resize_frame(
        PORTRAIT[MOUTH_Y - 30 : MOUTH_Y + 18, MOUTH_X - 24 : MOUTH_X + 24], (48, 32)
    )
    window, similarity = match_window(clip, track, template)
    crop = next(iter_crops(clip, track, window, (48, 32)))
    assert min(similarity, np.corrcoef(crop.ravel(), template.ravel())[0, 1]) > 0.9
    noise = np.random.default_rng(0).integers(256, size=(32, 48), dtype=np.uint8)
    assert match_window(clip, track, noise)[1] < MIN_SIMILARITY
    assert measure_similarity(clip, template) < MIN_SIMILARITY


def test_match_window_stays_at_mouth(tmp_path):
    clip = write_portrait(tmp_path / "a.mkv", [0] * 2)
    cheek = resize_frame(PORTRAIT[MOUTH_Y - 30 : MOUTH_Y, MOUTH_X - 55 : MOUTH_X - 15], (48, 32))
    window, _ = match_window(clip, track_face(clip, is_cropped=False), cheek)
    assert abs(window.center_x - 0.5) <= 0.15


def test_track_face_agrees_with_landmarks_on_grid(shared):
    grid = shared / "data/vision/grid"
    with (grid / "clips.csv").open() as file:
        rows = {row["id"]: row for row in csv.DictReader(file)}
    for path in sorted(grid.glob("original/s1/*.mpg"))[::2]:
        x, y, _ = locate_window(track_face(VideoClip(path), False), 1.5, SmallNetwork.window)
        left, top, right, bottom = (
            int(rows[path.stem][k]) for k in ("left", "top", "right", "bottom")
        )
        assert (x, y) == pytest.approx(((left + right) / 2, (top + bottom) / 2), abs=6)
