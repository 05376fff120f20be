"""Reads a multiple-choice row: its options, the one that its answer names, and how they are shown.

An answer of 2 may be an index from 0, a number from 1, or an option's text. The reading that fits
the most rows of the file holds for all of them.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from marl_llm import derive_seed
from marl_llm.grading import boxed, gold_answer
from marl_llm.problems import FileError, Row, decode_cell, is_missing, tolerated
from marl_llm_envs.common.answer_rows import ANSWER_FIELDS

_LIST_FIELDS = (*("choices", "options", "answer_choices", "answer_options"), *("endings", "question.choices"))
_OPTION_COLUMN = re.compile(
    r"(?P<stem>|op|opt|option|choice|ending|sol|ans|answer|mc_answer)[ _-]?(?P<label>[a-j]|\d\d?)"
)
_SCORED_FIELDS = ("mc1_targets", "target_scores")
_RIGHT_FIELDS = ("correct answer", "correct_answer", "right_answer")
_WRONG_COLUMN = re.compile(r"(?:(?:incorrect|wrong)[ _]answer|distractor)(?:s|[ _]?\d)")
_LABEL_IN_TEXT = re.compile(r"(?<!\S)\(?([A-Z])[).:]")
_LABELLED = re.compile(r"\s*\(?([A-Za-z]) ?[).:]\s*(.*)", re.DOTALL)


@dataclass(frozen=True)
class Options:
    """A row's options, and what its layout says of how an answer names one."""

    texts: tuple[str, ...]
    labels: tuple[str, ...] = ()  # the file's own, if it has any
    first_number: int | None = None  # from which an answer counts them, if the layout shows that
    right: int | None = None  # the place of the right one, if the layout shows that
    may_be_variables: bool = False  # they are from columns named a, b, c


def read_options(row: Row) -> Options | None:
    """Returns the row's options, or None if it has none in a known layout."""
    options = _find_options(row)
    return None if options and tolerated("no prompt shows a row's options") else options


def _find_options(row: Row) -> Options | None:
    if "option_a" in row.mapped:
        return _in_columns([(name, row[name]) for name in row if name.startswith("option_")])
    is_reclor = isinstance(row.get("label"), int)  # elsewhere, `answers` are all right
    for name in (*_LIST_FIELDS, "answers") if is_reclor else _LIST_FIELDS:
        try:
            cell = row.lookup(name)
        except KeyError:
            continue
        if options := _in_one_cell(cell):
            return options
    return _scored(row) or _right_and_wrong(row) or _in_columns(list(row.items()))


def options_in(question: str) -> Options | None:
    """Returns the options that a question lists as `(A) ...`, `A) ...` or `A. ...`, or None."""
    _, *parts = _LABEL_IN_TEXT.split(question)
    letters = "".join(parts[::2])
    letters = letters[letters.rfind("A") :]  # a sentence of the question may end with a capital
    if not ascii_uppercase.startswith(letters) or len(letters) < 2:
        return None
    after_letters = parts[1::2][-len(letters) :]
    texts = _texts([text.strip().partition("\n")[0].rstrip(",;") for text in after_letters])
    return Options(texts) if len(texts) == len(letters) and all(texts) else None


def with_options(question: str, texts: Sequence[str]) -> str:
    """Returns the question with its lettered options, unless it lists them so already."""
    lettered = list(zip(ascii_uppercase, texts, strict=False))
    patterns = (rf"\b{letter}[).:]\s*{re.escape(text)}" for letter, text in lettered)
    has_texts = all(text in question for text in texts)
    if has_texts and all(re.search(pattern, question) for pattern in patterns):
        return question
    return "\n".join([question, *(f"{letter}) {text}" for letter, text in lettered)])


def _in_one_cell(cell: Any) -> Options | None:
    value = _unpacked(cell)
    if isinstance(value, Mapping):
        fields = Row.of(value)
        if isinstance(fields.get("text"), list):  # ARC's columns
            return _labelled(fields.get("label") or ascii_uppercase, fields["text"])
        labels = sorted(value, key=lambda label: (len(str(label)), str(label)))
        if all(re.fullmatch(r"\(?(?:[A-Za-z]|\d\d?)\)?", str(label)) for label in labels):
            return _labelled(labels, [value[label] for label in labels])
    if not isinstance(value, list) or len(value) < 2:
        return None
    if all(isinstance(entry, Mapping) for entry in value):
        entries = list(map(Row.of, value))
        labels = [entry.get("label", entry.get("key")) for entry in entries]
        cells = [entry.get("text", entry.get("value")) for entry in entries]
        return _labelled(labels if all(labels) else ascii_uppercase, cells)
    texts = _texts(value)
    matches = list(filter(None, map(_LABELLED.fullmatch, texts)))
    if "".join(match[1] for match in matches).upper() == ascii_uppercase[: len(texts)]:
        texts = tuple(match[2] for match in matches)
    return Options(texts, first_number=0) if texts else None


def _unpacked(cell: Any) -> Any:
    """Decodes options that are stored as text: as JSON, as NumPy prints them, or with labels."""
    if not isinstance(cell, str):
        return cell
    # NumPy's form has no commas, so Python would join the strings.
    if re.fullmatch(r"""\[(?:(?:'[^']*'|"[^"]*")\s*)+\]""", cell.strip()):
        return [quoted[1:-1] for quoted in re.findall(r"""'[^']*'|"[^"]*\"""", cell)]
    if (value := decode_cell(cell)) is not cell:
        return value
    first, *parts = re.split(r"(?:^|[\s,;|]+)\(?([A-Ja-j]) ?[).:] ", cell.strip())
    labels = "".join(parts[::2]).upper()
    return parts[1::2] if not first and ascii_uppercase.startswith(labels) else cell


