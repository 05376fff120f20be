"""Five roles read the same long text behind their own instructions, and each answers one question."""

import random
import re
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, validate_call

from marl_llm import Prompt, Split, TextEnv, Transition, generate_problem
from marl_llm_envs.long_text.generator import TOPICS, Reading, generate_reading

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
    """Each role looks up one fact in a text that all read. The team succeeds if all five are right.

    A reply earns a local reward of 1 if it names the right value, and no other of its topic.

    Args:
        people: how many the text has facts about. All but one are distractors for a question.
        sentences: the length of a text. A sentence has about 8.4 tokens.
        train_sentences: the least and the most sentences of a training text, since shorter ones are cheaper
            to learn from; by default `sentences`.
        text_first: the text stands before a role's instruction, so that all five prompts begin alike.
    """

    metadata: dict[str, Any] = {  # noqa: RUF012
        **TextEnv.metadata,
        "name": "long_text_v0",
        "rewards_each_reply": True,
    }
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
        if min(least, sentences) < (facts := people * len(TOPICS)):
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
        return ReadingState(generate_problem(draw, seed, split, advice=advice, content=lambda own: own.text))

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
        named = set(re.findall(r"\w+", reply.lower())) & {value.lower() for value in TOPICS[agent].values}
        correct = (*state.correct, named == {answer.lower()})
        done = len(correct) == len(TOPICS)
        success = done and all(correct)
        return Transition(
            ReadingState(state.reading, correct),
            team=float(success),
            local=float(correct[-1]),
            done=done,
            success=success,
            info={"answers_correct": sum(correct) / len(correct)},
        )

    def scripted_reply(self, state: ReadingState, agent: str) -> str:
        name, answer = state.reading.asked[agent]
        return TOPICS[agent].statement.format(name=name, value=answer)
