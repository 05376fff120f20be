"""Tells what a cell holds: a mark for a missing value, text that JSON has damaged, or pictures.

A picture is a path beside the problem file, a `data:` URL, or bytes as data sets hold them.
"""

import math
import os
import re
from collections.abc import Mapping
from hashlib import blake2b
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from marl_llm.env.pictures import MAX_BYTES, bytes_of_data_url

_MISSING = re.compile(
    # Errors such as #DIV/0! and #NAME?, in any language. Only "not available" ends in a letter.
    r"#[¡¿]?(?:[^\W\d_a-z]|[/_.0])+[!?]|#(?:N/A|N/A N/A|NA|NV|N/D|N/B|Н/Д|GETTING_DATA)|#{3,}|Err:5\d\d"  # noqa: RUF001
    # The usual marks for an empty cell. "None" and "Na" are too often real answers.
    r"|NaN|nan|NULL|N/A|n/a|<NA>|\\N|"
)
# In JSON, the backslash of \frac or \times must be doubled, or it makes a control character.
_DAMAGED = re.compile(
    r"\f(?:rac|orall)|\x08(?:oxed|egin|eta|inom|ar|mod)|\r(?:ight|ho\b)"
    r"|\t(?:imes\b|heta\b|riangle\b|frac\b|ext(?:bf)?\{|an(?=[\\(^{]))"
)


def is_missing(cell: object) -> bool:
    """Returns whether a cell is empty, or holds a mark such as `#N/A`, `#DIV/0!` or `NULL`.

    Args:
        cell: a value of a `Row`.
    """
    if isinstance(cell, str):
        return bool(_MISSING.fullmatch(cell.strip()))
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def undamaged(text: str) -> str:
    """Returns `text`, unless JSON took the backslash of a LaTeX command in it for an escape.

    Args:
        text: a question or an answer.

    Raises:
        ValueError: it is damaged.
    """
    if damage := _DAMAGED.search(text):
        raise ValueError(
            f"{damage[0]!r} has become a control character. In JSON, write each backslash twice."
        )
    return text


_SOURCE_KEYS = ("bytes", "image", "image_url", "path", "url", "src")  # of data sets, verl and chats
_BASE64_STARTS = ("/9j/4", "/9j/2", "/9j/7", "iVBORw0KGgo")  # of JPEG and PNG files
_PICTURE_BYTES = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP|BM|II\*\0|MM\0\*", re.DOTALL)
# A path of a few words at most, and not a sentence that ends in a file's name.
_PICTURE_NAME = re.compile(
    r"(?i)(?=.{5,1000}$)(?:\S+ ){0,4}\S+\.(?:png|jpe?g|webp|gif|bmp|tiff?|heic|avif|svg)(?:\?\S*)?"
)


def image_sources(cell: Any, folder: Path) -> list[Path | bytes]:
    """Returns each picture in `cell` as a path or bytes. Raises ValueError if one is missing."""
    cells = cell if isinstance(cell, list | tuple) else [cell]
    return [_source(picture, folder) for picture in cells if not is_missing(picture)]


def image_key(source: Path | bytes) -> str:
    """Returns a digest of a picture's file, which tells problems with equal text apart.

    Args:
        source: from `Row.images`.
    """
    if isinstance(source, Path):
        with source.open("rb") as file:
            source = file.read(MAX_BYTES)
    return blake2b(source, digest_size=16).hexdigest()


def holds_picture(cell: Any) -> bool:
    """Returns whether a cell holds a picture's file name, `data:` URL or bytes, however nested.

    Args:
        cell: a value of a `Row`.
    """
    if isinstance(cell, bytes):
        return bool(_PICTURE_BYTES.match(cell))
    if isinstance(cell, str):
        is_encoded = cell.startswith(("data:image/", *_BASE64_STARTS))
        return is_encoded or bool(_PICTURE_NAME.fullmatch(cell))
    if isinstance(cell, Mapping):
        cell = list(cell.values())
    return isinstance(cell, list | tuple) and any(map(holds_picture, cell))


def _source(cell: Any, folder: Path) -> Path | bytes:
    if isinstance(cell, Mapping):
        for key in _SOURCE_KEYS:
            if cell.get(key):
                return _source(cell[key], folder)
    if isinstance(cell, bytes):
        return cell
    if not isinstance(cell, str) or cell.startswith(("http://", "https://")):
        raise ValueError(f"a picture must be a path, a data: URL or bytes, not {cell!r:.80}.")
    if cell.startswith(("data:", *_BASE64_STARTS)):
        try:
            return bytes_of_data_url(cell)
        except ValueError as error:
            raise ValueError(f"a picture's base64 is damaged: {error}.") from None
    if cell.startswith("file://"):
        cell = unquote(cell.removeprefix("file://"))
    name = cell.strip().replace("\\", "/")  # it may have been written on Windows
    path = folder / os.path.expanduser(name)
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        raise ValueError(
            f"the picture {str(path)!r:.200} is missing. Give paths from the problem file's folder."
        )
    return path
