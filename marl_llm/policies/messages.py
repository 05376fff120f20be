"""Converts between the common form of a chat and those of the model families.

Messages get the shapes that a template needs. A reply's markers become `<think>` and `<tool_call>`.
"""

import json
import re
import secrets
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from marl_llm.tools.calls import parse_calls, text_beside_calls
from marl_llm.types import Message

# Chat templates get each content as one string, in which this marks a picture. No text holds it.
PICTURE = f"\ufffc{secrets.token_hex(8)}"
THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning")  # each template reads one of them
_TOOLS_INTRODUCTION = (
    'To use a tool, write <tool_call>{"name": ..., "arguments": {...}}</tool_call>. The tools:'
)


# Messages, for a template


def thought_of(message: Message) -> str:
    """Returns the thought that `message` has beside its content; empty if it has none."""
    return next((message[key] for key in THOUGHT_KEYS if message.get(key)), "")


def with_inline_thought(message: Message) -> str:
    """Returns the content of `message`, after its thought in `<think>`."""
    thought = thought_of(message)
    return f"<think>{thought}</think>{message['content']}" if thought else message["content"]


def with_system_as_user(messages: Sequence[Message], start: int) -> list[Message]:
    """Makes the system messages from `start` on the user's, joined to any turn of the user beside."""
    chat = list(messages[:start])
    after_system = False
    for message in messages[start:]:
        is_system = message["role"] == "system"
        role = "user" if is_system else message["role"]
        if (is_system or after_system) and chat and chat[-1]["role"] == role == "user":
            chat[-1] = _joined(chat[-1], message)
        else:
            chat.append({**message, "role": role})
        after_system = is_system
    return chat


def with_runs_joined(messages: Sequence[Message], *roles: str) -> list[Message]:
    """Makes one message of those that follow one another with the same one of `roles`."""
    chat: list[Message] = []
    for message in messages:
        repeats_role = chat and chat[-1]["role"] == message["role"] in roles
        if repeats_role and not chat[-1].get("tool_calls"):
            chat[-1] = _joined(chat[-1], message)
        else:
            chat.append(message)
    return chat


def _joined(first: Message, second: Message) -> Message:
    content = f"{first['content']}\n\n{second['content']}"
    return {**first, **second, "role": first["role"], "content": content}


def with_inline_name(message: Message) -> Message:
    """Moves the `name` of a message's speaker to the start of what it says."""
    if message["role"] == "tool" or not (message.get("name") and message["content"]):
        return message
    inlined = dict(message)
    thought, closing, said = inlined["content"].partition("</think>")
    if not (closing and thought.lstrip().startswith("<think>")):
        thought, closing, said = "", "", inlined["content"]
    inlined["content"] = f"{thought}{closing}{inlined.pop('name')}: {said}"
    return inlined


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


# Replies, from a model

_NAME = r"([\w.-]{1,100})"
_HEADER = r"(?:<\|start\|>assistant|\A)((?:[^<]|<\|(?:channel|constrain)\|>){0,200})<\|message\|>"
_Replacement = str | Callable[[re.Match[str]], str]
_GEMMA_QUOTE = '<|"|>'


class Form(NamedTuple):
    """One family's markers."""

    sign: str  # a model has the form if this is in its chat template or is one of its tokens
    thought: tuple[str, str] | None = None  # what opens and closes one
    calls: tuple[str, str] | None = None  # the same, around calls that `tools.calls` can read
    rewrites: tuple[tuple[str, _Replacement], ...] = ()  # patterns, for all else


def _call(name: str, arguments: str) -> str:
    return f'<tool_call>{{"name": {json.dumps(name)}, "arguments": {arguments.strip()}}}</tool_call>'


def _json_call(match: re.Match[str]) -> str:
    return _call(match[1], match[2])


def _addressed(match: re.Match[str]) -> str:
    """One message of gpt-oss or Muse, whose header names its channel or its recipient."""
    header, body, end = match.groups()
    recipient = re.search(rf"to=(?:functions\.)?{_NAME}", header)
    if recipient and recipient[1] not in ("self", "user"):
        return body if "<atem:invoke" in body else _call(recipient[1], body)
    if "analysis" in header or (recipient and recipient[1] == "self"):
        return f"<think>{body}{'</think>' if end else ''}"
    return body


def _gemma_call(match: re.Match[str]) -> str:
    """Its arguments are JSON with bare keys, and with a token around strings."""
    parts = match[2].split(_GEMMA_QUOTE)
    parts[::2] = (re.sub(r"(?<=[{,])\s*([\w.-]+)\s*:", r'"\1":', part) for part in parts[::2])
    parts[1::2] = map(json.dumps, parts[1::2])
    return _call(match[1], "".join(parts))


