"""Reads a multiple-choice row: which option its answer names, and how the options are shown.

An answer of 2 may be an index from 0, a number from 1, or an option's text. The reading that fits the most
rows of the file holds for all of them.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from marl_llm.grading import boxed, gold_answer
from marl_llm.problems import FileError, Row, is_missing, tolerated
from marl_llm_envs.common.answer_rows import ANSWER_FIELDS
from marl_llm_envs.common.option_rows import Options, options_in, read_options, with_options

ASK_FOR_LETTER = "Answer with the letter of the right option."
# Each reading has a field of its own, with which a file settles a doubt.
_LETTER, _TEXT, _FROM_0, _FROM_1 = _READINGS = "answer_letter", "answer_text", "answer_index", "answer_number"
_KEY_FIELDS = ("answer_idx", "answerkey", "answer_key", "correct_option", "cop")
_OTHER_FIELDS = ("correct", "correct_answer", "correct answer", "label", "gold", "correct_answer_num")


@dataclass(frozen=True)
class MultipleChoice:
    """The options of a question, and the letters of the right one. Equal options are equally right."""

    options: tuple[str, ...]
    letters: tuple[str, ...]

    def after(self, question: str) -> str:
        """Returns the question with its options, and with the request for a letter if those were added."""
        text = with_options(question, self.options)
        return text if text == question else f"{text}\n{ASK_FOR_LETTER}"


def read_multiple_choice(row: Row) -> MultipleChoice | None:
    """Returns a row's options with the right one, or None if it has no options."""
    if not (options := read_options(row)):
        return None
    right = options.right
    if right is None:
        fits, rows = row.across_file(_count_fits)
        if options.may_be_variables and not _are_options(options, fits, rows):
            return None
        right = _right_place(row, options, fits)
    if not all(options.texts):
        raise ValueError("an option is empty.")
    return _with_right(options, right)


def listed_choice(question: str, answer: str) -> MultipleChoice | None:
    """Returns the options that the question itself lists, if `answer` is the letter or the text of one."""
    if not (options := options_in(question)):
        return None
    places = _places(answer, options)
    right = places.get(_LETTER, places.get(_TEXT))
    if right is None or tolerated("the options that a question lists are plain text"):
        return None
    return _with_right(options, right)


def _with_right(options: Options, right: int) -> MultipleChoice:
    lettered = zip(ascii_uppercase, options.texts, strict=False)
    letters = [letter for letter, text in lettered if text == options.texts[right]]
    return MultipleChoice(options.texts, tuple(dict.fromkeys([ascii_uppercase[right], *letters])))


def _are_options(options: Options, fits: Counter[str], rows: int) -> bool:
    """Whether columns named a, b, c hold options, and not the numbers of a sum."""
    has_words = not all(re.fullmatch(r"[-+\d.,]*", text) for text in options.texts)
    readings = _READINGS if has_words or len(options.texts) > 3 else (_LETTER,)
    return any(2 * fits[reading] > rows for reading in readings)


def _right_place(row: Row, options: Options, fits: Counter[str]) -> int:
    name, answer = _answer_field(row)
    places = _places(answer, options)
    if name in row.mapped and name in _READINGS:  # the user has said which reading holds
        places = {name: places[name]} if name in places else {}
        fits = Counter([name])
    most = max(fits.values(), default=0)
    readings = [reading for reading in places if fits[reading] == most]
    # A file may name some options by letter and others by text. It never counts them in two ways.
    readings = readings or [reading for reading in places if reading in (_LETTER, _TEXT)]
    if not readings and re.fullmatch(r"\W*[A-J](?:\W*[A-J])+\W*", str(answer)):
        raise ValueError(
            f"'{name}' is {answer!r:.60}, and a reply can pick only one option. For questions with several "
            "right options, take the environment workflow with a grader of your own."
        )
    if not readings:
        raise ValueError(
            f"'{name}' is {answer!r:.60}, which names none of the {len(options.texts)} options. If they "
            "are no options, drop their column: {path: FILE, ignore: [COLUMN]}."
        )
    if name in readings:
        return places[name]
    if options.first_number is not None:
        usual, unusual = (_FROM_1, _FROM_0) if options.first_number else (_FROM_0, _FROM_1)
        if usual in readings and isinstance(answer, int):
            return places[usual]
        readings = [reading for reading in readings if reading != unusual] or readings
    if len({places[reading] for reading in readings}) > 1:
        ways = [f"{{{reading}: {name}}} for {options.texts[places[reading]]!r:.40}" for reading in readings]
        raise FileError(f"the answer {answer!r:.40} is ambiguous. Give `fields` as {' or '.join(ways)}.")
    return places[readings[0]]


def _count_fits(rows: Sequence[Row]) -> tuple[Counter[str], int]:
    """The number of rows that each reading fits, and of all rows that have options and an answer."""
    fits: Counter[str] = Counter()
    total = 0
    for row in rows:
        try:
            if options := read_options(row):
                fits.update(_places(_answer_field(row)[1], options).keys())
                total += 1
        except (KeyError, ValueError, TypeError):  # the row is named when it is parsed
            continue
    return fits, total


def _answer_field(row: Row) -> tuple[str, Any]:
    names = (*_READINGS, *_KEY_FIELDS, *ANSWER_FIELDS, *_OTHER_FIELDS)
    if isinstance(row.get("label"), int):  # then `answers` are the options
        names = tuple(name for name in names if name != "answers")
    empty = []
    for name in sorted(names, key=lambda name: name not in row.mapped):  # what `fields` names comes first
        try:
            answer = row.lookup(name)
        except KeyError:
            continue
        if isinstance(answer, list) and len(answer) == 1:
            (answer,) = answer
        if isinstance(answer, float) and answer.is_integer():
            answer = int(answer)
        if isinstance(answer, str) and ("####" in answer or boxed(answer)):
            answer = gold_answer(answer)
        if isinstance(answer, str) or not is_missing(answer):
            return name, answer
        empty.append(name)
    if empty:
        raise ValueError(f"'{empty[0]}' is empty.")
    raise KeyError(ANSWER_FIELDS[0])


def _places(answer: Any, options: Options) -> dict[str, int]:
    """The place of the option that `answer` names, by each reading that fits it."""
    text = " ".join(str(answer).split())
    texts = [" ".join(option.split()) for option in options.texts]
    folded = [option.casefold() for option in texts]
    places = {}
    if text and text.casefold() in folded:
        places[_TEXT] = texts.index(text) if text in texts else folded.index(text.casefold())
    if label := re.fullmatch(r"(?i)(?:(?:option|choice)[ _]?)?\(?(\w\w?)(?:[).:](.*))?", text):
        for labels in list(ascii_uppercase[: len(texts)]), list(options.labels):
            if label[1].upper() in labels:
                place = labels.index(label[1].upper())
                if (label[2] or "").strip().casefold() in ("", folded[place]):
                    places[_LETTER] = place
    if re.fullmatch(r"\d\d?", text) and text not in options.labels:
        numbered = {_FROM_0: int(text), _FROM_1: int(text) - 1}
        places |= {reading: place for reading, place in numbered.items() if 0 <= place < len(texts)}
    return places
