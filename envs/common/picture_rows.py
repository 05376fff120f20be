"""Finds a row's pictures, and puts each at its mark in the question."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from marl_llm.problems import FileError, Row, decode_cell, holds_picture, tolerated

Pictures = tuple[Path | bytes, ...]
MARK = "<image>"
PART_TYPES = ("image", "image_url", "input_image")

_MARK = re.compile(r"<image[ _]?(\d{1,2})?>")
# Not `solution_image` and its kin, which would give the answer away.
_COLUMN = re.compile(
    r"(?:decoded_|question_|problem_|input_)?(?:image|img|picture|photo|figure|diagram)s?"
    r"(?:[ _]?(?P<number>\d+)|[ _](?:path|file|name|filename|url|bytes|base64)s?)?|file_name"
)
_CHAT_FIELDS = ("question", "problem", "prompt", "messages")


def read_pictures(row: Row) -> Pictures:
    """Returns the pictures of a row's question, from its chat and from columns such as `image`."""
    columns = _picture_columns(row)
    if columns and "images" not in row.mapped and tolerated("no prompt shows a row's pictures"):
        return ()
    listed = [image for name in columns for image in row.images(name)]
    chat = decode_cell(next((row[name] for name in _CHAT_FIELDS if name in row), None))
    in_chat: list[Path | bytes] = []
    for part in _picture_parts(chat):
        if any(value for key, value in part.items() if key != "type"):
            cell = Row(part=part)
            cell.folder = row.folder
            in_chat += cell.images("part")
        elif listed:
            in_chat.append(listed.pop(0))
    return (*in_chat, *(image for image in listed if image not in in_chat))


def refuse_pictures(pictures: Pictures) -> None:
    """For an environment that shows no pictures, and would ask without them."""
    if pictures:
        raise FileError(
            "the row has a picture, and this environment shows none. Take the environment "
            "workflow or math, or drop the column: {path: FILE, ignore: [COLUMN]}."
        )


def check_marks(question: str, pictures: Pictures) -> None:
    """Raises ValueError if the question marks the place of a picture that the row lacks."""
    marks = list(_MARK.finditer(question))
    numbered = {mark[1] for mark in marks if mark[1]}
    wanted = len(numbered) + len([mark for mark in marks if not mark[1]])
    # Within a line, and with no picture in the row, `<image>` is just a word.
    is_mark = pictures or numbered or re.search(r"(?m)^<image>|<image>$", question)
    if wanted > len(pictures) and is_mark and not tolerated("a marked picture may be missing"):
        raise ValueError(
            f"the question marks {wanted} pictures, and the row has {len(pictures)}. "
            "Name their column: fields: {images: COLUMN}."
        )


def illustrated(before: str, question: str, after: str, pictures: Sequence[Path | bytes]) -> Any:
    """Returns a message's content: three texts joined, with pictures at the question's marks.

    `<image>` takes the next picture, and `<image 2>` the second. Those without a mark come first.
    """
    if not pictures:
        return before + question + after
    first = 0 if re.search(r"<image[ _]?0>", question) else 1
    unplaced = list(range(len(pictures)))
    pieces: list[str | int] = []  # texts, and the places of pictures in their list
    end = 0
    for mark in _MARK.finditer(question):
        place = int(mark[1]) - first if mark[1] else next(iter(unplaced), -1)
        if place in unplaced:
            unplaced.remove(place)
            pieces += [question[end : mark.start()], place]
            end = mark.end()
    parts: list[dict[str, Any]] = []
    for piece in [before, *unplaced, *pieces, question[end:] + after]:
        if isinstance(piece, int):
            parts.append({"type": "image", "image": pictures[piece]})
        elif piece.strip():
            parts.append({"type": "text", "text": piece.strip()})
    return parts


def _picture_columns(row: Row) -> list[str]:
    if "images" in row.mapped:
        return ["images"]
    matches = filter(None, map(_COLUMN.fullmatch, row))
    numbers = {match[0]: match["number"] for match in matches}  # by column
    columns = [name for name in numbers if holds_picture(decode_cell(row[name]))]
    numbered = [name for name in columns if numbers[name]]
    if numbered:
        return sorted(numbered, key=lambda name: int(numbers[name]))
    # A data set may hold a picture both as a path that leads nowhere and as bytes.
    embedded = [name for name in columns if isinstance(row[name], bytes | dict)]
    return embedded or columns


def _picture_parts(chat: Any) -> list[dict[str, Any]]:
    turns = [turn for turn in chat if isinstance(turn, dict)] if isinstance(chat, list) else []
    asked = [turn.get("content") for turn in turns if turn.get("role") != "assistant"]
    parts = [part for content in asked if isinstance(content, list) for part in content]
    return [part for part in parts if isinstance(part, dict) and part.get("type") in PART_TYPES]