def _labelled(labels: Sequence[Any], cells: Sequence[Any]) -> Options | None:
    texts = _texts(cells)
    bare_labels = tuple(str(label).strip("() ").upper() for label in labels[: len(texts)])
    return Options(texts, bare_labels, first_number=0) if texts else None


def _right_and_wrong(row: Row) -> Options | None:
    """GPQA's and SciQ's layout."""
    right = next((row[name] for name in _RIGHT_FIELDS if name in row), None)
    cells = [
        _unpacked(row[name]) if name[-1] == "s" else [row[name]]
        for name in row
        if _WRONG_COLUMN.fullmatch(name)
    ]
    wrong = [text for cell in cells if isinstance(cell, list) for text in cell]
    return None if right is None else _shuffled(row, right, wrong)


def _scored(row: Row) -> Options | None:
    """TruthfulQA's and BIG-bench's layouts, which give each option a score."""
    scores = next((decode_cell(row[name]) for name in _SCORED_FIELDS if name in row), None)
    if "multiple_choice_scores" in row:
        targets = row.get("multiple_choice_targets")
        scores = {"choices": targets, "labels": row["multiple_choice_scores"]}
    if not isinstance(scores, Mapping):
        return None
    if scores.keys() == {"choices", "labels"}:
        choices, labels = decode_cell(scores["choices"]), decode_cell(scores["labels"])
        scores = dict(zip(choices, labels, strict=True))
    right = [text for text, score in scores.items() if score == 1]
    if len(right) > 1:
        raise ValueError("several options are right, and a reply can pick only one.")
    wrong = [text for text, score in scores.items() if score not in (1, None) and text]
    return _shuffled(row, right[0], wrong) if right else None


def _shuffled(row: Row, right: Any, wrong: Sequence[Any]) -> Options | None:
    """Returns the options in an order that is fixed by their texts, and gives nothing away."""
    if not (texts := _texts([right, *wrong])):
        return None
    shuffled = tuple(sorted(texts, key=lambda text: derive_seed(str(row.get("question")), text)))
    return Options(shuffled, right=shuffled.index(texts[0]))


def _in_columns(columns: Sequence[tuple[str, Any]]) -> Options | None:
    """Options in columns such as `A` to `D`, `option_a`, `opa` or `choice1`."""
    by_stem: dict[str, dict[str, Any]] = {}
    for name, cell in columns:
        if column := _OPTION_COLUMN.fullmatch(name):
            by_stem.setdefault(column["stem"], {})[column["label"].upper()] = cell
    for stem, cells in sorted(by_stem.items(), reverse=True):  # bare letters last
        for first in None, 0, 1:
            labels = list(ascii_uppercase[: len(cells)])
            if first is not None:
                labels = [str(first + place) for place in range(len(labels))]
            texts = _texts([cells[label] for label in labels]) if set(cells) == set(labels) else ()
            if texts:
                return Options(texts, first_number=first, may_be_variables=not stem)
    return None


def _texts(cells: Sequence[Any]) -> tuple[str, ...]:
    """The options as text, without the empty ones at the end. Empty unless there are 2 to 26."""
    if any(isinstance(cell, list | Mapping) for cell in cells):
        return ()
    texts = [str(cell).strip() if isinstance(cell, str) or not is_missing(cell) else "" for cell in cells]
    while texts and not texts[-1]:
        texts.pop()
    return tuple(texts) if 2 <= len(texts) <= len(ascii_uppercase) else ()


ASK_FOR_LETTER = "Answer with the letter of the right option."
# Each reading has a field of its own, with which a file settles a doubt.
_READINGS = ("answer_letter", "answer_text", "answer_index", "answer_number")
_LETTER, _TEXT, _FROM_0, _FROM_1 = _READINGS
_KEY_FIELDS = ("answer_idx", "answerkey", "answer_key", "correct_option", "cop")
_OTHER_FIELDS = (*("correct", "correct_answer", "correct answer"), *("label", "gold", "correct_answer_num"))


@dataclass(frozen=True)
class MultipleChoice:
    """A question's options, and the letters of the right one and of any that equal it."""

    options: tuple[str, ...]
    letters: tuple[str, ...]

    def after(self, question: str) -> str:
        """Returns the question with its options and, if they are new, the request for a letter."""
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
    """Returns the options that the question itself lists, if `answer` names one of them."""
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
            f"'{name}' is {answer!r:.60}, and a reply can pick only one option. For questions "
            "with several right options, take the environment workflow with a grader of your own."
        )
    if not readings:
        raise ValueError(
            f"'{name}' is {answer!r:.60}, which names none of the {len(options.texts)} options. "
            "If they are no options, drop their column: {path: FILE, ignore: [COLUMN]}."
        )
    if name in readings:
        return places[name]
    if options.first_number is not None:
        usual, unusual = (_FROM_1, _FROM_0) if options.first_number else (_FROM_0, _FROM_1)
        if usual in readings and isinstance(answer, int):
            return places[usual]
        readings = [reading for reading in readings if reading != unusual] or readings
    if len({places[reading] for reading in readings}) > 1:
        meant = {reading: options.texts[places[reading]] for reading in readings}
        ways = " or ".join(f"{{{way}: {name}}} for {text!r:.40}" for way, text in meant.items())
        raise FileError(f"the answer {answer!r:.40} is ambiguous. Give `fields` as {ways}.")
    return places[readings[0]]


def _count_fits(rows: Sequence[Row]) -> tuple[Counter[str], int]:
    """Counts the rows that each reading fits, and all rows that have options and an answer."""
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
    # What `fields` names comes first.
    for name in sorted(names, key=lambda name: name not in row.mapped):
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
        for reading, place in numbered.items():
            if 0 <= place < len(texts):
                places[reading] = place
    return places
