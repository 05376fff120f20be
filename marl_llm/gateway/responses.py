"""OpenAI's Responses API: reads a request as a chat, and writes the reply as output items."""

import json
import time
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from marl_llm.config.fields import Count
from marl_llm.env.game import Reply
from marl_llm.gateway.completions import Json, text_and_calls
from marl_llm.gateway.requests import (
    MAX_MESSAGES,
    ApiError,
    Call,
    ChatRequest,
    Content,
    Function,
    Level,
    RequestMessage,
    ResponseFormat,
)

STORED_BYTES = 256 * 2**20
_ENTRY_BYTES = 1024  # what an entry costs beside its text, with room to spare


class _MessageItem(RequestMessage):
    type: Literal["message"]


class _CallItem(Function):
    type: Literal["function_call"]
    call_id: str


class _OutputItem(BaseModel):
    type: Literal["function_call_output"]
    call_id: str
    output: Content


class _ReasoningItem(BaseModel):
    """Another model's thinking. Earlier thoughts are no part of a prompt."""

    type: Literal["reasoning"]


def _as_items(given: Any) -> Any:
    if isinstance(given, str):
        return [{"type": "message", "role": "user", "content": given}]
    if isinstance(given, list):
        return [{"type": "message"} | item if isinstance(item, dict) else item for item in given]
    return given


_Item = Annotated[_MessageItem | _CallItem | _OutputItem | _ReasoningItem, Field(discriminator="type")]


