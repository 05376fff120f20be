"""Samples replies whose thinking and answer follow different rules, with any sampler.

A format and stop strings are for the answer alone. So a reply with a thought is sampled in pieces,
each a request of its own, whose prompt ends with the pieces before it.
"""

import asyncio
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from marl_llm.env.game import opens_thinking
from marl_llm.policies.chat_template import ChatTemplate
from marl_llm.policies.grammar import Grammar, Thought
from marl_llm.types import Completion, Request, Sampler
from marl_llm.utils.seeding import derive_seed

THINKING_SHARE = 0.75  # of a reply's tokens under a format, so that the answer has room
_THOUGHT = re.compile(r"\s*<think>.*?(?:(</think>)\s*|\Z)", re.DOTALL)
_NOTHING = Completion((), (), "", "length", 0)


@dataclass
class Pieces:
    """Samples the replies of one `request`. Each is known by the number of its seed."""

    sampler: Sampler
    request: Request
    chat: ChatTemplate
    thought: Thought
    prompt_end: str  # the last of the prompt's text, before any tokens of the reply
    encode: Callable[[str], Completion]  # text of the template, which no model samples
    eos_ids: Collection[int]
    _told: Counter[int] = field(default_factory=Counter)  # tokens that the listener has got

    @property
    def is_opened(self) -> bool:
        """Whether the prompt opens a thought."""
        return opens_thinking(self.prompt_end)

    # Under a format

    async def under_format(self, grammar: Grammar) -> list[Completion]:
        """Returns the replies, each with its `answer`."""
        if self.is_opened:
            begun = await self._first(self._thinking_limit, stop=(self.thought.closing,))
        else:
            is_closed = self.prompt_end.rstrip().endswith(self.thought.closing)
            rules = grammar.answer if is_closed else grammar.answer_or_thought
            begun = await self._first(self.request.max_new_tokens, grammar=rules)
        return await asyncio.gather(*(self._formatted(grammar, *numbered) for numbered in enumerate(begun)))

    async def _formatted(self, grammar: Grammar, number: int, reply: Completion) -> Completion:
        if not self.is_opened:
            if reply.stop_reason != "eos" or not grammar.opens_thought(reply.token_ids):
                return self._with_answer(grammar, number, _NOTHING, reply)
            reply = _without_last_token(reply)
            stop = (self.thought.closing,)
            reply = _joined(reply, await self._next(number, reply, self._thinking_limit, stop=stop))

        closing = "" if reply.stop_reason == "stop" else self.thought.closing
        closed = _joined(reply, self.encode(closing + self.thought.gap))
        limit = self.request.max_new_tokens
        answer = await self._next(number, closed, limit, grammar=grammar.answer)
        text = self.chat.read(closed.token_ids, self.request.prompt_ids)
        thought = replace(closed if answer.token_ids else reply, text=text)
        return self._with_answer(grammar, number, thought, answer)

    def _with_answer(
        self, grammar: Grammar, number: int, thought: Completion, piece: Completion
    ) -> Completion:
        answer, is_whole = grammar.read(piece.token_ids, piece.stop_reason == "eos")
        reply = _joined(thought, piece)
        self._tell(number, reply)
        reason: Any = "eos" if is_whole else "length"
        return replace(reply, text=thought.text + answer, answer=answer, stop_reason=reason)

    @property
    def _thinking_limit(self) -> int:
        return max(int(self.request.max_new_tokens * THINKING_SHARE), 1)

    # With stop strings

    async def past_stops_in_thought(
        self, number: int, reply: Completion, pauses: Sequence[str]
    ) -> Completion:
        """Goes on with a `reply` that a stop string ended, if that was before its answer began."""
        request = self.request
        self._told[number] = len(reply.token_ids)
        stops = applied = request.params.stop
        while True:
            text, start, is_thinking = self._read(reply)
            ends = [text.find(pause) for pause in pauses] + [text.find(stop, start) for stop in stops]
            end = min((end for end in ends if end >= 0), default=None)
            if end is not None:
                return replace(reply, text=text[:end], stop_reason="stop")
            # A stop string may be a special token, which the text does not show.
            if reply.stop_reason != "stop" or (applied == stops and start < len(text)):
                return replace(reply, text=text)
            applied = (self.thought.closing, *pauses) if is_thinking else stops
            piece = await self._next(number, reply, request.max_new_tokens, stop=applied)
            reply = _joined(reply, piece)
            self._tell(number, reply)

    def thinks_in(self, reply: Completion) -> bool:
        """Whether any of `reply` belongs to a thought."""
        _, start, is_thinking = self._read(reply)
        return start > 0 or is_thinking

    def _read(self, reply: Completion) -> tuple[str, int, bool]:
        """Returns the text of `reply`, where its answer starts, and whether it ends in a thought."""
        prompt_ids = self.request.prompt_ids
        ids = reply.token_ids[:-1] if reply.stop_reason == "eos" else reply.token_ids
        text = self.chat.read(ids, prompt_ids)
        before = "<think>" if self.is_opened else ""
        if begun := self.request.begun:
            before += self.chat.read(prompt_ids[-begun:], prompt_ids[:-begun])
        thought = _THOUGHT.match(before + text)
        if thought is None:
            return text, 0, False
        return text, max(thought.end() - len(before), 0), thought[1] is None

    # Pieces

    async def _first(self, limit: int, **rules: Any) -> list[Completion]:
        """Samples the first piece of every reply."""
        numbers = range(len(self.request.seeds))
        return await self.sampler.sample(self._request(numbers, limit, **rules))

    async def _next(self, number: int, reply: Completion, limit: int, **rules: Any) -> Completion:
        """Samples the piece after `reply`, up to `limit` tokens in all. Without room it is empty."""
        length = len(reply.token_ids)
        if length >= limit:
            return _NOTHING
        self._tell(number, reply)
        request = replace(
            self._request([number], limit - length, **rules),
            prompt_ids=self.request.prompt_ids + reply.token_ids,
            seeds=(derive_seed(self.request.seeds[number], length),),
        )
        (piece,) = await self.sampler.sample(request)
        return piece

    def _request(
        self, numbers: Sequence[int], limit: int, stop: tuple[str, ...] = (), grammar: str = ""
    ) -> Request:
        request, listener = self.request, self.request.listener

        def pass_on(place: int, token: int) -> None:
            if listener and token not in self.eos_ids:  # which may end a piece and not the reply
                self._told[numbers[place]] += 1
                listener(numbers[place], token)

        ignore_eos = request.params.ignore_eos and request.format is None
        return replace(
            request,
            max_new_tokens=limit,
            params=replace(request.params, stop=stop, ignore_eos=ignore_eos),
            grammar=grammar,
            format=None,
            listener=pass_on if listener else None,
        )

    def _tell(self, number: int, reply: Completion) -> None:
        """Gives the listener those tokens of `reply` that it has not got from the sampler."""
        if self.request.listener:
            for token in reply.token_ids[self._told[number] :]:
                self.request.listener(number, token)
            self._told[number] = len(reply.token_ids)


def _joined(reply: Completion, piece: Completion) -> Completion:
    """Returns `reply` with the tokens of `piece`, and no text. It keeps its version, the older one."""
    is_restricted = reply.allowed or piece.allowed or piece.spans
    return Completion(
        reply.token_ids + piece.token_ids,
        reply.logprobs + piece.logprobs,
        "",
        piece.stop_reason,
        reply.version if reply.token_ids else piece.version,
        allowed=reply.allowed_tokens + piece.allowed_tokens if is_restricted else (),
    )


def _without_last_token(reply: Completion) -> Completion:
    ids, logprobs, allowed = reply.token_ids[:-1], reply.logprobs[:-1], reply.allowed[:-1]
    return replace(reply, token_ids=ids, logprobs=logprobs, allowed=allowed)
