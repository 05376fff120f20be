"""Demonstrations from a file of chats: a row has a chat, and `role` if several roles are trained."""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

from marl_llm.env.pictures import picture_of
from marl_llm.env.splits import SPLITS
from marl_llm.errors import InputError, suggest
from marl_llm.policies.chat_template import PIECE
from marl_llm.policies.messages import PICTURE, THOUGHT_KEYS, in_parts
from marl_llm.problems import Row, load_problems
from marl_llm.problems.images import image_sources
from marl_llm.problems.text import FileError
from marl_llm.rollout.role_client import RoleClient
from marl_llm.training.demonstrations import Demonstration, ShownReply, example_of
from marl_llm.types import Message

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "function_call": "assistant"}
_ROLES |= {"observation": "tool", "function": "tool"}


def messages_of(row: Row) -> list[dict[str, Any]]:
    """Returns the chat in `row`, with any tools under `tools` in its first message. Raises ValueError."""
    turns = _turns(row)
    if not isinstance(turns, list) or not all(
        isinstance(turn, dict) and turn.keys() & {"role", "from"} for turn in turns
    ):
        raise ValueError("a chat must list objects with 'role' and 'content', or with 'from' and 'value'.")
    has_places = "<image>" in (text := repr(turns)) or "'image'" in text
    listed = [
        image for name in ("images", "image") if has_places and name in row for image in row.images(name)
    ]
    placed: list[Any] = []
    messages = [_message(_without_nulls(turn), row, listed, placed) for turn in turns]
    messages = [each for each in messages if each["role"] != "system" or each["content"]]
    if row.get("system") and not (messages and messages[0]["role"] == "system"):
        messages.insert(0, {"role": "system", "content": row["system"]})
    for number, message in enumerate(messages, 1):
        if not (message["content"].strip() or message.get("tool_calls") or message["role"] == "tool"):
            raise FileError(f"message {number}, of the {message['role']}, has no content.")
    if messages and (tools := _without_nulls(_parsed(row.get("tools") or [], "tools"))):
        schemas = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
        messages[0] = {**messages[0], "tools": schemas}
    pictures = iter(placed)
    for message in (each for each in messages if PICTURE in each["content"]):
        parts = in_parts(message)["content"]
        message["content"] = [part if "text" in part else part | {"image": next(pictures)} for part in parts]
    return messages


def is_taught(message: Message) -> bool:
    """Whether `message` is a reply of the assistant that the file does not give the weight 0."""
    weight = message.get("weight", message.get("loss_weight", 1))
    if message["role"] == "assistant" and weight not in (0, 1):
        raise ValueError(f"a reply has the weight {weight!r}, and only 0 and 1 are read.")
    return message["role"] == "assistant" and bool(weight)


def _turns(row: Mapping[str, Any]) -> Any:
    if key := next((key for key in ("messages", "conversations") if row.get(key) is not None), None):
        return _parsed(row[key], key)
    if "instruction" in row:
        asked = "\n".join(filter(None, (row["instruction"], row.get("input"))))
        pairs = [*_parsed(row.get("history") or [], "history"), (asked, row.get("output"))]
    elif row.keys() >= {"prompt", "completion"}:
        if isinstance(row["prompt"], list):
            return [*({**turn, "weight": 0} for turn in row["prompt"]), *row["completion"]]
        pairs = [(row["prompt"], row["completion"])]
    else:
        raise ValueError(
            f"it has no 'messages', 'conversations', 'instruction' or 'prompt', but {list(row)}."
        )
    return [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _message(turn: dict[str, Any], row: Row, listed: list[Any], placed: list[Any]) -> dict[str, Any]:
    """Writes `PICTURE` for each image, and adds it to `placed`. A bare place takes the next of `listed`."""
    role, content = (
        str(turn.pop("role", None) or turn.pop("from")).lower(),
        turn.pop("content", turn.pop("value", "")),
    )
    calls = _listed(_parsed(turn.pop("tool_calls", None) or turn.pop("function_call", []), "tool_calls"))
    if role == "function_call":
        thought, _, content = content.rpartition("</think>")
        content = [
            {"type": "reasoning", "value": thought.replace("<think>", "").strip()},
            {"type": "tool_call", "value": content},
        ]
    texts = []
    is_reply = _ROLES.get(role, role) == "assistant"
    for part in content if isinstance(content, list) else [{"text": content}]:
        part = part if isinstance(part, dict) else {"text": part}
        kind = part.get("type", "text")
        value = part.get("text", part.get("value", part.get(kind)))
        if kind == "tool_call":
            calls += _listed(_parsed(value, "a call"))
        elif kind in THOUGHT_KEYS:
            turn["reasoning_content"] = turn.get("reasoning_content", "") + value
        elif kind == "text" and isinstance(value, str | int | float):
            first, *rest = str(value).split("<image>", 0 if is_reply else len(listed))
            placed += [picture_of(listed.pop(0)) for _ in rest]
            texts.append(PICTURE.join([first, *rest]))
        elif kind in ("image", "image_url") and not is_reply:
            given = value.get("url", value) if isinstance(value, dict) else value or part.get("path")
            if not (given or listed):
                raise ValueError("a message has an image part, and the row no picture for it in 'images'.")
            placed += map(picture_of, image_sources(given, row.folder) or [listed.pop(0)])
            texts.append(PICTURE)
        else:
            raise ValueError(f"a message has a part that is not text: {part!r:.80}.")
    own = {"tool_calls": [_call(number, call) for number, call in enumerate(calls)]} if calls else {}
    return turn | own | {"role": _ROLES.get(role, role), "content": "".join(texts)}


def _call(number: int, call: Mapping[str, Any]) -> dict[str, Any]:
    function = call.get("function", call)
    arguments = _parsed(function.get("arguments") or {}, "a call's arguments")
    if not isinstance(arguments, dict) or not function.get("name"):
        raise ValueError("a call needs a name, and an object as its arguments.")
    function = {"name": function["name"], "arguments": arguments}
    return {"id": call.get("id", f"call{number:05d}"), "type": "function", "function": function}


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list) else [value]


def _parsed(value: Any, what: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"{what}: not valid JSON ({error}).") from None


def _without_nulls(value: Any) -> Any:
    """Parquet gives every object the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(own) for key, own in value.items() if own is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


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


def _reply(client: RoleClient, messages: list[Message], tags: Sequence[str]) -> ShownReply:
    prompt = client.encode(messages[:-1])
    texts = split_observations(client.write(messages), tags)
    parts = [client.encode_span(text, "tool" if number % 2 else "hint") for number, text in enumerate(texts)]
    example = example_of(client, prompt, parts, with_end=False)
    if not client.fits(len(example.ids) - 1):
        more = " or more" * any(len(text) > PIECE for text in (prompt.text, *texts))
        raise ValueError(f"its {len(example.ids)}{more} tokens do not fit a context of {client.context}.")
    texts[-1] = texts[-1].removesuffix(client.chat.end_of_turn)
    return ShownReply(client.role, 0, prompt, texts[::2], example)
