"""Writes replies as OpenAI's chat API gives them: whole, or as a stream of server-sent events."""

import json
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from marl_llm.env.game import Reply
from marl_llm.gateway.requests import ApiError, ChatRequest
from marl_llm.tools.calls import native_calls, text_beside_calls
from marl_llm.utils.seeding import derive_seed

Json = dict[str, Any]


class WrittenCall(NamedTuple):
    id: str
    name: str
    arguments: str  # as JSON


def text_and_calls(request: ChatRequest, index: int, reply: Reply) -> tuple[str, list[WrittenCall]]:
    """Splits the reply with this `index`. It is all text if any call is malformed or unknown."""
    calls = native_calls(reply.text, request.schemas) if request.schemas else []
    if not calls or any(call.fault or call.name not in request.schemas for call in calls):
        return reply.text, []
    # The ids follow from the chat, since some templates print them into later prompts.
    chat_digest = derive_seed(json.dumps(request.chat.as_dicts(), default=repr))
    written = []
    for number, call in enumerate(calls if request.parallel_tool_calls else calls[:1]):
        call_id = f"{derive_seed(chat_digest, index, number):09x}"[-9:]  # Mistral's length
        written.append(WrittenCall(call_id, call.name, json.dumps(call.arguments, ensure_ascii=False)))
    return text_beside_calls(reply.text), written


class CompletionWriter:
    """Writes the answer to one request. A stream is `begin`, any number of `text`, and `end`."""

    def __init__(self, request: ChatRequest) -> None:
        self._request = request
        self._head = {"id": request.id, "created": int(time.time()), "model": request.model}
        self._sent = [0] * request.n  # characters of each reply

    def whole(self, replies: Sequence[Reply]) -> Json:
        read, written = replies[0].prompt_tokens, sum(reply.tokens for reply in replies)
        usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        choices = [self._choice(index, reply) for index, reply in enumerate(replies)]
        return self._head | {"object": "chat.completion", "choices": choices, "usage": usage}

    def begin(self) -> Iterator[str]:
        for index in range(self._request.n):
            yield self._delta(index, {"role": "assistant", "content": ""})

    def text(self, index: int, so_far: str) -> Iterator[str]:
        """Sends what is new in the text of one reply."""
        if new := so_far[self._sent[index] :]:
            self._sent[index] = len(so_far)
            yield self._delta(index, {"content": new})

    def end(self, whole: Json) -> Iterator[str]:
        for index, choice in enumerate(whole["choices"]):
            yield from self.text(index, choice["message"]["content"] or "")
            for number, call in enumerate(choice["message"].get("tool_calls", ())):
                yield self._delta(index, {"tool_calls": [{"index": number, **call}]})
            yield self._delta(index, {}, choice["finish_reason"])
        if self._request.stream_options.get("include_usage"):
            yield self._chunk(choices=[], usage=whole["usage"])
        yield "data: [DONE]\n\n"

    def error(self, error: ApiError) -> str:
        """Ends a stream that has begun."""
        return f"data: {json.dumps({'error': error.as_dict()})}\n\n"

    def _choice(self, index: int, reply: Reply) -> Json:
        text, calls = text_and_calls(self._request, index, reply)
        message: Json = {"role": "assistant", "content": text}
        if calls:
            message["content"] = text or None
            message["tool_calls"] = [
                {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
                for call_id, name, arguments in calls
            ]
        ending = "tool_calls" if calls else "stop"
        if reply.cut_off:  # even after calls, since a further one may have been lost
            ending = "length"
        return {"index": index, "message": message, "finish_reason": ending, "logprobs": None}

    def _delta(self, index: int, delta: Json, ending: str | None = None) -> str:
        return self._chunk(choices=[{"index": index, "delta": delta, "finish_reason": ending}])

    def _chunk(self, **fields: Any) -> str:
        return f"data: {json.dumps(self._head | {'object': 'chat.completion.chunk'} | fields)}\n\n"
