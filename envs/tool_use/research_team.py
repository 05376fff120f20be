"""The `research_team` environment: a lead, workers who search in contexts of their own, and a citer."""

import asyncio
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Annotated

from pydantic import Field, PositiveInt

from marl_llm import Judge, Message, Prompt, Split, TextEnv, Transition
from marl_llm.tools import Event, Toolbox
from marl_llm_envs.common.paired_team import with_arguments
from marl_llm_envs.common.replies import shortened
from marl_llm_envs.tool_use.base import ToolUsing, as_tag, last_tag
from marl_llm_envs.tool_use.questions import Inquiry

_MARKER = re.compile(r" ?\[(\d{1,4})\]")


def without_markers(text: str) -> str:
    return _MARKER.sub("", text).strip()


def citation_score(cited: str, draft: str, titles: Sequence[str], support: Collection[str]) -> float:
    """Returns the F1 of the cited titles against `support`; 0 for a changed draft or a made-up source."""
    numbers = {int(number) for number in _MARKER.findall(cited)}
    keeps_draft = draft and without_markers(cited) == draft
    if not (keeps_draft and numbers and all(1 <= number <= len(titles) for number in numbers)):
        return 0.0
    chosen = {titles[number - 1] for number in numbers}
    return 2 * len(chosen & set(support)) / (len(chosen) + len(support)) if support else 1.0


CRITERIA = ("factual_accuracy", "citation_accuracy", "completeness", "source_quality", "tool_efficiency")
LEAST_RUBRIC_SCORE = 0.7  # of a success
_HIT = re.compile(r"^\[(.*?)\] (.*)$", re.MULTILINE)
_LEAD = "Delegate, or report and end with <answer>result</answer>."
_CITER = "Copy the report exactly, and add markers such as [1] after each claim that a source supports."


@dataclass(frozen=True)
class Worker:
    """One worker's task from the lead, its conversation, its sources and, at the end, its findings."""

    name: str
    task: str
    brief: str
    messages: tuple[Message, ...] = ()
    sources: tuple[tuple[str, str], ...] = ()  # that it retrieved: title and text
    used: int = 0
    reply: str | None = None  # waits for the others', so that all their calls run at once
    artifact: str | None = None

    def event(self, state: str, text: str = "") -> Event:
        return Event("delegation", "lead", self.task, self.name, state, text=text)


@dataclass(frozen=True)
class Research:
    """The question, the workers started so far, and the lead's report."""

    inquiry: Inquiry
    workers: tuple[Worker, ...] = ()
    rounds: int = 0
    report: str | None = None  # the lead's last reply

    @property
    def draft(self) -> str:
        return without_markers(re.sub("</?answer>", "", self.report or ""))

    @property
    def sources(self) -> dict[str, str]:
        return dict(source for worker in self.workers for source in worker.sources)


def delegate(brief: str) -> None:
    """Starts a worker. Say what it should find, and in what form."""


