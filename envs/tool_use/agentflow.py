"""The `agentflow` environment: four roles around a memory that only the environment writes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from pydantic import PositiveInt

from marl_llm import Message, Prompt, Split, TextEnv, Transition, is_cut_off
from marl_llm.tools import Event
from marl_llm_envs.common import after_echo, shortened, with_arguments
from marl_llm_envs.common.question_rows import Question
from marl_llm_envs.tool_use.base import ToolUsing, as_tag, last_tag

_INSTRUCTIONS = {
    "planner": "Give the next step: a tool's name, a colon, and what it should do.",
    "executor": "Carry out the step with a tool call.",
    "verifier": "Do the results answer the question? Say yes or no.",
    "generator": "Give only the final answer.",
}
_QUESTIONS = {"planner": "Next step?", "verifier": "Is that enough?", "generator": "What is the answer?"}
_GO_ON = re.compile(r"\W*(no|continue)\b", re.IGNORECASE)
# A question, a tool, its argument, its output, and the answer, which no generated problem has.
_EXAMPLES = {
    "math": [
        ("Al has 600 figs. He eats 100. How many now?", "python", "print(600 - 100)", "500", "500"),
        ("Jo has 300 nuts. She picks 400. How many now?", "python", "print(300 + 400)", "700", "700"),
    ],
    "facts": [("Who is the aunt of Zed?", "search", "Zed", "[Zed] The aunt of Zed is Una.", "Una")],
}


@dataclass(frozen=True)
class FlowState:
    """The question, the role that is due, the planner's step, and the memory of earlier steps."""

    question: Question
    due: str = "planner"
    step: str = ""
    memory: tuple[str, ...] = ()
    rounds: int = 0
    used: int = 0


@with_arguments
class AgentFlow(ToolUsing[FlowState]):
    """A planner, an executor and a verifier repeat tool calls, and then a generator answers.

    The other arguments are those of `ToolUsing`.

    Args:
        task: the kind of question.
        max_rounds: the most steps that the planner may give.
        examples: show each role worked examples before the question.
    """

    metadata = {**TextEnv.metadata, "name": "agentflow_v0"}  # noqa: RUF012
    possible_agents = list(_INSTRUCTIONS)  # noqa: RUF012

    task: Literal["math", "facts"] = "math"
    max_rounds: PositiveInt = 3
    examples: bool = False

    def start(self, seed: int, split: Split) -> FlowState:
        return FlowState(self.question(seed, split))

    def due(self, state: FlowState) -> Sequence[str]:
        return [state.due]

    def prompt(self, state: FlowState, agent: str) -> Prompt:
        instructions = _INSTRUCTIONS[agent]
        if agent == "planner":
            for name, tool in self.toolbox.tools.items():
                instructions += f"\n{name}: {tool.description}"
        plain = {"role": "system", "content": instructions}
        system = self.system_message(instructions) if agent == "executor" else plain
        shown = self._examples(agent) if self.examples else []
        return [system, *shown, {"role": "user", "content": _request(state, agent)}]

    async def advance(self, state: FlowState, agent: str, reply: str) -> Transition[FlowState]:
        if agent == "planner":
            return Transition(replace(state, due="executor", step=shortened(reply, 1000)))
        if agent == "executor":
            calls = self.toolbox.parse(reply)
            documents = state.question.documents
            done = await self.toolbox.run(agent, calls, state.used, documents=documents)
            outputs = [result.text for result in done.results]
            output = "\n".join(outputs) if calls else "no tool was called"
            memory = (*state.memory, _entry(state.step, output))
            state = FlowState(state.question, "verifier", "", memory, state.rounds + 1, done.used)
            return Transition(state, events=done.events)
        if agent == "verifier":
            if _GO_ON.match(reply) and state.rounds < self.max_rounds:
                memory = (*state.memory, "Verdict: not enough")
                return Transition(replace(state, due="planner", memory=memory))
            return Transition(replace(state, due="generator"))
        reply = after_echo(reply, _QUESTIONS[agent])
        answer = last_tag("answer", reply) or ("" if is_cut_off(reply) else reply)
        right = await self.graded(state.question, answer)
        return self.ended(state, float(right), right, answer, [Event("response", agent)])

    def draw(self, state: FlowState) -> str:
        return "\n".join([state.question.text, *state.memory])

    def scripted_reply(self, state: FlowState, agent: str) -> str:
        calls = self.scripted_calls(state.question)[state.rounds :]
        return _ideal_reply(agent, calls[0] if calls else None, self.written_answer(state.question))

    def _examples(self, agent: str) -> list[Message]:
        messages: list[Message] = []
        for question, tool, argument, output, answer in _EXAMPLES[self.task]:
            step = _ideal_reply("planner", (tool, argument), answer)
            pending = (tool, argument) if agent in ("planner", "executor") else None
            memory = () if pending else (_entry(step, output),)
            state = FlowState(Question(question, answer), agent, step, memory)
            messages.append({"role": "user", "content": _request(state, agent)})
            messages.append({"role": "assistant", "content": _ideal_reply(agent, pending, answer)})
        return messages


def _request(state: FlowState, agent: str) -> str:
    """Returns the user message. The executor reads the planner's step alone."""
    if agent == "executor":
        return state.step
    return "\n".join([state.question.text, *state.memory, _QUESTIONS[agent]])


def _entry(step: str, output: str) -> str:
    return f"Step: {step}\nResult: {output}"


def _ideal_reply(agent: str, call: tuple[str, str] | None, answer: str) -> str:
    if agent == "generator":
        return answer
    if agent == "verifier":
        return "no" if call else "yes"
    if call is None:
        return "none"
    return ": ".join(call) if agent == "planner" else as_tag(*call)
