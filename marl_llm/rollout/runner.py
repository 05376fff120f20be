"""The trainer's interface to rollouts, and its implementation in one process."""

import logging
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

from marl_llm.config.algorithm import AlgorithmSettings
from marl_llm.config.roles import RoleSettings
from marl_llm.config.schema import EvalSettings
from marl_llm.env.game import Environment, Game
from marl_llm.env.isolation.guard import Failure
from marl_llm.env.payoffs import payoffs_of, result_of
from marl_llm.errors import InputError
from marl_llm.policies.policy import is_frozen
from marl_llm.policies.team_spec import TeamSpec
from marl_llm.rollout.credit import path_reward
from marl_llm.rollout.endpoint_client import EndpointClient
from marl_llm.rollout.kvcomm_client import KvcommClient
from marl_llm.rollout.lockstep import Lockstep
from marl_llm.rollout.role_client import RoleClient
from marl_llm.rollout.strategies import RolloutStrategy, independent
from marl_llm.rollout.tree import ForcedPrefix, Node, RolloutContext, Tree
from marl_llm.types import (
    UNFINISHED,
    Completion,
    Episode,
    Request,
    Sampler,
    SamplerControl,
    Split,
    Trajectory,
)

RULES = {"scripted": ":scripted", "random": ":random"}  # in a policy's place, whose name never begins so


@dataclass(frozen=True)
class Player:
    """A frozen player.

    Attributes:
        policy: one of the team's, or one of `RULES`.
        settings: how it is prompted and sampled; by default as the role is.
    """

    policy: str
    settings: RoleSettings | None = None


class RuleClient(RoleClient):
    """A `RoleClient` whose replies are the environment's scripted ones, or random choices."""

    def fits(self, length: int) -> bool:
        return True

    def heard(self, prompt: str, reply: str, pauses: Sequence[str]) -> str:
        return reply

    async def reply(self, sampler: Sampler, request: Request, game: Game, agent: str) -> list[Completion]:
        choices: Sequence[str] | None = game.view.choices.get(agent)
        if self.policy == RULES["scripted"]:
            texts = [(await game.step(None)).view.scripted or ""] * len(request.seeds)
        elif choices:
            texts = [random.Random(seed).choice(choices) for seed in request.seeds]
        else:
            raise InputError(f"A random player needs choices, and the environment lists none for '{agent}'.")
        return [
            replace(self.encode_span(text or " ", "tool"), text=text, stop_reason="eos") for text in texts
        ]


log = logging.getLogger("marl_llm")
DEFAULT_REPLY_TOKENS = 1024


@dataclass(frozen=True)
class RolloutRequest:
    """Problems to play, and how."""

    problems: Sequence[tuple[int, int]]  # (index, seed)
    split: Split
    key: tuple[object, ...]  # with a problem's index, names the random stream of its replies
    strategy: RolloutStrategy
    settings: AlgorithmSettings
    sampling: EvalSettings | None = None  # overrules how every role samples
    prefixes: Mapping[int, ForcedPrefix] = field(default_factory=dict)  # by index
    seats: Mapping[int, Mapping[str, Player]] = field(default_factory=dict)  # by index and agent

    @classmethod
    def evaluation(cls, seeds: Sequence[int], split: Split, settings: EvalSettings) -> "RolloutRequest":
        """`settings.samples` consecutive episodes of each problem, with one reply per decision.

        No reward has any say in an episode. A problem's first play is the same for any number of samples.
        """
        problems = [
            (sample * len(seeds) + index, seed)
            for index, seed in enumerate(seeds)
            for sample in range(settings.samples)
        ]
        once = AlgorithmSettings(group_size=1)
        return cls(problems, split, (split, seeds[0]), independent, once, settings)


class RolloutRunner(Protocol):
    """Plays batches of problems, in this process or on a cluster."""

    @property
    def sampler(self) -> SamplerControl:
        """The sampler that the replies come from, to publish weights to."""

    async def play(self, request: RolloutRequest) -> list[Episode]:
        """Returns an episode for each problem of `request`, in their order."""


class LocalRolloutRunner:
    """A `RolloutRunner` in this process.

    Args:
        team_spec: the team.
        environment: what it plays.
        sampler: where its replies come from.
        repeatable: lockstep would make the run the same every time, so it is the default.
    """

    def __init__(
        self, team_spec: TeamSpec, environment: Environment, sampler: Sampler, repeatable: bool
    ) -> None:
        self._team_spec = team_spec
        self._environment = environment
        self.sampler = sampler
        wanted = team_spec.config.sampling.lockstep
        self._lockstep = repeatable if wanted is None else wanted

    async def play(
        self, request: RolloutRequest, on_episode: Callable[[], object] = lambda: None
    ) -> list[Episode]:
        config = self._team_spec.config
        clients = role_clients(self._team_spec, request.sampling)
        context = RolloutContext(
            self._environment, clients, self.sampler, config.env, self._lockstep, config.sampling.max_episodes
        )
        seated: dict[tuple[str, int], RoleClient] = {}

        def client_of(agent: str, player: Player) -> RoleClient:
            if (agent, id(player)) not in seated:
                role = self._environment.role(agent)
                seated[agent, id(player)] = role_client(self._team_spec, role, request.sampling, player)
            return seated[agent, id(player)]

        seats = {
            index: {agent: client_of(agent, player) for agent, player in request.seats.get(index, {}).items()}
            for index, _ in request.problems
        }
        return await play_episodes(context, request, on_episode, seats)


def role_clients(team_spec: TeamSpec, evaluation: EvalSettings | None = None) -> dict[str, RoleClient]:
    """Returns each role's client. With `evaluation`, all roles sample as it says, not as in training."""
    return {role: role_client(team_spec, role, evaluation) for role in team_spec.roles}


