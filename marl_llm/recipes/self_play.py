"""Self-play against a pool of opponents: the policy itself, its past versions, and fixed players."""

import random
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

from pydantic import Field, model_validator

from marl_llm.algorithms.unfinished import plays_for_figures
from marl_llm.config.fields import UNPUBLISHED, Count, Positive, Section, Text
from marl_llm.config.schema import Config, RoleSettings
from marl_llm.env.game import NoScript
from marl_llm.env.payoffs import Result, result_of
from marl_llm.env.text_game import scripted_reply
from marl_llm.errors import InputError
from marl_llm.policies.policy import Policy, adapter_in, is_full
from marl_llm.rollout.runner import RULES, Player, RolloutRequest
from marl_llm.training.recipe import Recipe, RecipeContext, RecipeResult, Step
from marl_llm.types import Episode, Reward
from marl_llm.utils.importing import require
from marl_llm.utils.seeding import derive_seed

if TYPE_CHECKING:
    from torch import Tensor

_KEY = "recipes.self_play"
_KINDS = ("current", "past", "base", "scripted", "random")


class SelfPlaySettings(Section):
    """`recipes.self_play`. `opponents` gives each kind its weight in the draw."""

    section_tags = (UNPUBLISHED,)  # the opponents may be local runs and servers

    opponents: dict[Text, Positive] = Field(default={"current": 1, "past": 1}, min_length=1)
    others: dict[Annotated[str, Field(pattern=r"^[\w-]+$")], RoleSettings] = Field(default={})
    every: Count = 10
    keep: Annotated[Count, Field(le=64)] = 4
    draw: Literal["uniform", "matched"] = "uniform"

    @model_validator(mode="after")
    def _check_names(self) -> "SelfPlaySettings":
        for name in self.opponents:
            if name not in _KINDS and name not in self.others:
                kinds = ", ".join(_KINDS)
                raise ValueError(f"the opponent '{name}' is none of {kinds}, and not in `others`")
        for name, other in self.others.items():
            if _without_slot(name) in _KINDS or name not in self.opponents:
                raise ValueError(f"'{name}' needs a name of its own, and a weight in `opponents`")
            is_taught = other.teacher or other.teacher_weight or other.teacher_prompt
            if other.lr is not None or other.rank or is_taught:
                raise ValueError(f"'{name}' is not trained, so it has no lr or rank, and no teacher")
        return self


class Match(NamedTuple):
    """What was drawn for one problem."""

    kind: str  # a key of `opponents`
    opponent: str  # the same, or `past3` for the version in that slot
    seat: str  # the agent that learns


