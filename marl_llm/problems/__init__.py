"""Loads a user's problems from files and data sets, and splits them by content."""

from marl_llm.problems.fields import (
    Fields,
    Row,
    decode_cell,
    holds_picture,
    image_key,
    is_missing,
    spread,
    undamaged,
)
from marl_llm.problems.loading import load_problems, load_text_problems
from marl_llm.problems.sources import Source
from marl_llm.problems.splitting import Problems
from marl_llm.problems.tables import number_text
from marl_llm.problems.text import FileError, LineError, tolerated

__all__ = [
    "Fields",
    "FileError",
    "LineError",
    "Problems",
    "Row",
    "Source",
    "decode_cell",
    "holds_picture",
    "image_key",
    "is_missing",
    "load_problems",
    "load_text_problems",
    "number_text",
    "spread",
    "tolerated",
    "undamaged",
]
