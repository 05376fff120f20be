"""Plays a `TextEnv`: whose reply is due, when a turn ends, and each agent's prompt and reward."""

import inspect
from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from marl_llm.env.game import (
    Environment,
    EnvSpec,
    Game,
    NoScript,
    Reply,
    View,
    check_one_rule,
    checked_choices,
    checked_flag,
    checked_format,
    checked_names,
    checked_prompt,
    checked_reward,
    count_problems,
    measure_in,
    no_script,
    numbers_in,
    reply_info,
)
from marl_llm.env.splits import state_digest, with_origin
from marl_llm.env.text_rules import TextRules, Transition
from marl_llm.errors import InputError
from marl_llm.types import Chat, ChatMessage, CheckedPrompt, Event, Format, Reward, Split
from marl_llm.utils.aio import in_thread

Prompts = Mapping[str, CheckedPrompt]
Choices = Mapping[str, Sequence[str]]
Formats = Mapping[str, Format]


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
        if origin:
            return cls(env, state, waiting, replace(view, origin=origin))
        texts = [text for prompt in view.prompts.values() for text in Chat.of(prompt).texts]
        return cls(env, state, waiting, replace(view, first_state=state_digest(state, texts)))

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

    async def step(self, reply: Reply | str | None) -> "TextGame":
        """Applies `reply`. Blocking functions run on a thread, so a hang stops no other episode."""
        if reply is None:
            scripted = await in_thread(self.scripted_reply)
            return replace(self, view=replace(self.view, scripted=scripted))
        text = Reply.of(reply).as_string()
        result = await in_thread(self._advance, text)
        if isinstance(result, TextGame):
            return result
        return await in_thread(self._after, text, await result)

    def _advance(self, reply: str) -> "TextGame | Awaitable[Any]":
        """Returns the next game, or what an async `advance` returned."""
        result = self.env.advance(self.state, self.waiting[0], reply)
        return result if inspect.isawaitable(result) else self._after(reply, result)

    def _after(self, reply: str, result: object) -> "TextGame":
        """Returns the game that follows from `result`, which `advance` gave for `reply`."""
        env = self.env
        transition = _checked_transition(env, result)
        agent, waiting = self.waiting[0], self.waiting[1:]
        turn, replied = self.view.turn, self.replied | {agent}
        truncated = bool(transition.truncated and not transition.done)
        prompts: Prompts = {}
        earlier: View | None = None  # in which the agents that are due were prompted, if not now

        if transition.done or truncated:
            waiting = ()
        elif transition.splice is not None:  # the same reply goes on
            waiting, earlier = self.waiting, self.view
            prompts = {**self.view.prompts, agent: self._prompt_with(reply + transition.splice)}
        elif waiting and env.simultaneous:
            prompts = {other: self.view.prompts[other] for other in waiting}
            earlier = self.view
        else:
            waiting = waiting or _due(env, transition.state)
            if replied.intersection(waiting):
                replied, turn = frozenset(), turn + 1
            truncated = env.max_turns is not None and turn >= env.max_turns
            prompts = {} if truncated else _prompts(env, transition.state, waiting)

        answer = transition.answer
        view = replace(
            _view(env, transition.state, prompts, earlier),
            own_payoffs=isinstance(transition.team, Mapping),
            rewards=_rewards(env, agent, transition),
            turn=turn,
            truncated=truncated,
            success=bool(transition.success),
            info={**self.view.info, **numbers_in(transition.info)},
            splice=transition.splice if prompts else None,
            events=tuple(transition.events),
            team_answer=self.view.team_answer if answer is None else str(answer),
            reply_infos={agent: reply_info(transition.info)},
        )
        return TextGame(env, transition.state, waiting if prompts else (), view, replied)

    def _prompt_with(self, piece: str) -> Chat:
        """Appends a `piece` of the reply to its prompt, for players that read text, not tokens."""
        chat = Chat.of(self.view.prompts[self.waiting[0]])
        messages = list(chat.messages)
        earlier_pieces = "" if self.view.splice is None else messages.pop().text
        return replace(chat, messages=(*messages, ChatMessage("assistant", earlier_pieces + piece)))


class TextEnvironment(Environment):
    """Begins the games of a `TextEnv`. One instance serves all episodes, as it holds no state."""

    def __init__(self, env: TextRules[Any]) -> None:
        name = type(env).__name__
        for method in "choices", "reply_format":
            if not callable(getattr(env, method)):
                fault = f"{name}.{method} hides the method {method}(state, agent)"
                raise InputError(f"{fault}. Rename the attribute.")
        agents = checked_names(f"The possible_agents of {name}", list(env.possible_agents))
        roles = {agent: env.role(agent) for agent in agents}
        checked_names(f"The roles of {name}", list(dict.fromkeys(roles.values())))
        each_reply = bool(env.metadata.get("rewards_each_reply"))
        counts = count_problems(env.problem_count)
        super().__init__(EnvSpec(roles, each_reply, counts, measure=measure_in(env.metadata)))
        self.env = env

    async def begin(self, seed: int, split: Split) -> TextGame:
        return await in_thread(TextGame.begin, self.env, seed, split)

    def close(self) -> None:
        self.env.close()


