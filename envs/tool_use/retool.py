"""The `retool` environment: one agent calls tools within its reply, and reads their output."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from marl_llm import Message, Prompt, Split, TextEnv, Transition
from marl_llm.tools import Event
from marl_llm_envs.common import with_arguments
from marl_llm_envs.common.question_rows import Question
from marl_llm_envs.tool_use.base import ToolUsing, as_tag, last_tag, paused_in_thought


@dataclass(frozen=True)
class Solving:
    """The question, what the agent has written so far, and its count of calls."""

    question: Question
    written: str = ""  # by the agent, without the tools' output
    messages: tuple[Message, ...] = ()  # in the chat format, where each call ends a reply
    used: int = 0


@with_arguments
class ReTool(ToolUsing[Solving]):
    """One agent solves a problem with tool calls, for +1 or -1. See `ToolUsing` for arguments."""

    metadata = {**TextEnv.metadata, "name": "retool_v0"}  # noqa: RUF012
    possible_agents = ["solver"]  # noqa: RUF012
    python_name = "code"

    task: Literal["math", "facts"] = "math"

    def start(self, seed: int, split: Split) -> Solving:
        return Solving(self.question(seed, split))

    def prompt(self, state: Solving, agent: str) -> Prompt:
        rules = "Use tools if they help, and end with <answer>result</answer>."
        system = self.system_message(rules)
        return [system, {"role": "user", "content": state.question.text}, *state.messages]

    def pause_at(self, state: Solving, agent: str) -> Sequence[str]:
        return [*self.toolbox.pauses, "</answer>"] if self.call_format == "tags" else ()

    async def advance(self, state: Solving, agent: str, reply: str) -> Transition[Solving]:
        question = state.question
        written = state.written + reply
        # One refusal tells the agent that its budget is spent. Its next reply counts as the last.
        calls = self.toolbox.parse(reply) if state.used <= self.max_calls else []
        done = await self.toolbox.run(agent, calls, state.used, documents=question.documents)
        outputs = [result.text for result in done.results]
        if calls and self.call_format == "chat":
            messages = state.messages + self.call_messages(reply, outputs)
            # Paid now and given back at the end, or running into a limit would beat a wrong answer.
            owed = 0.0 if state.messages else -1.0
            return Transition(Solving(question, "", messages, done.used), owed, events=done.events)
        if calls or (self.call_format == "tags" and paused_in_thought(written, reply)):
            splice = "".join(as_tag("interpreter", output) for output in outputs)
            state = Solving(question, written, (), done.used)
            return Transition(state, splice=splice, events=done.events)
        answer = last_tag("answer", written)
        right = await self.graded(question, answer)
        events = [*done.events, Event("response", agent)]
        reward = 1.0 if right else -1.0
        if state.messages:
            reward += 1.0  # what the first call paid
        return self.ended(state, reward, right, answer, events)

    def scripted_reply(self, state: Solving, agent: str) -> str:
        calls = self.scripted_calls(state.question)[state.used :]
        return as_tag(*calls[0]) if calls else as_tag("answer", self.written_answer(state.question))
