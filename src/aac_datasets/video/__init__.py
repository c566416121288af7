"""Decode video to greyscale frames at a constant rate, and read or replace its audio track."""

from aac_datasets.video.decode import (
    Frame,
    VideoInfo,
    compute_window_seconds,
    iter_frames,
    probe_video,
)
from aac_datasets.video.soundtrack import VIDEO_OUTPUT_SUFFIXES, read_soundtrack, replace_soundtrack

__all__ = [
    "VIDEO_OUTPUT_SUFFIXES",
    "Frame",
    "VideoInfo",
    "compute_window_seconds",
    "iter_frames",
    "probe_video",
    "read_soundtrack",
    "replace_soundtrack",
]
