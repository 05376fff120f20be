"""Generates a text in which facts about a few people are scattered among sentences that say nothing."""

import random
from collections.abc import Mapping
from typing import NamedTuple


class Topic(NamedTuple):
    """A kind of fact: how it is stated and asked for, and the values that it can have."""

    statement: str
    question: str
    values: tuple[str, ...]


def _words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


TOPICS = {
    "job": Topic(
        "{name} works as a {value}.",
        "What does {name} work as?",
        _words("doctor teacher pilot farmer lawyer nurse baker dentist painter singer writer driver"),
    ),
    "city": Topic(
        "{name} lives in {value}.",
        "Where does {name} live?",
        _words("Paris London Rome Berlin Madrid Vienna Tokyo Boston Dublin Sydney Moscow Cairo"),
    ),
    "pet": Topic(
        "{name} owns a {value}.",
        "Which animal does {name} own?",
        _words("cat dog horse rabbit goat duck turtle snake mouse frog pig sheep"),
    ),
    "sport": Topic(
        "{name} plays {value}.",
        "What does {name} play?",
        _words("tennis chess golf soccer hockey cricket rugby poker baseball basketball volleyball squash"),
    ),
    "food": Topic(
        "{name} eats {value}.",
        "What does {name} eat?",
        _words("apples rice bread cheese beans grapes bananas pasta eggs nuts carrots soup"),
    ),
}
NAMES = _words(
    "Adam Alice Anna Arthur Ben Brian Carl David Edward Emily Emma Eric Frank George Helen Henry Jack James "
    "Jane Julia Karen Kevin Laura Linda Lucy Maria Martin Nancy Oliver Peter Rachel Robert Ruth Sarah Simon "
    "Susan Tom Victor Walter"
)
_TIMES = ("In the morning", "At noon", "Later", "After the storm", "That week", "At night", "Once again")
_LOOKS = _words("old new small narrow quiet wooden grey empty distant crowded")
_PLACES = _words("bridge road market station tower garden harbour library square mill school gate")
_EVENTS = ("was closed", "was repaired", "stayed open", "lay in fog", "was cleaned", "was covered in snow")


class Reading(NamedTuple):
    """A text, and for each topic the person who is asked about and the answer."""

    text: str
    asked: Mapping[str, tuple[str, str]]


def generate_reading(rng: random.Random, people: int, sentences: int) -> Reading:
    """Returns a text of so many `sentences`, with a fact on every topic for each of so many `people`.

    No two people share a value, and each topic asks about a person of its own.
    """
    names = rng.sample(NAMES, people)
    lines, asked = [], {}
    for key, topic in TOPICS.items():
        facts = list(zip(names, rng.sample(topic.values, people), strict=True))
        lines += [topic.statement.format(name=name, value=value) for name, value in facts]
        asked[key] = rng.choice(facts)
    lines += [_filler(rng) for _ in range(sentences - len(lines))]
    rng.shuffle(lines)
    return Reading(" ".join(lines), asked)


def _filler(rng: random.Random) -> str:
    time, look, place, event = map(rng.choice, (_TIMES, _LOOKS, _PLACES, _EVENTS))
    return f"{time} the {look} {place} {event}."
