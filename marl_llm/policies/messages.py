"""Chat messages in the other shapes that some chat templates need."""

import json
import secrets
from collections.abc import Sequence
from typing import Any

from marl_llm.tools.calls import parse_calls, text_beside_calls
from marl_llm.types import Message

# Chat templates get each content as one string, in which this marks a picture. No text holds it.
PICTURE = f"\ufffc{secrets.token_hex(8)}"
THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning")  # each template reads one of them
_TOOLS_INTRODUCTION = (
    'To use a tool, write <tool_call>{"name": ..., "arguments": {...}}</tool_call>. The tools:'
)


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


def in_parts(message: Message) -> Message:
    """Makes the content a list of parts, with an image part for each `PICTURE` in it."""
    first, *rest = message["content"].split(PICTURE)
    parts = [{"type": "text", "text": first}] if first or not rest else []
    for text in rest:
        parts.append({"type": "image"})
        if text:
            parts.append({"type": "text", "text": text})
    return {**message, "content": parts}


def with_arguments_as_text(message: Message) -> Message:
    """Writes the arguments of any `tool_calls` as JSON."""
    calls = []
    for call in message.get("tool_calls", ()):
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append({**call, "function": {**call["function"], "arguments": arguments}})
    return {**message, "tool_calls": calls} if calls else message


def with_inline_calls(message: Message) -> Message:
    """Moves any `tool_calls` to the content, in `<tool_call>`."""
    inlined = dict(message)
    for call in inlined.pop("tool_calls", None) or ():
        written = json.dumps(call["function"], ensure_ascii=False)
        inlined["content"] += f"<tool_call>{written}</tool_call>"
    return inlined


def with_tools_as_text(messages: Sequence[Message], tools: Sequence[Message]) -> list[Message]:
    """Describes `tools` in the system message, and makes calls and results ordinary turns."""
    chat: list[dict[str, Any]] = []
    for before, message in zip([{"role": ""}, *messages], messages, strict=False):
        result = f"<tool_response>{message['content']}</tool_response>"
        if message["role"] != "tool":
            chat.append(dict(with_inline_calls(message)))
        elif before["role"] == "tool":
            chat[-1]["content"] += f"\n{result}"
        else:
            chat.append({"role": "user", "content": result})
    if tools:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        given = f"{chat.pop(0)['content']}\n\n" if chat[0]["role"] == "system" else ""
        chat.insert(0, {"role": "system", "content": f"{given}{_TOOLS_INTRODUCTION}\n{listed}"})
    return list(chat)


def with_tool_calls(reply: Message, outputs: Sequence[Message]) -> list[Message] | None:
    """Moves the calls in the text of `reply` to `tool_calls`; None unless each has an output."""
    calls = parse_calls(reply["content"], {})
    if len(calls) != len(outputs) or any(call.fault for call in calls):
        return None
    tool_calls, results = [], []
    for number, (call, output) in enumerate(zip(calls, outputs, strict=True)):
        call_id = f"call{number:05d}"  # Mistral's have nine characters
        function = {"name": call.name, "arguments": dict(call.arguments)}
        tool_calls.append({"id": call_id, "type": "function", "function": function})
        results.append({"name": call.name, "tool_call_id": call_id, **output})
    content = text_beside_calls(reply["content"])
    return [{**reply, "content": content, "tool_calls": tool_calls}, *results]
