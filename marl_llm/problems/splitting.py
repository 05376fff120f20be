"""Divides problems into training, validation and test by their content."""

import json
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from hashlib import blake2b
from typing import Any, Generic, NamedTuple, TypeVar

from marl_llm.env.splits import SPLITS, check_split, report_origin
from marl_llm.errors import InputError
from marl_llm.problems.text import log
from marl_llm.types import Origin, Split
from marl_llm.utils.seeding import derive_seed, normalized

_QUESTION_FIELDS = ("question", "problem", "prompt", "query", "instruction", "messages", "input")
# One question about another passage, picture or list of options is another problem.
_PART_OF_QUESTION = re.compile(
    r"body|context|passage|article|story|table|input|choices|options|(image|picture|photo|img)s?(_\w+)?"
)
# These say where a row is from, and nothing of what it asks.
_LABEL = re.compile(
    r"(\w*_)?(id|idx|index|uid|uuid|source|split|dataset|category|topic|subject|difficulty)"
    r"|__index_level_\d+__|unnamed: \d+|nr\.?|no\.|#"
)
_FEWEST_QUESTIONS = 3  # that fill all splits


def row_questions(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """Returns the text that identifies each of a file's `rows`, if the environment does not say.

    That is the question with its passage, options and pictures. If a file has no such column, or
    only a fixed instruction in it, all columns but its labels are used.
    """
    questions = [_question(row) for row in rows]
    is_instruction = len(set(questions)) < _FEWEST_QUESTIONS <= len(rows)
    return [
        question if question and not is_instruction else _without_labels(row)
        for row, question in zip(rows, questions, strict=True)
    ]


def _question(row: Mapping[str, Any]) -> str:
    """Empty if the row has no question column."""
    main = next((name for name in _QUESTION_FIELDS if row.get(name)), None)
    if main is None:
        return ""
    parts = [name for name in sorted(row) if name != main and _PART_OF_QUESTION.fullmatch(name)]
    return " ".join(_text(row[name]) for name in (*parts, main) if row[name] is not None)


def _without_labels(row: Mapping[str, Any]) -> str:
    names = sorted(name for name in row if not _LABEL.fullmatch(name)) or sorted(row)
    return " | ".join(_text(row[name]) for name in names)


def _text(value: Any) -> str:
    """A cell as text. Of a chat, only what the user says."""
    if isinstance(value, list):
        turns = [item for item in value if isinstance(item, dict)]
        said = [turn.get("content") for turn in turns if turn.get("role") == "user"]
        return " ".join(map(_text, said or value))
    if isinstance(value, dict):
        return json.dumps(value, sort_keys=True, ensure_ascii=False, default=_text)
    if isinstance(value, bytes):
        return blake2b(value, digest_size=16).hexdigest()
    return str(value)


T = TypeVar("T")


class Keyed(NamedTuple, Generic[T]):
    """A problem with the hash of its content and the row that it came from."""

    key: int  # the hash of its content
    problem: T
    origin: Origin


@dataclass(frozen=True)
class Problems(Generic[T]):
    """The training, validation and test problems of a source. No problem is in two splits.

    `load_problems` makes one. Its methods return copies, which may be changed.

    Attributes:
        source: the files or data sets, as text.
        left_out: the number of rows that could not be used.
    """

    source: str
    _splits: Mapping[Split, tuple[Keyed[T], ...]] = field(repr=False)
    left_out: int = 0

    def count(self, split: Split) -> int:
        """Returns the number of problems in a split.

        Args:
            split: `train`, `validation` or `test`.
        """
        return len(self._splits[check_split(split)])

    def split(self, split: Split) -> list[T]:
        """Returns a split's problems, in the order that seeds 0, 1, 2... pick them.

        Args:
            split: `train`, `validation` or `test`.
        """
        return deepcopy([keyed.problem for keyed in self._splits[check_split(split)]])

    def pick(self, seed: int, split: Split = "train") -> T:
        """Returns the problem of a seed, and records its row as the episode's origin.

        Args:
            seed: consecutive seeds visit every problem of the split before one comes again.
            split: `train`, `validation` or `test`.
        """
        if not self.count(split):
            have = ", ".join(f"{self.count(name)} for {name}" for name in SPLITS)
            raise InputError(
                f"{self.source} leaves no {split} problems ({have}). Give one file of at least 3 different "
                "problems, or a file for each split: {train: PATH, validation: PATH, test: PATH}."
            )
        picked = self._splits[split][seed % self.count(split)]
        report_origin(picked.origin)
        return deepcopy(picked.problem)

    def keeping(self, split: Split, usable: Callable[[T], object]) -> "Problems[T]":
        """Returns these problems, with one split filtered.

        Args:
            split: the split to filter.
            usable: gives a true value for each problem to keep.
        """
        kept = tuple(keyed for keyed in self._splits[split] if usable(keyed.problem))
        left_out = self.left_out + self.count(split) - len(kept)
        return replace(self, _splits={**self._splits, split: kept}, left_out=left_out)


def with_questions(problems: Sequence[Keyed[T]], questions: Sequence[str]) -> list[Keyed[T]]:
    """Returns the `problems`, with each one's question in its origin."""
    return [
        keyed._replace(origin=keyed.origin._replace(question=question))
        for keyed, question in zip(problems, questions, strict=True)
    ]


def by_question(given: Mapping[Split, Sequence[Keyed[T]]]) -> dict[Split, list[Keyed[T]]]:
    """Gives one key to all problems with the same normalised question, so that they share a split.

    A question with only one spelling keeps its key, and so its place in the order.
    """
    everything = [keyed for problems in given.values() for keyed in problems]
    questions = {keyed.key: normalized(keyed.origin.question) for keyed in everything}
    spellings = Counter(questions.values())

    def with_shared_key(keyed: Keyed[T]) -> Keyed[T]:
        question = questions[keyed.key]
        if spellings[question] == 1:
            return keyed
        return keyed._replace(key=derive_seed("question", question))

    return {split: list(map(with_shared_key, problems)) for split, problems in given.items()}


def split_problems(source: str, given: Mapping[Split, Sequence[Keyed[T]]], left_out: int = 0) -> Problems[T]:
    """Keeps the given splits apart, and takes a tenth of training for each one that is missing."""
    splits: dict[Split, list[Keyed[T]]] = {}
    taken: set[int] = set()
    for split in reversed(SPLITS):  # the test split has first claim
        problems = given.get(split, ())
        splits[split] = [problem for problem in problems if problem.key not in taken]
        overlap = len(problems) - len(splits[split])
        if overlap:
            log.warning(
                f"{source}: {overlap} of the {len(problems)} {split} problems also occur in a "
                f"held-out split, and are left out of {split}."
            )
        taken |= {keyed.key for keyed in problems}

    keys = sorted({keyed.key for keyed in splits["train"]})
    share = max(1, round(len(keys) / 10))
    for split in reversed(SPLITS[1:]):
        if split not in given and len(keys) > share:
            held_out = set(keys[:share])
            del keys[:share]
            splits[split] = [problem for problem in splits["train"] if problem.key in held_out]
            splits["train"] = [problem for problem in splits["train"] if problem.key not in held_out]
    shuffled = {split: _shuffled(problems) for split, problems in splits.items()}
    return Problems(source, shuffled, left_out)


def _shuffled(problems: Sequence[Keyed[T]]) -> tuple[Keyed[T], ...]:
    """An order that depends on content alone, and spreads duplicates out."""
    seen: Counter[int] = Counter()

    def place(problem: Keyed[T]) -> int:
        key = problem.key
        seen[key] += 1
        return key if seen[key] == 1 else derive_seed(key, seen[key])

    return tuple(sorted(problems, key=place))
