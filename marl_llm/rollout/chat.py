"""Turns an environment's prompt into token ids, and a reply into what others may see of it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jinja2 import TemplateError

from marl_llm.errors import InputError
from marl_llm.types import Message, Prompt, Request

_THINKING = re.compile(r"<think>.*?(?:</think>\s*|\Z)", re.DOTALL)


class Encoded(NamedTuple):
    text: str
    ids: tuple[int, ...]


@dataclass(frozen=True)
class Speaker:
    """How one role is prompted and sampled."""

    role: str
    policy: str
    tokenizer: Any
    context: int
    temperature: float
    max_new_tokens: int
    ignore_eos: bool = False
    stop: tuple[str, ...] = ()
    system: str | None = None
    chat_template_args: Mapping[str, Any] = field(default_factory=dict)

    def encode(self, prompt: Prompt) -> Encoded:
        messages = self._messages(prompt)
        templated = bool(self.tokenizer.chat_template)
        text = self._render(messages) if templated else "".join(f"{m['content']}\n" for m in messages)
        # A template writes its own BOS.
        ids = self.tokenizer.encode(text, add_special_tokens=not templated, verbose=False)
        if not ids:
            raise InputError(f"The prompt of '{self.role}' has no tokens. Give it some text.")
        return Encoded(text, tuple(ids))

    def fits(self, length: int) -> bool:
        return length < self.context

    def too_long(self, prompt: Encoded) -> InputError:
        return InputError(
            f"The first prompt of '{self.role}' has {len(prompt.ids)} tokens, which leaves no room for a "
            f"reply in a context of {self.context}. Shorten it, or use a model with a longer context."
        )

    def request(self, prompt: Encoded, seeds: tuple[int, ...]) -> Request:
        limit = min(self.max_new_tokens, self.context - len(prompt.ids))
        return Request(self.policy, prompt.ids, seeds, limit, self.temperature, self.stop, self.ignore_eos)

    def _messages(self, prompt: Prompt) -> list[Message]:
        given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        messages: list[Message] = [
            {**message, "content": self._text(message["content"])} for message in given
        ]
        if self.system is None:
            return messages
        if messages[0]["role"] == "system":
            return [
                {"role": "system", "content": f"{self.system}\n\n{messages[0]['content']}"},
                *messages[1:],
            ]
        return [{"role": "system", "content": self.system}, *messages]

    def _text(self, content: Any) -> str:
        if isinstance(content, str):
            return content
        if isinstance(content, list) and all(
            isinstance(part, Mapping) and "text" in part for part in content
        ):
            return "".join(part["text"] for part in content)
        raise InputError(f"A message to '{self.role}' is not text: {content!r:.80}. Only text models train.")

    def _render(self, messages: list[Message]) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, **self.chat_template_args
            )
        except (TemplateError, TypeError) as error:
            raise InputError(f"roles.{self.role}: the model's chat template refuses this: {error}") from None


def without_thinking(prompt: str, reply: str) -> str:
    """Thinking is trained on, but other roles and graders never see it."""
    opened_by_template = prompt.rstrip().endswith("<think>")
    return _THINKING.sub("", f"<think>{reply}" if opened_by_template else reply)
