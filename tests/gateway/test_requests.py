"""What one client sends is read as it means it, and holds up no other."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import urlsplit

import httpx
import pytest

from marl_llm.gateway import requests
from marl_llm.gateway.requests import ApiError, ChatRequest
from marl_llm.gateway.roles import Roles
from marl_llm.gateway.server import ChatServer
from marl_llm.utils.aio import BackgroundLoop

PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
HELLO = {"model": "a", "messages": [{"role": "user", "content": "Hello"}]}


def read(**fields):
    return ChatRequest.read(HELLO | fields, Roles(["a"]))


def test_the_ends_of_the_sampling_ranges():
    request = read(top_p=0, top_k=10**400)
    assert 0 < request.top_p <= 1e-9 and request.top_k == 2**31 - 1


def test_a_history_with_a_refusal_and_a_malformed_call():
    call = {"id": "1", "function": {"name": "add", "arguments": '{"a": 2'}}
    said = {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}], "tool_calls": [call]}
    (message,) = read(messages=[said]).chat.as_dicts()
    assert message["content"] == "No."
    assert message["tool_calls"][0]["function"] == {"name": "add", "arguments": {"arguments": '{"a": 2'}}


def test_too_many_pictures_are_refused_before_any_is_decoded():
    with pytest.raises(ApiError, match="may have 100 pictures"):
        read(messages=[{"role": "user", "content": [PICTURE]}] * 101)


def test_the_table_of_tools_is_built_once():
    request = read(tools=[{"type": "function", "function": {"name": name}} for name in "fg"])
    assert len(request.chat.as_dicts()[0]["tools"]) == 2 and request.schemas is request.schemas


class Silent:
    roles = Roles(["a"])

    def authorize(self, key, host):
        pass

    async def answer(self, key, request, is_retry, show):
        raise ApiError("It was asked.", status=418)

    def refused(self, error):
        pass


@pytest.fixture
def client():
    server = ChatServer(Silent(), "127.0.0.1", 0, max_queue=2)
    serving = BackgroundLoop("test").submit(server.serve())
    with httpx.Client(base_url=server.url, trust_env=False, timeout=20) as client:
        yield client
    server.stop()
    serving.result()


def test_stalled_uploads_take_no_place_in_the_queue(client):
    address = urlsplit(str(client.base_url))
    start = b"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{"
    with ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(socket.create_connection((address.hostname, address.port))).sendall(start)
        client.get("/models")  # by now the server has seen them
        assert client.post("/chat/completions", json=HELLO).status_code == 418


def test_others_are_answered_while_a_picture_is_decoded(client, monkeypatch):
    decoding, answered = threading.Event(), threading.Event()

    def slow_picture(url):
        decoding.set()
        answered.wait(60)

    monkeypatch.setattr(requests, "picture_of", slow_picture)
    with_picture = HELLO | {"messages": [{"role": "user", "content": [PICTURE]}]}
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(client.post, "/chat/completions", json=with_picture)
        assert decoding.wait(20)
        assert client.post("/chat/completions", json=HELLO).status_code == 418
        answered.set()
        assert slow.result().status_code == 418
