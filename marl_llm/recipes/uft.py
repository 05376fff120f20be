"""UFT (unified fine-tuning): RL from the end of a hint, with a supervised loss on the hint."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from statistics import fmean
from typing import NamedTuple

from marl_llm.config.recipes import UftSettings
from marl_llm.env.replies import opens_thinking
from marl_llm.errors import InputError
from marl_llm.recipes.base import Recipe, RecipeResult, Step, failure_rate
from marl_llm.recipes.context import RecipeContext, log
from marl_llm.recipes.demonstrations import Demonstration, example_of, examples_in
from marl_llm.rollout.runner import RolloutRequest
from marl_llm.rollout.tree import ForcedPrefix
from marl_llm.types import Episode, SftBatch, SftExample
from marl_llm.utils.seeding import derive_seed


class _Hint(NamedTuple):
    """The first part of one problem's demonstration, and its `share` of the whole."""

    prefix: ForcedPrefix
    examples: Sequence[SftExample]
    share: float
    first_prompt: str


def hint_probability(done: int, steps: int, low: float, high: float) -> float:
    """Returns the cosine schedule from `high` to `low` after `done` of `steps`, and 0 beyond them."""
    return low + (high - low) * (1 + math.cos(math.pi * done / steps)) / 2 if done <= steps else 0.0


def allowed_cuts(length: int, most: int) -> list[int]:
    """Returns evenly spaced hint lengths from 0 to `length`, with at `most` that many intervals."""
    count = min(most, length)
    return [round(cut * length / count) for cut in range(count + 1)]


def draw_cut(rng: random.Random, cuts: Sequence[int], probability: float) -> int:
    """Draws one of `cuts` from a binomial distribution with this `probability`."""
    return cuts[sum(rng.random() < probability for _ in cuts[1:])]


class Uft(Recipe):
    """Begins each episode after a random part of its demonstration, which shrinks to nothing over the run."""

    def __init__(self, context: RecipeContext, settings: UftSettings) -> None:
        self._context = context
        self._settings = settings
        self._roles = context.roles("recipes.uft", settings.roles)
        self._hints: dict[int, list[_Hint]] = {}  # of the steps that are being played
        if settings.p_low > settings.p_high:
            raise InputError("recipes.uft.p_low: hints shrink, so it cannot be above p_high.")
        if len(self._ends(context.require_script("recipes.uft"))) <= 2:
            log.warning(
                "recipes.uft: the scripted episode is a single %s, so a hint is all of it or nothing.%s",
                settings.unit,
                " Try recipes.uft.unit=line." if settings.unit == "turn" else "",
            )

    def select_problems(self, step: Step, request: RolloutRequest) -> RolloutRequest:
        hints = {}
        for index, seed in request.problems if self._probability(step) else ():
            if demonstration := self._context.demonstrate(seed):
                rng = random.Random(derive_seed(*request.key, "uft", index))
                hints[index] = self._hint(demonstration, rng, self._probability(step))
        self._hints[step.number] = list(hints.values())
        return replace(request, prefixes={index: hint.prefix for index, hint in hints.items()})

    def extend_batch(self, step: Step, episodes: Sequence[Episode]) -> RecipeResult:
        hints = self._hints.pop(step.number)
        weight = self._settings.weight
        sft = SftBatch([example for hint in hints for example in hint.examples if weight], weight)
        shares = [hint.share for hint in hints] or [0.0]
        metrics = {"uft/probability": self._probability(step), "uft/hinted_share": fmean(shares)}
        first_prompts = [hint.first_prompt for hint in hints if hint.share]
        return RecipeResult(metrics, sft=sft, tokens=sft.tokens, first_prompts=first_prompts)

    def after_update(self, step: Step, episodes: Sequence[Episode]) -> RecipeResult:
        rates = [failure_rate(episode) for episode in episodes if episode.hinted]
        successes = [1 - rate for rate in rates if rate is not None]
        return RecipeResult({"uft/hinted_success_rate": fmean(successes)} if successes else {})

    def _probability(self, step: Step) -> float:
        settings = self._settings
        done = max(step.number - self._context.config.supervised.steps - 1, 0)
        return hint_probability(done, settings.steps, settings.p_low, settings.p_high)

    def _hint(self, replies: Demonstration, rng: random.Random, probability: float) -> _Hint:
        ends = self._ends(replies)
        cut = draw_cut(rng, allowed_cuts(len(ends) - 1, self._settings.cuts), probability)
        whole, begun = ends[cut]
        examples = examples_in(replies[:whole], self._roles)
        if begun:
            client = self._context.clients[replies[whole].role]
            prompt = replies[whole].prompt
            examples.append(example_of(client, prompt, [client.encode_span(begun, "hint")], with_end=False))
        prefix = ForcedPrefix([piece for reply in replies[:whole] for piece in reply.pieces], begun)
        return _Hint(prefix, examples, cut / (len(ends) - 1), replies[0].prompt.text)

    def _ends(self, replies: Demonstration) -> list[tuple[int, str]]:
        """Where a hint may end: after so many whole replies, and this much of the next."""
        if self._settings.unit == "turn":
            starts = [n for n, (a, b) in enumerate(pairwise(replies), 1) if a.turn != b.turn]
            return [(number, "") for number in (0, *starts, len(replies))]
        ends = []
        for number, reply in enumerate(replies):
            trained = reply.role in self._roles
            divisible = len(reply.pieces) == 1 and not opens_thinking(reply.prompt.text)
            lines = reply.pieces[0].splitlines(keepends=True)[:-1] if divisible and trained else []
            ends += [(number, begun) for begun in accumulate(lines, initial="")]
        return [*ends, (len(replies), "")]
