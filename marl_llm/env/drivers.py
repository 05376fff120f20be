"""Adapters that give PettingZoo's two APIs, and Gymnasium's, one `reset` and one `step`."""

import contextlib
import copy
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from pettingzoo import AECEnv, ParallelEnv

from marl_llm.env.game import (
    View,
    check_one_rule,
    checked_choices,
    checked_flag,
    checked_names,
    checked_prompt,
    checked_reward,
    format_in,
    numbers_in,
    reply_info,
)
from marl_llm.errors import InputError
from marl_llm.types import Reward, Split

SOLE_AGENT = "agent"  # of a Gymnasium environment


class Driver:
    """The base of the adapters. It owns one mutable environment, and names agents by `str(id)`."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self._infos: dict[Any, Mapping[str, Any]] = {}  # each agent's latest, kept after it leaves
        self._ids: dict[str, Any] = {}  # of the agents that are due, by name
        self._forfeits: frozenset[str] = frozenset()
        self._truncated = False
        self._turn = 0
        self._asked: frozenset[str] = frozenset()  # in this turn
        self._actions: dict[str, dict[str, Any]] = {}  # numbered ones, by agent and choice

    def agents(self) -> list[str]:
        kind = type(self.env).__name__
        if not getattr(self.env, "possible_agents", None):
            raise InputError(f"{kind} must list its agents in 'possible_agents'.")
        names = list(map(str, self.env.possible_agents))
        return checked_names(f"The possible_agents of {kind}", names)

    def reset(self, seed: int, split: Split) -> View:
        raise NotImplementedError

    def step(self, replies: Mapping[str, str]) -> View:
        raise NotImplementedError

    def fork(self) -> "Driver":
        """Returns a driver of the copy that the environment's own `copy_for_fork` makes."""
        twin = copy.copy(self)
        twin.env, twin._infos = self.env.copy_for_fork(), dict(self._infos)
        return twin

    def _action(self, name: str, reply: str) -> Any:
        if name not in self._actions:
            return reply
        if reply not in self._actions[name]:
            raise ValueError(f"'{name}' replied {reply!r:.80}, which is none of its choices")
        return self._actions[name][reply]

    def _read_choices(self, name: str, observation: Any) -> tuple[str, ...] | None:
        """Returns the observation's `choices` that an `action_mask` allows, and notes their actions."""
        agent = self._ids[name]
        given = observation if isinstance(observation, Mapping) else {}
        names = given.get("choices")
        mask = given.get("action_mask", self._infos.get(agent, {}).get("action_mask"))
        if mask is None:
            return None if names is None else checked_choices(name, names)

        space = self._discrete_space(agent)
        if space is None and names is None:
            return None
        first = 0 if space is None else int(space.start)
        names = [str(first + index) for index in range(len(mask))] if names is None else list(names)
        if len(names) != len(mask):
            fault = f"'{name}' has {len(names)} choices and an action_mask of {len(mask)}"
            raise InputError(f"{fault}. Name each action.")
        legal = {names[index]: first + int(index) for index in np.flatnonzero(mask)}
        if space is not None:
            self._actions = self._actions | {name: legal}
        return checked_choices(name, list(legal))

    def _discrete_space(self, agent: Any) -> gymnasium.spaces.Discrete | None:
        space = getattr(self.env, "action_space", None)
        with contextlib.suppress(AttributeError, NotImplementedError):
            space = space(agent) if callable(space) else space
        return space if isinstance(space, gymnasium.spaces.Discrete) else None

    def _view(self, observations: Mapping[Any, Any], rewards: Mapping[Any, Any]) -> View:
        """Moves on to the agents that have `observations`, and returns what they see."""
        repliers = self._ids
        self._ids = {str(agent): agent for agent in observations}
        # A turn ends when an agent that has replied in it is due again.
        if self._asked & set(self._ids):
            self._turn, self._asked = self._turn + 1, frozenset()
        self._asked |= set(self._ids)

        self._actions = {}
        prompts, choices, formats = {}, {}, {}
        for name, agent in self._ids.items():
            if listed := self._read_choices(name, observations[agent]):
                choices[name] = listed
            if format := format_in(name, observations[agent]):
                formats[name] = format
            check_one_rule(name, name in choices, name in formats)
            prompts[name] = checked_prompt(name, observations[agent])
        answers = [info.get("team_answer") for info in self._infos.values()]
        answers = [answer for answer in answers if answer is not None]
        return View(
            prompts,
            choices=choices,
            formats=formats,
            rewards={str(agent): Reward(checked_reward(agent, rewards[agent])) for agent in rewards},
            turn=self._turn,
            truncated=self._truncated and not observations,
            success=self._is_success(over=not observations),
            info=self._mean_info(),
            team_answer=str(answers[-1]) if answers else None,
            reply_infos={name: reply_info(self._infos.get(repliers[name], {})) for name in repliers},
            forfeits=sorted(self._forfeits),
        )

    def _mean_info(self) -> dict[str, float]:
        """Returns the mean of each number over the agents whose info has it."""
        numbers: dict[str, list[float]] = {}
        for info in self._infos.values():
            for key, value in numbers_in(info).items():
                numbers.setdefault(key, []).append(value)
        return {key: sum(values) / len(values) for key, values in numbers.items()}

    def _is_success(self, over: bool) -> bool:
        values = [info["success"] for info in self._infos.values() if "success" in info]
        if not over:  # NaN may stand for an outcome that is still open
            values = [value for value in values if value == value]
        flags = [checked_flag("success", value) for value in values]
        return any(flags)

    def _note_infos(self, infos: Mapping[Any, Any] | None) -> None:
        for agent, info in (infos or {}).items():
            if isinstance(info, Mapping):
                self._infos[agent] = dict(info)
                if reply_info(info).get("forfeit"):
                    self._forfeits |= {str(agent)}


