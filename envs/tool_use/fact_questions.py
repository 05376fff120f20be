"""Generates multi-hop questions about made-up people, with a document on each.

A question follows a route through a tree of facts. The tree is cut into paths: the first ends at
the answer, and a harder question starts from the end of a later one, which lies further away.
"""

import random
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from marl_llm import Split, derive_seed, generate_problem
from marl_llm.tools import Document
from marl_llm_envs.common.question_rows import Question

RELATIONS = (*("boss", "teacher", "doctor", "friend", "coach"), *("lawyer", "partner", "student", "agent"))
_NAMES = """
Adam Alan Alex Alice Amy Andrew Ann Anna Arthur Ben Bob Brian Carl Chris Dan David Edward Emily
Emma Eric Eva Frank Fred George Helen Henry Ian Jack James Jane Jim Joe John Julia Karen Kate Kevin
Laura Lee Leo Linda Lisa Lucy Luke Maria Mark Martin Mary Max Maya Mike Nancy Nick Oliver Paul
Peter Rachel Robert Ruth Ryan Sam Sarah Scott Simon Steve Susan Tim Tom Victor Walter
""".split()  # noqa: SIM905
_FACT = re.compile(r"The (\w+) of (\w+) is (\w+)\.")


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
