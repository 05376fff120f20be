"""Reads the pictures of chat messages, within limits, and names each by its pixels."""

import base64
import io
import os
import warnings
import weakref
from collections.abc import Iterator, Mapping
from functools import lru_cache
from hashlib import blake2b
from typing import TYPE_CHECKING, Any

import numpy as np

from marl_llm.errors import InputError
from marl_llm.types import Picture, Prompt

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 50_000_000
MAX_BYTES = 64 * 2**20
PARTS = """Give parts as {"type": "text", "text": ...} or {"type": "image", "image": ...}."""
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # not those that Pillow reads with another program
_ORIENTATION = 0x0112  # EXIF's tag
_known: "weakref.WeakValueDictionary[str, Picture]" = weakref.WeakValueDictionary()


class BadPicture(InputError):
    """A picture that is missing, damaged or too large. In an observation it costs that episode alone."""


def load_image(source: Any) -> "Image":
    """Returns a picture as a model sees it: a Pillow image in RGB, upright, with white behind transparency.

    Args:
        source: a Pillow image, an array of bytes, a path, a file's bytes, a `data:` URL, or a data set's
            `{"bytes": ..., "path": ...}`. Nothing is downloaded.

    Raises:
        InputError: it cannot be read, or has more than 50 million pixels or 64 MiB.
    """
    return picture_of(source).open()


def picture_of(source: Any) -> Picture:
    """`load_image`, as the value that is passed around."""
    from PIL import Image

    if isinstance(source, Mapping):
        source = source.get("bytes") or source.get("path") or source.get("url")
    if isinstance(source, Picture):
        return source
    try:
        if isinstance(source, str) and source.startswith("data:"):
            return _decoded(base64.b64decode(source.partition(",")[2]))
        if isinstance(source, str) and source.startswith(("http://", "https://")):
            raise ValueError("pictures are not downloaded. Give a file, or a data: URL")
        if isinstance(source, str | os.PathLike):
            status = os.stat(path := os.path.abspath(os.path.expanduser(source)))
            return _read(path, status.st_mtime_ns, status.st_size)
        if isinstance(source, bytes | bytearray):
            return _decoded(bytes(source))
        if isinstance(source, np.ndarray | Image.Image):
            return _encoded(Image.fromarray(source) if isinstance(source, np.ndarray) else source)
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


def with_pictures(content: Any) -> Any:
    """Returns a message's `content` with each image part as `{"type": "image", "image": Picture}`."""
    if not isinstance(content, list | tuple):
        return content
    return [
        {"type": "image", "image": picture_of(_source_in(part))}
        if isinstance(part, Mapping) and part.get("type") in ("image", "image_url")
        else part
        for part in content
    ]


def pictures_in(prompt: Prompt) -> Iterator[Picture]:
    """Yields the pictures of a checked `prompt`, in order."""
    for message in () if isinstance(prompt, str) else prompt:
        for part in message["content"] if isinstance(message["content"], list) else ():
            if isinstance(part, Mapping) and isinstance(part.get("image"), Picture):
                yield part["image"]


def text_with_labels(content: Any) -> str:
    """Returns a message's `content` for a person, with a label in each picture's place."""
    if not isinstance(content, list):
        return str(content)
    parts = (
        part.get("text", part.get("image", part)) if isinstance(part, Mapping) else part for part in content
    )
    return "".join(map(str, parts))


def texts_of(prompt: Prompt) -> list[str]:
    """Returns the text of each message of `prompt`, with a label in each picture's place."""
    return [prompt] if isinstance(prompt, str) else [text_with_labels(each["content"]) for each in prompt]


def _source_in(part: Mapping[str, Any]) -> Any:
    return next(
        (part[key] for key in ("image", "image_url", "path", "url") if part.get(key) is not None), None
    )


@lru_cache(maxsize=64)
def _read(path: str, modified: int, size: int) -> Picture:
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
    return _encoded(image, data if image.format in ("PNG", "JPEG") else None)


def _encoded(image: "Image", data: bytes | None = None) -> Picture:
    """`data` is the image's own file, which is kept if every reader would get the same pixels from it."""
    from PIL import Image, ImageOps

    width, height = image.size
    if not 0 < width * height <= MAX_PIXELS:
        raise ValueError(f"it has {width} x {height} pixels, and the limit is {MAX_PIXELS:,}")
    if image.getexif().get(_ORIENTATION, 1) != 1:
        image, data = ImageOps.exif_transpose(image), None
    if image.mode.startswith("I;16"):  # converting would clip it to white
        image, data = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)), None
    if image.has_transparency_data:
        image, data = (
            Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")),
            None,
        )
    if image.mode != "RGB":
        image, data = image.convert("RGB"), None
    pixels = image.tobytes()
    digest = blake2b(pixels, digest_size=16, salt=b"%d" % image.width).hexdigest()
    if known := _known.get(digest):
        return known
    if data is None:
        bare = Image.frombytes("RGB", image.size, pixels)  # without a profile or other metadata
        bare.save(buffer := io.BytesIO(), "PNG", compress_level=1)
        data = buffer.getvalue()
    return known_picture(digest, data)
