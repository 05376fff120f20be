"""ProgSearch: raises each problem's level until the team fails it, and keeps the solvable ones."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Annotated, Any

from pydantic import Field

from marl_llm.config.fields import Count, Section, Whole
from marl_llm.env.registry import levelled_seed
from marl_llm.env.text_game import text_game
from marl_llm.errors import InputError
from marl_llm.rollout.runner import RolloutRequest
from marl_llm.runs.folder import RunFolder
from marl_llm.training.recipe import Recipe, RecipeContext, RecipeResult, Step
from marl_llm.types import Episode
from marl_llm.utils.files import write_atomically

log = logging.getLogger("marl_llm")
FILE = "hardened.jsonl"
_VERDICTS = ("terminated", "truncated", "crashed")  # the endings that say whether the team can
_Solves = Callable[[list[int]], Sequence[bool | None]]  # for each seed; None if it cannot be told


class ProgsearchSettings(Section):
    """`recipes.progsearch`."""

    problems: Annotated[Count, Field(le=100_000)] = 64
    every: Whole = 0


class Progsearch(Recipe):
    """Searches for hard problems: to train on every few steps, and to write to a file at the end.

    Its state is the seeds that the last search found.
    """

    Settings = ProgsearchSettings

    def __init__(self, context: RecipeContext, settings: ProgsearchSettings) -> None:
        super().__init__(context, settings)
        self.chooses_problems = settings.every > 0
        self._levels = len(context.levels("recipes.progsearch"))
        context.require_script("recipes.progsearch")
        try:
            self._row(0)
            self._has_rows = True
        except NotImplementedError:
            self._has_rows = False
        if not (self._has_rows or settings.every):
            raise InputError(
                "recipes.progsearch: the environment has no problem_row, so no file can be "
                "written. To train on the hardened problems, set recipes.progsearch.every."
            )
        self.state = []

    @property
    def changes_problems(self) -> bool:
        return self.chooses_problems

    def select_problems(self, step: Step, request: RolloutRequest) -> RolloutRequest:
        hard = self.state
        if not hard:
            return request
        first = step.number * len(request.problems)
        problems = [(index, hard[(first + index) % len(hard)]) for index, _ in request.problems]
        return replace(request, problems=problems)

    def after_publish(self, step: Step, episodes: Sequence[Episode]) -> RecipeResult:
        every = self.settings.every
        rl_step = step.number - self.context.config.supervised.steps
        is_due = every > 0 and rl_step >= 1 and (rl_step - 1) % every == 0
        if not is_due:
            return RecipeResult()
        self.state, tokens = self._search(step, step.number)
        metrics: dict[str, float] = {"progsearch/found": len(self.state)}
        if self.state:
            metrics["progsearch/level"] = fmean(seed % self._levels for seed in self.state)
        return RecipeResult(metrics, tokens=tokens)

    def on_train_end(self, step: Step, folder: RunFolder) -> None:
        if not self._has_rows:
            return
        seeds, _ = self._search(step, 0)
        lines = dict.fromkeys(json.dumps(self._row(seed)) + "\n" for seed in seeds)
        path = folder.path / FILE
        write_atomically(path, "".join(lines).encode())
        log.info("%d of %d problems were hardened, in %s", len(lines), self.settings.problems, path)

    def _search(self, step: Step, number: int) -> tuple[list[int], int]:
        """Returns the seeds that the search with this `number` hardened, and its sampled tokens."""
        once = self.context.config.eval.model_copy(update={"samples": 1})
        played: list[Episode] = []

        def solves(seeds: list[int]) -> list[bool | None]:
            episodes = step.play(RolloutRequest.evaluation(seeds, "train", once))
            played.extend(episodes)
            return [_verdict(episode) for episode in episodes]

        count = self.settings.problems
        problems = self.context.seeds("progsearch", range(number * count, (number + 1) * count))
        hardened = harden(problems, self._levels, solves)
        kept = [seed for seed in hardened if self.context.demonstrate(seed)]
        if self._has_rows:
            kept = [seed for seed in kept if self._row(seed) is not None]
        return kept, sum(episode.sampled_tokens for episode in played)

    def _row(self, seed: int) -> Mapping[str, Any] | None:
        game = text_game(self.context.begin(seed))
        return game.env.problem_row(game.state) if game else None


def harden(problems: Sequence[int], levels: int, solves: _Solves) -> list[int]:
    """Returns each problem's seed at the first level that `solves` fails.

    A problem that is solved at every level, or for which `solves` gives None, is dropped.
    """
    failed = []
    for level in range(levels):
        if not problems:
            break
        seeds = [levelled_seed(problem, level, levels) for problem in problems]
        verdicts = solves(seeds)
        failed += [seed for seed, solved in zip(seeds, verdicts, strict=True) if solved is False]
        problems = [problem for problem, solved in zip(problems, verdicts, strict=True) if solved]
    return sorted(failed)


def _verdict(episode: Episode) -> bool | None:
    """Whether the team solved `episode`; None if its play does not tell."""
    play = next(iter(episode.trajectories), None)
    return play.success if play and play.ending in _VERDICTS else None