class SelfPlay(Recipe):
    """Draws an opponent for each problem, rates all players, and keeps some past versions.

    Its state has `steps`, the step of the version in each slot, and `ratings`, each player's mean
    and deviation. Slot 0 begins with the weights that the run starts from.
    """

    Settings = SelfPlaySettings

    @classmethod
    def idle_settings(cls, settings: SelfPlaySettings) -> Iterator[tuple[str, str, str]]:
        if "past" in settings.opponents:
            return
        for key in ("every", "keep", "draw"):
            if getattr(settings, key) != getattr(SelfPlaySettings(), key):
                yield key, "without past opponents", "opponents"

    @classmethod
    def extra_policies(
        cls, config: Config, settings: SelfPlaySettings, roles: Mapping[str, Policy]
    ) -> Iterator[Policy]:
        for role, policy in roles.items():
            if policy.trained:
                yield from _opponents_of(role, policy, config, settings)

    def __init__(self, context: RecipeContext, settings: SelfPlaySettings) -> None:
        super().__init__(context, settings)
        rating_system()  # refuses a missing library before any weights load
        environment = context.environment
        self._policies = policies = context.team_spec.roles
        self._role_of = {agent: environment.role(agent) for agent in environment.agents}
        self._seats = [agent for agent, role in self._role_of.items() if policies[role].trained]
        self._trained = sorted({policy.name for policy in policies.values() if policy.trained})
        if len(self._seats) < 2:
            raise InputError(f"{_KEY}: an opponent needs a seat, so two agents must be trained.")
        if "scripted" in settings.opponents:
            self._check_script()
        self._matches: dict[int, list[Match]] = {}  # by step, while it is played
        self._past: dict[str, Mapping[str, Any]] = {}  # the adapter of each past version's policy
        self.state = {"steps": [0], "ratings": {}}

    def select_problems(self, step: Step, request: RolloutRequest) -> RolloutRequest:
        rng = random.Random(derive_seed(self.context.config.seed, "opponents", step.number))
        kinds = sorted(self.settings.opponents)
        weights = [self.settings.opponents[kind] for kind in kinds]
        played_before = (step.number - 1) * len(request.problems)
        matches = []
        seats = {}
        for number, (index, _) in enumerate(request.problems, played_before):
            (kind,) = rng.choices(kinds, weights)
            opponent = self._draw_past(rng) if kind == "past" else kind
            match = Match(kind, opponent, seat=self._seats[number % len(self._seats)])
            matches.append(match)
            seats[index] = self._players(match)
        self._matches[step.number] = matches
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
        if "past" in self.settings.opponents and step.number % self.settings.every == 0:
            self._keep_version(step)
        return RecipeResult(metrics)

    def tensors(self) -> "dict[str, Tensor]":
        tensors = {}
        for name, adapter in self._past.items():
            for layer, weights in adapter.items():
                tensors[f"{name}/{layer}.down"] = weights.down
                tensors[f"{name}/{layer}.up"] = weights.up
        return tensors

    def restore(self, step: Step, tensors: "Mapping[str, Tensor]") -> None:
        from marl_llm.model.backbone import LoraWeights

        adapters: Any = step.learners.adapters()
        for slot, version in enumerate(self.state["steps"]):
            if version == 0:  # the start, which the sampler has already
                continue
            for policy in self._trained:
                name = f"past{slot}:{policy}"
                adapter = {}
                for layer, current in adapters[policy].items():
                    down, up = tensors[f"{name}/{layer}.down"], tensors[f"{name}/{layer}.up"]
                    adapter[layer] = LoraWeights(down, up, current.scale)
                self._past[name] = adapter
                step.sampler.publish(name, adapter, version)

    def _check_script(self) -> None:
        (seed,) = self.context.seeds("self_play", [0])
        game = self.context.begin(seed)
        try:
            if game:
                scripted_reply(game)
        except NoScript as reason:
            raise InputError(f"{_KEY}.opponents: {reason}") from None

    def _players(self, match: Match) -> dict[str, Player]:
        """Returns the opponent's player in every seat but the learner's."""
        if match.kind == "current":
            return {}
        players = {}
        for agent in self._seats:
            if agent != match.seat:
                role = self._role_of[agent]
                name = _policy_name(match.opponent, role, self._policies[role])
                settings = self.settings.others.get(match.kind)
                players[agent] = Player(RULES.get(match.kind, name), settings)
        return players

    def _draw_past(self, rng: random.Random) -> str:
        names = [f"past{slot}" for slot in range(len(self.state["steps"]))]
        qualities = match_qualities(self._rating("current"), [self._rating(name) for name in names])
        by_quality = self.settings.draw == "matched" and any(qualities)
        return rng.choices(names, qualities if by_quality else None)[0]

    def _rating(self, player: str) -> Any:
        return rating_system().create_rating(*self.state["ratings"].get(player, ()))

    def _rate(self, opponent: str, result: Result) -> None:
        winner, loser = (opponent, "current") if result == "loss" else ("current", opponent)
        teams = [(self._rating(winner),), (self._rating(loser),)]
        after = rating_system().rate(teams, ranks=[0, 0] if result == "draw" else [0, 1])
        for player, (rating,) in zip((winner, loser), after, strict=True):
            self.state["ratings"][player] = [rating.mu, rating.sigma]

    def _keep_version(self, step: Step) -> None:
        """Copies the policies into the next slot, or the oldest once all are taken."""
        from marl_llm.model.backbone import converted

        slot = step.number // self.settings.every % self.settings.keep
        self.state["steps"][slot : slot + 1] = [step.number]  # which appends to a short list
        rating = self._rating("current")
        self.state["ratings"][f"past{slot}"] = [rating.mu, rating.sigma]
        # The policy goes on changing, so its own rating becomes less certain.
        deviation = min(2 * rating.sigma, rating_system().sigma)
        self.state["ratings"]["current"] = [rating.mu, deviation]
        adapters = step.learners.adapters()
        for policy in self._trained:
            name = f"past{slot}:{policy}"
            self._past[name] = converted(adapters[policy], _copy_on_cpu)
            step.sampler.publish(name, self._past[name], step.number)


@cache
def rating_system() -> Any:
    """Returns TrueSkill, with the settings of this recipe."""
    return require("trueskill", "self-play").TrueSkill(beta=4.0)


def match_qualities(player: Any, opponents: Sequence[Any]) -> list[float]:
    """Returns TrueSkill's measure of how even `player` is with each of `opponents`."""
    return [rating_system().quality([(player,), (opponent,)]) for opponent in opponents]


def _opponents_of(role: str, policy: Policy, config: Config, settings: SelfPlaySettings) -> Iterator[Policy]:
    """Yields the policy of each opponent that may take the seat of `role`, whose own is `policy`."""
    if "base" in settings.opponents:
        yield Policy(_policy_name("base", role, policy), policy.model, trained=False)
    if "past" in settings.opponents:
        if policy.full:
            raise InputError(f"{_KEY}: past versions are adapters, so they cannot go with train.full.")
        # Until a version is kept in it, a slot has the run's starting adapter, or a blank one.
        rank = None if policy.start else policy.rank or config.lora.rank
        for slot in range(settings.keep):
            name = _policy_name(f"past{slot}", role, policy)
            yield Policy(name, policy.model, trained=False, start=policy.start, rank=rank)
    for opponent, other in settings.others.items():
        start = None
        if other.start_from:
            key = f"{_KEY}.others.{opponent}.start_from"
            start = adapter_in(other.start_from, key, role, True, config.train.start_step)
        name = _policy_name(opponent, role, policy)
        model = other.model or policy.model
        yield Policy(name, model, trained=False, start=start, full=is_full(start))


def _policy_name(opponent: str, role: str, policy: Policy) -> str:
    """Names the policy with which `opponent` plays `role`, whose own is `policy`."""
    follows_policy = _without_slot(opponent) in ("past", "base")
    return f"{opponent}:{policy.name if follows_policy else role}"


def _without_slot(opponent: str) -> str:
    return opponent.rstrip("0123456789")


def _copy_on_cpu(tensor: "Tensor") -> "Tensor":
    return tensor.detach().to("cpu", copy=True)
