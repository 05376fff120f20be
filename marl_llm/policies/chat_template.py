"""A model's chat template: how it takes a chat, and how a reply is written and read under it.

What a template can do is found by rendering a few short chats with it.
"""

import json
import re
import threading
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from marl_llm.env.replies import opens_thinking, visible_text
from marl_llm.policies.messages import (
    PICTURE,
    THOUGHT_KEYS,
    in_parts,
    thought_of,
    with_arguments_as_text,
    with_inline_calls,
    with_inline_thought,
    with_tool_calls,
    without_system,
)
from marl_llm.policies.reply_forms import ReplyReader
from marl_llm.tools.calls import parse_calls
from marl_llm.types import Message, PictureToken

PIECE = 100_000  # characters
_CUT_TOKENS = 32  # more than a cut between two pieces can add
ENCODING = threading.Lock()  # `split_special_tokens` sets a flag on the tokenizer, which threads share
_REFUSALS = (TemplateError, TypeError, ValueError, AttributeError)
_THOUGHT = re.compile(r"\s*(?:<think>)?(.*?)</think>(.*)", re.DOTALL)

_USER: Message = {"role": "user", "content": "ASKED"}
_SAID: Message = {"role": "assistant", "content": "SAID"}
_FUNCTION = {"name": "walk_to", "arguments": {"place": "THERE", "steps": 2}}
_CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "call00000", "type": "function", "function": _FUNCTION}],
}
_RESULT: Message = {"role": "tool", "content": "RESULT", "name": "walk_to", "tool_call_id": "call00000"}
_PROPERTIES = {
    "place": {"type": "string", "description": ""},
    "steps": {"type": "integer", "description": ""},
}
_SCHEMA = {"name": "walk_to", "description": "", "parameters": {"type": "object", "properties": _PROPERTIES}}
_TOOLS = ({"type": "function", "function": _SCHEMA},)
Tools = Sequence[Mapping[str, Any]]


def encode(tokenizer: Any, text: str, **options: bool) -> list[int]:
    """Tokenizes `text`, from any thread."""
    with ENCODING:
        return tokenizer.encode(text, verbose=False, **options)


def encode_within(tokenizer: Any, text: str, context: int, **options: bool) -> list[int]:
    """`encode`, except that a text far beyond `context` tokens gives only its start, which is too long too.

    A tokenizer takes some 300 bytes of memory for each character, so a long text is measured in pieces first.
    """
    start: list[int] = []
    for count, first in enumerate(range(0, len(text) if len(text) > max(context, PIECE) else 0, PIECE), 1):
        start += encode(tokenizer, text[first : first + PIECE], **options)
        if len(start) > context + count * _CUT_TOKENS:
            return start
    return encode(tokenizer, text, **options)


