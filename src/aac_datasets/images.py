"""Decode an image file to the upright 8-bit RGB pixels that an image viewer shows."""

import io
import os
import struct
from pathlib import Path

import numpy as np
from PIL import Image, UnidentifiedImageError

from aac_datasets.base.environment import PathLike, check_extra_installed
from aac_datasets.base.errors import AudioError, UsageError

MAX_PIXELS = 120_000_000  # above the 108 megapixels of phone cameras
# Pillow's other formats are not photographs, and EPS would run Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF")
_HEIF_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")
_ORIENTATION_TAG = 0x0112
_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_DECODER_ERRORS = (EOFError, IndexError, OSError, RuntimeError, SyntaxError, ValueError)


def read_image(path: PathLike, min_size: int | None = None) -> Image.Image:
    """Return the file's first frame in RGB: upright, and with any transparency over white.

    Args:
        path: The file. Its format is detected from its content.
        min_size: Allows a JPEG to be decoded at a reduced scale, down to this many pixels a side.

    Raises:
        AudioError: The file cannot be decoded, or its header declares more than `MAX_PIXELS`.
    """
    if not Path(path).is_file():
        raise AudioError(f"{path} is missing.", "missing")
    try:
        with Path(path).open("rb") as file, Image.open(file, formats=_list_formats(file)) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if min_size:
                image.draft(None, (min_size, min_size))
            image.load()
            transposition = _find_transposition(image)
            rgb = _convert_to_rgb(image)
    except Image.DecompressionBombError:
        raise AudioError(
            f"{path} has more than the limit of {MAX_PIXELS:,} pixels. Scale it down.", "too large"
        ) from None
    except PermissionError as error:
        raise AudioError(f"{path} cannot be read: {error.strerror}.", "inaccessible") from None
    except UnidentifiedImageError:
        if not os.path.getsize(path):  # noqa: PTH202
            raise AudioError(f"{path} is empty. Copy or download it again.", "empty") from None
        raise AudioError(
            f"{path} is not an image in one of these formats: {', '.join(_FORMATS)}, HEIF."
        ) from None
    except UsageError:
        raise
    except _DECODER_ERRORS as error:
        problem = "truncated" if "truncated" in str(error).lower() else "undecodable"
        raise AudioError(
            f"{path} is {problem} ({error}). Copy or download it again.", problem
        ) from None
    return rgb if transposition is None else rgb.transpose(transposition)


def _list_formats(file: io.BufferedReader) -> tuple[str, ...]:
    """Return the formats to try on `file`, after registering the HEIF decoder if it needs one."""
    if file.peek(12)[4:12] not in _HEIF_BRANDS:
        return _FORMATS
    check_extra_installed("vision", "The HEIF format", "pillow_heif")
    from pillow_heif import register_heif_opener

    register_heif_opener()
    return (*_FORMATS, "HEIF")


def _find_transposition(image: Image.Image) -> Image.Transpose | None:
    """`ImageOps.exif_transpose` also rewrites the metadata, which fails on damaged tags."""
    try:
        return _TRANSPOSITIONS.get(image.getexif().get(_ORIENTATION_TAG, 1))
    except (SyntaxError, ValueError, struct.error):  # viewers ignore damaged metadata too
        return None


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":  # `convert` would clip these at 255
        values = np.nan_to_num(np.array(image, np.float32), copy=False).clip(0)
        full_scales = (1, 255, 65_535) if image.mode == "F" else (65_535,)
        peak = float(values.max())
        values *= 255 / next((scale for scale in full_scales if peak <= scale), peak)
        return Image.fromarray(values.round().astype(np.uint8)).convert("RGB")
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        from PIL import ImageCms

        try:
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")  # type: ignore[assignment]
        except ImageCms.PyCMSError:
            return image.convert("RGB")
    if image.has_transparency_data:
        foreground, background = image.convert("RGBA"), Image.new("RGB", image.size, "white")
        background.paste(foreground, mask=foreground)
        return background
    return image.convert("RGB")


def crop_center(image: Image.Image, short_side: int, size: int) -> Image.Image:
    """Scale `image` to `short_side` pixels, bicubically, and return its central `size` square.

    Only that square is computed, so an extreme aspect ratio takes no additional memory.
    """
    bounds = []
    for length in image.size:
        scaled_length = max(size, short_side * length // min(image.size))
        start = (scaled_length - size) // 2
        bounds.append((start * length / scaled_length, (start + size) * length / scaled_length))
    (left, right), (top, bottom) = bounds
    return image.resize((size, size), Image.Resampling.BICUBIC, (left, top, right, bottom))
