"""Each model family's markers of thoughts and calls, and how they become the common ones.

The common markers are `<think>` and `<tool_call>`.
"""

import json
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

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
        (rf'<{prefix}parameter name="{_NAME}"(?: string="\w+")?>', r"<parameter=\1>"),
        (rf"</{prefix}parameter>", "</parameter>"),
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
            (rf'<param name="{_NAME}">(?:<!\[CDATA\[)?', r"<parameter=\1>"),
            (r"(?:\]\]>)?</param>", "</parameter>"),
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
