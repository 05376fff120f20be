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
            "the row has a picture, and this environment shows none. Take the environment workflow or math, "
            "or drop the column: {path: FILE, ignore: [COLUMN]}."
        )


def check_marks(question: str, pictures: Pictures) -> None:
    """Raises ValueError if the question marks the place of a picture that the row lacks."""
    marks = list(_MARK.finditer(question))
    numbered = {mark[1] for mark in marks if mark[1]}
    wanted = len(numbered) + sum(not mark[1] for mark in marks)
    only_mentions = not pictures and not numbered and not re.search(r"(?m)^<image>|<image>$", question)
    if wanted > len(pictures) and not only_mentions and not tolerated("a marked picture may be missing"):
        raise ValueError(
            f"the question marks {wanted} pictures, and the row has {len(pictures)}. "
            "Name their column: fields: {images: COLUMN}."
        )


def illustrated(before: str, question: str, after: str, pictures: Sequence[Path | bytes]) -> Any:
    """Returns a message's content: three texts joined, with the pictures at the marks of the second.

    `<image>` takes the next picture, and `<image 2>` the second. Those without a mark lead the question.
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
    pieces = [before, *unplaced, *pieces, question[end:] + after]
    return [
        {"type": "image", "image": pictures[piece]} if isinstance(piece, int) else _text_part(piece)
        for piece in pieces
        if isinstance(piece, int) or piece.strip()
    ]


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text.strip()}


def _picture_columns(row: Row) -> list[str]:
    if "images" in row.mapped:
        return ["images"]
    columns = [found for name in row if (found := _COLUMN.fullmatch(name))]
    columns = [found for found in columns if holds_picture(decode_cell(row[found[0]]))]
    if numbered := [found for found in columns if found["number"]]:
        return [found[0] for found in sorted(numbered, key=lambda found: int(found["number"]))]
    # A data set may hold a picture both as a path that leads nowhere and as bytes.
    embedded = [found[0] for found in columns if isinstance(row[found[0]], bytes | dict)]
    return embedded or [found[0] for found in columns]


def _picture_parts(chat: Any) -> list[dict[str, Any]]:
    turns = [turn for turn in chat if isinstance(turn, dict)] if isinstance(chat, list) else []
    asked = [turn.get("content") for turn in turns if turn.get("role") != "assistant"]
    parts = [part for content in asked if isinstance(content, list) for part in content]
    return [part for part in parts if isinstance(part, dict) and part.get("type") in PART_TYPES]
