"""The `memact` environment: the agent edits its own context with a tool.

An edit ends the reply, and the next one starts from the edited context. So each segment is a
decision of its own, and is trained under the very prompt that it was sampled from.
"""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from marl_llm import Prompt, Split, TextEnv, Transition
from marl_llm.tools import Event, Tool, ToolError
from marl_llm_envs.common import with_arguments
from marl_llm_envs.common.question_rows import Question
from marl_llm_envs.tool_use.base import ToolUsing, as_tag, last_tag, paused_in_thought

PRUNE = "prune_context"


class Record(NamedTuple):
    """One call and its result in the agent's context, with the id by which it can be deleted."""

    id: int
    call: str  # all that the agent wrote since the result before
    result: str


@dataclass(frozen=True)
class Context:
    """The question, the records that the agent has kept, and its counts of calls and edits."""

    question: Question
    records: tuple[Record, ...] = ()
    written: str = ""  # in this segment
    used: int = 0
    edits: int = 0


def prune_context(memory: str, delete_ids: list[int], known: Collection[int]) -> list[int]:
    """Deletes the results with these ids from your context, and keeps the memory."""
    deleted = [id for id in known if id in delete_ids]
    if not memory.strip() or not deleted:
        raise ToolError(f"Error: give a memory, and ids out of {list(known)}.")
    return deleted


@with_arguments
class MemAct(ToolUsing[Context]):
    """One agent searches, and replaces old results by a summary. See `ToolUsing` for arguments."""

    metadata = {**TextEnv.metadata, "name": "memact_v0"}  # noqa: RUF012
    possible_agents = ["agent"]  # noqa: RUF012
    own_tools = (Tool(prune_context, characters=10_000, context={"known": ()}),)

    def start(self, seed: int, split: Split) -> Context:
        return Context(self.question(seed, split))

    def prompt(self, state: Context, agent: str) -> Prompt:
        kept = [record.call + _shown(record) for record in state.records]
        instructions = "Use tools, keep your context short, and end with <answer>result</answer>."
        request = "\n".join([state.question.text, *kept])
        return [self.system_message(instructions), {"role": "user", "content": request}]

    def pause_at(self, state: Context, agent: str) -> Sequence[str]:
        return [*self.toolbox.pauses, "</answer>"]

    async def advance(self, state: Context, agent: str, reply: str) -> Transition[Context]:
        question = state.question
        written = state.written + reply
        calls = self.toolbox.parse(reply)[:1]
        known = [record.id for record in state.records]
        documents = question.documents
        done = await self.toolbox.run(agent, calls, state.used, documents=documents, known=known)
        if not calls and paused_in_thought(written, reply):
            return Transition(replace(state, written=written), splice="", events=done.events)
        if not calls or done.used > self.max_calls:
            answer = None if calls else last_tag("answer", written)
            right = await self.graded(question, answer)
            events = [*done.events, Event("response", agent)]
            info = {"edits": state.edits}
            reward = -0.1 if calls else float(right)
            return self.ended(state, reward, right, answer, events, info)
        (result,) = done.results
        record = Record(done.used, reply.strip(), result.text)
        if calls[0].name == PRUNE and result.ok:
            deleted = json.loads(result.text)
            kept = [earlier for earlier in state.records if earlier.id not in deleted]
            records = (*kept, record._replace(result=f"deleted {result.text}"))
            edited = Context(question, records, "", done.used, state.edits + 1)
            return Transition(edited, events=done.events)
        state = replace(state, records=(*state.records, record), written=written, used=done.used)
        return Transition(state, splice=_shown(record), events=done.events)

    def scripted_reply(self, state: Context, agent: str) -> str:
        calls = self.scripted_calls(state.question)[state.used - state.edits :]
        if not calls:
            return as_tag("answer", self.written_answer(state.question))
        if state.written and state.used + len(calls) < self.max_calls:
            last = state.records[-1]
            memory = last.result.partition("\n")[0].partition("] ")[2] or "Nothing."
            return as_tag(PRUNE, json.dumps({"memory": memory, "delete_ids": [last.id]}))
        return as_tag(*calls[0])


def _shown(record: Record) -> str:
    return as_tag("result", f"id {record.id}: {record.result}")
