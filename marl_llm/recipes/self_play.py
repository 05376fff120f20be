"""Self-play against a pool of opponents: the policy itself, its past versions, and fixed players."""

import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

import trueskill
from torch import Tensor

from marl_llm.algorithms.unfinished import plays_for_figures
from marl_llm.config.recipes import SelfPlaySettings
from marl_llm.env.game import NoScript
from marl_llm.env.payoffs import Result, result_of
from marl_llm.env.scripts import scripted_reply
from marl_llm.errors import InputError
from marl_llm.model.backbone import LoraWeights, converted
from marl_llm.policies.opponents import opponent_policy
from marl_llm.recipes.base import Recipe, RecipeResult, Step
from marl_llm.recipes.context import RecipeContext
from marl_llm.rollout.runner import RULES, Player, RolloutRequest
from marl_llm.types import Episode, Reward
from marl_llm.utils.seeding import derive_seed

RATINGS = trueskill.TrueSkill(beta=4.0)


class Match(NamedTuple):
    """One problem's draw."""

    kind: str  # a key of `opponents`
    opponent: str  # the same, or `past3` for the version in that slot
    seat: str  # the agent that learns


class SelfPlay(Recipe):
    """Draws an opponent for each problem, rates all players, and keeps some past versions."""

    def __init__(self, context: RecipeContext, settings: SelfPlaySettings) -> None:
        environment, self._roles = context.environment, context.team_spec.roles
        self._settings = settings
        self._seed = context.config.seed
        self._role_of = {agent: environment.role(agent) for agent in environment.agents}
        self._seats = [agent for agent, role in self._role_of.items() if self._roles[role].trained]
        self._trained = sorted({policy.name for policy in self._roles.values() if policy.trained})
        if len(self._seats) < 2:
            raise InputError("recipes.self_play: an opponent needs a seat, so two agents must be trained.")
        if "scripted" in settings.opponents and (game := context.begin(context.seeds("self_play", [0])[0])):
            try:
                scripted_reply(game)
            except NoScript as reason:
                raise InputError(f"recipes.self_play.opponents: {reason}") from None
        self._matches: dict[int, list[Match]] = {}  # by step
        self._past: dict[str, Mapping[str, Any]] = {}  # by spare policy
        # The step of each slot's version, and each player's mean and deviation. Slot 0 begins as the start.
        self.state = {"steps": [0], "ratings": {}}

    def select_problems(self, step: Step, request: RolloutRequest) -> RolloutRequest:
        rng = random.Random(derive_seed(self._seed, "opponents", step.number))
        kinds, count = sorted(self._settings.opponents), len(request.problems)
        matches = self._matches[step.number] = []
        for number in range(count):
            (kind,) = rng.choices(kinds, [self._settings.opponents[kind] for kind in kinds])
            seat = self._seats[((step.number - 1) * count + number) % len(self._seats)]
            matches.append(Match(kind, self._draw_past(rng) if kind == "past" else kind, seat))
        players = {match: self._players(match) for match in set(matches)}
        seats = {index: players[match] for (index, _), match in zip(request.problems, matches, strict=True)}
        return replace(request, seats=seats)

    def after_publish(self, step: Step, episodes: Sequence[Episode]) -> RecipeResult:
        returns: dict[str, list[float]] = defaultdict(list)
        results: dict[str, list[Result]] = defaultdict(list)
        matches = self._matches.pop(step.number, ())
        for match, plays in zip(matches, plays_for_figures(episodes, game=True), strict=False):
            if match.kind == "current":
                continue
            for play in plays:
                result = result_of(play, [match.seat], self._seats)
                returns[match.kind].append(play.rewards.get(match.seat, Reward()).total())
                results[match.kind].append(result)
                self._rate(match.opponent, result)
        metrics = {"self_play/rating": self._rating("current").mu}
        for kind, ends in results.items():
            metrics[f"self_play/{kind}/reward"] = fmean(returns[kind])
            metrics[f"self_play/{kind}/win_rate"] = ends.count("win") / len(ends)
            metrics[f"self_play/{kind}/draw_rate"] = ends.count("draw") / len(ends)
        if "past" in self._settings.opponents and step.number % self._settings.every == 0:
            self._keep_version(step)
        return RecipeResult(metrics)

    def tensors(self) -> dict[str, Tensor]:
        return {
            f"{name}/{layer}.{side}": getattr(pair, side)
            for name, adapter in self._past.items()
            for layer, pair in adapter.items()
            for side in ("down", "up")
        }

    def restore(self, step: Step, tensors: Mapping[str, Tensor]) -> None:
        adapters: Any = step.learners.adapters()
        for slot, version in enumerate(self.state["steps"]):
            for policy in self._trained if version else ():
                name = f"past{slot}:{policy}"
                self._past[name] = {
                    layer: LoraWeights(
                        tensors[f"{name}/{layer}.down"], tensors[f"{name}/{layer}.up"], own.scale
                    )
                    for layer, own in adapters[policy].items()
                }
                step.sampler.publish(name, self._past[name], version)

    def _players(self, match: Match) -> dict[str, Player]:
        players = {}
        for agent in self._seats if match.kind != "current" else ():
            role = self._role_of[agent]
            policy = RULES.get(match.kind) or opponent_policy(match.opponent, self._roles[role], role)
            if agent != match.seat:
                players[agent] = Player(policy, self._settings.others.get(match.kind))
        return players

    def _draw_past(self, rng: random.Random) -> str:
        names = [f"past{slot}" for slot in range(len(self.state["steps"]))]
        weights = match_qualities(self._rating("current"), list(map(self._rating, names)))
        return rng.choices(names, weights if self._settings.draw == "matched" and any(weights) else None)[0]

    def _rating(self, player: str) -> Any:
        return RATINGS.create_rating(*self.state["ratings"].get(player, ()))

    def _rate(self, opponent: str, result: Result) -> None:
        names = (opponent, "current") if result == "loss" else ("current", opponent)
        rated = trueskill.rate_1vs1(*map(self._rating, names), drawn=result == "draw", env=RATINGS)
        self.state["ratings"] |= {name: [own.mu, own.sigma] for name, own in zip(names, rated, strict=True)}

    def _keep_version(self, step: Step) -> None:
        """Copies the policies into the next slot, or the oldest once all are taken."""
        slot = step.number // self._settings.every % self._settings.keep
        self.state["steps"][slot : slot + 1] = [step.number]
        now = self._rating("current")
        # The policy goes on changing, so its own rating becomes less certain.
        doubted = [now.mu, min(2 * now.sigma, RATINGS.sigma)]
        self.state["ratings"] |= {f"past{slot}": [now.mu, now.sigma], "current": doubted}
        adapters = step.learners.adapters()
        for policy in self._trained:
            name = f"past{slot}:{policy}"
            self._past[name] = converted(
                adapters[policy], lambda tensor: tensor.detach().to("cpu", copy=True)
            )
            step.sampler.publish(name, self._past[name], step.number)


def match_qualities(player: Any, opponents: Sequence[Any]) -> list[float]:
    """Returns TrueSkill's measure of how even the game of `player` against each of `opponents` would be."""
    return [trueskill.quality_1vs1(player, opponent, env=RATINGS) for opponent in opponents]
