"""Clients whose replies do not come from the run's sampler: a script, chance, or a server.

The run's tokenizer encodes their replies only for the records, where they count as a tool's output.
"""

import asyncio
import random
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from marl_llm.config.schema import EndpointSettings
from marl_llm.env.game import Game, ask_script, visible_text
from marl_llm.env.isolation.guard import Failure
from marl_llm.errors import InputError
from marl_llm.rollout import endpoint_client
from marl_llm.rollout.choices import named_choice
from marl_llm.rollout.role_client import Encoded, RoleClient
from marl_llm.types import Chat, ChatMessage, Completion, Format, Message, Part, Prompt, Request, Sampler


class _RuleClient(RoleClient):
    """A client without a model, so without a context or thoughts."""

    def _room_after(self, length: int) -> int:
        return sys.maxsize

    def _check_format(self, format: Format) -> None:
        pass

    def visible_text(self, prompt: str, reply: str, pauses: Sequence[str]) -> str:
        return reply


class ScriptedClient(_RuleClient):
    """Gives the environment's scripted replies."""

    async def reply(self, sampler: Sampler, request: Request, game: Game, agent: str) -> list[Completion]:
        return [self.given_reply(await ask_script(game))] * len(request.seeds)


class RandomClient(_RuleClient):
    """Picks one of the environment's choices at random."""

    async def reply(self, sampler: Sampler, request: Request, game: Game, agent: str) -> list[Completion]:
        choices = game.view.choices.get(agent)
        if not choices:
            raise InputError(f"A random player needs choices, and the environment lists none for '{agent}'.")
        return [self.given_reply(random.Random(seed).choice(choices)) for seed in request.seeds]


@dataclass(frozen=True, kw_only=True)
class EndpointClient(RoleClient):
    """Asks an OpenAI-compatible server for its replies."""

    endpoint: EndpointSettings

    def render(self, prompt: Prompt | Chat) -> str:
        """Returns `prompt` as plain text for the records. The server applies its own template."""
        chat = self._with_system(self._as_chat(prompt))
        if chat.tools or chat.tools_may_be_text:
            raise InputError(f"roles.{self.role}.endpoint: its tools must be in tags. Set call_format=tags.")
        lines = [f"{message.role}: {message.text}" for message in chat.messages]
        return "\n".join([*lines, "assistant:"])

    def request(
        self,
        prompt: Encoded,
        seeds: tuple[int, ...],
        pauses: Sequence[str] = (),
        begun: tuple[int, ...] = (),
        max_new_tokens: int | None = None,
    ) -> Request:
        if pauses or begun:
            raise InputError(
                f"roles.{self.role}.endpoint: a server cannot go on from the middle of a reply, "
                "as tool calls within one and hints need. Let a local model play this role."
            )
        return super().request(prompt, seeds, max_new_tokens=max_new_tokens)

    async def sample(
        self, sampler: Sampler, request: Request, pauses: Sequence[str] = ()
    ) -> list[Completion]:
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._ask(request, seed)) for seed in request.seeds]
        except* endpoint_client.EndpointError as errors:
            raise Failure(f"The endpoint of '{self.role}' failed: {errors.exceptions[0]}") from None
        return [task.result() for task in tasks]

    async def choose(self, sampler: Sampler, request: Request, choices: Sequence[str]) -> list[Completion]:
        """A server writes freely. A reply that names one choice becomes that choice."""
        replies = []
        for reply in await self.sample(sampler, request):
            choice = named_choice(visible_text("", reply.text), choices)
            replies.append(reply if choice is None else replace(reply, text=choice))
        return replies

    def _check_format(self, format: Format) -> None:
        """Only the server knows which schemas it can enforce."""

    def _tokenize(self, chat: Chat, text: str) -> Encoded:
        return self._tokenize_text(chat, text)  # the run's model need not take pictures

    def _room_after(self, length: int) -> int:
        return sys.maxsize  # only the server knows its context

    async def _ask(self, request: Request, seed: int) -> Completion:
        assert request.chat
        messages = [_for_server(message) for message in self._with_system(request.chat).messages]
        options: dict[str, Any] = {
            "seed": seed % 2**31,
            "temperature": request.params.temperature,
            "max_tokens": request.max_new_tokens,
            **request.params.filters,  # only those that are set, since a server may know no top_k
        }
        format = request.format
        if format and format.schema:
            schema = {"name": "reply", "schema": format.as_given()}
            options["response_format"] = {"type": "json_schema", "json_schema": schema}
        if request.params.stop and not format:
            options["stop"] = request.params.stop
        text, finish_reason = await endpoint_client.chat(self.endpoint, messages, **options)
        reply = self.given_reply(text)
        if format and format.pattern:  # the API has none, so a reply with one match becomes that
            found = {match[0] for match in format.pattern.finditer(visible_text("", text))} - {""}
            reply = replace(reply, answer=found.pop()) if len(found) == 1 else reply
        return replace(reply, stop_reason="length") if finish_reason == "length" else reply


def _for_server(message: ChatMessage) -> Message:
    """Returns `message` as OpenAI's API takes it."""
    is_text = all(isinstance(part, str) for part in message.parts)
    content = message.text if is_text else [_part(part) for part in message.parts if part]
    return {"role": message.role, "content": content, **message.extras}


def _part(part: Part) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image_url", "image_url": {"url": part.url}}
