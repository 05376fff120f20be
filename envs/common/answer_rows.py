"""Reads the answers that a row accepts. The first of them is the reference."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from marl_llm.grading import boxed, canonical_answer, gold_answer
from marl_llm.problems import FileError, Row, decode_cell, is_missing, number_text, tolerated, undamaged

_VERL = "reward_model.ground_truth"
_LIST_FIELDS = (_VERL, "answers", "golden_answers")
_SINGLE_FIELDS = ("answer", "final_answer", "target", "ground_truth", _VERL, "solution")
ANSWER_FIELDS = (*_SINGLE_FIELDS, "answers", "golden_answers")
_ALIAS_FIELDS = ("answer_aliases", "aliases", "golden_answers")
# The keys under which Search-R1, TriviaQA, SQuAD and VQA list answers.
_LISTING_KEYS = ("target", "value", "text", "aliases", "answer")
_REMARK_KEYS = ("answer_start", "answer_confidence", "answer_id")
_SAME_VERDICT = {"true": "yes", "false": "no"}
_NO_ANSWERS = ("proof", "notfound")  # as NuminaMath marks its rows without one


def math_answers(row: Row) -> list[str]:
    """Returns a row's accepted math answers. A list of different values is one answer in parts."""
    name, answer = _answer_field(row)
    is_list_of_alternatives = name == "answers" and _may_be_alternatives(_alternatives(answer))
    if isinstance(answer, Mapping) or name == "golden_answers" or is_list_of_alternatives:
        given = _alternatives(answer)
    elif isinstance(answer, list) and answer:
        parts = [_math_answer(part) for part in answer]
        are_distinct = len(set(parts)) == len(parts)
        are_spellings = are_distinct and len(set(map(canonical_answer, parts))) == 1
        given = [*parts, ", ".join(parts)] if are_spellings else [", ".join(parts)]
    else:
        worked = str(answer)
        is_prose = name == "solution" and len(worked.split()) > 8
        if is_prose and "####" not in worked and not boxed(worked):
            raise ValueError("the solution has no \\boxed{} or #### answer. Add a field 'answer'.")
        given = [answer]
    accepted = [*(given or [answer]), *_aliases(row)]
    return _with_verdicts([_math_answer(value) for value in accepted])


def text_answers(row: Row, literal: bool) -> list[str]:
    """Returns a row's accepted text answers, where a list holds alternatives.

    If `literal`, an answer may also be data to write out, such as `[1, 2]`.
    """
    _, answer = _answer_field(row, literal)
    given = _alternatives(answer)
    has_text = any(isinstance(value, str) for value in given)
    if literal and isinstance(answer, list) and len(given) > 1 and not has_text:
        given = [answer]
    if not given or (not literal and any(isinstance(value, Mapping) for value in given)):
        raise ValueError(f"the answer must be text that is not empty, not {answer!r:.60}.")
    texts = []
    for value in [*given, *_aliases(row)]:
        texts += [str(_without_point(value)).strip(), str(value).strip()]
    return _with_verdicts(texts)


def unclear_list(row: Row) -> list[str] | None:
    """Returns a row's answer if it is a list that may hold either alternatives or parts."""
    if any(name in row for name in (*_ALIAS_FIELDS, "answers")):
        return None
    _, answer = _answer_field(row)
    return answer if _may_be_alternatives(answer) else None


def _with_verdicts(answers: Sequence[str]) -> list[str]:
    """Returns the distinct answers, with yes for a stored true, and no for a false."""
    words = [answer.casefold() for answer in answers]
    verdicts = [_SAME_VERDICT[word] for word in words if word in _SAME_VERDICT]
    return list(dict.fromkeys([*answers, *verdicts]))


def _may_be_alternatives(answer: Any) -> bool:
    """Whether this lists texts with a name or a repeat, as several people's answers do."""
    if not _is_list_of_texts(answer) or len(answer) < 2:
        return False
    without_digits = [text for text in answer if not re.search(r"\d", text)]
    has_name = any(re.search(r"(?<!\\)\b[^\W\d_]{3}", text) for text in without_digits)
    return has_name or len(set(answer)) < len(answer)


def _is_list_of_texts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _answer_field(row: Row, literal: bool = False) -> tuple[str, Any]:
    for name in ANSWER_FIELDS:
        try:
            value = row.lookup(name)
        except KeyError:
            continue
        is_countdown = name == "target" and "nums" in row
        if is_countdown and not tolerated("Countdown's target is the answer"):
            raise FileError(
                "these are Countdown's rows, in which a reply would win by repeating the target. "
                "Take the environment reasoning_gym with task=countdown, or workflow with a grader "
                "of your own."
            )
        return name, value if literal and name not in _LIST_FIELDS else _unpacked(value)
    raise KeyError(ANSWER_FIELDS[0])


def _aliases(row: Row) -> list[Any]:
    return [alias for name in _ALIAS_FIELDS for alias in _alternatives(_unpacked(row.get(name)))]


def _unpacked(value: Any) -> Any:
    """Decodes a list of texts that is stored as text. `[1, 2]` stays: it may be an interval."""
    stored = decode_cell(value)
    return stored if _is_list_of_texts(stored) or _listed_in(stored) else value


def _listed_in(value: Any) -> list[Any]:
    """Returns the answers that an object lists. `{value: 3, unit: m}` is one, and lists none."""
    if not isinstance(value, Mapping):
        return []
    fields = Row.of(value)
    if fields.keys() == {"number", "date", "spans"}:  # DROP's, which fills one of them
        date = " ".join(filter(None, fields["date"].values()))
        return [fields["number"] or ", ".join(fields["spans"]) or date]
    listed = [fields[key] for key in _LISTING_KEYS if key in fields]
    holds_only_answers = fields.keys() <= {*_LISTING_KEYS, *_REMARK_KEYS}
    has_list = any(isinstance(item, list) for item in listed)
    return listed if holds_only_answers or has_list else []


def _alternatives(value: Any) -> list[Any]:
    """Returns the answers in `value` as a flat list, without the empty ones."""
    value = _listed_in(value) or value
    if isinstance(value, list):
        return [answer for item in value for answer in _alternatives(item)]
    return [] if is_missing(value) else [value]


def _math_answer(value: Any) -> str:
    if isinstance(value, Mapping):
        raise ValueError(
            f"the answer must be a number or text, not {value!r:.80}. Name the part that is the "
            "answer, as in fields: {answer: COLUMN.KEY}, or take the environment workflow with a "
            "grader of your own."
        )
    if not isinstance(value, str):
        return gold_answer(_without_point(value))
    is_placeholder = value in _NO_ANSWERS and not tolerated(f"'{value}' is an answer")
    if is_placeholder or (value.strip() and is_missing(value)):
        raise ValueError(f"{value!r} marks a missing value, and is no answer.")
    return gold_answer(undamaged(number_text(value)))


def _without_point(value: Any) -> Any:
    """Drops the `.0` of a whole number. JSON and Parquet often store 51 as 51.0."""
    is_whole = isinstance(value, float) and value.is_integer()
    return str(value).removesuffix(".0") if is_whole else value
