"""Find the mouth in whole frames, and crop it.

scikit-image's frontal face cascade is run 2.5 times a second. Its boxes are smoothed over time, and
the mouth is at a fixed position in them.
"""

import threading
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from scipy.ndimage import median_filter, uniform_filter1d
from torch import Tensor

from aac_datasets.base.environment import PathLike, check_extra_installed
from aac_datasets.base.errors import AudioError
from aac_datasets.encoders import Encoder
from aac_datasets.video import Frame, iter_frames, probe_video
from aac_datasets.vision.lip_to_speech.spectrogram import FRAME_RATE

Size = tuple[int, int]  # (width, height) in pixels

MIN_SIMILARITY = 0.8  # correlation of a clip's mean crop with that of the training clips

_DETECTION_RATE = 2.5  # per second
_DETECTION_SHORT_SIDE = 240  # in pixels
_MIN_FACE_FRACTION = 1 / 8  # of the frame's short side
_MIN_FACE_PIXELS = 64
_MAX_GAP_SECONDS = 2  # without a face
_SMOOTHED_DETECTIONS = 5
_FACE_SIZE = 128, 128

_thread_state = threading.local()


class Window(NamedTuple):
    """A rectangle in units of the face's width, from the face's top left corner."""

    center_x: float
    center_y: float
    width: float
    height: float


_LOWER_FACE = Window(0.5, 0.8, 1.2, 1.2)  # where `match_window` searches
_MAX_CENTER_OFFSET = 0.15  # of its result from the center of that, which is the mouth


class FaceTrack(NamedTuple):
    """The smoothed (left, top, width) `boxes` of a face, at `times` in seconds from the start."""

    times: NDArray[np.float64]
    boxes: NDArray[np.float64]

    def crop(self, frame: Frame, time: float, window: Window, size: Size) -> Frame:
        """Return `window` of `frame`, resized. Beyond the frame, its edge is repeated."""
        left, top, scale = (np.interp(time, self.times, column) for column in self.boxes.T)
        half_size = np.array([window.width, window.height]) / 2
        center = np.array([window.center_x, window.center_y])
        low, high = ((left, top) + scale * (center + sign * half_size) for sign in (-1, 1))
        origin, end = np.floor(low).astype(int), np.ceil(high).astype(int)
        rows = frame.take(range(origin[1], end[1]), 0, mode="clip")
        patch = rows.take(range(origin[0], end[0]), 1, mode="clip")
        return resize_frame(patch, size, (*(low - origin), *(high - origin)))


class VideoClip(NamedTuple):
    """A video file or a segment of one. Times are in seconds."""

    path: PathLike
    start: float = 0.0
    duration: float | None = None

    def __str__(self) -> str:
        return f"{self.path} from {self.start:g} s" if self.start else str(self.path)

    def iter_frames(self, frame_rate: float = FRAME_RATE) -> Iterator[tuple[float, Frame]]:
        """Yield (seconds from the start of the clip, frame)."""
        frames = iter_frames(self.path, frame_rate, self.start, self.duration)
        return ((index / frame_rate, frame) for index, frame in enumerate(frames))


class MouthEncoder(Encoder):
    """Reads a video's (frames, height * width) mouth crops at 25 frames a second, from 0 to 255.

    Args:
        size: Of a crop.
        window: The part of the face to crop. None for videos that are cropped already.
    """

    def __init__(self, size: Size, window: Window | None) -> None:
        self._size, self._window = size, window
        name = f"mouth-{size[0]}x{size[1]}" + ("" if window else "-cropped")
        settings = {"version": 1, "size": size, "window": window}
        super().__init__(
            name, size[0] * size[1], settings=settings, training_data="none", device="cpu"
        )

    def load(self, path: Path) -> Tensor:
        return self.load_segment(path, 0.0, None)

    def load_segment(self, path: Path, start: float, duration: float | None) -> Tensor:
        clip = VideoClip(path, start, duration)
        track = track_face(clip, is_cropped=self._window is None)
        return torch.from_numpy(np.stack(list(iter_crops(clip, track, self._window, self._size))))

    def encode(self, batch: Sequence[Tensor], /) -> list[Tensor]:
        return [crops.flatten(1).float() for crops in batch]


def iter_crops(
    clip: VideoClip,
    track: FaceTrack | None,
    window: Window | None,
    size: Size,
    frame_rate: float = FRAME_RATE,
) -> Iterator[Frame]:
    """Yield `window` of the face in each frame or, without a `track`, the entire frame."""
    for time, frame in clip.iter_frames(frame_rate):
        yield (
            track.crop(frame, time, window, size) if track and window else resize_frame(frame, size)
        )


def resize_frame(frame: Frame, size: Size, box: Any = None) -> Frame:
    """Resize `frame`, or its (left, top, right, bottom) `box`, with antialiasing."""
    return np.asarray(Image.fromarray(frame).resize(size, Image.Resampling.BILINEAR, box))


