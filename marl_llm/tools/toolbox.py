"""Runs an agent's tool calls concurrently, within a budget, and records what became of each."""

import asyncio
import json
from collections.abc import Callable, Iterable, Sequence
from graphlib import TopologicalSorter
from typing import Any, NamedTuple

from marl_llm.errors import InputError
from marl_llm.tools.calls import NATIVE_TAG, ToolCall, parse_calls
from marl_llm.tools.tool import Result, Tool
from marl_llm.types import Event


class CallResults(NamedTuple):
    """The results of a batch of calls, their events, and the agent's count of calls so far."""

    results: list[Result]  # in the order of the calls
    events: list[Event]  # for `Transition.events`
    used: int  # to pass to the next `run` of this agent and episode


class Toolbox:
    """An agent's tools and its budget of calls. It holds no state, so one serves all episodes.

    Args:
        tools: `Tool`s, or typed functions, which get the default limits.
        max_calls: the calls that an agent may make in an episode. Further ones are refused.
    """

    def __init__(self, tools: Iterable[Tool | Callable[..., Any]], max_calls: int = 8) -> None:
        listed = [tool if isinstance(tool, Tool) else Tool(tool) for tool in tools]
        self.tools = {tool.name: tool for tool in listed}
        self.max_calls = max_calls
        if len(self.tools) < len(listed):
            raise InputError(f"Two tools have one name: {[tool.name for tool in listed]}.")

    @property
    def pauses(self) -> list[str]:
        """The strings that a call ends with, for `TextEnv.pause_at`."""
        return [f"</{tag}>" for tag in (*self.tools, NATIVE_TAG)]

    @property
    def schemas(self) -> list[dict[str, Any]]:
        """The tools' schemas, to put under `tools` in a prompt's first message."""
        return [tool.schema for tool in self.tools.values()]

    def describe(self) -> str:
        """Returns a line for each tool, which shows the agent how to call it in tags."""
        lines = []
        for name, tool in self.tools.items():
            names = list(tool.parameters["properties"])
            if len(names) < 2:
                form = "".join(names)
            else:
                form = "{" + ", ".join(f'"{parameter}": ...' for parameter in names) + "}"
            lines.append(f"<{name}>{form}</{name}> {tool.description}".strip())
        return "\n".join(lines)

    def parse(self, reply: str) -> list[ToolCall]:
        """Returns the tool calls in a reply, whether in tags or in a chat template's format.

        Args:
            reply: the agent's text.
        """
        return parse_calls(reply, self.tools)

    async def run(self, agent: str, calls: Sequence[ToolCall], used: int = 0, **context: Any) -> CallResults:
        """Runs the calls concurrently, each after those that it `needs`.

        Args:
            agent: the agent that made the calls.
            calls: as `parse` returns them.
            used: the agent's earlier calls in this episode, refused ones too.
            **context: values for the tools' parameters that the agent does not see.

        Returns:
            The `results` in the order of the calls, the `events` for `Transition.events`, and the new `used`.
        """
        events = [] if used else [Event("grant", agent, names=tuple(self.tools), limit=self.max_calls)]
        tasks = [f"{agent}#{used + number + 1}" for number in range(len(calls))]
        results: dict[int, Result] = {}

        def record(number: int, state: str, text: str = "", needs: Sequence[int] = ()) -> None:
            needed = tuple(tasks[need] for need in needs)
            events.append(Event("call", agent, tasks[number], calls[number].name, state, needed, text))

        for number, call in enumerate(calls):
            record(number, "created", json.dumps(call.arguments)[:4000], call.needs)
            if call.needs:
                record(number, "awaiting_dependency")

        order = TopologicalSorter({number: call.needs for number, call in enumerate(calls)})
        order.prepare()
        while wave := sorted(order.get_ready()):
            for number in wave:
                call = calls[number]
                has_inputs = all(results[need].ok for need in call.needs)
                if refusal := self._refusal(call, used + number, has_inputs):
                    results[number] = Result(f"Error: {refusal}.", False)
                    record(number, "canceled", text=results[number].text)
                else:
                    record(number, "ready")
                    record(number, "in_progress")
            started = [number for number in wave if number not in results]
            running = (self.tools[calls[n].name].run(calls[n].arguments, context) for n in started)
            for number, result in zip(started, await asyncio.gather(*running), strict=True):
                results[number] = result
                if result.ok:
                    record(number, "completed", result.text)
                else:
                    record(number, "failed", result.text)
                    record(number, "error")
            order.done(*wave)
        return CallResults([results[number] for number in range(len(calls))], events, used + len(calls))

    def _refusal(self, call: ToolCall, used: int, has_inputs: bool) -> str:
        """Why the call is not run; empty if it is."""
        if used >= self.max_calls:
            return f"all {self.max_calls} calls are used up"
        if call.fault:
            return call.fault
        if call.name not in self.tools:
            return f"there is no tool {call.name!r}; use {' or '.join(self.tools)}"
        return "" if has_inputs else "a call that this one needs has failed"
