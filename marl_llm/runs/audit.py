"""Checks the recorded events of every branch of every episode."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from marl_llm.runs.rollouts import paths_through, read_rows
from marl_llm.runs.run import Run
from marl_llm.types import Event

_TREE_COLUMNS = ["decision", "candidate", "parent_decision", "parent_candidate"]
_COLUMNS = ["episode", "seed", *_TREE_COLUMNS, "last", "ending", "events"]
_STARTS = ("dispatching", "in_progress")
_FINAL = ("completed", "error", "canceled")
_NEXT = {
    "created": ("awaiting_dependency", "ready"),
    "awaiting_dependency": ("ready",),
    "ready": _STARTS,
    "dispatching": ("in_progress", "failed"),
    "in_progress": ("completed", "failed"),
    "failed": ("retry_scheduled", "fallback_selected", "error"),
    "retry_scheduled": ("dispatching",),
    "fallback_selected": ("dispatching", "failed"),
}


class Violation(NamedTuple):
    """A property that an episode's events break, and how they break it."""

    property: str
    message: str


def violations(events: Sequence[Event], finished: bool) -> Iterator[Violation]:
    """Yields each violation in `events`. A missing event counts only in a `finished` episode."""
    grants: dict[str, Event] = {}
    states: dict[str, str] = {}
    needs: dict[str, Sequence[str]] = {}
    started: set[str] = set()
    spent: Counter[str] = Counter()
    responded = False
    for event in events:
        task, agent = event.task, event.agent
        if event.kind == "grant":
            grants[agent] = event
        elif event.kind == "response":
            responded = True
            for other, state in states.items():
                if other not in started and state != "canceled":
                    yield Violation("response_last", f"{agent} responded before {other} was started")
        else:
            if event.state not in _may_follow(states.get(task)):
                before = states.get(task, "nothing")
                yield Violation("lifecycle", f"{task} became {event.state} from {before}")
            if responded and task not in states:
                yield Violation("response_last", f"{task} was created after the response")
            needs.setdefault(task, event.names)
            states[task] = event.state
            if event.state in _STARTS:
                if task not in started:
                    spent[agent] += 1
                missing = [need for need in needs[task] if states.get(need) != "completed"]
                yield from _at_start(event, grants.get(agent), missing, spent[agent])
                started.add(task)
    if finished:
        for task, state in states.items():
            if state not in _FINAL:
                yield Violation("ends", f"{task} was left {state}")
        if events and not responded:
            yield Violation("responds", "the episode ended with no response")


def _may_follow(state: str | None) -> tuple[str, ...]:
    if state is None:
        return ("created",)
    return (*_NEXT[state], "canceled") if state in _NEXT else ()


def _at_start(event: Event, grant: Event | None, missing: list[str], spent: int) -> Iterator[Violation]:
    if missing:
        yield Violation("inputs_first", f"{event.task} started before {', '.join(missing)} completed")
    if grant is None or event.executor not in grant.names:
        yield Violation("granted", f"{event.agent} used {event.executor}, which it was not granted")
    elif grant.limit is not None and spent > grant.limit:
        yield Violation("budget", f"{event.task} passed {event.agent}'s budget of {grant.limit}")


@dataclass
class Audit:
    """The result of `audit`: counts of what was checked, and the violations."""

    episodes: int = 0  # that have events
    tasks: int = 0
    unfinished: int = 0  # trajectories that one of the run's limits cut short
    broken: dict[str, list[Violation]] = field(default_factory=dict)  # by a name for the episode


def audit(run: Run) -> Audit:
    """Checks the tool calls and delegations that `run` recorded."""
    result = Audit()
    for source in run.sources:
        for step, path in run.files(source).items():
            episodes: dict[int, list[dict[str, Any]]] = defaultdict(list)
            for row in read_rows([path], _COLUMNS, {}).to_pylist():
                episodes[row["episode"]].append(row)
            for number, rows in episodes.items():
                if any(row["events"] for row in rows):
                    name = f"{source}, step {step}, episode {number}, seed {rows[0]['seed']}"
                    _check(name, rows, result)
    return result


def _check(name: str, rows: list[dict[str, Any]], result: Audit) -> None:
    """Adds one episode, given as its `rows`, to the audit."""
    result.episodes += 1
    result.tasks += sum(event.state == "created" for event in _events(rows))
    broken: list[Violation] = []
    for path in paths_through(rows):
        end = path[-1]
        finished = end["last"] and end["ending"] in ("terminated", "truncated")
        if end["last"] and not finished:
            result.unfinished += 1
        broken += violations(_events(path), finished)
    if broken:
        result.broken[name] = list(dict.fromkeys(broken))


def _events(rows: Sequence[dict[str, Any]]) -> list[Event]:
    return [Event(**event) for row in rows for event in row["events"] or ()]
