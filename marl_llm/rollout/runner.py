"""The trainer's interface to rollouts, and its implementation in one process."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

from marl_llm.config.algorithm import AlgorithmSettings
from marl_llm.config.schema import EvalSettings, RoleSettings
from marl_llm.env.game import Environment
from marl_llm.env.isolation.guard import Failure
from marl_llm.env.payoffs import path_reward, payoffs_of, result_of
from marl_llm.errors import InputError
from marl_llm.policies.team_spec import TeamSpec
from marl_llm.rollout.expansion import RolloutContext
from marl_llm.rollout.players import EndpointClient, RandomClient, ScriptedClient
from marl_llm.rollout.role_client import RoleClient
from marl_llm.rollout.tree import ForcedPrefix, Node, RolloutStrategy, Tree
from marl_llm.types import UNFINISHED, Episode, Sampler, SamplerControl, SamplingParams, Split, Trajectory
from marl_llm.utils.aio import Lockstep

log = logging.getLogger("marl_llm")
DEFAULT_REPLY_TOKENS = 1024
# Players without a model. These names stand in a policy's place, whose name has no colon.
RULES = {"scripted": ":scripted", "random": ":random"}
_RULE_CLIENTS = {RULES["scripted"]: ScriptedClient, RULES["random"]: RandomClient}


@dataclass(frozen=True)
class Player:
    """A frozen player, who takes an agent's seat."""

    policy: str  # one of the team's, or one of `RULES`
    settings: RoleSettings | None = None  # how it is prompted and sampled; by default as the role


async def play_once(tree: Tree, settings: AlgorithmSettings) -> list[Node]:
    """The strategy of evaluation: one play, with one reply for each decision."""
    (root,) = await tree.begin()
    return [await tree.play_out(root)]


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

        A problem's first play is the same for any number of samples.
        """
        problems = [
            (sample * len(seeds) + index, seed)
            for index, seed in enumerate(seeds)
            for sample in range(settings.samples)
        ]
        return cls(problems, split, (split, seeds[0]), play_once, AlgorithmSettings(), settings)


class RolloutRunner(Protocol):
    """Plays batches of problems, in this process or on a cluster."""

    @property
    def sampler(self) -> SamplerControl:
        """The sampler that the replies come from, to publish weights to."""

    async def play(self, request: RolloutRequest) -> list[Episode]:
        """Returns an episode for each problem of `request`, in their order."""


class LocalRolloutRunner:
    """A `RolloutRunner` in this process. If `repeatable`, lockstep is on by default."""

    def __init__(
        self, team_spec: TeamSpec, environment: Environment, sampler: Sampler, repeatable: bool
    ) -> None:
        self._team_spec = team_spec
        self._environment = environment
        self.sampler = sampler
        configured = team_spec.config.sampling.lockstep
        self._lockstep = repeatable if configured is None else configured

    async def play(
        self, request: RolloutRequest, on_episode: Callable[[], object] = lambda: None
    ) -> list[Episode]:
        config = self._team_spec.config
        context = RolloutContext(
            self._environment,
            role_clients(self._team_spec, request.sampling),
            self.sampler,
            config.env,
            self._lockstep,
            config.sampling.max_episodes,
        )
        return await play_episodes(context, request, on_episode, self._seat_clients(request))

    def _seat_clients(self, request: RolloutRequest) -> dict[int, dict[str, RoleClient]]:
        """Returns the clients of the request's seats, by problem index and agent."""
        made: dict[tuple[str, int], RoleClient] = {}  # a client caches, so problems share it
        seats: dict[int, dict[str, RoleClient]] = {index: {} for index, _ in request.problems}
        for index, clients in seats.items():
            for agent, player in request.seats.get(index, {}).items():
                key = agent, id(player)
                if key not in made:
                    role = self._environment.role(agent)
                    made[key] = role_client(self._team_spec, role, request.sampling, player)
                clients[agent] = made[key]
        return seats


