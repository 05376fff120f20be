"""A request of OpenAI's chat API: what is accepted and refused, and the prompt that it makes."""

import json
import uuid
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from marl_llm.config.fields import Count, NonNegative, Share, Text
from marl_llm.env.game import Refusal, characters_in
from marl_llm.env.pictures import picture_of
from marl_llm.gateway.roles import Roles
from marl_llm.types import Chat, ChatMessage, Format, Part, Picture, SamplingParams

MAX_REPLIES = 128
MAX_MESSAGES = 2048  # some templates take the square of their number
MAX_TOOLS = 512
MAX_PICTURES = 100  # a blank one of a few kilobytes may take a second to decode
_MAX_DEPTH = 100  # of a request's JSON, which much code walks by recursion
_LEAST_TOP_P = 1e-9  # keeps only the likeliest token, which is what a client means by 0
_MOST_TOP_K = 2**31 - 1  # above every vocabulary
# Fields that say nothing about the reply.
_LABELS = ("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_")
# Fields that we do not offer, with the values at which they change nothing.
_NEUTRAL: dict[str, Any] = {
    "logprobs": False,
    "top_logprobs": 0,
    "modalities": ["text"],
    "background": False,
    "truncation": "disabled",
}
# The same for ways of sampling. A run uses its own in their place, and `serve` refuses them.
PENALTIES: dict[str, Any] = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "min_p": 0,
    "logit_bias": {},
}
_SAMPLING = ("temperature", "top_p", "top_k", "seed")


class ApiError(Exception):
    """An error for the client, with OpenAI's fields."""

    def __init__(
        self, message: str, param: str | None = None, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message)
        self.param, self.code, self.status = param, code, status

    @classmethod
    def of_refusal(cls, refusal: Refusal) -> "ApiError":
        """Returns the error for messages or a format that the model cannot take."""
        if refusal.too_long:
            return cls(refusal.reason, "messages", "context_length_exceeded")
        return cls(refusal.reason)

    @classmethod
    def unsupported(cls, name: str, advice: str = "Leave it out.") -> "ApiError":
        return cls(f"{name:.80} is not supported. {advice}", name, "unsupported_parameter")

    def as_dict(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"message": str(self), "type": kind, "param": self.param, "code": self.code}


# The parts of a request. They take the spellings of both the chat and the Responses API.


class _TextPart(BaseModel):
    type: Literal["text", "input_text", "output_text"]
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
    type: Literal["image_url", "input_image"]
    image_url: Annotated[Any, AfterValidator(_sent_picture)]


def _as_parts(content: Any) -> Any:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return content or []


Content = Annotated[
    list[Annotated[_TextPart | _RefusalPart | _ImagePart, Field(discriminator="type")]],
    BeforeValidator(_as_parts),
]


class Function(BaseModel):
    name: Text
    arguments: str | dict[str, Any] = ""


class Call(BaseModel):
    id: str = ""
    function: Function


class RequestMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = []
    name: str | None = None
    tool_calls: list[Call] | None = None
    tool_call_id: str | None = None


class _Flat(BaseModel):
    """The chat API puts an object's fields under the name of its type. The Responses API does not."""

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, value: Any) -> Any:
        inner = value.get(str(value.get("type"))) if isinstance(value, dict) else None
        return inner | value if isinstance(inner, dict) else value


class _Tool(_Flat):
    type: Literal["function"]
    name: Text
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _NamedTool(_Flat):
    type: Literal["function"]
    name: Text


class ResponseFormat(_Flat):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    description: str | None = None
    given_schema: dict[str, Any] | None = Field(default=None, alias="schema")

    @model_validator(mode="after")
    def _has_schema(self) -> Self:
        if self.type == "json_schema" and self.given_schema is None:
            raise ValueError("json_schema needs a schema")
        return self

    @property
    def json_schema(self) -> dict[str, Any] | None:
        """What the reply must fit; None for free text."""
        if self.type == "json_schema":
            return self.given_schema
        return {"type": "object"} if self.type == "json_object" else None


