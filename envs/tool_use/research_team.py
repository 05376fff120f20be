"""The `research_team` environment: a lead, workers who each search on their own, and a citer."""

import asyncio
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Annotated

from pydantic import Field, PositiveInt

from marl_llm import Judge, Message, Prompt, Split, TextEnv, Transition
from marl_llm.tools import Event, Toolbox
from marl_llm_envs.common import shortened, with_arguments
from marl_llm_envs.common.question_rows import Question
from marl_llm_envs.tool_use.base import ToolUsing, as_tag, last_tag
from marl_llm_envs.tool_use.questions import for_judge

_MARKER = re.compile(r" ?\[(\d{1,4})\]")


def without_markers(text: str) -> str:
    return _MARKER.sub("", text).strip()


def citation_score(cited: str, draft: str, titles: Sequence[str], support: Collection[str]) -> float:
    """Returns the F1 of the cited titles; 0 for a changed draft or a made-up source."""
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
    """One worker's task from the lead, its conversation, its sources and its findings."""

    name: str
    task: str
    brief: str
    messages: tuple[Message, ...] = ()
    sources: tuple[tuple[str, str], ...] = ()  # that it retrieved: title and text
    used: int = 0
    reply: str | None = None  # waits for the others', so that all their calls run at once
    findings: str | None = None  # its last reply, once it has ended

    def event(self, state: str, text: str = "") -> Event:
        return Event("delegation", "lead", self.task, self.name, state, text=text)


@dataclass(frozen=True)
class Research:
    """The question, the workers started so far, and the lead's report."""

    question: Question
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
    """A lead delegates searches to parallel workers and writes a report. A citer adds citations.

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
        return Research(self.question(seed, split))

    def due(self, state: Research) -> Sequence[str]:
        busy = [worker.name for worker in state.workers if worker.findings is None]
        return busy or ["lead" if state.report is None else "citer"]

    def prompt(self, state: Research, agent: str) -> Prompt:
        if agent == "lead":
            request = [state.question.text]
            for worker in state.workers:
                findings = shortened(worker.findings or "", self.shown_characters)
                request.append(f"{worker.brief}: {findings}")
            request.append(f"Workers left: {self._workers_left(state)}")
            system = self.system_message(_LEAD, self.delegation)
            return [system, {"role": "user", "content": "\n".join(request)}]
        if agent == "citer":
            numbered = enumerate(state.sources.items(), 1)
            request = [f"[{number}] {title}: {text}" for number, (title, text) in numbered]
            request += [f"Question: {state.question.text}", f"Report: {state.draft}"]
            system = {"role": "system", "content": _CITER}
            return [system, {"role": "user", "content": "\n".join(request)}]
        worker = state.workers[self.workers.index(agent)]
        rules = f"Make up to {self.max_calls} calls, then reply with what you found."
        system = self.system_message(rules)
        return [system, {"role": "user", "content": worker.brief}, *worker.messages]

    async def advance(self, state: Research, agent: str, reply: str) -> Transition[Research]:
        if agent == "lead":
            return self._lead(state, reply)
        if agent == "citer":
            return await self._grade(state, reply)
        workers = tuple(replace(w, reply=reply) if w.name == agent else w for w in state.workers)
        if any(worker.findings is None and worker.reply is None for worker in workers):
            return Transition(replace(state, workers=workers))
        moved = await asyncio.gather(*(self._work(state.question, worker) for worker in workers))
        workers = tuple(worker for worker, _ in moved)
        events = [event for _, worker_events in moved for event in worker_events]
        return Transition(replace(state, workers=workers), events=events)

    def scripted_reply(self, state: Research, agent: str) -> str:
        question = state.question
        if agent == "lead":
            briefs = (question.support or [question.text])[len(state.workers) :]
            briefs = briefs[: self._workers_left(state)]
            if question.clues:  # each hop of a generated question needs the one before
                briefs = briefs[:1]
            calls = "".join(as_tag("delegate", brief) for brief in briefs)
            return calls or as_tag("answer", self.written_answer(question))
        if agent == "citer":
            sources = enumerate(state.sources, 1)
            numbers = [number for number, title in sources if title in question.support]
            return state.draft + "".join(f" [{number}]" for number in numbers or [1])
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
            brief = str(call.arguments.get("brief", "")) if call.name == "delegate" else ""
            brief = shortened(brief, 2000)
            starts = bool(brief) and len(started) < self._workers_left(state)
            name = self.workers[len(state.workers) + len(started)] if starts else "nobody"
            worker = Worker(name, f"lead#{state.rounds + 1}.{number + 1}", brief)
            states = ("ready", "in_progress") if starts else ("canceled",)
            events += [worker.event("created", brief), *map(worker.event, states)]
            if starts:
                started.append(worker)
        if started:
            state = Research(state.question, (*state.workers, *started), state.rounds + 1)
            return Transition(state, events=events)
        if not (last_tag("answer", reply) or "").strip():  # there is nothing to cite
            return Transition(state, done=True, events=[*events, Event("response", "lead")])
        return Transition(replace(state, report=reply), events=events)

    async def _work(self, question: Question, worker: Worker) -> tuple[Worker, list[Event]]:
        reply = worker.reply
        if reply is None:
            return worker, []
        calls = self.toolbox.parse(reply)
        done = await self.toolbox.run(worker.name, calls, worker.used, documents=question.documents)
        worker = replace(worker, reply=None)
        if not calls:
            events = [*done.events, worker.event("completed", reply)]
            return replace(worker, findings=reply), events
        if worker.used > self.max_calls:  # it was refused before, and still calls
            note = "No findings: out of calls."
            ending = [worker.event("failed", note), worker.event("error")]
            return replace(worker, findings=note), [*done.events, *ending]
        sources = list(worker.sources)
        for call, result in zip(calls, done.results, strict=True):
            if call.name == "search" and result.ok:
                sources += _HIT.findall(result.text)
        outputs = [result.text for result in done.results]
        messages = worker.messages + self.call_messages(reply, outputs)
        worker = replace(worker, messages=messages, sources=tuple(sources), used=done.used)
        return worker, done.events

    async def _grade(self, state: Research, cited: str) -> Transition[Research]:
        question = state.question
        answer = last_tag("answer", state.report or "")
        scores = {
            "answer": float(await self.graded(question, answer)),
            "citations": citation_score(cited, state.draft, list(state.sources), question.support),
        }
        success = min(scores.values()) == 1
        if self.judge:
            material = {**for_judge(question), "report": cited}
            calls = sum(worker.used for worker in state.workers)
            effort = {"sources": list(state.sources.items()), "tool_calls": calls}
            scores["rubric"] = await self.judge.score(CRITERIA, material | effort)
            success = success and round(scores["rubric"], 9) >= LEAST_RUBRIC_SCORE
        events = [Event("response", "citer")]
        return self.ended(state, fmean(scores.values()), success, answer, events, scores)
