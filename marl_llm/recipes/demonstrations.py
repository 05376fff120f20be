"""Plays an episode with given replies, and keeps them as examples to imitate."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from marl_llm.env.game import Environment, Game
from marl_llm.env.thinking import opens_thinking, visible_text
from marl_llm.rollout.role_client import Encoded, RoleClient
from marl_llm.types import Completion, SftExample

Player = Callable[[Game], str | None]  # the next piece of a reply; None gives up


class Reply(NamedTuple):
    """One reply of a demonstration, with its tokens as a supervised example."""

    role: str
    turn: int
    prompt: Encoded
    pieces: Sequence[str]  # as the environment got them
    example: SftExample


Demonstration = list[Reply]


async def demonstrate(
    environment: Environment, game: Game, player: Player, clients: Mapping[str, RoleClient], max_turns: int
) -> Demonstration | None:
    """Plays `game` with the replies of `player`, and returns them, encoded by each role's client.

    Returns None unless the episode succeeds within `max_turns`, with every reply inside its model's context.
    """
    replies = []
    while game.view.prompts and game.view.turn < max_turns:
        (agent, asked) = next(iter(game.view.prompts.items()))
        turn = game.view.turn
        client = clients[environment.role(agent)]
        prompt = client.encode(asked)
        pieces: list[str] = []
        parts: list[Completion] = []
        while not pieces or game.view.splice is not None:
            pauses = tuple(game.view.pauses.get(agent, ()))
            length = len(prompt.ids) + sum(len(part.token_ids) for part in parts)
            if (text := player(game)) is None or not client.fits(length):
                return None
            opening = "" if pieces else client.chat.answer_opening
            if not pieces and opens_thinking(prompt.text) and "</think>" not in text:
                text = f"</think>\n{text}"
            elif not pieces and opens_thinking(prompt.text):
                text = text.removeprefix("<think>")
            pieces.append(text if pieces else visible_text(prompt.text, text, pauses))
            game = await game.step(pieces[-1])
            parts.append(client.encode_span(opening + text, "hint"))
            if game.view.splice is not None:
                parts.append(client.encode_span(game.view.splice, "tool"))
        example = example_of(client, prompt, parts, with_end=not (pauses and text and text.endswith(pauses)))
        if not client.fits(len(example.ids) - 1):
            return None
        replies.append(Reply(client.role, turn, prompt, pieces, example))
    return replies if game.view.success and not game.view.prompts else None


def example_of(
    client: RoleClient, prompt: Encoded, parts: Sequence[Completion], with_end: bool
) -> SftExample:
    """Joins `prompt` and `parts` into an example whose loss covers hints, but not tools' output.

    With `with_end`, the token that ends a turn is added and trained too.
    """
    tokens = [(token, part.spans[0].source == "hint") for part in parts for token in part.token_ids]
    if with_end and client.chat.end_of_turn:
        tokens.append((client.tokenizer.convert_tokens_to_ids(client.chat.end_of_turn), True))
    loss_positions = tuple(place for place, (_, trained) in enumerate(tokens, len(prompt.ids)) if trained)
    return SftExample(client.policy, (*prompt.ids, *(token for token, _ in tokens)), loss_positions)


def examples_in(replies: Sequence[Reply], roles: Collection[str]) -> list[SftExample]:
    """Returns the examples of those `replies` that belong to `roles` and have a token to train."""
    return [reply.example for reply in replies if reply.role in roles and reply.example.loss_positions]