def role_clients(team_spec: TeamSpec, evaluation: EvalSettings | None = None) -> dict[str, RoleClient]:
    """Returns each role's client. With `evaluation`, all sample as it says, not as in training."""
    return {role: role_client(team_spec, role, evaluation) for role in team_spec.roles}


def role_client(
    team_spec: TeamSpec, role: str, evaluation: EvalSettings | None = None, player: Player | None = None
) -> RoleClient:
    """Returns the client of `role`, or of a `player` in its place."""
    config, sampling = team_spec.config, team_spec.config.sampling
    settings = (player and player.settings) or config.roles.get(role, RoleSettings())
    policy_name = player.policy if player else team_spec.policies[role].name
    # A player without a model is recorded with the tokenizer of the role's own policy.
    policies = {policy.name: policy for policy in team_spec.policies.values()}
    model = team_spec.models[policies.get(policy_name, team_spec.policies[role]).model]
    context = min(model.context, config.model.context or model.context)

    temperature = sampling.temperature if settings.temperature is None else settings.temperature
    params = SamplingParams(temperature, stop=tuple(settings.stop), ignore_eos=sampling.ignore_eos)
    if evaluation:
        params = params.with_options(dict(evaluation))

    configured_limit = settings.max_new_tokens or sampling.max_new_tokens
    default_limit = DEFAULT_REPLY_TOKENS
    if not settings.endpoint:  # a server has a context of its own
        # Most of a small context is left to the prompts that follow.
        default_limit = min(default_limit, context // 4 or 1)

    make_client: Any = RoleClient
    if policy_name in _RULE_CLIENTS:
        make_client = _RULE_CLIENTS[policy_name]
    elif settings.endpoint:
        make_client = partial(EndpointClient, endpoint=settings.endpoint)
    return make_client(
        role=role,
        policy=policy_name,
        tokenizer=model.tokenizer,
        context=context,
        params=params,
        max_new_tokens=configured_limit or default_limit,
        limit_is_default=configured_limit is None,
        system=settings.system,
        teacher_prompt=settings.teacher_prompt if settings.teacher and not (evaluation or player) else None,
        chat_template_args=settings.chat_template_args,
        eos_ids=model.eos_ids,
        pictures=model.pictures,
        frozen=player is not None or role in team_spec.frozen_roles,
    )


async def play_episodes(
    context: RolloutContext,
    request: RolloutRequest,
    on_episode: Callable[[], object] = lambda: None,
    seats: Mapping[int, Mapping[str, RoleClient]] | None = None,
) -> list[Episode]:
    """Plays the problems of `request` concurrently, and returns their episodes in order.

    `seats` has the clients of the request's own seats.
    """
    barrier = Lockstep(context.lockstep)
    unplayed = iter(request.problems)
    episodes: dict[int, Episode] = {}
    scoring_errors: list[str] = []

    async def work() -> None:
        for index, seed in unplayed:
            seated = replace(context, seats=seats[index]) if seats else context
            key = (*request.key, index)
            tree = Tree(seated, barrier, key, seed, request.split, request.prefixes.get(index))
            episodes[index] = await _play(tree, request.strategy, request.settings)
            scoring_errors.extend(tree.expander.scoring_errors)
            on_episode()

    most = context.environment.spec.at_once or context.max_episodes
    workers = min(context.max_episodes, most, len(request.problems))
    await barrier.gather(work() for _ in range(workers))
    if scoring_errors:
        message = "%d replies could not be scored and are left out. The first: %s"
        log.warning(message, len(scoring_errors), scoring_errors[0])
    return [episodes[index] for index, _ in request.problems]


async def _play(tree: Tree, strategy: RolloutStrategy, settings: AlgorithmSettings) -> Episode:
    """Grows one problem's `tree` with `strategy`, and returns it as an episode."""
    ends: list[Node] = []
    try:
        ends = await strategy(tree, settings)
        if not tree.failure:
            await _complete(tree, ends, settings)
    except Failure as failure:  # of the reset
        tree.expander.fail(str(failure))
    except InputError as error:
        error.add_note(f"Raised on the {tree.split} problem with seed {tree.seed}.")
        raise

    episode = Episode(tree.seed, tree.split, [], [], tree.expander.sampled_tokens)
    if tree.first_view:
        episode.origin = tree.first_view.origin
        episode.first_state = tree.first_view.first_state
    if tree.failure:
        episode.failure = tree.failure
        return episode
    episode.rewards_each_reply = tree.rewards_each_reply
    episode.hinted = bool(tree.prefix.replies or tree.prefix.hint)
    episode.decisions = tree.decisions()
    episode.trajectories = [_trajectory(end, tree.context) for end in ends]
    episode.scoring_error = min(tree.expander.scoring_errors, default=None)
    if tree.unselected is not None and tree.unselected is not ends:
        episode.unselected = [_trajectory(end, tree.context) for end in tree.unselected]
    return episode


async def _complete(tree: Tree, ends: list[Node], settings: AlgorithmSettings) -> None:
    """Does what a strategy may leave out: the replies' rewards, and the policy's own plays."""
    strategy = settings.rollout or "the strategy"
    _check_ends(ends, f"{strategy} must return")
    tree.credit_remaining(ends)
    if tree.unselected is None:
        # After the rewards are set, since these plays are for the metrics and not for training.
        plays = await tree.gather(_follow_first_replies(tree, root) for root in tree.roots)
        tree.unselected = ends if set(plays) == set(ends) else plays
    else:
        _check_ends(tree.unselected, f"{strategy} must set tree.unselected to")


async def _follow_first_replies(tree: Tree, node: Node) -> Node:
    """Returns the end of a play that no strategy had a say in, and samples what it lacks."""
    while children := await tree.children(node, [0]):
        node = children[0]
    return node


def _check_ends(ends: object, duty: str) -> None:
    """Raises InputError unless `ends` is a list of distinct nodes at which play has ended."""
    if not (isinstance(ends, list | tuple) and ends and all(isinstance(end, Node) for end in ends)):
        fault = f"It gave {ends!r:.80}."
    elif not all(end.done for end in ends):
        fault = "At one, the episode goes on: finish it with `await tree.play_out(node)`."
    elif len(set(ends)) < len(ends):
        fault = "It gave one of them twice."
    else:
        return
    wanted = "a list with the last node of each trajectory"
    raise InputError(f"algorithm.rollout: {duty} {wanted}. {fault}")


def _trajectory(end: Node, context: RolloutContext) -> Trajectory:
    """Returns the record of the play that led to `end`."""
    assert end.ending is not None
    environment, view = context.environment, end.view
    agents = []
    for decision, candidate in end.history:
        agents += [decision.agent, *candidate.rewards]
    if end.ending in UNFINISHED:  # it counts against those too whose turn never came
        agents += environment.agents
    rewards = {
        agent: path_reward(end.history, agent, environment.rewards_each_reply)
        for agent in dict.fromkeys(agents)
    }
    play = Trajectory(list(end.history), end.ending, end.success, view.info, rewards, view.board)
    play.stand_ins = frozenset(context.seats)
    forfeits = {decision.agent for decision, reply in play.moves if reply.info.get("forfeit")}
    forfeits.update(view.forfeits)
    if play.crash:
        forfeits.update(play.crash.agents)
    else:
        play.answer = view.team_answer
    play.forfeits = frozenset(forfeits)
    frozen = {agent for agent in rewards if context.client(agent).frozen}
    if play.success and frozen and _is_won_by(frozen, play):
        play.success = False  # it is not the trained agents' success
    return play


def _is_won_by(frozen: set[str], play: Trajectory) -> bool:
    """Whether one of the `frozen` agents won `play`, and left the trained ones no gain."""
    payoffs = payoffs_of(play)
    trained = [agent for agent in payoffs if agent not in frozen]
    if not trained or any(payoffs[agent] > 0 for agent in trained):
        return False
    return result_of(play, trained, payoffs) == "loss" and max(payoffs.values()) > 0