class ChatTemplate:
    """The template of `tokenizer`. Its methods raise ValueError for a chat that it cannot write.

    Args:
        tokenizer: of Transformers, with or without a template.
        stop_ids: the tokens at which the model is known to stop, beside the tokenizer's own.
        arguments: for the template, such as `enable_thinking`.
    """

    def __init__(
        self, tokenizer: Any, stop_ids: Collection[int] = (), arguments: Mapping[str, Any] | None = None
    ) -> None:
        self._tokenizer = tokenizer
        self._stop_ids = {*stop_ids, tokenizer.eos_token_id} - {None}
        self._arguments = arguments or {}

    def render(
        self, messages: Sequence[Message], tools: Tools = (), add_generation_prompt: bool = True
    ) -> str:
        """Returns the text of a chat, in which `tools` are presented."""
        if tools and self._calls_fault:
            raise ValueError(
                f"{self._calls_fault}. Describe the tools in the prompt, as env.args.call_format=tags does."
            )
        return self._render(messages, tools, add_generation_prompt)

    @cached_property
    def presents_tools(self) -> bool:
        """Whether a chat's tools appear in its text."""
        return "walk_to" in self._try([_USER], _TOOLS) or self._tools_in_system

    @property
    def runs_tools(self) -> bool:
        """Whether it presents tools, and a call in the model's own form can be read."""
        return not self._calls_fault

    @property
    def leaks_thoughts(self) -> bool:
        """Whether it has a form of thinking that other roles and graders would get to read."""
        return self._leaks_thoughts(self._parses)

    def read(self, ids: Sequence[int], prompt_ids: Sequence[int]) -> str:
        """Decodes a reply, with its thoughts in `<think>` and its calls in `<tool_call>`."""
        return self._read(ids, prompt_ids, self._parses)

    def write(self, messages: Sequence[Message], tools: Tools = ()) -> str:
        """Returns what the model would write for the last of `messages`, up to the token that it stops at."""
        *before, last = messages
        if last.get("tool_calls") and not self._takes_arguments:
            raise ValueError(
                "the model's chat template cannot write 'tool_calls'. Put the calls in 'content'."
            )
        if not self._tokenizer.chat_template:
            return with_inline_thought(last) + self.end_of_turn
        text = self._turn(before, last, tools).removesuffix(self._ending[1])
        ids = self._ids(text)
        if set(ids[-1:]) & self._stop_ids or (self.end_of_turn and text.endswith(self.end_of_turn)):
            return text
        if last.get("tool_calls"):  # GLM stops at the first token of what follows
            return text + (self._opening_after(_CALL, _RESULT) or self.end_of_turn)
        return text + self.end_of_turn

    @property
    def end_of_turn(self) -> str:
        """The token with which the model ends a reply; empty if it has none."""
        return self._ending[0]

    @cached_property
    def answer_opening(self) -> str:
        """The markers that the model writes before a plain reply, such as gpt-oss's final channel."""
        prompt, (header, *_) = self._try([_USER]), self._try([_USER, _SAID], (), False).partition("SAID")
        opening = header.removeprefix(prompt) if prompt and header.startswith(prompt) else ""
        return opening if opening.strip() and not self._reader(self._ids(opening)) else ""

    # Rendering

    def _render(self, messages: Sequence[Message], tools: Tools, add_generation_prompt: bool) -> str:
        if not self._tokenizer.chat_template:
            return "".join(f"{message['content']}\n" for message in messages)
        if any(each.get("tool_calls") for each in messages) and not self._takes_arguments:
            messages = list(map(with_inline_calls, messages))
        if messages[0]["role"] == "system" and not self._has_system_role:
            messages = without_system(messages)
        if tools and self._tools_in_system:
            system, *rest = messages if messages[0]["role"] == "system" else [{"content": ""}, *messages]
            listed = json.dumps([tool.get("function", tool) for tool in tools])
            messages, tools = [{**system, "role": "system", "tools": listed}, *rest], ()
        try:
            try:
                return self._apply(self._with_own_calls(messages, True), tools, add_generation_prompt)
            except _REFUSALS:  # a model's faulty call must not end the run
                return self._apply(self._with_own_calls(messages, False), tools, add_generation_prompt)
        except _REFUSALS as error:
            raise ValueError(f"the model's chat template refuses this: {error}") from None

    def _apply(self, messages: Sequence[Message], tools: Tools, add_generation_prompt: bool) -> str:
        if any(each.get("tool_calls") for each in messages) and self._takes_arguments == "text":
            messages = list(map(with_arguments_as_text, messages))
        return self._raw(self._shaped(messages), tools, add_generation_prompt)

    def _shaped(self, messages: Sequence[Message]) -> list[Message]:
        return [
            in_parts(each) if self._needs_parts or PICTURE in each["content"] else each for each in messages
        ]

    def _raw(self, messages: Sequence[Message], tools: Tools = (), add_generation_prompt: bool = True) -> str:
        arguments = {**self._arguments, **({"tools": list(tools)} if tools else {})}
        return self._tokenizer.apply_chat_template(
            list(messages), tokenize=False, add_generation_prompt=add_generation_prompt, **arguments
        )

    def _try(self, messages: Sequence[Message], tools: Tools = (), add_generation_prompt: bool = True) -> str:
        try:
            return self._raw(self._shaped(messages), tools, add_generation_prompt)
        except _REFUSALS:
            return ""

    @cached_property
    def _needs_parts(self) -> bool:
        try:
            return "ASKED" not in self._raw([_USER])
        except _REFUSALS:
            return True

    @cached_property
    def _has_system_role(self) -> bool:
        return "TOLD" in self._try([{"role": "system", "content": "TOLD"}, _USER])

    @cached_property
    def _tools_in_system(self) -> bool:
        """Whether it takes the tools as text in the system message, as Phi-4-mini's does."""
        system = {"role": "system", "content": "", "tools": "walk_to"}
        return "walk_to" not in self._try([_USER], _TOOLS) and "walk_to" in self._try([system, _USER])

    @cached_property
    def _takes_arguments(self) -> str | None:
        """How it takes the arguments of `tool_calls`; None if it cannot write those."""
        forms = {"object": _CALL, "text": with_arguments_as_text(_CALL)}
        return next(
            (form for form, call in forms.items() if "THERE" in self._try([_USER, call], _TOOLS, False)), None
        )

    def _with_own_calls(self, messages: Sequence[Message], structured: bool) -> list[Message]:
        """Gives earlier replies, whose calls were read into `<tool_call>`, the model's own form again."""
        result = list(messages)
        if not self._parses and not any(form.calls or form.rewrites for form in self._reader.forms):
            return result
        tags = next((form.calls for form in self._reader.forms if form.calls), None)
        for place, message in enumerate(messages):
            if message["role"] != "assistant" or message.get("tool_calls"):
                continue
            end = next(
                (n for n in range(place + 1, len(messages)) if messages[n]["role"] != "tool"), len(messages)
            )
            outputs, content = messages[place + 1 : end], message["content"]
            if tags:
                content = content.replace("<tool_call>", tags[0]).replace("</tool_call>", tags[1])
                result[place] = {**message, "content": content}
            elif outputs:
                can = structured and self._takes_arguments
                result[place:end] = (can and with_tool_calls(message, outputs)) or [
                    message,
                    *({"role": "user", "content": output["content"]} for output in outputs),
                ]
        return result

    # Writing a reply

    def _turn(self, before: Sequence[Message], last: Message, tools: Tools) -> str:
        prompt = self._render(before, tools, True)
        thought = thought_of(last)
        answer: Message = {key: value for key, value in last.items() if key not in THOUGHT_KEYS}
        marks = next((form.thought for form in self._reader.forms if form.thought), None)
        has_own_form = marks or self._after_thought or "</think>" in str(self._tokenizer.chat_template)
        if (has_own_form or opens_thinking(prompt)) and (inline := _THOUGHT.match(last["content"])):
            thought, answer = thought or inline[1].strip(), {**answer, "content": inline[2].lstrip()}
        with_thought = {**answer, **dict.fromkeys(THOUGHT_KEYS, thought)} if thought else answer
        whole = self._render([*before, with_thought], tools, False)
        written = whole.removeprefix(prompt)
        is_closed = not opens_thinking(prompt) or "</think>" in self._reader(self._ids(written))
        if whole.startswith(prompt) and thought.strip() in written and is_closed:
            return written
        # The template leaves thoughts out of a finished turn, or begins it otherwise than its prompt does.
        header = self._render([*before, _SAID], tools, False).rpartition("SAID")[0].rstrip()
        whole = self._render([*before, answer], tools, False)
        start = next((own for own in (prompt, header) if whole.startswith(own)), None)
        if start is None:
            raise ValueError("the model's chat template does not write this reply after its own prompt.")
        written = whole.removeprefix(start) if start == prompt else whole.removeprefix(start).lstrip()
        opening, closing = marks or ("<think>\n", "\n</think>\n\n")
        if opens_thinking(prompt):
            return thought + (closing if thought else closing.lstrip()) + written
        if thought and prompt.rstrip().endswith(closing.strip()):
            raise ValueError(
                "a reply has a thought, but the prompt turns thinking off. "
                "Set the role's chat_template_args.enable_thinking=true, or remove the thought."
            )
        return (f"{opening}{thought}{closing}" if thought else "") + written

    @cached_property
    def _after_thought(self) -> str:
        """What it writes from a thought to the answer; empty if it leaves thoughts out."""
        text = self._try([_USER, {**_SAID, **dict.fromkeys(THOUGHT_KEYS, "THOUGHT")}], (), False)
        return "".join(text.partition("THOUGHT")[1:]).partition("SAID")[0]

    @cached_property
    def _ending(self) -> tuple[str, str]:
        """The token that ends a turn, and what the template writes after it."""
        _, said, suffix = self._try([_USER, _SAID], (), False).rpartition("SAID")
        ids = self._ids(suffix) if said else []
        stops, special = [n for n in ids if n in self._stop_ids], [n for n in ids if n in self._added]
        if ends := stops[:1] or special[-1:]:
            end = self._added[ends[0]].content if ends[0] in self._added else self._tokenizer.decode(ends)
            if not stops and end in self._after_thought:  # to stop at it would cut off the answer
                return self._tokenizer.eos_token or "", suffix
            return end, suffix.partition(end)[2]
        following = self._opening_after(_SAID, _USER)
        return following or self._tokenizer.eos_token or "", ""

    def _opening_after(self, reply: Message, following: Message) -> str:
        """The first token of the message `following`, if the model is known to stop at it."""
        ended = self._try([_USER, reply], _TOOLS, False)[-6:]
        ids = self._ids(self._try([_USER, reply, following], _TOOLS).rpartition(ended)[2] if ended else "")
        return self._tokenizer.decode(ids[:1]) if set(ids[:1]) & self._stop_ids else ""

    @cached_property
    def _added(self) -> Mapping[int, Any]:
        return self._tokenizer.added_tokens_decoder

    def _ids(self, text: str) -> list[int]:
        return encode(self._tokenizer, text, add_special_tokens=False)

    # Reading a reply

    @cached_property
    def _reader(self) -> ReplyReader:
        return ReplyReader(self._tokenizer)

    @cached_property
    def _parses(self) -> bool:
        """Whether replies go through the tokenizer's own `response_template`, for want of a known form."""
        if self._reader.forms or not getattr(self._tokenizer, "response_template", None):
            return False
        self._parses = False  # while the known forms are tried
        return self._leaks_thoughts(False) or bool(self._takes_arguments and not self._reads_calls(False))

    def _read(self, ids: Sequence[int], prompt_ids: Sequence[int], parse: bool) -> str:
        if not parse:
            return self._reader(ids)
        try:
            message = self._tokenizer.parse_response(list(ids), prefix=PictureToken.plain(prompt_ids))
        except ValueError:  # such as a call that was cut off
            return ""
        calls = (json.dumps(call.get("function", call)) for call in message.get("tool_calls") or ())
        text = with_inline_thought({**message, "content": message.get("content") or ""})
        return text + "".join(f"<tool_call>{call}</tool_call>" for call in calls)

    def _heard(self, reply: Message, tools: Tools, parse: bool) -> str:
        """What an environment gets if the model writes `reply`."""
        prompt, ids = self._render([_USER], tools, True), self._ids(self.write([_USER, reply], tools))
        return visible_text(prompt, self._read(ids[:-1], self._ids(prompt), parse))

    def _leaks_thoughts(self, parse: bool) -> bool:
        try:
            return bool(self._after_thought) and "THOUGHT" in self._heard(
                {**_SAID, "thinking": "THOUGHT"}, (), parse
            )
        except ValueError:  # thinking is off
            return False

    def _reads_calls(self, parse: bool) -> bool:
        calls = parse_calls(self._heard(_CALL, _TOOLS, parse), {})
        return [{"name": call.name, "arguments": call.arguments} for call in calls] == [_FUNCTION]

    @cached_property
    def _calls_fault(self) -> str | None:
        """Why no call in the model's own form would run; None if one does."""
        if not self.presents_tools:
            return "the model's chat template cannot present tools"
        called = {"role": "assistant", "content": f"<tool_call>{json.dumps(_FUNCTION)}</tool_call>"}
        try:
            if "RESULT" not in self._render([_USER, called, _RESULT], _TOOLS, True):
                return "the model's chat template leaves out what a tool returns"
            if self._takes_arguments:
                readable = self._reads_calls(self._parses)
            else:
                readable = "<tool_call>" in self._try([_USER], _TOOLS) or any(
                    f.calls for f in self._reader.forms
                )
        except ValueError as error:
            return str(error).rstrip(".")
        return None if readable else "the form in which this model calls tools cannot be read"
