"""Rollout strategies: where a problem's play branches, and so which replies form a group.

Each grows a tree, sets each candidate's `reward`, and returns the last node of each trajectory.
K is `algorithm.group_size`.
"""

import random
from collections.abc import Awaitable, Callable

from marl_llm.config.schema import AlgorithmSettings, Horizon
from marl_llm.rollout.credit import reply_reward
from marl_llm.rollout.tree import Node, Tree
from marl_llm.types import Reward
from marl_llm.utils.seeding import derive_seed

RolloutStrategy = Callable[[Tree, AlgorithmSettings], Awaitable[list[Node]]]


def lookahead(settings: AlgorithmSettings, rewards_each_reply: bool) -> Horizon:
    """Returns how far a candidate is played on to score it, with `auto` resolved."""
    if settings.lookahead != "auto":
        return settings.lookahead
    return "none" if rewards_each_reply else "episode"


async def branching(tree: Tree, settings: AlgorithmSettings) -> list[Node]:
    """K candidates at each decision of a trained agent, and play goes on from one of them.

    Lookahead follows candidate 0 of each later decision, so the chosen branch's continuation is already
    there as the first candidate of the next group. Where it runs to the episode's end, only `max_branches`
    decisions get K candidates: the first, and a random sample of the others.
    """
    each_reply = tree.context.environment.rewards_each_reply
    horizon = lookahead(settings, each_reply)

    async def score(child: Node) -> Reward | None:
        end = await _play_on(tree, child, horizon, child.history[-1].decision.turn)
        moves = end.history[len(child.history) - 1 :]
        moves[0].candidate.reward = None if end.ending == "unscored" else reply_reward(moves, each_reply)
        return moves[0].candidate.reward

    (node,) = await tree.begin()
    most, taken = settings.max_branches if horizon == "episode" else None, 0
    while True:
        branches = not tree.is_frozen(node)
        if branches and most and taken:
            lot = random.Random(derive_seed(tree.key, node.path, "sample")).random()
            branches = lot * _ahead(tree, node) < most - taken
        if not (children := await tree.expand(node, range(settings.group_size if branches else 1))):
            return [node]
        taken += branches
        rewards = await tree.barrier.gather(map(score, children))
        scores = {
            child: reward.total(settings.team_weight)
            for child, reward in zip(children, rewards, strict=True)
            if reward is not None
        }
        if not scores:
            node = children[0]
        elif settings.branch == "best" and not settings.game:
            node = max(scores, key=scores.__getitem__)  # ties go to the lowest number
        else:
            node = random.Random(derive_seed(tree.key, node.path, "branch")).choice(list(scores))


async def independent(tree: Tree, settings: AlgorithmSettings) -> list[Node]:
    """K trajectories with one reply per decision and no selection. With K = 1 it is evaluation."""
    roots = await tree.begin(settings.group_size)
    ends = await tree.barrier.gather(_play_on(tree, root, "episode", 0) for root in roots)
    for root in roots:
        _credit_subtree(tree, root, "none" if tree.context.environment.rewards_each_reply else "episode")
    return ends


async def joint(tree: Tree, settings: AlgorithmSettings) -> list[Node]:
    """K joint actions in every turn, each of them continued, while `max_trajectories` allows."""

    async def finish_turn(node: Node, number: int, turn: int, room: int) -> list[Node]:
        while node.view.turn == turn and (children := await tree.expand(node, [number])):
            node = children[0]
        return await branch(node, room)

    async def branch(node: Node, room: int) -> list[Node]:
        width = settings.group_size
        if not 1 < width <= room:
            return [await _play_on(tree, node, "episode", 0)]
        children = await tree.expand(node, range(width))
        ends = await tree.barrier.gather(
            finish_turn(child, number, node.view.turn, room // width) for number, child in enumerate(children)
        )
        return [end for some in ends for end in some] or [node]

    (root,) = await tree.begin()
    ends = await branch(root, max(settings.max_trajectories, settings.group_size))
    _credit_subtree(tree, root, "episode")
    return ends


def branched_turns(settings: AlgorithmSettings) -> int:
    """Returns in how many turns `joint` branches. A later reply has no sibling to be compared with."""
    most = settings.max_trajectories
    return max(1, sum(settings.group_size**turns <= most for turns in range(1, most.bit_length())))


def replies_per_problem(
    strategy: RolloutStrategy, settings: AlgorithmSettings, each_reply: bool, decisions: int, agents: int
) -> int:
    """Estimates how many replies a problem samples, if it has so many `decisions` of so many `agents`."""
    size, horizon = settings.group_size, lookahead(settings, each_reply)
    if strategy is joint:
        widths = (size ** min(place // agents + 1, branched_turns(settings)) for place in range(decisions))
        return sum(widths)
    if strategy is not branching or horizon == "none":
        return size * decisions
    branched = min(decisions, settings.max_branches or decisions) if horizon == "episode" else decisions
    return round(
        decisions + branched * (size - 1) * ((decisions if horizon == "episode" else agents) + 1) / 2
    )


def _ahead(tree: Tree, node: Node) -> int:
    """The decisions of trained agents from `node` on, as lookahead has played them."""
    count = 0
    while 0 in node.children:
        count, node = count + (not tree.is_frozen(node)), node.children[0]
    return count


def _reached(node: Node, horizon: Horizon, turn: int) -> bool:
    if horizon == "none":
        return not node.view.pending
    return horizon == "round" and node.view.turn > turn


async def _play_on(tree: Tree, node: Node, horizon: Horizon, turn: int) -> Node:
    """Plays on from `node` with one reply per decision, up to the `horizon` of a reply in `turn`."""
    while not _reached(node, horizon, turn) and (children := await tree.expand(node, [0])):
        node = children[0]
    return node


def _credit_subtree(tree: Tree, root: Node, horizon: Horizon) -> None:
    """Credits each reply with its expected reward up to the horizon, siblings being equally likely."""
    each_reply = tree.context.environment.rewards_each_reply
    unvisited = list(root.children.values())
    while unvisited:
        start = unvisited.pop()
        unvisited += start.children.values()
        decision, candidate = start.history[-1]
        outcomes: list[tuple[float, Reward]] = []
        frontier = [(1.0, start)]
        while frontier:
            share, node = frontier.pop()
            if node.children and not _reached(node, horizon, decision.turn):
                frontier += [(share / len(node.children), child) for child in node.children.values()]
            elif node.ending != "unscored":
                outcomes.append((share, reply_reward(node.history[len(start.history) - 1 :], each_reply)))
        if total := sum(share for share, _ in outcomes):
            candidate.reward = Reward(
                sum(share * reward.team for share, reward in outcomes) / total,
                sum(share * reward.local for share, reward in outcomes) / total,
            )
