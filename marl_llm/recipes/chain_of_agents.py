"""Chain-of-Agents: a warm start on a team's best episodes, each as one reply of one model."""

import random
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pydantic import Field

from marl_llm.config.fields import Count, Section, Share, Text
from marl_llm.env.game import Game
from marl_llm.env.scripts import text_game
from marl_llm.errors import InputError, suggest
from marl_llm.recipes.chain_env import Chain, in_tags
from marl_llm.recipes.supervised import Supervised, Transcript
from marl_llm.runs.folder import RunFolder
from marl_llm.training.demonstrations import Script
from marl_llm.training.recipe import RecipeContext, RecipeResult, Step
from marl_llm.types import Episode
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
