"""`marl-llm serve` as a process, asked by OpenAI's client; and `load_team` from many threads."""

import asyncio
import http.client
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import openai
import pytest
from programs import ask, connect
from servers import served

from marl_llm import InputError, load_team, train

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    config = {
        "model": {"name": tiny(), "device": "cpu", "dtype": "float32"},
        "env": {"id": "toy_envs:Relay", "isolation": "thread"},
        "roles": {"first": {"system": "Be brief.", "max_new_tokens": 12}, "second": {"stop": ["e"]}},
        "sampling": {"max_new_tokens": 6, "ignore_eos": True},
        "train": {"steps": 2, "episodes_per_step": 3, "lr": 0.05},
        "eval": {"every": 0},
    }
    return train(config, out=tmp_path_factory.mktemp("run")).path


@pytest.fixture(scope="module")
def team(run):
    return load_team(run)


@pytest.fixture(scope="module")
def url(run):
    with served(run, "--max-queue", 32, "--max-tokens", 2000) as found:
        yield found


@pytest.fixture
def client(url):
    return connect(url, "none", max_retries=0)


def raw(url, body, headers=None, method="POST", path="/v1/chat/completions"):
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=20)
    connection.request(method, path, body, headers or {})
    response = connection.getresponse()
    return response.status, json.load(response)


def test_each_role_is_a_model_that_replies_as_in_load_team(client, team):
    assert [model.id for model in client.models.list()] == team.roles == ["first", "second"]
    asked = [(role, f"Text {number}") for role in team.roles for number in range(8)]
    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(lambda pair: ask(client, *pair), asked))
    assert replies == [team.reply(*pair) for pair in asked] and len(set(replies)) > 2
    assert ask(client, "first", "Hi", temperature=1, seed=5) == team.reply(
        "first", "Hi", temperature=1, seed=5
    )


def test_the_system_prompt_is_applied(client):
    first, second = (
        client.chat.completions.create(model=role, messages=HELLO) for role in ("first", "second")
    )
    assert first.usage.prompt_tokens - second.usage.prompt_tokens == len("s:Be brief.$")
    assert (first.usage.completion_tokens, first.choices[0].finish_reason) == (12, "length")


def test_a_stream_has_the_same_replies(client):
    request = {"model": "first", "messages": HELLO, "n": 3, "temperature": 1, "seed": 1}
    whole = [choice.message.content for choice in client.chat.completions.create(**request).choices]
    streamed = [""] * 3
    for chunk in client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    ):
        for choice in chunk.choices:
            streamed[choice.index] += choice.delta.content or ""
    assert streamed == whole and len(set(whole)) == 3 and chunk.usage.completion_tokens == 36


def test_a_stream_sends_text_before_the_reply_ends(client):
    request = {"model": "first", "input": "Hello", "temperature": 1, "extra_body": {"seed": 1}}
    with client.responses.stream(**request, max_output_tokens=300) as stream:
        pieces = [event.delta for event in stream if event.type == "response.output_text.delta"]
    whole = client.responses.create(**request, max_output_tokens=300).output_text
    assert "".join(pieces) == whole and len(pieces) > 2


def test_a_random_model_keeps_to_a_schema_and_to_a_forced_tool(client):
    schema = {"properties": {"way": {"enum": ["east", "west"]}}, "required": ["way"], "type": "object"}
    request = {"model": "second", "input": "Go", "temperature": 1, "max_output_tokens": 99}
    text = {"format": {"type": "json_schema", "name": "way", "schema": schema}}
    events = client.responses.create(**request, text=text, stream=True)
    answer = "".join(event.delta for event in events if event.type == "response.output_text.delta")
    tools = [{"type": "function", "name": "walk", "parameters": schema}]
    (call,) = client.responses.create(**request, tools=tools, tool_choice="required").output
    assert {json.loads(answer)["way"], json.loads(call.arguments)["way"]} <= {"east", "west"}


def test_a_request_can_turn_thinking_on(client):
    plain, thinking = (
        client.chat.completions.create(model="first", messages=HELLO, extra_body=body)
        for body in ({"reasoning_effort": "low"}, {"chat_template_kwargs": {"enable_thinking": True}})
    )
    assert thinking.usage.prompt_tokens - plain.usage.prompt_tokens == len("<think>")
    assert plain.choices[0].message.content and not thinking.choices[0].message.content


