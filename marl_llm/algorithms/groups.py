"""The advantage functions of the GRPO family: a reward, compared with the others in its group.

A function of your own, named in `algorithm.advantage`, has the signature of `at_grpo`.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from statistics import fmean, stdev

from marl_llm.config.algorithm import AlgorithmSettings
from marl_llm.types import Candidate, Decision, Episode, Reward, Trajectory

Advantages = dict[Candidate, float | list[float]]


def all_equal(rewards: Sequence[float]) -> bool:
    """Whether `rewards` differ by rounding at most, which dividing by the deviation would amplify."""
    return max(rewards) - min(rewards) <= 1e-9 * max(map(abs, rewards))


def normalize(
    rewards: Sequence[float], divide_by_std: bool | None = True, divide_by_mean: bool | None = False
) -> list[float]:
    """Turns one group's rewards into advantages by subtracting their mean. Equal rewards give zeros.

    Args:
        rewards: of the group's members.
        divide_by_std: divide by their standard deviation.
        divide_by_mean: divide by their mean instead, counted from the lowest of them.
    """
    if not rewards or all_equal(rewards):
        return [0.0] * len(rewards)
    mean = fmean(rewards)
    scale = mean - min(rewards) if divide_by_mean else stdev(rewards) + 1e-6 if divide_by_std else 1.0
    return [(reward - mean) / scale for reward in rewards]


def at_grpo(episode: Episode, settings: AlgorithmSettings) -> Advantages:
    """AT-GRPO: a group is the candidates of one decision, so of one problem, agent and turn.

    Args:
        episode: one problem's rollouts. An advantage function must not change it.
        settings: the `algorithm` section, with the algorithm's defaults filled in.

    Returns:
        For each candidate to train on, one number, or a list with one for each sampled token.
    """
    branched = (move for move in episode.moves() if move.decision.candidates[1:] or settings.group_size == 1)
    return _compare_replies(branched, settings)


def grpo(episode: Episode, settings: AlgorithmSettings) -> Advantages:
    """GRPO: a group is one problem's replies where each has a reward of its own, else its trajectories.

    Args:
        episode: one problem's rollouts.
        settings: gives the team reward's weight and the divisor.
    """
    if episode.rewards_each_reply:
        return _compare_replies(((decision.policy, reply) for decision, reply in episode.moves()), settings)
    return _compare_trajectories(episode, settings, with_local=True)


def flow_grpo(episode: Episode, settings: AlgorithmSettings) -> Advantages:
    """Flow-GRPO: every reply gets the advantage of its trajectory's team reward.

    Args:
        episode: one problem's rollouts.
        settings: gives the divisor.
    """
    return _compare_trajectories(episode, settings, with_local=False)


def dr_mas(episode: Episode, settings: AlgorithmSettings) -> Advantages:
    """Dr. MAS: a group is one agent's replies to one problem, each with its trajectory's return.

    Args:
        episode: one problem's rollouts.
        settings: gives the team reward's weight and the divisor.
    """
    groups: dict[str, dict[Candidate, float]] = defaultdict(dict)
    for trajectory in episode.trajectories:
        for decision, reply in trajectory.moves if trajectory.ending != "unscored" else ():
            groups[decision.agent][reply] = trajectory.rewards[decision.agent].total(settings.team_weight)
    return _normalize_each(groups.values(), settings)


def own_returns(episode: Episode, settings: AlgorithmSettings) -> Advantages:
    """SPIRAL: every reply gets its agent's return, from which `RoleBaseline` then takes that agent's mean.

    Args:
        episode: one problem's rollouts.
        settings: gives the team reward's weight.
    """
    return {
        reply: trajectory.rewards[decision.agent].total(settings.team_weight)
        for trajectory in episode.trajectories
        for decision, reply in trajectory.moves
        if trajectory.ending != "unscored" and not decision.frozen
    }


def trajectory_weights(episode: Episode) -> dict[Candidate, float]:
    """Loss weights for the replies of `episode`, under which each trajectory counts the same for a policy."""
    weights: dict[Candidate, float] = {}
    for trajectory in episode.trajectories:
        replies = Counter(move.decision.policy for move in trajectory.moves)
        weights |= {reply: 1 / replies[decision.policy] for decision, reply in trajectory.moves}
    return weights


def magrpo(episode: Episode, settings: AlgorithmSettings) -> Advantages:
    """MAGRPO: a group is one agent's replies in the joint actions that start from one history.

    Args:
        episode: one problem's rollouts.
        settings: gives the team reward's weight and the divisor.
    """
    turn_start: dict[Decision, Decision] = {}
    for trajectory in episode.trajectories:
        first = {decision.turn: decision for decision, _ in reversed(trajectory.moves)}
        turn_start |= {decision: first[decision.turn] for decision, _ in trajectory.moves}
    members = (((turn_start[decision], decision.agent), reply) for decision, reply in episode.moves())
    return _compare_replies(members, settings)


def _compare_replies(
    members: Iterable[tuple[Hashable, Candidate]], settings: AlgorithmSettings
) -> Advantages:
    """Normalizes the rewards within each group. `members` pairs a group's key with a candidate."""
    groups: dict[Hashable, dict[Candidate, float]] = defaultdict(dict)
    for key, candidate in members:
        if candidate.reward is not None:
            groups[key][candidate] = candidate.reward.total(settings.team_weight)
    return _normalize_each(groups.values(), settings)


def _normalize_each(groups: Iterable[dict[Candidate, float]], settings: AlgorithmSettings) -> Advantages:
    advantages: Advantages = {}
    for group in groups:
        relative = normalize(list(group.values()), settings.divide_by_std, settings.divide_by_mean)
        advantages.update(zip(group, relative, strict=True))
    return advantages


def _compare_trajectories(episode: Episode, settings: AlgorithmSettings, with_local: bool) -> Advantages:
    """Gives each reply its trajectory's advantage. A trajectory counts once, however long it is."""

    def earned(trajectory: Trajectory, agent: str) -> float:
        reward = trajectory.rewards.get(agent, Reward())
        return reward.total(settings.team_weight) if with_local else reward.team

    scored = [trajectory for trajectory in episode.trajectories if trajectory.ending != "unscored"]
    advantages: Advantages = {}
    for agent in dict.fromkeys(decision.agent for decision in episode.decisions):
        returns = [earned(trajectory, agent) for trajectory in scored]
        relative = normalize(returns, settings.divide_by_std, settings.divide_by_mean)
        for trajectory, advantage in zip(scored, relative, strict=True):
            advantages |= {
                reply: advantage for decision, reply in trajectory.moves if decision.agent == agent
            }
    return advantages
