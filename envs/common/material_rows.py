"""Finds the passages and pictures that a row's question is about, and puts them into it."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from marl_llm.problems import FileError, Row, decode_cell, holds_picture, is_missing, tolerated

_PASSAGE_NAME = re.compile(
    r"(?:\w+_)?(?:passage|story)|passages|contexts?|article|paragraphs?|narrative|premise"
    r"|scenario|dialogue|document|table|pre_text|post_text"
)
# Long texts under these names are worked answers, other wordings or remarks.
_NO_PASSAGE_NAME = re.compile(
    r"answer|solution|rationale|expl|^exp$|reason|think|thought|cot|step|analy|deriv|proof|hint"
    r"|lecture|fact|support|evidence|respon|output|completion|generat|predict|reference|rubric"
    r"|feedback|comment|note|question|problem|prompt|query|instruction|system|messages|ctx|code"
    r"|program|option|choice|ending|alias|target|distractor|source|meta"
)
# Even a short text under these names may be a passage, but it may also be a worked answer.
_UNCLEAR_NAMES = ("text", "content", "background", "setup", "documents", "sentences")
_SHORTEST_PASSAGE = 100  # bytes, so that a Chinese character counts about as much as a short word

Pictures = tuple[Path | bytes, ...]
MARK = "<image>"
PART_TYPES = ("image", "image_url", "input_image")

_MARK = re.compile(r"<image[ _]?(\d{1,2})?>")
# Not `solution_image` and its kin, which would give the answer away.
_PICTURE_COLUMN = re.compile(
    r"(?:decoded_|question_|problem_|input_)?(?:image|img|picture|photo|figure|diagram)s?"
    r"(?:[ _]?(?P<number>\d+)|[ _](?:path|file|name|filename|url|bytes|base64)s?)?|file_name"
)
_CHAT_FIELDS = ("question", "problem", "prompt", "messages")


def passages(row: Row) -> list[str]:
    """Returns the texts that a row's question is about."""
    if "passage" in row.mapped:
        names = ["passage"]
    else:
        names = [name for name in row if _PASSAGE_NAME.fullmatch(name)]
        if "text" in row and "question" in row and "options" in row:  # LogiQA 2's name for it
            names.append("text")
        if "lecture" in row and "hint" in row:  # ScienceQA's
            names.append("hint")
    texts = [text for name in names if (text := _as_text(decode_cell(row[name])))]
    return [] if texts and tolerated("no prompt shows a passage") else texts


def with_passages(row: Row, question: str) -> str:
    """Returns the question after those of the row's passages that it does not hold already."""
    missing = [text for text in passages(row) if text not in question]
    return "\n\n".join([*dict.fromkeys(missing), question])


def unread_passages(row: Row, question: str, answer: str) -> dict[str, str]:
    """Returns, by column, the texts that `question` lacks and that may be passages.

    Under an unknown name, that is prose which comes before the answer's column, or holds it.
    """
    unread = {}
    is_past_answer = False
    for name, cell in row.items():
        is_past_answer |= name in ("answer", "answers", "label", "target")
        if not _is_text(cell) or _NO_PASSAGE_NAME.search(name) or name in row.mapped:
            continue
        text = _as_text(decode_cell(cell))
        if all(line in question for line in text.splitlines()) or question in text:
            continue
        is_working = _holds(text[-len(answer) - 20 :], answer)  # which ends in the answer
        may_be_needed = not is_working and (not is_past_answer or _holds(text, answer))
        has_unclear_name = name in _UNCLEAR_NAMES and len(text.split()) > 2
        if has_unclear_name or (_is_prose(text) and may_be_needed):
            unread[name] = text
    return unread


def _is_text(cell: Any) -> bool:
    return all(isinstance(part, str) for part in (cell if isinstance(cell, list) else [cell]))


def _is_prose(text: str) -> bool:
    if len(text.encode(errors="replace")) < _SHORTEST_PASSAGE:
        return False
    return text.count(" ") >= 10 or not text.isascii()  # and no address or base64


def _holds(text: str, answer: str) -> bool:
    return bool(re.search(rf"(?<![a-z\d]){re.escape(answer)}(?![a-z\d])", text, re.IGNORECASE))


def _as_text(value: Any) -> str:
    """Returns a cell as lines. An object's flags are left out, since they may mark the answer."""
    if isinstance(value, Mapping):
        parts = [part for part in value.values() if isinstance(part, str | list | Mapping)]
        is_table = all(isinstance(part, list) for part in parts) and len(set(map(len, parts))) == 1
        if not is_table:
            return "\n".join(filter(None, map(_as_text, parts)))
        value = [list(line) for line in zip(*parts, strict=True)]
    if isinstance(value, list):
        return "\n".join(filter(None, map(_as_line, value)))
    return "" if is_missing(value) or isinstance(value, bool | bytes) else str(value).strip()


def _as_line(value: Any) -> str:
    """An entry of a list, such as a table's row, or a title with its sentences."""
    cells = map(_as_text, value if isinstance(value, list) else [value])
    return " | ".join(cells)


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
    matches = filter(None, map(_PICTURE_COLUMN.fullmatch, row))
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