def test_extreme_settings_harm_no_other_request(client):
    request = {"model": "first", "input": "Hello", "max_output_tokens": 400}
    events = client.responses.create(**request, stream=True)
    for settings in {"temperature": 1e-40}, {"temperature": 1e300}, {"temperature": 1, "top_p": 1e-50}:
        assert client.responses.create(model="first", input="Hi", **settings).usage.output_tokens == 12
    assert list(events)[-1].response.usage.output_tokens == 400


@pytest.mark.parametrize(
    ("changes", "status", "named"),
    [
        ({"model": "third"}, 404, "first, second"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "audio"}]}]}, 400, "messages.0.content"),
        ({"messages": [{"role": "user", "content": "x" * 3000}]}, 400, "context length"),
        ({"max_tokens": 2001}, 400, "at most 2000"),
        ({"n": 33}, 400, "queue"),
        ({"temperature": -1}, 400, "temperature"),
        ({"presence_penalty": 1}, 400, "presence_penalty"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, 400, "chat_template_kwargs.chat_template"),
        ({"stop": "\ud800"}, 400, "stop"),
        ({"response_format": {"type": "json_schema", "schema": {"not": {"const": 1}}}}, 400, "not"),
    ],
)
def test_errors_have_openais_form(url, changes, status, named):
    found, body = raw(url, json.dumps({"model": "first", "messages": HELLO} | changes))
    assert found == status and named in body["error"]["message"]
    assert body["error"].keys() == {"message", "type", "param", "code"}


def test_malformed_large_and_foreign_requests_are_refused(url):
    good = json.dumps({"model": "first", "messages": [{"role": "user", "content": "\ud800"}]})
    assert [raw(url, body)[0] for body in (b"{", b"\xff", b"[]", b"[" * 10**5, good)] == [400] * 4 + [200]
    assert raw(url, b"", {"Content-Length": str(10**9)})[0] == 413  # before any of it is sent
    assert raw(url, good, {"Host": "example.invalid"})[0] == raw(url, good, {"Origin": "null"})[0] == 403
    assert raw(url, good, path="/v1/embeddings")[0] == 404


def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_places(url, client):
    def reaches(status):
        deadline = time.monotonic() + 20
        while time.monotonic() < deadline:  # an unknown role takes a place for a moment only
            if raw(url, json.dumps({"model": "third", "messages": HELLO}))[0] == status:
                return True
            time.sleep(0.01)

    connection = http.client.HTTPConnection(urlsplit(url).netloc)
    long = {"model": "first", "messages": HELLO, "n": 32, "max_tokens": 2000}
    connection.request("POST", "/v1/chat/completions", json.dumps(long))
    assert reaches(429)
    connection.close()
    assert reaches(404) and ask(client, "first", "Hi")


@pytest.mark.slow
def test_an_exported_team_with_a_key(run, team, tiny, tmp_path, command):
    assert command("export", run, "--out", tmp_path / "team")[0] == 0
    with served(tmp_path / "team", f"model.name={tiny()}", "--api-key", "right") as url:
        assert ask(connect(url, "right"), "first", "Hi") == team.reply("first", "Hi")
        with pytest.raises(openai.AuthenticationError):
            connect(url, "wrong").models.list()


def test_what_cannot_be_served_is_refused(run, command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, message in [
            (["--host", "0.0.0.0"], "MARL_LLM_SERVE_KEY"),
            (["--port", taken.getsockname()[1]], "Cannot listen"),
            (["--port", 0, "train.lr=1"], "no effect"),
        ]:
            status, _, errors = command("serve", run, *arguments)
            assert status == 2 and message in " ".join(errors.split())


def test_a_team_replies_from_threads_and_coroutines(team):
    texts = [f"Text {number}" for number in range(12)]
    alone = [team.reply("first", text) for text in texts]
    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(lambda text: team.reply("first", text), texts)) == alone

    async def both():
        return await asyncio.gather(*(team.reply_async("first", t) for t in texts)), team.reply(
            "first", texts[0]
        )

    assert asyncio.run(both()) == (alone, alone[0])


def test_a_team_samples_anew_without_a_seed_and_takes_a_limit(team):
    assert len({team.reply("first", "Hi", temperature=1) for _ in range(4)}) > 1
    assert len(team.reply("first", "Hi", max_new_tokens=2)) <= 4 < len(team.reply("first", "Hi"))
    with pytest.raises(InputError, match="max_new_tokens"):
        team.reply("first", "Hi", max_new_tokens=0)
