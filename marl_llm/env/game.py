"""The interface through which rollouts play and fork episodes, and checks of what crosses it.

An `Environment` begins `Game`s. A game is one moment of an episode. Its `View` is what can be
observed then, and a `Reply` leads to the next game.
"""

import asyncio
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple, Protocol, get_args

import numpy as np

from marl_llm.env.pictures import picture_of
from marl_llm.errors import InputError
from marl_llm.types import (
    MAX_CHARACTERS,
    MEASURES,
    Chat,
    CheckedPrompt,
    Completion,
    CutOffText,
    Event,
    Format,
    Info,
    NotText,
    Origin,
    Reward,
    Split,
    is_cut_off,
    is_measure,
)

MAX_REWARD = 1e12  # losses and gradient norms square a reward, in float32
# The families' markers that open a thought. Replies are read into the first, but prompts are not.
_OPENINGS = ("<think>", "<|channel>thought", "[THINK]", "<seed:think>")
_STRING = r'"(?:[^"\\]|\\.)*+"'
_PYTHON_STRING = r"'(?:[^'\\]|\\.)*+'"
_XML_ARGUMENT = r"<parameter=(?:(?!<parameter=).)*?</parameter>(?=\s*(?:<parameter=|</function>))"
_GLM_ARGUMENT = r"<arg_key>(?:(?!<arg_key>).)*?</arg_value>(?=\s*(?:<arg_key>|</tool_call>))"
# A call's opening tag and its arguments. A tag within an argument is text, and marks nothing.
CALL_START = (
    rf"(?s:<tool_call>(?:\s*<function=[^<>]*>(?:\s*{_XML_ARGUMENT})+"
    rf"|[\w.\s-]*+(?:\s*{_GLM_ARGUMENT})+"
    rf'|(?:{_STRING}|{_PYTHON_STRING}|[^"\x27<\\])*+(?=</tool_call>))?)'
)
# So is a tag within a string of an answer in JSON, even if that string is still being written.
_JSON_ANSWER = rf"\s*+[{{\[](?:{_STRING}?|[-+.,:{{}}\[\]\s\deE]|true|false|null)*+"
_THINKING = re.compile(
    rf"(\A{_JSON_ANSWER}|{CALL_START})|<think>.*?(?:</think>\s*|\Z)({_JSON_ANSWER})?", re.DOTALL
)


# Replies


@dataclass(frozen=True)
class Refusal:
    """Why a model gives no reply to a prompt."""

    reason: str
    too_long: bool  # for the model's context


@dataclass(frozen=True)
class Reply:
    """What `Game.step` takes."""

    text: str  # as the environment reads it
    cut_off: bool = False  # by a length limit
    prompt_tokens: int = 0
    tokens: int = 0  # with any thinking
    refusal: Refusal | None = None  # in place of a text, only for a view that has a `request`

    @classmethod
    def of(cls, reply: "Reply | str") -> "Reply":
        """Returns a `Reply` for a text that a person, a script or another environment gave."""
        return reply if isinstance(reply, Reply) else cls(reply, is_cut_off(reply))

    @classmethod
    def sampled(cls, text: str, completion: Completion, prompt_ids: Sequence[int]) -> "Reply":
        """Returns the reply for `completion`, of which `text` is the visible part."""
        cut_off = completion.stop_reason == "length"
        return cls(text, cut_off, len(prompt_ids), len(completion.token_ids))

    def as_string(self) -> str:
        """Returns the string that a user's environment gets, on which `is_cut_off` works."""
        return CutOffText(self.text) if self.cut_off else self.text


def visible_text(prompt: str, reply: str, pauses: Sequence[str] = ()) -> str:
    """Returns what the environment gets of a reply's first piece.

    The rendered `prompt` may have opened a thought. With any `pauses`, thinking is kept, since it
    may hold a tool call.
    """
    if opens_thinking(prompt):
        reply = f"<think>{reply}"
    return reply if pauses else without_thinking(reply)


def opens_thinking(prompt: str) -> bool:
    """Whether the rendered `prompt` ends by opening a thought."""
    return prompt.rstrip().endswith(_OPENINGS)


def without_thinking(reply: str) -> str:
    """Returns a reply without its `<think>` blocks, closed or not."""
    return _THINKING.sub(r"\1\2", reply)


# Games


class ReplyRequest(NamedTuple):
    """What an environment asks of a reply, beside its prompt. The answer may be a `Refusal`."""

    stream: str  # names the reply's random stream in its trajectory, if prompts come in any order
    stop: Sequence[str] = ()
    max_new_tokens: int | None = None


