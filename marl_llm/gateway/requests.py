"""A request of OpenAI's chat API: what is accepted and refused, and the prompt that it makes."""

import json
import uuid
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from marl_llm.config.fields import Count, NonNegative, Share, Text
from marl_llm.env.game import Refusal
from marl_llm.env.pictures import picture_of
from marl_llm.gateway.roles import Roles
from marl_llm.types import Chat, ChatMessage, Part, Picture, SamplingParams

MAX_REPLIES = 128
MAX_PICTURES = 100  # a blank one of a few kilobytes may take a second to decode
_LEAST_TOP_P = 1e-9  # keeps only the likeliest token, which is what a client means by 0
_MOST_TOP_K = 2**31 - 1  # above every vocabulary
# Fields that say nothing about the reply, and the values at which others change nothing.
_LABELS = ("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_")
_NEUTRAL: dict[str, Any] = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "min_p": 0,
    "logit_bias": {},
    "logprobs": False,
    "top_logprobs": 0,
    "response_format": {"type": "text"},
    "modalities": ["text"],
}


class ApiError(Exception):
    """An error for the client, with OpenAI's fields."""

    def __init__(
        self, message: str, param: str | None = None, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message)
        self.param, self.code, self.status = param, code, status

    @classmethod
    def of_refusal(cls, refusal: Refusal) -> "ApiError":
        """Returns the error for messages that the model cannot take."""
        code = "context_length_exceeded" if refusal.too_long else None
        return cls(refusal.reason, "messages", code)


class _TextPart(BaseModel):
    type: Literal["text"]
    text: str


class _RefusalPart(BaseModel):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


def _sent_picture(image_url: Any) -> Picture:
    """A client may send a picture, but not name a file or an address for the server to read."""
    url = image_url.get("url") if isinstance(image_url, dict) else image_url
    if not (isinstance(url, str) and url.startswith("data:")):
        raise ValueError("should be a data: URL that holds the picture")
    return picture_of(url)


class _ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: Annotated[Any, AfterValidator(_sent_picture)]


class _Function(BaseModel):
    name: Text
    arguments: str | dict[str, Any] = ""


class _ToolCall(BaseModel):
    id: str = ""
    function: _Function


def _as_parts(content: Any) -> Any:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return content or []


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        list[Annotated[_TextPart | _RefusalPart | _ImagePart, Field(discriminator="type")]],
        BeforeValidator(_as_parts),
    ] = []
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None


class _Schema(BaseModel):
    name: Text
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Tool(BaseModel):
    type: Literal["function"]
    function: _Schema


def _top_k(value: int) -> int | None:
    """0 and -1 turn it off, as in vLLM."""
    return min(value, _MOST_TOP_K) if value > 0 else None


