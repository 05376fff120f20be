"""A frozen role that an OpenAI-compatible server plays."""

import asyncio
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

from marl_llm.config.roles import EndpointSettings
from marl_llm.env.isolation.guard import Failure
from marl_llm.env.pictures import pictures_in
from marl_llm.env.thinking import visible_text
from marl_llm.errors import InputError
from marl_llm.policies.messages import PICTURE, in_parts
from marl_llm.rollout.choices import named_choice
from marl_llm.rollout.drafts import BLANK, Draft
from marl_llm.rollout.openai_client import EndpointError, chat
from marl_llm.rollout.role_client import Encoded, RoleClient
from marl_llm.types import Completion, Message, Picture, Prompt, Request, Sampler


@dataclass(frozen=True, kw_only=True)
class EndpointClient(RoleClient):
    """A `RoleClient` that asks a server for its replies.

    The run's tokenizer only encodes them for the records, where they count as a tool's output.
    """

    endpoint: EndpointSettings

    def render(self, prompt: Prompt) -> str:
        """Returns `prompt` as plain text for the records. The server applies its own chat template."""
        if not isinstance(prompt, str) and any("tools" in message for message in prompt):
            raise InputError(f"roles.{self.role}.endpoint: its tools must be in tags. Set call_format=tags.")
        lines = [f"{message['role']}: {message['content']}" for message in self._messages(prompt)]
        text, labels = "\n".join([*lines, "assistant:"]), map(str, pictures_in(prompt))
        return re.sub(PICTURE, lambda _: next(labels), text)

    def _pictures_in(self, prompt: Prompt) -> list[Picture]:
        return []  # the run's model need not take them

    def fits(self, length: int) -> bool:
        return True  # only the server knows its context

    def request(
        self,
        prompt: Encoded,
        seeds: tuple[int, ...],
        pauses: Sequence[str] = (),
        draft: Draft = BLANK,
        max_new_tokens: int | None = None,
    ) -> Request:
        if pauses or draft.pieces:
            raise InputError(
                f"roles.{self.role}.endpoint: a server cannot go on from the middle of a reply, as tool "
                "calls within one and hints need. Let a local model play this role."
            )
        return RoleClient.request(
            replace(self, context=sys.maxsize), prompt, seeds, max_new_tokens=max_new_tokens
        )

    async def sample(self, sampler: Sampler, request: Request, prompt: Prompt) -> list[Completion]:
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._ask(request, prompt, seed)) for seed in request.seeds]
        except* EndpointError as errors:
            raise Failure(f"The endpoint of '{self.role}' failed: {errors.exceptions[0]}") from None
        return [task.result() for task in tasks]

    async def choose(
        self, sampler: Sampler, request: Request, prompt: Prompt, choices: Sequence[str]
    ) -> list[Completion]:
        """A server writes freely. A reply that names one choice becomes that; others stay as they are."""
        replies = await self.sample(sampler, request, prompt)
        named = (named_choice(visible_text("", reply.text), choices) for reply in replies)
        return [
            reply if own is None else replace(reply, text=own)
            for reply, own in zip(replies, named, strict=True)
        ]

    async def _ask(self, request: Request, prompt: Prompt, seed: int) -> Completion:
        options = {"temperature": request.temperature, "max_tokens": request.max_new_tokens}
        # Sent only when set, since a server may know no top_k.
        limits = {"stop": request.stop, "top_p": request.top_p < 1 and request.top_p, "top_k": request.top_k}
        given = options | {name: value for name, value in limits.items() if value}
        text, finish = await chat(self.endpoint, self._sendable(prompt), seed=seed % 2**31, **given)
        encoded = self.encode_span(text or " ", "tool")
        return replace(encoded, text=text, stop_reason="length" if finish == "length" else "eos")

    def _sendable(self, prompt: Prompt) -> list[Message]:
        """The messages, with any pictures as OpenAI's API takes them."""
        urls = ({"type": "image_url", "image_url": {"url": picture.url}} for picture in pictures_in(prompt))
        return [
            {
                **each,
                "content": [part if "text" in part else next(urls) for part in in_parts(each)["content"]],
            }
            if PICTURE in each["content"]
            else each
            for each in self._messages(prompt)
        ]
