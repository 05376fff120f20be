"""Reads the answers that a row accepts. The first of them is the reference."""

from collections.abc import Mapping
from typing import Any

from marl_llm.grading import boxed, canonical_answer, gold_answer
from marl_llm.problems import Row, decode_cell, is_missing, number_text, undamaged

_VERL = "reward_model.ground_truth"
_LIST_FIELDS = (_VERL, "answers", "golden_answers")
ANSWER_FIELDS = ("answer", "final_answer", "target", "ground_truth", _VERL, "solution", *_LIST_FIELDS[1:])
_ALIAS_FIELDS = ("answer_aliases", "aliases", "golden_answers")
_LISTING_KEYS = ("target", "value", "text", "aliases")  # of Search-R1, TriviaQA and SQuAD


def math_answers(row: Row) -> list[str]:
    """Returns a row's accepted math answers. A list of different values is one answer in several parts."""
    name, answer = _answer_field(row)
    if isinstance(answer, Mapping) or name == "golden_answers":
        given = _alternatives(answer)
    elif isinstance(answer, list) and answer:
        parts = [_math_answer(part) for part in answer]
        spellings = len(set(parts)) == len(parts) and len(set(map(canonical_answer, parts))) == 1
        given = [*(parts if spellings else ()), ", ".join(parts)]
    else:
        worked = str(answer)
        if name == "solution" and len(worked.split()) > 8 and "####" not in worked and not boxed(worked):
            raise ValueError("the solution has no \\boxed{} or #### answer. Add a field 'answer'.")
        given = [answer]
    return list(dict.fromkeys(map(_math_answer, [*(given or [answer]), *_aliases(row)])))


def text_answers(row: Row, literal: bool) -> list[str]:
    """Returns a row's accepted text answers, where a list holds alternatives.

    If `literal`, an answer may also be data to write out, such as `[1, 2]`.
    """
    _, answer = _answer_field(row, literal)
    given = _alternatives(answer)
    if literal and isinstance(answer, list) and len(given) > 1 and not any(isinstance(a, str) for a in given):
        given = [answer]
    if not given or (not literal and any(isinstance(each, Mapping) for each in given)):
        raise ValueError(f"the answer must be text that is not empty, not {answer!r:.60}.")
    texts = (str(form).strip() for each in [*given, *_aliases(row)] for form in (_without_point(each), each))
    return list(dict.fromkeys(texts))


def _answer_field(row: Row, literal: bool = False) -> tuple[str, Any]:
    for name in ANSWER_FIELDS:
        try:
            value = row.lookup(name)
        except KeyError:
            continue
        return name, value if literal and name not in _LIST_FIELDS else _unpacked(value)
    raise KeyError(ANSWER_FIELDS[0])


def _aliases(row: Row) -> list[Any]:
    return [alias for name in _ALIAS_FIELDS for alias in _alternatives(_unpacked(row.get(name)))]


def _unpacked(value: Any) -> Any:
    """Decodes a list of texts that a table stores as text. `[1, 2]` stays, since it may be an interval."""
    stored = decode_cell(value)
    is_texts = isinstance(stored, list) and all(isinstance(each, str) for each in stored)
    return stored if is_texts or _listed_in(stored) else value


def _listed_in(value: Any) -> list[Any]:
    """The answers in an object that lists some. `{value: 3, unit: m}` is one answer, and lists none."""
    if not isinstance(value, Mapping):
        return []
    fields = Row.of(value)
    listed = [fields[key] for key in _LISTING_KEYS if key in fields]
    holds_only_answers = fields.keys() <= {*_LISTING_KEYS, "answer_start"}
    return listed if holds_only_answers or any(isinstance(each, list) for each in listed) else []


def _alternatives(value: Any) -> list[Any]:
    """Returns the answers in `value` as a flat list, without the empty ones."""
    value = _listed_in(value) or value
    if isinstance(value, list):
        return [each for item in value for each in _alternatives(item)]
    return [] if is_missing(value) else [value]


def _math_answer(value: Any) -> str:
    if not isinstance(value, str):
        return gold_answer(_without_point(value))
    if value.strip() and is_missing(value):
        raise ValueError(f"{value!r} marks a missing value, and is no answer.")
    return gold_answer(undamaged(number_text(value)))


def _without_point(value: Any) -> Any:
    """Drops the `.0` of a whole number. JSON and Parquet often store 51 as 51.0."""
    return str(value).removesuffix(".0") if isinstance(value, float) and value.is_integer() else value
