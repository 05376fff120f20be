"""DOTS (difficulty-targeted online data selection), with rollout replay."""

import base64
import json
import math
import random
import zlib
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from marl_llm.config.fields import BatchSize, Count, Share
from marl_llm.errors import InputError
from marl_llm.methods import choose_algorithm
from marl_llm.recipes import SettingsWithRoles, SoftmaxTemperature, failure_rate
from marl_llm.rollout.runner import RolloutRequest
from marl_llm.training.recipe import Recipe, RecipeContext, RecipeResult, Step
from marl_llm.types import Candidate, Completion, Decision, Episode, Move, SftExample, Span
from marl_llm.utils.seeding import derive_seed

_STORED_FIELDS = ("agent", "role", "policy", "turn", "prompt_ids", "temperature")  # of a decision
_NO_REPLAY = "Set recipes.dots.fresh=1."


class DotsSettings(SettingsWithRoles):
    """`recipes.dots`."""

    target: Share = 0.5
    temperature: SoftmaxTemperature = 0.001
    pool: Annotated[Count, Field(le=100_000)] = 64
    reference: BatchSize = 32
    every: Annotated[Count, Field(ge=2)] = 2
    fresh: Annotated[Share, Field(gt=0)] = 0.5
    capacity: Count = 32


class Dots(Recipe):
    """Trains on problems of predicted middling difficulty, and fills batches with recent rollouts.

    Its state has `reference`, the seed and failure rate of recent problems, and `buffer`, the
    decisions of recent problems that had a signal.
    """

    Settings = DotsSettings
    chooses_problems = True

    def __init__(self, context: RecipeContext, settings: DotsSettings) -> None:
        super().__init__(context, settings)
        config = context.config
        self._roles = context.roles("recipes.dots", settings.roles)
        self._batch_size = config.train.episodes_per_step
        self._replays = self._batch_size - math.ceil(settings.fresh * self._batch_size)
        if self._replays and choose_algorithm(config.algorithm).critic:
            raise InputError(
                f"recipes.dots: {config.algorithm.name}'s advantages come from a critic that moves "
                f"on, so they cannot be replayed. {_NO_REPLAY}"
            )
        if self._replays > settings.capacity or self._batch_size > settings.pool:
            raise InputError("recipes.dots: capacity and pool must each hold a step's problems. Raise them.")
        self.state = {"reference": [], "buffer": []}
        self._unchosen_steps: set[int] = set()  # those in play whose problems are a fair sample

    def select_problems(self, step: Step, request: RolloutRequest) -> RolloutRequest:
        settings = self.settings
        replays = self._replays if len(self.state["buffer"]) >= self._replays else 0
        fresh = request.problems[: self._batch_size - replays]
        measures_difficulty = (step.number - 1) % settings.every == 0
        if measures_difficulty or not fresh or not self.state["reference"]:
            self._unchosen_steps.add(step.number)
            return replace(request, problems=fresh)
        first = step.number * settings.pool
        pool = self.context.seeds("dots", range(first, first + settings.pool))
        chances = log_chances(self._predict(step, pool), settings.target, settings.temperature)
        # Gumbel noise makes the top few a draw without replacement.
        noise = np.random.default_rng(derive_seed(*request.key, "dots")).gumbel(size=len(pool))
        chosen = np.argsort(-(chances + noise))[: len(fresh)]
        return replace(request, problems=list(enumerate(pool[place] for place in chosen)))

    def extend_batch(self, step: Step, episodes: Sequence[Episode]) -> RecipeResult:
        buffer = self.state["buffer"]
        rng = random.Random(derive_seed(self.context.config.seed, step.number, "replay"))
        drawn = rng.sample(buffer, min(self._batch_size - len(episodes), len(buffer)))
        replayed = [move for problem in drawn for decision in problem for move in _moves(decision)]
        return RecipeResult({"dots/replayed": len(drawn)}, replayed=replayed)

    def after_publish(self, step: Step, episodes: Sequence[Episode]) -> RecipeResult:
        rates = [(episode.seed, failure_rate(episode)) for episode in episodes]
        measured = [[seed, rate] for seed, rate in rates if rate is not None]
        # With levels every step is a fair sample, since no problem is preferred within a level.
        if step.number in self._unchosen_steps or self.context.config.env.levels:
            self._append("reference", measured, self.settings.reference)
        self._unchosen_steps.discard(step.number)
        if self._replays:
            problems = [self._for_buffer(episode) for episode in episodes]
            self._append("buffer", list(filter(None, problems)), self.settings.capacity)
        if not measured:
            return RecipeResult()
        return RecipeResult({"dots/failure_rate": float(np.mean([rate for _, rate in measured]))})

    def _append(self, part: str, entries: list[Any], capacity: int) -> None:
        """Adds `entries` to a `part` of the state, which keeps only the newest."""
        self.state = self.state | {part: (self.state[part] + entries)[-capacity:]}

    def _predict(self, step: Step, pool: list[int]) -> np.ndarray:
        """Returns the predicted failure rate of each seed in `pool`, from its level or its prompt."""
        seeds, measured = zip(*self.state["reference"], strict=True)
        levels = len(self.context.config.env.levels)
        if levels:
            same_level = np.equal.outer(np.array(pool) % levels, np.array(seeds) % levels)
            level_means = predicted_difficulty(np.where(same_level, 0.0, -1e9), measured)
            # A level with no measurement counts as on target, so that it gets one.
            return np.where(same_level.any(-1), level_means, self.settings.target)
        states = step.learners.embed([self._first_prompt(seed) for seed in (*pool, *seeds)])
        states = (states - states.mean(0)) / (states.std(0) + 1e-6)  # raw, all prompts look alike
        similarity = states[: len(pool)] @ states[len(pool) :].T / math.sqrt(states.shape[1])
        return predicted_difficulty(similarity, measured)

    def _first_prompt(self, seed: int) -> SftExample:
        """Returns a problem's first prompt, for one trained policy to read, whoever it is for."""
        client = self.context.clients[min(self._roles)]
        game = self.context.begin(seed)
        prompt = next(iter(game.view.prompts.values()), "?") if game else "?"
        ids = client.encode(prompt).ids[-client.context :]
        return SftExample(client.policy, (*ids, 0), (len(ids),))

    def _for_buffer(self, episode: Episode) -> list[dict[str, Any]]:
        """Returns the decisions of `episode` as JSON's types; none if all advantages are 0."""
        decisions = [decision for decision in episode.played() if decision.role in self._roles]
        if any(decision.pictures for decision in decisions):
            raise InputError(f"recipes.dots: its buffer keeps no pictures. {_NO_REPLAY}")
        replies = [reply for decision in decisions for reply in decision.candidates]
        if not any(np.any(reply.advantage or 0) for reply in replies):
            return []
        return json.loads(json.dumps([_stored(decision) for decision in decisions]))


