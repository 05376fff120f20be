"""Plays an episode with given replies, and keeps them as examples to imitate."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from marl_llm.env.game import Environment, Game
from marl_llm.env.replies import opens_thinking, visible_text
from marl_llm.rollout.role_client import Encoded, RoleClient
from marl_llm.runs.rollouts import SCHEMA, Row, paths_through, read_rows
from marl_llm.runs.run import load_run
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


_NEW_CALL = ("call", "created")
_COLUMNS = [name for name in SCHEMA.names if name not in ("prompt_ids", "reply_ids", "logprobs")]


class Said(NamedTuple):
    """The text of one reply in a run's rollouts.

    Chain-of-Agents seeds a draw with its `repr`, so renaming the class or a field changes a run's result.
    """

    role: str
    pieces: tuple[str, ...]  # between which the environment spliced text in
    calls: tuple[tuple[str, str], ...] = ()  # tools and their arguments


class Transcript(NamedTuple):
    """The replies of one trajectory, with its problem's seed and its outcome."""

    seed: int
    success: bool
    replies: tuple[Said, ...]


def read_transcripts(path: str) -> Iterator[Transcript]:
    """Yields the run's distinct trajectories, newest step first, except those begun after hinted turns."""
    for file in reversed(load_run(path).files().values()):
        episodes: dict[int, list[Row]] = defaultdict(list)
        for row in read_rows([file], _COLUMNS, {"chosen": [True]}).to_pylist():
            episodes[row["episode"]].append(row)
        paths = (path for rows in episodes.values() for path in paths_through(rows) if not path[0]["turn"])
        yield from dict.fromkeys(
            Transcript(rows[0]["seed"], rows[-1]["success"], tuple(map(_reply, rows))) for rows in paths
        )


def _reply(row: Row) -> Said:
    pieces = ["<think>" if opens_thinking(row["prompt"]) else ""]
    for span in row["spans"] or [{"source": "sampled", "text": row["reply"]}]:
        if span["source"] == "tool" and len(row["spans"]) > 1:  # alone, it is an endpoint's reply
            pieces.append("")
        else:
            pieces[-1] += span["text"]
    calls = [(e["executor"], e["text"]) for e in row["events"] or () if (e["kind"], e["state"]) == _NEW_CALL]
    return Said(row["role"], tuple(pieces), tuple(calls))