class _Text(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format: ResponseFormat | None = None
    verbosity: Level | None = None


class _Reasoning(BaseModel):
    effort: Level | None = None


class ResponsesRequest(ChatRequest):
    """The body of `POST /v1/responses`, which fills in the fields of a chat request."""

    id_prefix: ClassVar[str] = "resp_"

    input: Annotated[list[_Item], Field(max_length=MAX_MESSAGES), BeforeValidator(_as_items)] = []
    instructions: str = ""
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    max_output_tokens: Count | None = None
    previous_response_id: str | None = None  # `Conversations` has put its items before `input`
    store: bool = True
    include: list[Literal["reasoning.encrypted_content"]] = []  # there is none to include
    messages: Annotated[list[RequestMessage], Field(max_length=0)] = []
    n: Literal[1] = 1

    @model_validator(mode="after")
    def _as_chat(self) -> Self:
        self.messages = _messages(self.instructions, self.input)
        if not self.messages:
            raise ApiError("input: give a text or a list of items.", "input")
        self.response_format = self.text.format or self.response_format
        self.verbosity = self.text.verbosity or self.verbosity
        self.reasoning_effort = self.reasoning.effort or self.reasoning_effort
        self.max_completion_tokens = self.max_output_tokens or self.max_completion_tokens
        return self


def _messages(instructions: str, items: Sequence[_Item]) -> list[RequestMessage]:
    messages = []
    if instructions:
        messages.append(RequestMessage.model_validate({"role": "system", "content": instructions}))
    for item in items:
        if isinstance(item, _MessageItem):
            messages.append(item)
        elif isinstance(item, _OutputItem):
            result = RequestMessage(role="tool", tool_call_id=item.call_id)
            result.content = item.output  # which has been read already
            messages.append(result)
        elif isinstance(item, _CallItem):  # one turn's text and calls are one message
            if not messages or messages[-1].role != "assistant":
                messages.append(RequestMessage(role="assistant"))
            earlier = messages[-1].tool_calls or []
            messages[-1].tool_calls = [*earlier, Call(id=item.call_id, function=item)]
    return messages


class Conversations:
    """The items of the latest responses, in memory, for `previous_response_id`."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes  # of one conversation
        self._items: dict[tuple[str, str], str] = {}  # as JSON, by the API key and the id
        self._bytes = 0

    def continued(self, key: str, fields: Json) -> Json:
        """Returns a request's `fields`, with the items of any previous response in its input."""
        if "previous_response_id" not in fields:
            return fields
        earlier = self._items.get((key, str(fields["previous_response_id"])))
        if earlier is None or len(earlier) > self._max_bytes:
            message = "The previous response is not stored. Send the whole conversation as `input`."
            raise ApiError(message, "previous_response_id", "previous_response_not_found")
        items = _as_items(fields.get("input", []))
        return fields | {"input": json.loads(earlier) + items} if isinstance(items, list) else fields

    def add(self, key: str, fields: Json, response: Json) -> None:
        """Stores the `response` to a request with these `fields`. The oldest ones make room."""
        items = json.dumps(_as_items(fields.get("input", [])) + response["output"])
        self._items[key, response["id"]] = items
        self._bytes += len(items) + _ENTRY_BYTES
        while self._bytes > STORED_BYTES:
            self._bytes -= len(self._items.pop(next(iter(self._items)))) + _ENTRY_BYTES


class ResponseWriter:
    """The `CompletionWriter` of this API."""

    def __init__(self, request: ResponsesRequest) -> None:
        self._request = request
        self._created = int(time.time())
        self._suffix = request.id.removeprefix(request.id_prefix)
        self._text_place = {"item_id": f"msg_{self._suffix}", "output_index": 0, "content_index": 0}
        self._sent: int | None = None  # characters, once the message has been opened
        self._numbers = count()

    def whole(self, replies: Sequence[Reply]) -> Json:
        (reply,) = replies
        status = "incomplete" if reply.cut_off else "completed"
        text, calls = text_and_calls(self._request, 0, reply)
        output = [self._message(status, [_text_part(text)])] if text or not calls else []
        for number, call in enumerate(calls):
            item = {"id": f"fc_{self._suffix}_{number}", "type": "function_call", "status": "completed"}
            output.append(item | {"call_id": call.id, "name": call.name, "arguments": call.arguments})
        usage = {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": reply.tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": reply.prompt_tokens + reply.tokens,
        }
        details = {"reason": "max_output_tokens"} if reply.cut_off else None
        return self._response(status) | {"output": output, "usage": usage, "incomplete_details": details}

    def begin(self) -> Iterator[str]:
        for kind in "response.created", "response.in_progress":
            yield self._event(kind, response=self._response("in_progress"))

    def text(self, index: int, so_far: str) -> Iterator[str]:
        if new := so_far[self._sent or 0 :]:
            yield from self._open_message()
            self._sent = len(so_far)
            yield self._event("response.output_text.delta", **self._text_place, delta=new, logprobs=[])

    def end(self, whole: Json) -> Iterator[str]:
        for index, item in enumerate(whole["output"]):
            if item["type"] == "message":
                yield from self._end_message(item["content"][0])
            else:
                yield from self._call(index, item)
            yield self._event("response.output_item.done", output_index=index, item=item)
        yield self._event(f"response.{whole['status']}", response=whole)

    def error(self, error: ApiError) -> str:
        failure = {"code": "server_error", "message": str(error)}
        return self._event("response.failed", response=self._response("failed") | {"error": failure})

    def _open_message(self) -> Iterator[str]:
        if self._sent is None:
            self._sent = 0
            item = self._message("in_progress", [])
            yield self._event("response.output_item.added", output_index=0, item=item)
            yield self._event("response.content_part.added", **self._text_place, part=_text_part(""))

    def _end_message(self, part: Json) -> Iterator[str]:
        yield from self._open_message()
        yield from self.text(0, part["text"])
        yield self._event("response.output_text.done", **self._text_place, text=part["text"], logprobs=[])
        yield self._event("response.content_part.done", **self._text_place, part=part)

    def _call(self, index: int, item: Json) -> Iterator[str]:
        empty = item | {"arguments": "", "status": "in_progress"}
        place, arguments = {"item_id": item["id"], "output_index": index}, item["arguments"]
        yield self._event("response.output_item.added", output_index=index, item=empty)
        yield self._event("response.function_call_arguments.delta", **place, delta=arguments)
        yield self._event(
            "response.function_call_arguments.done", **place, name=item["name"], arguments=arguments
        )

    def _message(self, status: str, content: list[Json]) -> Json:
        item = {"id": self._text_place["item_id"], "type": "message", "role": "assistant"}
        return item | {"status": status, "content": content}

    def _response(self, status: str) -> Json:
        request = self._request
        repeated = {"model", "tools", "tool_choice", "parallel_tool_calls", "previous_response_id"}
        return request.model_dump(include=repeated) | {
            "id": request.id,
            "object": "response",
            "created_at": self._created,
            "status": status,
            "text": {"format": {"type": "text"}} | request.text.model_dump(by_alias=True, exclude_none=True),
            "output": [],
            "error": None,
        }

    def _event(self, kind: str, **fields: Any) -> str:
        event = {"type": kind, "sequence_number": next(self._numbers), **fields}
        return f"event: {kind}\ndata: {json.dumps(event)}\n\n"


def _text_part(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
