"""A model's chat template: how it takes a chat, and how a reply is written and read under it.

What a template can do is found by rendering a few short chats with it.
"""

import contextlib
import json
import re
import threading
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from itertools import pairwise, takewhile
from typing import Any

from jinja2 import TemplateError

from marl_llm.env.game import opens_thinking, visible_text
from marl_llm.policies.messages import (
    FORMS,
    PICTURE,
    THOUGHT_KEYS,
    Form,
    in_parts,
    thought_of,
    with_arguments_as_text,
    with_common_markers,
    with_inline_calls,
    with_inline_name,
    with_inline_thought,
    with_runs_joined,
    with_system_as_user,
    with_tool_calls,
)
from marl_llm.tools.calls import parse_calls, text_beside_calls
from marl_llm.types import Completion, Message, PictureToken, Request, StopReason

PIECE = 100_000  # characters
_CUT_TOKENS = 32  # more than a cut between two pieces can add
ENCODING = threading.Lock()  # `split_special_tokens` sets a flag on the shared tokenizer
_REFUSALS = (TemplateError, TypeError, ValueError, AttributeError)
_THOUGHT = re.compile(r"\s*(?:<think>)?(.*?)</think>(.*)", re.DOTALL)
# These stay in a reply's text even where a tokenizer calls them special.
_KEPT_TAGS = ("think", "tool_call", "arg_key", "arg_value")
_KEPT_TOKENS = {f"<{slash}{tag}>" for tag in _KEPT_TAGS for slash in ("", "/")}

# The messages of the short chats that show what a template does. Their words are searched for.
_USER: Message = {"role": "user", "content": "ASKED"}
_TOLD: Message = {"role": "system", "content": "TOLD"}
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
_PARAMETERS = {"type": "object", "properties": _PROPERTIES}
_SCHEMA = {"name": "walk_to", "description": "", "parameters": _PARAMETERS}
_TOOLS = ({"type": "function", "function": _SCHEMA},)
Tools = Sequence[Mapping[str, Any]]


def encode(tokenizer: Any, text: str, **options: bool) -> list[int]:
    """Tokenizes `text`, from any thread."""
    with ENCODING:
        return tokenizer.encode(text, verbose=False, **options)


def encode_within(tokenizer: Any, text: str, context: int, **options: bool) -> list[int]:
    """`encode`, but a text far beyond `context` tokens gives only its start, which is too long too.

    A tokenizer takes some 300 bytes for each character, so a long text is first measured in pieces.
    """
    if len(text) > max(context, PIECE):
        start: list[int] = []
        for pieces, first in enumerate(range(0, len(text), PIECE), 1):
            start += encode(tokenizer, text[first : first + PIECE], **options)
            if len(start) > context + pieces * _CUT_TOKENS:
                return start
    return encode(tokenizer, text, **options)