def _top_k(value: int) -> int | None:
    """0 and -1 turn it off, as in vLLM."""
    return min(value, _MOST_TOP_K) if value > 0 else None


Level = Annotated[str, Field(pattern=r"^[a-z]{1,16}$")]  # such as "low"; a template may print it


class ChatRequest(BaseModel):
    """The body of `POST /v1/chat/completions`. Once it is read, `model` names a role."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)
    id_prefix: ClassVar[str] = "chatcmpl-"

    model: str
    messages: Annotated[list[RequestMessage], Field(min_length=1, max_length=MAX_MESSAGES)]
    tools: Annotated[list[_Tool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["auto", "none", "required"] | _NamedTool = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat()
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
    reasoning_effort: Level | None = None
    verbosity: Level | None = None
    chat_template_kwargs: dict[str, Any] = {}
    stream: bool = False
    stream_options: dict[str, Any] = {}

    @classmethod
    def read(cls, fields: Mapping[str, Any], roles: Roles) -> Self:
        """Raises ApiError for a request that cannot be answered as it asks."""
        if _picture_count(fields) > MAX_PICTURES:
            raise ApiError(f"A request may have {MAX_PICTURES} pictures.")
        try:
            request = cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors()[0]
            name = ".".join(map(str, first["loc"]))
            given = "" if first["type"] == "missing" else f", not {first['input']!r:.80}"
            raise ApiError(f"{name}: {first['msg']}{given}.", name) from None
        for name, value in (request.model_extra or {}).items():
            if not (name.startswith(_LABELS) or name in PENALTIES or value == _NEUTRAL.get(name)):
                raise ApiError.unsupported(name)
        try:
            request.model = roles.of(request.model, request.chat)
            # Built here, where a large request has a thread and a fault is the client's.
            _ = request.format, request.is_heavy
        except LookupError as error:
            raise ApiError(str(error), "model", "model_not_found", 404) from None
        except ValueError as error:
            raise ApiError(f"The format is refused: {error}") from None
        return request

    @cached_property
    def id(self) -> str:
        """The id of the response, by which a program can reward it."""
        return f"{self.id_prefix}{uuid.uuid4().hex}"

    @property
    def max_new_tokens(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @cached_property
    def schemas(self) -> dict[str, Mapping[str, Any]]:
        """By name, the parameters of each tool that the reply may call."""
        schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in self._offered}
        if isinstance(self.tool_choice, _NamedTool):
            return {name: schemas[name] for name in schemas.keys() & {self.tool_choice.name}}
        return schemas

    @cached_property
    def format(self) -> Format | None:
        """What the reply must be: a call, or JSON in place of any free text. None if it is free."""
        if self._must_call and not self.schemas:
            raise ApiError("tool_choice asks for a tool that is not in `tools`.", "tool_choice")
        answer = None if self._must_call else self.response_format.json_schema
        if answer is None and not self._must_call:
            return None
        # A call that is cut off stays so, or a tool would act on part of an argument.
        return Format.of(answer, calls=self.schemas or None, close=not self.schemas)

    @cached_property
    def chat(self) -> Chat:
        """The messages and tools, as a prompt."""
        calls = [call for message in self.messages for call in message.tool_calls or ()]
        tool_names = {call.id: call.function.name for call in calls}
        messages = [_chat_message(message, tool_names) for message in self.messages]
        if note := self._format_note():
            first = messages.pop(0) if messages[0].role == "system" else None
            parts = (*first.parts, f"\n\n{note}") if first else (note,)
            messages.insert(0, ChatMessage("system", parts))
        return Chat(tuple(messages), self._offered, tools_may_be_text=bool(self._offered or calls))

    @cached_property
    def is_heavy(self) -> bool:
        """Whether its prompt or its format may take long to prepare."""
        chat = self.chat
        is_long = len(chat.messages) + len(chat.tools) > 200 or characters_in(chat) > 50_000
        return is_long or bool(self.format or chat.pictures)

    @property
    def template_arguments(self) -> dict[str, Any]:
        """What it would pass to the model's chat template."""
        levels = {"reasoning_effort": self.reasoning_effort, "verbosity": self.verbosity}
        return {name: level for name, level in levels.items() if level} | self.chat_template_kwargs

    @property
    def penalties(self) -> list[str]:
        """The names of those of `PENALTIES` that it sets."""
        extra = self.model_extra or {}
        return [name for name, neutral in PENALTIES.items() if extra.get(name, neutral) != neutral]

    @property
    def run_settings(self) -> list[str]:
        """The names of its settings that change the distribution, which in training is the run's."""
        sampling = [name for name in _SAMPLING if getattr(self, name) is not None]
        return [*sampling, *self.penalties, *self.template_arguments]

    def sampling(self, defaults: SamplingParams) -> SamplingParams:
        """Returns `defaults` with the request's options, and with its stop strings added."""
        options = {name: getattr(self, name) for name in self.model_fields_set & set(_SAMPLING)}
        return defaults.with_options(options).with_stops(self.stop)

    @property
    def _must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @cached_property
    def _offered(self) -> tuple[dict[str, Any], ...]:
        return () if self.tool_choice == "none" else tuple(map(_described, self.tools))

    def _format_note(self) -> str:
        """A grammar shows the model a schema's names and types, but not what it says in words."""
        schema, description = self.response_format.given_schema, self.response_format.description
        is_described = any(isinstance(node.get("description"), str) for node in _objects_in(schema))
        if self._must_call or not (is_described or description):
            return ""
        written = json.dumps(schema, ensure_ascii=False)
        return f"Answer in JSON with this schema: {written}\n{description or ''}".strip()


