"""Tells the sampler which tokens of a prompt are long texts that other roles may read too."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from marl_llm.policies.chat_template import encode_within
from marl_llm.rollout.role_client import RoleClient
from marl_llm.types import Completion, Prompt, Request, Sampler

_EDGE = 4  # tokens left out at each end of a text, where its neighbours may change how it is tokenized


class Slot(NamedTuple):
    """A long text in a prompt."""

    place: tuple[int, int]  # the number of its message, and of its part in that message
    start: int  # in the prompt's tokens
    end: int


@dataclass(frozen=True)
class SlottedRequest(Request):
    """A `Request` whose prompt has long texts, which KVCOMM may take from another role's prompt."""

    role: str = ""
    slots: tuple[Slot, ...] = ()


@dataclass(frozen=True)
class KvcommClient(RoleClient):
    """A `RoleClient` whose requests name each message, or part of one, of at least `min_tokens` tokens."""

    min_tokens: int = field(kw_only=True)

    async def sample(self, sampler: Sampler, request: Request, prompt: Prompt) -> list[Completion]:
        return await super().sample(sampler, self.with_slots(request, prompt), prompt)

    async def choose(
        self, sampler: Sampler, request: Request, prompt: Prompt, choices: Sequence[str]
    ) -> list[Completion]:
        return await super().choose(sampler, self.with_slots(request, prompt), prompt, choices)

    def with_slots(self, request: Request, prompt: Prompt) -> Request:
        """Returns `request` with the slots of `prompt`; unchanged if it has none, or is not all text."""
        ids, texts = request.prompt_ids, _texts(prompt)
        if texts is None or min(ids) < 0 or max(ids) >= len(self.tokenizer):
            return request
        slots = tuple(self._slots(texts, ids))
        return SlottedRequest(**vars(request), role=self.role, slots=slots) if slots else request

    def _slots(self, texts: Mapping[tuple[int, int], str], ids: Sequence[int]) -> Iterator[Slot]:
        """Finds each text's own tokens in `ids`, so a text that the chat template rewrites has no slot."""
        searched, end = _as_string(ids[:-1]), 0  # the last token is always computed, for its logits
        for place, text in texts.items():
            valid = text.encode(errors="replace").decode()
            own = encode_within(self.tokenizer, valid, self.context, add_special_tokens=False)
            inner = own[_EDGE:-_EDGE]
            if len(own) >= self.min_tokens and (start := searched.find(_as_string(inner), end)) >= 0:
                end = start + len(inner)
                yield Slot(place, start, end)


def _texts(prompt: Prompt) -> dict[tuple[int, int], str] | None:
    """The text of each part by its place, without outer white space; None if a part is not text."""
    contents = [prompt] if isinstance(prompt, str) else [message["content"] for message in prompt]
    texts = {}
    for message, content in enumerate(contents):
        for number, part in enumerate(content if isinstance(content, list) else [{"text": content}]):
            if not (isinstance(part, Mapping) and isinstance(part.get("text"), str)):
                return None
            texts[message, number] = part["text"].strip()
    return texts


def _as_string(ids: Sequence[int]) -> str:
    """One character for each token, since only strings can be searched for a run of items."""
    return "".join(map(chr, ids))