def _invocations(prefix: str, block: str) -> Form:
    """Calls in XML, which become Qwen3-Coder's."""
    rewrites = (
        (rf"</?{prefix}(?:{block})>", ""),
        (rf'<{prefix}invoke name="{_NAME}">', r"<tool_call><function=\1>"),
        (rf'<{prefix}parameter name="{_NAME}"(?: string="\w+")?>', r"<parameter=\1>\n"),
        (rf"</{prefix}parameter>", "\n</parameter>"),
        (rf"</{prefix}invoke>", "</function></tool_call>"),
    )
    return Form(prefix.removesuffix(" ?"), rewrites=rewrites)


_BEGIN, _SEP, _END, _BLOCK = (  # DeepSeek's
    f"<\uff5ctool {words}\uff5c>".replace(" ", "\u2581")
    for words in ("call begin", "sep", "call end", "calls (begin|end)")
)
FORMS = (
    Form(  # gpt-oss and Muse
        "<|message|>",
        rewrites=(
            # A piece after a pause has no header. It ends a thought if another message follows.
            (r"\A((?:(?!<\|message\|>).)*?)<\|(?:end|eom)\|>(?=<\|start\|>)", r"\1</think>"),
            (rf"{_HEADER}(.*?)(?:(<\|(?:end|eom|eot|call|return)\|>)|(?=<\|start\|>)|\Z)", _addressed),
            (r"(?:<\|start\|>|\A<\|channel\|>).*", ""),  # cut off within a header
        ),
    ),
    Form(
        "<channel|>",
        thought=("<|channel>thought\n", "<channel|>"),
        rewrites=((r"<\|channel>\w*", "<think>"),),
    ),
    Form("<tool_call|>", rewrites=((rf"<\|tool_call>call:{_NAME}(.*?)(?:<tool_call\|>|\Z)", _gemma_call),)),
    Form("[THINK]", thought=("[THINK]", "[/THINK]")),  # Mistral
    Form(
        "[ARGS]",
        rewrites=(
            (rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w*)?\[ARGS\](.*?)(?=\[TOOL_CALLS\]|\Z)", _json_call),
        ),
    ),
    # Older Mistral models write a JSON list of calls.
    Form("[TOOL_CALLS]", rewrites=((r"\[TOOL_CALLS\]\s*(\[.*)", r"<tool_call>\1</tool_call>"),)),
    Form("<|START_THINKING|>", thought=("<|START_THINKING|>", "<|END_THINKING|>")),  # Command
    Form(
        "<seed:think>",
        thought=("<seed:think>", "</seed:think>"),
        calls=("<seed:tool_call>", "</seed:tool_call>"),
    ),
    Form("<|tool_call_start|>", calls=("<|tool_call_start|>", "<|tool_call_end|>")),  # LFM2
    Form("<function_calls>", calls=("<function_calls>", "</function_calls>")),  # OLMo 3
    Form("<|/tool_call|>", calls=("<|tool_call|>", "<|/tool_call|>")),  # Phi-4-mini
    Form(
        _SEP,
        rewrites=(
            (rf"{_BEGIN}function{_SEP}{_NAME}\s*```json(.*?)(?:```{_END}|\Z)", _json_call),
            (rf"{_BEGIN}{_NAME}{_SEP}(.*?)(?:{_END}|\Z)", _json_call),
            (_BLOCK, ""),
        ),
    ),
    _invocations("\uff5cDSML\uff5c ?", "calls|function_calls|tool_calls"),  # DeepSeek
    _invocations("atem:", "function_calls"),  # Muse
    Form(  # MiniCPM
        "<param name=",
        rewrites=(
            (rf'<function name="{_NAME}">', r"<tool_call><function=\1>"),
            (rf'<param name="{_NAME}">(?:<!\[CDATA\[)?', r"<parameter=\1>\n"),
            (r"(?:\]\]>)?</param>", "\n</parameter>"),
            ("</function>", "</function></tool_call>"),
        ),
    ),
    Form(  # Inkling
        "<|content_thinking|>",
        rewrites=(
            (r"<\|content_thinking\|>(.*?)(?:<\|end_message\|>|\Z)", r"<think>\1</think>"),
            (
                r'[\w.-]{0,100}<\|content_invoke_tool_json\|>\{"name":"([^"]*)","args":(.*?)(?:\}<\|end_message\|>|\Z)',
                _json_call,
            ),
        ),
    ),
)


def with_common_markers(text: str, forms: Sequence[Form]) -> str:
    """Rewrites `text`, a reply with its special tokens, from the model's own `forms`."""
    for form in forms:
        for markers, tag in ((form.thought, "think"), (form.calls, "tool_call")):
            if markers:
                text = text.replace(markers[0], f"<{tag}>").replace(markers[1], f"</{tag}>")
        for pattern, replacement in form.rewrites:
            text = re.sub(pattern, replacement, text, flags=re.DOTALL)
    return text