def track_face(clip: VideoClip, is_cropped: bool | None) -> FaceTrack | None:
    """Return the track of the largest face, or None if most frames have no face.

    Args:
        clip: The video.
        is_cropped: Whether the clip is expected to show only the mouth. None accepts both.

    Raises:
        AudioError: The clip is not as expected, or its face is absent for more than 2 s.
    """
    check_extra_installed("vision", "Finding the mouth", "skimage")
    detections = []
    if min(probe_video(clip.path).size) >= _MIN_FACE_PIXELS * 1.25:
        detections = [(t, _detect_face(frame)) for t, frame in clip.iter_frames(_DETECTION_RATE)]
    found = [(time, box) for time, box in detections if box]
    if 2 * len(found) <= len(detections):
        if is_cropped is False:
            raise make_no_face_error(clip, " If it shows only the mouth, add --cropped.")
        return None
    if is_cropped:
        raise AudioError(
            f"{clip} shows a whole face, not only the mouth. Omit --cropped.", "not cropped"
        )
    times, boxes = (np.array(column) for column in zip(*found, strict=True))
    bounds = clip.start + np.array([0, *times, detections[-1][0]])
    if (gaps := np.diff(bounds)).max() > _MAX_GAP_SECONDS + 1 / _DETECTION_RATE:
        gap_start, gap_end = bounds[gaps.argmax() :][:2]
        raise AudioError(
            f"{clip.path} shows no face from {gap_start:.1f} to {gap_end:.1f} s. Cut that part "
            "out, or list the others in a CSV with the columns file_name, start and end.",
            "no face",
        )
    boxes = median_filter(boxes, (_SMOOTHED_DETECTIONS, 1), mode="mirror")
    return FaceTrack(times, uniform_filter1d(boxes, _SMOOTHED_DETECTIONS, 0, mode="nearest"))


def make_no_face_error(clip: VideoClip, advice: str) -> AudioError:
    """Return the error for a `clip` without a face. `advice` is appended."""
    return AudioError(
        f"{clip} shows no face. The face must be frontal, upright, and at least "
        f"{_MIN_FACE_PIXELS} pixels and an eighth of the frame wide.{advice}",
        "no face",
    )


def match_window(clip: VideoClip, track: FaceTrack, template: Frame) -> tuple[Window, float]:
    """Find the part of the face that a model's training clips were cropped to.

    Args:
        clip: A video of whole frames.
        track: Its face.
        template: The mean training crop.

    Returns:
        The window whose mean is most like `template`, and their correlation.
    """
    from skimage.feature import match_template

    face = _average_crops(clip, track, _LOWER_FACE, _FACE_SIZE).astype(np.float32)
    unit, matches = _LOWER_FACE.width / _FACE_SIZE[0], []
    for width, aspect_ratio in product(range(40, 104, 4), (1, 1.25, 1.5, 1.75, 2)):
        height = round(width / aspect_ratio)
        scores = match_template(face, resize_frame(template, (width, height)).astype(np.float32))
        # Smooth shading correlates with a cheek too, so the window must be around the mouth.
        dy, dx = np.meshgrid(
            *(unit * (np.arange(n) - (n - 1) / 2) for n in scores.shape), indexing="ij"
        )
        best = np.where(np.hypot(dx, dy) <= _MAX_CENTER_OFFSET, scores, -1).argmax()
        center = _LOWER_FACE.center_x + dx.flat[best], _LOWER_FACE.center_y + dy.flat[best]
        window = Window(float(center[0]), float(center[1]), unit * width, unit * height)
        matches.append((window, float(scores.flat[best])))
    return max(matches, key=lambda match: match[1])


def measure_similarity(clip: VideoClip, template: Frame) -> float:
    """Return the correlation of the mean frame of `clip` with `template`; 0 if one is uniform."""
    mean = _average_crops(clip, None, None, (template.shape[1], template.shape[0]))
    if not (mean.std() and template.std()):
        return 0.0
    return float(np.corrcoef(mean.ravel(), template.ravel())[0, 1])


def _average_crops(
    clip: VideoClip, track: FaceTrack | None, window: Window | None, size: Size
) -> NDArray[np.float64]:
    total, count = np.zeros(size[::-1]), 0
    for crop in iter_crops(clip, track, window, size, _DETECTION_RATE):
        total, count = total + crop, count + 1
    return total / count


def _detect_face(frame: Frame) -> tuple[float, float, float] | None:
    """Return the (left, top, width) of the largest face, in pixels."""
    from skimage import data, feature

    if not hasattr(_thread_state, "cascade"):
        _thread_state.cascade = feature.Cascade(data.lbp_frontal_face_cascade_filename())
    scale = min(1, _DETECTION_SHORT_SIDE / min(frame.shape))
    scaled = resize_frame(frame, (round(frame.shape[1] * scale), round(frame.shape[0] * scale)))
    min_width = round(scale * max(_MIN_FACE_PIXELS, _MIN_FACE_FRACTION * min(frame.shape)))
    faces = _thread_state.cascade.detect_multi_scale(
        scaled, 1.1, 1, (min_width, min_width), scaled.shape
    )
    face = max(faces, key=lambda each: each["width"], default=None)
    return face and (face["c"] / scale, face["r"] / scale, face["width"] / scale)
