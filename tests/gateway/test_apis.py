"""Both APIs through OpenAI's own client, against a server whose replies are given."""

import asyncio
import json
import threading

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from programs import connect
from pydantic import BaseModel, TypeAdapter

from marl_llm.env.game import Reply
from marl_llm.gateway import responses
from marl_llm.gateway.roles import Roles
from marl_llm.gateway.server import ChatServer
from marl_llm.types import Format
from marl_llm.utils.aio import BackgroundLoop

NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}}}
ADD = {"name": "add", "parameters": NUMBERS}
TOOLS = [{"type": "function", **ADD}, {"type": "function", "name": "stop"}]
CALL = '<tool_call>{"name": "add", "arguments": {"a": 2}}</tool_call>'
HELLO = [{"role": "user", "content": "Hello"}]
PIXEL = "data:image/gif;base64,R0lGODlhAQABAIAAAAAAAP///ywAAAAAAQABAAACAUwAOw=="


class Given:
    """Shows `start`, if there is one, and gives `reply` once the test lets it."""

    roles = Roles(["a"])

    def __init__(self):
        self.requests, self.reply, self.start = [], Reply("Hi", False, 3, 2), None
        self.may_end, self.ended = threading.Event(), threading.Event()

    def authorize(self, key, host):
        pass

    async def answer(self, key, request, is_retry, show):
        self.requests.append(request)
        try:
            if self.start:
                show(0, self.start)
                while not self.may_end.is_set():
                    await asyncio.sleep(0.001)
        finally:
            self.ended.set()
        return [Reply.of(self.reply or 1 / 0)]

    def refused(self, error):
        pass


@pytest.fixture(scope="module")
def serving():
    backend = Given()
    server = ChatServer(backend, "127.0.0.1", 0, max_queue=1)
    running = BackgroundLoop("test").submit(server.serve())
    yield backend, connect(server.url, "key", max_retries=0, timeout=20)
    server.stop()
    running.result()


@pytest.fixture
def backend(serving):
    serving[0].__init__()
    return serving[0]


@pytest.fixture
def client(serving):
    return serving[1]


def test_both_apis_make_the_same_prompt(client, backend):
    call = {"name": "add", "arguments": '{"a": 2}'}
    items = [
        {"role": "user", "content": [{"type": "input_image", "image_url": PIXEL}]},
        {"type": "reasoning", "id": "rs_1", "summary": []},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        {"type": "function_call", "call_id": "1", **call},
        {"type": "function_call_output", "call_id": "1", "output": "two"},
        {"role": "developer", "content": "Go on."},
    ]
    messages = [
        {"role": "system", "content": "Add."},
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": PIXEL}}]},
        {"role": "assistant", "content": "Wait.", "tool_calls": [{"id": "1", "function": call}]},
        {"role": "tool", "tool_call_id": "1", "content": "two"},
        {"role": "system", "content": "Go on."},
    ]
    backend.reply = f"So. {CALL}"
    response = client.responses.create(
        model="a", instructions="Add.", input=items, tools=TOOLS[:1], max_output_tokens=7
    )
    tools = [{"type": "function", "function": ADD}]
    completion = client.chat.completions.create(model="a", messages=messages, tools=tools, max_tokens=7)
    first, second = backend.requests
    assert first.chat == second.chat and first.chat.pictures and first.max_new_tokens == 7
    assert (response.id, completion.id) == (first.id, second.id)

    message, (_, item) = completion.choices[0].message, Response.model_validate(response.to_dict()).output
    assert response.output_text == message.content == "So."
    assert (item.call_id, item.arguments) == (message.tool_calls[0].id, '{"a": 2}')


class City(BaseModel):
    name: str


def test_a_typed_answer_is_asked_for_and_parsed(client, backend):
    backend.reply = '{"name": "Oslo"}'
    assert client.responses.parse(model="a", input="Go", text_format=City).output_parsed.name == "Oslo"
    completion = client.chat.completions.parse(model="a", messages=HELLO, response_format=City)
    assert completion.choices[0].message.parsed.name == "Oslo"
    first, second = backend.requests
    assert first.format == second.format and first.format.as_given()["required"] == ["name"]
    assert len(first.chat.messages) == 1


SCHEMAS = {"add": NUMBERS, "stop": {"type": "object", "properties": {}}}
JSON_MODE = {"format": {"type": "json_object"}}


