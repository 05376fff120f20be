"""The questions of the teams with tools: read from files or generated, and graded by their words.

Files hold HotpotQA's, MuSiQue's or plain ones. A generated one is about made-up people, and follows
a route through a tree of facts. The tree is cut into paths: the first ends at the answer, and a
harder question starts from the end of a later one, which lies further away.
"""

import random
import re
import string
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from marl_llm import Split, derive_seed, generate_problem
from marl_llm.problems import Row, decode_cell
from marl_llm.tools import Document, paragraphs
from marl_llm_envs.common.answer_rows import text_answers
from marl_llm_envs.common.material_rows import check_marks, passages, read_pictures, refuse_pictures
from marl_llm_envs.common.question_rows import (
    Question,
    parse_question,
    read_question,
    refuse_literal_answers,
    with_answers,
)

_LONGEST_ANSWER = 15  # words

RELATIONS = (*("boss", "teacher", "doctor", "friend", "coach"), *("lawyer", "partner", "student", "agent"))
_NAMES = """
Adam Alan Alex Alice Amy Andrew Ann Anna Arthur Ben Bob Brian Carl Chris Dan David Edward Emily
Emma Eric Eva Frank Fred George Helen Henry Ian Jack James Jane Jim Joe John Julia Karen Kate Kevin
Laura Lee Leo Linda Lisa Lucy Luke Maria Mark Martin Mary Max Maya Mike Nancy Nick Oliver Paul
Peter Rachel Robert Ruth Ryan Sam Sarah Scott Simon Steve Susan Tim Tom Victor Walter
""".split()  # noqa: SIM905
_FACT = re.compile(r"The (\w+) of (\w+) is (\w+)\.")


def for_judge(question: Question) -> dict[str, Any]:
    """Returns the question and its answers as material for a rubric judge."""
    material: dict[str, Any] = {"question": question.text, "reference_answer": question.answer}
    if question.aliases:
        material["other_accepted_answers"] = list(question.aliases)
    return material


def parse_math(row: Row) -> Question:
    """Reads a math question, for `load_problems(parse=...)`."""
    question = parse_question(row)
    refuse_pictures(question.pictures)
    return question


def parse_facts(row: Row) -> Question:
    """Reads a question with its documents and supporting titles."""
    if row.get("answerable") is False:  # MuSiQue-Full keeps the answer, and takes a paragraph away
        raise ValueError("the question is marked as not answerable from its paragraphs.")
    refuse_pictures(read_pictures(row))
    asked = with_answers(row, read_question(row), partial(text_answers, literal=False))
    check_marks(asked.text, ())
    if not asked.options:
        row.across_file(_check_answers)
    if listed := _paragraph_objects(row):
        documents = [_document(paragraph) for paragraph in listed]
        supporting = [paragraph for paragraph in listed if paragraph.get("is_supporting")]
        titles = [_document(paragraph).title for paragraph in supporting]
    else:
        documents = _context(row)
        titles = []
    titles += [_title(title) for title, _ in _pairs(row, "supporting_facts", "sent_id")]
    return replace(asked, documents=tuple(documents), support=tuple(dict.fromkeys(titles)))


def _check_answers(rows: Sequence[Row]) -> None:
    """Answers are compared word by word, which no reply can hope to match in a long one."""
    advice = "Name a column with a short answer, as in fields: {answer: COLUMN}, or set task=math for sums."
    refuse_literal_answers(rows, partial(text_answers, literal=False), _is_short, advice)


def _is_short(answer: str) -> bool:
    return len(answer.split()) <= _LONGEST_ANSWER


def _paragraph_objects(row: Row) -> list[Mapping[str, Any]]:
    """MuSiQue's documents: objects with a `title`, a `paragraph_text` and `is_supporting`."""
    value = decode_cell(row.get("context") or row.get("paragraphs"))
    if isinstance(value, Mapping) and "paragraph_text" in value:  # as columns
        paragraph_cells = zip(*value.values(), strict=True)
        return [dict(zip(value, cells, strict=True)) for cells in paragraph_cells]
    are_objects = isinstance(value, list) and all(isinstance(item, Mapping) for item in value)
    return value if are_objects else []


def _document(paragraph: Mapping[str, Any]) -> Document:
    text = paragraph.get("paragraph_text", paragraph.get("text"))
    if not isinstance(text, str):
        raise ValueError(
            f"a paragraph needs a 'paragraph_text' or a 'text'; this has {', '.join(paragraph)}."
        )
    return Document(_title(paragraph.get("title") or " ".join(text.split()[:6])), text.strip())


def _context(row: Row) -> list[Document]:
    context = row.get("context")
    if context is None or "passage" in row.mapped:
        return paragraphs("\n\n".join(passages(row)))
    if isinstance(context, str) and not re.match(r"\s*(\[\s*[][]|\{)", context):  # it is no JSON
        return paragraphs(context)
    return [
        Document(_title(title), text if isinstance(text, str) else " ".join(map(str.strip, text)))
        for title, text in _pairs(row, "context", "sentences")
    ]


def as_row(question: Question) -> dict[str, Any]:
    """Returns a question as a row in HotpotQA's layout, with each document as one sentence."""
    return {
        "question": question.text,
        "answer": question.answer,
        "supporting_facts": [[title, 0] for title in question.support],
        "context": [[title, [text]] for title, text in question.documents],
    } | ({"answer_aliases": list(question.aliases)} if question.aliases else {})


