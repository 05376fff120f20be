"""A `Format` in one model's tokens: its grammar, the tokens that it allows, and a reply's text.

Both samplers draw by the same grammar, and each reply keeps the tokens that were allowed at each
place. The learner takes its softmax over those, so it needs no grammar.
"""

import contextlib
import functools
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from marl_llm.env.formats import body_rule, check_format, compile_grammar, ending_of, schema_rule
from marl_llm.env.game import opens_thinking
from marl_llm.policies.chat_template import ENCODING, ChatTemplate
from marl_llm.policies.messages import FORMS, THOUGHT_KEYS
from marl_llm.types import Allowed, Format, Message
from marl_llm.utils.importing import require

_FEW = 64  # allowed tokens; up to here they are listed, and the learner needs only their logits
_USER: Message = {"role": "user", "content": "ASKED"}
_THINKS: Message = {"role": "assistant", "content": "SAID", **dict.fromkeys(THOUGHT_KEYS, "THOUGHT")}
_NAME = "walk_to"
_FUNCTION = {"name": _NAME, "arguments": {"place": "THERE"}}
_CALLS: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "call00000", "type": "function", "function": _FUNCTION}],
}
_PARAMETERS = {"type": "object", "properties": {"place": {"type": "string", "description": ""}}}
_TOOLS = ({"type": "function", "function": {"name": _NAME, "description": "", "parameters": _PARAMETERS}},)
_ARGUMENTS = re.compile(r'\{\s*"place":\s*"THERE"\s*\}')
_COMMON_CALL = f'<tool_call>{{"name": "{_NAME}", "arguments": ', "}</tool_call>"


class Thought(NamedTuple):
    """How a model marks its thinking."""

    opening: str = ""  # empty if the prompt writes it
    closing: str = "</think>"
    gap: str = "\n"  # from there to the answer


class Layout(NamedTuple):
    """What a model writes around an answer, a tool call and a thought."""

    answer: tuple[str, str]  # before and after it
    call: tuple[str, str]  # before and after the arguments of `_NAME`
    thought: Thought

    @classmethod
    def of(cls, chat: ChatTemplate, tokenizer: Any) -> "Layout":
        """Finds it by having the template `chat` write two short replies."""
        thought = _thought_of(chat, tokenizer)
        call = _COMMON_CALL[0], _COMMON_CALL[1] + chat.end_of_turn
        with contextlib.suppress(ValueError):  # it cannot write a call, or its arguments are not JSON
            if chat.runs_tools:
                before, after = _ARGUMENTS.split(chat.write([_USER, _CALLS], _TOOLS))
                _, empty_thought, rest = before.rpartition(thought.closing)
                call = rest.lstrip() if empty_thought else before, after
        return cls((chat.answer_opening, chat.end_of_turn), call, thought)


def _thought_of(chat: ChatTemplate, tokenizer: Any) -> Thought:
    template = str(tokenizer.chat_template)
    try:
        opening, _, rest = chat.write([_USER, _THINKS]).partition("THOUGHT")
    except ValueError:  # thinking is off
        return Thought()
    # For a model that does not think, `write` makes up `<think>`.
    has_own_markers = "<think>" not in opening or any(form.sign in template for form in FORMS if form.thought)
    if not (has_own_markers or "</think>" in template):
        return Thought()
    between = rest.partition("SAID")[0].removesuffix(chat.answer_opening).lstrip()
    closing = re.match(r"<[^>]*>|\[[^]]*\]|\S+", between)
    if closing is None:
        return Thought()
    is_in_prompt = opens_thinking(chat.render([_USER]))
    return Thought("" if is_in_prompt else opening.strip(), closing[0], between[closing.end() :])


