"""The `r_search` environment: the agent plans all its searches at once, and then answers."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from string import ascii_uppercase
from typing import Annotated

from pydantic import Field

from marl_llm import Judge, Prompt, Split, TextEnv, Transition
from marl_llm.grading import chosen_option
from marl_llm.tools import Event, ToolCall
from marl_llm_envs.common import with_arguments
from marl_llm_envs.common.question_rows import Question
from marl_llm_envs.tool_use.base import ToolUsing, as_tag, last_tag, paused_in_thought
from marl_llm_envs.tool_use.questions import for_judge, same_words, word_f1

_NODE = re.compile(r"(\w+)\s*:\s*(\S.*)\(([^()]*)\)")


def read_plan(text: str, sources: Collection[str], max_nodes: int) -> dict[str, ToolCall]:
    """Returns a search call for each node, by its label. Raises ValueError for an invalid plan."""
    start, heading, rest = text.partition("Nodes:")
    listed, _, edges = rest.partition("Edges:")
    lines = [line.strip() for line in listed.splitlines() if line.strip()]
    if not heading or start.strip() or not 1 <= len(lines) <= max_nodes:
        raise ValueError(f"begin with 'Nodes:' and give 1 to {max_nodes} of them")
    queries: dict[str, str] = {}
    for line in lines:
        node = _NODE.fullmatch(line[:1000])
        if not node or node[1] in queries:
            raise ValueError("write each node once, as 'A: query (Source)'")
        if node[3].strip() not in sources:
            raise ValueError(f"the sources are {', '.join(sources)}")
        queries[node[1]] = node[2].strip()
    labels = list(queries)
    needs = {label: set[str]() for label in labels}
    for edge in filter(str.strip, re.split(r"[;\n]", edges)):
        ends = [end.strip() for end in edge.split("->")]
        if len(ends) != 2 or not queries.keys() >= set(ends):
            raise ValueError("write each edge as 'A -> B', between declared nodes")
        needs[ends[1]].add(ends[0])
    try:
        TopologicalSorter(needs).prepare()
    except CycleError:
        raise ValueError("the edges form a cycle") from None
    calls = {}
    for label, query in queries.items():
        places = sorted(map(labels.index, needs[label]))
        calls[label] = ToolCall("search", {"query": query}, needs=tuple(places))
    return calls


@dataclass(frozen=True)
class Searching:
    """The question, whether the plan has run and was valid, and the text written since."""

    question: Question
    searched: bool = False
    valid: bool = False
    in_form: bool = False  # so far
    written: str = ""  # since the start, or since the results


@with_arguments
class RSearch(ToolUsing[Searching]):
    """One agent writes a graph of searches, and answers from their results.

    The other arguments are those of `ToolUsing`.

    Args:
        max_calls: the most searches in a plan.
        sources: the names of the sources that a plan may ask.
        judge: a model that scores the answer. Without one, its words are compared with ours.
    """

    metadata = {**TextEnv.metadata, "name": "r_search_v0"}  # noqa: RUF012
    possible_agents = ["searcher"]  # noqa: RUF012

    max_calls: Annotated[int, Field(ge=1, le=26)] = 6
    sources: Annotated[tuple[str, ...], Field(min_length=1)] = ("General", "News", "Academy")
    judge: Judge | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if "search" not in self.toolbox.tools:
            raise ValueError("a plan's nodes go to the tool named 'search', so 'tools' needs one")

    def start(self, seed: int, split: Split) -> Searching:
        return Searching(self.question(seed, split))

    def prompt(self, state: Searching, agent: str) -> Prompt:
        form = (
            "Reply with <think>thoughts</think><search>Nodes:\nA: query (Source)\n"
            "B: query (Source)\nEdges: A -> B</search>, read the results, and end with "
            "<answer>result</answer>.\n"
            f"Plan at most {self.max_calls} searches. Sources: {', '.join(self.sources)}."
        )
        return [{"role": "system", "content": form}, {"role": "user", "content": state.question.text}]

    def pause_at(self, state: Searching, agent: str) -> Sequence[str]:
        return ["</answer>"] if state.searched else ["</search>", "</answer>"]

    async def advance(self, state: Searching, agent: str, reply: str) -> Transition[Searching]:
        question = state.question
        written = state.written + reply
        if paused_in_thought(written, reply):
            return Transition(replace(state, written=written), splice="")
        plan = None if state.searched else last_tag("search", written)
        if plan is not None:
            return await self._search(question, agent, plan, _tags(written))
        answer = last_tag("answer", written)
        score = await self._score(question, answer) if state.valid and answer else 0.0
        in_form = state.in_form and _tags(written) == ["answer", "/answer"]
        right = state.valid and await self.graded(question, answer)
        info = {"valid_plan": float(state.valid), "in_form": float(in_form), "answer_score": score}
        reward = 0.5 * score + 0.25 * info["valid_plan"] + 0.25 * info["in_form"]
        events = [Event("response", agent)]
        return self.ended(state, reward, right, answer if state.valid else None, events, info)

    def scripted_reply(self, state: Searching, agent: str) -> str:
        question = state.question
        if state.searched:
            return as_tag("answer", self.written_answer(question))
        queries = (question.clues or question.support or [question.text])[: self.max_calls]
        labels = ascii_uppercase[: len(queries)]
        source = self.sources[0]
        nodes = [f"{label}: {text} ({source})" for label, text in zip(labels, queries, strict=True)]
        edges = " ; ".join(f"{a} -> {b}" for a, b in pairwise(labels))
        plan = "\n".join(["Nodes:", *nodes, *([f"Edges: {edges}"] if edges else [])])
        return as_tag("think", "Look it up.") + as_tag("search", plan)

    async def _search(
        self, question: Question, agent: str, plan: str, tags: list[str]
    ) -> Transition[Searching]:
        notes = []
        try:
            calls = read_plan(plan, self.sources, self.max_calls)
        except ValueError as error:
            calls = {}
            notes.append(f"Invalid plan: {error}.")
        done = await self.toolbox.run(agent, list(calls.values()), documents=question.documents)
        for label, result in zip(calls, done.results, strict=True):
            notes.append(f"{label}: {result.text}")
        in_form = tags == ["think", "/think", "search", "/search"]
        state = Searching(question, searched=True, valid=bool(calls), in_form=in_form)
        return Transition(state, splice=as_tag("result", "\n".join(notes)), events=done.events)

    async def _score(self, question: Question, answer: str) -> float:
        if self.judge is None:
            if question.options:
                return float(chosen_option(answer, question.options) in question.answers)
            # Partial credit would pay for listing every name that the search found.
            exact = question.clues or question.answer.lower() in ("yes", "no")
            score = same_words if exact else word_f1
            return max(float(score(answer, gold)) for gold in question.answers)
        material = {**for_judge(question), "report": answer}
        return await self.judge.score(["correctness"], material)


def _tags(text: str) -> list[str]:
    """Returns the names of the reply's tags in order, without those inside `<think>`."""
    outer = re.sub(r"<think>.*?(</think>|\Z)", r"<think>\1", text, flags=re.DOTALL)
    return re.findall(r"<(/?(?:think|search|result|answer))>", outer)
