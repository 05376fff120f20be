"""Five roles read one long text behind their own instructions, and each answers one question."""

import random
import re
from collections.abc import Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Annotated, Any, NamedTuple

from pydantic import Field, validate_call

from marl_llm import Prompt, Split, TextEnv, Transition, generate_problem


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
    "Adam Alice Anna Arthur Ben Brian Carl David Edward Emily Emma Eric Frank George Helen Henry "
    "Jack James Jane Julia Karen Kevin Laura Linda Lucy Maria Martin Nancy Oliver Peter Rachel "
    "Robert Ruth Sarah Simon Susan Tom Victor Walter"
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
    """Returns a text of so many `sentences`, with a fact on every topic for each of the `people`.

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


_Sentences = Annotated[int, Field(ge=1, le=10_000)]
_INSTRUCTIONS = {
    "job": "You keep the record of people's jobs. Quote the sentence that answers the question.",
    "city": "Your task is to find out where people live. Quote the sentence that answers the question.",
    "pet": "As the team's expert on animals, quote the sentence that answers the question.",
    "sport": "Sports and games are your subject. Quote the sentence that answers the question.",
    "food": "Read for what people eat, and quote the sentence that answers the question.",
}


@dataclass(frozen=True)
class ReadingState:
    """The problem, and whether each reply so far was right."""

    reading: Reading
    correct: tuple[bool, ...] = ()


class LongText(TextEnv[ReadingState]):
    """Each role looks up one fact in a text that all read. Success needs all five to be right.

    A reply earns a local reward of 1 if it names the right value, and no other of its topic.

    Args:
        people: how many the text has facts about. All but one are distractors for a question.
        sentences: the length of a text. A sentence has about 8.4 tokens.
        train_sentences: the least and the most sentences of a training text, since shorter ones
            are cheaper to learn from; by default `sentences`.
        text_first: the text stands before a role's instruction, so that all prompts begin alike.
    """

    metadata: dict[str, Any] = {**TextEnv.metadata, "name": "long_text_v0", "rewards_each_reply": True}  # noqa: RUF012
    simultaneous = True

    @validate_call
    def __init__(
        self,
        *,
        people: Annotated[int, Field(ge=1, le=12)] = 2,
        sentences: _Sentences = 120,
        train_sentences: tuple[_Sentences, _Sentences] | None = None,
        text_first: bool = False,
    ) -> None:
        least, most = train_sentences or (sentences, sentences)
        if least > most:
            raise ValueError(f"'train_sentences' is [least, most], not [{least}, {most}]")
        facts = people * len(TOPICS)
        if min(least, sentences) < facts:
            key = "sentences" if sentences < facts else "train_sentences"
            raise ValueError(f"'{key}' must be at least {facts}, for the facts about {people} people")
        self.possible_agents = list(TOPICS)
        self.people = people
        self.sentences = sentences
        self.train_sentences = least, most
        self.text_first = text_first

    def start(self, seed: int, split: Split) -> ReadingState:
        def draw(rng: random.Random) -> Reading:
            length = rng.randint(*self.train_sentences) if split == "train" else self.sentences
            return generate_reading(rng, self.people, length)

        advice = "Raise 'sentences'."
        reading = generate_problem(draw, seed, split, advice=advice, content=attrgetter("text"))
        return ReadingState(reading)

    def prompt(self, state: ReadingState, agent: str) -> Prompt:
        name, _ = state.reading.asked[agent]
        instruction, question = _INSTRUCTIONS[agent], TOPICS[agent].question.format(name=name)
        if self.text_first:
            system, request = "Read the text.", f"\n\n{instruction} {question}"
        else:
            system, request = instruction, f"\n\n{question}"
        # The text is a part of its own, which is how KVCOMM knows it in each role's prompt.
        parts = [{"type": "text", "text": text} for text in (state.reading.text, request)]
        return [{"role": "system", "content": system}, {"role": "user", "content": parts}]

    def advance(self, state: ReadingState, agent: str, reply: str) -> Transition[ReadingState]:
        _, answer = state.reading.asked[agent]
        values = {value.lower() for value in TOPICS[agent].values}
        named = values.intersection(re.findall(r"\w+", reply.lower()))
        correct = (*state.correct, named == {answer.lower()})
        done = len(correct) == len(TOPICS)
        success = done and all(correct)
        return Transition(
            ReadingState(state.reading, correct),
            team=float(success),
            local=float(correct[-1]),
            done=done,
            success=success,
            info={"answers_correct": correct.count(True) / len(correct)},
        )

    def scripted_reply(self, state: ReadingState, agent: str) -> str:
        name, answer = state.reading.asked[agent]
        return TOPICS[agent].statement.format(name=name, value=answer)
