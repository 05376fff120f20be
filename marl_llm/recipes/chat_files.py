"""Demonstrations from a file of chats, in OpenAI's, ShareGPT's, Alpaca's or TRL's layout.

A row has one chat, and a `role` if several roles are trained.
"""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from marl_llm.env.pictures import picture_of
from marl_llm.env.splits import SPLITS
from marl_llm.errors import InputError, suggest
from marl_llm.policies.chat_template import PIECE
from marl_llm.policies.messages import THOUGHT_KEYS
from marl_llm.problems import Row, load_problems
from marl_llm.problems.fields import image_sources
from marl_llm.problems.text import FileError
from marl_llm.rollout.role_client import RoleClient
from marl_llm.training.recipe import Demonstration, ShownReply, example_of
from marl_llm.types import ChatMessage, Message, Part

log = logging.getLogger("marl_llm")
_IMAGE_MARK = "<image>"
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function": "tool",
}


def read_chats(source: str, clients: Mapping[str, RoleClient], tags: Sequence[str]) -> list[Demonstration]:
    """Reads a demonstration from each chat in a file.

    Args:
        source: the file or data set.
        clients: those of the trained roles.
        tags: text within these is an observation, which is read and not imitated.
    """
    roles_without_tools = set()

    def parse(row: Row) -> Demonstration:
        client = _client_for(row, clients)
        messages = messages_of(row)
        if not client.chat.presents_tools and messages[0].pop("tools", None):
            roles_without_tools.add(client.role)
        places = [place for place in range(1, len(messages)) if is_taught(messages[place])]
        if not places:
            raise ValueError("the chat has no reply of the assistant to a message before it.")
        return [_last_reply(client, messages[: place + 1], tags) for place in places]

    try:
        chats = load_problems(source, parse=parse)
    except InputError as error:
        raise InputError(f"supervised.source: {str(error).removeprefix('problems: ')}") from None
    for role in sorted(roles_without_tools):
        message = "supervised.source: the chat template of '%s' leaves the chats' tools out."
        log.warning(message, role)
    return [chat for split in SPLITS for chat in chats.split(split)]


def messages_of(row: Row) -> list[dict[str, Any]]:
    """Returns the chat in `row` in OpenAI's layout. Its first message lists any `tools`."""
    turns = _turns(row)
    if not (isinstance(turns, list) and all(map(_is_turn, turns))):
        raise ValueError("a chat must list objects with 'role' and 'content', or with 'from' and 'value'.")
    images = _listed_images(row, turns)
    messages = [_message(_without_nulls(turn), row, images) for turn in turns]
    messages = [message for message in messages if message["role"] != "system" or message["content"]]
    if row.get("system") and not (messages and messages[0]["role"] == "system"):
        messages.insert(0, {"role": "system", "content": row["system"]})
    for number, message in enumerate(messages, 1):
        is_blank = isinstance(message["content"], str) and not message["content"].strip()
        if is_blank and not message.get("tool_calls") and message["role"] != "tool":
            raise FileError(f"message {number}, of the {message['role']}, has no content.")
    tools = _without_nulls(_parsed(row.get("tools") or [], "tools"))
    if messages and tools:
        messages[0]["tools"] = [
            tool if "function" in tool else {"type": "function", "function": tool} for tool in tools
        ]
    return messages


def is_taught(message: Message) -> bool:
    """Whether `message` is a reply of the assistant that the file does not give the weight 0."""
    if message["role"] != "assistant":
        return False
    weight = message.get("weight", message.get("loss_weight", 1))
    if weight not in (0, 1):
        raise ValueError(f"a reply has the weight {weight!r}, and only 0 and 1 are read.")
    return weight == 1


def split_observations(text: str, tags: Sequence[str]) -> list[str]:
    """Cuts `text` into the agent's own text and observations in turn. These keep their `tags`."""
    if not tags:
        return [text]
    marks = list(re.finditer(f"<(/?)({'|'.join(map(re.escape, tags))})>", text))
    openings, closings = marks[::2], marks[1::2]
    closes_each = [mark[0] for mark in closings] == [f"</{mark[2]}>" for mark in openings]
    if not closes_each or any(mark[1] for mark in openings):
        raise ValueError(f"the tags {sorted({mark[2] for mark in marks})} do not pair up.")
    cuts = [0]
    for opening, closing in zip(openings, closings, strict=True):
        cuts += [opening.start(), closing.end()]
    return [text[start:end] for start, end in pairwise([*cuts, len(text)])]


def _client_for(row: Row, clients: Mapping[str, RoleClient]) -> RoleClient:
    if len(clients) == 1 and not row.get("role"):
        return next(iter(clients.values()))
    role = row["role"]
    if role not in clients:
        raise ValueError(f"'{role}' is no trained role. {suggest(role, clients)}")
    return clients[role]


def _last_reply(client: RoleClient, messages: Sequence[Message], tags: Sequence[str]) -> ShownReply:
    """Encodes the last of `messages` as the reply to the others."""
    prompt = client.encode(list(messages[:-1]))
    texts = split_observations(client.write(list(messages)), tags)
    parts = [client.encode_span(text, "tool" if number % 2 else "hint") for number, text in enumerate(texts)]
    example = example_of(client, prompt, parts, with_end=False)
    if not client.fits(len(example.ids) - 1):
        # The encoding of a very long text stops once it is known not to fit.
        is_partial = any(len(text) > PIECE for text in (prompt.text, *texts))
        length = f"{len(example.ids)} or more" if is_partial else len(example.ids)
        raise ValueError(f"its {length} tokens do not fit a context of {client.context}.")
    texts[-1] = texts[-1].removesuffix(client.chat.end_of_turn)
    return ShownReply(client.role, 0, prompt, texts[::2], example)