def same_words(reply: str, answer: str) -> bool:
    """Whether two answers are equal without case, punctuation and articles."""
    return plain_words(reply) == plain_words(answer)


def plain_words(answer: str) -> str:
    """Returns an answer without case, punctuation and articles, unless nothing would be left."""
    return " ".join(_words(answer)) or answer.strip().casefold()


def word_f1(reply: str, answer: str) -> float:
    """Returns the F1 of the reply's words against the answer's."""
    ours, theirs = Counter(_words(reply)), Counter(_words(answer))
    overlap = 2 * (ours & theirs).total() / max(ours.total() + theirs.total(), 1)
    return 1.0 if same_words(reply, answer) else overlap


def _title(text: object) -> str:
    """Returns a title on one line, cut as in `load_documents`, so that citations match both."""
    return " ".join(str(text).split())[:200]


def _words(text: str) -> list[str]:
    """As HotpotQA compares answers: without case, punctuation and articles."""
    bare = text.casefold().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(a|an|the)\b", " ", bare).split()


def _is_pair(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2


def _pairs(row: Row, name: str, second: str) -> list[Any]:
    """Returns a field's pairs of a title and a value. The Hub's HotpotQA has two columns."""
    value = decode_cell(row.get(name)) or []
    if isinstance(value, Mapping):
        return list(zip(value["title"], value[second], strict=True))
    if not isinstance(value, list) or not all(map(_is_pair, value)):
        raise ValueError(f"'{name}' must list pairs that begin with a title, as HotpotQA does.")
    return value


class Fact(NamedTuple):
    """A relation between two people: the `relation` of `subject` is `object`."""

    relation: str
    subject: str
    object: str

    def __str__(self) -> str:
        return f"The {self.relation} of {self.subject} is {self.object}."


def generate_fact_question(seed: int, split: Split, hops: int, paths: int, distractors: int) -> Question:
    """Returns a question whose answer is `hops` facts from the root, whatever `paths` is."""

    def draw(rng: random.Random) -> tuple[str, ...]:
        return rng.choice(_NAMES), *rng.sample(RELATIONS, hops)

    root, *relations = generate_problem(draw, seed, split, advice="Raise 'hops'.")
    rng = random.Random(derive_seed("facts", split, seed))
    people = iter(rng.sample([name for name in _NAMES if name != root], len(_NAMES) - 1))
    facts = _chain(root, relations, people)
    others = [fact for _ in range(distractors) for fact in _chain(next(people), relations, people)]
    unused = [relation for relation in RELATIONS if relation != relations[0]]
    for length, first in enumerate(unused[: paths - 1], 1):
        facts += _chain(root, [first, *rng.sample(RELATIONS, length - 1)], people)

    children: dict[str, list[str]] = {}
    for fact in facts:
        children.setdefault(fact.subject, []).append(fact.object)
    first_path, *later = cut_into_paths(children, root)
    by_object = {fact.object: fact for fact in facts}
    back = [by_object[person] for person in reversed(later[-1])] if later else []
    onward = [by_object[person] for person in first_path[1:]]

    phrase = back[0].object if back else root
    for fact in back:
        phrase = f"the person whose {fact.relation} is {phrase}"
    for fact in onward:
        phrase = f"the {fact.relation} of {phrase}"
    documents = _documents([*facts, *others])
    rng.shuffle(documents)
    support = {fact.subject: fact.relation for fact in (*back, *onward)}
    clues = (back[0].object if back else root, *list(support.values())[1:])
    return Question(
        f"Who is {phrase}?", first_path[-1], documents=tuple(documents), support=tuple(support), clues=clues
    )


def cut_into_paths(children: Mapping[str, Sequence[str]], root: str) -> list[list[str]]:
    """Cuts a tree, depth first, into downward paths that hold each node once."""
    branches = [cut_into_paths(children, child) for child in children.get(root, ())] or [[[]]]
    first, *rest = (path for paths in branches for path in paths)
    return [[root, *first], *rest]


def possible_answers(question: Question) -> set[str]:
    """Returns everyone that a generated question fits, from its words and documents alone."""
    facts = [Fact(*parts) for _, text in question.documents for parts in _FACT.findall(text)]
    people = {question.text.removesuffix("?").split()[-1]}
    for back, onward in reversed(re.findall(r"whose (\w+) is|the (\w+) of", question.text)):
        related = [fact for fact in facts if fact.relation == (back or onward)]
        if back:
            people = {fact.subject for fact in related if fact.object in people}
        else:
            people = {fact.object for fact in related if fact.subject in people}
    return people


def _chain(start: str, relations: Sequence[str], people: Iterator[str]) -> list[Fact]:
    chain = [start, *(next(people) for _ in relations)]
    links = zip(relations, pairwise(chain), strict=True)
    return [Fact(relation, *pair) for relation, pair in links]


def _documents(facts: Sequence[Fact]) -> list[Document]:
    sentences: dict[str, list[str]] = {fact.subject: [] for fact in facts}
    for fact in sorted(facts):
        sentences[fact.subject].append(str(fact))
    return [Document(name, " ".join(texts)) for name, texts in sentences.items()]
