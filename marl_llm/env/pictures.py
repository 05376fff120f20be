"""Loads the pictures of chat messages, within limits, and names each by its pixels.

A photo's file may name its place, its owner and its camera, and hold previews or a video. Only the
parts that a decoder needs are kept, so a kind of metadata that is unknown here is dropped too.
"""

import base64
import io
import os
import re
import struct
import warnings
import weakref
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache
from hashlib import blake2b
from typing import TYPE_CHECKING, Any

import numpy as np

from marl_llm.errors import InputError
from marl_llm.types import Picture
from marl_llm.utils.aio import untimed

if TYPE_CHECKING:
    from PIL.Image import Image

# Any marker that begins a segment. In compressed data, FF is followed by 00 or a restart marker.
_JPEG_MARKER = re.compile(rb"\xff([\xc0-\xcf\xd9-\xfe])")
_END_OF_IMAGE = 0xD9
_START_OF_SCAN = 0xDA
_FIRST_APPLICATION_SEGMENT = 0xE0  # from here on, segments hold metadata and comments
_JFIF = b"\xff\xe0\x00\x10JFIF\x00\x01\x01\x00\x00\x01\x00\x01\x00\x00"  # without a thumbnail
_ADOBE = b"\xff\xee\x00\x0eAdobe"
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_END = b"\x00\x00\x00\x00IEND\xaeB`\x82"

MAX_PIXELS = 50_000_000
MAX_BYTES = 64 * 2**20
# Not those that Pillow reads by starting another program.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_ORIENTATION = 0x0112  # EXIF's tag
# By orientation, the member of Pillow's `Transpose` that turns a picture upright.
_UPRIGHT = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_LARGE_PHOTO = 2_000_000  # pixels; as a PNG such a photo takes ten times the room
_known: "weakref.WeakValueDictionary[str, Picture]" = weakref.WeakValueDictionary()


class BadPicture(InputError):
    """A picture that is missing, damaged or too large. In an observation it fails one episode."""


def load_image(source: Any) -> "Image":
    """Returns a picture as a model sees it: in RGB, upright, with white behind transparency.

    Args:
        source: a Pillow image, an array of bytes, a path, a file's bytes, a `data:` URL,
            or a data set's `{"bytes": ..., "path": ...}`. Nothing is downloaded.

    Raises:
        InputError: it cannot be read, or has more than 50 million pixels or 64 MiB.
    """
    return picture_of(source).open()


def picture_of(source: Any) -> Picture:
    """Loads a `Picture` from any `source` that `load_image` takes, or raises `BadPicture`."""
    from PIL import Image

    if isinstance(source, Mapping):
        source = source.get("bytes") or source.get("path") or source.get("url")
    if isinstance(source, Picture):
        return source
    try:
        if isinstance(source, str) and source.startswith("data:"):
            return _decoded(bytes_of_data_url(source))
        if isinstance(source, str) and source.startswith(("http://", "https://")):
            raise ValueError("pictures are not downloaded. Give a file, or a data: URL")
        if isinstance(source, str | os.PathLike):
            path = os.path.abspath(os.path.expanduser(source))
            status = os.stat(path)
            return _read(path, status.st_mtime_ns, status.st_size)
        if isinstance(source, bytes | bytearray):
            return _decoded(bytes(source))
        if isinstance(source, np.ndarray):
            return _encoded(_from_array(source))
        if isinstance(source, Image.Image):
            return _encoded(source)
        raise ValueError("give a Pillow image or a path")
    except Image.UnidentifiedImageError:
        reason = f"it is no {', '.join(_FORMATS[:-1])} or {_FORMATS[-1]} file"
    except (OSError, ValueError, TypeError, SyntaxError, Image.DecompressionBombError) as error:
        reason = str(getattr(error, "strerror", None) or error).rstrip(".")
    name = os.fspath(source) if isinstance(source, os.PathLike) else source
    shown = f"of {len(name):,} bytes" if isinstance(name, bytes | bytearray) else f"{name!r:.200}"
    raise BadPicture(f"Cannot use the picture {shown}: {reason}.")


def known_picture(digest: str, data: bytes) -> Picture:
    """Returns the picture with this `digest`, which all its prompts in this process share."""
    return _known.setdefault(digest, Picture(digest, data))


def bytes_of_data_url(url: str) -> bytes:
    """Decodes a `data:` URL or bare base64. Raises ValueError if it is damaged."""
    return base64.b64decode(url.rpartition(",")[2])


@lru_cache(maxsize=64)
def _read(path: str, modified: int, size: int) -> Picture:
    """Reads a file. Its time and size are part of the cache's key."""
    if not os.path.isfile(path):
        raise ValueError("it is no file")
    with open(path, "rb") as file:
        return _decoded(file.read(MAX_BYTES + 1))


@lru_cache(maxsize=16)  # a chat repeats its pictures in every turn
def _decoded(data: bytes) -> Picture:
    from PIL import Image

    if len(data) > MAX_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
    return _encoded(image, data if image.format in ("PNG", "JPEG", "MPO") else None)


