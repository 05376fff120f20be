"""`Environment`, `Game` and `View`: the interface through which rollouts play and fork episodes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Protocol

import numpy as np

from marl_llm.env.pictures import with_pictures
from marl_llm.errors import InputError
from marl_llm.types import MAX_CHARACTERS, Call, Event, Info, Prompt, Reward, Split

MAX_REWARD = 1e12  # losses and gradient norms square a reward, in float32


@dataclass(frozen=True)
class View:
    """The observable part of a game: prompts, rewards and outcome."""

    # Who must reply, in order. Several agents answer from one state. Empty once the game is over.
    prompts: Mapping[str, Prompt]
    rewards: Mapping[str, Reward] = field(default_factory=dict)  # from the step that led here
    turn: int = 0
    truncated: bool = False
    success: bool = False
    info: Mapping[str, float] = field(default_factory=dict)
    pending: bool = False  # part of a joint action is in, and its rewards come with the rest
    board: str | None = None  # the state, drawn for a person. It may show what no agent knows.
    pauses: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by agent; see `TextEnv.pause_at`
    splice: str | None = None  # the last reply is not over: it goes on after this text
    events: Sequence[Event] = ()  # of the step that led here
    answer: str | None = None  # the right one; see `TextEnv.reference_answer`
    team_answer: str | None = None  # the one that the team has given, for majority votes
    reply_infos: Mapping[str, Info] = field(default_factory=dict)  # by agent, for the replies that led here
    origin: Sequence[Any] | None = None  # an `Origin`'s fields, in the first view of a problem from a file
    first_state: str | None = None  # a digest, in the first view of a problem that a `TextEnv` generated
    choices: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by agent: the only replies allowed
    own_payoffs: bool = False  # the step that led here named each agent's payoff
    scripted: str | None = None  # see `Game.step`
    call: Call | None = None  # of a program; its reply is a `Reply`
    forfeits: Sequence[str] = ()  # the agents whose info has said so, on whoever's reply


class NoScript(InputError):
    """The lack of a scripted reply. The message gives the reason."""


class Game(Protocol):
    """An episode at one moment. It is immutable: `step` returns a new game, so any moment can be forked."""

    @property
    def view(self) -> View: ...

    async def step(self, reply: str | None) -> "Game":
        """Returns the game after the first agent of `view.prompts` gave `reply`.

        For None it returns the same moment, with that agent's scripted reply in `view.scripted`.
        """


@dataclass(eq=False)
class Environment(ABC):
    """The base class of whatever starts games: a user's environment, or a wrapper around one.

    `registry.open_environment` makes a bare one, and `isolation.environment.start_environment` a run's.

    Args:
        agents: the names of all agents.
        rewards_each_reply: each reply gets a reward of its own, and not only the episode.
        role: gives an agent's role.
        problem_count: gives the number of a split's problems, or None if there is no fixed list.
        is_program: each `begin` runs a user's program, which need not do the same again.
    """

    agents: list[str]
    rewards_each_reply: bool
    role: Callable[[str], str]
    problem_count: Callable[[Split], int | None]
    is_program: bool = False

    @property
    def roles(self) -> list[str]:
        return list(dict.fromkeys(map(self.role, self.agents)))

    @abstractmethod
    async def begin(self, seed: int, split: Split) -> Game:
        """Starts the problem that `seed` picks from `split`."""

    @abstractmethod
    def close(self) -> None:
        """Frees whatever the environment holds."""


def no_script(view: View) -> NoScript:
    """Returns the error for a scripted reply that is asked of a plain environment."""
    return NoScript(f"Nobody plays '{next(iter(view.prompts))}': only a TextEnv can have a scripted_reply.")


def checked_prompt(agent: str, observation: Any) -> Prompt:
    prompt = observation.get("prompt") if isinstance(observation, Mapping) else observation
    if isinstance(prompt, str):
        return prompt
    if (
        isinstance(prompt, list | tuple)
        and prompt
        and all(isinstance(message, Mapping) and {"role", "content"} <= set(message) for message in prompt)
    ):
        return [{**message, "content": with_pictures(message["content"])} for message in prompt]
    raise InputError(
        f"The observation of '{agent}' is not text: {observation!r:.80}. Give a string, or a dict whose "
        "'prompt' is a string or a list of messages with 'role' and 'content'."
    )


def checked_choices(agent: str, choices: Any) -> tuple[str, ...]:
    listed = (
        list(choices) if isinstance(choices, Sequence | np.ndarray) and not isinstance(choices, str) else []
    )
    if not listed or not all(isinstance(choice, str) for choice in listed):
        raise InputError(
            f"The choices of '{agent}' must be a list of one or more strings, or None for free text, "
            f"not {choices!r:.80}."
        )
    return tuple(dict.fromkeys(map(str, listed)))


def checked_reward(agent: str, value: Any) -> float:
    try:
        number = float(np.asarray(value).item())
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not abs(number) <= MAX_REWARD:
        raise InputError(
            f"The environment gave '{agent}' the reward {value!r:.80}. Rewards must be finite numbers, "
            f"no further from 0 than {MAX_REWARD:g}."
        )
    return number


def checked_flag(name: str, value: Any) -> bool:
    """Returns `value` as a truth value. To Python, NaN and the text "False" would both be true."""
    if not np.all(value == value) or (isinstance(value, str) and value.lower() in ("false", "nan", "0")):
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
    """Counts the characters of all strings in `value`, at any depth of mappings and lists."""
    if isinstance(value, str):
        return len(value)
    parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return sum(map(characters_in, parts))


def too_large(name: str, value: Any) -> str | None:
    """Returns the error message if `value` has more text than the limit."""
    if (size := characters_in(value)) <= MAX_CHARACTERS:
        return None
    return f"{name} has {size:,} characters, and the limit is {MAX_CHARACTERS:,}. Shorten it."


def reply_info(info: Mapping[str, Any]) -> Info:
    """Returns the texts, truth values and numbers of `info`, which are what a rollout records."""
    texts = {str(key): str(value) for key, value in info.items() if isinstance(value, str)}
    flags = {str(key): bool(value) for key, value in info.items() if isinstance(value, bool | np.bool_)}
    return {**numbers_in(info), **texts, **flags}


def numbers_in(info: Mapping[str, Any]) -> dict[str, float]:
    return {
        str(key): float(value)
        for key, value in info.items()
        if key != "success" and isinstance(value, Real | np.bool_) and math.isfinite(value)
    }
