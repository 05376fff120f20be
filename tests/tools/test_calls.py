"""A call's arguments have their schema's types, and their text as the model wrote it."""

import json

import pytest

from marl_llm import without_thinking
from marl_llm.tools.calls import native_calls, tagged, text_beside_calls

DEFINITIONS = {"Size": {"enum": ["10", "12"]}, "Loop": {"$ref": "#/$defs/Loop"}}
FORMS = {
    "qwen": "<tool_call>\n<function=f>\n<parameter=x>\n{}\n</parameter>\n</function>\n</tool_call>".format,
    "glm": "<tool_call>f\n<arg_key>x</arg_key>\n<arg_value>{}</arg_value>\n</tool_call>".format,
    "json": lambda value: f"<tool_call>{json.dumps({'name': 'f', 'arguments': {'x': value}})}</tool_call>",
    "bare": lambda value: json.dumps({"name": "f", "arguments": {"x": value}}),
}


def argument(reply, schema):
    (call,) = native_calls(reply, {"f": {"properties": {"x": schema}, "$defs": DEFINITIONS}})
    return call.arguments["x"]


@pytest.mark.parametrize("form", ["qwen", "glm"])
@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "boolean"}, "False", False),
        ({"type": "boolean"}, "true", True),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "None", None),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "90210", "90210"),
        ({"type": "string"}, "None", "None"),
        ({"$ref": "#/$defs/Size"}, "12", "12"),
        ({"allOf": [{"const": "7"}]}, "7", "7"),
        ({"type": "array"}, "['a', True]", ["a", True]),
        ({"type": "integer"}, "many", "many"),  # for the tool to refuse
        ({"$ref": "#/$defs/Loop"}, "3", 3),
        (True, "[1]", [1]),
    ],
)
def test_a_text_becomes_its_parameters_type(form, schema, text, value):
    assert repr(argument(FORMS[form](text), schema)) == repr(value)


@pytest.mark.parametrize(
    ("kind", "given", "value"),
    [
        ("integer", "2", 2),
        ("string", 12, "12"),
        ("boolean", "false", False),
        (["string", "null"], "None", "None"),
    ],
)
def test_json_of_another_type_is_converted(kind, given, value):
    assert repr(argument(FORMS["json"](given), {"type": kind})) == repr(value)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "text",
    [
        "    pass",
        "a\n\n",
        '<think>"b"</think>',
        "<think>",
        "</tool_call><tool_call>",
        "</parameter></arg_value>.",
    ],
)
def test_a_text_arrives_as_written(form, text):
    reply = without_thinking(f"<think>{FORMS[form]('no')}</think>\n{FORMS[form](text)}")
    assert argument(reply, {"type": "string"}) == text
    assert text_beside_calls(reply) == "" and not list(tagged(reply, "parameter"))


@pytest.mark.parametrize("before", ['<tool_call>{"a": "', '[Note] "', "<tool_call><function=f><parameter=x>"])
def test_what_only_looks_like_an_argument_shows_no_thought(before):
    assert without_thinking(f"{before}<think>secret</think>.") == f"{before}."
