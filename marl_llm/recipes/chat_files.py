"""Demonstrations from a file of chats: a row has a chat, and `role` if several roles are trained."""

import logging
import re
from collections.abc import Mapping, Sequence

from marl_llm.env.splits import SPLITS
from marl_llm.errors import InputError, suggest
from marl_llm.policies.chat_template import PIECE
from marl_llm.problems import Row, load_problems
from marl_llm.recipes.chat_layouts import is_taught, messages_of
from marl_llm.recipes.demonstrations import Demonstration, Reply, example_of
from marl_llm.rollout.role_client import RoleClient
from marl_llm.types import Message

log = logging.getLogger("marl_llm")


def read_chats(source: str, clients: Mapping[str, RoleClient], tags: Sequence[str]) -> list[Demonstration]:
    """Reads a demonstration from each chat in a file.

    Args:
        source: the file or data set.
        clients: those of the trained roles.
        tags: text within these is an observation, which is read and not imitated.
    """
    without_tools = set()

    def parse(row: Row) -> Demonstration:
        role = row.get("role") or (next(iter(clients)) if len(clients) == 1 else row["role"])
        if role not in clients:
            raise ValueError(f"'{role}' is no trained role. {suggest(role, clients)}")
        messages = messages_of(row)
        if not clients[role].chat.presents_tools and messages[0].pop("tools", None):
            without_tools.add(role)
        places = [place for place, message in enumerate(messages) if place and is_taught(message)]
        if not places:
            raise ValueError("the chat has no reply of the assistant to a message before it.")
        return [_reply(clients[role], [*messages[: place + 1]], tags) for place in places]

    try:
        chats = load_problems(source, parse=parse)
    except InputError as error:
        raise InputError(f"supervised.source: {str(error).removeprefix('problems: ')}") from None
    for role in sorted(without_tools):
        log.warning("supervised.source: the chat template of '%s' leaves the chats' tools out.", role)
    return [chat for split in SPLITS for chat in chats.split(split)]


def split_observations(text: str, tags: Sequence[str]) -> list[str]:
    """Splits `text` into the agent's own text and observations, alternating. These keep their `tags`."""
    marks = list(re.finditer(f"<(/?)({'|'.join(map(re.escape, tags))})>", text)) if tags else []
    pairs = list(zip(marks[::2], marks[1::2], strict=False))
    if len(marks) % 2 or any(opening[1] or closing[0] != f"</{opening[2]}>" for opening, closing in pairs):
        raise ValueError(f"the tags {sorted({mark[2] for mark in marks})} do not pair up.")
    cuts = [0, *(cut for opening, closing in pairs for cut in (opening.start(), closing.end()))]
    return [text[start:end] for start, end in zip(cuts, [*cuts[1:], len(text)], strict=True)]


def _reply(client: RoleClient, messages: list[Message], tags: Sequence[str]) -> Reply:
    prompt = client.encode(messages[:-1])
    texts = split_observations(client.write(messages), tags)
    parts = [client.encode_span(text, "tool" if number % 2 else "hint") for number, text in enumerate(texts)]
    example = example_of(client, prompt, parts, with_end=False)
    if not client.fits(len(example.ids) - 1):
        more = " or more" * any(len(text) > PIECE for text in (prompt.text, *texts))
        raise ValueError(f"its {len(example.ids)}{more} tokens do not fit a context of {client.context}.")
    texts[-1] = texts[-1].removesuffix(client.chat.end_of_turn)
    return Reply(client.role, 0, prompt, texts[::2], example)
