"""Finds the picture files that a problem file names, whichever environment reads it."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from marl_llm.config.paths import Reference
from marl_llm.env.splits import SPLITS
from marl_llm.errors import InputError
from marl_llm.problems import Row, decode_cell, load_problems
from marl_llm.problems.images import image_sources
from marl_llm.problems.text import MAX_BYTES

_PICTURE = re.compile(r"\.(png|jpe?g|gif|bmp|webp|tiff?)\b", re.IGNORECASE)
_TABLE = re.compile(r".*\.(jsonl?|ndjson|csv|tsv|parquet)(\.gz)?", re.IGNORECASE)
_PROBLEM_FIELDS = ("question", "problem", "answer", "solution")


def is_picture(name: str) -> bool:
    return bool(_PICTURE.fullmatch(os.path.splitext(name.strip())[1]))


def may_name_pictures(name: str) -> bool:
    """A quick look at a file's bytes, which spares most problem files a second reading as rows."""
    if name.lower().endswith((".gz", ".parquet")) or not _is_table(name):
        return _is_table(name)
    text = Path(name).read_bytes().replace(b"\0", b"").lower()  # UTF-16 has a zero in each ASCII character
    return bool(re.search(_PICTURE.pattern.encode(), text))


def table_rows(reference: Reference) -> list[Row]:
    """Returns the rows of the file that `reference` names. Empty if it is no table that we can read."""
    if not _is_table(reference.value):
        return []
    has_options = reference.kind == "data" and reference.slot == "path"
    try:
        # A constant content saves the work of splitting.
        rows = load_problems(reference.holder if has_options else reference.value, content=_same)
    except InputError:
        return []
    return [row for split in SPLITS for row in rows.split(split)]


def has_problems(rows: Sequence[Row]) -> bool:
    """Whether `rows` are questions, and not, say, a log that the environment writes."""
    return any(name in row for row in rows[:1] for name in _PROBLEM_FIELDS)


def pictures_in(rows: Sequence[Row]) -> list[Path]:
    """Returns the picture files that `rows` name, in order."""
    paths: set[Path] = set()
    for row in rows:
        for name in _picture_names(row):
            for folder in (row.folder, Path.cwd()):  # a program opens a path from the working folder
                with contextlib.suppress(ValueError):  # it is not there
                    paths.update(source for source in image_sources(name, folder) if isinstance(source, Path))
                    break
    return sorted(paths)


def _is_table(name: str) -> bool:
    """Whether `name` is a file that the reader of problems would take."""
    is_readable = os.path.isfile(name) and os.access(name, os.R_OK)
    return bool(_TABLE.fullmatch(name)) and is_readable and os.path.getsize(name) <= MAX_BYTES


def _same(row: Row) -> str:
    return ""


def _picture_names(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        if not _PICTURE.search(value):
            return
        value = decode_cell(value)
    if isinstance(value, str) and is_picture(value):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _picture_names(item)
