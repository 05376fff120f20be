"""Chain-of-Agents: a warm start on a team's best episodes, each flattened into one model's reply."""

import random
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from marl_llm.config.recipes import ChainSettings
from marl_llm.env.game import Game
from marl_llm.env.scripts import text_game
from marl_llm.errors import InputError, suggest
from marl_llm.recipes.base import RecipeResult, Step
from marl_llm.recipes.chain_env import Chain, in_tags
from marl_llm.recipes.context import RecipeContext
from marl_llm.recipes.demonstrations import Player, Transcript
from marl_llm.recipes.supervised import Supervised
from marl_llm.runs.folder import RunFolder
from marl_llm.runs.reading import read_metrics
from marl_llm.types import Episode
from marl_llm.utils.seeding import derive_seed


class ChainOfAgents(Supervised):
    """The supervised warm start, on a team's filtered episodes rewritten for the `Chain` environment."""

    def __init__(self, context: RecipeContext, settings: ChainSettings) -> None:
        self._filter = settings
        first = text_game(context.begin(0))
        if not (first and isinstance(first.env, Chain) and context.config.supervised.steps):
            raise InputError(
                "recipes.chain_of_agents needs supervised.steps above 0, and env.id=chain_of_agents with the "
                "team's environment in env.args.team and env.args.args."
            )
        for role in set(settings.reflection_roles).difference(roles := first.env.team.roles):
            raise InputError(
                f"recipes.chain_of_agents.reflection_roles: the team has no '{role}'. {suggest(role, roles)}"
            )
        super().__init__(context)
        team = RunFolder(Path(context.config.supervised.source))
        validated = [row for row in read_metrics(team) if "eval/success_rate" in row] if team.exists else []
        self._team = {
            f"chain_of_agents/team_{name}": row[f"eval/{name}"]
            for row in validated[-1:]
            for name in ("success_rate", "tokens_per_problem")
        }

    def select_transcripts(self, transcripts: Iterable[Transcript]) -> Iterator[Transcript]:
        return (each for each in transcripts for _ in range(copies(each, self._filter)))

    def player(self, transcript: Transcript) -> Player:
        team_player = super().player(transcript)

        def play(game: Game) -> str | None:
            piece = team_player(game)
            chain = text_game(game)
            return in_tags(chain.state, piece) if chain and piece is not None else None

        return play

    def after_publish(self, step: Step, episodes: Sequence[Episode]) -> RecipeResult:
        return RecipeResult(self._team)


def copies(transcript: Transcript, settings: ChainSettings) -> int:
    """Returns how many times `transcript` is imitated: 0 if the filters drop it."""
    calls = [call for reply in transcript.replies for call in reply.calls]
    too_short = len(transcript.replies) + len(calls) < settings.min_steps
    if too_short or not transcript.success or len(set(calls)) < len(calls):
        return 0
    reflections = sum(reply.role in settings.reflection_roles for reply in transcript.replies)
    if settings.reflection_roles and not reflections:
        return int(random.Random(derive_seed(*transcript)).random() < settings.keep_unreflective)
    # A second check means that the first sent the team back, and it then put things right.
    return settings.repeat_corrected if reflections > 1 else 1