def text_game(game: Game | None) -> TextGame | None:
    """Returns the `TextGame` behind `game`, or None if it is not a `TextEnv`'s."""
    bare = getattr(game, "inner", game)  # a `GuardedGame` wraps it
    return bare if isinstance(bare, TextGame) else None


def scripted_reply(game: Game) -> str:
    """Returns the environment's scripted reply for the agent that is due."""
    bare = text_game(game)
    if bare is None:
        raise no_script(game.view)
    return bare.scripted_reply()


def _checked_transition(env: TextRules[Any], result: object) -> Transition[Any]:
    method = f"{type(env).__name__}.advance"
    if not isinstance(result, Transition):
        raise InputError(f"{method} must return a Transition, not {result!r:.80}.")
    has_only_events = all(isinstance(event, Event) for event in result.events)
    if not (isinstance(result.splice, str | None) and has_only_events):
        raise InputError(f"{method}: `splice` must be text, and `events` Events.")
    if isinstance(result.success, str):
        raise InputError(f"{method}: `success` must be true or false, not text.")
    for name in "success", "done", "truncated":
        checked_flag(name, getattr(result, name))
    return result


def _due(env: TextRules[Any], state: Any) -> tuple[str, ...]:
    due = env.due(state)
    agents = (due,) if isinstance(due, str) else tuple(due)
    if not agents or len(set(agents)) < len(agents) or not set(agents) <= set(env.possible_agents):
        raise InputError(
            f"{type(env).__name__}.due gave {list(agents)}. It must name one or more of "
            f"{env.possible_agents}, each once."
        )
    return agents


def _prompts(env: TextRules[Any], state: Any, waiting: tuple[str, ...]) -> Prompts:
    agents = waiting if env.simultaneous else waiting[:1]
    return {agent: checked_prompt(agent, env.prompt(state, agent)) for agent in agents}


def _choices(env: TextRules[Any], state: Any, prompts: Prompts) -> Choices:
    listed = {agent: env.choices(state, agent) for agent in prompts}
    return {agent: checked_choices(agent, listed[agent]) for agent in listed if listed[agent] is not None}


def _formats(env: TextRules[Any], state: Any, prompts: Prompts) -> Formats:
    given = {agent: env.reply_format(state, agent) for agent in prompts}
    return {agent: checked_format(agent, given[agent]) for agent in given if given[agent] is not None}


def _view(env: TextRules[Any], state: Any, prompts: Prompts, earlier: View | None = None) -> View:
    """Returns what `state` shows to the agents that get `prompts`, or got them in an `earlier` view."""
    if earlier is None:
        choices, formats = _choices(env, state, prompts), _formats(env, state, prompts)
    else:
        choices = {agent: earlier.choices[agent] for agent in prompts if agent in earlier.choices}
        formats = {agent: earlier.formats[agent] for agent in prompts if agent in earlier.formats}
    pauses = {}
    for agent in prompts:
        strings = env.pause_at(state, agent)
        check_one_rule(agent, agent in choices, agent in formats, bool(strings))
        if strings:
            pauses[agent] = (strings,) if isinstance(strings, str) else tuple(strings)
    has_own_drawing = type(env).draw is not TextRules.draw
    return View(
        prompts,
        choices=choices,
        formats=formats,
        board=str(env.draw(state)) if has_own_drawing else None,
        pauses=pauses,
        answer=env.reference_answer(state) if prompts else None,
    )


def _rewards(env: TextRules[Any], actor: str, transition: Transition[Any]) -> dict[str, Reward]:
    """Returns each agent's reward for a reply of `actor`."""
    agents = env.possible_agents
    team, local = transition.team, transition.local
    if not isinstance(team, Mapping):
        team = dict.fromkeys(agents, team)
    if not isinstance(local, Mapping):
        local = {actor: local}
    for kind, rewards in ("team", team), ("local", local):
        if unknown := set(rewards) - set(agents):
            raise InputError(f"A {kind} reward names {sorted(unknown)}; the agents are {agents}.")
    checked_reward(actor, team.get(actor, 0.0))  # first, so that an error names who replied
    return {
        agent: Reward(
            checked_reward(agent, team.get(agent, 0.0)), checked_reward(agent, local.get(agent, 0.0))
        )
        for agent in agents
    }
