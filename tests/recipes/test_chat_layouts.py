"""Chat files as other tools write them, against the same chat in OpenAI's layout."""

import json

import pytest

from marl_llm.recipes.chat_files import is_taught, messages_of

ASKED, SAID = {"role": "user", "content": "Which way?"}, {"role": "assistant", "content": "east"}
SCHEMA = {"name": "walk", "parameters": {"type": "object"}}
FUNCTION = {"name": "walk", "arguments": {"steps": 2}}
CALL = {"id": "call00000", "type": "function", "function": FUNCTION}
WITH_CALL = [
    {"role": "system", "content": "Go.", "tools": [{"type": "function", "function": SCHEMA}]},
    ASKED,
    {"role": "assistant", "content": "", "reasoning_content": "far", "tool_calls": [CALL]},
    {"role": "tool", "content": "done"},
    SAID,
]


def sharegpt(*turns):
    return [{"from": who, "value": text} for who, text in turns]


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": sharegpt(("system", ""), ("human", "Which way?"), ("gpt", "east"))},
        {"messages": json.dumps([ASKED, SAID | {"tool_calls": None}]), "tools": ""},
        {"messages": [ASKED, SAID | {"content": [{"type": "text", "value": "east"}]}]},
        {"instruction": "Which way?", "input": "", "output": "east"},
        {"prompt": "Which way?", "completion": "east"},
    ],
)
def test_a_plain_chat_in_each_layout(row):
    assert messages_of(row) == [ASKED, SAID]


@pytest.mark.parametrize(
    "called",
    [
        {"from": "function_call", "value": f"<think>\nfar\n</think>\n{json.dumps(FUNCTION)}"},
        {
            "content": [
                {"type": "reasoning", "value": "far"},
                {"type": "tool_call", "value": json.dumps(FUNCTION)},
            ]
        },
        *(
            {"content": None, "reasoning_content": "far", "tool_calls": [{"function": FUNCTION | arguments}]}
            for arguments in ({"arguments": '{"steps": 2}'}, {"arguments": {"steps": 2, "word": None}})
        ),
    ],
)
def test_a_chat_with_a_call_in_each_layout(called):
    called = called if "from" in called else called | {"role": "assistant"}
    turns = [ASKED, called, *sharegpt(("observation", "done"), ("gpt", "east"))]
    assert messages_of({"conversations": turns, "system": "Go.", "tools": json.dumps([SCHEMA])}) == WITH_CALL


def test_a_reply_of_weight_zero_is_only_read():
    messages = messages_of({"messages": [ASKED, SAID | {"weight": 0}, ASKED, SAID]})
    assert list(map(is_taught, messages)) == [False, False, False, True]


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ({"role": "assistant"}, "message 2, of the assistant, has no content"),
        ({"role": "assistant", "text": "east"}, "has no content"),
        (SAID | {"content": " \n"}, "has no content"),
        (SAID | {"content": [{"type": "image", "image": "a.png"}]}, "not text"),
        (SAID | {"tool_calls": [{"function": {"name": "walk", "arguments": "{2"}}]}, "not valid JSON"),
    ],
)
def test_a_faulty_message_is_refused(reply, message):
    with pytest.raises(ValueError, match=message):
        messages_of({"messages": [ASKED, reply]})
