"""UFT (unified fine-tuning): RL from the end of a hint, with a supervised loss on the hint."""

import logging
import math
import random
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from statistics import fmean
from typing import Literal, NamedTuple

from marl_llm.config.fields import Count, Share, Weight
from marl_llm.env.game import opens_thinking
from marl_llm.errors import InputError
from marl_llm.recipes import SettingsWithRoles, failure_rate
from marl_llm.rollout.runner import RolloutRequest
from marl_llm.rollout.tree import ForcedPrefix
from marl_llm.training.recipe import (
    Demonstration,
    Recipe,
    RecipeContext,
    RecipeResult,
    Step,
    example_of,
    examples_in,
)
from marl_llm.types import Episode, SftBatch, SftExample
from marl_llm.utils.seeding import derive_seed

log = logging.getLogger("marl_llm")


class UftSettings(SettingsWithRoles):
    """`recipes.uft`."""

    steps: Count = 60
    p_high: Share = 0.95
    p_low: Share = 0.05
    cuts: Count = 5
    unit: Literal["turn", "line"] = "turn"
    weight: Weight = 0.001


class _Hint(NamedTuple):
    """The first part of one problem's demonstration, and its `share` of the whole."""

    prefix: ForcedPrefix
    examples: Sequence[SftExample]
    share: float
    first_prompt: str


class Uft(Recipe):
    """Begins each episode after a random part of its demonstration, which shrinks over the run."""

    Settings = UftSettings

    def __init__(self, context: RecipeContext, settings: UftSettings) -> None:
        super().__init__(context, settings)
        self._roles = context.roles("recipes.uft", settings.roles)
        self._hints: dict[int, list[_Hint]] = {}  # by step, while it is played
        if settings.p_low > settings.p_high:
            raise InputError("recipes.uft.p_low: hints shrink, so it cannot be above p_high.")
        if len(self._ends(context.require_script("recipes.uft"))) <= 2:
            log.warning(
                "recipes.uft: the scripted episode is a single %s, so a hint is all of it or nothing.%s",
                settings.unit,
                " Try recipes.uft.unit=line." if settings.unit == "turn" else "",
            )

    def select_problems(self, step: Step, request: RolloutRequest) -> RolloutRequest:
        probability = self._probability(step)
        hints = {}
        for index, seed in request.problems:
            demonstration = self.context.demonstrate(seed) if probability else None
            if demonstration:
                rng = random.Random(derive_seed(*request.key, "uft", index))
                hints[index] = self._hint(demonstration, rng, probability)
        self._hints[step.number] = list(hints.values())
        return replace(request, prefixes={index: hint.prefix for index, hint in hints.items()})

    def extend_batch(self, step: Step, episodes: Sequence[Episode]) -> RecipeResult:
        hints = self._hints.pop(step.number)
        weight = self.settings.weight
        examples = [example for hint in hints for example in hint.examples]
        sft = SftBatch(examples if weight else [], weight)
        metrics = {
            "uft/probability": self._probability(step),
            "uft/hinted_share": fmean(hint.share for hint in hints) if hints else 0.0,
        }
        first_prompts = [hint.first_prompt for hint in hints if hint.share]
        return RecipeResult(metrics, sft=sft, tokens=sft.tokens, first_prompts=first_prompts)

    def after_update(self, step: Step, episodes: Sequence[Episode]) -> RecipeResult:
        rates = [failure_rate(episode) for episode in episodes if episode.hinted]
        successes = [1 - rate for rate in rates if rate is not None]
        return RecipeResult({"uft/hinted_success_rate": fmean(successes)} if successes else {})

    def _probability(self, step: Step) -> float:
        settings = self.settings
        done = max(step.number - self.context.config.supervised.steps - 1, 0)
        return hint_probability(done, settings.steps, settings.p_low, settings.p_high)

    def _hint(self, replies: Demonstration, rng: random.Random, probability: float) -> _Hint:
        ends = self._ends(replies)
        length = len(ends) - 1
        cut = draw_cut(rng, allowed_cuts(length, self.settings.cuts), probability)
        whole, begun = ends[cut]
        examples = examples_in(replies[:whole], self._roles)
        if begun:
            client = self.context.clients[replies[whole].role]
            parts = [client.encode_span(begun, "hint")]
            examples.append(example_of(client, replies[whole].prompt, parts, with_end=False))
        prefix = ForcedPrefix([piece for reply in replies[:whole] for piece in reply.pieces], begun)
        return _Hint(prefix, examples, cut / length, replies[0].prompt.text)

    def _ends(self, replies: Demonstration) -> list[tuple[int, str]]:
        """Returns where a hint may end: after so many whole replies, and this text of the next."""
        ends = []
        for number, reply in enumerate(replies):
            begins_turn = number == 0 or reply.turn != replies[number - 1].turn
            if begins_turn or self.settings.unit == "line":
                ends.append((number, ""))
            is_plain = len(reply.pieces) == 1 and not opens_thinking(reply.prompt.text)
            if self.settings.unit == "line" and is_plain and reply.role in self._roles:
                lines = reply.pieces[0].splitlines(keepends=True)
                ends += [(number, begun) for begun in accumulate(lines[:-1])]
        return [*ends, (len(replies), "")]


def hint_probability(done: int, steps: int, low: float, high: float) -> float:
    """Returns the cosine schedule from `high` to `low` after `done` of `steps`, and then 0."""
    if done > steps:
        return 0.0
    return low + (high - low) * (1 + math.cos(math.pi * done / steps)) / 2


def allowed_cuts(length: int, most: int) -> list[int]:
    """Returns evenly spaced hint lengths from 0 to `length`, with at `most` that many intervals."""
    count = min(most, length)
    return [round(cut * length / count) for cut in range(count + 1)]


def draw_cut(rng: random.Random, cuts: Sequence[int], probability: float) -> int:
    """Draws one of `cuts` from a binomial distribution with this `probability`."""
    trials = [rng.random() < probability for _ in cuts[1:]]
    return cuts[trials.count(True)]
