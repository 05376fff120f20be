"""Applies a role's chat template and sampling settings: from a prompt to token ids to a reply."""

import asyncio
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from itertools import pairwise
from typing import Any, Literal

from marl_llm.env.game import Game, Refusal, View, opens_thinking, visible_text
from marl_llm.errors import InputError
from marl_llm.policies.chat_template import PIECE, ChatTemplate, encode_within
from marl_llm.policies.grammar import Grammar, Layout, grammar_of
from marl_llm.policies.messages import PICTURE, with_tools_as_text
from marl_llm.policies.picture_processor import FAMILIES, PictureProcessor
from marl_llm.rollout.choices import Choices, sample_choices
from marl_llm.rollout.thinking import Pieces
from marl_llm.types import (
    Chat,
    Completion,
    Format,
    Message,
    NotText,
    PictureToken,
    Prompt,
    Request,
    Sampler,
    SamplingParams,
    Span,
)

_SHOWN = re.compile(r"\{(answer|board)\}")  # in a teacher's prompt
_GIVEN_BY = {"answer": "reference_answer", "board": "draw"}
_PROMPT_END = 16  # tokens, enough to show whether a prompt opens a thought


@dataclass(frozen=True)
class Encoded:
    """A prompt after the chat template, as text and as token ids."""

    text: str  # with a label for each picture
    ids: tuple[int, ...]  # of a text far beyond the context, only the first
    chat: Chat = field(compare=False, repr=False)  # before the template
    format: Format | None = None  # that the reply must fit

    @property
    def size(self) -> str:
        """The number of tokens, for the message that there are too many."""
        may_be_cut = len(self.text) > PIECE
        return f"at least {len(self.ids)}" if may_be_cut else str(len(self.ids))