class ChatRequest(BaseModel):
    """The body of `POST /v1/chat/completions`. `model` names a role."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    model: str
    messages: Annotated[list[_Message], Field(min_length=1)]
    tools: list[_Tool] = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    n: Annotated[Count, Field(le=MAX_REPLIES)] = 1
    stop: Annotated[
        list[Annotated[Text, Field(max_length=256)]],
        Field(max_length=16),
        BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    ] = []
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    temperature: NonNegative | None = None
    top_p: Annotated[Share, AfterValidator(partial(max, _LEAST_TOP_P))] | None = None
    top_k: Annotated[int, Field(ge=-1), AfterValidator(_top_k)] | None = None
    seed: int | None = None
    stream: bool = False
    stream_options: dict[str, Any] = {}

    @classmethod
    def read(cls, body: bytes, roles: Roles) -> "ChatRequest":
        """Raises ApiError for a request that cannot be answered as it asks."""
        try:
            fields = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise ApiError(f"The request is not JSON: {error}") from None
        if not isinstance(fields, dict):
            raise ApiError("The request must be a JSON object.")
        if _picture_count(fields) > MAX_PICTURES:
            raise ApiError(f"A request may have {MAX_PICTURES} pictures.", "messages")
        not_null = {name: value for name, value in fields.items() if value is not None}
        try:
            request = cls.model_validate(not_null)
        except ValidationError as error:
            first = error.errors()[0]
            name = ".".join(map(str, first["loc"]))
            given = "" if first["type"] == "missing" else f", not {first['input']!r:.80}"
            raise ApiError(f"{name}: {first['msg']}{given}.", name) from None
        for name, value in (request.model_extra or {}).items():
            if not name.startswith(_LABELS) and value != _NEUTRAL.get(name):
                raise ApiError(f"{name:.80} is not supported. Leave it out.", name, "unsupported_parameter")
        try:
            request.model = roles.of(request.model, request.chat)
        except LookupError as error:
            raise ApiError(str(error), "model", "model_not_found", 404) from None
        return request

    @cached_property
    def id(self) -> str:
        """The id of the response, by which a program can reward it."""
        return f"chatcmpl-{uuid.uuid4().hex}"

    @property
    def max_new_tokens(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @cached_property
    def schemas(self) -> dict[str, Mapping[str, Any]]:
        """By name, the parameters of each tool that the reply may call."""
        tools = self.tools if self.tool_choice == "auto" else ()
        return {tool.function.name: tool.function.parameters or {} for tool in tools}

    @cached_property
    def chat(self) -> Chat:
        """The messages and tools, as a prompt."""
        calls = [call for message in self.messages for call in message.tool_calls or ()]
        tool_names = {call.id: call.function.name for call in calls}
        messages = tuple(_chat_message(message, tool_names) for message in self.messages)
        tools = tuple(_described(tool.function) for tool in self.tools if self.schemas)
        return Chat(messages, tools, tools_may_be_text=bool(tools or calls))

    def sampling(self, defaults: SamplingParams) -> SamplingParams:
        """Returns `defaults` with the request's options, and with its stop strings added."""
        given = self.model_fields_set & type(self).model_fields.keys()
        options = {name: getattr(self, name) for name in given}
        stops = options.pop("stop", ())
        return defaults.with_options(options).with_stops(stops)


def _picture_count(fields: Mapping[str, Any]) -> int:
    """Counts the pictures of a request that has not been validated, since that decodes them."""
    contents = (message.get("content") for message in _objects_in(fields.get("messages")))
    kinds = [part.get("type") for content in contents for part in _objects_in(content)]
    return kinds.count("image_url")


def _objects_in(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _described(schema: _Schema) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {}, **(schema.parameters or {})}
    function = {"name": schema.name, "description": schema.description or "", "parameters": parameters}
    return {"type": "function", "function": function}


def _chat_message(message: _Message, tool_names: Mapping[str, str]) -> ChatMessage:
    """Converts a message. `tool_names` says which tool each call's id belongs to."""
    parts = tuple(map(_chat_part, message.content))
    content: str | tuple[Part, ...] = parts or ""
    if len(parts) == 1 and isinstance(parts[0], str):
        content = parts[0]
    extras: dict[str, Any] = {}
    if message.tool_calls:
        extras["tool_calls"] = [
            {"id": call.id, "type": "function", "function": _with_arguments(call.function)}
            for call in message.tool_calls
        ]
    if message.role == "tool":
        call_id = message.tool_call_id or ""
        extras |= {"tool_call_id": call_id, "name": tool_names.get(call_id, "")}
    role = "system" if message.role == "developer" else message.role
    return ChatMessage(role, content, extras)


def _chat_part(part: _TextPart | _RefusalPart | _ImagePart) -> Part:
    return part.image_url if isinstance(part, _ImagePart) else part.text


def _with_arguments(function: _Function) -> dict[str, Any]:
    arguments: Any = function.arguments or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    # A model may have written them wrong, and its client sends them back with the error.
    if not isinstance(arguments, dict):
        arguments = {"arguments": function.arguments}
    return {"name": function.name, "arguments": arguments}
