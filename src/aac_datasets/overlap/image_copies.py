"""Find the rescaled, recompressed, mirrored or rotated copies of images. Crops are not found."""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
from numpy.typing import NDArray

from aac_datasets.base.errors import AudioError
from aac_datasets.base.parallel import map_parallel

Thumbnails = NDArray[np.float32]  # (images, _SIDE, _SIDE, 3); NaN if a file cannot be read

_SIDE = 16  # in pixels
# On 950 Flickr8k images, distinct ones reach 0.60, and half-size JPEG copies at least 0.98.
_MIN_COSINE = 0.9
_BLOCK_ROWS = 1024


def read_thumbnails(paths: Sequence[str]) -> Thumbnails:
    """Return each image scaled to a small square, whatever its aspect ratio."""
    from PIL.Image import Resampling

    from aac_datasets.images import read_image

    def read_thumbnail(path: str) -> Thumbnails:
        try:
            image = read_image(path, min_size=8 * _SIDE)
        except AudioError:
            return np.full((_SIDE, _SIDE, 3), np.nan, np.float32)
        return np.asarray(image.resize((_SIDE, _SIDE), Resampling.BILINEAR), np.float32)

    description = "Comparing images" if len(paths) > 1000 else None
    thumbnails = map_parallel(read_thumbnail, paths, description=description)
    return np.array(thumbnails, np.float32).reshape(len(paths), _SIDE, _SIDE, 3)


def iter_copies(first: Thumbnails, second: Thumbnails) -> Iterator[tuple[int, int]]:
    """Yield pairs (index in `first`, index in `second`) that include every image with a copy.

    A copy is rotated if it has lost the EXIF orientation of its original.
    """
    if not (len(first) and len(second)):
        return
    first_signatures = _compute_signatures(first)
    for mirrored, quarter_turns in product((second, second[:, :, ::-1]), range(4)):
        signatures = _compute_signatures(np.rot90(mirrored, quarter_turns, (1, 2)))
        for start in range(0, len(first), _BLOCK_ROWS):
            is_copy = first_signatures[start : start + _BLOCK_ROWS] @ signatures.T >= _MIN_COSINE
            for row in np.flatnonzero(is_copy.any(axis=1)).tolist():
                yield start + row, int(is_copy[row].argmax())
            for column in np.flatnonzero(is_copy.any(axis=0)).tolist():
                yield start + int(is_copy[:, column].argmax()), column


def _compute_signatures(thumbnails: Thumbnails) -> NDArray[np.float32]:
    """Return the gradients of each thumbnail, as a unit vector. A flat image gives zero."""
    gradients = np.hstack(
        [np.diff(thumbnails, axis=axis).reshape(len(thumbnails), -1) for axis in (1, 2)]
    )
    return np.asarray(gradients / np.linalg.norm(gradients, axis=1, keepdims=True).clip(1))
