"""The pictures of a row: paths beside the problem file, `data:` URLs, or bytes as data sets hold them."""

import base64
import binascii
import os
from collections.abc import Mapping
from hashlib import blake2b
from pathlib import Path
from typing import Any

from marl_llm.env.pictures import MAX_BYTES


def image_sources(cell: Any, folder: Path) -> list[Path | bytes]:
    """Returns each picture in `cell` as a file's path or its bytes. Raises ValueError if one is missing."""
    cells = cell if isinstance(cell, list | tuple) else [] if cell in (None, "") else [cell]
    return [_source(own, folder) for own in cells]


def image_key(source: Path | bytes) -> str:
    """Returns a digest of a picture's file, which tells problems with equal text apart.

    Args:
        source: from `Row.images`.
    """
    if isinstance(source, Path):
        with source.open("rb") as file:
            source = file.read(MAX_BYTES)
    return blake2b(source, digest_size=16).hexdigest()


def _source(cell: Any, folder: Path) -> Path | bytes:
    if isinstance(cell, Mapping):
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, bytes):
        return cell
    if not isinstance(cell, str) or cell.startswith(("http://", "https://")):
        raise ValueError(f"a picture must be a path, a data: URL or bytes, not {cell!r:.80}.")
    if cell.startswith("data:"):
        try:
            return base64.b64decode(cell.partition(",")[2])
        except binascii.Error as error:
            raise ValueError(f"a picture's data: URL is damaged: {error}.") from None
    path = folder / os.path.expanduser(cell.strip().replace("\\", "/"))  # as Windows writes it, too
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        raise ValueError(
            f"the picture {str(path)!r:.200} is missing. Give paths from the problem file's folder."
        )
    return path