@pytest.mark.parametrize(
    ("fields", "format"),
    [
        ({}, None),
        ({"tool_choice": "required", "text": JSON_MODE}, Format.of(calls=SCHEMAS, close=False)),
        (
            {"tool_choice": {"type": "function", "name": "add"}},
            Format.of(calls={"add": NUMBERS}, close=False),
        ),
        ({"text": JSON_MODE}, Format.of({"type": "object"}, SCHEMAS, close=False)),
        ({"text": JSON_MODE, "tool_choice": "none"}, Format.of({"type": "object"})),
    ],
)
def test_what_a_reply_may_be(client, backend, fields, format):
    client.responses.create(model="a", input="Go", tools=TOOLS, **fields)
    assert backend.requests[0].format == format


def test_a_schemas_descriptions_reach_the_model(client, backend):
    schema = {"properties": {"a": {"description": "in metres"}}}
    text = {"format": {"type": "json_schema", "name": "size", "schema": schema}}
    client.responses.create(model="a", instructions="Measure.", input="Go", text=text)
    system, _ = backend.requests[0].chat.texts
    assert system.startswith("Measure.") and "in metres" in system


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": [{"type": "web_search"}]}, "tools.0.type"),
        ({"tools": TOOLS * 257}, "at most 512"),
        ({"input": HELLO * 2049}, "at most 2048"),
        ({"input": []}, "input"),
        ({"input": [{"type": "item_reference", "id": "x"}]}, "item_reference"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "a.png"}]}]}, "data:"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "name": "mul"}}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema"}}}, "needs a schema"),
        ({"text": {"format": {"type": "json_schema", "schema": {"const": "x" * 10**5}}}}, "the limit"),
        ({"metadata": json.loads("[" * 101 + "]" * 101)}, "nested"),
        ({"conversation": "c"}, "conversation"),
        ({"background": True}, "background"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"previous_response_id": "resp_0"}, "not stored"),
        ({"n": 2}, "n: "),
    ],
)
def test_what_is_not_offered_is_refused_by_name(client, backend, fields, named):
    with pytest.raises(openai.BadRequestError, match=named):
        client.responses.create(model="a", input="Go", extra_body=fields)


def test_a_conversation_goes_on_from_a_stored_response(client, backend, monkeypatch):
    first = client.responses.create(model="a", instructions="Only now.", input="One")
    second = client.responses.create(model="a", input="Two", previous_response_id=first.id)
    unstored = client.responses.create(model="a", input="Three", previous_response_id=second.id, store=False)
    assert backend.requests[-1].chat.texts == ["One", "Hi", "Two", "Hi", "Three"]

    def is_stored(response, client=client):
        try:
            return client.responses.create(model="a", input="Go", previous_response_id=response.id)
        except openai.BadRequestError:
            return False

    assert not is_stored(unstored) and not is_stored(first, client.with_options(api_key="other"))
    monkeypatch.setattr(responses, "STORED_BYTES", 2000)
    assert is_stored(is_stored(first)) and not is_stored(second)


@pytest.mark.parametrize("reply", [Reply(f"One two {CALL}"), Reply("One two", cut_off=True)])
def test_a_stream_of_events_begins_before_the_reply_ends(client, backend, reply):
    backend.start, backend.reply = "One", reply
    events = []
    for event in client.responses.create(model="a", input="Go", tools=TOOLS, stream=True):
        events.append(TypeAdapter(ResponseStreamEvent).validate_python(event.to_dict()))
        if event.type == "response.output_text.delta":
            backend.may_end.set()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.delta for event in events if event.type.endswith("text.delta")] == ["One", " two"]
    assert events[-1].type == ("response.incomplete" if reply.cut_off else "response.completed")
    items = [event.item for event in events if event.type == "response.output_item.done"]
    assert items == events[-1].response.output and len(items) == 2 - reply.cut_off


def test_a_fault_within_a_stream_is_an_error_and_not_an_end(client, backend):
    backend.start, backend.reply = "One", None
    with pytest.raises(openai.APIError, match="ZeroDivisionError"):
        for _ in client.chat.completions.create(model="a", messages=HELLO, stream=True):
            backend.may_end.set()


def test_a_client_that_leaves_a_stream_ends_its_reply_and_frees_its_place(client, backend):
    backend.start = "One"
    with client.responses.create(model="a", input="Go", stream=True), pytest.raises(openai.RateLimitError):
        client.responses.create(model="a", input="Go")
    assert backend.ended.wait(20)
    backend.start = None
    assert client.responses.create(model="a", input="Go").output_text == "Hi"