def predicted_difficulty(similarity: np.ndarray, measured: Sequence[float]) -> np.ndarray:
    """Averages the `measured` failure rates, weighted by `similarity`: [problems, measured]."""
    from scipy.special import softmax

    return softmax(similarity, axis=-1) @ np.array(measured)


def log_chances(difficulty: np.ndarray, target: float, temperature: float) -> np.ndarray:
    """Returns each problem's log-probability of being drawn, which is highest at `target`."""
    from scipy.special import log_softmax

    return log_softmax(-np.abs(difficulty - target) / temperature)


def _stored(decision: Decision) -> dict[str, Any]:
    """Returns what the replay buffer keeps of `decision`."""
    stored = {name: getattr(decision, name) for name in _STORED_FIELDS}
    masks: dict[bytes, int] = {}  # of a format; large, and the same at many places
    stored["replies"] = []
    for reply in decision.candidates:
        allowed = [
            masks.setdefault(tokens, len(masks)) if isinstance(tokens, bytes) else tokens
            for tokens in reply.completion.allowed
        ]
        completion = asdict(reply.completion) | {"allowed": allowed}
        stored["replies"].append([completion, reply.advantage, reply.weight])
    if masks:
        stored["masks"] = [base64.b64encode(zlib.compress(mask)).decode() for mask in masks]
    return stored


def _moves(stored: dict[str, Any]) -> list[Move]:
    """Rebuilds the moves of a decision in the replay buffer."""
    fields = {name: stored[name] for name in _STORED_FIELDS}
    fields["prompt_ids"] = tuple(fields["prompt_ids"])
    decision = Decision(**fields, prompt="", parent=None)
    masks = [zlib.decompress(base64.b64decode(mask)) for mask in stored.get("masks", ())]
    for completion, advantage, weight in stored["replies"]:
        decision.candidates.append(Candidate(_completion(completion, masks), {}, None, advantage, weight))
    return [Move(decision, candidate) for candidate in decision.candidates]


def _completion(stored: dict[str, Any], masks: Sequence[bytes]) -> Completion:
    """Rebuilds a completion, whose tuples JSON has turned into lists."""
    allowed = stored.get("allowed", ())
    tuples: dict[str, Any] = {
        "token_ids": tuple(stored["token_ids"]),
        "logprobs": tuple(stored["logprobs"]),
        "spans": tuple(Span(*span) for span in stored["spans"]),
        "allowed": tuple(masks[tokens] if isinstance(tokens, int) else tuple(tokens) for tokens in allowed),
    }
    return Completion(**stored | tuples)
