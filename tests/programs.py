"""Programs that call the gateway in each way that people's do."""

import asyncio
import contextlib
import json
import ssl
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import openai

from marl_llm import ScoringError

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"properties": {"a": {}, "b": {}}}}}]
seen = []
released = threading.Event()
_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # the default one is slow to build


def connect(base_url, api_key, **options):
    http = openai.DefaultHttpxClient(verify=_TLS)
    return openai.OpenAI(base_url=base_url, api_key=api_key, http_client=http, **options)


def ask(client, role, text, **options):
    messages = [{"role": "user", "content": text}]
    return client.chat.completions.create(model=role, messages=messages, **options).choices[0].message.content


def odd(text):
    return float(sum(text.encode()) % 2)


def relay(problem, base_url, api_key):
    client = connect(base_url, api_key)
    return odd(ask(client, "second", "Heard: " + ask(client, "first", f"Say {problem.get('seed')}")))


def opinionated(problem, base_url, api_key):
    """`relay`, with settings of its own."""
    options = {"temperature": 0, "top_p": 0.1, "top_k": 1, "seed": 1, "frequency_penalty": 2}
    options |= {"logit_bias": {"5": 99}, "reasoning_effort": "high"}
    options |= {"chat_template_kwargs": {"enable_thinking": True}}
    client = connect(base_url, api_key)
    heard = ask(client, "first", f"Say {problem.get('seed')}", extra_body=options)
    return odd(ask(client, "second", f"Heard: {heard}", extra_body=options))


def good(problem, base_url, api_key):
    client = connect(base_url, api_key)
    first = ask(client, "first", "Begin")
    return {"first": float(first == "good"), "second": float(ask(client, "second", first) == "good")}


def row(problem, base_url, api_key):
    seen.append(dict(problem))
    problem.clear()
    return relay(problem, base_url, api_key)


async def voting(problem, base_url, api_key):
    http = openai.DefaultAsyncHttpxClient(verify=_TLS)
    create = openai.AsyncOpenAI(base_url=base_url, api_key=api_key, http_client=http).chat.completions.create
    messages = [{"role": "user", "content": "Vote"}]
    votes = await asyncio.gather(*(create(model="first", messages=messages) for _ in range(3)))
    both = await create(model="second", messages=messages, n=2)
    texts = [choice.message.content for reply in (*votes, both) for choice in reply.choices]
    seen.append(texts)
    return odd("".join(texts))


def threads(problem, base_url, api_key):
    client = connect(base_url, api_key)
    with ThreadPoolExecutor(2) as pool:
        return odd("".join(pool.map(lambda role: ask(client, role, "Go"), ["first", "second"])))


def tools(problem, base_url, api_key):
    client = connect(base_url, api_key)
    messages = [{"role": "user", "content": "Add"}]
    with client.chat.completions.stream(model="first", messages=messages, tools=problem["tools"]) as stream:
        choice = stream.get_final_completion().choices[0]
    seen.append(choice)
    for call in choice.message.tool_calls or ():
        function = {"name": call.function.name, "arguments": call.function.arguments}
        total = sum(json.loads(call.function.arguments).values())
        messages += [
            {"role": "assistant", "content": None, "tool_calls": [{"id": call.id, "function": function}]},
            {"role": "tool", "tool_call_id": call.id, "content": f"total {total}"},
        ]
    client.chat.completions.create(model="second", messages=messages, tools=problem["tools"])
    return float(bool(choice.message.tool_calls))


def limits(problem, base_url, api_key):
    create = connect(base_url, api_key).chat.completions.create
    messages = [{"role": "user", "content": "Go"}]
    seen.append(create(model="first", messages=messages, stop="|"))
    seen.append(create(model="second", messages=messages, max_completion_tokens=2))
    return 1


def refusals(problem, base_url, api_key):
    client = connect(base_url, api_key)
    for role, text, options in problem["calls"]:
        try:
            ask(client, role, text, extra_body=options)
        except openai.APIStatusError as error:
            seen.append(error)
    return relay(problem, base_url, api_key)


def impatient(problem, base_url, api_key):
    client = connect(base_url, api_key, timeout=0.2, max_retries=20)
    seen.append(ask(client, "first", "Go"))
    seen.append(ask(client, "first", "Go", extra_headers={"x-stainless-retry-count": "1"}))
    return 1


def faulty(problem, base_url, api_key):
    ask(connect(base_url, api_key), "first", "Go")
    if problem["result"] == "exit":
        sys.exit(3)
    if problem["result"] == "unscored":
        raise ScoringError("the judge is down")
    if problem["result"] == "hang":
        time.sleep(5)
    return 1 / 0 if problem["result"] == "raise" else problem["result"]


def wordy(problem, base_url, api_key):
    return odd(ask(connect(base_url, api_key), "first", "Go", max_tokens=140))


def unrepeatable(problem, base_url, api_key):
    client = connect(base_url, api_key)
    return odd(ask(client, "first", str(uuid.uuid4())) + ask(client, "second", "Go"))


async def blocking(problem, base_url, api_key):
    return relay(problem, base_url, api_key)


def one_role(problem, base_url, api_key):
    return odd(ask(connect(base_url, api_key), "first", "Go"))


def silent(problem, base_url, api_key):
    return 1


def same_model(problem, base_url, api_key):
    create = connect(base_url, api_key).chat.completions.create
    text = "Go"
    for system in "You sort.", "You bill.":
        messages = [{"role": "system", "content": system}, {"role": "user", "content": text}]
        text = create(model="gpt-4o", messages=messages).choices[0].message.content
    return odd(text)


def judged(problem, base_url, api_key):
    """Each reply is its call's reward, and the second role's is the team's. A `!` ends a role's turn."""
    create = connect(base_url, api_key).chat.completions.create
    calls, history = {}, ""
    for _ in range(2):
        response = create(model="first", messages=[{"role": "user", "content": f"After [{history}]"}])
        text = response.choices[0].message.content
        calls[response.id] = float(text.rstrip("!"))
        history += text
        if text.endswith("!"):
            break
    return {"team": float(ask(connect(base_url, api_key), "second", f"After [{history}]")), "calls": calls}


def judged_by_parity(problem, base_url, api_key):
    client = connect(base_url, api_key)
    response = client.chat.completions.create(model="first", messages=[{"role": "user", "content": "Go"}])
    ask(client, "second", "Go")
    return {"team": 1, "calls": {response.id: odd(response.choices[0].message.content)}}


def endless(problem, base_url, api_key):
    client = connect(base_url, api_key)
    with contextlib.suppress(openai.APIStatusError):
        while True:
            ask(client, "first", "Go")
    seen.append("ended")


async def blocks_on_junk(problem, base_url, api_key):
    reply = await asyncio.to_thread(ask, connect(base_url, api_key), "first", "Go")
    if reply == "junk":
        released.wait(60)
    await asyncio.sleep(0.2)
    return 1
