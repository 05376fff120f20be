"""ProgSearch: raises each problem's level until the team fails it, and keeps those that a script solves."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from marl_llm.config.recipes import ProgsearchSettings
from marl_llm.env.levels import levelled_seed
from marl_llm.env.scripts import text_game
from marl_llm.errors import InputError
from marl_llm.recipes.base import Recipe, RecipeResult, Step
from marl_llm.recipes.context import RecipeContext, log
from marl_llm.rollout.runner import RolloutRequest
from marl_llm.runs.folder import RunFolder
from marl_llm.types import Episode
from marl_llm.utils.files import write_atomically

FILE = "hardened.jsonl"
_VERDICTS = ("terminated", "truncated", "crashed")  # the endings that say whether the team can solve it


def harden(
    problems: Sequence[int], levels: int, solves: Callable[[list[int]], Sequence[bool | None]]
) -> list[int]:
    """Returns each problem's seed at the first level that `solves` fails.

    A problem that is solved at every level, or for which `solves` gives None, is dropped.
    """
    failed = []
    for level in range(levels):
        seeds = [levelled_seed(problem, level, levels) for problem in problems]
        outcomes = solves(seeds) if seeds else []
        failed += [seed for seed, solved in zip(seeds, outcomes, strict=True) if solved is False]
        problems = [problem for problem, solved in zip(problems, outcomes, strict=True) if solved]
    return sorted(failed)


class Progsearch(Recipe):
    """Searches for hard problems: to train on every few steps, and to write to a file at the end."""

    def __init__(self, context: RecipeContext, settings: ProgsearchSettings) -> None:
        self._context = context
        self._settings = settings
        self._levels = len(context.levels("recipes.progsearch"))
        context.require_script("recipes.progsearch")
        try:
            self._row(0)
            self._has_rows = True
        except NotImplementedError:
            self._has_rows = False
        if not (self._has_rows or settings.every):
            raise InputError(
                "recipes.progsearch: the environment has no problem_row, so no file can be written. "
                "To train on the hardened problems, set recipes.progsearch.every."
            )
        self.state = []  # the seeds that the last search found

    def select_problems(self, step: Step, request: RolloutRequest) -> RolloutRequest:
        if not self.state:
            return request
        first = step.number * len(request.problems)
        problems = [(index, self.state[(first + index) % len(self.state)]) for index, _ in request.problems]
        return replace(request, problems=problems)

    def after_publish(self, step: Step, episodes: Sequence[Episode]) -> RecipeResult:
        every = self._settings.every
        played = step.number - self._context.config.supervised.steps
        if not every or played < 1 or (played - 1) % every:
            return RecipeResult()
        self.state, tokens = self._search(step, step.number)
        level = {"progsearch/level": fmean(seed % self._levels for seed in self.state)} if self.state else {}
        return RecipeResult({"progsearch/found": len(self.state)} | level, tokens=tokens)

    def on_train_end(self, step: Step, folder: RunFolder) -> None:
        if self._has_rows:
            lines = dict.fromkeys(json.dumps(self._row(seed)) + "\n" for seed in self._search(step, 0)[0])
            path = folder.path / FILE
            write_atomically(path, "".join(lines).encode())
            log.info("%d of %d problems were hardened, in %s", len(lines), self._settings.problems, path)

    def _search(self, step: Step, number: int) -> tuple[list[int], int]:
        """Returns the hardened seeds of the search with this `number`, and the tokens that it sampled."""
        once = self._context.config.eval.model_copy(update={"samples": 1})
        played: list[Episode] = []

        def solves(seeds: list[int]) -> list[bool | None]:
            played.extend(step.play(RolloutRequest.evaluation(seeds, "train", once)))
            ends = [next(iter(episode.trajectories), None) for episode in played[-len(seeds) :]]
            return [end.success if end and end.ending in _VERDICTS else None for end in ends]

        count = self._settings.problems
        problems = self._context.seeds("progsearch", range(number * count, (number + 1) * count))
        hardened = filter(self._context.demonstrate, harden(problems, self._levels, solves))
        kept = [seed for seed in hardened if not self._has_rows or self._row(seed) is not None]
        return kept, sum(episode.sampled_tokens for episode in played)

    def _row(self, seed: int) -> Mapping[str, Any] | None:
        game = text_game(self._context.begin(seed))
        return game.env.problem_row(game.state) if game else None