@dataclass(frozen=True)
class View:
    """The observable part of a game: prompts, rewards and outcome."""

    prompts: Mapping[str, CheckedPrompt]  # by agent, in the order of replies; empty at the end
    rewards: Mapping[str, Reward] = field(default_factory=dict)  # from the step that led here
    turn: int = 0  # a turn ends when an agent that has replied in it is due again
    truncated: bool = False
    success: bool = False
    info: Mapping[str, float] = field(default_factory=dict)
    pending: bool = False  # part of a joint action is in, and its rewards come with the rest
    board: str | None = None  # the state, drawn for a person. It may show what no agent knows.
    pauses: Mapping[str, Sequence[str]] = field(default_factory=dict)  # see `TextEnv.pause_at`
    splice: str | None = None  # the last reply is not over: it goes on after this text
    events: Sequence[Event] = ()  # of the step that led here
    answer: str | None = None  # the right one; see `TextEnv.reference_answer`
    team_answer: str | None = None  # the one that the team has given, for majority votes
    reply_infos: Mapping[str, Info] = field(default_factory=dict)  # of the replies that led here
    origin: Origin | None = None  # in the first view of a problem from a file
    first_state: str | None = None  # a digest, in the first view of a generated problem
    choices: Mapping[str, Sequence[str]] = field(default_factory=dict)  # the only replies allowed
    formats: Mapping[str, Format] = field(default_factory=dict)  # that the replies must fit
    own_payoffs: bool = False  # the step that led here named each agent's payoff
    scripted: str | None = None  # see `Game.step`
    request: ReplyRequest | None = None  # for the reply of the one agent that is due
    forfeits: Sequence[str] = ()  # the agents whose info has said so, on whoever's reply
    late_rewards: Sequence[float] = ()  # in the last view: a local reward for each reply of the play


class NoScript(InputError):
    """The lack of a scripted reply. The message gives the reason."""


class BadReward(InputError):
    """A reward that is no finite number of a usable size."""


class Game(Protocol):
    """An episode at one moment. It never changes, so any moment can be forked."""

    @property
    def view(self) -> View: ...

    async def step(self, reply: Reply | str | None) -> "Game":
        """Returns the game after the first agent of `view.prompts` gave `reply`.

        For None it returns the same moment, with that agent's scripted reply in `view.scripted`.
        """


@dataclass(frozen=True)
class EnvSpec:
    """What is known of an environment before it is played. A wrapper passes it on."""

    roles: Mapping[str, str]  # by agent
    rewards_each_reply: bool = False  # and not only the episode
    problem_counts: Mapping[Split, int] = field(default_factory=dict)  # of splits that are lists
    is_program: bool = False  # each game runs a user's program, which need not do the same again
    at_once: int | None = None  # the most problems that it plays at the same time
    frozen_roles: Sequence[str] = ()  # such as a judge, unless `policies` names a policy for each
    measure: str = "success_rate"  # the metric by which the task is judged


def measure_in(metadata: Mapping[str, Any]) -> str:
    """Returns the measure that an environment's `metadata` names."""
    measure = metadata.get("measure", "success_rate")
    if not (isinstance(measure, str) and is_measure(measure.removeprefix("-"))):
        raise InputError(f"metadata['measure'] must be {MEASURES}, not {measure!r:.60}.")
    return measure


def count_problems(problem_count: Callable[[Split], int | None]) -> dict[Split, int]:
    counts = {split: problem_count(split) for split in get_args(Split)}
    return {split: int(count) for split, count in counts.items() if count is not None}


class Environment(ABC):
    """The base class of whatever begins games: a user's environment, or a wrapper around one.

    `open_environment` makes a bare one, and `start_environment` the guarded one of a run.
    """

    def __init__(self, spec: EnvSpec) -> None:
        self.spec = spec

    @property
    def agents(self) -> list[str]:
        return list(self.spec.roles)

    @property
    def roles(self) -> list[str]:
        return list(dict.fromkeys(self.spec.roles.values()))

    @property
    def rewards_each_reply(self) -> bool:
        return self.spec.rewards_each_reply

    def role(self, agent: str) -> str:
        return self.spec.roles.get(agent, agent)

    def problem_count(self, split: Split) -> int | None:
        """Returns the number of a split's problems, or None if there is no fixed list."""
        return self.spec.problem_counts.get(split)

    @abstractmethod
    async def begin(self, seed: int, split: Split) -> Game:
        """Starts the problem that `seed` picks from `split`."""

    async def begin_copies(self, seed: int, split: Split, copies: int) -> list[Game]:
        """Starts one problem for several independent plays."""
        if not self.spec.is_program:
            return [await self.begin(seed, split)] * copies
        # A fork would replay the program, which works only if it repeats itself.
        starts = [asyncio.ensure_future(self.begin(seed, split)) for _ in range(copies)]
        try:
            return await asyncio.gather(*starts)
        finally:
            for start in starts:
                start.cancel()

    @abstractmethod
    def close(self) -> None:
        """Frees whatever the environment holds."""


def first_due(view: View) -> str:
    """Returns the agent whose reply the next step takes."""
    return next(iter(view.prompts))


def due_choices(view: View) -> Sequence[str]:
    """Returns the only replies that the next step takes; none if it takes free text."""
    return view.choices.get(first_due(view), ())


def due_format(view: View) -> Format | None:
    """Returns the format of the reply that the next step takes, if it has one."""
    return view.formats.get(first_due(view))