@with_arguments
class ResearchTeam(ToolUsing[Research]):
    """A lead delegates searches to parallel workers and writes a report. A citer adds the citations.

    The other arguments are those of `ToolUsing`.

    Args:
        max_workers: the most workers in an episode.
        max_rounds: the most rounds in which the lead may start workers.
        max_calls: the calls that each worker may make.
        shown_characters: how much of each worker's findings the lead sees.
        judge: a model that scores the report on a rubric, as a further part of the reward.
    """

    metadata = {**TextEnv.metadata, "name": "research_team_v0"}  # noqa: RUF012
    simultaneous = True

    max_workers: Annotated[int, Field(ge=1, le=32)] = 4
    max_rounds: PositiveInt = 4
    max_calls: Annotated[int, Field(ge=1, le=1000)] = 10
    shown_characters: PositiveInt = 600
    judge: Judge | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if "search" not in self.toolbox.tools:
            raise ValueError("citations are of what the tool named 'search' found, so 'tools' needs one")
        self.workers = [f"worker_{number + 1}" for number in range(self.max_workers)]
        self.possible_agents = ["lead", *self.workers, "citer"]
        self.delegation = Toolbox([delegate])

    def role(self, agent: str) -> str:
        return "worker" if agent in self.workers else agent

    def start(self, seed: int, split: Split) -> Research:
        return Research(self.inquiry(seed, split))

    def due(self, state: Research) -> Sequence[str]:
        busy = [worker.name for worker in state.workers if worker.artifact is None]
        return busy or ["lead" if state.report is None else "citer"]

    def prompt(self, state: Research, agent: str) -> Prompt:
        if agent == "lead":
            found = [
                f"{w.brief}: {shortened(w.artifact or '', self.shown_characters)}" for w in state.workers
            ]
            request = [state.inquiry.question, *found, f"Workers left: {self._workers_left(state)}"]
            return [
                self.system_message(_LEAD, self.delegation),
                {"role": "user", "content": "\n".join(request)},
            ]
        if agent == "citer":
            listed = [f"[{n}] {title}: {text}" for n, (title, text) in enumerate(state.sources.items(), 1)]
            request = [*listed, f"Question: {state.inquiry.question}", f"Report: {state.draft}"]
            return [{"role": "system", "content": _CITER}, {"role": "user", "content": "\n".join(request)}]
        worker = state.workers[self.workers.index(agent)]
        system = self.system_message(f"Make up to {self.max_calls} calls, then reply with what you found.")
        return [system, {"role": "user", "content": worker.brief}, *worker.messages]

    async def advance(self, state: Research, agent: str, reply: str) -> Transition[Research]:
        if agent == "lead":
            return self._lead(state, reply)
        if agent == "citer":
            return await self._grade(state, reply)
        workers = tuple(replace(w, reply=reply) if w.name == agent else w for w in state.workers)
        if any(worker.artifact is None and worker.reply is None for worker in workers):
            return Transition(replace(state, workers=workers))
        moved = await asyncio.gather(*(self._work(state.inquiry, worker) for worker in workers))
        events = [event for _, own in moved for event in own]
        return Transition(replace(state, workers=tuple(worker for worker, _ in moved)), events=events)

    def scripted_reply(self, state: Research, agent: str) -> str:
        inquiry = state.inquiry
        if agent == "lead":
            # Each hop of a generated question needs the one before; a file's are looked up at once.
            briefs = (inquiry.support or [inquiry.question])[len(state.workers) :][
                : self._workers_left(state)
            ]
            calls = "".join(as_tag("delegate", brief) for brief in briefs[: 1 if inquiry.clues else None])
            return calls or as_tag("answer", self.written_answer(inquiry))
        if agent == "citer":
            numbers = [n for n, title in enumerate(state.sources, 1) if title in inquiry.support] or [1]
            return state.draft + "".join(f" [{number}]" for number in numbers)
        worker = state.workers[self.workers.index(agent)]
        if not worker.used:
            return as_tag("search", worker.brief)
        return worker.sources[0][1] if worker.sources else "Nothing."

    def _workers_left(self, state: Research) -> int:
        return self.max_workers - len(state.workers) if state.rounds < self.max_rounds else 0

    def _lead(self, state: Research, reply: str) -> Transition[Research]:
        grant = Event("grant", "lead", names=tuple(self.workers), limit=self.max_workers)
        events = [] if state.rounds else [grant]
        started: list[Worker] = []
        for number, call in enumerate(self.delegation.parse(reply)):
            brief = shortened(str(call.arguments.get("brief", "")), 2000) if call.name == "delegate" else ""
            starts = bool(brief) and len(started) < self._workers_left(state)
            name = self.workers[len(state.workers) + len(started)] if starts else "nobody"
            worker = Worker(name, f"lead#{state.rounds + 1}.{number + 1}", brief)
            states = ("ready", "in_progress") if starts else ("canceled",)
            events += [worker.event("created", brief), *map(worker.event, states)]
            started += [worker] * starts
        if started:
            state = Research(state.inquiry, (*state.workers, *started), state.rounds + 1)
            return Transition(state, events=events)
        if not (last_tag("answer", reply) or "").strip():  # there is nothing to cite
            return Transition(state, done=True, events=[*events, Event("response", "lead")])
        return Transition(replace(state, report=reply), events=events)

    async def _work(self, inquiry: Inquiry, worker: Worker) -> tuple[Worker, list[Event]]:
        if (reply := worker.reply) is None:
            return worker, []
        calls = self.toolbox.parse(reply)
        done = await self.toolbox.run(worker.name, calls, worker.used, documents=inquiry.documents)
        worker = replace(worker, reply=None)
        if not calls:
            return replace(worker, artifact=reply), [*done.events, worker.event("completed", reply)]
        if worker.used > self.max_calls:  # it was refused before, and still calls
            ending = [worker.event("failed", note := "No findings: out of calls."), worker.event("error")]
            return replace(worker, artifact=note), [*done.events, *ending]
        searches = (result for call, result in zip(calls, done.results, strict=True) if call.name == "search")
        hits = [hit for result in searches if result.ok for hit in _HIT.findall(result.text)]
        messages = worker.messages + self.call_messages(reply, [result.text for result in done.results])
        worker = replace(worker, messages=messages, sources=(*worker.sources, *hits), used=done.used)
        return worker, done.events

    async def _grade(self, state: Research, cited: str) -> Transition[Research]:
        inquiry = state.inquiry
        answer = last_tag("answer", state.report or "")
        scores = {
            "answer": float(await self.graded(inquiry, answer)),
            "citations": citation_score(cited, state.draft, list(state.sources), inquiry.support),
        }
        success = min(scores.values()) == 1
        if self.judge:
            material = {**inquiry.for_judge(), "report": cited}
            calls = sum(worker.used for worker in state.workers)
            effort = {"sources": list(state.sources.items()), "tool_calls": calls}
            scores["rubric"] = await self.judge.score(CRITERIA, material | effort)
            success = success and round(scores["rubric"], 9) >= LEAST_RUBRIC_SCORE
        events = [Event("response", "citer")]
        reward = fmean(scores.values())
        vote = self.vote(answer)
        return Transition(state, reward, done=True, success=success, info=scores, events=events, answer=vote)
