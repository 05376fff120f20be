"""Plays a `TextEnv`: whose reply is due, when a turn ends, and each agent's prompt and reward."""

import inspect
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from marl_llm.env.game import (
    Environment,
    NoScript,
    View,
    checked_choices,
    checked_flag,
    checked_names,
    checked_prompt,
    checked_reward,
    numbers_in,
    reply_info,
)
from marl_llm.env.origin import with_origin
from marl_llm.env.pictures import texts_of
from marl_llm.env.splits import state_digest
from marl_llm.env.text_rules import TextRules, Transition
from marl_llm.errors import InputError
from marl_llm.types import Event, Message, Prompt, Reward, Split
from marl_llm.utils.aio import in_thread


@dataclass(frozen=True)
class TextGame:
    """A state of a `TextEnv`, and whose reply it waits for."""

    env: TextRules[Any]
    state: Any
    waiting: tuple[str, ...]  # due, and yet to reply
    view: View
    replied: frozenset[str] = frozenset()  # in this turn, which ends when one of them is due again

    @classmethod
    def begin(cls, env: TextRules[Any], seed: int, split: Split) -> "TextGame":
        state, origin = with_origin(lambda: env.start(seed, split))
        waiting = _due(env, state)
        view = _view(env, state, _prompts(env, state, waiting))
        texts = [text for prompt in view.prompts.values() for text in texts_of(prompt)]
        first_state = None if origin else state_digest(state, texts)
        return cls(env, state, waiting, replace(view, origin=origin, first_state=first_state))

    def scripted_reply(self) -> str:
        """Returns the environment's own reply for the agent that is due, or raises NoScript."""
        agent = self.waiting[0]
        try:
            return self.env.scripted_reply(self.state, agent)
        except NotImplementedError as error:
            raise NoScript(
                f"Nobody plays '{agent}': {type(self.env).__name__} has no scripted_reply."
            ) from error
        except InputError as error:
            raise NoScript(str(error)) from error

    async def step(self, reply: str | None) -> "TextGame":
        """Applies `reply`. Blocking functions run on a thread, so a hang stops no other episode."""
        if reply is None:
            return replace(self, view=replace(self.view, scripted=await in_thread(self.scripted_reply)))
        result = await in_thread(self._advance, reply)
        return result if isinstance(result, TextGame) else await in_thread(self._after, reply, await result)

    def _advance(self, reply: str) -> "TextGame | Awaitable[Any]":
        result = self.env.advance(self.state, self.waiting[0], reply)
        return result if inspect.isawaitable(result) else self._after(reply, result)

    def _after(self, reply: str, result: object) -> "TextGame":
        env = self.env
        agent = self.waiting[0]
        waiting = self.waiting[1:]
        turn = self.view.turn
        if not isinstance(result, Transition):
            raise InputError(f"{type(env).__name__}.advance must return a Transition, not {result!r:.80}.")
        if not isinstance(result.splice, str | None) or not all(isinstance(e, Event) for e in result.events):
            raise InputError(f"{type(env).__name__}.advance: `splice` must be text, and `events` Events.")
        if isinstance(result.success, str):
            raise InputError(f"{type(env).__name__}.advance: `success` must be true or false, not text.")
        for name in "success", "done", "truncated":
            checked_flag(name, getattr(result, name))

        replied = self.replied | {agent}
        truncated = bool(result.truncated and not result.done)
        prompts: Mapping[str, Prompt] = {}
        choices = None  # those of agents that were prompted from an earlier state
        if result.done or truncated:
            waiting = ()
        elif result.splice is not None:
            waiting, choices = self.waiting, self.view.choices
            prompts = dict(self.view.prompts)
            prompts[agent] = _continued(prompts[agent], reply + result.splice, self.view.splice is not None)
        elif waiting and env.simultaneous:
            prompts = {other: self.view.prompts[other] for other in waiting}
            choices = {other: own for other, own in self.view.choices.items() if other in waiting}
        else:
            waiting = waiting or _due(env, result.state)
            if replied.intersection(waiting):
                replied, turn = frozenset(), turn + 1
            truncated = env.max_turns is not None and turn >= env.max_turns
            prompts = {} if truncated else _prompts(env, result.state, waiting)
        view = replace(
            _view(env, result.state, prompts, choices),
            own_payoffs=isinstance(result.team, Mapping),
            rewards=_rewards(env, agent, result),
            turn=turn,
            truncated=truncated,
            success=bool(result.success),
            info={**self.view.info, **numbers_in(result.info)},
            splice=result.splice if prompts else None,
            events=tuple(result.events),
            team_answer=self.view.team_answer if result.answer is None else str(result.answer),
            reply_infos={agent: reply_info(result.info)},
        )
        return TextGame(env, result.state, waiting if prompts else (), view, replied)


