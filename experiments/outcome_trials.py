"""Two methods for an outcome alone that the default does not use. Add one to a task of outcome.yaml:

algorithm.name=graph_grpo algorithm.rollout=experiments/outcome_trials.py:forks
algorithm.name=grpo algorithm.advantage=experiments/outcome_trials.py:gigpo
"""

from collections import defaultdict
from collections.abc import Hashable

from marl_llm.algorithms import Advantages, normalize
from marl_llm.algorithms.groups import scored_trajectories
from marl_llm.config.algorithm import AlgorithmSettings
from marl_llm.methods.graph_grpo import DISCOUNT
from marl_llm.methods.grpo import flow_grpo
from marl_llm.rollout.tree import Node, Tree
from marl_llm.types import Candidate, Episode


async def forks(tree: Tree, settings: AlgorithmSettings) -> list[Node]:
    """Plays K/2 trajectories, and then plays on afresh from K of their decisions, picked at random."""
    roots = await tree.begin(max(1, settings.group_size // 2))
    ends = await tree.gather(tree.play_out(root) for root in roots)
    decided = [node for node in tree.nodes() if node.children]
    places = tree.random(roots[0]).sample(decided, min(settings.group_size, len(decided)))
    return ends + await tree.gather(tree.play_out(node) for node in places)


def gigpo(episode: Episode, settings: AlgorithmSettings) -> Advantages:
    """GiGPO (arXiv 2505.10978): GRPO, plus a comparison of the replies in the same situation."""
    advantages = flow_grpo(episode, settings)
    returns: dict[Hashable, dict[Candidate, float]] = defaultdict(dict)
    for play in scored_trajectories(episode):
        for to_go, (decision, reply) in enumerate(reversed(play.moves)):
            situation = decision.agent, decision.prompt_ids, decision.board
            returns[situation][reply] = DISCOUNT**to_go * play.rewards[decision.agent].team
    for group in returns.values():
        if len(group) > 1:
            for reply, advantage in zip(group, normalize(list(group.values()), True, False), strict=True):
                advantages[reply] += advantage
    return advantages
