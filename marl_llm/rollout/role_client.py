"""Applies a role's chat template and sampling settings: from a prompt to token ids to a reply."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any, Literal, NamedTuple

from marl_llm.env.game import Game
from marl_llm.env.pictures import PARTS, pictures_in
from marl_llm.env.replies import opens_thinking, visible_text
from marl_llm.errors import InputError
from marl_llm.policies.chat_template import PIECE, ChatTemplate, encode_within
from marl_llm.policies.messages import PICTURE, with_tools_as_text
from marl_llm.policies.picture_processor import FAMILIES, PictureProcessor
from marl_llm.rollout.choices import Choices, sample_choices
from marl_llm.rollout.drafts import BLANK, Draft
from marl_llm.types import Completion, Message, Picture, PictureToken, Prompt, Reply, Request, Sampler, Span


class Encoded(NamedTuple):
    """A prompt after the chat template, as text and as token ids."""

    text: str  # with a label for each picture
    ids: tuple[int, ...]  # of a text far beyond the context, only the first

    @property
    def size(self) -> str:
        """The number of tokens, for the message that there are too many."""
        return f"{'at least ' * (len(self.text) > PIECE)}{len(self.ids)}"


@dataclass(frozen=True)
class RoleClient:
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
    top_p: float = 1.0
    top_k: int | None = None
    eos_ids: frozenset[int] = frozenset()
    frozen: bool = False  # it is not trained, so it gives one reply where others give several
    pictures: PictureProcessor | None = None  # of a model that takes them
    limit_is_default: bool = False  # nobody set `max_new_tokens`, so a program's call may ask for more

    @cached_property
    def chat(self) -> ChatTemplate:
        """The model's chat template, with this role's arguments."""
        return ChatTemplate(self.tokenizer, self.eos_ids, self.chat_template_args)

    @cached_property
    def _picture_chat(self) -> ChatTemplate:
        return ChatTemplate(self._processor().tokenizer, self.eos_ids, self.chat_template_args)

    def encode(self, prompt: Prompt) -> Encoded:
        """Applies the chat template to `prompt`, and tokenizes it."""
        text = _without_surrogates(self.render(prompt))
        if pictures := self._pictures_in(prompt):
            processor = self._processor()
            expanded = processor.filled(text, list(map(processor.expansion, pictures)))
            ids = encode_within(self.tokenizer, expanded, self.context, add_special_tokens=False)
            return Encoded(
                processor.filled(text, list(map(str, pictures))), tuple(processor.keyed(ids, pictures))
            )
        own_start = not self.tokenizer.chat_template  # a template has its BOS
        ids = encode_within(self.tokenizer, text, self.context, add_special_tokens=own_start)
        if not ids:
            raise InputError(f"The prompt of '{self.role}' has no tokens. Give it some text.")
        return Encoded(text, tuple(ids))

    def fits(self, length: int) -> bool:
        """Whether `length` tokens leave room for a reply in the model's context."""
        return length < self.context

    def too_long(self, prompt: Encoded) -> str:
        """Returns the error message for a first `prompt` that does not fit."""
        return (
            f"The first prompt of '{self.role}' has {prompt.size} tokens, which leaves no room for a "
            f"reply in a context of {self.context}. Shorten it, or use a model with a longer context."
        )

    def refusal(self, prompt: Prompt) -> Reply | None:
        """Returns what a program is told if the model cannot take `prompt`."""
        try:
            encoded = self.encode(prompt)
        except InputError as error:
            return Reply.refusing(str(error), too_long=False)
        return None if self.fits(len(encoded.ids)) else Reply.refusing(self.overflow(encoded), too_long=True)

    def overflow(self, prompt: Encoded) -> str:
        """Returns the error message for a client whose `prompt` does not fit."""
        return f"The maximum context length is {self.context} tokens, and the messages have {prompt.size}."

    def request(
        self,
        prompt: Encoded,
        seeds: tuple[int, ...],
        pauses: Sequence[str] = (),
        draft: Draft = BLANK,
        max_new_tokens: int | None = None,
    ) -> Request:
        """Builds the sampler's request. Its `max_new_tokens` is below 1 if there is no room.

        Args:
            prompt: from `encode`.
            seeds: one for each reply.
            pauses: strings at which sampling stops, so that the environment can splice text in.
            draft: the part of the reply that is already written.
            max_new_tokens: in place of the role's own limit.
        """
        ids = prompt.ids + draft.ids
        stop = (*self.stop, *pauses)
        limit = min((max_new_tokens or self.max_new_tokens) - draft.sampled, self.context - len(ids))
        return Request(
            self.policy, ids, seeds, limit, self.temperature, stop, self.ignore_eos, self.top_p, self.top_k
        )

    async def reply(self, sampler: Sampler, request: Request, game: Game, agent: str) -> list[Completion]:
        """Samples the replies of `agent` in `game`, for which `request` was built.

        A reply's text keeps the string that it paused at, though not a stop string.
        """
        prompt, choices = game.view.prompts[agent], game.view.choices.get(agent)
        if choices:
            return await self.choose(sampler, request, prompt, choices)
        completions, pauses = await self.sample(sampler, request, prompt), game.view.pauses.get(agent)
        return [self._with_pause(each, request, pauses) for each in completions] if pauses else completions

    async def choose(
        self, sampler: Sampler, request: Request, prompt: Prompt, choices: Sequence[str]
    ) -> list[Completion]:
        """`sample`, where each reply is one of `choices`."""
        return await sample_choices(sampler, request, self.encode_choices(request.prompt_ids, choices))

    def encode_choices(self, prompt_ids: Sequence[int], choices: Sequence[str]) -> Choices:
        """Tokenizes each of `choices` as a whole reply with no thinking, up to the token that ends it."""
        return self._known_choices(
            opens_thinking(self.tokenizer.decode(PictureToken.plain(prompt_ids[-8:]))), tuple(choices)
        )

    @cached_property
    def _known_choices(self) -> Callable[[bool, Sequence[str]], Choices]:
        return lru_cache(256)(self._encode_choices)

    def _encode_choices(self, thinks: bool, choices: Sequence[str]) -> Choices:
        opening, end = (
            self.encode_span(text, "hint").token_ids
            for text in ("</think>\n" * thinks + self.chat.answer_opening, self.chat.end_of_turn)
        )
        encoded = {opening + self.encode_span(text, "tool").token_ids + end: text for text in choices}
        ordered = sorted(encoded)
        if (
            len(encoded) < len(choices)
            or any(b[: len(a)] == a for a, b in pairwise(ordered))
            or not ordered[0]
        ):
            raise InputError(
                f"The tokenizer of '{self.role}' cannot tell these choices apart: {choices!r:.200}"
            )
        return encoded

    async def sample(self, sampler: Sampler, request: Request, prompt: Prompt) -> list[Completion]:
        """Samples the replies to `request`. Only an endpoint needs the unencoded `prompt`."""
        return await sampler.sample(request)

    def heard(self, prompt: str, reply: str, pauses: Sequence[str]) -> str:
        """Returns what the environment gets of `reply`."""
        return visible_text(prompt, reply, pauses)

    def encode_span(self, text: str, source: Literal["tool", "hint"]) -> Completion:
        """Tokenizes `text` that the model did not write. A tool's output gets no special tokens."""
        ids = encode_within(
            self.tokenizer,
            _without_surrogates(text),
            self.context,
            add_special_tokens=False,
            split_special_tokens=source == "tool",
        )
        if self.pictures:  # only a picture may put its placeholder in a sequence
            ids = [token for token in ids if token != self.pictures.placeholder]
        return Completion(tuple(ids), (0.0,) * len(ids), text, "length", 0, (Span(source, len(ids), text),))

    def render(self, prompt: Prompt) -> str:
        """Applies the chat template. The first message of `prompt` may list JSON schemas under `tools`."""
        chat = self._chat_for(prompt)
        messages, tools = self._messages(prompt), _tools(prompt)
        if not isinstance(prompt, str) and prompt[0].get("tools_may_be_text") and not chat.runs_tools:
            messages, tools = with_tools_as_text(messages, tools), ()
        if self.pictures:
            messages, tools = self.pictures.escaped((messages, tools))
        try:
            return chat.render(messages, tools)
        except ValueError as error:
            raise InputError(f"roles.{self.role}: {error}") from None

    def write(self, messages: list[Message]) -> str:
        """Returns what the model would write for the last of `messages`, with the token that ends it."""
        return self._chat_for(messages).write(self._messages(messages), _tools(messages))

    def _pictures_in(self, prompt: Prompt) -> list[Picture]:
        return list(pictures_in(prompt))

    def _chat_for(self, prompt: Prompt) -> ChatTemplate:
        return self._picture_chat if self._pictures_in(prompt) else self.chat

    def _processor(self) -> PictureProcessor:
        if self.pictures is None:
            raise InputError(
                f"A message to '{self.role}' holds a picture, which its model does not take. Give it one of "
                f"the types {', '.join(FAMILIES)}, such as HuggingFaceTB/SmolVLM-256M-Instruct."
            )
        return self.pictures

    def _with_pause(self, completion: Completion, request: Request, pauses: Sequence[str]) -> Completion:
        whole = self.chat.read(completion.token_ids, request.prompt_ids)
        met = next((pause for pause in pauses if whole.startswith(completion.text + pause)), "")
        return replace(completion, text=completion.text + met)

    def _messages(self, prompt: Prompt) -> list[Message]:
        given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        messages: list[Message] = [
            {key: value for key, value in each.items() if key not in ("tools", "tools_may_be_text")}
            | {"content": self.text_of(each["content"])}
            for each in given
        ]
        if self.system is None:
            return messages
        system = self.system
        if messages[0]["role"] == "system":
            system += f"\n\n{messages.pop(0)['content']}"
        return [{"role": "system", "content": system}, *messages]

    def text_of(self, content: Any) -> str:
        """Returns a message's `content` as one string, with `PICTURE` for each picture."""
        parts = [{"text": content}] if isinstance(content, str) else content
        if isinstance(parts, list) and all(isinstance(part, Mapping) for part in parts):
            texts = [
                PICTURE if isinstance(part.get("image"), Picture) else part.get("text") for part in parts
            ]
            if all(isinstance(text, str) for text in texts):
                return "".join(texts)
        raise InputError(f"A message to '{self.role}' is not text: {content!r:.80}. {PARTS}")


def _tools(prompt: Prompt) -> Sequence[Mapping[str, Any]]:
    return () if isinstance(prompt, str) else prompt[0].get("tools") or ()


def _without_surrogates(text: str) -> str:
    return text.encode(errors="replace").decode()