def fields_of(body: bytes) -> dict[str, Any]:
    """Returns the fields of a request's `body` that are not null. Raises ApiError."""
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise ApiError(f"The request is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ApiError("The request must be a JSON object.")
    return {name: value for name, value in fields.items() if value is not None}


def _objects_in(value: Any) -> Iterator[dict[str, Any]]:
    """Yields every object within a JSON `value`. Raises ApiError if they are nested too deeply."""
    level = [value]
    for _ in range(_MAX_DEPTH):
        objects = [item for item in level if isinstance(item, dict)]
        yield from objects
        level = [inner for item in level if isinstance(item, list) for inner in item]
        level += [inner for item in objects for inner in item.values()]
        if not level:
            return
    raise ApiError(f"A request's JSON may be nested {_MAX_DEPTH} deep.")


def _picture_count(fields: Mapping[str, Any]) -> int:
    """Counts the pictures of a request that has not been validated, since that decodes them."""
    return sum(part.get("type") in ("image_url", "input_image") for part in _objects_in(fields))


def _described(tool: _Tool) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {}, **(tool.parameters or {})}
    function = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
    return {"type": "function", "function": function}


def _chat_message(message: RequestMessage, tool_names: Mapping[str, str]) -> ChatMessage:
    """Converts a message. `tool_names` says which tool each call's id belongs to."""
    parts = tuple(map(_chat_part, message.content))
    content: str | tuple[Part, ...] = parts or ""
    if len(parts) == 1 and isinstance(parts[0], str):
        content = parts[0]
    extras: dict[str, Any] = {"name": message.name} if message.name else {}
    if message.tool_calls:
        extras["tool_calls"] = [
            {"id": call.id, "type": "function", "function": _with_arguments(call.function)}
            for call in message.tool_calls
        ]
    if message.role == "tool":
        call_id = message.tool_call_id or ""
        extras |= {"tool_call_id": call_id, "name": tool_names.get(call_id, message.name or "")}
    role = "system" if message.role == "developer" else message.role
    return ChatMessage(role, content, extras)


def _chat_part(part: _TextPart | _RefusalPart | _ImagePart) -> Part:
    return part.image_url if isinstance(part, _ImagePart) else part.text


def _with_arguments(function: Function) -> dict[str, Any]:
    arguments: Any = function.arguments or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    # A model may have written them wrong, and its client sends them back with the error.
    if not isinstance(arguments, dict):
        arguments = {"arguments": function.arguments}
    return {"name": function.name, "arguments": arguments}