class TextEnvironment(Environment):
    """Starts the games of a `TextEnv`. One instance serves every episode, since it holds no state."""

    def __init__(self, env: TextRules[Any]) -> None:
        each_reply = bool(env.metadata.get("rewards_each_reply"))
        agents = checked_names(f"The possible_agents of {type(env).__name__}", list(env.possible_agents))
        checked_names(f"The roles of {type(env).__name__}", list(dict.fromkeys(map(env.role, agents))))
        super().__init__(agents, each_reply, env.role, env.problem_count)
        self.env = env

    async def begin(self, seed: int, split: Split) -> TextGame:
        return await in_thread(TextGame.begin, self.env, seed, split)

    def close(self) -> None:
        self.env.close()


def _due(env: TextRules[Any], state: Any) -> tuple[str, ...]:
    due = env.due(state)
    agents = (due,) if isinstance(due, str) else tuple(due)
    if not agents or len(set(agents)) < len(agents) or not set(agents) <= set(env.possible_agents):
        raise InputError(
            f"{type(env).__name__}.due gave {list(agents)}. It must name one or more of "
            f"{env.possible_agents}, each once."
        )
    return agents


def _prompts(env: TextRules[Any], state: Any, waiting: tuple[str, ...]) -> dict[str, Prompt]:
    agents = waiting if env.simultaneous else waiting[:1]
    return {agent: checked_prompt(agent, env.prompt(state, agent)) for agent in agents}


def _view(env: TextRules[Any], state: Any, prompts: Mapping[str, Prompt], choices: Any = None) -> View:
    pauses = {agent: env.pause_at(state, agent) for agent in prompts}
    if choices is None:
        # An environment from before this method may have data of that name.
        listed = {agent: env.choices(state, agent) for agent in prompts} if _lists_choices(env) else {}
        choices = {agent: checked_choices(agent, own) for agent, own in listed.items() if own is not None}
    for agent in filter(pauses.get, choices):
        raise InputError(f"'{agent}' has both choices and pause_at strings. A reply can have only one.")
    return View(
        prompts,
        choices=choices,
        board=None if type(env).draw is TextRules.draw else str(env.draw(state)),
        pauses={
            agent: (own,) if isinstance(own, str) else tuple(own) for agent, own in pauses.items() if own
        },
        answer=env.reference_answer(state) if prompts else None,
    )


def _lists_choices(env: TextRules[Any]) -> bool:
    return callable(env.choices) and len(inspect.signature(env.choices).parameters) == 2


def _continued(prompt: Prompt, text: str, again: bool) -> Prompt:
    """Appends the reply so far to `prompt`, for players that read text. A model keeps its own tokens."""
    messages: list[Message] = (
        [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    )
    earlier = messages.pop()["content"] if again else ""
    return [*messages, {"role": "assistant", "content": earlier + text}]


def _rewards(env: TextRules[Any], actor: str, result: Transition[Any]) -> dict[str, Reward]:
    local = result.local if isinstance(result.local, Mapping) else {actor: result.local}
    team = (
        result.team if isinstance(result.team, Mapping) else dict.fromkeys(env.possible_agents, result.team)
    )
    for kind, rewards in ("team", team), ("local", local):
        if unknown := set(rewards) - set(env.possible_agents):
            raise InputError(
                f"A {kind} reward names {sorted(unknown)}; the agents are {env.possible_agents}."
            )
    checked_reward(actor, team.get(actor, 0.0))  # a fault is named for the agent that replied
    return {
        agent: Reward(*(checked_reward(agent, own.get(agent, 0.0)) for own in (team, local)))
        for agent in env.possible_agents
    }
