"""Only a picture's pixels are stored or sent, and a photo stays as small as its file."""

import io

import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin
from toy_pictures import noise

from marl_llm import InputError, load_image
from marl_llm.env.pictures import picture_of


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def exif(orientation=1):
    tags = Image.Exif()
    tags[0x0112] = orientation
    tags[0x013B] = "private owner"
    tags.get_ifd(0x8825).update({1: "N", 2: (48.0, 51.0, 29.0)})
    return tags


def png_text():
    text = PngImagePlugin.PngInfo()
    text.add_text("Author", "private owner")
    return text


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("JPEG", {"comment": "private", "xmp": b"private", "icc_profile": b"private"}),
        ("JPEG", {"progressive": True, "restart_marker_rows": 1}),
        ("JPEG", {"keep_rgb": True}),
        ("MPO", {"save_all": True, "append_images": [noise(9)]}),
        ("PNG", {"pnginfo": png_text(), "icc_profile": b"private"}),
        ("WEBP", {"xmp": b"private"}),
    ],
)
def test_the_pixels_stay_and_all_else_goes(kind, options, orientation):
    data = saved(noise(orientation), kind, exif=exif(orientation), **options) + b"private video"
    picture = picture_of(data)
    assert b"private" not in picture.data
    stored = Image.open(io.BytesIO(picture.data))
    assert not stored.getexif() and "icc_profile" not in stored.info and getattr(stored, "n_frames", 1) == 1
    assert stored.tobytes() == ImageOps.exif_transpose(Image.open(io.BytesIO(data))).tobytes()


def test_a_large_photo_that_is_turned_stays_a_jpeg():
    data = saved(noise(1).resize((2000, 1200), Image.BICUBIC), "JPEG", exif=exif(6), comment="private")
    picture = picture_of(data)
    assert b"private" not in picture.data and len(picture.data) < 1.2 * len(data)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))), float)
    assert np.abs(np.asarray(picture.open()) - upright).mean() < 2
    assert picture_of(picture.open()) == picture


def test_damaged_exif_spoils_no_picture():
    assert load_image(saved(noise(2), "PNG", exif=b"Exif\0\0junkjunkjunk")).tobytes() == noise(2).tobytes()


@pytest.mark.parametrize(
    "source",
    [
        np.full((2, 2), 0.6, np.float32),
        np.full((2, 2, 3), 0.6),
        np.full((2, 2, 3), 153),
        saved(Image.fromarray(np.full((2, 2), 0.6, np.float32)), "TIFF"),
    ],
    ids=["floats", "coloured floats", "integers", "TIFF"],
)
def test_other_number_types_keep_their_shades(source):
    assert load_image(source).getpixel((0, 0)) == (153, 153, 153)


def test_values_of_no_known_range_are_refused():
    with pytest.raises(InputError, match="from 40000 to 40000"):
        load_image(saved(Image.fromarray(np.full((2, 2), 40_000, np.int32)), "TIFF"))