class AECDriver(Driver):
    def reset(self, seed: int, split: Split) -> View:
        self.env.reset(seed=seed, options={"split": split})
        return self._next({})

    def step(self, replies: Mapping[str, str]) -> View:
        ((name, reply),) = replies.items()
        self.env.step(self._action(name, reply))
        # A zero on another agent's move is no verdict, and must not replace the last reward.
        rewards = self.env.rewards.items()
        verdicts = {agent: value for agent, value in rewards if value != 0 or str(agent) == name}
        return self._next(verdicts)

    def _next(self, rewards: Mapping[Any, Any]) -> View:
        """Retires finished agents. Their closing steps need no reply and bring no new reward."""
        env = self.env
        self._note_infos(env.infos)
        for _ in range(len(env.agents) + 1):
            if not env.agents:
                return self._view({}, rewards)
            agent = env.agent_selection
            if not (env.terminations[agent] or env.truncations[agent]):
                return self._view({agent: env.observe(agent)}, rewards)
            self._truncated = not env.terminations[agent]
            env.step(None)
        raise InputError(
            f"'{agent}' is finished, but step(None) does not remove it from the environment's "
            "agents. Begin step() with PettingZoo's _was_dead_step."
        )


class ParallelDriver(Driver):
    def reset(self, seed: int, split: Split) -> View:
        result = self.env.reset(seed=seed, options={"split": split})
        observations, infos = _returned(result, "reset", "observations, infos")
        self._note_infos(infos)
        return self._view(_due(self.env.agents, observations), {})

    def step(self, replies: Mapping[str, str]) -> View:
        actions = {self._ids[name]: self._action(name, reply) for name, reply in replies.items()}
        observations, rewards, terminations, truncations, infos = _returned(
            self.env.step(actions), "step", "observations, rewards, terminations, truncations, infos"
        )
        self._note_infos(infos)
        truncated = [agent for agent in truncations if truncations[agent]]
        self._truncated = any(not terminations.get(agent) for agent in truncated)
        finished = {*truncated, *(agent for agent in terminations if terminations[agent])}
        live = [agent for agent in self.env.agents if agent not in finished]
        return self._view(_due(live, observations), rewards)


class GymnasiumDriver(Driver):
    def agents(self) -> list[str]:
        return [SOLE_AGENT]

    def reset(self, seed: int, split: Split) -> View:
        result = self.env.reset(seed=seed, options={"split": split})
        observation, info = _returned(result, "reset", "observation, info")
        self._note_infos({SOLE_AGENT: info})
        return self._view({SOLE_AGENT: observation}, {})

    def step(self, replies: Mapping[str, str]) -> View:
        observation, reward, terminated, truncated, info = _returned(
            self.env.step(self._action(SOLE_AGENT, replies[SOLE_AGENT])),
            "step",
            "observation, reward, terminated, truncated, info",
        )
        self._note_infos({SOLE_AGENT: info})
        self._truncated = bool(truncated and not terminated)
        observations = {} if terminated or truncated else {SOLE_AGENT: observation}
        return self._view(observations, {SOLE_AGENT: reward})


def _returned(result: Any, method: str, parts: str) -> Any:
    """Checks the number of returned values. Older APIs give fewer, and a dict would unpack."""
    if not isinstance(result, tuple | list) or len(result) != len(parts.split()):
        raise InputError(f"The environment's {method}() must return ({parts}), not {result!r:.80}.")
    return result


def _due(live: list[Any], observations: Mapping[Any, Any]) -> dict[Any, Any]:
    """Returns the observations of the live agents. One that has none skips the turn."""
    due = {agent: observations[agent] for agent in live if agent in observations}
    if live and not due:
        raise InputError(f"The agents {list(live)} are not finished, but none of them has an observation.")
    return due


def driver_for(env: Any) -> Driver:
    if isinstance(env, AECEnv):
        return AECDriver(env)
    if isinstance(env, ParallelEnv):
        return ParallelDriver(env)
    if isinstance(env, gymnasium.Env):
        return GymnasiumDriver(env)
    raise InputError(
        f"The environment is a {type(env).__name__}. "
        "It must be a PettingZoo AECEnv or ParallelEnv, or a Gymnasium Env."
    )
