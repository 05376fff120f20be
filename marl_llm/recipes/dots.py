"""DOTS (difficulty-targeted online data selection), with rollout replay."""

import math
import random
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from scipy.special import log_softmax, softmax

from marl_llm.algorithms import choose_algorithm
from marl_llm.config.recipes import DotsSettings
from marl_llm.errors import InputError
from marl_llm.recipes.base import Recipe, RecipeResult, Step, failure_rate
from marl_llm.recipes.context import RecipeContext
from marl_llm.rollout.runner import RolloutRequest
from marl_llm.types import Candidate, Completion, Decision, Episode, Move, SftExample, Span
from marl_llm.utils.seeding import derive_seed

_STORED_FIELDS = ("agent", "role", "policy", "turn", "prompt_ids", "temperature")  # of a buffered decision


def predicted_difficulty(similarity: np.ndarray, measured: Sequence[float]) -> np.ndarray:
    """Averages the `measured` failure rates, weighted by `similarity`: [problems, reference problems]."""
    return softmax(similarity, axis=-1) @ np.array(measured)


def log_chances(difficulty: np.ndarray, target: float, temperature: float) -> np.ndarray:
    """Returns each problem's log-probability of being drawn, highest for a difficulty at `target`."""
    return log_softmax(-np.abs(difficulty - target) / temperature)


class Dots(Recipe):
    """Trains on problems of predicted middling difficulty, and fills each batch with recent rollouts."""

    def __init__(self, context: RecipeContext, settings: DotsSettings) -> None:
        self._context = context
        self._settings = settings
        config = context.config
        self._roles = context.roles("recipes.dots", settings.roles)
        self._size = config.train.episodes_per_step
        self._replays = self._size - math.ceil(settings.fresh * self._size)
        if self._replays and choose_algorithm(config.algorithm).critic:
            raise InputError(
                f"recipes.dots: {config.algorithm.name}'s advantages come from a critic that moves on, so "
                "they cannot be replayed. Set recipes.dots.fresh=1."
            )
        if self._replays > settings.capacity or self._size > settings.pool:
            raise InputError("recipes.dots: capacity and pool must each hold a step's problems. Raise them.")
        self.state = {"reference": [], "buffer": []}
        self._uniform: set[int] = set()  # the steps in play whose problems were not chosen

    def select_problems(self, step: Step, request: RolloutRequest) -> RolloutRequest:
        settings = self._settings
        fresh = request.problems[: self._size - self._replays * (len(self.state["buffer"]) >= self._replays)]
        if not (fresh and self.state["reference"] and (step.number - 1) % settings.every):
            self._uniform.add(step.number)
            return replace(request, problems=fresh)
        first = step.number * settings.pool
        pool = self._context.seeds("dots", range(first, first + settings.pool))
        chances = log_chances(self._predict(step, pool), settings.target, settings.temperature)
        # Gumbel noise makes the top few a draw without replacement.
        noise = np.random.default_rng(derive_seed(*request.key, "dots")).gumbel(size=len(pool))
        chosen = np.argsort(-(chances + noise))[: len(fresh)]
        return replace(request, problems=[(index, pool[place]) for index, place in enumerate(chosen)])

    def extend_batch(self, step: Step, episodes: Sequence[Episode]) -> RecipeResult:
        buffer = self.state["buffer"]
        rng = random.Random(derive_seed(self._context.config.seed, step.number, "replay"))
        drawn = rng.sample(buffer, min(self._size - len(episodes), len(buffer)))
        replayed = [move for problem in drawn for decision in problem for move in _moves(decision)]
        return RecipeResult({"dots/replayed": len(drawn)}, replayed=replayed)

    def after_publish(self, step: Step, episodes: Sequence[Episode]) -> RecipeResult:
        rates = [[each.seed, rate] for each in episodes if (rate := failure_rate(each)) is not None]
        # Within a level, no problem is preferred.
        unbiased = step.number in self._uniform or self._context.config.env.levels
        reference = self.state["reference"] + (rates if unbiased else [])
        self._uniform.discard(step.number)
        kept = [stored for episode in episodes if self._replays and (stored := self._stored(episode))]
        self.state = {
            "reference": reference[-self._settings.reference :],
            "buffer": (self.state["buffer"] + kept)[-self._settings.capacity :],
        }
        metrics = {"dots/failure_rate": float(np.mean([rate for _, rate in rates]))} if rates else {}
        return RecipeResult(metrics)

    def _predict(self, step: Step, pool: list[int]) -> np.ndarray:
        """Returns the predicted failure rate of each seed in `pool`, from its level or its prompt."""
        seeds, measured = zip(*self.state["reference"], strict=True)
        if levels := len(self._context.config.env.levels):
            alike = np.equal.outer(np.array(pool) % levels, np.array(seeds) % levels)
            # A level with no measurement counts as on target, so that it gets one.
            means = predicted_difficulty(np.where(alike, 0.0, -1e9), measured)
            return np.where(alike.any(-1), means, self._settings.target)
        states = step.learners.embed([self._first_prompt(seed) for seed in (*pool, *seeds)])
        states = (states - states.mean(0)) / (states.std(0) + 1e-6)  # raw, all prompts look alike
        similarity = states[: len(pool)] @ states[len(pool) :].T / math.sqrt(states.shape[1])
        return predicted_difficulty(similarity, measured)

    def _first_prompt(self, seed: int) -> SftExample:
        """Returns the problem's first prompt as one trained policy's model reads it, whoever it is for."""
        client = self._context.clients[min(self._roles)]
        game = self._context.begin(seed)
        prompt = next(iter(game.view.prompts.values()), "?") if game else "?"
        ids = client.encode(prompt).ids[-client.context :]
        return SftExample(client.policy, (*ids, 0), (len(ids),))

    def _stored(self, episode: Episode) -> list[dict[str, Any]]:
        """Returns the decisions of `episode` as plain data for the buffer; none if all advantages are 0."""
        decisions = [decision for decision in episode.played() if decision.role in self._roles]
        if self._replays and any(each.pictures for each in decisions):
            raise InputError("recipes.dots: its buffer keeps no pictures. Set recipes.dots.fresh=1.")
        if not any(np.any(reply.advantage or 0) for each in decisions for reply in each.candidates):
            return []
        return [
            {name: getattr(each, name) for name in _STORED_FIELDS}
            | {"replies": [[asdict(r.completion), r.advantage, r.weight] for r in each.candidates]}
            for each in decisions
        ]


def _moves(stored: dict[str, Any]) -> list[Move]:
    """Rebuilds the moves of a decision in the replay buffer."""
    who = stored["agent"], stored["role"], stored["policy"], stored["turn"]
    decision = Decision(*who, "", tuple(stored["prompt_ids"]), stored["temperature"], None)
    for written, advantage, weight in stored["replies"]:
        parts = {"token_ids": tuple(written["token_ids"]), "spans": tuple(Span(*s) for s in written["spans"])}
        decision.candidates.append(Candidate(Completion(**written | parts), {}, None, advantage, weight))
    return [Move(decision, candidate) for candidate in decision.candidates]
