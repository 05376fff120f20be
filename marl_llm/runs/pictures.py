"""A run's `pictures/` folder, which holds each picture once, under the digest of its pixels."""

import re
from collections.abc import Iterable
from pathlib import Path

from marl_llm.env.pictures import picture_of
from marl_llm.errors import InputError
from marl_llm.types import Picture
from marl_llm.utils.files import write_atomically

_SUFFIXES = ("png", "jpeg")


def store_pictures(run: Path, pictures: Iterable[Picture]) -> None:
    """Writes those of `pictures` that the folder of the `run` lacks."""
    for picture in set(pictures):
        if not _stored(run, picture.digest):
            write_atomically(run / "pictures" / f"{picture.digest}.{picture.format}", picture.data)


def read_picture(run: Path, digest: str) -> Picture:
    """Returns a stored picture. Raises InputError if it is missing or damaged."""
    if not (path := _stored(run, digest)):
        raise InputError(f"{run / 'pictures'} has no picture {digest!r:.60}.")
    return picture_of(path)


def _stored(run: Path, digest: str) -> Path | None:
    paths = (run / "pictures" / f"{digest}.{suffix}" for suffix in _SUFFIXES)
    return next(filter(Path.is_file, paths), None) if re.fullmatch("[0-9a-f]{32}", str(digest)) else None