def _turns(row: Mapping[str, Any]) -> Any:
    """Returns the row's list of turns, whose keys and roles are still the file's own."""
    for key in ("messages", "conversations"):
        if row.get(key) is not None:
            return _parsed(row[key], key)
    if "instruction" in row:
        asked = "\n".join(filter(None, (row["instruction"], row.get("input"))))
        pairs = [*_parsed(row.get("history") or [], "history"), (asked, row.get("output"))]
    elif row.keys() >= {"prompt", "completion"}:
        if isinstance(row["prompt"], list):
            return [*({**turn, "weight": 0} for turn in row["prompt"]), *row["completion"]]
        pairs = [(row["prompt"], row["completion"])]
    else:
        known = "'messages', 'conversations', 'instruction' or 'prompt'"
        raise ValueError(f"it has no {known}, but {list(row)}.")
    turns = []
    for asked, reply in pairs:
        turns += [{"role": "user", "content": asked}, {"role": "assistant", "content": reply}]
    return turns


def _is_turn(turn: Any) -> bool:
    return isinstance(turn, dict) and ("role" in turn or "from" in turn)


def _listed_images(row: Row, turns: list[Any]) -> list[Any]:
    """Returns the images in the row's own columns, if its `turns` have a place for any."""
    text = repr(turns)
    if _IMAGE_MARK not in text and "'image'" not in text:
        return []
    return [image for name in ("images", "image") if name in row for image in row.images(name)]


def _message(turn: dict[str, Any], row: Row, images: list[Any]) -> dict[str, Any]:
    """Reads one turn. Each place for a picture that names none takes the next of `images`."""
    speaker = str(turn.pop("role", None) or turn.pop("from")).lower()
    role = _ROLES.get(speaker, speaker)
    content = turn.pop("content", turn.pop("value", ""))
    stored_calls = turn.pop("tool_calls", None) or turn.pop("function_call", [])
    calls = _as_list(_parsed(stored_calls, "tool_calls"))
    if speaker == "function_call":  # ShareGPT's, whose content is the call after any thought
        thought, _, call = content.rpartition("</think>")
        content = [
            {"type": "reasoning", "value": thought.replace("<think>", "").strip()},
            {"type": "tool_call", "value": call},
        ]
    parts: list[Part] = []
    for stored in _as_list(content):
        part = stored if isinstance(stored, dict) and isinstance(content, list) else {"text": stored}
        kind = part.get("type", "text")
        value = part.get("text", part.get("value", part.get(kind)))
        if kind == "tool_call":
            calls += _as_list(_parsed(value, "a call"))
        elif kind in THOUGHT_KEYS:
            turn["reasoning_content"] = turn.get("reasoning_content", "") + value
        elif kind == "text" and isinstance(value, str | int | float):
            parts += [str(value)] if role == "assistant" else _with_pictures(str(value), images)
        elif kind in ("image", "image_url") and role != "assistant":
            source = value.get("url", value) if isinstance(value, dict) else value
            parts += _pictures_at(source or part.get("path"), row, images)
        else:
            raise ValueError(f"a message has a part that is not text: {part!r:.80}.")
    if calls:
        turn["tool_calls"] = [_call(number, call) for number, call in enumerate(calls)]
    return ChatMessage(role, _joined(parts), turn).as_dict()


def _with_pictures(text: str, images: list[Any]) -> list[Part]:
    """Puts the next of `images` at each mark in `text`, for as long as there are any."""
    first, *rest = text.split(_IMAGE_MARK, len(images))
    parts: list[Part] = [first]
    for after in rest:
        parts += [picture_of(images.pop(0)), after]
    return parts


def _pictures_at(source: Any, row: Row, images: list[Any]) -> list[Part]:
    """Loads the pictures of an image part: its own `source`, or else the next of `images`."""
    if not (source or images):
        raise ValueError("a message has an image part, and the row no picture for it in 'images'.")
    return [picture_of(image) for image in image_sources(source, row.folder) or [images.pop(0)]]


def _joined(parts: Sequence[Part]) -> str | tuple[Part, ...]:
    """Joins neighbouring texts. Without pictures, that gives one string."""
    joined: list[Part] = [""]
    for part in parts:
        if isinstance(part, str) and isinstance(joined[-1], str):
            joined[-1] += part
        else:
            joined.append(part)
    if len(joined) == 1:
        return str(joined[0])
    return tuple(part for part in joined if part != "")


def _call(number: int, call: Mapping[str, Any]) -> dict[str, Any]:
    function = call.get("function", call)
    arguments = _parsed(function.get("arguments") or {}, "a call's arguments")
    if not isinstance(arguments, dict) or not function.get("name"):
        raise ValueError("a call needs a name, and an object as its arguments.")
    function = {"name": function["name"], "arguments": arguments}
    return {"id": call.get("id", f"call{number:05d}"), "type": "function", "function": function}


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list) else [value]


def _parsed(value: Any, what: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"{what}: not valid JSON ({error}).") from None


def _without_nulls(value: Any) -> Any:
    """Drops the nulls that Parquet gives an object for the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
