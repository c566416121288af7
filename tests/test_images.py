import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageOps

from aac_datasets.base.errors import AudioError, DataError
from aac_datasets.corpora.media import AUDIO, IMAGES, VIDEOS
from aac_datasets.corpora.user_data import read_path
from aac_datasets.images import crop_center, read_image
from aac_datasets.overlap.leakage import NO_MATCH, ClipList, find_leakage
from tests.support.images import encode_image, make_image

PHOTO = make_image(1)
GRAY = PHOTO.convert("L")
GRAY_16_BIT = Image.fromarray(np.asarray(GRAY, np.uint16) * 257)
PALETTE = PHOTO.quantize()


def compute_error(actual, expected):
    assert (actual.mode, actual.size) == ("RGB", expected.size)
    return np.abs(np.asarray(actual, float) - np.asarray(expected.convert("RGB"))).mean()


@pytest.fixture
def read_bytes(tmp_path):
    def read(content):
        (tmp_path / "photo.jpg").write_bytes(content)
        return read_image(tmp_path / "photo.jpg")

    return read


@pytest.mark.parametrize(
    ("image", "image_format", "expected", "tolerance"),
    [
        (GRAY, "PNG", GRAY, 0),
        (GRAY_16_BIT, "PNG", GRAY, 0),
        (GRAY_16_BIT, "TIFF", GRAY, 0),
        (GRAY_16_BIT, "PPM", GRAY, 0),
        (Image.fromarray(np.asarray(GRAY, np.float32) / 255), "TIFF", GRAY, 0),
        (PALETTE, "GIF", PALETTE, 0),
        (PHOTO.convert("CMYK"), "TIFF", PHOTO, 0),
        (PHOTO.convert("CMYK"), "JPEG", PHOTO, 2),
        (PHOTO.convert("LAB"), "TIFF", PHOTO, 1),
        (PHOTO.convert("RGBA"), "PNG", PHOTO, 0),
        (PHOTO, "BMP", PHOTO, 0),
        (PHOTO, "WEBP", PHOTO, 4),
        (PHOTO, "AVIF", PHOTO, 4),
    ],
)
def test_read_image_converts_mode_and_format(read_bytes, image, image_format, expected, tolerance):
    assert compute_error(read_bytes(encode_image(image, image_format)), expected) <= tolerance


def test_read_image_decodes_heif(tmp_path):
    pillow_heif.from_pillow(PHOTO).save(tmp_path / "IMG_1.HEIC", quality=90)
    assert compute_error(read_image(tmp_path / "IMG_1.HEIC"), PHOTO) < 4


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_read_image_applies_exif_orientation(read_bytes, image_format, orientation):
    tagged = PHOTO.copy()
    tagged.getexif()[0x0112] = orientation
    content = encode_image(PHOTO, image_format, exif=tagged.getexif())
    assert compute_error(read_bytes(content), ImageOps.exif_transpose(tagged)) < 4


def test_read_image_ignores_damaged_exif(read_bytes):
    content = encode_image(PHOTO, "PNG", exif=b"Exif\0\0not a TIFF header")
    assert compute_error(read_bytes(content), PHOTO) == 0


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_read_image_shows_transparency_over_white(read_bytes, mode):
    image = Image.new("RGBA", (2, 1), (0, 0, 0, 0))
    image.putpixel((1, 0), (9, 9, 9, 255))
    pixels = np.asarray(read_bytes(encode_image(image.convert(mode), "PNG")))
    assert pixels.tolist() == [[[255] * 3, [9] * 3]]


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"", "empty"),
        (b"<html>Not found</html>", "undecodable"),
        (encode_image(PHOTO)[:-100], "truncated"),
        (encode_image(PHOTO, progressive=True)[:-100], "truncated"),
        (encode_image(PHOTO, "PNG")[:-500], "truncated"),
        (encode_image(PHOTO, "EPS"), "undecodable"),
    ],
    ids=range(6),
)
def test_read_image_refuses_damaged_file(read_bytes, content, problem):
    with pytest.raises(AudioError, match=r"photo\.jpg") as caught:
        read_bytes(content)
    assert caught.value.problem == problem


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [11_000, 2**30])
def test_read_image_refuses_size_from_header(read_bytes, side):
    content = encode_image(PHOTO, "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    with pytest.raises(AudioError, match="limit of 120,000,000 pixels"):
        read_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])


@pytest.mark.parametrize(
    ("name", "media"), [("a.MP4", IMAGES), ("a.jpg", AUDIO), ("a.m4a", VIDEOS)]
)
def test_read_path_rejects_file_of_other_media(tmp_path, name, media):
    (tmp_path / name).write_bytes(b"\xff\xd8")
    with pytest.raises(DataError, match=f"is not a table, and this command reads {media.name}"):
        read_path(tmp_path / name, media=media)


def test_crop_center_equals_resize_then_crop():
    image = make_image(2, size=(101, 50))
    expected = image.resize((64, 32), Image.Resampling.BICUBIC).crop((16, 0, 48, 32))
    assert compute_error(crop_center(image, 32, 32), expected) < 0.01
    assert crop_center(make_image(2, size=(1, 100_000)), 224, 224).size == (224, 224)


@pytest.mark.parametrize("transposition", [None, *Image.Transpose])
def test_find_leakage_matches_rescaled_mirrored_or_rotated_image(tmp_path, transposition):
    copy = PHOTO if transposition is None else PHOTO.transpose(transposition)
    flat = Image.new("RGB", (40, 40), "gray")
    sets = {
        "seen": {"a.PNG": make_image(3), "b.png": PHOTO, "c.png": flat},
        "held_out": {"a.jpg": copy.resize((96, 80)), "b.png": make_image(4), "c.bmp": flat},
    }
    clip_lists = []
    for name, images in sets.items():
        (tmp_path / name).mkdir()
        for file_name, image in images.items():
            image.save(tmp_path / name / file_name)
        table = read_path(tmp_path / name, media=IMAGES)
        clip_lists.append(ClipList.from_table(table, tmp_path).attach_hashes())
    seen_matches, held_out_matches, caveats = find_leakage(*clip_lists)
    assert seen_matches.tolist() == [NO_MATCH, 0, NO_MATCH]
    assert (held_out_matches.tolist(), caveats) == ([1, NO_MATCH, NO_MATCH], [])
