"""Chain-of-Agents: a warm start on a team's best episodes, each as one reply of one model.

`ChainOfAgents` is the recipe, and `Chain` the environment in which one model plays the whole team.
"""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, validate_call

from marl_llm.config.fields import Count, Section, Share, Text
from marl_llm.env.game import Game, without_thinking
from marl_llm.env.registry import open_environment
from marl_llm.env.splits import report_origin
from marl_llm.env.text_env import TextEnv
from marl_llm.env.text_game import scripted_reply, text_game
from marl_llm.env.text_rules import Transition
from marl_llm.errors import InputError, suggest
from marl_llm.problems import Source
from marl_llm.recipes.supervised import Supervised, Transcript
from marl_llm.runs.folder import RunFolder
from marl_llm.training.recipe import RecipeContext, RecipeResult, Script, Step
from marl_llm.types import Chat, Episode, Origin, Prompt, Split
from marl_llm.utils.aio import run_sync
from marl_llm.utils.seeding import derive_seed


class ChainSettings(Section):
    """`recipes.chain_of_agents`: which of a team's episodes are imitated, and how often."""

    min_steps: Count = 5
    reflection_roles: list[Text] = Field(default=[])
    keep_unreflective: Share = 0.5
    repeat_corrected: Count = 2


class ChainOfAgents(Supervised):
    """The warm start, on a team's filtered episodes rewritten for the `Chain` environment."""

    Settings = ChainSettings

    def __init__(self, context: RecipeContext, settings: ChainSettings) -> None:
        supervised = context.config.supervised
        game = text_game(context.begin(0))
        if not (game and isinstance(game.env, Chain) and supervised.steps):
            raise InputError(
                "recipes.chain_of_agents needs supervised.steps above 0, and "
                "env.id=chain_of_agents with the team's environment in env.args.team and "
                "env.args.args."
            )
        roles = game.env.team.roles
        for role in settings.reflection_roles:
            if role not in roles:
                key = "recipes.chain_of_agents.reflection_roles"
                raise InputError(f"{key}: the team has no '{role}'. {suggest(role, roles)}")
        self._filters = settings
        super().__init__(context, supervised)
        self._team_metrics = _team_metrics(RunFolder(Path(supervised.source)))

    def select_transcripts(self, transcripts: Iterable[Transcript]) -> Iterator[Transcript]:
        for transcript in transcripts:
            yield from [transcript] * copies(transcript, self._filters)

    def script(self, transcript: Transcript) -> Script:
        team_script = super().script(transcript)

        def chain_script(game: Game) -> str | None:
            piece = team_script(game)
            chain = text_game(game)
            return in_tags(chain.state, piece) if chain and piece is not None else None

        return chain_script

    def after_publish(self, step: Step, episodes: Sequence[Episode]) -> RecipeResult:
        return RecipeResult(self._team_metrics)


def copies(transcript: Transcript, settings: ChainSettings) -> int:
    """Returns how many times `transcript` is imitated: 0 if the filters drop it."""
    calls = [call for reply in transcript.replies for call in reply.calls]
    is_too_short = len(transcript.replies) + len(calls) < settings.min_steps
    repeats_a_call = len(set(calls)) < len(calls)
    if is_too_short or repeats_a_call or not transcript.success:
        return 0
    reflections = [reply for reply in transcript.replies if reply.role in settings.reflection_roles]
    if settings.reflection_roles and not reflections:
        is_kept = random.Random(derive_seed(*transcript)).random() < settings.keep_unreflective
        return 1 if is_kept else 0
    # A second check means that the first sent the team back, and it then put things right.
    return settings.repeat_corrected if len(reflections) > 1 else 1


def _team_metrics(team: RunFolder) -> dict[str, float]:
    """Returns the last validation of the `team` that is imitated, to compare the chain with."""
    from marl_llm.runs.reading import read_metrics

    rows = read_metrics(team) if team.exists else []
    validations = [row for row in rows if "eval/success_rate" in row]
    if not validations:
        return {}
    names = ("success_rate", "tokens_per_problem")
    return {f"chain_of_agents/team_{name}": validations[-1][f"eval/{name}"] for name in names}


class Chain(TextEnv[Game]):
    """A one-agent environment in which each team member's reply stands in a tag of its name.

    The reward is 1 for the team's success.

    Args:
        team: the team's environment, named as in `env.id`.
        args: that environment's arguments.
        observe: when the next agent's prompt is spliced into the reply: `always`, or with `turns`
            only after a turn or a tool call.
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
        team_args = dict(args or {})
        if problems is not None:
            team_args["problems"] = problems
        try:
            self.team = open_environment(team, team_args)
        except InputError as error:
            message = str(error).replace("env.args", "env.args.args", 1)
            raise InputError(message.replace("env.id", "env.args.team", 1)) from error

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
        return [f"</{_next_agent(state)}>", *_team_pauses(state)]

    async def advance(self, state: Game, agent: str, reply: str) -> Transition[Game]:
        opening = _opening_tag(state)
        piece = reply if _team_pauses(state) else without_thinking(reply)
        ends_well = piece.endswith(tuple(self.pause_at(state, agent)))
        if not (ends_well and piece.lstrip().startswith(opening)):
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
        splice = f"<observation>{seen}</observation>" if seen else ""
        return Transition(game, splice=splice, events=view.events)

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
    """Returns a `piece` of the next agent's reply, in the tags that the chain writes around it."""
    is_paused = piece.endswith(_team_pauses(team))
    closing = "" if is_paused else f"</{_next_agent(team)}>"
    return _opening_tag(team) + piece + closing


def _texts_due(team: Game) -> list[str]:
    """Returns the text of each message in the next agent's prompt."""
    asked = Chat.of(team.view.prompts[_next_agent(team)])
    if asked.pictures:
        raise InputError(
            "chain_of_agents: observations become part of a reply, so they cannot hold pictures."
        )
    return asked.texts


def _next_agent(team: Game) -> str:
    return next(iter(team.view.prompts))


def _team_pauses(team: Game) -> tuple[str, ...]:
    return tuple(team.view.pauses.get(_next_agent(team), ()))


def _opening_tag(team: Game) -> str:
    return f"<{_next_agent(team)}>" if team.view.splice is None else ""
