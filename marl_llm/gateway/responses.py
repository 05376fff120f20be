"""Replies in the form of OpenAI's chat API, whole or as a stream."""

import json
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from marl_llm.gateway.requests import ChatRequest
from marl_llm.tools.calls import native_calls, text_beside_calls
from marl_llm.types import Reply
from marl_llm.utils.seeding import derive_seed


def completion(request: ChatRequest, replies: Sequence[Reply]) -> dict[str, Any]:
    """Returns the `chat.completion` that answers `request` with `replies`."""
    read, written = replies[0].prompt_tokens, sum(reply.tokens for reply in replies)
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request.model,
        "choices": [_choice(request, index, reply) for index, reply in enumerate(replies)],
        "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
    }


def events(request: ChatRequest, whole: dict[str, Any]) -> Iterator[str]:
    """Cuts a finished completion into server-sent events."""
    head = {key: whole[key] for key in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    chunks: list[dict[str, Any]] = []
    for choice in whole["choices"]:
        message = choice["message"]
        deltas = [
            {"role": "assistant", "content": ""},
            *({"content": line} for line in (message["content"] or "").splitlines(keepends=True)),
            *({"tool_calls": [{"index": n, **call}]} for n, call in enumerate(message.get("tool_calls", ()))),
        ]
        for delta in (*deltas, {}):
            ending = None if delta else choice["finish_reason"]
            chunks.append({"choices": [{"index": choice["index"], "delta": delta, "finish_reason": ending}]})
    if request.stream_options.get("include_usage"):
        chunks.append({"choices": [], "usage": whole["usage"]})
    yield from (f"data: {json.dumps(head | chunk)}\n\n" for chunk in chunks)
    yield "data: [DONE]\n\n"


def _choice(request: ChatRequest, index: int, reply: Reply) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": str(reply)}
    ending = "length" if reply.cut_off else "stop"
    calls = native_calls(reply, request.schemas) if request.schemas else []
    if calls and all(not call.fault and call.name in request.schemas for call in calls):
        ending = "length" if reply.cut_off else "tool_calls"  # a further call may have been lost
        message["content"] = text_beside_calls(reply) or None
        message["tool_calls"] = [
            {
                # Some templates print it, so it follows from the chat. Mistral's must have nine characters.
                "id": f"{derive_seed(json.dumps(request.prompt, default=repr), index, number):09x}"[-9:],
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
            }
            for number, call in enumerate(calls if request.parallel_tool_calls else calls[:1])
        ]
    return {"index": index, "message": message, "finish_reason": ending, "logprobs": None}
