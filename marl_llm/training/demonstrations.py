"""Plays an episode with given replies, and keeps them as examples to imitate."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from marl_llm.env.game import Environment, Game, opens_thinking, visible_text
from marl_llm.rollout.role_client import Encoded, RoleClient
from marl_llm.types import Completion, SftExample

Script = Callable[[Game], str | None]  # gives the next piece of a reply, or None to give up


class ShownReply(NamedTuple):
    """One reply of a demonstration, with its tokens as a supervised example."""

    role: str
    turn: int
    prompt: Encoded
    pieces: Sequence[str]  # as the environment got them; it spliced text in between
    example: SftExample


Demonstration = list[ShownReply]


async def demonstrate(
    environment: Environment, game: Game, script: Script, clients: Mapping[str, RoleClient], max_turns: int
) -> Demonstration | None:
    """Plays `game` with the replies of `script`, and returns them, encoded by each role's client.

    Returns None unless the episode succeeds within `max_turns`, and within the models' contexts.
    """
    replies = []
    while game.view.prompts and game.view.turn < max_turns:
        agent = next(iter(game.view.prompts))
        played = await _play_reply(game, agent, script, clients[environment.role(agent)])
        if played is None:
            return None
        game, reply = played
        replies.append(reply)
    return replies if game.view.success and not game.view.prompts else None


def example_of(
    client: RoleClient, prompt: Encoded, parts: Sequence[Completion], with_end: bool
) -> SftExample:
    """Joins `prompt` and `parts` into an example whose loss covers hints, but not tools' output.

    With `with_end`, the token that ends a turn is added and trained too.
    """
    ids = list(prompt.ids)
    loss_positions: list[int] = []
    for part in parts:
        if part.token_ids and part.spans[0].source == "hint":
            loss_positions += range(len(ids), len(ids) + len(part.token_ids))
        ids += part.token_ids
    if with_end and client.chat.end_of_turn:
        loss_positions.append(len(ids))
        ids.append(client.tokenizer.convert_tokens_to_ids(client.chat.end_of_turn))
    return SftExample(client.policy, tuple(ids), tuple(loss_positions))


def examples_in(replies: Sequence[ShownReply], roles: Collection[str]) -> list[SftExample]:
    """Returns the examples of those `replies` that belong to `roles` and have a token to train."""
    examples = [reply.example for reply in replies if reply.role in roles]
    return [example for example in examples if example.loss_positions]


async def _play_reply(
    game: Game, agent: str, script: Script, client: RoleClient
) -> tuple[Game, ShownReply] | None:
    """Plays one reply, piece by piece. Returns None if `script` gives up, or it does not fit."""
    turn = game.view.turn
    prompt = client.encode(game.view.prompts[agent])
    pieces: list[str] = []
    parts: list[Completion] = []
    while True:
        pauses = tuple(game.view.pauses.get(agent, ()))
        length = len(prompt.ids) + sum(len(part.token_ids) for part in parts)
        text = script(game)
        if text is None or not client.fits(length):
            return None
        if pieces:
            pieces.append(text)
            parts.append(client.encode_span(text, "hint"))
        else:
            text = _after_prompt(prompt.text, text)
            pieces.append(visible_text(prompt.text, text, pauses))
            parts.append(client.encode_span(client.chat.answer_opening + text, "hint"))
        game = await game.step(pieces[-1])
        if game.view.splice is None:
            break
        parts.append(client.encode_span(game.view.splice, "tool"))
    # A model that stops at a pause writes no token to end its turn.
    ends_at_pause = bool(text) and text.endswith(pauses)
    example = example_of(client, prompt, parts, with_end=not ends_at_pause)
    if not client.fits(len(example.ids) - 1):
        return None
    return game, ShownReply(client.role, turn, prompt, pieces, example)


def _after_prompt(prompt: str, reply: str) -> str:
    """Returns `reply` as a model writes it after a `prompt` that may open a block of thinking."""
    if not opens_thinking(prompt):
        return reply
    return reply.removeprefix("<think>") if "</think>" in reply else f"</think>\n{reply}"
