"""The `workflow` environment: roles in a chain or a graph, over any problems and grader."""

from collections.abc import Mapping
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any

from pydantic import validate_call

from marl_llm import Prompt, Split, TextEnv, Transition, suggest
from marl_llm.problems import Fields, Source
from marl_llm_envs.common.picture_rows import illustrated
from marl_llm_envs.workflow.graders import Problem, choose_grader


@dataclass(frozen=True)
class WorkflowState:
    """The problem, the replies so far, and the graded reply's score."""

    problem: Problem
    replies: Mapping[str, str]
    score: float = 0.0


class Workflow(TextEnv[WorkflowState]):
    """A team in which each role replies once, to the question and the replies of the roles before it.

    Args:
        roles: each role's profile, which becomes its system prompt; by default a reasoner and an actor.
        edges: paths such as `a -> b -> c`, or pairs; by default a chain in the order of `roles`.
        graded: the role whose reply is the answer; by default the graph's only last role.
        grader: `math`, `code`, `exact`, or `file.py:function` for a function of the reply and the row.
        problems: files or data sets of problems. Without them, `math` and `code` generate their own.
        fields: maps our field names to those of the files.
        images: the field that holds a problem's pictures, if it has no usual name such as `image`.
    """

    metadata: dict[str, Any] = {**TextEnv.metadata, "name": "workflow_v0"}  # noqa: RUF012
    simultaneous = True

    @validate_call
    def __init__(
        self,
        *,
        roles: dict[str, str] | None = None,
        edges: list[str | tuple[str, str]] | None = None,
        graded: str | None = None,
        grader: str = "math",
        problems: Source | None = None,
        fields: Fields | None = None,
        images: str | None = None,
    ) -> None:
        default = {"reasoner": "Think briefly.", "actor": "Give the answer."}
        self.profiles = default if roles is None else roles
        self.possible_agents = list(self.profiles)
        if not self.profiles:
            raise ValueError("'roles' must name at least one role")
        chain = " -> ".join(self.possible_agents)
        parents = _parents(self.possible_agents, [chain] if edges is None else edges)
        self.layers = _layers(parents)
        self.ancestors: dict[str, set[str]] = {}
        for role in (role for layer in self.layers for role in layer):
            self.ancestors[role] = parents[role].union(*(self.ancestors[parent] for parent in parents[role]))
        self.graded = _graded(graded, parents)
        self.grader = choose_grader(grader, problems, fields, images)

    def start(self, seed: int, split: Split) -> WorkflowState:
        return WorkflowState(self.grader.pick(seed, split), {})

    def problem_count(self, split: Split) -> int | None:
        return self.grader.count(split)

    def due(self, state: WorkflowState) -> list[str]:
        return next(layer for layer in self.layers if layer[0] not in state.replies)

    def prompt(self, state: WorkflowState, agent: str) -> Prompt:
        seen = [f"{role}: {reply}" for role, reply in state.replies.items() if role in self.ancestors[agent]]
        after = "".join(f"\n\n{text}" for text in seen)
        asked = illustrated("", state.problem.question, after, state.problem.images)
        return [
            {"role": "system", "content": f"You are the {agent}. {self.profiles[agent]}".strip()},
            {"role": "user", "content": asked},
        ]

    def advance(self, state: WorkflowState, agent: str, reply: str) -> Transition[WorkflowState]:
        score = state.problem.grade(reply) if agent == self.graded else state.score
        answer = state.problem.answer_in(reply) if agent == self.graded else None
        state = WorkflowState(state.problem, {**state.replies, agent: reply.strip()}, score)
        if len(state.replies) < len(self.profiles):
            return Transition(state, answer=answer)
        return Transition(state, team=score, done=True, success=score >= 1, answer=answer)

    def draw(self, state: WorkflowState) -> str:
        replies = [f"{role}: {text}" for role, text in state.replies.items()]
        return "\n".join([state.problem.question, *replies])

    def scripted_reply(self, state: WorkflowState, agent: str) -> str:
        if state.problem.solution is None:
            raise NotImplementedError
        return state.problem.solution


def _parents(roles: list[str], edges: list[str | tuple[str, str]]) -> dict[str, set[str]]:
    parents: dict[str, set[str]] = {role: set() for role in roles}
    for edge in edges:
        path = [name.strip() for name in edge.split("->")] if isinstance(edge, str) else list(edge)
        for place, role in enumerate(path):
            if role not in parents:
                raise ValueError(f"the edge {edge!r} names the unknown role '{role}'. {suggest(role, roles)}")
            parents[role].update(path[max(place - 1, 0) : place])
    return parents


def _layers(parents: dict[str, set[str]]) -> list[list[str]]:
    """Returns the roles in topological layers. Those of one layer are independent, and sampled together."""
    sorter = TopologicalSorter({role: sorted(own) for role, own in parents.items()})
    layers = []
    try:
        sorter.prepare()
    except CycleError as error:
        cycle = " -> ".join(error.args[1])
        raise ValueError(f"'edges' has a cycle: {cycle}. Remove one of its edges.") from None
    while ready := sorter.get_ready():
        layers.append([role for role in parents if role in ready])
        sorter.done(*ready)
    return layers


def _graded(graded: str | None, parents: dict[str, set[str]]) -> str:
    if graded is not None:
        if graded not in parents:
            raise ValueError(f"'graded' names the unknown role '{graded}'. {suggest(graded, parents)}")
        return graded
    last = [role for role in parents if not any(role in own for own in parents.values())]
    if len(last) > 1:
        raise ValueError(f"the graph ends in {last}. Name the role whose reply is the answer in 'graded'.")
    return last[0]