class Grammar:
    """The replies that one model may give under `format`. Raises ValueError if that cannot be kept.

    Attributes:
        answer: the grammar of the answer with its end token, in Lark's syntax.
        answer_or_thought: the same, or else what opens a thought and an end token.
    """

    def __init__(self, tokenizer: Any, layout: Layout, format: Format) -> None:
        check_format(format)
        if not layout.answer[1]:
            raise ValueError("the model has no token that ends a reply")
        self.format = format
        self._layout = layout
        self._vocabulary, self._markers = _vocabulary(tokenizer)
        self._calls = {name: _with_name(self._call, name) for name, _ in format.calls}
        options = [(self._calls[name], schema_rule(schema), self._call[1]) for name, schema in format.calls]
        if body := body_rule(format):
            options.append((layout.answer[0], body, layout.answer[1]))
        self._refuse_markers([rule for _, rule, _ in options])

        in_tokens = (
            f"{self._spelled(before)} {rule} {self._spelled(after)}" for before, rule, after in options
        )
        in_text = (f"{_literal(before)} {rule} {_literal(after)}" for before, rule, after in options)
        self.answer = "start: " + " | ".join(in_tokens)
        self.answer_or_thought = self.answer
        if layout.thought.opening:
            self.answer_or_thought += " | " + self._spelled(layout.thought.opening + layout.answer[1])
        self._for_text = f"start: {body}" if not format.calls else "start: " + " | ".join(in_text)
        _matcher(tokenizer, self.answer_or_thought)

    def opens_thought(self, ids: Sequence[int]) -> bool:
        """Whether `ids`, drawn by `answer_or_thought`, begin a thought in place of the answer."""
        opening = self._layout.thought.opening
        return bool(opening) and self._text(ids[:-1]) == opening

    def read(self, ids: Sequence[int], has_ended: bool) -> tuple[str, bool]:
        """Returns the answer that `ids` spell, closed if the format asks, and whether it was whole.

        `has_ended` says that the last of `ids` is an end token.
        """
        text = self._text(ids[:-1] if has_ended else ids)
        opening = self._layout.answer[0]
        if not self.format.calls:
            text = text[len(opening) :]
        ending = ending_of(text, self._for_text, self.format)
        if self.format.calls:
            return self._read_call(text, ending)
        could_go_on = self.format.pattern is not None or text[-1:].isdigit()
        is_whole = ending == "" and (has_ended or not could_go_on)
        return text + ending if ending and self.format.close else text, is_whole

    def _read_call(self, text: str, ending: str | None) -> tuple[str, bool]:
        """`read` under a format with calls. Those get the markers that all families are read into."""
        whole = text + (ending or "")
        name = next((name for name, before in self._calls.items() if whole.startswith(before)), None)
        before, after = self._layout.answer if name is None else (self._calls[name], self._call[1])
        is_whole = ending is not None and len(ending) <= len(after)
        is_closed = is_whole or (ending is not None and self.format.close)
        body = (whole.removesuffix(after) if is_closed else text)[len(before) :]
        if name is None:
            return body, is_whole
        arguments = body.replace("<", "\\u003c")  # so that no marker is found in a string
        return _with_name(_COMMON_CALL, name) + arguments + (_COMMON_CALL[1] if is_closed else ""), is_whole

    @property
    def _call(self) -> tuple[str, str]:
        # A call that is bare JSON, as Llama's is, could not be told from an answer.
        if self.format.schema is not None and self._layout.call[0].lstrip().startswith(("{", "[{")):
            return _COMMON_CALL[0], _COMMON_CALL[1] + self._layout.answer[1]
        return self._layout.call

    def _refuse_markers(self, rules: Sequence[str]) -> None:
        """A rule matches only text, and the library would force the token in its place."""
        pattern = self.format.pattern.pattern.replace("\\", "") if self.format.pattern else ""
        if marker := self._markers.search("\n".join([*rules, pattern])):
            raise ValueError(f"it holds '{marker[0]}', which the model reads as a marker and not as text")

    def _spelled(self, text: str) -> str:
        """Returns `text` of the template as a rule, with its markers as tokens."""
        parts = self._markers.split(text)
        parts[::2] = map(_literal, parts[::2])
        for place in range(1, len(parts), 2):
            (token,) = self._vocabulary.tokenize_str(parts[place], parse_special=True)
            parts[place] = f"<[{token}]>"
        return " ".join(parts)

    def _text(self, ids: Sequence[int]) -> str:
        return self._vocabulary.decode_bytes(list(ids)).decode(errors="ignore")  # a cut character goes


grammar_of = functools.lru_cache(64)(Grammar)


class Guide:
    """Follows one reply through the Lark `grammar`."""

    def __init__(self, tokenizer: Any, grammar: str) -> None:
        self._matcher = _matcher(tokenizer, grammar).deep_copy()
        self._consumed = 0

    def allowed_after(self, ids: Sequence[int]) -> Allowed:
        """Returns the tokens that may follow `ids`, which extend those of the last call.

        If the library fails, as at one of its limits, that is the end token alone.
        """
        self._matcher.consume_tokens(ids[self._consumed :])
        self._consumed = len(ids)
        return _shared(self._matcher.compute_bitmask())


@functools.lru_cache(2048)
def _shared(bits: bytes) -> Allowed:
    """Returns one object for equal masks, so that a reply stores each of them once."""
    words = np.frombuffer(bits, np.uint32)
    if np.bitwise_count(words).sum() > _FEW:
        return bits
    places = np.flatnonzero(words)
    rows, columns = np.nonzero(words[places, None] >> np.arange(32) & 1)
    return tuple((32 * places[rows] + columns).tolist())


@functools.lru_cache(64)
def _matcher(tokenizer: Any, grammar: str) -> Any:
    return compile_grammar(_vocabulary(tokenizer)[0], grammar)


@functools.lru_cache(8)
def _vocabulary(tokenizer: Any) -> tuple[Any, re.Pattern[str]]:
    """Returns llguidance's form of `tokenizer`, and a pattern for the tokens that are not text."""
    library = require("llguidance.hf", "structured")
    try:
        with ENCODING:
            vocabulary = library.from_tokenizer(tokenizer)
    except ValueError as error:
        raise ValueError(f"llguidance cannot read the model's tokenizer ({error!s:.200})") from None
    added = tokenizer.added_tokens_decoder.items()
    markers = [token.content for number, token in added if vocabulary.is_special_token(number)]
    longest_first = sorted(markers, key=len, reverse=True)
    return vocabulary, re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def _with_name(call: tuple[str, str], name: str) -> str:
    return call[0].replace(_NAME, json.dumps(name, ensure_ascii=False)[1:-1])


def _literal(text: str) -> str:
    return json.dumps(text) if text else ""