def no_script(view: View) -> NoScript:
    """Returns the error for a scripted reply that is asked of a plain environment."""
    return NoScript(f"Nobody plays '{first_due(view)}': only a TextEnv can have a scripted_reply.")


async def ask_script(game: Game) -> str:
    """Returns the environment's scripted reply, wherever it runs. Raises NoScript if it has none."""
    with_script = await game.step(None)
    return with_script.view.scripted or ""


# Checks of what an environment gives


def checked_prompt(agent: str, observation: Any) -> CheckedPrompt:
    """Returns the prompt in an observation: its string, or its messages as a `Chat`."""
    prompt = observation.get("prompt") if isinstance(observation, Mapping) else observation
    if isinstance(prompt, str | Chat):
        return prompt
    if not (isinstance(prompt, list | tuple) and prompt and all(map(_is_message, prompt))):
        raise InputError(
            f"The observation of '{agent}' is not text: {observation!r:.80}. Give a string, or a "
            "dict whose 'prompt' is a string or a list of messages with 'role' and 'content'."
        )
    try:
        return Chat.of(list(prompt), picture_of)
    except NotText as error:
        raise InputError(f"A message to '{agent}' is not text: {error}") from None


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and "role" in value and "content" in value


def checked_choices(agent: str, choices: Any) -> tuple[str, ...]:
    is_list = isinstance(choices, Sequence | np.ndarray) and not isinstance(choices, str)
    if not (is_list and len(choices) and all(isinstance(choice, str) for choice in choices)):
        raise InputError(
            f"The choices of '{agent}' must be a list of one or more strings, "
            f"or None for free text, not {choices!r:.80}."
        )
    return tuple(dict.fromkeys(map(str, choices)))


def format_in(agent: str, observation: Any) -> Format | None:
    """Returns the `format` of an observation, if it has one."""
    value = observation.get("format") if isinstance(observation, Mapping) else None
    return None if value is None else checked_format(agent, value)


def checked_format(agent: str, value: Any) -> Format:
    try:
        return Format.of(value)
    except ValueError as error:
        raise InputError(f"The format of '{agent}' is refused: {error}.") from None


def check_one_rule(agent: str, has_choices: bool, has_format: bool, has_pauses: bool = False) -> None:
    rules = {"choices": has_choices, "a format": has_format, "pause_at strings": has_pauses}
    given = [name for name, is_given in rules.items() if is_given]
    if len(given) > 1:
        raise InputError(f"'{agent}' has both {given[0]} and {given[1]}. A reply can have only one.")


def checked_reward(agent: str, value: Any) -> float:
    try:
        number = float(np.asarray(value).item())
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not abs(number) <= MAX_REWARD:
        raise BadReward(
            f"The environment gave '{agent}' the reward {value!r:.80}. "
            f"Rewards must be finite numbers, no further from 0 than {MAX_REWARD:g}."
        )
    return number


def checked_flag(name: str, value: Any) -> bool:
    """Returns `value` as a truth value. To Python, NaN and the text "False" would both be true."""
    is_nan = not np.all(value == value)
    is_false_in_words = isinstance(value, str) and value.lower() in ("false", "nan", "0")
    if is_nan or is_false_in_words:
        raise InputError(f"The environment gave `{name}` as {value!r:.80}. It must be true or false.")
    return bool(value)


def checked_names(kind: str, names: Sequence[Any]) -> list[str]:
    """Returns the `names` of agents, which must be distinct strings."""
    for name in names:
        if not isinstance(name, str):
            raise InputError(f"{kind} must be strings, such as '{name!s:.40}', not {name!r:.40}.")
        if names.count(name) > 1:
            raise InputError(f"{kind} name '{name}' twice. Give each agent a name of its own.")
    return list(map(str, names))


def characters_in(value: Any) -> int:
    """Counts the characters of all strings in `value`, at any depth of chats, dicts and lists."""
    if isinstance(value, str):
        return len(value)
    if isinstance(value, Chat):
        return characters_in(value.as_dicts())
    if isinstance(value, Mapping):
        return sum(map(characters_in, value.values()))
    if isinstance(value, list | tuple):
        return sum(map(characters_in, value))
    return 0


def too_large(name: str, value: Any) -> str | None:
    """Returns the error message if `value` has more text than the limit."""
    size = characters_in(value)
    if size <= MAX_CHARACTERS:
        return None
    return f"{name} has {size:,} characters, and the limit is {MAX_CHARACTERS:,}. Shorten it."


def reply_info(info: Mapping[str, Any]) -> Info:
    """Returns the texts, truth values and numbers of `info`, which are what a rollout records."""
    recorded: dict[str, float | bool | str] = {**numbers_in(info)}
    for key, value in info.items():
        if isinstance(value, str):
            recorded[str(key)] = str(value)
        elif isinstance(value, bool | np.bool_):
            recorded[str(key)] = bool(value)
    return recorded


def numbers_in(info: Mapping[str, Any]) -> dict[str, float]:
    return {
        str(key): float(value)
        for key, value in info.items()
        if key != "success" and isinstance(value, Real | np.bool_) and math.isfinite(value)
    }
