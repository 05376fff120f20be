"""UFT: play begins after a random part of the demonstration, which shrinks to nothing and is imitated."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from statistics import fmean
from typing import NamedTuple

from marl_llm.errors import InputError
from marl_llm.players import Batch
from marl_llm.recipe_settings import UftSettings
from marl_llm.recipes.base import Metrics, Recipe, Workshop, log
from marl_llm.recipes.demonstrations import Demonstration, example_of, examples_in
from marl_llm.rollout.chat import opens_thinking
from marl_llm.rollout.tree import Opening
from marl_llm.seeding import derive_seed
from marl_llm.types import Example, Lesson


class _Hint(NamedTuple):
    opening: Opening
    examples: Sequence[Example]
    share: float


def hint_probability(done: int, steps: int, low: float, high: float) -> float:
    return low + (high - low) * (1 + math.cos(math.pi * done / steps)) / 2 if done <= steps else 0.0


def allowed_cuts(length: int, most: int) -> list[int]:
    count = min(most, length)
    return [round(cut * length / count) for cut in range(count + 1)]


def draw_cut(rng: random.Random, cuts: Sequence[int], probability: float) -> int:
    return cuts[sum(rng.random() < probability for _ in cuts[1:])]


class Uft(Recipe):
    def __init__(self, shop: Workshop, settings: UftSettings) -> None:
        self._shop, self._settings = shop, settings
        self._roles = shop.roles("recipes.uft", settings.roles)
        self._hints: dict[int, list[_Hint]] = {}  # of the steps that are being played
        if settings.p_low > settings.p_high:
            raise InputError("recipes.uft.p_low: hints shrink, so it cannot be above p_high.")
        if len(self._ends(shop.require_script("recipes.uft"))) <= 2:
            log.warning(
                "recipes.uft: the scripted episode is a single %s, so a hint is all of it or nothing.%s",
                settings.unit,
                " Try recipes.uft.unit=line." if settings.unit == "turn" else "",
            )

    def choose(self, step: int, batch: Batch) -> Batch:
        hints = {}
        for index, seed in batch.problems if self._probability(step) else ():
            if demonstration := self._shop.demonstrate(seed):
                rng = random.Random(derive_seed(*batch.key, "uft", index))
                hints[index] = self._hint(demonstration, rng, self._probability(step))
        self._hints[step] = list(hints.values())
        return replace(batch, openings={index: hint.opening for index, hint in hints.items()})

    def extend(self, step: int, lesson: Lesson) -> Metrics:
        hints = self._hints.pop(step)
        if self._settings.weight:
            examples = [example for hint in hints for example in hint.examples]
            lesson.imitation = self._shop.imitation(examples, self._settings.weight)
        shares = [hint.share for hint in hints] or [0.0]
        return {"uft/probability": self._probability(step), "uft/hinted_share": fmean(shares)}

    def _probability(self, step: int) -> float:
        settings = self._settings
        return hint_probability(
            max(self._shop.played_steps(step) - 1, 0), settings.steps, settings.p_low, settings.p_high
        )

    def _hint(self, replies: Demonstration, rng: random.Random, probability: float) -> _Hint:
        ends = self._ends(replies)
        cut = draw_cut(rng, allowed_cuts(len(ends) - 1, self._settings.cuts), probability)
        whole, begun = ends[cut]
        examples = examples_in(replies[:whole], self._roles)
        if begun:
            speaker, prompt = self._shop.speakers[replies[whole].role], replies[whole].prompt
            examples.append(example_of(speaker, prompt, [speaker.given(begun, "hint")], with_end=False))
        self._shop.openings += [replies[0].prompt.text] if cut else []
        opening = Opening([piece for reply in replies[:whole] for piece in reply.pieces], begun)
        return _Hint(opening, examples, cut / (len(ends) - 1))

    def _ends(self, replies: Demonstration) -> list[tuple[int, str]]:
        """Where a hint may end: after so many whole replies, and this much of the next."""
        if self._settings.unit == "turn":
            starts = [n for n, (a, b) in enumerate(pairwise(replies), 1) if a.turn != b.turn]
            return [(number, "") for number in (0, *starts, len(replies))]
        ends = []
        for number, reply in enumerate(replies):
            plain = (
                len(reply.pieces) == 1 and reply.role in self._roles and not opens_thinking(reply.prompt.text)
            )
            lines = reply.pieces[0].splitlines(keepends=True)[:-1] if plain else []
            ends += [(number, begun) for begun in accumulate(lines, initial="")]
        return [*ends, (len(replies), "")]