def _encoded(image: "Image", data: bytes | None = None) -> Picture:
    """Makes a `Picture`. It reuses `data`, the image's file, if the pixels need no change."""
    width, height = image.size
    if not 0 < width * height <= MAX_PIXELS:
        raise ValueError(f"it has {width} x {height} pixels, and the limit is {MAX_PIXELS:,}")
    with untimed():  # it may wait for other episodes' pictures
        return _decoders(os.getpid()).submit(_from_pixels, image, data).result()


@cache
def _decoders(process: int) -> ThreadPoolExecutor:
    """The threads of a process that handle pixels.

    A phone's photo takes 200 MB meanwhile, and every episode may bring one at once. The C library
    keeps freed memory for the thread that had it, so a few threads do all of this work.
    """
    return ThreadPoolExecutor(2, thread_name_prefix="pictures")


def _from_pixels(image: "Image", data: bytes | None) -> Picture:
    shown = _in_rgb(_upright(image))
    if data and shown is image:
        return known_picture(_digest(shown), without_metadata(data))
    if image.format in ("JPEG", "MPO") and image.width * image.height > _LARGE_PHOTO:
        return _compressed_like(image, shown)
    digest = _digest(shown)
    return _known.get(digest) or known_picture(digest, _saved(shown, "PNG", compress_level=1))


def _compressed_like(original: Any, shown: "Image") -> Picture:
    """`shown` as a JPEG of its `original`'s quality. The picture is what that file decodes to."""
    from PIL import Image, JpegImagePlugin

    sampling = JpegImagePlugin.get_sampling(original)
    data = _saved(shown, "JPEG", qtables=original.quantization, subsampling=sampling)
    return known_picture(_digest(Image.open(io.BytesIO(data))), data)


def _saved(image: "Image", kind: str, **options: Any) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return without_metadata(buffer.getvalue())  # Pillow passes comments and colour profiles on


def _digest(image: "Image") -> str:
    digest = blake2b(digest_size=16, salt=b"%d" % image.width)
    for top in range(0, image.height, 256):  # in strips, to spare two copies of all pixels
        digest.update(image.crop((0, top, image.width, min(top + 256, image.height))).tobytes())
    return digest.hexdigest()


def _upright(image: "Image") -> "Image":
    from PIL import Image

    image.load()  # which turns a TIFF upright itself
    try:
        turn = _UPRIGHT.get(image.getexif().get(_ORIENTATION, 1))
    except (SyntaxError, ValueError, struct.error):  # the EXIF is damaged, but not the pixels
        turn = None
    return image.transpose(Image.Transpose[turn]) if turn else image


def _in_rgb(image: "Image") -> "Image":
    from PIL import Image

    if image.mode.startswith(("I", "F")):  # converting would clip it to black or white
        image = _from_array(np.asarray(image))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _from_array(values: np.ndarray) -> "Image":
    """Scales 16-bit values, and floats from 0 to 1, to bytes. Other values must fit a byte."""
    from PIL import Image

    if values.dtype.kind == "u" and values.itemsize == 2:
        values = values >> 8
    elif values.dtype.kind in "fb" and values.max() <= 1:
        values = np.rint(values * 255.0)
    if not 0 <= values.min() <= values.max() <= 255:
        raise ValueError(f"its values go from {values.min()} to {values.max()}. Scale them to 0 to 255")
    return Image.fromarray(values.astype(np.uint8, copy=False))


def without_metadata(data: bytes) -> bytes:
    """Returns the first picture of an RGB file, JPEG or PNG, without compressing it again."""
    return _bare_png(data) if data.startswith(_PNG_SIGNATURE) else _bare_jpeg(data)


def _bare_jpeg(data: bytes) -> bytes:
    kept = [b"\xff\xd8"]
    marker = _JPEG_MARKER.search(data)
    while marker and (kind := marker[1][0]) != _END_OF_IMAGE:
        start = marker.start()
        end = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])
        marker = _JPEG_MARKER.search(data, end)
        if kind == _START_OF_SCAN:  # the compressed pixels follow, up to the next marker
            end = marker.start() if marker else len(data)
        segment = data[start:end]
        # JFIF's and Adobe's segments say how the colours are coded.
        if kind < _FIRST_APPLICATION_SEGMENT or segment.startswith(_ADOBE):
            kept.append(segment)
        elif kind == _FIRST_APPLICATION_SEGMENT and segment.startswith(b"JFIF", 4):
            kept.append(_JFIF)
    return b"".join([*kept, b"\xff\xd9"])


def _bare_png(data: bytes) -> bytes:
    kept = [_PNG_SIGNATURE]
    start = len(_PNG_SIGNATURE)
    while (kind := data[start + 4 : start + 8]) not in (b"IEND", b""):
        length = int.from_bytes(data[start : start + 4])
        end = start + length + 12  # the length itself, the kind and the checksum take 4 each
        if kind in (b"IHDR", b"IDAT"):
            kept.append(data[start:end])
        start = end
    return b"".join([*kept, _PNG_END])
