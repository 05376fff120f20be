"""A PettingZoo environment written as a few functions over an immutable state."""

import inspect
import random
from collections import defaultdict
from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Generic, TypeVar

from gymnasium.spaces import Dict
from pettingzoo import AECEnv

from marl_llm.env.game import View, checked_prompt, checked_reward, numbers_in
from marl_llm.env.spaces import AnyText
from marl_llm.env.splits import check_split
from marl_llm.errors import InputError
from marl_llm.types import Event, Message, Prompt, Reward, Split
from marl_llm.waiting import in_thread, run_sync

State = TypeVar("State")


@dataclass(frozen=True)
class Transition(Generic[State]):
    """What one reply brought about."""

    state: State
    team: float = 0.0  # goes to every agent
    local: float | Mapping[str, float] = 0.0  # goes to the agent that replied, or to the agents named
    done: bool = False
    success: bool = False  # the last transition's value is the episode's
    truncated: bool = False  # ends the episode at a limit, not by its rules
    info: Mapping[str, float] = field(default_factory=dict)  # logged
    splice: str | None = None  # joins the reply, untrained, and the same agent writes on; see `pause_at`
    events: Sequence[Event] = ()  # tool calls and delegations, for the record


class TextEnv(AECEnv, Generic[State]):
    """Set `possible_agents` and write `start`, `prompt` and `advance`.

    Keep all that changes in the state, and never change a state: training applies several replies to
    the same one, from several threads.
    """

    metadata: dict[str, Any] = {"render_modes": ["ansi"]}  # noqa: RUF012
    render_mode = "ansi"
    max_turns: int | None = None  # episodes are truncated after this many turns
    simultaneous: bool = False  # the agents that are due are all prompted before any of them replies

    def start(self, seed: int, split: Split) -> State:
        """The first state of the problem that `seed` picks from `split`."""
        raise NotImplementedError

    def prompt(self, state: State, agent: str) -> Prompt:
        raise NotImplementedError

    def advance(
        self, state: State, agent: str, reply: str
    ) -> Transition[State] | Awaitable[Transition[State]]:
        """Applies a reply. It may block or be `async`; other episodes go on meanwhile."""
        raise NotImplementedError

    def due(self, state: State) -> Sequence[str]:
        """The agents that reply next, in order. It is asked again when all of them have."""
        return self.possible_agents

    def role(self, agent: str) -> str:
        """Agents of one role share its settings and its policy."""
        return agent

    def pause_at(self, state: State, agent: str) -> Sequence[str]:
        """Strings after which the agent's reply comes to `advance`, which may then `splice` text into it.

        `advance` gets each piece on its own, with the string and with any thinking.
        """
        return ()

    def draw(self, state: State) -> str:
        """The state as text for a person. If overridden, it is stored with each decision."""
        return str(state)

    def scripted_reply(self, state: State, agent: str) -> str:
        """Optional: a perfect reply. It may read ground truth, and never reaches a prompt."""
        raise NotImplementedError

    def reference_answer(self, state: State) -> str | None:
        """Optional: the right answer in a few words, for the recipe `l2t`."""
        return None

    def problem_row(self, state: State) -> Mapping[str, Any] | None:
        """Optional: a first state as a row of a problem file, for `progsearch`; None if it is ambiguous."""
        raise NotImplementedError

    def problem_count(self, split: Split) -> int | None:
        """How many problems consecutive seeds walk through, if there is a fixed list."""
        return None

    # The PettingZoo interface, built on the functions above.

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        if seed is None:
            seed = self._unseeded.getrandbits(31)
        else:
            self._unseeded.seed(seed)
        self.game = TextGame.begin(self, seed, check_split((options or {}).get("split", "train")))
        self.agents = list(self.possible_agents)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.0)
        self._show(self.game.view)

    def step(self, action: str | None) -> None:
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            self._was_dead_step(action)
            return
        if not isinstance(action, str):
            raise InputError(f"The action of '{agent}' must be its reply as a string, not {action!r}.")
        self.game = run_sync(self.game.step(action))
        self._cumulative_rewards[agent] = 0.0
        self._show(self.game.view)
        self._accumulate_rewards()

    def observe(self, agent: str) -> dict[str, Prompt]:
        """An agent that is not due has nothing to answer, so its prompt is empty."""
        return {"prompt": self.game.view.prompts.get(agent, "")}

    def observation_space(self, agent: str) -> Dict:
        return self._spaces[agent][0]

    def action_space(self, agent: str) -> AnyText:
        return self._spaces[agent][1]

    def render(self) -> str:
        return self.draw(self.game.state)

    def close(self) -> None:
        pass

    def _show(self, view: View) -> None:
        over = not view.prompts
        self.agent_selection = next(iter(view.prompts), self.agents[0])
        self.rewards = {agent: view.rewards.get(agent, Reward()).total() for agent in self.agents}
        self.terminations = dict.fromkeys(self.agents, over and not view.truncated)
        self.truncations = dict.fromkeys(self.agents, over and view.truncated)
        self.infos = {agent: {**view.info, "success": view.success} for agent in self.agents}

    # Made on first use, so that a subclass need not call __init__.
    @cached_property
    def _unseeded(self) -> random.Random:
        return random.Random()

    @cached_property
    def _spaces(self) -> dict[str, tuple[Dict, AnyText]]:
        return defaultdict(lambda: (Dict({"prompt": AnyText()}), AnyText()))


