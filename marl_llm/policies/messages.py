"""Chat messages in the other shapes that some chat templates need."""

import json
import re
from collections.abc import Sequence

from marl_llm.tools.calls import parse_calls
from marl_llm.types import Message

THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning")  # each template reads one of them


def thought_of(message: Message) -> str:
    """Returns the thought that `message` has beside its content; empty if it has none."""
    return next((message[key] for key in THOUGHT_KEYS if message.get(key)), "")


def with_inline_thought(message: Message) -> str:
    """Returns the content of `message`, after its thought in `<think>`."""
    thought = thought_of(message)
    return f"<think>{thought}</think>{message['content']}" if thought else message["content"]


def without_system(messages: Sequence[Message]) -> list[Message]:
    """Moves the first message, which is the system's, to the start of the user's."""
    system, *rest = messages
    if not rest or rest[0]["role"] != "user":
        return [{**system, "role": "user"}, *rest]
    return [{**rest[0], "content": f"{system['content']}\n\n{rest[0]['content']}"}, *rest[1:]]


def in_parts(messages: Sequence[Message]) -> list[Message]:
    """Makes each content a list of one text part."""
    return [{**each, "content": [{"type": "text", "text": each["content"]}]} for each in messages]


def with_arguments_as_text(message: Message) -> Message:
    """Writes the arguments of any `tool_calls` as JSON."""
    calls = [
        {**call, "function": {**function, "arguments": json.dumps(function["arguments"], ensure_ascii=False)}}
        for call in message.get("tool_calls", ())
        for function in [call["function"]]
    ]
    return {**message, "tool_calls": calls} if calls else message


def with_tool_calls(reply: Message, outputs: Sequence[Message]) -> list[Message] | None:
    """Moves the calls in the text of `reply` to `tool_calls`; None unless each has one of the `outputs`."""
    calls = parse_calls(reply["content"], {})
    if len(calls) != len(outputs) or any(call.fault for call in calls):
        return None
    ids = [f"call{number:05d}" for number in range(len(calls))]  # Mistral's have nine characters
    listed = [
        {"id": own, "type": "function", "function": {"name": call.name, "arguments": dict(call.arguments)}}
        for own, call in zip(ids, calls, strict=True)
    ]
    rest = re.sub(r"<tool_call>.*?(?:</tool_call>|\Z)", "", reply["content"], flags=re.DOTALL)
    named = zip(outputs, calls, ids, strict=True)
    return [
        {**reply, "content": rest.strip() if "<tool_call>" in reply["content"] else "", "tool_calls": listed},
        *({"name": call.name, "tool_call_id": own, **output} for output, call, own in named),
    ]
