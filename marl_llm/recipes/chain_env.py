"""Wraps any team's environment for a single model, which plays every agent within one reply."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from pydantic import validate_call

from marl_llm.env.game import Game
from marl_llm.env.origin import report_origin
from marl_llm.env.pictures import pictures_in, texts_of
from marl_llm.env.registry import open_environment
from marl_llm.env.replies import without_thinking
from marl_llm.env.scripts import scripted_reply
from marl_llm.env.text_env import TextEnv
from marl_llm.env.text_rules import Transition
from marl_llm.errors import InputError
from marl_llm.problems import Source
from marl_llm.types import Origin, Prompt, Split
from marl_llm.utils.aio import run_sync


class Chain(TextEnv[Game]):
    """A one-agent environment in which each team member's reply stands in a tag of its name.

    The reward is 1 for the team's success.

    Args:
        team: the team's environment, named as in `env.id`.
        args: that environment's arguments.
        observe: when the next agent's prompt is spliced into the reply: `always`, or with `turns` only
            after a turn or a tool call.
        problems: passed on to the team's environment.
    """

    metadata: dict[str, Any] = {**TextEnv.metadata, "name": "chain_of_agents_v0"}  # noqa: RUF012
    possible_agents = ["chain"]  # noqa: RUF012

    @validate_call
    def __init__(
        self,
        *,
        team: str = "plan_path",
        args: dict[str, Any] | None = None,
        observe: Literal["turns", "always"] = "turns",
        problems: Source | None = None,
    ) -> None:
        self._always = observe == "always"
        own = {} if problems is None else {"problems": problems}
        try:
            self.team = open_environment(team, {**(args or {}), **own})
        except InputError as error:
            inner = str(error).replace("env.args", "env.args.args", 1).replace("env.id", "env.args.team", 1)
            raise InputError(inner) from error

    def start(self, seed: int, split: Split) -> Game:
        game = run_sync(self.team.begin(seed, split))
        if game.view.origin:
            report_origin(Origin(*game.view.origin))
        return game

    def prompt(self, state: Game, agent: str) -> Prompt:
        tags = ", ".join(f"<{name}>" for name in self.team.agents)
        texts = _texts_due(state)
        return [
            {"role": "system", "content": f"Play each of {tags}."},
            {"role": "user", "content": "\n".join(texts)},
        ]

    def pause_at(self, state: Game, agent: str) -> Sequence[str]:
        return [f"</{_next_agent(state)}>", *_own_pauses(state)]

    async def advance(self, state: Game, agent: str, reply: str) -> Transition[Game]:
        opening = _opening_tag(state)
        piece = reply if _own_pauses(state) else without_thinking(reply)
        if not (piece.lstrip().startswith(opening) and piece.endswith(tuple(self.pause_at(state, agent)))):
            return Transition(state, truncated=True)
        piece = piece.lstrip().removeprefix(opening) if opening else piece
        game = await state.step(piece.removesuffix(f"</{_next_agent(state)}>"))
        view = game.view
        if not view.prompts:
            ended = Transition(game, float(view.success), done=True, success=view.success)
            return replace(ended, info=view.info, events=view.events, answer=view.team_answer)
        seen = view.splice
        if seen is None and (self._always or view.events or view.turn > state.view.turn):
            seen = _texts_due(game)[-1]
        return Transition(
            game, splice=f"<observation>{seen}</observation>" if seen else "", events=view.events
        )

    def draw(self, state: Game) -> str:
        return state.view.board or ""

    def scripted_reply(self, state: Game, agent: str) -> str:
        return in_tags(state, scripted_reply(state))

    def reference_answer(self, state: Game) -> str | None:
        return state.view.answer

    def problem_count(self, split: Split) -> int | None:
        return self.team.problem_count(split)

    def close(self) -> None:
        self.team.close()


def in_tags(team: Game, piece: str) -> str:
    """Returns a `piece` of the next agent's reply with the tags that the chain writes around it."""
    pauses = _own_pauses(team)
    return (
        _opening_tag(team) + piece + ("" if pauses and piece.endswith(pauses) else f"</{_next_agent(team)}>")
    )


def _texts_due(team: Game) -> list[str]:
    asked = team.view.prompts[_next_agent(team)]
    if any(pictures_in(asked)):
        raise InputError(
            "chain_of_agents: observations become part of a reply, so they cannot hold pictures."
        )
    return texts_of(asked)


def _next_agent(team: Game) -> str:
    return next(iter(team.view.prompts))


def _own_pauses(team: Game) -> tuple[str, ...]:
    return tuple(team.view.pauses.get(_next_agent(team), ()))


def _opening_tag(team: Game) -> str:
    return f"<{_next_agent(team)}>" if team.view.splice is None else ""