@dataclass(frozen=True)
class TextGame:
    """A state of a `TextEnv`, and whose reply it waits for."""

    env: TextEnv[Any]
    state: Any
    waiting: tuple[str, ...]  # due, and yet to reply
    view: View
    replied: frozenset[str] = frozenset()  # in this turn, which ends when one of them is due again

    @classmethod
    def begin(cls, env: TextEnv[Any], seed: int, split: Split) -> "TextGame":
        state = env.start(seed, split)
        waiting = _due(env, state)
        return cls(env, state, waiting, _view(env, state, _prompts(env, state, waiting)))

    async def step(self, reply: str) -> "TextGame":
        """All of the environment's blocking functions run on a thread, where a hang stops nothing else."""
        result = await in_thread(self._advance, reply)
        return result if isinstance(result, TextGame) else await in_thread(self._after, reply, await result)

    def _advance(self, reply: str) -> "TextGame | Awaitable[Any]":
        result = self.env.advance(self.state, self.waiting[0], reply)
        return result if inspect.isawaitable(result) else self._after(reply, result)

    def _after(self, reply: str, result: object) -> "TextGame":
        env, agent, waiting, turn = self.env, self.waiting[0], self.waiting[1:], self.view.turn
        if not isinstance(result, Transition):
            raise InputError(f"{type(env).__name__}.advance must return a Transition, not {result!r:.80}.")
        if not isinstance(result.splice, str | None) or not all(isinstance(e, Event) for e in result.events):
            raise InputError(f"{type(env).__name__}.advance: `splice` must be text, and `events` Events.")

        replied, truncated = self.replied | {agent}, bool(result.truncated and not result.done)
        prompts: Mapping[str, Prompt] = {}
        if result.done or truncated:
            waiting = ()
        elif result.splice is not None:
            waiting, prompts = self.waiting, dict(self.view.prompts)
            prompts[agent] = _continued(prompts[agent], reply + result.splice, self.view.splice is not None)
        elif waiting and env.simultaneous:
            prompts = {other: self.view.prompts[other] for other in waiting}
        else:
            waiting = waiting or _due(env, result.state)
            if replied.intersection(waiting):
                replied, turn = frozenset(), turn + 1
            truncated = env.max_turns is not None and turn >= env.max_turns
            prompts = {} if truncated else _prompts(env, result.state, waiting)
        info = {**self.view.info, **numbers_in(result.info)}
        view = replace(
            _view(env, result.state, prompts),
            rewards=_rewards(env, agent, result),
            turn=turn,
            truncated=truncated,
            success=bool(result.success),
            info=info,
            splice=result.splice if prompts else None,
            events=tuple(result.events),
        )
        return TextGame(env, result.state, waiting if prompts else (), view, replied)


@dataclass(frozen=True)
class TextEnvironment:
    """One `TextEnv` serves every episode, since it holds no state of theirs."""

    env: TextEnv[Any]

    @property
    def agents(self) -> list[str]:
        return list(self.env.possible_agents)

    @property
    def roles(self) -> list[str]:
        return list(dict.fromkeys(map(self.env.role, self.env.possible_agents)))

    @property
    def rewards_each_reply(self) -> bool:
        return bool(self.env.metadata.get("rewards_each_reply"))

    def role(self, agent: str) -> str:
        return self.env.role(agent)

    def problem_count(self, split: Split) -> int | None:
        return self.env.problem_count(split)

    async def begin(self, seed: int, split: Split) -> TextGame:
        return await in_thread(TextGame.begin, self.env, seed, split)

    def close(self) -> None:
        self.env.close()


def _due(env: TextEnv[Any], state: Any) -> tuple[str, ...]:
    due = env.due(state)
    agents = (due,) if isinstance(due, str) else tuple(due)
    if not agents or len(set(agents)) < len(agents) or not set(agents) <= set(env.possible_agents):
        raise InputError(
            f"{type(env).__name__}.due gave {list(agents)}. It must name one or more of "
            f"{env.possible_agents}, each once."
        )
    return agents


def _prompts(env: TextEnv[Any], state: Any, waiting: tuple[str, ...]) -> dict[str, Prompt]:
    agents = waiting if env.simultaneous else waiting[:1]
    return {agent: checked_prompt(agent, env.prompt(state, agent)) for agent in agents}


def _view(env: TextEnv[Any], state: Any, prompts: Mapping[str, Prompt]) -> View:
    pauses = {agent: env.pause_at(state, agent) for agent in prompts}
    return View(
        prompts,
        board=None if type(env).draw is TextEnv.draw else str(env.draw(state)),
        pauses={
            agent: (own,) if isinstance(own, str) else tuple(own) for agent, own in pauses.items() if own
        },
        answer=env.reference_answer(state) if prompts else None,
    )


def _continued(prompt: Prompt, text: str, again: bool) -> Prompt:
    """With the reply so far, for whoever plays by text. A model goes on from its own tokens."""
    messages: list[Message] = (
        [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    )
    earlier = messages.pop()["content"] if again else ""
    return [*messages, {"role": "assistant", "content": earlier + text}]


def _rewards(env: TextEnv[Any], actor: str, result: Transition[Any]) -> dict[str, Reward]:
    local = result.local if isinstance(result.local, Mapping) else {actor: result.local}
    if unknown := set(local) - set(env.possible_agents):
        raise InputError(f"A local reward names {sorted(unknown)}; the agents are {env.possible_agents}.")
    team = checked_reward(actor, result.team)
    return {
        agent: Reward(team, checked_reward(agent, local.get(agent, 0.0))) for agent in env.possible_agents
    }