class ChatTemplate:
    """The template of `tokenizer`. Its methods raise ValueError for a chat that it cannot write.

    `stop_ids` end a reply beside the tokenizer's own. `arguments` go to the template.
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
            advice = "Describe the tools in the prompt, as env.args.call_format=tags does."
            raise ValueError(f"{self._calls_fault}. {advice}")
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

    def settled(self, text: str, stops: Sequence[str], has_tools: bool) -> str:
        """Returns the start of an unfinished reply's visible `text` that no later token changes.

        That leaves out calls, and whatever may be the start of one, of a thought or of a stop string.
        """
        return self._settled(text, stops, has_tools) if self._reads_in_order[has_tools] else ""

    def completion(
        self,
        request: Request,
        token_ids: Sequence[int],
        logprobs: Sequence[float],
        stop_reason: StopReason,
        version: int,
    ) -> Completion:
        """Builds the completion of `request` from the sampled `token_ids` and their `logprobs`.

        The ids keep the stop token or string, so that stopping is trained. The text does not.
        """
        shown = token_ids[:-1] if stop_reason == "eos" else token_ids
        text = self.read(shown, request.prompt_ids)
        end = min((text.find(stop) for stop in request.params.stop if stop in text), default=None)
        return Completion(tuple(token_ids), tuple(logprobs), text[:end], stop_reason, version)

    def write(self, messages: Sequence[Message], tools: Tools = ()) -> str:
        """Returns what the model would write for the last of `messages`, with its stop token."""
        *before, last = messages
        last = {key: value for key, value in last.items() if key != "name"}  # no part of a reply
        if last.get("tool_calls") and not self._takes_arguments:
            raise ValueError(
                "the model's chat template cannot write 'tool_calls'. Put the calls in 'content'."
            )
        if not self._tokenizer.chat_template:
            return with_inline_thought(last) + self.end_of_turn
        text = self._turn(before, last, tools).removesuffix(self._ending[1])
        ends_in_stop_token = set(self._ids(text)[-1:]) & self._stop_ids
        if ends_in_stop_token or (self.end_of_turn and text.endswith(self.end_of_turn)):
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
        """The markers that the model writes before a plain reply, such as gpt-oss's channel."""
        prompt = self._try([_USER])
        header = self._try([_USER, _SAID], finished=True).partition("SAID")[0]
        if not (prompt and header.startswith(prompt)):
            return ""
        opening = header.removeprefix(prompt)
        is_only_markers = opening.strip() and not self._decode(self._ids(opening))
        return opening if is_only_markers else ""

    # Rendering

    def _render(self, messages: Sequence[Message], tools: Tools, add_generation_prompt: bool) -> str:
        if not self._tokenizer.chat_template:
            return "".join(f"{with_inline_name(message)['content']}\n" for message in messages)
        if _has_calls(messages) and not self._takes_arguments:
            messages = list(map(with_inline_calls, messages))
        messages = self._with_own_turns(messages)
        if tools and self._tools_in_system:
            messages, tools = _with_tools_in_system(messages, tools), ()
        try:
            try:
                structured = self._with_own_calls(messages, structured=True)
                return self._apply(structured, tools, add_generation_prompt)
            except _REFUSALS:  # a model's faulty call must not end the run
                inline = self._with_own_calls(messages, structured=False)
                return self._apply(inline, tools, add_generation_prompt)
        except _REFUSALS as error:
            raise ValueError(f"the model's chat template refuses this: {error}") from None

    def _with_own_turns(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Rewrites the names and turns that the template would drop or refuse."""
        if any(message.get("name") for message in messages) and not self._prints_names:
            messages = list(map(with_inline_name, messages))
        has_later_system = any(message["role"] == "system" for message in messages[1:])
        if messages[0]["role"] == "system" and not self._has_system_role:
            messages = with_system_as_user(messages, 0)
        elif has_later_system and not self._takes_later_system:
            messages = with_system_as_user(with_runs_joined(messages, "system"), 1)
        repeats_role = any(first["role"] == second["role"] for first, second in pairwise(messages))
        if repeats_role and self._must_alternate:
            messages = with_runs_joined(messages, "user", "assistant")
        return messages

    def _apply(self, messages: Sequence[Message], tools: Tools, add_generation_prompt: bool) -> str:
        if _has_calls(messages) and self._takes_arguments == "text":
            messages = list(map(with_arguments_as_text, messages))
        return self._raw(self._shaped(messages), tools, add_generation_prompt)

    def _shaped(self, messages: Sequence[Message]) -> list[Message]:
        """Makes contents lists of parts, where the template or a picture needs that."""
        return [
            in_parts(message) if self._needs_parts or PICTURE in message["content"] else message
            for message in messages
        ]

    def _raw(self, messages: Sequence[Message], tools: Tools, add_generation_prompt: bool) -> str:
        arguments = {**self._arguments, "tools": list(tools)} if tools else self._arguments
        return self._tokenizer.apply_chat_template(
            list(messages), tokenize=False, add_generation_prompt=add_generation_prompt, **arguments
        )

    def _try(self, messages: Sequence[Message], tools: Tools = (), finished: bool = False) -> str:
        """Renders a chat as it is, and as a prompt unless `finished`. Empty if it is refused."""
        try:
            return self._raw(self._shaped(messages), tools, add_generation_prompt=not finished)
        except _REFUSALS:
            return ""

    @cached_property
    def _needs_parts(self) -> bool:
        try:
            return "ASKED" not in self._raw([_USER], (), add_generation_prompt=True)
        except _REFUSALS:
            return True

    @cached_property
    def _has_system_role(self) -> bool:
        return "TOLD" in self._try([_TOLD, _USER])

    @cached_property
    def _takes_later_system(self) -> bool:
        later = {"role": "system", "content": "LATER"}
        chats = [_TOLD, later, _USER], [_TOLD, _USER, _SAID, later, _USER]
        return all("TOLD" in text and "LATER" in text for text in map(self._try, chats))

    @cached_property
    def _must_alternate(self) -> bool:
        """Whether it refuses two turns in a row from one side."""
        return not self._try([_USER, _USER])

    @cached_property
    def _prints_names(self) -> bool:
        chat = [{**message, "name": "NAMED"} for message in (_USER, _SAID, _USER)]
        return self._try(chat).count("NAMED") == len(chat) and not self._must_alternate

    @cached_property
    def _tools_in_system(self) -> bool:
        """Whether it takes the tools as text in the system message, as Phi-4-mini's does."""
        system = {"role": "system", "content": "", "tools": "walk_to"}
        takes_argument = "walk_to" in self._try([_USER], _TOOLS)
        return not takes_argument and "walk_to" in self._try([system, _USER])

    @cached_property
    def _takes_arguments(self) -> str | None:
        """How it takes the arguments of `tool_calls`; None if it cannot write those."""
        for form, call in ("object", _CALL), ("text", with_arguments_as_text(_CALL)):
            if "THERE" in self._try([_USER, call], _TOOLS, finished=True):
                return form
        return None

    def _with_own_calls(self, messages: Sequence[Message], structured: bool) -> list[Message]:
        """Gives the calls of earlier replies, read into `<tool_call>`, the model's own form again.

        A model without tags of its own gets them as `tool_calls` if `structured`. Otherwise the
        reply stays as it is, and the outputs become messages of the user.
        """
        result = list(messages)
        if not self._parses and not any(form.calls or form.rewrites for form in self._forms):
            return result
        tags = next((form.calls for form in self._forms if form.calls), None)
        for place, message in enumerate(messages):
            if message["role"] != "assistant" or message.get("tool_calls"):
                continue
            if tags:
                content = message["content"].replace("<tool_call>", tags[0])
                result[place] = {**message, "content": content.replace("</tool_call>", tags[1])}
                continue
            outputs = list(takewhile(lambda later: later["role"] == "tool", messages[place + 1 :]))
            rewritten = None
            if outputs and structured and self._takes_arguments:
                rewritten = with_tool_calls(message, outputs)
            as_turns = [{"role": "user", "content": output["content"]} for output in outputs]
            result[place : place + 1 + len(outputs)] = rewritten or [message, *as_turns]
        return result

    # Writing a reply

    def _turn(self, before: Sequence[Message], last: Message, tools: Tools) -> str:
        """Returns the text of the message `last`, as it follows the prompt made of `before`."""
        prompt = self._render(before, tools, add_generation_prompt=True)
        thought, answer = self._thought_and_answer(last, prompt)
        with_thought = {**answer, **dict.fromkeys(THOUGHT_KEYS, thought)} if thought else answer
        whole = self._render([*before, with_thought], tools, add_generation_prompt=False)
        written = whole.removeprefix(prompt)
        is_closed = not opens_thinking(prompt) or "</think>" in self._decode(self._ids(written))
        if whole.startswith(prompt) and thought.strip() in written and is_closed:
            return written

        # The template leaves thoughts out of a finished turn, or begins it unlike its prompt.
        written = self._answer_alone(before, answer, tools, prompt)
        opening, closing = self._thought_markers or ("<think>\n", "\n</think>\n\n")
        if opens_thinking(prompt):
            return thought + (closing if thought else closing.lstrip()) + written
        if not thought:
            return written
        if prompt.rstrip().endswith(closing.strip()):
            raise ValueError(
                "a reply has a thought, but the prompt turns thinking off. "
                "Set the role's chat_template_args.enable_thinking=true, or remove the thought."
            )
        return f"{opening}{thought}{closing}{written}"

    def _thought_and_answer(self, message: Message, prompt: str) -> tuple[str, Message]:
        """Takes a message's thought out: from its own key, or from `<think>` if the model thinks."""
        thought = thought_of(message)
        answer = {key: value for key, value in message.items() if key not in THOUGHT_KEYS}
        thinks = (
            self._thought_markers
            or self._after_thought
            or "</think>" in str(self._tokenizer.chat_template)
            or opens_thinking(prompt)
        )
        inline = _THOUGHT.match(message["content"]) if thinks else None
        if inline:
            return thought or inline[1].strip(), {**answer, "content": inline[2].lstrip()}
        return thought, answer

    def _answer_alone(self, before: Sequence[Message], answer: Message, tools: Tools, prompt: str) -> str:
        """Returns the text of `answer`, without the header of its turn."""
        whole = self._render([*before, answer], tools, add_generation_prompt=False)
        if whole.startswith(prompt):
            return whole.removeprefix(prompt)
        sample = self._render([*before, _SAID], tools, add_generation_prompt=False)
        header = sample.rpartition("SAID")[0].rstrip()
        if whole.startswith(header):
            return whole.removeprefix(header).lstrip()
        raise ValueError("the model's chat template does not write this reply after its own prompt.")

    @cached_property
    def _thought_markers(self) -> tuple[str, str] | None:
        return next((form.thought for form in self._forms if form.thought), None)

    @cached_property
    def _after_thought(self) -> str:
        """What it writes from a thought to the answer; empty if it leaves thoughts out."""
        with_thought = {**_SAID, **dict.fromkeys(THOUGHT_KEYS, "THOUGHT")}
        _, thought, rest = self._try([_USER, with_thought], finished=True).partition("THOUGHT")
        return thought + rest.partition("SAID")[0]

    @cached_property
    def _ending(self) -> tuple[str, str]:
        """The token that ends a turn, and what the template writes after it."""
        _, said, suffix = self._try([_USER, _SAID], finished=True).rpartition("SAID")
        ids = self._ids(suffix) if said else []
        stops = [token for token in ids if token in self._stop_ids]
        special = [token for token in ids if token in self._added]
        eos = self._tokenizer.eos_token or ""
        if not (stops or special):
            return self._opening_after(_SAID, _USER) or eos, ""
        token = stops[0] if stops else special[-1]
        end = self._added[token].content if token in self._added else self._tokenizer.decode([token])
        if not stops and end in self._after_thought:  # to stop at it would cut off the answer
            return eos, suffix
        return end, suffix.partition(end)[2]

    def _opening_after(self, reply: Message, following: Message) -> str:
        """The first token of the message `following`, if the model is known to stop at it."""
        reply_end = self._try([_USER, reply], _TOOLS, finished=True)[-6:]
        if not reply_end:
            return ""
        after_reply = self._try([_USER, reply, following], _TOOLS).rpartition(reply_end)[2]
        first = self._ids(after_reply)[:1]
        return self._tokenizer.decode(first) if set(first) & self._stop_ids else ""

    @cached_property
    def _added(self) -> Mapping[int, Any]:
        return self._tokenizer.added_tokens_decoder

    def _ids(self, text: str) -> list[int]:
        return encode(self._tokenizer, text, add_special_tokens=False)

    # Reading a reply

    @cached_property
    def _forms(self) -> list[Form]:
        """The known families' markers that this model has."""
        template = str(self._tokenizer.chat_template)
        tokens = {token.content for token in self._added.values()}
        return [form for form in FORMS if form.sign in template or form.sign in tokens]

    @cached_property
    def _dropped_tokens(self) -> str | None:
        """A pattern for the special tokens that a reply loses; None if the tokenizer can drop all."""
        special = {token.content for token in self._added.values() if token.special}
        if not self._forms and not special & _KEPT_TOKENS:
            return None
        return "|".join(map(re.escape, sorted(special - _KEPT_TOKENS, key=len, reverse=True)))

    def _decode(self, ids: Sequence[int]) -> str:
        """Decodes a reply by the known forms, into text that has only the common markers."""
        dropped = self._dropped_tokens
        text = self._tokenizer.decode(
            ids, skip_special_tokens=dropped is None, clean_up_tokenization_spaces=False
        )
        if dropped is None:
            return text
        return re.sub(dropped, "", with_common_markers(text, self._forms))

    @cached_property
    def _parses(self) -> bool:
        """Whether replies need the tokenizer's `response_template`, for want of a known form."""
        if self._forms or not getattr(self._tokenizer, "response_template", None):
            return False
        self._parses = False  # while plain decoding is tried
        if self._leaks_thoughts(parse=False):
            return True
        return bool(self._takes_arguments) and not self._reads_calls(parse=False)

    def _read(self, ids: Sequence[int], prompt_ids: Sequence[int], parse: bool) -> str:
        if not parse:
            return self._decode(ids)
        prefix = PictureToken.plain(prompt_ids)
        try:
            message = self._tokenizer.parse_response(list(ids), prefix=prefix)
        except ValueError:  # such as a call that was cut off
            return ""
        calls = (json.dumps(call.get("function", call)) for call in message.get("tool_calls") or ())
        text = with_inline_thought({**message, "content": message.get("content") or ""})
        return text + "".join(f"<tool_call>{call}</tool_call>" for call in calls)

    def _settled(self, text: str, stops: Sequence[str], has_tools: bool) -> str:
        if has_tools and re.match(r"[\s{\[]", text):  # it may be a call in bare JSON
            return ""
        openings = [pair[0] for form in self._forms for pair in (form.thought, form.calls) if pair]
        text = text.rstrip("\N{REPLACEMENT CHARACTER}")  # part of a character
        ends = [text.find(marker) for marker in ("<tool_call>", *stops) if marker in text]
        for marker in ("<think>", "<tool_call>", *openings, *stops):
            starts = range(max(len(text) - len(marker) + 1, 0), len(text))
            ends += [start for start in starts if marker.startswith(text[start:])]
        return text[: min(ends, default=None)].rstrip()

    @cached_property
    def _reads_in_order(self) -> dict[bool, bool]:
        """Without and with tools, whether no part of the model's own markers shows as text."""
        said = self._shows_only_text(_SAID, ())
        calls = not self.runs_tools or not self._takes_arguments or self._shows_only_text(_CALL, _TOOLS)
        return {False: said, True: said and calls}

    def _shows_only_text(self, reply: Message, tools: Tools) -> bool:
        prompt = self._render([_USER], tools, add_generation_prompt=True)
        prompt_ids = self._ids(prompt)
        for written in {**reply, "thinking": "THOUGHT"}, reply:
            with contextlib.suppress(ValueError):  # thinking is off
                ids = self._ids(self.write([_USER, written], tools))
                whole = visible_text(prompt, self.read(ids[:-1], prompt_ids))
                final = text_beside_calls(whole) if tools else whole
                for end in range(1, len(ids)):
                    text = visible_text(prompt, self.read(ids[:end], prompt_ids))
                    if not final.startswith(self._settled(text, (), bool(tools))):
                        return False
        return True

    def _round_trip(self, reply: Message, tools: Tools, parse: bool) -> str:
        """Returns what an environment gets if the model writes `reply`."""
        prompt = self._render([_USER], tools, add_generation_prompt=True)
        ids = self._ids(self.write([_USER, reply], tools))
        return visible_text(prompt, self._read(ids[:-1], self._ids(prompt), parse))

    def _leaks_thoughts(self, parse: bool) -> bool:
        if not self._after_thought:
            return False
        try:
            return "THOUGHT" in self._round_trip({**_SAID, "thinking": "THOUGHT"}, (), parse)
        except ValueError:  # thinking is off
            return False

    def _reads_calls(self, parse: bool) -> bool:
        calls = parse_calls(self._round_trip(_CALL, _TOOLS, parse), {})
        return [{"name": call.name, "arguments": call.arguments} for call in calls] == [_FUNCTION]

    @cached_property
    def _calls_fault(self) -> str | None:
        """Why no call in the model's own form would run; None if one does."""
        if not self.presents_tools:
            return "the model's chat template cannot present tools"
        called = {"role": "assistant", "content": f"<tool_call>{json.dumps(_FUNCTION)}</tool_call>"}
        try:
            with_result = self._render([_USER, called, _RESULT], _TOOLS, add_generation_prompt=True)
            if "RESULT" not in with_result:
                return "the model's chat template leaves out what a tool returns"
            if self._takes_arguments:
                readable = self._reads_calls(self._parses)
            else:
                has_known_tags = any(form.calls for form in self._forms)
                readable = has_known_tags or "<tool_call>" in self._try([_USER], _TOOLS)
        except ValueError as error:
            return str(error).rstrip(".")
        return None if readable else "the form in which this model calls tools cannot be read"


def _has_calls(messages: Sequence[Message]) -> bool:
    return any(message.get("tool_calls") for message in messages)


def _with_tools_in_system(messages: Sequence[Message], tools: Tools) -> list[Message]:
    """Lists `tools` as JSON under the key `tools` of the system message, which may be new."""
    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": ""}, *messages]
    listed = json.dumps([tool.get("function", tool) for tool in tools])
    return [{**messages[0], "tools": listed}, *messages[1:]]
