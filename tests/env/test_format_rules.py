"""Schemas and patterns as grammars: what they allow, how a text is ended, and what is refused."""

import datetime
import json
import random
import re
from typing import Annotated, ClassVar, Literal

import gymnasium
import jsonschema
import pydantic
import pytest

from marl_llm import TextEnv, Transition
from marl_llm.env import formats
from marl_llm.env.checker import check_environment
from marl_llm.env.registry import open_environment
from marl_llm.types import Format
from marl_llm.utils.aio import run_sync


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    born: datetime.date


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    tag: Annotated[str, pydantic.Field(pattern=r"^[^}]*-\d{3}$")]


class Home(pydantic.BaseModel):
    title: Annotated[str, pydantic.Field(min_length=3)]
    pets: Annotated[
        list[Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]], pydantic.Field(min_length=2)
    ]
    size: Annotated[float, pydantic.Field(gt=2.5)]
    prices: dict[str, int]
    next_door: "Home | None"


BOTH = {
    "allOf": [{"properties": {key: {"type": "integer"}}, "required": [key], "type": "object"} for key in "ab"]
}
SCHEMAS = [Home.model_json_schema(), {}, {"type": "object"}, {"type": "string", "pattern": "needle"}, BOTH]
PATTERNS = [
    r"^\d+(\.\d{1,2})?$",
    r"(?s)<why>.*</why>\n<way>(?i:up|down)</way>",
    r"[a-z]+@[a-z]+\.com\Z",
    r"(ab|cd)*x/[^\W\d]{,2}?",
    r"(?x) é+ \s [\[&~-] {  # a comment",
    r"\D\S\w*|",
]


def ended(text, format):
    return text + formats.ending_of(text, f"start: {formats.body_rule(format)}", format)


@pytest.mark.parametrize("schema", SCHEMAS)
def test_every_beginning_of_a_value_can_be_ended(schema):
    format = Format.of(schema)
    examples = {formats.example_of(format, random.Random(seed)) for seed in range(4)}
    assert len(examples) > 1
    for example in examples:
        for length in range(0, len(example) + 1, 3):
            jsonschema.validate(json.loads(ended(example[:length], format)), schema)


@pytest.mark.parametrize("pattern", list(map(re.compile, PATTERNS)))
def test_a_pattern_means_what_it_does_in_python(pattern):
    format, rng = Format.of(pattern), random.Random(0)
    grammar = f"start: {formats.body_rule(format)}"
    for _ in range(8):
        example = formats.example_of(format, rng)
        for length in range(len(example) + 1):
            assert pattern.fullmatch(ended(example[:length], format))
            changed = example[:length] + rng.choice("aUx7 \n.é_\u0301²") + example[length + 1 :]
            assert (formats.ending_of(changed, grammar, format) == "") == bool(pattern.fullmatch(changed))


def test_a_value_has_one_layout_only_the_listed_keys_and_plain_digits():
    schema = {"type": "object", "properties": {"title": {"type": "integer"}}, "x-guidance": {"lenient": True}}
    for value, fitting, others in (
        (schema, '{"title": 1}', ['{"title":1}', '{ "title": 1}', '{"title": 1, "b": 2}']),
        (schema | {"additionalProperties": True}, '{"title": 1, "b": 2}', []),
        (re.compile(r"\d"), "3", ["\u0663"]),
    ):
        format = Format.of(value)
        grammar = f"start: {formats.body_rule(format)}"
        assert [formats.ending_of(text, grammar, format) for text in (fitting, *others)] == [
            "",
            *[None] * len(others),
        ]


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


def chained(length):
    links = {f"a{n}": {"items": {"$ref": f"#/links/a{n + 1}"}} for n in range(length)}
    return {"links": links | {f"a{length}": {}}, "$ref": "#/links/a0"}


@pytest.mark.parametrize(
    ("value", "named"),
    [
        ({"properties": {"a": {"uniqueItems": True}}, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "string", "format": "colour"}, "colour"),
        (
            {"oneOf": [{"properties": {key: {}}, "required": [key], "type": "object"} for key in "ab"]},
            "oneOf",
        ),
        ({"$ref": "#/$defs/lost"}, "lost"),
        ({"$ref": "#"}, "no text fits"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "minimum"),
        ({"const": {1, 2}}, "not JSON"),
        ({"enum": ["a" * 100_000]}, "limit is 100,000"),
        ({"properties": {str(number): {} for number in range(501)}}, "500 properties"),
        (nested(64), "64 levels"),
        (chained(1700), "300 levels"),  # which would overflow the library's stack
        (re.compile(r"(a)\1"), "backreference"),
        (re.compile(r"a(?!b)"), "lookahead"),
        (re.compile(r"a\b."), "word boundary"),
        (re.compile(rb"a"), "re.compile"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(value, named):
    with pytest.raises(ValueError, match=named):
        formats.check_format(Format.of(value))


class Sums(TextEnv):
    possible_agents: ClassVar = ["adder"]

    def __init__(self, key="sum", more=None):
        self.key, self.more = key, more or {}

    def start(self, seed, split):
        return seed % 50

    def prompt(self, state, agent):
        return f"{state} + 1000"

    def reply_format(self, state, agent):
        return {"type": "object", "properties": {"sum": {"type": "integer"}}, "required": ["sum"]} | self.more

    def scripted_reply(self, state, agent):
        return json.dumps({self.key: state + 1000}, indent=1)

    def advance(self, state, agent, reply):
        is_right = json.loads(reply)["sum"] == state + 1000
        return Transition(state, float(is_right), done=True, success=is_right)


@pytest.mark.parametrize(
    ("args", "finding"),
    [({}, None), ({"key": "total"}, "'sum' is a required property"), ({"more": {"if": {}}}, '"if"')],
)
def test_check_env_plays_replies_that_fit(args, finding):
    report = check_environment(f"{__file__}:Sums", args, episodes=1)
    assert [finding in message for _, message in report.findings] == [True] * bool(finding)


class GymSums(gymnasium.Env):
    def reset(self, seed=None, options=None):
        return {"prompt": "1 + 1", "format": re.compile(r"\d")}, {}

    def step(self, reply):
        return {"prompt": "Why?", "format": None}, 0.0, False, False, {}


def test_an_observation_may_hold_the_format():
    game = run_sync(open_environment(f"{__file__}:GymSums", {}).begin(0, "train"))
    assert game.view.formats == {"agent": Format(pattern=re.compile(r"\d"))}
    assert not run_sync(game.step("2")).view.formats
