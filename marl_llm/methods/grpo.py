"""GRPO and its variants. Each plays a problem K times, and compares within those plays.

K is `algorithm.group_size`. `docs/algorithms.md` gives each variant's paper.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from itertools import zip_longest
from statistics import fmean
from typing import TYPE_CHECKING

from marl_llm.algorithms import Advantages, EpisodeShape, Loss, Method, averaged, cap_advantages, normalize
from marl_llm.algorithms.groups import compare_replies, compare_within, scored_trajectories
from marl_llm.config.algorithm import AlgorithmSettings
from marl_llm.env.payoffs import own_returns
from marl_llm.learning.losses import Tokens, log_ratio
from marl_llm.rollout.tree import Node, Tree
from marl_llm.types import Candidate, Episode, Reward

if TYPE_CHECKING:
    from torch import Tensor


async def independent(tree: Tree, settings: AlgorithmSettings) -> list[Node]:
    """Plays K trajectories, with one reply for each decision."""
    roots = await tree.begin(settings.group_size)
    return await tree.gather(tree.play_out(root) for root in roots)


def independent_replies(settings: AlgorithmSettings, episode: EpisodeShape) -> int:
    """Returns how many replies `independent` samples for one problem."""
    return settings.group_size * episode.decisions


def grpo(episode: Episode, settings: AlgorithmSettings) -> Advantages:
    """A group is a policy's replies where each has a reward of its own, else the trajectories."""
    if episode.rewards_each_reply:
        by_policy = ((decision.policy, reply) for decision, reply in episode.moves())
        return compare_replies(by_policy, settings)
    team_weight = settings.team_weight
    return compare_trajectories(episode, settings, lambda reward: reward.total(team_weight))


def flow_grpo(episode: Episode, settings: AlgorithmSettings) -> Advantages:
    """Flow-GRPO: every reply gets the advantage of its trajectory's team reward."""
    return compare_trajectories(episode, settings, lambda reward: reward.team)


def trajectory_weights(episode: Episode) -> dict[Candidate, float]:
    """Returns loss weights under which each trajectory counts the same for a policy."""
    weights: dict[Candidate, float] = defaultdict(float)
    for trajectory in episode.trajectories:
        replies = Counter(decision.policy for decision, _ in trajectory.moves)
        for decision, reply in trajectory.moves:
            weights[reply] += 1 / replies[decision.policy]
    return weights


def dr_mas(episode: Episode, settings: AlgorithmSettings) -> Advantages:
    """Dr. MAS: a group is one agent's replies, each with its trajectory's return."""
    returns: dict[str, dict[Candidate, list[float]]] = defaultdict(lambda: defaultdict(list))
    for trajectory in scored_trajectories(episode):
        for agent in dict.fromkeys(decision.agent for decision, _ in trajectory.moves):
            for reply, reward in own_returns(trajectory, agent).by_reply.items():
                returns[agent][reply].append(reward.total(settings.team_weight))
    groups = [{reply: fmean(group[reply]) for reply in group} for group in returns.values()]
    return _with_unfinished_last(episode, compare_within(groups, settings))


def compare_trajectories(
    episode: Episode, settings: AlgorithmSettings, score: Callable[[Reward], float]
) -> Advantages:
    """Gives each reply its trajectory's advantage. A trajectory of any length counts once.

    A late reward counts only for its own reply, against the agent's replies at the same place.
    """
    trajectories = scored_trajectories(episode)
    estimates = []
    for agent in dict.fromkeys(decision.agent for decision in episode.decisions):
        plays = [own_returns(trajectory, agent) for trajectory in trajectories]
        for replies in zip_longest(*(play.by_reply for play in plays)):  # None past a play's end
            places = zip(plays, replies, strict=True)
            returns = [score(play.by_reply.get(reply, play.shared)) for play, reply in places]
            relative = normalize(returns, settings.divide_by_std, settings.divide_by_mean)
            estimates += [pair for pair in zip(replies, relative, strict=True) if pair[0]]
    return _with_unfinished_last(episode, averaged(estimates))


def _with_unfinished_last(episode: Episode, advantages: Advantages) -> Advantages:
    """Keeps a reply from escaping a late penalty by a crash, after which none is paid."""
    has_late_rewards = any(reply.late_rewards for _, reply in episode.moves())
    return cap_advantages([episode], advantages) if has_late_rewards else advantages


def cispo_loss(tokens: Tokens, settings: AlgorithmSettings) -> "Tensor":
    """REINFORCE with the clipped ratio as a weight, so that every token keeps a gradient."""
    ratio = log_ratio(tokens, settings).exp()
    weight = ratio.clamp(*settings.ratio_bounds())
    return -weight.detach() * tokens.advantages * tokens.logprobs


def _weight_is_clipped(tokens: Tokens, settings: AlgorithmSettings) -> "Tensor":
    ratio = log_ratio(tokens, settings).exp()
    lowest, highest = settings.ratio_bounds()
    is_outside = (ratio > highest) | (ratio < lowest)
    return is_outside & (tokens.advantages != 0)


CISPO_LOSS = Loss(cispo_loss, _weight_is_clipped)

GRPO = Method(independent, grpo, replies=independent_replies)
DAPO = replace(GRPO, defaults={"dynamic_sampling": True, "clip_high": 0.28})
DR_GRPO = replace(GRPO, defaults={"divide_by_std": False, "loss_normalization": "sequence_sum"})
GSPO = replace(
    GRPO,
    defaults={
        "loss_normalization": "sequence",
        "ratio": "sequence_mean",
        "clip_low": 3e-4,
        "clip_high": 4e-4,
    },
)
CISPO = replace(GRPO, defaults={"loss": "cispo", "clip_low": 1.0, "clip_high": 4.0})
DR_MAS = replace(GRPO, estimator=dr_mas)
FLOW_GRPO = replace(
    GRPO, estimator=flow_grpo, weights=trajectory_weights, defaults={"loss_normalization": "sequence"}
)