def role_client(
    team_spec: TeamSpec, role: str, evaluation: EvalSettings | None = None, player: Player | None = None
) -> RoleClient:
    """Returns the client of `role`, or of a `player` in its place."""
    config, sampling = team_spec.config, team_spec.config.sampling
    own = (player and player.settings) or config.roles.get(role, RoleSettings())
    name = player.policy if player else team_spec.policies[role].name
    policy = next(
        (each for each in team_spec.policies.values() if each.name == name), team_spec.policies[role]
    )
    model = team_spec.models[policy.model]
    temperature = sampling.temperature if own.temperature is None else own.temperature
    context = min(model.context, config.model.context or model.context)
    reply_limit = own.max_new_tokens or sampling.max_new_tokens
    # The default leaves most of a small context to the prompts that follow. A server has its own context.
    default_limit = DEFAULT_REPLY_TOKENS if own.endpoint else min(DEFAULT_REPLY_TOKENS, context // 4 or 1)
    kind: Any = RoleClient
    if own.endpoint:
        kind = partial(EndpointClient, endpoint=own.endpoint)
    elif config.kvcomm:
        kind = partial(KvcommClient, min_tokens=config.kvcomm.min_tokens)
    return (RuleClient if name in RULES.values() else kind)(
        role=role,
        policy=name,
        tokenizer=model.tokenizer,
        context=context,
        temperature=evaluation.temperature if evaluation else temperature,
        top_p=evaluation.top_p if evaluation else 1.0,
        top_k=evaluation.top_k if evaluation else None,
        max_new_tokens=reply_limit or default_limit,
        limit_is_default=reply_limit is None,
        ignore_eos=sampling.ignore_eos,
        stop=tuple(own.stop),
        system=own.system,
        chat_template_args=own.chat_template_args,
        eos_ids=model.eos_ids,
        pictures=model.pictures,
        frozen=player is not None or is_frozen(config, role),
    )


async def play_episodes(
    context: RolloutContext,
    request: RolloutRequest,
    on_episode: Callable[[], object] = lambda: None,
    seats: Mapping[int, Mapping[str, RoleClient]] | None = None,
) -> list[Episode]:
    """Plays the problems of `request` concurrently, and returns an episode for each, in their order.

    `seats` has the clients of the request's own seats.
    """
    barrier = Lockstep(context.lockstep)
    unplayed = iter(request.problems)
    episodes: dict[int, Episode] = {}
    errors: list[str] = []

    async def work() -> None:
        for index, seed in unplayed:
            prefix = request.prefixes.get(index)
            tree = Tree(
                replace(context, seats=seats[index]) if seats else context,
                barrier,
                (*request.key, index),
                seed,
                request.split,
                prefix,
            )
            episodes[index] = await _play(tree, request.strategy, request.settings)
            errors.extend(tree.scoring_errors)
            on_episode()

    await barrier.gather(work() for _ in range(min(context.max_episodes, len(request.problems))))
    if errors:
        log.warning("%d replies could not be scored and are left out. The first: %s", len(errors), errors[0])
    return [episodes[index] for index, _ in request.problems]


async def _play(tree: Tree, strategy: RolloutStrategy, settings: AlgorithmSettings) -> Episode:
    """Grows one problem's `tree` with `strategy`, and returns it as an episode."""
    try:
        ends = await strategy(tree, settings)
    except Failure as failure:  # of the reset
        tree.failure = str(failure)
    except InputError as error:
        error.add_note(f"Raised on the {tree.split} problem with seed {tree.seed}.")
        raise
    episode = Episode(tree.seed, tree.split, [], [], tree.sampled_tokens, origin=tree.origin)
    episode.first_state = tree.first_state
    if tree.failure:
        episode.failure = tree.failure
    else:
        episode.rewards_each_reply = tree.context.environment.rewards_each_reply
        episode.hinted = tree.is_hinted
        episode.decisions = tree.decisions()
        episode.trajectories = [_trajectory(end, tree.context) for end in ends]
        episode.scoring_error = min(tree.scoring_errors, default=None)
        if tree.unselected is not None:
            episode.unselected = [_trajectory(end, tree.context) for end in tree.unselected]
    return episode


def _trajectory(end: Node, context: RolloutContext) -> Trajectory:
    assert end.ending is not None
    environment, view = context.environment, end.view
    agents = dict.fromkeys(
        agent for decision, candidate in end.history for agent in (decision.agent, *candidate.rewards)
    )
    if end.ending in UNFINISHED:  # it counts against those too whose turn never came
        agents |= dict.fromkeys(environment.agents)
    rewards = {agent: path_reward(end.history, agent, environment.rewards_each_reply) for agent in agents}
    play = Trajectory([*end.history], end.ending, False, view.info, rewards, view.board, view.team_answer)
    play.stand_ins = frozenset(context.seats)
    reported = {decision.agent for decision, reply in play.moves if reply.info.get("forfeit")}
    play.forfeits = frozenset({*reported, *view.forfeits, *(play.crash.agents if play.crash else ())})
    if play.crash:
        play.answer = None
    elif end.ending != "unscored":
        play.success = view.success and not _lost(play, context)
    return play


def _lost(play: Trajectory, context: RolloutContext) -> bool:
    """Whether a frozen player won and left the trained ones no gain, so that the success is not theirs."""
    payoffs = payoffs_of(play)
    trained = [agent for agent in payoffs if not context.client(agent).frozen]
    if not trained or any(payoffs[agent] > 0 for agent in trained):
        return False
    return result_of(play, trained, payoffs) == "loss" and max(payoffs.values()) > 0