@dataclass(frozen=True)
class RoleClient:
    """How one role is prompted and sampled."""

    role: str
    policy: str
    tokenizer: Any
    context: int  # the most tokens of a prompt and its reply together
    params: SamplingParams
    max_new_tokens: int
    system: str | None = None  # goes before the environment's system message
    chat_template_args: Mapping[str, Any] = field(default_factory=dict)
    eos_ids: frozenset[int] = frozenset()
    frozen: bool = False  # it is not trained, so it gives one reply where others give several
    pictures: PictureProcessor | None = None  # of a model that takes them
    limit_is_default: bool = False  # nobody set `max_new_tokens`, so a request may ask for more
    teacher_prompt: str | None = None  # what the role's teacher reads after the prompt

    @cached_property
    def chat(self) -> ChatTemplate:
        """The model's chat template, with this role's arguments."""
        return ChatTemplate(self.tokenizer, self.eos_ids, self.chat_template_args)

    # From a prompt to tokens

    def encode(self, prompt: Prompt | Chat, format: Format | None = None) -> Encoded:
        """Applies the chat template to `prompt`, and tokenizes it. Any `format` is compiled now."""
        chat = self._as_chat(prompt)
        encoded = self._tokenize(chat, _without_surrogates(self.render(chat)))
        if format is None:
            return encoded
        self._check_format(format)
        return replace(encoded, format=format)

    def encode_for_teacher(self, prompt: Encoded, view: View) -> tuple[int, ...] | None:
        """Returns the ids of `prompt` with what only the role's teacher is shown, if it is shown more."""
        if self.teacher_prompt is None:
            return None

        def shown(name: re.Match[str]) -> str:
            value = getattr(view, name[1])
            if value is None:
                fault = f"the environment gives no {name[0]}. Write its method {_GIVEN_BY[name[1]]}"
                raise InputError(f"roles.{self.role}.teacher_prompt: {fault}, or leave that out.")
            return str(value)

        return self.encode(prompt.chat.with_postscript(_SHOWN.sub(shown, self.teacher_prompt))).ids

    def render(self, prompt: Prompt | Chat) -> str:
        chat = self._as_chat(prompt)
        template = self._template_for(chat)
        messages, tools = self._template_messages(chat), chat.tools
        if chat.tools_may_be_text and not template.runs_tools:
            messages, tools = with_tools_as_text(messages, tools), ()
        if self.pictures:
            messages, tools = self.pictures.escaped((messages, tools))
        try:
            return template.render(messages, tools)
        except ValueError as error:
            raise InputError(f"roles.{self.role}: {error}") from None

    def write(self, messages: list[Message] | Chat) -> str:
        """Returns what the model would write for the last of `messages`, with its end token."""
        chat = self._as_chat(messages)
        return self._template_for(chat).write(self._template_messages(chat), chat.tools)

    def encode_span(self, text: str, source: Literal["tool", "hint"]) -> Completion:
        """Tokenizes `text` that the model did not write. A tool's output gets no special tokens."""
        ids = self._ids(_without_surrogates(text), split_special_tokens=source == "tool")
        if self.pictures:  # only a picture may put its placeholder in a sequence
            ids = [token for token in ids if token != self.pictures.placeholder]
        span = Span(source, len(ids), text)
        return Completion(tuple(ids), (0.0,) * len(ids), text, "length", 0, (span,))

    def given_reply(self, text: str) -> Completion:
        """Returns a whole reply that no model of the run sampled, so that no token is trained."""
        encoded = self.encode_span(text or " ", "tool")  # a reply has at least one token
        return replace(encoded, text=text, stop_reason="eos")

    def encode_choices(self, prompt_ids: Sequence[int], choices: Sequence[str]) -> Choices:
        """Tokenizes each of `choices` as a whole reply with no thinking, up to its end token."""
        return self._cached_choices(opens_thinking(self._end_of(prompt_ids)), tuple(choices))

    # The context

    def fits(self, length: int) -> bool:
        """Whether `length` tokens leave room for a reply in the model's context."""
        return self._room_after(length) > 0

    def has_room(self, prompt: Encoded, choices: Sequence[str] | None) -> bool:
        """Whether a reply fits after `prompt`: one token, or the longest of any `choices`."""
        needed = max(map(len, self.encode_choices(prompt.ids, choices))) if choices else 1
        return self.fits(len(prompt.ids) + needed - 1)

    def too_long(self, prompt: Encoded) -> str:
        """Returns the error message for a first `prompt` that does not fit."""
        return (
            f"The first prompt of '{self.role}' has {prompt.size} tokens, "
            f"which leaves no room for a reply in a context of {self.context}. "
            "Shorten it, or use a model with a longer context."
        )

    def encode_or_refuse(self, prompt: Prompt | Chat, format: Format | None = None) -> Encoded | Refusal:
        """Encodes `prompt`, or says why the model cannot take it, for a caller that can react."""
        try:
            encoded = self.encode(prompt, format)
        except InputError as error:
            return Refusal(str(error), too_long=False)
        if self.fits(len(encoded.ids)):
            return encoded
        limit = f"The maximum context length is {self.context} tokens"
        return Refusal(f"{limit}, and the messages have {encoded.size}.", too_long=True)

    # From tokens to a reply

    def request(
        self,
        prompt: Encoded,
        seeds: tuple[int, ...],
        pauses: Sequence[str] = (),
        begun: tuple[int, ...] = (),
        max_new_tokens: int | None = None,
    ) -> Request:
        """Builds the sampler's request. Its `max_new_tokens` is below 1 if there is no room.

        Sampling stops at any of the `pauses`, so that the environment can splice text in.
        `begun` holds the tokens of the reply that are written already.
        """
        ids = prompt.ids + begun
        limit = self.max_new_tokens if max_new_tokens is None else max_new_tokens
        limit = min(limit, self._room_after(len(ids)))
        params = self.params.with_stops(pauses)
        return Request(
            self.policy,
            ids,
            seeds,
            limit,
            params,
            role=self.role,
            chat=prompt.chat,
            begun=len(begun),
            format=prompt.format,
        )

    async def reply(self, sampler: Sampler, request: Request, game: Game, agent: str) -> list[Completion]:
        """Samples the replies of `agent` in `game`, for which `request` was built.

        A reply's text keeps the string that it paused at, though not a stop string.
        """
        if choices := game.view.choices.get(agent):
            return await self.choose(sampler, request, choices)
        pauses = game.view.pauses.get(agent, ())
        completions = await self.sample(sampler, request, pauses)
        if pauses:
            return [self._with_pause(completion, request, pauses) for completion in completions]
        return completions

    async def sample(
        self, sampler: Sampler, request: Request, pauses: Sequence[str] = ()
    ) -> list[Completion]:
        """Samples the replies of `request`. Of its stop strings, only `pauses` end a thought."""
        if request.format:
            return await self._pieces(sampler, request).under_format(self._grammar(request.format))
        replies = await sampler.sample(request)
        if set(request.params.stop) <= set(pauses):
            return replies
        pieces = self._pieces(sampler, request)
        stopped = {
            number: pieces.past_stops_in_thought(number, reply, pauses)
            for number, reply in enumerate(replies)
            if reply.stop_reason == "stop" and pieces.thinks_in(reply)
        }
        longer = dict(zip(stopped, await asyncio.gather(*stopped.values()), strict=True))
        return [longer.get(number, reply) for number, reply in enumerate(replies)]

    async def choose(self, sampler: Sampler, request: Request, choices: Sequence[str]) -> list[Completion]:
        encoded = self.encode_choices(request.prompt_ids, choices)
        return await sample_choices(sampler, request, encoded)

    def visible_text(self, prompt: str, reply: str, pauses: Sequence[str]) -> str:
        """Returns what the environment gets of `reply` to the rendered `prompt`."""
        return visible_text(prompt, reply, pauses)

    def visible(self, prompt: Encoded, reply: Completion) -> str:
        """Returns the text of a whole `reply` without its thinking."""
        return self.visible_text(prompt.text, reply.text, ()) if reply.answer is None else reply.answer

    # Helpers

    def _check_format(self, format: Format) -> None:
        self._grammar(format)

    def _grammar(self, format: Format) -> Grammar:
        try:
            return grammar_of(self.tokenizer, self._layout, format)
        except InputError:  # the library is missing
            raise
        except ValueError as error:
            raise InputError(f"The format of '{self.role}' is refused: {error}.") from None

    @cached_property
    def _layout(self) -> Layout:
        return Layout.of(self.chat, self.tokenizer)

    def _pieces(self, sampler: Sampler, request: Request) -> Pieces:
        end = self._end_of(request.prompt_ids[: -request.begun or None])
        encode = partial(self.encode_span, source="hint")
        return Pieces(sampler, request, self.chat, self._layout.thought, end, encode, self.eos_ids)

    def _end_of(self, prompt_ids: Sequence[int]) -> str:
        return self.tokenizer.decode(PictureToken.plain(prompt_ids[-_PROMPT_END:]))

    def _as_chat(self, prompt: Prompt | Chat) -> Chat:
        try:
            return Chat.of(prompt)
        except NotText as error:
            raise InputError(f"A message to '{self.role}' is not text: {error}") from None

    def _with_system(self, chat: Chat) -> Chat:
        return chat if self.system is None else chat.with_system(self.system)

    def _template_messages(self, chat: Chat) -> list[Message]:
        """Returns the messages as `ChatTemplate` takes them, with one string as each content."""
        messages: list[Message] = []
        for message in self._with_system(chat).messages:
            texts = (part if isinstance(part, str) else PICTURE for part in message.parts)
            messages.append({"role": message.role, "content": "".join(texts), **message.extras})
        return messages

    def _template_for(self, chat: Chat) -> ChatTemplate:
        return self._picture_template if chat.pictures else self.chat

    @cached_property
    def _picture_template(self) -> ChatTemplate:
        return ChatTemplate(self._processor().tokenizer, self.eos_ids, self.chat_template_args)

    def _processor(self) -> PictureProcessor:
        if self.pictures is None:
            raise InputError(
                f"A message to '{self.role}' holds a picture, which its model does not take. "
                f"Give it one of the types {', '.join(FAMILIES)}, "
                "such as HuggingFaceTB/SmolVLM-256M-Instruct."
            )
        return self.pictures

    def _tokenize(self, chat: Chat, text: str) -> Encoded:
        pictures = chat.pictures
        if not pictures:
            return self._tokenize_text(chat, text)
        processor = self._processor()
        expanded = processor.filled(text, [processor.expansion(picture) for picture in pictures])
        labelled = processor.filled(text, [str(picture) for picture in pictures])
        return Encoded(labelled, tuple(processor.keyed(self._ids(expanded), pictures)), chat)

    def _tokenize_text(self, chat: Chat, text: str) -> Encoded:
        # A template writes the token that begins a sequence itself.
        ids = self._ids(text, add_special_tokens=not self.tokenizer.chat_template)
        if not ids:
            raise InputError(f"The prompt of '{self.role}' has no tokens. Give it some text.")
        return Encoded(text, tuple(ids), chat)

    def _ids(self, text: str, **options: bool) -> list[int]:
        options.setdefault("add_special_tokens", False)
        return encode_within(self.tokenizer, text, self.context, **options)

    def _room_after(self, length: int) -> int:
        return self.context - length

    @cached_property
    def _cached_choices(self) -> Callable[[bool, Sequence[str]], Choices]:
        return lru_cache(256)(self._encode_choices)

    def _encode_choices(self, in_thought: bool, choices: Sequence[str]) -> Choices:
        closing = "</think>\n" if in_thought else ""
        opening = self.encode_span(closing + self.chat.answer_opening, "hint").token_ids
        end = self.encode_span(self.chat.end_of_turn, "hint").token_ids
        encoded = {opening + self.encode_span(text, "tool").token_ids + end: text for text in choices}
        ordered = sorted(encoded)
        one_begins_another = any(b[: len(a)] == a for a, b in pairwise(ordered))
        if len(encoded) < len(choices) or one_begins_another or not ordered[0]:
            fault = f"The tokenizer of '{self.role}' cannot tell these choices apart"
            raise InputError(f"{fault}: {choices!r:.200}")
        return encoded

    def _with_pause(self, piece: Completion, request: Request, pauses: Sequence[str]) -> Completion:
        """Puts back the pause string at which the sampler cut the text of `piece`."""
        whole = self.chat.read(piece.token_ids, request.prompt_ids)
        pause = next((pause for pause in pauses if whole.startswith(piece.text + pause)), "")
        return replace(piece, text=piece.text + pause)


def _without_surrogates(text: str) -> str:
    return text.encode(errors="replace").decode()
