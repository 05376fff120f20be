"""MARFT (arXiv 2504.16129): PPO with one critic, over a team's replies as one chain of actions.

The learner's critic stores its `values` on the candidates before the estimator runs, and is then
trained on the estimator's advantages.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from statistics import fmean

from marl_llm.algorithms import Advantages, IdleKey, Method, averaged
from marl_llm.algorithms.groups import Advantage, scored_trajectories
from marl_llm.config.algorithm import AlgorithmSettings
from marl_llm.env.payoffs import late_rewards
from marl_llm.methods.grpo import independent, independent_replies
from marl_llm.types import UNFINISHED, Candidate, Episode, Reward, Trajectory


def gae(
    rewards: Sequence[float], values: Sequence[float], gamma: float, lam: float, next_value: float = 0.0
) -> list[float]:
    """Returns the generalized advantage estimate at each position of a sequence.

    A position's value comes before it and its reward after it. `next_value` follows the last.
    """
    advantages = []
    advantage = 0.0
    for reward, value in zip(reversed(rewards), reversed(values), strict=True):
        advantage = reward + gamma * next_value - value + gamma * lam * advantage
        advantages.append(advantage)
        next_value = value
    return advantages[::-1]


def marft(episode: Episode, settings: AlgorithmSettings) -> Advantages:
    """GAE along each trajectory, over the replies or the tokens that the critic valued."""
    estimates: list[tuple[Candidate, Advantage]] = []
    for trajectory in scored_trajectories(episode):
        if not trajectory.moves:
            continue
        chains = _chain_of_each_agent(trajectory) if settings.game else [trajectory]
        for chain in chains:
            replies = [reply for _, reply in chain.moves]
            rewards = reply_rewards(episode, chain, settings, trajectory)
            estimates += _along_chain(replies, rewards, settings)
    return averaged(estimates)


def _along_chain(
    replies: list[Candidate], rewards: list[float], settings: AlgorithmSettings
) -> Iterator[tuple[Candidate, Advantage]]:
    """Yields each reply with its advantage. Its reward follows its last valued position."""
    position_rewards: list[float] = []
    for reply, reward in zip(replies, rewards, strict=True):
        position_rewards += [0.0] * (len(reply.values) - 1) + [reward]
    values = [value for reply in replies for value in reply.values]
    estimates = iter(gae(position_rewards, values, settings.gamma, settings.gae_lambda))
    for reply in replies:
        advantages = list(islice(estimates, len(reply.values)))
        yield reply, advantages if len(advantages) > 1 else advantages[0]


def _chain_of_each_agent(trajectory: Trajectory) -> list[Trajectory]:
    """Returns each trained agent's part of a game's `trajectory`: its replies and its rewards."""
    trained = [decision.agent for decision, _ in trajectory.moves if not decision.frozen]
    chains = []
    for agent in dict.fromkeys(trained):
        moves = [move for move in trajectory.moves if move.decision.agent == agent]
        chains.append(replace(trajectory, moves=moves, rewards={agent: trajectory.rewards[agent]}))
    return chains


def reply_rewards(
    episode: Episode, chain: Trajectory, settings: AlgorithmSettings, whole: Trajectory | None = None
) -> list[float]:
    """Returns the reward of each reply in `chain`, as `settings.credit` shares it out.

    The critic is central, so the team's reward is the mean of its agents'. The chain may be one
    agent's part of a `whole` trajectory.
    """
    count = len(chain.moves)
    outcome = settings.team_weight * fmean(reward.team for reward in chain.rewards.values())
    if settings.credit == "equal":
        return [0.0] * (count - 1) + [outcome]
    if settings.credit == "step_discount":
        return [outcome * settings.credit_discount**later for later in reversed(range(count))]

    # `per_step`: a reply has what its agents receive until the chain's next reply.
    rewards: list[float] = []
    in_chain = set(chain.moves)
    team_paid = 0.0
    moves = (whole or chain).moves
    for move, late in zip(moves, late_rewards(moves), strict=True):
        received = [move.candidate.rewards.get(agent, Reward()) for agent in chain.rewards]
        team = 0.0
        if not episode.rewards_each_reply:  # where it does, only the last team reward counts
            team = settings.team_weight * fmean(reward.team for reward in received)
        if move in in_chain:
            rewards.append(late)
        if rewards:
            rewards[-1] += team + sum(reward.local for reward in received)
        team_paid += team
    # An unfinished play is worth less than was paid on the way.
    if episode.rewards_each_reply or chain.ending in UNFINISHED:
        rewards[-1] += outcome - team_paid
    return rewards


def _idle_keys(settings: AlgorithmSettings) -> Iterator[IdleKey]:
    if settings.differs("credit_discount") and settings.credit != "step_discount":
        reason = f"with {settings.credit} credit"
        yield IdleKey("algorithm.credit_discount", reason, ("algorithm.credit",))


MARFT = Method(
    independent,
    marft,
    defaults={"loss_normalization": "sequence", "ratio": "sequence_sum"},
    keys=("gamma", "gae_lambda", "credit", "credit_discount", "critic"),
    idle_keys=_idle_keys,
    needs_group=False,
    critic="reply",
    replies=independent_replies,
)
MARFT_TOKEN = replace(MARFT, defaults={}, critic="token")
